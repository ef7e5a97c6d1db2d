"""All that the coordinator can ask of a client. A backend turns tasks into outcomes."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.copying import changed
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.outcomes import Outcome, Packed, Payloads, Report, bytes_sent
from fedrac.learners.protocol import Exchange, Steering
from fedrac.learners.registry import learner_class
from fedrac.rollouts.trajectory import LONGEST_EPISODE, Rollout

Player = Literal["policy", "controller", "untrained", "random"]
Step = Literal["advertise", "mask"]  # of secure aggregation

MOST_LOSS_VALUES = 100_000  # that a strategy sends to one client's loss
LARGEST_MOMENT = 1e35  # within float32, in which moments are used

SomeTask = TypeVar("SomeTask", bound="Task")


class _Usual:
    """What holds of a whole kind of task, unless it has a field of the same name."""

    kind: ClassVar[str]  # its name in reports, logs and files
    player: Player = "policy"  # who acts in the environment
    own_metrics: tuple[str, ...] = ()  # that only this kind of task reports
    steering: Mapping[str, Steering] = MappingProxyType({})  # for each network that it fits
    exchange: Exchange = Exchange()  # its place among the exchanges that fit those networks
    averaged_once: tuple[str, ...] = ()  # those of them that wait for the last of the exchanges
    ends_round: bool = True  # as `exchange.last`, but not for a first stage or a pooled learner
    settings: Mapping[str, float] = MappingProxyType({})  # the client's own, as in config/local.py


@dataclass(frozen=True)
class Task(_Usual):
    """A piece of work for one client. Each kind is a subclass, which checks its own reports.

    Attributes:
        round: The round in progress, from 1. For a task that learns nothing, the rounds done.
        client: The client's number.
        pinned: Whether to run it where the client last trained, if that worker lives.
        quorum: How many sound reports its exchange needs.
        step: Under secure aggregation, "advertise" for the work itself, and "mask" for its sum.
    """

    round: int
    client: int
    pinned: bool = field(default=False, kw_only=True)
    quorum: int = field(default=0, kw_only=True)
    step: Step | None = field(default=None, kw_only=True)

    @property
    def occasion(self) -> str:
        """Return the words for what a client is left out of, if this task fails."""
        return "the start"

    @property
    def networks(self) -> list[str]:
        """Return the names of the networks whose changes the client is to report."""
        return networks_due(self.steering, self.averaged_once, self.exchange)

    def exchange_for(self, network: str) -> Exchange:
        """Return the share of a network's gradient steps that its change comes from."""
        return Exchange() if network in self.averaged_once else self.exchange

    @property
    def nbytes(self) -> int:
        """Return the size of the arrays in the task."""
        return 0

    def steps_taken(self, report: Report) -> int:
        """Return how many new steps the client's environment took for this task."""
        return sum(report.lengths) + (sum(report.rival.lengths) if report.rival else 0)

    def answer(self, **contents: Any) -> Report:
        """Return a report on this task, with these `contents`."""
        return Report(self.kind, self.round, self.client, **contents)

    def fault_in(self, report: Report, config: Config) -> str | None:
        """Return what is wrong with `report` as an answer to this task, or None."""
        return None

    def as_kind(self, kind: type[SomeTask], **changes: Any) -> SomeTask:
        """Return a task of another `kind`, with the fields that the two share and `changes`."""
        names = {each.name for each in fields(kind)}
        shared = {name: value for name, value in vars(self).items() if name in names}
        return kind(**shared | changes)

    def as_first_sent(self) -> Self:
        """Return the task as it is first sent, which leaves out what the client should have."""
        return self

    def in_full(self) -> Self:
        """Return the task as it is sent again, to a client that has lost what it should have."""
        return self


@dataclass(frozen=True)
class Describe(Task):
    """Report the environment's spaces."""

    kind = "describe"

    def fault_in(self, report: Report, config: Config) -> str | None:
        return None if report.spaces else "its report has no spaces"


@dataclass(frozen=True)
class Sum(Task):
    """Mask the report that the last task kept back, so that only its group's sum can be read."""

    kind = "sum"

    payloads: Payloads  # the public keys of the group's members
    generation: int = 0  # of that group
    answer_bytes: int = 0  # the size of a masked number
    pinned: bool = field(default=True, kw_only=True)
    step: Step | None = field(default="mask", kw_only=True)

    @property
    def occasion(self) -> str:
        return f"round {self.round}'s masked sum"

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.payloads.values()))


