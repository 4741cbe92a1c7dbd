"""Deep Dyna-Q with scalable partial models (PM-ScImp) on the LoCA benchmark.

Dyna-Q learns a model of next states, rewards and terminations from replayed transitions, and learns action values from
that model alone.

Partial models (Alver et al., "Partial Models for Building Adaptive Model-Based Reinforcement Learning Agents",
section 5.2) cluster the transitions by their rewards. Each cluster has its own index list and its own reward head. When
a cluster's reward changes, its list is cleared and its head alone is retrained. `train`, at the end, is Algorithm 1.

    python algos/dyna_q_pm_scimp.py --env mountaincar-loca

Departures from the paper (docs/dyna_q.md lists them all, with what `quick` adds):
- The reward model is told whether the transition terminates, and planning updates every action of a state.
- An alarm needs several anomalous transitions, not one, and can come more than once.
- A learned gate picks the partial model, because an imagined transition has no reward to be classified by.
- Where Algorithm 1 loops over the n lists, one batch is drawn from them all, with `quick` unequally.
"""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._pytree import tree_map

from envs import Policy
from envs.errors import UserError, require_finite
from envs.experiment.flags import Count, Few, Fraction, LoCAArgs, Natural, NonNegative, Positive, Size
from envs.experiment.loca import Context, Experiment, Losses, Transitions


@dataclass(kw_only=True)
class Args(LoCAArgs):
    env: Literal["mountaincar-loca", "minigrid-loca"] = "mountaincar-loca"  # the environment
    random_steps: Count = 800_000  # steps of the random policy at the start (m)
    epsilon: Fraction = 0.5  # chance of a random action from then on (ε)
    pretrain_rounds: Natural = 60  # rounds of model updates straight after the random steps
    train_every: Count = 4096  # steps per round of model updates and planning from then on

    # Partial models
    reward_proximity: Positive = 0.6  # rewards closer than this are alike (p)
    alarm_threshold: Count = 8  # how far a cluster's anomalous transitions must get ahead of its usual ones
    alarm_random_steps: Count = 2560  # steps of the random policy after an alarm (m)
    refit_rounds: Natural = 4  # rounds of model updates straight after those steps
    model_balance: Fraction = 0.25  # share of a batch drawn equally from each list, not uniformly
    planning_balance: Fraction = 0.03  # the same for the states to plan from
    classifier_updates: Size = 500  # updates of the classifier (C) in each discovery
    embedding_layers: Count = 2  # dense layers of the embedding (E)
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 600  # updates of the embedding
    embedding_batch_size: Size = 160  # transitions in each of those updates
    embedding_lr: Positive = 3e-3  # learning rate of the embedding
    negatives: Count = 1  # unlike states that the contrastive loss sums over
    beta: Positive = 1.0  # what their squared distances should add up to (β)

    # Networks
    convolutions: bool = False  # use Table 6's, on frames of side 80
    activation: Literal["SiLU", "Tanh", "ReLU"] = "SiLU"  # of every hidden layer
    width: Size = 64  # units in a dense layer
    state_layers: Few = 2  # dense layers of each model network before the action joins
    joint_width: Size = 64  # units in the last of those layers
    action_layers: Few = 1  # dense layers after the action joins
    q_layers: Few = 3  # dense layers of Q
    input_gain: Positive = 5.0  # factor on the initial weights of a dense first layer; more gives finer features
    average_rate: Fraction = 0.03  # planning and acting use moving averages of the weights; 1 for none

    # Model learning
    model_updates: Size = 32  # updates in a round
    batch_size: Size = 192  # transitions in a batch
    hard_steps: Natural = 64  # extra transitions in a batch, from among those whose termination is worst predicted
    model_lr: Positive = 2e-3  # learning rate of the model

    # Planning
    planning_starts: Size = 256  # replayed states to plan from in a round
    rollout_length: Size = 32  # greedy steps imagined from each of those states
    discount: Fraction = 0.99  # discount per step (γ)
    reward_floor: NonNegative = 0.5  # smaller predicted rewards are taken for noise, and count as 0
    snap_frames: bool = True  # replace a predicted frame by the nearest one seen, and train it for that
    planning_updates: Size = 32  # updates of Q in a round
    planning_batch_size: Size = 256  # imagined states in each of those updates
    advantage_scale: Positive = 10.0  # how much larger Q's outputs make the gaps between actions
    advantage_weight: Positive = 0.4  # weight of the gaps' loss; unscaled, 2 weighs small errors as the paper does
    target_every: Count = 1  # rounds between copies of Q to its target
    q_lr: Positive = 3e-3  # learning rate of Q

    def check(self) -> None:
        super().check()
        if self.convolutions and (self.env, self.frame_size) != ("minigrid-loca", 80):
            raise UserError("--convolutions needs --env minigrid-loca and --frame-size 80")
        if self.random_steps < 100 or self.average_rate == 0:
            raise UserError("--random-steps must be at least 100, and --average-rate above 0")

    def activations(self) -> float:
        states = self.model_updates * self.batch_size + 3 * self.planning_starts * self.rollout_length
        return 4 * states * (self.width + self.channels * self.frame_size**2) + 10 * self.embedding_batch_size**2


