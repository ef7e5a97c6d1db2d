"""What a site remembers of its masked sums, so that no two of them give it or another site away."""

import hashlib
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.files import check_format, damaged, write_atomic
from fedrac.core.moments import Statistics
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import PolicyTask, Score, Train
from fedrac.privacy.groups import Group
from fedrac.privacy.masks import Refused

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
        facts += [task.last, sorted(task.hyperparameters.items())]
    if isinstance(task, Score):
        facts.append(task.fresh)
    return _digest(facts, (task.weights[n] for n in sorted(task.weights)), task.statistics)


def report_digest(report: Report) -> bytes:
    facts = report.steps, sorted(report.metrics.items()), report.returns
    return _digest(facts, (report.changes[n] for n in sorted(report.changes)), report.statistics)


def _digest(facts: object, weights: Iterable[np.ndarray], statistics: Statistics | None) -> bytes:
    digest = hashlib.sha256(repr(facts).encode())
    for array in [*weights, *(statistics.parts if statistics else ())]:
        digest.update(array.tobytes())
    return digest.digest()[:DIGEST]
