"""Build the report: ./run_all.sh report FOLDER..."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib
import tyro

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.run import environment_of, writing
from tools import style
from tools.grid import named_scripts
from tools.report import loca, maps, records, sweeps, tmaze
from tools.report.records import Record

PAGE = "report.md"
FILES = (records.MAPS, "summary.csv", "variants.csv", "tables.tex", PAGE)  # besides the records and the figures


def publish(draft: Path, out: Path) -> None:
    """Move a whole report into place. Stopped at any point, it leaves a folder that the next report can read."""
    names = re.findall(
        r"\]\(figures/(\w+)\.png\)", "".join(page.read_text("utf-8", "replace") for page in out.glob(PAGE))
    )
    stale = {f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")} - set(os.listdir(draft / "figures"))
    (out / "figures").mkdir(exist_ok=True)
    for name in (records.RECORDS, *FILES, *(f"figures/{name}" for name in os.listdir(draft / "figures"))):
        (draft / name).replace(out / name)
    for name in stale:
        (out / "figures" / name).unlink(missing_ok=True)


def keep_records(out: Path, reason: str) -> None:
    """They may be all that is left of some runs."""
    kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=out))
    for path in (*out.glob(records.RECORDS), *out.glob(records.MAPS)):
        shutil.copy(path, kept)
    say(f"the report that was in {out} had {reason}: its records are kept in {kept}")


def write_page(draft: Path, sections: Iterable[Any], count: int, left_out: list[str], pdf: bool) -> None:
    """`sections` are paragraphs, tables, and figures with their captions."""
    parts, tables = ["# Report", f"Finished runs: {count}."], [r"% These need \usepackage{booktabs,graphicx}"]
    (figures := draft / "figures").mkdir()
    for part in sections:
        if isinstance(part, style.Table):
            tables.append(f"% {next(each for each in reversed(parts) if each[0] == '#').lstrip('# ')}\n{part.latex()}")
        elif isinstance(part, tuple):
            caption, figure = part
            name = re.sub(r"[^a-z0-9]+", "_", caption.lower())[:150]
            while (figures / f"{name}.png").exists():
                name += "_"
            for suffix in ["png", "pdf"][: 1 + pdf]:
                figure.savefig(figures / f"{name}.{suffix}")
            part = f"![{style.plain(caption)}](figures/{name}.png)"
        parts.append(str(part))
    (draft / "tables.tex").write_text("\n".join(tables), "utf-8")
    if left_out:
        parts += ["## Left out", "\n".join(f"- {style.plain(reason)}" for reason in left_out)]
    (draft / PAGE).write_text("\n\n".join(parts) + "\n", "utf-8")


def chosen(found: list[Record], algo: Sequence[str], env: Sequence[str], labels: Sequence[str]) -> list[Record]:
    """The runs that the user asks for, with the user's labels."""
    algos = named_scripts(algo, sorted({run.algo for run in found}))
    if unknown := set(env) - (environments := {environment_of(run.settings) or "" for run in found}):
        raise UserError(f"--env {min(unknown)} is not one of {', '.join(sorted(environments))}")
    found = [run for run in found if run.algo in algos and environment_of(run.settings) in (env or environments)]
    if not found:
        raise UserError("no finished run has that --algo and --env")
    shown = [style.label(run) for run in found]
    for old, _, new in (pair.partition("=") for pair in labels):
        if not new.strip() or old.strip() not in {*shown, *algos}:
            raise UserError(f"--label takes OLD=NEW, where OLD is a script or one of: {'; '.join(sorted(set(shown)))}")
        for run, text in zip(found, shown, strict=True):
            if old.strip() in (text, run.algo):  # a script's label stands for its name alone, so variants stay apart
                run.label = new if old.strip() == text else new + text.removeprefix(style.agent(run)[1])
    return found


def main(
    folders: list[Path],
    /,
    out: Path = Path("report"),
    pdf: bool = False,
    ignore_edits: bool = False,
    algo: tuple[str, ...] = (),
    env: tuple[str, ...] = (),
    label: tuple[str, ...] = (),
) -> None:
    """Draw the figures and tables of both papers from finished runs.

    Args:
        folders: run folders, folders that hold them, or earlier reports, such as results/
        out: where the report goes. It replaces a report that is there
        pdf: also save each figure as a PDF
        ignore_edits: average runs even if different code made them
        algo: only these scripts, or those whose names begin so
        env: only these environments
        label: OLD=NEW, where OLD is a script, or a label that the report shows
    """
    found, left_out = records.read(folders, ignore_edits)
    for reason in left_out:
        say(f"left out: {reason}")
    if not found:
        raise UserError(f"no finished run was found in {', '.join(map(str, folders)) or 'any folder: name one'}")
    found = chosen(found, algo, env, label)
    loca_runs, tmaze_runs = [run for run in found if not run.is_tmaze], [run for run in found if run.is_tmaze]
    shown, damaged = [], []
    for run in maps.mapped(loca_runs):
        try:
            shown += [(run, arrays)] if (arrays := run.maps()) else []
        except UserError:
            damaged.append(run.source.resolve())
    for source in dict.fromkeys(damaged):
        left_out.append(f"the maps of {source} are damaged")
        say(f"left out: {left_out[-1]}")

    earlier = records.read_saved(out := Path(os.path.expanduser(out)))
    for name in FILES:
        if (out / name).exists() and not earlier:
            raise UserError(f"{out} holds a {name} that is not a report's: choose another --out")
    with writing(out), matplotlib.rc_context(style.RC):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as folder:
            records.save(found, {run.id: arrays for run, arrays in shown}, draft := Path(folder))
            sections = chain(
                chain(loca.sections(loca_runs), sweeps.sections(loca_runs), maps.sections(shown)) if loca_runs else [],
                tmaze.sections(tmaze_runs) if tmaze_runs else [],
            )
            write_page(draft, sections, len(found), left_out, pdf)
            if lost := {run.id for run in earlier} - {run.id for run in found}:
                keep_records(out, f"{len(lost)} other runs")
            elif out.resolve() in damaged:
                keep_records(out, "damaged maps")
            publish(draft, out)
    say(f"report of {len(found)} runs: {out / PAGE}")


if __name__ == "__main__":
    with short_errors():
        tyro.cli(main, prog="./run_all.sh report")
