import subprocess
import sys
import warnings
from importlib.resources import files

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from conftest import environment
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import envs
from envs.domains.reacher import render as reacher_render
from envs.domains.reacher.env import RandomReacherLoCA, ReacherLoCA
from envs.domains.reacher.scene import T1_ANGLE, TARGETS, WRIST_LIMIT, fingertip, in_zone


def pose(point, elbow=1):
    """The state at rest with the fingertip on a point."""
    wrist = elbow * 2 * np.arccos(np.abs(point) / 0.24)
    return np.stack([np.angle(point) - wrist / 2, wrist, 0 * wrist, 0 * wrist], -1)


def placed(states, **options):
    env = ReacherLoCA(len(states), **options)
    env.reset(seed=0, options={"state": states})
    return env


@pytest.mark.parametrize("setup", ["loca", "loca1", "loca2"])
@pytest.mark.parametrize("phase", [1, 2])
@pytest.mark.parametrize("name", ["ReacherLoCA-v0", "RandomReacherLoCA-v0"])
def test_gymnasium_checker(name, setup, phase):
    with warnings.catch_warnings(action="error"):
        check_env(gym.make(name, setup=setup, phase=phase).unwrapped)


def test_single_environment_takes_and_shows_a_state():
    env = gym.make("ReacherLoCA-v0", action_repeat=2)
    env.reset(options={"state": pose(TARGETS[1])})
    np.testing.assert_allclose(env.unwrapped.state, pose(TARGETS[1]))
    assert env.step(np.zeros(2, np.float32))[1:] == (4.0, False, False, {"last_reward": 2.0})


def test_motion_outside_the_zone_is_dm_controls():
    model = mujoco.MjModel.from_xml_path(str(files("dm_control") / "suite" / "reacher.xml"))
    data, env = mujoco.MjData(model), placed(pose(TARGETS[1:]))
    data.qpos[:] = env.angles[0]
    for action in np.random.default_rng(0).uniform(-1, 1, (60, 2)) + np.array([0, 0.5]):  # into the wrist's limit
        data.ctrl[:] = action
        mujoco.mj_step(model, data)
        env.step(action[None])
        np.testing.assert_allclose(env.state[0], [*data.qpos, *data.qvel], atol=1e-6)
    mujoco.mj_forward(model, data)
    assert fingertip(env.angles[0]) == pytest.approx(complex(*data.geom("finger").xpos[:2]), abs=1e-6)


@pytest.mark.parametrize(("phase", "t1"), [(1, 4), (2, 1)])
def test_rewards_end_at_the_rim(phase, t1):
    points = np.array([0.10607 + 0.10607j + 0.0599, TARGETS[0] + 0.0601, TARGETS[1] - 0.0599j, TARGETS[1] - 0.0601j])
    assert placed(pose(points), phase=phase).step(np.zeros((4, 2)))[1].tolist() == [t1, 0, 2, 0]


def test_action_repeat_sums_rewards_and_reports_the_last():
    start, push = pose(TARGETS[1:]), np.array([[1.0, 0.0]])
    single, repeated = placed(start), placed(start, action_repeat=20)
    rewards = [single.step(push)[1][0] for _ in range(20)]
    _, total, _, _, info = repeated.step(push)
    assert (total[0], info["last_reward"][0]) == (sum(rewards), rewards[-1])
    assert rewards[0] == 2 and rewards[-1] == 0
    np.testing.assert_array_equal(single.state, repeated.state)


@given(st.integers(0, 2**32), st.sampled_from(["loca", "loca2"]), st.sampled_from([1, 2]))
def test_the_zone_cannot_be_left(seed, setup, phase):
    env, rng = ReacherLoCA(16, setup, phase, action_repeat=5), np.random.default_rng(seed)
    env.reset(seed=seed)
    for _ in range(30):
        inside = in_zone(env.angles)
        env.advance(rng.choice([-1.0, 1.0], (16, 2)))
        assert in_zone(env.angles)[inside].all()


