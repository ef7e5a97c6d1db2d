"""Every setting, with its default and its limits. docs/settings.md explains them."""

import tomllib
from contextlib import suppress
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from fedrac.config.base import (
    Amount,
    Class,
    Count,
    Fraction,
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
from fedrac.config.federation import Federation
from fedrac.config.layers import Table, overlay
from fedrac.config.population import Population
from fedrac.config.privacy import Privacy, conflicts, yielding_to_privacy
from fedrac.presets import preset_text

Seconds = Annotated[float, Field(gt=0, le=1e7)]


FORMAT_VERSION = 1
MAX_EPISODES = 10_000
MAX_SAMPLE_VISITS = 100_000_000
PPO_ONLY = (
    "population.context",
    "network.module",
    "federation.learner",
    "ppo.activation",
    "ppo.twins",
    "ppo.loss",
    "ppo.critic_l2",
    "federation.start",
    "federation.exchanges",
    "federation.coordinated",
)
PERCEPTRON_ONLY = ("population.context", "ppo.twins", "federation.start", "diagnostics.every")
BUILT_IN_LEARNERS_ONLY = (
    *("population.context", "ppo.loss", "federation.start"),
    *("diagnostics.every", "privacy.epsilon"),
)

Epochs = Annotated[int, Field(ge=1, le=1000)]
Decay = Annotated[float, Field(gt=0, le=1)]
Optimizer = Literal["sgd", "adam"]
Reference = Literal["controller", "untrained", "random"]
Hidden = Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(max_length=8)]


class Sites(Section):
    deadline: Seconds = 600.0  # for the reports of a round, or of one of its stages
    wait: Seconds = 86_400.0  # for the sites to join


class Site(Section):
    """A site's own choices. They never travel, and hold for all that it runs by itself."""

    folder: PathText = None  # with it, the environment is treated as a machine
    max_noise: Positive | None = None
    context: dict[str, Any] | None = None  # the values that are not the environment's arguments


