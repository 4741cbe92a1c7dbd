"""What a report keeps of each run: read from run folders, and saved small enough to commit and to redraw from."""

import csv
import importlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from scipy import stats

from envs.domains.tmaze import RECORD
from envs.errors import UserError
from envs.experiment.flags import preset_values
from envs.experiment.provenance import code_of
from envs.experiment.run import (
    CONFIG,
    METRICS,
    SUMMARY,
    environment_of,
    read_config,
    read_metrics,
    read_summary,
    reading,
)
from envs.experiment.settings import LAUNCH_FLAGS, as_flags
from envs.loca import reward_table
from envs.schedule import ENVIRONMENT_IDS
from tools.grid import ALGOS, TMAZE

RECORDS, MAPS = "runs.jsonl", "maps.npz"
COLUMNS = "algo env setup preset seed phase1_score phase2_score verdict steps_to_adapt wall_seconds commit code".split()  # noqa: SIM905
# Settings that tell experiments apart, rather than variants of one
CHOICES = {"env", "setup", "preset", "seed"}
TMAZE_CHOICES = {"seed", "num_seeds", "agent", "env_epsilon", "planning_steps", "total_steps", "log_every"}
NUMERIC = "_score", "_adapt", "right_model", "_seconds", "_gigabytes", "switch_step", "ceiling"
UNSAVED = "source", "note", "label"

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
    code: list[dict[str, str | None]]  # digests of the script and the environment: more than one if they changed
    source: Path = field(default=Path(), compare=False)  # its folder, or that of the report that held it
    note: str = ""  # how its code differs from that of the others in the report
    label: str = ""  # the user's

    @property
    def is_tmaze(self) -> bool:
        return "swap_period" in self.settings

    @property
    def scores(self) -> list[float]:
        """Of each phase. Formats 1 and 2 recorded only the first two."""
        two = [self.summary["phase1_score"], self.summary["phase2_score"]]
        scores = self.summary.get("phase_scores") or [score for score in two if score is not None]
        return [] if None in scores else scores

    @property
    def results(self) -> list[float]:
        """The scores, or where no optimum is known the returns."""
        return self.scores or self.summary["phase_returns"]

    @property
    def experiment(self) -> str:
        """The same for runs that differ in nothing but their seed. No others are ever averaged."""
        return json.dumps([self.algo, self.settings | {"seed": None}, self.note], sort_keys=True)

    def check(self) -> None:
        """Raise some error unless all that a report computes with is a number."""
        summary = self.summary | (self.summary.get("changes") or [{}])[0]
        numbers = [value for name, value in summary.items() if name.endswith(NUMERIC)]
        numbers += [np.sum(values) for values in self.curve.values() if None not in values]
        numbers += self.summary["total_reward"] if self.is_tmaze else self.results
        sum(number for number in [self.settings["seed"], *numbers] if number is not None)
        assert self.is_tmaze or row_of(self)
        assert self.code and all(set(each) == {"script", "env"} for each in self.code)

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


def choices(settings: dict[str, Any]) -> set[str]:
    return TMAZE_CHOICES if "swap_period" in settings else CHOICES


def usual(algo: str, settings: dict[str, Any]) -> dict[str, Any]:
    if "setup" in settings and "preset" not in settings:  # a Recorder's
        return {}
    return defaults(algo, **{name: settings[name] for name in sorted(choices(settings) - {"seed"}) if name in settings})


def variant(algo: str, settings: dict[str, Any]) -> str:
    expected = {"rewards": reward_table(), "later_starts": "zone"} | usual(algo, settings)  # for any agent
    return as_flags({k: v for k, v in settings.items() if k not in choices(settings) and expected.get(k, v) != v})


def rounded(values: Any) -> list:
    """To five decimals, with None for NaN, which JSON lacks."""
    values = np.asarray(values, float).round(5)
    return np.where(np.isnan(values), np.array(None), values).tolist()


@cache
def present_code(algo: str, env: str) -> dict[str, str | None]:
    """Of this checkout, as far as the script and the environment are ours."""
    return code_of(ALGOS / f"{algo}.py", env if env in [*ENVIRONMENT_IDS, "tmaze"] else None)


