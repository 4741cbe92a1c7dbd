"""An agent's run through the phases of LoCA: its environment, its evaluations and its verdict."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from envs.errors import UserError, require_finite
from envs.experiment import checkpoint
from envs.experiment.base import BaseExperiment
from envs.experiment.console import log_evaluation, say
from envs.experiment.evaluation import Evaluation, Evaluator, Policy
from envs.experiment.flags import LoCAArgs
from envs.experiment.parent import Parent
from envs.experiment.run import CHECKPOINT, FIRST_PHASE, Run
from envs.schedule import Schedule

Agent = TypeVar("Agent")
Losses = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Context:
    """All that an agent is told before it acts."""

    observation_shape: tuple[int, ...]  # of a vector, or [channel, side, side] for frames of bytes
    action_size: int  # the number of discrete actions, or of a continuous one's components
    device: torch.device
    capacity: int  # a bound on the number of observations in the run
    rng: np.random.Generator
    zeros: Callable[..., Any] = np.zeros  # makes a replay's arrays, which checkpoints then write bit by bit


class Transitions(NamedTuple):
    """One step of each parallel environment. Every field is [env, ...].

    The step after an episode's last only starts the next. It is no transition, and its action and reward are 0.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray  # under action repeat, Reacher's is that of the last step, and Gymnasium's the mean
    next_observations: np.ndarray
    terminated: np.ndarray  # false at a time limit
    episode_start: np.ndarray  # whether the next observation is an episode's first


