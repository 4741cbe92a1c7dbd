"""Scores against the optimum, and LoCA's verdict."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

from envs.experiment.maps import Change, Expectation
from envs.schedule import Schedule, Task

PASS_MARK = 0.9
RIGHT_MODEL = 0.1  # the largest error, as a share of the change, of a model that counts as right

# Maps a batch of observations to actions. Each evaluation starts a new one, so it may remember its episodes.
Policy = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray  # without noise, [episode]
    optimal_returns: np.ndarray | None  # from the same starts, if they are known
    video: np.ndarray  # of the first episode, [time, height, width, 3]
    least_scale: float = 0.0  # what a shortfall is measured against when the optimum is nearer to 0 than this

    @property
    def score(self) -> float | None:
        """1 less the shortfall, as a share of the optimum's size. For a positive optimum, that is their ratio."""
        if self.optimal_returns is None:
            return None
        optimum = self.optimal_returns.mean()
        scale = max(abs(optimum), self.least_scale) or 1
        return float((self.returns.mean() + (scale - optimum)) / scale)

    @property
    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"eval/episodic_return": float(self.returns.mean())}
        if self.optimal_returns is not None:
            metrics |= {"eval/optimal_return": float(self.optimal_returns.mean()), "eval/score": self.score}
        return metrics

    def __str__(self) -> str:
        if self.optimal_returns is None:
            return f"return {self.returns.mean():.5g} ({len(self.returns)} episodes)"
        digits = 3 if abs(self.optimal_returns.mean()) < 0.5 else 1
        returns = f"return {self.returns.mean():.{digits}f} of {self.optimal_returns.mean():.{digits}f}"
        return f"score {self.score:.3f} ({returns}, {len(self.returns)} episodes)"


def evaluate(task: Task, phase: int, policy: Policy, episodes: int, seed: int) -> Evaluation:
    """Run the episodes side by side from the evaluation starts, in an environment of their own."""
    with closing(task.make(episodes, phase, evaluation=True)) as env:
        observations, _ = env.reset(seed=seed)
        optimal_returns, video = env.optimal_returns(), [env.picture(observations[0].copy())]
        returns, running = np.zeros(episodes), np.ones(episodes, bool)
        while running.any():
            observations, _, terminated, truncated, _ = env.step(policy(observations))
            returns[running] = env.true_return[running]
            if running[0]:
                video.append(env.picture(observations[0].copy()))
            running &= ~(terminated | truncated)
    return Evaluation(returns, optimal_returns, np.stack(video), env.least_scale)


def verdict(first: float, *later: float) -> str:
    """From the score of each phase."""
    if first < PASS_MARK or not later:
        return "no-assessment"
    return "adaptive" if min(later) >= PASS_MARK else "non-adaptive"


def steps_to_adapt(curve: Sequence[tuple[int, float]], switch_step: int) -> int | None:
    """Steps from the switch to the first of three (step, score) pairs in a row at the pass mark."""
    after = [(step, score) for step, score in curve if step > switch_step]
    for three in zip(after, after[1:], after[2:], strict=False):
        if all(score >= PASS_MARK for _, score in three):
            return three[0][0] - switch_step
    return None


