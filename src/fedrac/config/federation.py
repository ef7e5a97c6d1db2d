"""The settings of a round: who takes part, and what the coordinator makes of their updates."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedrac.config.base import (
    Amount,
    Class,
    Clients,
    Code,
    Count,
    Fraction,
    Positive,
    Section,
    Shared,
    names_a_class,
)
from fedrac.core.errors import nearest

STRATEGIES = ("fedavg", "fedprox", "scaffold")

Exchanges = Annotated[int, Field(ge=1, le=10_000)]


class Federation(Section):
    """The [federation] table."""

    order: Shared[Literal["actor-first", "critic-first", "two-stage"]] = "actor-first"
    learner: Code = "ppo"
    strategy: Code = "fedavg"
    start: Shared[Literal["random", "controller"]] = "random"
    mode: Shared[Literal["federated", "alone", "pooled"]] = "federated"
    statistics: Shared[Literal["shared", "per-client"]] = "shared"
    rounds: Shared[Count] = 100
    clients_per_round: Shared[Clients | None] = None
    quorum: Shared[Fraction] = 0.5
    mu: Shared[Amount] = 0.01
    exchanges: Shared[Exchanges] = 1
    coordinated: Shared[bool | None] = None
    selection: Literal["uniform", "lowest-returns"] = "uniform"
    transform: Class = None
    aggregator: Literal["mean", "median", "trimmed-mean"] = "mean"
    trim: Annotated[float, Field(gt=0, lt=0.5)] = 0.2
    server_optimizer: Literal["sgd", "adam", "yogi"] = "sgd"
    server_learning_rate: Positive | None = None  # these two follow the optimiser if left out
    server_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    server_learning_rate_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    options: dict[str, Any] = Field(default_factory=dict)

    @property
    def coordinates(self) -> bool:
        """Return whether the fleet has one KL penalty, as it needs with several exchanges."""
        return self.exchanges > 1 if self.coordinated is None else self.coordinated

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
    def _is_ppo_or_a_class(cls, learner: Any) -> Any:
        if not (learner == "ppo" or names_a_class(learner)):
            raise ValueError(
                f'unknown learner {learner!r:.80}. Give "ppo", or your own as "module:Name". '
                'The learner of the paper\'s proofs is analysis.learner = "analysed".'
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
        for key, default in FEDERATED_ONLY.items():
            if getattr(self, key.removeprefix("federation.")) not in (default, _INERT.get(key)):
                raise ValueError(f"mode '{self.mode}' averages nothing, so it takes no {key}.")
        if self.mode == "pooled" and self.statistics != "shared":
            raise ValueError("mode 'pooled' has one learner, so its statistics are shared.")
        return self

    @model_validator(mode="after")
    def _an_imitation_has_one_scale(self) -> Self:
        if self.start == "controller" and self.statistics != "shared":
            raise ValueError("start 'controller' fits one policy, so its statistics are shared.")
        return self

    @model_validator(mode="after")
    def _scaffold_needs_the_mean(self) -> Self:
        if self.strategy == "scaffold" and self.aggregator != "mean":
            raise ValueError(
                f"strategy 'scaffold' does not work with aggregator '{self.aggregator}': its "
                "corrections hold the mean of all changes, so an outlier would reach every client."
            )
        return self


# What `alone` and `pooled` do without, and the values that turn it off.
FEDERATED_ONLY = {
    f"federation.{name}": Federation.model_fields[name].default
    for name in (
        *("strategy", "transform", "aggregator", "exchanges", "coordinated"),
        *("server_optimizer", "server_learning_rate", "server_momentum"),
        "server_learning_rate_decay",
    )
}
_INERT = {
    "federation.server_learning_rate": 1,
    "federation.server_momentum": 0,
    "federation.coordinated": False,
}
