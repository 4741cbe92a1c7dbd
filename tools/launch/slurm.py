"""Submit jobs as one Slurm job array."""

import math
import shlex
import subprocess
from itertools import starmap
from pathlib import Path

from envs.errors import UserError
from tools.grid import Job
from tools.launch.local import log_path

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
    return ["sbatch", "--parsable", *ours, "--output=slurm-%A_%a.out", "--open-mode=append", *options]


def output_of(command: list[str], folder: Path, script: str = "") -> str:
    process = subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, cwd=folder)
    if process.returncode:
        raise UserError(f"{command[0]} failed, and nothing was submitted")
    return process.stdout


def submit(jobs: list[Job], runs: Path, launch_flags: list[str], options: list[str]) -> str:
    """Submit the jobs that are in no array that is still going. Returns a line that says what was done."""
    (logs := runs / "logs").mkdir(parents=True, exist_ok=True)
    going = output_of(["squeue", "--me", "--noheader", "--format=%F"], logs).split()
    arrays = {job: log_path(job, runs).with_suffix(".array") for job in jobs}  # each holds the id of its job's latest
    new = [job for job, path in arrays.items() if not (path.exists() and path.read_text() in going)]
    if not new:
        return "they are all in an array that is still going"
    array = output_of(sbatch_command(new, options), logs, array_script(new, runs.resolve(), launch_flags))
    array = array.strip().partition(";")[0]  # a cluster's name may follow
    for job in new:
        arrays[job].write_text(array)
    return f"submitted {len(new)} as array {array}"
