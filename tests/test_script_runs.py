"""Each LoCA script's own part in a run. What they share through envs/ is in test_runs.py."""

import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
from conftest import (
    CAR,
    EACH_SCRIPT,
    RANDOM_ARM,
    ROOM,
    assert_same_run,
    command,
    environment,
    smoke_run,
    stop_at_each_row,
)

from algos import dreamer_reg, dyna_q_lofo
from envs.errors import UserError
from envs.flags import parse
from envs.run import Run, read_summary


@pytest.mark.parametrize(
    ("script", "env"),
    [*EACH_SCRIPT, ("dyna_q_reg", ROOM), ("dyna_q_lofo", CAR), ("dyna_q_pm_simimp", ROOM), ("dyna_q_pm_scimp", CAR)],
)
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
    assert stops >= 4
    assert_same_run(tmp_path / "broken", tmp_path / "whole")

    capsys.readouterr()
    smoke_run(script, "--run-dir", tmp_path / "whole", "--evaluate")
    assert f"phase 2: score {summary['phase2_score']:.3f}" in capsys.readouterr().out


def test_a_tracked_run_from_the_command_line_ends_with_its_verdict(tmp_path):
    words = command("--env", ROOM, "--track", "--run-dir", tmp_path, script="dyna_q_pm_scimp")
    variables = environment(WANDB_MODE="offline", WANDB_SILENT="true", HOME=str(tmp_path))
    process = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "") and process.stdout.startswith("memory: about")
    assert process.stdout.splitlines()[-1].startswith("verdict: ") and list(
        tmp_path.glob("wandb/offline-run-*/*.wandb")
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--convolutions", "needs --env minigrid-loca"),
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
    with pytest.raises(SystemExit, match="4096 or less"):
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


def test_random_reachers_paper_replay_is_on_disk_and_not_counted_as_memory():
    args = parse(dreamer_reg.Args, dreamer_reg.PRESETS, ["--env", RANDOM_ARM, "--preset", "paper"])
    assert (args.phase1_steps, args.phase2_steps) == (1_500_000, 3_500_000)
    assert dreamer_reg.memory_needs(args, 2_500_000, 0, torch.device("cpu"))["replay"] < 0.5e9


def test_planet_cannot_be_evaluated_before_it_has_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Run, "lap", lambda run, activity: activity == "exploration" and signal.raise_signal(signal.SIGTERM)
    )
    for flags, cause in [([], "143"), (["--evaluate"], "has no model yet")]:
        with pytest.raises(SystemExit, match=cause):
            smoke_run("planet_pm_scimp", "--run-dir", tmp_path, *flags)
