"""PlaNet with local forgetting (LoFo), from pixels, on the LoCA benchmark.

PlaNet (Hafner et al., 2019) learns a recurrent world model from replayed sequences, and picks each action by searching
that model's imagination. It has no actor and no critic.

LoFo (Rahimi-Kalahroudi et al., "Replay Buffer with Local Forgetting for Adapting to Local Environment Changes in Deep
Model-Based Reinforcement Learning") learns which states are close, and lets a new step push out only the oldest one
near it. Stale rewards go, and places that are no longer visited are kept.

    python algos/planet_lofo.py --env reacher-loca

docs/planet.md lists the departures from the paper.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.optim.adam import adam

import envs
from envs.console import Progress, log_evaluation, report, require_memory, say
from envs.errors import short_errors
from envs.flags import Count, Few, Fraction, Natural, NonNegative, Parallel, Positive, Size, parse
from envs.maps import picture
from envs.run import CHECKPOINT, wandb_group


@dataclass
class Args:
    """PlaNet with local forgetting. Put --preset before --help to see that preset's values."""

    env: Literal["reacher-loca", "random-reacher-loca"] = "reacher-loca"  # the environment
    setup: Literal["loca", "loca1", "loca2"] = "loca"  # loca1 adds reward noise, loca2 also a slippery zone
    preset: Literal["quick", "paper", "smoke"] = "quick"  # any other flag beats the preset
    seed: Natural = 1  # seed of the agent, the environment and evaluation
    phase1_steps: Count = 1_552_000  # steps before the reward changes, summed over environments, before action repeat
    phase2_steps: Natural = 80_000  # steps after it; 0 for a run with no change
    run_dir: Path | None = None  # by default a new folder in runs/; a run already there is resumed or reported
    evaluate: bool = False  # score the checkpoint in --run-dir instead of training
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Few = 1  # CPU threads, 0 for all; small networks gain little from a second
    compile: bool = False  # use torch.compile, with CUDA graphs on a GPU
    matmul_precision: Literal["highest", "high", "medium"] = "highest"  # torch's setting; lower is often faster
    track: bool = False  # log to wandb; set WANDB_MODE=offline to do so without an account
    wandb_project_name: str = "adaptive-mbrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team
    capture_video: bool = False  # save an evaluation episode from the end of each phase
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    replay_on_disk: bool = False  # keep the replay's frames in a scratch file in the run's folder, not in memory
    eval_every: Count = 8_000  # steps between evaluations
    eval_episodes: Parallel = 16  # episodes in each of those evaluations
    final_episodes: Parallel = 64  # episodes in the evaluation that gives a phase its score

    # Acting
    renderer: Literal["builtin", "mujoco"] = "builtin"  # mujoco needs OpenGL
    num_envs: Parallel = 16  # parallel environments
    action_repeat: Count = 8  # environment steps per action
    random_steps: Count = 1_536_000  # steps of the random policy at the start
    hold_probability: Fraction = 0.4  # chance that the random policy keeps its last action
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Local forgetting
    local_radius: Positive = 0.1  # frames whose embeddings are closer than this are neighbours (D_local)
    local_capacity: Count = 30  # a step with this many stored neighbours pushes out the oldest (N_local)
    embedding_cnn_depth: Few = 0  # channels of the embedding's (E) first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_steps: Count = 11  # it learns from so many actions at the start of each episode
    embedding_updates: Size = 1500  # updates of the embedding
    embedding_batch_size: Size = 64  # steps in each of those updates
    embedding_lr: Positive = 2e-3  # learning rate of the embedding
    negatives: Count = 1  # unlike states that the contrastive loss sums over
    episode_negatives: Few = 0  # frames of a state's own episode that a second such loss keeps it away from
    beta: Positive = 1.0  # what their squared distances should add up to (β)

    # World model
    frame_size: Literal[16, 32, 64] = 32  # frames are averaged down to this side
    channels: Literal[1, 3] = 1  # 1 turns them grey
    bit_depth: Literal[3, 4, 5, 6, 7, 8] = 8  # bits kept of each pixel; noise stands in for the others
    subtract_mean_frame: bool = True  # centre frames on the mean of the random steps, rather than on grey
    pixel_scale: Positive = 64.0  # what centred pixels are divided by
    cnn_depth: Few = 0  # channels of the encoder's first convolution; 0 for none
    coder_layers: Few = 2  # dense layers in the encoder and in the decoder
    coder_width: Size = 192  # units in each of those layers
    recurrent_size: Size = 96  # size of the deterministic state (h) and of the layers round it
    latents: Size = 12  # Gaussian variables in the stochastic state (z)
    head_layers: Few = 2  # hidden layers of the reward head; as large as PM-ScImp's gate
    head_width: Size = 96  # units in each of those layers
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ReLU
    pixel_weight: NonNegative = 2.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the rewards'
    free_nats: NonNegative = 1.0  # KL that costs nothing

    # Planning
    horizon: Size = 10  # actions in a plan (H)
    iterations: Size = 4  # rounds of the cross-entropy method in a search (I)
    candidates: Size = 2000  # plans tried in a round (J)
    elites: Size = 8  # the best of them, to which the next round is fitted (K)
    searches: Count = 1  # so many actions at the start of an episode get a search; later ones refine the last plan
    refine_iterations: Size = 2  # rounds in a refinement
    refine_candidates: Size = 48  # plans tried in each of those rounds
    refine_elites: Size = 6  # the best of them
    refine_deviation: Positive = 0.15  # of the actions in its first round; a search starts from 1
    plans_at_once: Count = 1024  # imagined together, over all environments; a CPU wants them in its cache, a GPU many
    tail_steps: NonNegative = 10.0  # in a search, a plan's last reward counts this many more times
    action_cost: NonNegative = 0.2  # a plan pays this much for each squared unit of action
    imagination_noise: NonNegative = 0.0  # factor on the deviation of imagined latents

    # Optimisation
    batch_size: Size = 26  # sequences in a batch
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share taken from the opening of an episode, where states vary most
    opening_length: Count = 12  # frames that count as the opening
    blind_share: Fraction = 0.0  # share of the sequences whose later frames the model must predict without seeing them
    pretrain_updates: Natural = 9000  # updates straight after the first random steps
    train_every: Count = 64  # steps per update from then on
    model_lr: Positive = 1.5e-3  # learning rate of the world model
    adam_epsilon: Positive = 1e-5  # Adam's ε
    max_grad_norm: Positive = 100.0  # gradients are clipped to this norm


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {},
    "quick random-reacher-loca": dict(
        phase1_steps=5_184_000, phase2_steps=192_000, eval_every=32_000, num_envs=64, random_steps=5_120_000,
        channels=3, coder_width=256, recurrent_size=128, latents=16, pixel_weight=2.0, reward_weight=30.0,
        batch_size=22, sequence_length=12, blind_share=0.25, pretrain_updates=40_000, train_every=128, model_lr=1e-3,
        head_width=192,
        embedding_width=128, embedding_updates=5000, episode_negatives=1, local_radius=0.07, local_capacity=2,
    ),
    "paper": dict(  # Table 9, and PlaNet's own code
        phase1_steps=300_000, phase2_steps=200_000, eval_every=15_000, eval_episodes=5, final_episodes=32,
        threads=0, renderer="mujoco", num_envs=1, action_repeat=4, random_steps=25_000, hold_probability=0.0,
        frame_size=64, channels=3, bit_depth=5, subtract_mean_frame=False, pixel_scale=255.0, cnn_depth=32,
        coder_layers=0, recurrent_size=200, latents=30, head_layers=3, head_width=300,
        layer_norm=False, pixel_weight=1.0, free_nats=3.0,
        horizon=12, iterations=10, candidates=1000, elites=100, searches=1000,
        plans_at_once=32_000, tail_steps=0.0, action_cost=0.0, imagination_noise=1.0,
        batch_size=50, sequence_length=50, opening_share=0.0, pretrain_updates=100, train_every=10,
        model_lr=1e-3, adam_epsilon=1e-4, max_grad_norm=1000.0,
        embedding_cnn_depth=32, embedding_width=512, embedding_size=32, embedding_lr=1e-4,  # Table 11
        embedding_updates=975, embedding_batch_size=32, negatives=128, beta=50.0,
        local_radius=0.05, local_capacity=10, embedding_steps=1000,
    ),
    "paper random-reacher-loca": dict(  # Table 12, which the paper uses for Dreamer alone
        phase1_steps=1_500_000, phase2_steps=3_500_000, eval_every=10_000, eval_episodes=8, replay_on_disk=True,
    ),
    "smoke": dict(
        phase1_steps=32_000, phase2_steps=8_000, eval_every=4_000, eval_episodes=2, final_episodes=4,
        action_repeat=10, random_steps=28_000, hold_probability=0.6,
        frame_size=16, coder_width=32, recurrent_size=16, latents=4, head_width=8,
        horizon=3, iterations=2, candidates=8, elites=2, refine_candidates=8, batch_size=6, sequence_length=4,
        pretrain_updates=10, train_every=320,
        embedding_updates=100, embedding_lr=3e-3,
    ),
    "smoke random-reacher-loca": dict(channels=3),
}
# fmt: on


