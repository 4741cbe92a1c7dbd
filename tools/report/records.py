"""What a report keeps of each run: read from run folders, and saved small enough to commit and to redraw from."""

import csv
import importlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from scipy import stats

from envs.domains.tmaze import RECORD
from envs.errors import UserError
from envs.experiment.flags import preset_values
from envs.experiment.run import (
    CONFIG,
    LAUNCH_FLAGS,
    METRICS,
    SUMMARY,
    as_flags,
    read_config,
    read_metrics,
    read_summary,
    reading,
    script_digest,
)
from envs.loca import reward_table
from tools.grid import ALGOS, TMAZE

RECORDS, MAPS = "runs.jsonl", "maps.npz"
COLUMNS = "algo env setup preset seed phase1_score phase2_score verdict steps_to_adapt wall_seconds commit".split()  # noqa: SIM905
# Settings that tell experiments apart, rather than variants of one
CHOICES = {
    "env",
    "setup",
    "preset",
    "seed",
    "num_seeds",
    "agent",
    "env_epsilon",
    "planning_steps",
    "total_steps",
    "log_every",
}

T = TypeVar("T")


@dataclass
class Record:
    algo: str
    id: str
    commit: str | None
    settings: dict[str, Any]
    variant: str  # the flags that set it apart from its preset; empty for the script as it comes
    summary: dict[str, Any]
    curve: dict[str, list]  # empty for a published run of which only the summary was kept
    source: Path = field(default=Path(), compare=False)  # its folder, or that of the report that held it

    @property
    def is_tmaze(self) -> bool:
        return "swap_period" in self.settings

    @property
    def scores(self) -> list[float]:
        """Of each phase. Formats 1 and 2 recorded only the first two."""
        two = [self.summary["phase1_score"], self.summary["phase2_score"]]
        return self.summary.get("phase_scores") or [score for score in two if score is not None]

    @property
    def experiment(self) -> str:
        """The same for runs that differ in nothing but their seed. No others are ever averaged."""
        return json.dumps([self.algo, self.settings | {"seed": None}], sort_keys=True)

    def maps(self) -> dict[str, np.ndarray]:
        """Arrays named `phase1/true` and so on; empty if none were kept."""
        found: dict[str, np.ndarray] = {}
        for path in [*sorted(self.source.glob("maps/phase*.npz")), *self.source.glob(MAPS)]:
            with reading(path), np.load(path) as file:
                prefix, phase = (f"{self.id}/", "") if path.name == MAPS else ("", f"{path.stem}/")
                found |= {phase + name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}
        return found


