"""An environment in JAX plays, compiled, the episodes that stepping it would."""

import random

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from crowds import assert_same_rollouts, collected, copies_of, policy_and_noise
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv
from helpers import small_on, train_here
from pucks import Puck

from fedrac import BadInput
from fedrac.rollouts import compiled
from fedrac.rollouts.compiled import CompiledSimulator
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.trajectory import BadStep
from fedrac.runs.resolve import resolve

PLAIN = {"population.fast_paths": False}


def opened(env, params=None, settings=None):
    return open_simulator(small_on(env, settings), 0, params or {})


def by_gymnasium(func_env, limit=6):
    return gym.wrappers.TimeLimit(FunctionalJaxEnv(func_env), limit)


@pytest.mark.parametrize(
    ("env", "params", "theirs", "ends"),
    [
        (Puck, {}, lambda: by_gymnasium(Puck()), {True, False}),
        ("phys2d/CartPole-v1", {"max_episode_steps": 14}, None, {True, False}),
        ("phys2d/Pendulum-v0", {"max_episode_steps": 14}, None, {False}),
    ],
)
def test_it_plays_what_gymnasium_would(env, params, theirs, ends):
    ours = opened(env, params)
    plain = GymSimulator(
        theirs() if theirs else gym.make(env, disable_env_checker=True, **params), 60
    )
    assert type(ours) is CompiledSimulator
    one, other = collected(ours, 100, 5), collected(plain, 100, 5)
    assert_same_rollouts(one, other, 1e-4)
    assert {each.terminated for each in one.episodes} == ends
    assert env is not Puck or {each.tally["right"] for each in one.episodes} == {0, 1}
    policy, _ = policy_and_noise(ours, 1)
    one, other = (x.play(policy, 3, 50, np.random.default_rng(0)) for x in (ours, plain))
    assert (one.total, *one[1:]) == (pytest.approx(other.total, abs=1e-3), *other[1:])


def test_compiled_copies_play_what_stepped_ones_would_and_carry_on():
    alive = {"population.keep_alive": True}
    ours, plain = copies_of(Puck, 3, alive), copies_of(Puck, 3, alive | PLAIN)
    for seed in (0, 1):
        assert_same_rollouts(collected(ours, 62, seed), collected(plain, 62, seed), 1e-5)


def test_compiled_twins_start_alike_whatever_they_do():
    starts = []
    for push in (0.3, 0.9):
        simulator = opened(Puck, {"push": push})
        simulator.seeds_every_reset = True
        steps = collected(simulator, 100).steps
        starts.append(steps.observations[steps.ends[:12] + 1].ravel().tolist())
    assert starts[0] == starts[1]
    assert len(set(starts[0])) == 12


def test_clients_differ_and_share_their_compiled_code(monkeypatch):
    collected(opened(Puck, {"push": 0.3}), 100)
    monkeypatch.setattr(compiled, "_step", None)  # so that nothing more can be traced
    for pay, push in [(2, 0.1), (0.5, 1)]:
        steps = collected(opened(Puck, {"pay": pay, "push": push, "wind": 0}), 100).steps
        assert set(steps.rewards) == {pay}
        moved = steps.next_observations - steps.observations
        np.testing.assert_allclose(moved, push * steps.raw_actions.clip(-1, 1), atol=1e-6)


def test_a_constant_that_is_set_on_the_class_is_not_the_last_clients(monkeypatch):
    for push in (0.3, 0.0):
        monkeypatch.setattr(Puck, "push", push)
        env = opened(Puck, {"wind": 0}, PLAIN).env
        before, after = env.reset(seed=0)[0], env.step(np.ones(1, np.float32))[0]
        assert after - before == pytest.approx(push, abs=1e-6)


class Derived(Puck):
    mass = 1.0

    def __init__(self, **others):
        super().__init__()
        self.weight = others.get("gravity", 10) * self.mass

    def reward(self, *_):
        return self.weight


def test_init_sees_the_clients_constants_and_its_other_arguments():
    env = opened(Derived, {"mass": 2, "gravity": 3}, PLAIN).env
    env.reset(seed=0)
    assert env.step(np.zeros(1, np.float32))[1] == 6


class Branching(Puck):
    def reward(self, state, *_):
        return 1.0 if state[0] > 0 else 2.0


class Lucky(Puck):
    def reward(self, *_):
        return np.random.uniform()


class AlsoLucky(Puck):
    def reward(self, *_):
        return random.random()


class OwnLuck(Puck):
    def __init__(self):
        super().__init__()
        self.luck = np.random.default_rng(0)

    def reward(self, *_):
        return self.luck.uniform()


