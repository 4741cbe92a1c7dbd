"""./run_all.sh: choosing experiments, and running them side by side."""

import csv
import importlib
import shlex
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from conftest import SHIPPED, environment

from envs.errors import UserError
from envs.experiment.flags import parse
from envs.experiment.parent import shaping
from envs.experiment.run import Run, read_config, read_summary
from tools import grid
from tools.launch import run_all, sweep
from tools.launch.local import run_jobs

SLICE = ["--preset", "smoke", "--algo", "dyna_q_reg", "dyna_q_pm_scimp", "--env", "minigrid-loca", "--setup", "loca"]


def start(*words):
    command = [sys.executable, "-m", "tools.launch.run_all", *map(str, words), "--device", "cpu", "--jobs", "2"]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize("preset", ["quick", "paper", "smoke"])
def test_every_job_has_its_own_folder_and_flags_that_its_script_accepts(preset):
    jobs = run_all.choose(run_all.Args(preset=preset, seeds=[1]))
    assert len({job.name for job in jobs}) == len(jobs)
    assert {job.algo for job in jobs} >= set(SHIPPED)
    jobs = [job for job in jobs if job.algo in SHIPPED]
    for job in (job for job in jobs if "loca1" not in job.flags and "loca2" not in job.flags):
        script = importlib.import_module(f"algos.{job.algo}")
        parse(script.Args, getattr(script, "PRESETS", {}), shlex.split(job.flags)).check()


def test_a_dry_run_lists_the_chosen_commands_and_writes_nothing(tmp_path, capsys):
    chosen = dict(algo=["algos/dreamer_reg.py", "planet-lofo"], env=["reacher-loca"], setup=["loca2"], seeds=[7, 8, 7])
    run_all.main(run_all.Args(**chosen, runs=tmp_path / "my runs", dry_run=True, compile=True), [])
    *lines, total = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    assert [(words[1].rpartition("/")[2], words[words.index("--seed") + 1]) for words in commands] == [
        (script, seed) for script in ("dreamer_reg.py", "planet_lofo.py") for seed in "78"
    ]
    assert all(words[-1] == "--compile" and words[-2].startswith(f"{tmp_path}/my runs/") for words in commands)
    assert total.startswith("# 4 of 4 runs are left: about") and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("chosen", "sbatch", "cause"),
    [
        (dict(algo=["ppo"]), [], "--algo ppo is not one of"),
        (dict(env=["reacher"]), [], "--env reacher is not one of"),
        (dict(algo=["dreamer"], env=["minigrid-loca"]), [], "no experiment"),
        (dict(algo=["dyna_q_reg"], sweep=[["horizon=1,2"]]), [], "no chosen script has horizon"),
        (dict(sweep=[["seed=1,2"]]), [], "chooses seed itself"),
        (dict(sweep=[["model_lr"]]), [], "FLAG=A,B"),
        ({}, ["--time=5"], "add --slurm"),
    ],
)
def test_an_impossible_choice_is_named(chosen, sbatch, cause):
    with pytest.raises(UserError, match=cause):
        run_all.main(run_all.Args(**chosen), sbatch)


def test_a_gymnasium_id_gets_the_scripts_that_can_use_its_actions():
    jobs = run_all.choose(run_all.Args(env=["gymnasium:Pendulum-v1"], seeds=[1]))
    assert len(jobs) >= 6 and "dreamer_reg__gymnasium-Pendulum-v1__loca__seed-1" in [job.name for job in jobs]
    assert not any(job.algo.startswith("dyna_q") for job in jobs)


