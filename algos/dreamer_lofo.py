"""Dreamer with local forgetting (LoFo), from pixels, on the LoCA benchmark.

DreamerV2 (Hafner et al., 2021) learns a recurrent world model from replayed sequences, and an actor and a critic from
that model's imagination.

LoFo (Rahimi-Kalahroudi et al., "Replay Buffer with Local Forgetting for Adapting to Local Environment Changes in Deep
Model-Based Reinforcement Learning") learns which states are close, and lets a new transition push out only the oldest
one near it. Stale rewards go, and places that are no longer visited are kept.

    python algos/dreamer_lofo.py --env reacher-loca

docs/dreamer.md lists the departures from the paper, and what `quick` adds.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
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
    pretrain_updates: Natural = 3000  # updates of the world model straight after the random steps
    train_every: Count = 64  # steps per update from then on
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Local forgetting
    local_radius: Positive = 0.1  # frames whose embeddings are closer than this are neighbours (D_local)
    local_capacity: Count = 30  # a transition with this many neighbours pushes out the oldest (N_local)
    embedding_steps: Count = 24  # the embedding (E) learns from so many actions at the start of each episode
    episode_negatives: Few = 0  # frames of a state's own episode that a second contrastive loss keeps it away from
    embedding_cnn_depth: Few = 0  # channels of the embedding's first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 1500  # updates of the embedding
    embedding_batch_size: Size = 64  # transitions in each of those updates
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
    head_layers: Few = 2  # hidden layers of the reward head
    head_width: Size = 96  # units in each of those layers
    layers: Few = 2  # hidden layers of the actor and the critic
    width: Size = 96  # units in each of those layers
    predict_termination: bool = False  # learn where episodes terminate; Reacher's never do
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ELU

    # Model learning
    batch_size: Size = 26  # sequences in a batch
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share of the sequences taken from early in an episode, where states vary most
    blind_share: Fraction = 0.0  # share whose later frames the model must predict without seeing them
    pixel_weight: NonNegative = 8.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the rewards'
    model_lr: Positive = 6e-4  # learning rate of the world model
    pretrain_boost: Positive = 6.0  # factor on it for half of the pretraining, which falls to 1 over the rest

    # Actor and critic
    imagine_every: Size = 2  # imagination starts from every so many frames of a sequence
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
            raise UserError("--sequence-length must be 2 or more, and fit in 1000 steps and in --random-steps")

    def activations(self) -> float:
        frame = 4 * self.channels * self.frame_size**2 + 5000 * self.cnn_depth
        state = 8 * (self.latents * self.classes + 2 * self.recurrent_size + self.width * self.layers)
        return self.batch_size * self.sequence_length * (frame + (1 + self.horizon) * state)


PRESETS: dict[str, dict[str, Any]] = {
    "quick": dict(phase1_steps=816_000, phase2_steps=80_000, final_episodes=200),
    "quick random-reacher-loca": dict(
        phase1_steps=2_880_000, phase2_steps=768_000, eval_every=64_000, eval_episodes=64, num_envs=64,
        random_steps=2_560_000, pretrain_updates=40_000, train_every=128, channels=3,
        coder_width=256, recurrent_size=128, latents=16, width=192, pixel_weight=6.0, reward_weight=30.0,
        batch_size=22, sequence_length=12, blind_share=0.25, model_lr=1e-3, pretrain_boost=1.0, imagine_every=1,
        head_width=192,
        embedding_width=128, embedding_updates=5000, episode_negatives=1, local_radius=0.07, local_capacity=2,
    ),
    "quick gymnasium": dict(
        phase1_steps=26_000, phase2_steps=20_000, eval_every=4_000, eval_episodes=4, final_episodes=50,
        num_envs=8, action_repeat=2, random_steps=10_000, pretrain_updates=1500, train_every=12,
        predict_termination=True, batch_size=10, sequence_length=30, model_lr=3e-4, pretrain_boost=10.0,
        horizon=12, discount=0.98, actor_gradient="dynamics", entropy_weight=1e-3, actor_lr=3e-4,
    ),
    "paper": dict(  # Table 10, and the LoCA authors' DreamerV2
        phase1_steps=1_000_000, phase2_steps=1_000_000, eval_every=10_000, eval_episodes=8, final_episodes=100,
        threads=0, renderer="mujoco", num_envs=1, action_repeat=2, frame_size=64, channels=3,
        random_steps=25_000, hold_probability=0.0, pretrain_updates=100, train_every=10, action_noise=0.0,
        subtract_mean_frame=False, pixel_scale=255.0, cnn_depth=48, coder_layers=0, recurrent_size=200,
        latents=32, classes=32, head_layers=4, head_width=400, layers=4, width=400, layer_norm=False,
        batch_size=16, sequence_length=50, opening_share=0.0, pixel_weight=1.0, reward_weight=1.0, model_lr=3e-4,
        horizon=15, discount=0.99, reward_scale=1.0, actor_gradient="dynamics", entropy_weight=1e-4,
        imagine_every=1, pretrain_boost=1.0, target_every=100, actor_lr=8e-5, critic_lr=8e-5,
        embedding_cnn_depth=32, embedding_width=512, embedding_size=32, embedding_lr=1e-4,  # Table 11
        embedding_updates=3906, embedding_batch_size=32, negatives=128, beta=50.0,
        local_radius=0.05, local_capacity=10, embedding_steps=1000,
    ),
    "paper random-reacher-loca": dict(phase1_steps=1_500_000, phase2_steps=3_500_000, replay_on_disk=True),  # Table 12
    "smoke": dict(
        phase1_steps=32_000, phase2_steps=8_000, eval_every=4_000, first_eval=4_000, eval_episodes=2, final_episodes=4,
        action_repeat=10, frame_size=16, random_steps=28_000, pretrain_updates=10, train_every=320, coder_width=32,
        recurrent_size=16, latents=4, classes=4, head_width=8, width=16, batch_size=6, sequence_length=4, horizon=3,
        embedding_updates=100, embedding_lr=3e-3,
    ),
    "smoke random-reacher-loca": dict(channels=3),
}  # fmt: skip

OPENING_LENGTH = 25  # frames that count as early in an episode
KL_BALANCE = 0.8  # the prior's share of the KL's gradient (α)
FREE_NATS = 1.0  # KL that costs nothing
RETURN_LAMBDA = 0.95  # λ of the imagined returns
ADAM_EPSILON, WEIGHT_DECAY, MAX_GRAD_NORM = 1e-5, 1e-6, 100.0  # DreamerV2's


# ---------- Local forgetting


def locality_loss(states: Tensor, next_states: Tensor, others: Tensor, args: Args) -> Tensor:
    """Pulls consecutive states' embeddings together, and pushes `others`, [(state,) other, embedding], away.

    It is LoFo's contrastive loss, in expectation over which of the others are drawn as a state's negatives.
    """
    variance, far = torch.var_mean((states[:, None] - others).square().sum(-1), 1, correction=0)
    near = (states - next_states).square().sum(-1)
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


class LocalBuffer:
    """The transitions that are remembered. A new one with enough neighbours here pushes out the oldest of them."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.indices = np.zeros(0, int)  # into the replay, oldest first
        self.points = np.zeros((0, args.embedding_size), np.float32)  # their embeddings
        self.kept = np.zeros(0, bool)
        self.in_tree = 0  # so many of the oldest are searched in a k-d tree, and the rest one by one
        self._tree: KDTree | None = None

    def remembered(self) -> np.ndarray:
        return self.indices[self.kept]

    def add(self, indices: np.ndarray, points: np.ndarray) -> None:
        if len(self.kept) - self.in_tree > 8 * math.sqrt(self.in_tree):  # this balances searching against rebuilding
            self.indices, self.points, self.kept = self.indices[self.kept], self.points[self.kept], self.kept[self.kept]
            self.in_tree, self._tree = len(self.kept), None
        self._tree = self._tree or KDTree(self.points[: self.in_tree], balanced_tree=False, compact_nodes=False)
        first, radius = len(self.kept), self.args.local_radius
        self.indices, self.points = np.append(self.indices, indices), np.vstack([self.points, points])
        self.kept = np.append(self.kept, np.ones(len(indices), bool))

        neighbours = self._tree.query_ball_point(points, radius, return_sorted=True)
        near = cdist(points, self.points[self.in_tree :], "sqeuclidean") <= radius**2  # [new, not in the tree]
        for new, old in np.argwhere(np.tril(near, first - self.in_tree - 1)).tolist():  # earlier ones only
            neighbours[new].append(self.in_tree + old)
        kept = self.kept.data  # a memoryview is much faster to index one item at a time
        for candidates in neighbours:
            stored = [row for row in candidates if kept[row]]
            if len(stored) >= self.args.local_capacity:
                kept[stored[0]] = False


