"""A run's settings. Each one's docstring is its entry in the manual's reference."""

import tomllib
from contextlib import suppress
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedrac.config.base import (
    Amount,
    Class,
    Common,
    Count,
    Kept,
    PathText,
    Period,
    Positive,
    Section,
    Seed,
    Shared,
    explained,
    off_default,
    plain,
)
from fedrac.config.conflicts import conflicts_in
from fedrac.config.federation import LEARNERS, STRATEGY_LOSSES, Federation
from fedrac.config.layers import Table, overlay
from fedrac.config.logs import Logs
from fedrac.config.population import Population
from fedrac.config.ppo import PPO
from fedrac.config.privacy import Privacy, yielding_to_privacy
from fedrac.config.sac import SAC
from fedrac.config.safety import Safety
from fedrac.presets import preset_text

Seconds = Annotated[float, Field(gt=0, le=1e7)]


FORMAT_VERSION = 1
MAX_EPISODES = 10_000
MAX_MEMORY = 1024
STEPS_IN_AN_EXCHANGE = 10  # with fewer gradient steps, clients have not yet drifted apart
MOST_EXCHANGES = 8

Reference = Literal["controller", "untrained", "random"]
STOPS = ("evaluation.target", "evaluation.patience", "evaluation.max_minutes")


class Sites(Section):
    """How long a coordinator waits for real sites."""

    deadline: Seconds = 600.0
    """Seconds for an exchange's reports, or for a lost site's return. Steps extend it."""
    wait: Seconds = 86_400.0
    """Seconds for every site to join. After that, a quorum is enough."""
    start_is_open: Kept[bool] = False  # it is "controller" if all the sites turn out to name one


class Site(Section):
    """A site's own choices, from the flags of `fedrac join`. They never travel."""

    folder: Kept[PathText] = None  # with it, the environment is treated as a machine
    max_noise: Positive | None = None
    """[A cap on exploration](sites.md#a-site-that-is-a-machine)."""
    max_correction: Positive | None = None
    """[A bound](safety.md#at-sites) on how far an action may lie from the controller's."""
    allow_random: bool = False
    """Take part in a run that starts at random, though this site has a controller."""
    context: dict[str, Any] | None = None
    """The context's values that are not the environment's arguments."""


class NetworkSettings(Section):
    """The architecture of the actor and the critic."""

    memory: Common[Shared[Annotated[int, Field(ge=0, le=MAX_MEMORY)]]] = 0
    """The size of [a recurrent state](networks.md#memory), such as 64. 0 is none."""
    images: Shared[bool] = True
    """Give [images](networks.md#images) convolutions. False takes each pixel as a reading."""
    module: Class = None
    """[Your own network](extending.md#a-network)."""

    @model_validator(mode="after")
    def _is_one_network(self) -> Self:
        if self.memory and self.module:
            raise ValueError("memory is the built-in network's. A module keeps its own, or none.")
        return self


class Evaluation(Section):
    """An evaluation plays every client, from the same starts each time. Nothing is learned."""

    every: Common[Shared[Period]] = 10
    """Rounds between evaluations, with one more at the end. 0 turns them all off."""
    episodes: Common[Shared[Annotated[int, Field(ge=1, le=MAX_EPISODES)]]] = 3
    """Episodes for each client."""
    target: Common[float | None] = None
    """Stop once an evaluation's mean return reaches this."""
    max_minutes: Common[Positive | None] = None
    """Stop after the round in which this time runs out. A resume has as long again."""
    patience: Common[Count | None] = None
    """Stop after this many evaluations in a row that do not beat the best."""
    max_steps: Shared[Count] = 10_000
    """An episode is cut off here, so that an endless one ends."""
    sample: Shared[bool] = False
    """Sample actions, instead of taking the mean or the likeliest."""
    seed: Shared[Seed | None] = None
    """Decides the episodes, in place of the run's seed."""
    same_episodes: Shared[bool] = False
    """Give every client the same episodes' seeds, so that luck cannot set them apart."""
    references: list[Reference] = Field(default=["controller", "untrained", "random"])
    """What the policy is [compared with](controllers.md#the-verdict)."""

    @model_validator(mode="after")
    def _stops_have_evaluations(self) -> Self:
        if not self.every and (used := off_default(self, ["patience", "target"])):
            raise ValueError(f"{min(used)} needs evaluations, and every = 0 turns them off.")
        return self


