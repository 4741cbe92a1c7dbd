"""Opens checkpoints of format 2, which had a classifier network, one change at most, and other names for some loops."""

from typing import Any

import numpy as np

from envs.experiment.run import Run, read_metrics

AFTER_ALARM = {"exploration": "re-exploration", "discovery": "rediscovery", "pretraining": "refit"}


def has_present_partition(agent: Any) -> bool:
    """A user's copy of an earlier script has not, and reads its checkpoints as they are."""
    return hasattr(getattr(agent, "partition", None), "deviation")


def upgrade_evaluator(saved: dict[str, Any], run: Run) -> None:
    if "evaluator" in saved:
        rows = {row["global_step"]: row for row in read_metrics(run.folder)}
        steps = [step for step, _ in saved["evaluator"]["curve"]]
        saved["evaluator"] = {"metrics": {step: rows[step] for step in steps}}


def restore_partition(partition: Any, networks: dict[str, Any], centres: Any, rewards: Any) -> None:
    """`networks` has the weights of `embedding`, and for Dyna-Q of the `features` before it."""
    if networks.get("features"):
        partition.embedding.before.load_state_dict(networks["features"])
    getattr(partition.embedding, "after", partition.embedding).load_state_dict(networks["embedding"])
    partition.centres, partition.rewards = centres.double().numpy(), rewards.double().numpy()


def take_partition(agent: Any, saved: dict[str, Any]) -> None:
    """Restore it, and take it out of the snapshot with the detector, which starts afresh."""
    if has_present_partition(agent):
        _, attributes = saved["agent"]
        (_, old), _ = attributes.pop("partition"), attributes.pop("detector")
        networks = {name: old[name][1] for name in ("features", "embedding") if name in old}
        restore_partition(
            agent.partition, networks, *(old[name][1][: old.get("count")] for name in ("centres", "rewards"))
        )


def finish(agent: Any, saved: dict[str, Any], replay: bool) -> None:
    """What is left to do once the agent and its replay are back."""
    if not (replay and has_present_partition(agent)):
        return
    partition, (loop, done) = agent.partition, saved["loop"]
    if agent.changed is not None:
        saved["loop"] = AFTER_ALARM.get(loop, loop), done
        if loop in ("exploration", "discovery"):  # the alarm is now raised after its random steps
            saved["record"]["summary"]["alarm_steps"].pop()
            agent.detector.evidence[agent.changed], agent.detector.onsets[:] = 1, agent.replay.classified
    lists = zip(agent.replay.lists, partition.rewards, strict=False)
    if errors := [agent.rewards(np.array(members)) - usual for members, usual in lists if members]:
        partition.deviation = max(1.4826 * float(np.median(np.abs(np.concatenate(errors)))), partition.deviation)
