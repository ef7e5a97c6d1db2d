"""A wrapper changes neither what the controller is given, nor what the policy can learn."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import random_policy, small_on, train_here
from probes import Counter, Gauge

import fedrac
from fedrac.rollouts.simulator import open_simulator
from fedrac.store.folder import RunFolder

START = {"federation.start": "controller", "federation.rounds": 1}
RESCALE = {"name": "gymnasium.wrappers:RescaleAction", "min_action": 0.0, "max_action": 10.0}


class Shifted(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + 7


class Lagging(gym.ActionWrapper):
    waiting = np.zeros(1, np.float32)

    def action(self, action):
        action, self.waiting = self.waiting, action
        return action

    def reset(self, **arguments):
        self.waiting = np.zeros(1, np.float32)
        return super().reset(**arguments)


def wrapped(wrapper, settings=None):
    name = wrapper if isinstance(wrapper, dict) else {"name": f"{__name__}:{wrapper.__name__}"}
    own = {"population.wrappers": [name], "population.controller": lambda: lambda seen: seen[:1]}
    return small_on(Gauge, own | (settings or {}))


@pytest.mark.parametrize(
    "wrapper",
    [
        Shifted,
        Lagging,
        RESCALE,
        {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 3},
    ],
)
def test_the_controller_plays_the_bare_environment(wrapper, tmp_path):
    train_here(wrapped(wrapper), tmp_path)
    evaluation = RunFolder(tmp_path).read_evaluation()
    assert evaluation["references"]["controller"] == pytest.approx(0, abs=1e-9)


def test_it_is_imitated_through_a_wrapper_that_can_be_inverted(tmp_path):
    train_here(wrapped(RESCALE, START), tmp_path)
    assert fedrac.load_policy(tmp_path).act([0.5, 0])[0] == pytest.approx(7.5, abs=0.4)


def test_imitating_through_one_that_cannot_is_refused_by_name(tmp_path):
    with pytest.raises(fedrac.BadInput, match="Lagging cannot be inverted"):
        train_here(wrapped(Lagging, START), tmp_path)


class HalfFixed(Gauge):
    action_space = spaces.Box(np.float32([-1, 3]), np.float32([1, 3]))


def test_an_action_whose_bounds_are_equal_is_imitated(tmp_path):
    config = small_on(
        HalfFixed, START | {"population.controller": lambda: lambda seen: [seen[0], 3]}
    )
    assert train_here(config, tmp_path).policy.act([0.5, 0]) == pytest.approx([0.5, 3], abs=0.1)


def test_stacked_frames_differ_where_the_simulator_refills_one_array():
    stack = {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 2}
    config = small_on(Counter, {"population.wrappers": [stack]})
    simulator = open_simulator(config, 0, {"reuses_array": True})
    steps = simulator.collect(random_policy(simulator.spaces), np.zeros((4, 1)), 0).steps
    assert steps.observations.tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]


class Warm(Counter):
    action_space = spaces.Box(15, 30, (1,))


@pytest.mark.parametrize("is_in_settings", [True, False])
def test_a_wrapper_that_clips_does_not_hide_the_bounds(is_in_settings):
    clip = {"population.wrappers": [{"name": "gymnasium.wrappers:ClipAction"}]}
    config = (
        small_on(Warm, clip)
        if is_in_settings
        else small_on(lambda: gym.wrappers.ClipAction(Warm()))
    )
    actions = open_simulator(config, 0, {}).spaces.actions
    assert [actions.decode(np.array([score]))[0] for score in (-1, 0, 1)] == [15, 22.5, 30]
