"""The experiment's loops and checkpoints, on agents that are only what a test needs."""

import signal
from array import array
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CPU
from hypothesis import given
from hypothesis import strategies as st

from envs.errors import UserError
from envs.experiment import checkpoint
from envs.experiment.flags import LoCAArgs
from envs.experiment.loca import Experiment
from envs.experiment.run import Run, read_summary


@dataclass(kw_only=True)
class Args(LoCAArgs):
    env: str = "minigrid-loca"
    phase1_steps: int = 24
    phase2_steps: int = 12
    random_steps: int = 8
    num_envs: int = 4
    final_episodes: int = 1


class Diary:
    def __init__(self, args, context):
        self.entries = []

    def evaluation_policy(self, episodes):
        return lambda observations: np.zeros(episodes, int)


def run(train, folder):
    Experiment.launch(train, Args, argv=["--run-dir", str(folder)])


def test_stopped_after_every_turn_a_script_does_each_thing_once(tmp_path):
    def train(args, experiment):
        def note(entry):
            agent.entries.append(entry)
            if stopping:
                signal.raise_signal(signal.SIGTERM)

        agent = agents[stopping] = experiment.begin(Diary)
        while experiment.going:
            for step in experiment.steps("exploration", 8):
                note(("step", step, experiment.step(np.arange(4) % 3).episode_start.tolist()))
            if experiment.once("discovery"):
                note("once")
            for turn in experiment.repeat("pretraining", 2):
                note(turn)
            for step in experiment.steps("learning"):
                experiment.step(np.zeros(4, int))
                note(len(list(experiment.every(3))))
                if step == 8:
                    break

    agents, stopping, stops = {}, False, 0
    run(train, tmp_path / "whole")
    stopping = True
    while not read_summary(tmp_path / "broken"):
        try:
            run(train, tmp_path / "broken")
        except SystemExit:
            stops += 1
    start, going_on = [True] * 4, [False] * 4
    expected = [("step", 0, start), ("step", 0, going_on), ("step", 4, going_on), "once", 0, 1, 2, 1, 1]
    assert agents[False].entries[:9] == expected
    assert agents[True].entries == agents[False].entries and stops == len(agents[True].entries) - 1


def test_a_script_that_ends_early_or_has_lost_its_loop_is_told_so(tmp_path):
    def looping(name):
        def train(args, experiment):
            experiment.begin(Diary)
            while experiment.going and name:
                for _ in experiment.steps(name):
                    experiment.step(np.zeros(4, int))
                    signal.raise_signal(signal.SIGTERM)

        return train

    for name, cause in [("old", "143"), ("new", "stopped in 'old'"), ("", "before the run was over")]:
        with pytest.raises(SystemExit, match=cause):
            run(looping(name), tmp_path)


def through_a_file(agent, fresh, folder):
    with Run("any", {"run_dir": folder}) as run:
        torch.save(checkpoint.snapshot(agent, run), folder / "saved")
        return checkpoint.restored(fresh, torch.load(folder / "saved", weights_only=True), run, CPU)


def test_whatever_an_agent_holds_comes_back(tmp_path):
    def build():
        parts = [SimpleNamespace(network=torch.nn.Linear(1, 1), indices=array("q"))]
        return SimpleNamespace(parts=parts, rng=np.random.default_rng(), best=None, rows=[], table={}, _cache=1)

    agent = build()
    agent.parts[0].indices.extend([3, 2**40])
    agent.best, agent.rows, agent._cache = np.float32(0.5), [np.zeros(2, [("a", "i1"), ("b", "f4", 2)]), (1, "x")], 2
    agent.table, agent.added = {b"\xff": torch.ones(2), (1, 2): 3.0}, 7
    back = through_a_file(agent, build(), tmp_path)
    assert back.parts[0].network.weight.equal(agent.parts[0].network.weight) and back._cache == 1
    assert back.parts[0].indices == agent.parts[0].indices and back.rng.random() == agent.rng.random()
    assert repr((back.best, back.rows, back.table, back.added)) == repr((agent.best, agent.rows, agent.table, 7))


def test_what_a_checkpoint_cannot_hold_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot hold agent\.recent, a deque"):
        through_a_file(SimpleNamespace(recent=deque()), None, tmp_path)
    with pytest.raises(UserError, match="__init__ does not make"):
        through_a_file(SimpleNamespace(models=[torch.nn.Linear(1, 1)]), SimpleNamespace(models=[]), tmp_path)


@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5))
def test_a_large_array_writes_only_the_rows_that_changed_and_comes_back_whole(tmp_path_factory, saves):
    ours, expected = checkpoint.SavedArray(np.zeros((10, 2))), np.zeros((10, 2))
    with Run("any", {"run_dir": tmp_path_factory.mktemp("array")}) as run:
        for value, rows in enumerate(saves, 1):
            ours[rows] = expected[rows] = value
            ours.save(run, "name")
        back = checkpoint.SavedArray(np.zeros((10, 2)))
        back.load(run, ours.files)
    np.testing.assert_array_equal(back[:], expected)
    assert [len(np.load(run.folder / name)["values"]) for name in ours.files] == [len(set(x)) for x in saves if x]
    with pytest.raises(ValueError, match="read-only"):  # a checkpoint would miss that change
        ours[:2][0] = 1
