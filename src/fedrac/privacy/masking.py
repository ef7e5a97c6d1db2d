"""A client under secure aggregation: it keeps each report, and sends only its part of a sum."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.federation.outcomes import Failure, Outcome, Report
from fedrac.federation.screening import diverged, failure_in
from fedrac.federation.tasks import (
    Calibrate,
    Describe,
    Evaluate,
    PolicyTask,
    Probe,
    Score,
    Sum,
    Task,
    Train,
)
from fedrac.privacy.encoding import SumEncoding
from fedrac.privacy.fixed_point import Overflow
from fedrac.privacy.groups import Group
from fedrac.privacy.masks import ADVERT, KEY, Participant, Refused
from fedrac.privacy.sum_memory import Answered, SumMemory, report_digest, task_digest

SUMMED = (Calibrate, Train, Evaluate, Score)
ODD = (
    "some of its readings or rewards lie far from the rest, or from the fleet's scale. If that "
    "goes on, check its sensors and their units."
)
REGROUPED = (
    "a site of its group was revoked, and the coordinator's operator has let the rest go on. "
    "Its group is now sites {}."
)


class _Pending(NamedTuple):
    """An answer that waits to be masked."""

    participant: Participant
    task: bytes  # a digest, and so is the report
    report: bytes
    answered: Answered


class Masking:
    """A host's guard under secure aggregation."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._pending: dict[int, _Pending] = {}  # by client
        self._memories: dict[int, SumMemory] = {}

    def __call__(self, task: Task, run: Callable[[Task], Outcome]) -> Outcome:
        """Have `run` do `task`, and let nothing that it makes leave in the clear."""
        if isinstance(task, Describe | Probe):  # a real site is never sent either
            return run(task)
        try:
            return self._mask(task) if isinstance(task, Sum) else self._work(task, run)
        except Refused as refusal:
            return Failure(task.client, f"it refuses, as {refusal}")
        except Overflow as error:
            return diverged(task.client, str(error))
        except (BadInput, OSError) as error:
            return Failure(task.client, f"it cannot keep a record of its sums: {error}")

    def _work(self, task: Task, run: Callable[[Task], Outcome]) -> Outcome:
        self._pending.pop(task.client, None)
        if not isinstance(task, SUMMED) or task.player != "policy":
            return Failure(task.client, f"under secure aggregation it takes no task to {task.kind}")
        memory = self._memory(task.client)
        outcome = run(task)
        if isinstance(outcome, Failure):
            return outcome
        # The coordinator cannot screen the report, so that is done here.
        if failure := failure_in(replace(task, step=None), outcome, self.config):
            return failure
        return self._advertise(task, outcome, memory)

    def _advertise(self, task: PolicyTask, report: Report, memory: SumMemory) -> Report:
        """Keep the report's number, and answer with a new public key."""
        number = SumEncoding(self.config, task).of(report)
        asked = task_digest(task)
        answer, number, answered = memory.recall(asked, report_digest(report), number)
        participant = Participant(task.client, number)
        self._pending[task.client] = _Pending(participant, asked, answer, answered)
        warnings = (*report.warnings, ODD) if report.anomalies else report.warnings
        advert = participant.public_key + bytes([answered])
        keys = task.answer(payloads={task.client: advert}, warnings=warnings)
        keys = replace(keys, client_state=report.client_state)
        if self.config.site.folder:  # for the site's own file. Only the payloads are sent on
            return replace(keys, steps=report.steps, metrics=report.metrics)
        return keys

    def _mask(self, task: Sum) -> Outcome:
        """Answer the group's adverts with the masked number, unless that would give a site away."""
        if task.client not in self._pending:
            return Failure.forgot(task.client)
        pending = self._pending[task.client]
        memory = self._memory(task.client)
        if any(len(advert) != ADVERT for advert in task.payloads.values()):
            raise Refused("the list of keys is not sound")
        group = Group(tuple(sorted(task.payloads)), task.generation)
        is_regrouped = memory.is_regrouped_by(group)
        answers = {advert[KEY] for advert in task.payloads.values()}
        if pending.answered == Answered.THE_SAME and Answered.OTHERWISE in answers:
            raise Refused(
                "its update was summed before, and a second sum would show what another site "
                "has changed"
            )
        masked = pending.participant.masked({s: a[:KEY] for s, a in task.payloads.items()})
        memory.keep(group, pending.task, pending.report, pending.participant.number)
        warnings = (REGROUPED.format(list(group.members)),) if is_regrouped else ()
        return task.answer(payloads={task.client: masked}, warnings=warnings)

    def _memory(self, client: int) -> SumMemory:
        if client not in self._memories:
            folder = self.config.site.folder
            self._memories[client] = SumMemory(Path(folder) if folder else None)
        return self._memories[client]
