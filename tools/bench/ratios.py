"""Our code beside plain baselines, taking turns in one process on one CPU thread."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import torch

import envs
from algos import dyna_q_reg
from algos import tmaze_adaptive_prioritization as tmaze
from envs.domains.reacher.render import working_backend
from envs.domains.tmaze import TMaze
from envs.experiment.flags import parse
from envs.experiment.loca import Context, Experiment
from tools.bench import plain_dyna_q, plain_tmaze

Turn = Callable[[], object]
Row = tuple[str, float, float]  # what is timed, and the seconds that the baseline and ours take


def side_by_side(turns: list[Turn], seconds: float, rounds: int = 5) -> list[float]:
    """Each function's time per call: the median over rounds in which they alternate, after one round of warming up."""

    def mean_time(turn: Turn) -> float:
        start = time.perf_counter()
        for calls in itertools.count(1):
            turn()
            if (spent := time.perf_counter() - start) >= seconds:
                return spent / calls
        raise AssertionError

    _, *times = ([mean_time(turn) for turn in turns] for _ in range(1 + rounds))
    return [statistics.median(each) for each in zip(*times, strict=True)]


def dyna_q_steps(env: str, random_steps: int, compile: bool) -> Iterator[dyna_q_reg.Agent]:
    """Each item is one step of REG with the paper's settings, with its model learning and planning."""
    flags = ["--env", env, "--preset", "paper", "--threads", "1", "--device", "cpu", *["--compile"] * compile]
    args = parse(dyna_q_reg.Args, dyna_q_reg.PRESETS, flags)
    with ExitStack() as cleanup:
        experiment = Experiment(args, envs.Run("dyna_q_reg", {}), cleanup)  # never begun, so it writes nothing
        context = Context(experiment.observations.shape[1:], 3, experiment.device, 10**6, np.random.default_rng(0))
        agent = dyna_q_reg.Agent(args, context)
        while agent.replay.size < random_steps:
            agent.store(experiment.step(agent.random_actions()))
        agent.codec.calibrate(agent.replay.rows[: agent.replay.size])
        while True:
            if len(agent.store(experiment.step(agent.epsilon_greedy(experiment.observations)))):
                agent.learn_model(), agent.plan()
                yield agent


def dyna_q(seconds: float, compile: bool) -> Iterator[Row]:
    random_steps = 3000
    for name, env, compiles in [("MountainCar", "mountaincar-loca", compile), ("MiniGrid", "minigrid-loca", False)]:
        loops: list[Iterator] = [plain_dyna_q.training_steps(envs.Schedule(envs.Task(env), 10**9, 0), random_steps)]
        loops += [dyna_q_steps(env, random_steps, each) for each in sorted({False, compiles})]
        plain, *ours = side_by_side([loop.__next__ for loop in loops], seconds * (1 + 3 * (env == "minigrid-loca")))
        for flag, each in zip(["", ", compiled"], ours, strict=False):
            yield f"A step of Dyna-Q on {name}{flag}", plain, each


def reacher(seconds: float) -> Iterator[Row]:
    os.environ["MUJOCO_GL"] = working_backend()
    from dm_control import suite  # it loads OpenGL

    theirs, rng = suite.load("reacher", "easy"), np.random.default_rng(0)

    def plain() -> None:
        theirs.step(rng.uniform(-1, 1, 2))
        theirs.physics.render(64, 64, camera_id=0)

    with closing(gym.make("ReacherLoCA-v0")) as one, closing(gym.make_vec("ReacherLoCA-v0", 16)) as many:
        one.reset(seed=0), many.reset(seed=0)
        turns: list[Turn] = [lambda: one.step(rng.uniform(-1, 1, 2)), lambda: many.step(rng.uniform(-1, 1, (16, 2)))]
        baseline, alone, together = side_by_side([plain, *turns], seconds)
    theirs.physics.free()
    yield "A Reacher step with its frame", baseline, alone
    yield "The same, for each of 16 arms in a batch", baseline, together / 16


def prioritization(seconds: float, compile: bool) -> Iterator[Row]:
    steps, args, maze = tmaze.STEPS_AT_ONCE, tmaze.Args(step_size=[0.1]), TMaze(convert=torch.tensor)
    turns: list[Turn] = [lambda: plain_tmaze.adaptive_prioritization(10 * steps, 0)]
    for compiles in sorted({False, compile}):
        turns.append(partial(tmaze.Agent(replace(args, compile=compiles), maze, torch.device("cpu")).take_steps, steps))
    plain, *batches = side_by_side(turns, seconds)
    for flag, each in zip(["", ", compiled"], batches, strict=False):
        yield (
            f"A step of AP, for each of {args.num_seeds} seeds{flag}",
            plain / 10 / steps,
            each / steps / args.num_seeds,
        )


def ratios(seconds: float, compile: bool) -> Iterator[Row]:
    torch.set_num_threads(1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the scripts do; the baselines gain from it too
    yield from dyna_q(seconds, compile)
    yield from prioritization(seconds, compile)
    yield from reacher(seconds)
