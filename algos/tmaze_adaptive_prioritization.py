"""Adaptive Prioritization (AP) and its three baselines, in a T-maze whose goal keeps swapping sides.

A Dyna agent must choose which states to plan from. AP (Burega et al., "Learning to Prioritize Planning Updates in
Model-based Reinforcement Learning") learns that distribution: it shifts probability towards the states whose updates
bring the values nearest to where more planning would have taken them.

    python algos/tmaze_adaptive_prioritization.py --agent ap

Every combination of a step size, a meta step size and a seed is one *learner*. They all run as one batch, and each
gets the result that it would get alone.

The paper states neither the maze nor the discount: ours were fitted to its tables. docs/tmaze.md has the other gaps.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import envs
from envs.console import Progress, require_memory, say
from envs.errors import short_errors
from envs.flags import Count, Few, Fraction, Natural, NonNegative, Parallel, Positive, parse
from envs.run import CHECKPOINT, wandb_group
from envs.tmaze import MOVES, RECORD, START, TMaze


@dataclass
class Args:
    """Adaptive Prioritization in the T-maze."""

    agent: Literal["ap", "uniform", "domain-specific", "q-learning"] = "ap"  # how planning states are chosen, if at all
    total_steps: Count = 100_000  # real steps of each learner
    seed: Natural = 1  # the first seed
    num_seeds: Parallel = 30  # how many seeds, counting up from it
    run_dir: Path | None = None  # by default a new folder in runs/; a run already there is resumed or reported
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Few = 1  # CPU threads, 0 for all; such small tables gain nothing from a second
    compile: bool = False  # use torch.compile, with CUDA graphs on a GPU
    track: bool = False  # log to wandb; set WANDB_MODE=offline to do so without an account
    wandb_project_name: str = "adaptive-mbrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints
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


def check(args: Args) -> None:
    """Fill in the step size, and refuse flags that make sense alone but not together."""
    args.step_size = args.step_size or [1.0 if args.agent == "q-learning" and args.env_epsilon <= 0.1 else 0.1]
    if not args.meta_step_size or (len(args.meta_step_size) > 1 and args.agent != "ap"):
        raise envs.UserError("--meta-step-size takes one value, or with --agent ap several")
    if any(len(set(sizes)) < len(sizes) for sizes in (args.step_size, args.meta_step_size)):
        raise envs.UserError("--step-size or --meta-step-size has the same value twice")
    if max(args.meta_step_size) * args.logit_decay > 1:
        raise envs.UserError("--meta-step-size times --logit-decay must be at most 1")
    if args.planning_steps == 0 and args.agent != "q-learning":
        raise envs.UserError(f"--planning-steps must be at least 1: --agent {args.agent} learns only by planning")
    if not 0 < args.discount < 1:
        raise envs.UserError("--discount must be above 0 and below 1")
    if args.total_steps < 4:
        raise envs.UserError("--total-steps must be at least 4")


# ---------------------------------------------------------------------------------------------------------- Learning
# Values (θ) are [learner, cell, action]. The last two cells are terminal, and their values stay 0.

ACTIONS = len(MOVES)


class Outcomes(NamedTuple):
    """What each action would do in some cells. Each field is [learner, n, action]."""

    cell: Tensor
    reached: Tensor
    reward: Tensor


class Luck(NamedTuple):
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


def td_errors(values: Tensor, current: Tensor, reached: Tensor, reward: Tensor, discount: float) -> Tensor:
    """Q-learning's error in the `current` values. All but `values` are [learner, n, 1]."""
    best = values.gather(1, reached.expand(-1, -1, ACTIONS)).amax(-1, keepdim=True)
    return (reward - current).add(best, alpha=discount)