class Evaluator:
    """Evaluates an agent every so many steps of a schedule, and on more episodes at the end of each phase.

    After a change it also does so after `first` steps, and after twice as many each time while that is under `every`.
    """

    def __init__(
        self, schedule: Schedule, seed: int, every: int, episodes: int, final_episodes: int = 100, first: int = 400
    ) -> None:
        self.schedule, self.seed = schedule, seed
        self.every, self.episodes, self.final_episodes = every, episodes, final_episodes
        self.early = [first << doublings for doublings in range(int(every).bit_length()) if first << doublings < every]
        self.metrics: dict[int, dict[str, float]] = {}  # of each evaluation, by its global step
        self.changes: dict[int, Change] = {}  # by the phase that each begins

    @property
    def curve(self) -> list[tuple[int, float]]:
        """(global step, score). Empty if the optimum is not known."""
        return [(step, metrics["eval/score"]) for step, metrics in self.metrics.items() if "eval/score" in metrics]

    @property
    def phase_ended(self) -> bool:
        return self.schedule.global_step in self.schedule.phase_ends

    @property
    def due(self) -> bool:
        last, now = next(reversed(self.metrics), 0), self.schedule.global_step
        early = any(last < end + steps <= now for end in self.schedule.phase_ends[-1:] for steps in self.early)
        return now > last and (self.phase_ended or early or now // self.every > last // self.every)

    def measure(self, policy: Policy, episodes: int) -> Evaluation:
        """Evaluate in the current phase. Each step of each seed has starts of its own."""
        seed = int(np.random.SeedSequence([self.seed, self.schedule.global_step]).generate_state(1)[0])
        return evaluate(self.schedule.task, self.schedule.phase, policy, episodes, seed)

    def record(self, policy: Policy, updates: int | None = None, expect: Expectation | None = None) -> Evaluation:
        """Add a point to the learning curve. Call it whenever `due` is true after a step.

        To have them measured too, give the agent's gradient steps so far, and its model's predictions of rewards.
        """
        evaluation = self.measure(policy, self.final_episodes if self.phase_ended else self.episodes)
        step, phase, metrics = self.schedule.global_step, self.schedule.phase, evaluation.metrics
        if updates is not None:
            metrics["charts/updates"] = updates
        if expect and phase > 1 and self.schedule.task.is_loca:
            self.changes[phase] = self.changes.get(phase) or Change(self.schedule.task, phase)
            metrics["eval/model_error"] = self.changes[phase].model_error(expect)
        self.metrics[step] = metrics
        return evaluation

    def adaptation(self, start: int, end: int) -> dict[str, Any]:
        """What the change at `start` cost."""
        phase = [(step, score) for step, score in self.curve if start < step <= end]
        steps, updates, right = steps_to_adapt(phase, start), None, None
        if steps and "charts/updates" in self.metrics[start]:
            updates = self.metrics[start + steps]["charts/updates"] - self.metrics[start]["charts/updates"]
        for step, _ in phase:
            is_right = self.metrics[step].get("eval/model_error", 1) <= RIGHT_MODEL
            right = (right or step - start) if is_right else None
        return {"step": start, "steps_to_adapt": steps, "updates_to_adapt": updates, "steps_to_right_model": right}

    def random_policy(self, phase: int) -> Evaluation:
        """What acting at random earns, which any agent should beat."""
        task, space = self.schedule.task, batch_space(self.schedule.single_action_space, self.episodes)
        space.seed(self.seed)
        if not task.is_loca:  # rendering can take far longer than stepping
            task = replace(task, options=task.options | {"from_pixels": False, "render_mode": None, "blind": True})
        return evaluate(task, phase, lambda _: space.sample(), self.episodes, 0)

    def summary(self) -> dict[str, Any]:
        ends = self.schedule.phase_ends
        scores: list[Any] = [self.metrics[end].get("eval/score") for end in ends]
        changes = [self.adaptation(*pair) for pair in pairwise(ends)]
        random = [self.random_policy(phase) for phase, _ in enumerate(ends, 1)]
        return {
            "phase1_score": scores[0],
            "phase2_score": scores[1] if changes else None,
            "verdict": None if None in scores else verdict(*scores),
            "steps_to_adapt": changes[0]["steps_to_adapt"] if changes else None,
            "switch_step": ends[0] if changes else None,
            "phase_returns": [self.metrics[end]["eval/episodic_return"] for end in ends],
            "phase_scores": scores,
            "random_returns": [float(each.returns.mean()) for each in random],
            "random_scores": [each.score for each in random],
            "changes": changes,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": dict(self.metrics)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.metrics = dict(saved["metrics"])
