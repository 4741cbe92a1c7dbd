"""Shared code is tested through one sibling; test_layout.py holds the others to the same code."""

import copy
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CAR, CPU, ROOM, play, settings
from torch import tensor

from algos import dyna_q_pm_scimp as scimp
from algos import dyna_q_reg as reg
from envs.domains import minigrid_room
from envs.experiment.loca import Context, shrink

PARTIAL = ["dyna_q_pm_scimp", "dyna_q_pm_simimp"]
VECTORS = Context((2,), 3, CPU, 150, np.random.default_rng(0))


def alarms(experiment):
    return len(experiment.record["summary"].get("alarm_steps", []))


def cluster_rewards(agent):
    return (agent.partition.rewards * agent.reward_unit).tolist()


# ------------------------------------------------------------------------------------------------------------ Replay


def test_stored_transitions_are_real_ones_and_each_frame_is_kept_once():
    experiment = play("dyna_q_reg", f"--env {ROOM}")
    agent, (frames, successors) = experiment.agent, minigrid_room.tables()
    true_index = {frame.tobytes(): index for index, frame in enumerate(shrink(frames, 20, 1))}
    index, rows = np.array([true_index[frame] for frame in agent.codec.codes]), agent.replay.rows[: agent.replay.size]
    assert len(rows) == experiment.schedule.global_step and len(index) <= 256
    np.testing.assert_array_equal(successors[index[rows["state"]], rows["action"]], index[rows["next_state"]])
    np.testing.assert_array_equal(rows["terminated"], minigrid_room.TERMINAL[index[rows["next_state"]]])
    assert not minigrid_room.TERMINAL[index[rows["state"]]].any()
    assert 1_800_000 * rows.itemsize < 0.03e9


def replay_of(script, terminated):
    replay = script.Replay(np.int32, VECTORS)
    replay.add(*np.zeros((4, len(terminated))), terminated)
    return replay


@pytest.mark.parametrize(("balance", "share"), [(0, 0.1), (0.5, 0.3), (1, 0.5)])
def test_balance_moves_a_batch_from_uniform_to_equal_shares(balance, share):
    replay, labels = replay_of(scimp, np.zeros(150, bool)), np.repeat([0, scimp.UNASSIGNED, 2], [90, 50, 10])
    replay.assign(labels)
    indices = replay.sample(10_000, balance, np.random.default_rng(0))
    assert set(indices) == set(np.flatnonzero(labels >= 0))
    assert (labels[indices[:5000]] == 2).mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("balance", "share"), [(reg.Args.model_balance, 0.1), (0.5, 0.25 + 0.75 * 0.1)])
def test_reg_draws_uniformly_unless_it_is_asked_for_even_sampling(balance, share):
    indices = replay_of(reg, np.arange(150) < 15).sample(10_000, balance, np.random.default_rng(0))
    assert len(set(indices)) == 150 and (indices[:5000] < 15).mean() == pytest.approx(share, abs=0.02)


# ------------------------------------------------------------------------------------------------ Losses and planning


def test_lambda_targets_by_hand():
    # One rollout with rewards 0, 0, 2 and γ = 0.5, λ = 0.5, which ends at its third step and starts again.
    one_step = tensor([[1.0, 0.5], [3, 0.25], [2, 0], [7, 8]])[:, None]
    taken, going_on, onward = tensor([0, 1, 0, 1]), tensor([True, True, False, True]), tensor([2, 0.5, 9, 16])
    targets = reg.lambda_targets(one_step, taken[:, None], going_on[:, None], onward[:, None], decay=0.25)
    second = 0.5 * (0.5 * 0.5 + 0.5 * 2)
    first = 0.5 * (0.5 * 2 + 0.5 * second)
    assert targets[:, 0].tolist() == [[first, first - 0.5], [second + 2.75, second], [2, 0], [7, 8]]


def test_q_losses_by_hand_and_in_the_paper_preset_the_squared_error():
    args, outputs = reg.Args(advantage_scale=10, advantage_weight=0.3), tensor([[1.0, 2, 3]])
    assert reg.scale_advantages(outputs, 0.1)[0].tolist() == pytest.approx([1.9, 2, 2.1])
    losses = reg.q_losses(torch.nn.Identity(), outputs, tensor([[3.7, 4, 4.3]]), args)  # scaled: 1, 4, 7
    assert [loss.item() for loss in losses.values()] == pytest.approx([4, 0.3 * (1.5 + 0 + 1.5) / 3])
    outputs, targets = torch.rand(2, 9, 3) / 2
    losses = reg.q_losses(torch.nn.Identity(), outputs, targets, settings(reg, "paper"))
    assert sum(losses.values()).item() == pytest.approx((outputs - targets).square().mean().item())


