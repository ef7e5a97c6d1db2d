"""Eqs. 6 and 7 as least squares, by projected gradient descent or, for a table, exactly."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fedrac.learners.analysed.functions import Function, project
from fedrac.learners.descent import Descent, descend, make_optimizer
from fedrac.learners.protocol import Steering
from fedrac.models.perceptron import forward


class Problem(NamedTuple):
    """Minimise the mean of (probe · f(input) − target)². A one-hot probe picks an action."""

    inputs: Any  # [samples, size]
    probes: Any  # [samples, outputs]
    targets: Any  # [samples]


def squared_error(function: Function, weights: Any, problem: Problem) -> Any:
    outputs = forward(function.layers(weights), problem.inputs, jax.nn.relu)
    return (((problem.probes * outputs).sum(-1) - problem.targets) ** 2).mean()


@partial(jax.jit, static_argnums=0)
def projected_descent(
    optimizer: tuple[str, float],
    function: Function,
    received: jax.Array,
    problem: Problem,
    descent: Descent,
    radius: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Fit `function` to `problem` within a ball, and return the weights and their error."""
    loss = partial(squared_error, function)
    optimizer = make_optimizer(*optimizer)
    in_ball = partial(project, centre=function.initial, radius=radius)
    fitted = descend(loss, received, problem, descent, optimizer, project=in_ball)
    return fitted, loss(fitted, problem)


def sample_means(received: np.ndarray, problem: Problem) -> np.ndarray:
    """Return a table's least squares fit to one-hot inputs and probes. Unvisited entries stay."""
    counts = (problem.inputs.T @ problem.probes).ravel()
    totals = (problem.inputs.T @ (problem.probes * problem.targets[:, None])).ravel()
    return np.where(counts > 0, totals / counts.clip(1), received)


def settle(received: np.ndarray, target: np.ndarray, steering: Steering) -> np.ndarray:
    """Return where descent on ½‖w − target‖² ends, once the strategy has bent it."""
    proximal = steering.proximal or 0
    correction = 0 if steering.correction is None else steering.correction
    return ((target.ravel() + proximal * received - correction) / (1 + proximal)).astype(np.float32)
