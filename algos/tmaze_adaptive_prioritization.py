"""Adaptive Prioritization (AP) and its three baselines, in a T-maze whose goal keeps swapping sides.

A Dyna agent must choose which states to plan from. AP (Burega et al., "Learning to Prioritize Planning Updates in
Model-based Reinforcement Learning") learns that distribution: it shifts probability towards the states whose updates
bring the values nearest to where more planning would have taken them.

    python algos/tmaze_adaptive_prioritization.py --agent ap

Every combination of a step size, a meta step size and a seed is one *learner*. They all run as one batch, and each
gets the result that it would get alone.

The paper states neither the maze nor the discount: ours were fitted to its tables. docs/tmaze.md has the other gaps.
"""

from dataclasses import dataclass, field
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from envs.domains.tmaze import MOVES, START, TMaze
from envs.errors import UserError
from envs.experiment.flags import Count, Few, Fraction, Natural, Parallel, Positive, RunArgs
from envs.experiment.tmaze import TMazeExperiment


@dataclass(kw_only=True)
class Args(RunArgs):
    agent: Literal["ap", "uniform", "domain-specific", "q-learning"] = "ap"  # how planning states are chosen, if at all
    total_steps: Count = 100_000  # real steps of each learner
    seed: Natural = 1  # the first seed
    num_seeds: Parallel = 30  # how many seeds, counting up from it
    log_every: Count = 1000  # steps between points of the reward curve

    # The maze
    env_epsilon: Fraction = 0.05  # chance that a uniform move replaces the action (ε_env)
    stem_length: Few = 4  # cells below the junction
    arm_length: Few = 2  # cells between the junction and each terminal
    swap_period: Count = 600  # episodes between swaps of the goal

    # Learning
    planning_steps: Few = 3  # planning updates per real step (k)
    step_size: list[Fraction] = field(default_factory=list)  # one or more (α); by default the best in the paper's grid
    discount: Fraction = 0.9  # discount per step (γ)
    policy_epsilon: Fraction = 0.1  # chance of a uniform action, in acting and in planning (ε_policy)
    stem_weight: Positive = 0.25  # domain-specific: a stem cell's priority, relative to a cell of the bar
    meta_step_size: list[Positive] = field(default_factory=lambda: [5e-4])  # ap: one or more, for Adam
    target_steps: Few = 10  # ap: planning updates in the bootstrapped target (ℓ)
    logit_decay: Fraction = 0.0  # ap: AdamW's weight decay on η. The paper has none; 0.03 keeps long runs from decaying

    def check(self) -> None:
        """Fill in the step size, and refuse flags that make sense alone but not together."""
        self.step_size = self.step_size or [1.0 if self.agent == "q-learning" and self.env_epsilon <= 0.1 else 0.1]
        if not self.meta_step_size or (len(self.meta_step_size) > 1 and self.agent != "ap"):
            raise UserError("--meta-step-size takes one value, or with --agent ap several")
        if any(len(set(sizes)) < len(sizes) for sizes in (self.step_size, self.meta_step_size)):
            raise UserError("--step-size or --meta-step-size has the same value twice")
        if max(self.meta_step_size) * self.logit_decay > 1:
            raise UserError("--meta-step-size times --logit-decay must be at most 1")
        if self.planning_steps == 0 and self.agent != "q-learning":
            raise UserError(f"--planning-steps must be at least 1: --agent {self.agent} learns only by planning")
        if not 0 < self.discount < 1:
            raise UserError("--discount must be above 0 and below 1")
        if self.total_steps < 4:
            raise UserError("--total-steps must be at least 4")

    def activations(self) -> float:
        learners = len(self.step_size) * len(self.meta_step_size) * self.num_seeds
        transitions = sum(transitions_per_step(self)) + self.stem_length + 2 * self.arm_length + 1
        return 25 * transitions * (STEPS_AT_ONCE * self.num_seeds + 3 * learners)


# ---------- Learning
# Values (θ) are [learner, cell, action]. The last two cells are terminal, and their values stay 0.

ACTIONS = len(MOVES)
STEPS_AT_ONCE = 50  # random numbers are drawn for this many


class Outcomes(NamedTuple):
    """What each action would do in some cells. Each field is [learner, n, action]."""

    cell: Tensor
    next_cell: Tensor
    reward: Tensor


class Noise(NamedTuple):
    """The random numbers behind n transitions. Each field is [learner, n, ...]."""

    cell: Tensor  # uniform; it picks the cell to plan from
    explore: Tensor  # true with probability ε_policy
    ranks: Tensor  # one for each action; the highest wins a tie
    slip: Tensor  # as TMaze.slips gives them


def greedy(action_values: Tensor) -> Tensor:
    return action_values == action_values.amax(-1, keepdim=True)


