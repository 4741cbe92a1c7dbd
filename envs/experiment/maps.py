"""Maps of what an agent's model expects to be paid, beside what the environment pays."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np

from envs.schedule import Task

# Maps observations, and an action for each, to the rewards expected and to the partial models that answered, if any.
Expectation = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]
Maps = dict[str, np.ndarray]

AT_ONCE = 256  # observations shown to the agent


def reward_maps(task: Task, phase: int, expect: Expectation) -> Maps:
    """Means over the environment's survey: `true`, `predicted` and perhaps `owner`, each [y, x], and their axes.

    A cell that the survey does not reach is NaN.
    """
    task = replace(task, setup="loca")  # no noise and no slips
    with closing(task.make(1)) as env:
        (states, actions, points), axes = env.survey(), env.map_axes
    true, predicted, owners = [], [], []
    for part in np.array_split(np.arange(len(states)), -(-len(states) // AT_ONCE)):
        with closing(task.make(len(part), phase)) as env:
            rewards, owner = expect(env.reset(seed=0, options={"state": states[part]})[0], actions[part])
            true.append(env.advance(actions[part])[3])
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
    """An RGB image of the true map and, to its right, the predicted one, both coloured from 0 to the largest reward."""
    from matplotlib import colormaps  # it is slow to import, and only wandb needs this

    gap = np.full((len(maps["true"]), 1), np.nan)
    shares = np.hstack([maps["true"], gap, maps["predicted"]])[::-1] / np.nanmax(maps["true"])
    zoom = max(1, 256 // len(shares))
    return colormaps["viridis"](shares, bytes=True)[..., :3].repeat(zoom, 0).repeat(zoom, 1)
