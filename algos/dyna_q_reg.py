"""Regular deep Dyna-Q (REG) on the LoCA benchmark: one replay buffer and one model.

Dyna-Q learns a model of next states, rewards and terminations from replayed transitions, and learns action values from
that model alone.

This is the baseline of Alver et al., "Partial Models for Building Adaptive Model-Based Reinforcement Learning Agents",
section 6. After a local change, transitions from that one place flood its buffer and its model.

    python algos/dyna_q_reg.py --env mountaincar-loca

Departures from the paper (docs/dyna_q.md lists them all, with what `quick` adds):
- The reward model is told whether the transition terminates, and planning updates every action of a state.
"""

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
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_map

from envs import Policy
from envs.errors import UserError
from envs.experiment.flags import Count, Few, Fraction, LoCAArgs, Natural, NonNegative, Positive, Size
from envs.experiment.loca import Context, Experiment, Losses, Transitions


@dataclass(kw_only=True)
class Args(LoCAArgs):
    ACTIONS = "discrete"  # any other kind is refused
    random_steps: Count = 800_000  # steps of the random policy at the start (m)
    hold_probability: Fraction = 0.0  # chance that the random policy keeps its last action, which takes it further
    epsilon: Fraction = 0.5  # chance of a random action from then on (ε)
    pretrain_rounds: Natural = 60  # rounds of model updates straight after the random steps
    train_every: Count = 4096  # steps per round of model updates and planning from then on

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
    model_balance: Fraction = 0.0  # for even sampling, a variant: half this share of a batch is terminal transitions
    hard_steps: Natural = 64  # extra transitions in a batch, from among those whose termination is worst predicted
    model_lr: Positive = 2e-3  # learning rate of the model

    # Planning
    planning_starts: Size = 256  # replayed states to plan from in a round
    planning_balance: Fraction = 0.0  # as --model-balance, for those states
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
        if self.random_steps < 100 or self.average_rate == 0:
            raise UserError("--random-steps must be at least 100, and --average-rate above 0")

    def activations(self) -> float:
        states = self.model_updates * self.batch_size + 3 * self.planning_starts * self.rollout_length
        return 4 * states * (self.width + self.channels * self.frame_size**2)


PRESETS: dict[str, dict[str, Any]] = {
    "quick mountaincar-loca": dict(phase1_steps=1_250_000, phase2_steps=250_000),
    "quick minigrid-loca": dict(
        phase1_steps=60_000, phase2_steps=56_000, eval_every=2_000, eval_episodes=50,
        num_envs=32, random_steps=30_000, train_every=512, pretrain_rounds=120,
        activation="ReLU", width=128, state_layers=1, joint_width=128, q_layers=2, input_gain=15.0, average_rate=0.06,
        model_updates=8, batch_size=128, hard_steps=0,
        planning_starts=192, rollout_length=6, discount=0.97, planning_updates=16, planning_batch_size=128,
        advantage_scale=3.0, advantage_weight=1.0,
    ),
    "quick gymnasium": dict(
        phase1_steps=160_000, phase2_steps=80_000, eval_every=10_000, eval_episodes=8, final_episodes=50,
        num_envs=16, random_steps=30_000, hold_probability=0.6, train_every=512, epsilon=0.2, pretrain_rounds=30,
        model_updates=48, input_gain=1.0, hard_steps=16, reward_floor=0.0, rollout_length=64, planning_updates=64,
        average_rate=0.003, q_lr=1e-3,
    ),
    "paper": dict(  # what the two domains share
        eval_episodes=10, final_episodes=100, num_envs=1, train_every=1, pretrain_rounds=0,
        input_gain=1.0, average_rate=1.0, hard_steps=0, rollout_length=1, reward_floor=0.0, snap_frames=False,
        advantage_scale=1.0, advantage_weight=2.0,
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
        phase1_steps=12_000, phase2_steps=4_000, eval_every=2_000, first_eval=2_000, eval_episodes=2, final_episodes=4,
        num_envs=32, random_steps=10_000, train_every=256, pretrain_rounds=2, width=16, joint_width=16,
        model_updates=2, batch_size=32, hard_steps=2, planning_starts=8, rollout_length=2, planning_updates=2,
    ),
    "smoke mountaincar-loca": dict(phase1_steps=102_000, num_envs=128, random_steps=100_000),
}  # fmt: skip

