"""The record of a run, for an agent that is written in some other way than our scripts. It needs no torch."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from envs.errors import UserError
from envs.experiment.console import log_evaluation, report
from envs.experiment.evaluation import Evaluator, Policy
from envs.experiment.maps import Expectation
from envs.experiment.provenance import ROOT
from envs.experiment.run import Run, read_config
from envs.experiment.settings import LAUNCH_FLAGS
from envs.experiment.tracking import require_account, tracking
from envs.loca import reward_table
from envs.schedule import Schedule


class Recorder:
    """Evaluates an agent as it goes through a schedule, and writes a run's folder that the report can read.

    `settings` are the agent's own. Runs are averaged only if they differ in nothing but the seed, not even in code.
    """

    def __init__(
        self,
        name: str,
        schedule: Schedule,
        seed: int,
        settings: Mapping[str, Any] | None = None,
        *,
        run_dir: str | Path | None = None,
        eval_every: int = 10_000,
        eval_episodes: int = 32,
        final_episodes: int = 200,
        capture_video: bool = False,
        track: bool = False,
        wandb_project_name: str = "adaptive-mbrl",
        wandb_entity: str | None = None,
    ) -> None:
        task, own = schedule.task, json.loads(json.dumps(dict(settings or {}), default=str))
        flags = {"env": task.env, "setup": task.setup, "seed": int(seed), **task.options, "num_envs": schedule.num_envs}
        flags |= {"rewards": reward_table(task.rewards), "later_starts": task.later_starts}
        flags |= {"phase1_steps": schedule.phase1_steps, "phase2_steps": schedule.phase2_steps}
        flags |= {"eval_every": eval_every, "eval_episodes": eval_episodes, "final_episodes": final_episodes}
        if not re.fullmatch(r"\w[\w .+-]*", name) or (ROOT / "algos" / f"{name}.py").exists():
            raise UserError(f"the name must be letters, digits, spaces and _.+-, and not one of our scripts': {name!r}")
        if taken := set(own) & {*flags, *LAUNCH_FLAGS, "preset", "swap_period"}:
            raise UserError(f"the run's folder has its own use for these settings: {', '.join(sorted(taken))}")
        if min(eval_every, eval_episodes, final_episodes) < 1:
            raise UserError("eval_every, eval_episodes and final_episodes must be at least 1")
        if capture_video and not (task.is_loca or task.options.get("render_mode")):
            raise UserError('capture_video needs pictures: give the Task options={"render_mode": "rgb_array"}')
        if run_dir and read_config(Path(run_dir).expanduser()):
            raise UserError(f"{run_dir} already holds a run, and a Recorder cannot resume: choose another run_dir")
        flags |= {"run_dir": run_dir, "capture_video": capture_video, "track": track}
        flags |= {"wandb_project_name": wandb_project_name, "wandb_entity": wandb_entity}
        program = getattr(sys.modules["__main__"], "__file__", sys._getframe(1).f_code.co_filename)
        self.run = Run(name, flags | own, Path(program))
        self.run.code[0]["script"] = self.run.code[0]["script"] or f"of run {self.run.id}"  # a notebook's is unknown
        self.evaluator = Evaluator(schedule, seed, eval_every, eval_episodes, final_episodes)

    def __enter__(self) -> Self:
        if self.run.flags["track"]:
            require_account()
        with ExitStack() as cleanup:
            cleanup.enter_context(self.run)
            self.track = cleanup.enter_context(tracking(self.run))
            self.cleanup, self.finished = cleanup.pop_all(), False
        return self

    def __exit__(self, *error: Any) -> None:
        self.cleanup.__exit__(*error)

    def record(self, policy: Policy, updates: int | None = None, expect: Expectation | None = None) -> None:
        """Call it after every step. When an evaluation is due, it does what `Evaluator.record` does, and logs it."""
        schedule = self.evaluator.schedule
        if any(end < schedule.global_step and end not in self.evaluator.metrics for end in schedule.phase_ends):
            raise UserError("a phase has ended unscored: call `record` after every step")
        if self.finished or not self.evaluator.due:
            return
        evaluation = self.evaluator.record(policy, updates, expect)
        self.track(log_evaluation(self.run, self.evaluator, evaluation, {}, expect))
        if schedule.finished:
            self.finished = True
            self.run.finish(self.evaluator.summary())
            report(self.run)
