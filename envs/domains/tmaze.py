"""The T-maze of "Learning to Prioritize Planning Updates". With the default lengths its cells are

L 4 5 6 7 8 R
      3
      2
      1
      0  start
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from envs.errors import UserError
from envs.loca import warn_of_step_after_end

MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])  # up, right, down, left
NO_SLIP = len(MOVES)
START = 0
RECORD = "record.npz"  # in a run's folder: each learner's total reward over time, and its priorities at each quarter


class TMaze:
    """The rules, for any number of walkers. `convert` turns the table of moves into another library's array."""

    def __init__(
        self,
        stem_length: int = 4,
        arm_length: int = 2,
        swap_period: int = 600,
        epsilon: float = 0.05,
        convert: Callable[[np.ndarray], Any] = np.asarray,
    ) -> None:
        if min(stem_length, arm_length, swap_period) < 1:
            raise UserError("the stem length, the arm length and the swap period must be at least 1")
        if not 0 <= epsilon <= 1:
            raise UserError(f"epsilon must be from 0 to 1, not {epsilon}")
        self.stem_length, self.swap_period, self.epsilon = stem_length, swap_period, epsilon
        bar = [*range(-arm_length, arm_length + 1), -arm_length - 1, arm_length + 1]
        self.places = [(0, y) for y in range(stem_length)] + [(x, stem_length) for x in bar]  # the cells, L and R
        self.cells = len(self.places) - 2
        index = {place: cell for cell, place in enumerate(self.places)}
        self.reached = np.array(  # [cell, move]; a wall means staying put
            [[index.get(tuple(self.places[cell] + move), cell) for move in MOVES] for cell in range(self.cells)]
        )
        taken = [[*range(NO_SLIP), action] for action in range(len(MOVES))]
        self.table = convert(self.reached[:, taken])  # [cell, action, slip]

    def slips(self, uniforms: np.ndarray) -> np.ndarray:
        """For each number in [0, 1): with probability ε the uniform move that replaces the action, else NO_SLIP."""
        return sum(
            (uniforms >= self.epsilon * (move + 1) / len(MOVES) for move in range(len(MOVES))), np.int8(0)
        ).astype(int)

    def move(self, cells: Any, actions: Any, slips: Any, episodes: Any) -> tuple[Any, Any]:
        """The cells reached, and whether they pay, once `episodes` episodes have ended. L and R end an episode."""
        reached = self.table[cells, actions, slips]
        return reached, reached == self.cells + episodes // self.swap_period % 2

    def ceiling(self, policy_epsilon: float, discount: float) -> float:
        """The long-run reward per step of an ε-greedy agent that is handed the optimal values at each swap."""
        moves = (1 - self.epsilon) * np.eye(len(MOVES)) + self.epsilon / len(MOVES)  # [action, move]
        chances = moves @ np.eye(self.cells + 2)[self.reached]  # [cell, action, cell reached]
        pays, onward = chances[..., self.cells], chances[..., : self.cells]
        values = np.zeros_like(pays)
        for _ in range(100 * self.cells):
            values = pays + discount * onward @ values.max(1)
        best = np.isclose(values, values.max(1, keepdims=True), rtol=1e-9, atol=0)
        policy = (1 - policy_epsilon) * best / best.sum(1, keepdims=True) + policy_epsilon / len(MOVES)
        staying = np.einsum("ca,can->cn", policy, onward)
        visits = np.linalg.solve(np.eye(self.cells) - staying.T, np.eye(self.cells)[START])  # in one episode
        return float(visits @ (policy * pays).sum(1) / visits.sum())


class TMazeEnv(gym.Env):
    """The observation is the cell. The goal is L at first, and again after a reset with a seed."""

    def __init__(self, render_mode: str | None = None, **rules: Any) -> None:
        self.maze, self.render_mode = TMaze(**rules), render_mode
        self.observation_space, self.action_space = Discrete(self.maze.cells + 2), Discrete(len(MOVES))
        self.state, self.episodes = START, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = START
        if seed is not None:
            self.episodes = 0
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise UserError(f"the action must be an integer from 0 to {len(MOVES) - 1}, not {action!r}")
        if self.state >= self.maze.cells:
            warn_of_step_after_end()
            return self.state, 0.0, True, False, {}
        reached, paid = self.maze.move(self.state, action, self.maze.slips(self.np_random.random(())), self.episodes)
        self.state, terminated = int(reached), bool(reached >= self.maze.cells)
        self.episodes += terminated
        return self.state, float(paid), terminated, False, {}

    def render(self) -> None:
        """It has no render modes."""
