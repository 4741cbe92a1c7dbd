"""Every LoCA script through a run. test_runs.py takes one of them through everything that can happen to it."""

import resource
import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest
from conftest import EACH_SCRIPT, RANDOM_ARM, ROOM, assert_same_run, launch, smoke_run, stop_at_each_row

from algos import dyna_q_lofo
from envs.errors import UserError
from envs.experiment.flags import parse
from envs.experiment.run import Run, read_summary

pytestmark = pytest.mark.usefixtures("short_evaluations")


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_a_run_stopped_at_every_evaluation_equals_the_unbroken_one(script, env, tmp_path, monkeypatch, capsys):
    flags = "--env", env, "--setup", "loca2", "--capture-video"
    smoke_run(script, *flags, "--run-dir", tmp_path / "whole")
    summary = read_summary(tmp_path / "whole")
    assert len(list(tmp_path.glob("whole/videos/phase*.gif"))) == 2
    assert ("alarm_steps" in summary) == ("_pm_" in script)

    stops = 0
    flags += ("--replay-on-disk",) * (env == RANDOM_ARM)  # which must change nothing
    stop_at_each_row(monkeypatch)
    while not read_summary(tmp_path / "broken"):
        try:
            smoke_run(script, *flags, "--run-dir", tmp_path / "broken")
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
            stops += 1
    assert stops >= 3
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    capsys.readouterr()
    smoke_run(script, "--run-dir", tmp_path / "whole", "--evaluate")
    assert f"phase 2: score {summary['phase2_score']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--convolutions", "needs frames"),
        ("--phase1-steps 10", "must exceed --random-steps"),
        ("--phase2-steps 1e14", "needs about .* GB of memory"),
        ("--device cuda:99", "not available"),
        ("--q-lr 1e15", "not finite"),
    ],
)
def test_an_impossible_run_names_the_cause(words, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        smoke_run("dyna_q_reg", "--run-dir", tmp_path, *words.split())


@pytest.mark.parametrize("script", ["dyna_q_pm_simimp", "dyna_q_pm_scimp"])
def test_an_embedding_batch_that_cannot_fit_is_refused_at_once(script, tmp_path):
    with pytest.raises(SystemExit, match="GB of memory"):
        smoke_run(script, "--run-dir", tmp_path, "--embedding-batch-size", "1e5")
    assert not list(tmp_path.iterdir())


def test_presets_follow_the_environment():
    args = parse(dyna_q_lofo.Args, dyna_q_lofo.PRESETS, ["--env", ROOM, "--preset", "paper"])
    assert (args.convolutions, args.num_envs, args.phase2_steps, args.local_radius) == (True, 1, 1_500_000, 0.001)


def test_a_replay_that_the_disk_cannot_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit, match="GB of disk"):
        smoke_run("planet_reg", "--run-dir", tmp_path, "--replay-on-disk")


def test_a_row_that_a_full_disk_cuts_short_stops_the_run(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Run("any", {"run_dir": tmp_path}) as run, pytest.raises(UserError, match=r"cannot write .*metrics\.jsonl"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5, limits[1]))
        try:
            run.log(1, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_replay_on_disk_is_not_counted_as_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=6e9))
    paper = "--preset", "paper", "--env", RANDOM_ARM, "--renderer", "builtin", "--run-dir", tmp_path
    for flags, cause in [(["--no-replay-on-disk"], r"\(replay 3\d\.\d GB"), ([], r"needs 3\d\.\d GB of disk")]:
        with pytest.raises(SystemExit, match=cause):
            launch("dreamer_reg", *paper, *flags)
