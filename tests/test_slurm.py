"""The job array. `SLURM_TEST=1 ./run_all.sh test tests/test_slurm.py`, as root, also tries it on a real Slurm.

That test needs Debian's slurm-wlm. It starts a one-node cluster of its own on loopback, and stops it.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import assert_same_run, environment

from envs.experiment.run import read_summary
from tools import grid
from tools.launch import slurm

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket={home}/munge,cred_expire=5
SlurmUser=root
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MaxArraySize=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""


def test_the_users_options_come_last_and_replace_our_memory():
    jobs = [grid.Job("a", "", "", name, grid.Cost(1, 2.5)) for name in "xyz"]
    assert {"--array=0-2", "--requeue", "--mem=4G"} <= set(slurm.sbatch_command(jobs, []))
    command = slurm.sbatch_command(jobs, ["--mem-per-cpu=1G", "-p", "long"])
    assert command[-3:] == ["--mem-per-cpu=1G", "-p", "long"] and "--mem=4G" not in command


def test_arrays_are_split_by_memory_and_at_the_limit():
    jobs = [grid.Job("a", "", "", name, grid.Cost(1, 16 if name == "c" else 0.5)) for name in "abcde"]
    arrays = slurm.arrays(jobs, 3)
    assert ["".join(job.name for job in array) for array in arrays] == ["abd", "e", "c"]
    assert [slurm.sbatch_command(array, [])[6] for array in arrays] == ["--mem=2G", "--mem=2G", "--mem=17G"]


def test_an_array_task_runs_its_own_command_and_ends_with_its_status(tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text("import sys\nprint(sys.argv[1:])\nsys.exit(int(sys.argv[1]))")
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    runs = tmp_path / "it's $(my) runs; {}"
    (runs / "logs").mkdir(parents=True)
    script = slurm.array_script([grid.Job("echo", "", code, code, grid.SMOKE) for code in "03"], runs, [])
    for task, code in enumerate("03"):
        variables = environment(SLURM_ARRAY_TASK_ID=str(task), SLURM_CPUS_PER_TASK="4")
        assert subprocess.run(["bash"], input=script, text=True, env=variables).returncode == int(code)
        assert (runs / f"logs/{code}.log").read_text() == f"{[code, '--run-dir', str(runs / code), '--threads', '4']}\n"


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster():
    """A function that runs a command against the cluster, and returns its output."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as daemons:
        home, host = Path(name), socket.gethostname().partition(".")[0]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, host=host, ports=[free_port(), free_port()]))
        (home / "key").write_bytes(os.urandom(64))
        variables = environment(SLURM_CONF=str(home / "slurm.conf"))

        def call(*words):
            return subprocess.check_output(list(map(str, words)), env=variables, text=True)

        files = [f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed")]
        for words in (["munged", "-Ff", f"--socket={home}/munge", *files], ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemons.callback(daemons.enter_context(subprocess.Popen(words, env=variables)).terminate)
            wait_for((home / "munge").exists, 10)
        wait_for(lambda: "idle" in call("sinfo"), 60)
        yield call
        call("scancel", "--me")


@pytest.mark.skipif(not os.environ.get("SLURM_TEST"), reason="set SLURM_TEST=1 to start a Slurm on this machine")
def test_a_job_that_times_out_and_is_then_pre_empted_carries_on_exactly(cluster, finished, tmp_path):
    chosen = "--preset smoke --algo dreamer_pm_scimp --env reacher-loca --setup loca --slurm --device cpu"
    command = sys.executable, "-m", "tools.launch.run_all", *chosen.split(), "--runs", tmp_path, "--", "--comment=mine"
    assert "submitted 1 as array" in cluster(*command) and "still going" in cluster(*command)
    job, comment = cluster("squeue", "--noheader", "--array", "--format=%i %k").split()
    folder = tmp_path / "dreamer_pm_scimp__reacher-loca__loca__seed-1"
    log = tmp_path / "logs" / f"{folder.name}.log"

    wait_for((folder / "checkpoint.pt").exists)
    cluster("scancel", "--batch", "--signal=USR1", job)  # as Slurm does before the time limit
    wait_for(lambda: "resuming" in log.read_text())
    cluster("scontrol", "requeue", job)  # as it does to pre-empt
    wait_for(lambda: read_summary(folder) and not cluster("squeue", "--noheader"))

    assert comment == "mine" and log.read_text().count("stopped and saved") == log.read_text().count("resuming") == 2
    assert_same_run(folder, finished[0])
    assert "report of 1 runs" in cluster(*command)


@pytest.mark.skipif(not os.environ.get("SLURM_TEST"), reason="set SLURM_TEST=1 to start a Slurm on this machine")
def test_a_sweep_that_is_larger_than_an_array_may_be(cluster, tmp_path):
    chosen = "--preset smoke --algo dyna_q_reg --env minigrid-loca --setup loca --slurm --sweep q_lr=1e-3,1e-2"
    command = sys.executable, "-m", "tools.launch.run_all", *chosen.split(), "--runs", tmp_path
    assert re.findall(r"submitted (\d)", cluster(*command)) == ["2", "1"]
    wait_for(lambda: not cluster("squeue", "--noheader"))
    assert "report of 3 runs" in cluster(*command) and list(tmp_path.glob("report/figures/sweep_*q_lr.png"))
