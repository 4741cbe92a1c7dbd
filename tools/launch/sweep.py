"""--sweep: variants of the grid's jobs, one for each combination of some flags' values."""

import importlib
import shlex
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from typing import Any

from envs.errors import UserError
from envs.experiment.flags import parse
from envs.experiment.settings import LAUNCH_FLAGS, as_flags
from tools.grid import Job, folder_name
from tools.report.records import CHOICES, TMAZE_CHOICES


@cache
def settings(algo: str, *words: str) -> dict[str, Any]:
    """What the script makes of a command line. A bad value ends this command, with the script's own message."""
    script = importlib.import_module(f"algos.{algo}")
    (args := parse(script.Args, getattr(script, "PRESETS", {}), list(words))).check()
    return asdict(args)


def swept(jobs: list[Job], sweeps: list[str]) -> list[Job]:
    """The jobs whose scripts have those flags, each followed by its variants."""
    values = {}
    for flag, _, text in (sweep.partition("=") for sweep in sweeps):
        name, listed = flag.strip(" -").replace("-", "_"), text.split(";" if ";" in text else ",")
        if name in LAUNCH_FLAGS | CHOICES | TMAZE_CHOICES:
            raise UserError(f"--sweep is for an agent's settings, and the grid chooses {name} itself")
        if name in values or not text.strip(" ,;"):
            raise UserError(f"--sweep takes FLAG=A,B once for each flag, not {flag}={text}")
        values[name] = [f"--{name} {value}" for value in listed if value.strip()]

    def with_variants(job: Job) -> Iterator[Job]:
        words = shlex.split(job.flags)
        if "--seed" in words:  # parsing is slow, and the seed changes nothing here
            words[words.index("--seed") + 1] = "1"
        if set(values) <= set(usual := settings(job.algo, *words)):
            for flags in ["", *map(" ".join, product(*values.values()))]:
                found = settings(job.algo, *words, *flags.split())
                extra = as_flags({name: found[name] for name in sorted(values) if found[name] != usual[name]})
                name, parent = folder_name(job.name, extra), job.parent and folder_name(job.parent, extra)
                yield replace(job, flags=f"{job.flags} {extra}".strip(), name=name, parent=parent)

    if not (found := list(dict.fromkeys(each for job in jobs for each in with_variants(job)))):
        raise UserError(f"--sweep: no chosen script has {' and '.join(values)}")
    return found
