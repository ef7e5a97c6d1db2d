"""gymnax's environments play, compiled, what their own functions give."""

import numpy as np
import pytest
from crowds import assert_same_rollouts, collected
from helpers import small_on

from fedrac import BadInput
from fedrac.rollouts.compiled import CompiledSimulator
from fedrac.rollouts.simulator import open_simulator

gymnax = pytest.importorskip("gymnax", reason="`make test` installs gymnax, which is no extra")
CartPole = gymnax.environments.CartPole
STOCK = CartPole()


def opened(env, params=None, fast=True):
    return open_simulator(small_on(env, {"population.fast_paths": fast}), 0, params or {})


def pair(force_mag, max_steps_in_episode):
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(force_mag=force_mag, max_steps_in_episode=max_steps_in_episode)


@pytest.mark.parametrize(("env", "force"), [("gymnax.environments:CartPole", 9.0), (pair, 12.0)])
def test_each_step_is_gymnaxs_own(env, force):
    import jax
    from gymnax.environments.classic_control.cartpole import EnvState

    given = {"force_mag": force, "max_steps_in_episode": 14}
    compiled = opened(env, given)
    assert type(compiled) is CompiledSimulator
    rollout = collected(compiled, 100)
    assert_same_rollouts(rollout, collected(opened(env, given, fast=False), 100), 1e-5)
    assert {each.terminated for each in rollout.episodes} == {True, False}

    steps, (_, params) = rollout.steps, pair(**given)
    firsts = np.array([0, *steps.ends + 1])
    ages = np.arange(100) - firsts[np.searchsorted(firsts, np.arange(100), "right") - 1]
    x, x_dot, theta, theta_dot = steps.observations.T
    states = EnvState(time=ages, x=x, x_dot=x_dot, theta=theta, theta_dot=theta_dot)
    step = jax.vmap(STOCK.step, (None, 0, 0, None))
    *_, rewards, terminated, truncated, info = step(
        jax.random.key(0), states, steps.raw_actions.ravel(), params
    )
    np.testing.assert_allclose(steps.next_observations, info["final_observation"], atol=1e-5)
    np.testing.assert_array_equal(
        [steps.rewards, steps.terminated, steps.truncated], [rewards, terminated, truncated]
    )


@pytest.mark.parametrize("method", ["reset", "step", "is_truncated"])
def test_a_method_that_would_be_lost_is_refused(method):
    with pytest.raises(BadInput, match=f"its own {method}"):
        opened(type("Changed", (CartPole,), {method: lambda *_: None}))


def test_its_wrappers_are_refused():
    from gymnax.wrappers import LogWrapper

    with pytest.raises(BadInput, match="LogWrapper"):
        opened(lambda: (LogWrapper(CartPole()), CartPole().default_params))
