"""Choose the network that the settings name, and hold a user's own to its contract."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from fedrac.config import Config
from fedrac.core.plugins import UNNAMED, blaming, load_callable, load_subclass
from fedrac.core.spaces import Spaces
from fedrac.models.built_in import built_in_network
from fedrac.models.modules import as_network
from fedrac.models.networks import Layout, Network

TRIED_COPIES = 3


def network_for(config: Config, spaces: Spaces, outputs: int, hidden: Sequence[int]) -> Network:
    """Return the run's kind of network in these sizes: a built-in one, or `network.module`."""
    widths = tuple(hidden)
    if kind := own_network_class(config):
        return _checked(kind, spaces.input_size, outputs, widths, spaces.actions.outputs)
    settings = {"activation": config.ppo.activation, "hidden_gain": config.ppo.hidden_gain}
    return built_in_network(spaces, outputs, widths, config.network.memory, **settings)


def own_network_class(config: Config) -> type[Network] | None:
    """Return the class that `network.module` names, or None."""
    if not config.network.module:
        return None
    given = config.network.module
    if isinstance(given, str) and given != UNNAMED:
        given = load_callable(given, config.import_path)
    return load_subclass("network.module", as_network(given), Network, config.import_path)  # type: ignore[type-abstract]


@cache
def _checked(
    kind: type[Network], inputs: int, outputs: int, hidden: tuple[int, ...], actions: int
) -> Network:
    """Return a user's network, or raise BadInput if a first step shows a mistake in it."""
    with blaming(f"The network {kind.__name__}"):
        network = kind(inputs, outputs, hidden, actions=actions)
        if "log_std" in network.shapes():
            raise ValueError('The name "log_std" is taken by the exploration noise.')
        rng = np.random.default_rng(0)
        layout = Layout(network)
        bound = layout.unpack(layout.initial_weights(rng))
        first = network.initial_state(TRIED_COPIES)
        observations = rng.standard_normal((TRIED_COPIES, inputs), np.float32)
        resets = np.ones(TRIED_COPIES, bool)
        results, state = bound.apply(first, observations, resets)
        if (results.shape, state.shape) != ((TRIED_COPIES, outputs), first.shape):
            raise ValueError(
                f"apply() should return outputs of shape {(TRIED_COPIES, outputs)} and a state of "
                f"shape {first.shape}, not {results.shape} and {state.shape}."
            )
        state = network.after_action(state, np.ones((TRIED_COPIES, actions), np.float32))
        if np.shape(state) != first.shape:
            raise ValueError(f"after_action() should return a state of shape {first.shape}.")
        if not np.allclose(results, bound.apply(state, observations, resets)[0]):
            raise ValueError("apply() should forget the state wherever `resets` is true.")
    return network
