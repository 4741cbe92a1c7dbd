"""Regular deep Dyna-Q (REG) on the LoCA benchmark: one replay buffer and one model.

Dyna-Q learns a model of transitions, rewards and terminations from replayed steps, and learns action values from that
model alone. This is the baseline of Alver et al., "Partial Models for Building Adaptive Model-Based Reinforcement
Learning Agents", section 6. After a local change, steps from that one place flood its buffer and its model.

    python algos/dyna_q_reg.py --env mountaincar-loca

Departures from the paper (docs/dyna_q.md lists them all, with the aids that `quick` gives to all four agents):
- The reward model is told whether the step terminates, and planning updates every action of a state.
"""

import copy
import math
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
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
    """Deep Dyna-Q on LoCA. Put --preset and --env before --help to see their values."""

    env: Literal["mountaincar-loca", "minigrid-loca"] = "mountaincar-loca"  # the environment
    setup: Literal["loca", "loca1", "loca2"] = "loca"  # loca1 adds reward noise, loca2 also a slippery zone
    preset: Literal["quick", "paper", "smoke"] = "quick"  # any other flag beats the preset
    seed: Natural = 1  # seed of the agent, the environment and evaluation
    phase1_steps: Count = 1_250_000  # steps before the reward changes, summed over environments
    phase2_steps: Natural = 350_000  # steps after it; 0 for a run with no change
    run_dir: Path | None = None  # by default a new folder in runs/; a run already there is resumed or reported
    evaluate: bool = False  # score the checkpoint in --run-dir instead of training
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Few = 1  # CPU threads, 0 for all; small networks gain little from a second
    compile: bool = False  # use torch.compile, with CUDA graphs on a GPU
    track: bool = False  # log to wandb; set WANDB_MODE=offline to do so without an account
    wandb_project_name: str = "adaptive-mbrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team
    capture_video: bool = False  # save an evaluation episode from the end of each phase
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
    eval_every: Count = 10_000  # steps between evaluations
    eval_episodes: Parallel = 32  # episodes in each of those evaluations
    final_episodes: Parallel = 500  # episodes in the evaluation that gives a phase its score

    # Acting
    num_envs: Parallel = 128  # parallel environments
    random_steps: Count = 800_000  # steps of the random policy at the start (m)
    epsilon: Fraction = 0.5  # chance of a random action from then on (ε)
    train_every: Count = 4096  # steps per round of model updates and planning
    pretrain_rounds: Natural = 60  # rounds without planning, straight after the random steps

    # Networks
    frame_size: Literal[20, 40, 80] = 20  # frames are averaged down to this side
    channels: Literal[1, 3] = 1  # 1 turns them grey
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
    batch_size: Size = 192  # steps in a batch
    model_balance: Fraction = 0.25  # share of a batch drawn equally from terminal and other steps, not uniformly
    hard_steps: Natural = 64  # extra steps in a batch from among those whose ending is worst predicted
    model_lr: Positive = 2e-3  # learning rate of the model

    # Planning
    planning_starts: Size = 256  # replayed states to plan from in a round
    planning_balance: Fraction = 0.03  # share of those states drawn as --model-balance describes
    rollout_length: Size = 32  # greedy steps imagined from each of those states
    return_lambda: Fraction = 0.95  # λ of the returns along a rollout
    discount: Fraction = 0.99  # discount per step (γ)
    confidence: Fraction = 0.9  # probability above which a rare outcome, such as termination, is imagined
    reward_floor: NonNegative = 0.5  # smaller predicted rewards are taken for noise, and count as 0
    snap_frames: bool = True  # replace a predicted frame by the nearest one seen, and train it for that
    planning_updates: Size = 32  # updates of Q in a round
    planning_batch_size: Size = 256  # imagined states in each of those updates
    advantage_scale: Positive = 10.0  # how much larger Q's outputs make the gaps between actions
    advantage_weight: Positive = 0.4  # weight of the gaps' loss; unstretched, 2 weighs small errors as the paper does
    target_every: Count = 1  # rounds between copies of Q to its target
    q_lr: Positive = 3e-3  # learning rate of Q


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "quick minigrid-loca": dict(
        phase1_steps=90_000, phase2_steps=60_000, eval_every=2_000, eval_episodes=50,
        num_envs=32, random_steps=30_000, train_every=512, pretrain_rounds=120,
        activation="ReLU", width=128, state_layers=1, joint_width=128, q_layers=2, input_gain=15.0, average_rate=0.06,
        model_updates=8, batch_size=128, hard_steps=0, confidence=0.5,
        planning_starts=192, rollout_length=6, discount=0.97, planning_updates=16, planning_batch_size=128,
        advantage_scale=3.0, advantage_weight=1.0,
    ),
    "paper": dict(  # what the two domains share
        eval_episodes=10, final_episodes=100, num_envs=1, train_every=1, pretrain_rounds=0,
        input_gain=1.0, average_rate=1.0, hard_steps=0, rollout_length=1, confidence=0.5, reward_floor=0.0,
        snap_frames=False, advantage_scale=1.0, advantage_weight=2.0,
        model_balance=0.0, planning_balance=0.0,
    ),
    "paper mountaincar-loca": dict(  # Tables 2 to 4
        phase1_steps=1_500_000, phase2_steps=3_000_000, random_steps=50_000,
        activation="Tanh", state_layers=3, joint_width=63, action_layers=2, q_layers=4,
        model_updates=5, batch_size=32, model_lr=5e-5,
        planning_starts=160, planning_updates=5, planning_batch_size=32, target_every=500, q_lr=5e-6,
    ),
    "paper minigrid-loca": dict(  # Tables 5 to 8
        phase1_steps=300_000, phase2_steps=1_500_000, random_steps=2_000, threads=0,
        frame_size=80, channels=3, convolutions=True, activation="ReLU", width=512, state_layers=0, q_layers=1,
        model_updates=1, batch_size=128, model_lr=1e-4,
        planning_starts=128, planning_updates=1, planning_batch_size=128, target_every=5_000, q_lr=6.25e-5,
    ),
    "smoke": dict(
        phase1_steps=12_000, phase2_steps=4_000, eval_every=2_000, eval_episodes=2, final_episodes=4,
        num_envs=32, random_steps=10_000, train_every=256, pretrain_rounds=2, width=16, joint_width=16,
        model_updates=2, batch_size=32, hard_steps=2, planning_starts=8, rollout_length=2, planning_updates=2,
    ),
    "smoke mountaincar-loca": dict(phase1_steps=102_000, num_envs=128, random_steps=100_000),
}
# fmt: on


