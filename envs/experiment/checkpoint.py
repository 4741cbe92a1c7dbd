"""Saves all that an agent holds, and puts it back, with no help from the agent.

An agent is an object whose attributes are networks, optimisers, arrays, random generators, plain values, or lists and
objects of those. Functions and dataclasses (its flags) are left out, and so is any name that begins with `_`.
"""

import dataclasses
import inspect
import io
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from envs.errors import UserError
from envs.experiment.run import Run

PLAIN = bool, int, float, str, bytes, type(None)
BYTES_PER_FILE = 2**25


class SavedArray:
    """A large array that remembers which rows were set, so that a checkpoint writes only those.

    Reading gives a copy or a read-only view. To change it, assign to its rows: `array[rows] = values`.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.read_only = values, values.view()
        self.read_only.flags.writeable = False
        self.unsaved = np.zeros(len(values), bool)
        self.files: list[str] = []  # in the order in which they were written

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, np.ndarray) and index.dtype != bool:
            return self.values.take(index, 0)  # several times faster on records
        return self.read_only[index]

    def __setitem__(self, rows: Any, values: Any) -> None:
        self.unsaved[rows] = True
        self.values[rows] = values

    def save(self, run: Run, name: str) -> list[str]:
        unsaved, most = np.flatnonzero(self.unsaved), max(1, BYTES_PER_FILE // self.values.strides[0])
        for start in range(0, len(unsaved), most):
            rows, file = unsaved[start : start + most], f"replay/{name}-{len(self.files):06}.npz"
            run.save_arrays(file, {"gaps": np.diff(rows, prepend=0), "values": self[rows]})  # gaps compress well
            self.files.append(file)
        self.unsaved[:] = False
        return self.files

    def load(self, run: Run, files: list[str]) -> None:
        for file in files:
            with run.archive(file) as opened, np.load(opened) as saved:
                self.values[saved["gaps"].cumsum()] = saved["values"]
        self.unsaved[:], self.files = False, files


def attributes(holder: Any) -> dict[str, Any]:
    def constant(value: Any) -> bool:
        return inspect.isroutine(value) or dataclasses.is_dataclass(value) or isinstance(value, torch.device)

    return {name: value for name, value in vars(holder).items() if not name.startswith("_") and not constant(value)}


def plain(key: Any) -> bool:
    return type(key) in PLAIN or (type(key) is tuple and all(map(plain, key)))


def snapshot(value: Any, run: Run, path: str = "agent") -> Any:
    """What `torch.load(weights_only=True)` can read back: a plain value, or a kind and its contents."""
    match value:
        case _ if type(value) in PLAIN:
            return value
        case _ if hasattr(value, "state_dict"):
            return "state", value.state_dict()
        case SavedArray():
            return "files", value.save(run, path)
        case np.random.Generator():
            return "generator", value.bit_generator.state
        case torch.Tensor():
            return "tensor", value
        case np.ndarray() | np.generic() | array():
            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            kind = "indices" if isinstance(value, array) else "array" if isinstance(value, np.ndarray) else "scalar"
            return kind, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        case _ if type(value) in (list, tuple):
            return type(value).__name__, [snapshot(item, run, f"{path}.{index}") for index, item in enumerate(value)]
        case _ if type(value) is dict and all(map(plain, value)):
            return "dict", {key: snapshot(value[key], run, f"{path}.{index}") for index, key in enumerate(value)}
        case _ if hasattr(value, "__dict__") and not isinstance(value, dict | list | tuple):
            return "object", {name: snapshot(item, run, f"{path}.{name}") for name, item in attributes(value).items()}
    raise UserError(f"a checkpoint cannot hold {path}, a {type(value).__name__}: use a list, a dict or an array")


def restored(fresh: Any, saved: Any, run: Run, device: torch.device, replay: bool = True) -> Any:
    """A newly built value as it was in a snapshot. Objects are changed in place. `replay` reads the large arrays."""

    def again(fresh: Any, saved: Any) -> Any:
        return restored(fresh, saved, run, device, replay)

    match saved:
        case "state" | "files" | "generator" | "object", _ if fresh is None:
            raise UserError("the checkpoint holds a network or an object that the agent's __init__ does not make")
        case "state", state:
            fresh.load_state_dict(state)
        case "files", files:
            fresh.load(run, files if replay else [])
        case "generator", state:
            fresh.bit_generator.state = state
        case "tensor", tensor:
            return tensor.to(getattr(fresh, "device", device))
        case "array" | "scalar" | "indices" as kind, contents:
            values = np.load(io.BytesIO(contents.numpy()))
            if kind == "indices":
                return array(values.dtype.char if fresh is None else fresh.typecode, values.tobytes())
            return values[()] if kind == "scalar" else values
        case "list" | "tuple" as kind, items:
            values = list(map(again, [*(fresh or []), *[None] * len(items)], items))
            return values if kind == "list" else tuple(values)
        case "dict", items:
            return {key: again((fresh or {}).get(key), item) for key, item in items.items()}
        case "object", items:
            for name, item in items.items():
                setattr(fresh, name, again(getattr(fresh, name, None), item))
        case _:
            return saved
    return fresh


def replay_files(saved: Any) -> Iterator[str]:
    """Those that a snapshot needs."""
    match saved:
        case "files", files:
            yield from files
        case "list" | "tuple", items:
            yield from (file for item in items for file in replay_files(item))
        case "dict" | "object", items:
            yield from replay_files(("list", items.values()))


def held(value: Any, kind: type) -> Iterator[Any]:
    """All the networks, or all the optimisers, that an agent holds."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from held(item, kind)
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
        yield from held(list(attributes(value).values()), kind)


def weights(value: Any) -> Iterator[torch.Tensor]:
    return (weight for network in held(value, torch.nn.Module) for weight in network.parameters())


def random_state(device: torch.device) -> dict[str, Any]:
    return {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
