# From the repository's root: wandb sweep docs/wandb_sweep.yaml, and then the command that it prints
program: algos/dyna_q_pm_scimp.py
method: grid
metric: {name: phase2_score, goal: maximize}
parameters:
  env: {value: minigrid-loca}
  model_lr: {values: [1.0e-3, 3.0e-3]}
  snap_frames: {values: [true, false]}
  seed: {values: [1, 2, 3]}
command: ["${env}", "${interpreter}", "${program}", "${args}", "--track"]