def check(args: Args) -> None:
    """Refuse flags that make sense alone but not together."""
    if args.phase1_steps <= args.random_steps:
        raise envs.UserError(f"--phase1-steps must exceed --random-steps ({args.random_steps}), or nothing is learned")
    if args.convolutions and (args.env, args.frame_size) != ("minigrid-loca", 80):
        raise envs.UserError("--convolutions needs --env minigrid-loca and --frame-size 80")
    if args.average_rate == 0:
        raise envs.UserError("--average-rate must be above 0")
    if args.random_steps < 100:
        raise envs.UserError("--random-steps must be at least 100")


# ------------------------------------------------------------------------------------------------------------ Replay

ACTIONS = 3  # in both domains
HARD_STEPS = 256  # those of a round, picked from 64 times as many


class Growing(nn.Module):
    """An array that can be appended to, and that goes into checkpoints."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.storage, self.size = np.empty(16, dtype), 0

    @property
    def rows(self) -> np.ndarray:
        return self.storage[: self.size]

    def extend(self, rows: np.ndarray) -> None:
        if self.size + len(rows) > len(self.storage):
            self.storage = np.concatenate([self.rows, rows, np.empty(self.size // 2, self.storage.dtype)])
        else:
            self.storage[self.size : self.size + len(rows)] = rows
        self.size += len(rows)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.rows.view(np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        self.storage = np.frombuffer(bytearray(state.numpy()), self.storage.dtype)
        self.size = len(self.storage)


class Batch(NamedTuple):
    states: Tensor  # [step, size]
    actions: Tensor  # one-hot, [step, 1, action]
    moves: Tensor  # the next frame, or the vector's standardised change: [step, size]
    rewards: Tensor  # [step]
    terminated: Tensor  # [step]; false at a time limit


def upload(values: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device, non_blocking=True)


def squared_distances(points: Tensor, others: Tensor) -> Tensor:
    return points.square().sum(-1, keepdim=True) + others.square().sum(1) - 2 * points @ others.T


@cache
def shrink(frame: bytes, shape: tuple[int, ...], size: int, channels: int) -> np.ndarray:
    """A frame averaged down and flattened. There are few distinct ones, so each is done once."""
    image = Image.frombytes("RGB", (shape[1], shape[0]), frame).convert("L" if channels == 1 else "RGB")
    return np.asarray(image.reduce(shape[0] // size)).reshape(size, size, -1).transpose(2, 0, 1).ravel()


class States(nn.Module):
    """Turns observations into codes for the replay, and codes into states, the flat input of the networks.

    A vector is its own code. A frame's code is its number among the distinct frames, each of which is stored once.
    """

    centre: Tensor
    scale: Tensor
    change_scale: Tensor

    def __init__(self, args: Args, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.args, self.shape, self.pixels = args, shape, len(shape) == 3
        self.size = args.channels * args.frame_size**2 if self.pixels else shape[0]
        code = np.int32 if self.pixels else (np.float32, shape)
        # A step is a state, the action taken there, and what followed.
        fields = {"state": code, "action": np.int8, "next": code, "reward": np.float32, "terminated": bool}
        self.step_dtype = np.dtype(list(fields.items()))
        self.numbers: dict[bytes, int] = {}
        self.seen = torch.empty(0)  # the states of those frames, made when needed
        for name in ("centre", "scale", "change_scale"):
            self.register_buffer(name, torch.ones(self.size))

    def encode(self, observations: np.ndarray) -> np.ndarray:
        if not self.pixels:
            return observations
        return np.array([self.numbers.setdefault(frame.tobytes(), len(self.numbers)) for frame in observations])

    def unscaled(self, observations: Any) -> Tensor:
        if self.pixels:
            sizes = self.shape, self.args.frame_size, self.args.channels
            observations = [shrink(bytes(frame), *sizes) for frame in observations]
        return upload(np.array(observations, np.float32), self.centre.device)

    def of(self, observations: Any) -> Tensor:
        return (self.unscaled(observations) - self.centre) / self.scale

    def forward(self, codes: np.ndarray) -> Tensor:
        if not self.pixels:
            return self.of(codes)
        if len(self.seen) < len(self.numbers):
            self.seen = self.of(self.numbers)
        return self.seen.index_select(0, upload(codes.astype(int), self.seen.device))

    def calibrate(self, steps: np.ndarray) -> None:
        """Scale states to about ±1, and the changes of vectors likewise."""
        if self.pixels:
            frames = self.unscaled(self.numbers)
            self.centre[:], self.scale[:] = frames.mean(0), (frames - frames.mean(0)).abs().max().clamp(min=1)
        else:
            low, high = self.unscaled(steps["next"]).aminmax(dim=0)
            self.centre[:], self.scale[:] = (high + low) / 2, (high - low) / 2
            self.change_scale[:] = (self(steps["next"]) - self(steps["state"])).std(0)

    def batch(self, steps: np.ndarray) -> Batch:
        states, reached = self(steps["state"]), self(steps["next"])
        moves = reached if self.pixels else (reached - states) / self.change_scale
        columns = np.eye(ACTIONS)[steps["action"], None], steps["reward"], steps["terminated"]
        actions, rewards, terminated = (upload(column.astype(np.float32), states.device) for column in columns)
        return Batch(states, actions, moves, rewards, terminated)

    @property
    def candidates(self) -> Tensor | None:
        """The states that a predicted frame is snapped to, if any."""
        return self.seen if self.pixels and self.args.snap_frames else None

    def after(self, states: Tensor, moves: Tensor) -> Tensor:
        """The states that predicted moves lead to, [state, action, size]."""
        if not self.pixels:
            return (states[:, None] + moves * self.change_scale).clamp(-1, 1)
        return moves if self.candidates is None else self.seen[squared_distances(moves, self.seen).argmin(-1)]

    def get_extra_state(self) -> Tensor:
        return torch.tensor(np.frombuffer(b"".join(self.numbers), np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        self.encode(state.numpy().reshape(-1, *self.shape))


def share_out(sizes: list[int], count: int, balance: float, rng: np.random.Generator) -> np.ndarray:
    """Which group each of `count` draws is from: `balance` of them equally from each, the rest by the groups' sizes."""
    size = np.array(sizes)
    return rng.choice(len(size), count, p=balance * (size > 0) / (size > 0).sum() + (1 - balance) * size / size.sum())