def test_model_losses_by_hand():
    model = SimpleNamespace(
        transition=lambda states, actions: tensor([[[0.5, 3.0]]]),
        termination=lambda states, actions: tensor([[[math.log(3)]]]),
        reward=lambda states, conditions: 5 * conditions[..., -1:],  # it is told that the episode ends
    )
    batch = reg.Batch(tensor([[1.0, 1]]), torch.ones(1, 1, 3), tensor([2.0]), tensor([[1.0, 3]]), tensor([1.0]))
    states = reg.Codec(reg.Args(), VECTORS)
    states.change_scale = tensor([1.0, 2])  # so the target is 0 and 1
    losses = reg.model_losses(model, states, batch)
    assert [loss.item() for loss in losses.values()] == pytest.approx([9, 0.125 + 1.5, -math.log(0.75)])
    states.snap, states.frames = True, tensor([[1.0, 3], [0, 1]])  # at squared distances 0.25 and 4.25
    assert reg.model_losses(model, states, batch)["transition"].item() == pytest.approx(math.log1p(math.exp(-4)), 1e-3)


def test_planning_on_a_known_chain_finds_its_optimal_values():
    def predict(states):  # five cells; the actions go left, stay and go right, and leaving on the right pays 2
        cell = states.argmax(1, keepdim=True) + tensor([-1, 0, 1])
        return torch.eye(5)[cell.clamp(0, 4)], 2.0 * (cell == 5) + 0.2, (cell == 5).float()

    sizes = dict(rollout_length=3, planning_starts=32, planning_batch_size=16)
    agent = reg.Agent(
        reg.Args(discount=0.8, input_gain=1, average_rate=0.2, q_lr=1e-3, **sizes),
        Context((5,), 3, CPU, 5, np.random.default_rng(0)),
    )
    agent.predict = predict
    agent.replay.add(np.eye(5), np.zeros(5), np.eye(5), np.zeros(5), np.zeros(5, bool))
    for _ in range(60):
        agent.plan()
    best = 2.2 * 0.8 ** torch.arange(4, -1, -1)  # the 0.2 elsewhere is under the reward floor
    expected = torch.stack([0.8 * best[[0, 0, 1, 2, 3]], 0.8 * best, best], 1)
    torch.testing.assert_close(reg.scale_advantages(agent.q.average(torch.eye(5)), 0.1), expected, atol=0.03, rtol=0)


def test_a_transition_trains_its_own_head_and_no_other():
    model, (states, next_states), ones = scimp.Model(scimp.Args(), 2, 3), torch.randn(2, 4, 2), torch.ones(4)
    batch = scimp.Batch(states, torch.eye(3)[[0, 1, 2, 0], None], ones, next_states, ones, tensor([0, 2, 2, 0]))
    sum(scimp.model_losses(model, scimp.Codec(scimp.Args(), VECTORS), batch, False).values()).backward()
    assert [bool(head.weight.grad.any()) for head in model.reward_heads] == [True, False, True, False, False, False]


# ---------------------------------------------------------------------------------------------------- Partial models

NO_LEARNING = "--preset quick --phase1-steps 1e6 --train-every 1e9 --pretrain-rounds 0 --epsilon 1"
NO_LEARNING += " --refit-rounds 0 --burst-rounds 0"


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_discovery_finds_four_models_with_a_third_rewarding_region(setup):
    def third_region(new, experiment):
        inside = new.next_observations[:, 0] <= -1.2
        new.rewards[inside] += 6
        new.terminated[inside] = True

    flags = f"{NO_LEARNING} --setup {setup} --random-steps 250000"
    agent = play(PARTIAL[0], flags, lambda run: run.loop == "learning", third_region).agent
    assert cluster_rewards(agent) == pytest.approx([0, 2, 4, 6], abs=0.35)


def test_with_no_reward_the_agent_says_so_and_carries_on(capsys):
    def only_noise(new, experiment):
        new.rewards[:] = rng.normal(0, 0.5, len(new.rewards))

    rng = np.random.default_rng(0)
    experiment = play(PARTIAL[1], f"--env {ROOM}", edit=only_noise)
    assert experiment.record["summary"] == {"partial_models": 1, "alarm_steps": []}
    assert "carrying on with one model" in capsys.readouterr().out