class Analysis(Section):
    """[The learner of the paper's proofs](method.md#the-analysed-learner)."""

    learner: Shared[Literal["ppo", "analysed"]] = "ppo"
    """`"analysed"` turns this table on. It takes `Box` or `Discrete` actions."""
    actor: Shared[Literal["two-layer", "log-linear", "table"]] = "two-layer"
    """A table takes the exact update, and needs `Discrete` observations."""
    critic: Shared[Literal["two-layer", "table", "exact"]] = "two-layer"
    """A table holds the samples' means. An exact critic needs a tabular problem."""
    width: Shared[Annotated[int, Field(ge=1, le=16_384)]] = 128
    """The paper's m."""
    radius: Shared[Positive] = 100.0
    """Of the ball that each fitted network is projected on."""
    schedule: Shared[Literal["practical", "paper"]] = "practical"
    """βₜ = β and τₜ = β/t, or section 4.3's βₜ = β√T and τₜ = βT²/t."""
    beta: Shared[Annotated[float, Field(ge=1e-6, le=1e6)]] = 1.0
    """The schedule's β."""
    horizon: Shared[Count | None] = None
    """The schedule's T. It is `federation.rounds` at first, and a longer resume keeps it."""
    narrowing: Shared[Amount] = 0.05
    """A Gaussian's σₜ is `ppo.initial_std` / √(1 + narrowing · t)."""
    critic_noise: Shared[Amount] = 0.0
    """The deviation of noise that is added to each weight of a client's fitted critic."""


class Diagnostics(Section):
    """[The paper's κ and Ω](method.md#diagnostics)."""

    every: Shared[Period] = 0
    """Rounds between measurements. 0 is never."""

    def due(self, round_number: int) -> bool:
        return bool(self.every) and round_number % self.every == 0


def over_preset(preset: Table, *layers: Table) -> Table:
    """Lay `layers` over a preset, whose own selection and exchanges give way where they must."""
    if any(_table_in(layer, "federation").get("learner") == "sac" for layer in layers):
        preset = {name: value for name, value in preset.items() if name != "ppo"}
    merged = reduce(overlay, layers, yielding_to_privacy(preset, *layers))
    with suppress(KeyError, TypeError, ValidationError):  # the Config names any fault
        if not any("exchanges" in layer.get("federation", {}) for layer in layers):
            most = min(preset["federation"]["exchanges"], PPO(**merged["ppo"]).most_exchanges)
            if merged["federation"].get("local_rollouts", 1) > 1:
                most = 1
            merged["federation"] = merged["federation"] | {"exchanges": most}
    return merged


def _table_in(layer: Table, name: str) -> Table:
    table = layer.get(name)
    return table if isinstance(table, dict) else {}  # the Config names any other


def _plain_unless_ppo(table: Table) -> Table:
    """Return `table`, in which any learner but PPO takes the plain defaults of [ppo]."""
    with suppress(AttributeError, TypeError):  # the Config names any fault
        sections = (table.get(name, {}) for name in ("federation", "analysis"))
        if any(section.get("learner", "ppo") != "ppo" for section in sections):
            return table | {"ppo": {"adaptive": False} | table.get("ppo", {})}
    return table


def _with_implied_start(table: Table) -> Table:
    """Return `table`, in which logs or a bounded correction imply the start, unless it has one."""
    logs = _table_in(table, "logs")
    if logs.get("path") or logs.get("action"):
        start = "logs"
    elif _table_in(table, "safety").get("max_correction"):
        start = "controller"
    else:
        return table
    if not isinstance(federation := table.get("federation", {}), dict):
        return table  # the Config names that fault
    return table | {"federation": {"start": start} | federation}


