"""That the benchmark works. Its figures are in docs/performance.md, and are no test."""

from types import SimpleNamespace

import pytest

from tools.bench import ratios as bench_ratios
from tools.bench import scripts as bench


def test_sides_take_turns_and_the_warm_up_is_left_out(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(bench_ratios, "time", SimpleNamespace(perf_counter=lambda: clock[0]))

    def side(name, seconds):
        def turn():
            clock[0] += seconds if name in order else 100
            order.append(name)

        return turn

    assert bench_ratios.side_by_side([side("a", 1), side("b", 4)], seconds=2, rounds=1) == [1, 4]
    assert "".join(order) == "abaab"


def test_a_script_is_timed_through_its_command_line():
    found = bench.measure("dyna_q_reg", {"env": "minigrid-loca", "preset": "quick"}, bench.Args(updates=2))
    assert found["start"] > found["update"] > found["step"] > 0 and min(found["evaluation"], found["save"]) > 0
    assert 0.1 < found["gigabytes"] < 8


def test_our_side_of_a_ratio_learns_on_every_step():
    steps = bench_ratios.dyna_q_steps("mountaincar-loca", 100, compile=False)
    assert [next(steps).planning_rounds for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(("seconds", "text"), [(7200, "2 h"), (61.27, "61.3 s"), (0.0123, "12.3 ms"), (5e-7, "0.5 µs")])
def test_durations(seconds, text):
    assert bench.duration(seconds) == text
