"""Runs that are lengthened, edited, cut off from their terminal, or asked for something too late."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from conftest import (
    ARM,
    ROOM,
    TMAZE,
    assert_same_run,
    command,
    environment,
    launch,
    smoke_run,
    stop_at_each_row,
    weights,
)

from algos import dreamer_reg, tmaze_adaptive_prioritization
from envs.errors import UserError
from envs.experiment.base import pick_device
from envs.experiment.flags import parse
from envs.experiment.run import read_config, read_metrics, read_summary
from tools.report import records

pytestmark = pytest.mark.usefixtures("short_evaluations")

REG = "dyna_q_reg"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    smoke_run(REG, "--env", ROOM, "--run-dir", folder := tmp_path_factory.mktemp("whole"))
    return folder


@pytest.mark.parametrize("short", ["--phase2-steps 1000", "--phase2-steps 0 --phase1-steps 11000 --eval-every 300"])
def test_a_finished_run_that_is_lengthened_equals_one_that_was_that_long(short, whole, tmp_path):
    smoke_run(REG, "--env", ROOM, "--run-dir", tmp_path, *short.split())
    rows = read_metrics(tmp_path)
    launch(REG, "--run-dir", tmp_path, "--phase1-steps", 12_000, "--phase2-steps", 4000, "--eval-every", 2000)
    for name in ("checkpoint.pt", "phase1.pt"):
        ends = [torch.load(folder / name)["schedule"]["phase_ends"] for folder in (tmp_path, whole)]
        assert ends[0] == ends[1]
    torch.testing.assert_close(weights(tmp_path), weights(whole), atol=0, rtol=0)
    assert read_summary(tmp_path)["phase_scores"] == read_summary(whole)["phase_scores"]
    assert read_metrics(tmp_path)[: len(rows)] == rows
    assert records.read_run(tmp_path).settings == records.read_run(whole).settings


def test_lofo_finds_room_for_the_frames_of_a_lengthened_run(tmp_path):
    flags = "--env", ARM, "--local-capacity", 10**6, "--random-steps", 4000, "--phase2-steps", 0, "--train-every", 10**6
    smoke_run("planet_lofo", "--run-dir", tmp_path, *flags, "--phase1-steps", 5000)
    launch("planet_lofo", "--run-dir", tmp_path, "--phase1-steps", 9000)
    assert read_metrics(tmp_path)[-1]["global_step"] >= 9000


def test_the_t_maze_is_lengthened_too(tmp_path):
    for steps in (400, 1000):
        launch(TMAZE, "--run-dir", tmp_path, "--total-steps", steps, "--log-every", 50, "--num-seeds", 2)
    curve = records.read_run(tmp_path).curve
    assert curve["steps"] == [*range(50, 1001, 50)] and curve["quarters"] == [400, 500, 750, 1000]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--phase1-steps 13000", "phase 1 cannot be lengthened"),
        ("--phase2-steps 3000", "other settings: --phase2-steps 4000"),
        ("--matmul-precision medium", "other settings: --matmul-precision highest"),
        ("--track", "finished without --track"),
        ("--capture-video", "add --evaluate"),
    ],
)
def test_what_a_finished_run_cannot_do_is_refused_and_nothing_is_lost(flags, cause, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(SystemExit, match=cause):
        launch(REG, "--run-dir", folder, *flags.split())
    assert (read_config(folder), read_summary(folder)) == (read_config(whole), read_summary(whole))
    assert read_metrics(folder) == read_metrics(whole)


def test_metrics_that_an_editor_has_saved_read_and_resume_as_clean_ones_do(whole, tmp_path, monkeypatch):
    def save_as(encoding, newline, end):
        rows = map(json.dumps, read_metrics(tmp_path))
        (tmp_path / "metrics.jsonl").write_bytes((newline.join(rows) + end).encode(encoding))

    stop_at_each_row(monkeypatch)
    for way in [("utf-8-sig", "\r\n", "\r\n"), ("utf-8", "\n", ""), ("utf-16", "\r\n", "\r\n\r\n ")]:
        with pytest.raises(SystemExit, match="143"):
            smoke_run(REG, "--env", ROOM, "--run-dir", tmp_path)
        save_as(*way)
    monkeypatch.undo()
    launch(REG, "--run-dir", tmp_path)
    save_as("utf-8-sig", "\r\n", "")
    assert_same_run(tmp_path, whole)


def test_a_run_whose_reader_has_gone_still_saves_and_says_why_it_stopped(tmp_path):
    words = command("--env", ROOM, "--run-dir", tmp_path, "--phase2-steps", 10**6, script=REG)
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        next(line for line in process.stdout if line.startswith(b"step"))
        process.stdout.close()
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and torch.load(tmp_path / "checkpoint.pt")["schedule"]["global_step"] >= 10_000


@pytest.mark.parametrize("envs", [1, 32])  # with one, the model is pretrained and Q is not
def test_networks_that_were_never_updated_get_no_verdict(envs, tmp_path):
    flags = "--random-steps", 100, "--phase1-steps", 101, "--phase2-steps", 1, "--num-envs", envs
    smoke_run("dyna_q_lofo", "--env", ROOM, *flags, "--run-dir", tmp_path)
    assert read_summary(tmp_path)["verdict"] is None and len(read_summary(tmp_path)["random_scores"]) == 2


def test_a_gpu_with_too_old_a_driver_is_passed_over_with_a_reason(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert pick_device("auto").type == "cpu" and "driver" in capsys.readouterr().out
    with pytest.raises(UserError, match="not available"):
        pick_device("cuda")


def test_flags_as_a_wandb_sweep_types_them():
    words = ["--layer_norm=False", "--track=true", "--compile", "False", "--rewards=[[4, 2], [-1.5, 2]]"]
    args = parse(dreamer_reg.Args, dreamer_reg.PRESETS, [*words, "--model_lr=1e-05", "--wandb_project_name=False"])
    assert (args.layer_norm, args.track, args.compile, args.rewards) == (False, True, False, [[4, 2], [-1.5, 2]])
    assert (args.model_lr, args.wandb_project_name) == (1e-5, "False")
    assert parse(tmaze_adaptive_prioritization.Args, {}, ["--step_size=[0.1, 1]"]).step_size == [0.1, 1]


def test_a_script_runs_beside_a_folder_called_envs_and_without_what_windows_lacks(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/__init__.py").write_text("raise SystemExit('not ours')")
    code = """if True:
        import algos.dyna_q_reg as script, psutil, signal, sys, types, torch._dynamo
        from envs.experiment import console, run
        del signal.SIGHUP
        sys.modules["resource"] = None
        console.sys = run.sys = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
        psutil.Process.memory_info = lambda _: types.SimpleNamespace(peak_wset=7e9)
        script.Experiment.launch(script.train, script.Args, script.PRESETS, sys.argv[1:])
    """
    flags = "--preset", "smoke", "--env", ROOM, "--phase2-steps", "0"
    output = subprocess.check_output([sys.executable, "-c", code, *flags], cwd=tmp_path, env=environment(), text=True)
    assert "peak_gigabytes: 7" in output
