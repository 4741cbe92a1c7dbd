"""Opens checkpoints of format 1, whose scripts kept the same things under other names. No file of theirs is changed."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from envs.experiment.console import say
from envs.experiment.format2 import restore_partition
from envs.experiment.run import Run, read_config


def removed_settings(run: Run) -> dict[str, Any]:
    saved = (read_config(run.folder) or {"settings": {}})["settings"]
    return {name: value for name, value in saved.items() if name not in run.settings}


def constants(run: Run, script: Mapping[str, Any]) -> dict[str, Any]:
    """The run's own values of the flags that have since become constants of its script."""
    removed = removed_settings(run)
    gone = [f"--{name.replace('_', '-')}" for name in removed if name.upper() not in script]
    if gone and not run.flags.get("evaluate"):
        say(f"this run began with flags that its script no longer has, and goes on without them: {', '.join(gone)}")
    return {name.upper(): value for name, value in removed.items() if name.upper() in script}


def restore(agent: Any, saved: dict[str, Any], run: Run, replay: bool) -> dict[str, Any]:
    """Fill in a new agent, with its replay if asked. Returns the checkpoint's other entries, as format 2 has them."""
    if "streams" in saved:
        return restore_tmaze(agent, saved)
    state = saved["agent"]
    extra, status = state["_extra_state"], state["_extra_state"]["status"]
    agent.rng.bit_generator.state = extra["numpy_random"]
    agent.changed = status.get("changed")
    if "states.centre" in state:
        restore_dyna_q(agent, state, run, replay)
        planned, refit = run.settings["pretrain_rounds"], run.settings.get("refit_rounds")
    else:
        restore_pixels(agent, saved, run, replay)
        planned, refit = run.settings["pretrain_updates"], run.settings.get("refit_updates")

    first = agent.changed is None
    left = status.get("round_credit", status.get("update_credit")) // run.settings["train_every"]  # updates owed
    if status["random_steps_left"] > 0:
        steps = run.settings["random_steps" if first else "alarm_random_steps"]
        loop = "exploration", steps - status["random_steps_left"]
    elif left:
        loop = "pretraining", max(0, (planned if first else refit) - left)
    else:
        loop = "learning", 0

    summary: dict[str, Any] = {}
    if "alarm_steps" in saved["record"]:
        summary = {"partial_models": state["partition._extra_state"], "alarm_steps": saved["record"]["alarm_steps"]}
    losses = {name.removeprefix("losses/"): loss for name, loss in saved["record"]["losses"].items()}
    return {
        "loop": loop,
        "record": {"stepped": True, "losses": losses, "summary": summary, "pretraining": float(not left)},
        "random": {"cpu": extra["torch_random"], "cuda": extra.get("cuda_random")},
    }


def restore_tmaze(agent: Any, saved: dict[str, Any]) -> dict[str, Any]:
    agent.learners.load_state_dict(saved["agent"])
    for stream, state in zip(agent.streams, saved["streams"], strict=True):
        stream.bit_generator.state = state
    step, random = int(saved["agent"]["steps"]), {"cpu": torch.get_rng_state(), "cuda": None}
    return {"loop": ("learning", step), "record": saved["history"] | {"step": step}, "random": random}


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(f"{prefix}."): value for name, value in state.items() if name.startswith(f"{prefix}.")}


