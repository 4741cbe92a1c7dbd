import numpy as np
import pytest
from conftest import ARM, CAR, RANDOM_ARM, ROOM

import envs
from envs.domains.reacher.scene import TARGETS
from envs.experiment.maps import picture, reward_maps


def constant(observations, actions):
    return np.full(len(observations), 0.5), np.ones(len(observations), int)


@pytest.mark.parametrize("env", [CAR, ROOM, ARM, RANDOM_ARM])
def test_the_true_map_has_no_noise_and_only_t1_changes(env):
    first, second = (reward_maps(envs.Task(env, "loca2"), phase, constant) for phase in (1, 2))
    assert (np.nanmin(first["true"]), np.nanmax(first["true"])) == (0, 4) and 1 < np.nanmax(second["true"]) <= 2
    changed = np.abs(first["true"] - second["true"]) > 0
    np.testing.assert_allclose(first["true"][changed], 4 * second["true"][changed])
    np.testing.assert_array_equal(first["predicted"], 0.5 + 0 * first["true"])
    np.testing.assert_array_equal(first["owner"], 1 + 0 * first["true"])
    assert picture(first).shape[2] == 3


def test_a_maps_cells_lie_where_its_extent_says():
    maps = reward_maps(envs.Task(ARM), 1, constant)
    left, right, bottom, top = maps["extent"]
    for reward, target in zip((4, 2), TARGETS, strict=True):
        y, x = (np.argwhere(maps["true"] == reward).mean(0) + 0.5) / maps["true"].shape
        assert complex(left + x * (right - left), bottom + y * (top - bottom)) == pytest.approx(target, abs=0.005)
