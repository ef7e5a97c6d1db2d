"""Federation, and the two references that it is measured against."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedrac.config import Config
from fedrac.federation.messages import Failure, Report, Task, payload_bytes
from fedrac.federation.server.dispatch import Dispatcher
from fedrac.federation.state import State
from fedrac.rollouts.steps import Rollout

Aggregate = Callable[[State, Sequence[Report]], State]


class Exchange(NamedTuple):
    """Training tasks, and what came of them."""

    tasks: list[Task]
    reports: list[Report]
    failures: list[Failure]
    clients: list[int]  # those whose steps were learned from
    bytes_up: int = 0
    bytes_down: int = 0


class Mode:
    """Each client learns from its own steps, and the coordinator aggregates the weights."""

    federates = has_policy = True

    def exchange(self, send: Dispatcher, tasks: list[Task]) -> Exchange:
        reports, failures = send(tasks)
        traffic = sum(map(payload_bytes, reports)), sum(map(payload_bytes, tasks))
        return Exchange(tasks, reports, failures, [r.client for r in reports], *traffic)

    def commit(self, aggregate: Aggregate, state: State, reports: Sequence[Report]) -> State:
        return aggregate(state, reports)

    def sharing_beta(self, client: int) -> int | slice:
        """Whose β follows the KL that `client` reports."""
        return client

    def keeps_own_statistics(self, config: Config) -> bool:
        return config.federation.statistics == "per-client"


class Alone(Mode):
    """Each client keeps what it learns, so nothing is sent."""

    federates = has_policy = False

    def exchange(self, send: Dispatcher, tasks: list[Task]) -> Exchange:
        return super().exchange(send, tasks)._replace(bytes_up=0, bytes_down=0)

    def commit(self, aggregate: Aggregate, state: State, reports: Sequence[Report]) -> State:
        own = {report.client: report.weights for report in reports}
        return replace(state, own_weights=state.own_weights | own)

    def keeps_own_statistics(self, config: Config) -> bool:
        return True


class Pooled(Mode):
    """Clients get the actor and send their steps, to one learner."""

    federates = False

    def exchange(self, send: Dispatcher, tasks: list[Task]) -> Exchange:
        collected, failures = send([replace(task, kind="collect", steering={}) for task in tasks])
        if not collected:
            return Exchange(tasks, [], failures, [])
        rollout = Rollout.joined([report.rollout for report in collected if report.rollout])
        reports, diverged = send([replace(tasks[0], client=collected[0].client, rollout=rollout)])
        steps, clients = rollout.steps, [report.client for report in collected if reports]
        up = 4 * (steps.observations.size + steps.draws.size + steps.rewards.size)
        down = len(tasks) * tasks[0].weights["actor"].nbytes
        return Exchange(tasks, reports, failures + diverged, clients, up, down)

    def sharing_beta(self, client: int) -> slice:
        return slice(None)


def mode_of(config: Config) -> Mode:
    return {"federated": Mode, "alone": Alone, "pooled": Pooled}[config.federation.mode]()
