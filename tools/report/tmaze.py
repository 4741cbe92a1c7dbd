"""The T-maze part of the report: Figures 1 to 4 and Tables 2 to 7 of the prioritization paper, and more."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from envs.domains.tmaze import START, TMaze
from envs.experiment.settings import as_flags
from envs.experiment.tmaze import quarters
from tools import style
from tools.grid import TMAZE
from tools.report.records import Record, defaults, group, interval

PAPER_STEPS = 100_000
# (ε_env, planning steps): the paper's table, its mean total rewards less Q-learning's, and its p-values above 0.0005
PAPER: dict[tuple[float, int], tuple[int, dict[str, float], dict[tuple[str, str], float]]] = {
    (epsilon, planning): (
        number,
        {"Q-learning": 0, "Uniform": uniform, "Domain-Specific": domain, "AP": ap},
        {("Uniform", "Domain-Specific"): first_p, ("Domain-Specific", "AP"): second_p},
    )
    for number, epsilon, planning, uniform, domain, ap, first_p, second_p in [
        (2, 0.05, 3, 1375.467, 1515.5, 1736.133, 0, 0),
        (3, 0.05, 5, 1955.0, 2070.7, 2170.033, 0.002, 0.012),
        (4, 0.1, 3, 1671.433, 1872.967, 2004.933, 0, 0),
        (5, 0.1, 5, 2209.9, 2325.833, 2406.9, 0, 0.003),
        (6, 0.3, 3, 1892.933, 1957.3, 1968.467, 0.002, 0.915),
        (7, 0.3, 5, 2186.833, 2249.933, 2259.333, 0.001, 0.934),
    ]
}

RULES = "stem_length", "arm_length", "swap_period", "policy_epsilon", "discount"  # runs that differ here are not rivals
Setting = tuple[float, int, int, str]  # ε_env, planning steps, total steps, and any flags that change the rules


def setting(record: Record) -> Setting:
    settings, expected = record.settings, defaults(TMAZE)
    rules = as_flags({name: settings[name] for name in RULES if settings[name] != expected[name]})
    return settings["env_epsilon"], settings["planning_steps"], settings["total_steps"], rules


def title(key: Setting) -> str:
    return (
        f"ε {key[0]:g}, {key[1]} planning steps"
        + f", {key[2]:,} steps" * (key[2] != PAPER_STEPS)
        + f" {key[3]}".rstrip()
    )


def comparisons(records: list[Record]) -> dict[Setting, list[Record]]:
    """Each setting's runs with one pair of step sizes, if it has several. Q-learning does not plan, so it joins any."""
    single = sorted(
        (each for each in records if len(each.summary["grid"]) == 1),
        key=lambda each: (style.agent(each), each.variant, each.note),
    )
    model_free = [each for each in single if each.settings["agent"] == "q-learning"]
    found = group((each for each in single if each not in model_free), setting)
    joined = {
        key: [each for each in model_free if setting(each) == (key[0], setting(each)[1], *key[2:])] + runs
        for key, runs in found.items()
    }
    return {key: joined[key] for key in sorted(joined, key=lambda key: (key[2:], key)) if len(joined[key]) > 1}


def draw_maze(axes: Axes, record: Record, priorities: Any, text: str) -> None:
    """The priority of each cell, or with None the start and the terminals."""
    maze = TMaze(record.settings["stem_length"], record.settings["arm_length"])
    x, y = np.array(maze.places).T
    if priorities is None:
        shades, texts = [0.0] * maze.cells + [0.3, 0.3], {START: "start", maze.cells: "L", maze.cells + 1: "R"}
    else:
        shades, texts = list(priorities), {cell: f"{value:.2f}" for cell, value in enumerate(priorities)}
    image = np.full((y.max() + 1, np.ptp(x) + 1), np.nan)
    image[y[: len(shades)], (x - x.min())[: len(shades)]] = shades
    axes.pcolor(
        np.ma.masked_invalid(image), cmap="Greys", vmin=0, vmax=0.5, edgecolors="black", linewidth=0.6, clip_on=False
    )
    for cell, words in texts.items():
        colour = "white" if shades[cell] > 0.27 else "black"
        axes.text(x[cell] - x.min() + 0.5, y[cell] + 0.5, words, ha="center", va="center", fontsize=6, color=colour)
    axes.set(title=text, aspect="equal")
    axes.set_axis_off()


def draw_totals(axes: Axes, key: Setting, runs: list[Record]) -> None:
    means, errors = zip(*(interval(run.summary["total_reward"]) for run in runs), strict=True)
    lines = (textwrap.fill(style.label(run), 10) for run in runs)
    names = [f"{name}\n(n={len(run.summary['total_reward'])})" for name, run in zip(lines, runs, strict=True)]
    colours = [pen["color"] for pen in style.pens(runs)]
    axes.bar(range(len(runs)), means, yerr=errors, capsize=3, color=colours, tick_label=names)
    axes.axhline(runs[0].summary["ceiling"], color="black", linewidth=1, gid="ceiling")
    axes.set(title=title(key), ylabel="total reward", ylim=(0, 1.15 * runs[0].summary["ceiling"]))
    axes.tick_params("x", labelsize=6)


def draw_rates(axes: Axes, key: Setting, runs: list[Record]) -> None:
    for run, pen in zip(runs, style.pens(runs), strict=True):
        mean, error = (np.array(run.curve[name], float) for name in ("rate", "error"))
        low, high = np.clip([mean - error, mean + error], 0, 1)
        style.band(axes, run.curve["steps"], mean, low, high, style.label(run), pen)
    axes.axhline(runs[0].summary["ceiling"] / key[2], color="black", linewidth=1, gid="ceiling")
    axes.set(title=title(key), xlabel="steps", ylabel="mean reward per step so far")


