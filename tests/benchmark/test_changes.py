"""Any rewards, in any number of phases: their optima, scores and measures of adaptation."""

import gymnasium as gym
import numpy as np
import pytest
from conftest import ARM, CAR, ROOM
from hypothesis import given
from hypothesis import strategies as st

import envs
from envs.domains import minigrid_room
from envs.domains.reacher.controller import scripted_actions
from envs.experiment.maps import Change


def test_each_phase_pays_its_rewards_and_starts_where_it_is_told():
    table, rng = [(4, 2), (-1, 0.5), (3, 6)], np.random.default_rng(0)
    for starts, expected in [("zone", [{4, 2}, {-1}, {3}]), ("anywhere", list(map(set, table)))]:
        schedule = envs.Schedule(envs.Task(ROOM, rewards=table, later_starts=starts), 9000, 9000, num_envs=64)
        schedule.reset(seed=0)
        paid = [set(), set(), set()]
        while not schedule.finished:
            _, rewards, terminated, _, _ = schedule.step(rng.integers(3, size=64))
            paid[schedule.phase - 1] |= set(rewards[terminated])
        assert paid == expected and len(schedule.phase_ends) == 3


@pytest.mark.parametrize("table", [[], [4, 2], [(4, 2), (1,)], [(4, 2, 1)], [(4, np.nan)], [("a", 2)], 4, "4,2"])
def test_a_malformed_table_is_refused(table):
    with pytest.raises(envs.UserError, match="a pair of finite numbers"):
        gym.make_vec("MountainCarLoCA-v0", 1, rewards=table)


@given(st.floats(-100, 100), st.floats(-100, 100))
def test_the_rooms_optimum_is_the_better_target_discounted_by_its_distance_or_nothing(t1, t2):
    room = envs.Task(ROOM, rewards=[(t1, t2)]).make(1)
    room.reset(options={"state": [3, 0, 2]})  # T1 is three steps ahead. T2 is a turn, 7 steps, a turn and 4 steps away
    scale = max(abs(t1), abs(t2))
    assert room.optimal_returns() == pytest.approx([max(t1 * 0.99**2, t2 * 0.99**12, 0)], abs=1e-5 * scale + 1e-300)


@pytest.mark.parametrize("pays", [(2, 2), (3.5, 2), (2, 6), (0, 2), (-1, 2), (4, -2), (-1, -2)])
def test_the_arms_optimum_comes_near_the_bound_that_its_rewards_set(pays):
    arm = envs.Task(ARM, rewards=[pays]).make(200, evaluation=True)
    arm.reset(seed=0)
    bound = 1000 * np.where(arm.trapped, max(pays[0], 0), max(*pays, 0))
    for _ in range(1000):
        arm.advance(scripted_actions(arm.state, arm.pays))
    shortfall = (bound - arm.true_return) / (1000 * np.abs(pays).max())
    assert shortfall.min() >= 0 and shortfall.mean() < 0.025 and shortfall.max() < 0.1


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.floats(1e-3, 1e3))
def test_a_score_is_1_at_the_optimum_lower_below_it_and_the_same_at_any_scale(optimum, shortfall, factor):
    def score(returned, times=1):
        return envs.Evaluation(np.array([returned * times]), np.array([optimum * times]), None, 0.4 * times).score

    assert score(optimum) == pytest.approx(1) and score(optimum - 2 * shortfall) < score(optimum - shortfall) < 1
    assert score(optimum - shortfall, factor) == pytest.approx(score(optimum - shortfall), abs=1e-9)


def test_a_return_far_below_a_negative_optimum_fails():
    assert envs.Evaluation(np.array([-500.0]), np.array([-80.0]), None).score == -4.25


@pytest.mark.parametrize("env", [CAR, ROOM, ARM])
def test_the_models_error_is_a_share_of_the_change_in_the_worse_region(env):
    task = envs.Task(env, "loca2", rewards=[(4, 2), (1, 2), (1, 2), (3, 6)])
    errors = [Change(task, phase).model_error(lambda seen, _: (np.full(len(seen), 2.5), None)) for phase in (2, 3, 4)]
    assert errors == [1.5 / 3, 0, 3.5 / 4]


def test_each_change_gets_its_steps_updates_and_the_models_lag():
    frames, successors = minigrid_room.tables()
    index = {frame.tobytes(): state for state, frame in enumerate(frames)}
    schedule = envs.Schedule(envs.Task(ROOM, rewards=[(4, 2), (1, 2), (4, 2)]), 1000, 5000, num_envs=1)
    evaluator = envs.Evaluator(schedule, 0, every=2000, episodes=30, final_episodes=30, first=250)

    def believed():  # it lags each change, and at one evaluation doubts the second
        step = schedule.global_step
        return (4.0, 2.0) if step < 1500 or (step >= 6250 and step != 6500) else (1.0, 2.0)

    def policy(observations):
        reached = successors[[index[frame.tobytes()] for frame in observations]]
        values = 0.99 * minigrid_room._values(believed(), False)[reached]
        return np.where(minigrid_room.TERMINAL[reached], minigrid_room.IN_TARGET[reached] @ believed(), values).argmax(
            1
        )

    schedule.reset(seed=0)
    while not schedule.finished:
        schedule.step(np.zeros(1, int))
        if evaluator.due:
            evaluator.record(
                policy, 3 * schedule.global_step, lambda seen, _: (np.full(len(seen), believed()[0]), None)
            )
    assert list(evaluator.metrics) == [1000, 1250, 1500, 2000, 4000, 6000, 6250, 6500, 7000, 8000, 10_000, 11_000]
    assert [list(change.values()) for change in evaluator.summary()["changes"]] == [
        [1000, 500, 1500, 500],
        [6000, 1000, 3000, 1000],
    ]
    assert evaluator.summary()["verdict"] == "adaptive"