def learn(
    values: Tensor, outcomes: Outcomes, luck: Luck, step_size: Tensor, discount: float, taken: Tensor | None = None
) -> Tensor:
    """Alg. 1, lines 5 to 8: one update after another, of an ε-greedy action or of the one that was `taken`."""
    for cell, reached, reward, explore, ranks in zip(
        *(each.split(1, 1) for each in (*outcomes, luck.explore, luck.ranks)), strict=True
    ):
        row = values.gather(1, cell)
        action = choose(row, explore, ranks) if taken is None else taken
        error = td_errors(values, row.gather(2, action), reached.gather(2, action), reward.gather(2, action), discount)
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
        reached, paid = self.maze.move(cells, torch.arange(ACTIONS, device=cells.device), slips, self.episodes)
        return Outcomes(cells.expand_as(reached), reached, paid.to(self.values.dtype))

    def plan(self, values: Tensor, priorities: Tensor, luck: Luck) -> Tensor:
        outcomes = self.model(draw_cells(priorities, luck.cell), luck.slip)
        return learn(values, outcomes, luck, self.step_size, self.args.discount)

    def forward(self, uniforms: Tensor, slips: Tensor, sweep_slips: Tensor) -> None:
        """One real step of Algorithm 1, given the random numbers that `draw_luck` made for it."""
        args, uniforms = self.args, uniforms[self.stream]
        fields = uniforms[..., :1], uniforms[..., 1:2] < args.policy_epsilon, 1 - uniforms[..., 2:], slips[self.stream]
        acting, planning, bootstrap = map(Luck, *(each.split(transitions_per_step(args), 1) for each in fields))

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

        reached = real.reached.gather(2, action)
        ended = reached >= self.maze.cells
        self.total_reward += real.reward.gather(2, action).flatten() > 0
        self.episodes += ended
        self.cell.copy_(reached.masked_fill(ended, START))

    def changes(self, slips: Tensor) -> Tensor:
        """Algorithm 2, lines 2 to 5: α π(a|x) Δ(x, a), from one model sample of every cell and action."""
        current, every_cell = self.values[:, :-2], torch.arange(self.maze.cells, device=slips.device)[:, None]
        _, reached, reward = self.model(every_cell, slips)
        current_values, reached, reward = (each.view(len(current), -1, 1) for each in (current, reached, reward))
        errors = td_errors(self.values, current_values, reached, reward, self.args.discount)
        return self.step_size * policy(current, self.args.policy_epsilon) * errors.view_as(current)


def transitions_per_step(args: Args) -> list[int]:
    """In acting, in planning and in the bootstrapped target."""
    return [1, args.planning_steps * (args.agent != "q-learning"), args.target_steps * (args.agent == "ap")]


def draw_luck(streams: list[np.random.Generator], steps: int, args: Args, maze: TMaze) -> list[np.ndarray]:
    """The arguments of `Learners.forward` for some steps, each [step, seed, transition or cell, ...]."""
    sampled, swept = sum(transitions_per_step(args)), maze.cells if args.agent == "ap" else 0
    choices = sampled * (2 + ACTIONS)  # a cell, whether to explore, and a rank for each action
    size = choices + sampled + swept * ACTIONS
    numbers = np.stack([stream.random((steps, size), np.float32) for stream in streams], 1)
    uniforms, slips, sweep = np.split(numbers, [choices, choices + sampled], -1)
    lead = steps, len(streams)
    uniforms, sweep = uniforms.reshape(*lead, sampled, -1), sweep.reshape(*lead, swept, ACTIONS)
    return [uniforms.copy(), maze.slips(slips[..., None]), maze.slips(sweep)]


# ---------------------------------------------------------------------------------------------------------- Training

STEPS_AT_ONCE = 50  # random numbers are drawn for this many


@torch.inference_mode()  # torch.func.grad still takes its gradient
def take_steps(take_step: Callable, drawn: list[np.ndarray], device: torch.device) -> None:
    for luck in zip(*(torch.from_numpy(each).to(device) for each in drawn), strict=True):  # Alg. 1, line 2
        take_step(*luck)