class Counting(Puck):
    calls = 0

    def reward(self, *_):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize("kind", [Branching, Lucky, AlsoLucky, OwnLuck, Counting])
def test_what_cannot_be_compiled_is_stepped(kind):
    theirs = collected(GymSimulator(by_gymnasium(kind()), 60), 20)
    assert len(set(theirs.steps.rewards)) > 1
    for env in kind, lambda: by_gymnasium(kind()):
        assert_same_rollouts(collected(opened(env), 20), theirs, 1e-6)


def test_a_run_says_why_it_is_not_compiled(tmp_path, caplog):
    train_here(small_on(Counting, {"federation.rounds": 1, "population.clients": 3}), tmp_path)
    assert "called step by step, which is slow. Impure: It changes its own" in caplog.text


class Masked(Puck):
    action_space = gym.spaces.Discrete(3)

    def state_info(self, *_):
        return {"action_mask": jnp.array([0, 1, 0])}

    transition_info = state_info

    def reward(self, state, action, *_):
        return action


def test_masks_and_wrappers_see_every_step():
    unmasked = type("Unmasked", (Puck,), {"action_space": Masked.action_space})
    asked = type("Asked", (FunctionalJaxEnv,), {"action_masks": lambda _: [0, 1, 0]})
    assert type(opened(lambda: asked(unmasked()))) is GymSimulator
    assert set(collected(opened(Masked), 20).steps.rewards) == {1}
    assert type(opened(Masked, {}, {"population.action_masks": False})) is CompiledSimulator
    clipped = {"population.wrappers": [{"name": "gymnasium.wrappers:ClipReward", "max_reward": 0}]}
    assert set(collected(opened(Puck, {}, clipped), 20).steps.rewards) == {0}


def test_a_number_that_is_not_finite_is_named():
    for name, words in [("pay", "reward that is not finite"), ("wind", "observation that holds")]:
        with pytest.raises(BadStep, match=words):
            collected(opened(Puck, {name: np.nan}), 100)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"observation": lambda *_: jnp.zeros(3)}, "an observation of 3 numbers, and not of 1"),
        ({"reward": lambda *_: jnp.zeros(2)}, "a reward of 2 numbers"),
        (
            {"observation": lambda *_: 2, "observation_space": gym.spaces.Discrete(2)},
            "outside its space",
        ),
    ],
)
def test_what_does_not_fit_is_named(changes, words):
    with pytest.raises(BadStep, match=words):
        collected(opened(type("Misfit", (Puck,), changes)), 10)


def test_one_that_cannot_draw_gives_no_frame():
    assert opened(Puck, {"render_mode": "rgb_array"}).env.render() is None


class Sized(Puck):
    def __init__(self, size):
        super().__init__()


@pytest.mark.parametrize(
    ("env", "params", "words"),
    [
        (Puck, {"wnid": 1}, "no argument 'wnid'.*wind"),
        (Sized, {"size": 1, "wnid": 1}, "no argument 'wnid'.*wind"),
        (Puck, {"max_episode_steps": 0}, "a whole number above 0"),
        (Puck, {"max_episode_steps": "long"}, "a whole number above 0"),
    ],
)
def test_a_wrong_argument_is_refused(env, params, words):
    with pytest.raises(BadInput, match=words):
        opened(env, params)


def test_a_table_is_read_as_for_any_environment(tmp_path):
    table = tmp_path / "pucks.csv"
    settings = {"population.table": str(table), "population.name_column": "rink"}
    config = small_on(Puck, settings | {"population.clients": 3})
    table.write_text("rink,Pay,push\na,2,0.1\nb,3,0.2\nc,4,0.3\n")
    config_with_names, clients = resolve(config)
    assert set(collected(open_simulator(config_with_names, 1, clients[1]), 100).steps.rewards) == {
        3
    }
    table.write_text("rink,pay,notes\na,2,x\nb,3,y\nc,4,z\n")
    with pytest.raises(BadInput, match="notes"):
        resolve(config)


PRICES = {"pay": 0.0}


def pay():
    return PRICES["pay"]


class PaidFromOutside(Puck):
    def reward(self, state, action, after, rng, params=None):
        return pay()


def paid_from_outside(amount):
    PRICES["pay"] = amount
    return PaidFromOutside()


@pytest.mark.parametrize("settings", [{}, PLAIN])
def test_each_client_reads_the_modules_variable_that_its_factory_set(settings):
    for amount in (2.0, 5.0):
        rollout = collected(opened(paid_from_outside, {"amount": amount}, settings), 10)
        assert set(rollout.steps.rewards) == {amount}
