"""The LoCA part of the report: Figures 5, 6 and 8 to 13 of the partial-models paper, and a table."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from envs.experiment.run import change_steps
from tools import style
from tools.report.records import Record, group, interval

Experiment = list[Record]  # runs that differ only in their seed
OWNER_COLOURS = ["#DDDDDD", "#44AA99", "#AA4499", "#DDCC77", "#88CCEE", "#882255"]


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
        return (
            preset,
            setup,
            *([*ranks, name].index(name) for name in (family, env)),
            style.agent(runs[0]),
            runs[0].variant,
        )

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
    for earlier in range(len(runs[0].scores)):
        parts = []
        for run in runs:
            steps = np.array(run.curve["steps"])
            inside = np.searchsorted(change_steps(run.summary), steps) == earlier
            parts.append((steps[inside], np.array(run.curve[name])[inside]))
        if len(parts[0][0]):
            yield parts[0][0], np.array([np.interp(parts[0][0], *part) for part in parts])


def draw_optima(axes: Axes, pooled: list[Record]) -> list[float]:
    """Each phase's optimum, and the switch, for every schedule among the runs. Returns the optima."""
    schedules = group(
        pooled, lambda run: str([run.settings.get(name) for name in ("phase1_steps", "phase2_steps", "rewards")])
    )
    levels: list[float] = []
    for runs in schedules.values():
        start = None
        for steps, values in phases(runs, "optimum"):
            label = "optimum" * (not levels)
            levels.append(values.mean())
            axes.hlines(levels[-1], start or steps[0], steps[-1], "black", linewidth=1, label=label)
            if start:
                axes.axvline(start, color="grey", linestyle=":", linewidth=1, label="switch" * (len(levels) == 2))
            start = steps[-1]
    return levels


def draw_curves(axes: Axes, compared: list[Experiment]) -> None:
    seen: Counter = Counter()
    for runs in compared:
        steps, values = (np.concatenate(part, -1) for part in zip(*phases(runs, "return"), strict=True))
        colour = style.agent(runs[0])[2]
        style.band(axes, steps, *interval(values), runs[0], seen[colour], f"{style.label(runs[0])} (n={len(runs)})")
        seen[colour] += 1
    pooled = [run for runs in compared for run in runs]
    levels = [0, *draw_optima(axes, pooled), *(min(run.curve["return"]) for run in pooled)]
    margin = np.ptp(levels) or 1
    _, setup, family, env = place(compared[0][0])
    axes.set(
        title=f"{family}, {env}, {setup}".removeprefix("Other, "),
        xlabel="environment steps",
        ylabel="evaluation return",
    )
    axes.set_ylim(min(levels) - 0.02 * margin, max(levels) + 0.1 * margin)  # a curve at 0 must not hide behind the axis
    axes.locator_params("x", nbins=5)
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.2),
        ncols=1 + all(not runs[0].variant for runs in compared),
        fontsize=8,
    )


def curve_figures(records: list[Record]) -> Iterator[tuple[str, Figure]]:
    """For each preset and setup the scripts as they come. Then any variants, beside the runs that they vary."""
    varied = {(place(record), record.algo) for record in records if record.variant}
    plain = comparisons([record for record in records if not record.variant])
    variants = comparisons([record for record in records if (place(record), record.algo) in varied])
    for kind, compared in [("curves", plain), ("variants", variants)]:
        for (preset, setup), keys in group(compared, lambda key: key[:2]).items():
            figure, panels = style.panels(len(keys), 3, 4, 3.7 if kind == "curves" else 4.2)
            for axes, key in zip(panels, keys, strict=True):
                draw_curves(axes, compared[key])
            yield f"{kind} {preset} {setup}", figure


def mapped(records: list[Record]) -> list[Record]:
    """The runs whose maps are shown: each script's lowest seed, under the first setup that it has."""
    firsts = (runs[0] for runs in experiments([record for record in records if not record.variant]))
    return [first for first, *_ in group(firsts, lambda run: (run.algo, place(run)[0], place(run)[3])).values()]


