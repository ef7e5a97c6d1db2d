"""The settings of a round: who takes part, and what the coordinator makes of their updates."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedrac.config.base import (
    Amount,
    Class,
    Clients,
    Code,
    Common,
    Fraction,
    PathText,
    Period,
    Positive,
    Section,
    Shared,
    names_a_class,
)
from fedrac.core.errors import nearest

LEARNERS = ("ppo", "sac")
STRATEGIES = {
    "fedavg": "fedrac.federation.server.strategies:FedAvg",
    "fedprox": "fedrac.federation.server.strategies:FedProx",
    "scaffold": "fedrac.federation.server.strategies:Scaffold",
    "fedkl": "fedrac.strategies.fedkl:FedKL",
    "fedper": "fedrac.strategies.fedper:FedPer",
    "clustered": "fedrac.strategies.clustered:Clustered",
}
STRATEGY_LOSSES = {"fedkl": "fedrac.strategies.fedkl:GlobalPenalty"}
SERVER_STEP = (
    "federation.server_optimizer",
    "federation.server_learning_rate",
    "federation.server_momentum",
    "federation.server_learning_rate_decay",
)

Exchanges = Annotated[int, Field(ge=1, le=10_000)]


class Federation(Section):
    """Who takes part in a round, and what the coordinator makes of their updates."""

    rounds: Common[Shared[Period]] = 100
    """How many rounds to train for. After a start from logs, 0 takes no step at all."""
    clients_per_round: Common[Shared[Clients | None]] = None
    """6, or all clients if they are fewer. Under SAC it is 32."""
    start: Common[Shared[Literal["random", "controller", "logs"]]] = "random"
    """[Where to begin](controllers.md#starting-from-it). Logs, a correction or sites imply it."""
    order: Shared[Literal["actor-first", "critic-first", "two-stage"]] = "actor-first"
    """Which critic [teaches the actor](method.md#a-round)."""
    learner: Common[Code] = "ppo"
    """Or [`"sac"`](sac.md), which needs far fewer steps, or [your own](extending.md#a-learner)."""
    strategy: Code = "fedavg"
    """[Another built-in one](method.md#strategies), or [your own](extending.md#a-strategy)."""
    mode: Shared[Literal["federated", "alone", "pooled"]] = "federated"
    """The last two are a study's [references](studies.md#what-is-compared)."""
    statistics: Shared[Literal["shared", "per-client"]] = "shared"
    """Whose moments scale a client's observations and rewards."""
    quorum: Shared[Fraction] = 0.5
    """The share of a round's clients that must report, or the run stops."""
    mu: Shared[Amount] = 0.01
    """FedProx's μ."""
    exchanges: Shared[Exchanges | None] = None
    """[Averagings in a round](unlike-clients.md#exchanges): 8 where they pay, and otherwise 1."""
    local_rollouts: Shared[Annotated[int, Field(ge=1, le=1000)]] = 1
    """[Cycles of collecting and fitting](method.md#local-rollouts) between two averagings."""
    coordinated: Shared[bool | None] = None
    """One β and one scale of advantages for the fleet. It is true with several exchanges."""
    selection: Literal["uniform", "lowest-returns"] | None = None
    """[Who trains](unlike-clients.md#selection). The default learner favours low returns."""
    transform: Class = None
    """[Your own change](extending.md#a-client-transform) to what leaves a client."""
    compression: Shared[Annotated[float, Field(ge=1, le=100)]] = 1.0
    """Send [this many times fewer bytes](sites.md#compression), up and down."""
    codec: Class = None
    """[Your own way](extending.md#a-codec) to compress."""
    staleness: Period = 0
    """Go on without [slow clients](sites.md#slow-sites), whose reports count for so many rounds."""
    schedule_from: PathText = None
    """A run's folder. [Replay it](sites.md#slow-sites), counting each client when that run did."""
    aggregator: Literal["mean", "median", "trimmed-mean"] = "mean"
    """How the clients' values of each weight are combined."""
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    """The share of the clients that `"trimmed-mean"` drops at each end."""
    server_optimizer: Literal["sgd", "adam", "yogi"] = "sgd"
    """Applies the aggregated change. By default the weights become the aggregate."""
    server_learning_rate: Positive | None = None
    """1 for `"sgd"`, and otherwise 0.01."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """0 for `"sgd"`, and otherwise 0.9."""
    server_learning_rate_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Multiplies the server's rate each round."""
    options: dict[str, Any] = Field(default_factory=dict)
    """A table of anything, for your own code."""

    @property
    def compresses(self) -> bool:
        return self.compression > 1 or bool(self.codec)

    @field_validator("strategy")
    @classmethod
    def _is_known(cls, strategy: Any) -> Any:
        if not (names_a_class(strategy) or (isinstance(strategy, str) and strategy in STRATEGIES)):
            raise ValueError(
                f"unknown strategy {strategy!r:.80}. {nearest(strategy, STRATEGIES)} "
                'Your own is "module:Name", or in Python the class itself.'
            )
        return strategy

    @field_validator("learner")
    @classmethod
    def _is_built_in_or_a_class(cls, learner: Any) -> Any:
        if not (learner in LEARNERS or names_a_class(learner)):
            raise ValueError(
                f'unknown learner {learner!r:.80}. Give "ppo", "sac", or your own as '
                '"module:Name". The learner of the paper\'s proofs is '
                'analysis.learner = "analysed".'
            )
        return learner

    @field_validator("options")
    @classmethod
    def _can_be_stored(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(options, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("give finite numbers, text, booleans, lists or tables.") from None
        return options

    @model_validator(mode="after")
    def _references_do_not_federate(self) -> Self:
        if self.mode == "federated":
            return self
        if self.strategy != "fedavg" or self.order == "two-stage":
            raise ValueError(
                f"mode '{self.mode}' averages nothing, so it takes no strategy and no second stage."
            )
        if key := self._first_in_use(FEDERATED_ONLY):
            raise ValueError(f"mode '{self.mode}' averages nothing, so it takes no {key}.")
        if self.mode == "pooled" and self.statistics != "shared":
            raise ValueError("mode 'pooled' has one learner, so its statistics are shared.")
        return self

    @model_validator(mode="after")
    def _an_imitation_has_one_scale(self) -> Self:
        if self.start != "random" and self.statistics != "shared":
            raise ValueError(f"start '{self.start}' fits one policy, so its statistics are shared.")
        return self

    @model_validator(mode="after")
    def _scaffold_needs_the_mean(self) -> Self:
        if self.strategy == "scaffold" and self.aggregator != "mean":
            raise ValueError(
                f"strategy 'scaffold' does not work with aggregator '{self.aggregator}': its "
                "corrections hold the mean of all changes, so an outlier would reach every client."
            )
        return self

    @model_validator(mode="after")
    def _clusters_take_no_server_step(self) -> Self:
        if self.strategy == "clustered" and (key := self._first_in_use(SERVER_STEP)):
            raise ValueError(f"strategy 'clustered' averages its models itself: no {key}.")
        return self

    @model_validator(mode="after")
    def _local_rollouts_are_not_interrupted(self) -> Self:
        interruptions = {
            f"exchanges = {self.exchanges}": (self.exchanges or 1) > 1,
            "order = 'two-stage'": self.order == "two-stage",
            "mode = 'pooled'": self.mode == "pooled",
        }
        for setting, is_set in interruptions.items():
            if is_set and self.local_rollouts > 1:
                raise ValueError(
                    f"local_rollouts leaves a client alone for several rollouts, and {setting} "
                    "calls on the coordinator during each. Choose one."
                )
        return self

    def _first_in_use(self, keys: Iterable[str]) -> str | None:
        """Return the first of these keys of FEDERATED_ONLY whose value has any effect, or None."""
        for key in keys:
            value = getattr(self, key.removeprefix("federation."))
            if value not in (FEDERATED_ONLY[key], _INERT.get(key)):
                return key
        return None


# What `alone` and `pooled` do without, and the values that turn it off.
FEDERATED_ONLY = {
    key: Federation.model_fields[key.removeprefix("federation.")].default
    for key in (
        *("federation.strategy", "federation.transform", "federation.aggregator"),
        *("federation.exchanges", "federation.coordinated", *SERVER_STEP),
        *("federation.compression", "federation.codec"),
        *("federation.staleness", "federation.schedule_from"),
    )
}
_INERT = {
    "federation.exchanges": 1,
    "federation.server_learning_rate": 1,
    "federation.server_momentum": 0,
    "federation.coordinated": False,
}
