"""What a GPU needs of an update, as far as it can be checked without one. test_cuda.py has the rest."""

import importlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import EACH_SCRIPT, play, settings

from algos import dreamer_reg, dyna_q_reg

META = torch.device("meta")


def learn(agent):
    """One update of everything."""
    losses = agent.learn_model()
    if isinstance(losses, tuple):
        return losses[0] | agent.learn_behaviour(losses[1])
    return losses | (agent.plan() if hasattr(agent, "plan") else {})


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_updates_run_on_another_device_and_compile_whole_and_once(script, env, monkeypatch):
    def counting(function, mode, fullgraph, **options):
        def backend(graph, inputs):
            graphs[function.__name__] += 1
            return graph

        assert fullgraph and mode == "reduce-overhead"  # a break is an error, and a GPU gets CUDA graphs
        return compile(function, backend=backend, fullgraph=fullgraph, **options)

    def building(args, context):
        contexts.append(context)
        return build(args, context)

    module, graphs, compile, contexts = importlib.import_module(f"algos.{script}"), Counter(), torch.compile, []
    build = module.Agent
    monkeypatch.setattr(module, "Agent", building)
    flags = f"--env {env} " + (
        "--rollout-length 1" if script.startswith("dyna_q") else "--horizon 1 --sequence-length 2"
    )
    eager = play(script, flags, lambda run: "_pm_" not in script and run.losses)

    # Tensors on `meta` have no values, so that reading one, or mixing it with a CPU's, is an error.
    adam = torch.optim.Adam.__init__
    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "__init__", lambda *given, **options: adam(*given, **options | {"fused": None}))
        patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda weights, most, foreach: None)  # as fused, not on meta
        if "curious" in script:  # it reads its priorities back
            patch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape))
        args = replace(eager.args, **{"hard_steps": 0} if script.startswith("dyna_q") else {})
        agent = build(args, replace(contexts[-1], device=META, zeros=np.zeros))
        for name in {"replay", "buffer"} & set(vars(agent)):
            setattr(agent, name, getattr(eager.agent, name))
        if script.startswith("dyna_q"):
            agent.codec.frames = eager.agent.codec.frames.to(META)
        assert {loss.device for loss in learn(agent).values()} == {META}

    if "_pm_" in script:  # the others compile a part of the same code
        torch.compiler.reset()
        torch.distributions.kl._KL_MEMOIZE.clear()  # as in a new process, where its dispatch cannot be traced
        monkeypatch.setattr(torch, "compile", counting)
        compiled = play(script, f"{flags} --compile")
        torch.testing.assert_close(compiled.losses, eager.losses)
        graphs.pop("imagined_returns", None)  # PlaNet's planner sees batches of several sizes
        assert graphs and max(graphs.values()) <= 1 + len(eager.record["summary"].get("alarm_steps", []))


def test_the_real_compiler_agrees_with_eager_and_draws_fresh_noise(capfd):
    torch.compiler.reset()
    args, q = settings(dyna_q_reg, compile=True), torch.nn.Linear(4, 3)
    inputs, found = (q, torch.randn(8, 4), torch.randn(8, 3), args), []
    for function in (dyna_q_reg.compiled(dyna_q_reg.q_losses, args), dyna_q_reg.q_losses):
        losses = function(*inputs)
        found.append([losses, torch.autograd.grad(sum(losses.values()), q.weight)])
    torch.testing.assert_close(*found)

    args = settings(dreamer_reg, compile=True)
    sample = dreamer_reg.compiled(dreamer_reg.RSSM(args, 2, 1).sample, args)
    assert len(torch.stack([sample(torch.zeros(8, 16)) for _ in range(6)]).unique(dim=0)) == 6
    assert capfd.readouterr().err == ""
