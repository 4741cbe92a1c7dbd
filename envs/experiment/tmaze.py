"""A run of many learners in the T-maze: their reward curves, their priorities at each quarter, and the best of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from envs.domains.tmaze import RECORD, TMaze
from envs.experiment.base import BaseExperiment
from envs.experiment.console import say
from envs.experiment.run import Run

Agent = TypeVar("Agent")


def quarters(steps: int) -> list[int]:
    return [steps * part // 4 for part in (1, 2, 3, 4)]


class TMazeExperiment(BaseExperiment):
    """There is a learner for each step size, meta step size and seed, in that order."""

    def __init__(self, args: Any, run: Run, cleanup: ExitStack) -> None:
        super().__init__(args, run, cleanup)
        rules = args.stem_length, args.arm_length, args.swap_period, args.env_epsilon
        self.maze = TMaze(*rules, convert=lambda table: torch.tensor(table, device=self.device))
        self.pairs = list(product(args.step_size, args.meta_step_size))
        self.quarters = quarters(args.total_steps)
        self.record = {"step": 0, "steps": [], "total_reward": [], "priorities": []}
        self.taken = 0  # steps in the latest turn

    def begin(self, build: Callable[[Any, TMaze, torch.device], Agent]) -> Agent:
        """Make the learners, `build(args, maze, device)`, and resume them if the run has begun."""
        args = self.args
        curves = args.total_steps / args.log_every * (24 * len(self.pairs) * args.num_seeds + 2000)
        title = f"{args.agent} in the T-maze, seeds {args.seed} to {args.seed + args.num_seeds - 1}"
        self.open(title, {"curves": curves, "tables and libraries": 0.4e9 + 4 * args.activations()})
        self.start(agent := build(args, self.maze, self.device))
        # The steps of the priorities so far. A run that is lengthened keeps the latest four.
        passed = quarters(self.run.saved_settings["total_steps"])[: len(self.record["priorities"])]
        self.record.setdefault("quarters", passed)
        return agent

    @property
    def going(self) -> bool:
        return self.record["step"] < self.args.total_steps

    def progress(self) -> tuple[float, int]:
        return self.record["step"] / self.args.total_steps, self.record["step"]

    def steps(self, most: int) -> Iterator[int]:
        """A loop that says how many steps to take in each turn, before calling `log`."""
        for step in self.turns("learning", self.args.total_steps, lambda: self.taken):
            to_quarter = min(quarter for quarter in self.quarters if quarter > step) - step
            self.taken = min(most, to_quarter, self.args.log_every - step % self.args.log_every)
            self.record["step"] = step + self.taken
            yield self.taken

    def log(self, total_reward: Tensor, priorities: Tensor) -> None:
        """Each learner's, so far. They are kept when a row or a quarter is due."""

        def by_pair(values: Tensor) -> Tensor:
            return values.unflatten(0, (len(self.pairs), -1)).to("cpu", copy=True)  # [pair, seed, ...]

        record, step = self.record, self.record["step"]
        if step in self.quarters:
            record["priorities"] = [*record["priorities"][-3:], by_pair(priorities)]
            record["quarters"] = [*record["quarters"][-3:], step]
        if step % self.args.log_every == 0 or not self.going:
            then, before = (record["steps"][-1], record["total_reward"][-1]) if record["steps"] else (0, 0)
            record["steps"].append(step)
            record["total_reward"].append(totals := by_pair(total_reward))
            rates = ((totals - before).double().mean(1) / (step - then)).tolist()
            names = ("charts/reward_per_step" + f"/{a:g},{b:g}" * (len(self.pairs) > 1) for a, b in self.pairs)
            speed = {"charts/SPS": step * totals.numel() / self.run.wall_seconds}
            self.track(self.run.log(step, dict(zip(names, rates, strict=True)) | speed))

    def summary(self) -> dict[str, Any]:
        """The pair of step sizes with the best mean, then every pair. The curves go in a file of their own."""
        curves = {name: np.array(self.record[name]) for name in ("steps", "total_reward", "priorities", "quarters")}
        self.run.save_arrays(RECORD, curves)
        totals = curves["total_reward"][-1]  # [pair, seed]
        grid = [
            {"step_size": step_size, "meta_step_size": meta_step_size, "total_reward": rewards.tolist()}
            for (step_size, meta_step_size), rewards in zip(self.pairs, totals, strict=True)
        ]
        ceiling = self.args.total_steps * self.maze.ceiling(self.args.policy_epsilon, self.args.discount)
        return {**grid[totals.mean(1).argmax()], "ceiling": ceiling, "grid": grid}

    @staticmethod
    def report(run: Run) -> None:
        summary = run.summary or {}
        say(f"results in {run.folder}")
        for pair in sorted(summary["grid"], key=lambda pair: np.mean(pair["total_reward"])):
            meta = f", meta step size {pair['meta_step_size']:g}" * (run.settings["agent"] == "ap")
            totals = pair["total_reward"]
            mean = f"{np.mean(totals):.0f} of {summary['ceiling']:.0f} (seeds from {min(totals)} to {max(totals)})"
            say(f"step size {pair['step_size']:g}{meta}: total reward {mean}")
