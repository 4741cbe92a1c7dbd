"""Which code made a run."""

import shutil
import subprocess
import sys

import pytest
from conftest import ROOM, ROOT, environment

from envs.experiment import provenance
from envs.experiment.run import Run, read_config

SCRIPT = '"""About."""\nimport helper\n\n\ndef f(x):\n    """Doubles."""\n    return helper.g(2 * x, "a")  # why\n'


@pytest.mark.parametrize(
    ("name", "text", "same"),
    [
        ("mine.py", "\ufeffimport helper\r\ndef f( x ):\r\n\treturn (helper.g(2*x,\r\n 'a',))", True),
        ("unused.py", "x = 1", True),
        ("mine.py", SCRIPT.replace("2 *", "3 *"), False),
        ("mine.py", SCRIPT.replace('"a"', '"b"'), False),
        ("parts/deep.py", "g = max", False),
    ],
)
def test_a_digest_sees_what_is_computed_and_imported_and_nothing_else(name, text, same, tmp_path):
    (tmp_path / "parts").mkdir()
    for file, first in [("mine.py", SCRIPT), ("helper.py", "from parts.deep import g"), ("parts/deep.py", "g = min")]:
        (tmp_path / file).write_text(first)
    before = provenance.script_digest(tmp_path / "mine.py")
    (tmp_path / name).write_bytes(text.encode())
    assert (provenance.script_digest(tmp_path / "mine.py") == before) == same


def test_an_edit_to_envs_changes_the_digests_of_the_environments_that_it_touches(tmp_path):
    def digests():
        code = "from envs.experiment.provenance import *; print(*map(environment_digest, sys.argv[1:]))"
        command = sys.executable, "-c", code, ROOM, "mountaincar-loca", "CartPole-v1", "tmaze"
        return subprocess.check_output(command, cwd=tmp_path, env=environment(PYTHONPATH=str(tmp_path))).split()

    shutil.copytree(ROOT / "envs", tmp_path / "envs")
    before = digests()
    assert before[0].decode() == provenance.environment_digest(ROOM)  # wherever the checkout is
    for file, changed in [("domains/value_iteration", [1, 1, 0, 0]), ("loca", [1, 1, 1, 0]), ("errors", [0] * 4)]:
        with (tmp_path / f"envs/{file}.py").open("a") as source:
            source.write("EDITED = 1\n")
        after = digests()
        assert [old != new for old, new in zip(before, after, strict=True)] == changed
        before = after


def test_a_run_that_carries_on_after_an_edit_records_both_versions(tmp_path):
    for text in ("x = 1", "x = 1  # the same", "x = 2", "x = 2"):
        (script := tmp_path / "mine.py").write_text(text)
        with Run("mine", {"run_dir": tmp_path / "run", "env": ROOM}, script) as run:
            run.carry_on()
    first, second = read_config(tmp_path / "run")["code"]
    assert first["script"] != second["script"] and first["env"] == second["env"]


REGISTERING = """
import gymnasium as gym, numpy as np, parts
from gymnasium.envs.registration import WrapperSpec
options = {"walls": {"north", "south", "east"}, "pay": lambda: 1, "grid": np.arange(5000)}
gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", kwargs=options,
             additional_wrappers=(WrapperSpec("Wrap", "wrap:Wrap", {}),))
"""


def test_an_environments_digest_sees_all_that_its_registration_names_and_is_the_same_in_every_process(tmp_path):
    def digest(hash_seed):
        code = "from envs.experiment.provenance import *; print(environment_digest('mine:Mine-v0'))"
        variables = environment(PYTHONHASHSEED=str(hash_seed), PYTHONDONTWRITEBYTECODE="1")
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)

    sources = {"mine.py": REGISTERING, "parts.py": "x = 1", "wrap.py": "class Wrap:\n    factor = 1"}
    for name, text in sources.items():
        (tmp_path / name).write_text(text)
    (before,) = found = {digest(1), digest(2)}
    for name, text in sources.items():
        (tmp_path / name).write_text(text.replace("1", "2"))
        found.add(digest(1))
    assert len(found - {before}) == 3


def test_a_script_elsewhere_counts_ours_that_it_imports_and_an_installed_one_no_library(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "ROOT", root := tmp_path / "site-packages")
    (root / "algos").mkdir(parents=True)
    for path in (mine := tmp_path / "mine.py", ours := root / "algos/ours.py", root / "library.py"):
        path.write_text("import library\nfrom algos import ours")
    assert provenance.with_imports(mine, tmp_path) == {mine, ours}
