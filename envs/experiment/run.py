"""A run's folder: its settings, metrics and summary, and files that survive a crash at any moment."""

import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
import zipfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
from filelock import FileLock, Timeout
from PIL import Image

from envs.errors import UserError
from envs.experiment.provenance import ROOT, code_of
from envs.experiment.settings import LAUNCH_FLAGS, LENGTHS, differences, fixed
from envs.loca import reward_table

FORMAT_VERSION = 3
BEFORE_THE_FLAG = {  # what a run did if it is older than one of these flags
    "dreamer": {"imagine_every": 1},
    "planet": {"later_horizon": 100_000, "memory_length": 10**6, "refine_deviation": 0.15},
}
LOCK = ".lock"
CONFIG, METRICS, SUMMARY, CHECKPOINT = "config.json", "metrics.jsonl", "summary.json", "checkpoint.pt"
FIRST_PHASE = "phase1.pt"  # the checkpoint as it was when that phase ended


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to make sense of a run's file into an error that names it."""
    try:
        yield
    except Exception as error:
        out_of_memory = type(error).__name__.endswith("MemoryError")  # torch's too
        if isinstance(error, UserError | PermissionError) or out_of_memory:
            raise
        reason = str(error).partition("\n")[0]
        raise UserError(f"{path} is damaged or missing ({reason}): restore it, or use a new --run-dir") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. What was saved before is intact") from None


@contextmanager
def open_archive(path: Path) -> Iterator[Any]:
    """Open one of a run's zip files (a checkpoint, an .npz) once its checksums agree. torch ignores them."""
    with reading(path), path.open("rb") as file:
        if member := zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile(f"wrong checksum in {member}")
        file.seek(0)
        yield file


