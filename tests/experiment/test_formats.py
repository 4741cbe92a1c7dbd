"""Run folders of every released format must keep opening.

tests/formats holds tiny runs that each release wrote: N.tar.xz has one of each script, and 1-unfinished.tar.xz has runs
stopped at each stage. scores.json has what format 1's own scripts printed for --evaluate --final-episodes 12.
"""

import json
import tarfile

import numpy as np
import pytest
import torch
from conftest import (
    COSTS,
    ROOT,
    SHIPPED,
    TMAZE,
    assert_same_run,
    launch,
    shorten_evaluations,
    stop_at_each_row,
    weights,
)

from algos import dyna_q_pm_scimp
from envs.domains import minigrid_room
from envs.experiment.base import BaseExperiment
from envs.experiment.loca import shrink
from envs.experiment.run import FORMAT_VERSION, read_config, read_metrics, read_summary
from tools.report import records

FORMATS = ROOT / "tests/formats"
SCORES = json.loads((FORMATS / "scores.json").read_text())
UNFINISHED = [*(name for name in SCORES if "-" in name), f"{TMAZE}-halfway"]


def unpack(archive, name, where):
    with tarfile.open(FORMATS / f"{archive}.tar.xz") as files:
        files.extractall(where, [each for each in files if name in each.name.split("/")], filter="data")
    return where / name


def evaluated(script, folder, capsys):
    capsys.readouterr()
    launch(script, "--run-dir", folder, "--evaluate", "--final-episodes", 12)
    return capsys.readouterr().out.strip()


def resume(script, folder):
    with pytest.MonkeyPatch.context() as patch:
        shorten_evaluations(patch)
        launch(script, "--run-dir", folder)


@pytest.fixture
def agents(monkeypatch):
    """Of each run from now on, as it ends."""
    found, finish = [], BaseExperiment.finish
    monkeypatch.setattr(BaseExperiment, "finish", lambda self: found.append(self.agent) or finish(self))
    return found


def scripts_in(archive):
    with tarfile.open(FORMATS / f"{archive}.tar.xz") as files:
        return [script for script in SHIPPED if f"{script}/config.json" in "".join(files.getnames())]


