import copy
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import envs
from algos import dreamer_pm_scimp as dreamer
from algos import dreamer_reg
from envs.reacher import ReacherLoCA
from envs.reacher_scene import REWARD_RADIUS, TARGETS, fingertip

UNFILED = dreamer.UNFILED


def smoke(**changes):
    return dreamer.Args(**dreamer.PRESETS["smoke"] | changes)


def start(args):
    torch.manual_seed(args.seed)
    task = envs.Task(args.env, args.setup, {"action_repeat": args.action_repeat})
    schedule = envs.Schedule(task, args.phase1_steps, args.phase2_steps, args.num_envs)
    agent = dreamer.ScImpAgent(args, 2, schedule.max_observations, torch.device("cpu"))
    agent.begin_episodes(schedule.reset(seed=args.seed)[0])
    return agent, schedule


def play(agent, schedule, until, pay=lambda rewards: rewards):
    while not until():
        if agent.update_due:
            agent.update()
        else:
            actions = agent.act()
            observations, _, _, truncated, info = schedule.step(actions)
            agent.observe(actions, observations, pay(info["last_reward"]), truncated)


# ------------------------------------------------------------------------------------------------------------ Replay


def filled_replay(lengths, label_of, **changes):
    """Each row's reward is its episode's number."""
    args = smoke(num_envs=3, **changes)
    replay = dreamer.Replay(args, sum(lengths), 2, np.zeros)
    for episode, length in enumerate(lengths):
        for step in range(length):
            replay.add(0, 0, episode, first=step == 0)
            replay.labels[replay.size - 1] = label_of(replay.size - 1)
            replay.extend_lists()
    return replay


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6).filter(lambda lengths: max(lengths) >= 4))
def test_no_sequence_leaves_its_episode_and_lists_hold_each_usable_step_once(lengths):
    replay = filled_replay(lengths, lambda row: [row % 2, UNFILED, 2], sequence_length=4)
    rows, env = replay.sample(60, np.random.default_rng(0))
    assert (np.diff(rows, axis=0) == 1).all() and rows.min() >= 0 and rows.max() < replay.size
    assert (replay.rewards[rows, env] == replay.rewards[rows[0], env]).all()
    usable = np.repeat(np.array(lengths) >= 4, lengths)[:, None]
    for label in range(3):
        assert list(replay.lists[label]) == np.flatnonzero(usable & (replay.labels == label)).tolist()


@given(st.lists(st.integers(1, 8), min_size=1, max_size=6).filter(lambda lengths: max(lengths) >= 4))
def test_regs_replay_draws_what_one_list_of_every_step_would(lengths):
    firsts = np.cumsum([0, *lengths])
    listed = filled_replay(lengths, lambda row: UNFILED if row in firsts else 0, sequence_length=4, opening_length=2)
    uniform = dreamer_reg.UniformReplay(listed.args, sum(lengths), 2, np.zeros)
    for row in range(sum(lengths)):
        uniform.add(0, 0, 0, first=row in firsts)
    np.testing.assert_equal(uniform.labels, listed.labels)
    np.testing.assert_equal(*(replay.sample(60, np.random.default_rng(0)) for replay in (uniform, listed)))


def test_every_list_gets_an_equal_share_however_short():
    replay = filled_replay([200], lambda row: [0, 1 if row == 77 else UNFILED, 2], opening_share=0)
    rows, env = replay.sample(30, np.random.default_rng(0))
    assert Counter(env) == {0: 10, 1: 10, 2: 10}
    assert (rows[:, env == 1] == 77).any(0).all()


def test_the_opening_share_comes_from_the_start_of_episodes():
    replay = filled_replay([100, 100], lambda row: 0 if row == 60 else UNFILED, opening_share=0.25, opening_length=10)
    rows, _ = replay.sample(40, np.random.default_rng(0))
    assert (rows[0] % 100 < 10).sum() == 10 and (rows == 60).sum() == 30


def test_a_row_holds_the_action_and_reward_that_led_to_its_frame():
    agent = dreamer.ScImpAgent(smoke(num_envs=2), 2, 12, torch.device("cpu"))
    agent.begin_episodes(np.full((2, 64, 64, 3), 100, np.uint8))
    for step in range(11):  # episodes of 5 steps, whose frame and reward both show the last action
        actions = agent.act()
        shown = actions[:, 0] * (step != 5)
        frames = np.broadcast_to(np.round(100 + 100 * shown).astype(np.uint8)[:, None, None, None], (2, 64, 64, 3))
        agent.observe(actions, frames.copy(), shown, truncated=np.full(2, step == 4))
    replay = agent.replay
    assert replay.first_rows == [0, 6] and not replay.actions[[0, 6]].any() and replay.frames.dtype == torch.uint8
    np.testing.assert_array_equal(replay.rewards, replay.actions[..., 0])
    np.testing.assert_allclose(replay.frames[:, :, 0, 0, 0], 100 + 100 * replay.actions[..., 0], atol=0.51)


