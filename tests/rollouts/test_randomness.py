import random

import numpy as np
import pytest
from helpers import assert_same_arrays, random_policy, small_on, train_here
from probes import Counter

from fedrac.rollouts.simulator import open_simulator

SOURCES = {
    "Generator": lambda: np.random.default_rng(np.random.randint(2**31)),
    "RandomState": lambda: np.random.RandomState(np.random.randint(2**31)),
    "Random": lambda: random.Random(random.random()),
}


class Weather(Counter):
    """Draws its mass as it is made, and its readings from a generator that it hides."""

    def __init__(self, source="Generator"):
        super().__init__()
        rng = SOURCES[source]()
        self.reward = rng.random()
        self.sensors = {"wind": [lambda: rng.random()]}

    def observe(self):
        return np.float32([self.sensors["wind"][0]()])


def steps(source, client, seed):
    simulator = open_simulator(small_on(Weather), client, {"source": source})
    noise = np.zeros((12, 1), np.float32)
    return simulator.collect(random_policy(simulator.spaces), noise, seed).steps


@pytest.mark.parametrize("source", SOURCES)
def test_a_generator_drawn_from_a_global_one_follows_the_seed_and_parameters_stay(source):
    first, again, later, other = (steps(source, *key) for key in [(0, 1), (0, 1), (0, 2), (1, 1)])
    np.testing.assert_array_equal(first.observations, again.observations)
    assert not np.intersect1d(first.observations, later.observations).size
    assert len(np.unique(first.observations)) == 12
    assert first.rewards[0] == later.rewards[0] != other.rewards[0]


def test_such_a_run_repeats(tmp_path):
    assert_same_arrays(*(train_here(small_on(Weather), tmp_path / n).folder for n in "ab"))
