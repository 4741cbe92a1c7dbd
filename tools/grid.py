"""The experiments of both papers, as plain commands."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from envs import Task, UserError
from envs.experiment.run import CHECKPOINT, FIRST_PHASE

ALGOS = Path(__file__).resolve().parent.parent / "algos"
TMAZE = "tmaze_adaptive_prioritization"
SETUPS = ("loca", "loca1", "loca2")


@dataclass(frozen=True)
class Cost:
    """Of one run on one CPU core, roughly."""

    minutes: float
    gigabytes: float


@dataclass(frozen=True)
class Domain:
    """A family of scripts in one environment."""

    family: str
    env: str
    seeds: tuple[int, int, int]  # with `quick`: under LoCA, under the other setups, and of a variant. The paper has 5
    quick: Cost
    paper: Cost
    first_seed: int = 1  # `quick` was tuned on any below it, and on those from 100 up

    @property
    def scripts(self) -> list[str]:
        """A script in algos/ joins the family that its name starts with."""
        return sorted(path.stem for path in ALGOS.glob(f"{self.family}_*.py"))


DOMAINS = [
    Domain("dyna_q", "mountaincar-loca", (10, 5, 3), Cost(1.2, 0.8), Cost(2_200, 1.5)),
    Domain("dyna_q", "minigrid-loca", (10, 5, 3), Cost(0.9, 0.8), Cost(20_000, 3)),
    Domain("dreamer", "reacher-loca", (5, 3, 1), Cost(3.5, 1.1), Cost(42_000, 16)),
    Domain("planet", "reacher-loca", (5, 3, 1), Cost(4.5, 1.1), Cost(15_000, 8), first_seed=3),
    Domain("dreamer", "random-reacher-loca", (3, 1, 1), Cost(60, 4), Cost(105_000, 5), first_seed=2),
]
SMOKE = Cost(0.2, 0.7)
LATER_SHARE = 0.4  # of a run's time that comes after its first phase

NO_DETECTION = "--alarm-threshold 1e15"
OTHER_CHANGES = [f"--rewards 4,2 {later}" for later in ("0,2", "2,2", "3.5,2", "-1,2", "1,2 4,2")]
OTHER_CHANGES += ["--rewards 4,2 2,2 2,6 --later-starts anywhere"]
OTHER_REWARDS = ["--rewards 1,2 4,2", "--rewards 100,50 25,50", "--rewards 0.16,0.08 0.04,0.08"]
BUSY = "--train-every {} --phase1-steps {} --phase2-steps {} --eval-every {}"  # 16 times the updates on each step

# Variants, with `quick` under LoCA. These have the first phase of the script as it comes:
LATER_VARIANTS = {
    ("dyna_q_pm_scimp", "mountaincar-loca"): [NO_DETECTION, "--refit-rounds 0", "--burst-rounds 0", *OTHER_CHANGES],
    ("dyna_q_pm_scimp", "minigrid-loca"): [NO_DETECTION, "--refit-rounds 0", "--burst-rounds 0", *OTHER_CHANGES],
    ("dreamer_pm_scimp", "reacher-loca"): [
        NO_DETECTION, "--refit-updates 0", "--burst-updates 0", "--no-reset-behaviour", *OTHER_CHANGES,
    ],
    ("planet_pm_scimp", "reacher-loca"): [NO_DETECTION, "--refit-updates 0", OTHER_CHANGES[0]],
}  # fmt: skip
WHOLE_VARIANTS = {
    ("dyna_q_reg", "mountaincar-loca"): ["--model-balance 0.25 --planning-balance 0.03"],  # PM's even sampling
    ("dyna_q_lofo", "mountaincar-loca"): [BUSY.format(256, 830_000, 30_000, 2_000)],
    ("dyna_q_lofo", "minigrid-loca"): [BUSY.format(32, 34_000, 8_000, 500)],
    ("dreamer_lofo", "reacher-loca"): [BUSY.format(4, 772_000, 8_000, 1_000)],
    ("planet_lofo", "reacher-loca"): [BUSY.format(4, 1_538_000, 6_000, 1_000)],
    ("dyna_q_pm_scimp", "mountaincar-loca"): OTHER_REWARDS,
    ("dyna_q_pm_scimp", "minigrid-loca"): OTHER_REWARDS,
    ("dreamer_pm_scimp", "reacher-loca"): OTHER_REWARDS,
}
STOCK_TASKS = {  # their settings were tuned on seeds 1 to 3
    "Acrobot-v1": ["dyna_q_reg", "dyna_q_pm_scimp"],
    "CartPole-v1": ["dyna_q_reg", "dyna_q_pm_scimp"],
    "Pendulum-v1": ["dreamer_reg", "planet_reg"],
}


@dataclass(frozen=True)
class Job:
    algo: str
    env: str
    flags: str  # those that say what to compute
    name: str  # of its folder
    cost: Cost
    parent: str = ""  # the name of a job with the same first phase

    def command(self, runs: Path, *launch_flags: str) -> list[str]:
        words = [*shlex.split(self.flags), "--run-dir", str(runs / self.name), *launch_flags]
        if self.parent and (runs / self.parent / FIRST_PHASE).exists() and not (runs / self.name / CHECKPOINT).exists():
            words += ["--from-run", str(runs / self.parent)]
        return [sys.executable, str(ALGOS / f"{self.algo}.py"), *words]


def folder_name(*parts: str) -> str:
    name = "__".join("-".join(word.removeprefix("--") for word in part.split()) for part in parts if part)
    return re.sub("[/:]", "-", name)


def named_scripts(names: Sequence[str], scripts: list[str]) -> list[str]:
    """Those with these names, or else whose names begin so. With no names, all."""
    found = []
    for name in names:
        stem = name if name in scripts else Path(name).stem.replace("-", "_")
        if not (named := [stem] if stem in scripts else [each for each in scripts if each.startswith(stem)]):
            raise UserError(f"--algo {stem} is not one of {', '.join(scripts)}")
        found += named
    return found or scripts


def other_domains(env: str) -> list[Domain]:
    """A Gymnasium environment, for each family that can use its actions. The costs are those of a small task."""
    with closing(Task(env).make(1)) as made:
        families = ["dyna_q"] if hasattr(made.single_action_space, "n") else ["dreamer", "planet"]
    cost = Cost(5 if len(families) > 1 else 2.5, 1)
    return [Domain(family, env, (3, 3, 3), cost, cost) for family in families]


def loca_jobs(
    domains: list[Domain], preset: str, setups: Sequence[str], seeds: list[int], ablate: bool
) -> Iterator[Job]:
    def job(algo: str, setup: str, seed: int, extra: str = "") -> Job:
        flags = f"--env {domain.env} --setup {setup} --preset {preset} --seed {seed} {extra}".strip()
        cost = {"quick": domain.quick, "paper": domain.paper, "smoke": SMOKE}[preset]
        return Job(algo, domain.env, flags, folder_name(algo, domain.env, setup, extra, f"seed {seed}"), cost)

    def chosen(kind: int) -> Sequence[int]:
        count = {"quick": domain.seeds[kind], "paper": 5, "smoke": 1}[preset]
        return seeds or range(domain.first_seed, domain.first_seed + count)

    for domain, setup in product(domains, setups):
        for algo in domain.scripts:
            for seed in chosen(setup != "loca"):  # LoCA2 is LoCA1 until the change
                yield replace(job(algo, setup, seed), parent=job(algo, "loca1", seed).name * (setup == "loca2"))
            for seed in chosen(2) if ablate and (preset, setup) == ("quick", "loca") else []:
                for extra in LATER_VARIANTS.get((algo, domain.env), []):
                    yield replace(job(algo, setup, seed, extra), parent=job(algo, setup, seed).name)
                yield from (job(algo, setup, seed, extra) for extra in WHOLE_VARIANTS.get((algo, domain.env), []))


def stock_jobs(seeds: list[int]) -> Iterator[Job]:
    for env, scripts in STOCK_TASKS.items():
        jobs = loca_jobs(other_domains(env), "quick", ["loca"], seeds or [5, 6, 7], False)
        yield from (job for job in jobs if job.algo in scripts)


def sharing(jobs: list[Job], in_turn: bool) -> list[Job]:
    """A job takes its first phase from its parent only if that has been chosen too, and can be waited for."""
    names = {job.name for job in jobs if in_turn}
    return [
        replace(job, cost=replace(job.cost, minutes=LATER_SHARE * job.cost.minutes))
        if job.parent in names
        else replace(job, parent="")
        for job in jobs
    ]


def tmaze_jobs(preset: str, extras: bool = True) -> Iterator[Job]:
    """The paper's own settings are cheap, so `quick` and `paper` are the same. Each job holds all its seeds."""

    def job(agent: str, epsilon: float, planning: int, purpose: str = "", extra: str = "", effort: float = 1) -> Job:
        setting = f"--env-epsilon {epsilon} " + f"--planning-steps {planning}" * (agent != "q-learning")
        size = "--total-steps 400 --log-every 50 --num-seeds 3" * (preset == "smoke")
        minutes = effort * {"ap": 5, "q-learning": 0.7}.get(agent, 0.6 + 0.25 * planning)
        flags, name = (
            " ".join(f"--agent {agent} {setting} {extra} {size}".split()),
            folder_name("tmaze", agent, setting, "smoke" if size else purpose),
        )
        return Job(TMAZE, "tmaze", flags, name, SMOKE if preset == "smoke" else Cost(minutes, 0.5))

    planners = ("uniform", "domain-specific", "ap")
    cells = [("q-learning", 3), *product(planners, (3, 5))]
    for epsilon, (agent, planning) in product((0.05, 0.1, 0.3), cells):
        if preset == "smoke" and (epsilon, planning) != (0.05, 3):
            continue
        yield job(agent, epsilon, planning)
        if preset != "smoke" and extras:  # Table 1, on seeds that are not reported
            meta = "--meta-step-size 5e-4 1e-3 5e-3 1e-2 5e-2 1e-1" * (agent == "ap")
            yield job(
                agent, epsilon, planning, "search", f"--seed 101 --num-seeds 5 --step-size 0.001 0.01 0.1 1 {meta}"
            )
    if preset != "smoke" and extras:  # past the paper
        for agent in planners:
            yield job(agent, 0.05, 3, "finer", "--step-size 0.2 0.3 0.5 0.7")
            yield job(agent, 0.05, 3, "long", "--total-steps 400000", effort=4)
        yield job("ap", 0.05, 3, "long decay", "--total-steps 400000 --logit-decay 0.03", effort=4)
        yield job("uniform", 0.05, 3 + 10 + 36)  # as many model queries as AP makes