# ---------- Replay


class Batch(NamedTuple):
    frames: Tensor  # [time, batch, channel, side, side]
    actions: Tensor  # [time, batch, action]
    rewards: Tensor  # [time, batch]
    terminated: Tensor  # [time, batch]
    counted: Tensor  # [time, batch]: whether the reward is learned from


class Replay:
    """Frames, each stored once, with the action that *led to* it and the reward earned *on reaching* it.

    An episode's first frame has neither. Environments take turns, so frame i is followed by frame i + num_envs.
    A frame's memory is used again once no remembered transition's sequence needs it.
    """

    def __init__(self, args: Args, context: Context) -> None:
        self.args, self.size, shape = args, 0, (context.capacity,)
        vectors = len(context.observation_shape) == 1  # they stand in for frames
        self.frames = context.zeros(shape + context.observation_shape, np.float32 if vectors else np.uint8)
        self.actions = context.zeros((*shape, context.action_size), np.float32)
        self.rewards, self.terminated = context.zeros(shape, np.float32), context.zeros(shape, bool)
        self.times = context.zeros(shape, np.int32)  # actions since the episode's start
        self.slots = context.zeros(shape, np.int32)  # where in `frames` each is
        self.free = np.arange(context.capacity, dtype=np.int32)  # slots, lowest first: untouched memory costs nothing

    def latest(self) -> np.ndarray:
        return np.arange(self.size - self.args.num_envs, self.size)

    def add(self, new: Transitions) -> None:
        times = np.where(new.episode_start, 0, self.times[self.latest()] + 1)
        self.size += len(times)
        latest = self.latest()
        self.slots[latest], self.free = np.split(self.free, [len(latest)])
        self.frames[self.slots[latest]], self.terminated[latest] = new.next_observations, new.terminated
        self.actions[latest], self.rewards[latest], self.times[latest] = new.actions, new.rewards, times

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

    def starting_at(self, indices: np.ndarray) -> np.ndarray:
        """Their sequences. Acting starts from an episode's first frame, so those of the earliest transitions do too."""
        span = self.args.sequence_length - 1
        return self.sequences(indices, span * (self.times[indices] > span))

    def release_all_but(self, remembered: np.ndarray) -> None:
        recent = np.arange(self.size - self.args.sequence_length * self.args.num_envs, self.size)
        needed = np.append(recent, self.starting_at(np.append(remembered, recent)))
        self.free = np.delete(np.arange(len(self.frames), dtype=np.int32), self.slots[needed])

    def sample(self, remembered: np.ndarray, rng: Generator) -> np.ndarray:
        """Sequences from remembered transitions, drawn uniformly but for the share from early in episodes."""
        early = remembered[self.times[remembered] < OPENING_LENGTH]
        early = rng.choice(early, round(self.args.opening_share * self.args.batch_size) if len(early) else 0)
        return self.starting_at(np.append(early, rng.choice(remembered, self.args.batch_size - len(early))))


