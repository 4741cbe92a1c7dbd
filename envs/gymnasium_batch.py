"""Any Gymnasium environment, as the batch of episodes that a schedule runs."""

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image

from envs.errors import UserError
from envs.loca import Step

HERE = Path(__file__).resolve().parent
EVALUATION_LIMIT = 10_000  # steps, where the registration has no time limit


@contextmanager
def naming(id: str) -> Iterator[None]:
    """An unknown id, a missing package or a keyword that is not taken is the user's to put right."""
    try:
        yield
    except (gym.error.Error, ImportError, TypeError) as error:
        raise UserError(f"cannot make {id}: {' '.join(str(error).split())}") from None


def find(id: str, rendered: bool = False) -> EnvSpec:
    """The registration of `Id` or `module:Id`. The module may be in the working folder."""
    module, _, name = id.rpartition(":")
    with naming(id):
        if name.startswith("dm_control/"):
            from envs.domains.reacher.render import working_backend

            os.environ["MUJOCO_GL"] = working_backend() if rendered else os.environ.get("MUJOCO_GL", "off")
            logging.getLogger("absl").addFilter(lambda record: "is deprecated" not in record.getMessage())  # its XML
            module = module or "shimmy"
        if module.partition(".")[0] == "envs" and Path("envs").is_dir() and Path("envs").resolve() != HERE:
            raise UserError(f"cannot make {id}: this project has a package called envs too, so rename yours")
        if module:
            sys.path += [os.getcwd()] * (os.getcwd() not in sys.path)
            importlib.import_module(module.removesuffix(".py").lstrip("."))
        space, short, version = parse_env_id(name)
        return gym.spec(get_env_id(space, short, find_highest_version(space, short) if version is None else version))


