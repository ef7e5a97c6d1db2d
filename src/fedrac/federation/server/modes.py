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
    """Training tasks, and what came of them."""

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
    """Each client learns from its own steps, and the coordinator aggregates the weights."""

    federates = has_policy = True
    fewest = 1  # clients in a round
    leaves_out_odd = True  # clients, as judged by the others' reports

    def calibrated(self, send: Dispatcher, state: State) -> State:
        return scales.calibrated(send, state)

    def doubts(self, state: State) -> list[str]:
        """Warnings about a run that is to begin from `state`."""
        return []

    def select(self, this_round: Round, state: State, absent: Collection[int]) -> list[int]:
        return this_round.select(state, absent)

    def prepared(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        return state

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Exchange:
        reports, failures = send(tasks)
        reminded = {report.client for report in reports if report.reminded}
        sent = [t.as_first_sent() for t in tasks] + [t for t in tasks if t.client in reminded]
        bytes_up = sum(report.nbytes for report in reports)
        bytes_down = sum(task.nbytes for task in sent)
        return Exchange(tasks, reports, failures, reports, bytes_up, bytes_down)

    def commit(self, this_round: Round, state: State, exchange: Exchange) -> State:
        return this_round.commit(state, exchange.tasks, exchange.reports)

    def with_moments(self, config: Config, state: State, samples: Sequence[Report]) -> State:
        state = scales.with_shared(config, state, samples)
        if apart := config.federation.statistics == "per-client":
            state = scales.with_own(state, samples)
        return scales.with_recent_moments(state, samples, keep_all=apart)

    def with_action_masks(self, state: State, samples: Sequence[Report]) -> State:
        """The policy says whether its training has met any."""
        met = any(LEGAL_ACTIONS in report.metrics for report in samples)
        return replace(state, spaces=replace(state.spaces, masked=state.spaces.masked or met))

    def paced(self, config: Config, state: State, reports: Sequence[Report]) -> State:
        pace = pacing.coordinated if config.federation.coordinates else pacing.each_by_itself
        return pace(config, state, reports)

    def record(self, state: State) -> dict[str, object]:
        """What it adds to the round's line of metrics."""
        return {}

    def play(self, send: Send, tasks: Sequence[Task]) -> tuple[list[Report], list[Failure]]:
        """Have an evaluation's episodes played."""
        return send(tasks)


class Alone(Mode):
    """Each client keeps what it learns and what it sees. They share only the first weights."""

    federates = has_policy = False

    def calibrated(self, send: Dispatcher, state: State) -> State:
        return state

    def prepared(self, send: Dispatcher, state: State, clients: Sequence[int]) -> State:
        return scales.calibrated_apart(send, state, clients)

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Exchange:
        return super().exchange(send, tasks)._replace(bytes_up=0, bytes_down=0)

    def commit(self, this_round: Round, state: State, exchange: Exchange) -> State:
        own = {report.client: report.weights for report in exchange.reports}
        return replace(state, own_weights=state.own_weights | own)

    def with_moments(self, config: Config, state: State, samples: Sequence[Report]) -> State:
        return scales.with_recent_moments(scales.with_own(state, samples), samples, keep_all=True)


class Pooled(Mode):
    """Clients get the actor and send their steps, to one learner."""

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

    def paced(self, config: Config, state: State, reports: Sequence[Report]) -> State:
        return pacing.at_one_pace(config, state, reports[0].metrics["kl"])


def mode_of(config: Config) -> Mode:
    return {"federated": Mode, "alone": Alone, "pooled": Pooled}[config.federation.mode]()
