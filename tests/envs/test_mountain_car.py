import gymnasium as gym
import jax
import numpy as np
import pytest
from helpers import random_policy
from hypothesis import example, given
from hypothesis import strategies as st

from fedrac.envs.mountain_car import ShiftedMountainCar
from fedrac.rollouts.compiled import compiled_simulator
from fedrac.rollouts.gym_simulator import GymSimulator

compiled = jax.jit(ShiftedMountainCar().jax_rules().step)


@given(st.floats(-1.2, 0.6), st.floats(-0.07, 0.07), st.floats(-4, 4))
@example(-1.19, -0.06, -1)  # into the left wall
@example(0.59, 0.06, 1)  # into the right wall
@example(0.44, 0.03, 3)  # the goal
@example(0.5, -0.03, 0)  # past the goal, rolling back
@example(-0.6, 0.07, 1)  # the speed limit
def test_a_compiled_step_is_gymnasiums(position, velocity, push):
    env, state = gym.make("MountainCarContinuous-v0").unwrapped, np.float32([position, velocity])
    env.state = state
    expected, reward, terminated, _, _ = env.step(np.float32([push]))
    after, _, paid, arrived, _ = compiled(None, state, np.float32([push]))
    np.testing.assert_allclose(after, expected, atol=2e-7)
    assert (float(paid), bool(arrived)) == (pytest.approx(reward, abs=1e-5), terminated)


def test_the_shift_is_added_before_any_clipping():
    env = ShiftedMountainCar(shift=1.5)
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.float32([-3.5]))
    assert observation[1] < -0.001
    assert reward == pytest.approx(-0.1 * 2**2)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_the_shift_may_be_a_numpy_number(kind):
    action = ShiftedMountainCar(shift=kind(-2)).action(np.float32([0.5]))
    assert (action.tolist(), action.dtype) == ([-1.5], np.float32)


@pytest.mark.parametrize("swings", [False, True])
@pytest.mark.parametrize("power", [0.0015, 0.002])
def test_compiled_rollouts_and_episodes_are_the_plain_ones(swings, power):
    cars = ShiftedMountainCar(0.2), ShiftedMountainCar(0.2)
    for car in cars:
        car.unwrapped.power = power
    fast, plain = compiled_simulator(cars[0], 600, False), GymSimulator(cars[1], timeout=600)
    policy = random_policy(fast.spaces)
    noise = np.float32(swings * 2 * np.sin(np.arange(2048) / 13))[:, None]
    (steps, episodes, *_), (expected, expected_episodes, *_) = (
        s.collect(policy, noise, 7) for s in (fast, plain)
    )
    assert steps.terminated.any() == swings
    for ours, theirs in zip(steps, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert [e.total for e in episodes] == pytest.approx([e.total for e in expected_episodes], 1e-3)
    assert [e[1:] for e in episodes] == [e[1:] for e in expected_episodes]
    for limit in (20, 5000):
        ours, theirs = (s.play(policy, 3, limit, None) for s in (fast, plain))
        assert ours == (pytest.approx(theirs.total, 1e-3), *theirs[1:])
