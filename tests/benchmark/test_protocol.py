import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envs
from envs.domains.reacher.scene import in_zone
from envs.experiment.evaluation import steps_to_adapt, verdict

TASK = envs.Task("reacher-loca", options={"action_repeat": 100})


def rest(observations):
    return np.zeros((len(observations), 2))


def test_the_switch_truncates_and_restarts_in_the_zone():
    schedule = envs.Schedule(TASK, 1200, 800, num_envs=4)
    observations, _ = schedule.reset(seed=0)
    seen = []
    while not schedule.finished:
        observations, _, terminated, truncated, info = schedule.step(rest(observations))
        seen.append((schedule.global_step, schedule.phase, truncated.all(), in_zone(schedule.env.angles).all()))
        assert not terminated.any() and list(info) == ["last_reward"]
    assert seen == [
        (400, 1, False, False),
        (800, 1, False, False),
        (1200, 1, True, False),
        (1200, 1, False, True),
        (1600, 2, False, True),
        (2000, 2, False, True),
    ]


@settings(max_examples=10)
@given(st.integers(1, 6000), st.integers(0, 6000), st.integers(1, 3))
def test_each_phase_gets_its_steps_within_the_promised_number_of_observations(phase1, phase2, num_envs):
    schedule = envs.Schedule(TASK, phase1, phase2, num_envs)
    observations, count = schedule.reset(seed=0)[0], 1
    while not schedule.finished:
        observations, count = schedule.step(rest(observations))[0], count + 1
    assert count <= schedule.max_observations
    for taken, asked in zip(np.diff([0, *schedule.phase_ends]), filter(None, (phase1, phase2)), strict=True):
        assert asked <= taken < asked + 100 * num_envs


def test_an_arm_at_rest_scores_what_its_starts_pay_without_noise():
    noisy = envs.evaluate(envs.Task("reacher-loca", "loca1", TASK.options), 2, rest, 100, seed=0)
    assert set(noisy.returns) == {0, 1000, 2000}
    assert noisy.score == noisy.returns.mean() / noisy.optimal_returns.mean()
    assert (noisy.returns <= noisy.optimal_returns).all()
    assert noisy.video.shape == (11, 64, 64, 3)


@pytest.mark.parametrize("phase2", [0, 1500])
def test_the_evaluator_scores_each_phase_at_its_end_on_more_episodes(phase2):
    schedule = envs.Schedule(TASK, 1500, phase2)
    evaluator, done = envs.Evaluator(schedule, 0, every=1000, episodes=2, final_episodes=30), {}
    observations, _ = schedule.reset(seed=0)
    while not schedule.finished:
        observations = schedule.step(rest(observations))[0]
        if evaluator.due:
            done[schedule.global_step] = evaluator.record(rest)
    expected = {1000: (2, True), 1500: (30, True)} | (
        {1900: (2, False), 2000: (2, False), 2300: (2, False), 3000: (30, False)} if phase2 else {}
    )
    assert {step: (len(each.returns), each.optimal_returns.min() > 3000) for step, each in done.items()} == expected
    summary = evaluator.summary()
    random = [*zip(summary.pop("random_scores"), summary.pop("random_returns"), strict=True)]
    assert len(random) == len(schedule.phase_ends) and all(0 < score < 0.5 < earned for score, earned in random)
    assert summary == {
        "phase1_score": done[1500].score,
        "phase2_score": done[3000].score if phase2 else None,
        "verdict": "no-assessment",
        "steps_to_adapt": None,
        "switch_step": 1500 if phase2 else None,
        "phase_returns": [done[end].returns.mean() for end in schedule.phase_ends],
        "phase_scores": [done[end].score for end in schedule.phase_ends],
        "changes": [{"step": 1500, "steps_to_adapt": None, "updates_to_adapt": None, "steps_to_right_model": None}][
            :phase2
        ],
    }


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((0.9, 0.9), "adaptive"),
        ((0.9, 0.899), "non-adaptive"),
        ((0.899, 1.0), "no-assessment"),
        ((1.0, 1.0, 0.5, 1.0), "non-adaptive"),
        ((1.0,), "no-assessment"),
    ],
)
def test_verdict(scores, expected):
    assert verdict(*scores) == expected


def test_steps_to_adapt_needs_three_in_a_row_after_the_switch():
    curve = list(zip(range(10, 100, 10), [1, 1, 0.95, 0.95, 0.5, 0.9, 0.9, 0.9, 0.1], strict=True))
    assert steps_to_adapt(curve, 20) == 40
    assert steps_to_adapt(curve[:7], 20) is None
