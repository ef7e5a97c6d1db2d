"""A client under secure aggregation: it keeps each report, and sends only its part of a sum.

It remembers its sums, so that no two of them give it or its group away.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fedrac.config import Config
from fedrac.core.arrays import prefixed
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, damaged, write_atomic
from fedrac.core.moments import Statistics
from fedrac.federation.outcomes import Failure, Outcome, Report
from fedrac.federation.server.dispatch import diverged, failure_in
from fedrac.federation.start_tasks import StartTask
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
from fedrac.privacy.encoding import Overflow, SumEncoding
from fedrac.privacy.groups import Group
from fedrac.privacy.masks import ADVERT, KEY, Participant, Refused

SUMMED = (Calibrate, Train, Evaluate, Score)
ODD = (
    "some of its readings or rewards lie far from the rest, or from the fleet's scale. If that "
    "goes on, check its sensors and their units."
)
REGROUPED = (
    "a site of its group was revoked, and the coordinator's operator has let the rest go on. "
    "Its group is now sites {}."
)

FORMAT_VERSION = 1
GROUP_FILE = "sum-group.json"
ANSWERS_FILE = "sum-pending.safetensors"
REMEMBERED_ANSWERS = 1000
DIGEST = 16  # bytes


class Answered(IntEnum):
    """How a site has answered this very task before, if it has."""

    NEVER = 0
    THE_SAME = 1
    OTHERWISE = 2


class SumMemory:
    """One site's group, and the answers that it has masked. A real site keeps them in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._group: Group | None = None
        self._answers: dict[bytes, bytes] = {}  # digests of reports, by their tasks'; oldest first
        self._last_number = b""
        if folder and (folder / GROUP_FILE).exists():
            stored = read_json(folder / GROUP_FILE, FORMAT_VERSION)
            del stored["format_version"]
            self._group = checked(folder / GROUP_FILE, stored, Group)
        if folder and (folder / ANSWERS_FILE).exists():
            self._read_answers(folder / ANSWERS_FILE)

    def recall(self, task: bytes, report: bytes, number: bytes) -> tuple[bytes, bytes, Answered]:
        """Return the report's digest and the number to use for a task, and if it is a repeat.

        A coordinator that stopped in the middle of a sum asks for that sum again. It gets the
        earlier number, even from a machine whose steps never repeat, and so learns nothing new.
        """
        if task not in self._answers:
            return report, number, Answered.NEVER
        if task == next(reversed(self._answers)) and len(number) == len(self._last_number):
            return self._answers[task], self._last_number, Answered.THE_SAME
        is_same = report == self._answers[task]
        return report, number, Answered.THE_SAME if is_same else Answered.OTHERWISE

    def is_regrouped_by(self, group: Group) -> bool:
        """Return whether `group` replaces this site's. Refuse one that was not allowed to."""
        if self._group is None or group.members == self._group.members:
            return False
        if group.generation <= self._group.generation:
            raise Refused(
                f"its group is sites {list(self._group.members)}, and it is asked for a sum of "
                f"sites {list(group.members)}"
            )
        return True

    def keep(self, group: Group, task: bytes, report: bytes, number: bytes) -> None:
        """Remember an answer. Call this before its masked number leaves."""
        self._answers.pop(task, None)
        self._answers[task] = report
        self._last_number = number
        if len(self._answers) > REMEMBERED_ANSWERS:
            del self._answers[next(iter(self._answers))]
        if self._folder:
            self._write_answers(self._folder / ANSWERS_FILE)
        if self._folder and group != self._group:
            write_json(self._folder / GROUP_FILE, group._asdict(), FORMAT_VERSION, private=True)
        self._group = group

    def _write_answers(self, path: Path) -> None:
        digests = b"".join(task + report for task, report in self._answers.items())
        contents = {"digests": digests, "number": self._last_number}
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in contents.items()}
        version = {"format_version": str(FORMAT_VERSION)}
        write_atomic(path, safetensors.numpy.save(arrays, version), private=True)

    def _read_answers(self, path: Path) -> None:
        try:
            with safetensors.safe_open(path, "np") as file:
                check_format(path, int(file.metadata()["format_version"]), FORMAT_VERSION)
                pairs = file.get_tensor("digests").reshape(-1, 2, DIGEST)
                self._last_number = file.get_tensor("number").tobytes()
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise damaged(path, error) from None
        self._answers = {task.tobytes(): report.tobytes() for task, report in pairs}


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
        is_summed = isinstance(task, SUMMED) and task.player == "policy"
        if not (isinstance(task, PolicyTask) and (is_summed or isinstance(task, StartTask))):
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
            return replace(report, changes={}, payloads=keys.payloads, warnings=warnings)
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


def task_digest(task: PolicyTask) -> bytes:
    """Return a digest of all in `task` that could change its report."""
    facts = [
        task.kind,
        task.round,
        task.exchange,
        sorted(task.steering),
        sorted(task.settings.items()),
    ]
    if isinstance(task, Train):
        facts += [task.ends_round, task.averaged_once, sorted(task.hyperparameters.items())]
    if isinstance(task, Score):
        facts.append(task.fresh)
    if isinstance(task, StartTask):
        facts += [task.player, task.exploration]
    arrays = task.weights | prefixed("loss", task.from_strategy if isinstance(task, Train) else {})
    return _digest(facts, (arrays[name] for name in sorted(arrays)), task.statistics)


def report_digest(report: Report) -> bytes:
    facts = report.steps, sorted(report.metrics.items()), report.returns
    return _digest(facts, (report.changes[n] for n in sorted(report.changes)), report.statistics)


def _digest(facts: object, weights: Iterable[np.ndarray], statistics: Statistics | None) -> bytes:
    digest = hashlib.sha256(repr(facts).encode())
    for array in [*weights, *(statistics.parts if statistics else ())]:
        digest.update(array.tobytes())
    return digest.digest()[:DIGEST]