def read_run(folder: Path) -> Record:
    config, summary = read_config(folder), read_summary(folder)
    if config is None:
        raise UserError(f"{folder / CONFIG} is missing")
    if summary is None:
        raise UserError(f"{folder} has not finished")
    with reading(folder):
        algo, settings = config["algo"], config["settings"]
        settings = usual(algo, settings) | settings  # a flag added since has its default, as on a resume
        summary.pop("timings", None)
        flags = variant(algo, settings)
        record = Record(algo, config["id"], config["commit"], settings, flags, summary, {}, config["code"], folder)
        record.check()
        if record.is_tmaze:
            best = [pair["total_reward"] for pair in summary["grid"]].index(summary["total_reward"])
            with np.load(folder / RECORD) as file:
                steps, totals, priorities = file["steps"], file["total_reward"][:, best], file["priorities"][:, best]
                record.curve = {"quarters": file["quarters"].tolist()} if "quarters" in file else {}
            rate, error = interval(totals.T / steps)
            few = slice((len(steps) - 1) % (stride := max(1, len(steps) // 100)), None, stride)
            values = {"rate": rate[few], "error": error[few], "priorities": priorities.mean(1)}
            record.curve |= {"steps": steps[few].tolist()} | {name: rounded(each) for name, each in values.items()}
            return record
        rows = read_metrics(folder)
        if rows[-1]["eval/score" if record.scores else "eval/episodic_return"] != record.results[-1]:
            raise ValueError(f"{METRICS} does not end where {SUMMARY} does")
        names = {"return": "eval/episodic_return"} | ({"optimum": "eval/optimal_return"} if record.scores else {})
        record.curve = {"steps": [row["global_step"] for row in rows]}
        record.curve |= {name: rounded([row.get(key) for row in rows]) for name, key in names.items()}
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
            children[:] = [name for name in children if name != "wandb"]
            yield Path(folder)
        seen.add(real)


def read_saved(report: Path) -> list[Record]:
    """The runs of an earlier report, if the folder is one."""
    if not (report / RECORDS).is_file():
        return []
    try:
        contents = (report / RECORDS).read_bytes()
        lines = [
            json.loads(line) for line in contents.decode(json.detect_encoding(contents)).split("\n") if line.strip()
        ]
        # Early reports kept no digests. Their runs stay together, and apart from any others.
        unknown = f"of report {zlib.crc32(str([line['id'] for line in lines]).encode()):08x}"
        found = [Record(**{"code": [{"script": unknown, "env": unknown}]} | line, source=report) for line in lines]
        for record in found:
            record.check()
        return found
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise UserError(f"{report / RECORDS} is damaged or not a report's ({error}): restore or move it") from None


def note_code(records: list[Record]) -> None:
    """Name each run's script or environment if the report has several versions, unless it is the present one."""

    def history(record: Record, part: str) -> tuple:
        return tuple(digest for digest, _ in groupby(each[part] for each in record.code))

    notes = defaultdict(list)
    for part, key in [("script", lambda run: run.algo), ("env", lambda run: environment_of(run.settings))]:
        for alike in group(records, key).values():
            several = len({history(run, part) for run in alike}) > 1
            for run in alike:
                digests, present = history(run, part), present_code(run.algo, environment_of(run.settings))[part]
                if len(digests) > 1 or (several and digests != (present,)):
                    notes[id(run)].append(f"{part} {' then '.join(map(str, digests))}")
    for run in records:
        run.note = ", ".join(notes[id(run)]).replace(f"script {run.code[0]['env']}, env", "code")


def tell_apart(records: list[Record]) -> None:
    """Where runs that are not averaged would get one label, add to it the settings in which they differ."""

    def label(record: Record) -> Hashable:
        names = sorted(choices(record.settings) - {"seed", "num_seeds", "log_every"})
        return record.algo, record.variant, record.note, *map(record.settings.get, names)

    for alike in group(records, label).values():
        names = {name: 0 for run in alike for name in run.settings if name != "seed" or run.is_tmaze}
        differing = [name for name in names if len({str(record.settings.get(name)) for record in alike}) > 1]
        for record in alike:
            flags = as_flags({name: record.settings[name] for name in differing if name in record.settings})
            record.variant = f"{record.variant} {flags}".strip()


def read(sources: list[Path], ignore_edits: bool = False) -> tuple[list[Record], list[str]]:
    """The finished runs under some folders, or in saved reports, and why each of the others is left out."""
    records, saved, left_out = list[Record](), list[Record](), []
    for source in dict.fromkeys(Path(os.path.expanduser(source)) for source in sources):
        for folder in (folders := list(walk(source))):
            try:
                records.append(read_run(folder))
            except (UserError, PermissionError) as error:
                left_out.append(str(error).removesuffix(": restore it, or use a new --run-dir"))
        ids = {record.id for record in records}
        if not folders:
            saved += read_saved(source)
        elif gone := [record.id for record in read_saved(source) if record.id not in ids]:
            left_out.append(f"{source / RECORDS} has runs whose folders are gone: {', '.join(gone)}")
    records = [*{record.source.resolve(): record for record in records}.values()]
    by_id = group(records, lambda record: record.id)
    for record in saved:  # unless it is here already, though perhaps with newer flags
        if not any(other.settings | record.settings == other.settings for other in by_id.setdefault(record.id, [])):
            by_id[record.id].append(record)
            records.append(record)
    if not ignore_edits:
        note_code(records)
    unique = []
    for first, *others in group(records, lambda record: (record.experiment, record.settings["seed"])).values():
        unique.append(first)
        left_out += [f"run {run.id} in {run.source} repeats the settings and seed of {first.source}" for run in others]
    tell_apart(unique)
    return sorted(unique, key=lambda record: (record.algo, record.experiment, record.settings["seed"])), left_out


def row_of(record: Record) -> list[Any]:
    values = {"algo": record.algo, "commit": record.commit, "preset": ""} | record.settings | record.summary
    values["code"] = " then ".join(f"{each['script']}/{each['env']}" for each in record.code)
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
    lines = ({name: value for name, value in vars(record).items() if name not in UNSAVED} for record in records)
    (out / RECORDS).write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    arrays: dict[str, Any] = {f"{id}/{name}": array for id, each in maps.items() for name, array in each.items()}
    np.savez_compressed(out / MAPS, **arrays)
