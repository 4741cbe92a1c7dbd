"""What every LoCA domain shares: the rewards of each phase, the three setups, and episodes run side by side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envs.errors import UserError

Setup = Literal["loca", "loca1", "loca2"]
LaterStarts = Literal["zone", "anywhere"]
Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]

REWARDS = {1: np.array([4.0, 2.0]), 2: np.array([1.0, 2.0])}  # LoCA's own. Phase: what T1 and T2 pay
REWARD_NOISE = 0.5  # standard deviation, under LoCA1 and LoCA2
SLIP_PROBABILITY = 0.2  # in the zone, after the first phase of LoCA2
RENDERING: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 50}


def reward_table(rewards: Iterable[Any] | None = None) -> list[list[float]]:
    """What T1 and T2 pay in each phase, checked. By default LoCA's."""
    try:
        table = np.array(list(REWARDS.values() if rewards is None else rewards), float)
    except (TypeError, ValueError):
        table = np.zeros(0)
    if table.shape[1:] != (2,) or not (np.abs(table) < 1e15).all():
        raise UserError(f"rewards must be a pair of finite numbers under 1e15 for each phase, not {rewards!r}")
    return (table + 0).tolist()  # -0 is 0


class Axis(NamedTuple):
    """One side of a map of the domain."""

    label: str
    low: float
    high: float
    cells: int

    def centres(self) -> np.ndarray:
        return self.low + (np.arange(self.cells) + 0.5) * (self.high - self.low) / self.cells