def map_figures(shown: list[tuple[Record, dict[str, np.ndarray]]]) -> Iterator[tuple[str, Figure]]:
    for (preset, family, env), runs in group(shown, lambda pair: (place(pair[0])[0], *place(pair[0])[2:])).items():
        fullest = max((maps for _, maps in runs), key=lambda maps: ("phase2/true" in maps, len(maps)))
        columns = [("true reward", fullest, "true")]
        for kind, what in [("predicted", ""), ("owner", ": owners")]:
            titles = (f"{style.label(run)}{what}\n{place(run)[1]}, seed {run.settings['seed']}" for run, _ in runs)
            columns += [
                (title, maps, kind) for title, (_, maps) in zip(titles, runs, strict=True) if f"phase1/{kind}" in maps
            ]
        rows = 1 + ("phase2/true" in fullest)
        figure, panels = style.panels(rows * len(columns), len(columns), 2.1, 2.5, sharex=True, sharey=True)
        (x, y), most = fullest["phase1/labels"], np.nanmax(fullest["phase1/true"])
        owners = 1 + int(
            max(
                (np.nanmax(each) for _, maps in runs for name, each in maps.items() if name.endswith("owner")),
                default=0,
            )
        )
        colours = {
            "cmap": ListedColormap(np.resize(OWNER_COLOURS, owners).tolist()),
            "vmin": -0.5,
            "vmax": owners - 0.5,
        }
        images = {}
        for index, axes in enumerate(panels):
            row, column = divmod(index, len(columns))
            title, maps, kind = columns[column]
            if (values := maps.get(f"phase{row + 1}/{kind}")) is not None:
                scale: dict = colours if kind == "owner" else {"vmin": 0, "vmax": most}
                images[kind == "owner"] = axes.imshow(
                    values,
                    origin="lower",
                    extent=tuple(maps["phase1/extent"]),
                    aspect="auto",
                    interpolation="none",
                    **scale,
                )
            axes.set_box_aspect(1)
            axes.set_title(title * (row == 0), fontsize=9)
            axes.set(xlabel=x * (row == rows - 1), ylabel=f"end of phase {row + 1}\n{y}" * (column == 0))
        for is_owner, image in sorted(images.items()):
            beside = [
                axes for index, axes in enumerate(panels) if (columns[index % len(columns)][2] == "owner") == is_owner
            ]
            text, ticks = ("partial model", range(owners)) if is_owner else ("reward", None)
            figure.colorbar(image, ax=beside, label=text, ticks=ticks, shrink=0.7)
        figure.suptitle(f"{family}, {env}")
        yield f"maps {preset} {family} {env}", figure


def summary_table(compared: list[Experiment]) -> str:
    def row(runs: Experiment) -> list[str]:
        def values(name: str) -> list[float]:
            summaries = (run.summary | (run.summary.get("changes") or [{}])[0] for run in runs)
            return [summary[name] for summary in summaries if summary.get(name) is not None]

        def mean(name: str, layout: str, factor: float = 1) -> str:
            found = values(name)
            return (
                f"{np.mean(found) * factor:{layout}}" + f" (n={len(found)})" * (len(found) < len(runs))
                if found
                else "none"
            )

        first, *later = (
            style.plus_minus(*interval(each), 2) for each in zip(*(run.scores for run in runs), strict=True)
        )
        verdicts = ", ".join(
            f"{count} {name}" for name, count in sorted(Counter(run.summary["verdict"] for run in runs).items())
        )
        _, setup, family, env = place(runs[0])
        costs = [mean("wall_seconds", ".1f", 1 / 60), mean("cpu_seconds", ".1f", 1 / 60), mean("peak_gigabytes", ".1f")]
        return [
            setup,
            env,
            f"{family} {style.label(runs[0])}".removeprefix("Other "),
            str(len(runs)),
            first,
            ", ".join(later) or "none",
            verdicts,
            *(mean(name, ",.0f") for name in ("steps_to_adapt", "updates_to_adapt", "steps_to_right_model")),
            *costs,
        ]

    header = "Setup,Environment,Agent,Seeds,Phase 1,Later phases,Verdicts,Steps to adapt,Updates to adapt,"
    header += "Steps to a right model,Minutes,CPU minutes,GB"
    return style.table(header.split(","), map(row, compared))


def sections(records: list[Record], shown: list[tuple[Record, dict]]) -> Iterator[str | tuple[str, Figure]]:
    yield "## Partial models"
    yield (
        "Scores are shares of the optimal return. Bands and ± are 95% t intervals over seeds. Steps and updates are "
        "for the first change, and are means over the runs that got there. Curves begin after the random steps."
    )
    for preset, places in group(comparisons(records).items(), lambda pair: pair[0][0]).items():
        yield f"### With the {style.plain(preset)} preset" if preset else "### Other agents"
        yield summary_table([*{runs[0].experiment: runs for _, compared in places for runs in compared}.values()])
    yield "### Learning curves"
    yield from curve_figures([record for record in records if record.curve])
    if shown:
        yield "### Predicted reward, and which partial model owns which states"
        yield from map_figures(shown)