class Config(Section):
    """A run's settings. Sections are dicts, as in a file: `Config(preset="hoppers", ppo={…})`."""

    format_version: Kept[int] = FORMAT_VERSION
    preset: Common[str | None] = None
    """Begin with a preset's settings. `fedrac presets` lists them."""
    seed: Common[Shared[Seed]] = 0
    """Decides the first weights, who trains when, all noise and the episodes."""
    start_from: PathText = None
    """A run's folder, whose best networks and statistics this run begins with."""
    import_path: PathText = None
    """Where your modules are, if not beside the file, in the working directory or installed."""
    population: Population = Population()
    federation: Federation = Federation()
    ppo: PPO = PPO()
    sac: SAC = SAC()
    logs: Logs = Logs()
    safety: Safety = Safety()
    network: NetworkSettings = NetworkSettings()
    evaluation: Evaluation = Evaluation()
    analysis: Analysis = Analysis()
    diagnostics: Diagnostics = Diagnostics()
    privacy: Privacy = Privacy()
    sites: Sites = Sites()
    site: Site = Site()
    derived: dict[str, Any] = Field(default_factory=dict, exclude=True)  # see config/derived.py

    def __init__(self, /, **settings: Any) -> None:
        preset = settings.get("preset")
        below = {} if preset is None else tomllib.loads(preset_text(preset))
        try:
            table = over_preset(below, plain(settings))
            super().__init__(**_with_implied_start(_plain_unless_ppo(table)))
        except ValidationError as error:
            raise explained(error, Config) from None

    @property
    def starts_from(self) -> str:
        """Return where the first networks come from: "run", or as federation.start says."""
        return "run" if self.start_from else self.federation.start

    @property
    def imitates(self) -> bool:
        """Return whether the run begins at a controller: as it drives, or as its logs show it."""
        return self.starts_from in ("controller", "logs")

    @property
    def exchanges(self) -> int:
        """Return the exchanges in a round. Left out, there are several only where they pay.

        Under differential privacy, each would take a share of the budget.
        """
        if self.federation.exchanges:
            return self.federation.exchanges
        if self.federation.mode != "federated" or self.federation.local_rollouts > 1:
            return 1
        if not self.ppo.adaptive or self.privacy.epsilon:
            return 1
        return max(1, min(MOST_EXCHANGES, self.ppo.most_exchanges // STEPS_IN_AN_EXCHANGE))

    @property
    def selection(self) -> str:
        """Return how clients are drawn. Left out, it favours low returns where those are telling.

        Beside a controller, a low return more often means bad luck or a large plant.
        """
        federation = self.federation
        sees_returns = federation.mode == "federated" and not self.privacy.name
        favours_low = self.ppo.adaptive and sees_returns and federation.start == "random"
        return federation.selection or ("lowest-returns" if favours_low else "uniform")

    @property
    def is_coordinated(self) -> bool:
        """Return whether the fleet has one KL penalty, as it needs with several exchanges."""
        asked = self.federation.coordinated
        return self.exchanges > 1 if asked is None else asked

    @property
    def loss(self) -> Any:
        """Return what names the clients' loss: the user's, the strategy's, or None for PPO's."""
        return self.ppo.loss or STRATEGY_LOSSES.get(self.federation.strategy)

    @property
    def references(self) -> list[Reference]:
        """Return those of evaluation.references that this run can score."""
        if self.privacy.secure_aggregation:  # each client then judges for itself
            return []
        has = {"controller": self.compares_with_controller}
        return [name for name in self.evaluation.references if has.get(name, True)]

    @property
    def compares_with_controller(self) -> bool:
        """Return whether there is a controller here, and the policy is to be compared with it."""
        return bool(self.population.controller) and "controller" in self.evaluation.references

    @property
    def bound(self) -> float | None:
        """Return how far an action may lie from the controller's: by the run, and by any site."""
        return min(
            filter(None, [self.safety.max_correction, self.site.max_correction]), default=None
        )

    @property
    def is_shielded(self) -> bool:
        """Return whether the controller runs beside the policy, for a bound or a guard."""
        return bool(self.bound or self.safety.guard)

    @property
    def needs_controller(self) -> bool:
        """Return whether the safety settings rest on a controller."""
        return self.is_shielded or self.safety.follows_controller

    @property
    def most_std(self) -> float | None:
        """Return a site's cap on noise in the actor's units, where a whole correction is 1."""
        return self.site.max_noise and self.site.max_noise / (self.safety.max_correction or 1)

    @property
    def is_confidential(self) -> bool:
        """Return whether only the run's owner may read the clients' data, as at real sites."""
        return bool(self.privacy.name or self.site.folder or self.population.env is None)

    @property
    def has_own_learner(self) -> bool:
        """Return whether `federation.learner` names the user's own class."""
        return self.federation.learner not in LEARNERS

    @property
    def uses_ppo(self) -> bool:
        """Return whether the learner is the built-in PPO."""
        return self.analysis.learner == self.federation.learner == "ppo"

    @property
    def uses_sac(self) -> bool:
        """Return whether the learner is the soft actor-critic."""
        return bool(self.federation.learner == "sac")

    def steps_in(self, round_number: int) -> int:
        """Return how many steps a client's rollout has in a round, without any twins."""
        return self.sac.steps_in(round_number) if self.uses_sac else self.ppo.steps

    @property
    def encodes_images(self) -> bool:
        """Return whether images get convolutions. A user's code takes pixels as readings."""
        return self.network.images and self.uses_ppo and not self.network.module

    @property
    def uses_masks(self) -> bool:
        """Return whether action masks count. The analysed learner's theory has none."""
        return self.population.action_masks and self.analysis.learner == "ppo"

    @model_validator(mode="after")
    def _settings_work_together(self) -> Self:
        if conflict := next(conflicts_in(self), None):
            raise ValueError(conflict)
        return self
