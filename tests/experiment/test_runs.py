"""The script as its users meet it: flags, the run's folder, stopping and resuming, and bad input."""

import errno
import json
import os
import pty
import re
import shlex
import shutil
import signal
import socket
import subprocess
import termios
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_same_run, command, environment, launch, run_script, smoke_run, wandb_history, weights
from PIL import Image

import envs
from algos import dreamer_pm_scimp as dreamer
from envs.experiment.flags import parse
from envs.experiment.run import read_metrics, read_summary
from tools.plot import learning_curve


def flags(*words):
    return parse(dreamer.Args, dreamer.PRESETS, [str(word) for word in words])


main = partial(smoke_run, "dreamer_pm_scimp")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def unfinished(finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "run")
    (folder / "summary.json").unlink()
    return folder


def test_a_run_leaves_its_record_and_a_clean_log(finished):
    folder, process = finished
    summary, rows, config = read_summary(folder), read_metrics(folder), json.loads((folder / "config.json").read_text())
    assert process.stderr == "" and "\r" not in process.stdout and process.stdout.startswith("memory: about")
    assert process.stdout.endswith(f"verdict: {summary['verdict']}\n")
    assert summary["partial_models"] == 3 and len(summary["alarm_steps"]) == 1 and summary["alarm_steps"][0] > 32_000
    scores = {row["global_step"]: row["eval/score"] for row in rows}
    assert (summary["phase1_score"], summary["phase2_score"]) == (scores[32_000], scores[40_000])
    assert {"eval/episodic_return", "eval/optimal_return", "charts/SPS", "losses/kl", "losses/actor"} <= set(rows[1])
    assert config["format_version"] == 3 and config["settings"]["preset"] == "smoke" and config["versions"]["torch"]
    for phase in (1, 2):
        with Image.open(folder / f"videos/phase{phase}.gif") as video:
            assert video.n_frames > 1


def test_the_learning_curve_shows_the_rows(finished):
    agent = next(line for line in learning_curve(finished[0]).axes[0].lines if line.get_label() == "agent")
    assert agent.get_ydata().tolist() == [row["eval/episodic_return"] for row in read_metrics(finished[0])]


def test_a_finished_run_is_reported_and_evaluated_without_being_changed(finished, capsys):
    folder, before = finished[0], contents(finished[0])
    main("--run-dir", folder)
    assert finished[1].stdout.endswith(capsys.readouterr().out)
    main("--run-dir", folder, "--evaluate")
    assert f"phase 2: score {read_summary(folder)['phase2_score']:.3f}" in capsys.readouterr().out
    main("--run-dir", folder, "--evaluate", "--seed", 9, "--final-episodes", 7)
    assert "7 episodes" in capsys.readouterr().out
    assert contents(folder) == before


def test_evaluation_does_not_change_training_and_nothing_opens_a_socket(finished, tmp_path, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.chdir(tmp_path)
    main("--eval-every", 3000, "--eval-episodes", 3)
    (folder,) = Path("runs").iterdir()
    torch.testing.assert_close(weights(folder), weights(finished[0]), atol=0, rtol=0)


# -------------------------------------------------------------------------------------------- Stopping and resuming


def signal_at(words, text, number, **options):
    """Run a command, and send it a signal when it prints the text. Returns its status and the rest of its output."""
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True, **options) as process:
        next(line for line in process.stdout if text in line)
        process.send_signal(number)
        rest = process.stdout.read()
    return process.returncode, rest


def test_ctrl_c_and_sigterm_save_and_the_printed_command_carries_on_exactly(finished, tmp_path, monkeypatch):
    words = command()
    for text, number in [("rewards 0, 2, 4", signal.SIGINT), ("alarm", signal.SIGTERM)]:
        status, rest = signal_at(words, text, number, cwd=tmp_path)
        assert status == 128 + number
        words = shlex.split(rest.splitlines()[-1])
    monkeypatch.chdir(tmp_path)
    launch("dreamer_pm_scimp", *words[2:])
    assert_same_run(tmp_path / words[-1], finished[0])


def test_kill_9_loses_and_doubles_no_row(finished, tmp_path):
    folder = tmp_path / "a run; $(with) odd 'name'"
    signal_at(command("--run-dir", folder, "--checkpoint-seconds", 0.3), "3 partial models", signal.SIGKILL)
    signal_at(command("--run-dir", folder), "alarm", signal.SIGKILL)  # rows have been logged since the checkpoint
    main("--run-dir", folder)
    assert_same_run(folder, finished[0])


@pytest.mark.parametrize("victim", ["checkpoint.pt", ".npz"])
def test_a_save_cut_short_or_out_of_space_keeps_the_one_before(finished, tmp_path, monkeypatch, victim):
    replace = Path.replace

    def failing(source, target):
        if target.name.endswith(victim) and (tmp_path / "metrics.jsonl").stat().st_size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(Path, "replace", failing)
        main("--run-dir", tmp_path, "--checkpoint-seconds", 0.2)
    (tmp_path / "checkpoint.pt.partial").write_bytes(b"half of a file, as kill -9 leaves it")
    main("--run-dir", tmp_path)
    assert_same_run(tmp_path, finished[0])