def test_under_noise_each_of_two_changes_is_caught_within_20_visits_and_ids_are_kept():
    def change(new, experiment):
        if experiment.loop == "learning" and experiment.done > 5000:
            shifts[alarms(experiment)] = [-3, 3][alarms(experiment)]
        reached = minigrid_room.IN_TARGET[experiment.schedule.env.index]
        new.rewards[:] += reached @ shifts
        if experiment.loop == "learning":
            visits.update((reached & (np.arange(2) == alarms(experiment)) & (shifts != 0)).nonzero()[1].tolist())

    def discovered_thrice(experiment):
        if experiment.loop == "learning" and experiment.done == 0:
            found.append((experiment.agent.changed, cluster_rewards(experiment.agent)))
        return len(found) == 3

    shifts, visits, found = np.zeros(2), Counter(), []
    play(
        PARTIAL[0],
        f"{NO_LEARNING} --env {ROOM} --setup loca1 --alarm-random-steps 20000 --width 32",
        discovered_thrice,
        change,
    )
    expected = [(None, [0, 2, 4]), (2, [0, 2, 1]), (1, [0, 5, 1])]
    assert found == [(changed, pytest.approx(rewards, abs=0.25)) for changed, rewards in expected]
    assert 12 <= visits[0] <= 20 and 12 <= visits[1] <= 20


@pytest.mark.parametrize("name", PARTIAL)
def test_regions_with_one_reward_stay_apart_and_a_later_change_finds_its_model(name):
    flags = f"--env {ROOM} --rewards 4,2 2,2 2,6 0,6 --later-starts anywhere --phase2-steps 15000 --train-every 1e9"
    experiment = play(name, f"{flags} --epsilon 1 --alarm-random-steps 0")
    agent = experiment.agent
    assert alarms(experiment) == 3 and cluster_rewards(agent) == [0, 6, 0]
    for members, terminated, reward in zip(agent.replay.lists, [False, True, True], [0, 6, 0], strict=False):
        assert set(agent.replay.rows[np.array(members)][["terminated", "reward"]].tolist()) == {(terminated, reward)}


def test_with_detection_off_the_new_rewards_are_still_learned_from():
    agent = play(PARTIAL[0], f"--env {ROOM} --alarm-threshold 1e15").agent
    assert agent.changed is None and sum(map(len, agent.replay.lists)) == agent.replay.size
    assert set(agent.replay.rows[np.array(agent.replay.lists[2])]["reward"]) == {4, 1}


@pytest.mark.parametrize(("name", "learning"), [(PARTIAL[0], "0.reward_heads.2."), (PARTIAL[1], "2.")])
def test_after_an_alarm_only_one_partial_model_changes(name, learning):
    def networks(agent):
        learners = [*agent.models, agent.gate] if hasattr(agent, "gate") else [agent.model]
        return torch.nn.ModuleList(learner.network for learner in learners).state_dict()

    def keep_a_copy(experiment):
        if experiment.agent.changed is not None and not before:
            before.update(copy.deepcopy(networks(experiment.agent)))

    before = {}
    agent = play(name, f"--env {ROOM}", keep_a_copy).agent
    assert set(agent.replay.rows[agent.replay.sample(2000, 1, agent.rng)]["reward"]) == {0, 1, 2} and cluster_rewards(
        agent
    ) == [0, 2, 1]
    moved = {name for name, weight in networks(agent).items() if not weight.equal(before[name])}
    assert moved == {name for name in before if name.startswith(learning)}


@pytest.mark.parametrize("env", [CAR, ROOM])
@pytest.mark.parametrize("name", ["dyna_q_reg", "dyna_q_lofo", *PARTIAL])
def test_the_paper_preset_builds_acts_and_updates(name, env):
    def keep_a_copy(experiment):
        before.setdefault("q", copy.deepcopy(experiment.agent.q.network.state_dict()))

    flags = f"--preset paper --env {env} --threads 1 --random-steps 100 --phase1-steps 102 --phase2-steps 0"
    flags += " --batch-size 4 --planning-starts 4 --planning-batch-size 4"
    flags += " --embedding-updates 1" * (name != "dyna_q_reg")
    before = {}
    agent = play(name, flags, keep_a_copy).agent
    assert agent.planning_rounds == 2
    assert not any(value.equal(before["q"][name]) for name, value in agent.q.average.module.state_dict().items())
