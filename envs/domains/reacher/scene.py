"""Reacher's geometry, and dm_control's model of it with a second target."""

from functools import cache
from importlib.resources import files

import mujoco
import numpy as np

LINK = 0.12  # shoulder to wrist, and wrist to fingertip
WRIST_LIMIT = np.radians(160)
TARGET_DISTANCE = 0.15  # from the centre
TARGET_RADIUS = 0.05
REWARD_RADIUS = 0.06  # the target's radius plus the fingertip's
ZONE_RADIUS = 0.1
T1_ANGLE = np.pi / 4
TARGET_NAMES = ("target", "target2")  # of their spheres and materials in the model
GREEN = (0.3, 0.6, 0.3, 1)  # RandomReacher's T2: dm_control's red with two channels swapped


def targets(t1_angles: np.ndarray) -> np.ndarray:
    """The centres of T1 and T2, [..., 2]. A point of the plane is the complex number x + iy."""
    return TARGET_DISTANCE * np.exp(1j * t1_angles)[..., None] * np.array([1, -1])


TARGETS = targets(np.array(T1_ANGLE))


def fingertip(angles: np.ndarray) -> np.ndarray:
    """Where shoulder and wrist angles, [..., 2], put the fingertip."""
    return LINK * np.exp(1j * angles.cumsum(-1)).sum(-1)


def in_zone(angles: np.ndarray) -> np.ndarray:
    return np.abs(fingertip(angles) - TARGETS[0]) <= ZONE_RADIUS


@cache
def build_model(green_t2: bool = False) -> mujoco.MjModel:
    # The file is read directly because importing dm_control.suite loads OpenGL.
    spec = mujoco.MjSpec.from_file(str(files("dm_control") / "suite" / "reacher.xml"))
    spec.add_material(name="target2", rgba=GREEN if green_t2 else spec.material("target").rgba)
    spec.worldbody.add_geom(name="target2", type=mujoco.mjtGeom.mjGEOM_SPHERE, material="target2")
    for name, centre in zip(TARGET_NAMES, TARGETS, strict=True):
        spec.geom(name).pos, spec.geom(name).size = [centre.real, centre.imag, 0.01], [TARGET_RADIUS, 0, 0]
    # Without warm starts, the next state depends on the angles, velocities and action alone, so a resume is exact.
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_WARMSTART)
    return spec.compile()
