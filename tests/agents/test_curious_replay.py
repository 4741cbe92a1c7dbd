"""Curious Replay's priorities. The rest of its script is REG's."""

import numpy as np
import torch
from conftest import ARM, frames_context, play, settings

from algos import dreamer_curious_replay as curious
from algos import dreamer_reg
from envs.experiment.loca import Transitions


def filled(**changes):
    """Two environments, with 100 frames each of one episode."""
    args = settings(curious, num_envs=2, **changes)
    replay, frames = curious.Replay(args, frames_context(args, 200)), np.zeros((2, 1, 16, 16), np.uint8)
    for time in range(100):
        replay.add(Transitions(frames, np.zeros((2, 2)), np.zeros(2), frames, np.zeros(2, bool), np.full(2, time == 0)))
    return replay


def test_priorities_match_numbers_worked_by_hand():
    replay = filled(count_weight=100, count_decay=0.5, loss_exponent=0.5)
    replay.prioritise(np.array([3, 4]), np.array([5.0, 8.99]))
    np.testing.assert_allclose(replay.priorities[2:5], [1e5, 50 + 0.1, 50 + 2], rtol=1e-6)
    replay.prioritise(np.array([4]), np.array([13.99]))  # the lowest loss is still 5
    np.testing.assert_allclose(replay.priorities[2:5], [1e5, 50 + 0.1, 25 + 3], rtol=1e-6)


def test_draws_are_in_proportion_to_the_weights():
    drawn = curious.draw(np.array([1, 0, 3, 6], np.float32), 20_000, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, [0.1, 0, 0.3, 0.6], atol=0.01)


def test_every_sequence_holds_a_step_of_high_priority():
    replay = filled(batch_size=20, opening_share=0.5)
    replay.priorities[:] = 1e-9
    replay.priorities[[21, 150]] = 1, 1e5
    indices = replay.sample(np.random.default_rng(0))
    assert (indices[:, :10] == 21).any(0).all() and (indices[:, 10:] == 150).any(0).all()


def test_the_loss_is_regs_and_the_steps_losses_add_up_to_it():
    agent = play("dreamer_curious_replay", f"--env {ARM}", lambda run: run.record["updates"] >= 3).agent
    args, replay = agent.args, agent.replay
    assert 0 < np.count_nonzero(replay.visits[:]) == np.count_nonzero(replay.priorities[: replay.size] < 1e5)

    frames, actions, rewards = torch.randn(4, 3, 1, 16, 16), torch.randn(4, 3, 2), torch.randn(4, 3)
    batch, found = curious.Batch(frames, actions, rewards, rewards > 9, rewards < 9), []
    for script in (dreamer_reg, curious):
        torch.manual_seed(0)
        found.append(script.model_losses(agent.model, batch, args))
    (expected, _), (losses, _, steps) = found
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(steps.mean(), losses["model"] - losses["kl"])
