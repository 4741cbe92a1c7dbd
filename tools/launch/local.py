"""Run jobs side by side on this machine."""

import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil

from envs.experiment.console import Progress, say
from envs.experiment.run import CHECKPOINT, SUMMARY, in_use
from tools.grid import Job


def finished(job: Job, runs: Path) -> bool:
    return (runs / job.name / SUMMARY).is_file()


def log_path(job: Job, runs: Path) -> Path:
    return runs / "logs" / f"{job.name}.log"


def run_jobs(jobs: list[Job], runs: Path, devices: list[str], launch_flags: list[str]) -> tuple[list[Job], int]:
    """One job at a time on each entry of `devices`, as memory allows. Returns the failures, and any stop signal."""
    waiting, free, memory = sorted(jobs, key=lambda job: -job.cost.minutes), list(devices), psutil.virtual_memory()
    running: dict[subprocess.Popen, tuple[Job, str]] = {}
    failed: list[Job] = []
    (runs / "logs").mkdir(parents=True, exist_ok=True)

    if strays := [job for job in jobs if in_use(runs / job.name)]:  # of a command that was killed, or is still going
        say(f"{len(strays)} of them are already running: they will be waited for")

    def fits(job: Job) -> bool:
        others = sum(other.cost.gigabytes for other, _ in running.values())
        if job.parent and any(other.name == job.parent for other in [*waiting, *(x for x, _ in running.values())]):
            return False
        return job not in strays and (not running or others + job.cost.gigabytes <= memory.available / 1e9)

    with Progress(done := 0.0, sum(job.cost.minutes for job in jobs)) as progress:
        try:
            while (waiting or running) and not progress.stop_signal:
                strays[:] = [job for job in strays if in_use(runs / job.name)]
                if len(free) > len(strays) and (job := next(filter(fits, waiting), None)):
                    waiting.remove(job)
                    command = job.command(runs, "--device", device := free.pop(0), "--threads", "1", *launch_flags)
                    with log_path(job, runs).open("ab") as log:
                        process = subprocess.Popen(
                            command,
                            stdin=subprocess.DEVNULL,
                            stdout=log,
                            stderr=log,
                            env=os.environ | {"OMP_NUM_THREADS": "1"},
                            start_new_session=True,  # so that Ctrl-C reaches it once, through `terminate`
                        )
                    running[process] = job, device
                    continue
                for process in [process for process in running if process.poll() is not None]:
                    job, device = running.pop(process)
                    free.append(device)
                    if process.returncode and job.parent and not (runs / job.name / CHECKPOINT).exists():
                        waiting.append(replace(job, parent=""))  # after an early alarm, the first phases differ
                        continue
                    done += job.cost.minutes
                    failed += [job] * bool(process.returncode)
                    count = f"[{len(jobs) - len(waiting) - len(running)}/{len(jobs)}]"
                    say(f"{count} {'FAILED' if process.returncode else 'finished'}: {job.name}")
                progress.show(done, f"{len(running)} running, {len(waiting)} waiting")
                time.sleep(0.1)
        finally:
            for process in running:
                process.terminate()  # it saves first
            for process in running:
                process.wait()
    return failed, progress.stop_signal
