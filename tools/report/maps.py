"""Maps of the reward that each agent predicts, and of which partial model owns which states."""

import textwrap
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from tools import style
from tools.report.loca import experiments, place
from tools.report.records import Record, group

Shown = list[tuple[Record, dict[str, np.ndarray]]]
OWNERS = {
    "cmap": ListedColormap(["#DDDDDD", "#44AA99", "#AA4499", "#DDCC77", "#88CCEE", "#882255"]),
    "vmin": -0.5,
    "vmax": 5.5,
}


def mapped(records: list[Record]) -> list[Record]:
    """The runs whose maps are shown: each script's lowest seed, under the first setup that it has."""
    firsts = (runs[0] for runs in experiments([record for record in records if not record.variant]))
    return [first for first, *_ in group(firsts, lambda run: (run.algo, run.note, *place(run)[::3])).values()]


def figure_of(runs: Shown) -> Figure:
    """A column for each kind of map, and a row for each phase that has any."""
    anyone = {name: array for _, maps in reversed(runs) for name, array in maps.items()}
    phases = sorted({name.partition("/")[0] for name in anyone})
    columns = [("true reward", anyone, "true")]
    for kind, what in [("predicted", ""), ("owner", ": owners")]:
        for run, maps in (pair for pair in runs if any(name.endswith(kind) for name in pair[1])):
            text = f"{textwrap.fill(style.label(run) + what, 16)}\n{place(run)[1]}, seed {run.settings['seed']}"
            columns.append((text, maps, kind))
    side = min(1.8, 5.6 / len(columns))
    figure, panels = style.panels(
        len(phases) * len(columns), len(columns), side + 1 / len(phases), sharex=True, sharey=True
    )
    true = [anyone[f"{phase}/true"] for phase in phases]
    (x, y), rewards = anyone[f"{phases[0]}/labels"], {"vmin": np.nanmin(true), "vmax": np.nanmax(true)}
    for index, axes in enumerate(panels):
        phase, (text, maps, kind) = phases[index // len(columns)], columns[index % len(columns)]
        if (values := maps.get(f"{phase}/{kind}")) is not None:
            options: dict = {"origin": "lower", "aspect": "auto", "extent": tuple(maps[f"{phase}/extent"])}
            axes.imshow(values, interpolation="none", **options, **OWNERS if kind == "owner" else rewards)
        axes.set_box_aspect(1)
        axes.set_title(text * (phase == phases[0]), fontsize=6)
        axes.set(xlabel=x * (phase == phases[-1]), ylabel=f"end of phase {phase[5:]}\n{y}" * (kind == "true"))
    figure.colorbar(panels[0].images[0], ax=panels, label="reward", shrink=0.6)
    return figure


def sections(shown: Shown) -> Iterator[str | tuple[str, Figure]]:
    yield from ["### Predicted reward, and the states that each partial model owns, in a colour of its own"] * bool(
        shown
    )
    for (preset, family, env), runs in group(shown, lambda pair: (place(pair[0])[0], *place(pair[0])[2:])).items():
        (figure := figure_of(runs)).suptitle(f"{family}, {env}".removeprefix("Other, "))
        yield f"maps {preset} {family} {env}", figure
