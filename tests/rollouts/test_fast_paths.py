"""Whatever a user has changed is what runs."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from helpers import random_policy, small_on

import fedrac
from fedrac.envs.robots import STOCK_MODELS
from fedrac.envs.tabular import RandomMDP
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.simulator import open_simulator
from fedrac.rollouts.solved import SolvedSimulator

CAR = "fedrac.envs.mountain_car:ShiftedMountainCar"
HOPPER = STOCK_MODELS / "hopper.xml"


class Laden(HopperEnv):
    def _initialize_simulation(self):
        model, data = super()._initialize_simulation()
        model.body("torso").mass[0] = 17
        return model, data


class Homemade(HopperEnv):
    def _initialize_simulation(self):
        model = mujoco.MjModel.from_xml_path(self.fullpath)
        model.opt.gravity[2] = -2
        return model, mujoco.MjData(model)


class Rewritten(HopperEnv):
    def __init__(self, file, gravity):
        text = HOPPER.read_text().replace("<option ", f'<option gravity="0 0 {gravity}" ')
        Path(file).write_text(text)
        super().__init__(xml_file=file)


@pytest.fixture
def register(monkeypatch):
    def add(name, like="Hopper-v5", **changes):
        monkeypatch.setitem(gym.registry, name, replace(gym.spec(like), id=name, **changes))

    return add


def opened(env, arguments=None, **population):
    config = fedrac.Config(population={"env": env, **population}, ppo={"gamma": 0.9})
    return open_simulator(config, 0, arguments or {})


def model(env, arguments=None):
    return opened(env, arguments).env.unwrapped.model


def rollout(simulator, steps=30):
    policy = random_policy(simulator.spaces)
    return simulator.collect(policy, policy.noise(np.random.default_rng(0), steps), 0)


def test_a_robot_that_changes_its_model_keeps_the_change_beside_the_edits(register):
    register("Laden-v0", entry_point=Laden)
    assert model("Laden-v0").body("torso").mass[0] == 17
    edited = model("Laden-v0", {"gravity": 3})
    assert (edited.body("torso").mass[0], edited.opt.gravity[2]) == (17, -3)


def test_a_robot_that_builds_its_model_keeps_it_and_refuses_edits(register):
    register("Homemade-v0", entry_point=Homemade)
    assert model("Homemade-v0").opt.gravity[2] == -2
    with pytest.raises(fedrac.BadInput, match="'gravity' cannot reach it"):
        model("Homemade-v0", {"gravity": 3})


@pytest.mark.parametrize("edits", [{}, {"body.torso.mass": 5}])
def test_a_file_that_is_rewritten_for_each_client_is_read_each_time(edits, register, tmp_path):
    register("Rewritten-v0", entry_point=Rewritten)
    file = str(tmp_path / "robot.xml")
    for pull in (-1, -5):
        assert model("Rewritten-v0", edits | {"file": file, "gravity": pull}).opt.gravity[2] == pull
        assert model("Hopper-v5", edits | {"xml_file": file}).opt.gravity[2] == pull


DOUBLED = gym.envs.registration.WrapperSpec(
    "TransformReward", "gymnasium.wrappers:TransformReward", {"func": lambda reward: 2 * reward}
)


@pytest.mark.parametrize(
    "change",
    [
        {"entry_point": Laden},
        {"kwargs": {"healthy_reward": 5}},
        {"max_episode_steps": 4},
        {"additional_wrappers": (DOUBLED,)},
    ],
)
def test_a_hopper_that_is_registered_again_is_the_one_that_runs(change, register):
    register("Hopper-v5", **change)
    ours, theirs = rollout(opened("Hopper-v5")), rollout(GymSimulator(gym.make("Hopper-v5"), 600))
    np.testing.assert_equal(ours.steps, theirs.steps)


def test_a_patched_class_is_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(HopperEnv, "healthy_reward", property(lambda _: 1000))
    assert rollout(opened("Hopper-v5")).steps.rewards.min() > 900


def test_the_car_follows_a_track_that_is_registered_again(register):
    register(name := "MountainCarContinuous-v0", like=name, max_episode_steps=10)
    assert len(rollout(opened(CAR)).episodes) == 3


def test_workers_learn_of_an_id_that_is_registered_again(register, tmp_path):
    register("CartPole-v1", like="CartPole-v1", max_episode_steps=3)
    config = small_on("CartPole-v1", {"federation.rounds": 1})
    assert fedrac.train(config, tmp_path, workers=1).mean_return == 3


class Taxed(RandomMDP):
    def step(self, action):
        state, _, *rest = super().step(action)
        return state, -1.0, *rest


@pytest.mark.parametrize("make", [Taxed, lambda: gym.wrappers.ClipReward(RandomMDP(), -1, -1)])
def test_a_changed_tabular_problem_is_played_and_not_solved(make):
    simulator = opened(make)
    assert simulator.play(random_policy(simulator.spaces), 0, 7, None).total == -7
    assert isinstance(opened(lambda: RandomMDP(variant=0.5)), SolvedSimulator)


@pytest.mark.parametrize("env", [CAR, "Hopper-v5", "HalfCheetah-v5"])
def test_one_setting_turns_the_fast_paths_off(env):
    assert type(opened(env)) is not GymSimulator
    assert type(opened(env, fast_paths=False)) is GymSimulator


def test_without_fast_paths_tabular_returns_are_sampled_around_the_exact_one():
    [exact] = rollout(opened(RandomMDP)).episodes
    totals = [e.total for e in rollout(opened(RandomMDP, fast_paths=False), 10_000).episodes]
    assert np.std(totals) > 1
    assert np.mean(totals) == pytest.approx(exact.total, rel=0.1)