def loaded(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def keywords_of(maker: Any) -> set[str]:
    """Those that a constructor names, or passes on to a base class that names them."""
    names: set[str] = set()
    for function in [base.__init__ for base in maker.__mro__] if inspect.isclass(maker) else [maker]:  # type: ignore[misc]
        names |= set(inspect.getfullargspec(function).args + inspect.getfullargspec(function).kwonlyargs)
        if not inspect.getfullargspec(function).varkw:
            break
    return names


def is_numbers(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return all(map(is_numbers, space.values() if isinstance(space, gym.spaces.Dict) else space))
    return space.shape is not None


def is_frame(space: gym.Space) -> bool:
    """Bytes, [height, width] or [height, width, 1 or 3], of a size that no table of codes would have."""
    shape = space.shape or ()
    return space.dtype == np.uint8 and len(shape) > 1 and min(shape[:2]) >= 16 and shape[2:] in [(), (1,), (3,)]


def standardised(env: gym.Env) -> gym.Env:
    """Actions from 0 or in [-1, 1], and RGB frames or vectors. A discrete observation's vector is one-hot bytes."""
    actions, seen = env.action_space, env.observation_space
    if isinstance(actions, Discrete):
        env = wrappers.TransformAction(env, lambda action: int(action + actions.start), Discrete(actions.n))
    elif isinstance(actions, Box) and actions.is_bounded() and np.issubdtype(actions.dtype, np.floating):  # type: ignore[arg-type]
        low, high = actions.low, actions.high

        def rescaled(action: np.ndarray) -> np.ndarray:
            return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)

        env = wrappers.TransformAction(env, rescaled, Box(-1, 1, (low.size,)))
    else:
        raise UserError(f"actions must be Discrete, or a Box of floats with finite bounds, not {actions}")
    if is_frame(seen):
        shape = (*seen.shape[:2], 3)  # type: ignore[index]
        return wrappers.TransformObservation(
            env, lambda frame: np.broadcast_to(np.atleast_3d(frame), shape), Box(0, 255, shape, np.uint8)
        )
    flat: Any = gym.spaces.flatten_space(seen)
    binary = not np.issubdtype(flat.dtype, np.floating) and flat.low.min() >= 0 and flat.high.max() <= 1
    space = Box(0, 1, flat.shape, np.uint8) if binary else Box(-np.inf, np.inf, flat.shape)
    return wrappers.TransformObservation(env, lambda observation: gym.spaces.flatten(seen, observation), space)


class GymnasiumBatch(VectorEnv):
    """Copies of an ordinary environment, with as much of `LoCAVectorEnv`'s interface as any environment allows.

    Dict and Tuple observations are flattened. `standard` asks for the spaces that our scripts use, and `from_pixels`
    for rendered frames as the observations, or `blind` for none. Other keywords go to the environment.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    least_scale = 0.0

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: int,
        phase: int,
        evaluation: bool,
        action_repeat: int = 1,
        standard: bool = False,
        from_pixels: bool = False,
        blind: bool = False,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        with naming(spec.id):
            names = keywords_of(maker := loaded(spec.entry_point))
            if not inspect.isclass(maker) and inspect.getfullargspec(maker).varkw and "phase" not in names:
                with closing(maker(**spec.kwargs | keywords)) as made:  # it passes keywords on to what it makes
                    names |= keywords_of(type(made.unwrapped))
        if unknown := {"setup", "rewards", "later_starts"} & set(keywords) - names:
            raise UserError(f"{spec.id} takes no {' and no '.join(sorted(unknown))}, as the LoCA environments do")
        self.registration, self.num_envs, self.changes = spec, num_envs, "phase" in names
        self.action_repeat = self.shortest_episode = action_repeat
        self.standard, self.from_pixels, self.blind, self.render_mode = standard, from_pixels, blind, render_mode
        self.keywords = keywords | ({"evaluation": evaluation} if "evaluation" in names else {})
        if evaluation:
            self.keywords.setdefault("max_episode_steps", spec.max_episode_steps or EVALUATION_LIMIT)
        if from_pixels or render_mode:
            self.keywords["render_mode"] = "rgb_array"
            if spec.namespace == "dm_control":  # as Dreamer and PlaNet see it
                self.keywords.setdefault("render_kwargs", {"height": 64, "width": 64, "camera_id": 0})
        self.envs: list[gym.Env] = []
        self.phase = phase
        self.single_observation_space = space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space
        self.observation_space = batch_space(space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observations = np.zeros((num_envs, *space.shape), space.dtype)  # type: ignore[misc]
        self.ended, self.true_return = np.ones(num_envs, bool), np.zeros(num_envs)

    @property
    def phase(self) -> int:
        return self._phase

    @phase.setter
    def phase(self, phase: int) -> None:
        """Only a constructor is told the phase, so the copies are made anew."""
        self.close_extras()
        self._phase = phase
        with naming(self.registration.id):
            self.envs = [self._make() for _ in range(self.num_envs)]

    def _make(self) -> gym.Env:
        id, keywords = self.registration.id, self.keywords | ({"phase": self.phase} if self.changes else {})
        modes = getattr(loaded(self.registration.entry_point), "metadata", {"render_modes": ["rgb_array"]})
        if "render_mode" in keywords and "rgb_array" not in modes.get("render_modes", []):
            raise UserError(f"{id} has no rgb_array mode, so it gives neither frames nor a video")
        env = gym.make(self.registration, disable_env_checker=True, **keywords)
        env = wrappers.RepeatAction(env, self.action_repeat) if self.action_repeat > 1 else env
        env = wrappers.AddRenderObservation(env) if self.from_pixels else env
        env = wrappers.TransformObservation(env, lambda _: 0, Discrete(1)) if self.blind else env
        space = env.observation_space
        if not is_numbers(space):
            shown = " ".join(str(space).split())
            raise UserError(f"{id}'s observations must be frames, or numbers of a fixed shape, not {shown}")
        if self.standard:
            return standardised(env)
        return env if space.shape is not None else wrappers.FlattenObservation(env)

    def _restart(self, index: int) -> None:
        self.observations[index], _ = self.envs[index].reset(seed=int(self.np_random.integers(2**31)))
        self.true_return[index] = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        for index in range(self.num_envs):
            self._restart(index)
        self.ended[:] = False
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> Step:
        """`info["last_reward"]` is the mean over the repeated action, so that no sparse reward is lost."""
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        for index, (env, action, ended) in enumerate(zip(self.envs, actions, self.ended.tolist(), strict=True)):
            if ended:
                self._restart(index)
            else:
                self.observations[index], rewards[index], terminated[index], truncated[index], _ = env.step(action)
        if not (np.isfinite(rewards).all() and np.isfinite(self.observations).all()):
            raise UserError(f"{self.registration.id} gave an observation or a reward that is not finite")
        self.ended, self.true_return = terminated | truncated, self.true_return + rewards
        return self.observe(), rewards, terminated, truncated, {"last_reward": rewards / self.action_repeat}

    def observe(self) -> np.ndarray:
        return self.observations.copy()

    def optimal_returns(self) -> np.ndarray | None:
        """From each start, if the environment has a method `optimal_return`."""
        if not self.envs[0].has_wrapper_attr("optimal_return"):
            return None
        return np.array([env.get_wrapper_attr("optimal_return")() for env in self.envs], float)

    def picture(self, observation: np.ndarray) -> np.ndarray:
        """Of the first copy as it is now, if `render_mode` asks for pictures."""
        if not self.render_mode:
            return np.zeros((0, 0, 3), np.uint8)
        frame: Any = observation if self.from_pixels else self.envs[0].render()
        (image := Image.fromarray(frame)).thumbnail((300, 300))
        return np.asarray(image)

    def state_dict(self) -> dict[str, Any]:
        return {"phase": self.phase, "random": self.np_random.bit_generator.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """The episodes that were under way are lost, so the next step starts new ones."""
        self.phase, self.ended[:], self.np_random.bit_generator.state = saved["phase"], True, saved["random"]

    def close_extras(self, **_: Any) -> None:
        while self.envs:
            self.envs.pop().close()
