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
from envs.run import CHECKPOINT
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
    priority_floor: Fraction = 0.0  # ap: share of the priority that stays uniform; the paper has none


def check(args: Args) -> None:
    """Fill in the step size, and refuse flags that make sense alone but not together."""
    args.step_size = args.step_size or [1.0 if args.agent == "q-learning" and args.env_epsilon <= 0.1 else 0.1]
    if not args.meta_step_size or (len(args.meta_step_size) > 1 and args.agent != "ap"):
        raise envs.UserError("--meta-step-size takes one value, or with --agent ap several")
    if args.planning_steps == 0 and args.agent != "q-learning":
        raise envs.UserError(f"--planning-steps must be at least 1: --agent {args.agent} learns only by planning")
    if not 0 < args.discount < 1:
        raise envs.UserError("--discount must be above 0 and below 1")
    if args.total_steps < 4:
        raise envs.UserError("--total-steps must be at least 4")


# ---------------------------------------------------------------------------------------------------------- Learning
# Values (θ) are [learner, cell, action]. The last two cells are terminal, and their values stay 0.

ACTIONS = len(MOVES)


class Step(NamedTuple):
    """Transitions, real or from the model. Each field is [learner, n]."""

    cell: Tensor
    action: Tensor
    reached: Tensor
    reward: Tensor


class Luck(NamedTuple):
    """The random numbers behind n transitions. Each field is [learner, n]."""

    cell: Tensor  # uniform
    action: Tensor  # uniform
    slip: Tensor  # as TMaze.slips gives them


Model = Callable[[Tensor, Tensor, Tensor], Step]  # m: cells, actions and slips give transitions


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the distributions, [..., outcome], at the uniform numbers, [...]."""
    return (probabilities.cumsum(-1)[..., :-1] <= uniforms[..., None]).sum(-1)


def policy(action_values: Tensor, epsilon: float) -> Tensor:
    """π: the ε-greedy probabilities, with ties shared."""
    best = action_values == action_values.amax(-1, keepdim=True)
    return best * ((1 - epsilon) / best.sum(-1, keepdim=True)) + epsilon / ACTIONS


def values_at(values: Tensor, cells: Tensor) -> Tensor:
    return values.gather(1, cells[..., None].expand(-1, -1, ACTIONS))


def td_errors(values: Tensor, step: Step, discount: float) -> Tensor:
    current = values.flatten(1).gather(1, step.action.add(step.cell, alpha=ACTIONS))
    return (step.reward - current).add(values_at(values, step.reached).amax(-1), alpha=discount)


def q_update(values: Tensor, step: Step, step_size: Tensor, discount: float) -> Tensor:
    """Alg. 1, line 8. In a table, the gradient of a value picks out its own entry."""
    change = step_size * td_errors(values, step, discount)
    return values.flatten(1).scatter_add(1, step.action.add(step.cell, alpha=ACTIONS), change).view_as(values)


def plan(values: Tensor, priorities: Tensor, model: Model, luck: Luck, step_size: Tensor, args: Args) -> Tensor:
    """Alg. 1, lines 5 to 8: one update after another, from cells drawn by priority."""
    cells = draw(priorities[:, None], luck.cell)
    for cell, uniform, slip in zip(
        *(each[..., None].unbind(1) for each in (cells, luck.action, luck.slip)), strict=True
    ):
        action = draw(policy(values_at(values, cell), args.policy_epsilon), uniform)
        values = q_update(values, model(cell, action, slip), step_size, args.discount)
    return values


def priorities_of(logits: Tensor, floor: float) -> Tensor:
    """d(·; η), [learner, cell]."""
    return (1 - floor) * logits.softmax(-1) + floor / logits.shape[-1]


def expected_update(values: Tensor, priorities: Tensor, changes: Tensor) -> Tensor:
    """Equation 2, and Algorithm 2's line 6. `changes` is α π(a|x) Δ(x, a), [learner, cell, action]."""
    return values + nn.functional.pad(priorities[..., None] * changes, (0, 0, 0, 2))


