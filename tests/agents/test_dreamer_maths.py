import math
from functools import partial

import numpy as np
import pytest
import torch
from conftest import CPU
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import tensor

from algos import dreamer_pm_scimp as dreamer

SMOKE = dreamer.PRESETS["smoke"]


def test_lambda_returns_by_hand():
    # R2 = 3 + 0.5 × 30 = 18;  R1 = 2 + 0.5 × (0.75 × 20 + 0.25 × 18) = 11.75;  R0 = 1 + 0.5 × (7.5 + 0.25 × 11.75)
    returns = dreamer.lambda_returns(tensor([1.0, 2, 3]), tensor([10.0, 20, 30]), tensor([0.5] * 3), 0.25)
    assert returns.tolist() == [6.21875, 11.75, 18]
    returns = dreamer.lambda_returns(tensor([1.0, 2, 3]), tensor([10.0, 20, 30]), tensor([0.5, 0, 0.5]), 0.25)
    assert returns.tolist() == [1 + 0.5 * (7.5 + 0.25 * 2), 2, 18]  # the second action ends the episode


@given(st.integers(1, 8), st.floats(0, 1), st.floats(0, 1))
def test_a_lambda_return_is_the_weighted_mean_of_n_step_returns(horizon, discount, mix):
    rewards, values = np.random.default_rng(horizon).normal(size=(2, horizon))
    powers = discount ** np.arange(horizon)
    n_step = np.cumsum(powers * rewards) + discount * powers * values
    weights = mix ** np.arange(horizon) * np.append(np.full(horizon - 1, 1 - mix), 1)
    returns = dreamer.lambda_returns(tensor(rewards), tensor(values), torch.full((horizon,), discount), mix)
    assert returns[0] == pytest.approx(weights @ n_step)


def test_kl_by_hand_with_its_gradient_balanced_and_free_nats(monkeypatch):
    posterior = tensor([[0.5, 0.5]]).log().requires_grad_()
    prior = tensor([[0.25, 0.75]]).log().requires_grad_()
    free = dreamer.kl_loss(posterior, prior, 2)
    monkeypatch.setattr(dreamer, "FREE_NATS", 0)
    loss = dreamer.kl_loss(posterior, prior, 2)
    to_posterior, to_prior = torch.autograd.grad(loss, [posterior, prior])
    assert loss.item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    assert to_prior.flatten().tolist() == pytest.approx([0.8 * -0.25, 0.8 * 0.25])  # p − q
    assert to_posterior[0, 0].item() == pytest.approx(0.2 * 0.25 * math.log(3))  # q (log q/p − KL)
    assert free.item() == 1 and not any(g.any() for g in torch.autograd.grad(free, [posterior, prior]))


def test_kl_sums_over_latents_and_averages_over_steps():
    posterior, prior = torch.randn(2, 5, 3, 4, 6)
    expected = stats.entropy(posterior.softmax(-1), prior.softmax(-1), axis=-1).sum(-1).mean()
    loss = dreamer.kl_loss(posterior.flatten(2), prior.flatten(2), 6)
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_head_learns_only_from_its_own_steps():
    predicted = tensor([[1.0, 9], [9, 5], [9, 9]], requires_grad=True)
    gate = tensor([[0.5, 0.5], [0.75, 0.25], [0.9, 0.1]]).log()
    reward, entropy = dreamer.head_losses(predicted, gate, tensor([0.0, 2, 4]), tensor([0, 1, dreamer.UNASSIGNED]))
    assert reward.item() == (1 + 9) / 2 / 2
    assert entropy.item() == pytest.approx((math.log(2) + math.log(4)) / 2)
    assert torch.autograd.grad(reward, predicted)[0].tolist() == [[0.5, 0], [0, 1.5], [0, 0]]