def test_a_sweep_multiplies_its_flags_and_runs_each_setting_once_with_the_parent(capsys):
    chosen = dict(algo=["dreamer_reg", "tmaze"], env=["reacher-loca", "tmaze"], setup=["loca"], seeds=[4])
    swept = [["model-lr=6e-4, 0.003,3e-3", "--layer_norm=True,false"], ["rewards=4,2 1,2;4,2 -1,2"]]
    jobs = run_all.choose(run_all.Args(**chosen, sweep=swept))
    extras = [job.flags.partition("--seed 4")[2].strip() for job in jobs]
    assert len({job.name for job in jobs}) == len(set(extras)) == len(jobs) == 8 and extras[0] == ""
    assert extras[-1] == "--no-layer-norm --model-lr 0.003 --rewards 4,2 -1,2"
    with pytest.raises(SystemExit):
        run_all.choose(run_all.Args(**chosen, sweep=[["model_lr=fast"]]))
    assert "--model-lr" in capsys.readouterr().err


@pytest.mark.parametrize(("devices", "gigabytes", "most"), [(2, 0, 2), (3, 0, 3), (3, 1e6, 1)])
def test_no_more_jobs_run_than_cores_and_memory_allow(devices, gigabytes, most, tmp_path, monkeypatch):
    (tmp_path / "nap.py").write_text("import time\nprint(time.time())\ntime.sleep(0.7)\nprint(time.time())")
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    jobs = [grid.Job("nap", "", "", str(index), grid.Cost(1, gigabytes)) for index in range(4)]
    assert run_jobs(jobs, tmp_path, ["cpu"] * devices, []) == ([], 0)
    spans = [list(map(float, log.read_text().split())) for log in tmp_path.glob("logs/*.log")]
    assert len(spans) == 4 and max(sum(a <= moment < b for a, b in spans) for moment, _ in spans) == most


def test_a_job_waits_for_its_parents_first_phase_and_does_without_if_it_is_refused(tmp_path, monkeypatch):
    (tmp_path / "heir.py").write_text(
        "import pathlib, sys\nprint('--from-run' in sys.argv)\n"
        "if {'--from-run', '--refuse'} <= set(sys.argv): sys.exit(1)\n"
        "(folder := pathlib.Path(sys.argv[sys.argv.index('--run-dir') + 1])).mkdir()\n(folder / 'phase1.pt').touch()"
    )
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    cases = [("", "a", "c"), ("--refuse", "b", "c"), ("", "c", "")]
    jobs = [grid.Job("heir", "", flags, name, grid.SMOKE, parent) for flags, name, parent in cases]
    assert run_jobs(jobs, tmp_path, ["cpu"] * 3, []) == ([], 0)
    assert [(tmp_path / f"logs/{name}.log").read_text() for name in "abc"] == ["True\n", "True\nFalse\n", "False\n"]


def test_a_parent_has_its_childs_first_phase():
    jobs = {job.name: job for job in run_all.choose(run_all.Args(seeds=[1]))}
    pairs = [(job, jobs[job.parent]) for job in jobs.values() if job.parent and job.algo in SHIPPED]
    for pair in pairs:
        child, parent = (shaping(sweep.settings(job.algo, *job.flags.split()), alarmed=False) for job in pair)
        assert child == parent
    assert pairs and not any(job.parent for job in run_all.choose(run_all.Args(setup=["loca2"])))