def draw(groups: list[np.ndarray], labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A uniformly random row from the group that each label names."""
    drawn = np.empty(len(labels), groups[0].dtype)
    for label, group in enumerate(groups):
        drawn[labels == label] = group[rng.integers(len(group), size=(labels == label).sum())]
    return drawn


class IndexedReplay(nn.Module):
    """Every step of the run, and for each label the list of the steps that have it."""

    def __init__(self, step_dtype: np.dtype, labels: int) -> None:
        super().__init__()
        self.steps = Growing(step_dtype)
        self.lists: Any = nn.ModuleList(Growing(np.int64) for _ in range(labels))

    def add(self, steps: np.ndarray, labels: np.ndarray) -> None:
        for label, indices in enumerate(self.lists):
            indices.extend(self.steps.size + np.flatnonzero(labels == label))
        self.steps.extend(steps)

    def sample(self, count: int, balance: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Steps and their labels."""
        labels = share_out([indices.size for indices in self.lists], count, balance, rng)
        return self.steps.rows[draw([indices.rows for indices in self.lists], labels, rng)], labels


# ----------------------------------------------------------------------------------------------- Faster convolutions
# Only MiniGrid's `paper` preset uses these.


class Spread(nn.ConvTranspose2d):
    """A transposed convolution of a 1×1 image is a matrix product, and is much faster as one."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernels: Any = self.weight.permute(0, 2, 3, 1)  # [input, row, column, channel]
        return ((input.flatten(1) @ kernels.flatten(1)).unflatten(1, kernels.shape[1:]) + self.bias).permute(0, 3, 1, 2)


class OncePerRow(nn.Sequential):
    """Layers that take each distinct row of a batch once, since MiniGrid's batches hold many repeated frames."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or torch.compiler.is_compiling():  # these gain more from fixed shapes
            return super().forward(input)
        prints = F.linear(input.detach(), fingerprint(input.shape[1])).numpy()
        _, first, inverse = np.unique(prints.view("V16").ravel(), return_index=True, return_inverse=True)
        first = np.resize(first, min(len(input), math.ceil(len(first) / 8) * 8))  # each new size is tuned for anew
        distinct = super().forward(input.index_select(0, torch.from_numpy(first)))
        return distinct.index_select(0, torch.from_numpy(inverse))


@cache
def fingerprint(size: int) -> Tensor:
    """Rows that agree on these four projections are the same."""
    return torch.randn(4, size, generator=torch.Generator().manual_seed(0))


# ---------------------------------------------------------------------------------------------------------- Networks


def mlp(args: Args, inputs: int, widths: list[int], outputs: int = 0) -> nn.Sequential:
    """Hidden layers of the given widths, then a linear layer if `outputs` asks for one."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        layers.extend([nn.Linear(before, after), getattr(nn, args.activation)()])
    return layers.append(nn.Linear([inputs, *widths][-1], outputs)) if outputs else layers


def encoder(args: Args, size: int, widths: list[int], outputs: int = 0) -> tuple[nn.Sequential, int]:
    """An MLP on states, after Table 6's convolutions if they are asked for. Also returns the size of its output."""
    layers = OncePerRow() if args.convolutions else nn.Sequential()
    if args.convolutions:
        layers.append(nn.Unflatten(1, (args.channels, 80, 80)))
        for shape in [(args.channels, 32, 8, 4), (32, 64, 3, 2), (64, 64, 3, 2)]:  # 80 → 19 → 9 → 4 pixels
            layers.extend([nn.Conv2d(*shape), getattr(nn, args.activation)()])
        layers, size = layers.append(nn.Flatten()), 64 * 4 * 4
    layers.extend(mlp(args, size, widths, outputs))
    for parameter in layers[:1].parameters():
        parameter.data *= args.input_gain
    return layers, outputs or [size, *widths][-1]


class Predictor(nn.Module):
    """Layers on the state, then layers on their output joined with a condition, such as the action."""

    def __init__(self, args: Args, size: int, conditions: int, outputs: int = 0, draws_frames: bool = False) -> None:
        super().__init__()
        widths = [args.width] * (args.state_layers - 1) + [args.joint_width] if args.state_layers else []
        self.before, features = encoder(args, size, widths)
        joined = features + conditions
        self.output_size = outputs or (args.width if args.action_layers else joined)
        if draws_frames:  # 1 → 6 → 26 → 80 pixels
            self.after: nn.Sequential = OncePerRow(nn.Unflatten(1, (joined, 1, 1)))
            for layer in [Spread(joined, 64, 6), nn.ConvTranspose2d(64, 32, 6, 4)]:
                self.after.extend([layer, getattr(nn, args.activation)()])
            self.after.extend([nn.ConvTranspose2d(32, args.channels, 5, 3), nn.Flatten()])
        else:
            self.after = mlp(args, joined, [args.width] * args.action_layers, outputs)

    def forward(self, states: Tensor, conditions: Tensor) -> Tensor:
        """[state, size] and [state, case, condition] → [state, case, output]"""
        features = self.before(states)[:, None].expand(-1, conditions.shape[1], -1)
        return self.after(torch.cat([features, conditions], -1).flatten(0, 1)).unflatten(0, conditions.shape[:2])


class Outcome(NamedTuple):
    """What a model expects of each action in each state."""

    moves: Tensor  # [state, action, size]
    rewards: Tensor  # [state, action]
    terminated: Tensor  # [state, action]


def every_action(states: Tensor) -> Tensor:
    return torch.eye(ACTIONS, device=states.device).expand(len(states), -1, -1)


class Model(nn.Module):
    """Three networks. The reward's is told whether the step terminates, so no goal pays without ending the episode."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.confidence = args.confidence
        self.transition = Predictor(args, size, ACTIONS, size, draws_frames=args.convolutions)
        self.termination = Predictor(args, size, ACTIONS, 1)
        self.reward = Predictor(args, size, ACTIONS + 1, 1)

    def predict(self, states: Tensor) -> Outcome:
        actions = every_action(states)
        terminated = (self.termination(states, actions).sigmoid() > self.confidence).float()
        rewards = self.reward(states, torch.cat([actions, terminated], -1))
        return Outcome(self.transition(states, actions), rewards[..., 0], terminated[..., 0])

    def forward(self, batch: Batch, candidates: Tensor | None) -> dict[str, Tensor]:
        """The losses."""
        rewards = self.reward(batch.states, torch.cat([batch.actions, batch.terminated[:, None, None]], -1))
        return {"reward": F.mse_loss(rewards.flatten(), batch.rewards), **dynamics_losses(self, batch, candidates)}


def dynamics_losses(model: Any, batch: Batch, candidates: Tensor | None) -> dict[str, Tensor]:
    """With candidates, the predicted frame need only be nearer the right one than the others."""
    moves = model.transition(batch.states, batch.actions)[:, 0]
    if candidates is None:
        errors = F.smooth_l1_loss(moves, batch.moves, reduction="none").sum(1)
    else:
        # A cross-entropy whose logits are the negated squared distances, less the ‖moves‖² that they all share
        right = (batch.moves * (2 * moves - batch.moves)).sum(1)
        errors = (2 * moves @ candidates.T - candidates.square().sum(1)).logsumexp(1) - right
    logits = model.termination(batch.states, batch.actions).flatten()
    return {"transition": errors.mean(), "termination": F.binary_cross_entropy_with_logits(logits, batch.terminated)}


# ------------------------------------------------------------------------------------------------------ Optimisation


def laid_out(weight: Tensor, gradient: Tensor) -> Tensor:
    """The fused step pairs the two up by their place in memory."""
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


class Adam:
    """torch's Adam in its functional form, since an optimiser object would cut a compiled update into pieces."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        self.lr = lr
        self.weights: list[Tensor] = list(network.parameters())
        self.state = [
            {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight), "step": weight.new_zeros(())}
            for weight in self.weights
        ]
        for moments in self.state:
            for tensor in moments.values():
                torch._dynamo.mark_static_address(tensor)  # so that a CUDA graph may change it in place

    def descend(self, loss: Tensor) -> None:
        """One step. Frozen weights are left alone."""
        free = [index for index, weight in enumerate(self.weights) if weight.requires_grad]
        weights = [self.weights[index] for index in free]
        gradients = list(map(laid_out, weights, torch.autograd.grad(loss, weights)))
        means, squares, steps = ([self.state[i][name] for i in free] for name in ("exp_avg", "exp_avg_sq", "step"))
        traced = torch.compiler.is_compiling()  # the compiler does its own fusing
        how: dict[str, Any] = dict(fused=not traced, foreach=traced, capturable=traced, amsgrad=False, maximize=False)
        rule: dict[str, Any] = dict(lr=self.lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0)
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


