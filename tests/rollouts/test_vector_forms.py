"""An id's own vector form is used only where it does what copies would."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from crowds import Logged, Walk, assert_same_rollouts, collected, copies_of, policy_and_noise
from doors import Doors
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import small_on
from probes import Faulty

from fedrac.core.seeds import generator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.steps import BadStep, Rollout

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def vector_of(single, mode=AutoresetMode.NEXT_STEP):
    def make(num_envs, max_episode_steps, pay=None):
        own = {} if pay is None else {"pay": pay}
        makers = [lambda: gym.wrappers.TimeLimit(single(**own), max_episode_steps)] * num_envs
        made.append(SyncVectorEnv(makers, autoreset_mode=mode))
        made[-1].metadata = {"autoreset_mode": mode}
        return made[-1]

    make.made = made = []
    return make


@pytest.fixture
def register(monkeypatch):
    def add(single, vector):
        spec = EnvSpec("Own-v0", single, max_episode_steps=6, vector_entry_point=vector)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return add


class Unshared(Walk):
    """SyncVectorEnv would let the reset write over the last observation."""

    def reset(self, **arguments):
        self.seen = self.seen.copy()
        return super().reset(**arguments)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("single", "params"), [(Unshared, {"pay": 3}), (Doors, {})])
def test_it_plays_what_lone_ones_would(single, params, mode, register):
    name = register(single, vector := vector_of(single, mode))
    copies = copies_of(name, 3, params=params)
    policy, noise = policy_and_noise(copies, 62)
    first = int(generator(0, "copies").integers(2**31, size=3)[0])  # the form counts on from it
    theirs = [
        open_simulator(small_on(name), 0, params).collect(policy, own, first + n)
        for n, own in enumerate(np.array_split(noise, 3))
    ]
    assert_same_rollouts(copies.collect(policy, noise, 0), Rollout.joined(theirs), 1e-6)
    copies.close()
    assert [each.closed for each in vector.made] == [True]


def test_cart_poles_take_their_clients_arguments(monkeypatch):
    copies = copies_of(
        "CartPole-v1", 4, params={"sutton_barto_reward": True, "max_episode_steps": 15}
    )
    monkeypatch.setattr("fedrac.rollouts.copies.Lockstep", None)
    rollout = collected(copies, 400)
    steps = rollout.steps
    np.testing.assert_array_equal(steps.rewards, -1.0 * steps.terminated)
    assert max(each.length for each in rollout.episodes) == 15
    assert {each.terminated for each in rollout.episodes} == {True, False}
    moved = steps.next_observations[:, 0] - steps.observations[:, 0]
    np.testing.assert_allclose(moved, 0.02 * steps.observations[:, 1], atol=1e-6)  # and no reset


@pytest.mark.parametrize("fault", ["nan observation", "nan reward"])
def test_its_faults_are_named(fault, register):
    name = register(Faulty, vector_of(partial(Faulty, fault)))
    with pytest.raises(BadStep, match=f"vector form returned an? {fault[4:]}"):
        collected(copies_of(name, 2), 20)


def drops_the_pay(num_envs, max_episode_steps, **_):
    return vector_of(Walk)(num_envs, max_episode_steps)


def drops_the_limit(num_envs, pay, **_):
    return vector_of(Walk)(num_envs, 99, pay)


def stacks_frames(pay):
    return gym.wrappers.FrameStackObservation(Walk(pay), 2)


@pytest.mark.parametrize(
    "vector",
    [
        drops_the_pay,
        drops_the_limit,
        vector_of(stacks_frames),
        vector_of(Walk, AutoresetMode.DISABLED),
        "a_module_that_is_not_installed:Walks",
    ],
)
def test_one_that_would_do_otherwise_is_passed_over(vector, register):
    ours, plain = (
        collected(copies_of(register(Walk, form), 3, params={"pay": 3}), 60)
        for form in (vector, None)
    )
    assert_same_rollouts(ours, plain)


class Generous(CartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 7.0, *rest


def test_a_subclass_does_not_get_its_bases(monkeypatch):
    spec = replace(gym.spec("CartPole-v1"), entry_point=Generous, max_episode_steps=10)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert set(collected(copies_of(spec.id, 2), 40).steps.rewards) == {7}


def test_what_an_environment_draws_as_it_is_made_stays_its_clients(register):
    def drawn():
        return Walk(np.random.uniform())

    assert (
        len(set(collected(copies_of(register(drawn, vector_of(drawn)), 3), 60).steps.rewards)) == 1
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"population.fast_paths": False},
        {"population.keep_alive": True},
        {"population.wrappers": [{"name": "gymnasium.wrappers:ClipAction"}]},
    ],
)
def test_some_settings_need_each_copy(settings, register):
    collected(copies_of(register(Logged, vector := vector_of(Logged)), 2, settings), 20)
    assert not vector.made
