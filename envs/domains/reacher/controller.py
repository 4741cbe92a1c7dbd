"""The scripted controller whose return stands for Reacher's optimum. It sees the true state."""

import numpy as np

from envs.domains.reacher.scene import LINK, T1_ANGLE, TARGET_DISTANCE, TARGETS, ZONE_RADIUS, fingertip, in_zone

TARGET_BEND = 2 * np.arccos(TARGET_DISTANCE / (2 * LINK))  # the wrist angle that reaches as far as a target
ZONE_SHADOW = np.arcsin(ZONE_RADIUS / TARGET_DISTANCE)  # half the angle that the zone fills, seen from the centre
STIFFNESS, DAMPING = np.array([20, 6]), np.array([1.5, 0.45])  # shoulder, wrist


def scripted_actions(states: np.ndarray, phase: int) -> np.ndarray:
    """Drive the fingertip to T1, or in phase 2 to T2 unless the zone already holds it."""
    shoulder, wrist = states[:, 0], states[:, 1]
    bearing = np.angle(np.exp(1j * (shoulder + wrist / 2 - T1_ANGLE)))  # of the fingertip, from T1's
    to_t2 = (phase == 2) & ~in_zone(states[:, :2])
    turn = np.where(to_t2, np.copysign(np.pi, bearing), 0) - bearing
    # Turning away from T1 at a constant reach cannot enter the zone, so the reach changes only once clear of it.
    bend = np.where(to_t2 & (np.abs(bearing) < ZONE_SHADOW), 0, np.copysign(TARGET_BEND, wrist) - wrist)
    torques = STIFFNESS * np.stack([turn - bend / 2, bend], 1) - DAMPING * states[:, 2:]

    # Those torques can pin the fingertip to the zone's wall. Next to it, pull the fingertip straight to T1 instead.
    tip = fingertip(states[:, :2])
    levers = np.stack([tip, tip - LINK * np.exp(1j * shoulder)], 1)  # from each joint to the fingertip
    pull = (levers.conj() * (TARGETS[0] - tip)[:, None]).imag
    at_wall = ~to_t2 & (np.abs(tip - TARGETS[0]) > 0.95 * ZONE_RADIUS) & in_zone(states[:, :2])
    return np.clip(np.where(at_wall[:, None], pull / (2 * LINK * ZONE_RADIUS), torques), -1, 1)
