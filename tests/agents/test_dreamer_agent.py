"""The pixel agents' replay, and what follows an alarm. PlaNet's are the same code."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import frames_context, play, settings
from hypothesis import given
from hypothesis import strategies as st

from algos import dreamer_pm_scimp as dreamer
from algos import dreamer_reg
from envs.experiment.loca import Transitions

UNASSIGNED, NAME = dreamer.UNASSIGNED, "dreamer_pm_scimp"


def smoke(**changes):
    return settings(dreamer, **changes)


# ------------------------------------------------------------------------------------------------------------ Replay


def filled_replay(starts, label_of=None, script=dreamer, **changes):
    """`starts` tells where episodes begin, [row, env]. Each reward is its episode's number."""
    args = settings(script, num_envs=starts.shape[1], **changes)
    replay = script.Replay(args, frames_context(args, starts.size))
    for row, (start, episodes) in enumerate(zip(starts, starts.cumsum(0), strict=True)):
        replay.add(Transitions(None, 0, episodes, 0, None, start))
        if label_of:
            replay.assign(np.array(label_of(row))[~start])
    return replay


def together(*lengths):
    return np.isin(np.arange(sum(lengths)), np.cumsum([0, *lengths]))[:, None].repeat(3, 1)


@given(st.integers(0, 2**32), st.integers(4, 40), st.floats(0, 0.6))
def test_no_sequence_leaves_its_episode_and_each_holds_its_frame(seed, rows, chance):
    rng = np.random.default_rng(seed)
    starts = rng.random((rows, 3)) < chance
    starts[0], starts[1:4] = True, False
    replay, indices = filled_replay(starts, script=dreamer_reg, sequence_length=4), np.arange(starts.size)
    sequences = replay.sequences(indices, rng.integers(4, size=len(indices)))
    episodes = 3 * replay.rewards.astype(int) + indices % 3
    assert (episodes[sequences] == episodes).all() and (sequences == indices).any(0).all()
    repeated = np.diff(sequences, axis=0) == 0
    assert (repeated | (np.diff(sequences, axis=0) == 3)).all() and not replay.times[sequences[1:][repeated]].any()
    np.testing.assert_array_equal(repeated.sum(0), np.maximum(4 - np.bincount(episodes)[episodes], 0))


def test_reg_draws_uniformly():
    replay = filled_replay(together(100, 300), script=dreamer_reg, opening_share=0, batch_size=20_000)
    sequences = replay.sample(np.random.default_rng(0))
    assert (replay.rewards[sequences] == 1).mean() == pytest.approx(0.25, abs=0.01)


def test_every_list_gets_an_equal_share_however_short():
    replay = filled_replay(
        together(200), lambda row: [0, 1 if row == 77 else UNASSIGNED, 2], opening_share=0, batch_size=30
    )
    rows, env = np.divmod(replay.sample(np.random.default_rng(0)), 3)
    assert Counter(env[0]) == {0: 10, 1: 10, 2: 10}
    assert (rows[:, env[0] == 1] == 77).any(0).all()


def test_clearing_a_list_takes_back_the_transitions_that_raised_the_alarm():
    replay = filled_replay(together(5), lambda row: [0, 1, row % 2], sequence_length=2)
    replay.clear(1, since=9)
    assert [list(members) for members in replay.lists[:2]] == [[3, 6, 8], []]
    assert replay.unclassified().tolist() == [*range(9, 15)] and replay.labels[[4, 5, 7]].tolist() == [UNASSIGNED] * 3


def test_the_opening_share_comes_from_the_start_of_episodes():
    replay = filled_replay(
        together(100, 100), lambda row: [0 if row == 60 else UNASSIGNED] * 3, opening_share=0.25, batch_size=40
    )
    rows = replay.sample(np.random.default_rng(0)) // 3
    assert (rows[0] % 100 < dreamer.OPENING_LENGTH).sum() == 10 and (rows == 60).sum() == 30


def test_a_frame_is_stored_once_with_the_action_and_reward_that_led_to_it():
    def show_the_action(new, experiment):
        new.rewards[:] = new.actions[:, 0]
        new.next_observations[:] = np.round(100 + 100 * new.actions[:, 0, None, None, None])

    flags = "--num-envs 2 --action-repeat 100 --sequence-length 2"
    replay = play("dreamer_reg", flags, lambda run: run.agent.replay.size == 30, show_the_action).agent.replay
    assert replay.times[:30].tolist() == np.repeat([*range(11), *range(4)], 2).tolist()
    np.testing.assert_array_equal(replay.actions[:30].any(1), replay.times[:30] > 0)
    np.testing.assert_array_equal(replay.rewards[:30], replay.actions[:30, 0])
    np.testing.assert_allclose(replay.frames[:30, 0, 0, 0], 100 + 100 * replay.actions[:30, 0], atol=0.51)
    assert replay.frames[0].nbytes == 16 * 16