def pick_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {"auto": "cuda:0" if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if name not in ["cpu", *gpus]:
        found = ", ".join(gpus) or "no CUDA GPU"
        raise envs.UserError(f"--device {name} is not available: torch finds {found}. Use auto, cpu, cuda or cuda:N")
    return torch.device(name)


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
        yield tracker.log
        tracker.summary.update(run.summary or {})
    finally:
        tracker.finish(exit_code=0 if run.summary else 1)


def summarise(args: Args, totals: np.ndarray, ceiling: float) -> dict[str, Any]:
    """The pair of step sizes with the best mean, then every pair. `totals` is [pair, seed]."""
    grid = [
        {"step_size": step_size, "meta_step_size": meta_step_size, "total_reward": rewards.tolist()}
        for (step_size, meta_step_size), rewards in zip(
            product(args.step_size, args.meta_step_size), totals, strict=True
        )
    ]
    return {**grid[totals.mean(1).argmax()], "ceiling": ceiling, "grid": grid}


def report(run: envs.Run) -> None:
    summary = run.summary or {}
    say(f"results in {run.folder}")
    for pair in sorted(summary["grid"], key=lambda pair: np.mean(pair["total_reward"])):
        meta = f", meta step size {pair['meta_step_size']:g}" * (run.settings["agent"] == "ap")
        totals = pair["total_reward"]
        mean = f"{np.mean(totals):.0f} of {summary['ceiling']:.0f}"
        say(f"step size {pair['step_size']:g}{meta}: total reward {mean} (seeds from {min(totals)} to {max(totals)})")


def train(args: Args, run: envs.Run, maze: TMaze, device: torch.device) -> None:
    learners = Learners(args, maze).to(device)
    mode = "reduce-overhead" if device.type == "cuda" else None
    take_step = torch.compile(learners, mode=mode, fullgraph=True) if args.compile else learners
    streams = [np.random.default_rng(args.seed + index) for index in range(args.num_seeds)]
    history: dict[str, list] = {"steps": [], "total_reward": [], "priorities": []}

    def save() -> None:
        states = [stream.bit_generator.state for stream in streams]
        checkpoint = {"agent": learners.state_dict(), "streams": states, "history": history, "run": run.state_dict()}
        with run.replacing(CHECKPOINT) as file:
            torch.save(checkpoint, file)

    if run.has_begun:
        with run.archive(CHECKPOINT) as file:
            checkpoint = torch.load(file, "cpu", weights_only=True)
            learners.load_state_dict(checkpoint["agent"])
            for stream, state in zip(streams, checkpoint["streams"], strict=True):
                stream.bit_generator.state = state
            history = checkpoint["history"]
        run.load_state_dict(checkpoint["run"])
        say(f"resuming at step {int(learners.steps):,}")
    else:
        save()

    def by_pair(values: Tensor) -> Tensor:
        """[learner, ...] → [pair of step sizes, seed, ...]"""
        return values.unflatten(0, (-1, args.num_seeds)).to("cpu", copy=True)

    pairs = list(product(args.step_size, args.meta_step_size))
    names = ["charts/reward_per_step" + f"/{size:g},{meta:g}" * (len(pairs) > 1) for size, meta in pairs]
    step, quarters = int(learners.steps), [args.total_steps * part // 4 for part in (1, 2, 3, 4)]
    with tracking(args, run) as track, Progress(step, args.total_steps) as progress:
        while step < args.total_steps:
            to_quarter = min(quarter for quarter in quarters if quarter > step) - step
            count = min(STEPS_AT_ONCE, to_quarter, args.log_every - step % args.log_every)
            take_steps(take_step, draw_luck(streams, count, args, maze), device)
            step += count
            run.lap(f"{count} steps")

            if step in quarters:
                history["priorities"].append(by_pair(learners.logits.softmax(-1)))
            if step % args.log_every == 0 or step == args.total_steps:
                totals = by_pair(learners.total_reward)
                then, before = (history["steps"][-1], history["total_reward"][-1]) if history["steps"] else (0, 0)
                rates = (totals - before).double().mean(1) / (step - then)
                history["steps"].append(step)
                history["total_reward"].append(totals)
                speed = {"charts/SPS": step * totals.numel() / run.wall_seconds}
                track(run.log(step, dict(zip(names, rates.tolist(), strict=True)) | speed))

            progress.show(step, f"step {step:,}")
            if progress.stop_signal:
                save()
                progress.exit_stopped(run.folder)
            if run.seconds_since_checkpoint >= args.checkpoint_seconds:
                save()

        save()
        record = {name: np.array(rows) for name, rows in history.items()}
        run.save_arrays(RECORD, record)
        ceiling = args.total_steps * maze.ceiling(args.policy_epsilon, args.discount)
        run.finish(summarise(args, record["total_reward"][-1], ceiling))


def main(args: Args) -> None:
    check(args)
    run = envs.Run(Path(__file__).stem, asdict(args))
    if run.summary:
        return report(run)
    device = pick_device(args.device)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    rules = args.stem_length, args.arm_length, args.swap_period, args.env_epsilon
    maze = TMaze(*rules, convert=lambda table: torch.tensor(table, device=device))
    count = len(args.step_size) * len(args.meta_step_size) * args.num_seeds
    transitions = sum(transitions_per_step(args)) + maze.cells
    require_memory(
        {
            "curves": args.total_steps / args.log_every * (24 * count + 2000),
            "tables and libraries": 0.4e9 + 100 * transitions * (STEPS_AT_ONCE * args.num_seeds + 3 * count),
        }
    )
    if args.track:
        require_wandb_account()
    with run:
        seeds = f"seeds {args.seed} to {args.seed + args.num_seeds - 1}"
        say(f"{args.agent} in the T-maze, {seeds}, {device}: {run.folder}")
        train(args, run, maze, device)
    report(run)


if __name__ == "__main__":
    with short_errors(torch.OutOfMemoryError):
        main(parse(Args, {}))
