"""A script's command line: numbers with checked ranges, and flags over presets over defaults."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from envs.run import read_config

A = TypeVar("A")


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Any:
    def read(words: list[str]) -> Any:
        try:
            value = float(words[0])  # so that 1e6 and 1_000_000 are integers too
        except ValueError:
            value = math.nan
        if abs(value) >= 2**53:
            raise ValueError(f"{words[0]} is too large")
        if not (accepts(value) and kind(value) == value):
            raise ValueError(f"expected {wanted}, not {words[0]}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper(),
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int | kind),
        str_from_instance=lambda value: [str(value)],
    )


Count = Annotated[int, _number(int, "a whole number, 1 or more", lambda value: value >= 1)]
Natural = Annotated[int, _number(int, "a whole number, 0 or more", lambda value: value >= 0)]
Parallel = Annotated[int, _number(int, "a whole number from 1 to 10000", lambda value: 1 <= value <= 10_000)]
Size = Annotated[int, _number(int, "a whole number from 1 to 100000", lambda value: 1 <= value <= 100_000)]
Few = Annotated[int, _number(int, "a whole number from 0 to 1000", lambda value: 0 <= value <= 1000)]
Positive = Annotated[float, _number(float, "a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, _number(float, "a number, 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)]


def preset_values(presets: Mapping[str, Mapping[str, Any]], preset: str, env: str) -> dict[str, Any]:
    return {**presets.get(preset, {}), **presets.get(f"{preset} {env}", {})}


def parse(cls: type[A], presets: Mapping[str, Mapping[str, Any]], argv: list[str] | None = None) -> A:
    """Read a dataclass with `preset`, `env` and `run_dir` fields.

    Its defaults give way to `presets[preset]`, then to `presets["preset env"]`, then to the settings of a run that
    `--run-dir` holds, then to the flags.
    """

    @dataclasses.dataclass
    class First:
        preset: str = "quick"
        env: str = getattr(cls, "env", "")
        run_dir: Path | None = None
        evaluate: bool = False

    first, _ = tyro.cli(First, args=argv, return_unknown_args=True, add_help=False)
    saved = (read_config(first.run_dir.expanduser()) if first.run_dir else None) or {"settings": {}, "launch": {}}
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    names -= {"run_dir", "evaluate", "device", "compile"}  # these belong to one command, or one machine
    remembered = saved["settings"] if first.evaluate else saved["launch"] | saved["settings"]
    settings = {name: value for name, value in remembered.items() if name in names}
    preset, env = settings.get("preset", first.preset), settings.get("env", first.env)  # tyro refuses unknown ones
    defaults = preset_values(presets, preset, env) | settings
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `Run` refuses another script's settings
        return tyro.cli(cls, args=argv, default=cls(**defaults))