@dataclass(frozen=True)
class PolicyTask(Task):
    """A task that brings a policy: the federation's spaces, networks and statistics."""

    spaces: Spaces
    weights: Arrays
    statistics: Statistics
    context: dict[str, Any] = field(default_factory=dict, kw_only=True)  # the client adds its own
    state_version: int = field(default=0, kw_only=True)  # how many of its rounds have counted
    packed: Packed = field(default_factory=dict, kw_only=True)  # its weights as they travel

    @property
    def nbytes(self) -> int:
        return self.statistics.nbytes + bytes_sent(self.weights, self.packed)

    @property
    def lacks_weights(self) -> bool:
        """Return True at a site that could not unpack them."""
        return not self.packed.keys() <= self.weights.keys()

    def in_full(self) -> Self:
        return changed(self, packed={}) if self.packed else self

    def fault_in(self, report: Report, config: Config) -> str | None:
        expected = {name: self.weights[name] for name in self.networks}
        if _shapes(report.changes) != _shapes(expected):
            return "its weights have the wrong shape"
        if not np.isfinite(report.returns).all():
            return "its returns are not finite"
        if missing := self.required_metrics(report, config) - report.metrics.keys():
            return f"its report has no {min(missing)}"
        return None

    def required_metrics(self, report: Report, config: Config) -> set[str]:
        """Return the names of the metrics without which the coordinator cannot use `report`."""
        return set(self.own_metrics)

    def steps_in(self, config: Config) -> int:
        """Return the length of any rollout that it takes, without twins."""
        return config.steps_in(self.round)


@dataclass(frozen=True)
class Probe(PolicyTask):
    """Try the environment for mistakes, before round 1."""

    kind = "probe"

    only_repeats: bool = False  # find out no more than whether its episodes repeat


@dataclass(frozen=True)
class EpisodesTask(PolicyTask):
    """A task that plays whole episodes, and learns nothing."""

    own_metrics = ("breaks_limits", "deploys")  # a client's own judgement, for a masked sum

    interleaved: bool = field(default=False, kw_only=True)  # any controller plays by turns

    def fault_in(self, report: Report, config: Config) -> str | None:
        if rival := report.rival:
            is_whole = len(rival.returns) == len(report.returns) > 0
            if not (self.interleaved and is_whole and np.isfinite(rival.returns).all()):
                return "its controller's returns are not finite, or were not asked for"
        for played in filter(None, [report, report.rival]):
            if not all(np.isfinite(counts).all() for counts in played.tallies.values()):
                return "its tallies are not finite"
        return super().fault_in(report, config)


@dataclass(frozen=True)
class Evaluate(EpisodesTask):
    """Play the evaluation's episodes with the policy."""

    kind = "evaluate"

    @property
    def occasion(self) -> str:
        return "the evaluation"

    def required_metrics(self, report: Report, config: Config) -> set[str]:
        return {"return"}


@dataclass(frozen=True)
class Score(EpisodesTask):
    """Play evaluation episodes with any player. A client may decline, with an empty report."""

    kind = "score"

    player: Player = "policy"
    fresh: bool = False  # whether to play the second set of episodes

    @property
    def occasion(self) -> str:
        return f"the scoring of '{self.player}'"

    def required_metrics(self, report: Report, config: Config) -> set[str]:
        return {"return"} if report.returns else set()