PRESETS: dict[str, dict[str, Any]] = {
    "quick mountaincar-loca": dict(phase1_steps=1_250_000, phase2_steps=350_000),
    "quick minigrid-loca": dict(
        phase1_steps=90_000, phase2_steps=60_000, eval_every=2_000, eval_episodes=50,
        num_envs=32, random_steps=30_000, train_every=512, pretrain_rounds=120,
        activation="ReLU", width=128, state_layers=1, joint_width=128, q_layers=2, input_gain=15.0, average_rate=0.06,
        model_updates=8, batch_size=128, hard_steps=0,
        planning_starts=192, rollout_length=6, discount=0.97, planning_updates=16, planning_batch_size=128,
        advantage_scale=3.0, advantage_weight=1.0,
        alarm_random_steps=1024, refit_rounds=10,
    ),
    "paper": dict(  # what the two domains share
        eval_episodes=10, final_episodes=100, num_envs=1, train_every=1, pretrain_rounds=0,
        input_gain=1.0, average_rate=1.0, hard_steps=0, rollout_length=1, reward_floor=0.0, snap_frames=False,
        advantage_scale=1.0, advantage_weight=2.0,
        model_balance=1.0, planning_balance=1.0, refit_rounds=0,
        embedding_size=16, embedding_lr=1e-4, negatives=128, beta=10.0,
    ),
    "paper mountaincar-loca": dict(  # Tables 2 to 4
        phase1_steps=1_500_000, phase2_steps=3_000_000, random_steps=50_000,
        activation="Tanh", state_layers=3, joint_width=63, action_layers=2, q_layers=4,
        model_updates=5, batch_size=32, model_lr=5e-5,
        planning_starts=160, planning_updates=5, planning_batch_size=32, target_every=500, q_lr=5e-6,
        embedding_layers=3, embedding_updates=15_625, alarm_random_steps=50_000,
    ),
    "paper minigrid-loca": dict(  # Tables 5 to 8
        phase1_steps=300_000, phase2_steps=1_500_000, random_steps=2_000, threads=0,
        frame_size=80, channels=3, convolutions=True, activation="ReLU", width=512, state_layers=0, q_layers=1,
        model_updates=1, batch_size=128, model_lr=1e-4,
        planning_starts=128, planning_updates=1, planning_batch_size=128, target_every=5_000, q_lr=6.25e-5,
        embedding_layers=1, embedding_updates=3_906, alarm_random_steps=2_000,
    ),
    "smoke": dict(
        phase1_steps=12_000, phase2_steps=4_000, eval_every=2_000, eval_episodes=2, final_episodes=4,
        num_envs=32, random_steps=10_000, train_every=256, pretrain_rounds=2, width=16, joint_width=16,
        model_updates=2, batch_size=32, hard_steps=2, planning_starts=8, rollout_length=2, planning_updates=2,
        embedding_updates=300, classifier_updates=300, alarm_random_steps=512, refit_rounds=1,
    ),
    "smoke mountaincar-loca": dict(phase1_steps=102_000, num_envs=128, random_steps=100_000),
}  # fmt: skip

RETURN_LAMBDA = 0.95  # λ of the returns along an imagined rollout
HARD_POOL = 16_384  # each round ranks so many transitions by their error, and calls the worst 256 hard


# ---------- Partial models

MAX_PARTIAL_MODELS = 6  # the largest n to consider
UNASSIGNED = -1  # the label of a transition that belongs to no partial model
DISCOVERY_POOL = 3000  # the most transitions of one kind that discovery looks at
MIN_DEVIATION = 0.1  # of a cluster's reward, so that noise-free rewards have a usual range too
USUAL_DEVIATIONS = 3.0  # a reward further than this from its cluster's is anomalous


