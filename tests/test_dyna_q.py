"""Shared code is tested through one sibling; test_layout.py holds the others to the same code."""

import copy
import dataclasses
import math
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import CAR, ROOM
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import envs
from algos import dyna_q_lofo as lofo
from algos import dyna_q_pm_scimp as scimp
from algos import dyna_q_pm_simimp as simimp
from algos import dyna_q_reg as reg
from envs import minigrid_room

AGENTS = {reg: reg.RegularAgent, lofo: lofo.LoFoAgent, simimp: simimp.SimImpAgent, scimp: scimp.ScImpAgent}


def settings(script, env=ROOM, preset="smoke", **changes):
    return script.Args(**script.PRESETS.get(preset, {}) | script.PRESETS.get(f"{preset} {env}", {}) | changes, env=env)


def start(script, args):
    torch.manual_seed(args.seed)
    schedule = envs.Schedule(envs.Task(args.env, args.setup), args.phase1_steps, args.phase2_steps, args.num_envs)
    agent = AGENTS[script](args, schedule.single_observation_space.shape, torch.device("cpu"))
    agent.episodes.begin(agent.states.encode(schedule.reset(seed=args.seed)[0]))
    return agent, schedule


def play(agent, schedule, until, edit=lambda steps: None):
    """Train until a condition holds. `edit` may change the steps on their way to the agent. Returns the alarms."""
    alarms = []
    while not until():
        assert not schedule.finished
        if agent.update_due:
            agent.update()
            continue
        actions = agent.act()
        observations, *outcome, _ = schedule.step(actions)
        edit(steps := agent.episodes.advance(actions, agent.states.encode(observations), *outcome))
        if agent.observe(steps):
            alarms.append(agent.status.changed)
    return alarms


# ------------------------------------------------------------------------------------------------------------ Replay


def test_stored_steps_are_real_transitions_and_each_frame_is_kept_once():
    agent, schedule = start(reg, settings(reg))
    play(agent, schedule, lambda: schedule.finished)
    frames, successors = minigrid_room.tables()
    true_index = {frame.tobytes(): index for index, frame in enumerate(frames)}
    index, steps = np.array([true_index[frame] for frame in agent.states.numbers]), agent.replay.steps.rows
    assert len(steps) == schedule.global_step and len(index) <= 256
    np.testing.assert_array_equal(successors[index[steps["state"]], steps["action"]], index[steps["next"]])
    np.testing.assert_array_equal(steps["terminated"], minigrid_room.TERMINAL[index[steps["next"]]])
    assert not minigrid_room.TERMINAL[index[steps["state"]]].any()
    assert 1_800_000 * steps.itemsize < 0.03e9


@given(st.lists(st.integers(0, 40), max_size=8))
def test_a_growing_array_keeps_its_rows_through_a_checkpoint(sizes):
    array, expected = reg.Growing([("a", np.int8), ("b", np.float32, (2,))]), []
    for size in sizes:
        rows = np.zeros(size, array.rows.dtype)
        rows["a"] = np.arange(size)
        array.extend(rows)
        expected += range(size)
        saved, array = array.state_dict(), reg.Growing(rows.dtype)
        array.load_state_dict(saved)
    assert array.rows["a"].tolist() == expected


@pytest.mark.parametrize("kind", [scimp.IndexedReplay, simimp.SeparateBuffers])
@pytest.mark.parametrize(("balance", "share"), [(0, 0.1), (0.5, 0.3), (1, 0.5)])
def test_balance_moves_a_batch_from_uniform_to_equal_shares(kind, balance, share):
    replay, labels = kind(np.dtype(np.int64), 3), np.repeat([0, scimp.UNFILED, 2], [90, 50, 10])
    replay.add(np.arange(150), labels)
    steps, drawn = replay.sample(10_000, balance, np.random.default_rng(0))
    assert (labels[steps] == drawn).all() and len(set(steps)) == 100
    assert (drawn == 2).mean() == pytest.approx(share, abs=0.015)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 40), st.sampled_from([0.01, 0.15, 0.4]))
