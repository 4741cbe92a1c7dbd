"""Dreamer with scalable partial models (PM-ScImp), from pixels, on the LoCA benchmark.

DreamerV2 (Hafner et al., 2021) learns a recurrent world model from replayed sequences, and an actor and a critic from
that model's imagination.

Partial models (Alver et al., "Partial Models for Building Adaptive Model-Based Reinforcement Learning Agents",
section 5.2) cluster the states by their rewards. Each cluster has its own index list and its own reward head. When a
cluster's reward changes, its list is cleared and its head alone is retrained. `train`, at the end, is Algorithm 1.

    python algos/dreamer_pm_scimp.py --env reacher-loca

Departures from the paper (docs/dreamer.md lists them all, with what `quick` adds):
- An alarm needs accumulated evidence of a reward that no cluster gives, and can come more than once.
- A learned gate weighs the heads, because an imagined state has no reward to be classified by.
- Where Algorithm 1 loops over the n lists, one batch draws equally from each. E sees the frame that a step reaches.
- The actor and the critic stand for Q. With `quick`, an alarm restarts them.
"""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from torch import Tensor, nn
from torch.distributions import Normal
from torch.utils._pytree import tree_map

from envs import Policy
from envs.errors import UserError, require_finite
from envs.experiment.flags import Count, Few, Fraction, Natural, NonNegative, Positive, ReacherArgs, Size
from envs.experiment.loca import Context, Experiment, Losses, Transitions


@dataclass(kw_only=True)
class Args(ReacherArgs):
    random_steps: Count = 768_000  # steps of the random policy at the start (m)
    hold_probability: Fraction = 0.6  # chance that the random policy keeps its last action
    pretrain_updates: Natural = 6500  # updates of the world model straight after the random steps
    train_every: Count = 64  # steps per update from then on
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Partial models
    reward_proximity: Positive = 0.6  # rewards closer than this are alike (p)
    alarm_threshold: Positive = 20.0  # evidence, in nats, that raises an alarm
    alarm_random_steps: Count = 12_800  # steps of the random policy after an alarm (m)
    refit_updates: Natural = 150  # updates of the cleared head straight after those steps
    reset_behaviour: bool = True  # restart the actor and the critic after an alarm
    classifier_updates: Size = 1000  # updates of the classifier (C) in each discovery
    embedding_rounds: Count = 1  # times that the first discovery denoises the rewards and trains the embedding (E)
    embedding_cnn_depth: Few = 0  # channels of the embedding's first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 1500  # updates of the embedding
    embedding_batch_size: Size = 192  # frames in each of those updates
    embedding_lr: Positive = 2e-3  # learning rate of the embedding
    negatives: Count = 1  # unlike states that the contrastive loss sums over
    beta: Positive = 1.0  # what their squared distances should add up to (β)

    # World model
    subtract_mean_frame: bool = True  # centre frames on the mean of the random steps, rather than on grey
    pixel_scale: Positive = 64.0  # what centred pixels are divided by
    cnn_depth: Few = 0  # channels of the encoder's first convolution; 0 for none
    coder_layers: Few = 2  # dense layers in the encoder and in the decoder
    coder_width: Size = 192  # units in each of those layers
    recurrent_size: Size = 96  # size of the deterministic state (h) and of the layers round it
    latents: Size = 12  # categorical variables in the stochastic state (z)
    classes: Size = 16  # classes of each variable
    head_layers: Few = 1  # hidden layers of each reward head
    head_width: Size = 32  # units in each of those layers
    layers: Few = 2  # hidden layers of the gate, the actor and the critic
    width: Size = 96  # units in each of those layers
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ELU

    # Model learning
    batch_size: Size = 26  # sequences in a batch
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share of the sequences taken from early in an episode, where states vary most
    blind_share: Fraction = 0.0  # share whose later frames the model must predict without seeing them
    pixel_weight: NonNegative = 8.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the rewards' and of the gate's
    model_lr: Positive = 1.5e-3  # learning rate of the world model

    # Actor and critic
    horizon: Size = 6  # imagined steps (H)
    discount: Fraction = 0.95  # discount per action (γ)
    reward_scale: Positive = 0.05  # factor on imagined rewards
    actor_gradient: Literal["dynamics", "reinforce"] = "reinforce"  # which of DreamerV2's two estimators
    entropy_weight: NonNegative = 2e-2  # weight of the actor's entropy bonus (η)
    target_every: Count = 20  # updates between copies of the critic to its target
    actor_lr: Positive = 1e-3  # learning rate of the actor
    critic_lr: Positive = 1e-3  # learning rate of the critic

    def check(self) -> None:
        super().check()
        if not 2 <= self.sequence_length <= min(1000, self.random_steps // self.num_envs) // self.action_repeat:
            raise UserError("--sequence-length must be 2 or more, and fit in an episode and in --random-steps")
        if min(self.random_steps, self.alarm_random_steps) < 100 * self.action_repeat:
            raise UserError("--random-steps and --alarm-random-steps must each cover at least 100 actions")

    def activations(self) -> float:
        frame = 4 * self.channels * self.frame_size**2 + 5000 * self.cnn_depth
        state = 8 * (self.latents * self.classes + 2 * self.recurrent_size + self.width * self.layers)
        return (
            self.batch_size * self.sequence_length * (frame + (1 + self.horizon) * state)
            + 10 * self.embedding_batch_size**2
        )


PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(phase1_steps=832_000, phase2_steps=192_000, final_episodes=200),
    "quick random-reacher-loca": dict(
        phase1_steps=2_880_000, phase2_steps=768_000, eval_every=64_000, eval_episodes=64, num_envs=64,
        random_steps=2_560_000, pretrain_updates=40_000, train_every=128, channels=3,
        coder_width=256, recurrent_size=128, latents=16, width=192, pixel_weight=6.0, reward_weight=30.0,
        batch_size=22, sequence_length=12, blind_share=0.25, model_lr=1e-3,
        embedding_width=128, embedding_updates=5000, embedding_rounds=2, alarm_random_steps=128_000,
    ),
    "paper": dict(  # Table 10, and the LoCA authors' DreamerV2
        phase1_steps=1_000_000, phase2_steps=1_000_000, eval_every=10_000, eval_episodes=8, final_episodes=100,
        threads=0, renderer="mujoco", num_envs=1, action_repeat=2, frame_size=64, channels=3,
        random_steps=25_000, hold_probability=0.0, pretrain_updates=100, train_every=10, action_noise=0.0,
        subtract_mean_frame=False, pixel_scale=255.0, cnn_depth=48, coder_layers=0, recurrent_size=200,
        latents=32, classes=32, head_layers=4, head_width=400, layers=4, width=400, layer_norm=False,
        batch_size=16, sequence_length=50, opening_share=0.0, pixel_weight=1.0, reward_weight=1.0, model_lr=3e-4,
        horizon=15, discount=0.99, reward_scale=1.0, actor_gradient="dynamics", entropy_weight=1e-4,
        target_every=100, actor_lr=8e-5, critic_lr=8e-5,
        embedding_cnn_depth=32, embedding_width=512, embedding_size=32, embedding_lr=1e-4,  # Table 11
        embedding_updates=1950, embedding_batch_size=160, negatives=128, beta=50.0,
        alarm_random_steps=25_000, refit_updates=0, reset_behaviour=False,
    ),
    "paper random-reacher-loca": dict(phase1_steps=1_500_000, phase2_steps=3_500_000, replay_on_disk=True),  # Table 12
    "smoke": dict(
        phase1_steps=32_000, phase2_steps=8_000, eval_every=4_000, eval_episodes=2, final_episodes=4,
        action_repeat=10, frame_size=16, random_steps=28_000, pretrain_updates=10, train_every=320, coder_width=32,
        recurrent_size=16, latents=4, classes=4, head_width=8, width=16, batch_size=6, sequence_length=4, horizon=3,
        embedding_updates=300, embedding_batch_size=96, embedding_lr=3e-3,
        alarm_random_steps=3_200, classifier_updates=300, refit_updates=2,
    ),
    "smoke random-reacher-loca": dict(channels=3),
}  # fmt: skip

