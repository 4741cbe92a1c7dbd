"""The LoCA benchmark: environments, schedule, evaluation and the record of a run. It holds no agent code."""

import gymnasium as gym

from envs.errors import UserError
from envs.experiment.evaluation import Evaluation, Evaluator, Policy, evaluate
from envs.experiment.recorder import Recorder
from envs.experiment.run import Run
from envs.schedule import Schedule, SingleSchedule, Task

__all__ = [
    "Evaluation",
    "Evaluator",
    "Policy",
    "Recorder",
    "Run",
    "Schedule",
    "SingleSchedule",
    "Task",
    "UserError",
    "evaluate",
]

for module, name, steps in [
    ("domains.mountaincar", "MountainCarLoCA", 500),
    ("domains.minigrid_room", "MiniGridLoCA", 100),
    ("domains.reacher.env", "ReacherLoCA", 1000),
    ("domains.reacher.env", "RandomReacherLoCA", 1000),
]:
    batch = f"envs.{module}:{name}"
    gym.register(f"{name}-v0", f"{batch}Env", max_episode_steps=steps, vector_entry_point=batch)
gym.register("TMaze-v0", "envs.domains.tmaze:TMazeEnv")
