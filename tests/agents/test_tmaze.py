import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import TMAZE, assert_same_run, launch, stop_at_each_row
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from algos import tmaze_adaptive_prioritization as ap
from envs.domains.tmaze import NO_SLIP, RECORD, TMaze
from envs.experiment.run import read_metrics, read_summary
from tools.bench import plain_tmaze

UP, RIGHT, DOWN, LEFT = range(4)


def main(folder, *words):
    launch(TMAZE, "--run-dir", folder, *" ".join(map(str, words)).split())
    return read_summary(folder)


def test_gymnasium_checker():
    with warnings.catch_warnings(action="error"):
        check_env(gym.make("TMaze-v0").unwrapped)


def test_walls_goals_and_the_swap():
    env = gym.make("TMaze-v0", epsilon=0, swap_period=2)
    rewards = []
    for episode in range(6):
        env.reset(seed=None if episode else 0)
        steps = [env.step(action) for action in [DOWN, LEFT, *[UP] * 5, LEFT, DOWN, LEFT, LEFT]]
        assert [step[0] for step in steps] == [0, 0, 1, 2, 3, 6, 6, 5, 5, 4, 9]
        assert [step[2] for step in steps] == [False] * 10 + [True]
        rewards.append(sum(step[1] for step in steps))
    assert rewards == [1, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_a_slip_is_a_uniform_move(epsilon):
    slips = TMaze(epsilon=epsilon).slips(np.arange(4000) / 4000)
    assert np.bincount(slips, minlength=NO_SLIP + 1) / 4000 == pytest.approx(
        [epsilon / 4] * 4 + [1 - epsilon], abs=1e-3
    )


@given(st.integers(1, 9), st.integers(1, 9))
def test_without_noise_the_ceiling_is_one_reward_per_shortest_path(stem, arm):
    assert TMaze(stem, arm, epsilon=0).ceiling(0, 0.9) == pytest.approx(1 / (stem + arm + 1))


def test_the_ceiling_is_what_the_optimal_policy_earns():
    env, rng = gym.make("TMaze-v0", epsilon=0.3, swap_period=10**9).unwrapped, np.random.default_rng(0)
    cell, total = env.reset(seed=0)[0], 0
    for _ in range(30_000):
        cell, reward, ended, _, _ = env.step(rng.integers(4) if rng.random() < 0.1 else UP if cell < 4 else LEFT)
        total += reward
        cell = env.reset()[0] if ended else cell
    assert total / 30_000 == pytest.approx(env.maze.ceiling(0.1, 0.9), rel=0.02)


def test_chosen_actions_and_cells_follow_their_distributions():
    values, count = tensor([1.0, 3, 3, 2]), 40_000
    assert ap.policy(values, 0.2).tolist() == pytest.approx([0.05, 0.45, 0.45, 0.05])
    actions = ap.choose(values, torch.rand(count, 1) < 0.2, 1 - torch.rand(count, 4))
    torch.testing.assert_close(actions.flatten().bincount() / count, ap.policy(values, 0.2), atol=0.01, rtol=0)
    cells = ap.draw_cells(tensor([[0.25, 0, 0.75]]), tensor([0, 0.24, 0.25, 0.999]).view(1, 4, 1))
    assert cells.flatten().tolist() == [0, 0, 2, 2]


def learners(**changes):
    args = ap.Args(num_seeds=1, step_size=[0.5], **changes)
    return ap.Learners(args, TMaze(convert=torch.tensor)).double()


def test_planning_updates_by_hand_and_in_order():
    agent = learners()
    agent.values[0, 4, LEFT], agent.values[0, 5, LEFT] = 0.2, 0.1
    noise = ap.Noise(
        tensor([4.5, 5.5]).view(1, 2, 1) / 9,
        torch.zeros(1, 2, 1, dtype=bool),
        torch.ones(1, 2, 4),
        torch.full((1, 2, 1), NO_SLIP),
    )
    values = agent.plan(agent.values, agent.logits.softmax(-1), noise)
    # 0.2 + 0.5 × (1 − 0.2) = 0.6, then 0.1 + 0.5 × (0.9 × 0.6 − 0.1) = 0.32
    assert values[0, 4:6, LEFT].tolist() == pytest.approx([0.6, 0.32]) and values.count_nonzero() == 2


def test_the_expected_update_by_hand():
    agent = learners()
    agent.values[0, 4, LEFT] = 0.2
    expected = ap.expected_update(agent.values, agent.logits.softmax(-1), agent.changes(torch.full((1, 9, 4), NO_SLIP)))
    by_hand = torch.zeros_like(expected)
    by_hand[0, 4, LEFT] = 0.2 + 0.5 * 0.925 / 9 * (1 - 0.2)
    by_hand[0, 4, [UP, DOWN]] = 0.5 * 0.025 / 9 * 0.18  # into a wall
    by_hand[0, 5, LEFT] = 0.5 * 0.25 / 9 * 0.18
    torch.testing.assert_close(expected, by_hand)


@given(st.integers(0, 2**32))
def test_the_meta_gradient_is_the_finite_difference_with_the_target_held_still(seed):
    torch.manual_seed(seed)
    logits, values, changes = (torch.randn(shape, dtype=torch.float64) for shape in [(1, 9), (1, 11, 4), (1, 9, 4)])

    def target(logits):
        return 3 * ap.expected_update(values, logits.softmax(-1), changes)

    def loss(logits):  # the target depends on the logits, as it does in Algorithm 3
        return ap.meta_loss(logits, values, changes, target(logits))

    held = [
        [ap.meta_loss(logits + h, values, changes, target(logits)) for h in (nudge, -nudge)]
        for nudge in 1e-6 * torch.eye(9, dtype=torch.float64)
    ]
    differences = tensor([(up - down) / 2e-6 for up, down in held], dtype=torch.float64)
    with torch.inference_mode():  # as in training
        torch.testing.assert_close(torch.func.grad(loss)(logits)[0], differences, atol=1e-5, rtol=0)


def test_adam_is_torchs():
    parameter, ours, moments = torch.zeros(5, requires_grad=True), torch.zeros(5), torch.zeros(2, 5)
    optimiser = torch.optim.Adam([parameter], 0.1)
    for count, gradient in enumerate(torch.randn(20, 5), 1):
        parameter.grad = gradient
        optimiser.step()
        direction, moments = ap.adam(moments, gradient, tensor(count, dtype=torch.float64))
        ours -= 0.1 * direction
    torch.testing.assert_close(ours, parameter.detach())


def test_the_batch_learns_the_priorities_of_the_plain_loop(tmp_path):
    main(tmp_path, "--total-steps 1200 --swap-period 20 --meta-step-size 2e-3 --num-seeds 20")
    ours = np.load(tmp_path / RECORD)["priorities"][-1, 0]
    _, plain = plain_tmaze.adaptive_prioritization(1200, 0, meta_step_size=2e-3, swap_period=20)
    assert (np.abs(plain - ours.mean(0)) < 4 * ours.std(0)).all()
    assert ours[:, [4, 8]].mean() > 1.3 * ours[:, :4].mean()  # mass moves to the cells beside the goals


def test_domain_specific_priorities_are_fixed_and_favour_the_bar(tmp_path):
    main(tmp_path, "--agent domain-specific --total-steps 20 --num-seeds 1")
    np.testing.assert_allclose(
        np.load(tmp_path / RECORD)["priorities"][:, 0, 0], [[1 / 24] * 4 + [1 / 6] * 5] * 4, 1e-6
    )


@pytest.mark.parametrize("agent", ["ap", "q-learning"])
def test_a_learner_gets_the_same_result_alone_as_in_a_grid(agent, tmp_path):
    common = f"--agent {agent} --total-steps 300 --swap-period 3 --stem-length 1 --arm-length 1"
    grid = main(tmp_path / "grid", common, "--step-size 0.1 0.5 --seed 3 --num-seeds 3")
    alone = main(tmp_path / "alone", common, "--step-size 0.5 --seed 4 --num-seeds 1 --log-every 7")
    assert alone["total_reward"] == grid["grid"][1]["total_reward"][1:2] != [0]
    assert sum(grid["total_reward"]) == max(sum(pair["total_reward"]) for pair in grid["grid"])
    rows = read_metrics(tmp_path / "alone")
    steps = np.diff([0] + [row["global_step"] for row in rows])
    assert steps @ [row["charts/reward_per_step"] for row in rows] == pytest.approx(alone["total_reward"][0])


def test_a_stopped_run_resumes_from_its_folder_alone_and_equals_the_unbroken_one(tmp_path, monkeypatch):
    flags = "--total-steps 120 --log-every 50 --num-seeds 2 --step-size 0.1 1 --meta-step-size 0.01 0.1"
    main(tmp_path / "whole", flags)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        stop_at_each_row(patch)
        main(tmp_path / "broken", flags)
    main(tmp_path / "broken")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    np.testing.assert_equal(*(dict(np.load(tmp_path / name / RECORD)) for name in ("broken", "whole")))


def test_a_compiled_step_has_no_graph_break_and_agrees_with_eager():
    pair = [learners(planning_steps=1, target_steps=1) for _ in range(2)]
    noise = ap.draw_noise([np.random.default_rng(0)], 200, pair[0].args, pair[0].maze)
    for step in (pair[0], torch.compile(pair[1], backend="aot_eager", fullgraph=True)):
        with torch.inference_mode(), torch._dynamo.config.patch(error_on_recompile=True):
            for numbers in zip(*map(torch.from_numpy, noise), strict=True):
                step(*numbers)
    torch.testing.assert_close(pair[0].state_dict(), pair[1].state_dict())
    assert pair[0].logits.any()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--stem-length 0", "stem length"),
        ("--planning-steps 0", "learns only by planning"),
        ("--agent uniform --meta-step-size 0.1 0.2", "takes one value"),
        ("--step-size 0.1 0.1", "twice"),
        ("--discount 1", "below 1"),
        ("--total-steps 1e15", "GB of memory"),
        ("--meta-step-size 1e15 --logit-decay 1 --total-steps 50", "times --logit-decay"),
    ],
)
def test_an_impossible_run_names_the_cause(words, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        main(tmp_path, words)
    assert not list(tmp_path.iterdir())
