import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch

from envs import Task
from envs.domains.reacher.env import ReacherLoCA
from envs.experiment import maps
from envs.experiment.flags import preset_values
from envs.experiment.loca import Context, Experiment
from envs.experiment.run import Run, read_metrics, read_summary
from envs.experiment.tmaze import TMazeExperiment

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
    ("dreamer_curious_replay", ARM),
    ("dreamer_pm_scimp", ARM),
    ("planet_reg", ARM),
    ("planet_lofo", RANDOM_ARM),
    ("planet_pm_scimp", ARM),
]
TMAZE = "tmaze_adaptive_prioritization"
SHIPPED = [*(name for name, _ in EACH_SCRIPT), TMAZE]  # the tests leave a user's own scripts alone
CPU = torch.device("cpu")

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)


def command(*flags, script="dreamer_pm_scimp"):
    return [sys.executable, str(ROOT / "algos" / f"{script}.py"), "--preset", "smoke", *map(str, flags)]


def launch(name, *words, kind=Experiment):
    """A script's command line, in this process."""
    script = importlib.import_module(f"algos.{name}")
    kind = TMazeExperiment if name == TMAZE else kind
    kind.launch(script.train, script.Args, getattr(script, "PRESETS", None), [str(word) for word in words])


def smoke_run(name, *words):
    launch(name, "--preset", "smoke", *words)


def play(name, flags="", until=lambda experiment: False, edit=lambda new, experiment: None):
    """A script's own loop, with `smoke` unless the flags say otherwise, and no evaluations. Returns the experiment.

    `until` is asked between turns, and `edit` may change transitions on their way to the agent.
    """

    class Ended(Exception):
        pass

    class Watched(Experiment):
        def step(self, actions):
            edit(new := super().step(actions), self)
            return new

        def measure(self):
            if until(self) or not self.going:
                raise Ended(self)

    with tempfile.TemporaryDirectory() as folder, pytest.raises(Ended) as ended:
        launch(
            name, *["--preset", "smoke"] * ("--preset" not in flags), "--run-dir", folder, *flags.split(), kind=Watched
        )
    return ended.value.args[0]


def settings(script, preset="smoke", env=None, **changes):
    env = env or script.Args.env
    return script.Args(**preset_values(script.PRESETS, preset, env) | changes, env=env)


def frames_context(args, capacity=0):
    return Context((args.channels, args.frame_size, args.frame_size), 2, CPU, capacity, np.random.default_rng(0))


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
        reader = [
            sys.executable,
            "-m",
            "wandb",
            "leet",
            "history",
            part,
            "--keys=global_step,eval/*,losses/*,charts/*,clusters/*",
        ]
        rows += json.loads(subprocess.check_output(reader, env=environment(WANDB_MODE="offline", HOME=str(home))))[
            "rows"
        ]
    return [{name: value for name, value in row.items() if not name.startswith("_")} for row in rows]


def tensors(saved, path=""):
    """All those in a part of a checkpoint, by where they are."""
    if torch.is_tensor(saved):
        return {path: saved}
    items = saved.items() if isinstance(saved, dict) else enumerate(saved) if isinstance(saved, list | tuple) else []
    return {name: value for key, item in items for name, value in tensors(item, f"{path}/{key}").items()}


def weights(folder):
    return tensors(torch.load(folder / "checkpoint.pt", weights_only=True)["agent"])


def assert_same_run(folder, reference):
    def outcome(run):
        rows = [*read_metrics(run), read_summary(run)]
        return [{name: v for name, v in row.items() if name not in ("charts/SPS", *COSTS)} for row in rows]

    assert outcome(folder) == outcome(reference)
    torch.testing.assert_close(weights(folder), weights(reference), atol=0, rtol=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def each_optimum_once():
    """Many tests evaluate from the same starts, and Reacher's optimum takes half a second."""

    def remembered(env):
        key = (
            env.setup,
            env.phase,
            *env.pays,
            env.episode_steps,
            env.state.tobytes(),
            str(env.np_random.bit_generator.state),
        )
        if key not in found:
            found[key] = optimal_returns(env)
        return found[key].copy()

    found, optimal_returns = {}, ReacherLoCA.optimal_returns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReacherLoCA, "optimal_returns", remembered)
        yield


@pytest.fixture(scope="session", autouse=True)
def each_survey_once():
    """Reacher's takes a second."""

    def remembered(task, phase):
        if not str(task.spec.vector_entry_point).startswith("envs.domains.reacher"):
            return surveyed(task, phase)
        key = task.env, repr(task.options), tuple(task.rewards[phase - 1])
        found[key] = found.get(key) or list(surveyed(task, phase))
        return iter(found[key])

    found, surveyed = {}, maps.surveyed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(maps, "surveyed", remembered)
        yield


def shorten_evaluations(patch):
    """To 50 steps. They are most of a smoke run's time, and many tests only ask whether two runs agree."""

    def short(task, num_envs, phase=1, evaluation=False):
        options = task.options | ({"max_episode_steps": 50} if evaluation else {})
        return make(replace(task, options=options), num_envs, phase, evaluation)

    make = Task.make
    patch.setattr(Task, "make", short)


@pytest.fixture(scope="module")
def short_evaluations():
    with pytest.MonkeyPatch.context() as patch:
        shorten_evaluations(patch)
        yield


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """An unbroken smoke run: its folder and its process. Tests copy the folder before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    process = run_script("--run-dir", folder, "--capture-video")
    assert process.returncode == 0, process.stderr
    return folder, process
