"""LoFo. Its buffer and its loss are the same code in the three families, and PlaNet's replay is Dreamer's."""

from collections import Counter

import numpy as np
import pytest
import torch
from conftest import CAR, ROOM, frames_context, play, settings
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from algos import dreamer_lofo as lofo
from envs.experiment.loca import Transitions

ENVS, LENGTH = 3, 4


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 40), st.sampled_from([0.01, 0.15, 0.4]))
def test_the_buffer_forgets_what_brute_force_does(seed, capacity, chunk, radius):
    rng = np.random.default_rng(seed)
    points = rng.random((100, 3), np.float32)[rng.integers(100, size=300)]  # with repeats, as frames have
    expected = []
    for new, point in enumerate(points):
        near = [old for old in expected if np.linalg.norm(points[old] - point) <= radius]
        if len(near) >= capacity:
            expected.remove(near[0])
        expected.append(new)

    buffer = lofo.LocalBuffer(lofo.Args(embedding_size=3, local_radius=radius, local_capacity=capacity))
    for indices in np.split(np.arange(300), [0, *range(0, 300, chunk)]):
        buffer.add(indices, points[indices])
    assert buffer.remembered().tolist() == expected


def test_locality_loss_by_hand():
    # The successor is at squared distance 1, and the random states at 9 and 4.
    loss = lofo.locality_loss(tensor([[0.0]]), tensor([[1.0]]), tensor([[3.0], [-2]]), lofo.Args(beta=10, negatives=2))
    each_draw_of_two = torch.tensor([10 - 9 - 9, 10 - 9 - 4, 10 - 4 - 9, 10 - 4 - 4.0])
    assert loss.item() == pytest.approx(1 + each_draw_of_two.square().mean().item())


def test_dyna_q_forgets_the_zones_old_rewards_and_keeps_the_rest_of_the_room():
    def count(experiment):
        if experiment.evaluator.phase_ended:
            agent = experiment.agent
            stored.append(Counter(agent.replay.rows[agent.buffer.remembered()]["reward"].tolist()))

    stored = []
    play("dyna_q_lofo", f"--env {ROOM} --local-radius 1e-4 --local-capacity 30", count)
    before, *_, after = stored
    assert before[4] and before[2] and not after[4] and after[1] and after[2] == before[2]


def test_dyna_qs_embedding_puts_consecutive_states_close():
    agent = play("dyna_q_lofo", f"--env {CAR} --random-steps 5000", lambda run: run.loop == "learning").agent
    batch = agent.batch(agent.buffer.remembered())
    here, there = agent.embedding(batch.states), agent.embedding(batch.next_states)
    assert (here - there).norm(dim=1).median() < 0.2 * (here - here.roll(1, 0)).norm(dim=1).median()


# --------------------------------------------------------------------------------------------------------- Sequences


def filling(points, episode_length, **changes):
    """Gives an agent after each row of `points`, [row, env, 1]. A frame shows its own index."""
    args = settings(lofo, num_envs=ENVS, sequence_length=LENGTH, embedding_size=1, **changes)
    agent = lofo.Agent(args, frames_context(args, len(points) * ENVS))
    for row, places in enumerate(points):
        indices, start = row * ENVS + np.arange(ENVS), row % episode_length == 0
        agent.replay.add(Transitions(None, 0, 0, (1 + indices % 255)[:, None, None, None], None, np.full(ENVS, start)))
        if not start:
            agent.buffer.add(indices, places)
        yield agent


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(LENGTH, 30), st.integers(1, 20))
def test_no_frame_that_a_sequence_needs_is_ever_overwritten(seed, capacity, episode_length, release_every):
    rng = np.random.default_rng(seed)
    for row, agent in enumerate(filling(rng.random((80, ENVS, 1)), episode_length, local_capacity=capacity)):
        replay, remembered = agent.replay, agent.buffer.remembered()
        if row >= LENGTH:
            sequences = replay.starting_at(remembered)
            np.testing.assert_array_equal(replay.frames[replay.slots[sequences]][..., 0, 0, 0], 1 + sequences % 255)
            assert (np.diff(replay.times[sequences], axis=0) == (replay.times[sequences[1:]] > 0)).all()
            assert set(replay.sample(remembered, rng)[0]) <= set(sequences[0])
            if row % release_every == 0:
                replay.release_all_but(remembered)


def test_memory_stops_growing_once_the_space_is_covered_and_an_unvisited_place_is_kept():
    points = np.random.default_rng(0).random((3000, ENVS, 1))
    points[1, 0] = 9
    for row, agent in enumerate(filling(points, 50, local_radius=0.05, local_capacity=2)):
        if row and row % 50 == 0:
            agent.replay.release_all_but(agent.buffer.remembered())
    assert not agent.replay.frames[400:].any() and agent.buffer.remembered()[0] == ENVS


def test_episode_negatives_are_early_frames_of_the_anchors_own_episode():
    *_, agent = filling(np.zeros((23, ENVS, 1)), 10, embedding_steps=5, embedding_updates=1, episode_negatives=3)
    frames, asked = agent.frames, []
    agent.frames = lambda indices: asked.append(indices) or frames(indices)
    agent.learn_locality()
    rows, env = np.divmod(asked[1].reshape(64, 3), ENVS)
    anchor_rows, anchor_env = np.divmod(asked[0][64:128, None], ENVS)
    assert (env == anchor_env).all() and (rows // 10 == anchor_rows // 10).all()
    assert set(rows.flat) == {1, 2, 3, 4, 5, 11, 12, 13, 14, 15, 21, 22}  # the last episode has only two steps
