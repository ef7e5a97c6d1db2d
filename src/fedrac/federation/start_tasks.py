"""The tasks of a start from the controller or its logs, all of which come before round 1."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedrac.config import Config
from fedrac.core.moments import Moments
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Player, PolicyTask, RolloutTask, is_sound
from fedrac.learners.protocol import Exchange, Steering


@dataclass(frozen=True)
class StartTask(PolicyTask):
    """A task in which the controller drives with some noise, or did so.

    Attributes:
        exploration: For each part of an action, the noise's deviation or a random choice's chance.
    """

    exploration: tuple[float, ...] = field(default=(), kw_only=True)

    def steps_in(self, config: Config) -> int:
        return config.ppo.steps  # a round of SAC is too short to show a controller


@dataclass(frozen=True)
class Demonstrate(StartTask, RolloutTask):
    """Let the controller drive, and report what it did and earned."""

    kind = "demonstrate"
    player = "controller"
    own_metrics = ("mean_value",)

    def fault_in(self, report: Report, config: Config) -> str | None:
        if fault := super().fault_in(report, config):
            return fault
        shape = (len(self.exploration),)
        for moments in (report.actions, report.log_scales):
            has_shape = moments and moments.mean.shape == moments.variance.shape == shape
            if not (moments and has_shape and is_sound(moments, report.steps)):
                return "the moments of its actions are misshapen, or not finite"
        return None


@dataclass(frozen=True)
class ReadLog(Demonstrate):
    """Report on the client's log, as on a demonstration. Without a log, the report is empty."""

    kind = "read"
    takes_steps = False

    def fault_in(self, report: Report, config: Config) -> str | None:
        return super().fault_in(report, config) if report.steps else None

    def most_steps(self, config: Config) -> float:
        return config.logs.steps


@dataclass(frozen=True)
class Trial(StartTask):
    """Let the noisy controller or its imitation drive, until an episode goes worse than usual."""

    kind = "trial"
    own_metrics = ("went_worse", "tried_return", "usual_return", "usual_size", "luck")

    player: Player = "controller"

    def steps_taken(self, report: Report) -> int:
        return report.steps


@dataclass(frozen=True)
class Imitate(StartTask):
    """Take one exchange's step on both networks, towards the controller's demonstration."""

    kind = "imitate"
    player = "controller"
    own_metrics = ("imitation_error",)

    actions: Moments  # standardise the controller's
    steering: Mapping[str, Steering] = field(default_factory=dict)
    exchange: Exchange = field(default_factory=Exchange)

    def required_metrics(self, report: Report, config: Config) -> set[str]:
        return set(self.own_metrics) if self.exchange.last else set()
