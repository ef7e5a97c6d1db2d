"""A network's pass over a batch in JAX: over single steps, or with memory over sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedrac.models.convolution import AT_A_TIME, Convolutional
from fedrac.models.memory import Recurrent
from fedrac.models.networks import BoundNetwork, WithPixels
from fedrac.models.perceptron import Perceptron, forward

FEW_INPUTS = 3
SEQUENCE_LENGTH = 16  # the steps through which a gradient flows back

jax.tree_util.register_dataclass(BoundNetwork, ["arrays", "log_std"], ["architecture"])


class Sequences(NamedTuple):
    """Steps for a network with memory, a row for each. They come in runs of consecutive ones."""

    observations: Any
    actions: Any  # as `Network.after_action` takes them
    resets: Any  # whether an episode begins at the step
    resumed: Any  # whether the step's state comes from elsewhere than the row before
    states: Any  # the network's, before the step. Each sequence starts from its first


def batch_outputs(network: BoundNetwork, inputs: Any, is_one_sequence: bool = False) -> jax.Array:
    """Return the network's outputs, with a row for each of the `inputs`.

    Args:
        network: Any network.
        inputs: An array, `WithPixels` or `Sequences`.
        is_one_sequence: Whether `Sequences` are all one, and not runs of SEQUENCE_LENGTH.
    """
    network, inputs = _encoded(network, inputs)
    if isinstance(inputs, Sequences):
        length = len(inputs.resets) if is_one_sequence else SEQUENCE_LENGTH
        return _sequence_outputs(network, inputs, length)
    if isinstance(network.architecture, Perceptron):  # in the form that XLA runs fastest
        activate = getattr(jax.nn, network.architecture.activation)
        return forward(network.layers, inputs, activate, _product)
    return network(inputs)


def unroll(network: BoundNetwork, steps: Sequences) -> tuple[jax.Array, jax.Array]:
    """Return each step's outputs, and the state after its action, for one long sequence."""
    network, steps = _encoded(network, steps)
    outputs, states = _step_by_step(network, jax.tree.map(lambda rows: rows[:, None], steps))
    return outputs[:, 0], states[:, 0]


def _encoded(network: BoundNetwork, inputs: Any) -> tuple[BoundNetwork, Any]:
    """Return the network that follows any images' encoders, and what they make of `inputs`."""
    architecture = network.architecture
    if not isinstance(architecture, Convolutional):
        return network, inputs

    def encode(seen: WithPixels) -> jax.Array:
        if len(seen.pixels) <= AT_A_TIME:
            return architecture.encode(network.weights, seen)

        def one(row: jax.Array) -> jax.Array:
            return encode(jax.tree.map(lambda rows: rows[row, None], seen))[0]

        return jax.lax.map(one, jnp.arange(len(seen.pixels)), batch_size=AT_A_TIME)

    arrays = tuple(network.weights[name] for name in architecture.core.shapes())
    core = BoundNetwork(architecture.core, arrays, network.log_std)
    if isinstance(inputs, Sequences):
        return core, inputs._replace(observations=encode(inputs.observations))
    return core, encode(inputs)


def _sequence_outputs(network: BoundNetwork, steps: Sequences, length: int) -> jax.Array:
    rows = len(steps.resets)
    length = min(length, rows)

    def side_by_side(array: Any) -> jax.Array:
        """Return [length, sequences, …]. Zeros fill a last sequence that is too short."""
        array = jnp.pad(array, [(0, -rows % length), *[(0, 0)] * (array.ndim - 1)])
        return array.reshape(len(array) // length, length, *array.shape[1:]).swapaxes(0, 1)

    sequences = jax.tree.map(side_by_side, steps)
    if isinstance(network.architecture, Recurrent):
        outputs = _all_at_once(network.architecture, network, sequences)
    else:
        outputs, _ = _step_by_step(network, sequences)
    return outputs.swapaxes(0, 1).reshape(-1, outputs.shape[-1])[:rows]


def _step_by_step(network: BoundNetwork, sequences: Sequences) -> tuple[jax.Array, jax.Array]:
    """Return the outputs and the states after them, for arrays of [steps, sequences, …]."""

    def step(state: Any, now: Sequences) -> tuple[Any, tuple[Any, Any]]:
        state = jnp.where(now.resumed[:, None], now.states, state)
        outputs, state = network.apply(state, now.observations, now.resets)
        state = network.architecture.after_action(state, now.actions)
        return state, (outputs, state)

    return jax.lax.scan(step, sequences.states[0], sequences)[1]


def _all_at_once(cell: Recurrent, network: BoundNetwork, sequences: Sequences) -> jax.Array:
    """Return the outputs that `_step_by_step` would, with each product taken once for all steps."""
    length, count = sequences.resets.shape
    steps = jax.tree.map(lambda array: array.reshape(length * count, *array.shape[2:]), sequences)
    states = jnp.where(steps.resets[:, None], 0, steps.states)
    features = cell.features_of(states, steps.observations)
    gate, content = cell.gate_and_content(network.weights, features)
    is_first = (steps.resets | steps.resumed | (jnp.arange(length * count) < count))[:, None]
    kept = jnp.where(is_first, 0, 1 - gate)
    added = gate * content + jnp.where(is_first, (1 - gate) * states[:, : cell.memory], 0)
    units = _accumulate(kept.reshape(length, -1), added.reshape(length, -1)).reshape(gate.shape)
    (weights, biases), *deeper = network.layers[1:]
    outputs = units @ weights[:, : cell.memory].T + features @ weights[:, cell.memory :].T + biases
    for weights, biases in deeper:
        outputs = getattr(jax.nn, cell.activation)(outputs) @ weights.T + biases
    return outputs.reshape(length, count, -1)


@jax.custom_vjp
def _accumulate(kept: jax.Array, added: jax.Array) -> jax.Array:
    """Return h, where h[t] = kept[t] · h[t − 1] + added[t]. Its gradient is such a sum too."""

    def step(total: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        total = now[0] * total + now[1]
        return total, total

    return jax.lax.scan(step, jnp.zeros_like(added[0]), (kept, added))[1]


def _accumulate_forward(kept: jax.Array, added: jax.Array) -> tuple[jax.Array, Any]:
    totals = _accumulate(kept, added)
    return totals, (kept, totals)


def _accumulate_backward(saved: Any, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
    kept, totals = saved

    def step(from_later: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        whole = from_later + now[1]
        return now[0] * whole, whole

    zeros = jnp.zeros_like(totals[0])
    of_added = jax.lax.scan(step, zeros, (kept, gradients), reverse=True)[1]
    return of_added * jnp.concatenate([zeros[None], totals[:-1]]), of_added


_accumulate.defvjp(_accumulate_forward, _accumulate_backward)


def _product(weights: jax.Array, units: jax.Array) -> jax.Array:
    """Return weights @ units. On very few inputs, a sum of outer products is 5% faster."""
    if len(units) > FEW_INPUTS:
        return weights @ units
    first, *others = (jnp.einsum("o,b->ob", weights[:, i], units[i]) for i in range(len(units)))
    return sum(others, first)