def test_a_state_depends_on_the_action_in_its_own_row_and_on_none_later():
    args = smoke()
    model, actions = dreamer.WorldModel(args, (1, 16, 16), 2), torch.zeros(4, 1, 2, requires_grad=True)
    states, _ = model.observe(torch.zeros(4, 1, args.channels, args.frame_size, args.frame_size), actions)
    (gradient,) = torch.autograd.grad(states[1, 0, 0], actions)
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]


# ---------------------------------------------------------------------------------------------------- Partial models


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_with_no_reward_the_agent_says_so_and_trains_one_model(setup, capsys):
    def only_noise(new, experiment):
        new.rewards[:] = rng.normal(0, 0.5 * (setup == "loca1"), len(new.rewards))

    rng = np.random.default_rng(0)
    agent = play(NAME, "--random-steps 8000 --phase1-steps 10000 --phase2-steps 0", edit=only_noise).agent
    assert "carrying on with one model" in capsys.readouterr().out
    assert len(agent.partition.centres) == 1 and agent.behaviour.updates > 5 and agent.changed is None


def test_an_alarm_clears_one_list_and_then_one_head_is_all_that_changes_in_the_model():
    def keep_a_copy(experiment):
        if not experiment.schedule.phase_ends:
            before["labels"] = experiment.agent.replay.labels[: experiment.agent.replay.size].copy()
        elif (agent := experiment.agent).changed is None:
            before.update(model=copy.deepcopy(agent.model.state_dict()), actor=agent.behaviour.actor)

    before = {}
    agent = play(NAME, until=keep_a_copy).agent
    replay, labels = agent.replay, before["labels"]
    assert agent.changed == 2 and agent.partition.rewards[2] == 1
    np.testing.assert_array_equal(replay.labels[: len(labels)], np.where(labels == 2, UNASSIGNED, labels))
    assert np.median(replay.rewards[np.array(replay.lists[2])]) == 1
    for label, members in enumerate(replay.lists):
        assert list(members) == np.flatnonzero(replay.labels[: replay.size] == label).tolist()
    moved = {name for name, value in agent.model.state_dict().items() if not value.equal(before["model"][name])}
    assert moved == {name for name in before["model"] if name.startswith("reward_heads.2.")}
    assert agent.behaviour.actor is not before["actor"]


def test_a_second_change_is_handled_like_the_first():
    def change(new, experiment):
        if experiment.loop == "learning" and experiment.agent.changed is not None:
            shifts[0] = -1
        if experiment.schedule.global_step > 30_000:
            new.rewards[:] = np.select([new.rewards == 4, new.rewards == 0], [1, shifts[0]], new.rewards)

    shifts = [0]
    agent = play(NAME, "--phase1-steps 80000 --phase2-steps 0 --train-every 3200", edit=change).agent
    assert agent.changed == 0 and agent.partition.rewards.tolist() == [-1, 2, 1]
    agent.learn_model()
    assert {name[:14] for name, p in agent.model.named_parameters() if p.requires_grad} == {"reward_heads.0"}


@pytest.mark.parametrize("name", [NAME, "planet_pm_scimp"])
def test_the_paper_preset_builds_acts_and_updates(name):
    def keep_a_copy(experiment):
        before.setdefault("decoder", copy.deepcopy(experiment.agent.model.decoder.state_dict()))

    flags = "--preset paper --renderer builtin --threads 1 --random-steps 400 --phase1-steps 412 --phase2-steps 0"
    flags += " --pretrain-updates 0 --embedding-updates 2 --batch-size 2 --sequence-length 3"
    before = {}
    model = play(name, flags + " --iterations 1 --candidates 100" * (name != NAME), keep_a_copy).agent.model
    assert model.state_size == 200 + (32 * 32 if name == NAME else 30)
    assert model.decoder(torch.zeros(1, model.state_size)).shape == (1, 3, 64, 64)
    assert not any(value.equal(before["decoder"][name]) for name, value in model.decoder.state_dict().items())