class LoCAVectorEnv(VectorEnv, ABC):
    """A batch of episodes of one domain. An episode that has ended restarts on the next step, gymnasium's default.

    `step` returns the reward summed over the repeated action. `info["last_reward"]` is the part earned on the step that
    the observation shows. `state` and `true_return` are for evaluation and plots, never for an agent.
    """

    metadata = RENDERING | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    episode_steps: int  # before action repeat
    discount: ClassVar[float]  # of reported returns
    paying_steps: ClassVar[int] = 1  # the most that an episode can have
    map_axes: ClassVar[tuple[Axis, Axis]]  # x and y
    changes = True  # from phase to phase

    def __init__(
        self,
        num_envs: int,
        setup: Setup,
        phase: int,
        evaluation: bool,
        action_repeat: int = 1,
        rewards: Iterable[Any] | None = None,
        later_starts: LaterStarts = "zone",
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        if num_envs < 1:
            raise UserError(f"num_envs must be at least 1, not {num_envs}")
        if setup not in get_args(Setup):
            raise UserError(f"setup must be one of {', '.join(get_args(Setup))}, not {setup!r}")
        if later_starts not in get_args(LaterStarts):
            raise UserError(f"later_starts must be zone or anywhere, not {later_starts!r}")
        self.rewards, self.later_starts = dict(enumerate(np.array(reward_table(rewards)), 1)), later_starts
        if phase not in self.rewards:
            raise UserError(f"phase must be from 1 to {len(self.rewards)}, not {phase!r}")
        if max_episode_steps is not None:
            if max_episode_steps < 1:
                raise UserError(f"max_episode_steps must be at least 1, not {max_episode_steps}")
            self.episode_steps = max_episode_steps
        if render_mode not in (None, *RENDERING["render_modes"]):
            raise UserError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        if action_repeat < 1 or self.episode_steps % action_repeat:
            raise UserError(f"the action repeat must divide an episode's {self.episode_steps} steps: {action_repeat}")
        self.num_envs, self.setup, self.phase, self.evaluation = num_envs, setup, phase, evaluation
        self.action_repeat, self.render_mode = action_repeat, render_mode
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.elapsed = np.zeros(num_envs, int)
        self.ended = np.zeros(num_envs, bool)
        self.true_return = np.zeros(num_envs)  # of the current episodes, without noise

    @cached_property
    def observation_space(self) -> gym.Space:  # type: ignore[override]
        """Made only if it is asked for: the bounds of a batch of frames take longer than the rest of `__init__`."""
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    @abstractmethod
    def state(self) -> np.ndarray:
        """A copy of the true states, [env, state]."""

    @abstractmethod
    def observe(self) -> np.ndarray:
        """What the agent sees of the current states."""

    @abstractmethod
    def optimal_returns(self) -> np.ndarray:
        """The best known return of an episode from each current state, [env]."""

    @abstractmethod
    def survey(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """States that cover the domain, an action for each, and where on the map the step's reward belongs."""

    @abstractmethod
    def _draw_starts(self, count: int) -> np.ndarray:
        """Draw up to `count` states from the start distribution of this phase, for training or evaluation."""

    @abstractmethod
    def _place(self, which: np.ndarray, states: np.ndarray) -> None:
        """Put the environments that the mask selects in the given states."""

    @abstractmethod
    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take one step. Return whether each is now in T1 and in T2, [env, 2], and whether it has terminated."""

    @property
    def slippery(self) -> bool:
        return self.setup == "loca2" and self.phase > 1

    @property
    def pays(self) -> np.ndarray:
        """What T1 and T2 pay now."""
        return self.rewards[self.phase]

    @property
    def least_scale(self) -> float:
        """What a score measures a shortfall against when the optimum is nearer to 0 than this."""
        return 0.1 * np.abs(self.pays).max() * self.paying_steps

    @property
    def shortest_episode(self) -> int:
        """In steps, for sizing a replay of frames. The domains that Dreamer and PlaNet can use never terminate."""
        return self.episode_steps

    @property
    def starts_in_zone(self) -> bool:
        return self.phase > 1 and self.later_starts == "zone" and not self.evaluation

    def picture(self, observation: np.ndarray) -> np.ndarray:
        """An RGB image of one observation."""
        return observation

    def render(self) -> Any:
        return tuple(map(self.picture, self.observe())) if self.render_mode else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        states = (options or {}).get("state")
        if states is not None:
            states = _finite("state", states, (self.state.shape, self.state.shape[1:]))
        self._restart(np.ones(self.num_envs, bool), states)
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> Step:
        rewards, terminated, truncated, last_reward = self.advance(actions)
        return self.observe(), rewards, terminated, truncated, {"last_reward": last_reward}

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """`step` without the cost of an observation."""
        actions = _finite("actions", actions, (self.action_space.shape,))
        if isinstance(self.single_action_space, Discrete) and not self.action_space.contains(actions):
            raise UserError(f"actions must be integers from 0 to {self.single_action_space.n - 1}")
        live = ~self.ended
        total = np.zeros(self.num_envs)
        for _ in range(self.action_repeat):
            in_target, terminated = self._move(actions)
            reward = in_target @ self.pays
            self.true_return += self.discount**self.elapsed * reward
            self.elapsed += 1
            if self.setup != "loca":
                reward += self.np_random.normal(0, REWARD_NOISE, self.num_envs)
            total += reward
        terminated = live & terminated
        truncated = live & ~terminated & (self.elapsed >= self.episode_steps)
        if not live.all():
            self._restart(~live)
        self.ended = terminated | truncated
        return total * live, terminated, truncated, reward * live

    def _slip(self, actions: np.ndarray, in_zone: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actions that take effect, and which of them are random ones that a slip put in the agent's place."""
        if not self.slippery:
            return actions, np.zeros(self.num_envs, bool)
        slipped, space = in_zone & (self.np_random.random(self.num_envs) < SLIP_PROBABILITY), self.single_action_space
        if isinstance(space, Discrete):
            return np.where(slipped, self.np_random.integers(space.n, size=self.num_envs), actions), slipped
        return np.where(slipped[:, None], self.np_random.uniform(-1, 1, actions.shape), actions), slipped

    def _restart(self, which: np.ndarray, states: np.ndarray | None = None) -> None:
        if states is None:
            states = self._draw_starts(count := int(which.sum()))
            while len(states) < count:
                states = np.vstack([states, self._draw_starts(count)])[:count]
        self._place(which, states)
        self.elapsed[which], self.true_return[which], self.ended[which] = 0, 0.0, False

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to carry on exactly, as plain Python values."""
        arrays = {name: getattr(self, name).tolist() for name in ("state", "elapsed", "ended", "true_return")}
        return {**arrays, "phase": self.phase, "random": self.np_random.bit_generator.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._place(np.ones(self.num_envs, bool), np.array(saved["state"]))
        self.elapsed[:], self.ended[:], self.true_return[:] = saved["elapsed"], saved["ended"], saved["true_return"]
        self.phase = saved["phase"]
        self.np_random.bit_generator.state = saved["random"]


class LoCAEnv(gym.Env):
    """The ordinary gymnasium interface to a domain: a batch of one."""

    metadata = RENDERING
    batch_class: ClassVar[Callable[..., LoCAVectorEnv]]
    has_time_limit_wrapper: ClassVar[bool] = False  # from its registration, which gym.make can then override

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self.batch, self.render_mode = type(self).batch_class(1, **options), render_mode
        self.terminated = False
        self.observation_space, self.action_space = self.batch.single_observation_space, self.batch.single_action_space

    @property
    def state(self) -> np.ndarray:
        return self.batch.state[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.batch.np_random, self.terminated = self.np_random, False
        return self.batch.reset(options=options)[0][0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.terminated:
            warn_of_step_after_end()
            return self.batch.observe()[0], 0.0, True, False, {"last_reward": 0.0}
        self.batch.ended[:] = False  # only `reset` starts an episode
        observation, reward, self.terminated, truncated, info = only_one(self.batch.step(np.asarray(action)[None]))
        timed_here = self.batch.action_repeat > 1 or not self.has_time_limit_wrapper  # which counts actions
        return observation, reward, self.terminated, truncated and timed_here, info

    def render(self) -> Any:
        return self.batch.picture(self.batch.observe()[0]) if self.render_mode else None

    def close(self) -> None:
        self.batch.close()


def only_one(step: Step) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
    """The step of a batch of one, as an ordinary environment gives it."""
    observations, rewards, terminated, truncated, info = step
    info = {name: float(values[0]) for name, values in info.items()}
    return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), info


def warn_of_step_after_end() -> None:
    gym.logger.warn("step() was called after the episode had terminated: nothing happens until reset()")


def _finite(name: str, values: Any, shapes: tuple[Any, ...]) -> np.ndarray:
    array = np.asarray(values)
    if array.shape not in shapes:
        raise UserError(f"{name} must have shape {shapes[0]}, not {array.shape}")
    if not np.isfinite(array).all():
        raise UserError(f"{name} must be finite")
    return array