class Partition:
    """Algorithm 2 (ICOC) and what it returns: which transitions belong together, and each cluster's usual reward."""

    def __init__(self, args: Args, size: int, device: torch.device) -> None:
        self.args, self.count = args, 1  # n; so many rows of the centres are in use
        # E is these two networks. It sees the next state, and whether the episode ended there.
        self.features, features = encoder(args, size, [args.width] * (args.embedding_layers - 1))
        self.embedding = mlp(features + 1, [args.width], args.activation, args.embedding_size)
        self.classifier = mlp(args.embedding_size + 1, [64, 64], "SiLU", 1 + MAX_PARTIAL_MODELS)  # C; 0 is "anomalous"
        nn.ModuleList([self.features, self.embedding, self.classifier]).to(device)
        self.centres = torch.zeros(MAX_PARTIAL_MODELS, args.embedding_size, device=device)  # CC's embeddings
        self.rewards = torch.zeros(MAX_PARTIAL_MODELS, device=device)  # and its rewards

    def embed(self, batch: Batch) -> Tensor:
        terminated = 10 * batch.terminated[:, None]  # large, to count beside many features
        return self.embedding(torch.cat([self.features(batch.next_states), terminated], 1))

    def logits(self, embedded: Tensor, rewards: Tensor) -> Tensor:
        return self.classifier(torch.cat([embedded, rewards[:, None]], 1))[:, : 1 + self.count]

    @torch.no_grad()
    def classify(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each transition's nearest cluster, and whether C(E(S), R) finds it anomalous. With n = 1, none is."""
        embedded = self.embed(batch)
        anomalous = (self.logits(embedded, batch.rewards).argmax(1) == 0) & (self.count > 1)
        return squared_distances(embedded, self.centres[: self.count]).argmin(1).cpu().numpy(), anomalous.cpu().numpy()

    def discover(self, data: Batch, keep_ids: bool, rng: Generator) -> None:
        """Algorithm 2. With `keep_ids`, n stays and each cluster keeps its number (Alg. 1, line 21)."""
        args, rewards, old_clusters = self.args, data.rewards.cpu().numpy(), self.classify(data)[0]
        denoised = torch.empty_like(data.rewards)
        for terminal in data.terminated.unique():
            alike = data.terminated == terminal
            denoised[alike] = denoise(data.next_states[alike], data.rewards[alike])
        bins = (denoised / args.reward_proximity).round().cpu().numpy()  # rare rewards weigh as much as common ones

        def loss(batch: np.ndarray) -> Tensor:
            return contrastive_loss(self.embed(Batch(*(field[batch] for field in data))), denoised[batch], args)

        batches = draw_evenly(bins, (args.embedding_updates, args.embedding_batch_size), rng)
        fit(nn.ModuleList([self.features, self.embedding]), args.embedding_lr, batches, loss)  # Alg. 2, line 2
        embedded = self.embed(data).detach()  # Alg. 2, line 3: D_u is these and the rewards

        points, sample = embedded.cpu().numpy(), draw_evenly(bins, (1000,), rng)
        if keep_ids:  # E has moved, so an old id goes to the new cluster that holds most of its transitions
            clusters, overlap = k_means(self.count, points, sample), np.zeros((self.count, self.count))
            np.add.at(overlap, (clusters[sample], old_clusters[sample]), 1)
            clusters = linear_sum_assignment(overlap, maximize=True)[1][clusters]
        else:
            clusters = choose_clusters(points, rewards, sample, args)  # Alg. 2, line 4
            self.count = int(clusters.max()) + 1
        for k in np.unique(clusters):  # Alg. 2, line 5
            self.centres[k], self.rewards[k] = embedded[clusters == k].mean(0), float(rewards[clusters == k].mean())
        self.train_classifier(embedded, rewards, clusters, rng)

    def train_classifier(self, embedded: Tensor, rewards: np.ndarray, clusters: np.ndarray, rng: Generator) -> None:
        """Alg. 2, line 9. Half of each batch is real (D_l), and half has artificial rewards (D_a)."""
        means = self.rewards[: self.count].cpu().numpy()
        errors = rewards - means[clusters]
        deviations = np.sqrt(np.bincount(clusters, errors**2) / np.bincount(clusters).clip(min=1))
        usual = USUAL_DEVIATIONS * deviations.clip(min=max(errors.std(), MIN_DEVIATION))  # a few can agree by luck
        margin = np.ptp(means) / 2 + 2 * usual.max()

        def loss(batch: np.ndarray) -> Tensor:
            shown, labels = rewards[batch], clusters[batch]  # Alg. 2, line 6
            shown[::2] = rng.uniform(
                means.min() - margin, means.max() + margin, len(batch) // 2
            )  # Alg. 2, lines 7 and 8
            labels = np.where(np.abs(shown - means[labels]) <= usual[labels], 1 + labels, 0)
            logits = self.logits(embedded[batch], embedded.new_tensor(shown))
            return F.cross_entropy(logits, torch.as_tensor(labels, device=logits.device).long())

        fit(self.classifier, 2e-2, draw_evenly(clusters, (self.args.classifier_updates, 256), rng), loss)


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


def denoise(states: Tensor, rewards: Tensor) -> Tensor:
    """Swap each of n rewards for the median of its √n nearest neighbours', if noise can explain the difference."""
    neighbours = squared_distances(states, states).topk(math.isqrt(len(states)), largest=False).indices
    typical = rewards[neighbours].quantile(0.5, 1)
    errors = (rewards - typical).abs()
    return typical.where(errors < 9 * errors.median(), rewards)  # about 6 standard deviations


def k_means(count: int, points: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The cluster of each point, with the centres fitted to a sample of them."""
    return KMeans(count, n_init=5, random_state=0).fit(points[sample]).predict(points)


def choose_clusters(points: np.ndarray, rewards: np.ndarray, sample: np.ndarray, args: Args) -> np.ndarray:
    """The best silhouette among the clusterings whose clusters all differ in reward, or else a single cluster."""
    distinct = []
    for count in range(2, min(MAX_PARTIAL_MODELS, len(np.unique(points[sample], axis=0))) + 1):
        clusters = k_means(count, points, sample)
        medians = np.array([np.median(rewards[clusters == k]) for k in range(count)])
        if np.diff(np.sort(medians)).min() >= args.reward_proximity:
            distinct.append(medians.argsort().argsort()[clusters])  # numbered in order of reward
    single = np.zeros(len(points), int)
    return max(distinct, key=lambda clusters: silhouette_score(points[sample], clusters[sample]), default=single)


class Detector:
    """A sequential test (CUSUM): a cluster's evidence rises by 1 with an anomaly, and falls with a usual reward."""

    def __init__(self, args: Args) -> None:
        self.threshold, self.evidence = args.alarm_threshold, [0] * MAX_PARTIAL_MODELS

    def changed_cluster(self, clusters: np.ndarray, anomalous: np.ndarray) -> int | None:
        """The one whose evidence these transitions bring to the threshold, if any. The test then starts afresh."""
        for cluster, rises in zip(clusters.tolist(), anomalous.tolist(), strict=True):
            self.evidence[cluster] = max(self.evidence[cluster] + (1 if rises else -1), 0)
            if self.evidence[cluster] >= self.threshold:
                self.evidence = [0] * MAX_PARTIAL_MODELS
                return cluster
        return None


# ---------- Replay


class Batch(NamedTuple):
    states: Tensor  # [..., size]
    actions: Tensor  # one-hot, [..., 1, action]
    rewards: Tensor
    next_states: Tensor  # [..., size]
    terminated: Tensor  # 0 at a time limit
    labels: Tensor  # the partial model that each transition is assigned to


class Replay:
    """Every transition of the run (m_np), and each partial model's index list (IL)."""

    def __init__(self, code: Any, context: Context) -> None:
        fields = {"state": code, "action": np.int8, "next_state": code, "reward": np.float32, "terminated": bool}
        self.rows, self.size = context.zeros((context.capacity,), list(fields.items())), 0
        self.labels = context.zeros((context.capacity,), np.int8)
        self.lists, self.classified = [array("q") for _ in range(MAX_PARTIAL_MODELS)], 0

    def add(self, *columns: np.ndarray) -> np.ndarray:
        """Returns the new transitions' indices."""
        indices = self.size + np.arange(len(columns[0]))
        self.rows[indices] = np.rec.fromarrays(columns, self.rows[:0].dtype)
        self.size += len(indices)
        return indices

    def unclassified(self) -> np.ndarray:
        return np.arange(self.classified, self.size)

    def assign(self, labels: np.ndarray) -> None:
        """Put each transition that has not been classified on the list of its label, if it has one."""
        indices, self.classified = self.unclassified(), self.size
        self.labels[indices] = labels
        for label, members in enumerate(self.lists):
            members.extend(indices[labels == label].tolist())

    def clear(self, label: int) -> None:
        self.labels[np.array(self.lists[label])] = UNASSIGNED
        self.lists[label] = array("q")

    def sample(self, count: int, balance: float, rng: Generator) -> np.ndarray:
        """Indices from the lists: `balance` of them equally from each, and the rest uniformly from them all."""
        lists = [members for members in self.lists if members]
        sizes = np.array([len(members) for members in lists])
        counts = rng.multinomial(count, balance / len(lists) + (1 - balance) * (sizes / sizes.sum()))
        return rng.permutation(np.concatenate([rng.choice(*pair) for pair in zip(lists, counts, strict=True)]))


class Codec:
    """Turns observations into states, the networks' flat input, and into codes, which the replay stores.

    A vector is its own code. A frame's code is its number among the distinct frames, each of which is stored once.
    """

    def __init__(self, args: Args, context: Context) -> None:
        self.shape, self.size = context.observation_shape, math.prod(context.observation_shape)
        self.pixels = len(self.shape) == 3
        self.snap = self.pixels and args.snap_frames
        self.centre, self.scale, self.change_scale = torch.tensor([0.0, 1, 1], device=context.device)
        self.codes: dict[bytes, int] = {}
        self.frames = torch.zeros(0, self.size, device=context.device)  # the state of each of those codes

    def __call__(self, observations: np.ndarray) -> Tensor:
        return (upload(observations, self.centre.device).flatten(-len(self.shape)) - self.centre) / self.scale

    def encode(self, observations: np.ndarray) -> np.ndarray:
        if not self.pixels:
            return observations
        codes = np.array([self.codes.setdefault(frame.tobytes(), len(self.codes)) for frame in observations], int)
        if len(self.codes) > len(self.frames):
            self.frames = self(np.frombuffer(b"".join(self.codes), np.uint8).reshape(-1, *self.shape))
        return codes

    def decode(self, codes: np.ndarray) -> Tensor:
        return F.embedding(upload(codes, self.frames.device), self.frames) if self.pixels else self(codes)

    def calibrate(self, rows: np.ndarray) -> None:
        """Scale states to about ±1, and the changes of vectors likewise."""
        if self.pixels:
            frames = self.frames  # not yet scaled
            self.centre, self.scale = frames.mean(0), (frames - frames.mean(0)).abs().max().clamp(min=1)
            self.frames = (frames - self.centre) / self.scale
        else:
            low, high = upload(rows["next_state"], self.centre.device).aminmax(dim=0)
            self.centre, self.scale = (high + low) / 2, (high - low) / 2
            self.change_scale = (self(rows["next_state"]) - self(rows["state"])).std(0)

    def next_states(self, states: Tensor, outputs: Tensor) -> Tensor:
        """From the transition network's outputs, which are frames, or the standardised changes of vectors."""
        if not self.pixels:
            return (states[:, None] + outputs * self.change_scale).clamp(-1, 1)
        return self.frames[self.closeness(outputs).argmax(-1)] if self.snap else outputs

    def closeness(self, outputs: Tensor) -> Tensor:
        """Minus the squared distance to each frame, but for the ‖outputs‖² that they all share."""
        return 2 * outputs @ self.frames.T - self.frames.square().sum(1)

    def transition_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.snap:  # a cross-entropy over the frames
            right = (batch.next_states * (2 * outputs - batch.next_states)).sum(1)
            return (self.closeness(outputs).logsumexp(1) - right).mean()
        targets = batch.next_states if self.pixels else (batch.next_states - batch.states) / self.change_scale
        return F.smooth_l1_loss(outputs, targets, reduction="none").sum(1).mean()


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.copy()).to(device, non_blocking=True)


# ---------- Networks


def mlp(inputs: int, widths: list[int], activation: str, outputs: int = 0) -> nn.Sequential:
    """Hidden layers of the given widths, then a linear layer if `outputs` asks for one."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), getattr(nn, activation)()])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def encoder(args: Args, size: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """An MLP on states, after Table 6's convolutions if they are asked for. Also returns the size of its output."""
    layers = nn.Sequential()
    if args.convolutions:
        layers.append(nn.Unflatten(1, (args.channels, 80, 80)))
        for shape in [(args.channels, 32, 8, 4), (32, 64, 3, 2), (64, 64, 3, 2)]:  # 80 → 19 → 9 → 4 pixels
            layers.extend([nn.Conv2d(*shape), getattr(nn, args.activation)()])
        layers, size = layers.append(nn.Flatten()), 64 * 4 * 4
    layers.extend(mlp(size, widths, args.activation, outputs))
    for weight in layers[:1].parameters():
        weight.data *= args.input_gain
    return layers, outputs or [size, *widths][-1]


class Predictor(nn.Module):
    """Layers on the state, then layers on their output joined with a condition, such as the action."""

    def __init__(self, args: Args, size: int, conditions: int, outputs: int = 0, draws_frames: bool = False) -> None:
        super().__init__()
        widths = [args.width] * (args.state_layers - 1) + [args.joint_width] if args.state_layers else []
        self.before, features = encoder(args, size, widths)
        joined = features + conditions
        if draws_frames:  # 1 → 6 → 26 → 80 pixels
            self.after = nn.Sequential(nn.Unflatten(1, (joined, 1, 1)))
            for shape in [(joined, 64, 6, 1), (64, 32, 6, 4)]:
                self.after.extend([nn.ConvTranspose2d(*shape), getattr(nn, args.activation)()])
            self.after.extend([nn.ConvTranspose2d(32, args.channels, 5, 3), nn.Flatten()])
        else:
            self.after = mlp(joined, [args.width] * args.action_layers, args.activation, outputs)
        self.output_size = outputs or (args.width if args.action_layers else joined)

    def forward(self, states: Tensor, conditions: Tensor) -> Tensor:
        """[state, size] and [state, case, condition] → [state, case, output]"""
        features = self.before(states)[:, None].expand(-1, conditions.shape[1], -1)
        return self.after(torch.cat([features, conditions], -1).flatten(0, 1)).unflatten(0, conditions.shape[:2])


class Model(nn.Module):
    """Three networks. The reward's is told whether the episode ends, so that no goal pays without ending it."""

    def __init__(self, args: Args, size: int, actions: int) -> None:
        super().__init__()
        self.transition = Predictor(args, size, actions, size, draws_frames=args.convolutions)
        self.termination = Predictor(args, size, actions, 1)
        # Alg. 1, line 7: a reward head for each partial model. The gate learns never to pick those past n.
        self.reward_body = Predictor(args, size, actions + 1)
        features = self.reward_body.output_size
        self.reward_heads = nn.ModuleList(nn.Linear(features, 1) for _ in range(MAX_PARTIAL_MODELS))
        self.gate = nn.Linear(features, MAX_PARTIAL_MODELS)

    def heads(self, states: Tensor, conditions: Tensor) -> tuple[Tensor, Tensor]:
        """Each partial model's reward and the gate's logit for it, both [state, action, model]."""
        features = self.reward_body(states, conditions)
        return torch.cat([head(features) for head in self.reward_heads], -1), self.gate(features)

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The transition network's output, the reward, the termination and the head used, all [state, action, ...]."""
        terminated = (self.termination(states, actions) > 0).float()
        rewards, logits = self.heads(states, torch.cat([actions, terminated], -1))
        owners = logits.argmax(-1, keepdim=True)
        return self.transition(states, actions), rewards.gather(-1, owners)[..., 0], terminated[..., 0], owners[..., 0]


class Learner:
    """A network, its optimiser, and the moving average of its weights, which is what planning and acting use."""

    def __init__(self, network: Any, lr: float, args: Args, device: torch.device) -> None:
        self.network = network.to(device)
        self.optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)
        self.average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(1 - args.average_rate))

    def descend(self, losses: Losses) -> Losses:
        self.optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        self.optimiser.step()
        self.average.update_parameters(self.network)
        return losses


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