def test_local_forgetting_is_brute_forces(seed, capacity, chunk, radius):
    rng = np.random.default_rng(seed)
    points = rng.random((100, 3), np.float32)[rng.integers(100, size=300)]  # with repeats, as frames have
    expected = []
    for new, point in enumerate(points):
        near = [old for old in expected if np.linalg.norm(points[old] - point) <= radius]
        if len(near) >= capacity:
            expected.remove(near[0])
        expected.append(new)

    steps = np.zeros(300, [("number", int), ("terminated", bool)])
    steps["number"], replay = np.arange(300), lofo.LocalReplay(steps.dtype, 3, radius, capacity)
    for first in range(0, 300, chunk):
        replay.add(steps[first : first + chunk], points[first : first + chunk])
    assert replay.store.rows["step"]["number"][replay.store.rows["kept"]].tolist() == expected
    assert set(replay.sample(10_000, 0.5, rng)[0]["number"]) == set(expected)


def test_lofo_forgets_the_zones_old_rewards_and_keeps_the_rest_of_the_room():
    agent, schedule = start(lofo, settings(lofo, local_radius=1e-4, local_capacity=30))

    def stored():
        rows = agent.replay.store.rows
        return Counter(rows["step"]["reward"][rows["kept"]].tolist())

    play(agent, schedule, lambda: schedule.phase_ends)
    before = stored()
    play(agent, schedule, lambda: schedule.finished)
    assert before[4] and before[2] and not stored()[4] and stored()[1] and stored()[2] == before[2]


def test_the_locality_embedding_puts_consecutive_states_close():
    agent, schedule = start(lofo, settings(lofo, CAR, random_steps=5000))
    play(agent, schedule, lambda: agent.replay.store.size)
    steps = agent.replay.sample(500, 0, agent.rng)[0]
    here, there = (agent.embedding(agent.states(steps[name])) for name in ("state", "next"))
    assert (here - there).norm(dim=1).median() < 0.2 * (here - here.roll(1, 0)).norm(dim=1).median()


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
    q = reg.ActionValues(reg.Args(advantage_scale=10, advantage_weight=0.3), 2)
    q.stretched = torch.nn.Identity()
    assert q.values(tensor([[1.0, 2, 3]]))[0].tolist() == pytest.approx([1.9, 2, 2.1])
    losses = q(tensor([[1.0, 2, 3]]), tensor([[3.7, 4, 4.3]]))  # stretched: 1, 4, 7
    assert [loss.item() for loss in losses.values()] == pytest.approx([4, 0.3 * (1.5 + 0 + 1.5) / 3])
    q, states, targets = reg.ActionValues(settings(reg, CAR, "paper"), 2), torch.randn(9, 2), torch.rand(9, 3) / 2
    assert sum(q(states, targets).values()).item() == pytest.approx((q.values(states) - targets).square().mean().item())


def test_dynamics_losses_by_hand():
    class Fixed:
        def transition(states, actions):
            return tensor([[[0.5, 3.0]]])

        def termination(states, actions):
            return tensor([[[math.log(3)]]])

    batch = reg.Batch(None, None, tensor([[0.0, 1]]), None, tensor([1.0]))
    losses = reg.dynamics_losses(Fixed, batch, None)
    assert [loss.item() for loss in losses.values()] == pytest.approx([0.125 + 1.5, -math.log(0.75)])
    snapped = reg.dynamics_losses(Fixed, batch, tensor([[0.0, 1], [1, 2]]))[
        "transition"
    ]  # squared distances 4.25, 1.25
    assert snapped.item() == pytest.approx(math.log(1 + math.exp(3)))


def test_contrastive_loss_by_hand():
    loss = lofo.contrastive_loss(
        tensor([0.5]), tensor([[9.0, 4, 99]]), tensor([[1, 1, 0]]), lofo.Args(beta=10, negatives=2)
    )
    assert loss.item() == 0.5 + np.mean([(10 - first - second) ** 2 for first in (9, 4) for second in (9, 4)])