def test_a_state_depends_on_the_action_in_its_own_row_and_on_none_later():
    args = smoke()
    model, actions = dreamer.PartialWorldModel(args, 2), torch.zeros(4, 1, 2, requires_grad=True)
    states, _ = model.observe(torch.zeros(4, 1, args.channels, args.frame_size, args.frame_size), actions)
    (gradient,) = torch.autograd.grad(states[1, 0, 0], actions)
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]


# --------------------------------------------------------------------------------------------------------- Discovery


def frames_at(angles):
    env = ReacherLoCA(len(angles))
    return env.reset(options={"state": np.hstack([angles, 0 * angles])})[0]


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
        self.pixels, self.partition = dreamer.Pixels(self.args), dreamer.Partition(self.args)
        self.angles = self.rng.uniform([-np.pi, -2.8], [np.pi, 2.8], (8000, 2))
        self.frames = self.pixels.shrink(frames_at(self.angles))
        self.pixels.centre[:] = torch.tensor(self.frames.mean(0))
        self.discover(pays, np.full(8000, UNFILED))

    def rewards(self, angles, pays):
        inside = np.abs(fingertip(angles)[:, None] - self.REGIONS) <= REWARD_RADIUS
        return (inside @ pays + self.rng.normal(0, self.noise, len(angles))).astype(np.float32)

    def discover(self, pays, labels):
        self.paid = self.rewards(self.angles, pays)
        self.partition.discover(lambda steps: self.pixels(self.frames[steps]), self.paid, labels, self.rng)

    @property
    def levels(self):
        return self.partition.levels[: self.partition.count].tolist()

    @torch.no_grad()
    def first_alarm(self, angles, pays, calls):
        """Show the detector these poses again and again. Returns the call that raised an alarm, and its cluster."""
        detector = dreamer.Detector(self.args)
        embedded = self.partition.embedding(self.pixels(self.pixels.shrink(frames_at(angles))))
        for call in range(1, calls + 1):
            rewards = torch.from_numpy(self.rewards(angles, pays))
            anomalous = self.partition.classify(embedded, rewards) == UNFILED
            if (changed := detector(self.partition, embedded, rewards, anomalous)) is not None:
                return call, changed
        return None


@pytest.fixture(scope="module", params=[0, 0.5], ids=["exact", "noisy"])
def world(request):
    return World([4, 2, 0], request.param)


def test_discovery_finds_the_three_regions(world):
    assert world.levels == pytest.approx([0, 2, 4], abs=0.25)
    assert world.partition.deviations[:3].tolist() == pytest.approx([max(world.noise, 0.1)] * 3, abs=0.15)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_discovery_finds_four_where_there_are_four(noise):
    assert World([4, 2, 6], noise).levels == pytest.approx([0, 2, 4, 6], abs=0.25)


@pytest.mark.parametrize("setup", ["loca", "loca1"])
def test_with_no_reward_the_agent_says_so_and_trains_one_model(setup, capsys):
    agent, schedule = start(smoke(random_steps=8000, phase1_steps=10_000, phase2_steps=0))
    rng = np.random.default_rng(0)
    play(agent, schedule, lambda: schedule.finished, lambda paid: rng.normal(0, 0.5 * (setup == "loca1"), len(paid)))
    assert "carrying on with one model" in capsys.readouterr().out
    assert agent.partition.count == 1 and agent.status.updates > 10 and agent.status.changed is None


def test_discovery_after_a_change_keeps_the_ids(world):
    world = copy.deepcopy(world)
    labels = (np.abs(fingertip(world.angles) - TARGETS[1]) <= REWARD_RADIUS).astype(int)
    labels[np.abs(fingertip(world.angles) - TARGETS[0]) <= 0.1] = UNFILED  # the zone has been explored again
    world.discover([1, 2, 0], labels)
    assert world.levels == pytest.approx([0, 2, 1], abs=0.25)


@pytest.mark.parametrize(("target", "pays", "cluster"), [(0, [1, 2, 0], 2), (0, [40, 2, 0], 2), (1, [4, -2, 0], 1)])
def test_a_change_raises_an_alarm_on_its_cluster(world, target, pays, cluster):
    angles = poses_at(TARGETS[target] + 0.02 * np.exp(1j * np.arange(16)), world.rng)
    _, changed = world.first_alarm(angles, pays, calls=20)
    assert changed == cluster


