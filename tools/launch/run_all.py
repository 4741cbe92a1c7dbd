"""What ./run_all.sh does: run the experiments that were chosen, then build their report."""

import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import joblib
import tyro
from tyro.conf import UseAppendAction

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.flags import Natural
from envs.experiment.provenance import code_of
from envs.experiment.run import read_config
from tools import grid
from tools.launch import slurm
from tools.launch.local import finished, log_path, run_jobs
from tools.launch.sweep import swept
from tools.report import records


@dataclass
class Args:
    """Run every experiment of both papers, and build the report. Run it again to carry on where it stopped.

    Options after `--` go to sbatch. See also ./run_all.sh {demo,test,report,wandb,bench,cuda} --help.
    """

    preset: Literal["quick", "paper", "smoke"] = "quick"  # of every script
    algo: list[str] = field(default_factory=list)  # scripts in algos/, or how their names begin; by default all
    env: list[str] = field(default_factory=list)  # such as reacher-loca, tmaze or a Gymnasium id; by default ours
    setup: list[Literal["loca", "loca1", "loca2"]] = field(default_factory=list)  # by default all, and the T-maze
    seeds: list[Natural] = field(default_factory=list)  # of the LoCA runs; by default each experiment has its own
    ablations: bool = True  # include the ablations, other variants and stock tasks, which only `quick` has
    # FLAG=A,B: also run with each of these values. Several flags multiply. Use ; between values that have commas
    sweep: UseAppendAction[list[list[str]]] = field(default_factory=list)
    runs: Path | None = None  # where the runs go; by default runs/PRESET. The report goes in its report/
    ignore_edits: bool = False  # count the runs that are there even if their code has changed since
    dry_run: bool = False  # list the commands that are left, and the time expected
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes the GPUs if there are any
    jobs: Natural = 0  # runs at a time; by default one for each core, or for each GPU
    slurm: bool = False  # submit job arrays instead of running here
    compile: bool = False  # passed to the scripts, as are the next three
    track: bool = False  # log to wandb
    wandb_project_name: str = "adaptive-mbrl"  # the wandb project
    wandb_entity: str | None = None  # the wandb user or team


def choose(args: Args) -> list[grid.Job]:
    setups, seeds = [*dict.fromkeys(args.setup)], [*dict.fromkeys(args.seeds)]
    ablate = args.ablations and not args.sweep
    jobs = [*grid.loca_jobs(grid.DOMAINS, args.preset, setups or grid.SETUPS, seeds, ablate)]
    jobs += grid.tmaze_jobs(args.preset, not args.sweep)
    if ablate and args.preset == "quick" and not (args.env or args.setup):
        jobs += grid.stock_jobs(seeds)
    environments = sorted({job.env for job in jobs})
    for name in sorted(set(args.env) - set(environments)):
        try:
            jobs += grid.loca_jobs(grid.other_domains(name), args.preset, setups or ["loca"], seeds, False)
        except UserError as error:
            raise UserError(f"--env {name} is not one of {', '.join(environments)}, and we {error}") from None
    algos = grid.named_scripts(args.algo, sorted({job.algo for job in jobs}))
    jobs = [job for job in jobs if job.algo in algos and job.env in (args.env or environments)]
    if args.setup and not any(name.startswith("tmaze") for name in (*args.env, *args.algo)):
        jobs = [job for job in jobs if job.env != "tmaze"]
    if not jobs:
        raise UserError("the papers have no experiment with that --algo, --env and --setup")
    jobs = swept(jobs, [word for words in args.sweep for word in words]) if args.sweep else jobs
    return grid.sharing(jobs, in_turn=not args.slurm)


