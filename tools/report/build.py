"""Build the report: ./run_all.sh report FOLDER..."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib
import tyro

from envs.errors import UserError, short_errors
from envs.experiment.console import say
from envs.experiment.run import writing
from tools import style
from tools.report import loca, records, tmaze

PAGE = "report.md"
FILES = (records.MAPS, "summary.csv", "variants.csv", PAGE)  # besides the records and the figures


def publish(draft: Path, out: Path) -> None:
    """Move a whole report into place. Stopped at any point, it leaves a folder that the next report can read."""
    names = re.findall(r"\]\(figures/(\w+)\.png\)", "".join(page.read_text("utf-8") for page in out.glob(PAGE)))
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
    """`sections` are paragraphs, and figures with their captions."""
    parts = ["# Report", f"Finished runs: {count}."]
    (draft / "figures").mkdir()
    for part in sections:
        if isinstance(part, str):
            parts.append(part)
            continue
        caption, figure = part
        name = re.sub(r"[^a-z0-9]+", "_", caption.lower())
        for suffix in ["png", "pdf"][: 1 + pdf]:
            figure.savefig(draft / "figures" / f"{name}.{suffix}")
        parts.append(f"![{style.plain(caption)}](figures/{name}.png)")
    if left_out:
        parts += ["## Left out", "\n".join(f"- {style.plain(reason)}" for reason in left_out)]
    (draft / PAGE).write_text("\n\n".join(parts) + "\n", "utf-8")


def main(folders: list[Path], /, out: Path = Path("report"), pdf: bool = False, ignore_edits: bool = False) -> None:
    """Draw the figures and tables of both papers from finished runs.

    Args:
        folders: run folders, folders that hold them, or earlier reports, such as results/
        out: where the report goes. It replaces a report that is there
        pdf: also save each figure as a PDF
        ignore_edits: count runs made by an earlier version of a script with those of the present one
    """
    found, left_out = records.read(folders, ignore_edits)
    loca_runs, tmaze_runs = [run for run in found if not run.is_tmaze], [run for run in found if run.is_tmaze]
    shown, damaged = [], []
    for run in loca.mapped(loca_runs):
        try:
            shown += [(run, maps)] if (maps := run.maps()) else []
        except UserError:
            damaged.append(run.source.resolve())
            left_out.append(f"the maps of {run.source} are damaged")
    for reason in (left_out := list(dict.fromkeys(left_out))):
        say(f"left out: {reason}")
    if not found:
        raise UserError(f"no finished run was found in {', '.join(map(str, folders)) or 'any folder: name one'}")

    earlier = records.read_saved(out := Path(os.path.expanduser(out)))
    for name in FILES:
        if (out / name).exists() and not earlier:
            raise UserError(f"{out} holds a {name} that is not a report's: choose another --out")
    with writing(out), matplotlib.rc_context(style.RC):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as folder:
            records.save(found, {run.id: maps for run, maps in shown}, draft := Path(folder))
            sections = chain(
                loca.sections(loca_runs, shown) if loca_runs else [], tmaze.sections(tmaze_runs) if tmaze_runs else []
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