RETURN_LAMBDA = 0.95  # λ of the returns along an imagined rollout
MOST_SNAPPED = 1000  # with more distinct frames than this in the random steps, predictions are not snapped to them
HARD_POOL = 16_384  # each round ranks so many transitions by their error, and calls the worst 256 hard


# ---------- Replay


class Batch(NamedTuple):
    states: Tensor  # [..., size]
    actions: Tensor  # one-hot, [..., 1, action]
    rewards: Tensor
    next_states: Tensor  # [..., size]
    terminated: Tensor  # 0 at a time limit


class Replay:
    """Every transition of the run."""

    def __init__(self, code: Any, context: Context) -> None:
        action = np.min_scalar_type(-context.action_size)
        fields = {"state": code, "action": action, "next_state": code, "reward": np.float32, "terminated": bool}
        self.rows, self.size = context.zeros((context.capacity,), list(fields.items())), 0
        self.terminals = array("q")  # their indices

    def add(self, *columns: np.ndarray) -> np.ndarray:
        """Returns the new transitions' indices."""
        indices = self.size + np.arange(len(columns[0]))
        self.rows[indices] = np.rec.fromarrays(columns, self.rows[:0].dtype)
        self.terminals.extend(indices[columns[-1]].tolist())
        self.size += len(indices)
        return indices

    def sample(self, count: int, balance: float, rng: Generator) -> np.ndarray:
        """Uniformly random indices, but for the share that `balance` gives to terminal transitions."""
        terminal = rng.choice(self.terminals, rng.binomial(count, balance / 2) if self.terminals else 0)
        return rng.permutation(np.append(terminal, rng.integers(self.size, size=count - len(terminal))))


class Codec:
    """Turns observations into states, the networks' flat input, and into codes, which the replay stores.

    A vector is its own code. A frame's code is its number among the distinct frames, each of which is stored once.
    """

    def __init__(self, args: Args, context: Context) -> None:
        self.shape, self.size = context.observation_shape, math.prod(context.observation_shape)
        self.pixels = len(self.shape) == 3
        self.snap = self.pixels and args.snap_frames
        self.centre, self.scale, self.change_scale = torch.tensor([0.0, 1, 1], device=context.device)
        self.reach = torch.ones(self.size, device=context.device)  # predicted vectors stay within what has been seen
        self.codes: dict[bytes, int] = {}
        self.frames = torch.zeros(0, self.size, device=context.device)  # the state of each of those codes

    def __call__(self, observations: np.ndarray) -> Tensor:
        return (upload(observations, self.centre.device).flatten(-len(self.shape)) - self.centre) / self.scale

    def encode(self, observations: np.ndarray) -> np.ndarray:
        if not self.pixels:
            return observations
        codes = np.array([self.codes.setdefault(frame.tobytes(), len(self.codes)) for frame in observations], int)
        if len(self.codes) > len(self.frames):
            new = np.unique(codes, return_index=True)[1][len(self.frames) - len(self.codes) :]
            self.frames = torch.cat([self.frames, self(observations[new])])
        return codes

    def decode(self, codes: np.ndarray) -> Tensor:
        return F.embedding(upload(codes, self.frames.device), self.frames) if self.pixels else self(codes)

    def calibrate(self, rows: np.ndarray) -> None:
        """Scale states to about ±1, and the changes of vectors likewise."""
        if self.pixels:
            frames = self.frames  # not yet scaled
            self.centre, self.scale = frames.mean(0), (frames - frames.mean(0)).abs().max().clamp(min=1)
            self.frames, self.snap = (frames - self.centre) / self.scale, self.snap and len(frames) <= MOST_SNAPPED
        else:
            low, high = upload(rows["next_state"], self.centre.device).aminmax(dim=0)
            self.centre, self.scale = (high + low) / 2, ((high - low) / 2).where(high > low, 1)
            self.change_scale = (self(rows["next_state"]) - self(rows["state"])).std(0).clamp(min=1e-6)

    def next_states(self, states: Tensor, outputs: Tensor) -> Tensor:
        """From the transition network's outputs, which are frames, or the standardised changes of vectors."""
        if not self.pixels:
            return (states[:, None] + outputs * self.change_scale).clamp(-self.reach, self.reach)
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
        if size != args.channels * 80 * 80:
            raise UserError("--convolutions needs frames, and --frame-size 80")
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
        self.reward = Predictor(args, size, actions + 1, 1)

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The transition network's output, the reward and the termination, all [state, action, ...]."""
        terminated = (self.termination(states, actions) > 0).float()
        rewards = self.reward(states, torch.cat([actions, terminated], -1))
        return self.transition(states, actions), rewards[..., 0], terminated[..., 0]