def test_ctrl_c_then_a_failure_then_the_rest_and_the_report(tmp_path):
    words = *SLICE, "--runs", tmp_path
    regular, partial = (tmp_path / f"dyna_q_{name}__minigrid-loca__loca__seed-1" for name in ("reg", "pm_scimp"))
    process = start(*words)
    while not (partial / "checkpoint.pt").exists():
        assert process.poll() is None
        time.sleep(0.02)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    status, output = finish(process)
    assert status == 130 and "same command" in output
    assert children and not any(child.is_running() for child in children)

    checkpoint = (partial / "checkpoint.pt").read_bytes()
    (partial / "checkpoint.pt").write_bytes(checkpoint[:100])
    status, output = finish(start(*words))
    assert status == 1 and f"logs/{partial.name}.log" in output and read_summary(regular)
    assert "is damaged" in (tmp_path / f"logs/{partial.name}.log").read_text()
    assert "has not finished" in (tmp_path / "report/report.md").read_text()

    (partial / "checkpoint.pt").write_bytes(checkpoint)
    status, output = finish(start(*words))
    assert status == 0 and output.startswith("1 of 2 runs are left")
    assert "resuming at step" in (tmp_path / f"logs/{partial.name}.log").read_text()
    with (tmp_path / "report/summary.csv").open() as file:
        assert [row["algo"] for row in csv.DictReader(file)] == ["dyna_q_pm_scimp", "dyna_q_reg"]
    assert {path.stem for path in tmp_path.glob("report/figures/*")} == {
        "recovery_smoke_loca",
        "curves_smoke_dyna_q_minigrid_loca",
        "maps_smoke_dyna_q_minigrid",
    }

    with pytest.raises(UserError, match="holds runs of --preset smoke"):
        run_all.main(run_all.Args(algo=["dyna_q_reg"], runs=tmp_path), [])
    (partial / "metrics.jsonl").write_text("")
    with pytest.raises(UserError, match=f"{partial.name} is damaged"):
        run_all.main(
            run_all.Args("smoke", ["dyna_q_reg", "dyna_q_pm_sc"], ["minigrid-loca"], ["loca"], runs=tmp_path), []
        )
    config, (code,) = regular / "config.json", read_config(regular)["code"]
    for part, name in [("env", "minigrid-loca"), ("script", r"dyna_q_reg\.py")]:
        config.write_text(config.read_text().replace(code[part], "0badc0de"))
        with pytest.raises(UserError, match=f"{name} has changed since"):
            run_all.main(run_all.Args("smoke", ["dyna_q_reg"], runs=tmp_path, dry_run=True), [])
    run_all.main(run_all.Args("smoke", ["dyna_q_reg"], runs=tmp_path, dry_run=True, ignore_edits=True), [])
    config.write_text(config.read_text().replace('"q_lr": 0.003', '"q_lr": 0.5'))
    with pytest.raises(UserError, match="was run with another --q-lr"):
        run_all.main(run_all.Args("smoke", ["dyna_q_reg"], runs=tmp_path), [])


def test_a_run_that_is_already_going_is_waited_for_and_takes_a_core(tmp_path, monkeypatch):
    def stray():
        with Run("now", {"run_dir": tmp_path / "a"}):
            begun.set()
            time.sleep(0.5)
            ended.append(time.time())

    (tmp_path / "now.py").write_text("import time\nprint(time.time())")
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    begun, ended = threading.Event(), []
    threading.Thread(target=stray).start()
    begun.wait()
    assert run_jobs([grid.Job("now", "", "", name, grid.SMOKE) for name in "ab"], tmp_path, ["cpu"], []) == ([], 0)
    assert [float(log.read_text()) > ended[0] for log in tmp_path.glob("logs/*.log")] == [True, True]


def test_a_scripts_whole_name_chooses_it_alone(tmp_path, monkeypatch):
    for name in ("dyna_q_reg.py", "dyna_q_reg_v2.py"):
        (tmp_path / name).touch()
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    chosen = ({job.algo for job in run_all.choose(run_all.Args(algo=[name]))} for name in ("dyna_q_reg", "dyna_q_r"))
    assert list(chosen) == [{"dyna_q_reg"}, {"dyna_q_reg", "dyna_q_reg_v2"}]


def test_closing_the_terminal_leaves_no_orphan(tmp_path, monkeypatch):
    (tmp_path / "hang_up.py").write_text("import os, time\nos.kill(os.getppid(), 1)\ntime.sleep(60)")
    monkeypatch.setattr(grid, "ALGOS", tmp_path)
    before, handler = psutil.Process().children(), signal.signal(signal.SIGHUP, signal.SIG_DFL)
    assert run_jobs([grid.Job("hang_up", "", "", "a", grid.SMOKE)], tmp_path, ["cpu"], []) == ([], signal.SIGHUP)
    signal.signal(signal.SIGHUP, handler)
    assert psutil.Process().children() == before