def test_a_non_finite_loss_stops_the_run_and_keeps_a_good_checkpoint(tmp_path):
    with pytest.raises(SystemExit, match="not finite"):
        main("--run-dir", tmp_path, "--model-lr", 1e15, "--random-steps", 1600, "--checkpoint-seconds", 0)
    assert all(value.isfinite().all() for value in weights(tmp_path).values())


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    terminal, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 100))
    words, shown = (
        command("--run-dir", tmp_path, "--random-steps", 8000, "--phase1-steps", 9000, "--phase2-steps", 0),
        b"",
    )
    with subprocess.Popen(words, env=environment(), stdout=device, stderr=device), suppress(OSError):
        os.close(device)
        while chunk := os.read(terminal, 4096):
            shown += chunk
    os.close(terminal)
    assert re.search(rb"\d+%\|.*\d\d:\d\d left", shown)


# --------------------------------------------------------------------------------------------------------- Bad input


@pytest.mark.parametrize("typed", ["1e6", "1_000_000", "1000000", "1.0E6"])
def test_step_counts_as_people_type_them(typed):
    steps = flags("--phase1-steps", typed).phase1_steps
    assert steps == 10**6 and isinstance(steps, int)


def test_a_flag_beats_the_preset():
    args = flags("--horizon", 7, "--preset", "paper")
    assert (args.horizon, args.latents, args.renderer) == (7, 32, "mujoco")


@pytest.mark.parametrize(
    "words",
    "--preset fast|--setup loca3|--phase1-steps -5|--phase1-steps 0|--phase1-steps 1.5|--seed nan|"  # noqa: SIM905
    "--phase2-steps lots|--discount 1.1|--model-lr 0|--model-lr inf|--num-envs 1e9|--threads 1e10|--no-such 1".split(
        "|"
    ),
)
def test_a_senseless_flag_is_named(words, capsys):
    with pytest.raises(SystemExit) as stop:
        flags(*words.split())
    assert stop.value.code == 2 and words.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--device cuda:99", "cuda:99 is not available"),
        ("--device gpu", "gpu is not available"),
        ("--action-repeat 7", "action repeat must divide"),
        ("--sequence-length 1000", "--sequence-length"),
        ("--phase1-steps 1e3", "must exceed --random-steps"),
        ("--embedding-batch-size 1e5", "needs about .* GB of memory"),
        ("--cnn-depth 8", "--frame-size 64"),
        ("--phase1-steps 1e14", r"needs about .* GB of memory \(replay"),
        ("--width 1e5", "needs about .* GB of memory"),
        ("--evaluate", "holds a checkpoint"),
    ],
)
def test_an_impossible_run_is_refused_before_it_writes(words, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        main("--run-dir", tmp_path / "run", *words.split())
    assert not list(tmp_path.iterdir())


def refused(folder, cause, *words):
    before = contents(folder)
    with pytest.raises(SystemExit, match=cause):
        main("--run-dir", folder, *words)
    assert contents(folder) == before


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    refused(tmp_path / "file" / "run", "cannot write to")


def test_a_folder_in_use(unfinished):
    with envs.Run("dreamer_pm_scimp", {"run_dir": unfinished}):
        refused(unfinished, "in use by another run")


def test_a_folder_made_with_other_settings(finished):
    refused(finished[0], r"other settings: --seed 1 \(not 2\)", "--seed", 2)


def test_a_folder_with_somebody_elses_files(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    refused(tmp_path, "no config.json")
    (tmp_path / "config.json").write_text('{"mine": 1}')
    refused(tmp_path, "does not describe a run")


@pytest.mark.parametrize("name", ["checkpoint.pt", "replay/agent.replay.frames-000000.npz"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint(unfinished, name, damage):
    with (unfinished / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"global_step": 99999}\n')  # logged after the checkpoint; a refused resume must keep it
    data = bytearray((path := unfinished / name).read_bytes())
    middle = slice(len(data) // 2, len(data) // 2 + 200)
    data[middle] = bytes(byte ^ 1 for byte in data[middle])
    path.unlink() if damage == "gone" else path.write_bytes(data[: middle.start] if damage == "cut" else data)
    refused(unfinished, f"{name} is damaged or missing")


# ------------------------------------------------------------------------------------------------------------- wandb


def test_tracking_without_an_account_says_so(tmp_path):
    process = run_script("--track", cwd=tmp_path, HOME=str(tmp_path))
    assert process.returncode == 1 and "needs a wandb account" in process.stderr and "Traceback" not in process.stderr
    assert not (tmp_path / "runs").exists()


def test_an_offline_run_keeps_its_id_and_steps_across_a_resume(finished, tmp_path):
    folder, offline = tmp_path / "run", {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    words = [
        "env",
        *(f"{k}={v}" for k, v in offline.items()),
        *command("--run-dir", folder, "--track", "--capture-video"),
    ]
    assert "Traceback" not in signal_at(words, "alarm", signal.SIGTERM, stderr=subprocess.STDOUT)[1]
    process = run_script("--run-dir", folder, WANDB_SILENT="true", **offline)  # the folder remembers --track
    assert (process.returncode, process.stderr) == (0, "") and process.stdout.splitlines()[-1].startswith("verdict: ")
    assert_same_run(folder, finished[0])

    parts = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert [part.name for part in parts] == [f"run-{json.loads((folder / 'config.json').read_text())['id']}.wandb"] * 2
    assert wandb_history(parts, tmp_path) == read_metrics(folder)
    assert len(list(folder.glob("wandb/offline-run-*/files/media/videos/*.gif"))) == 2


def test_run_all_says_which_python_it_needs(tmp_path):
    for name in ("run_all.sh", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    process = subprocess.run([tmp_path / "run_all.sh", "demo"], env=environment(PYTHON="false"), capture_output=True)
    assert process.returncode == 1 and process.stderr.count(b"\n") == 1 and b"3.11 or 3.12" in process.stderr