def as_in_the_paper(key: Setting, runs: list[Record]) -> bool:
    """A further rival changes every p-value, so they could not be set beside the paper's."""
    ours = {style.agent(run)[1] for run in runs if run.algo == TMAZE and not run.variant}
    return key[:2] in PAPER and key[2] == PAPER_STEPS and len(ours) == len(runs)


def tukey_table(key: Setting, runs: list[Record]) -> style.Table:
    samples, names = [run.summary["total_reward"] for run in runs], [style.label(run) for run in runs]
    with np.errstate(all="ignore"):  # seeds that all agree have no variance
        p_values = stats.tukey_hsd(*samples).pvalue
    _, theirs, their_p = PAPER[key[:2]] if as_in_the_paper(key, runs) else (0, {}, {})
    rows = []
    for i, j in combinations(range(len(runs)), 2):
        row = [f"{names[j]} − {names[i]}", f"{np.mean(samples[j]) - np.mean(samples[i]):,.0f}", f"{p_values[i, j]:.3f}"]
        if theirs:
            first, second = (style.agent(runs[each])[1] for each in (i, j))
            row += [f"{theirs[second] - theirs[first]:,.0f}", f"{their_p.get((first, second), 0):.3f}"]
        rows.append(row)
    return style.Table(
        ["Compared", "Difference", "Tukey's p", *["The paper's difference", "The paper's p"] * bool(theirs)], rows
    )


def every_run_table(records: list[Record]) -> style.Table:
    """A row for each step size, with the best meta step size that was tried with it."""
    rows = []
    for run in sorted(records, key=lambda run: (setting(run)[2], setting(run), run.settings["seed"], style.agent(run))):
        first, agent = run.settings["seed"], run.settings["agent"]
        flags = " ".join(f"--{flag.strip()}" for flag in run.variant.split("--")[1:] if "step-size" not in flag)
        for size, pairs in group(run.summary["grid"], lambda pair: pair["step_size"]).items():
            best = max(pairs, key=lambda pair: np.mean(pair["total_reward"]))
            rows.append(
                [
                    f"{setting(run)[0]:g}",
                    setting(run)[1] * (agent != "q-learning"),
                    f"{setting(run)[2]:,}",
                    f"{first} to {first + run.settings['num_seeds'] - 1}",
                    style.label(replace(run, variant=flags)),
                    f"{size:g}",
                    f"{best['meta_step_size']:g}" * (agent == "ap"),
                    style.plus_minus(*interval(best["total_reward"]), 0),
                    f"{run.summary['ceiling']:,.0f}",
                ]
            )
    return style.Table(
        ["ε", "Planning steps", "Steps", "Seeds", "Agent", "Step size", "Meta step size", "Total reward", "Ceiling"],
        rows,
    )


def sections(records: list[Record]) -> Iterator[str | style.Table | tuple[str, Figure]]:
    compared = comparisons(records)
    yield "## The T-maze"
    yield (
        "Bars, bands and ± are 95% t intervals over seeds. The ceiling is what an ε-greedy agent earns if it is handed "
        "the optimal values at each swap."
    )
    fixed = {
        run.settings["agent"]: run
        for run in records
        if run.settings["agent"] in ("uniform", "domain-specific") and not run.variant
    }
    maze = next(iter(fixed.values()), records[0])
    figure, panels = style.panels(1 + len(fixed), 3, 2)
    draw_maze(panels[0], maze, None, "The maze")
    for axes, run in zip(panels[1:], sorted(fixed.values(), key=style.agent), strict=True):
        draw_maze(axes, run, run.curve["priorities"][0], style.label(run))
    yield "tmaze maze", figure

    for (steps, rules), keys in group(compared, lambda key: key[2:]).items():
        key, runs = keys[0], compared[keys[0]]
        for name, draw in [("totals", draw_totals), ("rewards", draw_rates)]:
            figure, (axes,) = style.panels(1, 1, 2.3)
            draw(axes, key, runs)
            yield f"tmaze {name} {steps}{rules}", style.legend_below(figure)
        if learned := [run for run in runs if run.settings["agent"] == "ap"]:
            figure, panels = style.panels(4 * len(learned), 4, 1.8)
            for index, axes in enumerate(panels):
                run, quarter = learned[index // 4], index % 4
                step = run.curve.get("quarters", quarters(steps))[quarter]
                draw_maze(axes, run, run.curve["priorities"][quarter], f"{style.label(run)}\nstep {step:,}")
            yield f"tmaze priorities {steps}{rules}", figure
        if len(keys) > 1:
            figure, panels = style.panels(len(keys), 2, 2)
            for axes, each in zip(panels, keys, strict=True):
                draw_totals(axes, each, compared[each])
            yield f"tmaze settings {steps}{rules}", style.legend_below(figure)

    for key, runs in compared.items():
        if all(len(run.summary["total_reward"]) > 1 for run in runs):
            table = f" (the paper's Table {PAPER[key[:2]][0]})" if as_in_the_paper(key, runs) else ""
            yield f"### {title(key)}{table}"
            yield tukey_table(key, runs)
    yield "### Every run"
    yield "Where several meta step sizes were tried with a step size, the row shows the best."
    yield every_run_table(records)
