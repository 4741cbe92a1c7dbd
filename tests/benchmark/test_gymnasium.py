"""Our environments under gymnasium's own tools."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env

import envs

LOCA = ["MountainCarLoCA-v0", "MiniGridLoCA-v0", "ReacherLoCA-v0", "RandomReacherLoCA-v0"]


def walk(env, steps):
    env.action_space.seed(0)
    return [env.step(env.action_space.sample())[:4] for _ in range(steps)]


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [gym.make, lambda *id, **options: gym.make_vec(*id, 3, **options)])
@pytest.mark.parametrize("name", [*LOCA, "TMaze-v0"])
@pytest.mark.filterwarnings("ignore:.*after the episode had terminated")
def test_a_copy_takes_the_same_steps_and_leaves_the_original_alone(name, make, twin_of):
    make = make if name in LOCA else gym.make  # the maze has no batch of its own
    env = make(name, render_mode=None, **{"setup": "loca2", "phase": 2} if name in LOCA else {})
    env.reset(seed=0)
    walk(env, 2)
    np.testing.assert_equal(walk(twin_of(env), 12), walk(env, 12))


@pytest.mark.parametrize("mode", [None, "sync"])
@pytest.mark.parametrize("name", LOCA)
def test_a_batch_renders_keeps_its_time_limit_and_takes_wrappers(name, mode):
    env = gym.make_vec(name, 2, mode, render_mode="rgb_array", max_episode_steps=3, evaluation=True)
    env = wrappers.vector.RecordEpisodeStatistics(wrappers.vector.FlattenObservation(env))
    env.reset(seed=1)
    still = np.zeros(env.action_space.shape, env.action_space.dtype)
    assert [env.step(still)[3].all() for _ in range(8)] == [False, False, True, False] * 2
    assert list(env.length_queue) == [3] * 4
    assert [(frame.ndim, frame.dtype) for frame in env.render()] == [(3, np.uint8)] * 2


@pytest.mark.parametrize("name", LOCA[1:3])
def test_the_time_limit_is_the_batchs_and_can_be_lengthened(name):
    usual = gym.spec(name).max_episode_steps
    for limit in (None, usual + 20):
        env = gym.make(name, max_episode_steps=limit)
        env.reset(seed=0)
        truncated = [env.step(0 * env.action_space.sample())[3] for _ in range(usual + 20)]
        assert truncated.index(True) + 1 == (limit or usual)
    assert all(gym.spec(id).max_episode_steps == gym.make(id).unwrapped.batch.episode_steps for id in LOCA)


def test_under_action_repeat_an_episode_still_lasts_1000_steps():
    env = gym.make("ReacherLoCA-v0", action_repeat=250)
    env.reset(seed=0)
    assert [step[3] for step in walk(env, 4)] == [False, False, False, True]


@pytest.mark.parametrize(("name", "options"), [("MiniGridLoCA-v0", {"phase": 2}), ("TMaze-v0", {})])
def test_a_step_after_the_end_warns_and_changes_nothing(name, options):
    env = gym.make(name, **options)
    env.reset(seed=0), env.action_space.seed(0)
    while not (last := env.step(env.action_space.sample()))[2]:
        pass
    with pytest.warns(UserWarning, match="after the episode had terminated"):
        np.testing.assert_equal(env.step(2)[:3], (last[0], 0, True))


def test_a_finished_schedule_starts_again():
    schedule = envs.Schedule(envs.Task("minigrid-loca"), 40, 40, num_envs=4)
    first, second = ((schedule.reset(seed=1)[0], walk(schedule, 40), list(schedule.phase_ends)) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert len(second[2]) == 2


def test_the_single_schedule_is_an_ordinary_environment_that_goes_through_the_changes():
    task = envs.Task("minigrid-loca", rewards=[(4, 2), (1, 2), (3, 2)])
    check_env(envs.SingleSchedule(task, 1000, 1000), skip_render_check=True)
    env, paid, ends = envs.SingleSchedule(task, 250, 250), set(), []
    env.reset(seed=0), env.action_space.seed(0)
    for step in range(1, 1001):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        paid.add((env.schedule.phase, reward))
        if terminated or truncated:
            ends.append(step)
            env.reset()
    assert env.schedule.phase_ends == [250, 500, 750] and {250, 500} <= set(ends)
    assert {pair for pair in paid if pair[0] > 1} == {(2, 0), (2, 1), (3, 0), (3, 3)}
