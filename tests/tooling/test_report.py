"""The local report and the wandb one."""

import csv
import errno
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, TMAZE, environment, launch, wandb_history
from matplotlib.figure import Figure
from scipy import stats

from envs.errors import UserError
from envs.experiment.run import read_config, read_metrics, read_summary, script_digest
from tools import style
from tools.plot import learning_curve
from tools.report import build as report
from tools.report import loca as report_loca
from tools.report import records, wandb_report
from tools.report import tmaze as report_tmaze


@pytest.fixture
def clone(finished, tmp_path):
    """Makes copies of a real run in tmp_path/runs, with another seed, phase-2 score, script or settings."""

    def make(name, seed=1, score=None, algo=None, **settings):
        skipped = shutil.ignore_patterns("replay", "*.pt")
        folder = shutil.copytree(finished[0], tmp_path / "runs" / name, ignore=skipped)
        config, summary, rows = read_config(folder), read_summary(folder), read_metrics(folder)
        config |= {
            "id": name,
            "algo": algo or config["algo"],
            "settings": config["settings"] | settings | {"seed": seed},
        }
        if score is not None:
            summary["phase2_score"] = summary["phase_scores"][1] = score
            rows[-1]["eval/score"] = rows[-1]["eval/episodic_return"] = score
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_interval_is_students():
    assert records.interval([1, 2, 3]) == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-4)
    assert np.isnan(records.interval([5])[1])


def test_seeds_are_averaged_and_other_settings_never_are(clone, tmp_path):
    for seed, score in enumerate([0.1, 0.2, 0.3]):
        clone(f"plain{seed}", seed, score)
    clone("varied", 0, 0.9, horizon=5, reset_behaviour=False)
    found, left_out = records.read([tmp_path / "runs"])
    plain, varied = report_loca.experiments(found)
    assert not left_out and len(plain) == 3 and varied[0].variant == "--no-reset-behaviour --horizon 5"
    assert "| 0.20 ± 0.25 |" in report_loca.summary_table([plain])

    curves, variants = (figure.axes[0] for _, figure in report_loca.curve_figures(found))
    assert [line.get_ydata()[-1] for line in curves.lines if "n=" in line.get_label()] == pytest.approx([0.2])
    assert [line.get_ydata()[-1] for line in variants.lines if "n=" in line.get_label()] == pytest.approx([0.2, 0.9])
    assert next(line for line in curves.lines if line.get_label() == "switch").get_xdata()[0] == 32_000

    records.save(found, {}, tmp_path)
    assert [row["phase2_score"] for row in rows_of(tmp_path / "summary.csv")] == ["0.1", "0.2", "0.3"]
    assert [row["phase2_score"] for row in rows_of(tmp_path / "variants.csv")] == ["0.9"]


def test_a_run_with_three_phases_and_negative_rewards_is_reported_and_drawn(tmp_path):
    flags = "--preset smoke --env minigrid-loca --rewards 4,2 -1,-2 3,6 --epsilon 1".split()  # noqa: SIM905
    launch("dyna_q_reg", *flags, "--run-dir", tmp_path)
    (run,), summary = records.read([tmp_path])[0], read_summary(tmp_path)
    assert run.variant.startswith("--rewards 4,2 -1,-2 3,6")
    assert ", ".join(f"{score:.2f}" for score in summary["phase_scores"][1:]) in report_loca.summary_table([[run]])
    ((_, figure),) = report_loca.curve_figures([run])
    for axes, style_of_change in [(figure.axes[0], ":"), (learning_curve(tmp_path).axes[0], "--")]:
        drawn = [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == style_of_change]
        assert drawn == [change["step"] for change in summary["changes"]] and len(drawn) == 2
        assert axes.get_ylim()[0] <= min(run.curve["return"])


