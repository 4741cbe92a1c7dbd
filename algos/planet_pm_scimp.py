"""PlaNet with scalable partial models (PM-ScImp), from pixels, on the LoCA benchmark.

PlaNet (Hafner et al., 2019) learns a recurrent world model from replayed sequences, and picks each action by searching
that model's imagination. It has no actor and no critic.

Partial models (Alver et al., "Partial Models for Building Adaptive Model-Based Reinforcement Learning Agents",
section 5.2) cluster the states by their rewards. Each cluster has its own index list and its own reward head. When a
cluster's reward changes, its list is cleared and its head alone is retrained. `train`, at the end, is Algorithm 1.

    python algos/planet_pm_scimp.py --env reacher-loca

Departures from the paper (docs/planet.md lists them all, with what `quick` adds):
- C is written in closed form. An alarm needs anomalies in several episodes, and the random steps must confirm it.
- Each alarm has only that cluster's reward discovered again. With `quick`, learning follows at once.
- A learned gate weighs the heads, because an imagined state has no reward to be classified by.
- Where Algorithm 1 loops over the n lists, one batch draws equally from each. E sees the frame that a step reaches.
- There is no Q to update (lines 29 and 34 to 36). With `quick`, one search per episode is refined as it goes.
"""

from __future__ import annotations

