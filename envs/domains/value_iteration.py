"""Optimal values of the two domains whose episodes end at a target."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from envs.loca import SLIP_PROBABILITY


def optimal_values(
    outcomes: Sequence[tuple[np.ndarray, sparse.csr_array]],
    slip_outcomes: Sequence[tuple[np.ndarray, sparse.csr_array]],
    slippery: np.ndarray,
    discount: float,
) -> np.ndarray:
    """Each action's outcome is its rewards, [state], and the weight of each next state, with no weight after the end.

    In the states that `slippery` marks, a slip gives one of `slip_outcomes` instead, uniformly.
    """
    slip = SLIP_PROBABILITY * slippery
    slip_reward, slip_onward = (sum(part) / len(slip_outcomes) for part in zip(*slip_outcomes, strict=True))
    rewards = np.concatenate([(1 - slip) * reward + slip * slip_reward for reward, _ in outcomes])
    onward = sparse.vstack([(1 - slip)[:, None] * moves + slip[:, None] * slip_onward for _, moves in outcomes], "csr")
    onward.eliminate_zeros()
    values, tolerance = np.zeros(len(slippery)), 2.5e-7 * np.abs(rewards).max()
    while True:
        previous, values = values, (rewards + discount * (onward @ values)).reshape(len(outcomes), -1).max(0)
        if np.abs(values - previous).max() <= tolerance:
            return values
