"""MiniGridLoCA: an empty 8×8 room of minigrid's, with T1 and T2 in opposite corners."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from minigrid.core.world_object import Goal
from minigrid.envs import EmptyEnv
from scipy import sparse

from envs.domains.value_iteration import optimal_values
from envs.errors import UserError
from envs.loca import Axis, LoCAEnv, LoCAVectorEnv, Setup

SIDE, TILE_PIXELS = 8, 8
SHAPE = SIDE, SIDE, 4
STATES = np.array(list(np.ndindex(SHAPE)))  # (x, y, heading); the tables below are indexed by a row of this
IN_TARGET = np.stack([(STATES[:, :2] == corner).all(1) for corner in (0, SIDE - 1)], 1)  # [state, T1 or T2]
TERMINAL = IN_TARGET[:, 0] | IN_TARGET[:, 1]
IN_ZONE = STATES[:, :2].max(1) < 2


@cache
def tables() -> tuple[np.ndarray, np.ndarray]:
    """Each state's frame, and its next state under each action. There are so few that minigrid is asked only once."""
    room = EmptyEnv(SIDE + 2)  # with its walls; it has T2's goal already
    room.reset()
    room.put_obj(Goal(), 1, 1)
    frames, successors = [], np.zeros((len(STATES), 3), int)
    for index, (x, y, heading) in enumerate(STATES.tolist()):
        frames.append(room.grid.render(TILE_PIXELS, (x + 1, y + 1), heading))
        for action in range(3):
            room.agent_pos, room.agent_dir = (x + 1, y + 1), heading
            room.step(action)
            reached = np.ravel_multi_index((room.agent_pos[0] - 1, room.agent_pos[1] - 1, room.agent_dir), SHAPE)
            successors[index, action] = index if IN_ZONE[index] and not IN_ZONE[reached] else reached
    return np.stack(frames), successors


@cache
def _values(pays: tuple[float, ...], slippery: bool) -> np.ndarray:
    onward = sparse.diags_array(1.0 - TERMINAL, format="csr")
    outcomes = [(IN_TARGET[reached] @ np.array(pays), onward[reached]) for reached in tables()[1].T]
    return optimal_values(outcomes, outcomes, slippery & IN_ZONE, MiniGridLoCA.discount)


class MiniGridLoCA(LoCAVectorEnv):
    """The state is x, y and minigrid's heading. Actions turn left, turn right, or go forward."""

    episode_steps = 100
    discount = 0.99
    map_axes = Axis("x", -0.5, SIDE - 0.5, SIDE), Axis("y", -0.5, SIDE - 0.5, SIDE)

    def __init__(
        self, num_envs: int = 1, setup: Setup = "loca", phase: int = 1, evaluation: bool = False, **options: Any
    ) -> None:
        self.frames, self.successors = tables()
        self.single_observation_space = Box(0, 255, self.frames.shape[1:], np.uint8)
        self.single_action_space = Discrete(3)
        super().__init__(num_envs, setup, phase, evaluation, **options)
        self.index = np.zeros(num_envs, int)

    @property
    def state(self) -> np.ndarray:
        return STATES[self.index]

    def observe(self) -> np.ndarray:
        return self.frames[self.index]

    def optimal_returns(self) -> np.ndarray:
        return _values(tuple(self.pays), self.slippery)[self.index]

    def survey(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every step that there is, placed at the square that it reaches."""
        index, actions = np.nonzero(~TERMINAL[:, None].repeat(3, 1))
        return STATES[index], actions, STATES[self.successors[index, actions], :2]

    def _draw_starts(self, count: int) -> np.ndarray:
        allowed = ~TERMINAL & (IN_ZONE if self.starts_in_zone else True)
        return self.np_random.choice(STATES[allowed], count)

    def _place(self, which: np.ndarray, states: np.ndarray) -> None:
        if ((states < 0) | (states >= SHAPE) | (states % 1 != 0)).any():
            raise UserError(f"state must be whole numbers: x and y from 0 to {SIDE - 1}, and a heading from 0 to 3")
        self.index[which] = np.ravel_multi_index(tuple(states.astype(int).T), SHAPE)

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.index = self.successors[self.index, self._slip(actions, IN_ZONE[self.index])[0]]
        return IN_TARGET[self.index], TERMINAL[self.index]


class MiniGridLoCAEnv(LoCAEnv):
    batch_class, has_time_limit_wrapper = MiniGridLoCA, True
