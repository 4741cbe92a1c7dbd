"""Which code computes a run: digests of the script and of the environment, blind to comments and formatting."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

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


def with_imports(file: Path, roots: list[Path]) -> set[Path]:
    """A file and, however indirectly, those under the roots that it imports. Of ours, only the domains count."""

    def imported(path: Path) -> Iterator[Path]:
        for level, name in parsed(path.read_bytes())[1]:
            for root in [path.parents[level - 1]] if level else roots:
                module = root.joinpath(*name.split("."))
                yield from filter(Path.is_file, [module.parent / f"{module.name}.py", module / "__init__.py"])

    found, waiting = set(), [file]
    while waiting:
        found.add(path := waiting.pop())
        new = set(imported(path)) - found
        waiting += [each for each in new if ENVS not in each.parents or ENVS / "domains" in each.parents]
    return found


def digest(files: Iterable[Path], *others: str) -> str:
    texts = sorted(parsed(path.read_bytes())[0] for path in files)
    return hashlib.sha256("\n".join([*texts, *others]).encode()).hexdigest()[:8]


def script_digest(script: Path) -> str | None:
    """With the modules of the user's own that it imports. None if there is no such file."""
    if not (script := script.resolve()).is_file():
        return None
    return digest(with_imports(script, [script.parent, *[ROOT] * (script.parent == ROOT / "algos")]))


def environment_digest(env: str) -> str:
    """Of its registration and its code. An installed library's version stands for its code."""
    if env == "tmaze":
        return digest([ENVS / "domains/tmaze.py", ENVS / "experiment/tmaze.py"])
    spec, files = (task := Task(env)).spec, set(PROTOCOL)
    with naming(env):
        maker = loaded(spec.vector_entry_point if task.is_loca else spec.entry_point)
    files |= set() if task.is_loca else {ENVS / "gymnasium_batch.py"}
    keywords = {name: value for name, value in spec.kwargs.items() if " at 0x" not in repr(value)}  # no addresses
    others = [repr((spec.max_episode_steps, keywords)), *[version("dm_control")] * (spec.namespace == "dm_control")]
    name = (maker if inspect.isclass(maker) else getattr(maker, "func", maker)).__module__
    package, file = name.partition(".")[0], getattr(sys.modules[name], "__file__", None)
    if file and (package == "envs" or "site-packages" not in Path(file).parts):
        path = Path(file).resolve()
        files |= with_imports(path, [path.parents[name.count(".") + (path.stem == "__init__")]])
    else:
        others.append(getattr(sys.modules[package], "__version__", ""))
    return digest(files, *others)


def code_of(script: Path, env: str | None) -> dict[str, str | None]:
    return {"script": script_digest(script), "env": environment_digest(env) if env else None}