@dataclass(frozen=True)
class RolloutTask(PolicyTask):
    """A task that takes a rollout's steps, and reports their number and their moments."""

    settings: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    hyperparameters: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # a learner's
    keep_alive: bool = field(default=False, kw_only=True)  # the probe found that it must
    rollout_number: int = field(default=0, kw_only=True)  # the client counts its local rollouts
    client_state: Arrays = field(default_factory=dict, kw_only=True)  # see store/client_states.py

    @property
    def wants_moments(self) -> bool:
        """Return whether the report must hold the moments of its steps."""
        return True

    def fault_in(self, report: Report, config: Config) -> str | None:
        if fault := super().fault_in(report, config):
            return fault
        if not 0 < report.steps <= self.most_steps(config):
            return f"its report counts {report.steps} steps"
        return self._fault_in_moments(report) if self.wants_moments else None

    def steps_taken(self, report: Report) -> int:
        return report.steps if self.takes_steps else 0

    @property
    def takes_steps(self) -> bool:
        """Return False if the steps are old ones, or are counted with a later task."""
        return self.ends_round

    def most_steps(self, config: Config) -> float:
        """Return the largest number of steps that a report may count."""
        steps = self.settings.get("steps", self.steps_in(config))
        may_finish = learner_class(config).carries_episodes_on
        return config.ppo.plays * steps + (LONGEST_EPISODE if may_finish else 0)

    def _fault_in_moments(self, report: Report) -> str | None:
        received = report.statistics
        expected = [part.shape for part in self.statistics.parts]
        if not received or [part.shape for part in received.parts] != expected:
            return "its statistics have the wrong shape"
        if not all(is_sound(each, report.steps) for each in vars(received).values()):
            return "its statistics are not finite, or are not those of its steps"
        return None


@dataclass(frozen=True)
class Calibrate(RolloutTask):
    """Run the first policy, only to measure the moments."""

    kind = "calibrate"


@dataclass(frozen=True)
class Collect(RolloutTask):
    """Hand the steps themselves over to the pooled learner. No real site does."""

    kind = "collect"

    @property
    def occasion(self) -> str:
        return f"round {self.round}"


@dataclass(frozen=True)
class Train(RolloutTask):
    """Collect each local rollout, and take one exchange's steps on the `networks`."""

    kind = "train"

    steering: Mapping[str, Steering] = field(default_factory=dict)
    exchange: Exchange = _Usual.exchange
    averaged_once: tuple[str, ...] = ()
    ends_round: bool = True
    round_start_weights: Arrays = field(default_factory=dict)  # only if the client lost them
    rollout: Rollout | None = None  # all clients' steps, for the pooled learner
    from_strategy: Arrays = field(default_factory=dict)  # for the loss
    private_parts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by network

    @property
    def occasion(self) -> str:
        return f"round {self.round}"

    @property
    def nbytes(self) -> int:
        corrections = [each.correction for each in self.steering.values()]
        arrays = [*self.round_start_weights.values(), *corrections, *self.from_strategy.values()]
        return super().nbytes + sum(array.nbytes for array in arrays if array is not None)

    @property
    def place_in_round(self) -> tuple[bool, int]:
        """Return what sorts a client's tasks of one round by time, in one stage or in two."""
        return "actor" in self.steering, self.exchange.number

    @property
    def wants_moments(self) -> bool:
        """Return True in the last exchange, and in the first, to leave an odd client out early."""
        return self.ends_round or (self.exchange.number == 0 and self.rollout is None)

    def required_metrics(self, report: Report, config: Config) -> set[str]:
        ends_the_actors_fit = "actor" in self.networks and self.exchange.last
        return set(learner_class(config).required_metrics) if ends_the_actors_fit else set()

    def most_steps(self, config: Config) -> float:
        if self.rollout:
            return len(self.rollout.steps.rewards)
        return config.federation.local_rollouts * super().most_steps(config)

    def as_first_sent(self) -> Self:
        return changed(self, round_start_weights={}) if self.round_start_weights else self


@dataclass(frozen=True)
class Diagnose(RolloutTask):
    """Measure the round's networks on the client's own rollout, and report only numbers."""

    kind = "diagnose"
    takes_steps = False

    peers: tuple[int, ...] = ()  # the round's other clients

    @property
    def occasion(self) -> str:
        return "the diagnostics"

    def fault_in(self, report: Report, config: Config) -> str | None:
        """Check only the metrics, as the round's training has reported on the same steps."""
        return PolicyTask.fault_in(self, report, config)


Backend = Callable[[Sequence[Task]], Sequence[Outcome]]  # outcomes may come in any order


def networks_due(
    networks: Iterable[str], averaged_once: Collection[str], exchange: Exchange
) -> list[str]:
    """Return those of the `networks` that are averaged after `exchange`."""
    return [name for name in networks if exchange.last or name not in averaged_once]


def is_sound(moments: Moments, steps: int) -> bool:
    """Return whether `moments` count `steps` samples, and are finite."""
    sizes = np.append(abs(moments.mean), moments.variance)
    return bool(moments.count == steps and ((sizes >= 0) & (sizes < LARGEST_MOMENT)).all())


def _shapes(arrays: Arrays) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}
