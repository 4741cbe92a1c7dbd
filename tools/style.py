"""How the report names and colours things, and writes its tables."""

import re
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.report.records import Record

# Okabe and Ito's colours, which colour-blind readers can tell apart
AGENTS = {
    "reg": ("REG", "#D55E00"),
    "lofo": ("LoFo", "#009E73"),
    "curious_replay": ("Curious Replay", "#CC79A7"),
    "pm_simimp": ("PM-SimImp", "#E69F00"),
    "pm_scimp": ("PM-ScImp", "#0072B2"),
    "q-learning": ("Q-learning", "#999999"),
    "uniform": ("Uniform", "#CC79A7"),
    "domain-specific": ("Domain-Specific", "#56B4E9"),
    "ap": ("AP", "#332288"),
}
OTHER_COLOURS = ["#882255", "#999933", "#661100", "#AA4499"]  # for scripts of the reader's own
DASHES: list[Any] = ["-", "--", ":", "-."]
COLUMN, PAGE = 3.25, 6.75  # inches across one column of a paper, and across two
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
RC: Any = {"text.parse_math": False, "font.size": 7, "axes.titlesize": 8, "legend.frameon": False}
RC |= {"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 200, "pdf.fonttype": 42}
GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho varsigma sigma"
GREEK += " tau upsilon varphi chi psi omega"
TEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "-": "-{}", "`": r"\`{}"}
TEX |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "±": r"$\pm$", "−": "$-$"}
TEX |= {"≤": r"$\le$", "≥": r"$\ge$"} | {chr(code): f"$\\{name}$" for code, name in enumerate(GREEK.split(), ord("α"))}
TEX |= {character: "\\" + character for character in "{}$&#_%"}


def named(value: str) -> str:
    return NAMES.get(value, value)


def family(record: Record) -> str:
    return next((name for setting, name in FAMILIES.items() if {setting, "preset"} <= set(record.settings)), "Other")


def agent(record: Record) -> tuple[int, str, str]:
    """Its place in a legend, its name and its colour."""
    key = re.sub("^(dyna_q|dreamer|planet)_", "", record.algo)
    key = record.settings["agent"] if record.algo == "tmaze_adaptive_prioritization" else key
    if key in AGENTS and key != record.algo:
        return list(AGENTS).index(key), *AGENTS[key]
    name = f"{record.algo} {record.settings.get('agent', '')}".strip()
    return len(AGENTS), name, OTHER_COLOURS[zlib.crc32(name.encode()) % len(OTHER_COLOURS)]


def label(record: Record) -> str:
    return record.label or " ".join(
        filter(None, [agent(record)[1], record.variant, record.note and f"({record.note})"])
    )


def pens(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    """A colour and a line style for each. An agent's first series has its colour, and its variants have others."""
    own = [agent(record)[2] for record in records]
    spare = [colour for colour in [*OTHER_COLOURS, *(pair[1] for pair in AGENTS.values())] if colour not in own]
    others = cycle(product(DASHES, spare or OTHER_COLOURS))
    for index, colour in enumerate(own):
        dashes, colour = next(others) if colour in own[:index] else ("-", colour)
        yield {"color": colour, "linestyle": dashes}


def panels(count: int, columns: int, height: float, **options: Any) -> tuple[Figure, list[Axes]]:
    """One panel is a column wide, and several share the page. `height` is a row's, in inches."""
    rows = -(-count // (columns := min(columns, count)))
    figure = Figure(figsize=(COLUMN if count == 1 else PAGE, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def legend_below(figure: Figure) -> Figure:
    """The figure grows to hold it."""
    lines = [*{line.get_gid(): line for axes in figure.axes for line in axes.lines if line.get_gid()}.values()]
    texts = [textwrap.fill(str(line.get_gid()), 55, break_on_hyphens=False) for line in lines]
    columns = int(figure.get_figwidth() / (1.3 if all(len(text) < 24 for text in texts) else COLUMN))
    legend = figure.legend(lines, [f" {text}" for text in texts], loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
    return figure


def band(axes: Axes, steps: Any, mean: Any, low: Any, high: Any, text: str, pen: dict[str, Any]) -> None:
    """A curve and its interval. A line's `gid` is its text in the legend."""
    axes.plot(steps, mean, linewidth=1.2, gid=text, **pen)
    axes.fill_between(steps, low, high, color=pen["color"], alpha=0.15, linewidth=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("x", nbins=5)


def plain(text: Any) -> str:
    """Markdown that shows this text as it is."""
    return re.sub(r"([\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(text).split()))


def table_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(plain, cells)) + " |"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]

    def __str__(self) -> str:
        return "\n".join([table_row(self.header), "|" + "---|" * len(self.header), *map(table_row, self.rows)])

    def latex(self) -> str:
        """For booktabs and graphicx. It shrinks if it is wider than the line."""
        cells = (
            [" ".join(str(cell).split()).translate(str.maketrans(TEX)) for cell in row] for row in [self[0], *self[1]]
        )
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        begin = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{"
        begin += rf"\begin{{tabular}}{{{'l' * len(self.header)}}}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", ""])


def plus_minus(mean: Any, error: Any, digits: int) -> str:
    return f"{mean:,.{digits}f}" + ("" if np.isnan(error) else f" ± {error:,.{digits}f}")
