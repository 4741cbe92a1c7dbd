"""Maps of what an agent's model expects to be paid, beside what the environment pays."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np

from envs.schedule import Task

# Maps observations, and an action for each, to the rewards expected and to the partial models that answered, if any.
Expectation = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]
Maps = dict[str, np.ndarray]

AT_ONCE = 256  # observations shown to the agent


def surveyed(task: Task, phase: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The environment's survey, a part at a time: observations, an action for each, and the reward that it earns."""
    task = replace(task, setup="loca")  # no noise and no slips
    with closing(task.make(1)) as env:
        states, actions, _ = env.survey()
    for part in np.array_split(np.arange(len(states)), -(-len(states) // AT_ONCE)):
        with closing(task.make(len(part), phase)) as env:
            yield env.reset(seed=0, options={"state": states[part]})[0], actions[part], env.advance(actions[part])[3]


class Change:
    """The steps of the survey whose reward differs from the phase before."""

    def __init__(self, task: Task, phase: int) -> None:
        parts = []
        for (observations, actions, old), (*_, new) in zip(
            surveyed(task, phase - 1), surveyed(task, phase), strict=True
        ):
            parts.append([each[old != new] for each in (observations, actions, np.column_stack([old, new]))])
        self.observations, self.actions, self.rewards = map(np.concatenate, zip(*parts, strict=True))

    def model_error(self, expect: Expectation) -> float:
        """How far the median prediction in a changed region is from its reward, as a share of the change. The worst."""
        errors = [0.0]
        for old, new in np.unique(self.rewards, axis=0):
            region = (self.rewards == (old, new)).all(1)
            errors.append(
                abs((np.median(expect(self.observations[region], self.actions[region])[0]) - new) / (new - old))
            )
        return float(max(errors))


def reward_maps(task: Task, phase: int, expect: Expectation) -> Maps:
    """Means over the environment's survey: `true`, `predicted` and perhaps `owner`, each [y, x], and their axes.

    A cell that the survey does not reach is NaN.
    """
    with closing(task.make(1)) as env:
        points, axes = env.survey()[2], env.map_axes
    true, predicted, owners = [], [], []
    for observations, actions, paid in surveyed(task, phase):
        rewards, owner = expect(observations, actions)
        true.append(paid)
        predicted.append(rewards)
        owners += [] if owner is None else [owner]

    def total(weights: np.ndarray) -> np.ndarray:
        edges = [np.linspace(axis.low, axis.high, axis.cells + 1) for axis in axes]
        return np.histogramdd(points, edges, weights=weights)[0].T

    counts = total(np.ones(len(points)))
    counts[counts == 0] = np.nan
    maps = {"true": total(np.concatenate(true)) / counts, "predicted": total(np.concatenate(predicted)) / counts}
    if owners:
        owner = np.concatenate(owners)
        maps["owner"] = np.argmax([total(1.0 * (owner == k)) for k in range(owner.max() + 1)], 0) + 0 * counts
    labels, extent = [axis.label for axis in axes], [bound for axis in axes for bound in (axis.low, axis.high)]
    return {name: values.astype(np.float32) for name, values in maps.items()} | {
        "labels": np.array(labels),
        "extent": np.array(extent),
    }


def picture(maps: Maps) -> np.ndarray:
    """An RGB image of the true map and, to its right, the predicted one, both coloured by the true one's range."""
    from matplotlib import colormaps  # it is slow to import, and only wandb needs this

    gap = np.full((len(maps["true"]), 1), np.nan)
    low, high = np.nanmin(maps["true"]), np.nanmax(maps["true"])
    shares = (np.hstack([maps["true"], gap, maps["predicted"]])[::-1] - low) / (high - low or 1)
    zoom = max(1, 256 // len(shares))
    return colormaps["viridis"](shares, bytes=True)[..., :3].repeat(zoom, 0).repeat(zoom, 1)