def termination_errors(model: Model, batch: Batch) -> Tensor:
    logits = model.termination(batch.states, batch.actions).flatten()
    return F.binary_cross_entropy_with_logits(logits, batch.terminated, reduction="none")


def model_losses(model: Model, codec: Codec, batch: Batch, frozen: bool) -> Losses:
    conditions = torch.cat([batch.actions, batch.terminated[:, None, None]], -1)
    rewards, logits = model.heads(batch.states, conditions)
    reward_loss = F.mse_loss(rewards[:, 0].gather(1, batch.labels[:, None]).flatten(), batch.rewards)  # its own head's
    if frozen:
        return {"reward": reward_loss}
    return {
        "reward": reward_loss,
        "gate": F.cross_entropy(logits[:, 0], batch.labels),
        "transition": codec.transition_loss(model.transition(batch.states, batch.actions)[:, 0], batch),
        "termination": termination_errors(model, batch).mean(),
    }


def scale_advantages(values: Tensor, factor: float) -> Tensor:
    """Keeps the actions' mean. One action changes a value very little, so Q's network learns the gaps enlarged."""
    return values.mean(-1, keepdim=True).lerp(values, factor)


def q_losses(q: nn.Module, states: Tensor, targets: Tensor, args: Args) -> Losses:
    errors = q(states) - scale_advantages(targets, args.advantage_scale)
    mean = errors.mean(1, keepdim=True)
    advantage = F.smooth_l1_loss(errors, mean.expand_as(errors))  # robust: gaps are huge where the value jumps
    return {"value": mean.square().mean(), "advantage": args.advantage_weight * advantage}