def test_unfinished_damaged_and_repeated_runs_are_named_and_left_out(clone, tmp_path):
    clone("a good one")
    clone("repeated")
    (clone("unfinished", 2) / "summary.json").unlink()
    (clone("no config", 3) / "config.json").unlink()
    (clone("cut summary", 4) / "summary.json").write_text('{"phase1_sc')
    (clone("empty summary", 5) / "summary.json").write_text("{}")
    (clone("lost rows", 6) / "metrics.jsonl").write_text("")
    (clone("list config", 7) / "config.json").write_text("[]")
    found, left_out = records.read([tmp_path / "runs"])
    assert [run.id for run in found] == ["a good one"] and len(left_out) == 7
    for folder in (tmp_path / "runs").iterdir():
        assert any(str(folder) in reason for reason in left_out)


def test_a_report_is_redrawn_from_its_own_small_files_and_shows_a_readers_script_as_text(clone, tmp_path):
    clone("ours")
    clone("theirs", algo="=my|<b>$x^$")
    report.main([tmp_path / "runs"], first := tmp_path / "first")
    shutil.rmtree(tmp_path / "runs")
    report.main([first], second := tmp_path / "second")
    files = [path.relative_to(first) for path in first.rglob("*.*") if path.suffix != ".npz"]
    assert len(files) == 6 and all((first / name).read_bytes() == (second / name).read_bytes() for name in files)
    assert r"Dreamer =my\|\<b\>\$x^\$" in (first / "report.md").read_text()
    assert rows_of(first / "summary.csv")[0]["algo"].startswith("'=")


