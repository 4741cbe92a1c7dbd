"""What a GPU needs of an update, as far as it can be checked without one. test_cuda.py has the rest."""

import copy
import importlib
import itertools
from collections import Counter

import pytest
import torch
from conftest import EACH_SCRIPT, smoke_run

from envs.run import read_metrics, read_summary

META = torch.device("meta")


def on_meta(agent):
    """A copy whose tensors have no values, so that reading one, or mixing it with a CPU's, is an error."""

    def moved(tensor, memo):
        return tensor.detach().to(META).requires_grad_(tensor.requires_grad)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__deepcopy__", moved)
        patch.setattr(
            torch.nn.Parameter, "__deepcopy__", lambda *both: torch.nn.Parameter(moved(*both), both[0].requires_grad)
        )
        return copy.deepcopy(agent, {id(agent.device): META})


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_updates_run_on_another_device_and_compile_to_a_few_whole_graphs_that_agree(script, env, tmp_path, monkeypatch):
    (agent_class,) = (v for k, v in vars(importlib.import_module(f"algos.{script}")).items() if k.endswith("Agent"))
    update, calls, devices = agent_class.update, itertools.count(), set()

    def also_on_meta(agent):
        if next(calls) % 11 == 0:
            with torch.random.fork_rng([]):
                devices.update(loss.device for loss in update(on_meta(agent)).values())
        return update(agent)

    with monkeypatch.context() as patch:
        patch.setattr(agent_class, "update", also_on_meta)
        smoke_run(script, "--env", env, "--run-dir", tmp_path / "eager")
    assert devices == {META}

    graphs, compile = Counter(), torch.compile

    def counting(function, mode, fullgraph):
        def backend(graph, inputs):
            graphs[getattr(function, "__self__", None), function.__name__] += 1
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        assert fullgraph  # so a break is an error
        return compile(function, backend=backend, fullgraph=fullgraph)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counting)
    smoke_run(script, "--env", env, "--run-dir", tmp_path / "compiled", "--compile")
    print("GRAPHS", [(name, count) for (_, name), count in graphs.items()])
    alarms = len(read_summary(tmp_path / "compiled").get("alarm_steps", []))  # each changes what is frozen
    assert graphs and all(count <= 1 + alarms for (owner, _), count in graphs.items() if owner)
    eager, compiled = (
        [{name: row[name] for name in row if name.startswith("losses/")} for row in read_metrics(tmp_path / run)]
        for run in ("eager", "compiled")
    )
    assert next(filter(None, compiled)) == pytest.approx(next(filter(None, eager)), rel=1e-3, abs=1e-4)
