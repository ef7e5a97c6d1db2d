"""Federation, and the two references that it is measured against."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedrac.config import Config
from fedrac.federation.outcomes import Failure, Report
from fedrac.federation.server import pacing, scales
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.server.transitions import Round
from fedrac.federation.state import State
from fedrac.federation.tasks import Collect, Task, Train
from fedrac.rollouts.trajectory import LEGAL_ACTIONS, Rollout

Send = Callable[[Sequence[Task]], tuple[list[Report], list[Failure]]]


class Exchange(NamedTuple):
    """One round trip of tasks to the clients, and what came of it."""

    tasks: Sequence[Task]
    reports: list[Report]  # from the learners
    failures: list[Failure]
    samples: list[Report]  # from the clients whose steps were learned from, about those steps
    bytes_up: int = 0
    bytes_down: int = 0

    @property
    def clients(self) -> list[int]:
        return [report.client for report in self.samples]


class Mode:
    """Who learns, and how their results are combined. This one is plain federation.

    Each client learns from its own steps, and the coordinator aggregates the weights. The two
    references below, and the two kinds of privacy, override some of these steps.

    Attributes:
        federates: Whether the clients' weights are aggregated.
        has_policy: Whether the run ends with a policy for all clients.
        fewest: The smallest number of clients in a round.
        leaves_out_odd: Whether a client is left out if the others' reports show it to be odd.
    """

    federates = has_policy = True
    fewest = 1
    leaves_out_odd = True

    def calibrated(self, send: Dispatcher, state: State) -> State:
        """Return `state` with its first statistics, before round 1."""
        return scales.calibrated(send, state)

    def doubts(self, state: State) -> list[str]:
        """Return warnings about a run that is to begin from `state`."""
        return []

    def select(self, this_round: Round, state: State, absent: Collection[int]) -> list[int]:
        """Return the round's clients, in order."""
        return this_round.select(state, absent)

    def prepare_clients(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        """Return `state` with anything that the round's `clients` need before they train."""
        return state

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Exchange:
        """Send `tasks`, and return what came of them."""
        reports, failures = send(tasks)
        reminded = {report.client for report in reports if report.reminded}
        sent = [t.as_first_sent() for t in tasks] + [t for t in tasks if t.client in reminded]
        bytes_up = sum(report.nbytes for report in reports)
        bytes_down = sum(task.nbytes for task in sent)
        return Exchange(tasks, reports, failures, reports, bytes_up, bytes_down)

    def commit(self, this_round: Round, state: State, exchange: Exchange) -> State:
        """Return `state` with the weights that `exchange` brought taken in."""
        return this_round.commit(state, exchange.tasks, exchange.reports)

    def with_moments(self, config: Config, state: State, samples: Sequence[Report]) -> State:
        """Return `state` with the moments of the round's steps pooled into its statistics."""
        state = scales.with_shared(config, state, samples)
        if apart := config.federation.statistics == "per-client":
            state = scales.with_own(state, samples)
        return scales.with_recent_moments(state, samples, keep_all=apart)

    def with_action_masks(self, state: State, samples: Sequence[Report]) -> State:
        """Return `state`, marked as needing action masks if any client has met one."""
        met = any(LEGAL_ACTIONS in report.metrics for report in samples)
        return replace(state, spaces=replace(state.spaces, masked=state.spaces.masked or met))

    def adapt_pace(self, config: Config, state: State, reports: Sequence[Report]) -> State:
        """Return `state` with the next KL penalty, given the KL in this round's `reports`."""
        pace = pacing.coordinated if config.federation.coordinates else pacing.each_by_itself
        return pace(config, state, reports)

    def record(self, state: State) -> dict[str, object]:
        """Return what this mode adds to the round's line of metrics."""
        return {}

    def play(self, send: Send, tasks: Sequence[Task]) -> tuple[list[Report], list[Failure]]:
        """Have an evaluation's episodes played, and return the reports and the failures."""
        return send(tasks)


class Alone(Mode):
    """The reference in which clients share only the first weights, and keep what they learn."""

    federates = has_policy = False

    def calibrated(self, send: Dispatcher, state: State) -> State:
        return state

    def prepare_clients(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        return scales.calibrated_apart(send, state, clients)

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Exchange:
        return super().exchange(send, tasks)._replace(bytes_up=0, bytes_down=0)

    def commit(self, this_round: Round, state: State, exchange: Exchange) -> State:
        own = {report.client: report.weights for report in exchange.reports}
        return replace(state, own_weights=state.own_weights | own)

    def with_moments(self, config: Config, state: State, samples: Sequence[Report]) -> State:
        return scales.with_recent_moments(scales.with_own(state, samples), samples, keep_all=True)


class Pooled(Mode):
    """The reference in which clients get the actor, and send their steps to one learner."""

    federates = False

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Exchange:
        collected, failures = send([task.as_kind(Collect) for task in tasks])
        if not collected:
            return Exchange(tasks, [], failures, [])
        rollout = Rollout.joined([report.rollout for report in collected if report.rollout])
        first = next(task for task in tasks if task.client == collected[0].client)
        learner = first.as_kind(Train, rollout=rollout, last=False)
        reports, diverged = send([learner])
        steps = rollout.steps
        up = 4 * (steps.observations.size + steps.draws.size + steps.rewards.size)
        up += 0 if rollout.masks is None else rollout.masks.nbytes
        down = len(tasks) * learner.weights["actor"].nbytes
        return Exchange(tasks, reports, failures + diverged, collected if reports else [], up, down)

    def adapt_pace(self, config: Config, state: State, reports: Sequence[Report]) -> State:
        return pacing.at_one_pace(config, state, reports[0].metrics["kl"])


def mode_of(config: Config) -> Mode:
    """Return the mode that `federation.mode` names, without any privacy."""
    return {"federated": Mode, "alone": Alone, "pooled": Pooled}[config.federation.mode]()
