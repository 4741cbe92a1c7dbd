"""What is the same for any agent: flags, evaluation, the run's folder, checkpoints, wandb and the console."""
