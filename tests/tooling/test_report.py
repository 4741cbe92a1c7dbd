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
from envs.experiment.run import read_config, read_metrics, read_summary
from tools import style
from tools.plot import learning_curve
from tools.report import build as report
from tools.report import loca as report_loca
from tools.report import records, wandb_report
from tools.report import tmaze as report_tmaze


@pytest.fixture
def clone(finished, tmp_path):
    """Makes copies of a real run in tmp_path/runs, with another seed, phase-2 score, script or settings."""

    def make(name, seed=1, score=None, algo=None, code=(), **settings):
        skipped = shutil.ignore_patterns("replay", "*.pt")
        folder = shutil.copytree(finished[0], tmp_path / "runs" / name, ignore=skipped)
        config, summary, rows = read_config(folder), read_summary(folder), read_metrics(folder)
        config |= {
            "id": name,
            "code": [config["code"][0] | each for each in code or [{}]],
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


def means(axes):
    return [line for line in axes.lines if "n=" in (line.get_gid() or "")]


def test_the_interval_is_students():
    assert records.interval([1, 2, 3]) == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-4)
    assert np.isnan(records.interval([5])[1])


def test_recovery_and_steps_to_adapt_are_medians(clone, tmp_path):
    for seed, score in enumerate([0.1, 0.2, 0.9]):
        clone(f"run{seed}", seed, score)
    found, _ = records.read([tmp_path / "runs"])
    for run, steps in zip(found, [400, 500, 9000], strict=True):
        run.summary["changes"][0]["steps_to_adapt"] = steps
        run.curve["optimum"][-1] = 2
    header, (row,) = report_loca.summary_table([found])
    assert row[header.index("Steps to adapt")] == "500"

    (axes,) = report_loca.recovery(report_loca.comparisons(found)).axes
    steps, scores = axes.lines[0].get_data()
    assert scores[-1] == pytest.approx(0.1) and steps[0] > 0
    assert steps[-1] == found[0].curve["steps"][-1] - found[0].summary["switch_step"]


def test_seeds_are_averaged_and_other_settings_never_are(clone, tmp_path):
    for seed, score in enumerate([0.1, 0.2, 0.3]):
        clone(f"plain{seed}", seed, score)
    clone("varied", 0, 0.9, horizon=5, reset_behaviour=False)
    found, left_out = records.read([tmp_path / "runs"])
    plain, varied = report_loca.experiments(found)
    assert not left_out and len(plain) == 3 and varied[0].variant == "--no-reset-behaviour --horizon 5"
    assert "| 3 | 0 of 3 |" in (table := str(report_loca.summary_table([plain]))) and "| 0.20 (0.10 to 0.30) |" in table

    curves, variants = (figure.axes[0] for _, figure in report_loca.curve_figures(found))
    assert [line.get_ydata()[-1] for line in means(curves)] == pytest.approx([0.2])
    assert [line.get_ydata()[-1] for line in means(variants)] == pytest.approx([0.2, 0.9])
    assert len({line.get_color() for line in means(variants)}) == 2
    assert [line.get_ydata()[-1] for line in curves.lines[:3]] == [0.1, 0.2, 0.3]  # each seed
    band = curves.collections[0].get_paths()[0].vertices
    assert sorted(set(band[band[:, 0] == band[:, 0].max(), 1])) == [0.1, 0.3]  # not 0.2 ± 0.25
    assert [line.get_xdata()[0] for line in curves.lines if line.get_linestyle() == ":"] == [32_000]
    assert {"optimum", "random policy"} <= {line.get_gid() for line in curves.lines}

    records.save(found, {}, tmp_path)
    assert [row["phase2_score"] for row in rows_of(tmp_path / "summary.csv")] == ["0.1", "0.2", "0.3"]
    assert [row["phase2_score"] for row in rows_of(tmp_path / "variants.csv")] == ["0.9"]


def test_a_run_with_three_phases_and_negative_rewards_is_reported_and_drawn(tmp_path):
    flags = "--preset smoke --env minigrid-loca --rewards 4,2 -1,-2 3,6 --epsilon 1".split()  # noqa: SIM905
    launch("dyna_q_reg", *flags, "--run-dir", tmp_path)
    (run,), summary = records.read([tmp_path])[0], read_summary(tmp_path)
    assert run.variant.startswith("--rewards 4,2 -1,-2 3,6")
    assert (
        ", ".join(f"{score:z.2f}" for score in summary["phase_scores"][1:]) in report_loca.summary_table([[run]])[1][0]
    )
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
    assert len(files) == 8 and all((first / name).read_bytes() == (second / name).read_bytes() for name in files)
    assert r"| =my\|\<b\>\$x^\$ " in (first / "report.md").read_text()
    assert r"& =my$|$$<$b$>$\$x\textasciicircum{}\$ " in (first / "tables.tex").read_text()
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


