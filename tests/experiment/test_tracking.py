"""What --track asks of wandb's service, which a stand-in plays here. test_runs.py has the real library, offline."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import wandb
from conftest import ROOM, launch, smoke_run, stop_at_each_row

from envs.experiment import tracking
from envs.experiment.run import read_metrics
from tools.report import wandb_report

pytestmark = pytest.mark.usefixtures("short_evaluations")


@pytest.fixture
def service(monkeypatch):
    def init(id, **_):
        assert id not in service.deleted
        rows = service.rows.setdefault(id, [])
        tracker = Mock(id=id, summary=dict(rows[-1]) if rows else {}, log=rows.append)
        service.trackers.append(tracker)
        return tracker

    def run(path):
        if path.rpartition("/")[2] not in service.rows:
            raise wandb.errors.CommError(f"Could not find run {path}")

    service = SimpleNamespace(rows={}, deleted=[], trackers=[], reports=[])
    monkeypatch.setattr(tracking, "with_media", lambda row: row)
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", lambda prompt: True)
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "Api", lambda: Mock(run=run, reports=lambda _: service.reports, default_entity="team"))
    return service


def test_a_stop_is_no_failure_and_a_deleted_run_comes_back_whole_under_a_new_id(service, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at_each_row(patch)
        smoke_run("dyna_q_reg", "--env", ROOM, "--run-dir", tmp_path, "--track")
    assert [call[0] for call in service.trackers[0].method_calls[-2:]] == ["mark_preempting", "finish"]
    service.deleted, service.rows = [*service.rows], {}
    launch("dyna_q_reg", "--run-dir", tmp_path)
    (rows,) = service.rows.values()
    assert [row["global_step"] for row in rows] == [row["global_step"] for row in read_metrics(tmp_path)]
    service.trackers[1].finish.assert_called_once_with(exit_code=0)


def test_uploading_again_adds_no_row_and_no_report(service, tmp_path, monkeypatch):
    def save(report):
        assert next(iter(service.rows)) in str(report.blocks[2].runsets[0].filters)
        service.reports += [SimpleNamespace(id="first", display_name=report.title)] * (report.id != "first")
        return SimpleNamespace(url="")

    monkeypatch.setattr(wandb_report.wr.Report, "save", save)
    smoke_run("dyna_q_reg", "--env", ROOM, "--run-dir", tmp_path, "--track")
    for _ in range(2):
        wandb_report.main([tmp_path], track=True)
    assert [len(rows) for rows in service.rows.values()] == [len(read_metrics(tmp_path))] and len(service.reports) == 1