def test_the_wall_keeps_the_pose_and_stops_the_arm_without_holding_it():
    start = pose(TARGETS[:1] * np.exp(0.67j)) + np.array([0, 0, 3, 0])
    env = placed(start)
    env.step(np.zeros((1, 2)))
    np.testing.assert_array_equal(env.state[0], [*start[0, :2], 0, 0])
    env.step(np.array([[-1.0, -0.3]]))
    assert abs(fingertip(env.angles[0]) - TARGETS[0]) < abs(fingertip(start[0, :2]) - TARGETS[0])


@pytest.mark.parametrize(("phase", "evaluation"), [(1, False), (1, True), (2, True)])
def test_starts_cover_every_pose(phase, evaluation):
    env = ReacherLoCA(2000, phase=phase, evaluation=evaluation)
    env.reset(seed=0)
    for angles, limit in zip(env.angles.T, (np.pi, WRIST_LIMIT), strict=True):
        assert stats.kstest(angles, stats.uniform(-limit, 2 * limit).cdf).pvalue > 0.01
    assert not env.velocities.any()


def test_phase_2_training_starts_are_uniform_over_the_zones_poses():
    env = ReacherLoCA(2000, phase=2)
    env.reset(seed=0)
    grid = np.stack(np.meshgrid(np.linspace(-np.pi, np.pi, 400), np.linspace(-WRIST_LIMIT, WRIST_LIMIT, 400)), -1)
    assert in_zone(env.angles).all()
    for drawn, expected in zip(env.angles.T, grid[in_zone(grid)].T, strict=True):
        assert stats.ks_2samp(drawn, expected).pvalue > 0.01


@pytest.mark.parametrize("setup", ["loca1", "loca2"])
def test_noise_is_on_every_reward_but_not_on_the_true_return(setup):
    env = placed(pose(np.repeat([TARGETS[0], 0.2], 1000)), setup=setup)
    rewards = env.advance(np.zeros((2000, 2)))[0]
    np.testing.assert_array_equal(env.true_return, np.repeat([4, 0], 1000))
    for noise in (rewards - env.true_return).reshape(2, -1):
        assert stats.kstest(noise, stats.norm(0, 0.5).cdf).pvalue > 0.01


@pytest.mark.parametrize(("setup", "phase", "rate"), [("loca2", 2, 0.2), ("loca2", 1, 0), ("loca1", 2, 0)])
def test_only_the_zone_of_loca2s_second_phase_slips(setup, phase, rate):
    env = placed(pose(np.repeat(TARGETS, 2000)), setup=setup, phase=phase)
    env.advance(np.zeros((4000, 2)))
    inside, outside = env.velocities.any(1).reshape(2, -1).mean(1)
    assert inside == pytest.approx(rate, rel=0.1) and outside == 0


def test_an_episode_is_truncated_after_1000_steps_and_restarts_on_the_next():
    env = placed(pose(TARGETS[:1]), action_repeat=250)
    outcomes = [tuple(part.item() for part in env.step(np.zeros((1, 2)))[1:4]) for _ in range(5)]
    assert outcomes == [(1000, False, False)] * 3 + [(1000, False, True), (0, False, False)]
    assert env.true_return == 0 and not np.allclose(env.state, pose(TARGETS[:1]))


@pytest.mark.parametrize("phase", [1, 2])
def test_the_scripted_optimum_is_near_the_ceiling_from_every_start(phase):
    env = ReacherLoCA(300, phase=phase, evaluation=True)
    env.reset(seed=0)
    env.reset(options={"state": np.vstack([[-0.912, 1.981, 0, 0], env.state[1:]])})  # one is against the wall
    before, ceiling = env.state, 4000 if phase == 1 else np.where(in_zone(env.angles), 1000, 2000)
    share = env.optimal_returns() / ceiling
    assert share.min() > 0.94 and share.mean() > 0.98 and share.max() <= 1
    np.testing.assert_array_equal(env.state, before)


@pytest.mark.parametrize(
    "options", [{"setup": "loca3"}, {"phase": 0}, {"action_repeat": 3}, {"action_repeat": 0}, {"renderer": "egl"}]
)
def test_bad_keywords_are_named(options):
    with pytest.raises(envs.UserError, match=next(iter(options)).split("_")[0]):
        gym.make("ReacherLoCA-v0", **options)


