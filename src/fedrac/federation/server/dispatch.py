"""Send tasks through a backend, and keep only the reports that answer them soundly.

Nothing unscreened may reach the model. The log says who failed, and why.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.federation.outcomes import Failure, FailureCode, Outcome, Report, sign_of_divergence
from fedrac.federation.start_tasks import Demonstrate
from fedrac.federation.state import State
from fedrac.federation.tasks import (
    Backend,
    Calibrate,
    Collect,
    Describe,
    EpisodesTask,
    Evaluate,
    PolicyTask,
    Sum,
    Task,
    Train,
)
from fedrac.population.clients import Params, listed_name, show_params

log = logging.getLogger("fedrac")

MOST_NAMED = 3
PURPOSES = ("start", "training", "evaluation")  # for which a client takes steps
RECORDED = (Train, Collect, Sum, Evaluate)  # the metrics list the failures of these

Acting = TypeVar("Acting", bound=PolicyTask)
Send = Callable[[Sequence[Task]], tuple[list[Report], list[Failure]]]


class Results(NamedTuple):
    """What came of one exchange: a round trip of tasks to the clients."""

    tasks: Sequence[Task]
    reports: list[Report]  # from the clients that learned
    failures: list[Failure]
    rollout_reports: list[Report]  # from those that took the steps: others only in mode "pooled"
    bytes_up: int = 0
    bytes_down: int = 0
    still_working: int = 0  # clients whose reports may count in a later round

    @property
    def clients(self) -> list[int]:
        return [report.client for report in self.rollout_reports]


class Dispatcher:
    """A backend with screening: call it with tasks, and get only sound reports back.

    Attributes:
        steps: For each client, the steps that it has taken for each of PURPOSES.
        ever_failed: The clients that have failed any task.
        warnings: Each warning that was given, and the clients that it was about.
    """

    def __init__(self, config: Config, clients: Sequence[Params], backend: Backend) -> None:
        self.config = config
        self.clients = clients
        self.backend = backend
        self.steps: dict[int, list[int]] = {}
        self.ever_failed: set[int] = set()
        self.warnings: dict[str, list[int]] = {}
        self._traced: set[int] = set()

    def __call__(self, tasks: Sequence[Task]) -> tuple[list[Report], list[Failure]]:
        """Run `tasks`, which are of one kind, and return the sound reports and the failures."""
        reports, failures = screen(tasks, self._outcomes(tasks), self.config)
        self.count_steps(tasks[0], reports)
        cannot_start = not reports and _is_hopeless(tasks[0], failures)
        for failure in failures:
            is_bad_input = failure.code == FailureCode.BAD_INPUT
            if is_bad_input and not reports and len({each.cause for each in failures}) == 1:
                raise BadInput(failure.cause)  # it is about the settings, not about one client
            if is_bad_input or cannot_start:
                raise BadInput(self._news(failure, "fails"))
        for failure in failures:
            if isinstance(tasks[0], Sum) and failure.code == FailureCode.FORGOT:
                continue  # it is given its task again
            self.ever_failed.add(failure.client)
            # What the metrics list, warnings.json need not.
            extra = {"in_metrics": True} if isinstance(tasks[0], RECORDED) else None
            log.warning(self._news(failure, f"is left out of {tasks[0].occasion}"), extra=extra)
        for report in reports:
            for warning in report.warnings:
                self.warn(report.client, warning)
        return reports, failures

    def count_steps(self, task: Task, reports: Sequence[Report]) -> None:
        """Add the steps of the `reports`, on tasks that are all like `task`, to `steps`."""
        purpose = "start"
        if isinstance(task, Train | Collect):
            purpose = "training"
        elif isinstance(task, EpisodesTask):
            purpose = "evaluation"
        for report in reports:
            taken = self.steps.setdefault(report.client, [0] * len(PURPOSES))
            taken[PURPOSES.index(purpose)] += task.steps_taken(report)
            taken[PURPOSES.index("start")] += report.trial_steps

    def warn(self, client: int, warning: str) -> None:
        """Log a warning, once for each of the first few clients that it is about."""
        about = self.warnings.setdefault(warning, [])
        if client not in about and len(about) < MOST_NAMED:
            about.append(client)
            if len(about) == MOST_NAMED:
                warning += " It is not said again for other clients."
            log.warning(f"Client {self.label(client)}: {warning}")

    def label(self, client: int) -> str:
        """Return a client's number, with its name or its parameters."""
        params = self.clients[client] if 0 <= client < len(self.clients) else {}
        traits = listed_name(self.config.population, client) or show_params(params)
        return f"{client} ({traits})" if traits else str(client)

    def _outcomes(self, tasks: Sequence[Task]) -> Sequence[Outcome]:
        """Run `tasks`. One is sent in full only to a client that has lost what it should have."""
        outcomes = self.backend([task.as_first_sent() for task in tasks])
        failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        forgot = {failure.client for failure in failures if failure.code == FailureCode.FORGOT}
        shortened = [
            task
            for task in tasks
            if isinstance(task, Train) and (task.round_start_weights or task.packed)
        ]
        again = [task.in_full() for task in shortened if task.client in forgot]
        if not again:
            return outcomes
        return [outcome for outcome in outcomes if outcome.client not in forgot] + [
            replace(outcome, reminded=True) if isinstance(outcome, Report) else outcome
            for outcome in self.backend(again)
        ]

    def _news(self, failure: Failure, what: str) -> str:
        """Return the message about a failure. A client's traceback is shown only once."""
        env = self.config.population.env
        name = env if isinstance(env, str) else getattr(env, "__name__", None)
        whose = f" of {name}" if name else ""
        news = f"Client {self.label(failure.client)}{whose} {what}: {failure.cause}"
        if not failure.detail or failure.client in self._traced:
            return news
        self._traced.add(failure.client)
        return f"{news}\n{failure.detail}"