OPENING_LENGTH = 25  # frames that count as early in an episode
KL_BALANCE = 0.8  # the prior's share of the KL's gradient (α)
FREE_NATS = 1.0  # KL that costs nothing
RETURN_LAMBDA = 0.95  # λ of the imagined returns
ADAM_EPSILON, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-5, 1e-6, 100.0  # DreamerV2's


# ---------- Partial models

MAX_PARTIAL_MODELS = 6  # the largest n to consider
UNASSIGNED = -1  # the label of a transition whose frame is learned from, but whose reward is not
MIN_DEVIATION = 0.1  # of a cluster's reward, so that noise-free rewards have a likelihood too
USUAL_DEVIATIONS = 3.5  # a reward further than this from its cluster's is anomalous
EMBEDDING_NATS = 10.0  # the log-odds for a cluster at its centre, before the reward is seen


class Partition:
    """Algorithm 2 (ICOC) and what it returns: which states belong together, and each cluster's usual reward."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args, size = args, args.embedding_size
        self.embedding = encoder(args, args.embedding_cnn_depth, [args.embedding_width, 64], size)[0].to(device)  # E
        self.classifier = mlp(size + 1, [64, 64], True, 1 + MAX_PARTIAL_MODELS).to(device)  # C; 0 is "anomalous"
        self.centres = torch.zeros(1, size, device=device)  # CC's embeddings, [n, embedding]
        self.rewards, self.deviations = torch.ones(2, 1, device=device)  # and its rewards, with their spread, [n]

    def distances(self, embedded: Tensor) -> Tensor:
        """Squared, to each centre, in units of what the contrastive loss asks of unlike states: [state, cluster]."""
        return squared_distances(embedded, self.centres) * self.args.negatives / self.args.beta

    def logits(self, embedded: Tensor, rewards: Tensor) -> Tensor:
        return self.classifier(torch.cat([embedded, rewards[:, None]], -1))[:, : 1 + len(self.centres)]

    @torch.no_grad()
    def classify(self, embedded: Tensor, rewards: Tensor) -> np.ndarray:
        """C(E(S), R): a cluster, or UNASSIGNED for an anomaly. With n = 1 there are none."""
        return (self.logits(embedded, rewards).argmax(-1).cpu().numpy() - 1) * (len(self.centres) > 1)

    @torch.no_grad()
    def embed(self, frames: Callable[[np.ndarray], Tensor], indices: np.ndarray) -> Tensor:
        parts = np.split(indices, range(256, len(indices), 256))
        return require_finite(torch.cat([self.embedding(frames(part)) for part in parts]))

    def discover(
        self, frames: Callable, rewards: np.ndarray, labels: np.ndarray, keep_ids: bool, rng: Generator
    ) -> None:
        """Algorithm 2, on transitions whose frames are fetched by position. After an alarm, some have labels.

        With `keep_ids`, n stays and each cluster keeps its number (Alg. 1, line 21).
        """
        args, everything, new = self.args, np.arange(len(rewards)), labels == UNASSIGNED
        # Clusters are judged on transitions that E has not seen, since it could memorise the noise in their rewards.
        held_out, training = np.split(rng.permutation(len(rewards)), [math.ceil(len(rewards) / 4)])
        old_embedded, denoised = self.embed(frames, everything), self.rewards.cpu().numpy()[labels]  # but for the new

        def loss(batch: np.ndarray) -> Tensor:
            return contrastive_loss(self.embedding(frames(batch)), old_embedded.new_tensor(denoised[batch]), args)

        for repeat in range(1 if keep_ids else args.embedding_rounds):
            # Even untrained, E keeps like frames close, but it does so better once it has been trained.
            points = (self.embed(frames, everything) if repeat else old_embedded).cpu().numpy()
            denoised[new] = denoise(points[new], rewards[new], np.isin(np.flatnonzero(new), training))
            bins = np.round(denoised / args.reward_proximity)  # rare rewards must weigh as much as common ones
            batches = training[draw_evenly(bins[training], (args.embedding_updates, args.embedding_batch_size), rng)]
            fit(self.embedding, args.embedding_lr, batches, loss)  # Alg. 2, line 2
            if np.array_equal(denoised[new], rewards[new]):  # there is no noise to remove
                break
        embedded, rewards = self.embed(frames, held_out), rewards[held_out]  # Alg. 2, line 3: D_u

        points, sample = embedded.cpu().numpy(), draw_evenly(bins[held_out], (2000,), rng)
        if not keep_ids:
            found = choose_clustering(points, rewards, sample, args)  # Alg. 2, line 4
            order = found.rewards.argsort()
        else:  # E has moved, so an old id goes to the new cluster that holds most of its frames
            found, overlap = k_means(len(self.centres), points, rewards, sample), np.zeros([len(self.centres)] * 2)
            old_clusters = self.distances(old_embedded[held_out[sample]]).argmin(1).cpu().numpy()
            np.add.at(overlap, (old_clusters, found.members), 1)
            _, order = linear_sum_assignment(overlap, maximize=True)
        self.centres, self.rewards, self.deviations = (
            embedded.new_tensor(x[order]) for x in found[:3]
        )  # Alg. 2, line 5
        self.train_classifier(embedded, embedded.new_tensor(rewards), rng)

    def train_classifier(self, embedded: Tensor, rewards: Tensor, rng: Generator) -> None:
        """Half of each batch is real (D_l), and half has artificial rewards (D_a)."""
        distances, (low, high) = self.distances(embedded), self.reward_range()
        # Alg. 2, line 6. On a region's boundary the embedding is in doubt, and the reward settles the cluster.
        labels = (EMBEDDING_NATS * distances + ((rewards[:, None] - self.rewards) / self.deviations) ** 2 / 2).argmin(1)
        nearest = distances.argmin(1)

        def loss(batch: np.ndarray) -> Tensor:
            real, fake = np.split(batch, 2)
            clusters, artificial = nearest[fake], rewards.new_empty(len(fake)).uniform_(low, high)  # Alg. 2, line 7
            usual = (artificial - self.rewards[clusters]).abs() <= USUAL_DEVIATIONS * self.deviations[clusters]
            logits = self.logits(embedded[batch], torch.cat([rewards[real], artificial]))  # Alg. 2, line 8
            return F.cross_entropy(logits, 1 + torch.cat([labels[real], clusters.where(usual, UNASSIGNED)]))

        batches = draw_evenly(nearest.cpu().numpy(), (self.args.classifier_updates, 256), rng)
        fit(self.classifier, 1e-2, batches, loss)  # Alg. 2, line 9

    def reward_range(self) -> tuple[float, float]:
        """The known rewards, with room on both sides for new ones."""
        low, high = self.rewards.min().item(), self.rewards.max().item()
        margin = (high - low) / 2 + USUAL_DEVIATIONS * self.deviations.max().item()
        return low - margin, high + margin


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    return points.square().sum(-1, keepdim=True) + others.square().sum(1) - 2 * points @ others.T


def contrastive_loss(embedded: Tensor, rewards: Tensor, args: Args) -> Tensor:
    """Section 5.1's loss, in expectation over a batch's choices of the like state S' and of the unlike states."""
    distances = squared_distances(embedded, embedded)  # [state, other]
    unlike = (rewards[:, None] - rewards).abs() >= args.reward_proximity
    near = (distances * ~unlike).sum(1) / ((~unlike).sum(1) - 1).clamp(min=1)  # less the state itself
    weights = unlike / unlike.sum(1, keepdim=True).clamp(min=1)
    far = (weights * distances).sum(1)
    variance = (weights * (distances - far[:, None]).square()).sum(1)
    return (near + (args.beta - args.negatives * far).square() + args.negatives * variance).mean()


