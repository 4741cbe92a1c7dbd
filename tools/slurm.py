"""Submit jobs as one Slurm job array."""

import math
import shlex
import subprocess
from itertools import starmap
from pathlib import Path

from envs.errors import UserError
from tools.grid import Job
from tools.launch import log_path

# Slurm sends USR1 shortly before the time limit. Requeueing, like pre-emption and scancel, then sends TERM, on which a
# script saves and exits. Run again, it resumes from its folder.
SCRIPT = """#!/usr/bin/env bash
export OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-1}}
case $SLURM_ARRAY_TASK_ID in
{cases}
esac
trap 'scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID"' USR1
trap 'kill -TERM "$run"' TERM
"${{command[@]}}" --threads "$OMP_NUM_THREADS" >>"$log" 2>&1 &
run=$!
until wait "$run"; do  # a signal ends the wait, not the run
  status=$?
  kill -0 "$run" 2>/dev/null || exit $status
done
"""


def array_script(jobs: list[Job], runs: Path, launch_flags: list[str]) -> str:
    def case(index: int, job: Job) -> str:
        log, command = shlex.quote(str(log_path(job, runs))), shlex.join(job.command(runs, *launch_flags))
        return f"  {index}) log={log}; command=({command}) ;;"

    return SCRIPT.format(cases="\n".join(starmap(case, enumerate(jobs))))


def sbatch_command(jobs: list[Job], options: list[str]) -> list[str]:
    """The user's options come last, so they win."""
    ours = [f"--array=0-{len(jobs) - 1}", "--job-name=adaptive-mbrl", "--requeue", "--signal=B:USR1@60"]
    if not any(option.startswith("--mem") for option in options):  # sbatch refuses two kinds of memory option
        ours.append(f"--mem={math.ceil(max(job.cost.gigabytes for job in jobs)) + 1}G")
    return ["sbatch", *ours, "--output=slurm-%A_%a.out", "--open-mode=append", *options]


def submit(jobs: list[Job], runs: Path, launch_flags: list[str], options: list[str]) -> None:
    (runs / "logs").mkdir(parents=True, exist_ok=True)
    script = array_script(jobs, runs.resolve(), launch_flags)
    if subprocess.run(sbatch_command(jobs, options), input=script, text=True, cwd=runs / "logs").returncode:
        raise UserError("sbatch refused the job array")
