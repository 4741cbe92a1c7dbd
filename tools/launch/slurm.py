"""Submit jobs as Slurm job arrays."""

import math
import re
import shlex
import subprocess
from itertools import starmap
from pathlib import Path

from envs.errors import UserError
from tools.grid import Job
from tools.launch.local import log_path
from tools.report.records import group

# Slurm sends USR1 shortly before the time limit. Requeueing, like pre-emption and scancel, then sends TERM, on which a
# script saves and exits. Run again, it resumes from its folder.
SCRIPT = """#!/usr/bin/env bash
export OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-1}}
cd {folder} || exit  # an environment's module may be there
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

    return SCRIPT.format(folder=shlex.quote(str(Path.cwd())), cases="\n".join(starmap(case, enumerate(jobs))))


def gigabytes(job: Job) -> int:
    return math.ceil(job.cost.gigabytes) + 1


def arrays(jobs: list[Job], most: int) -> list[list[Job]]:
    """An array's tasks all get the same memory, and there is a limit on their number."""
    return [alike[at : at + most] for alike in group(jobs, gigabytes).values() for at in range(0, len(alike), most)]


def sbatch_command(jobs: list[Job], options: list[str]) -> list[str]:
    """The user's options come last, so they win."""
    ours = [f"--array=0-{len(jobs) - 1}", "--job-name=adaptive-mbrl", "--requeue", "--signal=B:USR1@60"]
    if not any(option.startswith("--mem") for option in options):  # sbatch refuses two kinds of memory option
        ours.append(f"--mem={gigabytes(jobs[0])}G")
    return ["sbatch", "--parsable", *ours, "--output=slurm-%A_%a.out", "--open-mode=append", *options]


def output_of(command: list[str], folder: Path, script: str = "") -> str:
    process = subprocess.run(command, input=script, stdout=subprocess.PIPE, text=True, cwd=folder)
    if process.returncode:
        raise UserError(f"{command[0]} failed. Run this again to submit what is left")
    return process.stdout


def submit(jobs: list[Job], runs: Path, launch_flags: list[str], options: list[str]) -> str:
    """Submit the jobs that are in no array that is still going. Returns a line that says what was done."""
    (logs := runs / "logs").mkdir(parents=True, exist_ok=True)
    going = output_of(["squeue", "--me", "--noheader", "--format=%F"], logs).split()
    notes = {job: log_path(job, runs).with_suffix(".array") for job in jobs}  # each holds the id of its job's latest
    new = [job for job, path in notes.items() if not (path.exists() and path.read_text() in going)]
    limits = re.findall(r"(?i)max_?array_?(?:size|tasks) *= *(\d+)", output_of(["scontrol", "show", "config"], logs))
    lines = []
    for part in arrays(new, max(1, min(map(int, limits), default=1001))):
        array = output_of(sbatch_command(part, options), logs, array_script(part, runs.resolve(), launch_flags))
        array = array.strip().partition(";")[0]  # a cluster's name may follow
        for job in part:
            notes[job].write_text(array)
        lines.append(f"submitted {len(part)} as array {array}")
    return "\n".join(lines) or "they are all in arrays that are still going"