import itertools
import math
from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist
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
    random_steps: Count = 1_536_000  # steps of the random policy at the start (m)
    hold_probability: Fraction = 0.4  # chance that the random policy keeps its last action
    pretrain_updates: Natural = 6000  # updates of the world model straight after the random steps
    train_every: Count = 64  # steps per update from then on
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Partial models
    reward_proximity: Positive = 0.6  # rewards closer than this are alike (p)
    alarm_threshold: Positive = 12  # how far a cluster's anomalous transitions must get ahead of its usual ones
    alarm_random_steps: Natural = 512  # steps of the random policy that then confirm an alarm (m)
    refit_updates: Natural = 150  # updates of the cleared head straight after those steps
    embedding_rounds: Count = 1  # times that discovery denoises the rewards and trains the embedding (E)
    embedding_cnn_depth: Few = 0  # channels of the embedding's first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 1500  # updates of the embedding
    embedding_batch_size: Size = 192  # frames in each of those updates
    embedding_lr: Positive = 2e-3  # learning rate of the embedding
    negatives: Count = 1  # unlike states that the contrastive loss sums over
    beta: Positive = 1.0  # what their squared distances should add up to (β)

    # World model
    bit_depth: Literal[3, 4, 5, 6, 7, 8] = 8  # bits kept of each pixel; noise stands in for the others
    subtract_mean_frame: bool = True  # centre frames on the mean of the random steps, rather than on grey
    pixel_scale: Positive = 64.0  # what centred pixels are divided by
    cnn_depth: Few = 0  # channels of the encoder's first convolution; 0 for none
    coder_layers: Few = 2  # dense layers in the encoder and in the decoder
    coder_width: Size = 192  # units in each of those layers
    recurrent_size: Size = 96  # size of the deterministic state (h) and of the layers round it
    latents: Size = 12  # Gaussian variables in the stochastic state (z)
    head_layers: Few = 1  # hidden layers of each reward head
    head_width: Size = 32  # units in each of those layers
    layers: Few = 2  # hidden layers of the gate
    width: Size = 96  # units in each of those layers
    predict_termination: bool = False  # learn where episodes terminate; Reacher's never do
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ReLU

    # Model learning
    batch_size: Size = 26  # sequences in a batch
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share of the sequences taken from early in an episode, where states vary most
    pixel_weight: NonNegative = 2.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the rewards' and of the gate's
    free_nats: NonNegative = 1.0  # KL that costs nothing
    model_lr: Positive = 3e-4  # learning rate of the world model
    pretrain_boost: Positive = 10.0  # factor on it for half of the pretraining, which falls to 1 over the rest
    adam_epsilon: Positive = 1e-5  # Adam's ε
    max_grad_norm: Positive = 100.0  # gradients are clipped to this norm

    # Planning
    memory_length: Count = 4  # the state restarts after so many actions: past --sequence-length it drifts
    horizon: Size = 10  # actions in a plan (H)
    later_horizon: Size = 2  # at most so many in a refinement, once an episode is H actions old
    iterations: Size = 4  # rounds of the cross-entropy method in a search (I)
    candidates: Size = 500  # plans tried in a round (J)
    elites: Size = 8  # the best of them, to which the next round is fitted (K)
    searches: Count = 2  # so many actions at the start of an episode get a search; later ones refine the last plan
    refine_candidates: Size = 32  # plans tried in a round of refinement
    refine_deviation: Positive = 0.5  # of the actions in its first round; a search starts from 1
    plans_at_once: Count = 1024  # imagined together, over all environments; a CPU wants them in its cache, a GPU many
    tail_steps: NonNegative = 10.0  # in a search, a plan's last reward counts this many more times
    action_cost: NonNegative = 1.0  # a plan pays this much for each squared unit of action
    imagination_noise: NonNegative = 0.0  # factor on the deviation of imagined latents

    def check(self) -> None:
        super().check()
        if not 2 <= self.sequence_length <= min(1000, self.random_steps // self.num_envs) // self.action_repeat:
            raise UserError("--sequence-length must be 2 or more, and fit in 1000 steps and in --random-steps")
        if self.random_steps < 100 * self.action_repeat:
            raise UserError("--random-steps must cover at least 100 actions")
        if self.elites > self.candidates:
            raise UserError("--elites must be at most --candidates")

    def activations(self) -> float:
        frame = 4 * self.channels * self.frame_size**2 + 5000 * self.cnn_depth
        state = 8 * (self.latents + 2 * self.recurrent_size + self.head_width * self.head_layers)
        plans = self.plans_at_once + max(self.num_envs, self.final_episodes) * self.candidates * self.horizon / 100
        return (
            self.batch_size * self.sequence_length * (frame + state) + plans * state + 10 * self.embedding_batch_size**2
        )


PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(phase1_steps=1_552_000, phase2_steps=64_000, eval_episodes=16, final_episodes=64, action_repeat=8),
    "quick random-reacher-loca": dict(channels=3),  # untuned: the paper runs PlaNet on Reacher alone
    "quick gymnasium": dict(
        phase1_steps=24_000, phase2_steps=16_000, eval_every=4_000, eval_episodes=4, final_episodes=30,
        num_envs=8, action_repeat=2, random_steps=16_000, pretrain_updates=2500, train_every=4,
        predict_termination=True, batch_size=12, sequence_length=30, coder_width=64,
        pixel_weight=200.0, reward_weight=100.0, free_nats=0.0, model_lr=5e-4, pretrain_boost=6.0,
        horizon=8, iterations=3, candidates=100, searches=10**6, memory_length=10**6, tail_steps=0.0, action_cost=0.0,
    ),
    "paper": dict(  # Table 9, and PlaNet's own code
        phase1_steps=300_000, phase2_steps=200_000, eval_every=15_000, eval_episodes=5, final_episodes=32,
        threads=0, renderer="mujoco", num_envs=1, action_repeat=4, frame_size=64, channels=3,
        random_steps=25_000, hold_probability=0.0, pretrain_updates=100, train_every=10,
        bit_depth=5, subtract_mean_frame=False, pixel_scale=255.0, cnn_depth=32, coder_layers=0, recurrent_size=200,
        latents=30, head_layers=3, head_width=300, layer_norm=False,
        batch_size=50, sequence_length=50, opening_share=0.0, pixel_weight=1.0, free_nats=3.0,
        model_lr=1e-3, pretrain_boost=1.0, adam_epsilon=1e-4, max_grad_norm=1000.0,
        horizon=12, iterations=10, candidates=1000, elites=100, searches=1000, memory_length=1000,
        plans_at_once=32_000, tail_steps=0.0, action_cost=0.0, imagination_noise=1.0,
        embedding_cnn_depth=32, embedding_width=512, embedding_size=32, embedding_lr=1e-4,  # Table 11
        embedding_updates=3906, embedding_batch_size=160, negatives=128, beta=50.0,
        alarm_random_steps=25_000, refit_updates=0, layers=3, width=300,
    ),
    "smoke": dict(
        phase1_steps=32_000, phase2_steps=8_000, eval_every=4_000, first_eval=4_000, eval_episodes=2, final_episodes=4,
        action_repeat=10, frame_size=16, random_steps=28_000, hold_probability=0.6, pretrain_updates=10,
        train_every=320, coder_width=32, recurrent_size=16, latents=4, head_width=8, batch_size=6, sequence_length=4,
        horizon=3, iterations=2, candidates=8, elites=2, refine_candidates=8,
        embedding_updates=300, embedding_batch_size=96, embedding_lr=3e-3,
        alarm_random_steps=3_200, refit_updates=2, width=16,
    ),
    "smoke random-reacher-loca": dict(channels=3),
}  # fmt: skip

OPENING_LENGTH = 12  # frames that count as early in an episode
REFINE_ITERATIONS, REFINE_ELITES = 2, 6  # as --iterations and --elites, in refining a plan


# ---------- Partial models

MAX_PARTIAL_MODELS = 6  # the largest n to consider
UNASSIGNED = -1  # the label of a transition that is on no list
MIN_DEVIATION = 0.1  # of the rewards' noise, so that exact rewards have a usual range too
USUAL_DEVIATIONS = 3.0  # a reward further than this from its cluster's is anomalous
EMBEDDING_NATS = 20.0  # the log-odds for a cluster at its centre, before the reward is seen
CORE = 0.05  # a transition this near a centre is taken to be in that cluster's region
EPISODE_VOTES = 3  # the most that an episode counts, either way: it may show one misplaced state again and again


