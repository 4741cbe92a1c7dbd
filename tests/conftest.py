import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from envs.errors import short_errors
from envs.flags import parse
from envs.run import Run, read_metrics, read_summary

ROOT = Path(__file__).parent.parent
COSTS = ("wall_seconds", "cpu_seconds", "peak_gigabytes", "timings")
CAR, ROOM, ARM, RANDOM_ARM = "mountaincar-loca", "minigrid-loca", "reacher-loca", "random-reacher-loca"
EACH_SCRIPT = [  # with an environment
    ("dyna_q_reg", CAR),
    ("dyna_q_lofo", ROOM),
    ("dyna_q_pm_simimp", CAR),
    ("dyna_q_pm_scimp", ROOM),
    ("dreamer_reg", RANDOM_ARM),
    ("dreamer_lofo", ARM),
    ("dreamer_pm_scimp", ARM),
    ("planet_reg", ARM),
    ("planet_lofo", RANDOM_ARM),
    ("planet_pm_scimp", ARM),
]

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def command(*flags, script="dreamer_pm_scimp"):
    return [sys.executable, str(ROOT / "algos" / f"{script}.py"), "--preset", "smoke", *map(str, flags)]


def smoke_run(name, *words):
    """A LoCA script's command line, in this process."""
    script = importlib.import_module(f"algos.{name}")
    with short_errors():
        script.main(parse(script.Args, script.PRESETS, ["--preset", "smoke", *map(str, words)]))


def stop_at_each_row(patch):
    """From now on a run gets SIGTERM whenever it logs."""
    log = Run.log
    patch.setattr(Run, "log", lambda *row: os.kill(os.getpid(), signal.SIGTERM) or log(*row))


def environment(**extra):
    """A headless machine with no wandb account."""
    kept = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "MUJOCO_GL") and not k.startswith("WANDB_")}
    return {**kept, "PYTHONPATH": str(ROOT), "WANDB_ERROR_REPORTING": "false", **extra}


def run_script(*flags, cwd=None, **variables):
    return subprocess.run(command(*flags), cwd=cwd, env=environment(**variables), capture_output=True, text=True)


def wandb_history(parts, home):
    """The metrics in offline runs' .wandb files."""
    rows = []
    for part in parts:
        reader = [sys.executable, "-m", "wandb", "leet", "history", part, "--keys=global_step,eval/*,losses/*,charts/*"]
        rows += json.loads(subprocess.check_output(reader, env=environment(WANDB_MODE="offline", HOME=str(home))))[
            "rows"
        ]
    return [{name: value for name, value in row.items() if not name.startswith("_")} for row in rows]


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
