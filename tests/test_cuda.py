"""Every script on a real GPU: ./run_all.sh cuda"""

import itertools
import signal

import pytest
import torch
from conftest import EACH_SCRIPT, TMAZE, launch, smoke_run, stop_at_each_row

from algos import dreamer_reg
from envs.experiment.run import read_metrics, read_summary

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
GPU = "cuda"


@pytest.fixture(autouse=True)
def no_graphs_from_other_tests():
    torch.compiler.reset()


def in_turns(run, folder, monkeypatch):
    """Finish a run that stops at every row, and moves between the GPU and the CPU."""
    stop_at_each_row(monkeypatch)
    for stops, device in enumerate(itertools.cycle([GPU, GPU, "cpu"])):
        try:
            run("--run-dir", folder, "--device", device)
        except SystemExit as stop:
            assert stop.code == 128 + signal.SIGTERM
        else:
            assert stops >= 3
            return read_summary(folder)


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_a_run_resumes_through_both_phases_on_either_device(script, env, tmp_path, monkeypatch):
    summary = in_turns(lambda *words: smoke_run(script, "--env", env, *words), tmp_path, monkeypatch)
    steps = [row["global_step"] for row in read_metrics(tmp_path)]
    assert summary["phase2_score"] is not None and steps == sorted(set(steps))


@pytest.mark.parametrize(("script", "env"), EACH_SCRIPT)
def test_a_compiled_run_passes_through_both_phases(script, env, tmp_path):
    smoke_run(script, "--env", env, "--device", GPU, "--compile", "--run-dir", tmp_path)
    assert read_summary(tmp_path)["phase2_score"] is not None


def test_the_t_maze_earns_the_same_on_either_device_and_compiled(tmp_path, monkeypatch):
    def run(*words):
        launch(TMAZE, "--total-steps", 2000, "--log-every", 500, *words)

    run("--device", "cpu", "--run-dir", tmp_path / "cpu")
    run("--device", GPU, "--compile", "--run-dir", tmp_path / "compiled")
    in_turns(run, tmp_path / "moved", monkeypatch)
    cpu, *others = (sum(read_summary(tmp_path / name)["total_reward"]) for name in ("cpu", "compiled", "moved"))
    assert others == pytest.approx([cpu, cpu], rel=0.05)


def test_a_captured_graph_draws_new_samples_each_time():
    args, device = dreamer_reg.Args(compile=True), torch.device(GPU)
    rssm = dreamer_reg.RSSM(args, 2, 1).to(device).requires_grad_(False)
    imagine = dreamer_reg.compiled(rssm.imagine, args)
    inputs = torch.zeros(8, sum(rssm.sizes), device=device), torch.zeros(8, 2, device=device)
    assert len(torch.stack([imagine(*inputs) for _ in range(6)]).unique(dim=0)) == 6
