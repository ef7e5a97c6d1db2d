"""Federation under secure aggregation: the coordinator learns only the sums of whole groups."""

import json
import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import RunFailed
from fedrac.core.seeds import generator
from fedrac.federation.outcomes import Failure, FailureCode, Payloads, Report
from fedrac.federation.server.aggregation import Aggregation, Groups, first_clients
from fedrac.federation.server.availability import Availability
from fedrac.federation.server.dispatch import Dispatcher, Results, Send, plan_to_act, results_of
from fedrac.federation.server.planning import exchanges_of
from fedrac.federation.server.records import left_out
from fedrac.federation.start_tasks import Demonstrate, Trial
from fedrac.federation.state import State
from fedrac.federation.tasks import Calibrate, PolicyTask, Sum, Task, Train
from fedrac.learners.registry import learner_for
from fedrac.privacy.encoding import SumEncoding
from fedrac.privacy.grouping import Grouping
from fedrac.privacy.groups import Group, check_fleet, named
from fedrac.privacy.masking import task_digest
from fedrac.privacy.masks import ADVERT, added
from fedrac.privacy.state import PrivacyState

log = logging.getLogger("fedrac")

ONLY_SUMS = "the coordinator saw only sums"
UNCOUNTED = "it is not in the masked sum"
CALIBRATED = 15  # sites, rounded up to whole groups
MOST_FAILURES = 3  # of every group, with no sum in between

ATTEMPTS = 3  # at a group's sum, while members lose their keys by restarting
UNCANCELLED = "its group's masks do not cancel, so a site has not kept to the protocol"


class Unsummed(RunFailed):
    """A masked sum that too few sites took part in."""

    def __init__(self, task: Task, cause: object, failures: list[Failure]) -> None:
        at_fault = [failure for failure in failures if failure.code != FailureCode.EXCUSED]
        lost = "".join(f" Client {each.client}: {each.cause}." for each in at_fault[:3])
        super().__init__(f"Secure aggregation fails in round {task.round}: {cause}.{lost}")
        self.failures = failures


class GroupSums:
    """Sum the answers to `tasks`, which are for every member of `groups`.

    Attributes:
        totals: The sum of each group that stayed whole.
        failures: Why each of the other clients is in no sum.
    """

    def __init__(
        self, send: Send, tasks: Sequence[Task], groups: Sequence[Group], encoding: SumEncoding
    ) -> None:
        self._send = send
        self._encoding = encoding
        self._tasks = {task.client: task for task in tasks}
        self._adverts: Payloads = {}
        self._failed: dict[int, Failure] = {}
        self.totals: dict[Group, bytes] = {}
        self.bytes_up = self.bytes_down = 0
        keyless = list(self._tasks)
        unsummed = list(groups)
        for _ in range(ATTEMPTS):
            self._collect_keys(keyless, unsummed)
            self._collect_numbers([group for group in unsummed if not self._failures_in(group)])
            unsummed = [group for group in unsummed if self._has_only_lost_keys(group)]
            keyless = [failure.client for group in unsummed for failure in self._failures_in(group)]
            if not keyless:
                break
        self.failures = [failure for group in groups for failure in self._with_mates(group)]
        self.failures.sort(key=lambda failure: failure.client)

    def _collect_keys(self, clients: Sequence[int], groups: Sequence[Group]) -> None:
        """Have `clients` do the work, which each answers with a public key."""
        tasks = [replace(self._tasks[client], step="advertise") for client in clients]
        for client, advert in self._ask(tasks, groups).items():
            if len(advert) == ADVERT:
                self._adverts[client] = advert
            else:
                self._failed[client] = Failure(client, "its key is misshapen")

    def _collect_numbers(self, groups: Sequence[Group]) -> None:
        size = self._encoding.size
        tasks = []
        for group in groups:
            adverts = {client: self._adverts[client] for client in group.members}
            task = Sum(self._encoding.task.round, 0, adverts, group.generation, size)
            tasks += [replace(task, client=client) for client in group.members]
        numbers = self._ask(tasks, groups)
        for group in groups:
            if not self._failures_in(group):
                self._add_up(group, [numbers[client] for client in group.members])
            for failure in self._failures_in(group):  # the work was done, so the policy is sound
                self._failed[failure.client] = replace(failure, absent=True)

    def _add_up(self, group: Group, numbers: Sequence[bytes]) -> None:
        encoding = self._encoding
        if total := encoding.without_noise(added(numbers, encoding.size), len(numbers)):
            self.totals[group] = total
        else:
            self._failed |= {client: Failure(client, UNCANCELLED) for client in group.members}

    def _ask(self, tasks: Sequence[Task], groups: Sequence[Group]) -> Payloads:
        """Return each client's own payload, and note the clients that fail."""
        if not tasks:
            return {}
        # A site that is away is waited for if, at worst, no group would be whole without it.
        spare = len(groups) - 1
        quorum = max(len(tasks) - spare, min(len(tasks), self._encoding.task.quorum))
        results = results_of(self._send, [replace(task, quorum=quorum) for task in tasks])
        self.bytes_up += results.bytes_up
        self.bytes_down += results.bytes_down
        self._failed |= {failure.client: failure for failure in results.failures}
        for report in results.reports:
            self._failed.pop(report.client, None)
        return {r.client: r.payloads.get(r.client, b"") for r in results.reports}

    def _failures_in(self, group: Group) -> list[Failure]:
        return [self._failed[client] for client in group.members if client in self._failed]

    def _has_only_lost_keys(self, group: Group) -> bool:
        return {failure.code for failure in self._failures_in(group)} == {FailureCode.FORGOT}

    def _with_mates(self, group: Group) -> list[Failure]:
        """Return the failures in `group`, and one for each member that sits out because of them."""
        if not (failures := self._failures_in(group)):
            return []
        cause = f"its group sits out, as {named([each.client for each in failures])} left out"
        absent = all(failure.absent for failure in failures)
        mates = (client for client in group.members if client not in self._failed)
        return failures + [
            Failure(mate, cause, code=FailureCode.EXCUSED, absent=absent) for mate in mates
        ]


