"""How much noise a budget takes, and how much of the budget is spent. dp-accounting does the sums.

A step is one Poisson sample of the clients, and all that is released about it. Together those
releases are one Gaussian mechanism with the run's noise multiplier.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fedrac.config import Config
from fedrac.core.errors import BadInput, import_extra
from fedrac.population.clients import count_trained

CALIBRATION_SPANS = (8.0, 8.0, 4.0, 4.0, 2.0, 2.0, 1.0, 1.0)  # see gaussian.py; each is a step
# The privacy loss is rounded up to a grid, so ε is never understated.
COARSEST_GRID = 1e-3
FINEST_GRID = 1e-7
CELLS_IN_A_STEP = 30  # the least, for a step's share of ε
LEAST_MULTIPLIER = 0.25
MOST_MULTIPLIER = 1e6


@dataclass(frozen=True)
class Terms:
    """What is fixed when a run begins, so that more rounds cannot change the past."""

    multiplier: float
    rate: float  # each client's chance to be drawn
    per_round: int
    calibration_steps: int

    def spent(self, rounds: int, delta: float) -> float:
        return epsilon_of(self.multiplier, self.rate, self.calibration_steps + rounds, delta)


def terms_for(config: Config) -> Terms:
    """Return the noise and the sampling with which a new run keeps within its budget."""
    assert config.privacy.epsilon and config.federation.clients_per_round
    per_round = config.federation.clients_per_round
    ppo = config.ppo
    calibrates = (ppo.normalise_observations or ppo.normalise_rewards) and not config.start_from
    before = len(CALIBRATION_SPANS) * calibrates
    rate = per_round / max(per_round, count_trained(config.population))  # some may be revoked
    steps = before + config.federation.rounds
    multiplier = multiplier_for(config.privacy.epsilon, rate, steps, config.privacy.delta)
    return Terms(multiplier, rate, per_round, before)


def check_budget(config: Config, terms: Terms) -> None:
    """Raise BadInput if the settings of a resumed run do not keep to its `terms`."""
    privacy = config.privacy
    federation = config.federation
    follows_the_fleet = "federation.clients_per_round" in config.derived
    if federation.clients_per_round != terms.per_round and not follows_the_fleet:
        raise BadInput(
            f"This run's noise was set for federation.clients_per_round = {terms.per_round}, "
            "so that cannot change."
        )
    if (needed := terms.spent(federation.rounds, privacy.delta)) > (privacy.epsilon or 0):
        raise BadInput(
            f"{federation.rounds:,} rounds would spend ε = {needed:.3f} in all, past the budget of "
            f"{privacy.epsilon:g}. To allow that, raise privacy.epsilon in the run's config.toml."
        )


def epsilon_of(multiplier: float, rate: float, steps: int, delta: float) -> float:
    """Return the ε of so many steps, on a grid that is fine enough for an ε of that size."""

    def on_grid(grid: float) -> float:
        losses = _one_step(multiplier, rate, grid).self_compose(steps)
        return float(losses.get_epsilon_for_delta(delta))

    rough = on_grid(COARSEST_GRID)
    needed = max(FINEST_GRID, rough / math.sqrt(steps) / CELLS_IN_A_STEP)
    if not rough or needed >= COARSEST_GRID:
        return rough
    return on_grid(2.0 ** math.floor(math.log2(needed)))  # few grids, so that each is made once


@lru_cache(maxsize=64)
def multiplier_for(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """Return the least noise multiplier that keeps within the budget, to a thousandth."""
    low = LEAST_MULTIPLIER
    high = MOST_MULTIPLIER
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        is_enough = epsilon_of(middle, rate, steps, delta) <= epsilon
        low, high = (low, middle) if is_enough else (middle, high)
    return high


@lru_cache(maxsize=2)
def _one_step(multiplier: float, rate: float, grid: float) -> Any:
    losses = import_extra("dp_accounting.pld.privacy_loss_distribution", "privacy")
    return losses.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=grid
    )
