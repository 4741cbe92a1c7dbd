"""PlaNet with scalable partial models (PM-ScImp), from pixels, on the LoCA benchmark.

PlaNet (Hafner et al., 2019) learns a recurrent world model from replayed sequences, and picks each action by searching
that model's imagination. It has no actor and no critic. Partial models (Alver et al., "Partial Models for Building
Adaptive Model-Based Reinforcement Learning Agents", section 5.2) split the states by what they pay. Each part has its
own list of replay indices and its own reward head. When a part starts paying something new, its list is cleared and its
head alone is retrained, so old rewards do not interfere and the rest of the world is not forgotten.

    python algos/planet_pm_scimp.py --env reacher-loca

Departures from the paper's Algorithms 1 and 2 (docs/planet.md lists them all):
- An alarm needs accumulated evidence, not one anomalous sample.
- A learned gate weighs the heads, because an imagined state has no reward to be filed by.
- With `quick`, an episode has one search, in which a plan's last reward counts extra. Later actions refine that plan.
"""

import itertools
import math
import os
from array import array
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
    """PlaNet with scalable partial models. Put --preset before --help to see that preset's values."""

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
    random_steps: Count = 1_536_000  # steps of the random policy at the start (m)
    alarm_random_steps: Count = 12_800  # steps of the random policy after an alarm (m)
    hold_probability: Fraction = 0.4  # chance that the random policy keeps its last action
    action_noise: NonNegative = 0.3  # standard deviation of the noise added to training actions

    # Partial models
    max_partial_models: Count = 6  # the largest number of clusters (n) to consider
    embedding_cnn_depth: Few = 0  # channels of the embedding's (E) first convolution; 0 for none
    embedding_width: Size = 64  # units in the first of its two dense layers
    embedding_size: Size = 8  # size of an embedding
    embedding_updates: Size = 1500  # updates of the embedding in each discovery
    embedding_rounds: Count = 1  # times that the first discovery denoises the rewards and makes those updates
    embedding_batch_size: Size = 192  # frames in each of those updates
    embedding_lr: Positive = 2e-3  # learning rate of the embedding
    reward_proximity: Positive = 0.6  # rewards closer than this are alike (p)
    negatives: Count = 1  # unlike states that the contrastive loss sums over
    beta: Positive = 1.0  # what their squared distances should add up to (β)
    classifier_updates: Size = 1000  # updates of the classifier (C) in each discovery
    alarm_threshold: Positive = 20.0  # evidence, in nats, that raises an alarm
    refit_updates: Natural = 150  # updates of the cleared head alone, before the planner uses it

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
    layers: Few = 2  # hidden layers of the gate
    width: Size = 96  # units in each of those layers
    head_layers: Few = 1  # hidden layers of a reward head
    head_width: Size = 32  # units in each of those layers
    layer_norm: bool = True  # dense layers use LayerNorm and SiLU, not ReLU
    pixel_weight: NonNegative = 2.0  # weight of the frames' negative log-likelihood
    reward_weight: NonNegative = 10.0  # weight of the heads' and the gate's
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
    batch_size: Size = 26  # sequences in a batch, shared equally among the index lists
    sequence_length: Count = 10  # frames in a sequence
    opening_share: Fraction = 0.5  # share taken instead from the opening of an episode, where states vary most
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
        width=192,
        embedding_width=128, embedding_updates=5000, embedding_rounds=2,
        alarm_random_steps=64_000,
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
        embedding_updates=975, embedding_batch_size=160, negatives=128, beta=50.0,
        alarm_random_steps=25_000, refit_updates=0, layers=3, width=300,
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
        embedding_updates=300, embedding_batch_size=96, embedding_lr=3e-3,
        alarm_random_steps=3_200, classifier_updates=300, refit_updates=2, width=16,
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
    if min(args.random_steps, args.alarm_random_steps) < 100 * args.action_repeat:
        raise envs.UserError("--random-steps and --alarm-random-steps must each cover at least 100 actions")
    if args.elites > args.candidates or args.refine_elites > args.refine_candidates:
        raise envs.UserError("--elites must be at most --candidates, and --refine-elites at most --refine-candidates")
    if not 2 <= args.max_partial_models <= 100:
        raise envs.UserError("--max-partial-models must be from 2 to 100")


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


