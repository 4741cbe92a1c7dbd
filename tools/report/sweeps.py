"""The result against a flag's value, wherever runs differ in that flag alone."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from envs.experiment.settings import as_flags
from tools import style
from tools.report.loca import Experiment, adapted, experiments, place, spread, title
from tools.report.records import CHOICES, Record, group


def without(run: Record, name: str) -> Record:
    """As if it had no such flag."""
    settings = {other: value for other, value in run.settings.items() if other != name}
    flag = as_flags({name: run.settings[name]})
    variant, label = (f"{text} ".replace(f"{flag} ", "").strip() for text in (run.variant, run.label))
    return replace(run, settings=settings, variant=variant, label=label)


def sweep(name: str, lines: list[list[Experiment]]) -> tuple[style.Table, Figure]:
    def shown(value: object) -> str:
        return str(value) if isinstance(value, bool) else as_flags({name: value}).partition(" ")[2]

    values = [runs[0].settings[name] for line in lines for runs in line]
    ticks = [
        *dict.fromkeys(
            map(shown, sorted(values, key=lambda v: (0, v) if isinstance(v, int | float) else (1, json.dumps(v))))
        )
    ]
    flag, agents, rows = f"--{name.replace('_', '-')}", [without(line[0][0], name) for line in lines], []
    result = "last phase's " + ("score" if agents[0].scores else "return")
    figure, (axes,) = style.panels(1, 1, 2.1)
    for line, agent, pen in zip(lines, agents, style.pens(agents), strict=True):
        at = {ticks.index(shown(runs[0].settings[name])): runs for runs in line}
        results = {x: [run.results[-1] for run in at[x]] for x in sorted(at)}
        axes.plot(
            [*results], [*map(np.mean, results.values())], marker="o", markersize=3, gid=style.label(agent), **pen
        )
        for x, seeds in results.items():
            axes.plot([x] * len(seeds), seeds, "_", color=pen["color"], alpha=0.6)
            rows.append([style.label(agent), ticks[x], len(seeds), adapted(at[x]), spread(seeds)])
    axes.set_xticks(range(len(ticks)), ticks, rotation=30 * (len("".join(ticks)) > 40))
    axes.set(title=title(place(agents[0])), xlabel=flag, ylabel=result)
    return style.Table(["Agent", flag, "Seeds", "Adapted", result.capitalize()], rows), style.legend_below(figure)


def sections(records: list[Record]) -> Iterator[str | style.Table | tuple[str, Figure]]:
    for key, compared in group(experiments(records), lambda runs: place(runs[0])).items():
        for name in sorted({name for runs in compared for name in runs[0].settings} - CHOICES):
            having = [runs for runs in compared if name in runs[0].settings]
            if len({str(runs[0].settings[name]) for runs in having}) == 1:
                continue
            alike = group(having, lambda runs: without(runs[0], name).experiment)  # noqa: B023
            if lines := [line for line in alike.values() if len(line) > 1]:
                table, figure = sweep(name, lines)
                yield f"### {style.plain(table.header[1])}: {style.plain(title(key))}"
                yield table
                yield f"sweep {key[0]} {title(key)} {name}", figure
