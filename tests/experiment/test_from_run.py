"""--rewards as people type it, and --from-run."""

import shutil

import pytest
from conftest import ARM, ROOM, assert_same_run, launch, smoke_run, weights

from algos import dyna_q_reg
from envs.experiment.flags import parse
from envs.experiment.run import Run, read_config, read_metrics, read_summary

pytestmark = pytest.mark.usefixtures("short_evaluations")

SCRIPT, LATER = "dyna_q_pm_scimp", ["--rewards", "4,2", "0,2", "4,2", "--setup", "loca2", "--phase2-steps", 3000]


@pytest.mark.parametrize(
    "words", [["-4,2", "1,.5"], ["-4,2 1,0.5"], ["-4,", "2", "1", ",", "5e-1"], ["\N{MINUS SIGN}4.0,+2", "1,0.50"]]
)
def test_rewards_as_people_type_them(words):
    assert parse(dyna_q_reg.Args, {}, ["--rewards", *words, "--seed", "3"]).rewards == [[-4, 2], [1, 0.5]]


@pytest.mark.parametrize("typed", ["", "4 2 1 2", "4,2,1,2", "4,2 1", "4,2 3,5,2", "4,2 nan,2", "4;2", "1e99,2"])
def test_a_malformed_table_is_refused_before_anything_is_written(typed, tmp_path, capsys):
    with pytest.raises(SystemExit):
        smoke_run(SCRIPT, "--run-dir", tmp_path / "run", "--rewards", *typed.split())
    assert "T1,T2" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("script", "env"), [(SCRIPT, ROOM), ("planet_lofo", ARM)])
def test_an_agent_learns_the_same_from_rewards_32_times_as_large(script, env, tmp_path):
    for name, table in [("small", "0.125,0.0625"), ("large", "4,2")]:
        smoke_run(script, "--env", env, "--run-dir", tmp_path / name, "--rewards", table)
    small, large = weights(tmp_path / "small"), weights(tmp_path / "large")
    assert all(small[name].equal(large[name]) for name in large)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    smoke_run(SCRIPT, "--env", ROOM, "--setup", "loca1", "--run-dir", folder := tmp_path_factory.mktemp("parent"))
    return folder


def test_a_child_equals_the_run_made_from_nothing_even_if_its_copy_is_cut_short(parent, tmp_path, monkeypatch):
    def full_disk(self, source, name):
        return 1 / 0 if name == "checkpoint.pt" else copy(self, source, name)

    later, copy = [*LATER, "--burst-rounds", 1, "--alarm-threshold", 15], Run.copy
    smoke_run(SCRIPT, "--env", ROOM, "--run-dir", tmp_path / "whole", *later)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "copy", full_disk)
        launch(SCRIPT, "--from-run", parent, "--run-dir", tmp_path / "child", *later)
    launch(SCRIPT, "--from-run", parent, "--run-dir", tmp_path / "child", *later)
    assert_same_run(tmp_path / "child", tmp_path / "whole")
    assert read_config(tmp_path / "child")["parent"]["id"] == read_config(parent)["id"]
    assert len(list(tmp_path.glob("child/maps/phase[123].npz"))) == 3

    rows, summary = read_metrics(tmp_path / "child"), read_summary(tmp_path / "child")
    assert len(summary["alarm_steps"]) == 2 and max(row.get("clusters/evidence_2", 0) for row in rows) >= 15
    assert rows[0]["charts/updates"] == 300 + 2  # the embedding's, and the first round's
    assert rows[-1]["clusters/reward_2"] == pytest.approx(4, abs=0.3) and rows[-1]["clusters/size_2"] > 50


def test_a_parent_with_no_second_phase_gives_a_child_that_needs_it_no_more(tmp_path):
    script = "dreamer_lofo"
    smoke_run(script, "--run-dir", tmp_path / "whole")
    smoke_run(script, "--run-dir", tmp_path / "parent", "--phase2-steps", 0)
    launch(script, "--from-run", tmp_path / "parent", "--run-dir", tmp_path / "child")
    shutil.rmtree(tmp_path / "parent")
    (tmp_path / "child/summary.json").unlink()
    launch(script, "--from-run", tmp_path / "parent", "--run-dir", tmp_path / "child")
    assert_same_run(tmp_path / "child", tmp_path / "whole")


@pytest.mark.parametrize(
    ("script", "words", "cause"),
    [
        (SCRIPT, "--seed 2", r"--seed 1 \(not 2\)"),
        (SCRIPT, "--rewards 3,2 1,2", r"--rewards 4,2 \(not 3,2\)"),
        (SCRIPT, "--setup loca", "--setup loca1"),
        (SCRIPT, "--q-lr 1", "--q-lr"),
        (SCRIPT, "--from-run nowhere", "holds no run"),
        ("dyna_q_reg", "", "not of dyna_q_reg"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused_before_anything_is_written(script, words, cause, parent, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        launch(script, "--from-run", parent, "--run-dir", tmp_path / "child", *words.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("lost", "cause"), [("phase1.pt", "has no phase1.pt"), ("metrics.jsonl", "damaged"), ("replay/*", "damaged")]
)
def test_a_damaged_parent_is_refused_before_anything_is_written(lost, cause, parent, tmp_path):
    min(shutil.copytree(parent, tmp_path / "parent").glob(lost)).unlink()
    with pytest.raises(SystemExit, match=cause):
        launch(SCRIPT, "--from-run", tmp_path / "parent", "--run-dir", tmp_path / "child")
    assert not (tmp_path / "child").exists()
