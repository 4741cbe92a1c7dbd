"""The LoCA part of the report: Figures 5, 6 and 8 to 13 of the partial-models paper, and a table."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter

from envs.experiment.run import change_steps
from tools import style
from tools.report.records import Record, group, interval

Experiment = list[Record]  # runs that differ only in their seed


def place(record: Record) -> tuple[str, str, str, str]:
    """Runs in one place can be compared: the preset, the setup, the family and the environment.

    An agent that was written elsewhere has no preset.
    """
    settings = record.settings
    return (
        settings.get("preset", ""),
        style.named(settings["setup"]),
        style.family(record),
        style.named(settings["env"]),
    )


def experiments(records: list[Record]) -> list[Experiment]:
    """In the order of the paper."""

    def order(runs: Experiment) -> tuple:
        preset, setup, family, env = place(runs[0])
        ranks = [*style.FAMILIES.values(), *style.NAMES.values()]
        numbers = [float(word) for word in re.findall(r" (\d+\.?\d*(?:e[+-]\d+)?)", runs[0].variant)]
        places = [[*ranks, name].index(name) for name in (family, env)]
        return preset, setup, places, env, style.agent(runs[0]), runs[0].variant.split()[:1], numbers, runs[0].note

    return sorted(group(records, lambda record: record.experiment).values(), key=order)


def comparisons(records: list[Record]) -> dict[tuple[str, ...], list[Experiment]]:
    """By place. An agent with no preset joins all those that have its setup and environment, if there are any."""
    places = group(experiments(records), lambda runs: place(runs[0]))
    for key in [key for key in places if not key[0]]:
        if hosts := [other for other in places if other[0] and other[1::2] == key[1::2]]:
            guests = places.pop(key)
            places |= {host: places[host] + guests for host in hosts}
    return places


def phases(runs: Experiment, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each phase's steps, and a curve's values there, [run, step]. Seeds are evaluated a few steps apart."""
    for earlier in range(len(runs[0].results)):
        parts = []
        for run in runs:
            steps = np.array(run.curve["steps"])
            inside = np.searchsorted(change_steps(run.summary), steps) == earlier
            parts.append((steps[inside], np.array(run.curve[name], float)[inside]))
        if len(parts[0][0]):
            yield parts[0][0], np.array([np.interp(parts[0][0], *part) for part in parts])


def draw_levels(axes: Axes, pooled: list[Record]) -> None:
    """Each phase's optimum and random return, and the changes, for every schedule among the runs."""
    names = "phase1_steps", "phase2_steps", "rewards"
    for runs in group(pooled, lambda run: str([run.code[-1]["env"], *map(run.settings.get, names)])).values():
        edges = [runs[0].curve["steps"][0], *change_steps(runs[0].summary), runs[0].curve["steps"][-1]]
        optima = (
            [np.nanmean(values) for _, values in phases(runs, "optimum")] if all(run.scores for run in runs) else []
        )
        random = [run.summary["random_returns"] for run in runs if "random_returns" in run.summary]
        for name, levels, colour in [
            ("optimum", optima, "black"),
            ("random policy", np.mean(random or [[]], 0), "grey"),
        ]:
            for span, level in zip(pairwise(edges), levels, strict=False):
                first = name not in [line.get_gid() for line in axes.lines]
                axes.plot(span, [level] * 2, color=colour, linewidth=0.7, gid=name * first)
        for step in edges[1:-1]:
            axes.axvline(step, color="grey", linestyle=":", linewidth=0.7)


def title(key: tuple[str, ...]) -> str:
    """An environment that is not LoCA's has no setup to name."""
    _, setup, family, env = key
    return ", ".join(
        [*[family] * (family != "Other"), env, *[setup] * (env in style.NAMES.values() or setup != "LoCA")]
    )


def curves(key: tuple[str, ...], compared: list[Experiment]) -> Figure:
    figure, (axes,) = style.panels(1, 1, 2.3)
    for runs, pen in zip(compared, style.pens(runs[0] for runs in compared), strict=True):
        steps, values = (np.concatenate(part, -1) for part in zip(*phases(runs, "return"), strict=True))
        axes.plot(steps, values.T, color=pen["color"], linewidth=0.4, alpha=0.5)
        mean, error = interval(values)
        low, high = np.clip([mean - error, mean + error], values.min(0), values.max(0))
        style.band(axes, steps, mean, low, high, f"{style.label(runs[0])} (n={len(runs)})", pen)
    draw_levels(axes, [run for runs in compared for run in runs])
    axes.set(title=title(key), xlabel="environment steps", ylabel="evaluation return")
    return style.legend_below(figure)


