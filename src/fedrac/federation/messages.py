"""All that passes between the coordinator and a client. A backend turns tasks into outcomes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.copying import changed
from fedrac.core.errors import BadInput, nearest
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.learners.protocol import Steering, Turn
from fedrac.rollouts.trajectory import Rollout

Kind = Literal[
    "describe",
    "calibrate",
    "probe",
    "demonstrate",
    "imitate",
    "collect",
    "train",
    "diagnose",
    "evaluate",
    "score",
    "sum",
]
Ending = Literal["terminated", "truncated", "cut"]  # by its own rules, at its time limit, by fedrac
Player = Literal["policy", "controller", "untrained", "random"]
Step = Literal["advertise", "mask"]  # of secure aggregation
Payloads = dict[int, bytes]  # its keys or masked numbers, by the client that each is from

NETWORKS = ("actor", "critic")
MAX_ANOMALIES = 100
LOCAL_SETTINGS = (
    *("steps", "epochs", "critic_epochs", "batch_size"),
    *("learning_rate", "critic_learning_rate"),
)


@dataclass(frozen=True)
class Task:
    kind: Kind
    round: int  # the round in progress, from 1; to evaluate, the number of rounds done
    client: int
    spaces: Spaces | None = None  # the federation's; None only to describe
    weights: Arrays = field(default_factory=dict)
    statistics: Statistics | None = None
    steering: dict[str, Steering] = field(default_factory=dict)  # for each network to fit
    beta: float = 1.0
    peers: tuple[int, ...] = ()  # the round's other clients, to diagnose against
    pinned: bool = False  # run it where this client last trained, if that worker lives
    keep_alive: bool = False  # as population.keep_alive, where the probe has found it needed
    last: bool = True  # of its round's exchanges
    turn: Turn = Turn()  # noqa: RUF009  # among the exchanges that fit these networks
    anchor: Arrays = field(
        default_factory=dict
    )  # the first turn's weights, if the client lost them
    settings: dict[str, float] = field(default_factory=dict)  # this client's own, of LOCAL_SETTINGS
    quorum: int = 0  # how many sound reports its exchange needs
    rollout: Rollout | None = None  # others' steps, for the pooled learner
    player: Player = "policy"  # to score: an evaluation that a client may decline
    fresh: bool = False  # to score on the second set of episodes
    exploration: tuple[float, ...] = ()  # to demonstrate or imitate: for each part of an action
    actions: Moments | None = None  # to imitate: what standardises the controller's
    context: dict[str, Any] = field(default_factory=dict)  # the client's own: it is never sent
    step: Step | None = None  # the first rides on the work, and the second is of the kind "sum"
    parcels: Payloads = field(default_factory=dict)
    answer_bytes: int = 0  # the size of a masked number
    generation: int = 0  # of the group whose keys are in `parcels`

    @property
    def wants_moments(self) -> bool:
        """Among many turns the first brings them too, so that an odd client is left out early."""
        return self.last or (self.turn.number == 0 and not self.turn.last)

    def without_anchor(self) -> "Task":
        return changed(self, anchor={}) if self.anchor else self

    def answer(self, **contents: Any) -> "Report":
        return Report(self.kind, self.round, self.client, **contents)


class Anomaly(NamedTuple):
    kind: Literal["glitch", "far", "tiny", "rewards"]
    reading: int = 0  # its place in the flat observation


@dataclass(frozen=True)
class Report:
    kind: Kind
    round: int
    client: int
    steps: int = 0
    weights: Arrays = field(default_factory=dict)
    statistics: Statistics | None = None  # of this task's samples only
    metrics: dict[str, float] = field(default_factory=dict)
    returns: tuple[float, ...] = ()  # of each evaluation episode; a released site sends none
    endings: tuple[Ending, ...] = ()  # of each of those episodes
    lengths: tuple[int, ...] = ()  # of each, in steps; 0 where a return is worked out, not played
    spaces: Spaces | None = None  # only to describe
    actions: Moments | None = None  # only to demonstrate: of the controller's, as outputs
    rollout: Rollout | None = None  # only to collect, which no real site does
    warnings: tuple[str, ...] = ()  # for the user; a site logs its own, and sends none
    anomalies: tuple[Anomaly, ...] = ()  # what the client found strange in its own samples
    reminded: bool = False  # its task had to be sent again, with the anchor
    parcels: Payloads = field(default_factory=dict)
    summed: tuple[int, ...] = ()  # the clients that it stands for, if it is made of masked sums
    kept_alive: bool = False  # the worker holds its environment open, so its rounds must go there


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
Backend = Callable[[Sequence[Task]], Sequence[Outcome]]  # outcomes may come in any order


def payload_bytes(message: Task | Report) -> int:
    """The size of the arrays in a message."""
    arrays = list(message.weights.values())
    if isinstance(message, Task):
        arrays += message.anchor.values()
        arrays += [s.correction for s in message.steering.values() if s.correction is not None]
    moments = message.statistics.nbytes if message.statistics else 0
    return moments + sum(a.nbytes for a in arrays) + sum(map(len, message.parcels.values()))


def with_local_settings(config: Config, settings: Mapping[str, float]) -> Config:
    """The run's settings, as they are for a client whose task gives it its own."""
    if not settings:
        return config
    if unknown := [name for name in settings if name not in LOCAL_SETTINGS]:
        hint = nearest(unknown[0], LOCAL_SETTINGS)
        raise BadInput(f"'{unknown[0]}' cannot differ between clients. {hint}")
    ppo = dict(config.ppo) | {"critic_learning_rate": config.ppo.rate("critic", 1)} | dict(settings)
    return config.model_copy(update={"ppo": Config(ppo=ppo).ppo})
