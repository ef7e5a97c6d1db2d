"""The compiled forward pass of a rollout gives what the NumPy network gives."""

from itertools import pairwise

import numpy as np
import pytest
from helpers import layout_of

from fedrac.models import kernel


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(
    ("widths", "copies"),
    [((1, 1), 1), ((3, 8, 2), 3), ((17, 64, 64, 6), 16), ((33, 100, 7, 17), 5), ((2, 500, 40), 67)],
)
def test_each_row_gets_its_own_outputs(widths, copies, activation):
    rng = np.random.default_rng(0)
    size = sum((a + 1) * b for a, b in pairwise(widths))
    network = layout_of(widths, activation=activation).unpack(rng.normal(0, 0.2, size).astype("f"))
    scale = rng.uniform(0.5, 2, widths[0]).astype("f")
    inputs, run, outputs = kernel.actor(network.layers, activation, copies, scale, -1.5, 2.0)
    for _ in range(2):  # nothing of the first pass stays
        inputs[:] = seen = rng.normal(0, 2, inputs.shape).astype("f")
        run()
        np.testing.assert_allclose(outputs, network((seen / scale).clip(-1.5, 2)), atol=2e-5)