def refuse_other_runs(job: grid.Job, folder: Path, args: Args) -> None:
    """A run of another preset, or from before its script was edited, must not pass for the job's."""
    if config := read_config(folder):
        if (saved := config["settings"].get("preset", args.preset)) != args.preset:
            raise UserError(f"{folder.parent} holds runs of --preset {saved}: choose another --runs")
        flags = {word for word in records.variant(job.algo, config["settings"]).split() if word.startswith("--")}
        if changed := sorted(flags - set(job.flags.split())):
            raise UserError(f"{folder} was run with another {', '.join(changed)}: delete it, or choose another --runs")
        present = code_of(grid.ALGOS / f"{job.algo}.py", job.env)
        parts = {part for code in config["code"] for part in code if code[part] != present[part]}
        if parts and not args.ignore_edits:
            raise UserError(
                f"{f'{job.algo}.py' if 'script' in parts else job.env} has changed since {folder} was run: delete its "
                "runs, choose another --runs, or add --ignore-edits if it still computes the same"
            )


def devices(args: Args) -> list[str]:
    """Where each of the runs that go side by side is."""
    gpus = []
    if args.device != "cpu":
        from envs.experiment.base import usable_gpus  # it imports torch, which --help is spared

        gpus = usable_gpus()
    if args.device == "cuda" and not gpus:
        raise UserError("--device cuda is not available: torch finds no CUDA GPU")
    places = gpus or ["cpu"] * joblib.cpu_count()  # which respects affinity and a container's quota
    return [places[index % len(places)] for index in range(min(args.jobs or len(places), 10_000))]


def duration(minutes: float) -> str:
    return f"{minutes:.2g} min" if minutes < 90 else f"{minutes / 60:,.1f} h"


def main(args: Args, sbatch_options: list[str]) -> None:
    if sbatch_options and not args.slurm:
        raise UserError("options after -- are for sbatch: add --slurm")
    runs, jobs = Path(os.path.expanduser(args.runs or f"runs/{args.preset}")), choose(args)
    for job in jobs:
        refuse_other_runs(job, runs / job.name, args)
    left = [job for job in jobs if not finished(job, runs)]
    flags = ["--compile"] * args.compile
    if args.track:
        flags += ["--track", f"--wandb-project-name={args.wandb_project_name}"]
        flags += [f"--wandb-entity={args.wandb_entity}"] * bool(args.wandb_entity)
    work = sum(job.cost.minutes for job in left)
    plan = f"{len(left)} of {len(jobs)} runs are left: about {duration(work)} on one CPU core"

    if args.dry_run:
        for job in left:
            command = job.command(runs, *["--device", args.device] * (args.device != "auto"), *flags)
            say(f"{shlex.join(command)}  # {duration(job.cost.minutes)}")
        for array in slurm.arrays(left, len(left)) if args.slurm else []:
            say(f"# an array: {shlex.join(slurm.sbatch_command(array, sbatch_options))}")
        return say(f"# {plan}")
    if args.slurm and left:
        say(plan)
        say(slurm.submit(left, runs, [*flags, "--device", args.device], sbatch_options))
        return say(f"logs go in {runs / 'logs'}. When the arrays have ended, run this command again for the report")

    places = devices(args) if left else []
    say(f"{plan}, {len(places)} at a time" if left else "every run has finished")
    failed, stop_signal = run_jobs(left, runs, places, flags)
    if stop_signal:
        say("stopped and saved. Run the same command to carry on")
        sys.exit(128 + stop_signal)
    if len(failed) < len(jobs):
        from tools.report import build  # it imports torch and matplotlib

        build.main([runs], runs / "report", ignore_edits=args.ignore_edits)
    if failed:
        logs = "".join(f"\n  {log_path(job, runs)}" for job in failed)
        raise UserError(f"{len(failed)} of {len(jobs)} runs failed. Their logs:{logs}")
    for job in jobs:
        records.read_run(runs / job.name)  # the report only leaves out a damaged one


if __name__ == "__main__":
    words = sys.argv[1:]
    split = [*words, "--"].index("--")
    with short_errors():
        main(tyro.cli(Args, args=words[:split], prog="./run_all.sh"), words[split + 1 :])
