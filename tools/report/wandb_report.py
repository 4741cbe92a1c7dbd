"""Send finished runs to wandb, and build a wandb Report of the local report's comparisons: ./run_all.sh wandb"""

from pathlib import Path
from typing import Any

import numpy as np
import tyro
import wandb
import wandb_workspaces.reports.v2 as wr

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.run import CONFIG, change_steps, read_metrics, wandb_group
from envs.experiment.tracking import start_tracking, with_media
from tools import style
from tools.report import loca, records, tmaze
from tools.report.records import Record


def upload(run: Record, project: str, entity: str | None) -> None:
    """What --track would have sent, under the same id. Rows that wandb has already are not sent again."""
    rows = read_metrics(run.source)
    ends = [*change_steps(run.summary), rows[-1]["global_step"]]
    with start_tracking(run.source, run.id, run.algo, run.settings, project, entity, silent=True) as tracker:
        sent = tracker.summary.get("global_step", 0)
        for row in (row for row in rows if row["global_step"] > sent):
            if row["global_step"] in ends:
                phase = f"phase{ends.index(row['global_step']) + 1}"
                for path in run.source.glob(f"maps/{phase}.npz"):
                    row["maps"] = dict(np.load(path))
                for path in run.source.glob(f"videos/{phase}.gif"):
                    row["video"] = path
            tracker.log(with_media(row))
        tracker.summary.update(run.summary)


def panel_grid(compared: list[list[Record]], panels: list[Any]) -> wr.PanelGrid:
    """A run set for each experiment, chosen by id so that runs with other settings are never averaged in."""
    sets, colours = [], dict[Any, Any]()
    for runs in compared:
        name, group = style.label(runs[0]), wandb_group(runs[0].algo, runs[0].settings)
        sets.append(wr.Runset(name=name, filters=f"Metric('ID') in {[run.id for run in runs]!r}", groupby=["group"]))
        colours[wr.RunsetGroup(name, (wr.RunsetGroupKey("group", group),))] = style.agent(runs[0])[2]
    return wr.PanelGrid(runsets=sets, panels=panels, custom_run_colors=colours)


def build(found: list[Record], project: str, entity: str) -> wr.Report:
    blocks: list[Any] = [wr.P("Lines are means over seeds, and bands are standard errors.")]
    for (preset, *where), compared in loca.comparisons([run for run in found if not run.is_tmaze]).items():
        panels = [
            wr.LinePlot(title="Score", x="global_step", y=["eval/score"], groupby_rangefunc="stderr"),
            wr.LinePlot(title="Return", x="global_step", y=["eval/episodic_return"], groupby_rangefunc="stderr"),
            wr.BarPlot(title="Each phase's score", metrics=["phase1_score", "phase2_score"]),
            wr.MediaBrowser(title="True and predicted reward", media_keys=["maps"]),
            wr.MediaBrowser(title="Evaluation episodes", media_keys=["video"]),
        ]
        blocks += [wr.H2(f"{', '.join(where)} ({preset})"), panel_grid(compared, panels)]
    for setting, runs in tmaze.comparisons([run for run in found if run.is_tmaze]).items():
        rates = wr.LinePlot(title="Reward per step", x="global_step", y=["charts/reward_per_step"])
        blocks += [wr.H2(f"T-maze, {tmaze.title(setting)}"), panel_grid([[run] for run in runs], [rates])]
    return wr.Report(project=project, entity=entity, title="Adaptive model-based RL", blocks=blocks, width="fluid")


def main(
    folders: list[Path],
    /,
    track: bool = False,
    wandb_project_name: str = "adaptive-mbrl",
    wandb_entity: str | None = None,
    ignore_edits: bool = False,
) -> None:
    """Upload finished runs, then save a wandb Report that compares them.

    Args:
        folders: run folders, or folders that hold them
        track: do it. Without this, only say what would be sent
        wandb_project_name: the wandb project
        wandb_entity: the wandb user or team; by default your own
        ignore_edits: count runs made by an earlier version of a script with those of the present one
    """
    found, left_out = records.read(folders, ignore_edits)
    for reason in left_out:
        say(f"left out: {reason}")
    if not (found := [run for run in found if (run.source / CONFIG).is_file()]):
        raise UserError("no finished run folder was found")
    if not track:
        return say(
            f"{len(found)} runs and their report would go to the wandb project {wandb_project_name}: add --track"
        )
    try:
        online = wandb.setup().settings.mode == "online"
        if online and not wandb.login(prompt=False):
            raise UserError("--track needs a wandb account: run `wandb login`, or set WANDB_MODE=offline")
        for index, run in enumerate(found, 1):
            say(f"[{index}/{len(found)}] {run.source}")
            upload(run, wandb_project_name, wandb_entity)
        if not online:
            return say("the runs are ready for `wandb sync`. A Report can only be saved online")
        entity = wandb_entity or wandb.Api().default_entity or ""
        say(f"report: {build(found, wandb_project_name, entity).save().url}")
    except wandb.Error as error:
        raise UserError(f"wandb failed: {error}") from None


if __name__ == "__main__":
    with short_errors():
        tyro.cli(main, prog="./run_all.sh wandb")
