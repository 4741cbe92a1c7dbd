"""The pixel agents' replay, discovery and alarm. PlaNet's are the same code."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import CPU, frames_context, play, settings
from hypothesis import given
from hypothesis import strategies as st

from algos import dreamer_pm_scimp as dreamer
from algos import dreamer_reg
from envs.domains.reacher.env import ReacherLoCA
from envs.domains.reacher.scene import REWARD_RADIUS, TARGETS, fingertip
from envs.experiment.loca import Transitions, shrink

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
def test_no_sequence_leaves_its_episode_and_each_holds_its_frame_if_it_can(seed, rows, chance):
    rng = np.random.default_rng(seed)
    starts = rng.random((rows, 3)) < chance
    starts[0], starts[1:4] = True, False
    replay, indices = filled_replay(starts, script=dreamer_reg, sequence_length=4), np.arange(starts.size)
    sequences = replay.sequences(indices, rng.integers(4, size=len(indices)))
    assert (np.diff(sequences, axis=0) == 3).all() and sequences.min() >= 0 and sequences.max() < replay.size
    assert (replay.rewards[sequences] == replay.rewards[sequences[0]]).all()
    episodes = 3 * replay.rewards.astype(int) + indices % 3
    np.testing.assert_array_equal((sequences == indices).any(0), np.bincount(episodes)[episodes] >= 4)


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
    model, actions = dreamer.WorldModel(args, 2), torch.zeros(4, 1, 2, requires_grad=True)
    states, _ = model.observe(torch.zeros(4, 1, args.channels, args.frame_size, args.frame_size), actions)
    (gradient,) = torch.autograd.grad(states[1, 0, 0], actions)
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]


# --------------------------------------------------------------------------------------------------------- Discovery


def frames_at(angles):
    env = ReacherLoCA(len(angles))
    return shrink(env.reset(options={"state": np.hstack([angles, 0 * angles])})[0], 16, 1)


def poses_at(points, rng):
    wrist = rng.choice([-2, 2], len(points)) * np.arccos(np.abs(points) / 0.24)
    return np.stack([np.angle(points) - wrist / 2, wrist], 1)


class World:
    """Random poses in a Reacher whose regions pay what a test chooses, and a partition learned from them."""

    REGIONS = np.array([*TARGETS, 0.15 * np.exp(0.75j * np.pi)])

    def __init__(self, pays, noise):
        torch.manual_seed(0)
        self.noise, self.rng = noise, np.random.default_rng(0)
        self.args = smoke(embedding_updates=600, classifier_updates=500)
        self.partition = dreamer.Partition(self.args, CPU)
        self.angles = self.rng.uniform([-np.pi, -2.8], [np.pi, 2.8], (8000, 2))
        self.frames = frames_at(self.angles)
        self.centre = self.frames.mean(0)
        self.discover(pays, np.full(8000, UNASSIGNED), keep_ids=False)

    def pixels(self, frames):
        return torch.tensor(frames - self.centre).float() / 64

    def rewards(self, angles, pays):
        inside = np.abs(fingertip(angles)[:, None] - self.REGIONS) <= REWARD_RADIUS
        return (inside @ pays + self.rng.normal(0, self.noise, len(angles))).astype(np.float32)

    def discover(self, pays, labels, keep_ids):
        self.paid = self.rewards(self.angles, pays)
        self.partition.discover(lambda steps: self.pixels(self.frames[steps]), self.paid, labels, keep_ids, self.rng)

    @property
    def levels(self):
        return self.partition.rewards.tolist()

    @torch.no_grad()
    def first_alarm(self, angles, pays, calls):
        """Show the detector these poses again and again. Returns the call that raised an alarm, and its cluster."""
        detector = dreamer.Detector(self.args, CPU)
        embedded = self.partition.embedding(self.pixels(frames_at(angles)))
        for call in range(1, calls + 1):
            rewards = torch.from_numpy(self.rewards(angles, pays))
            labels = self.partition.classify(embedded, rewards)
            if (changed := detector.changed_cluster(self.partition, embedded, rewards, labels)) is not None:
                return call, changed
        return None


@pytest.fixture(scope="module", params=[0, 0.5], ids=["exact", "noisy"])
def world(request):
    return World([4, 2, 0], request.param)


def test_discovery_finds_the_three_regions(world):
    assert world.levels == pytest.approx([0, 2, 4], abs=0.25)
    assert world.partition.deviations[:3].tolist() == pytest.approx([max(world.noise, 0.1)] * 3, abs=0.15)


def test_discovery_finds_four_where_there_are_four():
    assert World([4, 2, 6], 0.5).levels == pytest.approx([0, 2, 4, 6], abs=0.25)


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_with_no_reward_the_agent_says_so_and_trains_one_model(setup, capsys):
    def only_noise(new, experiment):
        new.rewards[:] = rng.normal(0, 0.5 * (setup == "loca1"), len(new.rewards))

    rng = np.random.default_rng(0)
    agent = play(NAME, "--random-steps 8000 --phase1-steps 10000 --phase2-steps 0", edit=only_noise).agent
    assert "carrying on with one model" in capsys.readouterr().out
    assert len(agent.partition.centres) == 1 and agent.behaviour.updates > 5 and agent.changed is None


def test_discovery_after_a_change_keeps_the_ids(world):
    world = copy.deepcopy(world)
    labels = (np.abs(fingertip(world.angles) - TARGETS[1]) <= REWARD_RADIUS).astype(int)
    labels[np.abs(fingertip(world.angles) - TARGETS[0]) <= 0.1] = UNASSIGNED  # the zone has been explored again
    world.discover([1, 2, 0], labels, keep_ids=True)
    assert world.levels == pytest.approx([0, 2, 1], abs=0.25)


@pytest.mark.parametrize(("target", "pays", "cluster"), [(0, [1, 2, 0], 2), (0, [40, 2, 0], 2), (1, [4, -2, 0], 1)])
def test_a_change_raises_an_alarm_on_its_cluster(world, target, pays, cluster):
    angles = poses_at(TARGETS[target] + 0.02 * np.exp(1j * np.arange(16)), world.rng)
    _, changed = world.first_alarm(angles, pays, calls=20)
    assert changed == cluster


def test_no_alarm_without_a_change(world):
    assert world.first_alarm(world.angles[:500], [4, 2, 0], calls=400) is None


@pytest.mark.parametrize("radius", [0.0599, 0.0601, 0.065])
def test_no_alarm_with_the_fingertip_parked_on_t1s_boundary(world, radius):
    for bearing in np.linspace(0, 2 * np.pi, 12, endpoint=False):
        parked = poses_at(TARGETS[:1] + radius * np.exp(1j * bearing), world.rng).repeat(16, 0)
        assert world.first_alarm(parked, [4, 2, 0], calls=250) is None


def test_a_known_reward_is_no_evidence_even_in_the_middle_of_the_wrong_cluster(world):
    assert world.first_alarm(poses_at(TARGETS[:1].repeat(16), world.rng), [0, 2, 0], calls=1000) is None


# ----------------------------------------------------------------------------------------------------- After an alarm


def test_an_alarm_clears_one_list_and_then_one_head_is_all_that_changes_in_the_model():
    def keep_a_copy(experiment):
        if (agent := experiment.agent).changed is None:
            before["labels"] = agent.replay.labels[: agent.replay.size].copy()
        elif "model" not in before:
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
    flags += " --pretrain-updates 0 --embedding-updates 2 --classifier-updates 2 --batch-size 2 --sequence-length 3"
    before = {}
    model = play(name, flags + " --iterations 1 --candidates 100" * (name != NAME), keep_a_copy).agent.model
    assert model.state_size == 200 + (32 * 32 if name == NAME else 30)
    assert model.decoder(torch.zeros(1, model.state_size)).shape == (1, 3, 64, 64)
    assert not any(value.equal(before["decoder"][name]) for name, value in model.decoder.state_dict().items())
