"""Build the report: ./run_all.sh report FOLDER..."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib
import tyro

from envs.console import say
from envs.errors import UserError, short_errors
from tools import records, report_loca, report_tmaze, style

PAGE = "report.md"


def make_room(out: Path, found: list[records.Record]) -> None:
    """Clear an earlier report away. Its records may be all that is left of some runs, so those are never lost."""
    earlier = records.read_saved(out)
    for name in (PAGE, "summary.csv", "variants.csv", records.MAPS):
        if (out / name).exists() and not earlier:
            raise UserError(f"{out} holds a {name} that is not a report's: choose another --out")
    if lost := {run.id for run in earlier} - {run.id for run in found}:
        kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=out))
        for path in (*out.glob(records.RECORDS), *out.glob(records.MAPS)):
            shutil.copy(path, kept)
        say(f"the report that was in {out} had {len(lost)} other runs: its records are kept in {kept}")
    for page in out.glob(PAGE):
        for name in re.findall(r"\]\(figures/(\w+)\.png\)", page.read_text("utf-8")):
            for suffix in ("png", "pdf"):
                (out / "figures" / f"{name}.{suffix}").unlink(missing_ok=True)
    (out / "figures").mkdir(parents=True, exist_ok=True)


def main(folders: list[Path], /, out: Path = Path("report"), pdf: bool = False) -> None:
    """Draw the figures and tables of both papers from finished runs.

    Args:
        folders: run folders, folders that hold them, or earlier reports, such as results/
        out: where the report goes. It replaces a report that is there
        pdf: also save each figure as a PDF
    """
    found, left_out = records.read(folders)
    loca, tmaze = [run for run in found if not run.is_tmaze], [run for run in found if run.is_tmaze]
    shown = []
    for run in report_loca.mapped(loca):
        try:
            shown += [(run, maps)] if (maps := run.maps()) else []
        except UserError:
            left_out.append(f"the maps of {run.source} are damaged")
    for reason in left_out:
        say(f"left out: {reason}")
    if not found:
        raise UserError(f"no finished run was found in {', '.join(map(str, folders)) or 'any folder: name one'}")

    make_room(out := Path(os.path.expanduser(out)), found)
    records.save(found, {run.id: maps for run, maps in shown}, out)
    parts = ["# Report", f"Finished runs: {len(found)}."]
    with matplotlib.rc_context(style.RC):
        for part in [
            *(report_loca.sections(loca, shown) if loca else []),
            *(report_tmaze.sections(tmaze) if tmaze else []),
        ]:
            if isinstance(part, str):
                parts.append(part)
                continue
            caption, figure = part
            name = re.sub(r"[^a-z0-9]+", "_", caption.lower())
            for suffix in ["png", "pdf"][: 1 + pdf]:
                figure.savefig(out / "figures" / f"{name}.{suffix}")
            parts.append(f"![{style.plain(caption)}](figures/{name}.png)")
    if left_out:
        parts += ["## Left out", "\n".join(f"- {style.plain(reason)}" for reason in left_out)]
    (out / PAGE).write_text("\n\n".join(parts) + "\n", "utf-8")
    say(f"report of {len(found)} runs: {out / PAGE}")


if __name__ == "__main__":
    with short_errors():
        tyro.cli(main, prog="./run_all.sh report")
