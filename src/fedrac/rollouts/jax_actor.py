"""Take a built-in network's whole step as one call of JAX, and not as dozens of NumPy's."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedrac.core.spaces.actions import action_encoder, actions_in
from fedrac.models.networks import Layout, Network, WithPixels
from fedrac.models.policy import Policy


class JaxActor:
    """An Actor for a network with memory or images. It agrees with the plain one to rounding.

    Each array that crosses to JAX costs more than the arithmetic, so all that changes goes in as
    one: a row for each copy, with the columns that `_columns` names. The network is told an action
    only with the next step, for the same reason.
    """

    def __init__(self, policy: Policy, copies: int | None = None) -> None:
        self._architecture = architecture = policy.network.architecture
        self._actions = policy.spaces.actions
        self._mean, scale, limit = policy.normalise
        constants = list(map(np.ravel, [*policy.network.arrays, scale, limit]))
        self._constants = jax.device_put(np.concatenate(constants, dtype=np.float32))
        self._step = _compiled_step(architecture, json.dumps(policy.spaces.action))
        width = architecture.inputs + 2 + architecture.outputs + architecture.initial_state(1).size
        self._rows = np.zeros((copies or 1, width), np.float32)
        columns = _columns(architecture, self._rows)
        self._centred, self._resets, self._has_acted, self._scores, self._state = columns

    @property
    def state(self) -> np.ndarray | None:
        if not self._has_acted.any():
            return self._state.copy()
        taken = action_encoder(self._actions)(self._actions.raw_actions(self._scores))
        return np.array(self._architecture.after_action(self._state, taken))

    @state.setter
    def state(self, state: np.ndarray | None) -> None:
        self._state[:] = 0 if state is None else state
        self._has_acted[:] = False

    def step(self, readings: np.ndarray, resets: Any, pixels: Any = None) -> np.ndarray:
        np.subtract(readings, self._mean, self._centred)
        self._resets[:] = resets
        results = np.asarray(self._step(self._constants, self._rows, pixels))
        outputs = results[:, : self._architecture.outputs]
        self._state[:] = results[:, self._architecture.outputs :]
        return outputs if readings.ndim == 2 else outputs[0]

    def took(self, scores: np.ndarray) -> None:
        self._scores[:] = scores
        self._has_acted[:] = True


def _columns(network: Network, rows: Any) -> tuple[Any, ...]:
    """Return the centred readings, the resets, whether it has acted, its scores and the state."""
    resets = network.inputs
    scores = resets + 2
    state = scores + network.outputs
    flags = rows[:, resets], rows[:, resets + 1]
    return rows[:, :resets], *flags, rows[:, scores:state], rows[:, state:]


@lru_cache(maxsize=16)
def _compiled_step(network: Network, action_space: str) -> Callable[..., jax.Array]:
    """Return the step for `network`, whose actions the JSON `action_space` describes."""
    layout = Layout(network)
    actions = actions_in(json.loads(action_space))

    def step(constants: jax.Array, rows: jax.Array, pixels: Any) -> jax.Array:
        centred, resets, has_acted, scores, state = _columns(network, rows)
        scale = constants[layout.size : -1]
        limit = constants[-1]
        inputs = (centred / scale).clip(-limit, limit)
        taken = action_encoder(actions)(actions.raw_actions(scores))
        state = jnp.where(has_acted[:, None] > 0, network.after_action(state, taken), state)
        seen = inputs if pixels is None else WithPixels(inputs, jnp.atleast_2d(pixels))
        return jnp.concatenate(layout.unpack(constants).apply(state, seen, resets > 0), 1)

    return jax.jit(step)
