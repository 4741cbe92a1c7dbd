"""--from-run: a new run that takes over another's first phase."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from envs.errors import UserError
from envs.experiment.checkpoint import replay_files
from envs.experiment.console import say
from envs.experiment.run import CHECKPOINT, FIRST_PHASE, Run, metrics_up_to, open_archive, read_config
from envs.experiment.settings import differences

LATER = "phase2_steps", "later_starts", "first_eval"  # flags that nothing reads until the first phase has ended
AFTER_ALARM = "alarm_", "refit_", "burst_", "reset_"  # how the names begin of those that wait for an alarm


def shaping(settings: Mapping[str, Any], alarmed: bool) -> dict[str, Any]:
    """The settings that a first phase depends on."""
    later = LATER if alarmed else LATER + AFTER_ALARM
    kept = {name: value for name, value in settings.items() if not name.startswith(later)}
    return kept | {"rewards": settings["rewards"][:1], "setup": settings["setup"].replace("loca2", "loca1")}


class Parent:
    """Making it only reads, and refuses a run whose first phase is not the one that `run` would have."""

    def __init__(self, folder: Path, run: Run) -> None:
        self.folder, self.run = folder, run
        if not (config := read_config(folder)):
            raise UserError(f"--from-run: {folder} holds no run")
        if config["algo"] != run.algo:
            raise UserError(f"--from-run: {folder} holds a run of {config['algo']}, not of {run.algo}")
        if not (folder / FIRST_PHASE).is_file():
            raise UserError(f"--from-run: {folder} has no {FIRST_PHASE}, which a run saves when its first phase ends")
        with open_archive(folder / FIRST_PHASE) as file:
            saved = torch.load(file, "cpu", weights_only=True)
            record, length = saved["record"], saved["run"]["metrics_bytes"]
        self.files = [*replay_files(saved["agent"]), FIRST_PHASE]
        for name in self.files:
            with open_archive(folder / name):
                pass
        self.metrics = metrics_up_to(folder, length)
        # The threshold, and what follows it, matter only if the evidence has come up to it.
        threshold = min(settings.get("alarm_threshold", 1) for settings in (config["settings"], run.settings))
        alarmed = record["summary"].get("alarm_steps") or record["evidence"] >= threshold
        if changes := differences(shaping(config["settings"], alarmed), shaping(run.settings, alarmed)):
            raise UserError(f"--from-run: the first phase of {folder} was made with other settings: {changes}")
        run.parent = {"folder": str(folder), "id": config["id"]}
        if config["code"] != run.code:
            run.code = config["code"] + run.code * (config["code"][-1:] != run.code)
            say(f"the code has changed since {folder} began, so the first phase is that of the earlier code")

    def hand_over(self) -> None:
        """Copy that phase into the new run's folder. The checkpoint is last, so a copy cut short is made again."""
        extras = [name for name in ("maps/phase1.npz", "videos/phase1.gif") if (self.folder / name).exists()]
        for name in self.files + extras:
            self.run.copy(self.folder / name, name)
        self.run.rewrite_metrics(self.metrics)
        self.run.copy(self.folder / FIRST_PHASE, CHECKPOINT)