def restore_adam(optimiser: torch.optim.Optimizer, saved: Mapping[str, Any], first: int = 0) -> None:
    """`first` is the place of its first weight among those of the old optimiser."""
    weights = optimiser.param_groups[0]["params"]
    state = {
        index: {  # convolutions' moments were channels-last, and the fused step needs them laid out as their weights
            name: value if name == "step" else torch.empty_like(weight).copy_(value)
            for name, value in saved["state"][first + index].items()
        }
        for index, weight in enumerate(weights)
        if first + index in saved["state"]
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def restore_clusters(partition: Any, state: Mapping[str, Any]) -> None:
    networks = {name: under(state, f"partition.{name}") for name in ("features", "embedding")}
    count = max(1, state["partition._extra_state"])
    restore_partition(partition, networks, state["partition.centres"][:count], state["partition.levels"][:count])


# ------------------------------------------------------------------------------------------------------------- Dyna-Q


def restore_learner(learner: Any, state: Mapping[str, Any], inner: str = "") -> None:
    learner.network.load_state_dict(under(state, f"network{inner}"))
    learner.average.module.load_state_dict(under(state, f"average{inner}"))
    learner.average.n_averaged.fill_(1)
    restore_adam(learner.optimiser, state["_extra_state"])


def restore_dyna_q(agent: Any, state: dict[str, Any], run: Run, replay: bool) -> None:
    from envs.experiment.loca import shrink  # which imports this module

    for index, learner in enumerate(getattr(agent, "models", [])):
        restore_learner(learner, under(state, f"models.{index}"))
    for name, inner in [("model", ""), ("gate", ".logits")]:
        if hasattr(agent, name):
            restore_learner(getattr(agent, name), under(state, name), inner)
    restore_learner(agent.q, under(state, "planner.q"), ".stretched")
    agent.target_q.load_state_dict(under(state, "planner.target.stretched"))
    status, codec = state["_extra_state"]["status"], agent.codec
    agent.planning_rounds = status["rounds"]
    codec.centre, codec.scale, codec.change_scale = (
        state[f"states.{name}"].to(agent.device) for name in ("centre", "scale", "change_scale")
    )
    if hasattr(agent, "buffer"):
        agent.embedding.load_state_dict(under(state, "embedding"))
    if partition := getattr(agent, "partition", None):
        restore_clusters(partition, state)
    if not replay:
        return

    def stored(name: str, dtype: Any) -> np.ndarray:
        return np.frombuffer(state[f"{name}._extra_state"].numpy().tobytes(), dtype)

    def add(rows: np.ndarray) -> np.ndarray:
        columns = [rows[name] for name in dtype.names]
        if codec.pixels:
            columns[0], columns[2] = codes[columns[0]], codes[columns[2]]
        return agent.replay.add(*columns)

    dtype = agent.replay.rows[:0].dtype
    if status["random_steps_left"] > 0 and agent.changed is None:
        codec.centre = 0 * codec.centre  # before calibration it was 1
    if codec.pixels:  # they were kept at full size
        frames = stored("states", np.uint8).reshape(-1, 80, 80, 3)
        codes = codec.encode(shrink(frames, run.settings["frame_size"], run.settings["channels"]))
    if hasattr(agent, "buffer"):
        rows = stored(
            "replay.store", [("row", dtype), ("point", np.float32, agent.buffer.points.shape[1:]), ("kept", bool)]
        )
        agent.buffer.indices, agent.buffer.points, agent.buffer.kept = (
            add(rows["row"]),
            rows["point"].copy(),
            rows["kept"].copy(),
        )
        agent.buffer.in_tree = state["replay._extra_state"]
    elif hasattr(agent, "models"):
        for label in range(len(agent.models)):
            agent.replay.assign(np.full(len(add(stored(f"replay.parts.{label}", dtype))), label))
    else:
        labels = np.full(len(add(stored("replay.steps", dtype))), -1)
        if partition:
            for label in range(len(agent.replay.lists)):
                labels[stored(f"replay.lists.{label}", np.int64)] = label
            agent.replay.assign(labels)
    add(stored("random_steps", dtype))


# -------------------------------------------------------------------------------------------------- Dreamer and PlaNet


def restore_pixels(agent: Any, saved: dict[str, Any], run: Run, replay: bool) -> None:
    state = saved["agent"]
    status, optimisers = state["_extra_state"]["status"], state["_extra_state"]["optimisers"]

    def tensor(name: str) -> Tensor:
        return state[name].to(agent.device).contiguous()

    agent.model.load_state_dict(under(state, "model"))
    restore_adam(agent.optimiser, optimisers[0])
    agent.mean_frame, agent.states = tensor("pixels.centre"), tensor("state")
    if behaviour := getattr(agent, "behaviour", None):
        for name in ("actor", "critic", "target_critic"):
            getattr(behaviour, name).load_state_dict(under(state, f"behaviour.{name}"))
        restore_adam(behaviour.optimisers[0], optimisers[1])
        restore_adam(behaviour.optimisers[1], optimisers[1], len(list(behaviour.actor.parameters())))
        behaviour.updates = status["updates"]
    else:
        agent.plans = tensor("plan")
    if hasattr(agent, "buffer"):
        agent.embedding.load_state_dict(under(state, "embedding"))
    if hasattr(agent, "partition"):
        restore_clusters(agent.partition, state)
    if replay:
        restore_frames(agent, saved["replay"], status, run)


def restore_frames(agent: Any, saved: dict[str, Any], status: dict[str, Any], run: Run) -> None:
    """Its arrays were [row, env], which is today's order. LoFo's files name the frames that they hold."""
    replay, envs, lofo = agent.replay, run.settings["num_envs"], hasattr(agent, "buffer")
    counts: Any = saved["counts"] if lofo else saved | {"size": len(saved["labels"])}
    rows, firsts = np.arange(counts["size"]), np.array(counts["first_rows"])
    times = (rows - firsts[np.searchsorted(firsts, rows, "right") - 1]).repeat(envs)
    replay.size, replay.times[: len(times)] = len(times), times
    held = saved["arrays"]["ids"].numpy() if lofo else np.arange(len(times))
    for start in counts["saved_sizes"][:-1]:
        with run.archive(f"replay/{start:09}.npz") as file:
            part = dict(np.load(file))
        if not lofo:
            part = {name: values.reshape(-1, *values.shape[2:]) for name, values in part.items()}
            part["ids"] = start * envs + np.arange(len(part["rewards"]))
        ids = part["ids"][wanted := np.isin(part["ids"], held)]
        replay.frames[np.searchsorted(held, ids)] = part["frames"][wanted]
        replay.actions[ids], replay.rewards[ids] = part["actions"][wanted], part["rewards"][wanted]

    if lofo:
        replay.slots[held], replay.free = np.arange(len(held)), replay.free[len(held) :]
        kept = saved["arrays"]["labels"].numpy() == 0
        agent.buffer.indices, agent.buffer.points = held[kept], saved["arrays"]["points"].numpy()[kept]
        agent.buffer.kept = kept[kept]
        return
    opening = removed_settings(run)["opening_length"]
    replay.early = array("q", np.flatnonzero(times < opening).tolist())
    if hasattr(agent, "partition"):  # random steps that are still being gathered stay unclassified
        replay.labels[: len(times)] = labels = saved["labels"].numpy().ravel()
        replay.size = status["random_from_row"] * envs if status["random_steps_left"] > 0 else len(times)
        replay.assign(labels[replay.unclassified()])
        replay.size = len(times)
