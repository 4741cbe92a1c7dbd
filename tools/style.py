"""How the report names and colours things, and writes its tables."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.report.records import Record

# Okabe and Ito's colours, which colour-blind readers can tell apart
AGENTS = {
    "reg": ("REG", "#D55E00"),
    "lofo": ("LoFo", "#009E73"),
    "pm_simimp": ("PM-SimImp", "#E69F00"),
    "pm_scimp": ("PM-ScImp", "#0072B2"),
    "q-learning": ("Q-learning", "#999999"),
    "uniform": ("Uniform", "#CC79A7"),
    "domain-specific": ("Domain-Specific", "#56B4E9"),
    "ap": ("AP", "#332288"),
}
OTHER_COLOURS = ["#882255", "#999933", "#661100", "#AA4499"]  # for scripts of the reader's own
DASHES: list[Any] = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3))]
FAMILIES = {"q_lr": "Dyna-Q", "actor_lr": "Dreamer", "candidates": "PlaNet"}  # by a setting, so that copies belong too
NAMES = {
    "mountaincar-loca": "MountainCar",
    "minigrid-loca": "MiniGrid",
    "reacher-loca": "Reacher",
    "random-reacher-loca": "RandomReacher",
    "loca": "LoCA",
    "loca1": "LoCA1",
    "loca2": "LoCA2",
}
RC: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 10, "legend.frameon": False}
RC |= {"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 150}


def named(value: str) -> str:
    return NAMES.get(value, value)


def family(record: Record) -> str:
    return next((name for setting, name in FAMILIES.items() if setting in record.settings), "Other")


def agent(record: Record) -> tuple[int, str, str]:
    """Its place in a legend, its name and its colour."""
    key = re.sub("^(dyna_q|dreamer|planet)_", "", record.algo)
    key = record.settings["agent"] if record.algo == "tmaze_adaptive_prioritization" else key
    if key in AGENTS and key != record.algo:
        return list(AGENTS).index(key), *AGENTS[key]
    name = f"{record.algo} {record.settings.get('agent', '')}".strip()
    return len(AGENTS), name, OTHER_COLOURS[zlib.crc32(name.encode()) % len(OTHER_COLOURS)]


def label(record: Record) -> str:
    return f"{agent(record)[1]} {record.variant}".strip()


def panels(count: int, columns: int, width: float, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def band(axes: Axes, steps: Any, mean: Any, error: Any, record: Record, dashes: int, text: str | None) -> None:
    """A curve and its interval."""
    colour, mean, error = agent(record)[2], np.array(mean, float), np.array(error, float)
    axes.plot(steps, mean, color=colour, linestyle=DASHES[dashes % len(DASHES)], linewidth=1.3, label=text)
    axes.fill_between(steps, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def plain(text: Any) -> str:
    """Markdown that shows this text as it is."""
    return re.sub(r"([\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))


def table_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(plain, cells)) + " |"


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    return "\n".join([table_row(header), "|" + "---|" * len(header), *map(table_row, rows)])


def plus_minus(mean: Any, error: Any, digits: int) -> str:
    return f"{mean:,.{digits}f}" + ("" if np.isnan(error) else f" ± {error:,.{digits}f}")
