"""The scripted controller whose return stands for Reacher's optimum. It sees the true state."""

import numpy as np

from envs.domains.reacher.scene import (
    LINK,
    REWARD_RADIUS,
    T1_ANGLE,
    TARGET_DISTANCE,
    TARGETS,
    ZONE_RADIUS,
    fingertip,
    in_zone,
)

TARGET_BEND = 2 * np.arccos(TARGET_DISTANCE / (2 * LINK))  # the wrist angle that reaches as far as a target
ZONE_SHADOW = np.arcsin(ZONE_RADIUS / TARGET_DISTANCE)  # half the angle that the zone fills, seen from the centre
STIFFNESS, DAMPING = np.array([20, 6]), np.array([1.5, 0.45])  # shoulder, wrist
DELAY = 0.01  # the share of an episode that turning by a radian takes, roughly


def scripted_actions(states: np.ndarray, pays: np.ndarray) -> np.ndarray:
    """Drive the fingertip to the target that is worth more from here, or to neither if both would cost."""
    shoulder, wrist, trapped = states[:, 0], states[:, 1], in_zone(states[:, :2])
    bearing = np.angle(np.exp(1j * (shoulder + wrist / 2 - T1_ANGLE)))  # of the fingertip, from T1's
    turns = np.copysign([0, np.pi, np.pi / 2], bearing[:, None]) - bearing[:, None]  # to T1, to T2, and between them
    goal = (np.append(pays, 0) * (1 - DELAY * np.abs(turns))).argmax(1) * ~trapped
    turn = turns[np.arange(len(goal)), goal]
    # Turning away from T1 at a constant reach cannot enter the zone, so the reach changes only once clear of it.
    bend = np.where((goal > 0) & (np.abs(bearing) < ZONE_SHADOW), 0, np.copysign(TARGET_BEND, wrist) - wrist)
    torques = STIFFNESS * np.stack([turn - bend / 2, bend], 1) - DAMPING * states[:, 2:]

    # Those torques can pin the fingertip to the zone's wall. Next to it, pull the fingertip straight to T1 instead.
    tip = fingertip(states[:, :2])
    levers = np.stack([tip, tip - LINK * np.exp(1j * shoulder)], 1)  # from each joint to the fingertip
    offset, pull = tip - TARGETS[0], (levers.conj() * (TARGETS[0] - tip)[:, None]).imag / (2 * LINK * ZONE_RADIUS)
    pulled = trapped & (np.abs(offset) > 0.95 * ZONE_RADIUS)
    if pays[0] < 0:  # hold a trapped fingertip between T1 and the wall
        ring = (REWARD_RADIUS + ZONE_RADIUS) / 2
        pulled, pull = trapped, 20 * pull * (1 - ring / (np.abs(offset[:, None]) + 1e-9)) - DAMPING / 4 * states[:, 2:]
    return np.clip(np.where(pulled[:, None], pull, torques), -1, 1)
