"""The [ppo] table: how a client learns from its rollout."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedrac.config.base import Amount, Class, Common, Count, Fraction, Positive, Section, Shared

MAX_SAMPLE_VISITS = 100_000_000
LEAST_DECAYED = 0.1  # of its first value, an adaptive learner's rate keeps this much
CRITICS_LAMBDA = 0.95  # an adaptive critic's at least, so that a far reward soon reaches it
# The defaults that `adaptive = false` has in place of the usual ones.
PLAIN_DEFAULTS = {
    "search": False,
    "steps": 2048,
    "learning_rate": 0.001,
    "learning_rate_decay": 0.99,
    "kl_target": 0.03,
    "initial_beta": 1.0,
    "min_beta": 1e-4,
    "gae_lambda": 0.95,
    "initial_std": 1.0,
    "critic_gain": 1.0,
}

Epochs = Annotated[int, Field(ge=1, le=1000)]
Decay = Annotated[float, Field(gt=0, le=1)]
Optimizer = Literal["sgd", "adam"]
Hidden = Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(max_length=8)]


class PPO(Section):
    """How a client learns from its rollout."""

    adaptive: Shared[bool] = True
    """Use [the default learner](method.md#the-default-learner). False gives PPO as published."""
    search: Shared[bool] = True
    """[Disturb the actions](method.md#the-search-for-a-reward) while no reward has been found."""
    steps: Common[Shared[Count]] = 1024
    """Steps in a client's rollout. It should hold a whole episode."""
    twins: Shared[bool] = False
    """[Play each rollout's episodes twice](controllers.md#twins), to tell skill from luck."""
    epochs: Shared[Epochs] = 10
    """Passes over the rollout. Times `steps`, at most 10⁸."""
    batch_size: Shared[Count] = 128
    """Steps in a minibatch."""
    optimizer: Shared[Optimizer] = "adam"
    """The clients' optimiser, which starts afresh in each exchange."""
    objective: Shared[Literal["kl", "clip"]] = "kl"
    """PPO's KL penalty, or its clipped ratio."""
    loss: Class = None
    """[Your own loss](extending.md#a-loss)."""
    fused: Shared[bool] = True
    """Fit perceptrons of up to 400 units a layer with a compiled kernel. False uses JAX."""
    learning_rate: Shared[Amount] = 0.002
    """The rate in round 1."""
    critic_learning_rate: Shared[Amount | None] = None
    """The critic's, if it differs."""
    learning_rate_decay: Shared[Decay] = 0.98
    """Multiplies the rate each round."""
    critic_learning_rate_decay: Shared[Decay | None] = None
    """The critic's, if it differs."""
    critic_optimizer: Shared[Optimizer | None] = None
    """The critic's, if it differs."""
    critic_epochs: Shared[Epochs | None] = None
    """The critic's, if they differ."""
    critic_target: Shared[Literal["lambda", "monte-carlo"]] = "lambda"
    """The returns that the critic is fitted to."""
    critic_l2: Shared[Amount] = 0.0
    """A penalty on the critic's squared weights, without its biases."""
    max_gradient_norm: Shared[Positive] = 10.0
    """Each network's gradient is clipped to this."""
    clip_range: Shared[Annotated[float, Field(gt=0, lt=1)]] = 0.2
    """For the objective `"clip"`."""
    kl_target: Shared[Positive] = 0.06
    """How far a round should move the policy."""
    kl_tolerance: Shared[Annotated[float, Field(ge=1, le=100)]] = 1.5
    """Plain PPO doubles or halves β once the KL misses its target by this factor."""
    initial_beta: Shared[Positive] = 0.7
    """The weight β of the KL penalty in round 1."""
    min_beta: Shared[Positive] = 0.05
    """The least β."""
    max_beta: Shared[Positive] = 20.0
    """The greatest β."""
    max_ratio: Shared[Annotated[float, Field(gt=1, le=1e12)]] = 10.0
    """The cap on the ratio of probabilities."""
    gamma: Common[Shared[Fraction]] = 0.99
    """The discount. Rewards count for about 1 / (1 − γ) steps."""
    gae_lambda: Shared[Fraction] = 0.8
    """The λ of generalised advantage estimation."""
    bootstrap_time_limits: Shared[bool] = True
    """False treats a time limit as a termination."""
    standardise_advantages: Shared[bool | None] = None
    """True, except for plain PPO with Adam and the KL penalty."""
    normalise_observations: Shared[bool] = True
    """Standardise them by the fleet's running moments."""
    observation_clip: Shared[Positive] = 5.0
    """The largest size of a standardised observation."""
    normalise_rewards: Shared[bool] = True
    """Scale them for learning. Reported returns are always raw."""
    reward_scale: Shared[Literal["returns", "per-step"]] = "returns"
    """Divide rewards by the deviation of the discounted return, or by their own."""
    reward_clip: Shared[Positive | None] = None
    """The largest size of a scaled reward."""
    entropy_bonus: Shared[Amount] = 0.0
    """The weight of the policy's entropy in the actor's objective, in round 1."""
    entropy_bonus_decay: Shared[Decay] = 1.0
    """Multiplies that weight after every `entropy_bonus_period` rounds."""
    entropy_bonus_period: Shared[Count] = 1
    """The rounds between two such falls."""
    initial_std: Shared[Annotated[float, Field(ge=1e-6, le=1e6)]] = 0.5
    """The first deviation of a continuous action's noise, in halves of its range."""
    noise_correlation: Shared[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """Between one step's noise and the next. It [biases the gradient](method.md#our-choices)."""
    actor_hidden: Shared[Hidden] = Field(default=[64, 64])
    """The widths of up to 8 hidden layers. All networks together may have 50 million weights."""
    critic_hidden: Shared[Hidden] = Field(default=[64, 64])
    """The same for the critic."""
    activation: Shared[Literal["relu", "tanh"]] = "relu"
    """In both networks."""
    hidden_gain: Shared[Positive] = 2**0.5
    """The gain of the hidden layers' orthogonal first weights."""
    actor_gain: Shared[Amount] = 0.01
    """That of the actor's last layer."""
    critic_gain: Shared[Amount] = 0.0
    """That of the critic's last layer."""

    def model_post_init(self, _: Any) -> None:
        """Give plain PPO its own defaults. They do not count as given, so others may follow."""
        if not self.adaptive:
            for name in PLAIN_DEFAULTS.keys() - self.model_fields_set:
                vars(self)[name] = PLAIN_DEFAULTS[name]
        if "min_beta" not in self.model_fields_set:
            vars(self)["min_beta"] = min(self.min_beta, self.max_beta)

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

        Standardising turns a critic's mere noise into a full-sized signal. The adaptive learner
        guards against that, and plain Adam with a KL penalty needs no fixed scale.
        """
        if self.standardise_advantages is None:
            return self.adaptive or (self.optimizer, self.objective) != ("adam", "kl")
        return self.standardise_advantages

    @property
    def plays(self) -> int:
        """Return how many times `steps` a rollout may be: twins may play them twice."""
        return 2 if self.twins else 1

    @property
    def critic_lambda(self) -> float:
        """Return the λ of the critic's targets. At 1, a λ-return is the Monte-Carlo return."""
        if self.critic_target == "monte-carlo":
            return 1.0
        return max(self.gae_lambda, CRITICS_LAMBDA) if self.adaptive else self.gae_lambda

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
        return self.of(network, "learning_rate") * self._decayed(network, round_number)

    def kl_target_in(self, round_number: int) -> float:
        """Return the KL that a round aims at. An adaptive learner's falls as its rate does."""
        if self.adaptive:
            return self.kl_target * self._decayed("actor", round_number) ** 0.5
        return self.kl_target

    def entropy_share(self, round_number: int) -> float:
        """Return the share of `entropy_bonus` that is left in a round, counted from 1."""
        return self.entropy_bonus_decay ** ((round_number - 1) // self.entropy_bonus_period)

    def _decayed(self, network: str, round_number: int) -> float:
        share = self.of(network, "learning_rate_decay") ** (round_number - 1)
        return max(share, LEAST_DECAYED) if self.adaptive else share

    def gradient_steps(self, samples: int, network: str = "actor") -> int:
        return self.of(network, "epochs") * max(1, samples // self.batch_size)