def policy(action_values: Tensor, epsilon: float) -> Tensor:
    """π: the ε-greedy probabilities, with ties shared."""
    best = greedy(action_values)
    return (1 - epsilon) * best / best.sum(-1, keepdim=True) + epsilon / ACTIONS


def choose(action_values: Tensor, explore: Tensor, ranks: Tensor) -> Tensor:
    """A draw from π, [..., 1]. Exploring makes every action a tie."""
    return ((greedy(action_values) | explore) * ranks).argmax(-1, keepdim=True)


def draw_cells(priorities: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each learner's distribution at its uniform numbers, [learner, n, 1]."""
    return (priorities.cumsum(-1)[:, None, :-1] <= uniforms).sum(-1, keepdim=True)


def td_errors(values: Tensor, current: Tensor, next_cell: Tensor, reward: Tensor, discount: float) -> Tensor:
    """Q-learning's error in the `current` values. All but `values` are [learner, n, 1]."""
    best = values.gather(1, next_cell.expand(-1, -1, ACTIONS)).amax(-1, keepdim=True)
    return (reward - current).add(best, alpha=discount)


def learn(
    values: Tensor, outcomes: Outcomes, noise: Noise, step_size: Tensor, discount: float, taken: Tensor | None = None
) -> Tensor:
    """Alg. 1, lines 5 to 8: one update after another, of an ε-greedy action or of the one that was `taken`."""
    for cell, next_cell, reward, explore, ranks in zip(
        *(each.split(1, 1) for each in (*outcomes, noise.explore, noise.ranks)), strict=True
    ):
        row = values.gather(1, cell)
        action = choose(row, explore, ranks) if taken is None else taken
        error = td_errors(
            values, row.gather(2, action), next_cell.gather(2, action), reward.gather(2, action), discount
        )
        values = values.scatter(1, cell, row.scatter_add(2, action, step_size * error))
    return values


def expected_update(values: Tensor, priorities: Tensor, changes: Tensor) -> Tensor:
    """Equation 2, and Algorithm 2's line 6. `changes` is α π(a|x) Δ(x, a), [learner, cell, action]."""
    return values + nn.functional.pad(priorities[..., None] * changes, (0, 0, 0, 2))


def meta_loss(logits: Tensor, values: Tensor, changes: Tensor, target: Tensor) -> Tensor:
    """Equation 3. Learners share nothing, so the gradient of their sum is each one's own."""
    return (target.detach() - expected_update(values, logits.softmax(-1), changes)).square().sum()


def adam(moments: Tensor, gradient: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's direction and its new moments. torch.optim cannot give each learner a step size of its own."""
    mean, square = moments[0].lerp(gradient, 0.1), moments[1].lerp(gradient.square(), 0.001)
    direction = mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
    return direction, torch.stack([mean, square])


class Learners(nn.Module):
    """Each learner's values and priorities, and its place in a maze of its own."""

    values: Tensor  # θ
    logits: Tensor  # η
    moments: Tensor  # Adam's
    steps: Tensor
    cell: Tensor
    episodes: Tensor  # the maze's count, which sets the goal. Only `model` reads it
    total_reward: Tensor
    step_size: Tensor
    meta_step_size: Tensor
    stream: Tensor  # which seed's random numbers a learner gets

    def __init__(self, args: Args, maze: TMaze) -> None:
        super().__init__()
        self.args, self.maze = args, maze
        step_size, meta_step_size, stream = zip(
            *product(args.step_size, args.meta_step_size, range(args.num_seeds)), strict=True
        )
        count, weights = len(stream), torch.ones(maze.cells)
        if args.agent == "domain-specific":
            weights[: args.stem_length] = args.stem_weight
        buffers = {
            "values": torch.zeros(count, maze.cells + 2, ACTIONS),
            "logits": weights.log().repeat(count, 1),
            "moments": torch.zeros(2, count, maze.cells),
            "steps": torch.zeros((), dtype=torch.float64),
            "cell": torch.full((count, 1, 1), START),
            "episodes": torch.zeros(count, 1, 1, dtype=torch.int64),
            "total_reward": torch.zeros(count, dtype=torch.int64),
            "step_size": torch.tensor(step_size)[:, None, None],
            "meta_step_size": torch.tensor(meta_step_size)[:, None],
            "stream": torch.tensor(stream),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def model(self, cells: Tensor, slips: Tensor) -> Outcomes:
        """m: the true maze as it is now, since the paper's agents have a perfect model. `cells` is [learner, n, 1]."""
        next_cell, rewarded = self.maze.move(cells, torch.arange(ACTIONS, device=cells.device), slips, self.episodes)
        return Outcomes(cells.expand_as(next_cell), next_cell, rewarded.to(self.values.dtype))

    def plan(self, values: Tensor, priorities: Tensor, noise: Noise) -> Tensor:
        outcomes = self.model(draw_cells(priorities, noise.cell), noise.slip)
        return learn(values, outcomes, noise, self.step_size, self.args.discount)

    def forward(self, uniforms: Tensor, slips: Tensor, sweep_slips: Tensor) -> None:
        """One real step of Algorithm 1, given the random numbers that `draw_noise` made for it."""
        args, uniforms = self.args, uniforms[self.stream]
        fields = uniforms[..., :1], uniforms[..., 1:2] < args.policy_epsilon, 1 - uniforms[..., 2:], slips[self.stream]
        acting, planning, bootstrap = map(Noise, *(each.split(transitions_per_step(args), 1) for each in fields))

        real = self.model(self.cell, acting.slip)  # line 3
        action = choose(self.values.gather(1, real.cell), acting.explore, acting.ranks)
        self.steps += 1
        if args.agent == "q-learning":
            self.values.copy_(learn(self.values, real, acting, self.step_size, args.discount, action))
        else:
            priorities = self.logits.softmax(-1)  # d(·; η)
            self.values.copy_(self.plan(self.values, priorities, planning))  # lines 5 to 8

        if args.agent == "ap":
            changes = self.changes(sweep_slips[self.stream])
            target = self.plan(expected_update(self.values, priorities, changes), priorities, bootstrap)  # Algorithm 3
            target = learn(target, real, acting, self.step_size, args.discount, action)  # θ̂, lines 10 and 11
            gradient = torch.func.grad(meta_loss)(self.logits, self.values, changes, target)  # line 12
            direction, moments = adam(self.moments, gradient, self.steps)  # line 13
            self.moments.copy_(moments)
            self.logits -= self.meta_step_size * direction.add(self.logits, alpha=args.logit_decay)

        next_cell = real.next_cell.gather(2, action)
        ended = next_cell >= self.maze.cells
        self.total_reward += real.reward.gather(2, action).flatten() > 0
        self.episodes += ended
        self.cell.copy_(next_cell.masked_fill(ended, START))

    def changes(self, slips: Tensor) -> Tensor:
        """Algorithm 2, lines 2 to 5: α π(a|x) Δ(x, a), from one model sample of every cell and action."""
        current, every_cell = self.values[:, :-2], torch.arange(self.maze.cells, device=slips.device)[:, None]
        _, next_cell, reward = self.model(every_cell, slips)
        current_values, next_cell, reward = (each.view(len(current), -1, 1) for each in (current, next_cell, reward))
        errors = td_errors(self.values, current_values, next_cell, reward, self.args.discount)
        return self.step_size * policy(current, self.args.policy_epsilon) * errors.view_as(current)


def transitions_per_step(args: Args) -> list[int]:
    """In acting, in planning and in the bootstrapped target."""
    return [1, args.planning_steps * (args.agent != "q-learning"), args.target_steps * (args.agent == "ap")]


def draw_noise(streams: list[np.random.Generator], steps: int, args: Args, maze: TMaze) -> list[np.ndarray]:
    """The arguments of `Learners.forward` for some steps, each [step, seed, transition or cell, ...]."""
    sampled, swept = sum(transitions_per_step(args)), maze.cells if args.agent == "ap" else 0
    choices = sampled * (2 + ACTIONS)  # a cell, whether to explore, and a rank for each action
    size = choices + sampled + swept * ACTIONS
    numbers = np.stack([stream.random((steps, size), np.float32) for stream in streams], 1)
    uniforms, slips, sweep = np.split(numbers, [choices, choices + sampled], -1)
    lead = steps, len(streams)
    uniforms, sweep = uniforms.reshape(*lead, sampled, -1), sweep.reshape(*lead, swept, ACTIONS)
    return [uniforms.copy(), maze.slips(slips[..., None]), maze.slips(sweep)]


class Agent:
    def __init__(self, args: Args, maze: TMaze, device: torch.device) -> None:
        self.args, self.device, self.learners = args, device, Learners(args, maze).to(device)
        self.streams = [np.random.default_rng(args.seed + index) for index in range(args.num_seeds)]
        self._step = (
            torch.compile(self.learners, mode="reduce-overhead", fullgraph=True) if args.compile else self.learners
        )

    @torch.inference_mode()  # torch.func.grad still takes its gradient
    def take_steps(self, count: int) -> None:
        drawn = draw_noise(self.streams, count, self.args, self.learners.maze)
        for noise in zip(*(torch.from_numpy(each).to(self.device) for each in drawn), strict=True):
            self._step(*noise)


def train(args: Args, experiment: TMazeExperiment) -> None:
    """Between two turns of its loop, the experiment saves or stops."""
    agent = experiment.begin(Agent)  # Alg. 1, line 1
    for count in experiment.steps(STEPS_AT_ONCE):  # line 2
        agent.take_steps(count)  # lines 3 to 13 are `Learners.forward`
        experiment.log(agent.learners.total_reward, agent.learners.logits.softmax(-1))


if __name__ == "__main__":
    TMazeExperiment.launch(train, Args)
