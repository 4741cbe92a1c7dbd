"""Other people's environments, as a schedule runs them."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from envs import Schedule, SingleSchedule, Task, UserError, evaluate
from envs.experiment.loca import shrink

STANDARD = {"standard": True}


class Echo(gym.Env):
    """Any spaces. It remembers its last action and observation, pays 1, and terminates after three steps."""

    def __init__(self, seen=None, actions=None):
        self.observation_space, self.action_space = seen or spaces.Discrete(2), actions or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time, self.shown = 0, self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.action = self.time + 1, action
        return self.shown, 1.0, self.time == 3, False, {}


class Told(Echo):
    def __init__(self, phase, evaluation):
        super().__init__()
        self.told = phase, evaluation

    def optimal_return(self):
        return 4.0


class PassesOn(Told):
    def __init__(self, **keywords):
        super().__init__(**keywords)


for kind in (Echo, Told, PassesOn):
    gym.register(f"{kind.__name__}-v0", kind)
gym.register("Factory-v0", lambda **keywords: Told(**{"phase": 1, "evaluation": False} | keywords))


def test_a_batch_steps_as_single_environments_do_and_restarts_each_on_its_own():
    batch, rng = Task("CartPole-v1", options=STANDARD).make(3), np.random.default_rng(0)
    batch.reset(seed=0)
    twin, ends = gym.make("CartPole-v1").unwrapped, np.zeros(3, int)
    for _ in range(100):
        states, restarting = [env.unwrapped.state for env in batch.envs], batch.ended
        observations, rewards, terminated, _, _ = batch.step(actions := rng.integers(2, size=3))
        assert not rewards[restarting].any() and (np.abs(observations[restarting]) <= 0.05).all()
        for index in np.flatnonzero(~restarting):
            twin.state, twin.steps_beyond_terminated = states[index], None
            expected = twin.step(actions[index])
            assert (observations[index] == expected[0]).all() and (rewards[index], terminated[index]) == expected[1:3]
        ends += terminated
    assert ends.min() > 1


@pytest.mark.parametrize(
    ("actions", "given", "received"),
    [
        (spaces.Discrete(300, start=-1), 299, 298),
        (spaces.Box(np.array([[0.0, -8]]), np.array([[10.0, -4]]), dtype=float), [-1, 0.5], [[0, -5]]),
    ],
)
def test_standard_actions_reach_the_environment_in_its_own_terms(actions, given, received):
    batch = Task("Echo-v0", options=STANDARD | {"actions": actions}).make(1)
    batch.reset(seed=0)
    batch.step(np.array([given]))
    assert np.array_equal(batch.envs[0].unwrapped.action, received)


@pytest.mark.parametrize(
    ("seen", "shape", "dtype"),
    [
        (spaces.Discrete(5, start=3), (5,), np.uint8),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(3)]), (5,), np.uint8),
        (spaces.Box(0, 255, (128,), np.uint8), (128,), np.float32),
        (spaces.Box(-(10**6), 10**6, (2, 3), np.int64), (6,), np.float32),
        (spaces.Dict(a=spaces.Box(-1, 1, (2,), float), b=spaces.Discrete(2)), (4,), np.float32),
        (spaces.Box(0, 255, (21, 16), np.uint8), (21, 16, 3), np.uint8),
        (spaces.Box(0, 255, (21, 16, 3), np.uint8), (21, 16, 3), np.uint8),
    ],
)
def test_standard_observations_are_vectors_or_rgb_frames(seen, shape, dtype):
    batch = Task("Echo-v0", options=STANDARD | {"seen": seen}).make(2)
    observations, _ = batch.reset(seed=0)
    assert (observations.shape, observations.dtype) == ((2, *shape), dtype)
    flat = spaces.flatten(seen, batch.envs[1].unwrapped.shown)
    assert (observations[1].reshape(len(flat), -1) == flat[:, None].astype(dtype)).all()


def test_an_agent_written_elsewhere_gets_the_environments_own_spaces():
    env, plain = SingleSchedule(Task("FrozenLake-v1"), 10, 10), gym.make("FrozenLake-v1")
    assert (env.observation_space, env.action_space) == (plain.observation_space, plain.action_space)
    assert env.reset(seed=0)[0] == 0 and env.step(0)[0] in (0, 4)


@given(st.integers(16, 50), st.integers(16, 50), st.integers(1, 32))
def test_shrinking_keeps_frames_of_any_size_apart(height, width, size):
    frames = np.broadcast_to(np.array([0, 250, 30], np.uint8)[:, None, None, None], (3, height, width, 3))
    assert (shrink(frames, size, 3) == frames[:, :1, :1, :1]).all()


def test_a_repeated_action_loses_no_reward_and_stops_at_the_end():
    batch = Task("Echo-v0", options={"action_repeat": 2}).make(1)
    batch.reset(seed=0)
    steps = [batch.step(np.zeros(1, int)) for _ in range(2)]
    assert [(step[1][0], step[2][0], step[4]["last_reward"][0]) for step in steps] == [(2, False, 1), (1, True, 0.5)]


@pytest.mark.parametrize("id", ["Told-v0", "PassesOn", "Factory-v0"])
def test_an_environment_that_takes_phase_gets_the_changes(id):
    schedule, told = Schedule(Task(id), 4, 4), []
    schedule.reset(seed=0)
    while not schedule.finished:
        told.append(schedule.env.envs[0].unwrapped.told)
        truncated = schedule.step(np.zeros(1, int))[3]
        assert truncated[0] == (len(told) == 5)  # the first episode's three steps, a restart, and one more
    assert told == [(1, False)] * 5 + [(2, False)] * 6 and len(told) < schedule.max_observations
    assert Task(id).make(1, 2, evaluation=True).envs[0].unwrapped.told == (2, True)
    assert Schedule(Task("Echo-v0"), 4, 4).phases == 1


def test_only_an_environment_that_knows_its_optimum_gives_a_score():
    known, unknown = (evaluate(Task(id), 1, lambda seen: 0 * seen, 2, 0) for id in ("Told-v0", "Echo-v0"))
    assert known.score == 0.75 and unknown.score is None and unknown.metrics == {"eval/episodic_return": 3}


def test_an_evaluation_ends_even_if_no_episode_would():
    assert evaluate(Task("CliffWalking-v1"), 1, lambda seen: 0 * seen, 1, 0).returns == [-10_000]


def test_dm_controls_suite_is_there_by_name_and_seeded():
    starts = []
    for seed in (0, 0, 1):
        with closing(Task("dm_control/cartpole-balance-v0", options=STANDARD).make(1)) as batch:
            starts.append(batch.reset(seed=seed)[0].tolist())
    assert starts[0] == starts[1] != starts[2] and len(starts[0][0]) == 5


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Task("pong"), "pong"),
        (Task("CartPole-v9"), "v9"),
        (Task("not an id"), "Malformed"),
        (Task("no_such_module:Thing-v0"), "no_such_module"),
        (Task("minigrid:MiniGrid-Empty-5x5-v0"), "observations must be"),
        (Task("CartPole-v1", "loca1"), "takes no setup"),
        (Task("CartPole-v1", rewards=[(1, 2)]), "takes no rewards"),
        (Task("Echo-v0", options={"from_pixels": True}), "no rgb_array"),
        (Task("Echo-v0", options=STANDARD | {"actions": spaces.MultiDiscrete([2, 2])}), "actions must be"),
        (Task("Echo-v0", options=STANDARD | {"actions": spaces.Box(-np.inf, np.inf)}), "finite bounds"),
    ],
)
def test_what_cannot_be_run_gets_one_line_with_the_cause(task, cause):
    with pytest.raises(UserError, match=cause) as error:
        task.make(1)
    assert "\n" not in str(error.value)
