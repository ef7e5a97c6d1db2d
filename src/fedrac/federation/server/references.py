"""Score what a policy is compared with: a random policy, the untrained one, and the controller."""

from collections.abc import Sequence
from dataclasses import replace

from fedrac.core.errors import BadInput
from fedrac.core.moments import Statistics
from fedrac.core.seeds import generator
from fedrac.federation.messages import Player, Task
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.scales import calibration_order
from fedrac.federation.state import State
from fedrac.learners.models import model_for

MOST_CLIENTS = 256  # for the two that nobody would deploy. The controller plays every client
MOST_TRIED = 3

Returns = dict[int, Sequence[float]]  # each episode's, by client


class References:
    """Each plays a client's episodes once, as neither it nor they change during a run."""

    def __init__(self, send: Dispatcher, known: dict[str, Returns] | None = None) -> None:
        self.send, self.returns = send, known or {}
        self._asked = {(name, c) for name, returns in self.returns.items() for c in returns}

    def forget(self) -> None:
        """All are asked again, and one that does not answer keeps no old score."""
        self._asked.clear()
        self.returns.clear()

    def complete(self, state: State, clients: Sequence[int]) -> bool:
        """Ask those of `clients` that were never asked. Whether that brought anything."""
        brought = False
        for name in reference_names(self.send):
            wanted = _sample(self.send, name).intersection(clients)
            new = sorted(client for client in wanted if (name, client) not in self._asked)
            self._asked |= {(name, client) for client in new}
            if returns := play_reference(self.send, state, name, new):
                self.returns[name], brought = self.returns.get(name, {}) | returns, True
        return brought


def reference_names(send: Dispatcher) -> list[Player]:
    """Real sites are asked for each, as only they know what they have and what they allow."""
    config = send.config
    return list(config.references if config.population.env else config.evaluation.references)


def play_reference(
    send: Dispatcher, state: State, name: Player, clients: Sequence[int], fresh: bool = False
) -> Returns:
    reports, _ = send(_tasks(send, state, name, clients, fresh)) if clients else ([], [])
    return {report.client: report.returns for report in reports if report.returns}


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
) -> list[Task]:
    """They carry the untrained policy: the run's first weights, with no statistics yet."""
    first = model_for(send.config, state.spaces).initial(generator(send.config.seed, "weights"))
    statistics = Statistics.empty(state.spaces.observation_size)
    task = Task("score", 0, 0, state.spaces, {"actor": first["actor"]}, statistics)
    return [replace(task, client=client, player=name, fresh=fresh) for client in clients]


def _sample(send: Dispatcher, name: Player) -> set[int]:
    order = generator(send.config.population.seed, "references").permutation(len(send.clients))
    return set(order[: None if name == "controller" else MOST_CLIENTS].tolist())
