"""Logging to wandb, which is imported only when it is asked for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from envs.errors import UserError
from envs.experiment.maps import picture
from envs.experiment.run import Run, wandb_group


def require_account() -> None:
    import wandb

    try:
        if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False):
            raise UserError("--track needs a wandb account: run `wandb login`, or set WANDB_MODE=offline")
    except wandb.Error as error:
        raise UserError(f"--track could not log in to wandb: {error}") from None


def start_tracking(
    folder: Path, id: str, algo: str, settings: Mapping[str, Any], project: str, entity: str | None, **options: Any
) -> Any:
    """The wandb run of a run folder. It cannot hold a job open for more than a minute."""
    import wandb

    try:
        tracker = wandb.init(
            project=project,
            entity=entity,
            id=id,
            resume="allow",
            name=folder.resolve().name,
            group=wandb_group(algo, settings),
            config={"algo": algo, **settings},
            dir=folder,
            settings=wandb.Settings(finish_timeout=60, console="off", **options),
        )
    except wandb.Error as error:
        raise UserError(f"--track could not start a wandb run: {error}") from None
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


@contextmanager
def tracking(run: Run) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that sends a row of metrics to wandb, or without --track does nothing."""
    if not run.flags["track"]:
        yield lambda row: None
        return
    where = run.flags["wandb_project_name"], run.flags["wandb_entity"]
    tracker = start_tracking(run.folder, run.id, run.algo, run.settings, *where)
    try:
        yield lambda row: tracker.log(with_media(row))
        tracker.summary.update(run.summary or {})
    finally:
        tracker.finish(exit_code=0 if run.summary else 1)