class PartialWorldModel(nn.Module):
    """One body shared by all partial models, a reward head for each, and a gate that tells whose state this is."""

    def __init__(self, args: Args, action_size: int) -> None:
        super().__init__()
        self.encoder, embedded_size = frame_encoder(args, args.cnn_depth, [args.coder_width] * args.coder_layers)
        self.rssm = RSSM(args, action_size, embedded_size)
        self.state_size = size = sum(self.rssm.sizes)
        self.decoder = frame_decoder(args, size)
        # Discovery decides how many of the heads, and of the gate's outputs, are used.
        self.reward_heads = nn.ModuleList(
            mlp(size, [args.head_width] * args.head_layers, args.layer_norm, 1) for _ in range(args.max_partial_models)
        )
        self.gate = mlp(size, [args.width] * args.layers, args.layer_norm, args.max_partial_models)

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

    def heads(self, states: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each partial model's reward and the gate's logit for it, both [..., count]."""
        rewards = torch.cat([self.reward_heads[index](states) for index in range(count)], -1)
        return rewards, self.gate(states)[..., :count]

    def reward(self, states: Tensor, count: int) -> Tensor:
        rewards, logits = self.heads(states, count)
        return (logits.softmax(-1) * rewards).sum(-1)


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


class Replay:
    """Every step of the run, stored once, and for each label the list of the steps that have it.

    Arrays are [row, env]. A row holds a frame, the action that *led to* it and the reward earned *on reaching* it. An
    episode's first row has neither. Reacher's episodes all end together, so they share their first rows.
    """

    def __init__(self, args: Args, capacity: int, action_size: int, zeros: Callable) -> None:
        self.args, shape = args, (capacity, args.num_envs)
        self.frames = torch.as_tensor(zeros((*shape, args.channels, args.frame_size, args.frame_size), np.uint8))
        self.actions = np.zeros((*shape, action_size), np.float32)
        self.rewards = np.zeros(shape, np.float32)
        self.labels = np.full(shape, UNFILED, np.int8)
        self.size = 0
        self.first_rows: list[int] = []
        self.saved_sizes = [0]  # where the files of saved rows begin and end
        self.forget_lists()

    def add(self, frames: np.ndarray, actions: np.ndarray, rewards: np.ndarray, first: bool) -> None:
        if first:
            self.first_rows.append(self.size)
        self.frames[self.size] = upload(frames, self.frames.device)
        self.actions[self.size], self.rewards[self.size] = actions, rewards
        self.size += 1

    def forget_lists(self) -> None:
        """Call after changing the labels of past rows: the lists are then made again from the labels."""
        self.lists: dict[int, array] = {}  # label: row × num_envs + env, for each of its steps
        self.listed_rows = 0

    def extend_lists(self) -> None:
        for first, end in pairwise([*self.first_rows, self.size]):
            if end > self.listed_rows and end - first >= self.args.sequence_length:  # else too short, at least yet
                start = max(first, self.listed_rows)
                labels = self.labels[start:end].ravel()
                for label in set(labels.tolist()) - {UNFILED}:
                    steps = start * self.args.num_envs + np.flatnonzero(labels == label)
                    self.lists.setdefault(label, array("q")).extend(steps.tolist())
                self.listed_rows = end

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Rows, [time, batch], and environments, [batch], of sequences that are each built round one step."""
        self.extend_lists()
        if not self.lists:
            raise envs.UserError("no filed step lies in an episode as long as --sequence-length: raise --random-steps")
        num_envs, length = self.args.num_envs, self.args.sequence_length
        bounds = np.array([*self.first_rows, self.size])  # of the episodes

        openings = round(self.args.opening_share * count)
        long_enough = rng.choice(np.flatnonzero(np.diff(bounds) >= length), openings)
        first, end = bounds[long_enough] * num_envs, bounds[long_enough + 1] * num_envs
        steps = rng.integers(first, np.minimum(end, first + self.args.opening_length * num_envs)).tolist()
        for label in np.resize(rng.permutation(sorted(self.lists)), count - openings):  # each list in turn
            steps.append(self.lists[label][rng.integers(len(self.lists[label]))])

        row, env = np.divmod(steps, num_envs)
        episode = np.searchsorted(bounds, row, "right") - 1
        start = np.clip(row - rng.integers(length, size=count), bounds[episode], bounds[episode + 1] - length)
        return start + np.arange(length)[:, None], env

    def save(self, run: envs.Run) -> dict[str, Any]:
        """Rows never change, so each is written once. Returns the rest, for the checkpoint."""
        if self.size > (start := self.saved_sizes[-1]):
            new = {name: getattr(self, name)[start : self.size] for name in ("frames", "actions", "rewards")}
            run.save_arrays(f"replay/{start:09}.npz", new | {"frames": new["frames"].cpu().numpy()})
            self.saved_sizes.append(self.size)
        labels = torch.tensor(self.labels[: self.size])
        return {"labels": labels, "first_rows": self.first_rows, "saved_sizes": self.saved_sizes}

    def load(self, run: envs.Run, saved: dict[str, Any]) -> None:
        self.first_rows, self.saved_sizes, self.size = saved["first_rows"], saved["saved_sizes"], len(saved["labels"])
        self.labels[: self.size] = saved["labels"].numpy()
        for start, end in pairwise(self.saved_sizes):
            with run.archive(f"replay/{start:09}.npz") as file:
                for name, rows in np.load(file).items():
                    torch.as_tensor(getattr(self, name))[start:end] = torch.from_numpy(rows)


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


# ---------------------------------------------------------------------------------------------------- Partial models

MIN_DEVIATION = 0.1  # of a cluster's reward, so that noise-free rewards have a likelihood too
USUAL_DEVIATIONS = 3.5  # a reward further than this from its cluster's is anomalous
EMBEDDING_NATS = 10.0  # the log-odds for a cluster at its centre, before the reward is seen


def draw_evenly(groups: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Indices that give every group the same share, except that a handful of outliers is not blown up to one."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    weights = 1 / np.maximum(sizes, 0.003 * len(groups))[group]
    return rng.choice(len(groups), shape, p=weights / weights.sum())


def robust_std(errors: np.ndarray) -> float:
    """A standard deviation that ignores outliers, such as frames on a region's rim."""
    return 1.4826 * float(np.median(np.abs(errors)))


def denoise(points: np.ndarray, rewards: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Swap each reward for the median of its trusted neighbours', if noise can explain the difference."""
    _, neighbours = scipy.spatial.KDTree(points[trusted]).query(points, range(1, min(15, trusted.sum()) + 1))
    typical = np.median(rewards[trusted][neighbours], 1)
    return np.where(np.abs(rewards - typical) < USUAL_DEVIATIONS * robust_std(rewards - typical), typical, rewards)


class Clustering(NamedTuple):
    centres: np.ndarray  # [cluster, embedding]
    levels: np.ndarray  # the reward that each pays
    deviations: np.ndarray  # and its standard deviation
    members: np.ndarray  # the cluster of each point in the sample


def k_means(count: int, points: np.ndarray, rewards: np.ndarray, sample: np.ndarray) -> Clustering:
    """Cluster a sample of the points. A cluster's reward is read from the half of all its points nearest the centre."""
    from sklearn.cluster import KMeans  # it takes a second to import, which --help is spared

    fitted = KMeans(count, n_init=5, random_state=0).fit(points[sample])
    cluster, distance = fitted.predict(points), fitted.transform(points).min(1)
    cores = [rewards[(cluster == k) & (distance <= np.median(distance[cluster == k]))] for k in range(count)]
    deviations = [max(robust_std(core - np.median(core)), MIN_DEVIATION) for core in cores]
    levels = [np.median(core) for core in cores]
    return Clustering(fitted.cluster_centers_, np.array(levels), np.array(deviations), cluster[sample])


def choose_clustering(points: np.ndarray, rewards: np.ndarray, sample: np.ndarray, args: Args) -> Clustering:
    """The best silhouette among the clusterings whose clusters all pay differently, or else a single cluster."""
    from sklearn.metrics import silhouette_score

    most = min(args.max_partial_models, len(np.unique(points[sample], axis=0)), len(sample) - 1)
    found = (k_means(count, points, rewards, sample) for count in range(2, most + 1))
    distinct = [each for each in found if np.diff(np.sort(each.levels)).min() >= args.reward_proximity]
    single = k_means(1, points, rewards, sample)
    return max(distinct, key=lambda each: silhouette_score(points[sample], each.members), default=single)


class Partition(nn.Module):
    """Algorithm 2: which states belong together, and which rewards each cluster of them is known to pay."""

    centres: Tensor  # CC, as in Clustering; the first `count` rows are in use
    levels: Tensor
    deviations: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, most, size = args, args.max_partial_models, args.embedding_size
        self.count = 0  # n, once discovered
        self.embedding, _ = frame_encoder(args, args.embedding_cnn_depth, [args.embedding_width, 64], size)  # E
        self.classifier = mlp(size + 1, [64, 64], True, 1 + most)  # C; its class 0 is "anomalous"
        self.register_buffer("centres", torch.zeros(most, size))
        self.register_buffer("levels", torch.zeros(most))
        self.register_buffer("deviations", torch.ones(most))

    @torch.no_grad()
    def embed(self, frames: Callable[[np.ndarray], Tensor], steps: np.ndarray) -> Tensor:
        chunks = np.split(steps, range(256, len(steps), 256))
        return require_finite(torch.cat([self.embedding(frames(chunk)) for chunk in chunks]))

    def distances(self, embedded: Tensor) -> Tensor:
        """Squared, to each centre, in units of what the contrastive loss asks of unlike states: [step, cluster]."""
        return (embedded[:, None] - self.centres[: self.count]).square().sum(-1) * self.args.negatives / self.args.beta

    def logits(self, embedded: Tensor, rewards: Tensor) -> Tensor:
        return self.classifier(torch.cat([embedded, rewards[:, None]], -1))[:, : 1 + self.count]

    @torch.no_grad()
    def classify(self, embedded: Tensor, rewards: Tensor) -> Tensor:
        """C(E(S), R): a cluster, or UNFILED for an anomaly. A lone model takes everything."""
        labels = self.logits(embedded, rewards).argmax(-1) - 1
        return labels if self.count > 1 else torch.zeros_like(labels)

    def discover(
        self, frames: Callable[[np.ndarray], Tensor], rewards: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Learn from some steps, new (UNFILED) or filed earlier. `frames` fetches their frames by position."""
        args = self.args
        # Clusters are judged on steps that E has not seen, since it could memorise the noise in their rewards.
        held_out, training = np.split(rng.permutation(len(rewards)), [math.ceil(len(rewards) / 4)])
        before = self.embed(frames, every := np.arange(len(rewards)))
        denoised = self.levels.cpu().numpy()[labels]  # a filed step pays its cluster's reward
        new = labels == UNFILED

        def loss(steps: np.ndarray) -> Tensor:
            return contrastive_loss(self.embedding(frames(steps)), before.new_tensor(denoised[steps]), args)

        for repeat in range(1 if self.count else args.embedding_rounds):
            # Even untrained, E keeps like frames close, but it does so better once it has been trained.
            points = (self.embed(frames, every) if repeat else before).cpu().numpy()
            denoised[new] = denoise(points[new], rewards[new], np.isin(np.flatnonzero(new), training))
            bins = np.round(denoised / args.reward_proximity)  # rare rewards must weigh as much as common ones
            batches = training[draw_evenly(bins[training], (args.embedding_updates, args.embedding_batch_size), rng)]
            fit(self.embedding, args.embedding_lr, batches, loss)  # line 2
            if np.array_equal(denoised[new], rewards[new]):  # there is no noise to remove
                break
        embedded = self.embed(frames, held_out)  # line 3

        points, paid = embedded.cpu().numpy(), rewards[held_out]
        sample = draw_evenly(bins[held_out], (2000,), rng)
        if self.count == 0:
            found = choose_clustering(points, paid, sample, args)  # line 4
            order = found.levels.argsort()
        else:  # Alg. 1, line 21. E has moved, so an old id goes to the new cluster that holds most of its frames.
            found, shared = k_means(self.count, points, paid, sample), np.zeros((self.count, self.count))
            np.add.at(shared, (self.distances(before[held_out[sample]]).argmin(1).cpu().numpy(), found.members), 1)
            _, order = scipy.optimize.linear_sum_assignment(shared, maximize=True)
        self.count = len(order)
        for name in ("centres", "levels", "deviations"):  # Alg. 2, line 5
            getattr(self, name)[: self.count] = torch.from_numpy(getattr(found, name)[order])
        self.train_classifier(embedded, embedded.new_tensor(paid), rng)

    def train_classifier(self, embedded: Tensor, rewards: Tensor, rng: np.random.Generator) -> None:
        """Lines 6 to 9. Half of each batch gets artificial rewards, anomalous wherever its cluster never pays them."""
        distances, (low, high) = self.distances(embedded), self.reward_range()
        nearest, levels, deviations = distances.argmin(1), self.levels[: self.count], self.deviations[: self.count]
        # On a region's rim the embedding is in doubt, and the reward settles which cluster a real step is in.
        labels = (EMBEDDING_NATS * distances + ((rewards[:, None] - levels) / deviations).square() / 2).argmin(1)

        def loss(steps: np.ndarray) -> Tensor:
            real, fake = np.split(steps, 2)
            cluster, artificial = nearest[fake], rewards.new_empty(len(fake)).uniform_(low, high)
            usual = (artificial - levels[cluster]).abs() <= USUAL_DEVIATIONS * deviations[cluster]
            logits = self.logits(embedded[steps], torch.cat([rewards[real], artificial]))
            return F.cross_entropy(logits, 1 + torch.cat([labels[real], cluster.where(usual, UNFILED)]))

        fit(self.classifier, 1e-2, draw_evenly(nearest.cpu().numpy(), (self.args.classifier_updates, 256), rng), loss)

    def reward_range(self) -> tuple[float, float]:
        """The known rewards, with room on both sides for new ones."""
        low, high = self.levels[: self.count].min().item(), self.levels[: self.count].max().item()
        margin = (high - low) / 2 + USUAL_DEVIATIONS * self.deviations[: self.count].max().item()
        return low - margin, high + margin

    def get_extra_state(self) -> int:
        return self.count

    def set_extra_state(self, state: int) -> None:
        self.count = state


class Detector(nn.Module):
    """A sequential test (CUSUM) of "cluster k now pays m", for every cluster and a grid of rewards m.

    It competes with "the reward is one that some cluster is known to pay". A frame on a region's rim can fall in the
    neighbouring cluster for as long as the arm stays there, but its reward is a known one, so it is never evidence.
    """

    CANDIDATES = 128
    MOST_PER_STEP = 2.0  # nats; a few outliers cannot raise an alarm
    CORE = 0.05  # only frames this close to a centre are weighed
    DRIFT = 0.1  # nats; evidence fades unless it is renewed

    evidence: Tensor  # [cluster, candidate]

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.threshold = args.alarm_threshold
        self.register_buffer("evidence", torch.zeros(args.max_partial_models, self.CANDIDATES))

    def forward(self, partition: Partition, embedded: Tensor, rewards: Tensor, anomalous: Tensor) -> int | None:
        """Weigh one step of each environment. Returns the cluster that has changed, if the evidence is now enough."""
        distances, clusters = partition.distances(embedded).min(1)
        candidates = torch.linspace(*partition.reward_range(), self.CANDIDATES, device=rewards.device)
        to_known = (rewards[:, None] - partition.levels[: partition.count]).square().amin(1, keepdim=True)
        to_new = (rewards[:, None] - candidates).square()  # [env, candidate]
        log_ratio = (to_known - to_new) / (2 * partition.deviations[clusters, None].square())
        nats = log_ratio.clamp(min=-self.MOST_PER_STEP).minimum(self.MOST_PER_STEP * anomalous[:, None]) - self.DRIFT
        self.evidence.index_add_(0, clusters, nats * (distances < self.CORE)[:, None]).clamp_(min=0)
        strongest, changed = self.evidence.amax(1).max(0)
        if strongest < self.threshold:
            return None
        self.evidence.zero_()
        return int(changed)


# ------------------------------------------------------------------------------------------------------------ Losses


def contrastive_loss(embedded: Tensor, rewards: Tensor, args: Args) -> Tensor:
    """Section 5.1's loss, in expectation over a batch's choices of the like state S' and the unlike states."""
    norms = embedded.square().sum(1)
    distances = norms[:, None] + norms - 2 * embedded @ embedded.T  # squared, [batch, batch]
    unlike = (rewards[:, None] - rewards).abs() >= args.reward_proximity
    like = ~unlike & ~torch.eye(len(rewards), dtype=torch.bool, device=rewards.device)

    def mean(values: Tensor, pairs: Tensor) -> Tensor:
        return (values * pairs).sum(1) / pairs.sum(1).clamp(min=1)

    near, far = mean(distances, like), mean(distances, unlike)
    variance = mean((distances - far[:, None]).square(), unlike)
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


def head_losses(predicted: Tensor, gate_logits: Tensor, rewards: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The error of each filed step's own head, and the gate's cross-entropy. Both are means over the filed steps."""
    owner = labels[..., None] == torch.arange(predicted.shape[-1], device=labels.device)  # [..., cluster]
    weights = owner / owner.sum().clamp(min=1)
    squared_error = (predicted - rewards[..., None]).square()
    return (weights * squared_error).sum() / 2, -(weights * gate_logits.log_softmax(-1)).sum()


def partial_model_loss(
    model: PartialWorldModel, batch: Batch, count: int, frozen: bool, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the loss and its terms. A frozen body needs no decoding."""
    blind = None if frozen else blind_steps(batch, args.blind_share)
    states, posterior = model.observe(batch.frames, batch.actions, blind)
    reward, gate = head_losses(*model.heads(states, count), batch.rewards, batch.labels)
    if frozen:
        return args.reward_weight * reward, {"reward": reward, "gate": gate}
    frame, kl = body_losses(model, batch.frames, states, posterior, args)
    loss = args.pixel_weight * frame + kl + args.reward_weight * (reward + gate)
    return loss, {"frame": frame, "kl": kl, "reward": reward, "gate": gate}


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
class ScImpStatus:
    """Where the agent is in Algorithm 1. It counts its own steps and knows nothing of the phases."""

    random_steps_left: int
    random_from_row: int = 0  # the first replay row of the latest random steps (D)
    changed: int | None = None  # the partial model of the latest alarm (k_req_upd)
    update_credit: int = 0  # in steps; an update spends `train_every`
    updates: int = 0
    episodes_over: bool = False


class ScImpAgent(nn.Module):
    state: Tensor  # of the world model, in each training environment
    plan: Tensor  # the latest for each of them, [time, env, action]

    def __init__(
        self, args: Args, action_size: int, capacity: int, device: torch.device, zeros: Callable = np.zeros
    ) -> None:
        super().__init__()
        self.args, self.action_size, self.device = args, action_size, device
        self.rng = np.random.default_rng([args.seed, 0, 1])  # a stream apart from the environment's
        self.status = ScImpStatus(args.random_steps)
        self.replay = Replay(args, capacity, action_size, zeros)
        self.pixels = Pixels(args)
        self.partition, self.detector = Partition(args), Detector(args)
        self.model = PartialWorldModel(args, action_size)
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
        args, rssm, reward = self.args, self.model.rssm, partial(self.model.reward, count=self.partition.count)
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
        row = self.replay.size - 1
        last, first = self.replay.actions[row], row == self.replay.first_rows[-1]
        if self.status.random_steps_left > 0:  # Alg. 1, lines 1 and 19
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
        """For the maps: the reward that the model sees after three looks at each frame, and whose state it is."""
        with own_randomness(self.args.seed, self.device):
            frames = self.pixels(self.pixels.shrink(observations))
            states = self.model.observe(frames.expand(3, *frames.shape), self.tensor(actions).expand(3, -1, -1))[0][-1]
        _, logits = self.model.heads(states, self.partition.count)
        return self.model.reward(states, self.partition.count).cpu().numpy(), logits.argmax(1).cpu().numpy()

    def begin_episodes(self, observations: np.ndarray) -> None:
        self.replay.add(self.pixels.shrink(observations), np.zeros(self.action_size), np.zeros(()), first=True)

    def observe(
        self, actions: np.ndarray, observations: np.ndarray, rewards: np.ndarray, truncated: np.ndarray
    ) -> bool:
        """Store and file one step of each environment. Returns whether it raised an alarm."""
        replay, status, steps = self.replay, self.status, self.args.num_envs * self.args.action_repeat
        restarted, status.episodes_over = status.episodes_over, bool(truncated.all())
        if restarted:  # the environments ignored the actions and began new episodes (Alg. 1, line 12)
            self.begin_episodes(observations)
            return False
        row = replay.size
        replay.add(self.pixels.shrink(observations), actions, rewards, first=False)  # line 23
        if status.random_steps_left > 0:
            status.random_steps_left -= steps
            if status.random_steps_left <= 0:
                self.end_random_steps()
            return False

        with torch.no_grad():
            embedded, paid = self.partition.embedding(self.pixels(replay.frames[row])), self.tensor(replay.rewards[row])
            labels = self.partition.classify(embedded, paid)  # Alg. 1, line 22
        replay.labels[row] = labels.cpu().numpy()  # line 24
        changed = self.detector(self.partition, embedded, paid, labels == UNFILED)  # line 15
        if changed is None:
            status.update_credit += steps
            return False
        status.changed = changed  # lines 16 and 17
        self.freeze()
        replay.labels[replay.labels == changed] = UNFILED  # line 18
        replay.forget_lists()
        status.random_steps_left, status.random_from_row = self.args.alarm_random_steps, replay.size  # line 19
        return True

    def discover(self) -> None:
        """Alg. 1, lines 2 and 20: run Algorithm 2 on the new random steps and on filed ones, then file the new."""
        replay, partition = self.replay, self.partition
        new_rows = np.setdiff1d(np.arange(self.status.random_from_row, replay.size), replay.first_rows)
        new = (new_rows[:, None] * self.args.num_envs + np.arange(self.args.num_envs)).ravel()
        # Long lists are thinned, or their frames from just outside the changed region would swamp the few inside it.
        replay.extend_lists()
        filed = [self.rng.permutation(steps)[: 4 * len(new)] for steps in replay.lists.values()]
        rows, env = np.divmod(np.concatenate([new, *filed]), self.args.num_envs)

        def frames(steps: np.ndarray) -> Tensor:
            return self.pixels(pick(replay.frames, (rows[steps], env[steps])))

        rewards = replay.rewards[rows, env]
        partition.discover(frames, rewards, replay.labels[rows, env], self.rng)
        labels = partition.classify(partition.embed(frames, np.arange(len(new))), self.tensor(rewards[: len(new)]))
        replay.labels.flat[new] = labels.cpu().numpy()
        replay.forget_lists()
        if partition.count == 1:
            say("exploration found no reward that sets some states apart: carrying on with one model")
        else:
            levels = ", ".join(f"{level:z.2f}" for level in partition.levels[: partition.count].tolist())
            say(f"{partition.count} partial models, paying {levels}")

    def end_random_steps(self) -> None:
        args, status = self.args, self.status
        if status.changed is None:
            updates = args.pretrain_updates
            if args.subtract_mean_frame:
                self.pixels.centre.copy_(mean_frame(self.replay.frames[: self.replay.size]))
        else:
            updates = args.refit_updates
        self.discover()
        status.update_credit = updates * args.train_every
        self.state.zero_()  # it has not followed the random steps

    def freeze(self) -> None:
        """Alg. 1, line 33: after an alarm, one reward head is all that learns in the world model."""
        if self.status.changed is not None:
            self.model.requires_grad_(False)
            self.model.reward_heads[self.status.changed].requires_grad_(True)

    @property
    def update_due(self) -> bool:
        return self.status.update_credit >= self.args.train_every

    def _learn_model(self, batch: Batch) -> dict[str, Tensor]:
        frozen = self.status.changed is not None
        loss, losses = partial_model_loss(self.model, batch, self.partition.count, frozen, self.args)
        self.model_optimiser.descend(loss)
        return {name: term.detach() for name, term in losses.items()}

    def update(self) -> dict[str, Tensor]:
        """Alg. 1, lines 25 to 36."""
        args, replay, status = self.args, self.replay, self.status
        torch.compiler.cudagraph_mark_step_begin()
        steps = replay.sample(args.batch_size, self.rng)  # lines 27, 31 and 35
        others = (self.tensor(values[steps]) for values in (replay.actions, replay.rewards, replay.labels))
        batch = Batch(self.pixels(pick(replay.frames, steps)), *others)
        losses = self.learn_model(batch)  # lines 28 and 33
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
        self.status = ScImpStatus(**state["status"])
        self.freeze()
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


def train(args: Args, run: envs.Run, schedule: envs.Schedule, evaluator: envs.Evaluator, agent: ScImpAgent) -> None:
    parts: dict[str, Any] = {"schedule": schedule, "evaluator": evaluator, "agent": agent}
    record: dict[str, Any] = {"alarm_steps": [], "losses": {}}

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
        while not schedule.finished:  # Alg. 1, line 11. A turn is one update or one step, so a stop is never far off.
            if agent.update_due:
                record["losses"] = agent.update()  # lines 25 to 36
                run.lap("update")
            else:
                actions = agent.act()
                observations, _, _, truncated, info = schedule.step(actions)  # line 14
                if agent.observe(actions, observations, info["last_reward"], truncated):  # lines 15 to 24
                    record["alarm_steps"].append(schedule.global_step)
                    say(f"step {schedule.global_step:,}: alarm, partial model {agent.status.changed} has changed")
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
        found = {"partial_models": agent.partition.count, "alarm_steps": record["alarm_steps"]}
        run.finish(evaluator.summary() | found)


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
            agent = ScImpAgent(args, action_size, 0, device)
            restore(run, {"schedule": schedule, "agent": agent})
            if not agent.partition.count:
                raise envs.UserError(f"{run.folder} is still taking its first random steps, and has no model yet")
            with agent.evaluation_policy() as policy:
                evaluation = evaluator.measure(policy, args.final_episodes)
            say(f"step {schedule.global_step:,}, phase {schedule.phase}: {evaluation}")
            if args.capture_video:
                say(f"video: {run.save_video('evaluation', evaluation.video)}")
            return

        with torch.device(meta := torch.device("meta")):
            weights = sum(p.numel() for p in ScImpAgent(args, action_size, 0, meta).parameters())
        require_memory(memory_needs(args, schedule.max_observations, weights, device))
        if args.track:
            require_wandb_account()
        with run:
            say(f"{run.algo} on {args.env}, {args.setup}, {args.preset}, seed {args.seed}, {device}: {run.folder}")
            zeros = run.zeros_on_disk if args.replay_on_disk else partial(zeros_near, device)
            agent = ScImpAgent(args, action_size, schedule.max_observations, device, zeros)
            train(args, run, schedule, evaluator, agent)
    report(run)


if __name__ == "__main__":
    with short_errors(torch.OutOfMemoryError):
        main(parse(Args, PRESETS))
