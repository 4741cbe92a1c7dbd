"""Deep Dyna-Q at the sizes of the paper's Tables 3 and 6, in plain, untuned PyTorch: the benchmark's baseline."""

import copy
import random
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from envs.schedule import Schedule


def dense(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())))


def convolutions() -> nn.Sequential:
    shapes = [(3, 32, 8, 4), (32, 64, 3, 2), (64, 64, 3, 2)]
    return nn.Sequential(*(layer for shape in shapes for layer in (nn.Conv2d(*shape), nn.ReLU())), nn.Flatten())


def frame_head(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 512), nn.ReLU(), nn.Linear(512, outputs))


class Network(nn.Module):
    """A function of a state and an action, which joins in the middle as one number."""

    def __init__(self, before: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.before, self.after = before, after

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.after(torch.cat([self.before(states), actions], 1))


def networks(pixels: bool) -> tuple[list[Network], nn.Module]:
    """The transition, reward and termination models, and Q."""
    if not pixels:
        model = [Network(dense(2, 64, 64, 63), dense(64, 64, 64).append(nn.Linear(64, size))) for size in (2, 1, 1)]
        return model, dense(2, 64, 64, 64, 64).append(nn.Linear(64, 3))
    decoder = nn.Sequential(nn.Unflatten(1, (1025, 1, 1)), nn.ConvTranspose2d(1025, 64, 6), nn.ReLU())
    decoder.extend([nn.ConvTranspose2d(64, 32, 6, 4), nn.ReLU(), nn.ConvTranspose2d(32, 3, 5, 3)])
    model = [Network(convolutions(), after) for after in (decoder, frame_head(1025, 1), frame_head(1025, 1))]
    return model, nn.Sequential(convolutions(), frame_head(1024, 3))


def training_steps(schedule: Schedule, random_steps: int) -> Iterator[None]:
    """Each item is one step of the environment with its model learning and planning."""
    pixels = schedule.task.env == "minigrid-loca"
    updates, batch_size = (1, 128) if pixels else (5, 32)
    model, q = networks(pixels)
    target, replay = copy.deepcopy(q), list[tuple]()
    model_optimiser = torch.optim.Adam(nn.ModuleList(model).parameters(), 5e-5)
    q_optimiser = torch.optim.Adam(q.parameters(), 5e-6)

    def as_states(observations: Any) -> Tensor:
        states = torch.tensor(np.array(observations), dtype=torch.float32)
        return states.permute(0, 3, 1, 2) / 255 if pixels else states

    def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    def learn_model() -> None:
        states, reached, *columns = zip(*random.choices(replay, k=batch_size), strict=True)
        actions, rewards, ended = (torch.tensor(column, dtype=torch.float32)[:, None] for column in columns)
        inputs = as_states(states), actions
        predicted, paid, logits = (network(*inputs) for network in model)
        loss = F.mse_loss(predicted, as_states(reached)) + F.mse_loss(paid, rewards)
        descend(model_optimiser, loss + F.binary_cross_entropy_with_logits(logits, ended))

    def plan() -> None:
        states = as_states([step[0] for step in random.choices(replay, k=batch_size)])
        actions = torch.randint(3, (batch_size, 1))
        with torch.no_grad():
            reached, rewards, logits = (network(states, actions.float()) for network in model)
            targets = rewards + 0.99 * (1 - logits.sigmoid()) * target(reached).amax(1, keepdim=True)
        descend(q_optimiser, F.mse_loss(q(states).gather(1, actions), targets))

    (observation,), _ = schedule.reset(seed=0)
    while True:
        learning = len(replay) >= random_steps
        with torch.no_grad():
            greedy = learning and random.random() < 0.5
            action = int(q(as_states([observation])).argmax()) if greedy else random.randrange(3)
        (reached,), (reward,), (terminated,), (truncated,), _ = schedule.step(np.array([action]))
        replay.append((observation, reached, action, float(reward), float(terminated)))
        observation = schedule.reset()[0][0] if terminated or truncated else reached
        if learning:
            for function in [learn_model] * updates + [plan] * updates:
                function()
            yield