def test_contrastive_loss_by_hand():
    # Points 0 and 1 are alike, at squared distance 1, and are 9 and 4 from point 3, which is like no other.
    loss = dreamer.contrastive_loss(
        tensor([[0.0], [1], [3]]), tensor([0, 0.1, 4]), 0.6, dreamer.Args(beta=10, negatives=2)
    )
    third = np.mean([(10 - 9 - 9) ** 2, (10 - 9 - 4) ** 2, (10 - 4 - 9) ** 2, (10 - 4 - 4) ** 2])  # each draw of two
    assert loss.item() == pytest.approx((1 + (10 - 18) ** 2 + 1 + (10 - 8) ** 2 + third) / 3)


@given(st.floats(-5, 5), st.floats(-8, 8))
def test_the_actors_distribution_is_scipys_truncated_normal(mean, std):
    torch.manual_seed(0)
    choice = dreamer.TruncatedNormal(tensor([mean, std]).expand(2000, 2))
    mode, scale = math.tanh(mean), 2 / (1 + math.exp(-std / 2)) + 0.1
    oracle, samples = stats.truncnorm((-1 - mode) / scale, (1 - mode) / scale, mode, scale), choice.sample()
    assert stats.kstest(samples[:, 0], oracle.cdf).pvalue > 0.001
    np.testing.assert_allclose(choice.log_prob(samples), oracle.logpdf(samples[:, 0]), atol=1e-4)
    assert choice.entropy()[0].item() == pytest.approx(oracle.entropy(), abs=1e-4)


def test_a_saturated_actor_stays_finite():
    output = torch.cartesian_prod(*[tensor([-1e4, 0, 1e4])] * 2).repeat(2000, 1).requires_grad_()
    choice = dreamer.TruncatedNormal(output)
    actions = choice.sample()
    total = (actions[:, 0] + choice.entropy() + choice.log_prob(actions.detach())).sum()
    assert actions.abs().max() <= 1 and total.isfinite() and torch.autograd.grad(total, output)[0].isfinite().all()


def test_latents_are_one_hot_samples_with_the_gradient_of_their_probabilities():
    probabilities = tensor([0.1, 0.2, 0.3, 0.4])
    logits = probabilities.log().repeat(20_000, 1).requires_grad_()
    sample = dreamer.RSSM(dreamer.Args(latents=1, classes=4), 2, 1).sample(logits)
    torch.testing.assert_close(sample, torch.eye(4)[sample.argmax(1)])
    torch.testing.assert_close(sample.mean(0), probabilities, atol=0.01, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(sample[0, 0], logits)[0][0], tensor([0.09, -0.02, -0.03, -0.04]))


def test_imagined_reward_is_the_heads_weighed_by_the_gate():
    model = dreamer.WorldModel(dreamer.Args(**SMOKE), (1, 16, 16), 2).requires_grad_(False)
    outputs = [*zip(model.reward_heads, [0.0, 2, 4, 100], strict=False), (model.gate, tensor([5, 2, 1, 9, 9, 9]).log())]
    for network, bias in outputs:
        network[-1].weight.zero_()
        network[-1].bias[:] = bias
    assert model.reward(torch.randn(model.state_size), 3).item() == pytest.approx((2 * 2 + 4) / 8)


class ShowsItsLastAction:
    """A world whose state is the last action."""

    def imagine(self, state, action):
        return action

    def continues(self, states):
        return torch.ones_like(states[..., 0])


def test_nothing_is_learned_from_beyond_a_termination():
    class Ended(ShowsItsLastAction):
        def continues(self, states):
            return (states[..., 0] > 1).float()  # only the start

    args = dreamer.Args(layers=1, horizon=3, reward_scale=1)
    behaviour = dreamer.Behaviour(args, 2, 2, CPU)
    torch.nn.init.zeros_(behaviour.critic[-1].weight), torch.nn.init.zeros_(behaviour.critic[-1].bias)
    losses = dreamer.behaviour_losses(Ended(), lambda s: 3 + 0 * s[..., 0], behaviour, torch.full((4, 2), 2.0), args)
    assert losses["critic"].item() == pytest.approx(3**2 / 2 / 3)  # one reward, in one step of three


