"""A small perceptron's epochs and passes, as kernels for this very CPU.

XLA runs a gradient step as dozens of operations, each a pass over memory, and NumPy takes a dozen
calls to choose one action. Here either is its matrix products and little else. The code is written
for the network's shape and compiled by llvmlite, so a user needs no compiler.

A sample is a column, as in `perceptron.forward`, and a minibatch passes in chunks of columns.
Functions that take `code` compute nothing: they write the instructions that will.
"""

from functools import partial
from typing import Any

import numpy as np

from fedrac.models.kernel.compiling import bound
from fedrac.models.kernel.shape import LINE, VECTORS, Numbers, Shape, round_up
from fedrac.models.kernel.steps import write_actor, write_kernel
from fedrac.models.networks import Layers
from fedrac.models.perceptron import Perceptron


def fit(
    shape: Shape, table: np.ndarray, batches: np.ndarray, numbers: Numbers, *vectors: Any
) -> np.ndarray:
    """Return the weights after a step on each row of `batches`, which names rows of `table`.

    Args:
        shape: Of the network, its loss and its optimiser.
        table: A sample a row: its observation, its share of a minibatch's mean, and then a
            critic's target, or an actor's advantage, old log probability and three blocks with a
            column for each output. Those are a Gaussian's actions, old means and old log_stds, or
            else which options were chosen, their old probabilities, and which were legal.
            The last row has no share, and fills a minibatch's last chunk.
        batches: [steps, samples]
        numbers: Those that may change without a compile.
        vectors: The starting weights, those that a proximal term pulls towards, each one's decay,
            and what joins each step's direction.
    """
    if spare := -batches.shape[1] % shape.chunk:
        batches = np.pad(batches, [(0, 0), (0, spare)], constant_values=len(table) - 1)
    memory = _aligned(shape.floats)
    flat = memory[: len(VECTORS) * shape.padded].reshape(len(VECTORS), -1)
    flat[:] = 0
    weights = flat[:, : len(vectors[0])]
    for row, vector in enumerate(vectors):
        weights[row] = vector
    rows = np.ascontiguousarray(batches, np.int32)
    bound(write_kernel, shape, memory, table, rows, np.array(numbers, np.float32))()
    return weights[0].copy()


def outputs(network: Perceptron, weights: np.ndarray, observations: np.ndarray) -> np.ndarray:
    """Return the outputs of `network` with the flat `weights`, a row for each observation."""
    shape = Shape(network.widths, network.activation, network.widths[0])
    count = len(observations)
    rows = np.minimum(np.arange(round_up(count, shape.chunk), dtype=np.int32), count - 1)
    memory = _aligned(shape.floats)
    results = np.empty((network.widths[-1], len(rows)), np.float32)
    memory[: len(weights)] = weights
    table = np.ascontiguousarray(observations, np.float32)
    bound(write_kernel, shape, memory, table, rows[None], results)()
    return results[:, :count].T


def actor(
    layers: Layers, activation: str, copies: int, *normaliser: Any
) -> tuple[np.ndarray, partial[None], np.ndarray]:
    """Return a place for a few inputs, a call that passes them forward, and the outputs' place.

    It first divides them by the `normaliser`'s scale, and clips them to its floor and ceiling.
    """
    widths = (layers[0][0].shape[1], *(len(biases) for _, biases in layers))
    wide = [round_up(width, LINE) for width in widths]
    matrices = [np.ones((3, wide[0]), np.float32)]
    matrices[0][:, : widths[0]] = np.broadcast_arrays(*normaliser)
    for weights, biases in layers:
        matrices.append(np.zeros((weights.shape[1] + 1, round_up(len(biases), LINE)), np.float32))
        matrices[-1][:-1, : len(biases)] = weights.T
        matrices[-1][-1, : len(biases)] = biases
    constants = _aligned(sum(matrix.size for matrix in matrices))
    np.concatenate(matrices, None, out=constants)
    units = _aligned(copies * sum(wide)).reshape(copies, -1)
    units[:] = 0
    run = bound(write_actor, Shape(widths, activation, copies), constants, units, units, units)
    return units[:, : widths[0]], run, units[:, -wide[-1] :][:, : widths[-1]]


def _aligned(floats: int) -> np.ndarray:
    spare = np.empty(floats + LINE, np.float32)
    return spare[-spare.ctypes.data // 4 % LINE :][:floats]