class PPO(Section):
    """The [ppo] table."""

    steps: Shared[Count] = 2048
    twins: Shared[bool] = False
    epochs: Shared[Epochs] = 10
    batch_size: Shared[Count] = 128
    optimizer: Shared[Optimizer] = "adam"
    objective: Shared[Literal["kl", "clip"]] = "kl"
    loss: Class = None
    fused: Shared[bool] = True
    learning_rate: Shared[Amount] = 0.001
    critic_learning_rate: Shared[Amount | None] = None
    learning_rate_decay: Shared[Decay] = 0.99
    critic_learning_rate_decay: Shared[Decay | None] = None
    critic_optimizer: Shared[Optimizer | None] = None
    critic_epochs: Shared[Epochs | None] = None
    critic_target: Shared[Literal["lambda", "monte-carlo"]] = "lambda"
    critic_l2: Shared[Amount] = 0.0
    max_gradient_norm: Shared[Positive] = 10.0
    clip_range: Shared[Annotated[float, Field(gt=0, lt=1)]] = 0.2
    kl_target: Shared[Positive] = 0.03
    initial_beta: Shared[Positive] = 1.0
    min_beta: Shared[Positive] = 1e-4
    max_beta: Shared[Positive] = 20.0
    max_ratio: Shared[Annotated[float, Field(gt=1, le=1e12)]] = 10.0
    gamma: Shared[Fraction] = 0.99
    gae_lambda: Shared[Fraction] = 0.95
    bootstrap_time_limits: Shared[bool] = True
    standardise_advantages: Shared[bool | None] = None
    normalise_observations: Shared[bool] = True
    observation_clip: Shared[Positive] = 5.0
    normalise_rewards: Shared[bool] = True
    reward_scale: Shared[Literal["returns", "per-step"]] = "returns"
    reward_clip: Shared[Positive | None] = None
    entropy_bonus: Shared[Amount] = 0.0
    initial_std: Shared[Annotated[float, Field(ge=1e-6, le=1e6)]] = 1.0
    noise_correlation: Shared[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    actor_hidden: Shared[Hidden] = Field(default=[64, 64])
    critic_hidden: Shared[Hidden] = Field(default=[64, 64])
    activation: Shared[Literal["relu", "tanh"]] = "relu"
    hidden_gain: Shared[Positive] = 2**0.5
    actor_gain: Shared[Amount] = 0.01
    critic_gain: Shared[Amount] = 1.0

    @model_validator(mode="after")
    def _is_feasible(self) -> Self:
        if self.steps * max(self.epochs, self.critic_epochs or 0) > MAX_SAMPLE_VISITS:
            raise ValueError(f"steps × epochs is past the limit of {MAX_SAMPLE_VISITS:,}.")
        if self.twins and self.steps < 2:
            raise ValueError("twins needs two steps or more.")
        if self.min_beta > self.max_beta:
            raise ValueError("min_beta is above max_beta.")
        return self

    @property
    def standardises(self) -> bool:
        """Return whether advantages are standardised.

        Standardising turns a critic's mere noise into a full-sized signal. Adam with an adaptive
        penalty needs no fixed scale, so by default that pair goes without.
        """
        if self.standardise_advantages is None:
            return (self.optimizer, self.objective) != ("adam", "kl")
        return self.standardise_advantages

    @property
    def plays(self) -> int:
        """Return how many times `steps` a rollout may be: twins may play them twice."""
        return 2 if self.twins else 1

    @property
    def critic_lambda(self) -> float:
        """Return the λ of the critic's targets. At 1, a λ-return is the Monte-Carlo return."""
        return 1.0 if self.critic_target == "monte-carlo" else self.gae_lambda

    @property
    def most_exchanges(self) -> int:
        """Return how many exchanges a round can have, as each takes a gradient step."""
        return min(self.gradient_steps(self.steps, name) for name in ("actor", "critic"))

    def of(self, network: str, setting: str) -> Any:
        """Return a setting for "actor" or "critic". The critic's defaults to the actor's."""
        own = getattr(self, f"critic_{setting}") if network == "critic" else None
        return getattr(self, setting) if own is None else own

    def rate(self, network: str, round_number: int) -> float:
        """Return a network's learning rate in a round, counted from 1."""
        decay = self.of(network, "learning_rate_decay")
        return self.of(network, "learning_rate") * decay ** (round_number - 1)

    def gradient_steps(self, samples: int, network: str = "actor") -> int:
        return self.of(network, "epochs") * max(1, samples // self.batch_size)


class NetworkSettings(Section):
    """The [network] table."""

    module: Class = None


class Evaluation(Section):
    """The [evaluation] table."""

    every: Shared[Period] = 10
    episodes: Shared[Annotated[int, Field(ge=1, le=MAX_EPISODES)]] = 3
    max_steps: Shared[Count] = 10_000
    sample: Shared[bool] = False
    seed: Shared[Seed | None] = None
    same_episodes: Shared[bool] = False
    references: list[Reference] = Field(default=["controller", "untrained", "random"])
    patience: Count | None = None

    @model_validator(mode="after")
    def _patience_has_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise ValueError("patience counts evaluations, and every = 0 turns them off.")
        return self


class Analysis(Section):
    """The [analysis] table, for the learner of the paper's proofs."""

    learner: Shared[Literal["ppo", "analysed"]] = "ppo"
    actor: Shared[Literal["two-layer", "log-linear", "table"]] = "two-layer"
    critic: Shared[Literal["two-layer", "table", "exact"]] = "two-layer"
    width: Shared[Annotated[int, Field(ge=1, le=16_384)]] = 128
    radius: Shared[Positive] = 100.0
    schedule: Shared[Literal["practical", "paper"]] = "practical"
    beta: Shared[Annotated[float, Field(ge=1e-6, le=1e6)]] = 1.0
    horizon: Shared[Count | None] = None
    narrowing: Shared[Amount] = 0.05
    critic_noise: Shared[Amount] = 0.0


class Diagnostics(Section):
    """The [diagnostics] table."""

    every: Shared[Period] = 0

    def due(self, round_number: int) -> bool:
        return bool(self.every) and round_number % self.every == 0


def over_preset(preset: Table, *layers: Table) -> Table:
    """Lay `layers` over a preset, whose own selection and exchanges give way where they must."""
    merged = reduce(overlay, layers, yielding_to_privacy(preset, *layers))
    with suppress(KeyError, TypeError, ValidationError):  # the Config names any fault
        if not any("exchanges" in layer.get("federation", {}) for layer in layers):
            most = min(preset["federation"]["exchanges"], PPO(**merged["ppo"]).most_exchanges)
            merged["federation"] = merged["federation"] | {"exchanges": most}
    return merged


class Config(Section):
    """A run's settings. Sections are dicts, as in a file: `Config(preset="hoppers", ppo={…})`."""

    format_version: int = FORMAT_VERSION
    preset: str | None = None
    seed: Shared[Seed] = 0
    start_from: PathText = None
    import_path: PathText = None
    population: Population = Population()
    federation: Federation = Federation()
    ppo: PPO = PPO()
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
            super().__init__(**over_preset(below, plain(settings)))
        except ValidationError as error:
            raise explained(error, Config) from None

    @property
    def references(self) -> list[Reference]:
        """Return those of evaluation.references that this run can score."""
        if self.privacy.secure_aggregation:  # a comparison pairs each client's own episodes
            return []
        has = {"controller": bool(self.population.controller)}
        return [name for name in self.evaluation.references if has.get(name, True)]

    @property
    def is_confidential(self) -> bool:
        """Return whether only the run's owner may read the clients' data, as at real sites."""
        return bool(self.privacy.name or self.site.folder or self.population.env is None)

    @property
    def has_own_learner(self) -> bool:
        """Return whether `federation.learner` names the user's own class."""
        return bool(self.federation.learner != "ppo")

    @property
    def uses_ppo(self) -> bool:
        """Return whether the learner is the built-in PPO."""
        return self.analysis.learner == "ppo" and not self.has_own_learner

    @property
    def uses_masks(self) -> bool:
        """Return whether action masks count. The analysed learner's theory has none."""
        return self.population.action_masks and self.analysis.learner == "ppo"

    @model_validator(mode="after")
    def _nothing_undoes_privacy(self) -> Self:
        if self.privacy.name and (conflict := next(conflicts(self), None)):
            raise ValueError(f"{self.privacy.name} does not work with {conflict}.")
        return self

    @model_validator(mode="after")
    def _pooling_has_no_home(self) -> Self:
        if self.federation.mode == "pooled" and self.population.keep_alive:
            raise ValueError("federation.mode 'pooled' does not work with population.keep_alive.")
        return self

    @model_validator(mode="after")
    def _each_exchange_has_a_step(self) -> Self:
        if self.federation.exchanges > (fewest := self.ppo.most_exchanges):
            raise ValueError(
                f"federation.exchanges is {self.federation.exchanges}, but a round has only "
                f"{fewest} gradient steps to share among them: epochs × steps / batch_size."
            )
        return self

    @model_validator(mode="after")
    def _held_out_clients_have_a_policy(self) -> Self:
        if self.federation.mode == "alone" and self.population.holdout:
            raise ValueError("federation.mode 'alone' has no policy for population.holdout.")
        return self

    @model_validator(mode="after")
    def _own_network_applies(self) -> Self:
        if self.network.module and (used := off_default(self, PERCEPTRON_ONLY)):
            raise ValueError(f"{min(used)} needs the built-in perceptron, not a network.module.")
        return self

    @model_validator(mode="after")
    def _own_learner_applies(self) -> Self:
        if self.has_own_learner and (used := off_default(self, BUILT_IN_LEARNERS_ONLY)):
            raise ValueError(f"{min(used)} does not work with a federation.learner of your own.")
        return self

    @model_validator(mode="after")
    def _analysis_applies(self) -> Self:
        if self.analysis.learner == "analysed" and self.start_from:
            raise ValueError(
                "The analysed learner's schedule begins at a uniform policy: no start_from."
            )
        if self.analysis.learner == "analysed" and (used := off_default(self, PPO_ONLY)):
            raise ValueError(f"{min(used)} is for PPO, and the analysed learner does not take it.")
        exact = (self.analysis.learner, self.analysis.critic) == ("analysed", "exact")
        if exact and self.federation.mode == "pooled":
            raise ValueError(
                "federation.mode 'pooled' learns from samples: analysis.critic cannot be exact."
            )
        return self
