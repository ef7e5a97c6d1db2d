"""Say who falls behind, and when a late report arrives. `sites/clock.py` does so for real sites."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedrac.config import Config
from fedrac.core.documents import checked
from fedrac.core.errors import BadInput
from fedrac.federation.server.records import Record
from fedrac.federation.state import Lateness, State
from fedrac.federation.tasks import Task, Train
from fedrac.staleness.schedule import RoundSchedule, checksum_of
from fedrac.store.metrics import METRICS_FILE, read_metrics

GRACE = 0.5  # a round that has its quorum waits for the others for this share of its time so far


class Clock(ABC):
    """Decides who is counted when. The tasks themselves still run on the backend."""

    def begin_round(self, state: State) -> None:  # noqa: B027
        """Take from `state` anything that the round needs."""

    def choose(self, proposed: list[int]) -> list[int]:
        """Return the round's clients, given those that were drawn."""
        return proposed

    def unawaited(self, tasks: Sequence[Train], slow: set[int]) -> set[int]:
        """Return whose first `tasks` are not waited for: the slow, unless the quorum needs them."""
        is_enough = sum(task.client not in slow for task in tasks) >= tasks[0].quorum
        return set(slow) if is_enough else set()

    @abstractmethod
    def wait(self, tasks: Sequence[Task], quorum: int) -> set[int]:
        """Wait for a `quorum` of a round's first `tasks`, and return who is then still working."""

    @abstractmethod
    def begin_late(self, task: Train) -> None:
        """Have a client begin a task that nobody waits for."""

    @abstractmethod
    def arrived(self, tasks: Sequence[Train]) -> set[int]:
        """Return the clients that have come to the end of these late `tasks`."""

    def absent(self, exchange: int) -> set[int]:
        """Return the clients that are to fail in this exchange, without being asked."""
        return set()

    def end_round(self, state: State, lateness: Lateness) -> Lateness:
        """Return `lateness` with what the clock must know in the next round."""
        return lateness

    def record(self, state: State) -> Record:
        """Return what to add to the line of metrics of the round that led to `state`."""
        return {}


class SimulatedClock(Clock):
    """A round's work takes a client 1 / its speed. Nothing else takes any time."""

    def __init__(self, config: Config) -> None:
        self._speeds = config.population.speeds or [1.0]
        self._waits_for_all = not config.federation.staleness

    def begin_round(self, state: State) -> None:
        self._round_start = state.lateness.time
        self._now = state.lateness.time
        self._due = dict(state.lateness.due)

    def wait(self, tasks: Sequence[Task], quorum: int) -> set[int]:
        times = {task.client: self._time_for(task.client) for task in tasks}
        to_quorum = sorted(times.values())[quorum - 1]
        limit = math.inf if self._waits_for_all else (1 + GRACE) * to_quorum
        self._now = self._round_start + min(limit, max(times.values()))
        return {client for client, time in times.items() if time > limit}

    def begin_late(self, task: Train) -> None:
        self._due[task.client] = self._round_start + self._time_for(task.client)

    def arrived(self, tasks: Sequence[Train]) -> set[int]:
        return {task.client for task in tasks if self._due.get(task.client, 0) <= self._now}

    def end_round(self, state: State, lateness: Lateness) -> Lateness:
        due = {client: self._due.get(client, 0) for client in lateness.tasks}
        return lateness._replace(time=self._now, due=due)

    def record(self, state: State) -> Record:
        return {"simulated_time": state.lateness.time}

    def _time_for(self, client: int) -> float:
        return 1 / self._speeds[client % len(self._speeds)]


class RecordedClock(Clock):
    """Follows the schedule in another run's metrics, and stops where the networks differ."""

    def __init__(self, config: Config) -> None:
        self._source = Path(config.federation.schedule_from or "")
        self._schedules = _schedules_in(self._source)
        if not self._schedules:
            raise BadInput(
                f"federation.schedule_from: {self._source} has no schedule. Only a run with "
                "federation.staleness records one."
            )
        if config.federation.rounds > (rounds := len(self._schedules)):
            raise BadInput(
                f"federation.schedule_from: {self._source} has a schedule for {rounds} rounds. "
                f"Set federation.rounds = {rounds}."
            )

    def begin_round(self, state: State) -> None:
        self._schedule = self._schedules[state.round + 1]
        if unknown := [client for client in self._schedule.asked if client >= state.clients]:
            raise BadInput(
                f"federation.schedule_from: {self._source} has a client {unknown[0]}, and this run "
                f"has only {state.clients} clients."
            )

    def choose(self, proposed: list[int]) -> list[int]:
        return self._schedule.asked

    def unawaited(self, tasks: Sequence[Train], slow: set[int]) -> set[int]:
        return set(self._schedule.behind)

    def wait(self, tasks: Sequence[Task], quorum: int) -> set[int]:
        return set()

    def begin_late(self, task: Train) -> None:
        pass

    def arrived(self, tasks: Sequence[Train]) -> set[int]:
        return {each.client for each in self._schedule.arrived}

    def absent(self, exchange: int) -> set[int]:
        return {each.client for each in self._schedule.failed if each.exchange == exchange}

    def end_round(self, state: State, lateness: Lateness) -> Lateness:
        if checksum_of(state) != self._schedule.checksum:
            raise BadInput(
                f"federation.schedule_from: after round {state.round + 1}, the networks differ "
                f"from those of {self._source}. A replay needs its settings, environments that "
                "follow the seed, and the same versions on the same type of CPU."
            )
        # One that is asked again while it works must be free here, or it would not be drawn.
        asked_next = self._schedules.get(state.round + 2, RoundSchedule()).asked
        tasks = {
            client: task for client, task in lateness.tasks.items() if client not in asked_next
        }
        return lateness._replace(tasks=tasks)


def _schedules_in(folder: Path) -> Mapping[int, RoundSchedule]:
    """Return a run's schedule for each round, from the first up to any gap."""
    file = folder / METRICS_FILE
    if not file.is_file():
        raise BadInput(f"federation.schedule_from takes a run's folder, which {folder} is not.")
    schedules = {}
    for number, record in enumerate(read_metrics(folder), start=1):
        if record["round"] != number or "schedule" not in record:
            break
        schedules[number] = checked(file, record["schedule"], RoundSchedule)
    return schedules