class Learner:
    """A network, its optimiser, and the moving average of its weights, which is what planning and acting use."""

    def __init__(self, network: Any, lr: float, args: Args, device: torch.device) -> None:
        self.network = network.to(device)
        self.optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)
        self.average, self._rate = AveragedModel(network), args.average_rate
        self._weights = [[weight.data for weight in each.parameters()] for each in (self.average, network)]

    def descend(self, losses: Losses) -> Losses:
        self.optimiser.zero_grad()
        torch.stack([*losses.values()]).sum().backward()
        self.optimiser.step()
        torch._foreach_lerp_(self._weights[0], self._weights[1], self._rate)  # update_parameters is far slower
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


def model_losses(model: Model, codec: Codec, batch: Batch) -> Losses:
    conditions = torch.cat([batch.actions, batch.terminated[:, None, None]], -1)
    return {
        "reward": F.mse_loss(model.reward(batch.states, conditions).flatten(), batch.rewards),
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
def imagine(predict: Callable, q: nn.Module, starts: Tensor, args: Args, scale: float = 1) -> tuple[Tensor, Tensor]:
    """Follow q's greedy policy in the model, starting again after a goal. Returns the states met and their targets."""
    states, rollouts, trace = starts, torch.arange(len(starts), device=starts.device), []
    actions = first_actions = q(starts).argmax(1)
    for _ in range(args.rollout_length):
        next_states, rewards, terminated = predict(states)  # [rollout, action, ...]
        values = scale_advantages(q(next_states.flatten(0, 1)), 1 / args.advantage_scale).view(*rewards.shape, -1)
        next_values, next_actions = values.max(2)
        one_step = scale * F.hardshrink(rewards, args.reward_floor) + args.discount * (1 - terminated) * next_values
        continues = terminated[rollouts, actions] == 0
        trace.append((states, one_step, actions, continues, next_values[rollouts, actions]))
        states = next_states[rollouts, actions].where(continues[:, None], starts)
        actions = next_actions[rollouts, actions].where(continues, first_actions)
    states, one_step, actions, continues, next_values = (torch.stack(part) for part in zip(*trace, strict=True))
    targets = lambda_targets(one_step, actions, continues, next_values, args.discount * RETURN_LAMBDA)
    return states.flatten(0, 1), targets.flatten(0, 1)


# ---------- Agent


class Agent:
    def __init__(self, args: Args, context: Context) -> None:
        self.args, self.device, self.rng = args, context.device, context.rng
        self.codec, self.one_hot = Codec(args, context), torch.eye(context.action_size, device=self.device)
        size, actions = self.codec.size, context.action_size
        self.replay = Replay(np.int32 if self.codec.pixels else (np.float32, (size,)), context)
        self.held = np.zeros(args.num_envs, int)  # the random policy's last actions
        self.reward_unit, self.value_scale = 1.0, 1.0  # what rewards are divided by, and Q's factor on them
        self.model = Learner(Model(args, size, actions), args.model_lr, args, self.device)
        self.q = Learner(encoder(args, size, [args.width] * args.q_layers, actions)[0], args.q_lr, args, self.device)
        self.target_q, self.planning_rounds = copy.deepcopy(self.q.network), 0
        self.model_losses, self.q_losses, self.imagine = (compiled(f, args) for f in (model_losses, q_losses, imagine))

    def random_actions(self) -> np.ndarray:
        drawn, chance = self.rng.integers(len(self.one_hot), size=self.args.num_envs), self.args.hold_probability
        self.held = np.where(self.rng.random(len(drawn)) < chance, self.held, drawn) if chance else drawn
        return self.held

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

    def calibrate(self) -> None:
        """Take the scales of states and of rewards from the random steps."""
        self.codec.calibrate(rows := self.replay.rows[: self.replay.size])
        largest = float(np.abs(rows["reward"]).max()) or 4
        self.reward_unit = 2.0 ** math.floor(math.log2(largest / 3.5))  # so that it becomes 3.5 to 7, like LoCA's
        steady = abs(float((rows["reward"] * ~rows["terminated"]).mean())) / self.reward_unit  # as every step may earn
        self.value_scale = min(1.0, 8 * (1.001 - self.args.discount) / (steady + 1e-9))  # keeps values under about 8

    def batch(self, indices: np.ndarray) -> Batch:
        rows, decode = self.replay.rows[indices], self.codec.decode
        actions, rewards, terminated = (upload(rows[name], self.device) for name in ("action", "reward", "terminated"))
        actions, rewards = self.one_hot[actions.long(), None], rewards / self.reward_unit
        return Batch(decode(rows["state"]), actions, rewards, decode(rows["next_state"]), terminated.float())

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
        indices = self.replay.sample(args.model_updates * args.batch_size, args.model_balance, self.rng)
        indices = self.with_hard_examples(indices, partial(termination_errors, model.network))
        for batch in map(Batch, *self.batch(indices)):
            losses = model.descend(self.model_losses(model.network, self.codec, batch))
        return losses

    def predict(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, reward and termination for every action, [state, action, ...]."""
        outputs, rewards, terminated = self.model.average(states, self.one_hot.expand(len(states), -1, -1))
        return self.codec.next_states(states, outputs), rewards, terminated

    def plan(self) -> Losses:
        """A round of updates of Q, from the model's predictions alone."""
        args = self.args
        if self.planning_rounds % args.target_every == 0:
            self.target_q.load_state_dict(self.q.average.module.state_dict())
        self.planning_rounds += 1
        starts = self.batch(self.replay.sample(args.planning_starts, args.planning_balance, self.rng)).states
        self.codec.reach.clamp_(min=starts.abs().amax(0))
        states, targets = self.imagine(self.predict, self.target_q, starts, args, self.value_scale)
        shuffled = np.resize(self.rng.permutation(len(states)), (args.planning_updates, args.planning_batch_size))
        for batch in zip(states[shuffled], targets[shuffled], strict=True):
            losses = self.q.descend(self.q_losses(self.q.network, *batch, args))
        return losses

    def evaluation_policy(self, episodes: int) -> Policy:
        return self.greedy

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Tensor, None]:
        """For the run's maps."""
        _, rewards, _ = self.model.average(self.codec(observations), self.one_hot[actions, None])
        return rewards[:, 0] * self.reward_unit, None


def train(args: Args, experiment: Experiment) -> None:
    """Between two turns of one of its loops, the experiment evaluates, saves or stops."""
    agent = experiment.begin(Agent)
    for _ in experiment.steps("exploration", args.random_steps):
        agent.store(experiment.step(agent.random_actions()))
    if experiment.once("calibration"):
        agent.calibrate()
    for _ in experiment.repeat("pretraining", args.pretrain_rounds):
        experiment.log(agent.learn_model())

    for _ in experiment.steps("learning"):
        agent.store(experiment.step(agent.epsilon_greedy(experiment.observations)))
        for _ in experiment.every(args.train_every):
            experiment.log(agent.learn_model() | agent.plan())


if __name__ == "__main__":
    Experiment.launch(train, Args, PRESETS)