def recovery(places: dict[tuple[str, ...], list[Experiment]]) -> Figure:
    """Scores after the first change, on a scale that shows a hundred steps as well as a hundred thousand."""
    columns = 4 if len(places) == 4 else 3
    figure, panels = style.panels(len(places), columns, 1.7, sharey=True)
    for axes, (key, compared) in zip(panels, places.items(), strict=True):
        for runs, pen in zip(compared, style.pens(runs[0] for runs in compared), strict=True):
            (steps, returns), (_, optima) = ([*phases(runs, name)][1] for name in ("return", "optimum"))
            steps = steps - change_steps(runs[0].summary)[0]
            scores = 1 - (optima - returns) / np.where(optima, abs(optima), np.nan)
            style.band(axes, steps, np.median(scores, 0), scores.min(0), scores.max(0), style.label(runs[0]), pen)
        axes.set(xscale="log", xlabel="steps since the change")
        axes.set_title(title(key), fontsize=7)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    for axes in panels[::columns]:
        axes.set_ylabel("share of the optimum")
    return style.legend_below(figure)


def curve_figures(records: list[Record]) -> Iterator[tuple[str, Figure]]:
    """In each place every agent as it comes, or else as it was run. Then variants, beside the runs that they vary."""
    plain = {(place(run), run.algo) for run in records if not run.variant}
    shown = [run for run in records if not run.variant or (place(run), run.algo) not in plain]
    for key, compared in comparisons(shown).items():
        yield f"curves {key[0]} {title(key)}", curves(key, compared)
    for (key, algo), compared in group(experiments(records), lambda runs: (place(runs[0]), runs[0].algo)).items():
        if (key, algo) in plain and any(runs[0].variant for runs in compared):
            yield f"variants {key[0]} {title(key)} {style.agent(compared[0][0])[1]}", curves(key, compared)


def spread(values: Sequence[float]) -> str:
    """The mean, and the lowest and highest."""
    mean, low, high = (f"{value:z,.2f}" for value in (np.mean(values), min(values), max(values)))
    return mean + f" ({low} to {high})" * (low != high)


def adapted(runs: Experiment) -> str:
    assessed = len(runs[0].scores) > 1
    return f"{sum(run.summary['verdict'] == 'adaptive' for run in runs)} of {len(runs)}" if assessed else "no verdict"


def summary_table(compared: list[Experiment]) -> style.Table:
    def row(runs: Experiment) -> list[str]:
        def median(name: str, layout: str, factor: float = 1) -> str:
            summaries = (run.summary | (run.summary.get("changes") or [{}])[0] for run in runs)
            found = [summary[name] * factor for summary in summaries if summary.get(name) is not None]
            return f"{np.median(found):{layout}}" + f" (n={len(found)})" * (len(found) < len(runs)) if found else "none"

        kind = "" if runs[0].scores else "return "
        first, *later = (kind + spread(each) for each in zip(*(run.results for run in runs), strict=True))
        name = "random_scores" if runs[0].scores else "random_returns"
        random = np.mean([run.summary[name] for run in runs if name in run.summary] or [[]], 0)
        return [
            title(place(runs[0])),
            style.label(runs[0]),
            str(len(runs)),
            adapted(runs),
            first,
            ", ".join(later) or "none",
            ", ".join(f"{value:z,.2f}" for value in random),
            *(median(name, ",.0f") for name in ("steps_to_adapt", "updates_to_adapt", "steps_to_right_model")),
            *(median(name, ".1f", 1 / 60) for name in ("wall_seconds", "cpu_seconds")),
            median("peak_gigabytes", ".1f"),
        ]

    header = "Task,Agent,Seeds,Adapted,Phase 1,Later phases,Random policy,Steps to adapt,Updates to adapt,"
    return style.Table(f"{header}Steps to a right model,Minutes,CPU minutes,GB".split(","), [*map(row, compared)])


def sections(records: list[Record]) -> Iterator[str | style.Table | tuple[str, Figure]]:
    yield "## Partial models"
    yield (
        "Scores are shares of the optimal return: the mean over seeds, then the lowest and the highest. Steps and "
        "updates are for the first change, and are medians over the runs that got there. Times and memory are medians "
        "too. A plot of recovery has the seeds' median and range. In the others, which begin after the random steps, "
        "thin curves are single seeds, and bands are 95% t intervals, cut to the seeds' range."
    )
    for preset, places in group(comparisons(records).items(), lambda pair: pair[0][0]).items():
        yield f"### With the {style.plain(preset)} preset" if preset else "### Other agents"
        header, rows = summary_table([*{runs[0].experiment: runs for _, each in places for runs in each}.values()])
        yield style.Table(header[:7], [row[:7] for row in rows])  # all of it would not fit a page
        yield style.Table(header[:2] + header[7:], [row[:2] + row[7:] for row in rows])
    yield "### Learning curves"
    changed = [run for run in records if run.curve and not run.variant and len(run.scores) > 1]
    for (preset, setup), places in group(comparisons(changed).items(), lambda pair: pair[0][:2]).items():
        yield f"recovery {preset} {setup}", recovery(dict(places))
    yield from curve_figures([record for record in records if record.curve])