@pytest.mark.parametrize(
    ("version", "script"), [(version, name) for version in range(1, FORMAT_VERSION + 1) for name in scripts_in(version)]
)
def test_a_finished_run_is_reported_and_resumes_whole(version, script, tmp_path, capsys):
    folder = unpack(version, script, tmp_path)
    rows, summary, (found, left_out) = read_metrics(folder), read_summary(folder), records.read([folder])
    assert len(found) == 1 and not left_out
    score = script != TMAZE and (version == 1 or "pm_s" in script) and evaluated(script, folder, capsys)
    assert version > 1 or score == SCORES.get(script, False)

    (folder / "summary.json").unlink()  # as if it had been killed just after its last checkpoint
    resume(script, folder)
    assert "resuming at step" in capsys.readouterr().out and read_metrics(folder) == rows
    again = read_summary(folder)
    if script == TMAZE:  # it is solved for anew, and its last digits depend on the processor
        assert again.pop("ceiling") == pytest.approx(summary.pop("ceiling"), rel=1e-14, abs=0)
    assert all(again[name] == summary[name] for name in summary if name not in COSTS)
    assert script == TMAZE or again["phase_returns"][-1] == rows[-1]["eval/episodic_return"]
    assert "pm_scimp" not in script or evaluated(script, folder, capsys) == score  # these are migrated the most


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_of_format_1_gets_its_score_and_resumes_to_its_end(name, tmp_path, capsys, agents):
    folder, script = unpack("1-unfinished", name, tmp_path), name.partition("-")[0]
    rows, settings = read_metrics(folder), read_config(folder)["settings"]
    assert script == TMAZE or evaluated(script, folder, capsys) == SCORES[name]
    resume(script, folder)
    assert read_metrics(folder)[: len(rows)] == rows and read_config(folder)["format_version"] == FORMAT_VERSION

    (agent,), summary = agents, read_summary(folder)
    if script == TMAZE:
        launch(TMAZE, "--run-dir", tmp_path / "whole", "--total-steps", 200, "--log-every", 50, "--num-seeds", 2)
        assert summary["total_reward"] == read_summary(tmp_path / "whole")["total_reward"]
        return torch.testing.assert_close(weights(folder), weights(tmp_path / "whole"))  # another CPU began it
    steps, replay = read_metrics(folder)[-1]["global_step"], agent.replay
    assert steps >= settings["phase1_steps"] + settings["phase2_steps"]
    assert ("_pm_" in script) == bool(summary.get("alarm_steps"))
    if settings["env"] == "minigrid-loca":  # every transition, old or new, is one that the room has
        frames, successors = minigrid_room.tables()
        true_index = {frame.tobytes(): index for index, frame in enumerate(shrink(frames, 20, 1))}
        index, stored = np.array([true_index[frame] for frame in agent.codec.codes]), replay.rows[: replay.size]
        np.testing.assert_array_equal(successors[index[stored["state"]], stored["action"]], index[stored["next_state"]])
    if script in ("dyna_q_reg", "dyna_q_pm_scimp"):  # the others had let some go
        assert replay.size == steps
    elif not script.startswith("dyna_q"):
        assert (replay.times[: replay.size] > 0).sum() * settings["action_repeat"] == steps
        used = replay.starting_at(agent.buffer.remembered()) if "lofo" in script else np.arange(replay.size)
        assert agent.frames(used).flatten(-3).add(agent.mean_frame.flatten() / 64).amax(-1).min() > 1  # none is blank
        np.testing.assert_array_equal(replay.actions[used].any(-1), replay.times[used] > 0)


@pytest.mark.parametrize("script", ["dyna_q_pm_scimp", "dreamer_pm_scimp"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_migrated_partition_classifies_its_lists_as_they_are(version, script, tmp_path, agents):
    ((folder := unpack(version, script, tmp_path)) / "summary.json").unlink()
    launch(script, "--run-dir", folder)
    (agent,) = agents
    indices = np.concatenate(agent.replay.lists).astype(int)
    labels, votes = agent.partition.classify(*agent.embed(indices))
    assert len(set(labels)) > 1 and (labels == agent.replay.labels[indices]).mean() > 0.98 and votes.mean() < -0.1


def test_a_migrated_run_keeps_its_optimisers_and_can_be_stopped_again(tmp_path, monkeypatch, agents):
    whole, broken = (unpack("1-unfinished", "dreamer_pm_scimp-alarm", tmp_path / name) for name in "ab")
    old = torch.load(whole / "checkpoint.pt", weights_only=True)["agent"]["_extra_state"]["optimisers"][0]["state"][0]
    launch("dreamer_pm_scimp", "--run-dir", whole)
    frozen = agents[0].optimiser.state_dict()["state"][0]
    torch.testing.assert_close(frozen, old, atol=0, rtol=0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        stop_at_each_row(patch)
        launch("dreamer_pm_scimp", "--run-dir", broken)
    launch("dreamer_pm_scimp", "--run-dir", broken)
    assert_same_run(broken, whole)


def test_an_earlier_run_cannot_be_carried_on_with_other_rewards(tmp_path):
    with pytest.raises(SystemExit, match="other settings: --rewards 4,2 1,2"):
        launch("dyna_q_reg", "--run-dir", unpack(2, "dyna_q_reg", tmp_path), "--rewards", "4,2", "0,2")


def test_a_flag_that_became_a_constant_keeps_the_runs_value(tmp_path, agents):
    launch("dyna_q_pm_simimp", "--run-dir", unpack("1-unfinished", "dyna_q_pm_simimp-alarm", tmp_path))
    assert len(agents[0].models) == 3 != dyna_q_pm_scimp.MAX_PARTIAL_MODELS
