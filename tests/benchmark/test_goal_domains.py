"""MountainCarLoCA and MiniGridLoCA, whose episodes end at a target."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse.csgraph import shortest_path

import envs
from envs.domains import minigrid_room, mountaincar

CAR, ROOM = "mountaincar-loca", "minigrid-loca"


def placed(name, states, setup="loca", phase=1):
    env = envs.Task(name, setup).make(len(states), phase)
    env.reset(seed=0, options={"state": np.array(states)})
    return env


def starts(name, phase, evaluation, count=3000):
    env = envs.Task(name).make(count, phase, evaluation)
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("name", ["MountainCarLoCA-v0", "MiniGridLoCA-v0"])
@pytest.mark.parametrize(("setup", "phase"), [("loca", 1), ("loca1", 2), ("loca2", 2)])
def test_gymnasium_checker(name, setup, phase):
    with warnings.catch_warnings(action="error"):
        check_env(gym.make(name, setup=setup, phase=phase).unwrapped)


@given(st.floats(-1.2, 0.32), st.floats(-0.07, 0.07), st.integers(0, 2))
def test_the_car_outside_the_zone_is_gymnasiums(position, velocity, action):
    oracle = gym.make("MountainCar-v0").unwrapped
    oracle.state = position, velocity
    observations = placed(CAR, [[position, velocity]]).step(np.array([action]))[0]
    np.testing.assert_allclose(observations[0], oracle.step(action)[0], atol=1e-7)


@pytest.mark.parametrize(("phase", "t1"), [(1, 4), (2, 1)])
@pytest.mark.parametrize(
    ("name", "states", "action"),
    [(CAR, [[0.49, 0.02], [-0.52, 0.001], [-0.52, 0.008]], 1), (ROOM, [[1, 0, 2], [7, 6, 1], [3, 3, 0]], 2)],
)
def test_targets_pay_and_terminate(name, states, action, phase, t1):
    _, rewards, terminated, truncated, _ = placed(name, states, phase=phase).step(np.full(3, action))
    assert (rewards.tolist(), terminated.tolist(), truncated.any()) == ([t1, 2, 0], [True, True, False], False)


def test_a_goal_on_the_last_step_terminates_and_a_time_limit_only_truncates():
    env = placed(ROOM, [[1, 0, 3], [4, 4, 0]])
    for action in [0] * 97 + [0, 1]:  # ends facing west
        assert not any(flags.any() for flags in env.step(np.full(2, action))[2:4])
    _, _, terminated, truncated, _ = env.step(np.full(2, 2))
    assert (terminated.tolist(), truncated.tolist()) == ([True, False], [False, True])
    assert env.true_return.tolist() == [4 * 0.99**99, 0]


@pytest.mark.parametrize("setup", ["loca", "loca2"])
@pytest.mark.parametrize(("name", "inside"), [(CAR, mountaincar.in_zone), (ROOM, lambda s: (s[:, :2] < 2).all(1))])
def test_phase_2_training_never_leaves_the_zone(name, inside, setup):
    env, rng = envs.Task(name, setup).make(64, phase=2), np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(200):
        env.advance(rng.integers(3, size=64))
        assert inside(env.state).all()


@pytest.mark.parametrize(("name", "state", "action"), [(CAR, [0.41, 0.01], 0), (ROOM, [1, 1, 0], 0)])
def test_a_slip_is_a_uniform_action_one_time_in_five(name, state, action):
    env, firm = placed(name, [state] * 3000, "loca2", 2), placed(name, [state], "loca1", 2)
    env.advance(np.full(3000, action))
    firm.advance(np.array([action]))
    assert (env.state != firm.state).any(1).mean() == pytest.approx(0.2 * 2 / 3, abs=0.02)


@pytest.mark.parametrize(
    ("phase", "evaluation", "box"),
    [
        (1, False, [(-1.2, 0.5), (-0.07, 0.07)]),
        (2, False, [(0.4, 0.5), (0, 0.07)]),
        (1, True, [(-0.2, -0.1), (-0.01, 0.01)]),
        (2, True, [(-0.2, -0.1), (-0.01, 0.01)]),
    ],
)
def test_the_cars_starts_are_table_2s(phase, evaluation, box):
    states = starts(CAR, phase, evaluation).state
    assert not mountaincar.in_target(states).any()
    for drawn, (low, high) in zip(states.T, box, strict=True):
        assert stats.kstest(drawn, stats.uniform(low, high - low).cdf).pvalue > 0.01


@pytest.mark.parametrize(("phase", "evaluation", "count"), [(1, False, 248), (2, False, 12), (2, True, 248)])
def test_the_rooms_starts_are_table_5s(phase, evaluation, count):
    states, times = np.unique(starts(ROOM, phase, evaluation).state, axis=0, return_counts=True)
    assert len(states) == count and stats.chisquare(times).pvalue > 0.01
    assert not {(0, 0), (7, 7)} & {(x, y) for x, y, _ in states}


def test_turning_on_the_spot_changes_one_tile_and_every_state_has_its_own_frame():
    env = placed(ROOM, [[2, 5, 0]])
    rows, columns = (env.observe() != env.step(np.array([1]))[0])[0].any(-1).nonzero()
    assert (set(columns // 8), set(rows // 8)) == ({3}, {6})
    assert len({frame.tobytes() for frame in minigrid_room.tables()[0]}) == 256


@pytest.mark.parametrize(("phase", "pays", "mean"), [(1, [4, 2], 3.7157), (2, [1, 2], 1.8207)])
def test_the_rooms_optimum_is_that_of_shortest_paths(phase, pays, mean):
    moves, live = np.zeros((256, 256)), ~minigrid_room.TERMINAL
    moves[np.flatnonzero(live)[:, None], minigrid_room.tables()[1][live]] = 1
    steps = np.stack([shortest_path(moves)[live][:, goal].min(1) for goal in minigrid_room.IN_TARGET.T], 1)
    optimum = placed(ROOM, minigrid_room.STATES[live], phase=phase).optimal_returns()
    np.testing.assert_allclose(optimum, (pays * 0.99 ** (steps - 1)).max(1))
    assert optimum.mean() == pytest.approx(mean, abs=1e-4)


def test_slips_lower_the_rooms_optimum():
    env = placed(ROOM, minigrid_room.STATES[~minigrid_room.TERMINAL], "loca2", 2)
    assert env.optimal_returns().mean() == pytest.approx(1.8204, abs=1e-4)


@pytest.mark.parametrize(("phase", "fine_grid"), [(1, 1.9335), (2, 1.3162)])
def test_the_cars_optimum_is_earned_by_acting_on_it(phase, fine_grid):
    def greedy(observations):
        reached = [mountaincar.drive(observations.astype(float), action, np.False_) for action in range(3)]
        pays = [mountaincar.in_target(each) @ envs.loca.REWARDS[phase] for each in reached]
        onward = [0.99 * placed(CAR, each, phase=phase).optimal_returns() for each in reached]
        return np.where(pays, pays, onward).argmax(0)

    evaluation = envs.evaluate(envs.Task(CAR), phase, greedy, 2000, seed=0)
    assert evaluation.score == pytest.approx(1, abs=0.005)
    assert evaluation.optimal_returns.mean() == pytest.approx(fine_grid, abs=0.006)  # a 2001×2001 grid's
    assert evaluation.video.shape[1:] == (80, 128, 3)


def test_bad_actions_and_states_are_refused():
    for actions in ([3], [-1], [0.5]):
        with pytest.raises(envs.UserError, match="actions must"):
            placed(CAR, [[0, 0]]).step(np.array(actions))
    with pytest.raises(envs.UserError, match="state must"):
        placed(ROOM, [[8, 0, 0]])
