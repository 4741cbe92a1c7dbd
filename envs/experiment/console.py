"""A run at the terminal: progress, messages, the verdict, and stopping on request."""

import os
import shlex
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil
from tqdm import tqdm

from envs.errors import UserError
from envs.experiment.evaluation import Evaluation, Evaluator
from envs.experiment.maps import Expectation, reward_maps
from envs.experiment.run import Run


def say(message: str) -> None:
    """Print a line above the progress bar, at once even into a log file. A reader that has gone stops nothing."""
    try:
        tqdm.write(message)
        sys.stdout.flush()
    except OSError:  # a closed pipe or terminal. Python would meet it again on exit, and change the exit status
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def require_memory(needs: Mapping[str, float]) -> None:
    """State how many bytes a run's parts will take, and refuse one that cannot fit."""
    parts = ", ".join(f"{name} {size / 1e9:.1f} GB" for name, size in needs.items())
    need, available = sum(needs.values()) / 1e9, psutil.virtual_memory().available / 1e9
    if need > available:
        raise UserError(
            f"this run needs about {need:.1f} GB of memory ({parts}), but only {available:.1f} GB is available: "
            "use fewer steps or smaller sizes"
        )
    say(f"memory: about {need:.1f} GB ({parts})")


def log_evaluation(
    run: Run, evaluator: Evaluator, evaluation: Evaluation, logged: dict[str, float], expect: Expectation | None
) -> dict[str, Any]:
    """Write and print an evaluation. At the end of a phase, add the maps and the video to its row, and save them."""
    schedule = evaluator.schedule
    speed = {"charts/SPS": schedule.global_step / run.wall_seconds}
    row = run.log(schedule.global_step, evaluator.metrics[schedule.global_step] | speed | logged)
    say(f"step {schedule.global_step:,}, phase {schedule.phase}, {run.wall_seconds:.0f} s: {evaluation}")
    if evaluator.phase_ended:
        if expect and schedule.task.is_loca:
            row["maps"] = reward_maps(schedule.task, schedule.phase, expect)
            run.save_arrays(f"maps/phase{schedule.phase}.npz", row["maps"])
        if run.flags["capture_video"]:
            row["video"] = run.save_video(f"phase{schedule.phase}", evaluation.video)
    return row


def shown(value: Any) -> str:
    match value:
        case list():
            return f"[{', '.join(map(shown, value))}]"
        case dict():
            return f"({', '.join(f'{name} {shown(item)}' for name, item in value.items())})"
    return "none" if value is None else str(round(value, 3) if isinstance(value, float) else value)


def report(run: Run) -> None:
    """Print a finished run's summary, ending with its verdict."""
    say(f"results in {run.folder}")
    for name, value in sorted((run.summary or {}).items(), key=lambda item: item[0] == "verdict"):
        if name != "timings":
            say(f"{name}: {shown(value)}")


class Progress:
    """A bar with the time left, shown only on a terminal. While it is open, a signal to end only asks for a stop."""

    def __init__(self, done: float, total: float) -> None:
        self.done, self.total, self.stop_signal = min(done, total), total, 0

    def __enter__(self) -> Self:
        layout = "{percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"
        self.bar = tqdm(initial=self.done, total=self.total, disable=None, bar_format=layout, smoothing=0.005)
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup is respected
            numbers.append(signal.SIGHUP)
        self.handlers = {number: signal.signal(number, self._ask_stop) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _ask_stop(self, number: int, _: object) -> None:
        self.stop_signal = number

    def show(self, done: float, status: str) -> None:
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(min(done, self.total) - self.bar.n)

    def exit_stopped(self, folder: Path) -> NoReturn:
        """End the program after its checkpoint has been saved, with the command that resumes it."""
        command = [sys.executable, *sys.orig_argv[1:]]
        if not any(word.startswith(("--run-dir", "--run_dir")) for word in command):
            command += ["--run-dir", str(folder)]
        say(f"stopped and saved. To resume:\n  {shlex.join(command)}")
        sys.exit(128 + self.stop_signal)
