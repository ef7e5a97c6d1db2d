"""Environments that depart from Gymnasium's interface."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import random_policy, small_on, train_here
from probes import Counter, Spaced

import fedrac
from fedrac.core.spaces.observations import flatten
from fedrac.rollouts import describe as describing
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import BadStep


def changed(**members):
    return type("Changed", (Counter,), members)


class Zoo:
    possible_agents = ("cat", "mouse")

    def action_space(self, agent):
        return spaces.Discrete(2)


SEEN = np.zeros(1, np.float32)
BOTH = {"left": SEEN, "right": SEEN}
WRONG = {
    r"reset\(\) takes no seed.*shimmy": changed(reset=lambda self: SEEN),
    "takes no seed": lambda: gym.wrappers.TimeLimit(changed(reset=lambda self: SEEN)(), 5),
    r"returned <float32 array of shape \(1,\)>, not \(obs": changed(reset=lambda self, seed: SEEN),
    r"0.5, False, \{\}\), four values": changed(step=lambda *_: (SEEN, 0.5, False, {})),
    "vector environment, SyncVectorEnv, of 3": lambda: gym.make_vec("CartPole-v1", 3, "sync"),
    "PettingZoo.*'cat', 'mouse'.*one agent": Zoo,
    "'left'.*'right'.*one agent": changed(reset=lambda self, seed: (BOTH, {})),
    "'left': 1.*one agent": changed(step=lambda *_: (SEEN, {"left": 1}, False, False, {})),
    "'left': False.*one agent": changed(step=lambda *_: (SEEN, 0, {"left": False}, False, {})),
    r"shape \(3,\)>, which does not fit": changed(observe=lambda self: np.zeros(3)),
}


@pytest.mark.parametrize("message", WRONG)
def test_another_interface_is_bad_input_and_what_came_is_shown_once(message, tmp_path, caplog):
    with pytest.raises(fedrac.BadInput, match=message):
        train_here(small_on(WRONG[message]), tmp_path / "run")
    assert not (tmp_path / "run").exists() and not caplog.messages


PAIR = spaces.Box(-9, 9, (2,))


def seen_in_training(space, observation):
    env = changed(observation_space=space, observe=lambda self: observation)()
    simulator = GymSimulator(env, timeout=600)
    policy = random_policy(simulator.spaces)
    return policy, simulator.collect(policy, np.zeros((1, 1), np.float32), 0).steps


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (PAIR, np.array([[1], [2]])),
        (PAIR, np.array([[1, 2]])),
        (spaces.Box(-9, 9, (1,)), 3.0),
        (spaces.Box(-9, 9, (2, 3)), np.arange(6)),
        (spaces.Box(0, 9, (2,), np.int64), [0.5, 1.5]),
        (spaces.MultiDiscrete([2, 3]), np.array([[1], [2]])),
        (spaces.Discrete(3, start=-1), 1.0),
        (spaces.Dict(a=PAIR, b=PAIR), {"a": np.array([[1, 2]]), "b": np.array([[3], [4]])}),
        (spaces.Tuple((PAIR, spaces.Discrete(2))), ([[1], [2]], np.array([1]))),
    ],
)
def test_what_trains_is_acted_on_alike(space, observation):
    policy, steps = seen_in_training(space, observation)
    flat = flatten(policy.spaces.observation, observation)
    assert flat.ravel().tolist() == steps.observations[0].tolist()
    assert policy.act(observation).item() == pytest.approx(
        steps.raw_actions.clip(-1, 1).item(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("space", "inside", "outside"),
    [
        (spaces.Discrete(3), 0, -1),
        (spaces.Discrete(3, start=1), 1, 0),
        (spaces.MultiDiscrete([2, 3]), [1, 0], [2, 0]),
    ],
)
def test_a_choice_outside_its_space_is_refused_alike(space, inside, outside):
    policy, _ = seen_in_training(space, inside)
    with pytest.raises(BadStep, match="does not fit"):
        seen_in_training(space, outside)
    with pytest.raises(ValueError, match="outside"):
        policy.act(outside)


def test_a_batch_of_columns_is_a_batch():
    policy, _ = seen_in_training(PAIR, [0, 0])
    batch = np.arange(6).reshape(3, 2) / 9
    np.testing.assert_array_equal(policy.act(batch[..., None]), policy.act(batch))


def test_characters_are_sorted_where_gymnasium_lists_them_in_any_order(monkeypatch):
    monkeypatch.setattr(spaces.Text, "character_list", property(lambda s: s.characters[::-1]))
    text = spaces.Text(3, charset="abc")
    assert describing.describe(Spaced(text, PAIR)).observation["characters"] == "abc"
    assert seen_in_training(text, "ca")[1].observations.tolist() == [[2, 0, 3]]