def fit(network: nn.Module, lr: float, batches: np.ndarray, loss: Callable[[np.ndarray], Tensor]) -> None:
    """One Adam step for each batch of indices, at a rate that falls to zero."""
    optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        require_finite(loss(batch)).backward()
        optimiser.step()
        decay.step()


def draw_evenly(groups: np.ndarray, shape: tuple[int, ...], rng: Generator) -> np.ndarray:
    """Indices that give every group the same share, except that a handful of outliers is not blown up to one."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights = 1 / np.maximum(sizes, 0.003 * len(groups))[group]
    return rng.choice(len(groups), shape, p=weights / weights.sum())


def robust_std(errors: np.ndarray) -> float:
    """A standard deviation that ignores outliers, such as frames on a region's boundary."""
    return 1.4826 * float(np.median(np.abs(errors)))


def denoise(points: np.ndarray, rewards: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Swap each reward for the median of its trusted neighbours', if noise can explain the difference."""
    _, neighbours = KDTree(points[trusted]).query(points, range(1, min(15, trusted.sum()) + 1))
    typical = np.median(rewards[trusted][neighbours], 1)
    return np.where(np.abs(rewards - typical) < USUAL_DEVIATIONS * robust_std(rewards - typical), typical, rewards)


class Clustering(NamedTuple):
    centres: np.ndarray  # [cluster, embedding]
    rewards: np.ndarray  # each cluster's usual one
    deviations: np.ndarray  # and its standard deviation
    members: np.ndarray  # the cluster of each point in the sample


def k_means(count: int, points: np.ndarray, rewards: np.ndarray, sample: np.ndarray) -> Clustering:
    """Cluster a sample of the points. A cluster's reward is read from the half of all its points nearest the centre."""
    fitted = KMeans(count, n_init=5, random_state=0).fit(points[sample])
    cluster, distance = fitted.predict(points), fitted.transform(points).min(1)
    cores = [rewards[(cluster == k) & (distance <= np.median(distance[cluster == k]))] for k in range(count)]
    deviations = np.array([max(robust_std(core - np.median(core)), MIN_DEVIATION) for core in cores])
    return Clustering(fitted.cluster_centers_, np.array(list(map(np.median, cores))), deviations, cluster[sample])


def choose_clustering(points: np.ndarray, rewards: np.ndarray, sample: np.ndarray, args: Args) -> Clustering:
    """The best silhouette among the clusterings whose clusters all differ in reward, or else a single cluster."""
    most = min(MAX_PARTIAL_MODELS, len(np.unique(points[sample], axis=0)))
    single, *found = (k_means(count, points, rewards, sample) for count in range(1, most + 1))
    distinct = [each for each in found if np.diff(np.sort(each.rewards)).min() >= args.reward_proximity]
    return max(distinct, key=lambda each: silhouette_score(points[sample], each.members), default=single)


class Detector:
    """A sequential test (CUSUM) of "cluster k's reward is now r", for every cluster and a grid of candidates r.

    It competes with "the reward is one that some cluster is known to give". A frame on a region's boundary can fall in
    the wrong cluster for as long as the arm stays there, but its reward is a known one, so it is never evidence.
    """

    CANDIDATES = 128
    MOST_PER_STEP = 2.0  # nats; a few outliers cannot raise an alarm
    CORE = 0.05  # only frames this close to a centre are weighed
    DRIFT = 0.1  # nats; evidence fades unless it is renewed

    def __init__(self, args: Args, device: torch.device) -> None:
        self.threshold = args.alarm_threshold
        self.evidence = torch.zeros(MAX_PARTIAL_MODELS, self.CANDIDATES, device=device)

    def changed_cluster(
        self, partition: Partition, embedded: Tensor, rewards: Tensor, labels: np.ndarray
    ) -> int | None:
        """The one whose evidence these transitions bring to the threshold, if any. The test then starts afresh."""
        distances, clusters = partition.distances(embedded).min(1)  # Alg. 1, line 17: the nearest centre
        candidates = torch.linspace(*partition.reward_range(), self.CANDIDATES, device=rewards.device)
        to_known = (rewards[:, None] - partition.rewards).square().amin(1, keepdim=True)
        to_new = (rewards[:, None] - candidates).square()  # [env, candidate]
        log_ratio = (to_known - to_new) / (2 * partition.deviations[clusters, None].square())
        most = self.MOST_PER_STEP * rewards.new_tensor(labels == UNASSIGNED)[:, None]  # only anomalies add evidence
        nats = log_ratio.clamp(min=-self.MOST_PER_STEP).minimum(most) - self.DRIFT
        self.evidence.index_add_(0, clusters, nats * (distances < self.CORE)[:, None]).clamp_(min=0)
        strongest, changed = self.evidence.amax(1).max(0)
        if strongest < self.threshold:
            return None
        self.evidence.zero_()
        return int(changed)


# ---------- Replay


class Batch(NamedTuple):
    frames: Tensor  # [time, batch, channel, side, side]
    actions: Tensor  # [time, batch, action]
    rewards: Tensor  # [time, batch]
    labels: Tensor  # [time, batch]: the partial model whose head learns the reward, if any


class Replay:
    """Every frame of the run, stored once, with the action that *led to* it and the reward earned *on reaching* it.

    An episode's first frame has neither. Environments take turns, so frame i is followed by frame i + num_envs.
    This is m_np, and it holds each partial model's index list (IL).
    """

    def __init__(self, args: Args, context: Context) -> None:
        self.args, self.size, shape = args, 0, (context.capacity,)
        self.frames = context.zeros(shape + context.observation_shape, np.uint8)
        self.actions = context.zeros((*shape, context.action_size), np.float32)
        self.rewards = context.zeros(shape, np.float32)
        self.times = context.zeros(shape, np.int32)  # actions since the episode's start
        self.early = array("q")  # the indices of the frames that are early in their episodes
        self.labels = context.zeros(shape, np.int8)
        self.lists, self.classified = [array("q") for _ in range(MAX_PARTIAL_MODELS)], 0

    def latest(self) -> np.ndarray:
        return np.arange(self.size - self.args.num_envs, self.size)

    def add(self, new: Transitions) -> None:
        times = np.where(new.episode_start, 0, self.times[self.latest()] + 1)
        self.size += len(times)
        latest = self.latest()
        self.frames[latest] = new.next_observations
        self.actions[latest], self.rewards[latest], self.times[latest] = new.actions, new.rewards, times
        self.early.extend(latest[times < OPENING_LENGTH].tolist())
        self.labels[latest] = UNASSIGNED

    def unclassified(self) -> np.ndarray:
        return self.classified + np.flatnonzero(self.times[self.classified : self.size])  # first frames have no reward

    def assign(self, labels: np.ndarray) -> None:
        """Put each transition that has not been classified on the list of its label, if it has one."""
        indices, self.classified = self.unclassified(), self.size
        self.labels[indices] = labels
        for label, members in enumerate(self.lists):
            members.extend(indices[labels == label].tolist())

    def clear(self, label: int) -> None:
        self.labels[np.array(self.lists[label])] = UNASSIGNED
        self.lists[label] = array("q")

    def sequences(self, indices: np.ndarray, following: Any) -> np.ndarray:
        """Indices, [time, batch], of sequences in which so many frames follow each of these, if its episode allows."""
        stride, span = self.args.num_envs, self.args.sequence_length - 1
        ends = indices + stride * np.maximum(following, span - self.times[indices])
        ends = np.minimum(ends, self.latest()[indices % stride])
        while (crossing := self.times[ends] < span).any():  # step back to the end of the episode before
            ends -= stride * crossing * (self.times[ends] + 1)
        return ends + stride * np.arange(-span, 1)[:, None]

    def sample(self, rng: Generator) -> np.ndarray:
        """Sequences round frames drawn from each list in turn, but for the share from early in episodes."""
        early = rng.choice(self.early, round(self.args.opening_share * self.args.batch_size))
        lists = [members for members in self.lists if members] or [self.early]
        turns = np.resize(rng.permutation(len(lists)), self.args.batch_size - len(early))
        indices = np.array([*early, *(lists[k][rng.integers(len(lists[k]))] for k in turns)])
        return self.sequences(indices, rng.integers(self.args.sequence_length, size=len(indices)))


# ---------- Networks


def mlp(inputs: int, widths: list[int], layer_norm: bool, outputs: int = 0) -> nn.Sequential:
    """Hidden layers of the given widths, then a linear layer if `outputs` asks for one."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), *([nn.LayerNorm(after), nn.SiLU()] if layer_norm else [nn.ELU()])])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def encoder(args: Args, depth: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """Four convolutions, unless `depth` is 0, then an MLP. Also returns the size of its output."""
    if depth and args.frame_size != 64:
        raise UserError("convolutions need --frame-size 64")
    layers = nn.Sequential()
    for before, after in pairwise([args.channels, depth, 2 * depth, 4 * depth, 8 * depth] if depth else []):
        layers.extend([nn.Conv2d(before, after, 4, 2), nn.ELU()])  # 64 → 31 → 14 → 6 → 2 pixels
    flat = 8 * depth * 2 * 2 if depth else args.channels * args.frame_size**2
    layers.extend([nn.Flatten(), mlp(flat, widths, args.layer_norm, outputs)])
    return layers, outputs or [flat, *widths][-1]


def decoder(args: Args, inputs: int) -> nn.Sequential:
    depth, widths = args.cnn_depth, [args.coder_width] * args.coder_layers
    shape = (32 * depth, 1, 1) if depth else (args.channels, args.frame_size, args.frame_size)
    layers = nn.Sequential(mlp(inputs, widths, args.layer_norm, math.prod(shape)), nn.Unflatten(1, shape))
    if depth:  # 1 → 5 → 13 → 30 → 64 pixels
        for before, after, kernel in [(32, 4, 5), (4, 2, 5), (2, 1, 6)]:
            layers.extend([nn.ConvTranspose2d(before * depth, after * depth, kernel, 2), nn.ELU()])
        layers.append(nn.ConvTranspose2d(depth, args.channels, 6, 2))
    return layers


class RSSM(nn.Module):
    """The recurrent state-space model. A state is the GRU's memory h followed by the categorical latents z."""

    def __init__(self, args: Args, action_size: int, encoded_size: int) -> None:
        super().__init__()
        hidden, stochastic = args.recurrent_size, args.latents * args.classes
        self.sizes, self.classes = [hidden, stochastic], args.classes
        self.inputs = mlp(stochastic + action_size, [hidden], args.layer_norm)
        self.gates = nn.Sequential(nn.Linear(2 * hidden, 3 * hidden), nn.LayerNorm(3 * hidden))
        self.prior = mlp(hidden, [hidden], args.layer_norm, stochastic)
        self.posterior = mlp(hidden + encoded_size, [hidden], args.layer_norm, stochastic)

    def recur(self, states: Tensor, actions: Tensor) -> Tensor:
        """The next h: a GRU with layer normalisation, biased towards keeping its memory."""
        memory, latents = states.split(self.sizes, -1)
        inputs = self.inputs(torch.cat([latents, actions], -1))
        reset, candidate, update = self.gates(torch.cat([inputs, memory], -1)).chunk(3, -1)
        return memory.lerp(torch.tanh(reset.sigmoid() * candidate), (update - 1).sigmoid())

    def sample(self, logits: Tensor) -> Tensor:
        """Straight-through one-hot samples, several times faster than torch.distributions' own."""
        probabilities = logits.unflatten(-1, (-1, self.classes)).softmax(-1)
        fixed = probabilities.detach()
        drawn = (fixed.cumsum(-1)[..., :-1] < torch.rand_like(fixed[..., :1])).sum(-1, keepdim=True)
        return (probabilities + (torch.zeros_like(fixed).scatter_(-1, drawn, 1.0) - fixed)).flatten(-2)

    def observe(self, states: Tensor, actions: Tensor, encoded: Tensor, blind: Any = None) -> tuple[Tensor, Tensor]:
        """The next states given the frames that followed, and the posterior's logits, or where `blind` the prior's."""
        memory = self.recur(states, actions)
        logits = self.posterior(torch.cat([memory, encoded], -1))
        if blind is not None:
            logits = self.prior(memory).where(blind, logits)
        return torch.cat([memory, self.sample(logits)], -1), logits

    def imagine(self, states: Tensor, actions: Tensor) -> Tensor:
        memory = self.recur(states, actions)
        return torch.cat([memory, self.sample(self.prior(memory))], -1)


class WorldModel(nn.Module):
    """m_p (Alg. 1, line 7): one body, n reward heads, and a gate to weigh them. Nothing terminates, so no th."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.encoder, encoded_size = encoder(args, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, encoded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = decoder(args, size)
        self.reward_heads = nn.ModuleList(  # the first n are used
            mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1) for _ in range(MAX_PARTIAL_MODELS)
        )
        self.gate = mlp(size, [args.width] * args.layers, args.layer_norm, MAX_PARTIAL_MODELS)

    def observe(self, frames: Tensor, actions: Tensor, blind: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Filter sequences from an empty state. Returns the states and the posterior's outputs, [time, batch, ...]."""
        encoded = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        steps = [(encoded.new_zeros(frames.shape[1], self.state_size), encoded)]
        for inputs in zip(actions, encoded, [None] * len(frames) if blind is None else blind, strict=True):
            steps.append(self.rssm.observe(steps[-1][0], *inputs))
        states, posteriors = zip(*steps[1:], strict=True)
        return torch.stack(states), torch.stack(posteriors)

    def heads(self, states: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each partial model's reward and the gate's logit for it, both [..., count]."""
        return torch.cat([self.reward_heads[k](states) for k in range(count)], -1), self.gate(states)[..., :count]

    def reward(self, states: Tensor, count: int) -> Tensor:
        rewards, logits = self.heads(states, count)
        return (logits.softmax(-1) * rewards).sum(-1)


class TruncatedNormal:
    """A normal distribution cut to the action range [-1, 1], made from the actor's outputs. torch has none."""

    def __init__(self, outputs: Tensor) -> None:
        mean, std = outputs.chunk(2, -1)
        self.normal = Normal(mean.tanh(), 2 * (std / 2).sigmoid() + 0.1, validate_args=False)  # which would wait
        self.bounds = torch.stack([-torch.ones_like(mean), torch.ones_like(mean)])
        self.below, above = self.normal.cdf(self.bounds)
        self.mass = above - self.below

    def sample(self) -> Tensor:
        """Differentiable in the mean and the deviation."""
        quantiles = self.below + self.mass * torch.rand_like(self.mass)
        return self.normal.icdf(quantiles.clamp(1e-6, 1 - 1e-6)).clamp(-1, 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        return (self.normal.log_prob(actions) - self.mass.log()).sum(-1)

    def entropy(self) -> Tensor:
        low, high = (self.bounds - self.normal.mean) * self.normal.log_prob(self.bounds).exp()
        return (self.normal.entropy() + self.mass.log() + (low - high) / (2 * self.mass)).sum(-1)


class Behaviour:
    def __init__(self, args: Args, state_size: int, action_size: int, device: torch.device) -> None:
        self.actor = mlp(state_size, [args.width] * args.layers, args.layer_norm, 2 * action_size).to(device)
        self.critic = mlp(state_size, [args.width] * args.layers, args.layer_norm, 1).to(device)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.optimisers, self.updates = [adam(self.actor, args.actor_lr), adam(self.critic, args.critic_lr)], 0


def adam(network: nn.Module, lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(network.parameters(), lr, eps=ADAM_EPSILON, weight_decay=WEIGHT_DECAY / lr, fused=True)


def descend(loss: Tensor, *optimisers: torch.optim.Optimizer) -> None:
    loss.backward()
    for optimiser in optimisers:
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], MAX_GRAD_NORM, foreach=True)
        optimiser.step()
        optimiser.zero_grad()


def compiled(function: Callable, args: Args) -> Callable:
    """With --compile, the function and its gradient each become one CUDA graph."""
    if not args.compile:
        return function
    torch._dynamo.config.recompile_limit = 256  # a graph for each shape and set of frozen weights
    graph = torch.compile(function, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def call(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map(Tensor.clone, graph(*inputs))  # a CUDA graph overwrites its outputs

    return call


# ---------- Losses


def kl_loss(posterior: Tensor, prior: Tensor, classes: int) -> Tensor:
    """KL(posterior ‖ prior), from their logits. The prior gets KL_BALANCE of its gradient."""

    def kl(q: Tensor, p: Tensor) -> Tensor:
        return F.kl_div(p, q, reduction="none", log_target=True).sum((-2, -1)).mean().clamp(min=FREE_NATS)

    posterior, prior = (logits.unflatten(-1, (-1, classes)).log_softmax(-1) for logits in (posterior, prior))
    return KL_BALANCE * kl(posterior.detach(), prior) + (1 - KL_BALANCE) * kl(posterior, prior.detach())


def blind_steps(rewards: Tensor, share: float) -> Tensor:
    """Some sequences go blind between a quarter and half of the way. The KL alone teaches rare events too slowly."""
    chosen, start = torch.rand_like(rewards[:2])  # two uniform numbers for each sequence
    time = torch.arange(len(rewards), device=start.device)[:, None]
    return ((chosen < share) & (time >= len(rewards) * (1 + start) / 4))[..., None]  # [time, batch, 1]


def head_losses(predicted: Tensor, gate_logits: Tensor, rewards: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The error of each transition's own head, and the gate's cross-entropy. Both are means over the assigned ones."""
    owned = labels[..., None] == torch.arange(predicted.shape[-1], device=labels.device)  # [..., cluster]
    weights = owned / owned.sum().clamp(min=1)
    return (weights * (predicted - rewards[..., None]) ** 2).sum() / 2, -(weights * gate_logits.log_softmax(-1)).sum()


def model_losses(model: WorldModel, batch: Batch, count: int, frozen: bool, args: Args) -> tuple[Losses, Tensor]:
    """The world model's loss and its terms, and the posterior states."""
    blind = blind_steps(batch.rewards, args.blind_share) if args.blind_share and not frozen else None
    states, posterior = model.observe(batch.frames, batch.actions, blind)
    reward, gate = head_losses(*model.heads(states, count), batch.rewards, batch.labels)
    if frozen:  # the body does not learn, so nothing need be decoded
        return {"model": args.reward_weight * reward, "reward": reward}, states.detach()
    decoded = model.decoder(states.flatten(0, 1))
    frame = F.mse_loss(decoded, batch.frames.flatten(0, 1), reduction="sum") / (2 * len(decoded))
    kl = kl_loss(posterior, model.rssm.prior(states[..., : args.recurrent_size]), args.classes)
    loss = args.pixel_weight * frame + kl + args.reward_weight * (reward + gate)
    return {"model": loss, "frame": frame, "kl": kl, "reward": reward, "gate": gate}, states.detach()


def lambda_returns(rewards: Tensor, next_values: Tensor, discount: float, return_lambda: float) -> Tensor:
    """Row t of the inputs is for the state that action t reached, and of the result for its origin."""
    returns = [next_values[-1]]
    for reward, next_value in zip(rewards.unbind()[::-1], next_values.unbind()[::-1], strict=True):
        returns.append(reward + discount * next_value.lerp(returns[-1], return_lambda))
    return torch.stack(returns[:0:-1])


def behaviour_losses(rssm: RSSM, reward: Callable, behaviour: Behaviour, starts: Tensor, args: Args) -> Losses:
    """Imagine from the starts. The actor climbs the λ-returns, and the critic regresses on them."""
    through_dynamics, trajectory, actions = args.actor_gradient == "dynamics", [starts], []
    with torch.set_grad_enabled(through_dynamics):
        for _ in range(args.horizon):
            actions.append(TruncatedNormal(behaviour.actor(trajectory[-1].detach())).sample())
            trajectory.append(rssm.imagine(trajectory[-1], actions[-1]))
        states = torch.stack(trajectory)  # [horizon + 1, start, state]
        rewards, next_values = args.reward_scale * reward(states[1:]), behaviour.target_critic(states[1:])[..., 0]
        returns = lambda_returns(rewards, next_values, args.discount, RETURN_LAMBDA)

    origins = states[:-1].detach()
    policy, values = TruncatedNormal(behaviour.actor(origins)), behaviour.critic(origins)[..., 0]
    objective = returns if through_dynamics else policy.log_prob(torch.stack(actions)) * (returns - values.detach())
    weights = args.discount ** torch.arange(args.horizon, device=starts.device)[:, None]
    return {
        "actor": -(weights * (objective + args.entropy_weight * policy.entropy())).mean(),
        "critic": (weights * (values - returns.detach()).square()).mean() / 2,
    }


# ---------- Agent


class Agent:
    def __init__(self, args: Args, context: Context) -> None:  # Alg. 1, lines 3 to 10
        self.args, self.device, self.rng, self.action_size = args, context.device, context.rng, context.action_size
        self.replay = Replay(args, context)
        self.mean_frame = torch.full(context.observation_shape, 127.5, device=self.device)
        self.partition, self.detector = Partition(args, self.device), Detector(args, self.device)
        self.changed: int | None = None  # k_req_upd. Algorithm 1's `phase` is 1 while this is None, and then 2
        self.model = WorldModel(args, self.action_size).to(self.device)
        self.optimiser = adam(self.model, args.model_lr)
        self.behaviour = Behaviour(args, self.model.state_size, self.action_size, self.device)
        self.states = self.mean_frame.new_zeros(args.num_envs, self.model.state_size)  # while training
        self.model_losses, self.behaviour_losses = compiled(model_losses, args), compiled(behaviour_losses, args)

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=True)

    def pixels(self, frames: np.ndarray) -> Tensor:
        return self.upload(frames).float().sub_(self.mean_frame).div_(self.args.pixel_scale)

    def frames(self, indices: np.ndarray) -> Tensor:
        return self.pixels(self.replay.frames[indices])

    def calibrate(self) -> None:
        if self.args.subtract_mean_frame:
            self.mean_frame = self.upload(self.replay.frames[: self.replay.size].mean(0)).float()

    def reward(self, states: Tensor) -> Tensor:
        return self.model.reward(states, len(self.partition.centres))

    def random_actions(self) -> np.ndarray:
        last = self.replay.actions[latest := self.replay.latest()]
        hold = (self.rng.random(len(last)) < self.args.hold_probability) & (self.replay.times[latest] > 0)
        return np.where(hold[:, None], last, self.rng.uniform(-1, 1, last.shape)).astype(np.float32)

    @torch.no_grad()
    def act(self) -> np.ndarray:
        """Noisy actions for the latest frames."""
        latest = self.replay.latest()
        states = self.states * self.upload(self.replay.times[latest][:, None] > 0)  # an episode starts from nothing
        encoded = self.model.encoder(self.frames(latest))
        self.states, _ = self.model.rssm.observe(states, self.upload(self.replay.actions[latest]), encoded)
        actions = TruncatedNormal(self.behaviour.actor(self.states)).sample()
        return (actions + self.args.action_noise * torch.randn_like(actions)).clamp(-1, 1).cpu().numpy()

    def embed(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """E(S) and R."""
        return self.partition.embed(self.frames, indices), self.upload(self.replay.rewards[indices])

    def discover(self) -> None:
        """Run Algorithm 2 on the random steps (D), with some from the lists after an alarm. Then assign D."""
        replay, new = self.replay, self.replay.unclassified()
        # Long lists are thinned, or their frames from just outside the changed region would swamp the few inside it.
        data = np.concatenate([new, *(self.rng.permutation(members)[: 4 * len(new)] for members in replay.lists)])
        rewards, labels, keep_ids = replay.rewards[data], replay.labels[data], self.changed is not None
        self.partition.discover(lambda some: self.frames(data[some]), rewards, labels, keep_ids, self.rng)
        replay.assign(self.partition.classify(*self.embed(new)))

    def learn_model(self) -> tuple[Losses, Tensor]:
        """One update. Returns its losses, and the batch's states to imagine from."""
        replay, indices = self.replay, self.replay.sample(self.rng)  # Alg. 1, lines 27 and 35; for 31, labels mask
        columns = replay.actions[indices], replay.rewards[indices], replay.labels[indices]
        batch = Batch(self.frames(indices), *map(self.upload, columns))
        frozen = self.changed is not None  # lines 25 and 30
        self.model.requires_grad_(not frozen)
        if self.changed is not None:  # line 33
            self.model.reward_heads[self.changed].requires_grad_()
        losses, states = self.model_losses(self.model, batch, len(self.partition.centres), frozen, self.args)
        descend(losses["model"], self.optimiser)
        return losses, states.flatten(0, 1)

    def learn_behaviour(self, starts: Tensor) -> Losses:
        behaviour, rssm = self.behaviour, self.model.requires_grad_(False).rssm
        losses = self.behaviour_losses(rssm, self.reward, behaviour, starts, self.args)
        descend(losses["actor"] + losses["critic"], *behaviour.optimisers)
        if behaviour.updates % self.args.target_every == 0:
            behaviour.target_critic.load_state_dict(behaviour.critic.state_dict())
        behaviour.updates += 1
        return losses

    def evaluation_policy(self, episodes: int) -> Policy:
        """The actor's likeliest actions, with a memory of its own."""
        states, actions = (self.states.new_zeros(episodes, size) for size in (self.model.state_size, self.action_size))

        def policy(observations: np.ndarray) -> np.ndarray:
            nonlocal states, actions
            states, _ = self.model.rssm.observe(states, actions, self.model.encoder(self.pixels(observations)))
            actions = TruncatedNormal(self.behaviour.actor(states)).normal.mean
            return actions.cpu().numpy()

        return policy

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the run's maps: the reward that the model sees after three looks at each frame, and whose it is."""
        states, _ = self.model.observe(
            torch.stack([self.pixels(observations)] * 3), self.upload(np.stack([actions] * 3))
        )
        return self.reward(states[-1]), self.model.heads(states[-1], len(self.partition.centres))[1].argmax(1)


def train(args: Args, experiment: Experiment) -> None:
    """Algorithm 1. Between two turns of one of its loops, the experiment evaluates, saves or stops."""
    agent = experiment.begin(Agent)  # lines 3 to 10
    while experiment.going:  # once at the start (lines 1 and 2), and again after each alarm (lines 19 to 21)
        first = agent.changed is None
        for _ in experiment.steps("exploration", args.random_steps if first else args.alarm_random_steps):
            agent.replay.add(experiment.step(agent.random_actions()))  # lines 1 and 19
        if experiment.once("discovery"):  # on each pass
            if first:
                agent.calibrate()
            elif args.reset_behaviour:  # an actor that has settled on the old goal seldom tries anything else
                agent.behaviour = Behaviour(args, agent.model.state_size, agent.action_size, agent.device)
            agent.discover()  # lines 2, 20 and 21
            experiment.log_partial_models(agent.partition.rewards.tolist())
        for _ in experiment.repeat("pretraining", args.pretrain_updates if first else args.refit_updates):
            experiment.log(agent.learn_model()[0])

        for _ in experiment.steps("learning"):  # lines 11 to 13 and 37; the environments reset themselves
            agent.replay.add(experiment.step(agent.act()))  # lines 14 and 23
            embedded, rewards = agent.embed(agent.replay.unclassified())
            labels = agent.partition.classify(embedded, rewards)  # lines 15 and 22
            if (changed := agent.detector.changed_cluster(agent.partition, embedded, rewards, labels)) is not None:
                agent.changed = changed  # lines 16 and 17
                agent.replay.clear(changed)  # line 18
                experiment.log_alarm(changed)
                break  # to line 19, above
            agent.replay.assign(labels)  # line 24
            for _ in experiment.every(args.train_every):
                losses, states = agent.learn_model()  # lines 25 to 28, or 30 to 33
                experiment.log(losses | agent.learn_behaviour(states))  # lines 29 and 34 to 36


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