# ---------- Networks


def mlp(inputs: int, widths: list[int], layer_norm: bool, outputs: int = 0) -> nn.Sequential:
    """Hidden layers of the given widths, then a linear layer if `outputs` asks for one."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), *([nn.LayerNorm(after), nn.SiLU()] if layer_norm else [nn.ELU()])])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def encoder(args: Args, shape: tuple, depth: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """Four convolutions, unless `depth` is 0, then an MLP. Also returns the size of its output."""
    if depth and shape[1:] != (64, 64):
        raise UserError("convolutions need frames, and --frame-size 64")
    layers = nn.Sequential()
    for before, after in pairwise([args.channels, depth, 2 * depth, 4 * depth, 8 * depth] if depth else []):
        layers.extend([nn.Conv2d(before, after, 4, 2), nn.ELU()])  # 64 → 31 → 14 → 6 → 2 pixels
    flat = 8 * depth * 2 * 2 if depth else math.prod(shape)
    layers.extend([nn.Flatten(), mlp(flat, widths, args.layer_norm, outputs)])
    return layers, outputs or [flat, *widths][-1]


def decoder(args: Args, inputs: int, shape: tuple) -> nn.Sequential:
    depth, widths = args.cnn_depth, [args.coder_width] * args.coder_layers
    shape = (32 * depth, 1, 1) if depth else shape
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
        self.termination = mlp(sum(self.sizes), [hidden], args.layer_norm, 1) if args.predict_termination else None

    def continues(self, states: Tensor) -> Tensor:
        """The chance that the episode goes on from each state."""
        return (-self.termination(states)[..., 0]).sigmoid() if self.termination else torch.ones_like(states[..., 0])

    def termination_loss(self, states: Tensor, terminated: Tensor) -> Tensor:
        if not self.termination:
            return states.new_zeros(())
        return F.binary_cross_entropy_with_logits(self.termination(states)[..., 0], terminated.float())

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
    def __init__(self, args: Args, shape: tuple, action_size: int) -> None:
        super().__init__()
        self.encoder, encoded_size = encoder(args, shape, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, encoded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = decoder(args, size, shape)
        self.reward_head = mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1)

    def observe(self, frames: Tensor, actions: Tensor, blind: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Filter sequences from an empty state. Returns the states and the posterior's outputs, [time, batch, ...]."""
        encoded = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        steps = [(encoded.new_zeros(frames.shape[1], self.state_size), encoded)]
        for inputs in zip(actions, encoded, [None] * len(frames) if blind is None else blind, strict=True):
            steps.append(self.rssm.observe(steps[-1][0], *inputs))
        states, posteriors = zip(*steps[1:], strict=True)
        return torch.stack(states), torch.stack(posteriors)

    def reward(self, states: Tensor) -> Tensor:
        return self.reward_head(states)[..., 0]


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


