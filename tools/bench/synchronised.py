"""Run a script so that each of its timings includes the GPU's work:

python -m tools.bench.synchronised DEVICE SCRIPT FLAGS
"""

import runpy
import sys

import torch

from envs.experiment.run import Run

if __name__ == "__main__":
    device, lap = torch.device(sys.argv[1]), Run.lap

    def lap_when_idle(self: Run, activity: str) -> None:
        torch.get_device_module(device).synchronize(device)
        lap(self, activity)

    Run.lap = lap_when_idle  # type: ignore[method-assign]
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
