"""The LoCA benchmark: environments, schedule, evaluation and the record of a run. It holds no agent code."""

import gymnasium as gym

from envs.errors import UserError
from envs.experiment.evaluation import Evaluation, Evaluator, Policy, evaluate
from envs.experiment.run import Run
from envs.schedule import Schedule, Task

__all__ = ["Evaluation", "Evaluator", "Policy", "Run", "Schedule", "Task", "UserError", "evaluate"]

for module, name in [
    ("domains.mountaincar", "MountainCarLoCA"),
    ("domains.minigrid_room", "MiniGridLoCA"),
    ("domains.reacher.env", "ReacherLoCA"),
    ("domains.reacher.env", "RandomReacherLoCA"),
]:
    gym.register(f"{name}-v0", f"envs.{module}:{name}Env", vector_entry_point=f"envs.{module}:{name}")
gym.register("TMaze-v0", "envs.domains.tmaze:TMazeEnv")
