import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac.core.recurrence import accumulate
from fedrac.learners.advantages import (
    discounted_returns,
    explained_variance,
    generalised_advantages,
)
from fedrac.rollouts.trajectory import Trajectory

VALUES, NEXT_VALUES = np.array([10.0, 11, 12]), np.array([11.0, 12, 13])
LAST, NEVER = np.array([False, False, True]), np.zeros(3, bool)


def steps_of(rewards, terminated, truncated):
    return Trajectory(None, None, np.array(rewards, float), None, terminated, truncated)


@pytest.mark.parametrize(
    ("terminated", "truncated", "gae_lambda", "targets"),
    [
        (NEVER, LAST, 1, [3.375, 4.75, 7.5]),
        (NEVER, LAST, 0.5, [5.21875, 5.875, 7.5]),
        (LAST, NEVER, 1, [1.75, 1.5, 1]),
        (LAST, NEVER, 0.5, [4.8125, 4.25, 1]),
        (LAST, LAST, 1, [1.75, 1.5, 1]),
    ],
)
def test_targets_bootstrap_at_a_time_limit_and_nothing_crosses_an_end(
    terminated, truncated, gae_lambda, targets
):
    steps = steps_of([1, 1, 1, 500, 500, 500], np.tile(terminated, 2), np.tile(truncated, 2))
    values, next_values = np.tile(VALUES, 2), np.tile(NEXT_VALUES, 2)
    advantages = generalised_advantages(steps, values, next_values, 0.5, gae_lambda)
    assert (values + advantages)[:3] == pytest.approx(targets)


def test_discounted_returns_restart_with_each_episode():
    steps = steps_of([1] * 6, np.r_[LAST, NEVER], np.r_[NEVER, LAST])
    assert discounted_returns(steps, 0.5) == pytest.approx([1, 1.5, 1.75] * 2)


def test_explained_variance_runs_from_a_constant_to_a_perfect_critic():
    assert explained_variance(np.zeros(3), VALUES) == pytest.approx(0, abs=1e-6)
    assert explained_variance(VALUES, VALUES) == 1


@given(st.lists(st.tuples(st.floats(-10, 10), st.floats(0, 1)), min_size=1, max_size=70))
def test_accumulate_equals_the_plain_loop(pairs):
    total, expected = 0.0, []
    for value, carry in pairs:
        expected.append(total := value + carry * total)
    assert accumulate(*np.array(pairs).T) == pytest.approx(expected, abs=1e-9)
