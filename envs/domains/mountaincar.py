"""MountainCarLoCA: T1 is the top of the right-hand hill, and T2 is coming to rest in the valley."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from PIL import Image, ImageDraw
from scipy import sparse

from envs.domains.value_iteration import optimal_values
from envs.loca import Axis, LoCAEnv, LoCAVectorEnv, Setup

# Boxes are (low, high) of (position, velocity).
LOW, HIGH = SPACE = np.array([[-1.2, -0.07], [0.5, 0.07]])
ZONE = np.array([[0.4, 0.0], [0.5, 0.07]])
EVALUATION_STARTS = np.array([[-0.2, -0.01], [-0.1, 0.01]])
FORCE, GRAVITY = 0.001, 0.0025
PUSH_RIGHT = 2
GRID = 301  # points a side for value iteration


def in_zone(states: np.ndarray) -> np.ndarray:
    return (states >= ZONE[0]).all(-1)


def in_target(states: np.ndarray) -> np.ndarray:
    """[state, 2]: whether each is in T1 and in T2."""
    position, velocity = states.T
    return np.stack([(position >= 0.5) & (velocity >= 0), (position + 0.52) ** 2 + 100 * velocity**2 <= 0.07**2], 1)


def drive(states: np.ndarray, actions: Any, slipped: Any) -> np.ndarray:
    """gymnasium's dynamics, except in the zone: there the car is pushed right unless it slips, and never rolls back."""
    (position, velocity), trapped = states.T, in_zone(states)
    push = np.where(trapped & ~slipped, PUSH_RIGHT, actions) - 1
    velocity = np.clip(velocity + FORCE * push - GRAVITY * np.cos(3 * position), LOW[1] * ~trapped, HIGH[1])
    position = np.clip(position + velocity, LOW[0], HIGH[0])
    return np.stack([position, np.where((position == LOW[0]) & (velocity < 0), 0, velocity)], 1)


def _interpolation(states: np.ndarray) -> sparse.csr_array:
    """The bilinear weight of each grid point in each state, [state, GRID²]."""
    scaled = (np.clip(states, LOW, HIGH) - LOW) / (HIGH - LOW) * (GRID - 1)
    corners = np.minimum(scaled.astype(int), GRID - 2)[:, None] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    weights, columns = (1 - np.abs(corners - scaled[:, None])).prod(-1), corners @ np.array([GRID, 1])
    return sparse.csr_array(
        (weights.ravel(), columns.ravel(), np.arange(0, weights.size + 1, 4)), (len(states), GRID**2)
    )


@cache
def _grid_values(pays: tuple[float, ...], slippery: bool) -> np.ndarray:
    states = np.stack(np.meshgrid(*np.linspace(LOW, HIGH, GRID).T, indexing="ij"), -1).reshape(-1, 2)

    def outcomes(slipped: bool) -> list[tuple[np.ndarray, sparse.csr_array]]:
        reached = [drive(states, action, np.array(slipped)) for action in range(3)]
        return [
            (in_target(to) @ np.array(pays), ~in_target(to).any(1, keepdims=True) * _interpolation(to))
            for to in reached
        ]

    return optimal_values(outcomes(False), outcomes(True), slippery & in_zone(states), MountainCarLoCA.discount)


class MountainCarLoCA(LoCAVectorEnv):
    """The state, and the observation, is position and velocity. Actions push left, not at all, or right."""

    episode_steps = 500
    discount = 0.99
    map_axes = Axis("position", LOW[0], HIGH[0], 85), Axis("velocity", LOW[1], HIGH[1], 70)

    def __init__(
        self, num_envs: int = 1, setup: Setup = "loca", phase: int = 1, evaluation: bool = False, **options: Any
    ) -> None:
        self.single_observation_space = Box(LOW.astype(np.float32), HIGH.astype(np.float32))
        self.single_action_space = Discrete(3)
        super().__init__(num_envs, setup, phase, evaluation, **options)
        self.cars = np.zeros((num_envs, 2))

    @property
    def state(self) -> np.ndarray:
        return self.cars.copy()

    def observe(self) -> np.ndarray:
        return self.cars.astype(np.float32)

    def picture(self, observation: np.ndarray) -> np.ndarray:
        def pixel(position: float) -> tuple[float, float]:
            return 8 + (position - LOW[0]) * 66, 42 - 28 * np.sin(3 * position)

        canvas = ImageDraw.Draw(image := Image.new("RGB", (128, 80), "white"))
        canvas.line([pixel(position) for position in np.linspace(LOW[0], HIGH[0], 60)], "grey")
        for position, colour in [(0.5, "#D55E00"), (-0.52, "#009E73"), (float(observation[0]), "black")]:
            canvas.circle(pixel(position), 3, colour)
        return np.array(image)

    def optimal_returns(self) -> np.ndarray:
        return _interpolation(self.cars) @ _grid_values(tuple(self.pays), self.slippery)

    def survey(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every action from the centre of each cell, T2's included, or it would show only as a thin ring."""
        centres = np.stack(np.meshgrid(*(axis.centres() for axis in self.map_axes)), -1).reshape(-1, 2)
        states = centres.repeat(3, 0)
        return states, np.arange(len(states)) % 3, states

    def _draw_starts(self, count: int) -> np.ndarray:
        box = EVALUATION_STARTS if self.evaluation else ZONE if self.starts_in_zone else SPACE
        drawn = self.np_random.uniform(box[0], box[1], (count, 2))
        return drawn[~in_target(drawn).any(1)]

    def _place(self, which: np.ndarray, states: np.ndarray) -> None:
        self.cars[which] = states

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.cars = drive(self.cars, *self._slip(actions, in_zone(self.cars)))
        reached = in_target(self.cars)
        return reached, reached[:, 0] | reached[:, 1]


class MountainCarLoCAEnv(LoCAEnv):
    batch_class, has_time_limit_wrapper = MountainCarLoCA, True