class Learner(nn.Module):
    """A network whose `forward` gives its losses, its optimiser, and the moving average of it that is put to use."""

    def __init__(self, network: Any, lr: float, args: Args, device: torch.device) -> None:
        super().__init__()
        self.network = network.to(device, memory_format=torch.channels_last)
        self.average: Any = copy.deepcopy(network).requires_grad_(False)
        self.optimiser, self.average_rate = Adam(network, lr), args.average_rate
        self.averages: list[Tensor] = list(self.average.parameters())
        self.step = compiled(self._step, args, device)

    def _step(self, *inputs: Any) -> dict[str, Tensor]:
        losses = self.network(*inputs)
        self.optimiser.descend(torch.stack([*losses.values()]).sum())
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.optimiser.weights, self.average_rate)
        return {name: loss.detach() for name, loss in losses.items()}

    def learn(self, batches: Iterator[tuple], *common: Any) -> dict[str, Tensor]:
        """One Adam step on each batch. Returns the last losses."""
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            losses = self.step(*batch, *common)
        return {f"losses/{name}": loss.clone() for name, loss in losses.items()}  # a CUDA graph reuses its outputs

    def get_extra_state(self) -> dict[str, Any]:
        return self.optimiser.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state)


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError("a loss or a weight is not finite. The last checkpoint is kept")
    return values