def test_runs_of_other_code_stand_apart_and_say_how_unless_edits_are_ignored(clone, tmp_path):
    clone("now", 1), clone("script", 2, code=[{"script": "a"}]), clone("env", 3, code=[{"env": "b"}])
    clone("resumed", 4, code=[{"script": "a"}, {}])
    apart, together = (report_loca.experiments(records.read([tmp_path], ignore)[0]) for ignore in (False, True))
    present = records.present_code("dreamer_pm_scimp", "reacher-loca")["script"]
    notes = ["", " (env b)", " (script a)", f" (script a then {present})"]
    assert [style.label(run) for (run,) in apart] == [f"PM-ScImp{note}" for note in notes]
    assert [len(runs) for runs in together] == [4]

    (saved := tmp_path / "saved").mkdir()
    records.save(together[0], {}, saved)
    assert len(report_loca.experiments(records.read([saved])[0])) == 4


def test_a_lengthened_copy_and_its_original_both_survive_in_a_saved_report(clone, tmp_path):
    clone("a").rename(tmp_path / "runs/original"), clone("a", phase2_steps=9000)
    records.save(records.read([tmp_path / "runs"])[0], {}, tmp_path / "runs/a/maps")
    assert len(records.read([tmp_path / "runs/a/maps"])[0]) == 2


def test_agents_that_were_only_run_off_their_presets_share_a_figure(clone, tmp_path):
    clone("a", horizon=5), clone("b", algo="dreamer_reg", horizon=5)
    ((_, figure),) = report_loca.curve_figures(records.read([tmp_path])[0])
    assert len(means(figure.axes[0])) == 2


def test_another_precision_is_a_variant(clone, tmp_path):
    clone("a"), clone("b", 2, matmul_precision="medium")
    assert {run.variant for run in records.read([tmp_path])[0]} == {"", "--matmul-precision medium"}


def test_a_run_of_new_code_neither_replaces_a_published_one_nor_joins_its_mean(clone, tmp_path):
    published, _ = records.read([ROOT / "results"])
    first = next(run for run in published if run.algo == "dreamer_pm_scimp" and not run.variant and run.curve)
    settings = {name: value for name, value in first.settings.items() if name != "seed"}
    mine = clone("mine", first.settings["seed"], 0.0, code=[{"script": "edited"}], **settings)
    found, left_out = records.read([ROOT / "results", mine])
    assert len(found) == len(published) + 1 and not left_out
    assert [
        len(runs)
        for runs in report_loca.experiments([run for run in found if not run.is_tmaze])
        if runs[0].id == "mine"
    ] == [1]


def test_a_report_that_kept_no_digests_stays_whole_and_apart(clone, tmp_path):
    clone("a", 1), clone("b", 2)
    records.save(records.read([tmp_path / "runs"])[0], {}, tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "runs.jsonl").read_text().splitlines()]
    (old := tmp_path / "old").mkdir()
    text = "".join(json.dumps({k: v for k, v in line.items() if k != "code"}) + "\r\n" for line in lines)
    (old / "runs.jsonl").write_text(text, "utf-8-sig")
    found, _ = records.read([old, clone("c", 3)])
    assert [[run.id for run in runs] for runs in report_loca.experiments(found)] == [["c"], ["a", "b"]]


def test_nested_runs_are_reported_and_copied_or_vanished_ones_are_named(clone, tmp_path):
    parent = clone("parent")
    clone("child", 2).rename(parent / "child")
    shutil.copytree(parent / "child", parent / "copy")
    report.main([parent, gone := clone("vanished", 3)], tmp_path / "runs")
    shutil.rmtree(gone)
    found, left_out = records.read([tmp_path / "runs"])
    assert [run.id for run in found] == ["parent", "child"]
    assert "vanished" in left_out[0] and f"{parent / 'copy'} repeats" in left_out[1]


@pytest.mark.parametrize("name", ["phase2_score", "wall_seconds", "seed", "phase_scores", "return"])
def test_text_for_a_number_in_a_saved_report_is_a_short_error(name, clone, tmp_path):
    (record,), _ = records.read([clone("a")])
    part = next(each for each in (record.summary, record.settings, record.curve) if name in each)
    part[name] = ["high", 1] if isinstance(part[name], list) else "high"
    (out := tmp_path / "out").mkdir()
    (out / "runs.jsonl").write_text(json.dumps({k: v for k, v in vars(record).items() if k not in records.UNSAVED}))
    with pytest.raises(UserError, match=r"runs\.jsonl is damaged"):
        report.main([out], tmp_path / "new")


