"""Two ways to draw Reacher's 64×64 frames: with numpy, and with dm_control's OpenGL renderer."""

import copy
import os
import subprocess
import sys
from functools import cache
from itertools import pairwise

import mujoco
import numpy as np

from envs.domains.reacher.scene import LINK, TARGET_NAMES, TARGET_RADIUS, targets

SIZE = 64


class BuiltinRenderer:
    """The same scene through the same camera, as shaded capsules and discs. It leaves out shadows and highlights."""

    WINDOW = 18  # pixels; a link and its round ends fit in a square of this side
    ARM_RADIUS = 0.01

    def __init__(self, model: mujoco.MjModel) -> None:
        height = model.camera("fixed").pos[2] - model.body("arm").pos[2]
        self.pixels_per_metre = SIZE / 2 / (height * np.tan(np.radians(model.camera("fixed").fovy[0] / 2)))
        self.colours = {name: 255 * model.material(name).rgba[:3] for name in ("self", "effector", *TARGET_NAMES)}
        self.arm_colours = np.array([self.colours[name] for name in ("self", "self", "effector")])
        side = np.arange(self.WINDOW, dtype=np.float32)
        self.window = (side + 1j * side[:, None]).ravel()

        offset = np.abs(np.arange(SIZE) - (SIZE - 1) / 2)
        floor = np.array([47, 94, 141]) * (1 - 0.0076 * np.hypot(offset, offset[:, None]))[..., None]
        for inset, shade in enumerate([(42, 63, 92), (66, 104, 143), (46, 86, 127)]):  # outside, wall, wall's foot
            floor[np.maximum(offset, offset[:, None]) == offset[inset]] = shade
        self.floor = floor.reshape(-1, 3).astype(np.uint8)

    def place_targets(self, t1_angles: np.ndarray) -> None:
        """Draw what stays still during each environment's episode."""
        self.scenery = np.tile(self.floor, (len(t1_angles), 1))
        self.arm_visible = np.ones(len(self.scenery), np.float32)  # targets and the root hide the arm
        t1, t2 = targets(t1_angles).T
        discs = [(t1, TARGET_RADIUS, self.colours["target"]), (t2, TARGET_RADIUS, self.colours["target2"])]
        for centres, radius, colour in [*discs, (0 * t1, 0.011, np.array([125, 190, 255]))]:
            pixels, cover = self._draw(self.scenery, centres[None], centres[None], radius, colour[None])
            self.arm_visible[pixels] *= 1 - cover

    def __call__(self, angles: np.ndarray) -> np.ndarray:
        upper, lower = LINK * np.exp(1j * angles.cumsum(1)).T
        frames, tip = self.scenery.copy(), upper + lower
        starts, ends = np.array([[0 * upper, upper, tip], [upper, upper + lower * (0.1 / LINK), tip]])
        self._draw(frames, starts, ends, self.ARM_RADIUS, self.arm_colours)
        return frames.reshape(-1, SIZE, SIZE, 3)

    def _draw(
        self, frames: np.ndarray, start: np.ndarray, end: np.ndarray, radius: float, colours: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Paint capsules, [capsule, frame], in order on [frame × row × column, 3]. Return their pixels and cover."""
        count, reach = start.shape[1], radius * self.pixels_per_metre + 0.5
        start, end = self.pixels_per_metre * np.array([start, end]).reshape(2, -1).conj() + (SIZE - 1) / 2 * (1 + 1j)
        corner, along = np.rint((start + end) / 2 - (self.WINDOW - 1) / 2 * (1 + 1j)), end - start
        heading = np.exp(1j * np.arctan2(along.imag, along.real)).astype(np.complex64)

        # Pixel centres in the capsule's own axes, [capsule × frame, window]
        local = (self.window + (corner - start).astype(np.complex64)[:, None]) / heading[:, None]
        beyond = local.real - np.minimum(np.maximum(local.real, 0), np.abs(along).astype(np.float32)[:, None])
        squared = beyond**2 + local.imag**2
        row, cell = (inside := squared < reach**2).nonzero()
        distance, position, (capsule, frame) = (
            np.sqrt(squared[inside]),
            corner[row] + self.window[cell],
            divmod(row, count),
        )
        pixel = (position.imag * SIZE + position.real).astype(int) + frame * (SIZE * SIZE)

        cover = np.minimum(reach - distance, 1) * self.arm_visible[pixel]
        light = 0.55 + 1.35 * np.sqrt(1 - (distance / reach) ** 2)
        paint = np.minimum(light[:, None] * colours.take(capsule, 0), 255)
        for first, last in pairwise([0, *np.bincount(capsule).cumsum().tolist()]):
            under = frames.take(pixel[first:last], 0)
            frames[pixel[first:last]] = under + cover[first:last, None] * (paint[first:last] - under)
        return pixel, cover

    def close(self) -> None:
        pass


class MujocoRenderer:
    """dm_control's own frames."""

    def __init__(self, model: mujoco.MjModel) -> None:
        os.environ["MUJOCO_GL"] = working_backend()  # dm_control reads it on import
        from dm_control.mujoco import Physics, wrapper

        self.physics = Physics.from_model(wrapper.MjModel(copy.copy(model)))  # its targets are moved

    def place_targets(self, t1_angles: np.ndarray) -> None:
        self.centres = targets(t1_angles)

    def __call__(self, angles: np.ndarray) -> np.ndarray:
        frames = np.empty((len(angles), SIZE, SIZE, 3), np.uint8)
        for frame, pose, centres in zip(frames, angles, self.centres, strict=True):
            for name, centre in zip(TARGET_NAMES, centres, strict=True):
                self.physics.named.model.geom_pos[name][:2] = centre.real, centre.imag
            self.physics.data.qpos[:] = pose
            self.physics.forward()
            frame[:] = self.physics.render(SIZE, SIZE, camera_id=0)
        return frames

    def close(self) -> None:
        self.physics.free()  # otherwise OSMesa prints tracebacks at exit


def backends_to_try() -> list[str]:
    if chosen := os.environ.get("MUJOCO_GL"):
        return [chosen]
    if sys.platform != "linux":
        return ["glfw"]
    return ["glfw", "egl", "osmesa"] if os.environ.get("DISPLAY") else ["egl", "osmesa"]


@cache
def working_backend() -> str:
    # A process can load only one back end, so each is tried in a process of its own.
    probe = "from dm_control.mujoco import Physics; Physics.from_xml_string('<mujoco/>').render(8, 8)"
    for backend in backends_to_try():
        environment = {**os.environ, "MUJOCO_GL": backend}
        if subprocess.run([sys.executable, "-c", probe], env=environment, capture_output=True).returncode == 0:
            return backend
    raise OSError(
        f"the mujoco renderer found no OpenGL (tried MUJOCO_GL={', '.join(backends_to_try())}): "
        "install libosmesa6, or libegl1 with a GPU, or use the builtin renderer"
    )


RENDERERS: dict[str, type[BuiltinRenderer | MujocoRenderer]] = {"builtin": BuiltinRenderer, "mujoco": MujocoRenderer}
