"""A fleet that changes: who belongs to it, who is away, and the state's room for newcomers."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedrac.config import Config
from fedrac.federation.server.participation import blank_history
from fedrac.federation.server.strategies import with_members_control
from fedrac.federation.state import State
from fedrac.federation.tasks import Backend


class Membership(NamedTuple):
    settings: dict[str, Any]  # the population's, by their dotted names
    absent: frozenset[int] = frozenset()


class Availability:
    """Simulated clients are always all there. A backend of real ones has its own `availability`."""

    def membership(self) -> Membership:
        """Return the fleet as it is now. This may wait for enough clients to make a round."""
        return Membership({})

    def all_name_controllers(self) -> bool:
        """Return whether every real site has said that it has a controller to start from."""
        return False

    def change_terms(self, config: Config) -> None:
        """Tell real sites the run's settings, now that its start is settled."""

    def publish(self, state: State) -> None:
        """Offer the latest networks to the clients that have no task."""


def availability_of(backend: Backend) -> Availability:
    """Return the backend's own availability, or one in which every client is present."""
    return getattr(backend, "availability", Availability())


def with_newcomers(config: Config, state: State) -> State:
    """Return `state` with room for every client that `config` has now."""
    if newcomers := (config.population.clients or 0) - state.clients:
        blank = blank_history(newcomers)
        unknown = np.full(newcomers, np.nan)
        history = {k: np.append(old, blank.get(k, unknown)) for k, old in state.history.items()}
        state = replace(state, clients=state.clients + newcomers, history=history)
    if config.federation.strategy != "scaffold" or config.population.env is not None:
        return state
    memory = {name: with_members_control(config, own) for name, own in state.memory.items()}
    return replace(state, memory=memory)
