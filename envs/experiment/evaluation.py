"""Scores against the optimum, and LoCA's verdict."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from envs.schedule import Schedule, Task

PASS_MARK = 0.9

# Maps a batch of observations to actions. Each evaluation starts a new one, so it may remember its episodes.
Policy = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray  # without noise, [episode]
    optimal_returns: np.ndarray  # from the same starts
    video: np.ndarray  # of the first episode, [time, height, width, 3]

    @property
    def score(self) -> float:
        return float(self.returns.mean() / self.optimal_returns.mean())

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "eval/episodic_return": float(self.returns.mean()),
            "eval/optimal_return": float(self.optimal_returns.mean()),
            "eval/score": self.score,
        }

    def __str__(self) -> str:
        returns = f"return {self.returns.mean():.1f} of {self.optimal_returns.mean():.1f}"
        return f"score {self.score:.3f} ({returns}, {len(self.returns)} episodes)"


def evaluate(task: Task, phase: int, policy: Policy, episodes: int, seed: int) -> Evaluation:
    """Run the episodes side by side from the evaluation starts, in an environment of their own."""
    with closing(task.make(episodes, phase, evaluation=True)) as env:
        observations, _ = env.reset(seed=seed)
        optimal_returns = env.optimal_returns()
        returns, running, first_episode = np.zeros(episodes), np.ones(episodes, bool), [observations[0].copy()]
        while running.any():
            observations, _, terminated, truncated, _ = env.step(policy(observations))
            returns[running] = env.true_return[running]
            if running[0]:
                first_episode.append(observations[0].copy())
            running &= ~(terminated | truncated)
    return Evaluation(returns, optimal_returns, np.stack([env.picture(each) for each in first_episode]))


def verdict(phase1_score: float, phase2_score: float | None) -> str:
    if phase1_score < PASS_MARK or phase2_score is None:
        return "no-assessment"
    return "adaptive" if phase2_score >= PASS_MARK else "non-adaptive"


def steps_to_adapt(curve: Sequence[tuple[int, float]], switch_step: int) -> int | None:
    """Steps from the switch to the first of three (step, score) pairs in a row at the pass mark."""
    after = [(step, score) for step, score in curve if step > switch_step]
    for three in zip(after, after[1:], after[2:], strict=False):
        if all(score >= PASS_MARK for _, score in three):
            return three[0][0] - switch_step
    return None


class Evaluator:
    """Evaluates an agent every so many steps of a schedule, and on more episodes at the end of each phase."""

    def __init__(self, schedule: Schedule, seed: int, every: int, episodes: int, final_episodes: int = 100) -> None:
        self.schedule, self.seed = schedule, seed
        self.every, self.episodes, self.final_episodes = every, episodes, final_episodes
        self.curve: list[tuple[int, float]] = []  # (global step, score)

    @property
    def phase_ended(self) -> bool:
        return self.schedule.global_step in self.schedule.phase_ends

    @property
    def due(self) -> bool:
        last, now = self.curve[-1][0] if self.curve else 0, self.schedule.global_step
        return now > last and (self.phase_ended or now // self.every > last // self.every)

    def measure(self, policy: Policy, episodes: int) -> Evaluation:
        """Evaluate in the current phase. Each step of each seed has starts of its own."""
        seed = int(np.random.SeedSequence([self.seed, self.schedule.global_step]).generate_state(1)[0])
        return evaluate(self.schedule.task, self.schedule.phase, policy, episodes, seed)

    def record(self, policy: Policy) -> Evaluation:
        """Add a point to the learning curve. Call it whenever `due` is true after a step."""
        evaluation = self.measure(policy, self.final_episodes if self.phase_ended else self.episodes)
        self.curve.append((self.schedule.global_step, evaluation.score))
        return evaluation

    def summary(self) -> dict[str, Any]:
        scores, (switch_step, *phase2_end) = dict(self.curve), self.schedule.phase_ends
        phase1_score, phase2_score = scores[switch_step], scores[phase2_end[0]] if phase2_end else None
        return {
            "phase1_score": phase1_score,
            "phase2_score": phase2_score,
            "verdict": verdict(phase1_score, phase2_score),
            "steps_to_adapt": steps_to_adapt(self.curve, switch_step),
            "switch_step": switch_step if phase2_end else None,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"curve": list(self.curve)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.curve = list(saved["curve"])