def test_planning_on_a_known_chain_finds_its_optimal_values():
    def predict(states):  # five cells; the actions go left, stay and go right, and leaving on the right pays 2
        cell = states.argmax(1, keepdim=True) + tensor([-1, 0, 1])
        return reg.Outcome(torch.eye(5)[cell.clamp(0, 4)], 2.0 * (cell == 5) + 0.2, (cell == 5).float())

    args = reg.Args(discount=0.8, rollout_length=3, input_gain=1, planning_batch_size=16, average_rate=0.2, q_lr=1e-3)
    planner = reg.Planner(args, 5, torch.device("cpu"))
    for rounds in range(60):
        planner.plan(predict, lambda states, moves: moves, torch.eye(5), rounds)
    best = 2.2 * 0.8 ** torch.arange(4, -1, -1)  # the 0.2 elsewhere is under the reward floor
    expected = torch.stack([0.8 * best[[0, 0, 1, 2, 3]], 0.8 * best, best], 1)
    torch.testing.assert_close(planner.q.average.values(torch.eye(5)), expected, atol=0.03, rtol=0)


def test_a_step_trains_its_own_head_and_no_other():
    model = scimp.MultiHeadModel(scimp.Args(), 2)
    batch = scimp.Batch(
        torch.randn(4, 2), torch.eye(3)[[0, 1, 2, 0], None], torch.randn(4, 2), torch.ones(4), torch.ones(4)
    )
    sum(model(batch, tensor([0, 2, 2, 0]), None, False).values()).backward()
    assert [bool(head.weight.grad.any()) for head in model.reward_heads] == [True, False, True, False, False, False]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9))
def test_computing_once_for_each_distinct_frame_changes_no_output_or_gradient(which):
    layers = torch.nn.Linear(5, 4), torch.nn.Tanh()
    frames, weights, found = torch.rand(4, 5)[which], torch.randn(len(which), 4), []
    for network in (reg.OncePerRow(*layers), torch.nn.Sequential(*layers)):
        output = network(frames)
        found.append([output, *torch.autograd.grad((weights * output).sum(), list(network.parameters()))])
    torch.testing.assert_close(*found)


# ---------------------------------------------------------------------------------------------------- Partial models


def discovered(env, setup, edit=lambda steps: None):
    steps = {"random_steps": 250_000, "phase1_steps": 10**7} if env == CAR else {"phase1_steps": 10**7}
    agent, schedule = start(scimp, settings(scimp, env, "quick", setup=setup, train_every=10**9, **steps))
    play(agent, schedule, lambda: agent.partition.count, edit)
    agent.status.round_credit, agent.args = 0, dataclasses.replace(agent.args, refit_rounds=0, epsilon=1)
    return agent, schedule


def levels(agent):
    return agent.partition.levels[: agent.partition.count].tolist()


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_discovery_finds_four_models_with_a_third_rewarding_region(setup):
    def third_region(steps):
        inside = steps["next"][:, 0] <= -1.2
        steps["reward"] += 6 * inside
        steps["terminated"] |= inside

    assert levels(discovered(CAR, setup, third_region)[0]) == pytest.approx([0, 2, 4, 6], abs=0.35)


def test_with_no_reward_the_agent_says_so_and_carries_on(capsys):
    def only_noise(steps):
        steps["reward"] = rng.normal(0, 0.5, len(steps))

    rng, (agent, schedule) = np.random.default_rng(0), start(simimp, settings(simimp))
    assert play(agent, schedule, lambda: schedule.finished, only_noise) == []
    assert agent.partition.count == 1 and "carrying on with one model" in capsys.readouterr().out


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_each_of_two_changes_is_caught_within_20_visits_and_ids_are_kept(setup):
    agent, schedule = discovered(ROOM, setup)
    assert levels(agent) == pytest.approx([0, 2, 4], abs=0.25)
    assert play(agent, schedule, lambda: schedule.global_step > 60_000) == []
    shifts, visits = np.zeros(2), Counter()

    def change(steps):
        reached = minigrid_room.IN_TARGET[
            [index[frame] for frame in np.array(list(agent.states.numbers), object)[steps["next"]]]
        ]
        steps["reward"] += reached @ shifts
        visits.update(reached.nonzero()[1].tolist())

    index = {frame.tobytes(): number for number, frame in enumerate(minigrid_room.tables()[0])}
    agent.args.alarm_random_steps = 20_000  # with no switch, the random steps are spread over the whole room
    for target, shift, cluster, expected in [(0, -3, 2, [0, 2, 1]), (1, 3, 1, [0, 5, 1])]:
        shifts[target] = shift
        visits.clear()
        assert play(agent, schedule, lambda: agent.status.random_steps_left > 0, change) == [cluster]
        assert visits[target] <= 20
        play(agent, schedule, lambda: agent.status.random_steps_left <= 0, change)
        assert levels(agent) == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize("script", [scimp, simimp], ids=["scimp", "simimp"])
