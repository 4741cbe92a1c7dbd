import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from envs.run import read_metrics, read_summary

ROOT = Path(__file__).parent.parent
COSTS = ("wall_seconds", "cpu_seconds", "peak_gigabytes", "timings")

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def command(*flags, script="dreamer_pm_scimp"):
    return [sys.executable, str(ROOT / "algos" / f"{script}.py"), "--preset", "smoke", *map(str, flags)]


def environment(**extra):
    """A headless machine with no wandb account."""
    kept = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "MUJOCO_GL") and not k.startswith("WANDB_")}
    return {**kept, "PYTHONPATH": str(ROOT), "WANDB_ERROR_REPORTING": "false", **extra}


def run_script(*flags, cwd=None, **variables):
    return subprocess.run(command(*flags), cwd=cwd, env=environment(**variables), capture_output=True, text=True)


def weights(folder):
    saved = torch.load(folder / "checkpoint.pt", weights_only=True)["agent"]
    return {name: value for name, value in saved.items() if torch.is_tensor(value)}


def assert_same_run(folder, reference):
    def outcome(run):
        rows = [*read_metrics(run), read_summary(run)]
        return [{name: v for name, v in row.items() if name not in ("charts/SPS", *COSTS)} for row in rows]

    assert outcome(folder) == outcome(reference)
    torch.testing.assert_close(weights(folder), weights(reference), atol=0, rtol=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An unbroken smoke run: its folder and its process. Tests copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    process = run_script("--run-dir", folder, "--capture-video")
    assert process.returncode == 0, process.stderr
    return folder, process