class SecureAggregation(Aggregation):
    """Aggregation by masked sums. A round in which no group stays whole changes nothing."""

    def __init__(
        self, config: Config, privacy_state: PrivacyState, availability: Availability
    ) -> None:
        check_fleet(config)
        self.config = config
        self.privacy_state = privacy_state
        self._availability = availability
        self.grouping = Grouping(privacy_state)
        self._absent: Collection[int] = ()  # as the round began
        self._failures: Counter[Group] = Counter()  # since any group was last summed
        self._has_trained = self._warned = False

    def calibrate(self, send: Dispatcher, state: State) -> State:
        clients = sorted(first_clients(self.groups_for_a_start(send), CALIBRATED))
        [total] = self.exchange(send, plan_to_act(Calibrate, state, clients)).reports
        assert total.statistics
        return replace(state, statistics=total.statistics, env_steps=total.steps)

    def groups_for_a_start(self, send: Dispatcher) -> Groups:
        self.grouping.await_whole(
            send.config, self._availability.membership().absent, self._availability
        )
        if not self.grouping.whole:
            raise RunFailed("Secure aggregation has no whole group to set the first scales.")
        return self.grouping.shuffled(generator(send.config.seed, "calibration"))

    def select(
        self, config: Config, state: State, proposed: list[int], absent: Collection[int]
    ) -> list[int]:
        """Draw whole groups. A round whose first sum is stored has the clients of that sum."""
        number = state.round + 1
        self._absent = absent
        first_networks, _ = exchanges_of(config, learner_for(config, state.spaces))[0]
        if stored := self.privacy_state.stored(number, _label("train", first_networks, 0)):
            self.grouping.update(config, absent)
            return sorted([*stored["counted"].tolist(), *_read_failures(stored)])
        self.grouping.await_whole(config, absent, self._availability)
        wanted = config.federation.clients_per_round or 0
        return self.grouping.draw(wanted, generator(config.seed, "drawn groups", number))

    def exchange(self, send: Send, tasks: Sequence[Task]) -> Results:
        """Sum the reports. The first counted client's holds the sum, and the rest are empty."""
        if not tasks:
            return Results([], [], [], [])
        first = tasks[0]
        assert isinstance(first, PolicyTask)
        encoding = SumEncoding(self.config, first)
        label = _label(first.kind, first.steering, first.exchange.number)
        if isinstance(first, Demonstrate | Trial):  # a start has several of each
            label += f"-{task_digest(first).hex()}"
        summed = self.privacy_state.once(
            first.round, label, lambda: self._sum(send, tasks, encoding)
        )
        counted = summed["counted"].tolist()
        known = _read_failures(summed)
        missing = (task.client for task in tasks if task.client not in counted)
        failures = [known.get(client) or _uncounted(client) for client in missing]
        if not counted:
            return Results(tasks, [], failures, [], *summed["traffic"].tolist())
        if not (total := encoding.report(summed["total"].tobytes(), len(counted))):
            raise Unsummed(first, "the stored sum does not fit the settings", [])
        self._has_trained |= isinstance(first, Train)
        total = replace(total, client=counted[0], summed=tuple(counted))
        rollout_reports = [
            total,
            *(Report(first.kind, first.round, client) for client in counted[1:]),
        ]
        return Results(tasks, [total], failures, rollout_reports, *summed["traffic"].tolist())

    def evaluate(self, send: Send, tasks: Sequence[Task]) -> tuple[list[Report], list[Failure]]:
        """Return one report for the whole groups that hold the tasks' clients, if there are any.

        Every other client that was asked for has a failure, which says why it is not in the sum.
        """
        assert isinstance(send, Dispatcher)
        if not tasks:
            return [], []
        self.grouping.update(send.config, self._absent)
        asked = [task.client for task in tasks]
        reasons = self.grouping.sitting_out
        sitting_out = [Failure(c, reasons[c], absent=True) for c in asked if c in reasons]
        members = sorted(c for group in self.grouping.holding(asked) for c in group.members)
        try:
            results = self.exchange(send, [replace(tasks[0], client=c) for c in members])
            reports = results.reports
            failures = results.failures
        except Unsummed as error:
            log.warning(f"There is no evaluation. {error}")
            reports = []
            failures = error.failures
        summed = reports[0].summed if reports else ()  # a stored sum may hold some that sit out now
        failures = failures + [each for each in sitting_out if each.client not in summed]
        return reports, sorted(failures, key=lambda failure: failure.client)

    def pool_moments(
        self, config: Config, state: State, rollout_reports: Sequence[Report]
    ) -> State:
        if not rollout_reports:
            return state
        total = rollout_reports[0]
        assert total.statistics
        if 0 < total.metrics.get("odd_clients", 0) < len(rollout_reports) and not self._warned:
            self._warned = True
            log.warning(
                "Some clients find their readings or rewards far from the fleet's scale, so one "
                "may be in other units. Under secure aggregation, only their own logs say more."
            )
        return replace(state, statistics=state.statistics + total.statistics)

    def record(self, state: State) -> dict[str, object]:
        groups = self.grouping.groups
        reasons = self.grouping.sitting_out
        record: dict[str, object] = {"privacy": ONLY_SUMS, "groups": len(groups)}
        if reasons:
            record["sitting_out"] = left_out([Failure(*each) for each in sorted(reasons.items())])
        if any(group.generation for group in groups):
            record["regrouped"] = True
        return record

    def _sum(self, send: Send, tasks: Sequence[Task], encoding: SumEncoding) -> Arrays:
        """Sum the whole groups among the tasks' clients, and return what is to be stored."""
        asked = {task.client for task in tasks}
        groups = [group for group in self.grouping.whole if asked.issuperset(group.members)]
        members = {client for group in groups for client in group.members}
        sums = GroupSums(send, [task for task in tasks if task.client in members], groups, encoding)
        self._require_enough(tasks, groups, sums)
        total = added(sums.totals.values(), encoding.size)
        return {
            "total": np.frombuffer(total, np.uint8),
            "counted": np.array(sorted(c for each in sums.totals for c in each.members), np.int64),
            "traffic": np.array([sums.bytes_up, sums.bytes_down]),
            "failures": _encode_failures(sums.failures),
        }

    def _require_enough(self, tasks: Sequence[Task], groups: list[Group], sums: GroupSums) -> None:
        """Raise Unsummed before the sum is stored, so that a resumed run can try again."""
        first = tasks[0]
        blameless = (FailureCode.EXCUSED, FailureCode.REVOKED)
        failed = [each for each in sums.failures if each.code not in blameless]
        reported = len(tasks) - len(failed)
        if reported < first.quorum:
            cause = f"{reported} sites reported, and federation.quorum needs {first.quorum}"
            raise Unsummed(first, cause, sums.failures)
        if not sums.totals and not (isinstance(first, Train) and self._may_skip(first, groups)):
            raise Unsummed(first, "no group stayed whole", sums.failures)
        if sums.totals and isinstance(first, Train) and first.ends_round:
            self._failures.clear()

    def _may_skip(self, task: Task, groups: list[Group]) -> bool:
        """Count a failure of `groups`, and return whether the run may still learn something."""
        self._failures.update(groups)
        if task.round == self.config.federation.rounds and not self._has_trained:
            return False
        return any(self._failures[group] < MOST_FAILURES for group in self.grouping.whole)


def _uncounted(client: int) -> Failure:
    return Failure(client, UNCOUNTED, code=FailureCode.EXCUSED, absent=True)


def _label(kind: str, networks: Collection[str], exchange: int) -> str:
    return "-".join([kind, *networks, str(exchange)])


def _encode_failures(failures: Sequence[Failure]) -> np.ndarray:
    """Return them as the bytes of a JSON list, since the privacy state stores only arrays."""
    entries = [asdict(replace(failure, detail="")) for failure in failures]
    return np.frombuffer(json.dumps(entries).encode(), np.uint8)


def _read_failures(summed: Arrays) -> dict[int, Failure]:
    if "failures" not in summed:  # it was stored before there were groups
        return {}
    entries = json.loads(summed["failures"].tobytes())
    return {fields["client"]: Failure(**fields) for fields in entries}
