"""A client under secure aggregation: it keeps each report, and sends only its part of a sum."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

from cryptography.exceptions import InvalidTag

from fedrac.config import Config
from fedrac.federation.messages import Failure, Outcome, Parcels, Report, Task
from fedrac.federation.privacy.fixed_point import Overflow
from fedrac.federation.privacy.masks import Participant, Refused
from fedrac.federation.privacy.summands import Summands
from fedrac.federation.screening import DIVERGED, fault_in

SUMMED = ("calibrate", "train", "evaluate", "score")
REMEMBERED_SUMS = 100_000
ODD = (
    "some of its readings or rewards lie far from the rest, or from the fleet's scale. If that "
    "goes on, check its sensors and their units."
)


class Masking:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._sums: dict[int, tuple[Participant, bytes]] = {}  # by client, with its number's digest
        self._counted_with: dict[bytes, set[int]] = {}  # by a number's digest

    def __call__(self, task: Task, run: Callable[[Task], Outcome]) -> Outcome:
        """Whatever `task` asks for, nothing that `run` makes of it leaves in the clear."""
        if task.kind in ("describe", "probe"):  # a real site is never sent either
            return run(task)
        if task.kind == "sum":
            try:
                return task.answer(parcels=self._answer(task))
            except Refused as refusal:
                return Failure(task.client, f"it refuses, as {refusal}")
            except (InvalidTag, KeyError, ValueError):
                return Failure(task.client, "it was sent keys or shares that are not sound")
        self._sums.pop(task.client, None)
        if task.kind not in SUMMED or task.player != "policy":
            return Failure(task.client, f"under secure aggregation it takes no task to {task.kind}")
        outcome = run(task)
        return outcome if isinstance(outcome, Failure) else self._advertise(task, outcome)

    def _advertise(self, task: Task, report: Report) -> Outcome:
        """The coordinator cannot screen `report`, so that is done here."""
        ppo = self.config.ppo
        if fault := fault_in(replace(task, step=None), report, ppo.steps, ppo.plays):
            return Failure(task.client, fault)
        try:
            number = Summands(task).of(report)
        except Overflow as error:
            return Failure(task.client, f"{DIVERGED}: {error}")
        participant = Participant(task.client, number)
        digest = hashlib.sha256(f"{task.client} {task.round}".encode() + number).digest()
        self._sums[task.client] = participant, digest
        warnings = report.warnings + (ODD,) * bool(report.oddities)
        keys = task.answer(parcels={task.client: participant.advert}, warnings=warnings)
        if self.config.site.folder:  # for the site's own file. Only the parcels are sent on
            return replace(keys, steps=report.steps, metrics=report.metrics)
        return keys

    def _answer(self, task: Task) -> Parcels:
        if task.client not in self._sums:
            raise Refused("it has lost its keys")
        participant, digest = self._sums[task.client]
        if task.step == "share":
            return participant.share(task.parcels)
        if task.step == "mask":
            return participant.mask(task.parcels)
        del self._sums[task.client]
        if self._counted_with.setdefault(digest, set(task.parcels)) != task.parcels.keys():
            raise Refused("the same update was summed before, with other sites")
        if len(self._counted_with) > REMEMBERED_SUMS:
            del self._counted_with[next(iter(self._counted_with))]
        return participant.unmask(task.parcels)
