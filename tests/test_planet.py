import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import tensor
from torch.distributions import Normal, kl_divergence

from algos import planet_pm_scimp, planet_reg
from algos import planet_reg as planet


class PointMass:
    """A hand-made model. The state is a position, and an action is added to it."""

    def imagine(self, state, action, noise):
        return state + action


def search(reward, starts, **changes):
    args = planet.Args(**planet.PRESETS["paper"] | changes)
    returns = partial(planet.imagined_returns, PointMass(), reward, starts, args=args)
    return planet.next_plan(returns, torch.zeros(args.horizon, *starts.shape), 0, args)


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
    def returns(plans, tail_steps):
        assert tail_steps == 0
        return torch.zeros(plans.shape[1:3])

    plan = planet.next_plan(returns, tensor([0.1, 0.5, -0.9]).view(3, 1, 1), 1, planet.Args(refine_deviation=1e-4))
    assert plan.flatten().tolist() == pytest.approx([0.5, -0.9, 0], abs=1e-3)


def test_kl_is_torchs_with_free_nats_for_each_step():
    posterior, prior = torch.randn(2, 5, 7, 6)
    exact = kl_divergence(*(Normal(*planet.gaussian(each)) for each in (posterior, prior))).sum(-1)
    assert exact.min() < 3 < exact.max()
    torch.testing.assert_close(planet.kl_loss(posterior, prior, planet.Args(free_nats=3)), exact.clamp(min=3).mean())


def test_latents_have_the_stated_mean_and_deviation():
    sample = planet.RSSM(planet.Args(latents=1), 2, 1).sample(tensor([3.0, 0]).expand(20_000, 2))
    assert [sample.mean(), sample.std()] == pytest.approx([3, math.log(2) + 0.1], abs=0.02)


def test_five_bit_frames_are_uniform_within_their_bin():
    pixels = planet.Pixels(planet.Args(**planet.PRESETS["paper"]))
    seen = pixels(np.full((1, 3, 64, 64), 21, np.uint8)) * 255 + 127.5
    assert [seen.min(), seen.mean(), seen.max()] == pytest.approx([16, 20, 24], abs=0.1)


def test_a_masked_reward_is_not_learned_from():
    args = planet.Args(**planet.PRESETS["smoke"])
    model = planet.WorldModel(args, 2).requires_grad_(False)
    model.reward_head[-1].weight.zero_()
    model.reward_head[-1].bias.fill_(1)
    batch = planet.Batch(
        torch.zeros(3, 1, 1, 16, 16), torch.zeros(3, 1, 2), tensor([[9.0], [2], [4]]), tensor([[-1], [0], [0]])
    )
    assert planet.world_model_loss(model, batch, args)[1]["reward"] == (1 + 9) / 2 / 2


@pytest.mark.parametrize("script", [planet_reg, planet_pm_scimp], ids=lambda script: script.__name__)
def test_planet_has_no_actor_and_no_critic(script):
    agent_class = getattr(script, "ScImpAgent", None) or script.RegularAgent
    agent = agent_class(script.Args(**script.PRESETS["paper"]), 2, 0, torch.device("cpu"))
    assert {name.partition(".")[0] for name, _ in agent.named_parameters()} <= {"model", "partition"}
    assert agent.model.state_size == 230


def test_the_written_out_gru_is_torchs():
    rssm, state, action = (
        planet.RSSM(planet.Args(recurrent_size=5, latents=3), 2, 1),
        torch.randn(4, 8),
        torch.randn(4, 2),
    )
    expected = rssm.gru(rssm.inputs(torch.cat([state[:, 5:], action], 1)), state[:, :5])
    torch.testing.assert_close(rssm.remember(state, action), expected)