def in_use(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    try:
        with FileLock(folder / LOCK, blocking=False):
            return False
    except Timeout:
        return True


def read_config(folder: Path) -> dict[str, Any] | None:
    """The folder's `config.json`, or None if no run has started there."""
    path = folder / CONFIG
    if not path.is_file():
        return None
    with reading(path):
        config = json.loads(path.read_bytes())
        if not {"format_version", "algo", "id", "settings", "launch"} <= set(config):
            raise UserError(f"{path} does not describe a run: choose another --run-dir")
        if config["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} has format {config['format_version']}, from a later release: upgrade to open it")
        if config["format_version"] < 3 and "phase2_steps" in config["settings"]:  # LoCA's change was the only one
            config["settings"] |= {"rewards": reward_table(), "later_starts": "zone"}
        if "matmul_precision" in config["launch"]:
            config["settings"]["matmul_precision"] = config["launch"].pop("matmul_precision")
        if "code" not in config:  # a commit with no changes, or a digest of the script's bytes, is all that is known
            script, commit = config.pop("script_digest", None), config.get("commit") or "-dirty"
            known = script or config["id"] if commit.endswith("-dirty") else commit
            if re.fullmatch("(dreamer|planet)_(reg|lofo|pm_scimp)", config["algo"]):  # they pretrained at one rate
                config["settings"]["pretrain_boost"] = 1.0
            config["code"] = [{"script": script or known, "env": known}]
        if shipped := re.fullmatch("(dreamer|planet)_(reg|lofo|pm_scimp)", config["algo"]):
            config["settings"] = BEFORE_THE_FLAG[shipped[1]] | config["settings"]
    return config


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The folder's `summary.json`, or None if its run has not finished."""
    with reading(folder / SUMMARY):
        return json.loads((folder / SUMMARY).read_bytes()) if (folder / SUMMARY).is_file() else None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of `metrics.jsonl`, however an editor has saved it, less a last one that is still being written."""
    with reading(folder / METRICS):
        contents = (folder / METRICS).read_bytes()
        *lines, last = contents.decode(json.detect_encoding(contents)).split("\n")
        rows = [json.loads(line) for line in lines if line.strip()]
    with suppress(ValueError):
        rows.append(json.loads(last))
    return rows


def metrics_up_to(folder: Path, length: int) -> bytes:
    """The file as it was written, when a checkpoint found it so many bytes long."""
    contents = b"".join(json.dumps(row).encode() + b"\n" for row in read_metrics(folder))[:length]
    with reading(folder / METRICS):
        if len(contents) < length or contents[-1:] not in b"\n":
            raise EOFError("it does not have the rows that the checkpoint remembers")
    return contents


def change_steps(summary: Mapping[str, Any]) -> list[int]:
    """Those at which a finished run's rewards changed. Formats 1 and 2 recorded only `switch_step`."""
    return [change["step"] for change in summary.get("changes", [])] or [*filter(None, [summary.get("switch_step")])]


def environment_of(settings: Mapping[str, Any]) -> str | None:
    return "tmaze" if "swap_period" in settings else settings.get("env")


class Run:
    """One run in one folder. Making it only reads; entering it with `with` creates and locks the folder."""

    def __init__(self, algo: str, flags: Mapping[str, Any], script: Path | None = None) -> None:
        self.algo, self.flags = algo, flags
        self.code = [code_of(script or ROOT / "algos" / f"{algo}.py", environment_of(flags))]  # a parent's comes first
        self.settings = {name: value for name, value in flags.items() if name not in LAUNCH_FLAGS}
        self.id = uuid.uuid4().hex[:8]
        env = re.sub(r"[^\w.-]", "-", flags.get("env", "run"))  # an id may have a slash or a colon
        name = f"{algo}__{env}__{time.strftime('%Y%m%d-%H%M%S')}__{self.id}"
        self.folder = Path(flags.get("run_dir") or Path("runs") / name).expanduser()
        self.earlier_seconds, self.started = 0.0, time.monotonic()
        self.saved_at, self.earlier_cpu_seconds, self.earlier_peak = self.started, 0.0, 0.0
        self.lap_started, self.laps = self.started, Counter[str]()
        self.lap_totals: dict[str, float] = defaultdict(float)
        self.latest_laps: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=1000))
        self.parent: dict[str, Any] | None = None  # the run whose first phase a new one takes over
        self.saved_settings = self.settings  # those of the folder
        self._check_folder()

    def _check_folder(self) -> None:
        if config := read_config(self.folder):
            if config["algo"] != self.algo:
                raise UserError(f"{self.folder} holds a run of {config['algo']}: choose another --run-dir")
            asked = dict(self.settings)
            if self.flags.get("evaluate"):  # a saved run may be scored on other episodes
                del asked["seed"], asked["matmul_precision"]
            if changes := differences(fixed(config["settings"], asked), asked):
                raise UserError(f"{self.folder} was made with other settings: {changes}")
            self.id, self.saved_settings = config["id"], config["settings"]
        elif any((self.folder / name).exists() for name in (METRICS, SUMMARY, CHECKPOINT)):
            raise UserError(f"{self.folder} holds results but no {CONFIG}: choose another --run-dir")

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = FileLock(self.folder / LOCK)
            self.lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self.folder} is in use by another run") from None
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {error.strerror}") from None
        self._check_folder()  # another run may have come and gone since
        if not (self.folder / CONFIG).exists():
            launch = {name: self.flags[name] for name in sorted(LAUNCH_FLAGS & set(self.flags))}
            config = {"format_version": FORMAT_VERSION, "algo": self.algo, "id": self.id, "settings": self.settings}
            origin: dict[str, Any] = {"commit": _commit(), "code": self.code, "versions": _versions()}
            origin |= {"parent": self.parent} if self.parent else {}
            self.write_json(CONFIG, {**config, "launch": launch, **origin})
        self.metrics = (self.folder / METRICS).open("ab", buffering=0)
        return self

    def __exit__(self, *_: object) -> None:
        self.metrics.close()
        self.lock.release()

    @property
    def summary(self) -> dict[str, Any] | None:
        return read_summary(self.folder)

    @property
    def lengthened(self) -> bool:
        """Whether more steps are asked for than the folder's settings have."""
        return any(self.settings.get(name, 0) > self.saved_settings.get(name, 0) for name in LENGTHS)

    @property
    def has_begun(self) -> bool:
        """Whether there is work to resume. Save a checkpoint before the first `log`, so that a lost one is noticed."""
        metrics = self.folder / METRICS
        return (self.folder / CHECKPOINT).exists() or (metrics.exists() and metrics.stat().st_size > 0)

    @property
    def wall_seconds(self) -> float:
        return self.earlier_seconds + time.monotonic() - self.started

    @property
    def costs(self) -> dict[str, float]:
        """Time and main memory, over all the processes that have worked on the run."""
        return {
            "wall_seconds": self.wall_seconds,
            "cpu_seconds": self.earlier_cpu_seconds + time.process_time(),
            "peak_gigabytes": max(self.earlier_peak, _peak_bytes() / 1e9),
        }

    @property
    def seconds_since_checkpoint(self) -> float:
        return time.monotonic() - self.saved_at

    def lap(self, activity: str) -> None:
        """Count the time since the last lap as one turn of this activity."""
        now = time.monotonic()
        seconds, self.lap_started = now - self.lap_started, now
        self.laps[activity] += 1
        self.lap_totals[activity] += seconds
        self.latest_laps[activity].append(seconds)

    def carry_on(self) -> None:
        """Call before training. It records this code, these settings, and a format that earlier releases refuse."""
        config = read_config(self.folder) or {}
        code = config["code"] + self.code[-1:] * (config["code"][-1] != self.code[-1])
        (self.folder / SUMMARY).unlink(missing_ok=True)  # that of a run which is lengthened
        settings = config["settings"] | self.settings
        self.write_json(CONFIG, config | {"format_version": FORMAT_VERSION, "settings": settings, "code": code})

    def log(self, global_step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
        row = {"global_step": global_step, **metrics}
        self.append(json.dumps(row).encode() + b"\n")
        return row

    def append(self, lines: bytes) -> None:
        with writing(self.folder / METRICS):
            while lines:  # a disk that is nearly full takes a part, and refuses the rest
                lines = lines[self.metrics.write(lines) :]

    def rewrite_metrics(self, lines: bytes) -> None:
        self.metrics.close()
        with self.replacing(METRICS) as file:
            file.write(lines)
        self.metrics = (self.folder / METRICS).open("ab", buffering=0)

    def finish(self, summary: Mapping[str, Any]) -> None:
        costs = {name: round(cost, 2) for name, cost in self.costs.items()}
        timings = {
            name: {"count": count, "seconds": self.lap_totals[name], "median": float(np.median(self.latest_laps[name]))}
            for name, count in self.laps.items()
        }
        self.write_json(SUMMARY, {**summary, **costs, "timings": timings})

    @contextmanager
    def replacing(self, name: str) -> Iterator[io.BytesIO]:
        """A buffer that becomes the named file when the block ends: whole, or not at all."""
        yield (buffer := io.BytesIO())
        path = self.folder / name
        partial = path.with_name(path.name + ".partial")
        with writing(path):
            try:
                path.parent.mkdir(exist_ok=True)
                with partial.open("wb") as file:
                    file.write(buffer.getbuffer())
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        if name == CHECKPOINT:
            self.saved_at = time.monotonic()

    def copy(self, source: Path, name: str) -> None:
        with reading(source):
            contents = source.read_bytes()
        with self.replacing(name) as file:
            file.write(contents)

    def archive(self, name: str) -> AbstractContextManager[Any]:
        return open_archive(self.folder / name)

    def zeros_on_disk(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """An array in a scratch file of the folder. The file has no name, so it goes with the process."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        need, free = size / 1e9, shutil.disk_usage(self.folder).free / 1e9
        if need > free:
            raise UserError(f"the replay needs {need:.1f} GB of disk in {self.folder}, which has {free:.1f} GB free")
        with writing(self.folder), tempfile.TemporaryFile(dir=self.folder) as file:
            if sys.platform == "linux":  # reserve the space: a mapped file that meets a full disk kills the process
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))

    def save_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """As `np.savez_compressed` does, but at a level that is several times faster."""
        with self.replacing(name) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz:
            for key, values in arrays.items():
                with npz.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)

    def save_video(self, name: str, frames: np.ndarray) -> Path:
        """A GIF at 25 frames a second, enlarged if they are small."""
        zoom = 4 if frames.shape[2] <= 128 else 1
        size = zoom * frames.shape[2], zoom * frames.shape[1]
        first, *rest = (Image.fromarray(frame).quantize().resize(size) for frame in frames)  # the slow step, when small
        with self.replacing(f"videos/{name}.gif") as file:
            first.save(file, "GIF", append_images=rest, duration=40, loop=0, optimize=False)
        return self.folder / f"videos/{name}.gif"

    def state_dict(self) -> dict[str, Any]:
        os.fsync(self.metrics.fileno())
        return {"metrics_bytes": os.fstat(self.metrics.fileno()).st_size, **self.costs}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Drop the rows logged after the checkpoint: the resumed run logs them again."""
        self.rewrite_metrics(metrics_up_to(self.folder, saved["metrics_bytes"]))
        self.earlier_seconds = saved["wall_seconds"]
        self.earlier_cpu_seconds = saved.get("cpu_seconds", self.earlier_seconds)  # the first release kept neither
        self.earlier_peak = saved.get("peak_gigabytes", 0.0)

    def write_json(self, name: str, value: Mapping[str, Any]) -> None:
        with self.replacing(name) as file:
            file.write(json.dumps(value, indent=2, default=str).encode() + b"\n")


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _commit() -> str | None:
    """The checkout's commit, marked if it has changes. None for an installed copy."""
    if not (ROOT / ".git").exists():
        return None
    command = 'git describe --always --dirty --abbrev=12 --exclude="*"'
    return subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def _versions() -> dict[str, str]:
    libraries = ("dm_control", "gymnasium", "minigrid", "mujoco", "numpy", "scikit-learn", "torch")
    return {"python": sys.version.split()[0], **{name: version(name) for name in libraries}}
