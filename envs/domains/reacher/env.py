"""dm_control's two-link arm, two targets, and a zone round T1 that the fingertip cannot leave."""

import copy
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Box
from mujoco.batch import Batch

from envs.domains.reacher.controller import scripted_actions
from envs.domains.reacher.render import RENDERERS, SIZE
from envs.domains.reacher.scene import (
    LINK,
    REWARD_RADIUS,
    T1_ANGLE,
    TARGETS,
    WRIST_LIMIT,
    ZONE_RADIUS,
    build_model,
    fingertip,
    in_zone,
)
from envs.errors import UserError
from envs.loca import Axis, LoCAEnv, LoCAVectorEnv, Setup

Renderer = Literal["builtin", "mujoco"]


class ReacherLoCA(LoCAVectorEnv):
    """The state is the shoulder and wrist angles, then their velocities. Episodes end only by truncation."""

    episode_steps = paying_steps = 1000
    discount = 1.0
    green_t2 = False
    map_axes = Axis("fingertip x", -2 * LINK, 2 * LINK, 36), Axis("fingertip y", -2 * LINK, 2 * LINK, 36)

    def __init__(
        self,
        num_envs: int = 1,
        setup: Setup = "loca",
        phase: int = 1,
        evaluation: bool = False,
        action_repeat: int = 1,
        renderer: Renderer = "builtin",
        **options: Any,
    ) -> None:
        if renderer not in RENDERERS:
            raise UserError(f"renderer must be one of {', '.join(RENDERERS)}, not {renderer!r}")
        self.single_observation_space = Box(0, 255, (SIZE, SIZE, 3), np.uint8)
        self.single_action_space = Box(-1, 1, (2,), np.float32)
        super().__init__(num_envs, setup, phase, evaluation, action_repeat, **options)
        self.distances = np.ones((num_envs, 2))  # from the fingertip to each target
        self.t1_angles, self.renderer_name = np.full(num_envs, T1_ANGLE), renderer
        self._simulate()

    def _simulate(self) -> None:
        model = build_model(self.green_t2)
        self.physics = Batch(model, self.num_envs, nthread=1)
        self.angles, self.velocities, self.torques = (self.physics.bind(name) for name in ("qpos", "qvel", "ctrl"))
        self.renderer = RENDERERS[self.renderer_name](model)
        self.renderer.place_targets(self.t1_angles)

    def __getstate__(self) -> dict[str, Any]:
        """For copying and pickling, which MuJoCo's batch and an OpenGL context do not allow."""
        return {name: value for name, value in vars(self).items() if name not in ("physics", "renderer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._simulate()
        self.angles[:], self.velocities[:] = state["angles"], state["velocities"]

    @property
    def state(self) -> np.ndarray:
        return np.hstack([self.angles, self.velocities])

    @property
    def pose(self) -> np.ndarray:
        """The angles, with the world turned until T1 is at T1_ANGLE. Nothing but the picture depends on that turn."""
        return self.angles - (self.t1_angles - T1_ANGLE)[:, None] * [1, 0]

    @property
    def trapped(self) -> np.ndarray:
        return self.distances[:, 0] <= ZONE_RADIUS

    def observe(self) -> np.ndarray:
        return self.renderer(self.angles)

    def optimal_returns(self) -> np.ndarray:
        """A lower bound on the optimum: the scripted controller's return, acting on every control step."""
        twin = ReacherLoCA(
            self.num_envs, self.setup, self.phase, rewards=self.rewards.values(), max_episode_steps=self.episode_steps
        )
        twin.np_random = copy.deepcopy(self.np_random)
        twin.reset(options={"state": np.hstack([self.pose, self.velocities])})
        for _ in range(self.episode_steps):
            twin.advance(scripted_actions(twin.state, self.pays))
        return twin.true_return

    def survey(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arm at rest, with either elbow, and its fingertip on the centre of each cell that it can reach."""
        x, y = (axis.centres() for axis in self.map_axes)
        tips = (x + 1j * y[:, None]).ravel()
        tips = tips[(np.abs(tips) < 2 * LINK) & (np.abs(tips) > 2 * LINK * np.cos(WRIST_LIMIT / 2))].repeat(2)
        wrist = 2 * np.arccos(np.abs(tips) / (2 * LINK)) * np.resize([1, -1], len(tips))
        still = np.zeros((len(tips), 2), np.float32)
        return (
            np.column_stack([np.angle(tips) - wrist / 2, wrist, still]),
            still,
            np.column_stack([tips.real, tips.imag]),
        )

    def _draw_starts(self, count: int) -> np.ndarray:
        limits = np.array([np.pi, WRIST_LIMIT])
        poses = self.np_random.uniform(-limits, limits, (count, 2))
        if self.starts_in_zone:
            poses = poses[in_zone(poses)]
        return np.hstack([poses, np.zeros_like(poses)])

    def _place(self, which: np.ndarray, states: np.ndarray) -> None:
        self.angles[which], self.velocities[which] = states[..., :2], states[..., 2:4]
        self.distances = np.abs(fingertip(self.pose)[:, None] - TARGETS)

    def _move(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.torques[:], _ = self._slip(actions, trapped := self.trapped)
        before = self.angles.copy()
        self.physics.step()
        distances = np.abs(fingertip(self.pose)[:, None] - TARGETS)  # [env, target]
        blocked = (trapped & (distances[:, 0] > ZONE_RADIUS))[:, None]
        for now, then in [(self.angles, before), (self.velocities, 0), (distances, self.distances)]:
            np.copyto(now, then, where=blocked)
        self.distances = distances
        return distances <= REWARD_RADIUS, np.zeros(self.num_envs, bool)

    def close_extras(self, **_: Any) -> None:
        self.renderer.close()


class RandomReacherLoCA(ReacherLoCA):
    """T1's angle is drawn anew for each episode, and follows Reacher's state. T2 stays opposite, and is green."""

    green_t2 = True

    @property
    def state(self) -> np.ndarray:
        return np.column_stack([super().state, self.t1_angles])

    def survey(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With the targets where Reacher has them."""
        states, actions, points = super().survey()
        return np.column_stack([states, np.full(len(states), T1_ANGLE)]), actions, points

    def _draw_starts(self, count: int) -> np.ndarray:
        states = super()._draw_starts(count)
        t1_angles = self.np_random.uniform(-np.pi, np.pi, len(states))
        states[:, 0] = np.angle(np.exp(1j * (states[:, 0] + t1_angles - T1_ANGLE)))  # the arm turns with the targets
        return np.column_stack([states, t1_angles])

    def _place(self, which: np.ndarray, states: np.ndarray) -> None:
        self.t1_angles[which] = states[..., 4]
        self.renderer.place_targets(self.t1_angles)
        super()._place(which, states)


class ReacherLoCAEnv(LoCAEnv):
    batch_class, has_time_limit_wrapper = ReacherLoCA, True


class RandomReacherLoCAEnv(LoCAEnv):
    batch_class, has_time_limit_wrapper = RandomReacherLoCA, True
