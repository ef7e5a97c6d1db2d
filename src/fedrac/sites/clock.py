"""The clock of real sites: a task is handed out ahead, and its exchange later finds the outcome."""

from collections.abc import Sequence
from time import monotonic

from fedrac.federation.outcomes import Failure, FailureCode, Report
from fedrac.federation.tasks import Task, Train
from fedrac.sites.server import Call
from fedrac.sites.session import Job
from fedrac.sites.sessions import Sessions
from fedrac.staleness.clocks import GRACE, Clock


class SitesClock(Clock):
    """Goes by when the sites' reports really come."""

    def __init__(self, sessions: Sessions, call: Call) -> None:
        self._sessions = sessions
        self._sites = sessions.sites
        self._call = call

    def wait(self, tasks: Sequence[Task], quorum: int) -> set[int]:
        return self._call(self._wait(tasks, quorum))

    def begin_late(self, task: Train) -> None:
        self._call(self._hand_out(task))

    def arrived(self, tasks: Sequence[Train]) -> set[int]:
        return self._call(self._arrived(tasks))

    async def _wait(self, tasks: Sequence[Task], quorum: int) -> set[int]:
        sessions = self._sessions
        started = monotonic()
        jobs = [await self._hand_out(task) for task in tasks]

        def has_quorum() -> bool:
            return sum(isinstance(job.outcome, Report) for job in jobs) >= quorum

        def working() -> list[int]:
            return [job.task.client for job in jobs if not job.outcome]

        await sessions.until_deadline(lambda: has_quorum() or sessions.are_settled(jobs), working)
        if not has_quorum():
            for client in working():
                sessions.give_up_on(client)
            return set()
        await sessions.until(lambda: sessions.are_settled(jobs), GRACE * (monotonic() - started))
        return {client for client in working() if self._sites[client].is_awaited}

    async def _hand_out(self, task: Task) -> Job:
        site = self._sites[task.client]
        site.ahead = site.job_for(task)
        return site.ahead

    async def _arrived(self, tasks: Sequence[Train]) -> set[int]:
        return {task.client for task in tasks if self._has_ended(task)}

    def _has_ended(self, task: Train) -> bool:
        """Return whether a late task has its outcome, which is a failure if its site is lost."""
        site = self._sites[task.client]
        if not (job := site.ahead) or job.task is not task:
            cause = "its late report was lost when the coordinator restarted"
            site.ahead = Job(task, task, Failure(task.client, cause, absent=True))
            return True
        if isinstance(job.outcome, Failure) and job.outcome.code == FailureCode.FORGOT:
            site.ahead = site.give(Job(task, sent=task.in_full()))
            return False
        is_stuck = monotonic() - max(job.began, site.stepped) > self._sessions.config.sites.deadline
        is_revoked = task.client not in self._sessions.members.invited()
        if not job.outcome and (is_stuck or is_revoked or not site.is_awaited):
            self._sessions.give_up_on(task.client)
        return bool(job.outcome)
