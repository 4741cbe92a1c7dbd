import ast
import re
import subprocess
import sys

import pytest
from conftest import ROOT, environment


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("script", sorted(ROOT.glob("algos/*.py")), ids=lambda path: path.stem)
def test_a_script_imports_only_envs_from_the_project(script):
    siblings = {path.stem for path in ROOT.glob("algos/*.py")}
    assert not imports(script) & {"", "algos", "tools", "tests", *siblings}


def test_envs_holds_no_agent_library():
    for module in ROOT.glob("envs/*.py"):
        assert not imports(module) & {"torch", "wandb", "algos", "tools"}, module


def test_the_manuals_example_gives_a_verdict():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    process = subprocess.run([sys.executable, "-c", example], env=environment(), capture_output=True, text=True)
    assert "'verdict': 'no-assessment'" in process.stdout, process.stderr