def lambda_targets(one_step: Tensor, actions: Tensor, continues: Tensor, next_values: Tensor, decay: float) -> Tensor:
    """Targets for every action along rollouts, [time, rollout, action], from their one-step targets.

    The rest are [time, rollout], and are those of the action taken. All of a state's targets move by the λ-return's
    correction to that action's. `decay` is γλ.
    """
    taken, corrections = one_step.gather(2, actions[..., None])[..., 0], torch.zeros_like(next_values)
    for time in reversed(range(len(actions) - 1)):
        corrections[time] = decay * continues[time] * (taken[time + 1] + corrections[time + 1] - next_values[time])
    return one_step + corrections[..., None]


@torch.no_grad()
def imagine(predict: Callable, q: nn.Module, starts: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """Follow q's greedy policy in the model, starting again after a goal. Returns the states met and their targets."""
    states, rollouts, trace = starts, torch.arange(len(starts), device=starts.device), []
    for _ in range(args.rollout_length):
        next_states, rewards, terminated = predict(states)  # [rollout, action, ...]
        next_values = scale_advantages(q(next_states.flatten(0, 1)), 1 / args.advantage_scale).amax(1).view_as(rewards)
        one_step = F.hardshrink(rewards, args.reward_floor) + args.discount * (1 - terminated) * next_values
        actions = q(states).argmax(1)
        continues = terminated[rollouts, actions] == 0
        trace.append((states, one_step, actions, continues, next_values[rollouts, actions]))
        states = next_states[rollouts, actions].where(continues[:, None], starts)
    states, one_step, actions, continues, next_values = (torch.stack(part) for part in zip(*trace, strict=True))
    targets = lambda_targets(one_step, actions, continues, next_values, args.discount * RETURN_LAMBDA)
    return states.flatten(0, 1), targets.flatten(0, 1)


# ---------- Agent


class Agent:
    def __init__(self, args: Args, context: Context) -> None:  # Alg. 1, lines 3 to 10
        self.args, self.device, self.rng = args, context.device, context.rng
        self.codec, self.one_hot = Codec(args, context), torch.eye(context.action_size, device=self.device)
        size, actions = self.codec.size, context.action_size
        self.replay = Replay(np.int32 if self.codec.pixels else (np.float32, (size,)), context)
        self.partition, self.detector = Partition(args, size, self.device), Detector(args)
        self.changed: int | None = None  # k_req_upd. Algorithm 1's `phase` is 1 while this is None, and then 2
        self.model = Learner(Model(args, size, actions), args.model_lr, args, self.device)
        self.q = Learner(encoder(args, size, [args.width] * args.q_layers, actions)[0], args.q_lr, args, self.device)
        self.target_q, self.planning_rounds = copy.deepcopy(self.q.network), 0
        self.model_losses, self.q_losses, self.imagine = (compiled(f, args) for f in (model_losses, q_losses, imagine))

    def random_actions(self) -> np.ndarray:
        return self.rng.integers(len(self.one_hot), size=self.args.num_envs)

    @torch.no_grad()
    def greedy(self, observations: np.ndarray) -> np.ndarray:
        return self.q.average(self.codec(observations)).argmax(1).cpu().numpy()

    def epsilon_greedy(self, observations: np.ndarray) -> np.ndarray:
        explore = self.rng.random(len(observations)) < self.args.epsilon
        return np.where(explore, self.random_actions(), self.greedy(observations))

    def store(self, new: Transitions) -> np.ndarray:
        """Add what are real transitions, not the starts of episodes, to the replay. Returns their indices."""
        observations, actions, rewards, next_observations, terminated = (field[~new.episode_start] for field in new[:5])
        encode = self.codec.encode
        return self.replay.add(encode(observations), actions, encode(next_observations), rewards, terminated)

    def batch(self, indices: np.ndarray) -> Batch:
        rows, decode = self.replay.rows[indices], self.codec.decode
        actions, rewards, terminated = (upload(rows[name], self.device) for name in ("action", "reward", "terminated"))
        actions = self.one_hot[actions.long(), None]
        labels = upload(self.replay.labels[indices], self.device).long()
        return Batch(decode(rows["state"]), actions, rewards, decode(rows["next_state"]), terminated.float(), labels)

    def nearest_clusters(self, indices: np.ndarray) -> np.ndarray:
        parts = np.array_split(indices, 1 + len(indices) // 2048)
        return np.concatenate([self.partition.classify(self.batch(part))[0] for part in parts])

    def has_revisited_change(self) -> bool:
        return (self.nearest_clusters(self.replay.unclassified()) == self.changed).sum() >= self.args.alarm_threshold

    def discover(self) -> None:
        """Run Algorithm 2 on the random steps (D), with some from the lists after an alarm. Then assign D."""
        new = self.replay.unclassified()
        terminated = self.replay.rows[new]["terminated"]  # these are rare, so they get a pool of their own
        data = [self.rng.permutation(new[terminated == terminal])[:DISCOVERY_POOL] for terminal in (False, True)]
        if self.changed is not None:
            data.append(np.unique(self.replay.sample(DISCOVERY_POOL, 1.0, self.rng)))
            before = self.nearest_clusters(new)
        self.partition.discover(self.batch(np.concatenate(data)), self.changed is not None, self.rng)
        labels = self.nearest_clusters(new)
        if self.changed is not None and self.changed not in labels:  # E has merged it with another, but it needs data
            labels[before == self.changed] = self.changed
        self.replay.assign(labels)

    def freeze_all_but(self, head: int) -> None:
        self.model.network.load_state_dict(self.model.average.module.state_dict())  # freeze what planning uses
        self.changed = head

    @torch.no_grad()
    def with_hard_examples(self, indices: np.ndarray, errors: Callable[[Batch], Tensor]) -> np.ndarray:
        """A round's batches, each with some transitions of large error. Those are rare, on a goal's boundary."""
        indices = indices.reshape(self.args.model_updates, -1)
        if not self.args.hard_steps:
            return indices
        pool = self.replay.sample(HARD_POOL, 0.0, self.rng)
        hard = pool[errors(self.batch(pool)).topk(256).indices.cpu().numpy()]
        return np.hstack([indices, self.rng.choice(hard, (len(indices), self.args.hard_steps))])

    def learn_model(self) -> Losses:
        """A round of updates."""
        args, model = self.args, self.model
        if self.changed is None:  # Alg. 1, lines 25 to 27
            indices = self.replay.sample(args.model_updates * args.batch_size, args.model_balance, self.rng)
            indices = self.with_hard_examples(indices, partial(termination_errors, model.network))
        else:  # lines 30 and 31
            indices = self.rng.choice(self.replay.lists[self.changed], (args.model_updates, args.batch_size))
            model.network.requires_grad_(False).reward_heads[self.changed].requires_grad_()  # line 33
        for batch in map(Batch, *self.batch(indices)):  # lines 28 and 33
            losses = model.descend(self.model_losses(model.network, self.codec, batch, self.changed is not None))
        return losses

    def predict(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, reward and termination for every action, [state, action, ...]."""
        outputs, rewards, terminated, _ = self.model.average(states, self.one_hot.expand(len(states), -1, -1))
        return self.codec.next_states(states, outputs), rewards, terminated

    def plan(self) -> Losses:
        """A round of updates of Q, from the model's predictions alone: Alg. 1, lines 29 and 34 to 36."""
        args = self.args
        if self.planning_rounds % args.target_every == 0:
            self.target_q.load_state_dict(self.q.average.module.state_dict())
        self.planning_rounds += 1
        starts = self.batch(self.replay.sample(args.planning_starts, args.planning_balance, self.rng)).states
        states, targets = self.imagine(self.predict, self.target_q, starts, args)
        shuffled = np.resize(self.rng.permutation(len(states)), (args.planning_updates, args.planning_batch_size))
        for batch in zip(states[shuffled], targets[shuffled], strict=True):
            losses = self.q.descend(self.q_losses(self.q.network, *batch, args))
        return losses

    def evaluation_policy(self, episodes: int) -> Policy:
        return self.greedy

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the run's maps, with the partial model that each comes from."""
        states = self.codec(observations)
        _, rewards, _, owners = self.model.average(states, self.one_hot[actions, None])
        return rewards[:, 0], owners[:, 0]


def train(args: Args, experiment: Experiment) -> None:
    """Algorithm 1. Between two turns of one of its loops, the experiment evaluates, saves or stops."""
    agent = experiment.begin(Agent)  # lines 3 to 10
    while experiment.going:  # once at the start (lines 1 and 2), and again after each alarm (lines 19 to 21)
        first = agent.changed is None
        for _ in experiment.steps("exploration", args.random_steps if first else args.alarm_random_steps):
            agent.store(experiment.step(agent.random_actions()))  # lines 1 and 19
        if experiment.once("discovery"):  # on each pass
            if first:
                agent.codec.calibrate(agent.replay.rows[: agent.replay.size])
            elif not agent.has_revisited_change():
                continue  # line 19 again
            agent.discover()  # lines 2, 20 and 21
            experiment.log_partial_models(agent.partition.rewards[: agent.partition.count].tolist())
        for _ in experiment.repeat("pretraining", args.pretrain_rounds if first else args.refit_rounds):
            experiment.log(agent.learn_model())

        for _ in experiment.steps("learning"):  # lines 11 to 13 and 37; the environments reset themselves
            new = agent.store(experiment.step(agent.epsilon_greedy(experiment.observations)))  # lines 14 and 23
            clusters, anomalous = agent.partition.classify(agent.batch(new))  # the nearest centre stands for line 22
            if (changed := agent.detector.changed_cluster(clusters, anomalous)) is not None:  # line 15
                agent.freeze_all_but(changed)  # lines 16 and 17
                agent.replay.clear(changed)  # line 18
                experiment.log_alarm(changed)
                break  # to line 19, above
            agent.replay.assign(np.where(anomalous, UNASSIGNED, clusters))  # line 24
            for _ in experiment.every(args.train_every):
                experiment.log(agent.learn_model() | agent.plan())  # lines 25 to 36


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
