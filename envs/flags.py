"""A script's command line: numbers with checked ranges, and flags over presets over defaults."""

import dataclasses
import math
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
        if not (abs(value) < 2**53 and accepts(value) and kind(value) == value):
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
Positive = Annotated[float, _number(float, "a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, _number(float, "a number, 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)]


def parse(cls: type[A], presets: Mapping[str, Mapping[str, Any]], argv: list[str] | None = None) -> A:
    """Read a dataclass with `preset` and `run_dir` fields. A run that `--run-dir` holds supplies the defaults."""

    @dataclasses.dataclass
    class First:
        preset: str = "quick"
        run_dir: Path | None = None

    first, _ = tyro.cli(First, args=argv, return_unknown_args=True, add_help=False)
    saved = (read_config(first.run_dir.expanduser()) if first.run_dir else None) or {"settings": {}}
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    settings = {name: value for name, value in saved["settings"].items() if name in names}
    defaults = {**presets.get(settings.get("preset", first.preset), {}), **settings}  # tyro refuses an unknown preset
    return tyro.cli(cls, args=argv, default=cls(**defaults))