def test_a_cleared_model_gets_data_even_if_discovery_merges_it_with_another(script):
    agent, schedule = start(script, settings(script))
    assert play(agent, schedule, lambda: agent.status.changed is not None) == [2]
    agent.partition.discover = lambda *_: agent.partition.centres[2].fill_(1e6)
    rounds = agent.status.rounds
    play(agent, schedule, lambda: agent.status.rounds > rounds)
    assert 2 in agent.replay.sample(100, 1, agent.rng)[1]


def test_evidence_by_hand():
    evidence = [0, 0]
    assert scimp.weigh_evidence(evidence, np.array([0, 1, 1, 1, 1, 0]), np.array([0, 1, 1, 0, 1, 1], bool), 3) is None
    assert evidence == [1, 2]
    assert scimp.weigh_evidence(evidence, np.array([1]), np.array([True]), 3) == 1 and evidence == [0, 0]


@pytest.mark.parametrize(
    ("script", "learning"),
    [(scimp, ["model.network.reward_heads.2."]), (simimp, ["models.2.network."])],
    ids=["scimp", "simimp"],
)
def test_after_an_alarm_only_one_partial_model_changes(script, learning):
    agent, schedule = start(script, settings(script))
    assert play(agent, schedule, lambda: agent.status.changed is not None) == [2]
    assert 4 not in (kept := agent.replay.sample(2000, 1, agent.rng)[0]["reward"]) and 2 in kept
    before = {name: p.clone() for name, p in agent.named_parameters() if name.startswith(("model", "gate"))}
    play(agent, schedule, lambda: schedule.finished)
    moved = {name for name, old in before.items() if ".network." in name and not agent.get_parameter(name).equal(old)}
    assert moved == {name for name in before if name.startswith(tuple(learning))}
    assert levels(agent) == [0, 2, 1]


# ---------------------------------------------------------------------------------------------------------- Whole runs


@pytest.mark.parametrize("script", AGENTS, ids=lambda script: script.__name__)
def test_the_agent_cannot_tell_when_the_switch_will_come(script):
    weights = []
    for phase1_steps in (12_000, 15_000):
        agent, schedule = start(script, settings(script, phase1_steps=phase1_steps, phase2_steps=16_000 - phase1_steps))
        play(agent, schedule, lambda: schedule.global_step >= 12_000)  # noqa: B023
        weights.append(copy.deepcopy(dict(agent.named_parameters())))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("env", [CAR, ROOM])
@pytest.mark.parametrize("script", AGENTS, ids=lambda script: script.__name__)
def test_the_paper_preset_builds_acts_and_updates(script, env):
    small = {"random_steps": 300, "phase1_steps": 304, "phase2_steps": 0, "batch_size": 4}
    small |= {name: 2 for name in ("embedding_updates", "classifier_updates") if hasattr(script.Args, name)}
    agent, schedule = start(script, settings(script, env, "paper", **small))
    before = copy.deepcopy(agent.planner.q.average.state_dict())
    play(agent, schedule, lambda: schedule.finished)
    assert agent.status.rounds == 3
    assert not any(value.equal(before[name]) for name, value in agent.planner.q.average.state_dict().items())