@pytest.mark.parametrize("actions", [np.zeros(2), np.full((2, 2), np.nan)])
def test_bad_actions_are_refused(actions):
    with pytest.raises(envs.UserError, match="actions must"):
        placed(pose(TARGETS)).step(actions)


@given(st.floats(-np.pi, np.pi), st.sampled_from([1, 2]))
def test_random_reacher_is_reacher_turned(t1_angle, phase):
    fixed, turned = ReacherLoCA(8, phase=phase, action_repeat=5), RandomReacherLoCA(8, phase=phase, action_repeat=5)
    fixed.reset(seed=0)
    turn = np.array([t1_angle - T1_ANGLE, 0, 0, 0])
    turned.reset(options={"state": np.column_stack([fixed.state + turn, np.full(8, t1_angle)])})
    for actions in np.random.default_rng(0).uniform(-1, 1, (20, 8, 2)):
        np.testing.assert_array_equal(turned.advance(actions)[0], fixed.advance(actions)[0])
    np.testing.assert_allclose(turned.state[:, :4], fixed.state + turn, atol=1e-6)


def test_random_reachers_targets_move_each_episode_and_show_red_and_green():
    env = RandomReacherLoCA(500, phase=2, action_repeat=1000 // 8)
    frames, _ = env.reset(seed=0)
    angles = env.state[:, 4]
    t1 = 0.15 * np.exp(1j * angles)
    assert stats.kstest(angles, stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 0.01
    assert np.abs(fingertip(env.angles) - t1).max() <= 0.1
    for centre, channel in [(t1, 0), (-t1, 1)]:
        pixel = 32 + 32j + env.renderer.pixels_per_metre * centre.conj()
        assert (frames[range(500), pixel.imag.astype(int), pixel.real.astype(int)].argmax(1) == channel).all()
    for _ in range(9):
        np.testing.assert_array_equal(env.state[:, 4], angles)
        env.advance(np.zeros((500, 2)))
    assert (env.state[:, 4] != angles).all()


def test_random_reachers_optimum_is_near_the_ceiling():
    env = RandomReacherLoCA(100, evaluation=True)
    env.reset(seed=0)
    assert 0.98 < env.optimal_returns().mean() / 4000 <= 1


def python(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=environment(**variables), capture_output=True, text=True)


def test_targets_hide_the_arm():
    covered, bare = placed(pose(TARGETS)).observe()
    np.testing.assert_array_equal(covered[18:24, 40:46], bare[18:24, 40:46])


@pytest.mark.parametrize("name", ["ReacherLoCA", "RandomReacherLoCA"])
def test_the_builtin_renderer_matches_mujocos_and_both_leave_stderr_clean(name, tmp_path):
    process = python(f"""
import numpy as np
from envs.domains.reacher.env import {name}
pair = [{name}(40, renderer=name) for name in ("builtin", "mujoco")]
np.save({str(tmp_path / "frames.npy")!r}, [env.reset(seed=0)[0] for env in pair])
for env in pair: env.close()
""")
    if "found no OpenGL" in process.stderr:
        pytest.skip("no OpenGL here")
    assert (process.returncode, process.stderr) == (0, "")
    builtin, reference = np.load(tmp_path / "frames.npy").astype(float)
    assert np.abs(builtin - reference).mean() < 4
    for ours, theirs in zip(*(frames - np.median(frames, 0) for frames in (builtin, reference)), strict=True):
        assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.93  # what moves, alone


def test_without_opengl_the_default_works_and_mujoco_names_a_package():
    code = "from envs.domains.reacher.env import ReacherLoCA as R; print(R().reset()[0].shape); R(renderer='mujoco')"
    process = python(code, MUJOCO_GL="disable")
    assert process.stdout == "(1, 64, 64, 3)\n"
    assert "MUJOCO_GL=disable" in process.stderr and "libosmesa6" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("platform", "chosen", "expected"),
    [("darwin", "", ["glfw"]), ("linux", "", ["egl", "osmesa"]), ("linux", "osmesa", ["osmesa"])],
)
def test_the_back_end_is_the_users_or_the_platforms(monkeypatch, platform, chosen, expected):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("MUJOCO_GL", chosen)
    monkeypatch.delenv("DISPLAY", raising=False)
    assert reacher_render.backends_to_try() == expected
