"""Agents that are written elsewhere."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ARM, ROOM, ROOT, environment, wandb_history

import envs
from envs.experiment.run import read_metrics, read_summary
from tools import plot
from tools.report import build, loca, records


def rest(observations):
    return np.zeros((len(observations), 2))


def recorded(folder, name="at rest", seed=0, settings=None, every=1, task=None, **options):
    schedule = envs.Schedule(envs.Task(ARM, options={"action_repeat": 250}, **task or {}), 1000, 1000)
    with envs.Recorder(
        name, schedule, seed, settings, run_dir=folder, eval_episodes=1, final_episodes=2, **options
    ) as run:
        observations, _ = schedule.reset(seed=seed)
        for step in range(1, 13):  # which goes on past the end
            observations = schedule.step(rest(observations))[0]
            if step % every == 0:
                run.record(rest)


def test_the_manuals_tabular_dyna_adapts_without_torch_and_is_reported_with_the_published_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/other_agents.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example + "import sys; assert not {'torch', 'wandb'} & set(sys.modules)")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment(), check=True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert read_summary(folder)["verdict"] == "adaptive" and plot.learning_curve(folder).axes
    found, _ = records.read([tmp_path / "runs", ROOT / "results"])
    panels = loca.comparisons([run for run in found if not run.is_tmaze and run.settings["env"] == ROOM])
    assert [key for key, each in panels.items() if each[-1][0].algo == "tabular_dyna"] == [
        ("quick", "LoCA", "Dyna-Q", "MiniGrid")
    ]


@pytest.mark.parametrize("ours", [False, True])
def test_runs_are_averaged_by_their_settings_and_drawn_beside_ours_or_alone(ours, finished, tmp_path):
    for seed, rate in [(0, 0.1), (1, 0.1), (0, np.float32(0.5))]:
        recorded(
            tmp_path / f"runs/{seed}-{rate}",
            seed=seed,
            settings={"actor_lr": 1, "planning_steps": rate, "sizes": (8, 8)},
        )
    recorded(tmp_path / "runs/other", "b", task={"rewards": [(4, 2), (0, 2)]})
    recorded(tmp_path / "runs/plain", "c")
    if ours:
        shutil.copytree(finished[0], tmp_path / "runs/ours")
    build.main([tmp_path / "runs"], tmp_path / "report")
    table = (tmp_path / "report/report.md").read_text().split("\n\n")[5]
    rows = [line.split(" | ")[1:3] for line in table.split("\n")[2:]]
    expected = [
        ["at rest --planning-steps 0.1", "2"],
        ["at rest --planning-steps 0.5", "1"],
        ["b --rewards 4,2 0,2", "1"],
        ["c", "1"],
    ]
    assert rows == [["PM-ScImp", "1"]] * ours + expected
    figure = next(loca.curve_figures(records.read([tmp_path / "runs"])[0]))[1]
    assert sum("n=" in (line.get_gid() or "") for line in figure.axes[0].lines) == 4 + ours


def test_its_rows_reach_wandb(tmp_path):
    code = f"import sys; sys.path[:0] = {[str(ROOT / 'tests'), str(ROOT / 'tests/experiment')]}\n"
    code += "import test_recorder; test_recorder.recorded('run', track=True)"
    variables = environment(WANDB_MODE="offline", HOME=str(tmp_path))
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, check=True, capture_output=True)
    assert wandb_history(tmp_path.glob("run/wandb/offline-*/*.wandb"), tmp_path) == read_metrics(tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "../up"}, "the name must"),
        ({"name": "dyna_q_reg"}, "our scripts"),
        ({"settings": {"seed": 1, "track": 2}}, "seed, track"),
        ({"eval_every": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(options, cause, tmp_path):
    with pytest.raises(envs.UserError, match=cause):
        recorded(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_a_missed_phase_is_named_and_a_used_folder_is_left_alone(tmp_path):
    with pytest.raises(envs.UserError, match="after every step"):
        recorded(tmp_path, every=3)
    with pytest.raises(envs.UserError, match="already holds a run"):
        recorded(tmp_path)
