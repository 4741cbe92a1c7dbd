"""The rules that the scripts we ship keep to."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from conftest import EACH_SCRIPT, ROOT, SHIPPED, environment, play

from envs.experiment.checkpoint import weights

# Where siblings differ on purpose. Any other function, method or constant that two of them share is the same code.
CONTRIBUTIONS = {
    "train", "PRESETS", "Args.check", "Args.activations", "model_losses",
    "Replay.__init__", "Replay.add", "Replay.sample", "Model.__init__", "Model.forward",
    "WorldModel.__init__", "WorldModel.reward", "Agent.__init__", "Agent.batch", "Agent.frames",
    "Agent.reward", "Agent.with_hard_examples", "Agent.learn_model",
    "Agent.predict", "Agent.plan", "Agent.predict_rewards",
}  # fmt: skip
PIXEL_PARTS = "Replay.", "Agent.discover"
COMMON_PARTS = "LocalBuffer.", "locality_loss", "contrastive_loss", "draw_evenly", "fit", "compiled"
COMMON_PARTS += "Partition.", "Detector.", "choose_clusters", "usual_reward", "denoise", "robust_std", "Replay.clear"
COMMON_PARTS += "MAX_PARTIAL", "MIN_DEVIATION", "USUAL_DEVIATIONS", "EMBEDDING_NATS", "CORE", "EPISODE_VOTES"


def parsed(name):
    return ast.parse((ROOT / f"algos/{name}.py").read_text())


def imports(tree):
    names = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "." for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def definitions(name):
    for node in parsed(name).body:
        if isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{each.name}", each) for each in node.body if isinstance(each, ast.FunctionDef))
        elif isinstance(node, ast.FunctionDef | ast.Assign):
            yield getattr(node, "name", None) or ast.unparse(node.targets[0]), node


@pytest.mark.parametrize("script", SHIPPED)
def test_a_script_imports_only_envs_from_the_project(script):
    assert not imports(parsed(script)) & {"", "algos", "tools", "tests", *SHIPPED}


@pytest.mark.parametrize("script", SHIPPED)
def test_learning_code_names_nothing_privileged(script):
    secret = {"phase", "phase_ends", "phase1_steps", "phase2_steps", "global_step", "setup", "schedule", "unwrapped"}
    secret |= {"true_return", "trapped", "angles", "in_zone", "fingertip", "evaluator", "record", "progress"}
    secret |= {"later_starts", "task", "pays", "first_eval"}
    for name, node in definitions(script):
        assert "args.rewards" not in ast.unparse(node)
        assert not {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)} & secret, name


@pytest.mark.parametrize(("script", "env"), [pair for pair in EACH_SCRIPT if "pm_scimp" in pair[0]])
def test_the_agent_cannot_tell_when_the_switch_will_come(script, env):
    switch, found = 12_000 if script.startswith("dyna_q") else 32_000, []
    for later in (0, 3000):
        flags = f"--env {env} --phase1-steps {switch + later} --phase2-steps {4000 - later}"
        found.append(list(weights(play(script, flags, lambda run: run.schedule.global_step >= switch).agent)))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("families", "parts"),
    [("dyna_q", ""), ("dreamer", ""), ("planet", ""), ("", COMMON_PARTS)]
    + [((f"dreamer_{kind}", f"planet_{kind}"), PIXEL_PARTS) for kind in ("reg", "lofo", "pm_scimp")],
)
def test_the_same_name_is_the_same_code(families, parts):
    first_seen = {}
    for script in (name for name in SHIPPED if name.startswith(families)):
        for name, node in definitions(script):
            if name.startswith(parts) and (parts or name not in CONTRIBUTIONS):
                assert first_seen.setdefault(name, ast.dump(node)) == ast.dump(node), f"{name} differs in {script}"
    assert first_seen


def test_envs_imports_no_script_and_a_bare_import_loads_neither_torch_nor_wandb():
    for module in ROOT.glob("envs/**/*.py"):
        assert not imports(ast.parse(module.read_text())) & {"algos", "tools"}, module
    code = "import envs, sys; sys.exit(bool({'torch', 'wandb'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


@pytest.mark.parametrize("page", ["protocol", "extending"])
def test_the_manuals_example_gives_a_verdict(page, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    output = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, env=environment(), text=True)
    assert re.search(r"verdict'?: '?no-assessment", output)
