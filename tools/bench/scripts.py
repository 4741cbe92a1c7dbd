"""What ./run_all.sh bench does: time short runs of every script through its command line, then the baselines."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tyro

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.flags import Count, Few, Positive
from envs.experiment.run import read_summary
from tools import grid, style
from tools.report import records

# Random steps that show a partial-model agent every region, and a discovery that is over in seconds
RANDOM_STEPS = {"mountaincar-loca": 100_000, "minigrid-loca": 10_000, "reacher-loca": 32_000}
SHORT_DISCOVERY = {"embedding_updates": 300, "embedding_lr": 3e-3, "negatives": 1, "beta": 1.0}
SHORT_DISCOVERY |= {"embedding_cnn_depth": 0, "embedding_width": 64}


@dataclass
class Args:
    """Time every script, and compare with plain baselines. With the defaults it takes about half an hour."""

    parts: list[Literal["scripts", "ratios"]] = field(default_factory=lambda: ["scripts", "ratios"])  # what to time
    preset: list[Literal["quick", "paper"]] = field(default_factory=lambda: ["quick", "paper"])  # the sizes
    algo: list[str] = field(default_factory=list)  # how the scripts' names begin; by default all
    device: Literal["cpu", "cuda"] = "cpu"  # of the scripts
    threads: Few = 1  # of the scripts, 0 for all
    compile: bool = False  # also time with --compile
    updates: Count = 30  # in each run; a tenth as many for the convolutional networks on a CPU
    seconds: Positive = 0.5  # in each of the six rounds that a side of a ratio gets


def short_run(settings: dict[str, Any], args: Args, replay: int) -> dict[str, Any]:
    """Flags that shorten a run but leave the size of a step and of an update as they are."""
    if "total_steps" in settings:
        return {"total_steps": 200 * args.updates, "log_every": 200}
    pixels, paper = "action_repeat" in settings, settings["preset"] == "paper"
    slow = paper and args.device == "cpu" and settings["env"] != "mountaincar-loca"
    flags: dict[str, Any] = {"phase2_steps": 0, "eval_every": 10**12, "final_episodes": settings["eval_episodes"]}
    flags |= {"pretrain_rounds": 0, "pretrain_updates": 0} | SHORT_DISCOVERY
    if paper and pixels:  # the shortest episodes that hold a sequence, and a search only for the actions that are timed
        flags |= {"action_repeat": 20, "train_every": 20, "final_episodes": 1, "searches": 5 if slow else 50}
    if paper and settings["env"] == "minigrid-loca":
        flags["embedding_updates"] = 100
    updates = max(3, args.updates // 10) if slow else args.updates
    flags["random_steps"] = replay * RANDOM_STEPS[settings["env"]]
    flags["phase1_steps"] = flags["random_steps"] + (updates + 1) * flags.get("train_every", settings["train_every"])
    return {name: value for name, value in flags.items() if name in settings}


def command_seconds(algo: str, *words: str, status: int = 0, device: str = "cpu") -> float:
    python, start = [sys.executable, *["-m", "tools.bench.synchronised", device] * (device != "cpu")], time.monotonic()
    process = subprocess.run([*python, str(grid.ALGOS / f"{algo}.py"), *words], capture_output=True, text=True)
    if process.returncode != status:
        raise UserError(f"{algo} failed: {process.stderr.strip()}")
    return time.monotonic() - start


def measure(algo: str, choices: dict[str, str], args: Args, replay: int = 1, compile: bool = False) -> dict[str, float]:
    """Seconds for each activity, and what a whole run would take."""
    settings = records.defaults(algo, **choices)
    flags = choices | short_run(settings, args, replay) | {"device": args.device, "threads": args.threads}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()] + ["--compile"] * compile
    with tempfile.TemporaryDirectory() as folder:
        total = command_seconds(algo, *words, "--run-dir", folder, device=args.device)
        summary = read_summary(Path(folder)) or {}
    found = {name: each["median"] for name, each in summary["timings"].items()}
    found["step"] = found["learning"]
    found |= {"start": total - summary["wall_seconds"] + found["start"], "gigabytes": summary["peak_gigabytes"]}
    if "total_steps" in settings:
        return found | {"step": found["step"] / 50, "run": found["step"] / 50 * settings["total_steps"]}  # 50 a turn
    repeat = settings.get("action_repeat", 1)
    found["per step"] = found["step"] / settings["num_envs"] / repeat + found["update"] / settings["train_every"]
    if settings["preset"] == "paper":  # an evaluation's action is taken to cost what a training one does
        evaluating = settings["eval_episodes"] * 1000 / settings["eval_every"] / repeat * ("action_repeat" in settings)
        steps = settings["phase1_steps"] + settings["phase2_steps"] - settings["random_steps"]
        found["run"] = steps * (found["per step"] + evaluating * found["step"])
    return found


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next((pair for pair in [(3600, "h"), (1, "s"), (1e-3, "ms")] if seconds >= pair[0]), (1e-6, "µs"))
    return f"{float(f'{seconds / size:.3g}'):,g} {unit}"


def script_rows(args: Args) -> Iterator[list[str]]:
    domains = [domain for domain in grid.DOMAINS if domain.env in RANDOM_STEPS]
    cells = [(algo, {"env": d.env, "preset": each}) for each in args.preset for d in domains for algo in d.scripts]
    cells = [cell for cell in [*cells, (grid.TMAZE, {})] if cell[0].startswith(tuple(args.algo) or "")]
    if not cells:
        raise UserError(f"no script's name begins with {' or '.join(args.algo)}")
    for algo, choices in cells:
        eager = measure(algo, choices, args)
        for flag, found in [
            ("", eager),
            *([(" --compile", measure(algo, choices, args, 1, True))] if args.compile else []),
        ]:
            row = [algo + flag, style.named(choices.get("env", "T-maze")), choices.get("preset", "paper")]
            row += [duration(found.get(name)) for name in ("start", "step", "update", "evaluation", "save", "run")]
            growth = ""
            if flag:
                timed = "update" if "update" in found else "step"
                row[0] += f" ({eager[timed] / found[timed]:.1f} times as fast)"
            elif choices.get("preset") == "quick":
                growth = f"{measure(algo, choices, args, replay=10)['per step'] / found['per step']:.2f}"
            yield [*row, f"{found['gigabytes']:.2f}", growth]


def show(header: str, rows: Iterator[list[str]]) -> None:
    """A Markdown table, each row as soon as it is measured."""
    say(str(style.Table(header.split(","), [])))
    for row in rows:
        say(style.table_row(row))
    say("")


def main(args: Args) -> None:
    if "scripts" in args.parts:
        header = "Script,Environment,Preset,Start-up,Step,Update,Evaluation,Save,Whole run,Peak GB,10 times the replay"
        show(header, script_rows(args))
        waits = {"--help": 0, "--mistyped": 2}
        rows = ([flag, duration(command_seconds("dreamer_pm_scimp", flag, status=waits[flag]))] for flag in waits)
        show("Flag,Answer after", rows)
    if "ratios" in args.parts:
        from tools.bench.ratios import ratios  # it imports torch

        rows = (
            [name, duration(plain), duration(ours), f"{plain / ours:.1f}"]
            for name, plain, ours in ratios(args.seconds, args.compile)
        )
        show("Timed,Baseline,Ours,Ratio", rows)


if __name__ == "__main__":
    with short_errors():
        main(tyro.cli(Args, prog="./run_all.sh bench"))
