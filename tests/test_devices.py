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


@pytest.fixture
def eager(script, env, tmp_path, monkeypatch):
    """A run, some of whose updates were also made on `meta`. Gives its folder and the devices of their losses."""
    (agent_class,) = (v for k, v in vars(importlib.import_module(f"algos.{script}")).items() if k.endswith("Agent"))
    update, calls, devices = agent_class.update, itertools.count(), set()

    def also_on_meta(agent):
        if next(calls) % 16 == 7:
            with torch.random.fork_rng([]):
                devices.update(loss.device for loss in update(on_meta(agent)).values())
        return update(agent)

    with monkeypatch.context() as patch:
        patch.setattr(agent_class, "update", also_on_meta)
        smoke_run(script, "--env", env, "--run-dir", tmp_path / "eager")
    return tmp_path / "eager", devices


def first_losses(folder):
    rows = ({name: row[name] for name in row if name.startswith("losses/")} for row in read_metrics(folder))
    return next(filter(None, rows))


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_updates_run_on_another_device_and_compile_whole_and_once(script, env, eager, tmp_path, monkeypatch):
    assert eager[1] == {META}
    if script.endswith("lofo"):  # it compiles the same code as REG
        return
    graphs, compile = Counter(), torch.compile

    def counting(function, mode, fullgraph, **options):
        def backend(graph, inputs):
            graphs[function] += 1
            return graph

        assert fullgraph  # so a break is an error
        return compile(function, backend=backend, fullgraph=fullgraph, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counting)
    smoke_run(script, "--env", env, "--run-dir", tmp_path / "compiled", "--compile")
    alarms = len(read_summary(tmp_path / "compiled").get("alarm_steps", []))  # each changes what is frozen
    updates = {function: count for function, count in graphs.items() if function.__name__ != "imagined_returns"}
    assert updates and max(updates.values()) <= 1 + alarms  # PlaNet's planner sees batches of several sizes
    assert first_losses(tmp_path / "compiled") == pytest.approx(first_losses(eager[0]), rel=1e-3, abs=1e-4)