def test_a_sweep_with_a_missing_map_the_users_labels_and_pdfs_over_a_page_in_another_encoding(clone, tmp_path):
    for seed, (horizon, score) in enumerate([(3, 0.2), (3, 0.4), (10, 0.5), (2, 0.1)]):
        (clone(str(seed), seed, score, horizon=horizon) / "maps/phase1.npz").unlink()
    clone("other", algo="dreamer_mine")
    (out := tmp_path / "out").mkdir()
    records.save(records.read([tmp_path / "runs/0"])[0], {}, out)
    (out / "report.md").write_text("± é", "cp1252")
    report.main([tmp_path / "runs"], out, pdf=True, algo=("dreamer_pm",), label=("dreamer_pm_scimp=_50% a=b",))
    page = (out / "report.md").read_text()
    rows = [
        r"| \_50% a=b | " + row
        for row in ("2 | 1 | 0 of 1 | 0.10 |", "3 | 2 | 0 of 2 | 0.30 (0.20 to 0.40) |", "10 | 1")
    ]
    assert "\n".join(rows) in page and "mine" not in page
    assert r"\_50\% a=b -{}-{}horizon 10 &" in (out / "tables.tex").read_text()
    assert {path.stem.partition("_")[0] for path in out.glob("figures/*.pdf")} == {
        "recovery",
        "curves",
        "variants",
        "sweep",
        "maps",
    }
    pdf = next(out.glob("figures/sweep*.pdf")).read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf  # 3.25 inches
    for wrong in ({"algo": ("ppo",)}, {"env": ("pong",)}, {"label": ("PPO=x",)}, {"label": ("PM-ScImp",)}):
        with pytest.raises(UserError, match=f"--{next(iter(wrong))} .* one of"):
            report.main([tmp_path / "runs"], out, **wrong)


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
    assert len(list(tmp_path.glob("report/figures/tmaze_*.png"))) == 4
    (runs,) = report_tmaze.comparisons(records.read([tmp_path])[0]).values()
    assert [run.curve["rate"][-1] for run in runs] == pytest.approx(np.mean(totals, 1) / 400, abs=1e-5)


def test_no_two_agents_share_a_colour():
    assert len({colour for _, colour in style.AGENTS.values()} | set(style.OTHER_COLOURS)) == 12


def test_a_finished_run_is_uploaded_with_its_rows_maps_and_videos_but_only_with_track(clone, tmp_path):
    folder, variables = clone("abc123"), environment(WANDB_MODE="offline", HOME=str(tmp_path))
    command = [sys.executable, "-m", "tools.report.wandb_report", folder]
    assert "add --track" in subprocess.check_output(command, env=variables, text=True)
    assert not (folder / "wandb").exists()
    for _ in range(2):
        subprocess.run([*command, "--track"], env=variables, check=True)
    part, again = sorted(folder.glob("wandb/offline-run-*/run-abc123.wandb"))
    assert wandb_history([part, again], tmp_path) == read_metrics(folder)  # no row twice
    assert sorted(path.suffix for path in part.parent.glob("files/media/*/*")) == [".gif", ".gif", ".png", ".png"]
    assert b"dreamer_pm_scimp/reacher-loca/loca" in part.read_bytes()


def test_the_wandb_report_has_a_run_set_for_each_experiment(clone, tmp_path):
    clone("a", 1), clone("b", 2), clone("c", 1, horizon=5)
    built = wandb_report.build(records.read([tmp_path / "runs"])[0], "project", "team")
    (panels,) = (block for block in built.blocks if hasattr(block, "runsets"))
    sets = panels._to_model().model_dump(by_alias=True, exclude_none=True)["metadata"]["runSets"]
    colours = panels._to_model().metadata.custom_run_colors
    keys = [f"{each['id']}-{key['section']}:{key['name']}" for each in sets for key in each["grouping"]]
    assert [*colours] == [f"{key}:dreamer_pm_scimp/reacher-loca/loca" for key in keys] and len({*colours.values()}) == 2
    assert [each["name"] for each in sets] == ["PM-ScImp", "PM-ScImp --horizon 5"]
    filters = [(each["key"]["name"], each["op"], each["value"]) for one in sets for each in one["filters"]["filters"]]
    assert filters == [("name", "IN", ["a", "b"]), ("name", "IN", ["c"])]  # the service calls a run's id its name