def test_no_alarm_without_a_change(world):
    assert world.first_alarm(world.angles[:500], [4, 2, 0], calls=400) is None


@pytest.mark.parametrize("radius", [0.0599, 0.0601, 0.065])
def test_no_alarm_with_the_fingertip_parked_on_t1s_rim(world, radius):
    for bearing in np.linspace(0, 2 * np.pi, 12, endpoint=False):
        parked = poses_at(TARGETS[:1] + radius * np.exp(1j * bearing), world.rng).repeat(16, 0)
        assert world.first_alarm(parked, [4, 2, 0], calls=250) is None


def test_a_known_reward_is_no_evidence_even_in_the_middle_of_the_wrong_cluster(world):
    assert world.first_alarm(poses_at(TARGETS[:1].repeat(16), world.rng), [0, 2, 0], calls=1000) is None


# ----------------------------------------------------------------------------------------------------- After an alarm


def test_an_alarm_clears_one_list_and_then_one_head_is_all_that_changes_in_the_model():
    agent, schedule = start(smoke())
    play(agent, schedule, lambda: schedule.phase_ends)
    rows = agent.replay.size
    filed = agent.replay.labels[:rows].copy()
    play(agent, schedule, lambda: agent.status.changed is not None)
    before, actor = copy.deepcopy(agent.model.state_dict()), copy.deepcopy(agent.behaviour.actor.state_dict())
    play(agent, schedule, lambda: schedule.finished)

    assert agent.status.changed == 2 and agent.partition.levels[:3].tolist() == [0, 2, 1]
    np.testing.assert_array_equal(agent.replay.labels[:rows], np.where(filed == 2, UNFILED, filed))
    assert np.median(agent.replay.rewards.ravel()[agent.replay.lists[2]]) == 1
    moved = {name for name, value in agent.model.state_dict().items() if not torch.equal(value, before[name])}
    assert moved == {name for name in before if name.startswith("reward_heads.2.")}
    assert not any(torch.equal(value, actor[name]) for name, value in agent.behaviour.actor.state_dict().items())


def test_a_second_change_is_handled_like_the_first():
    agent, schedule = start(smoke(phase1_steps=80_000, phase2_steps=0, train_every=3200))
    play(agent, schedule, lambda: agent.partition.count)
    play(agent, schedule, lambda: agent.status.changed == 2, lambda paid: np.where(paid == 4, 1, paid))
    play(agent, schedule, lambda: agent.status.random_steps_left <= 0, lambda paid: np.where(paid == 4, 1, paid))
    play(agent, schedule, lambda: schedule.finished, lambda paid: np.select([paid == 4, paid == 0], [1, -1], paid))
    assert agent.status.changed == 0 and agent.partition.levels[:3].tolist() == [-1, 2, 1]
    assert {name[:14] for name, p in agent.model.named_parameters() if p.requires_grad} == {"reward_heads.0"}


# ---------------------------------------------------------------------------------------------- Nothing is privileged


def test_the_agent_cannot_tell_when_the_switch_will_come():
    agents = []
    for phase1_steps in (32_000, 39_000):
        agent, schedule = start(smoke(phase1_steps=phase1_steps, phase2_steps=40_000 - phase1_steps))
        play(agent, schedule, lambda: schedule.global_step >= 32_000)  # noqa: B023
        agents.append(agent)
    np.testing.assert_array_equal(agents[0].replay.actions, agents[1].replay.actions)
    torch.testing.assert_close(agents[0].model.state_dict(), agents[1].model.state_dict(), atol=0, rtol=0)


def test_the_paper_preset_builds_acts_and_updates():
    small = {"random_steps": 200, "phase1_steps": 210, "phase2_steps": 0, "pretrain_updates": 1, "train_every": 10}
    small |= {"embedding_updates": 2, "classifier_updates": 2, "batch_size": 6, "sequence_length": 3}
    agent, schedule = start(dreamer.Args(**dreamer.PRESETS["paper"] | small))
    before = copy.deepcopy(agent.model.decoder.state_dict())
    play(agent, schedule, lambda: schedule.finished)
    assert agent.status.updates == 1 and agent.model.state_size == 200 + 32 * 32
    assert agent.model.decoder(torch.zeros(1, 1224)).shape == (1, 3, 64, 64)
    assert not any(torch.equal(value, before[name]) for name, value in agent.model.decoder.state_dict().items())
