"""A script's command line: numbers with checked ranges, the flags that scripts share, and presets."""

import dataclasses
import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

from envs.errors import UserError
from envs.experiment.run import read_config
from envs.experiment.settings import as_flags
from envs.loca import LaterStarts, Setup, reward_table
from envs.schedule import ENVIRONMENT_IDS, Task

A = TypeVar("A")


def _number(kind: type, wanted: str, accepts: Callable[[float], bool]) -> Any:
    def read(words: list[str]) -> Any:
        try:
            value = float(words[0])  # so that 1e6 and 1_000_000 are integers too
        except ValueError:
            value = math.nan
        if abs(value) >= 2**53:
            raise ValueError(f"{words[0]} is too large")
        if not (accepts(value) and kind(value) == value):
            raise ValueError(f"expected {wanted}, not {words[0]}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=kind.__name__.upper(),
        instance_from_str=read,
        is_instance=lambda value: isinstance(value, int | kind),
        str_from_instance=lambda value: [str(value)],
    )


Count = Annotated[int, _number(int, "a whole number, 1 or more", lambda value: value >= 1)]
Natural = Annotated[int, _number(int, "a whole number, 0 or more", lambda value: value >= 0)]
Parallel = Annotated[int, _number(int, "a whole number from 1 to 10000", lambda value: 1 <= value <= 10_000)]
Size = Annotated[int, _number(int, "a whole number from 1 to 100000", lambda value: 1 <= value <= 100_000)]
Few = Annotated[int, _number(int, "a whole number from 0 to 1000", lambda value: 0 <= value <= 1000)]
Positive = Annotated[float, _number(float, "a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, _number(float, "a number, 0 or more", lambda value: value >= 0)]
Fraction = Annotated[float, _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)]


def _read_rewards(words: list[str]) -> list[list[float]]:
    typed = " ".join(words)
    try:
        pairs = re.sub(r"\s*,\s*", ",", typed.replace("\N{MINUS SIGN}", "-")).split()
        return reward_table([[float(number) for number in pair.split(",")] for pair in pairs])
    except ValueError:
        raise ValueError(
            f"expected T1,T2 for each phase, as in 4,2 1,2, finite and under 1e15; not {typed!r}"
        ) from None


Rewards = Annotated[
    list[list[float]],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="T1,T2 [T1,T2 ...]",
        instance_from_str=_read_rewards,
        is_instance=lambda value: isinstance(value, list),
        str_from_instance=lambda table: [",".join(f"{reward:.15g}" for reward in pair) for pair in table],
    ),
]


@dataclasses.dataclass(kw_only=True)
class RunArgs:
    """The flags of every script."""

    seed: Natural = 1  # seed of the agent, the environment and evaluation
    run_dir: Path | None = None  # by default a new folder in runs/; a run already there is resumed or reported
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Few = 1  # CPU threads, 0 for all; small networks gain little from a second
    compile: bool = False  # use torch.compile, with CUDA graphs on a GPU
    track: bool = False  # log to wandb; set WANDB_MODE=offline to do so without an account
    wandb_project_name: str = "adaptive-mbrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team
    checkpoint_seconds: NonNegative = 60.0  # time between checkpoints

    def check(self) -> None:
        """Refuse flags that make sense alone but not together."""

    def activations(self) -> float:
        """Roughly how many floats an update holds at once, for the memory check."""
        return 0


@dataclasses.dataclass(kw_only=True)
class LoCAArgs(RunArgs):
    """The flags of every agent on LoCA. A script's presets give them values of its own."""

    env: str = "mountaincar-loca"  # mountaincar-loca, minigrid-loca, or any Gymnasium id, as Id or module:Id
    setup: Setup = "loca"  # loca1 adds reward noise, loca2 also a slippery zone
    preset: Literal["quick", "paper", "smoke"] = "quick"  # any other flag beats the preset
    rewards: Rewards = dataclasses.field(default_factory=reward_table)  # what T1 and T2 pay in each phase
    later_starts: LaterStarts = "zone"  # where training episodes start after the first change
    phase1_steps: Count = 1_000_000  # steps before the first change, summed over environments, before action repeat
    phase2_steps: Natural = 1_000_000  # steps in each later phase; 0 for a run with no change
    from_run: Path | None = None  # begin where that run's first phase ended, with its settings
    random_steps: Count = 1000  # steps of the random policy at the start (m)
    num_envs: Parallel = 128  # parallel environments
    from_pixels: bool = False  # observe a Gymnasium environment's rendered frames
    frame_size: Size = 20  # frames are averaged down to a square of this side
    channels: Literal[1, 3] = 1  # 1 turns them grey
    eval_every: Count = 10_000  # steps between evaluations
    first_eval: Count = 400  # steps from a change to an extra evaluation; the gap doubles until it is --eval-every
    eval_episodes: Parallel = 32  # episodes in each of those evaluations
    final_episodes: Parallel = 500  # episodes in the evaluation that gives a phase its score
    evaluate: bool = False  # score the checkpoint in --run-dir instead of training
    capture_video: bool = False  # save an evaluation episode from the end of each phase
    replay_on_disk: bool = False  # keep the replay in scratch files in the run's folder, not in memory
    matmul_precision: Literal["highest", "high", "medium"] = "highest"  # torch's setting; lower is often faster

    @property
    def task(self) -> Task:
        options = {"standard": True, "from_pixels": self.from_pixels}
        task = Task(self.env, self.setup, options | ({"render_mode": "rgb_array"} if self.capture_video else {}))
        if task.is_loca and self.from_pixels:
            raise UserError(f"--from-pixels is for Gymnasium's environments: {self.env} has observations of its own")
        return Task(self.env, self.setup, {} if task.is_loca else task.options, self.rewards, self.later_starts)

    def check(self) -> None:
        _ = self.task  # which finds the environment, and dm_control must know from the start whether it is to render
        if self.phase1_steps <= self.random_steps:
            raise UserError(f"--phase1-steps must exceed --random-steps ({self.random_steps}), or nothing is learned")