def group(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def interval(samples: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, and half the width of its 95% t interval, which is NaN for a single sample."""
    samples = np.asarray(samples, float)
    if len(samples) < 2:
        return samples.mean(0), samples.mean(0) * np.nan
    return samples.mean(0), stats.t.ppf(0.975, len(samples) - 1) * samples.std(0, ddof=1) / np.sqrt(len(samples))


@cache
def defaults(algo: str, **chosen: Any) -> dict[str, Any]:
    """What a script of this checkout would use, given these choices. Empty for a script that is not here."""
    if algo not in {path.stem for path in ALGOS.glob("*.py")}:
        return {}
    try:
        script = importlib.import_module(f"algos.{algo}")
    except Exception as error:
        raise UserError(f"{ALGOS / algo}.py cannot be imported: {error}") from error
    presets = getattr(script, "PRESETS", {})
    args = script.Args(**preset_values(presets, chosen.get("preset", ""), chosen.get("env", "")) | chosen)
    if algo == TMAZE:
        args.check()  # which fills in its step size
    return {name: value for name, value in asdict(args).items() if name not in LAUNCH_FLAGS}


def usual(algo: str, settings: dict[str, Any]) -> dict[str, Any]:
    if "setup" in settings and "preset" not in settings:  # a Recorder's
        return {}
    return defaults(algo, **{name: settings[name] for name in sorted(CHOICES - {"seed"}) if name in settings})


def variant(algo: str, settings: dict[str, Any]) -> str:
    expected = {"rewards": reward_table(), "later_starts": "zone"} | usual(algo, settings)  # for any agent
    return as_flags({k: v for k, v in settings.items() if k not in CHOICES and expected.get(k, v) != v})


def rounded(values: Any) -> list:
    """To five decimals, with None for NaN, which JSON lacks."""
    values = np.asarray(values, float).round(5)
    return np.where(np.isnan(values), np.array(None), values).tolist()


def edited_since(config: dict[str, Any]) -> bool:
    """Whether the run's script is known to have changed since the run began."""
    then, now = config.get("script_digest"), script_digest(config["algo"])
    return bool(then and now) and then != now


def read_run(folder: Path, ignore_edits: bool = False) -> Record:
    config, summary = read_config(folder), read_summary(folder)
    if config is None:
        raise UserError(f"{folder / CONFIG} is missing")
    if summary is None:
        raise UserError(f"{folder} has not finished")
    with reading(folder):
        algo, settings = config["algo"], config["settings"]
        if edited_since(config) and not ignore_edits:
            label = f"{variant(algo, settings)} (earlier script {config['script_digest']})".strip()
            settings |= {"script_digest": config["script_digest"]}  # so that it is an experiment of its own
        else:
            settings = usual(algo, settings) | settings  # a flag added since has its default, as on a resume
            label = variant(algo, settings)
        summary.pop("timings", None)
        record = Record(algo, config["id"], config["commit"], settings, label, summary, {}, folder)
        if record.is_tmaze:
            best = [pair["total_reward"] for pair in summary["grid"]].index(summary["total_reward"])
            with np.load(folder / RECORD) as file:
                steps, totals, priorities = file["steps"], file["total_reward"][:, best], file["priorities"][:, best]
            rate, error = interval(totals.T / steps)
            few = slice((len(steps) - 1) % (stride := max(1, len(steps) // 100)), None, stride)
            values = {"rate": rate[few], "error": error[few], "priorities": priorities.mean(1)}
            record.curve = {"steps": steps[few].tolist()} | {name: rounded(each) for name, each in values.items()}
            return record
        rows = read_metrics(folder)
        if rows[-1]["eval/score"] != record.scores[-1]:
            raise ValueError(f"{METRICS} does not end where {SUMMARY} does")
        row_of(record)  # every column is there
        record.curve = {
            "steps": [row["global_step"] for row in rows],
            "return": rounded([row["eval/episodic_return"] for row in rows]),
            "optimum": rounded([row["eval/optimal_return"] for row in rows]),
        }
        return record


def walk(source: Path) -> Iterator[Path]:
    """The run folders in or under a folder. Saved reports are not among them."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder")
    seen = set()
    for folder, children, files in os.walk(source, followlinks=True):
        children.sort()
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
        elif {METRICS, SUMMARY} & set(files):
            children.clear()
            yield Path(folder)
        seen.add(real)


def read_saved(report: Path) -> list[Record]:
    """The runs of an earlier report, if the folder is one."""
    if not (report / RECORDS).is_file():
        return []
    try:
        lines = (report / RECORDS).read_text("utf-8-sig").splitlines()
        return [Record(**json.loads(line), source=report) for line in lines if line.strip()]
    except (ValueError, TypeError) as error:
        raise UserError(f"{report / RECORDS} is damaged or not a report's ({error}): restore or move it") from None


def tell_apart(records: list[Record]) -> None:
    """Where runs that are not averaged would get one label, add to it the settings in which they differ."""

    def label(record: Record) -> Hashable:
        choices = (record.settings.get(name) for name in sorted(CHOICES - {"seed", "num_seeds", "log_every"}))
        return record.algo, record.variant, *choices

    for alike in group(records, label).values():
        names = [name for name in alike[0].settings if name != "seed" or alike[0].is_tmaze]
        differing = [name for name in names if len({str(record.settings.get(name)) for record in alike}) > 1]
        for record in alike:
            flags = as_flags({name: record.settings[name] for name in differing if name in record.settings})
            record.variant = f"{record.variant} {flags}".strip()


def read(sources: list[Path], ignore_edits: bool = False) -> tuple[list[Record], list[str]]:
    """The finished runs under some folders, or in saved reports, and why each of the others is left out."""
    records, saved, left_out = [], list[Record](), []
    for source in dict.fromkeys(Path(os.path.expanduser(source)) for source in sources):
        for folder in (folders := list(walk(source))):
            try:
                records.append(read_run(folder, ignore_edits))
            except (UserError, PermissionError) as error:
                left_out.append(str(error).removesuffix(": restore it, or use a new --run-dir"))
        saved += [] if folders else read_saved(source)
    unique, ids = [], {record.id for record in records}
    saved = [record for record in saved if record.id not in ids]  # its script may have gained a flag since
    for first, *others in group(records + saved, lambda record: (record.experiment, record.settings["seed"])).values():
        unique.append(first)
        left_out += [
            f"{other.source} repeats the settings and seed of {first.source}"
            for other in others
            if other.id != first.id and other.curve
        ]
    tell_apart(unique)
    return sorted(unique, key=lambda record: (record.algo, record.experiment, record.settings["seed"])), left_out


def row_of(record: Record) -> list[Any]:
    values = {"algo": record.algo, "commit": record.commit, "preset": ""} | record.settings | record.summary
    return [round(value, 4) if isinstance(value := values[name], float) else value for name in COLUMNS]


def write_csv(path: Path, rows: list[list[Any]]) -> None:
    def text(value: Any) -> Any:  # a spreadsheet must not take it for a formula
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([map(text, row) for row in rows])


def save(records: list[Record], maps: dict[str, dict[str, np.ndarray]], out: Path) -> None:
    """`maps` holds those of the runs that the report shows, by id."""
    loca = sorted((record for record in records if not record.is_tmaze), key=lambda record: row_of(record)[:5])
    write_csv(out / "summary.csv", [COLUMNS, *(row_of(record) for record in loca if not record.variant)])
    variants = ([*row_of(record), record.variant.removeprefix("--")] for record in loca if record.variant)
    write_csv(out / "variants.csv", [[*COLUMNS, "flags"], *variants])
    lines = ({name: value for name, value in vars(record).items() if name != "source"} for record in records)
    (out / RECORDS).write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    arrays: dict[str, Any] = {f"{id}/{name}": array for id, each in maps.items() for name, array in each.items()}
    np.savez_compressed(out / MAPS, **arrays)
