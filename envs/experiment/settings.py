"""A run's settings: which flags they are, how they are typed, and which may change when the run carries on."""

import json
from collections.abc import Mapping
from typing import Any

# Flags that say where and how to run, not what to compute. They may change when a run is resumed.
LAUNCH_FLAGS = frozenset(
    "run_dir evaluate device threads compile track wandb_project_name wandb_entity capture_video "  # noqa: SIM905
    "from_run checkpoint_seconds replay_on_disk".split()
)
LENGTHS = "phase1_steps", "phase2_steps", "total_steps"  # these may grow
EVALUATION = "eval_every", "first_eval", "eval_episodes", "final_episodes"  # and these do not touch training


def as_flags(settings: Mapping[str, Any]) -> str:
    """Settings as they would be typed."""

    def short(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(short, value))
        brief = isinstance(value, float) or (isinstance(value, int) and value >= 1e9)
        return f"{value:g}" if brief and float(f"{value:g}") == value else str(value)

    words = []
    for name, value in settings.items():
        values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
        words += [f"--{'no-' * (value is False)}{name.replace('_', '-')}", *map(short, values)]
    return " ".join(words)


def differences(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """Names the saved settings that others contradict, if there are any."""
    asked = json.loads(json.dumps(asked))  # as they would be read back
    return ", ".join(
        f"{as_flags({name: value})} (not {as_flags({name: asked[name]}).split(' ', 1)[-1]})"
        for name, value in saved.items()
        if asked.get(name, value) != value
    )


def fixed(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings that a run which carries on with those asked for must keep."""
    free = {name for name in LENGTHS if asked.get(name, 0) > saved.get(name, 0)} | set(EVALUATION)
    return {name: value for name, value in saved.items() if name not in free}
