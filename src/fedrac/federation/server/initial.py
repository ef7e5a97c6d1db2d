"""The state before round 1."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.moments import Statistics
from fedrac.core.plugins import blaming
from fedrac.core.seeds import generator
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.images import MAX_PIXELS
from fedrac.federation.outcomes import Report
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.state import State
from fedrac.federation.tasks import Describe
from fedrac.learners.protocol import Learner
from fedrac.learners.registry import learner_for
from fedrac.population.context import describe_context

MAX_DESCRIBED = 256  # in a larger population, the rest are checked at their first task
MAX_WEIGHTS = 50_000_000
MAX_ROLLOUT_NUMBERS = 200_000_000


def initial_state(send: Dispatcher) -> State:
    """Ask the clients for their spaces, and draw the first weights."""
    config = send.config
    count = len(send.clients)
    context = describe_context(config.population, send.clients)
    asked = np.linspace(0, count - 1, min(count, MAX_DESCRIBED)).round().astype(int)
    reports, _ = send([Describe(0, client) for client in asked.tolist()])
    spaces = replace(
        _common_spaces(send, reports), context=context, correction=config.safety.max_correction
    )
    learner = learner_for(config, spaces)
    _check_sizes(config, spaces, sum(learner.sizes.values()))
    return State(
        spaces,
        _initial_weights(config, learner),
        Statistics.empty(spaces.observation_size),
        count,
        activation=config.ppo.activation,
    )


def _initial_weights(config: Config, learner: Learner) -> Arrays:
    """Return the learner's first weights, or raise BadInput if it cannot make this run."""
    name = f"The learner {type(learner).__name__}"
    federation = config.federation
    if "actor" not in learner.layouts or any("/" in network for network in learner.layouts):
        raise BadInput(f'{name} needs a network that is named "actor", and none with a "/".')
    if federation.order == "two-stage" and (learner.keeps_client_state or len(learner.layouts) < 2):
        raise BadInput(
            f"{name} cannot take federation.order = 'two-stage', which needs a second network "
            "and no client state."
        )
    with blaming(f"{name}: initial_weights()"):
        weights = learner.initial_weights(generator(config.seed, "weights"))
        found = {network: (flat.shape, flat.dtype) for network, flat in weights.items()}
        if found != {network: ((size,), np.float32) for network, size in learner.sizes.items()}:
            raise ValueError(f"It should return flat float32 vectors of sizes {learner.sizes}.")
    actor = learner.acting_network(weights["actor"], 0)
    actions = learner.spaces.actions
    needed = actions.outputs, actions.stds
    if (actor.architecture.outputs, actor.log_std.size) != needed:
        raise BadInput(
            f"{name} has an actor that does not fit the actions. "
            f"They need outputs={needed[0]} and stds={needed[1]}."
        )
    return weights


def _common_spaces(send: Dispatcher, reports: Sequence[Report]) -> Spaces:
    first, *others = reports
    assert first.spaces
    for other in others:
        if other.spaces and other.spaces != first.spaces:
            raise BadInput(
                f"The spaces of client {send.label(other.client)} differ from those of "
                f"client {send.label(first.client)}: {other.spaces.contrast(first.spaces)}. "
                "One policy needs the same spaces on every client."
            )
    return first.spaces


def _check_sizes(config: Config, spaces: Spaces, weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise BadInput(
            f"The networks would have {weights:,} weights, and the limit is {MAX_WEIGHTS:,}. "
            "Use smaller observations or hidden layers."
        )
    if spaces.pixels > MAX_PIXELS:
        raise BadInput(
            f"An observation's images have {spaces.pixels:,} bytes, and the limit is "
            f"{MAX_PIXELS:,}. Shrink them, as Gymnasium's wrapper ResizeObservation does."
        )
    if spaces.images and config.diagnostics.every:
        raise BadInput(
            "diagnostics.every does not work with images, unless network.images = false."
        )
    numbers = config.steps_in(config.federation.rounds) * (spaces.step_size + config.network.memory)
    if numbers > MAX_ROLLOUT_NUMBERS:
        raise BadInput(
            f"A rollout would hold {numbers:,} numbers, and the limit is {MAX_ROLLOUT_NUMBERS:,}. "
            "Use smaller observations, less network.memory or fewer ppo.steps."
        )