def shrink(frames: np.ndarray, size: int, channels: int) -> np.ndarray:
    """[env, height, width, 3] → [env, channel, size, size], by averaging."""
    height, width = frames.shape[1:3]
    column = Image.fromarray(frames.reshape(-1, width, 3)).convert("L" if channels == 1 else "RGB")
    if height % size or width % size:
        column = column.resize((size, len(frames) * size), Image.Resampling.BOX)
    else:  # several times faster
        column = column.reduce((width // size, height // size))
    return np.asarray(column).reshape(len(frames), size, size, channels).transpose(0, 3, 1, 2).copy()


class Experiment(BaseExperiment):
    """What a LoCA script's `train` is given. docs/extending.md shows how it is used."""

    args: LoCAArgs

    def __init__(self, args: LoCAArgs, run: Run, cleanup: ExitStack) -> None:
        super().__init__(args, run, cleanup)
        torch.set_float32_matmul_precision(args.matmul_precision)
        with closing(replace(args.task, options={} if args.task.is_loca else {"blind": True}).make(1)) as env:
            kind = "discrete" if hasattr(env.single_action_space, "n") else "continuous"
        if (needed := getattr(args, "ACTIONS", kind)) != kind:
            raise UserError(f"{run.algo}.py needs {needed} actions, but {args.env} has {env.single_action_space}")
        self.schedule = Schedule(args.task, args.phase1_steps, args.phase2_steps, args.num_envs)
        cleanup.enter_context(closing(self.schedule))
        if self.schedule.phases == 1 and (args.from_run or args.phase2_steps > run.saved_settings["phase2_steps"]):
            raise UserError("this run has only one phase: to carry it on, give its --run-dir more --phase1-steps")
        self.evaluator = Evaluator(
            self.schedule, args.seed, args.eval_every, args.eval_episodes, args.final_episodes, args.first_eval
        )
        self.observations = self.observed(self.schedule.reset(seed=args.seed)[0])
        self.taken = 0  # steps in the latest call of `step`
        self.losses: Mapping[str, Any] = {}
        self.record = {"stepped": False, "losses": {}, "summary": {}, "pretraining": 0.0}
        self.record |= {"updates": 0, "clusters": {}, "evidence": 0}  # the last is the highest that there has been
        cleanup.enter_context(register_optimizer_step_post_hook(self.count_update))

    def begin(self, build: Callable[[Any, Context], Agent]) -> Agent:
        """Make the agent, `build(args, context)`, and resume or evaluate it if the flags say so."""
        args, space = self.args, self.schedule.single_action_space
        actions, capacity = int(getattr(space, "n", 0) or math.prod(space.shape or ())), self.schedule.max_observations
        rng = np.random.default_rng([args.seed, 0, 1])  # a stream apart from the environment's
        context = Context(self.observations.shape[1:], actions, self.device, capacity * args.num_envs, rng, self.zeros)
        parent = None
        if not args.evaluate:
            setup = args.setup if self.schedule.env.changes else "one phase"
            title = f"{self.run.algo} on {args.env}, {setup}, {args.preset}, seed {args.seed}"
            if args.from_run and not (self.run.folder / CHECKPOINT).exists():
                parent = Parent(args.from_run.expanduser(), self.run)
            self.open(title, self.memory_needs(build, context))
            if parent:
                parent.hand_over()
        elif not self.run.has_begun:
            raise UserError("--evaluate needs a --run-dir that holds a checkpoint")
        torch.manual_seed(args.seed)
        self.agent = agent = build(args, replace(context, capacity=0) if args.evaluate else context)
        if args.evaluate:
            self.load(replay=False)
            evaluation = self.evaluation(lambda policy: self.evaluator.measure(policy, args.final_episodes))
            say(f"step {self.schedule.global_step:,}, phase {self.schedule.phase}: {evaluation}")
            if args.capture_video:
                say(f"video: {self.run.save_video('evaluation', evaluation.video)}")
        else:
            self.start(agent)
            if not self.schedule.phase_ends:  # the first phase may have been lengthened
                (self.run.folder / FIRST_PHASE).unlink(missing_ok=True)
            self.observations, self.losses = self.observed(self.schedule.env.observe()), self.record["losses"]
        return agent

    # --------------------------------------------------------------------------------------------------------- Acting

    @property
    def going(self) -> bool:
        return not (self.schedule.finished or self.args.evaluate)

    def steps(self, name: str, count: float = math.inf) -> Iterator[int]:
        """A loop with one `step` in each turn, until `count` steps have been taken in it or the run is over."""
        return self.turns(name, count, lambda: self.taken)

    def step(self, actions: np.ndarray) -> Transitions:
        """Act in every environment. The run's first call only starts their episodes."""
        before, observations, nobody = self.schedule.global_step, self.observations, np.zeros(len(actions), bool)
        if self.record["stepped"]:
            starts = self.schedule.env.ended.copy()
            frames, _, terminated, _, info = self.schedule.step(require_finite(actions))
            self.observations, rewards = self.observed(frames), info["last_reward"]
        else:
            starts, terminated, rewards = ~nobody, nobody, np.zeros(len(actions))
        self.record["stepped"], self.taken = True, self.schedule.global_step - before
        actions = (actions.T * ~starts).T
        return Transitions(observations, actions, rewards.astype(np.float32), self.observations, terminated, starts)

    def every(self, steps: int) -> Iterator[None]:
        """A turn for each multiple of `steps` that the latest `step` has passed."""
        now = self.schedule.global_step
        for _ in range(now // steps - (now - self.taken) // steps):
            self.switch_to("update")
            yield

    def observed(self, observations: np.ndarray) -> np.ndarray:
        """Vectors of floats, or frames of bytes. A one-hot vector becomes a frame with one pixel in each channel."""
        if observations.ndim == 4:
            return shrink(observations, self.args.frame_size, self.args.channels)
        return 255 * observations[..., None, None] if observations.dtype == np.uint8 else observations

    # ------------------------------------------------------------------------------------------------------ Recording

    def log(self, losses: Losses) -> None:
        """An update's losses. The latest go into each row of metrics."""
        self.losses = {name: loss.detach() for name, loss in losses.items()}

    def count_update(self, *_: object) -> None:
        """torch calls it after every step of any optimiser."""
        self.record["updates"] += 1

    def log_partial_models(self, rewards: Iterable[float]) -> None:
        """What discovery has found: the usual reward of each partial model."""
        rewards = [float(reward) for reward in rewards]
        self.record["clusters"] |= {f"reward_{k}": reward for k, reward in enumerate(rewards)}
        self.record["summary"] = {"alarm_steps": []} | self.record["summary"] | {"partial_models": len(rewards)}
        if len(rewards) == 1:
            say("exploration found no regions with a steady reward of their own: carrying on with one model")
        else:
            say(f"{len(rewards)} partial models, with rewards {', '.join(f'{reward:z.3g}' for reward in rewards)}")

    def log_evidence(self, evidence: np.ndarray, lists: Iterable[Sized]) -> None:
        """Of each partial model. A row of metrics gets its highest evidence since the last row, and its size."""
        clusters = self.record["clusters"]
        for k, now, members in zip(
            range(self.record["summary"]["partial_models"]), evidence.tolist(), lists, strict=False
        ):
            clusters[f"evidence_{k}"], clusters[f"size_{k}"] = (
                max(now, clusters.get(f"evidence_{k}", now)),
                len(members),
            )
            self.record["evidence"] = max(self.record["evidence"], now)

    def log_alarm(self, changed: int | None) -> None:
        """The partial model that has been cleared, or None for a suspicion that was not confirmed."""
        step = self.schedule.global_step
        if changed is None:
            say(f"step {step:,}: no alarm, since the random steps did not confirm a change")
        else:
            self.record["summary"].setdefault("alarm_steps", []).append(step)
            say(f"step {step:,}: alarm, partial model {changed} has changed")

    def require_finite(self) -> None:
        super().require_finite()
        self.record["losses"] = {name: require_finite(torch.as_tensor(x)).item() for name, x in self.losses.items()}

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Random numbers of its own, so that looking at the agent does not change its training."""
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(self.args.seed)
            yield

    def evaluation(self, evaluate: Callable[[Policy], Evaluation]) -> Evaluation:
        with self.undisturbed():
            policy = cache(self.agent.evaluation_policy)  # made on the first call, which tells how many episodes run
            return evaluate(lambda seen: require_finite(policy(len(seen))(self.observed(seen))))

    def predict_rewards(self, observations: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        with self.undisturbed():
            rewards, owners = self.agent.predict_rewards(self.observed(observations), actions)
        return rewards.cpu().numpy(), None if owners is None else owners.cpu().numpy()

    def measure(self) -> None:
        if self.evaluator.due and (self.losses or self.evaluator.phase_ended):  # not before the first update
            self.switch_to("evaluation")
            self.require_finite()
            if self.schedule.phase == 1:  # a part of the agent that has had no update can pass only by luck
                parts = ([*checkpoint.held(part, Optimizer)] for part in checkpoint.attributes(self.agent).values())
                self.record["untrained"] = any(part and not any(each.state for each in part) for part in parts)
            expect = self.predict_rewards if hasattr(self.agent, "predict_rewards") else None
            evaluation = self.evaluation(lambda policy: self.evaluator.record(policy, self.record["updates"], expect))
            logged = {f"{kind}/{name}": x for kind in ("losses", "clusters") for name, x in self.record[kind].items()}
            self.track(log_evaluation(self.run, self.evaluator, evaluation, logged, expect))
            self.record["clusters"] = {name: x for name, x in self.record["clusters"].items() if "evidence" not in name}
        if self.schedule.phase_ends == [self.schedule.global_step] and not (self.run.folder / FIRST_PHASE).exists():
            self.save()
            self.run.copy(self.run.folder / CHECKPOINT, FIRST_PHASE)

    def parts(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "evaluator": self.evaluator}

    def summary(self) -> dict[str, Any]:
        summary = self.evaluator.summary() | self.record["summary"]
        return summary | ({"verdict": None} if self.record.get("untrained") else {})

    # ------------------------------------------------------------------------------------------------ Time and memory

    def repeat(self, name: str, count: int) -> Iterator[int]:
        for turn in super().repeat(name, count):
            if count > 1:  # not `once`
                self.record["pretraining"] = max(self.record["pretraining"], turn / count)
            yield turn

    def progress(self) -> tuple[float, int]:
        """With `quick`, the random steps take about a tenth of the time, and the updates after them up to half."""
        args, step = self.args, self.schedule.global_step
        random = min(1, step / args.random_steps)
        rest = max(0, step - args.random_steps) / (self.schedule.total_steps - args.random_steps)
        share = 0.5 * args.random_steps / args.phase1_steps
        return share * (0.2 * random + 0.8 * (1 if rest > 0.01 else self.record["pretraining"])) + (
            1 - share
        ) * rest, step

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> checkpoint.SavedArray:
        on_disk = self.args.replay_on_disk and not self.args.evaluate
        return checkpoint.SavedArray((self.run.zeros_on_disk if on_disk else np.zeros)(shape, dtype))

    def memory_needs(self, build: Callable[[Any, Context], Any], context: Context) -> dict[str, float]:
        """Bytes of main memory, roughly, from a copy of the agent that takes none."""
        sizes: list[int] = []

        def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
            sizes.append(math.prod(shape) * np.dtype(dtype).itemsize)
            return np.zeros((0, *shape[1:]), dtype)

        with torch.device("meta") as meta:
            agent = build(self.args, replace(context, device=meta, rng=np.random.default_rng(0), zeros=zeros))
        floats = 6 * sum(weight.numel() for weight in checkpoint.weights(agent)) + self.args.activations()
        replay = 32 * context.capacity + sum(sizes) * (not self.args.replay_on_disk)  # with its lists of indices
        return {"replay": replay, "networks and libraries": 0.7e9 + 4 * floats * (self.device.type == "cpu")}
