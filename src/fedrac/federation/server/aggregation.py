"""The Aggregation protocol: what of the clients' work the coordinator may see and use."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from fedrac.config import Config
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server import scales
from fedrac.federation.server.dispatch import Dispatcher, Results, Send, results_of
from fedrac.federation.state import State
from fedrac.federation.tasks import Task
from fedrac.learners.protocol import Exchange
from fedrac.rollouts.trajectory import LEGAL_ACTIONS

Groups = Sequence[Sequence[int]]  # of clients that can only be asked together


class Aggregation:
    """Turns tasks into the changes, moments and metrics that reach the model.

    It does not average the networks: the strategy does, from the reports that `release` gives.

    This one is plain: each client's own report counts. `privacy/` has the masked and the private
    one, in which a single report stands for all the clients.

    Attributes:
        fewest: The smallest number of clients in a round.
        leaves_out_odd: Whether a client is left out if the others' reports show it to be odd.
    """

    fewest = 1
    leaves_out_odd = True

    def calibrate(self, send: Dispatcher, state: State) -> State:
        """Return `state` with its first statistics, from rollouts that `send` asks for."""
        return scales.calibrate(send, state)

    def groups_for_a_start(self, send: Dispatcher) -> Groups:
        """Return the clients that train, shuffled, in the smallest sets that can be asked."""
        return [[client] for client in scales.calibration_order(send)]

    def begin_round(self, state: State) -> None:
        """Take from `state` anything that the round's exchanges need."""

    def end_round(self, state: State) -> State:
        """Return `state` with anything that the next round needs of this one's exchanges."""
        return state

    def select(
        self, config: Config, state: State, proposed: list[int], absent: Collection[int]
    ) -> list[int]:
        """Return the round's clients, in order.

        Args:
            config: The run's settings, which follow a fleet that changes.
            state: The state before the round.
            proposed: The strategy's choice. Privacy draws its own instead.
            absent: The sites that are known to be away.
        """
        return proposed

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Results:
        """Have `send` run `tasks`, and return what came of them."""
        return results_of(send, tasks)

    def evaluate(self, send: Send, tasks: Sequence[Task]) -> tuple[list[Report], list[Failure]]:
        """Have `send` run an evaluation's `tasks`, and return the reports and the failures."""
        return send(tasks)

    def release(
        self, state: State, results: Results, networks: Sequence[str], exchange: Exchange
    ) -> list[Report]:
        """Return the reports from which the networks and the learner's memory may be updated.

        Args:
            state: The state that the exchange began from.
            results: What came of it.
            networks: Those that the clients were asked to fit.
            exchange: Its place among the exchanges that fit them.
        """
        return results.reports

    def pool_moments(
        self, config: Config, state: State, rollout_reports: Sequence[Report]
    ) -> State:
        """Return `state` with the moments of the round's rollouts pooled into its statistics."""
        return scales.pool_moments(config, state, rollout_reports)

    def note_action_masks(self, state: State, rollout_reports: Sequence[Report]) -> State:
        """Return `state`, marked as needing action masks if any rollout has met one."""
        met = any(LEGAL_ACTIONS in report.metrics for report in rollout_reports)
        return replace(state, spaces=replace(state.spaces, masked=state.spaces.masked or met))

    def record(self, state: State) -> dict[str, object]:
        """Return what to add to the line of metrics of the round that led to `state`."""
        return {}

    def start_warnings(self, state: State) -> list[str]:
        """Return warnings about a run that is to begin from `state`."""
        return []


def first_clients(groups: Groups, count: int) -> list[int]:
    """Return the members of the first groups, until there are `count` of them or more."""
    clients: list[int] = []
    for group in groups:
        if len(clients) < count:
            clients += group
    return clients