def model_losses(model: WorldModel, batch: Batch, args: Args) -> tuple[Losses, Tensor]:
    """The world model's loss and its terms, and the posterior states."""
    blind = blind_steps(batch.rewards, args.blind_share) if args.blind_share else None
    states, posterior = model.observe(batch.frames, batch.actions, blind)
    errors = batch.counted * (model.reward(states) - batch.rewards) ** 2
    reward = errors.sum() / (2 * batch.counted.sum().clamp(min=1))
    decoded = model.decoder(states.flatten(0, 1))
    frame = F.mse_loss(decoded, batch.frames.flatten(0, 1), reduction="sum") / (2 * len(decoded))
    kl = kl_loss(posterior, model.rssm.prior(states[..., : args.recurrent_size]), args.classes)
    termination = model.rssm.termination_loss(states, batch.terminated)
    loss = args.pixel_weight * frame + kl + args.reward_weight * (reward + termination)
    return {"model": loss, "frame": frame, "kl": kl, "reward": reward}, states.detach()


def lambda_returns(rewards: Tensor, next_values: Tensor, discounts: Tensor, return_lambda: float) -> Tensor:
    """Row t of the inputs is for the state that action t reached, and of the result for its origin."""
    returns = [next_values[-1]]
    for time in reversed(range(len(rewards))):
        returns.append(rewards[time] + discounts[time] * next_values[time].lerp(returns[-1], return_lambda))
    return torch.stack(returns[:0:-1])


def behaviour_losses(rssm: RSSM, reward: Callable, behaviour: Behaviour, starts: Tensor, args: Args) -> Losses:
    """Imagine from the starts. The actor climbs the λ-returns, and the critic regresses on them."""
    through_dynamics, trajectory, outputs, actions = args.actor_gradient == "dynamics", [starts], [], []
    for _ in range(args.horizon):
        outputs.append(behaviour.actor(trajectory[-1].detach()))
        actions.append(TruncatedNormal(outputs[-1] if through_dynamics else outputs[-1].detach()).sample())
        trajectory.append(rssm.imagine(trajectory[-1], actions[-1]))
    states = torch.stack(trajectory)  # [horizon + 1, start, state]
    rewards, next_values = args.reward_scale * reward(states[1:]), behaviour.target_critic(states[1:])[..., 0]
    continues = rssm.continues(states)
    returns = lambda_returns(rewards, next_values, args.discount * continues[1:], RETURN_LAMBDA)

    policy, values = TruncatedNormal(torch.stack(outputs)), behaviour.critic(states[:-1].detach())[..., 0]
    objective = returns if through_dynamics else policy.log_prob(torch.stack(actions)) * (returns - values.detach())
    weights = args.discount ** torch.arange(args.horizon, device=starts.device)[:, None]
    weights = weights * continues[:-1].detach().cumprod(0)
    return {
        "actor": -(weights * (objective + args.entropy_weight * policy.entropy())).mean(),
        "critic": (weights * (values - returns.detach()).square()).mean() / 2,
    }


# ---------- Agent


