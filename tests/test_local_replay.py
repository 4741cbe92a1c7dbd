"""LoFo on sequences. PlaNet's is the same code."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from algos import dreamer_lofo as lofo

ENVS, LENGTH = 3, 4


def fill(points, episode_length, **changes):
    """A replay whose steps are at `points`, [row, env, 1]. A reward is its step's id. Also returns `held` by row."""
    args = lofo.Args(num_envs=ENVS, sequence_length=LENGTH, frame_size=16, embedding_size=1, **changes)
    replay, held = lofo.LocalReplay(args, len(points), 2, np.zeros), []
    for row, places in enumerate(points):
        ids = row * ENVS + np.arange(ENVS)
        replay.add((ids % 256)[:, None, None, None], ids[:, None], ids, first := row % episode_length == 0)
        if not first:
            replay.remember(np.r_[replay.newest], places)
            replay.drop_unneeded()
        held.append(replay.held)
    return replay, held


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(LENGTH, 30))
def test_it_forgets_what_the_plain_rule_does_and_sequences_stay_whole(seed, capacity, episode_length):
    rng = np.random.default_rng(seed)
    points = rng.random((120, ENVS, 1)).astype(np.float32)
    replay, _ = fill(points, episode_length, local_radius=0.1, local_capacity=capacity)
    expected, flat = [], points.ravel()
    for step in np.flatnonzero(np.arange(flat.size) // ENVS % episode_length):
        near = [other for other in expected if abs(flat[other] - flat[step]) <= 0.1]
        if len(near) >= capacity:
            expected.remove(near[0])
        expected.append(step)
    assert replay.ids[np.flatnonzero(replay.labels[: replay.held] == 0)].tolist() == expected

    steps = replay.sample(50, rng)
    ids = replay.rewards[steps]
    assert (np.diff(ids, axis=0) == ENVS).all()
    assert (ids // ENVS // episode_length == ids[0] // ENVS // episode_length).all()
    np.testing.assert_array_equal(replay.frames[steps][..., 0, 0, 0], ids % 256)
    np.testing.assert_array_equal(replay.actions[steps][..., 0], ids)
    np.testing.assert_array_equal(replay.labels[steps] == 0, np.isin(ids, expected))
    assert np.isin(ids, expected).any(0).all()


def test_memory_stops_growing_once_the_space_is_covered_and_an_unvisited_place_is_kept():
    points = np.random.default_rng(0).random((3000, ENVS, 1))
    points[1, 0] = 9
    replay, held = fill(points, 50, local_radius=0.05, local_capacity=2)
    assert max(held[1500:]) <= 1.2 * max(held[:1500]) < 300
    assert not replay.frames[max(held) + ENVS :].any()
    assert replay.ids[:2].tolist() == [0, ENVS] and replay.labels[1] == 0  # with its episode's first frame


def test_locality_loss_by_hand():
    # The successor is at squared distance 1, and the random states at 9 and 4.
    loss = lofo.locality_loss(tensor([[0.0]]), tensor([[1.0]]), tensor([[3.0], [-2]]), lofo.Args(beta=10, negatives=2))
    each_draw_of_two = torch.tensor([10 - 9 - 9, 10 - 9 - 4, 10 - 4 - 9, 10 - 4 - 4.0])
    assert loss.item() == pytest.approx(1 + each_draw_of_two.square().mean().item())


def test_episode_negatives_are_early_steps_of_the_anchors_own_episode():
    sizes = dict(num_envs=ENVS, embedding_steps=5, embedding_updates=1, episode_negatives=3)
    agent = lofo.LoFoAgent(lofo.Args(**lofo.PRESETS["smoke"] | sizes), 2, 23, torch.device("cpu"))
    for row in range(23):  # the last episode has only two steps
        agent.replay.add(0, 0, 0, first=row % 10 == 0)
    embed, asked = agent.embed, []
    agent.embed = lambda steps: asked.append(steps) or embed(steps)
    agent.learn_locality()
    rows, env = np.divmod(asked[1].reshape(64, 3), ENVS)
    anchor_rows, anchor_env = np.divmod(asked[0][64:128, None], ENVS)
    assert (env == anchor_env).all() and (rows // 10 == anchor_rows // 10).all()
    assert set(rows.flat) == {1, 2, 3, 4, 5, 11, 12, 13, 14, 15, 21, 22}
