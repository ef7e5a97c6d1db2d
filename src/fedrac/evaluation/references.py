"""Score what a policy is compared with: a random policy, the untrained one, and the controller."""

from collections.abc import Sequence
from dataclasses import replace

from fedrac.core.errors import BadInput
from fedrac.core.moments import Statistics
from fedrac.core.seeds import generator
from fedrac.federation.outcomes import Report
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.state import State
from fedrac.federation.tasks import Player, Score
from fedrac.learners.registry import learner_for
from fedrac.store.references import Played, Plays

MOST_CLIENTS = 256  # for the two that nobody would deploy. The controller plays every client
MOST_TRIED = 3


class References:
    """Each plays a client's episodes once, as neither it nor they change during a run."""

    def __init__(self, send: Dispatcher, known: dict[str, Plays] | None = None) -> None:
        self.send = send
        self.plays = known or {}
        self._asked = {(name, client) for name, plays in self.plays.items() for client in plays}

    def complete(self, state: State, reports: Sequence[Report], clients: Sequence[int]) -> bool:
        """Ask those of `clients` that were never asked. Return whether any of them played.

        Args:
            state: The run's.
            reports: The policy's. A controller that was interleaved with it has played already.
            clients: Those on which the policy ran.
        """
        self._asked |= {("controller", report.client) for report in reports if report.rival}
        brought = False
        for name in reference_names(self.send):
            wanted = _sample(self.send, name).intersection(clients)
            new = sorted(client for client in wanted if (name, client) not in self._asked)
            reports, failures = self.send(_tasks(self.send, state, name, new)) if new else ([], [])
            absent = {failure.client for failure in failures if failure.absent}
            self._asked |= {(name, client) for client in new if client not in absent}
            if plays := plays_in(reports):
                self.plays[name] = self.plays.get(name, {}) | plays
                brought = True
        return brought


def plays_in(reports: Sequence[Report]) -> Plays:
    """Return the reports' episodes by client, without the clients that declined to play."""
    return {report.client: Played.of(report) for report in reports if report.returns}


def reference_names(send: Dispatcher) -> list[Player]:
    """Return the references to ask for. Only real sites know what they have and allow."""
    config = send.config
    return list(config.references if config.population.env else config.evaluation.references)


def play_reference(
    send: Dispatcher, state: State, name: Player, clients: Sequence[int], fresh: bool = False
) -> Plays:
    """Return how the reference `name` fares on each of `clients` that will play it."""
    reports, _ = send(_tasks(send, state, name, clients, fresh)) if clients else ([], [])
    return plays_in(reports)


def try_controller(send: Dispatcher, state: State) -> None:
    """Refuse a controller that cannot drive at all, before any time goes into training."""
    if "controller" not in send.config.references:
        return
    for client in calibration_order(send)[:MOST_TRIED]:
        reports, failures = send(_tasks(send, state, "controller", [client]))
        if reports:
            return
    raise BadInput(f"population.controller fails on every client tried: {failures[0].cause}")


def _tasks(
    send: Dispatcher, state: State, name: Player, clients: Sequence[int], fresh: bool = False
) -> list[Score]:
    """Return tasks that bring the untrained policy: the first weights, with no statistics."""
    first = learner_for(send.config, state.spaces).initial_weights(
        generator(send.config.seed, "weights")
    )
    statistics = Statistics.empty(state.spaces.observation_size)
    task = Score(0, 0, state.spaces, {"actor": first["actor"]}, statistics)
    return [replace(task, client=client, player=name, fresh=fresh) for client in clients]


def _sample(send: Dispatcher, name: Player) -> set[int]:
    order = generator(send.config.population.seed, "references").permutation(len(send.clients))
    return set(order[: None if name == "controller" else MOST_CLIENTS].tolist())