def check(args: Args) -> None:
    """Refuse flags that make sense alone but not together."""
    if args.phase1_steps <= args.random_steps:
        raise envs.UserError(f"--phase1-steps must exceed --random-steps ({args.random_steps}), or nothing is learned")
    if (args.cnn_depth or args.embedding_cnn_depth) and args.frame_size != 64:
        raise envs.UserError("--cnn-depth and --embedding-cnn-depth need --frame-size 64")
    if not 2 <= args.sequence_length <= min(1000, args.random_steps // args.num_envs) // args.action_repeat:
        raise envs.UserError("--sequence-length must be 2 or more, and fit in an episode and in --random-steps")
    if args.elites > args.candidates or args.refine_elites > args.refine_candidates:
        raise envs.UserError("--elites must be at most --candidates, and --refine-elites at most --refine-candidates")


# ---------------------------------------------------------------------------------------------------------- Networks


def mlp(inputs: int, widths: list[int], layer_norm: bool, outputs: int = 0) -> nn.Sequential:
    """Hidden layers of the given widths, then a linear layer if `outputs` asks for one."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), *([nn.LayerNorm(after), nn.SiLU()] if layer_norm else [nn.ReLU()])])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def frame_encoder(args: Args, depth: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """Four convolutions, unless `depth` is 0, then an MLP. Also returns the size of its output."""
    layers = nn.Sequential()
    for before, after in pairwise([args.channels, depth, 2 * depth, 4 * depth, 8 * depth] if depth else []):
        layers.extend([nn.Conv2d(before, after, 4, 2), nn.ReLU()])  # 64 → 31 → 14 → 6 → 2 pixels
    flat = 8 * depth * 2 * 2 if depth else args.channels * args.frame_size**2
    layers.extend([nn.Flatten(), mlp(flat, widths, args.layer_norm, outputs)])
    return layers, outputs or [flat, *widths][-1]


class Spread(nn.ConvTranspose2d):
    """A transposed convolution of a 1×1 image is a matrix product, and is much faster as one."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernels: Any = self.weight.permute(0, 2, 3, 1)  # [input, row, column, channel]
        return ((input.flatten(1) @ kernels.flatten(1)).unflatten(1, kernels.shape[1:]) + self.bias).permute(0, 3, 1, 2)


def frame_decoder(args: Args, inputs: int) -> nn.Sequential:
    depth, widths = args.cnn_depth, [args.coder_width] * args.coder_layers
    shape = (32 * depth, 1, 1) if depth else (args.channels, args.frame_size, args.frame_size)
    layers = nn.Sequential(mlp(inputs, widths, args.layer_norm, math.prod(shape)), nn.Unflatten(1, shape))
    if depth:  # 1 → 5 → 13 → 30 → 64 pixels
        layers.extend([Spread(32 * depth, 4 * depth, 5, 2), nn.ReLU()])
        layers.extend([nn.ConvTranspose2d(4 * depth, 2 * depth, 5, 2), nn.ReLU()])
        layers.extend([nn.ConvTranspose2d(2 * depth, depth, 6, 2), nn.ReLU()])
        layers.append(nn.ConvTranspose2d(depth, args.channels, 6, 2))
    return layers


def upload(values: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device, non_blocking=True)


class Pixels(nn.Module):
    """Turns the environment's frames into the replay's bytes, and those into the networks' input."""

    centre: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size, self.scale = args.frame_size, args.pixel_scale
        self.bin_width = 2 ** (8 - args.bit_depth)
        self.register_buffer("centre", torch.full((args.channels, self.size, self.size), 127.5))

    def shrink(self, frames: np.ndarray) -> np.ndarray:
        """[env, 64, 64, 3] → [env, channel, size, size]"""
        side, mode = frames.shape[1], "L" if len(self.centre) == 1 else "RGB"
        column = np.asarray(Image.fromarray(frames.reshape(-1, side, 3)).convert(mode).reduce(side // self.size))
        return column.reshape(len(frames), self.size, self.size, -1).transpose(0, 3, 1, 2).copy()

    def forward(self, frames: np.ndarray | Tensor) -> Tensor:
        pixels = upload(frames, self.centre.device)
        if self.bin_width > 1:
            pixels = pixels - pixels % self.bin_width + self.bin_width * torch.rand_like(pixels, dtype=torch.float32)
        return pixels.float().sub_(self.centre).div_(self.scale)


class RSSM(nn.Module):
    """The recurrent state-space model. A state is the GRU's memory h followed by the Gaussian latents z."""

    def __init__(self, args: Args, action_size: int, embedded_size: int) -> None:
        super().__init__()
        hidden = args.recurrent_size
        self.sizes = [hidden, args.latents]
        self.inputs = mlp(args.latents + action_size, [hidden], args.layer_norm)
        self.gru = nn.GRUCell(hidden, hidden)
        self.prior = mlp(hidden, [hidden], args.layer_norm, 2 * args.latents)
        self.posterior = mlp(hidden + embedded_size, [hidden], args.layer_norm, 2 * args.latents)

    def remember(self, state: Tensor, action: Tensor) -> Tensor:
        """The next h. The GRU is written out, because CUDA's fused cell cannot be compiled."""
        gru, (memory, latent) = self.gru, state.split(self.sizes, -1)
        inputs = F.linear(self.inputs(torch.cat([latent, action], -1)), gru.weight_ih, gru.bias_ih).chunk(3, -1)
        kept = F.linear(memory, gru.weight_hh, gru.bias_hh).chunk(3, -1)
        reset, update = (kept[0] + inputs[0]).sigmoid(), (kept[1] + inputs[1]).sigmoid()
        candidate = (inputs[2] + kept[2] * reset).tanh()
        return (memory - candidate) * update + candidate

    def sample(self, output: Tensor, noise: float = 1.0) -> Tensor:
        mean, std = gaussian(output)
        return mean.addcmul(std, torch.randn_like(mean), value=noise)

    def observe(
        self, state: Tensor, action: Tensor, embedded: Tensor, blind: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The next state given the frame that followed the action, and the posterior network's output."""
        memory = self.remember(state, action)
        output = self.posterior(torch.cat([memory, embedded], -1))
        if blind is not None:
            output = self.prior(memory).where(blind, output)
        return torch.cat([memory, self.sample(output)], -1), output

    def imagine(self, state: Tensor, action: Tensor, noise: float) -> Tensor:
        """The next state without a frame."""
        memory = self.remember(state, action)
        return torch.cat([memory, self.sample(self.prior(memory), noise)], -1)


def gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation that the prior's or the posterior's output stands for."""
    mean, raw = output.chunk(2, -1)
    return mean, F.softplus(raw) + 0.1


class WorldModel(nn.Module):
    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.encoder, embedded_size = frame_encoder(args, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, embedded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = frame_decoder(args, size)
        self.reward_head = mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1)

    def observe(self, frames: Tensor, actions: Tensor, blind: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Filter sequences from an empty state. Returns the states and the posterior's outputs, [time, batch, ...].

        Where `blind`, [time, batch, 1], is true, the prior stands in for the posterior.
        """
        embedded = self.encoder(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        state, states, outputs = embedded.new_zeros(frames.shape[1], self.state_size), [], []
        for time, (action, seen) in enumerate(zip(actions, embedded, strict=True)):
            state, posterior = self.rssm.observe(state, action, seen, None if blind is None else blind[time])
            states.append(state)
            outputs.append(posterior)
        return torch.stack(states), torch.stack(outputs)

    def reward(self, states: Tensor) -> Tensor:
        return self.reward_head(states)[..., 0]


# ------------------------------------------------------------------------------------------------------------ Replay

UNFILED = -1  # the label of a step whose frame is learned from, but whose reward is not


def pick(frames: Tensor, index: Any) -> Tensor:
    """`frames[index]`, wherever the frames are kept, and a whole frame at a time."""
    flat = np.ravel_multi_index(index if isinstance(index, tuple) else (index,), frames.shape[:-3])
    return frames.flatten(0, -4).index_select(0, upload(flat.ravel(), frames.device)).unflatten(0, flat.shape)


def mean_frame(frames: Tensor) -> Tensor:
    """In parts, because a sum converts all its bytes first."""
    frames = frames.flatten(0, -4)
    return sum((part.sum(0) for part in frames.split(256)), frames.new_zeros(())).double() / len(frames)


class Batch(NamedTuple):
    frames: Tensor  # [time, batch, channel, size, size]
    actions: Tensor  # [time, batch, action]
    rewards: Tensor  # [time, batch]
    labels: Tensor  # [time, batch]


class LocalReplay:
    """The LoFo buffer: a new step with enough stored neighbours makes it forget the oldest of them.

    A forgotten step starts no sequence and its reward is masked. It is dropped once no sequence runs through it.

    Arrays are [held step], in order of age. A step holds a frame, the action that *led to* it and the reward earned *on
    reaching* it. An episode's first step has neither. A step's id is row × num_envs + env, where a row is one step of
    every environment. Reacher's episodes all end together, so they share their first rows.
    """

    STORED = ("frames", "actions", "rewards")  # these never change

    def __init__(self, args: Args, capacity: int, action_size: int, zeros: Callable) -> None:
        self.args, most = args, capacity * args.num_envs  # pages that are never written take no memory
        self.frames = torch.as_tensor(zeros((most, args.channels, args.frame_size, args.frame_size), np.uint8))
        self.actions, self.rewards = np.zeros((most, action_size), np.float32), np.zeros(most, np.float32)
        self.ids, self.points = np.zeros(most, np.int64), np.zeros((most, args.embedding_size), np.float32)
        self.labels = np.zeros(most, np.int8)  # 0 for a step that is remembered, else UNFILED
        self.size = 0  # rows so far
        self.held, self.held_after_drop = 0, 0
        self.in_tree = 0  # the first held steps are searched in a k-d tree, and the rest one by one
        self.tree: Any = None  # built when needed
        self.first_rows: list[int] = []
        self.saved_sizes = [0]  # where the files of saved rows begin and end

    @property
    def newest(self) -> slice:
        return slice(self.held - self.args.num_envs, self.held)

    def add(self, frames: np.ndarray, actions: np.ndarray, rewards: np.ndarray, first: bool) -> None:
        """Hold a row. Its steps are not learned from until `remember` is told where they are."""
        if first:
            self.first_rows.append(self.size)
        self.held += self.args.num_envs
        new = self.newest
        self.frames[new] = upload(frames, self.frames.device)
        self.actions[new], self.rewards[new], self.labels[new] = actions, rewards, UNFILED
        self.ids[new] = self.size * self.args.num_envs + np.arange(self.args.num_envs)
        self.size += 1

    def remember(self, steps: np.ndarray, points: np.ndarray) -> None:
        """LoFo's rule, for the next few held steps in order, given their frames' embeddings."""
        radius, labels = self.args.local_radius, self.labels
        if steps[0] - self.in_tree > 4 * math.sqrt(self.in_tree):  # this balances the cost of searching and building
            self.in_tree, self.tree = int(steps[0]), None
        if self.tree is None:
            self.leaves = np.flatnonzero(self.labels[: self.in_tree] == 0)
            self.tree = scipy.spatial.KDTree(self.points[self.leaves], balanced_tree=False, compact_nodes=False)
        self.points[steps] = points
        older = self.tree.query_ball_point(points, radius, return_sorted=True)
        recent = scipy.spatial.distance.cdist(points, self.points[self.in_tree : steps[-1] + 1]) <= radius
        for step, leaves, near in zip(steps.tolist(), older, recent, strict=True):
            neighbours = np.concatenate([self.leaves[leaves], self.in_tree + np.flatnonzero(near)])
            remembered = neighbours[labels[neighbours] == 0]
            if len(remembered) >= self.args.local_capacity:
                labels[remembered[0]] = UNFILED
            labels[step] = 0

    def episodes(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row of each step, and the rows at which its episode begins and ends."""
        rows, bounds = self.ids[steps] // self.args.num_envs, np.array([*self.first_rows, self.size])
        episode = np.searchsorted(bounds, rows, "right") - 1
        return rows, bounds[episode], bounds[episode + 1]

    def sequences(self, steps: np.ndarray) -> np.ndarray:
        """The ids, [time, step], of the sequences that start at these steps, or as late as their episodes allow.

        An episode's first frame is no step, so the steps just after it start from there: acting does too.
        """
        (rows, firsts, ends), length = self.episodes(steps), self.args.sequence_length
        starts = np.where(rows - firsts < length, firsts, np.minimum(rows, ends - length))
        return self.ids[steps] + (starts - rows + np.arange(length)[:, None]) * self.args.num_envs

    def drop_unneeded(self) -> None:
        """Close the gaps of the steps that are in no remembered step's sequence, nor could be in a coming one's."""
        if self.held <= 1.25 * self.held_after_drop:  # so that the work is in proportion to the steps added
            return
        ids = self.ids[: self.held]
        needed = np.isin(ids, self.sequences(np.flatnonzero(self.labels[: self.held] == 0)))
        kept = np.flatnonzero(needed | (ids >= (self.size - self.args.sequence_length) * self.args.num_envs))
        for start in range(0, len(kept), 4096):  # in parts, so that the frames are never all copied at once
            part = kept[start : start + 4096]
            for name in (*self.STORED, "ids", "points", "labels"):
                getattr(self, name)[start : start + len(part)] = getattr(self, name)[part]
        self.held = self.held_after_drop = self.in_tree = len(kept)
        self.tree = None

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Held steps, [time, batch], of sequences that each start at a remembered step."""
        steps = np.flatnonzero(self.labels[: self.held] == 0)
        rows, firsts, ends = self.episodes(steps)
        usable = ends - firsts >= self.args.sequence_length
        if not usable.any():
            raise envs.UserError("no remembered step lies in an episode as long as --sequence-length")
        opening = usable & (rows - firsts < self.args.opening_length)
        openings = round(self.args.opening_share * count) * opening.any()
        starts = np.concatenate([rng.choice(steps[opening], openings), rng.choice(steps[usable], count - openings)])
        return np.searchsorted(self.ids[: self.held], self.sequences(starts))

    def save(self, run: envs.Run) -> dict[str, Any]:
        """A step's frame, action and reward are written once. Returns the rest, for the checkpoint."""
        if self.size > (start := self.saved_sizes[-1]):
            new = slice(np.searchsorted(self.ids[: self.held], start * self.args.num_envs), self.held)
            stored = {name: getattr(self, name)[new] for name in (*self.STORED, "ids")}
            run.save_arrays(f"replay/{start:09}.npz", stored | {"frames": stored["frames"].cpu().numpy()})
            self.saved_sizes.append(self.size)
        arrays = {name: torch.tensor(getattr(self, name)[: self.held]) for name in ("ids", "points", "labels")}
        counts = "size", "held", "held_after_drop", "first_rows", "saved_sizes"
        return {"arrays": arrays, "counts": {name: getattr(self, name) for name in counts}}

    def load(self, run: envs.Run, saved: dict[str, Any]) -> None:
        vars(self).update(saved["counts"])
        for name, values in saved["arrays"].items():
            getattr(self, name)[: self.held] = values.numpy()
        for start in self.saved_sizes[:-1]:
            with run.archive(f"replay/{start:09}.npz") as file:
                written = np.load(file)
                _, here, there = np.intersect1d(self.ids[: self.held], written["ids"], return_indices=True)
                for name in self.STORED:
                    array = torch.as_tensor(getattr(self, name))
                    array[here] = upload(written[name][there], array.device)


# ------------------------------------------------------------------------------------------------------ Optimisation


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError("a loss, weight or embedding is not finite. The last checkpoint is kept")
    return values


def laid_out(weight: Tensor, gradient: Tensor) -> Tensor:
    """The fused step pairs the two up by their place in memory."""
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


class Adam:
    """torch's Adam in its functional form, since an optimiser object would cut a compiled update into pieces."""

    def __init__(self, args: Args, network: nn.Module) -> None:
        self.args = args
        self.weights: list[Tensor] = list(network.parameters())
        self.state = [
            {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight), "step": weight.new_zeros(())}
            for weight in self.weights
        ]
        for moments in self.state:
            for tensor in moments.values():
                torch._dynamo.mark_static_address(tensor)  # so that a CUDA graph may change it in place

    def descend(self, loss: Tensor) -> None:
        """One clipped step. Frozen and unused weights are left alone."""
        args, free = self.args, [i for i, weight in enumerate(self.weights) if weight.requires_grad]
        found = torch.autograd.grad(loss, [self.weights[i] for i in free], allow_unused=True)
        used = {i: laid_out(self.weights[i], each) for i, each in zip(free, found, strict=True) if each is not None}
        scale = (args.max_grad_norm / (nn.utils.get_total_norm([*used.values()]) + 1e-6)).clamp(max=1)
        weights, gradients = [self.weights[i] for i in used], list(torch._foreach_mul([*used.values()], scale))
        means, squares, steps = ([self.state[i][name] for i in used] for name in ("exp_avg", "exp_avg_sq", "step"))
        traced = torch.compiler.is_compiling()  # the compiler does its own fusing
        how: dict[str, Any] = dict(fused=not traced, foreach=traced, capturable=traced, amsgrad=False, maximize=False)
        rule: dict[str, Any] = dict(lr=args.model_lr, beta1=0.9, beta2=0.999, eps=args.adam_epsilon, weight_decay=0.0)
        with torch.no_grad():
            adam(weights, gradients, means, squares, [], steps, decoupled_weight_decay=True, **how, **rule)

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self.state))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Weights that it leaves out start afresh."""
        for index, moments in enumerate(self.state):
            for name, tensor in moments.items():
                tensor.copy_(torch.as_tensor(saved["state"].get(index, {}).get(name, 0)))


def compiled(function: Callable, args: Args, device: torch.device) -> Callable:
    """With --compile one graph, gradients and Adam included, which a GPU replays with a single launch."""
    if not args.compile:
        return function
    torch._dynamo.config.trace_autograd_ops = True
    torch._dynamo.config.recompile_limit = 256  # each network, batch size and set of frozen weights has its own graph
    mode = "reduce-overhead" if device.type == "cuda" else None
    return torch.compile(function, mode=mode, fullgraph=True, dynamic=False)


def fit(network: nn.Module, lr: float, batches: np.ndarray, loss: Callable[[np.ndarray], Tensor]) -> None:
    """One Adam step per batch, at a rate that falls to zero."""
    optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, len(batches))
    for batch in batches:
        optimiser.zero_grad()
        require_finite(loss(batch)).backward()
        optimiser.step()
        decay.step()


# ------------------------------------------------------------------------------------------------------------ Losses


def locality_loss(here: Tensor, there: Tensor, elsewhere: Tensor, args: Args) -> Tensor:
    """LoFo's contrastive loss on embeddings of states, of their successors, and of random states.

    It is taken in expectation over which of the random states are drawn as a state's negatives. They are
    [other, embedding] if all states share them, else [state, other, embedding].
    """
    variance, far = torch.var_mean((here[:, None] - elsewhere).square().sum(-1), 1, correction=0)
    near = (here - there).square().sum(-1)
    return (near + (args.beta - args.negatives * far).square() + args.negatives * variance).mean()


def gaussian_kl(posterior: Tensor, prior: Tensor) -> Tensor:
    """KL(posterior ‖ prior) from the two networks' outputs, summed over the latents."""
    (q_mean, q_std), (p_mean, p_std) = gaussian(posterior), gaussian(prior)
    return ((p_std / q_std).log() + (q_std.square() + (q_mean - p_mean).square()) / (2 * p_std.square()) - 0.5).sum(-1)


def kl_loss(posterior: Tensor, prior: Tensor, args: Args) -> Tensor:
    """Each step has its own free nats."""
    return gaussian_kl(posterior, prior).clamp(min=args.free_nats).mean()


def blind_steps(batch: Batch, share: float) -> Tensor | None:
    """Some sequences go blind between a quarter and half of the way. The KL alone teaches rare events too slowly."""
    if not share:
        return None
    length = len(batch.rewards)
    chosen, start = torch.rand_like(batch.rewards[:2])  # two uniform numbers for each sequence
    time = torch.arange(length, device=start.device)[:, None]
    return ((chosen < share) & (time >= length * (1 + start) / 4))[..., None]


def body_losses(model: Any, frames: Tensor, states: Tensor, posterior: Tensor, args: Args) -> tuple[Tensor, Tensor]:
    """Half the squared error of a decoded frame, and the KL."""
    decoded = model.decoder(states.flatten(0, 1))
    frame = F.mse_loss(decoded, frames.flatten(0, 1), reduction="sum") / (2 * len(decoded))
    return frame, kl_loss(posterior, model.rssm.prior(states[..., : args.recurrent_size]), args)


def world_model_loss(model: WorldModel, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss and its terms."""
    states, posterior = model.observe(batch.frames, batch.actions, blind_steps(batch, args.blind_share))
    filed = batch.labels != UNFILED
    reward = (filed * (model.reward(states) - batch.rewards).square()).sum() / (2 * filed.sum().clamp(min=1))
    frame, kl = body_losses(model, batch.frames, states, posterior, args)
    loss = args.pixel_weight * frame + kl + args.reward_weight * reward
    return loss, {"frame": frame, "kl": kl, "reward": reward}


# ---------------------------------------------------------------------------------------------------------- Planning


def cross_entropy_method(
    returns: Callable[[Tensor], Tensor], mean: Tensor, deviation: float, iterations: int, candidates: int, elites: int
) -> Tensor:
    """Improve a plan for each environment, [time, env, action]. `returns` scores [time, env, candidate, action]."""
    mean = mean[:, :, None]
    std = torch.full_like(mean, deviation)
    for _ in range(iterations):
        plans = (mean + std * torch.randn(*mean.shape[:2], candidates, mean.shape[3], device=mean.device)).clamp(-1, 1)
        best = returns(plans).topk(elites, sorted=False).indices  # [env, elite]
        std, mean = torch.std_mean(plans.take_along_dim(best[None, :, :, None], 2), 2, correction=0, keepdim=True)
    return mean[:, :, 0]


def next_plan(returns: Callable[..., Tensor], last: Tensor, decisions: int, args: Args) -> Tensor:
    """`decisions` counts the episode's actions so far."""
    if decisions < args.searches:
        sizes = args.iterations, args.candidates, args.elites
        return cross_entropy_method(partial(returns, tail_steps=args.tail_steps), torch.zeros_like(last), 1.0, *sizes)
    rest = torch.cat([last[1:], torch.zeros_like(last[:1])])
    sizes = args.refine_iterations, args.refine_candidates, args.refine_elites
    return cross_entropy_method(partial(returns, tail_steps=0), rest, args.refine_deviation, *sizes)


def imagined_returns(
    rssm: RSSM, reward: Callable[[Tensor], Tensor], starts: Tensor, plans: Tensor, tail_steps: float, args: Args
) -> Tensor:
    """What the model expects the plans, [time, env, candidate, action], to earn from each environment's state."""
    state, total = starts.repeat_interleave(plans.shape[2], 0), starts.new_zeros(())
    for actions in plans.flatten(1, 2):
        state = rssm.imagine(state, actions, args.imagination_noise)
        total = total + (last := reward(state))
    return (total + tail_steps * last).view(plans.shape[1:3]) - args.action_cost * plans.square().sum((0, 3))


# ------------------------------------------------------------------------------------------------------------- Agent


@contextmanager
def own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


@dataclass
class Status:
    """Where the agent is. It counts its own steps and knows nothing of the phases."""

    random_steps_left: int
    update_credit: int = 0  # in steps; an update spends `train_every`
    updates: int = 0
    episodes_over: bool = False


class LoFoAgent(nn.Module):
    state: Tensor  # of the world model, in each training environment
    plan: Tensor  # the latest for each of them, [time, env, action]

    def __init__(
        self, args: Args, action_size: int, capacity: int, device: torch.device, zeros: Callable = np.zeros
    ) -> None:
        super().__init__()
        self.args, self.action_size, self.device = args, action_size, device
        self.rng = np.random.default_rng([args.seed, 0, 1])  # a stream apart from the environment's
        self.status = Status(args.random_steps)
        self.replay = LocalReplay(args, capacity, action_size, zeros)
        self.pixels = Pixels(args)
        self.embedding, _ = frame_encoder(
            args, args.embedding_cnn_depth, [args.embedding_width, 64], args.embedding_size
        )
        self.model = WorldModel(args, action_size)
        self.register_buffer("state", torch.zeros(args.num_envs, self.model.state_size))
        self.register_buffer("plan", torch.zeros(args.horizon, args.num_envs, action_size))
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model_optimiser = Adam(args, self.model)
        self.learn_model = compiled(self._learn_model, args, device)
        self.imagined_returns = compiled(imagined_returns, args, device)

    def tensor(self, values: np.ndarray) -> Tensor:
        return upload(values, self.device)

    @torch.no_grad()
    def decide(
        self, state: Tensor, plan: Tensor, decisions: int, actions: np.ndarray, frames: Any
    ) -> tuple[Tensor, Tensor]:
        """The state after these actions led to these frames, and a new plan from there."""
        args, rssm, reward = self.args, self.model.rssm, self.model.reward
        torch.compiler.cudagraph_mark_step_begin()
        state, _ = rssm.observe(state, self.tensor(actions), self.model.encoder(self.pixels(frames)))

        def returns(plans: Tensor, tail_steps: float) -> Tensor:
            parts = plans.split(max(1, args.plans_at_once // len(state)), 2)
            # A CUDA graph writes its next result over the last, hence the clone.
            return torch.cat(
                [self.imagined_returns(rssm, reward, state, part, tail_steps, args).clone() for part in parts], 1
            )

        return state, next_plan(returns, plan, decisions, args)

    def act(self) -> np.ndarray:
        """Training actions for the frames last observed."""
        row = self.replay.newest
        last, first = self.replay.actions[row], self.replay.size - 1 == self.replay.first_rows[-1]
        if self.status.random_steps_left > 0:
            hold = self.rng.random((len(last), 1)) < (0 if first else self.args.hold_probability)
            return np.where(hold, last, self.rng.uniform(-1, 1, last.shape)).astype(np.float32)
        state, decisions = self.state * (not first), self.replay.size - 1 - self.replay.first_rows[-1]
        self.state, self.plan = self.decide(state, self.plan, decisions, last, self.replay.frames[row])
        actions = self.plan[0]
        return require_finite(actions + self.args.action_noise * torch.randn_like(actions)).clamp(-1, 1).cpu().numpy()

    @contextmanager
    def evaluation_policy(self) -> Iterator[envs.Policy]:
        """Planning without action noise, with a memory and random numbers of its own, so training is undisturbed."""
        state, actions = self.state.new_zeros(1, self.model.state_size), np.zeros((1, self.action_size), np.float32)
        plan, decisions = torch.zeros_like(self.plan[:, :1]), itertools.count()

        def policy(observations: np.ndarray) -> np.ndarray:
            nonlocal state, actions, plan
            if len(state) != len(observations):  # the first call tells how many episodes there are
                state, actions = state.repeat(len(observations), 1), actions.repeat(len(observations), 0)
                plan = plan.repeat(1, len(observations), 1)
            state, plan = self.decide(state, plan, next(decisions), actions, self.pixels.shrink(observations))
            actions = plan[0].cpu().numpy()
            return actions

        with own_randomness(self.args.seed, self.device):
            yield policy

    @torch.no_grad()
    def expect(self, observations: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """For the maps: the reward that the model sees after three looks at each frame."""
        with own_randomness(self.args.seed, self.device):
            frames = self.pixels(self.pixels.shrink(observations))
            states = self.model.observe(frames.expand(3, *frames.shape), self.tensor(actions).expand(3, -1, -1))[0][-1]
        return self.model.reward(states).cpu().numpy(), None

    def begin_episodes(self, observations: np.ndarray) -> None:
        self.replay.add(self.pixels.shrink(observations), np.zeros(self.action_size), np.zeros(()), first=True)

    def observe(
        self, actions: np.ndarray, observations: np.ndarray, rewards: np.ndarray, truncated: np.ndarray
    ) -> None:
        """Store one step of each environment."""
        replay, status, steps = self.replay, self.status, self.args.num_envs * self.args.action_repeat
        restarted, status.episodes_over = status.episodes_over, bool(truncated.all())
        if restarted:  # the environments ignored the actions and began new episodes
            self.begin_episodes(observations)
            return
        replay.add(self.pixels.shrink(observations), actions, rewards, first=False)
        if status.random_steps_left > 0:
            status.random_steps_left -= steps
            if status.random_steps_left <= 0:
                self.end_random_steps()
            return
        self.remember(np.arange(replay.newest.start, replay.newest.stop))
        replay.drop_unneeded()
        status.update_credit += steps

    def embed(self, steps: np.ndarray) -> Tensor:
        return self.embedding(self.pixels(pick(self.replay.frames, steps)))

    @torch.no_grad()
    def remember(self, steps: np.ndarray) -> None:
        self.replay.remember(steps, require_finite(self.embed(steps)).cpu().numpy())

    def learn_locality(self) -> None:
        """Train the embedding to put consecutive frames close together and random ones far apart. Then apply LoFo."""
        args, replay = self.args, self.replay
        rows, firsts, ends = replay.episodes(np.arange(replay.held))
        times, latest = rows - firsts, np.minimum(ends - 1 - firsts, args.embedding_steps)  # within each episode
        steps = np.flatnonzero(times > 0)
        # The embedding is finest where its data is, and late in an episode a random arm is nearly always trapped.
        early = np.flatnonzero((times > 0) & (times <= latest))

        def loss(batch: np.ndarray) -> Tensor:
            chosen = np.concatenate([batch - args.num_envs, batch, self.rng.choice(early, 128)])
            here, there, elsewhere = self.embed(chosen).tensor_split([len(batch), 2 * len(batch)])
            total = locality_loss(here, there, elsewhere, args)
            if args.episode_negatives:  # or moving targets alone would tell random frames apart, and the arm be ignored
                size = len(batch), args.episode_negatives
                shifts = self.rng.integers(1, latest[batch, None], size, endpoint=True) - times[batch, None]
                mates = batch[:, None] + shifts * args.num_envs
                total += locality_loss(here, there, self.embed(mates.ravel()).unflatten(0, size), args)
            return total

        batches = self.rng.choice(early, (args.embedding_updates, args.embedding_batch_size))
        fit(self.embedding, args.embedding_lr, batches, loss)
        for part in np.array_split(steps, math.ceil(len(steps) / 256)):
            self.remember(part)
        replay.drop_unneeded()

    def end_random_steps(self) -> None:
        args, status = self.args, self.status
        if args.subtract_mean_frame:
            self.pixels.centre.copy_(mean_frame(self.replay.frames[: self.replay.held]))
        self.learn_locality()
        status.update_credit = args.pretrain_updates * args.train_every

    @property
    def update_due(self) -> bool:
        return self.status.update_credit >= self.args.train_every

    def _learn_model(self, batch: Batch) -> dict[str, Tensor]:
        loss, losses = world_model_loss(self.model, batch, self.args)
        self.model_optimiser.descend(loss)
        return {name: term.detach() for name, term in losses.items()}

    def update(self) -> dict[str, Tensor]:
        args, replay, status = self.args, self.replay, self.status
        torch.compiler.cudagraph_mark_step_begin()
        steps = replay.sample(args.batch_size, self.rng)
        others = (self.tensor(values[steps]) for values in (replay.actions, replay.rewards, replay.labels))
        batch = Batch(self.pixels(pick(replay.frames, steps)), *others)
        losses = self.learn_model(batch)
        status.updates += 1
        status.update_credit -= args.train_every
        return {f"losses/{name}": loss.clone() for name, loss in losses.items()}  # a CUDA graph reuses its outputs

    def get_extra_state(self) -> dict[str, Any]:
        """What a checkpoint needs besides the networks and the replay."""
        return {
            "status": asdict(self.status),
            "optimisers": [self.model_optimiser.state_dict()],
            "numpy_random": self.rng.bit_generator.state,
            "torch_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.status = Status(**state["status"])
        self.model_optimiser.load_state_dict(state["optimisers"][0])
        self.rng.bit_generator.state = state["numpy_random"]
        torch.set_rng_state(state["torch_random"])
        if self.device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], self.device)


# ---------------------------------------------------------------------------------------------------------- Training


def pick_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if name not in ["cpu", *gpus]:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise envs.UserError(f"--device {name} is not available: torch finds {found}. Use auto, cpu, cuda or cuda:N")
    return torch.device(name)


def fits_on_gpu(device: torch.device, size: int) -> bool:
    """The replay's frames go there if they leave half of its free memory."""
    return device.type == "cuda" and size < torch.cuda.mem_get_info(device)[0] / 2


def memory_needs(args: Args, capacity: int, weights: int, device: torch.device) -> dict[str, float]:
    """Bytes of main memory, roughly."""
    pixels, frames = args.channels * args.frame_size**2, args.batch_size * args.sequence_length
    per_frame = 4 * pixels + 5_000 * args.cnn_depth + 8 * args.coder_width * args.coder_layers  # floats kept
    per_state = 8 * (args.latents + 2 * args.recurrent_size + args.head_width * args.head_layers)
    imagined = args.plans_at_once + max(args.num_envs, args.final_episodes) * args.candidates * args.horizon / 100
    floats = 6 * weights + frames * per_frame + (frames + imagined) * per_state
    floats += 10 * getattr(args, "embedding_batch_size", 0) ** 2  # of an agent that has an embedding
    steps = capacity * args.num_envs
    per_step = 64 + pixels * (not args.replay_on_disk and not fits_on_gpu(device, steps * pixels))
    return {"replay": steps * per_step, "networks and libraries": 0.7e9 + 4 * floats * (device.type == "cpu")}


def zeros_near(device: torch.device, shape: tuple[int, ...], dtype: type) -> np.ndarray | Tensor:
    if fits_on_gpu(device, math.prod(shape)):
        return torch.zeros(shape, dtype=torch.uint8, device=device)
    return np.zeros(shape, dtype)


def require_wandb_account() -> None:
    import wandb

    try:
        if wandb.setup().settings.mode == "online" and not wandb.login(prompt=False):
            raise envs.UserError("--track needs a wandb account: run `wandb login`, or set WANDB_MODE=offline")
    except wandb.Error as error:
        raise envs.UserError(f"--track could not log in to wandb: {error}") from None


@contextmanager
def tracking(args: Args, run: envs.Run) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that sends a row of metrics to wandb, or without --track does nothing."""
    if not args.track:
        yield lambda row: None
        return
    import wandb

    try:
        tracker = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            id=run.id,
            resume="allow",
            name=run.folder.resolve().name,
            group=wandb_group(run.algo, run.settings),
            config={"algo": run.algo, **run.settings},
            dir=run.folder,
            settings=wandb.Settings(finish_timeout=60, console="off"),
        )
    except wandb.Error as error:
        raise envs.UserError(f"--track could not start a wandb run: {error}") from None
    try:
        tracker.define_metric("*", step_metric="global_step")  # wandb's own step starts again after an offline resume
        media: dict[str, Callable] = {
            "video": lambda path: wandb.Video(str(path), format="gif"),
            "maps": lambda maps: wandb.Image(picture(maps), caption="true and predicted reward"),
        }
        yield lambda row: tracker.log(row | {name: wrap(row[name]) for name, wrap in media.items() if name in row})
        tracker.summary.update(run.summary or {})
    finally:
        tracker.finish(exit_code=0 if run.summary else 1)


def restore(run: envs.Run, parts: dict[str, Any]) -> dict[str, Any]:
    """Load these parts from the run's checkpoint, and return the whole of it."""
    with run.archive(CHECKPOINT) as file:
        checkpoint = torch.load(file, "cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    return checkpoint


def checked(agent: nn.Module, losses: dict[str, Any]) -> dict[str, float]:
    """The losses as numbers, if they and the weights are finite. It waits for the device, which no update does."""
    require_finite(nn.utils.get_total_norm(agent.parameters()))
    return {name: require_finite(torch.as_tensor(loss)).item() for name, loss in losses.items()}


def train(args: Args, run: envs.Run, schedule: envs.Schedule, evaluator: envs.Evaluator, agent: LoFoAgent) -> None:
    parts: dict[str, Any] = {"schedule": schedule, "evaluator": evaluator, "agent": agent}
    record: dict[str, Any] = {"losses": {}}

    def save() -> None:
        record["losses"] = checked(agent, record["losses"])
        checkpoint = {name: part.state_dict() for name, part in parts.items()}
        checkpoint |= {"replay": agent.replay.save(run), "run": run.state_dict(), "record": record}
        with run.replacing(CHECKPOINT) as file:
            torch.save(checkpoint, file)

    if run.has_begun:
        checkpoint = restore(run, parts)
        agent.replay.load(run, checkpoint["replay"])
        run.load_state_dict(checkpoint["run"])  # last, because it drops the rows logged since
        record = checkpoint["record"]
        say(f"resuming at step {schedule.global_step:,}")
    else:
        agent.begin_episodes(schedule.reset(seed=args.seed)[0])
        save()

    def work(steps: int, updates: float) -> float:
        """A rough measure of time, for the progress bar."""
        return steps / 1000 + updates + max(0, steps - args.random_steps) / 30

    steps = args.phase1_steps + args.phase2_steps
    updates = args.pretrain_updates + (steps - args.random_steps) / args.train_every
    progress = Progress(work(schedule.global_step, agent.status.updates), work(steps, updates))
    with tracking(args, run) as track, progress:
        while not schedule.finished:  # A turn is one update or one step, so a stop is never far off.
            if agent.update_due:
                record["losses"] = agent.update()
                run.lap("update")
            else:
                actions = agent.act()
                observations, _, _, truncated, info = schedule.step(actions)
                agent.observe(actions, observations, info["last_reward"], truncated)
                run.lap("step" if agent.status.updates else "exploration")

            if evaluator.due and (agent.status.updates or evaluator.phase_ended):  # not during the first random steps
                record["losses"] = checked(agent, record["losses"])
                with agent.evaluation_policy() as policy:
                    evaluation = evaluator.record(policy)
                track(log_evaluation(run, evaluator, evaluation, record["losses"], agent.expect))
                run.lap("evaluation")

            progress.show(work(schedule.global_step, agent.status.updates), f"step {schedule.global_step:,}")
            if progress.stop_signal:
                save()
                progress.exit_stopped(run.folder)
            if run.seconds_since_checkpoint >= args.checkpoint_seconds:
                save()

        save()
        run.finish(evaluator.summary())


def main(args: Args) -> None:
    run = envs.Run(Path(__file__).stem, asdict(args))
    if run.summary and not args.evaluate:
        return report(run)
    check(args)
    device = pick_device(args.device)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages for large tensors, on Linux
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch.set_float32_matmul_precision(args.matmul_precision)
    torch.manual_seed(args.seed)
    task = envs.Task(args.env, args.setup, {"action_repeat": args.action_repeat, "renderer": args.renderer})
    with closing(envs.Schedule(task, args.phase1_steps, args.phase2_steps, args.num_envs)) as schedule:
        evaluator = envs.Evaluator(schedule, args.seed, args.eval_every, args.eval_episodes, args.final_episodes)
        action_size = np.size(schedule.single_action_space.sample())

        if args.evaluate:
            if not run.has_begun:
                raise envs.UserError("--evaluate needs a --run-dir that holds a checkpoint")
            agent = LoFoAgent(args, action_size, 0, device)
            restore(run, {"schedule": schedule, "agent": agent})
            with agent.evaluation_policy() as policy:
                evaluation = evaluator.measure(policy, args.final_episodes)
            say(f"step {schedule.global_step:,}, phase {schedule.phase}: {evaluation}")
            if args.capture_video:
                say(f"video: {run.save_video('evaluation', evaluation.video)}")
            return

        with torch.device(meta := torch.device("meta")):
            weights = sum(p.numel() for p in LoFoAgent(args, action_size, 0, meta).parameters())
        require_memory(memory_needs(args, schedule.max_observations, weights, device))
        if args.track:
            require_wandb_account()
        with run:
            say(f"{run.algo} on {args.env}, {args.setup}, {args.preset}, seed {args.seed}, {device}: {run.folder}")
            zeros = run.zeros_on_disk if args.replay_on_disk else partial(zeros_near, device)
            agent = LoFoAgent(args, action_size, schedule.max_observations, device, zeros)
            train(args, run, schedule, evaluator, agent)
    report(run)


if __name__ == "__main__":
    with short_errors(torch.OutOfMemoryError):
        main(parse(Args, PRESETS))
