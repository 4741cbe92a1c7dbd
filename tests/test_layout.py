import ast
import re
import subprocess
import sys

import pytest
from conftest import ROOT, environment

every_script = pytest.mark.parametrize("script", sorted(ROOT.glob("algos/*.py")), ids=lambda path: path.stem)


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@every_script
def test_a_script_imports_only_envs_from_the_project(script):
    siblings = {path.stem for path in ROOT.glob("algos/*.py")}
    assert not imports(script) & {"", "algos", "tools", "tests", *siblings}


@every_script
def test_learning_code_names_nothing_privileged(script):
    secret = {"phase", "phase_ends", "phase1_steps", "phase2_steps", "global_step", "setup", "schedule", "unwrapped"}
    secret |= {"true_return", "trapped", "angles", "in_zone", "fingertip", "evaluator"}
    harness = {"Args", "check", "require_wandb_account", "tracking", "train", "main"}
    for node in ast.parse(script.read_text()).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name not in harness:
            words = {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}
            assert not words & secret, node.name


def test_envs_holds_no_agent_library():
    for module in ROOT.glob("envs/*.py"):
        assert not imports(module) & {"torch", "wandb", "algos", "tools"}, module


def test_the_manuals_example_gives_a_verdict():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    process = subprocess.run([sys.executable, "-c", example], env=environment(), capture_output=True, text=True)
    assert "'verdict': 'no-assessment'" in process.stdout, process.stderr


@pytest.mark.parametrize("family", sorted({path.stem.partition("_")[0] for path in ROOT.glob("algos/*.py")}))
def test_the_same_name_is_the_same_code_among_siblings(family):
    first_seen = {}
    for script in sorted(ROOT.glob(f"algos/{family}_*.py")):
        lines = script.read_text().splitlines()
        for node in ast.parse(script.read_text()).body:
            name = node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", None)
            if name not in (None, "Args", "PRESETS", "check", "train", "main"):
                code = lines[
                    min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1 : node.end_lineno
                ]
                assert first_seen.setdefault(name, code) == code, f"{name} in {script.name} differs from a sibling's"
    assert first_seen