def meta_loss(logits: Tensor, values: Tensor, changes: Tensor, target: Tensor, floor: float) -> Tensor:
    """Equation 3. Learners share nothing, so the gradient of their sum is each one's own."""
    return (target.detach() - expected_update(values, priorities_of(logits, floor), changes)).square().sum()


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
            "cell": torch.full((count, 1), START),
            "episodes": torch.zeros(count, 1, dtype=torch.int64),
            "total_reward": torch.zeros(count, 1, dtype=torch.int64),
            "step_size": torch.tensor(step_size)[:, None],
            "meta_step_size": torch.tensor(meta_step_size)[:, None],
            "stream": torch.tensor(stream),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def priorities(self) -> Tensor:
        return priorities_of(self.logits, self.args.priority_floor if self.args.agent == "ap" else 0)

    def model(self, cells: Tensor, actions: Tensor, slips: Tensor) -> Step:
        """The true maze, as it is now. The paper gives its agents a perfect model."""
        reached, paid = self.maze.move(cells, actions, slips, self.episodes)
        return Step(cells, actions, reached, paid.to(self.values.dtype))

    def forward(self, uniforms: Tensor, slips: Tensor) -> None:
        """One real step of Algorithm 1, given the random numbers that `draw_luck` made for it."""
        args, sizes = self.args, transitions_per_step(self.args, self.maze)
        fields = *uniforms[self.stream].unbind(1), slips[self.stream]
        acting, planning, bootstrap = map(Luck, *(each[:, : sum(sizes[:3])].split(sizes[:3], 1) for each in fields))

        action = draw(policy(values_at(self.values, self.cell), args.policy_epsilon), acting.action)
        real = self.model(self.cell, action, acting.slip)  # line 3
        self.steps += 1
        if args.agent == "q-learning":
            self.values.copy_(q_update(self.values, real, self.step_size, args.discount))
        else:
            self.values.copy_(plan(self.values, self.priorities(), self.model, planning, self.step_size, args))
        if args.agent == "ap":
            gradient = self.meta_gradient(real, bootstrap, fields[2][:, sum(sizes[:3]) :])  # lines 10 to 12
            direction, moments = adam(self.moments, gradient, self.steps)  # line 13
            self.moments.copy_(moments)
            self.logits -= self.meta_step_size * direction

        ended = real.reached >= self.maze.cells
        self.total_reward += real.reward > 0
        self.episodes += ended
        self.cell.copy_(real.reached.masked_fill(ended, START))

    def meta_gradient(self, real: Step, bootstrap: Luck, slips: Tensor) -> Tensor:
        args, values, priorities = self.args, self.values, self.priorities()
        pairs = torch.arange(slips.shape[1], device=slips.device).expand_as(slips)  # Algorithm 2: every cell and action
        errors = td_errors(values, self.model(pairs // ACTIONS, pairs % ACTIONS, slips), args.discount)
        changes = policy(values[:, :-2], args.policy_epsilon) * (self.step_size * errors).unflatten(1, (-1, ACTIONS))

        target = expected_update(values, priorities, changes)  # Algorithm 3 starts from θ̄
        target = plan(target, priorities, self.model, bootstrap, self.step_size, args)
        target = q_update(target, real, self.step_size, args.discount)  # θ̂
        return torch.func.grad(meta_loss)(self.logits, values, changes, target, args.priority_floor)


def transitions_per_step(args: Args, maze: TMaze) -> list[int]:
    """In acting, in planning, in the bootstrapped target and in the expected update."""
    plans, meta_learns = args.agent != "q-learning", args.agent == "ap"
    return [1, plans * args.planning_steps, meta_learns * args.target_steps, meta_learns * maze.cells * ACTIONS]


def draw_luck(streams: list[np.random.Generator], steps: int, args: Args, maze: TMaze) -> tuple[np.ndarray, np.ndarray]:
    """Uniform numbers for cells and actions, [step, seed, 2, transition], and slips, [step, seed, transition]."""
    *sampled, swept = transitions_per_step(args, maze)
    numbers = np.stack([stream.random((steps, 3 * sum(sampled) + swept), np.float32) for stream in streams], 1)
    uniforms, rest = np.split(numbers, [2 * sum(sampled)], -1)
    return uniforms.reshape(steps, len(streams), 2, -1).copy(), maze.slips(rest)


# ---------------------------------------------------------------------------------------------------------- Training

STEPS_AT_ONCE = 50  # random numbers are drawn for this many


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
            group=f"{run.algo}/{args.agent}/{args.env_epsilon:g},{args.planning_steps}",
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
        with run.replacing(CHECKPOINT) as file:
            torch.save(
                {"agent": learners.state_dict(), "streams": states, "history": history, "run": run.state_dict()}, file
            )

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
            uniforms, slips = (torch.from_numpy(each).to(device) for each in draw_luck(streams, count, args, maze))
            for luck in zip(uniforms, slips, strict=True):  # Alg. 1, line 2
                take_step(*luck)
            step += count

            if step in quarters:
                history["priorities"].append(by_pair(learners.priorities()))
            if step % args.log_every == 0 or step == args.total_steps:
                totals = by_pair(learners.total_reward[:, 0])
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
        record: dict[str, Any] = {name: np.array(rows) for name, rows in history.items()}
        with run.replacing(RECORD) as file:
            np.savez_compressed(file, **record)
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
    count, transitions = (
        len(args.step_size) * len(args.meta_step_size) * args.num_seeds,
        sum(transitions_per_step(args, maze)),
    )
    require_memory(
        {
            "curves": args.total_steps / args.log_every * (24 * count + 2000),
            "tables and libraries": 0.4e9 + 40 * transitions * (STEPS_AT_ONCE * args.num_seeds + 3 * count),
        }
    )
    if args.track:
        require_wandb_account()
    with run:
        say(
            f"{args.agent} in the T-maze, seeds {args.seed} to {args.seed + args.num_seeds - 1}, {device}: {run.folder}"
        )
        train(args, run, maze, device)
    report(run)


if __name__ == "__main__":
    with short_errors(torch.OutOfMemoryError):
        main(parse(Args, {}))