@pytest.mark.parametrize("estimator", ["dynamics", "reinforce"])
def test_each_actor_gradient_is_the_slope_of_the_expected_reward(estimator):
    args = dreamer.Args(layers=1, horizon=1, discount=0, reward_scale=1, entropy_weight=0, actor_gradient=estimator)
    behaviour = dreamer.Behaviour(args, 2, 2, CPU)
    output = behaviour.actor[-1]
    output.weight.data.zero_()
    output.bias.data.zero_()
    losses = dreamer.behaviour_losses(
        ShowsItsLastAction(), lambda states: states[..., 0], behaviour, torch.zeros(50_000, 2), args
    )

    def expected_reward(mode):
        return stats.truncnorm((-1 - mode) / 1.1, (1 - mode) / 1.1, mode, 1.1).mean()

    slope = (expected_reward(1e-3) - expected_reward(-1e-3)) / 2e-3
    to_actor, to_critic = torch.autograd.grad(
        losses["actor"], [output.bias, behaviour.critic[-1].bias], allow_unused=True
    )
    assert to_actor.tolist() == pytest.approx([-slope, 0, 0, 0], abs=0.01) and to_critic is None
    assert torch.autograd.grad(losses["critic"], output.bias, allow_unused=True) == (None,)


def test_compiled_losses_have_no_graph_break_agree_with_eager_and_draw_fresh_noise():
    args = dreamer.Args(**SMOKE | {"actor_gradient": "dynamics", "horizon": 1, "predict_termination": True})
    model = dreamer.WorldModel(args, (1, 16, 16), 2)
    behaviour = dreamer.Behaviour(args, model.state_size, 2, CPU)
    frames = torch.randn(2, 3, args.channels, args.frame_size, args.frame_size)
    batch = dreamer.Batch(
        frames, torch.rand(2, 3, 2), torch.rand(2, 3), torch.rand(2, 3) < 0.5, torch.randint(-1, 3, (2, 3))
    )

    def both():
        losses, states = dreamer.model_losses(model, batch, 3, False, args)
        return losses["model"] + sum(
            dreamer.behaviour_losses(model.rssm, partial(model.reward, count=3), behaviour, states[0], args).values()
        )

    compiled, results = torch.compile(both, backend="aot_eager", fullgraph=True), []
    for function in (both, compiled):
        torch.manual_seed(0)
        loss = function()
        results.append(
            [
                loss,
                *torch.autograd.grad(
                    loss, [*model.parameters(), *behaviour.actor.parameters()], materialize_grads=True
                ),
            ]
        )
    torch.testing.assert_close(*results)
    assert compiled() != compiled()


def test_a_step_clips_each_networks_gradient_and_decays_its_weights_whatever_the_rate(monkeypatch):
    monkeypatch.setattr(dreamer, "WEIGHT_DECAY", 0.01)
    networks = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    first, second = (torch.nn.init.ones_(network.weight) for network in networks)
    optimisers = [dreamer.adam(network, 0.1) for network in networks]
    dreamer.descend((500 * first + 3 * second).sum(), *optimisers)
    means = [each.state[weight]["exp_avg"].item() for each, weight in zip(optimisers, (first, second), strict=True)]
    assert means == pytest.approx([0.1 * 100, 0.1 * 3]) and first.item() == pytest.approx(1 - 0.01 - 0.1)


def test_a_sequence_that_goes_blind_stays_so_and_its_states_ignore_those_frames():
    blind = dreamer.blind_steps(torch.zeros(12, 4000), 0.25)
    shares = blind.float().mean((1, 2))
    assert (blind[1:] >= blind[:-1]).all() and not shares[:3].any()
    assert shares[6:].tolist() == pytest.approx([0.25] * 6, abs=0.02)

    frames = torch.randn(3, 1, 1, 16, 16, requires_grad=True)
    model = dreamer.WorldModel(dreamer.Args(**dreamer.PRESETS["smoke"]), (1, 16, 16), 2)
    states, _ = model.observe(frames, torch.zeros(3, 1, 2), torch.tensor([False, True, True]).view(3, 1, 1))
    (gradient,) = torch.autograd.grad((states * torch.randn_like(states)).sum(), frames)
    assert gradient.flatten(1).any(1).tolist() == [True, False, False]
