"""The coordinator's side of one masked sum: collect each group's keys, and then its numbers."""

from collections.abc import Sequence
from dataclasses import replace

from fedrac.federation.outcomes import Failure, FailureCode, Payloads
from fedrac.federation.server.dispatch import Send, results_of
from fedrac.federation.tasks import Sum, Task
from fedrac.privacy.encoding import SumEncoding
from fedrac.privacy.groups import Group, named
from fedrac.privacy.masks import ADVERT, added

ATTEMPTS = 3  # at a group's sum, while members lose their keys by restarting
UNCANCELLED = "its group's masks do not cancel, so a site has not kept to the protocol"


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
