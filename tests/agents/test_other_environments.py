"""The scripts on environments that are not LoCA's."""

import re
import shlex
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from conftest import ROOT, environment, launch, play, smoke_run, stop_at_each_row
from gymnasium import spaces

from envs.experiment.run import read_metrics, read_summary
from tools.plot import learning_curve
from tools.report import build

SHORT = "--random-steps 1600 --phase1-steps 2400 --phase2-steps 400 --eval-every 400 --num-envs 4 --train-every 200"
DISCRETE, BOUNDED = spaces.Discrete(200, start=5), spaces.Box(0, 30, (2, 1))
FRAMES, CONSTANT = (
    spaces.Box(0, 255, (21, 16, 3), np.uint8),
    spaces.Box(np.array([7, -900]), np.array([7, 900]), dtype=int),
)


class Random(gym.Env):
    """Its episodes terminate at random, some on their first step."""

    def __init__(self, seen, actions, phase=1):
        self.observation_space, self.action_space = seen, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.3, False, {}


class Ledge(gym.Env):
    """Going right pays more, but past 1 the episode terminates. Keeping just short of that earns about 35."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-0.4, 0.4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 0.8, 1)
        return self.place, {}

    def step(self, action):
        self.place = np.maximum(self.place + action, -1)
        return self.place, 1 + self.place[0], self.place[0] > 1, False, {}


gym.register("Ledge-v0", Ledge, max_episode_steps=20)


@pytest.mark.parametrize(
    ("script", "seen", "actions"),
    [
        ("dyna_q_reg", FRAMES, DISCRETE),
        ("dyna_q_lofo", CONSTANT, DISCRETE),
        ("dyna_q_pm_simimp", spaces.Discrete(9), DISCRETE),
        ("dyna_q_pm_scimp", CONSTANT, DISCRETE),
        ("dreamer_reg", spaces.Discrete(9), BOUNDED),
        ("dreamer_lofo", FRAMES, BOUNDED),
        ("dreamer_pm_scimp", CONSTANT, BOUNDED),
        ("planet_reg", FRAMES, BOUNDED),
        ("planet_lofo", CONSTANT, BOUNDED),
        ("planet_pm_scimp", CONSTANT, BOUNDED),
    ],
)
def test_a_script_stops_and_resumes_through_a_change_on_any_spaces(script, seen, actions, tmp_path, monkeypatch):
    gym.register(id := f"mine/{script}-v0", Random, kwargs={"seen": seen, "actions": actions})
    flags = "--env", id, "--run-dir", tmp_path, *SHORT.split(), *["--embedding-updates", 5] * ("_reg" not in script)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        stop_at_each_row(patch)
        smoke_run(script, *flags, *["--predict-termination", "--action-repeat", 2] * (actions is BOUNDED))
    launch(script, "--run-dir", tmp_path)
    summary = read_summary(tmp_path)
    assert summary["phase_scores"] == [None, None] and summary["verdict"] is None and min(summary["phase_returns"]) > 0
    assert read_metrics(tmp_path)[-1]["charts/updates"] > 0


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("dreamer_reg", "--phase1-steps 5500 --train-every 6 --actor-lr 2e-3 --horizon 5"),
        ("planet_reg", "--phase1-steps 4001 --horizon 5 --candidates 50"),
    ],
)
def test_an_agent_learns_from_vectors_to_keep_clear_of_a_termination(script, flags, tmp_path):
    small = "--action-repeat 1 --random-steps 4000 --pretrain-updates 400 --coder-width 32 --recurrent-size 32"
    small += " --latents 4 --sequence-length 4 --eval-every 1e9"
    launch(script, "--env", "Ledge-v0", "--run-dir", tmp_path, *small.split(), *flags.split())
    summary = read_summary(tmp_path)
    assert summary["phase_returns"][0] > 25  # walking off the ledge earns 5, and standing still 18


def test_dense_rewards_make_one_partial_model_which_cannot_raise_an_alarm():
    experiment = play("dreamer_pm_scimp", "--env Pendulum-v1 --action-repeat 2 --random-steps 6000 --phase1-steps 8000")
    assert experiment.record["summary"] == {"partial_models": 1, "alarm_steps": []}


@pytest.mark.parametrize(
    ("script", "env", "cause"),
    [
        ("dyna_q_reg", "Pendulum-v1", "needs discrete actions"),
        ("dyna_q_reg", "reacher-loca", "needs discrete actions"),
        ("planet_reg", "minigrid-loca", "needs continuous actions"),
        ("dreamer_reg", "CartPol-v1", "Did you mean"),
        ("dreamer_reg", "reacher-loca --from-pixels", "observations of its own"),
        ("dreamer_reg", "Pendulum-v1 --cnn-depth 8", "need frames"),
    ],
)
def test_an_environment_that_a_script_cannot_use_leaves_no_folder(script, env, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        launch(script, "--env", *env.split(), "--run-dir", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_run_with_no_optimum_is_filmed_drawn_and_reported_by_its_returns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    smoke_run("dyna_q_reg", "--env", "gymnasium:CartPole-v1", *SHORT.split(), "--capture-video")
    (folder,) = tmp_path.glob("runs/dyna_q_reg__gymnasium-CartPole-v1__*")
    build.main([folder])
    (earned,) = read_summary(folder)["phase_returns"]
    assert f"| no verdict | return {earned:.2f} |" in (tmp_path / "report/report.md").read_text()
    assert (folder / "videos/phase1.gif").exists() and earned in learning_curve(folder).axes[0].lines[-1].get_ydata()


def test_the_manuals_environment_gives_the_verdict_that_it_promises(tmp_path):
    example = r"```python\n(.*?)```\n\n```sh\npython (\S+) (.*?)\n"
    ((code, script, flags),) = re.findall(example, (ROOT / "docs/other_environments.md").read_text(), re.DOTALL)
    (tmp_path / "corridor.py").write_text(code)
    words = sys.executable, ROOT / script, *shlex.split(flags)
    assert subprocess.check_output(words, cwd=tmp_path, env=environment(), text=True).endswith("verdict: adaptive\n")


def test_pixels_stand_in_for_observations_that_no_script_could_use_and_one_phase_has_no_second(tmp_path):
    flags = "--env minigrid:MiniGrid-Empty-5x5-v0 --from-pixels --random-steps 100 --phase1-steps 200 --num-envs 2"
    smoke_run("dyna_q_reg", *flags.split(), "--run-dir", tmp_path)
    assert len(read_summary(tmp_path)["random_returns"]) == 1
    with pytest.raises(SystemExit, match="more --phase1-steps"):
        launch("dyna_q_reg", "--run-dir", tmp_path, "--phase2-steps", 10**5)
