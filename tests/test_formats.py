"""Run folders of every released format must keep opening. tests/formats holds a tiny run of each script in each."""

import importlib
import tarfile

import pytest
from conftest import COSTS, ROOT

from envs.flags import parse
from envs.run import FORMAT_VERSION, read_metrics, read_summary


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_run_folder_resumes_whole_and_evaluates(version, tmp_path, capsys):
    with tarfile.open(ROOT / f"tests/formats/{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folders = list(tmp_path.iterdir())
    assert folders
    for folder in folders:
        script = importlib.import_module(f"algos.{folder.name}")
        rows, summary = read_metrics(folder), read_summary(folder)
        (folder / "summary.json").unlink()  # as if it had been killed just after its last checkpoint
        for extra in [[], ["--evaluate"]][: 1 + hasattr(script.Args, "evaluate")]:
            script.main(parse(script.Args, getattr(script, "PRESETS", {}), ["--run-dir", str(folder), *extra]))
            assert ("phase 2: score" if extra else "resuming at step") in capsys.readouterr().out
        assert read_metrics(folder) == rows
        assert read_summary(folder) | dict.fromkeys(COSTS) == summary | dict.fromkeys(COSTS)
