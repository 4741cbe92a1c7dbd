"""One command's work on a run: its device and folder, loops that can be stopped and resumed, and checkpoints."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from envs.errors import UserError, require_finite, short_errors
from envs.experiment import checkpoint, format1, format2
from envs.experiment.console import Progress, report, require_memory, say
from envs.experiment.flags import parse
from envs.experiment.run import CHECKPOINT, FORMAT_VERSION, Run
from envs.experiment.settings import differences
from envs.experiment.tracking import require_account, tracking


def usable_gpus() -> list[str]:
    """torch counts a GPU even if its driver is too old to run anything."""
    if torch.cuda.device_count() and not torch.cuda.is_available():
        say(f"the GPU cannot be used: its driver does not support this torch's CUDA {torch.version.cuda}")
        return []
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def pick_device(name: str) -> torch.device:
    gpus = [] if name == "cpu" else usable_gpus()
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if name not in ["cpu", *gpus]:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise UserError(f"--device {name} is not available: torch finds {found}. Use auto, cpu, cuda or cuda:N")
    return torch.device(name)


def refuse_what_is_too_late(run: Run) -> None:
    """A finished run is only reported, and must not seem to have done more."""
    if run.flags["track"] and not (run.folder / "wandb").exists():
        raise UserError(f"{run.folder} finished without --track: send it with ./run_all.sh wandb FOLDER --track")
    if run.flags.get("capture_video") and not (run.folder / "videos").exists():
        raise UserError(f"{run.folder} finished without --capture-video: add --evaluate to film it now")
    if changes := differences(run.saved_settings, run.settings):
        say(f"{run.folder} has finished, with {changes}. --evaluate scores it again")


class BaseExperiment:
    """Records a script's `train(args, experiment)`. A subclass adds the environment, and says when the run is over.

    Between two turns of one of its loops, the experiment may evaluate, save or stop. A resumed script runs from its
    top, and each loop is skipped until the one that was under way. So whatever changes the agent belongs in a loop.
    """

    def __init__(self, args: Any, run: Run, cleanup: ExitStack) -> None:
        self.args, self.run, self.cleanup = args, run, cleanup
        self.device = pick_device(args.device)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages for large tensors, on Linux
        torch.set_num_threads(args.threads or torch.get_num_threads())
        self.loop: str | None = None  # the one under way
        self.done = 0  # of its turns or steps
        self.skipped: set[str] | None = None  # while resuming, the loops passed over on the way back to it
        self.activity = "start"  # what the time since the last lap went to
        self.record: dict[str, Any] = {}  # saved with the agent

    @classmethod
    def launch(
        cls, train: Callable, flags: type, presets: Mapping[str, Any] | None = None, argv: list[str] | None = None
    ) -> None:
        """Be a script's command line: train, resume or report the run that the flags describe."""
        with short_errors(torch.OutOfMemoryError), ExitStack() as cleanup:
            title = (train.__globals__.get("__doc__") or "").partition("\n")[0]
            hint = " Put --preset and --env before --help to see their values." * bool(presets)
            args: Any = parse(flags, presets or {}, argv, title + hint)
            args.check()
            run = Run((path := Path(inspect.getfile(train))).stem, asdict(args), path)
            if run.summary and not (run.lengthened or getattr(args, "evaluate", False)):
                refuse_what_is_too_late(run)
            else:
                script = train.__globals__
                for name, value in format1.constants(run, script).items():
                    cleanup.callback(script.__setitem__, name, script[name])
                    script[name] = value
                train(args, experiment := cls(args, run, cleanup))
                if getattr(args, "evaluate", False):
                    return
                experiment.finish()
                cleanup.close()
            cls.report(run)

    # ------------------------------------------------------------------------------------------- What a subclass adds

    @property
    def going(self) -> bool:
        raise NotImplementedError

    def progress(self) -> tuple[float, int]:
        """The share of the run's time that has passed, roughly, and the number of steps."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        raise NotImplementedError

    def measure(self) -> None:
        """Log whatever is due, between two turns."""

    def parts(self) -> dict[str, Any]:
        """What a checkpoint holds besides the agent: things with a `state_dict`."""
        return {}

    report = staticmethod(report)

    # ---------------------------------------------------------------------------------------------------------- Loops

    def repeat(self, name: str, count: int) -> Iterator[int]:
        """`range(count)`, as a loop that can be stopped and resumed. No two loops of a script share a name."""
        return self.turns(name, count, lambda: 1)

    def once(self, name: str) -> bool:
        """True, unless the run is over or is resuming from further on."""
        return next(self.repeat(name, 1), None) is not None

    def turns(self, name: str, count: float, amount: Callable[[], int]) -> Iterator[int]:
        """Loop until the turns' amounts add up to `count`."""
        if not self.going:
            return
        if self.skipped is None:
            self.loop, self.done = name, 0
        elif name in self.skipped:
            raise UserError(f"{self.run.folder} stopped in {self.loop!r}, a loop that its script no longer reaches")
        elif name != self.loop:
            self.skipped.add(name)
            return
        self.skipped = None
        while self.done < count and self.going:
            self.between_turns()
            self.switch_to(name)
            yield self.done
            self.done += amount()

    def switch_to(self, activity: str) -> None:
        """Count the time from now on for this activity."""
        self.run.lap(self.activity)
        self.activity = activity

    def between_turns(self) -> None:
        self.measure()
        share, step = self.progress()
        self.bar.show(share, f"step {step:,}")
        stop_signal = self.bar.stop_signal  # one that comes during the save waits for the next turn
        if stop_signal or self.run.seconds_since_checkpoint >= self.args.checkpoint_seconds:
            self.save()
        if stop_signal:
            self.bar.exit_stopped(self.run.folder)

    # ---------------------------------------------------------------------------------------------------- Checkpoints

    def open(self, title: str, memory: Mapping[str, float]) -> None:
        """Make or lock the run's folder, once nothing stands in the run's way. `memory` is its parts' bytes."""
        require_memory(memory)
        if self.args.track:
            require_account()
        self.cleanup.enter_context(self.run)
        say(f"{title}, {self.device}: {self.run.folder}")

    def start(self, agent: Any) -> None:
        """Put the agent back as the checkpoint has it, or else write the first."""
        self.agent = agent
        if self.run.has_begun:
            self.run.load_state_dict(self.load()["run"])  # last, because it drops the rows logged since
            say(f"resuming at step {self.progress()[1]:,}")
        self.run.carry_on()
        if not self.run.has_begun:
            self.save()
        self.track = self.cleanup.enter_context(tracking(self.run))
        self.bar = self.cleanup.enter_context(Progress(self.progress()[0], 1))

    def require_finite(self) -> None:
        """It waits for the device, so it is not called on every update."""
        require_finite(torch.nn.utils.get_total_norm(checkpoint.weights(self.agent)))

    def save(self) -> None:
        self.switch_to("save")
        self.require_finite()
        saved = {name: part.state_dict() for name, part in self.parts().items()}
        saved |= {"format": FORMAT_VERSION, "agent": checkpoint.snapshot(self.agent, self.run), "record": self.record}
        saved |= {"loop": (self.loop, self.done), "random": checkpoint.random_state(self.device)}
        with self.run.replacing(CHECKPOINT) as file:
            torch.save(saved | {"run": self.run.state_dict()}, file)

    def load(self, replay: bool = True) -> dict[str, Any]:
        with self.run.archive(CHECKPOINT) as file:
            saved = torch.load(file, "cpu", weights_only=True)
            if (version := saved.get("format", 1)) < 3:
                format2.upgrade_evaluator(saved, self.run)
            for name, part in self.parts().items():
                part.load_state_dict(saved[name])
            if version == 1:
                saved |= format1.restore(self.agent, saved, self.run, replay)
            else:
                if version == 2:
                    format2.take_partition(self.agent, saved)
                checkpoint.restored(self.agent, saved["agent"], self.run, self.device, replay)
            if version < 3:
                format2.finish(self.agent, saved, replay)
            checkpoint.set_random_state(saved["random"], self.device)
            self.record, (self.loop, self.done) = self.record | saved["record"], saved["loop"]
        self.skipped = None if self.loop is None else set()
        return saved

    def finish(self) -> None:
        if self.going:
            raise UserError(f"{self.run.algo}.py returned from `train` before the run was over")
        self.measure()
        self.save()
        self.switch_to("finish")
        self.run.finish(self.summary())
