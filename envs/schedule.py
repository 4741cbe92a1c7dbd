"""The phases of training, and the changes between them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envs.errors import UserError
from envs.gymnasium_batch import GymnasiumBatch, find, loaded, naming
from envs.loca import LaterStarts, LoCAVectorEnv, Setup, Step, only_one, reward_table

ENVIRONMENT_IDS = {
    "mountaincar-loca": "MountainCarLoCA-v0",
    "minigrid-loca": "MiniGridLoCA-v0",
    "reacher-loca": "ReacherLoCA-v0",
    "random-reacher-loca": "RandomReacherLoCA-v0",
}


@dataclass(frozen=True)
class Task:
    """An environment under one setup. `options` are its other keywords, such as `action_repeat`."""

    env: str  # one of ENVIRONMENT_IDS, or any Gymnasium id
    setup: Setup = "loca"
    options: dict[str, Any] = field(default_factory=dict)
    rewards: Sequence[Sequence[float]] = field(default_factory=reward_table)  # what T1 and T2 pay in each phase
    later_starts: LaterStarts = "zone"  # where training episodes start after the first change

    @property
    def spec(self) -> EnvSpec:
        rendered = self.options.get("from_pixels") or self.options.get("render_mode")
        return find(ENVIRONMENT_IDS.get(self.env, self.env), bool(rendered))

    @property
    def is_loca(self) -> bool:
        """Whether it is a subclass of `LoCAVectorEnv`, which has maps and can be saved in the middle of an episode."""
        with naming(self.env):
            batch = loaded(self.spec.vector_entry_point)
        return isinstance(batch, type) and issubclass(batch, LoCAVectorEnv)

    def make(self, num_envs: int, phase: int = 1, evaluation: bool = False) -> Any:
        """A `LoCAVectorEnv` or a `GymnasiumBatch`."""
        keywords: dict[str, Any] = {"phase": phase, "evaluation": evaluation, **self.options}
        own = {"setup": self.setup, "rewards": reward_table(self.rewards), "later_starts": self.later_starts}
        usual = {"setup": "loca", "rewards": reward_table(), "later_starts": "zone"}  # LoCA's need not be told
        keywords |= {name: value for name, value in own.items() if value != usual[name]}
        if self.is_loca:
            return gym.make_vec(self.spec, num_envs, setup=keywords.pop("setup", self.setup), **keywords)
        return GymnasiumBatch(self.spec, num_envs, **keywords)


class Schedule(gym.vector.VectorWrapper):
    """A vector environment that moves on after `phase1_steps`, and then after every `phase2_steps`.

    Steps are summed over the parallel environments and counted before action repeat. A phase ends on the first call of
    `step` that reaches its count. Each change truncates the episodes under way. There is none with
    `phase2_steps=0`, or if the environment takes no `phase`.
    """

    env: LoCAVectorEnv | GymnasiumBatch

    def __init__(self, task: Task, phase1_steps: int, phase2_steps: int, num_envs: int = 1) -> None:
        if phase1_steps < 1 or phase2_steps < 0:
            raise UserError(f"phase 1 needs 1 step or more and phase 2 0 or more, not {phase1_steps}, {phase2_steps}")
        super().__init__(task.make(num_envs))
        self.task, self.phase1_steps, self.phase2_steps = task, phase1_steps, phase2_steps
        self.phases, self.global_step = len(task.rewards) if phase2_steps and self.env.changes else 1, 0
        self.phase_ends: list[int] = []  # the global step at which each finished phase ended

    @property
    def finished(self) -> bool:
        return len(self.phase_ends) == self.phases

    @property
    def phase(self) -> int:
        """The phase in which the last step was taken."""
        return min(1 + bisect_left(self.phase_ends, self.global_step), self.phases)

    @property
    def total_steps(self) -> int:
        return self.phase1_steps + (self.phases - 1) * self.phase2_steps

    @property
    def max_observations(self) -> int:
        """A bound on what `reset` and `step` return for one environment."""
        steps = self.total_steps / self.num_envs
        starts = steps / self.env.shortest_episode
        return math.ceil(steps / self.env.action_repeat + starts) + 1 + 2 * max(2, self.phases)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Start new episodes. A schedule that has finished starts again from its first phase."""
        if self.finished:
            self.global_step, self.phase_ends, self.env.phase = 0, [], 1
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: np.ndarray) -> Step:
        live = ~self.env.ended  # the others restart, which is no step
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.global_step += int(live.sum()) * self.env.action_repeat
        end = self.phase_ends[-1] + self.phase2_steps if self.phase_ends else self.phase1_steps
        if self.global_step >= end and not self.finished:
            self.phase_ends.append(self.global_step)
            if self._change():
                truncated = ~terminated
        return observations, rewards, terminated, truncated, info

    def _change(self) -> bool:
        """Begin the next phase, if one has ended and another is to come."""
        if due := not self.finished and self.env.phase == len(self.phase_ends):
            self.env.ended[:], self.env.phase = True, self.env.phase + 1
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), "global_step": self.global_step, "phase_ends": list(self.phase_ends)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The state may be that of a shorter schedule, whose last phase then goes on, or is followed by others."""
        self.env.load_state_dict(saved["env"])
        self.global_step, self.phase_ends = saved["global_step"], list(saved["phase_ends"])
        for phase, (start, end) in enumerate(pairwise([0, *self.phase_ends]), 1):
            if end - start < (self.phase1_steps if phase == 1 else self.phase2_steps):
                if phase < self.env.phase:
                    raise UserError(f"phase {phase} cannot be lengthened, since the next has begun")
                self.phase_ends.pop()
        self._change()


class SingleSchedule(gym.Env):
    """A schedule as one ordinary environment, for libraries that call `reset` themselves. Its last phase never ends."""

    def __init__(self, task: Task, phase1_steps: int, phase2_steps: int) -> None:
        self.schedule = Schedule(task, phase1_steps, phase2_steps)  # for an Evaluator
        self.observation_space = self.schedule.single_observation_space
        self.action_space = self.schedule.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.schedule.env.np_random = self.np_random
        return self.schedule.env.reset(options=options)[0][0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.schedule.env.ended[0]:
            raise gym.error.ResetNeeded("the episode has ended: call reset")
        return only_one(self.schedule.step(np.asarray(action)[None]))

    def close(self) -> None:
        self.schedule.close()
