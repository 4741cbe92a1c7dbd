"""The agents learn, and partial models adapt where the regular agent does not. Each goes through its command line."""

import gymnasium as gym
import numpy as np
import pytest
from conftest import ARM, ROOM, launch
from gymnasium.spaces import Box, Discrete

from envs.experiment.run import read_summary
from envs.loca import REWARDS, Axis, LoCAVectorEnv
from envs.schedule import ENVIRONMENT_IDS


class Slider(LoCAVectorEnv):
    """A bar that the action slides from -1 to 1. T1 is the right end, which it cannot leave, and T2 the left."""

    episode_steps, discount, map_axes = 20, 1.0, (Axis("x", -1, 1, 8), Axis("", -1, 1, 1))
    single_observation_space, single_action_space = Box(0, 255, (64, 64, 3), np.uint8), Box(-1, 1, (1,))
    SPEED, END = 0.5, 0.6

    def __init__(self, num_envs, setup, phase, evaluation, action_repeat=1, renderer=None):
        super().__init__(num_envs, setup, phase, evaluation, action_repeat)
        self.x = np.zeros((num_envs, 1))

    @property
    def state(self):
        return self.x.copy()

    def observe(self):
        row = 255 * np.exp(-(((np.linspace(-1.2, 1.2, 64) - self.x) / 0.25) ** 2))
        return np.tile(row.astype(np.uint8)[:, None, :, None], (1, 64, 1, 3))

    def optimal_returns(self):
        x, direction = self.x[:, 0], 1 if self.phase == 1 else -1
        return REWARDS[self.phase].max() * (self.episode_steps - (self.END - direction * x) // self.SPEED)

    def survey(self):
        x = self.map_axes[0].centres()[:, None]
        return x, np.zeros_like(x, np.float32), np.hstack([x, 0 * x])

    def _draw_starts(self, count):
        low, high = (-0.5, 0.5) if self.evaluation else (self.END, 1) if self.phase == 2 else (-1, 1)
        return self.np_random.uniform(low, high, (count, 1))

    def _place(self, which, states):
        self.x[which] = states

    def _move(self, actions):
        self.x = np.clip(self.x + self.SPEED * actions, np.where(self.x >= self.END, self.END, -1), 1)
        return np.hstack([self.x >= self.END, self.x <= -self.END]), np.zeros(self.num_envs, bool)


class Corridor(Slider):
    """The bar moves among nine places, and either end finishes the episode. The zone is the place next to T1."""

    discount, single_action_space = 0.99, Discrete(3)

    def optimal_returns(self):
        distances = 4 * (1 - self.x[:, 0] * (1 if self.phase == 1 else -1))
        return REWARDS[self.phase].max() * self.discount ** (distances - 1)

    def survey(self):
        x = np.linspace(-0.75, 0.75, 7)[:, None]
        return x, np.zeros(7, int), np.hstack([x, 0 * x])

    def _draw_starts(self, count):
        low, high = (-2, 2) if self.evaluation else (3, 3) if self.phase == 2 else (-3, 3)
        return self.np_random.integers(low, high + 1, (count, 1)) / 4

    def _move(self, actions):
        self.x = np.clip(self.x + (actions[:, None] - 1) / 4, np.where(self.x >= 0.75, 0.75, -1), 1)
        return np.hstack([self.x == 1, self.x == -1]), np.abs(self.x[:, 0]) == 1


gym.register("Slider-v0", vector_entry_point=Slider)
gym.register("Corridor-v0", vector_entry_point=Corridor)
SHORT = """--frame-size 8 --random-steps 8000 --phase1-steps 14000 --phase2-steps 3000 --train-every 128 --width 32
--joint-width 32 --input-gain 1 --pretrain-rounds 30 --planning-starts 32 --planning-updates 8
--planning-batch-size 32 --batch-size 64 --average-rate 0.2 --eval-every 1e6 --first-eval 1e6 --final-episodes 32"""


@pytest.mark.parametrize(
    ("script", "flags", "verdict"),
    [("dyna_q_pm_scimp", "--alarm-random-steps 128 --burst-rounds 20", "adaptive"), ("dyna_q_reg", "", "non-adaptive")],
)
def test_with_dyna_q_partial_models_adapt_and_reg_does_not(script, flags, verdict, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT_IDS, ROOM, "Corridor-v0")
    launch(script, "--env", ROOM, "--run-dir", tmp_path, *SHORT.split(), *flags.split())
    assert read_summary(tmp_path)["verdict"] == verdict


SMALL = """--action-repeat 1 --frame-size 8 --random-steps 6400 --phase1-steps 8000 --phase2-steps 2400 --train-every 16
--pretrain-updates 300 --eval-every 1e6 --first-eval 1e6 --final-episodes 32 --coder-width 32 --recurrent-size 32
--latents 6 --width 32 --sequence-length 5 --horizon 4 --model-lr 4e-3 --embedding-updates 200
--alarm-random-steps 400 --refit-updates 60"""


@pytest.mark.parametrize(
    ("script", "flags"),
    [("dreamer_pm_scimp", "--classes 6 --actor-lr 4e-3 --burst-updates 100"), ("planet_pm_scimp", "--candidates 100")],
)
def test_a_pixel_agent_learns_a_small_task_and_adapts(script, flags, tmp_path, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT_IDS, ARM, "Slider-v0")
    launch(script, "--run-dir", tmp_path, *SMALL.split(), *flags.split())
    assert read_summary(tmp_path)["verdict"] == "adaptive"