def test_a_report_needs_runs_and_overwrites_nobody_elses_files(clone, tmp_path):
    with pytest.raises(UserError, match="no finished run"):
        report.main([tmp_path], tmp_path / "out")
    for name in ("summary.csv", "report.md"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(UserError, match=f"{name} that is not a report's"):
            report.main([clone(name)], tmp_path)
        assert (tmp_path / name).read_text() == "mine"
        (tmp_path / name).unlink()


def test_replacing_a_report_loses_no_run_and_leaves_no_stale_figure(clone, tmp_path):
    runs, varied = clone("plain").parent, clone("varied", horizon=5)
    report.main([runs], runs)
    shutil.rmtree(varied)
    report.main([runs], runs)
    assert [run.id for run in records.read_saved(runs)] == ["plain"] and not list(runs.glob("figures/variants*"))
    assert len(records.read(list(runs.glob("replaced-*")))[0]) == 2


def test_a_report_that_cannot_be_written_leaves_the_earlier_one_whole(clone, tmp_path, monkeypatch):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    report.main([clone("a")], out := tmp_path / "out")
    before = contents()
    monkeypatch.setattr(Figure, "savefig", full_disk)
    for folder in (out, tmp_path / "new"):
        with pytest.raises(UserError, match=f"cannot write {folder}: No space"):
            report.main([out, clone(folder.name, 2)], folder)
    assert contents() == before and not list((tmp_path / "new").iterdir())


def test_runs_of_an_earlier_version_of_a_script_stand_apart_unless_edits_are_ignored(clone, tmp_path):
    clone("now", 1)
    config = clone("then", 2) / "config.json"
    config.write_text(config.read_text().replace(script_digest("dreamer_pm_scimp"), "0badc0de"))
    apart, together = (report_loca.experiments(records.read([tmp_path], ignore)[0]) for ignore in (False, True))
    assert [style.label(run) for (run,) in apart] == ["PM-ScImp", "PM-ScImp (earlier script 0badc0de)"]
    assert [len(runs) for runs in together] == [2]


def test_a_run_counts_once_even_if_its_saved_record_lacks_a_newer_flag(clone, tmp_path):
    (record,), _ = records.read([folder := clone("a")])
    del record.settings["embedding_rounds"]
    (saved := tmp_path / "saved").mkdir()
    records.save([record], {}, saved)
    assert [(run.id, run.variant) for run in records.read([folder, saved])[0]] == [("a", "")]


def test_linked_runs_are_found_and_those_of_a_lost_script_are_told_apart(clone, tmp_path):
    (links := tmp_path / "links").mkdir()
    (links / "config.json").write_text("{}")
    (links / "loop").symlink_to(links)
    for horizon in (4, 5):
        (links / str(horizon)).symlink_to(clone(str(horizon), algo="gone", horizon=horizon))
    found, left_out = records.read([links])
    assert [style.label(run) for run in found] == ["gone --horizon 4", "gone --horizon 5"] and not left_out


def test_the_published_table_is_that_of_the_published_runs(tmp_path):
    found, _ = records.read([ROOT / "results"])
    records.save(found, {}, tmp_path)
    assert rows_of(tmp_path / "summary.csv") == rows_of(ROOT / "results/summary.csv") != []


def test_the_t_mazes_tables_and_figures(tmp_path):
    short = "--total-steps", 400, "--num-seeds", 4
    for agent in ("ap", "uniform", "q-learning"):
        launch(TMAZE, *short, "--agent", agent, "--run-dir", tmp_path / agent, "--log-every", 50)
    launch(TMAZE, *short, "--agent", "uniform", "--run-dir", tmp_path / "another maze", "--swap-period", 5)
    totals = [read_summary(tmp_path / agent)["total_reward"] for agent in ("q-learning", "uniform", "ap")]
    report.main([tmp_path], tmp_path / "report")
    gap, p_value = np.mean(totals[2]) - np.mean(totals[1]), stats.tukey_hsd(*totals).pvalue[1, 2]
    row = f"| AP − Uniform | {gap:.0f} | {p_value:.3f} |"
    assert row in (tmp_path / "report/report.md").read_text()
    assert len(list(tmp_path.glob("report/figures/tmaze_*.png"))) == 3
    (runs,) = report_tmaze.comparisons(records.read([tmp_path])[0]).values()
    assert [run.curve["rate"][-1] for run in runs] == pytest.approx(np.mean(totals, 1) / 400, abs=1e-5)


def test_no_two_agents_share_a_colour():
    assert len({colour for _, colour in style.AGENTS.values()} | set(style.OTHER_COLOURS)) == 12


def test_a_finished_run_is_uploaded_with_its_rows_maps_and_videos_but_only_with_track(clone, tmp_path):
    folder, variables = clone("abc123"), environment(WANDB_MODE="offline", HOME=str(tmp_path))
    command = [sys.executable, "-m", "tools.report.wandb_report", folder]
    assert "add --track" in subprocess.check_output(command, env=variables, text=True)
    assert not (folder / "wandb").exists()
    subprocess.run([*command, "--track"], env=variables, check=True)
    (part,) = folder.glob("wandb/offline-run-*/run-abc123.wandb")
    assert wandb_history([part], tmp_path) == read_metrics(folder)
    assert sorted(path.suffix for path in part.parent.glob("files/media/*/*")) == [".gif", ".gif", ".png", ".png"]
    assert b"dreamer_pm_scimp/reacher-loca/loca" in part.read_bytes()


def test_the_wandb_report_has_a_run_set_for_each_experiment(clone, tmp_path):
    clone("a", 1), clone("b", 2), clone("c", 1, horizon=5)
    built = wandb_report.build(records.read([tmp_path / "runs"])[0], "project", "team")
    (panels,) = (block for block in built.blocks if hasattr(block, "runsets"))
    sets = panels._to_model().model_dump(by_alias=True, exclude_none=True)["metadata"]["runSets"]
    assert [each["name"] for each in sets] == ["PM-ScImp", "PM-ScImp --horizon 5"]
    filters = [(each["key"]["name"], each["op"], each["value"]) for one in sets for each in one["filters"]["filters"]]
    assert filters == [("name", "IN", ["a", "b"]), ("name", "IN", ["c"])]  # the service calls a run's id its name