@dataclasses.dataclass(kw_only=True)
class ReacherArgs(LoCAArgs):
    """Those, and the flags of the agents for continuous control."""

    ACTIONS = "continuous"  # any other kind is refused
    env: str = "reacher-loca"  # reacher-loca, random-reacher-loca, or any Gymnasium id, as Id or module:Id
    renderer: Literal["builtin", "mujoco"] = "builtin"  # mujoco needs OpenGL
    action_repeat: Count = 4  # environment steps per action
    num_envs: Parallel = 16  # parallel environments
    frame_size: Size = 32  # frames are averaged down to a square of this side
    eval_every: Count = 8_000  # steps between evaluations

    @property
    def task(self) -> Task:
        task = super().task
        options = {"action_repeat": self.action_repeat} | ({"renderer": self.renderer} if task.is_loca else {})
        return dataclasses.replace(task, options=task.options | options)


def preset_values(presets: Mapping[str, Mapping[str, Any]], preset: str, env: str) -> dict[str, Any]:
    """An environment that is not one of LoCA's has the values for `gymnasium`, before any of its own."""
    env = {id: name for name, id in ENVIRONMENT_IDS.items()}.get(env, env)
    keys = [preset, *[f"{preset} gymnasium"] * (env not in ENVIRONMENT_IDS), f"{preset} {env}"]
    return {name: value for key in keys for name, value in presets.get(key, {}).items()}


def as_typed(words: list[str], cls: Any) -> list[str]:
    """Also accept what a wandb sweep passes: --layer_norm=False, and --step_size=[0.1, 0.2]."""
    switches, typed = {field.name for field in dataclasses.fields(cls) if isinstance(field.default, bool)}, list[str]()
    for word in words:
        flag, _, value = word.partition("=") if word.startswith("--") else ((typed or [""])[-1], "", word)
        name = flag.removeprefix("--").replace("-", "_")
        if name in switches and value.lower() in ("true", "false"):
            typed[len(typed) - (value == word) :] = [as_flags({name: value.lower() == "true"})]
        elif re.fullmatch(r"--[\w-]+=\[[][\d\s,.e+-]*\]", word):
            with suppress(ValueError):  # tyro then names the flag
                word = as_flags({name: json.loads(value)})
            typed += word.split()
        else:
            typed.append(word)
    return typed


def parse(
    cls: type[A], presets: Mapping[str, Mapping[str, Any]], argv: list[str] | None = None, about: str | None = None
) -> A:
    """Read a dataclass with `preset`, `env` and `run_dir` fields.

    Its defaults give way to `presets[preset]`, then to `presets["preset env"]`, then to the settings of a run that
    `--run-dir` holds, or else of the one that `--from-run` names, then to the flags.
    """

    @dataclasses.dataclass
    class First:
        preset: str = "quick"
        env: str = getattr(cls, "env", "")
        run_dir: Path | None = None
        from_run: Path | None = None
        evaluate: bool = False

    argv = as_typed(sys.argv[1:] if argv is None else argv, cls)
    first, _ = tyro.cli(First, args=argv, return_unknown_args=True, add_help=False)
    own, parent = (read_config(folder.expanduser()) if folder else None for folder in (first.run_dir, first.from_run))
    saved: dict[str, Any] = own or {"settings": parent["settings"] if parent else {}, "launch": {}}
    if not own and saved["settings"].get("phase2_steps") == 0:  # a parent that was made only for its first phase
        del saved["settings"]["phase2_steps"]
    names = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    names -= {"run_dir", "from_run", "evaluate", "device", "compile"}  # these belong to one command, or one machine
    remembered = saved["settings"] if first.evaluate else saved["launch"] | saved["settings"]
    settings = {name: value for name, value in remembered.items() if name in names}
    preset, env = settings.get("preset", first.preset), settings.get("env", first.env)
    defaults = preset_values(presets, preset, env) | settings
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `Run` refuses another script's settings
        return tyro.cli(cls, args=argv, default=cls(**defaults), description=about)
