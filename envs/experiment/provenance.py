"""Which code computes a run: digests of the script and of the environment, blind to comments and formatting."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from envs.gymnasium_batch import loaded, naming
from envs.schedule import Task

ENVS = Path(__file__).resolve().parents[1]
ROOT = ENVS.parent
# Between any environment and an agent: the phases, what the agent is shown, and how it is scored
PROTOCOL = [ENVS / name for name in ("loca.py", "schedule.py", "experiment/loca.py", "experiment/evaluation.py")]


@cache
def parsed(source: bytes) -> tuple[str, tuple[tuple[int, str], ...]]:
    """The syntax tree without docstrings, as text, and the modules that it may import, each with its level."""
    tree, imports = ast.parse(source), list[tuple[int, str]]()
    for node in ast.walk(tree):
        match node:
            case ast.Module() | ast.ClassDef() | ast.FunctionDef() if ast.get_docstring(node) is not None:
                del node.body[0]
            case ast.Import():
                imports += [(0, alias.name) for alias in node.names]
            case ast.ImportFrom(module=module, level=level):
                imports += [(level, f"{module or ''}.{name}") for name in ("", *(alias.name for alias in node.names))]
    return ast.dump(tree).replace(", type_params=[]", ""), tuple(imports)  # Python 3.12 added those


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def with_imports(file: Path, root: Path) -> set[Path]:
    """A file and, however indirectly, the modules that it imports from under `root` or from this project."""

    def imported(path: Path) -> Iterator[Path]:
        for level, name in parsed(path.read_bytes())[1]:
            for start in [path.parents[level - 1]] if level else [root, ROOT]:
                module = start.joinpath(*name.split("."))
                yield from filter(Path.is_file, [module.parent / f"{module.name}.py", module / "__init__.py"])

    def counts(path: Path) -> bool:
        """Of envs/ only the domains do, and of the installed packages only ours and the file's own."""
        if ENVS in path.parents:
            return ENVS / "domains" in path.parents
        return not is_installed(path) or not {ROOT / "algos", package}.isdisjoint(path.parents)

    found, waiting, package = set(), [file], root / file.relative_to(root).parts[0]
    while waiting:
        found.add(path := waiting.pop())
        waiting += filter(counts, set(imported(path)) - found)
    return found


def digest(files: Iterable[Path], *others: str) -> str:
    texts = sorted(parsed(path.read_bytes())[0] for path in files)
    return hashlib.sha256("\n".join([*texts, *others]).encode()).hexdigest()[:8]


def script_digest(script: Path) -> str | None:
    """With the modules of the user's own that it imports. None if there is no such file."""
    if not (script := script.resolve()).is_file():
        return None
    return digest(with_imports(script, script.parent))


def environment_digest(env: str) -> str:
    """Of its registration and its code. An installed library's `__version__` stands for its code."""
    if env == "tmaze":
        return digest([ENVS / "domains/tmaze.py", ENVS / "experiment/tmaze.py"])
    spec, files = (task := Task(env)).spec, set(PROTOCOL)
    with naming(env):
        maker = loaded(spec.vector_entry_point if task.is_loca else spec.entry_point)
    files |= set() if task.is_loca else {ENVS / "gymnasium_batch.py"}
    modules = {env.rpartition(":")[0]} - {""}  # the one that registers it, and those of all that the registration names

    def described(value: Any) -> Any:
        """The same in every process."""
        if isinstance(value, set | frozenset):
            return sorted(map(described, value), key=repr)
        if isinstance(value, dict | list | tuple):
            return [described(item) for item in (value.items() if isinstance(value, dict) else value)]
        if isinstance(value, partial):
            return described([value.func, value.args, value.keywords])
        if isinstance(value, np.ndarray):
            return value.tolist()
        modules.add((value if hasattr(value, "__qualname__") else type(value)).__module__)
        return re.sub(r" at 0x\w+", "", repr(value))

    wrappers = [(loaded(each.entry_point), each.kwargs) for each in spec.additional_wrappers]
    others = [repr(described([maker, spec.max_episode_steps, spec.kwargs, wrappers]))]
    others += [version("dm_control")] * (spec.namespace == "dm_control")
    for name in sorted(modules & set(sys.modules)):
        package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
        if not file or package in sys.stdlib_module_names - {"__main__"}:
            continue
        if is_installed(path := Path(file).resolve()) and hasattr(sys.modules[package], "__version__"):
            others.append(sys.modules[package].__version__)
        else:
            files |= with_imports(path, path.parents[name.count(".") + (path.stem == "__init__")])
    return digest(files, *others)


def code_of(script: Path, env: str | None) -> dict[str, str | None]:
    return {"script": script_digest(script), "env": environment_digest(env) if env else None}
