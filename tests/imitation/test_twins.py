import numpy as np
import pytest
from helpers import small_on, train_here

from fedrac.imitation.update import returns_to_go
from fedrac.learners.advantages import less_luck, twin_weight
from fedrac.rollouts.trajectory import Trajectory


def test_only_what_twins_share_is_taken_out():
    rng, twins = np.random.default_rng(0), np.roll(np.arange(20_000), 10_000)
    own, luck = rng.normal(size=20_000), np.tile(rng.normal(size=10_000), 2)
    assert less_luck(own + 1000 * luck, twins).std() == pytest.approx(2**0.5, rel=0.03)
    assert less_luck(own, twins) == pytest.approx(own, abs=0.1)
    errors = own + 3 * luck
    whitened = errors - twin_weight(errors, twins) * errors[twins]
    assert np.corrcoef(whitened, whitened[twins])[0, 1] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("steps", "taken"), [(20, 20), (18, 36)])
def test_a_long_episode_is_played_to_its_end_twice(tmp_path, steps, taken):
    settings = {"ppo.twins": True, "ppo.steps": steps, "federation.rounds": 2}
    first, second = train_here(small_on("tanks:Tank", settings), tmp_path).metrics
    assert (second["env_steps"] - first["env_steps"], second["episodes"]) == (3 * taken, 3 * 2)


def test_an_episode_that_is_cut_off_is_worth_as_much_as_any():
    def values(terminated):
        last, nothing = np.array([False, False, True]), np.zeros(3)
        steps = Trajectory(nothing, nothing, np.ones(3), nothing, last & terminated, last)
        return returns_to_go(steps, 0.9)

    assert values(False) == pytest.approx([10, 10, 10])
    assert values(True) == pytest.approx([2.71, 1.9, 1])
