import math

import numpy as np
import pytest
import torch
from conftest import frames_context, settings
from torch import tensor

from algos import planet_reg as planet


class PointMass:
    """A hand-made model. The state is a position, and an action is added to it."""

    def imagine(self, state, action, noise):
        return state + action

    def continues(self, states):
        return (states[:, 0] < 100).float()  # the episode ends there


def test_a_plan_earns_nothing_after_a_termination():
    plans, args = tensor([60.0, 60, 60]).view(3, 1, 1, 1), planet.Args(action_cost=0)
    assert planet.imagined_returns(PointMass(), lambda s: s[:, 0], torch.zeros(1, 1), plans, 5, args) == 60 + 120


def search(reward, starts, **changes):
    args = planet.Args(**planet.PRESETS["paper"] | changes)

    def returns(tail_steps, plans):
        return planet.imagined_returns(PointMass(), reward, starts, plans, tail_steps, args)

    return planet.next_plans(returns, torch.zeros(args.horizon, *starts.shape), 0, args)


def test_cem_finds_each_environments_known_optimum():
    # The best way to the origin is at full speed, and then to stay.
    plan = search(lambda states: -states.abs().sum(-1), tensor([[2.5], [-0.25]]), horizon=4, iterations=20)
    torch.testing.assert_close(plan[..., 0].T, tensor([[-1, -1, -0.5, 0], [0.25, 0, 0, 0]]), atol=0.02, rtol=0)


@pytest.mark.parametrize(("tail_steps", "goal"), [(0, 0), (5, 3)])
def test_the_tail_lets_a_short_plan_leave_a_small_reward_for_a_large_one(tail_steps, goal):
    def reward(states):  # staying earns 2 + 2 + 2, and leaving 0 + 0 + 4
        return 2.0 * (states[:, 0].abs() < 0.3) + 4.0 * (states[:, 0] > 2.2)

    plan = search(reward, tensor([[0.0]]), horizon=3, tail_steps=tail_steps, elites=10)
    assert plan.sum().item() == pytest.approx(goal, abs=0.8)


def test_imagined_returns_by_hand():
    plans = tensor([[1.0, -1], [0.5, 0]]).view(2, 1, 2, 1)  # from 10, one reaches 11 and 11.5, the other 9 and 9
    args = planet.Args(action_cost=2)
    returns = planet.imagined_returns(PointMass(), lambda s: s[:, 0], tensor([[10.0]]), plans, 2, args)
    assert returns.tolist() == [[11 + 3 * 11.5 - 2 * 1.25, 9 + 3 * 9 - 2 * 1]]


def test_after_the_searches_a_plan_moves_on_by_one_action_and_has_no_tail():
    def returns(tail_steps, plans):
        assert tail_steps == 0
        return torch.zeros(plans.shape[1:3])

    last = tensor([0.1, 0.5, -0.9]).view(3, 1, 1)
    args = planet.Args(horizon=3, later_horizon=2, searches=1, refine_deviation=1e-4)
    for time, expected in [(2, [0.5, -0.9, 0]), (3, [0.5, -0.9])]:
        assert planet.next_plans(returns, last, time, args).flatten().tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("time", "remembers"), [(3, True), (4, False), (5, True)])
def test_the_memory_restarts(time, remembers):
    args, found = settings(planet, memory_length=4), []
    agent = planet.Agent(args, frames_context(args))
    for states in (agent.states, agent.states + 1):
        torch.manual_seed(0)
        found.append(agent.decide(states, agent.plans, time, agent.plans[0], torch.zeros(len(states), 1, 16, 16))[0])
    assert torch.equal(*found) != remembers


def test_kl_is_the_closed_form_with_free_nats_for_each_step():
    posterior, prior = torch.randn(2, 5, 7, 6)
    q, p = (each[..., 3:].exp().log1p() + 0.1 for each in (posterior, prior))  # the deviations
    exact = ((p / q).log() + (q**2 + (posterior - prior)[..., :3] ** 2) / (2 * p**2) - 0.5).sum(-1)
    assert exact.min() < 3 < exact.max()
    torch.testing.assert_close(planet.kl_loss(posterior, prior, 3), exact.clamp(min=3).mean())


def test_latents_have_the_stated_mean_and_deviation():
    sample = planet.RSSM(planet.Args(latents=1), 2, 1).sample(tensor([3.0, 0]).expand(20_000, 2))
    assert [sample.mean(), sample.std()] == pytest.approx([3, math.log(2) + 0.1], abs=0.02)


def test_five_bit_frames_are_uniform_within_their_bin():
    args = settings(planet, "paper")
    pixels = planet.Agent(args, frames_context(args)).pixels
    seen = pixels(np.full((1, 3, 64, 64), 21, np.uint8)) * 255 + 127.5
    assert [seen.min(), seen.mean(), seen.max()] == pytest.approx([16, 20, 24], abs=0.1)


def test_a_masked_reward_is_not_learned_from():
    args = planet.Args(**planet.PRESETS["smoke"])
    model = planet.WorldModel(args, (1, 16, 16), 2).requires_grad_(False)
    model.reward_head[-1].weight.zero_()
    model.reward_head[-1].bias.fill_(1)
    batch = planet.Batch(
        torch.zeros(3, 1, 1, 16, 16),
        torch.zeros(3, 1, 2),
        tensor([[9.0], [2], [4]]),
        torch.zeros(3, 1),
        tensor([[False], [True], [True]]),
    )
    assert planet.model_losses(model, batch, args)["reward"] == (1 + 9) / 2 / 2


def test_the_written_out_gru_is_torchs():
    rssm, state, action = (
        planet.RSSM(planet.Args(recurrent_size=5, latents=3), 2, 1),
        torch.randn(4, 8),
        torch.randn(4, 2),
    )
    expected = rssm.gru(rssm.inputs(torch.cat([state[:, 5:], action], 1)), state[:, :5])
    torch.testing.assert_close(rssm.recur(state, action), expected)
