"""What comes back from a client for a task: a report, or a failure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.rollouts.trajectory import Rollout

Ending = Literal["terminated", "truncated", "cut"]  # by its own rules, at its time limit, by fedrac
Payloads = dict[int, bytes]  # secure aggregation's keys or masked numbers, by their client
Packed = dict[str, bytes]  # networks or their changes, as compression/ writes them

MAX_ANOMALIES = 100
LARGEST_WEIGHT = 1e12  # far past any that learns, and far short of an overflow


class Anomaly(NamedTuple):
    """Something strange that a client found in its own samples."""

    kind: Literal["glitch", "far", "tiny", "rewards"]
    reading: int = 0  # its place in the flat observation


@dataclass(frozen=True)
class Report:
    """A client's answer to a task. Each kind of task fills in only some of the fields."""

    kind: str  # the task's, and so are the round and the client
    round: int
    client: int
    steps: int = 0
    changes: Arrays = field(default_factory=dict)  # each fitted network, less the one it was sent
    statistics: Statistics | None = None  # of this task's samples only
    metrics: dict[str, float] = field(default_factory=dict)
    returns: tuple[float, ...] = ()  # of each evaluation episode
    endings: tuple[Ending, ...] = ()  # of each of those episodes
    lengths: tuple[int, ...] = ()  # of each, in steps; 0 where a return is worked out, not played
    tallies: dict[str, tuple[float, ...]] = field(default_factory=dict)  # of each, by name
    rival: "Report | None" = None  # the controller's episodes, if they were interleaved with those
    same_starts: bool = False  # the seed was seen to give the two the same starts
    own_shield: bool = False  # they ran under a real site's own bound or guard
    trial_steps: int = 0  # taken beside the task's own, to check the environment
    spaces: Spaces | None = None  # only to describe
    actions: Moments | None = None  # only to demonstrate: of the controller's, as outputs
    log_scales: Moments | None = None  # likewise: see imitation/client.py
    rollout: Rollout | None = None  # only to collect, which no real site does
    warnings: tuple[str, ...] = ()  # for the user; a site logs its own, and sends none
    anomalies: tuple[Anomaly, ...] = ()
    reminded: bool = False  # its task had to be sent again, with the round's first weights
    packed: Packed = field(default_factory=dict)  # the changes as they travel, if compressed
    payloads: Payloads = field(default_factory=dict)
    summed: tuple[int, ...] = ()  # the clients that it stands for, if it is made of masked sums
    kept_alive: bool = False  # the worker holds its environment open, so its rounds must go there
    client_state: Arrays = field(default_factory=dict)  # see store/client_states.py

    @property
    def nbytes(self) -> int:
        """Return the size of the arrays in the report."""
        changes = bytes_sent(self.changes, self.packed)
        moments = self.statistics.nbytes if self.statistics else 0
        return changes + moments + sum(map(len, self.payloads.values()))


class FailureCode(StrEnum):
    """The kinds of failure that the coordinator treats differently."""

    ERROR = auto()  # any other kind
    BAD_INPUT = auto()  # no retry and no later round can mend it
    MISFIT = auto()  # the environment does not follow Gymnasium's interface
    DIVERGED = auto()  # the weights or the metrics are no longer finite
    FORGOT = auto()  # the client lost what an earlier exchange left, and needs its task in full
    EXCUSED = auto()  # the client did report, so it counts towards the quorum
    REVOKED = auto()  # the client has left the fleet, so the quorum is a share of the others


@dataclass(frozen=True)
class Failure:
    """A client's task that brought no usable report.

    Attributes:
        client: The client's number.
        cause: What happened, in words for the user. No code reads it.
        detail: The traceback through the user's own code, if there is one.
        code: The kind of failure.
        absent: Whether the site gave no answer at all, which is no fault of the policy.
    """

    client: int
    cause: str
    detail: str = ""
    code: FailureCode = FailureCode.ERROR
    absent: bool = False

    @classmethod
    def forgot(cls, client: int) -> "Failure":
        """Return the failure of a client that has lost its round's work, as after a restart."""
        return cls(client, "it no longer holds the round's rollout", code=FailureCode.FORGOT)


Outcome = Report | Failure


def bytes_sent(arrays: Arrays, packed: Packed) -> int:
    """Return the size of `arrays` as they travel, where some may be `packed`."""
    return sum(len(packed[name]) if name in packed else x.nbytes for name, x in arrays.items())


def sign_of_divergence(changes: Arrays, metrics: Mapping[str, float]) -> str | None:
    """Return what shows that a client's training has diverged, in words, or None."""
    for name, change in changes.items():
        if not np.abs(change).max(initial=0) < LARGEST_WEIGHT:
            return f"its {name}'s weights are not finite, or past {LARGEST_WEIGHT:g}"
    for name, value in metrics.items():
        if not math.isfinite(value):
            return f"its {name} is not finite"
    return None