def results_of(send: Send, tasks: Sequence[Task]) -> Results:
    """Send `tasks`, and return what came of them, with their traffic."""
    reports, failures = send(tasks)
    reminded = {report.client for report in reports if report.reminded}
    sent = [task.as_first_sent() for task in tasks]
    sent += [task.in_full() for task in tasks if task.client in reminded]
    bytes_up = sum(report.nbytes for report in reports)
    bytes_down = sum(task.nbytes for task in sent)
    return Results(tasks, reports, failures, reports, bytes_up, bytes_down)


def plan_to_act(
    kind: type[Acting], state: State, clients: Sequence[int], **fields: Any
) -> list[Acting]:
    """Return tasks that run each client's policy and learn nothing, so they bring no critic.

    Args:
        kind: The class of the tasks.
        state: Holds the policies.
        clients: The clients to ask.
        fields: Any further fields of that kind of task.
    """
    tasks = []
    for client in clients:
        weights = {"actor": state.actor_of(client)}
        statistics = state.statistics_of(client)
        own: dict[str, Any] = {"state_version": state.state_versions.get(client, 0)} | fields
        tasks.append(kind(state.round, client, state.spaces, weights, statistics, **own))
    return tasks


def _is_hopeless(task: Task, failures: Sequence[Failure]) -> bool:
    """Return whether no retry can help: the environment cannot be made, or is no Gymnasium's."""
    misfits = all(failure.code == FailureCode.MISFIT for failure in failures)
    is_first = isinstance(task, Calibrate | Demonstrate) and task.round == 0
    return isinstance(task, Describe) or (is_first and misfits)


def screen(
    tasks: Sequence[Task], outcomes: Sequence[Outcome], config: Config
) -> tuple[list[Report], list[Failure]]:
    """Return the sound reports and the failures, each sorted by client.

    Args:
        tasks: What was asked. A client that brought no outcome has a failure too.
        outcomes: What came back, in any order.
        config: The run's settings.
    """
    asked = {task.client: task for task in tasks}
    sound: dict[int, Report] = {}
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            failures.append(outcome)
        elif failure := failure_in(asked.get(outcome.client), outcome, config):
            failures.append(failure)
        elif outcome.client in sound:
            failures.append(Failure(outcome.client, "its report came twice; the copy is left out"))
        else:
            sound[outcome.client] = outcome
    silent = asked.keys() - sound.keys() - {failure.client for failure in failures}
    failures += [Failure(client, "no report came") for client in silent]
    return [sound[client] for client in sorted(sound)], sorted(failures, key=lambda f: f.client)


def failure_in(task: Task | None, report: Report, config: Config) -> Failure | None:
    """Return the failure that `report` amounts to, or None if it answers `task` soundly."""
    if task is None or (report.kind, report.round) != (task.kind, task.round):
        answered = f"a task to {report.kind} in round {report.round}"
        return Failure(report.client, f"its report is stale: it answers {answered}")
    if sign := sign_of_divergence(report.changes, report.metrics):
        return diverged(report.client, sign)
    if task.step:  # the client has screened what is under the mask
        fault = None if report.payloads else "its report is not a part of a masked sum"
    else:
        fault = task.fault_in(report, config)
    return Failure(report.client, fault) if fault else None


def diverged(client: int, sign: str) -> Failure:
    """Return the failure of a client whose training has diverged, as `sign` shows."""
    return Failure(client, f"training diverged: {sign}", code=FailureCode.DIVERGED)