def minibatches(count: int, *parts: Any) -> Iterator[tuple]:
    """Cut tensors, and batches of them, into `count` pieces each."""
    pieces = (
        part.chunk(count) if torch.is_tensor(part) else map(Batch._make, minibatches(count, *part)) for part in parts
    )
    return zip(*pieces, strict=True)


# ---------------------------------------------------------------------------------------------------------- Planning


def stretch(values: Tensor, factor: float) -> Tensor:
    """Scale the gaps between the actions' values, and keep their mean."""
    return values.mean(-1, keepdim=True).lerp(values, factor)


class ActionValues(nn.Module):
    """Q. One action changes a value very little, so the network learns the values with their gaps stretched."""

    def __init__(self, args: Args, size: int) -> None:
        super().__init__()
        self.scale, self.weight = args.advantage_scale, args.advantage_weight
        self.stretched, _ = encoder(args, size, [args.width] * args.q_layers, ACTIONS)

    def values(self, states: Tensor) -> Tensor:
        return stretch(self.stretched(states), 1 / self.scale)

    def forward(self, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The losses. The gaps get a robust one, since they are huge along the few edges where the value jumps."""
        errors = self.stretched(states) - stretch(targets, self.scale)
        mean = errors.mean(1, keepdim=True)
        advantage = self.weight * F.smooth_l1_loss(errors, mean.expand_as(errors))
        return {"value": mean.square().mean(), "advantage": advantage}


def lambda_targets(one_step: Tensor, taken: Tensor, going_on: Tensor, onward: Tensor, decay: float) -> Tensor:
    """Targets for every action along rollouts, [time, rollout, action], from their one-step targets.

    The rest are [time, rollout]: the action taken, whether the episode went on, and the value of the state reached.
    All of a state's targets move by the λ-return's correction to that of the action taken. `decay` is γλ.
    """
    followed, corrections = one_step.gather(2, taken[..., None])[..., 0], torch.zeros_like(onward)
    for time in reversed(range(len(taken) - 1)):
        corrections[time] = decay * going_on[time] * (followed[time + 1] + corrections[time + 1] - onward[time])
    return one_step + corrections[..., None]


class Planner(nn.Module):
    """Learns Q from a model's predictions, and from nothing else."""

    def __init__(self, args: Args, size: int, device: torch.device) -> None:
        super().__init__()
        self.args, self.q = args, Learner(ActionValues(args, size), args.q_lr, args, device)
        self.target = copy.deepcopy(self.q.average)
        self.imagine = compiled(self._imagine, args, device)

    def greedy(self, states: Tensor) -> np.ndarray:
        return self.q.average.stretched(states).argmax(1).cpu().numpy()

    @torch.no_grad()
    def _imagine(self, predict: Callable[[Tensor], Outcome], after: Callable, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the greedy policy in the model, starting again at a goal. Returns the states and their targets."""
        args, states, rollout, trace = self.args, starts, torch.arange(len(starts), device=starts.device), []
        for _ in range(args.rollout_length):
            moves, rewards, terminated = predict(states)
            reached = after(states, moves)  # [rollout, action, size]
            onward = self.target.values(reached.flatten(0, 1)).amax(1).view_as(rewards)
            one_step = F.hardshrink(rewards, args.reward_floor) + args.discount * (1 - terminated) * onward
            if args.rollout_length == 1:  # the paper's one-step target
                return states, one_step
            taken = self.target.stretched(states).argmax(1)
            going_on = terminated[rollout, taken] == 0
            trace.append((states, one_step, taken, going_on, onward[rollout, taken]))
            states = reached[rollout, taken].where(going_on[:, None], starts)
        visited, one_step, taken, going_on, onward = (torch.stack(part) for part in zip(*trace, strict=True))
        targets = lambda_targets(one_step, taken, going_on, onward, args.discount * args.return_lambda)
        return visited.flatten(0, 1), targets.flatten(0, 1)

    def plan(
        self, predict: Callable[[Tensor], Outcome], after: Callable, starts: Tensor, rounds: int
    ) -> dict[str, Tensor]:
        args = self.args
        if rounds % args.target_every == 0:
            self.target.load_state_dict(self.q.average.state_dict())
        torch.compiler.cudagraph_mark_step_begin()
        states, targets = self.imagine(predict, after, starts)
        count = args.planning_updates * args.planning_batch_size
        order = torch.randperm(max(len(states), count))[:count] % len(states)  # shuffled, and repeated if too few
        order = upload(order, states.device)
        return self.q.learn(minibatches(args.planning_updates, states.index_select(0, order), targets[order]))


# ------------------------------------------------------------------------------------------------------------- Agent


class Episodes(nn.Module):
    """Where each training environment is, which turns what they return into steps."""

    def __init__(self, step_dtype: np.dtype) -> None:
        super().__init__()
        self.now = Growing([("state", step_dtype["state"]), ("over", bool)])
        self.step_dtype = step_dtype

    def begin(self, codes: np.ndarray) -> None:
        self.now.extend(np.zeros(len(codes), self.now.rows.dtype))
        self.now.rows["state"] = codes

    def advance(
        self, actions: np.ndarray, codes: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> np.ndarray:
        """An environment whose episode was over has ignored its action and restarted, which is no step."""
        now, steps = self.now.rows, np.empty(len(codes), self.step_dtype)
        steps["state"], steps["action"], steps["next"] = now["state"], actions, codes
        steps["reward"], steps["terminated"] = rewards, terminated
        steps = steps[~now["over"]]
        now["state"], now["over"] = codes, terminated | truncated
        return steps


@dataclass
class Status:
    """It counts the agent's own steps, and knows nothing of the phases."""

    random_steps_left: int
    round_credit: int = 0  # in steps; a round spends `train_every`
    model_only_left: int = 0
    rounds: int = 0


class RegularAgent(nn.Module):
    def __init__(self, args: Args, observation_shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.rng = np.random.default_rng([args.seed, 0, 1])  # a stream apart from the environment's
        self.status = Status(args.random_steps)
        self.states = States(args, observation_shape)
        size, step_dtype = self.states.size, self.states.step_dtype
        self.random_steps = Growing(step_dtype)  # D
        self.replay = IndexedReplay(step_dtype, 2)  # a step's label is whether it is terminal
        self.model = Learner(Model(args, size), args.model_lr, args, device)
        self.planner = Planner(args, size, device)
        self.episodes = Episodes(step_dtype)
        self.to(device)

    def act(self) -> np.ndarray:
        random = self.rng.integers(ACTIONS, size=self.args.num_envs)
        if self.status.random_steps_left > 0:
            return random
        greedy = self.planner.greedy(self.states(self.episodes.now.rows["state"]))
        return np.where(self.rng.random(len(random)) < self.args.epsilon, random, greedy)

    def evaluation_policy(self, observations: np.ndarray) -> np.ndarray:
        return self.planner.greedy(self.states.of(observations))

    @torch.no_grad()
    def expect(self, observations: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """For the maps: the reward that the model predicts for each action."""
        states, taken = self.states.of(observations), (np.arange(len(actions)), actions)
        return self.model.average.predict(states).rewards.cpu().numpy()[taken], None

    def observe(self, steps: np.ndarray) -> None:
        status = self.status
        if status.random_steps_left > 0:
            self.random_steps.extend(steps)
            status.random_steps_left -= len(steps)
            if status.random_steps_left <= 0:
                self.end_random_steps()
        else:
            self.store(steps)
            status.round_credit += len(steps)

    def store(self, steps: np.ndarray) -> None:
        self.replay.add(steps, steps["terminated"])

    def end_random_steps(self) -> None:
        new = self.random_steps.rows
        self.states.calibrate(new)
        self.store(new)
        self.random_steps.size, self.status.model_only_left = 0, self.args.pretrain_rounds
        self.status.round_credit = self.args.pretrain_rounds * self.args.train_every

    @property
    def update_due(self) -> bool:
        return self.status.round_credit >= self.args.train_every

    def model_batches(self) -> Batch:
        """A round's batches of steps, one after the other."""
        args, rng = self.args, self.rng
        steps, _ = self.replay.sample(args.model_updates * args.batch_size, args.model_balance, rng)
        batch = self.states.batch(steps)
        if not args.hard_steps:
            return batch
        steps, _ = self.replay.sample(64 * HARD_STEPS, 0.0, rng)
        pool = self.states.batch(steps)
        with torch.no_grad():
            logits = self.model.network.termination(pool.states, pool.actions).flatten()
            errors = F.binary_cross_entropy_with_logits(logits, pool.terminated, reduction="none")
        drawn = upload(rng.integers(HARD_STEPS, size=(args.model_updates, args.hard_steps)), self.device)
        hard = errors.topk(HARD_STEPS).indices[drawn]  # they lie on either side of a goal's edge, where few steps do

        def joined(usual: Tensor, pooled: Tensor) -> Tensor:
            return torch.cat([usual.unflatten(0, (args.model_updates, -1)), pooled[hard]], 1).flatten(0, 1)

        return Batch(*map(joined, batch, pool))

    def update(self) -> dict[str, Tensor]:
        """A round: learn the model, then plan with it."""
        args, status = self.args, self.status
        losses = self.model.learn(minibatches(args.model_updates, self.model_batches()), self.states.candidates)
        if status.model_only_left:
            status.model_only_left -= 1
        else:
            starts = self.states(self.replay.sample(args.planning_starts, args.planning_balance, self.rng)[0]["state"])
            losses |= self.planner.plan(self.model.average.predict, self.states.after, starts, status.rounds)
        status.rounds += 1
        status.round_credit -= args.train_every
        return losses

    def get_extra_state(self) -> dict[str, Any]:
        random = {"numpy_random": self.rng.bit_generator.state, "torch_random": torch.get_rng_state()}
        return {"status": asdict(self.status), **random}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.status = Status(**state["status"])
        self.rng.bit_generator.state = state["numpy_random"]
        torch.set_rng_state(state["torch_random"])


# ---------------------------------------------------------------------------------------------------------- Training


def pick_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if name not in ["cpu", *gpus]:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise envs.UserError(f"--device {name} is not available: torch finds {found}. Use auto, cpu, cuda or cuda:N")
    return torch.device(name)


def memory_needs(args: Args, observation_shape: tuple[int, ...], steps: int) -> dict[str, float]:
    """Bytes of main memory, roughly, for a run on the CPU."""
    with torch.device("meta"):
        states = States(args, observation_shape)
        network = Predictor(args, states.size, ACTIONS, states.size, draws_frames=args.convolutions)
    drawn = args.model_updates * (args.batch_size + args.hard_steps) + args.planning_updates * args.planning_batch_size
    imagined = ACTIONS * args.planning_starts * args.rollout_length
    floats = 100 * sum(p.numel() for p in network.parameters()) + 4 * (drawn + imagined) * (states.size + args.width)
    return {"replay": 3 * steps * (states.step_dtype.itemsize + 8), "networks and libraries": 0.7e9 + 4 * floats}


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


def train(args: Args, run: envs.Run, schedule: envs.Schedule, evaluator: envs.Evaluator, agent: RegularAgent) -> None:
    parts: dict[str, Any] = {"schedule": schedule, "evaluator": evaluator, "agent": agent, "run": run}
    record: dict[str, Any] = {"losses": {}}

    def save() -> None:
        record["losses"] = checked(agent, record["losses"])
        with run.replacing(CHECKPOINT) as file:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"record": record}, file)

    if run.has_begun:
        record = restore(run, parts)["record"]
        say(f"resuming at step {schedule.global_step:,}")
    else:
        agent.episodes.begin(agent.states.encode(schedule.reset(seed=args.seed)[0]))
        save()

    def work(steps: int, rounds: float) -> float:
        """A rough measure of time, for the progress bar."""
        return steps / args.train_every / 20 + rounds

    steps = args.phase1_steps + args.phase2_steps
    rounds = args.pretrain_rounds + (steps - args.random_steps) / args.train_every
    progress = Progress(work(schedule.global_step, agent.status.rounds), work(steps, rounds))
    with tracking(args, run) as track, progress:
        while not schedule.finished:  # a turn is one round or one step, so a stop is never far off
            if agent.update_due:
                record["losses"] = agent.update()
                run.lap("update")
            else:
                actions = agent.act()
                observations, rewards, terminated, truncated, _ = schedule.step(actions)
                new = agent.episodes.advance(actions, agent.states.encode(observations), rewards, terminated, truncated)
                agent.observe(new)
                run.lap("step" if agent.status.rounds else "exploration")

            if evaluator.due and (agent.status.rounds or evaluator.phase_ended):  # not during the first random steps
                record["losses"] = checked(agent, record["losses"])
                evaluation = evaluator.record(agent.evaluation_policy)
                track(log_evaluation(run, evaluator, evaluation, record["losses"], agent.expect))
                run.lap("evaluation")

            progress.show(work(schedule.global_step, agent.status.rounds), f"step {schedule.global_step:,}")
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
    torch.manual_seed(args.seed)
    task = envs.Task(args.env, args.setup)
    with closing(envs.Schedule(task, args.phase1_steps, args.phase2_steps, args.num_envs)) as schedule:
        evaluator = envs.Evaluator(schedule, args.seed, args.eval_every, args.eval_episodes, args.final_episodes)
        shape = np.shape(schedule.single_observation_space.sample())

        if args.evaluate:
            if not run.has_begun:
                raise envs.UserError("--evaluate needs a --run-dir that holds a checkpoint")
            restore(run, {"schedule": schedule, "agent": (agent := RegularAgent(args, shape, device))})
            evaluation = evaluator.measure(agent.evaluation_policy, args.final_episodes)
            say(f"step {schedule.global_step:,}, phase {schedule.phase}: {evaluation}")
            if args.capture_video:
                say(f"video: {run.save_video('evaluation', evaluation.video)}")
            return

        require_memory(memory_needs(args, shape, args.phase1_steps + args.phase2_steps))
        if args.track:
            require_wandb_account()
        with run:
            say(f"{run.algo} on {args.env}, {args.setup}, {args.preset}, seed {args.seed}, {device}: {run.folder}")
            train(args, run, schedule, evaluator, RegularAgent(args, shape, device))
    report(run)


if __name__ == "__main__":
    with short_errors(torch.OutOfMemoryError):
        main(parse(Args, PRESETS))
