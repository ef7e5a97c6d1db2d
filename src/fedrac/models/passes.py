"""A network's pass over a batch in JAX: over single steps, or with memory over sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedrac.models.networks import BoundNetwork
from fedrac.models.perceptron import Perceptron, forward

FEW_INPUTS = 3
SEQUENCE_LENGTH = 16  # the steps through which a gradient flows back

jax.tree_util.register_dataclass(BoundNetwork, ["arrays", "log_std"], ["architecture"])


class Sequences(NamedTuple):
    """Observations for a network with memory. Every SEQUENCE_LENGTH rows are consecutive steps."""

    observations: Any
    resets: Any  # whether an episode begins at the step
    states: Any  # the network's before the step. Each sequence starts from its first


def batch_outputs(network: BoundNetwork, inputs: jax.Array | Sequences) -> jax.Array:
    """Return the network's outputs, with a row for each of the `inputs`."""
    if isinstance(inputs, Sequences):
        return _sequence_outputs(network, inputs)
    if isinstance(network.architecture, Perceptron):  # in the form that XLA runs fastest
        activate = getattr(jax.nn, network.architecture.activation)
        return forward(network.layers, inputs, activate, _product)
    return network(inputs)


def unroll(network: BoundNetwork, state: Any, observations: Any, resets: Any) -> tuple[Any, Any]:
    """Return the outputs of each step, and the state after it.

    Args:
        network: Has memory.
        state: Before the first step, as [copies, size].
        observations: [steps, copies, inputs]
        resets: [steps, copies]
    """

    def step(state: Any, inputs: tuple[Any, Any]) -> tuple[Any, tuple[Any, Any]]:
        outputs, state = network.apply(state, *inputs)
        return state, (outputs, state)

    return jax.lax.scan(step, jnp.asarray(state, jnp.float32), (observations, resets))[1]


def _sequence_outputs(network: BoundNetwork, sequences: Sequences) -> jax.Array:
    rows = len(sequences.resets)
    length = min(SEQUENCE_LENGTH, rows)
    # [length, sequences]. A last sequence that is too short repeats its last row.
    places = jnp.minimum(jnp.arange(length)[:, None] + jnp.arange(0, rows, length), rows - 1)
    first_states = sequences.states[places[0]]
    observations = sequences.observations[places]
    outputs, _ = unroll(network, first_states, observations, sequences.resets[places])
    return outputs.swapaxes(0, 1).reshape(-1, outputs.shape[-1])[:rows]


def _product(weights: jax.Array, units: jax.Array) -> jax.Array:
    """Return weights @ units. On very few inputs, a sum of outer products is 5% faster."""
    if len(units) > FEW_INPUTS:
        return weights @ units
    first, *others = (jnp.einsum("o,b->ob", weights[:, i], units[i]) for i in range(len(units)))
    return sum(others, first)
