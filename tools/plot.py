"""Draw a run's learning curve against the optimum: python -m tools.plot RUN_DIR"""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from envs.errors import UserError, short_errors
from envs.experiment.run import change_steps, read_config, read_metrics, read_summary


def learning_curve(folder: Path) -> Figure:
    config = read_config(folder)
    if not config or not (rows := read_metrics(folder)) or "eval/episodic_return" not in rows[0]:
        raise UserError(f"{folder} holds no LoCA evaluations to draw")
    settings, summary = config["settings"], read_summary(folder) or {}
    names = "global_step", "eval/episodic_return", "eval/optimal_return"
    steps, returns, optimum = np.array([[row.get(name, np.nan) for name in names] for row in rows]).T
    phases = len(settings.get("rewards", [1, 2])) if settings["phase2_steps"] else 1
    planned = [settings["phase1_steps"] + earlier * settings["phase2_steps"] for earlier in range(phases - 1)]
    changes = change_steps(summary) if summary else planned

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for earlier in range(phases):
        inside = np.searchsorted(changes, steps) == earlier
        label = "optimum" * (not earlier and "eval/score" in rows[0])
        axes.plot(steps[inside], optimum[inside], color="black", linewidth=1, label=label, zorder=3)
    axes.plot(steps, returns, color="#0072B2", marker="o", markersize=3, label="agent")
    for index, step in enumerate(changes):
        axes.axvline(step, color="grey", linestyle="--", label=None if index else "change")
    for index, step in enumerate(summary.get("alarm_steps", [])):
        axes.plot(step, 0, "^", color="#D55E00", clip_on=False, zorder=3, label=None if index else "alarm")
    title = f"{config['algo']} on {settings['env']}, {settings['setup']}, seed {settings['seed']}"
    axes.set_title(f"{title}: {summary.get('verdict', 'unfinished') or 'no verdict'}", parse_math=False)
    random = settings.get("random_steps") if "preset" in settings else None
    axes.set_xlabel("environment steps" + (f" (the first {random:,} are random)" if random else ""))
    axes.set(ylabel="mean evaluation return", ylim=(min(0, *returns), None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main(run_dir: Path, /) -> None:
    """Save learning_curve.png in a run's folder."""
    folder = run_dir.expanduser()
    learning_curve(folder).savefig(path := folder / "learning_curve.png", dpi=130)
    print(f"figure: {path}")


if __name__ == "__main__":
    with short_errors():
        tyro.cli(main)
