"""Discovery and detection, which are the same code in every family, on Reacher's frames."""

import numpy as np
import pytest
import torch
from conftest import frames_context, play, settings
from hypothesis import given
from hypothesis import strategies as st

from algos import dreamer_pm_scimp as script
from envs.domains.reacher.env import ReacherLoCA
from envs.domains.reacher.scene import REWARD_RADIUS, TARGETS, fingertip
from envs.experiment.loca import shrink

ARGS = settings(script, embedding_updates=600)


def detector_for(envs, **changes):
    return script.Detector(settings(script, num_envs=envs, **changes))


def test_the_classifier_by_hand():
    partition = script.Partition(ARGS, None)
    partition.centres, partition.rewards = np.array([[0.0], [10]]), np.array([0.0, 4])
    points, rewards = np.array([[0, 0], [10, 4.25], [10, 3.6], [10, 0], [9, 1], [6, 0], [6, 1], [7.7, 1]]).T
    labels, votes = partition.classify(points[:, None], rewards)
    assert labels.tolist() == [0, 1, 1, 0, 1, 0, 1, 1]
    assert votes.tolist() == [[-1, 0], [0, -1], [0, 1], [0, 1], [0, 1], [0, 0], [0, 0], [0, 0]]


def test_evidence_by_hand():
    detector, found = detector_for(2, alarm_threshold=5), []
    for index, step in enumerate([(-1, -1), (None, None), *[(1, 0)] * 5, (None, -1), (1, 1), (0, 1)]):
        votes = np.array([[0, vote] for vote in step if vote is not None], int).reshape(-1, 2)
        starts = np.array([vote is None for vote in step])
        found.append((detector.suspects_change(votes, starts, index), detector.evidence[1]))
    assert found == [*((False, evidence) for evidence in (-2, 0, 1, 2, 3, 3, 3, 2, 4)), (True, 5)]
    assert detector.onsets[1] == 2


@given(st.integers(0, 2**32), st.integers(1, 20))
def test_an_alarm_has_that_many_anomalies_since_its_onset_in_several_episodes(seed, envs):
    rng, detector, anomalies, episodes = np.random.default_rng(seed), detector_for(envs), [], np.arange(envs)
    for index in range(10_000):
        starts, votes = rng.random(envs) < 0.1, rng.choice([-1, 0, 1], envs, p=[0.3, 0.3, 0.4])
        episodes = episodes + envs * starts
        anomalies.append(episodes[~starts & (votes > 0)])
        if detector.suspects_change(votes[~starts, None], starts, index):
            break
    since = np.concatenate(anomalies[detector.onsets[0] :])
    assert index < 9999 and len(since) >= 12 and len(set(since)) >= 2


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
        self.partition = script.Agent(ARGS, frames_context(ARGS)).partition
        self.angles = self.rng.uniform([-np.pi, -2.8], [np.pi, 2.8], (8000, 2))
        self.centre = (frames := frames_at(self.angles)).mean(0)
        self.partition.discover(self.inputs(frames), np.arange(8000), self.rewards(self.angles, pays), self.rng)

    def inputs(self, frames):
        return lambda indices: torch.tensor(frames[indices] - self.centre).float() / 64

    def rewards(self, angles, pays):
        inside = np.abs(fingertip(angles)[:, None] - self.REGIONS) <= REWARD_RADIUS
        return (inside @ pays + self.rng.normal(0, self.noise, len(angles))).astype(np.float32)

    def first_suspect(self, angles, pays, episodes, steps=20):
        """Hold an arm at each pose of [episode, env, 2], in turn. Returns the first cluster to be suspected, if any."""
        detector, nobody = detector_for(angles.shape[1]), np.zeros(angles.shape[1], bool)
        points = [self.partition.embed(self.inputs(frames_at(each)), np.arange(len(each))) for each in angles]
        for episode in np.arange(episodes) % len(angles):
            detector.suspects_change(np.zeros((0, 3), int), ~nobody, 0)
            for _ in range(steps):
                _, votes = self.partition.classify(points[episode], self.rewards(angles[episode], pays))
                if detector.suspects_change(votes, nobody, 0):
                    return detector.evidence.argmax()
        return None


@pytest.fixture(scope="module", params=[0, 0.5], ids=["exact", "noisy"])
def world(request):
    return World([4, 2, 0], request.param)


def test_discovery_finds_the_three_regions(world):
    assert world.partition.rewards == pytest.approx([0, 2, 4], abs=0.25)
    assert world.partition.deviation == pytest.approx(max(world.noise, 0.1), abs=0.05)


def test_discovery_finds_four_where_there_are_four():
    assert World([4, 2, 6], 0.5).partition.rewards == pytest.approx([0, 2, 4, 6], abs=0.25)


@pytest.mark.parametrize("envs", [1, 16])
@pytest.mark.parametrize(("target", "new"), [(0, 1), (0, 0), (0, 2), (0, 40), (1, -2), (1, 6)])
def test_a_changed_cluster_is_suspected_even_if_it_moves_to_a_known_reward(world, target, new, envs):
    angles = poses_at(TARGETS[target] + 0.02 * np.exp(1j * np.arange(16)), world.rng).reshape(-1, envs, 2)
    pays = np.where(np.arange(3) == target, new, [4, 2, 0])
    assert world.first_suspect(angles, pays, episodes=1 if envs > 1 else 8) == 2 - target


@pytest.mark.parametrize("envs", [1, 16, 500])
def test_nothing_is_suspected_without_a_change(world, envs):
    assert world.first_suspect(world.angles[: 64 * min(envs, 125)].reshape(-1, envs, 2), [4, 2, 0], 100) is None


@pytest.mark.parametrize("envs", [1, 16])
def test_a_policy_that_sits_just_outside_t1_clears_no_model(envs, capsys):
    """Its frames are as like T1's as any can be, and its reward is 0."""

    def park(experiment):
        if experiment.loop == "learning":
            arm = experiment.schedule.env
            angles = poses_at(TARGETS[0] + 0.0601 * np.exp(1j * rng.uniform(0, 7, envs)), rng)
            arm._place(np.ones(envs, bool), np.hstack([angles, 0 * angles]))
            experiment.agent.act = lambda: np.zeros((envs, 2), np.float32)

    rng, flags = np.random.default_rng(0), f"--num-envs {envs} --alarm-random-steps 1280"
    agent = play("dreamer_pm_scimp", f"{flags} --phase1-steps 50000 --phase2-steps 0 --train-every 1e9", park).agent
    assert capsys.readouterr().out.count("did not confirm") >= 2 and agent.changed is None


def test_denoising_keeps_a_region_of_three_visits_and_drops_a_lone_outlier():
    rng = np.random.default_rng(0)
    points, rewards = rng.random((503, 2)), rng.normal(4, 0.5, 503)
    points[:3], rewards[:4] = points[:3] / 10 + 2, [1.8, 2.0, 2.2, 2.0]
    denoised, noise = script.denoise(points, rewards)
    assert denoised[:3].tolist() == [2.2] * 3 and np.abs(denoised[3:] - 4).max() < 0.6 and 0.4 < noise < 0.6