class Partition:
    """Algorithm 2 (ICOC) and what it returns. `inputs` fetches what E sees of some transitions, by their indices."""

    def __init__(self, args: Args, embedding: nn.Module) -> None:
        self.args, self.embedding = args, embedding  # E
        self.centres, self.rewards = np.zeros((1, args.embedding_size)), np.zeros(1)  # CC, [n, embedding] and [n]
        self.deviation = MIN_DEVIATION  # of a reward from its cluster's

    @torch.no_grad()
    def embed(self, inputs: Callable, indices: np.ndarray) -> np.ndarray:
        parts = np.split(indices, range(256, len(indices), 256))
        return require_finite(np.concatenate([self.embedding(inputs(part)).cpu().numpy() for part in parts]))

    def discover(self, inputs: Callable, indices: np.ndarray, rewards: np.ndarray, rng: Generator) -> None:
        args, points = self.args, self.embed(inputs, indices)  # even untrained, E keeps like states close

        def loss(batch: np.ndarray) -> Tensor:
            embedded = self.embedding(inputs(indices[batch]))
            return contrastive_loss(embedded, embedded.new_tensor(denoised[batch]), proximity, args)

        for _ in range(args.embedding_rounds):
            denoised, noise = denoise(points, rewards)
            proximity = max(args.reward_proximity, 2.5 * noise)  # or E would learn what is left of the noise
            bins = np.round(denoised / proximity)  # rare rewards must weigh as much as common ones
            batches = draw_evenly(bins, (args.embedding_updates, args.embedding_batch_size), rng)
            fit(self.embedding, args.embedding_lr, batches, loss)  # Alg. 2, line 2
            points = self.embed(inputs, indices)  # line 3: D_u is these and the rewards
            if not noise:
                break
        sample = draw_evenly(bins, (2000,), rng)
        self.centres, self.rewards = choose_clusters(points, rewards, sample, proximity)  # lines 4 and 5
        errors = rewards - self.rewards[cdist(points, self.centres).argmin(1)]  # line 6
        self.deviation = max(robust_std(errors), MIN_DEVIATION)  # line 9: all that C needs
        if self.deviation > max(2 * noise, MIN_DEVIATION):  # dense rewards, which no regions explain
            self.centres, self.rewards = self.centres[:1], np.median(rewards, keepdims=True)

    def classify(self, points: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """C(E(S), R), in closed form: every reward outside a cluster's usual range stands for D_a (lines 7 and 8).

        Returns each transition's cluster, and its votes, [transition, cluster]: in a cluster's core 1 if the reward is
        anomalous and -1 if not, and elsewhere 0. With n = 1 there are no votes.
        """
        gap = pdist(self.centres, "sqeuclidean").min(initial=math.inf)  # the unit of squared distances
        distances = cdist(points, self.centres, "sqeuclidean") / gap
        errors = np.abs(rewards[:, None] - self.rewards) / self.deviation
        # On a region's boundary E is in doubt, and a known reward settles the cluster. An unknown one says nothing.
        labels = (EMBEDDING_NATS * distances + np.minimum(errors**2 / 2, 2 * EMBEDDING_NATS)).argmin(1)
        return labels, np.where(errors > USUAL_DEVIATIONS, 1, -1) * (distances < CORE) * (len(self.centres) > 1)


def contrastive_loss(embedded: Tensor, rewards: Tensor, proximity: float, args: Args) -> Tensor:
    """Section 5.1's loss, in expectation over a batch's choices of the like state S' and of the unlike states."""
    norms = embedded.square().sum(1)
    distances = norms[:, None] + norms - 2 * embedded @ embedded.T  # squared, [state, other]
    unlike = (rewards[:, None] - rewards).abs() >= proximity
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
    """A standard deviation that ignores outliers, such as states on a region's boundary."""
    return 1.4826 * float(np.median(np.abs(errors)))


def denoise(points: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, float]:
    """Swap each reward for the median of its neighbours', if noise can explain the difference. Also returns σ."""
    neighbours = rewards[KDTree(points).query(points, 15)[1]]
    typical, nearest = np.median(neighbours, 1), np.median(neighbours[:, :5], 1)
    noise = robust_std(rewards - typical)
    typical = np.where(np.abs(nearest - typical) > 2.5 * noise, nearest, typical)  # a region with only a few visits
    return np.where(np.abs(rewards - typical) < 5 * noise, typical, rewards), noise  # E would memorise an outlier


def usual_reward(cluster: int, centres: np.ndarray, points: np.ndarray, rewards: np.ndarray) -> float:
    """Read from the half of the cluster's points that is nearest its centre."""
    distances = cdist(points, centres)
    own = distances.argmin(1) == cluster
    return float(np.median(rewards[own & (distances[:, cluster] <= np.median(distances[own, cluster]))]))


def choose_clusters(
    points: np.ndarray, rewards: np.ndarray, sample: np.ndarray, proximity: float
) -> tuple[np.ndarray, ...]:
    """Centres and rewards, lowest first, of the sample's best k-means clustering in which no two rewards are alike."""
    found = {}
    for count in range(1, min(MAX_PARTIAL_MODELS, len(np.unique(points[sample], axis=0))) + 1):
        fitted = KMeans(count, n_init=5, random_state=0).fit(points[sample])
        usual = np.array([usual_reward(k, fitted.cluster_centers_, points, rewards) for k in range(count)])
        if (np.diff(np.sort(usual)) >= proximity).all():
            quality = silhouette_score(points[sample], fitted.labels_) if count > 1 else -1
            found[quality] = fitted.cluster_centers_[usual.argsort()], np.sort(usual)
    return found[max(found)]


class Detector:
    """A sequential test (CUSUM) of each cluster's reward, which adds up the votes of episodes."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.running = np.zeros((args.num_envs, MAX_PARTIAL_MODELS), int)  # the votes of the episodes under way
        self.ended, self.evidence = np.zeros((2, MAX_PARTIAL_MODELS), int)  # of the others, at least 0; and of all
        self.onsets = np.zeros(MAX_PARTIAL_MODELS, int)  # the index in the replay at which the evidence began

    def suspects_change(self, votes: np.ndarray, episode_start: np.ndarray, index: int) -> bool:
        """Whether a step's votes bring some cluster's evidence to the threshold. `index` is where that step is."""
        self.onsets[self.evidence <= 0] = index
        self.ended = np.maximum(self.ended + self.running[episode_start].sum(0), 0)
        self.running[~episode_start, : votes.shape[1]] += votes
        self.running = self.running.clip(-EPISODE_VOTES, EPISODE_VOTES) * ~episode_start[:, None]
        self.evidence = self.ended + self.running.sum(0)
        return bool(self.evidence.max() >= self.args.alarm_threshold)


# ---------- Replay


class Batch(NamedTuple):
    frames: Tensor  # [time, batch, channel, side, side]
    actions: Tensor  # [time, batch, action]
    rewards: Tensor  # [time, batch]
    terminated: Tensor  # [time, batch]
    labels: Tensor  # [time, batch]: the partial model whose head learns the reward, if any


class Replay:
    """Every frame of the run, stored once, with the action that *led to* it and the reward earned *on reaching* it.

    An episode's first frame has neither. Environments take turns, so frame i is followed by frame i + num_envs.
    This is m_np, and it holds each partial model's index list (IL).
    """

    def __init__(self, args: Args, context: Context) -> None:
        self.args, self.size, shape = args, 0, (context.capacity,)
        vectors = len(context.observation_shape) == 1  # they stand in for frames
        self.frames = context.zeros(shape + context.observation_shape, np.float32 if vectors else np.uint8)
        self.actions = context.zeros((*shape, context.action_size), np.float32)
        self.rewards, self.terminated = context.zeros(shape, np.float32), context.zeros(shape, bool)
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
        self.frames[latest], self.terminated[latest] = new.next_observations, new.terminated
        self.actions[latest], self.rewards[latest], self.times[latest] = new.actions, new.rewards, times
        self.early.extend(latest[times < OPENING_LENGTH].tolist())
        self.labels[latest] = UNASSIGNED

    def unclassified(self) -> np.ndarray:
        return self.classified + np.flatnonzero(self.times[self.classified : self.size])  # first frames have no reward

    def assign(self, labels: np.ndarray) -> None:
        """Put each transition that has not been classified on the list of its label."""
        indices, self.classified = self.unclassified(), self.size
        self.labels[indices] = labels
        for label, members in enumerate(self.lists):
            members.extend(indices[labels == label].tolist())

    def clear(self, label: int, since: int) -> None:
        """Empty a list. The transitions from `since` on, which raised the alarm, are to be classified again."""
        self.labels[np.array(self.lists[label])] = UNASSIGNED
        self.lists[label], self.classified = array("q"), since
        for members in self.lists:
            del members[bisect_left(members, since) :]

    def sequences(self, indices: np.ndarray, following: Any) -> np.ndarray:
        """Indices, [time, batch], of sequences in which so many frames follow each of these, if its episode allows.

        An episode that is too short has its first frame repeated, so that the newest rewards can be learned at once.
        """
        stride, span = self.args.num_envs, self.args.sequence_length - 1
        firsts = indices - stride * self.times[indices]
        ends = np.maximum(indices + stride * following, firsts + stride * span)
        ends = np.minimum(ends, self.latest()[indices % stride])
        while (crossing := ends - stride * self.times[ends] > firsts).any():  # step back to the episode before
            ends -= stride * crossing * (self.times[ends] + 1)
        return np.maximum(ends + stride * np.arange(-span, 1)[:, None], firsts)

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
        layers.extend([nn.Linear(before, after), *([nn.LayerNorm(after), nn.SiLU()] if layer_norm else [nn.ReLU()])])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def encoder(args: Args, shape: tuple, depth: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """Four convolutions, unless `depth` is 0, then an MLP. Also returns the size of its output."""
    if depth and shape[1:] != (64, 64):
        raise UserError("convolutions need frames, and --frame-size 64")
    layers = nn.Sequential()
    for before, after in pairwise([args.channels, depth, 2 * depth, 4 * depth, 8 * depth] if depth else []):
        layers.extend([nn.Conv2d(before, after, 4, 2), nn.ReLU()])  # 64 → 31 → 14 → 6 → 2 pixels
    flat = 8 * depth * 2 * 2 if depth else math.prod(shape)
    layers.extend([nn.Flatten(), mlp(flat, widths, args.layer_norm, outputs)])
    return layers, outputs or [flat, *widths][-1]


def decoder(args: Args, inputs: int, shape: tuple) -> nn.Sequential:
    depth, widths = args.cnn_depth, [args.coder_width] * args.coder_layers
    shape = (32 * depth, 1, 1) if depth else shape
    layers = nn.Sequential(mlp(inputs, widths, args.layer_norm, math.prod(shape)), nn.Unflatten(1, shape))
    if depth:  # 1 → 5 → 13 → 30 → 64 pixels
        for before, after, kernel in [(32, 4, 5), (4, 2, 5), (2, 1, 6)]:
            layers.extend([nn.ConvTranspose2d(before * depth, after * depth, kernel, 2), nn.ReLU()])
        layers.append(nn.ConvTranspose2d(depth, args.channels, 6, 2))
    return layers


def gaussian(outputs: Tensor) -> Normal:
    """The distribution that the prior's or the posterior's outputs stand for."""
    mean, raw = outputs.chunk(2, -1)
    return Normal(mean, F.softplus(raw) + 0.1, validate_args=False)  # validating would wait for the GPU


class RSSM(nn.Module):
    """The recurrent state-space model. A state is the GRU's memory h followed by the Gaussian latents z."""

    def __init__(self, args: Args, action_size: int, encoded_size: int) -> None:
        super().__init__()
        hidden = args.recurrent_size
        self.sizes = [hidden, args.latents]
        self.inputs = mlp(args.latents + action_size, [hidden], args.layer_norm)
        self.gru = nn.GRUCell(hidden, hidden)
        self.prior = mlp(hidden, [hidden], args.layer_norm, 2 * args.latents)
        self.posterior = mlp(hidden + encoded_size, [hidden], args.layer_norm, 2 * args.latents)
        self.termination = mlp(sum(self.sizes), [hidden], args.layer_norm, 1) if args.predict_termination else None

    def continues(self, states: Tensor) -> Tensor:
        """The chance that the episode goes on from each state."""
        return (-self.termination(states)[..., 0]).sigmoid() if self.termination else torch.ones_like(states[..., 0])

    def termination_loss(self, states: Tensor, terminated: Tensor) -> Tensor:
        if not self.termination:
            return states.new_zeros(())
        return F.binary_cross_entropy_with_logits(self.termination(states)[..., 0], terminated.float())

    def recur(self, states: Tensor, actions: Tensor) -> Tensor:
        """The next h. The GRU is written out, because CUDA's fused cell cannot be compiled."""
        gru, (memory, latents) = self.gru, states.split(self.sizes, -1)
        inputs = F.linear(self.inputs(torch.cat([latents, actions], -1)), gru.weight_ih, gru.bias_ih).chunk(3, -1)
        kept = F.linear(memory, gru.weight_hh, gru.bias_hh).chunk(3, -1)
        reset, update = (kept[0] + inputs[0]).sigmoid(), (kept[1] + inputs[1]).sigmoid()
        candidate = (inputs[2] + kept[2] * reset).tanh()
        return (memory - candidate) * update + candidate

    def sample(self, outputs: Tensor, noise: float = 1.0) -> Tensor:
        latents = gaussian(outputs)
        return latents.loc.addcmul(latents.scale, torch.randn_like(latents.loc), value=noise)

    def observe(self, states: Tensor, actions: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """The next states given the frames that followed, and the posterior's outputs."""
        memory = self.recur(states, actions)
        outputs = self.posterior(torch.cat([memory, encoded], -1))
        return torch.cat([memory, self.sample(outputs)], -1), outputs

    def imagine(self, states: Tensor, actions: Tensor, noise: float) -> Tensor:
        memory = self.recur(states, actions)
        return torch.cat([memory, self.sample(self.prior(memory), noise)], -1)


class WorldModel(nn.Module):
    """m_p (Alg. 1, line 7): one body, n reward heads, and a gate to weigh them. th is in the RSSM."""

    def __init__(self, args: Args, shape: tuple, action_size: int) -> None:
        super().__init__()
        self.encoder, encoded_size = encoder(args, shape, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, encoded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = decoder(args, size, shape)
        self.reward_heads = nn.ModuleList(  # the first n are used
            mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1) for _ in range(MAX_PARTIAL_MODELS)
        )
        self.gate = mlp(size, [args.width] * args.layers, args.layer_norm, MAX_PARTIAL_MODELS)

    def observe(self, frames: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Filter sequences from an empty state. Returns the states and the posterior's outputs, [time, batch, ...]."""
        encoded = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        steps = [(encoded.new_zeros(frames.shape[1], self.state_size), encoded)]
        for inputs in zip(actions, encoded, strict=True):
            steps.append(self.rssm.observe(steps[-1][0], *inputs))
        states, posteriors = zip(*steps[1:], strict=True)
        return torch.stack(states), torch.stack(posteriors)

    def heads(self, states: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each partial model's reward and the gate's logit for it, both [..., count]."""
        return torch.cat([self.reward_heads[k](states) for k in range(count)], -1), self.gate(states)[..., :count]

    def reward(self, states: Tensor, count: int) -> Tensor:
        rewards, logits = self.heads(states, count)
        return (logits.softmax(-1) * rewards).sum(-1)


def pretraining_lr(update: int, args: Args) -> float:
    """Up from --model-lr, level, and back down to it. A high rate learns fast, but leaves the model noisy."""
    share = min(update / 100, 1, 2 - 2 * (update + 1) / args.pretrain_updates)
    return args.model_lr * (1 + share * (args.pretrain_boost - 1))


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


def kl_loss(posterior: Tensor, prior: Tensor, free_nats: float) -> Tensor:
    """KL(posterior ‖ prior), from the two networks' outputs. Each step has its own free nats."""
    q, p = gaussian(posterior), gaussian(prior)
    ratio = (q.scale / p.scale).pow(2)  # written out, because torch's kl_divergence cannot be compiled
    return (0.5 * (ratio + ((q.loc - p.loc) / p.scale).pow(2) - 1 - ratio.log())).sum(-1).clamp(min=free_nats).mean()


def head_losses(predicted: Tensor, gate_logits: Tensor, rewards: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The error of each transition's own head, and the gate's cross-entropy. Both are means over the assigned ones."""
    owned = labels[..., None] == torch.arange(predicted.shape[-1], device=labels.device)  # [..., cluster]
    weights = owned / owned.sum().clamp(min=1)
    return (weights * (predicted - rewards[..., None]) ** 2).sum() / 2, -(weights * gate_logits.log_softmax(-1)).sum()


def model_losses(model: WorldModel, batch: Batch, count: int, frozen: bool, args: Args) -> Losses:
    """The world model's loss and its terms."""
    states, posterior = model.observe(batch.frames, batch.actions)
    reward, gate = head_losses(*model.heads(states, count), batch.rewards, batch.labels)
    if frozen:  # the body does not learn, so nothing need be decoded
        return {"model": args.reward_weight * reward, "reward": reward}
    decoded = model.decoder(states.flatten(0, 1))
    frame = F.mse_loss(decoded, batch.frames.flatten(0, 1), reduction="sum") / (2 * len(decoded))
    kl = kl_loss(posterior, model.rssm.prior(states[..., : args.recurrent_size]), args.free_nats)
    termination = model.rssm.termination_loss(states, batch.terminated)
    loss = args.pixel_weight * frame + kl + args.reward_weight * (reward + gate + termination)
    return {"model": loss, "frame": frame, "kl": kl, "reward": reward, "gate": gate}


# ---------- Planning


def imagined_returns(
    rssm: RSSM, reward: Callable, starts: Tensor, plans: Tensor, tail_steps: float, args: Args
) -> Tensor:
    """What the model expects the plans, [time, env, candidate, action], to earn from each environment's state."""
    states, total = starts.repeat_interleave(plans.shape[2], 0), starts.new_zeros(())
    alive = starts.new_ones(())  # the chance that the episode has not terminated
    for actions in plans.flatten(1, 2):
        states = rssm.imagine(states, actions, args.imagination_noise)
        total, alive = total + alive * (last := reward(states)), alive * rssm.continues(states)
    return (total + tail_steps * alive * last).view(plans.shape[1:3]) - args.action_cost * plans.square().sum((0, 3))


def cross_entropy_method(
    returns: Callable, mean: Tensor, deviation: float, iterations: int, candidates: int, elites: int
) -> Tensor:
    """Improve a plan for each environment, [time, env, action]. `returns` scores [time, env, candidate, action]."""
    mean = mean[:, :, None]
    std = torch.full_like(mean, deviation)
    for _ in range(iterations):
        plans = (mean + std * torch.randn(*mean.shape[:2], candidates, mean.shape[3], device=mean.device)).clamp(-1, 1)
        best = returns(plans).topk(elites, sorted=False).indices  # [env, elite]
        std, mean = torch.std_mean(plans.take_along_dim(best[None, :, :, None], 2), 2, correction=0, keepdim=True)
    return mean[:, :, 0]


def next_plans(returns: Callable, last: Tensor, time: int, args: Args) -> Tensor:
    """A search at the start of an episode, and later a refinement of what is left of the last plans."""
    still = last.new_zeros(args.horizon, *last.shape[1:])
    if time < args.searches:
        sizes = args.iterations, args.candidates, args.elites
        return cross_entropy_method(partial(returns, args.tail_steps), still, 1.0, *sizes)
    # Each refinement adds noise to the actions that wait their turn, so a long plan jostles the arm off its target.
    rest = torch.cat([last[1:], still[:1]])[: args.later_horizon if time >= args.horizon else None]
    sizes = REFINE_ITERATIONS, args.refine_candidates, min(REFINE_ELITES, args.refine_candidates)
    return cross_entropy_method(partial(returns, 0), rest, args.refine_deviation, *sizes)


# ---------- Agent


class Agent:
    def __init__(self, args: Args, context: Context) -> None:  # Alg. 1, lines 3 to 10
        self.args, self.device, self.rng, self.action_size = args, context.device, context.rng, context.action_size
        self.replay = Replay(args, context)
        self.mean_frame = torch.full(context.observation_shape, 127.5, device=self.device)
        self.spread: Any = args.pixel_scale  # what centred observations are divided by
        self.reward_unit = 1.0  # what rewards are divided by
        widths = [args.embedding_width, 64]
        embedding, _ = encoder(args, context.observation_shape, args.embedding_cnn_depth, widths, args.embedding_size)
        self.partition, self.detector = Partition(args, embedding.to(self.device)), Detector(args)
        self.changed: int | None = None  # k_req_upd. Algorithm 1's `phase` is 1 while this is None, and then 2
        self.model = WorldModel(args, context.observation_shape, self.action_size).to(self.device)
        self.optimiser = torch.optim.Adam(self.model.parameters(), args.model_lr, eps=args.adam_epsilon, fused=True)
        self.states = self.mean_frame.new_zeros(args.num_envs, self.model.state_size)  # while training
        self.plans = self.states.new_zeros(args.horizon, args.num_envs, self.action_size)
        self.model_losses, self.imagined_returns = compiled(model_losses, args), compiled(imagined_returns, args)

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=True)

    def pixels(self, frames: np.ndarray) -> Tensor:
        pixels = self.upload(frames)
        if (step := 2 ** (8 - self.args.bit_depth)) > 1 and frames.dtype == np.uint8:
            pixels = pixels - pixels % step + step * torch.rand_like(pixels, dtype=torch.float32)
        return (pixels - self.mean_frame).div_(self.spread)

    def frames(self, indices: np.ndarray) -> Tensor:
        return self.pixels(self.replay.frames[indices])

    def rewards(self, indices: np.ndarray) -> np.ndarray:
        return self.replay.rewards[indices] / self.reward_unit

    def calibrate(self) -> None:
        """Take the scale of rewards, and perhaps the mean frame, from the random steps."""
        largest = float(np.abs(self.replay.rewards[: self.replay.size]).max()) or 4
        self.reward_unit = 2.0 ** math.floor(math.log2(largest / 3.5))  # so that it becomes 3.5 to 7, like LoCA's
        frames = self.replay.frames[: self.replay.size]
        if self.args.subtract_mean_frame or frames.ndim == 2:
            self.mean_frame = self.upload(frames.mean(0, float)).float()
        if frames.ndim == 2:  # vectors are standardised
            self.spread = self.upload(np.where(np.ptp(frames, 0), frames.std(0, float), 1)).float()

    def reward(self, states: Tensor) -> Tensor:
        return self.model.reward(states, len(self.partition.centres))

    def random_actions(self) -> np.ndarray:
        last = self.replay.actions[latest := self.replay.latest()]
        hold = (self.rng.random(len(last)) < self.args.hold_probability) & (self.replay.times[latest] > 0)
        return np.where(hold[:, None], last, self.rng.uniform(-1, 1, last.shape)).astype(np.float32)

    def decide(
        self, states: Tensor, plans: Tensor, time: int, actions: Tensor, frames: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The states after these actions led to these frames, and new plans from there."""
        args, rssm = self.args, self.model.rssm
        states, _ = rssm.observe(states * (time % args.memory_length > 0), actions, self.model.encoder(frames))

        def returns(tail_steps: float, candidates: Tensor) -> Tensor:
            parts = candidates.split(max(1, args.plans_at_once // len(states)), 2)
            return torch.cat([self.imagined_returns(rssm, self.reward, states, x, tail_steps, args) for x in parts], 1)

        return states, next_plans(returns, plans, time, args)

    @torch.no_grad()
    def act(self) -> np.ndarray:
        """Noisy actions for the latest frames."""
        latest = self.replay.latest()
        times, actions = self.replay.times[latest], self.upload(self.replay.actions[latest])
        states = self.states * self.upload(times[:, None] > 0)  # an episode starts from nothing
        self.states, self.plans = self.decide(states, self.plans, int(times.min()), actions, self.frames(latest))
        return (self.plans[0] + self.args.action_noise * torch.randn_like(actions)).clamp(-1, 1).cpu().numpy()

    def embed(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """E(S) and R."""
        return self.partition.embed(self.frames, indices), self.rewards(indices)

    def discover(self) -> None:
        """Run Algorithm 2 on the random steps (D), and put them on the lists."""
        new = self.replay.unclassified()
        self.partition.discover(self.frames, new, self.rewards(new), self.rng)
        self.replay.assign(self.partition.classify(*self.embed(new))[0])

    def confirm_change(self) -> bool:
        """Raise the alarm unless the random steps often find the usual reward, as when a policy sat on a boundary."""
        partition, replay, detector = self.partition, self.replay, self.detector
        suspect, self.detector = int(detector.evidence.argmax()), Detector(self.args)  # Alg. 1, line 17
        labels, votes = partition.classify(*self.embed(replay.unclassified()))
        if confirmed := (votes[:, suspect] > 0).sum() >= 3 * (votes[:, suspect] < 0).sum():
            self.changed = suspect  # line 16
            replay.clear(suspect, int(detector.onsets[suspect]))  # line 18
            new = self.embed(replay.unclassified())  # lines 20 and 21. E and the centres stay, so no regions can merge
            partition.rewards[suspect] = usual_reward(suspect, partition.centres, *new)
            labels, _ = partition.classify(*new)
        replay.assign(labels)
        return confirmed

    def learn_model(self) -> Losses:
        replay, indices = self.replay, self.replay.sample(self.rng)  # Alg. 1, lines 27 and 35; for 31, labels mask
        columns = replay.actions[indices], self.rewards(indices), replay.terminated[indices], replay.labels[indices]
        batch = Batch(self.frames(indices), *map(self.upload, columns))
        frozen = self.changed is not None  # lines 25 and 30
        self.model.requires_grad_(not frozen)
        if self.changed is not None:  # line 33
            self.model.reward_heads[self.changed].requires_grad_()
        losses = self.model_losses(self.model, batch, len(self.partition.centres), frozen, self.args)
        self.optimiser.zero_grad()
        losses["model"].backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm, foreach=True)
        self.optimiser.step()
        return losses

    def evaluation_policy(self, episodes: int) -> Policy:
        """Planning without action noise, with a memory of its own."""
        states, times = self.states.new_zeros(episodes, self.model.state_size), itertools.count()
        plans = self.states.new_zeros(self.args.horizon, episodes, self.action_size)

        def policy(observations: np.ndarray) -> np.ndarray:
            nonlocal states, plans
            states, plans = self.decide(states, plans, next(times), plans[0], self.pixels(observations))
            return plans[0].cpu().numpy()

        return policy

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the run's maps: the reward that the model sees after three looks at each frame, and whose it is."""
        states, _ = self.model.observe(
            torch.stack([self.pixels(observations)] * 3), self.upload(np.stack([actions] * 3))
        )
        _, logits = self.model.heads(states[-1], len(self.partition.centres))
        return self.reward(states[-1]) * self.reward_unit, logits.argmax(1)


def train(args: Args, experiment: Experiment) -> None:
    """Algorithm 1. Between two turns of one of its loops, the experiment evaluates, saves or stops."""
    agent = experiment.begin(Agent)  # lines 3 to 10
    for _ in experiment.steps("exploration", args.random_steps):  # line 1
        agent.replay.add(experiment.step(agent.random_actions()))
    if experiment.once("discovery"):  # line 2
        agent.calibrate()
        agent.discover()
        experiment.log_partial_models(agent.partition.rewards * agent.reward_unit)
    for update in experiment.repeat("pretraining", args.pretrain_updates):
        agent.optimiser.param_groups[0]["lr"] = pretraining_lr(update, args)
        experiment.log(agent.learn_model())

    while experiment.going:
        for _ in experiment.steps("learning"):  # lines 11 to 13 and 37; the environments reset themselves
            agent.replay.add(new := experiment.step(agent.act()))  # lines 14 and 23
            labels, votes = agent.partition.classify(*agent.embed(agent.replay.unclassified()))  # line 22
            suspected = agent.detector.suspects_change(votes, new.episode_start, agent.replay.classified)
            experiment.log_evidence(agent.detector.evidence, agent.replay.lists)
            agent.replay.assign(labels)  # line 24
            if suspected:  # line 15
                break
            for _ in experiment.every(args.train_every):
                experiment.log(agent.learn_model())  # lines 25 to 28, or 30 to 33

        for _ in experiment.steps("re-exploration", args.alarm_random_steps):  # line 19
            agent.replay.add(experiment.step(agent.random_actions()))
        if experiment.once("rediscovery"):
            if not agent.confirm_change():  # lines 16 to 18, 20 and 21
                experiment.log_alarm(None)
                continue
            experiment.log_alarm(agent.changed)
            experiment.log_partial_models(agent.partition.rewards * agent.reward_unit)
        for _ in experiment.repeat("refit", args.refit_updates):
            experiment.log(agent.learn_model())


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
