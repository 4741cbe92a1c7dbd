"""Logging to wandb, which is imported only when it is asked for."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from envs.errors import UserError
from envs.experiment.maps import picture
from envs.experiment.run import Run, change_steps, read_metrics, reading

SENT = "wandb.json"  # for each project, the run's id there and the step of the last row sent


def wandb_group(algo: str, settings: Mapping[str, Any]) -> str:
    names = ("env", "setup") if "setup" in settings else ("agent", "env_epsilon", "planning_steps")
    return "/".join([algo, *(str(settings[name]) for name in names)])


def is_online() -> bool:
    import wandb

    return wandb.setup().settings.mode == "online"


def require_account() -> None:
    import wandb

    try:
        if is_online() and not wandb.login(prompt=False):
            raise UserError("--track needs a wandb account: run `wandb login`, or set WANDB_MODE=offline")
    except wandb.Error as error:
        raise UserError(f"--track could not log in to wandb: {error}") from None


def is_missing(path: str) -> bool:
    """Whether the service has no run at entity/project/id. It never accepts the id of a deleted run again."""
    import wandb

    try:
        wandb.Api().run(path)
    except wandb.Error as error:
        if "Could not find" in str(error):
            return True
        raise
    return False


def start_tracking(run: Run, id: str, **options: Any) -> Any:
    """It cannot hold a job open for more than a minute."""
    import wandb

    tracker = wandb.init(
        project=run.flags["wandb_project_name"],
        entity=run.flags["wandb_entity"],
        id=id,
        resume="allow",
        name=run.folder.resolve().name,
        group=wandb_group(run.algo, run.settings),
        dir=run.folder,
        settings=wandb.Settings(finish_timeout=60, console="off", **options),
    )
    tracker.config.update({"algo": run.algo, **run.settings}, allow_val_change=True)  # a run may have been lengthened
    tracker.define_metric("*", step_metric="global_step")  # wandb's own step starts again after an offline resume
    return tracker


def with_media(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics, with its `maps` and the path of its `video`, if any, as wandb shows them."""
    import wandb

    media: dict[str, Callable] = {
        "video": lambda path: wandb.Video(str(path), format="gif"),
        "maps": lambda maps: wandb.Image(picture(maps), caption="true and predicted reward"),
    }
    return row | {name: wrap(row[name]) for name, wrap in media.items() if name in row}


def logged_rows(folder: Path, summary: Mapping[str, Any] | None) -> list[dict[str, Any]]:
    """Those of `metrics.jsonl`. A finished run's have each phase's maps and video."""
    rows = {row["global_step"]: row for row in read_metrics(folder)}
    for phase, end in enumerate([*change_steps(summary), max(rows)] if summary else [], 1):
        for path in folder.glob(f"maps/phase{phase}.npz"):
            with reading(path):
                rows[end]["maps"] = dict(np.load(path))
        for path in folder.glob(f"videos/phase{phase}.gif"):
            rows[end]["video"] = path
    return list(rows.values())


def read_sent(folder: Path) -> dict[str, dict[str, Any]]:
    with reading(folder / SENT):
        return json.loads((folder / SENT).read_bytes()) if (folder / SENT).exists() else {}


@contextmanager
def tracking(run: Run, **options: Any) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that sends a row of metrics to wandb, or without --track does nothing. No row is sent twice."""
    if not run.flags["track"]:
        yield lambda row: None
        return
    import wandb

    project, rows, sent = run.flags["wandb_project_name"], logged_rows(run.folder, run.summary), read_sent(run.folder)
    if not sent and rows and any(run.folder.glob(f"wandb/*run-*-{run.id}")):  # tracked by format 1 or 2
        sent[project] = {"id": run.id, "step": rows[-1]["global_step"]}
    try:
        path = "/".join(filter(None, [run.flags["wandb_entity"], project]))
        if project in sent and is_online() and is_missing(f"{path}/{sent[project]['id']}"):
            sent[project] = {"id": uuid.uuid4().hex[:8], "step": 0}
        state = sent.setdefault(project, {"id": run.id, "step": 0})
        tracker = start_tracking(run, state["id"], **options)
    except wandb.Error as error:
        raise UserError(f"--track could not start a wandb run: {error}") from None
    state["id"] = tracker.id  # a sweep chooses its own
    if is_online():  # the service knows better what reached it
        state["step"] = tracker.summary.get("global_step", 0)

    def send(row: dict[str, Any]) -> None:
        if row["global_step"] > state["step"]:
            tracker.log(with_media(row))
            state["step"] = row["global_step"]
            run.write_json(SENT, sent)

    status: Any = 1
    try:
        run.write_json(SENT, sent)
        for row in rows:
            send(row)
        yield send
        tracker.summary.update(run.summary or {})
        status = 0
    except SystemExit as stop:  # it has saved, and can carry on: wandb must not call that a failure
        tracker.mark_preempting()
        status = stop.code
        raise
    finally:
        with suppress(OSError):  # wandb's last words, to a terminal that may have closed
            tracker.finish(exit_code=status)
