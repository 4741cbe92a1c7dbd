"""The LoCA benchmark: environments, schedule, evaluation and the record of a run. It holds no agent code."""

import gymnasium as gym

from envs.errors import UserError
from envs.evaluation import Evaluation, Evaluator, Policy, evaluate
from envs.run import Run
from envs.schedule import Schedule, Task

__all__ = ["Evaluation", "Evaluator", "Policy", "Run", "Schedule", "Task", "UserError", "evaluate"]

gym.register("ReacherLoCA-v0", "envs.reacher:ReacherLoCAEnv", vector_entry_point="envs.reacher:ReacherLoCA")
