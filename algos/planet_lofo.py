"""PlaNet with local forgetting (LoFo), from pixels, on the LoCA benchmark.

PlaNet (Hafner et al., 2019) learns a recurrent world model from replayed sequences, and picks each action by searching
that model's imagination. It has no actor and no critic.

LoFo (Rahimi-Kalahroudi et al., "Replay Buffer with Local Forgetting for Adapting to Local Environment Changes in Deep
Model-Based Reinforcement Learning") learns which states are close, and lets a new transition push out only the oldest
one near it. Stale rewards go, and places that are no longer visited are kept.

    python algos/planet_lofo.py --env reacher-loca

docs/planet.md lists the departures from the paper, and what `quick` adds.
"""

import itertools
import math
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
    random_steps: Count = 1_536_000  # steps of the random policy at the start (m)
    hold_probability: Fraction = 0.4  # chance that the random policy keeps its last action
    pretrain_updates: Natural = 6000  # updates of the world model straight after the random steps
    train_every: Count = 64  # steps per update from then on
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Local forgetting
    local_radius: Positive = 0.1  # frames whose embeddings are closer than this are neighbours (D_local)
    local_capacity: Count = 30  # a transition with this many neighbours pushes out the oldest (N_local)
    embedding_steps: Count = 11  # the embedding (E) learns from so many actions at the start of each episode
    embedding_cnn_depth: Few = 0  # channels of the embedding's first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 1500  # updates of the embedding
    embedding_batch_size: Size = 64  # transitions in each of those updates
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
    head_layers: Few = 2  # hidden layers of the reward head
    head_width: Size = 96  # units in each of those layers
    predict_termination: bool = False  # learn where episodes terminate; Reacher's never do
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ReLU

    # Model learning
    batch_size: Size = 26  # sequences in a batch
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share of the sequences taken from early in an episode, where states vary most
    pixel_weight: NonNegative = 2.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the rewards'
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
        if self.elites > self.candidates:
            raise UserError("--elites must be at most --candidates")

    def activations(self) -> float:
        frame = 4 * self.channels * self.frame_size**2 + 5000 * self.cnn_depth
        state = 8 * (self.latents + 2 * self.recurrent_size + self.head_width * self.head_layers)
        plans = self.plans_at_once + max(self.num_envs, self.final_episodes) * self.candidates * self.horizon / 100
        return self.batch_size * self.sequence_length * (frame + state) + plans * state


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
        embedding_updates=3906, embedding_batch_size=32, negatives=128, beta=50.0,
        local_radius=0.05, local_capacity=10, embedding_steps=1000,
    ),
    "smoke": dict(
        phase1_steps=32_000, phase2_steps=8_000, eval_every=4_000, first_eval=4_000, eval_episodes=2, final_episodes=4,
        action_repeat=10, frame_size=16, random_steps=28_000, hold_probability=0.6, pretrain_updates=10,
        train_every=320, coder_width=32, recurrent_size=16, latents=4, head_width=8, batch_size=6, sequence_length=4,
        horizon=3, iterations=2, candidates=8, elites=2, refine_candidates=8,
        embedding_updates=100, embedding_lr=3e-3,
    ),
    "smoke random-reacher-loca": dict(channels=3),
}  # fmt: skip

OPENING_LENGTH = 12  # frames that count as early in an episode
REFINE_ITERATIONS, REFINE_ELITES = 2, 6  # as --iterations and --elites, in refining a plan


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
    def __init__(self, args: Args, shape: tuple, action_size: int) -> None:
        super().__init__()
        self.encoder, encoded_size = encoder(args, shape, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, encoded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = decoder(args, size, shape)
        self.reward_head = mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1)

    def observe(self, frames: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Filter sequences from an empty state. Returns the states and the posterior's outputs, [time, batch, ...]."""
        encoded = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        steps = [(encoded.new_zeros(frames.shape[1], self.state_size), encoded)]
        for inputs in zip(actions, encoded, strict=True):
            steps.append(self.rssm.observe(steps[-1][0], *inputs))
        states, posteriors = zip(*steps[1:], strict=True)
        return torch.stack(states), torch.stack(posteriors)

    def reward(self, states: Tensor) -> Tensor:
        return self.reward_head(states)[..., 0]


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


def model_losses(model: WorldModel, batch: Batch, args: Args) -> Losses:
    """The world model's loss and its terms."""
    states, posterior = model.observe(batch.frames, batch.actions)
    errors = batch.counted * (model.reward(states) - batch.rewards) ** 2
    reward = errors.sum() / (2 * batch.counted.sum().clamp(min=1))
    decoded = model.decoder(states.flatten(0, 1))
    frame = F.mse_loss(decoded, batch.frames.flatten(0, 1), reduction="sum") / (2 * len(decoded))
    kl = kl_loss(posterior, model.rssm.prior(states[..., : args.recurrent_size]), args.free_nats)
    termination = model.rssm.termination_loss(states, batch.terminated)
    loss = args.pixel_weight * frame + kl + args.reward_weight * (reward + termination)
    return {"model": loss, "frame": frame, "kl": kl, "reward": reward}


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

    def learn_locality(self) -> None:
        """Train the embedding on the random steps, then pass them through the buffer."""
        args, stride, times = self.args, self.args.num_envs, self.replay.times[: self.replay.size]
        # The embedding is finest where its data is, and late in an episode a random arm is nearly always trapped.
        early = np.flatnonzero((times > 0) & (times <= args.embedding_steps))

        def loss(batch: np.ndarray) -> Tensor:
            embedded = self.embedding(self.frames(np.concatenate([batch - stride, batch, self.rng.choice(early, 128)])))
            states, next_states, others = embedded.tensor_split([len(batch), 2 * len(batch)])
            return locality_loss(states, next_states, others, args)

        batches = self.rng.choice(early, (args.embedding_updates, args.embedding_batch_size))
        fit(self.embedding, args.embedding_lr, batches, loss)
        for indices in np.array_split(np.arange(len(times)), math.ceil(len(times) / 256)):
            self.remember(indices)
        self.replay.release_all_but(self.buffer.remembered())

    @torch.no_grad()
    def remember(self, indices: np.ndarray) -> None:
        indices = indices[self.replay.times[indices] > 0]  # an episode's first frame is no transition
        self.buffer.add(indices, require_finite(self.embedding(self.frames(indices))).cpu().numpy())

    def learn_model(self) -> Losses:
        replay, indices = self.replay, self.replay.sample(remembered := self.buffer.remembered(), self.rng)
        columns = (
            replay.actions[indices],
            self.rewards(indices),
            replay.terminated[indices],
            np.isin(indices, remembered, kind="table"),
        )
        batch = Batch(self.frames(indices), *map(self.upload, columns))
        losses = self.model_losses(self.model, batch, self.args)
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
        experiment.log(agent.learn_model())

    for _ in experiment.steps("learning"):
        agent.replay.add(new := experiment.step(agent.act()))
        agent.remember(agent.replay.latest())
        if new.episode_start.any() or len(agent.replay.free) < args.num_envs:
            agent.replay.release_all_but(agent.buffer.remembered())
        for _ in experiment.every(args.train_every):
            experiment.log(agent.learn_model())


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