class Agent:
    def __init__(self, args: Args, context: Context) -> None:
        self.args, self.device, self.rng, self.action_size = args, context.device, context.rng, context.action_size
        self.replay = Replay(args, context)
        self.mean_frame = torch.full(context.observation_shape, 127.5, device=self.device)
        self.spread: Any = args.pixel_scale  # what centred observations are divided by
        self.reward_unit = 1.0  # what rewards are divided by
        self.buffer, widths = LocalBuffer(args), [args.embedding_width, 64]
        self.embedding, _ = encoder(
            args, context.observation_shape, args.embedding_cnn_depth, widths, args.embedding_size
        )
        self.embedding.to(self.device)
        self.model = WorldModel(args, context.observation_shape, self.action_size).to(self.device)
        self.optimiser = adam(self.model, args.model_lr)
        self.behaviour = Behaviour(args, self.model.state_size, self.action_size, self.device)
        self.states = self.mean_frame.new_zeros(args.num_envs, self.model.state_size)  # while training
        self.model_losses, self.behaviour_losses = compiled(model_losses, args), compiled(behaviour_losses, args)

    def upload(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=True)

    def pixels(self, frames: np.ndarray) -> Tensor:
        return (self.upload(frames) - self.mean_frame).div_(self.spread)

    def frames(self, indices: np.ndarray) -> Tensor:
        return self.pixels(self.replay.frames[self.replay.slots[indices]])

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
        return self.model.reward(states)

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

    def learn_locality(self) -> None:
        """Train the embedding on the random steps, then pass them through the buffer."""
        args, stride, times = self.args, self.args.num_envs, self.replay.times[: self.replay.size]
        # The embedding is finest where its data is, and late in an episode a random arm is nearly always trapped.
        early = np.flatnonzero((times > 0) & (times <= args.embedding_steps))

        def loss(batch: np.ndarray) -> Tensor:
            embedded = self.embedding(self.frames(np.concatenate([batch - stride, batch, self.rng.choice(early, 128)])))
            states, next_states, others = embedded.tensor_split([len(batch), 2 * len(batch)])
            total = locality_loss(states, next_states, others, args)
            if args.episode_negatives:  # or moving targets alone would tell random frames apart, and the arm be ignored
                shifts = times[self.rng.choice(early, (args.episode_negatives, len(batch)))] - times[batch]
                mates = np.minimum(batch + stride * shifts, self.replay.latest()[batch % stride]).T
                others = self.embedding(self.frames(mates.ravel())).unflatten(0, mates.shape)
                total += locality_loss(states, next_states, others, args)
            return total

        batches = self.rng.choice(early, (args.embedding_updates, args.embedding_batch_size))
        fit(self.embedding, args.embedding_lr, batches, loss)
        for indices in np.array_split(np.arange(len(times)), math.ceil(len(times) / 256)):
            self.remember(indices)
        self.replay.release_all_but(self.buffer.remembered())

    @torch.no_grad()
    def remember(self, indices: np.ndarray) -> None:
        indices = indices[self.replay.times[indices] > 0]  # an episode's first frame is no transition
        self.buffer.add(indices, require_finite(self.embedding(self.frames(indices))).cpu().numpy())

    def learn_model(self) -> tuple[Losses, Tensor]:
        """One update. Returns its losses, and the batch's states to imagine from."""
        replay, indices = self.replay, self.replay.sample(remembered := self.buffer.remembered(), self.rng)
        columns = (
            replay.actions[indices],
            self.rewards(indices),
            replay.terminated[indices],
            np.isin(indices, remembered, kind="table"),
        )
        batch = Batch(self.frames(indices), *map(self.upload, columns))
        losses, states = self.model_losses(self.model.requires_grad_(), batch, self.args)
        descend(losses["model"], self.optimiser)
        return losses, states[:: self.args.imagine_every].flatten(0, 1)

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

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Tensor, None]:
        """For the run's maps: the reward that the model sees after three looks at each frame."""
        states, _ = self.model.observe(
            torch.stack([self.pixels(observations)] * 3), self.upload(np.stack([actions] * 3))
        )
        return self.reward(states[-1]) * self.reward_unit, None


def train(args: Args, experiment: Experiment) -> None:
    """Between two turns of one of its loops, the experiment evaluates, saves or stops."""
    agent = experiment.begin(Agent)
    for _ in experiment.steps("exploration", args.random_steps):
        agent.replay.add(experiment.step(agent.random_actions()))
    if experiment.once("calibration"):
        agent.calibrate()
        agent.learn_locality()
    for update in experiment.repeat("pretraining", args.pretrain_updates):
        agent.optimiser.param_groups[0]["lr"] = pretraining_lr(update, args)
        experiment.log(agent.learn_model()[0])

    for _ in experiment.steps("learning"):
        agent.replay.add(new := experiment.step(agent.act()))
        agent.remember(agent.replay.latest())
        if new.episode_start.any() or len(agent.replay.free) < args.num_envs:
            agent.replay.release_all_but(agent.buffer.remembered())
        for _ in experiment.every(args.train_every):
            losses, states = agent.learn_model()
            experiment.log(losses | agent.learn_behaviour(states))


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
