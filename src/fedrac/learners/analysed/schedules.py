"""The penalty β, the softmax's temperature τ and the Gaussian's width σ, after t rounds."""

from fedrac.config import Config


def penalty(config: Config) -> float:
    """Section 4.3's is β√T."""
    analysis = config.analysis
    return analysis.beta * (_horizon(config) ** 0.5 if analysis.schedule == "paper" else 1)


def inverse_temperature(config: Config, t: int) -> float:
    """Return 1/τ after `t` rounds. It is 0 at first, and Section 4.3's τ is βT²/t.

    The practical τ is β/t. It makes f the mean of the past critics, which a small ball can hold.
    The paper's makes it T^1.5 times that.
    """
    analysis = config.analysis
    return t / (analysis.beta * (_horizon(config) ** 2 if analysis.schedule == "paper" else 1))


def width(config: Config, t: int) -> float:
    """Return a Gaussian policy's σ after `t` rounds.

    The paper gives none. Ours lets 1/σ² grow steadily, as eq. 5 does when Q is quadratic.
    """
    return config.ppo.initial_std / (1 + config.analysis.narrowing * t) ** 0.5


def _horizon(config: Config) -> int:
    return config.analysis.horizon or config.federation.rounds
