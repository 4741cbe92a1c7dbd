"""Send finished runs to wandb, and build a wandb Report of the local report's comparisons: ./run_all.sh wandb"""

from pathlib import Path
from typing import Any

import tyro
import wandb
import wandb_workspaces.reports.v2 as wr

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.run import CONFIG, Run
from envs.experiment.tracking import is_online, read_sent, require_account, tracking, wandb_group
from tools import style
from tools.report import loca, records, tmaze
from tools.report.records import Record

TITLE = "Adaptive model-based RL"


def upload(run: Record, project: str, entity: str | None) -> None:
    """What --track would have sent and has not. The run then goes by the id that it has there."""
    flags = {"run_dir": run.source, "track": True, "wandb_project_name": project, "wandb_entity": entity}
    folder = Run(run.algo, flags)
    folder.settings = run.settings
    with tracking(folder, silent=True):
        run.id = read_sent(run.source)[project]["id"]


def panel_grid(compared: list[list[Record]], panels: list[Any]) -> wr.PanelGrid:
    """A run set for each experiment, chosen by id so that runs with other settings are never averaged in."""
    sets, colours = [], dict[Any, Any]()
    for runs, pen in zip(compared, style.pens(runs[0] for runs in compared), strict=True):
        name, group = style.label(runs[0]), wandb_group(runs[0].algo, runs[0].settings)
        sets.append(wr.Runset(name=name, filters=f"Metric('ID') in {[run.id for run in runs]!r}", groupby=["group"]))
        colours[wr.RunsetGroup(name, (wr.RunsetGroupKey(wr.Metric("run:group"), group),))] = pen["color"]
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
    return wr.Report(project=project, entity=entity, title=TITLE, blocks=blocks, width="fluid")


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
        ignore_edits: average runs even if different code made them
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
    require_account()
    try:
        for index, run in enumerate(found, 1):
            say(f"[{index}/{len(found)}] {run.source}")
            upload(run, wandb_project_name, wandb_entity)
        if not is_online():
            return say("the runs are ready for `wandb sync`. A Report can only be saved online")
        report = build(found, wandb_project_name, entity := wandb_entity or wandb.Api().default_entity or "")
        saved = wandb.Api().reports(f"{entity}/{wandb_project_name}")
        report.id = next((each.id for each in saved if each.display_name == TITLE), "")  # so as to replace it
        say(f"report: {report.save().url}")
    except wandb.Error as error:
        raise UserError(f"wandb failed: {error}") from None


if __name__ == "__main__":
    with short_errors():
        tyro.cli(main, prog="./run_all.sh wandb")
