"""Adaptive Prioritization for one seed, as the pseudocode reads: the benchmark's baseline, and the tests' oracle."""

import numpy as np
import torch

from envs.domains.tmaze import START, TMaze


def adaptive_prioritization(
    steps: int, seed: int, step_size: float = 0.1, meta_step_size: float = 5e-4, swap_period: int = 600
) -> tuple[int, np.ndarray]:
    """The total reward and the final priorities, with the script's other defaults."""
    maze, rng, discount, epsilon = TMaze(swap_period=swap_period), np.random.default_rng(seed), 0.9, 0.1
    values, logits = torch.zeros(maze.cells + 2, 4), torch.zeros(maze.cells, requires_grad=True)
    optimiser = torch.optim.Adam([logits], meta_step_size)
    cell, episodes, total = START, 0, 0

    def transition(table: torch.Tensor, cell: int) -> tuple[int, int, int, float]:
        row = table[cell].numpy()
        options = np.arange(4) if rng.random() < epsilon else np.flatnonzero(row == row.max())
        action = int(options[rng.integers(len(options))])
        move = rng.integers(4) if rng.random() < maze.epsilon else action
        reached, paid = maze.move(cell, action, move, episodes)
        return cell, action, int(reached), float(paid)

    def update(table: torch.Tensor, cell: int, action: int, reached: int, reward: float) -> None:
        table[cell, action] += step_size * (reward + discount * table[reached].max() - table[cell, action])

    for _ in range(steps):
        real, priorities = transition(values, cell), logits.softmax(0)
        for start in torch.multinomial(priorities, 3, replacement=True).tolist():
            update(values, *transition(values, start))

        slips = maze.slips(rng.random((maze.cells, 4)))
        reached, paid = map(torch.tensor, maze.move(np.arange(maze.cells)[:, None], np.arange(4), slips, episodes))
        errors = paid + discount * values.amax(1)[reached] - values[:-2]
        best = values[:-2] == values[:-2].amax(1, keepdim=True)
        policy = (1 - epsilon) * best / best.sum(1, keepdim=True) + epsilon / 4
        expected = torch.cat([values[:-2] + step_size * priorities[:, None] * policy * errors, values[-2:]])
        target = expected.detach().clone()
        for start in torch.multinomial(priorities, 10, replacement=True).tolist():
            update(target, *transition(target, start))
        update(target, *real)
        optimiser.zero_grad()
        (target - expected).square().sum().backward()
        optimiser.step()

        _, _, cell, reward = real
        total += int(reward)
        if cell >= maze.cells:
            cell, episodes = START, episodes + 1
    return total, logits.detach().softmax(0).numpy()
