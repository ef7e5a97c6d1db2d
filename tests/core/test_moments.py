import numpy as np
import pytest
from helpers import arrays, small, small_on, train_here
from hypothesis import given
from hypothesis import strategies as st

from fedrac.core.moments import Moments


def test_pooling_counts_the_gap_between_clients():
    pooled = Moments.of(np.zeros(50)) + Moments.of(np.full(50, 10))
    assert (pooled.mean, pooled.variance) == (5, 25)


@given(st.lists(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=9), min_size=1, max_size=5))
def test_pooled_moments_are_those_of_all_the_samples(groups):
    pooled = sum((Moments.of(np.array(group)) for group in groups), Moments.empty())
    samples = np.concatenate(groups)
    expected = len(samples), samples.mean(), samples.var()
    assert (pooled.count, pooled.mean, pooled.variance) == pytest.approx(expected, abs=1e-6)


def test_each_sample_is_counted_once(tmp_path):
    train_here(small({"federation.rounds": 10, "federation.clients_per_round": 1}), tmp_path)
    assert arrays(tmp_path)["statistics/observations/count"] == 128 * (10 + 3)  # 3 to calibrate


def test_data_that_never_varies_leaves_the_weights_finite(tmp_path):
    run = train_here(small_on("probes:Constant", {"population.kwargs.reward": 0}), tmp_path)
    assert not any(record["left_out"] for record in run.metrics)
    assert all(np.isfinite(array).all() for array in arrays(tmp_path).values())
