"""Deal one network's gradient steps on one rollout out to the exchanges."""

from typing import Any

import numpy as np

from fedrac.config import PPO
from fedrac.core.arrays import Arrays
from fedrac.learners.descent import Descent
from fedrac.learners.ppo import fits
from fedrac.learners.protocol import ClientRound, Exchange, Fit, Steering


class Fitter:
    """One network's minibatches for a rollout, of which each exchange takes its share.

    Attributes:
        first_beta: The KL penalty that the client was given.
        beta: The one that the next steps use.
    """

    def __init__(
        self, engine: fits.Engine, ppo: PPO, this_round: ClientRound, loss_state: Arrays
    ) -> None:
        self._engine = engine
        network = engine.plan.network
        rng = this_round.rng(f"{network} shuffles")
        self._batches = engine.minibatches(rng, ppo.batch_size, ppo.of(network, "epochs"))
        self._learning_rate = ppo.rate(network, this_round.number)
        self._anchor = this_round.global_weights.get(network)
        self.first_beta = this_round.hyperparameters.get("beta", ppo.initial_beta)
        self.beta = self.first_beta
        self._first_context = fits.LossContext(
            received=(this_round.global_weights or this_round.received)[network],
            round=this_round.number,
            seed=rng.integers(2**32, dtype=np.uint32),
            entropy_share=ppo.entropy_share(this_round.number),
            from_strategy=dict(this_round.from_strategy),
            state=loss_state,
        )

    def __call__(
        self, start: np.ndarray, samples: Any, steering: Steering, exchange: Exchange
    ) -> Fit:
        """Return the weights after this exchange's steps, and after the last one their metrics."""
        fitted = self.descend(start, samples, steering, exchange)
        return fitted, self.measure(fitted, samples) if exchange.last else {}

    def descend(
        self,
        start: np.ndarray,
        samples: Any,
        steering: Steering,
        exchange: Exchange,
        rate_factor: float = 1.0,
    ) -> np.ndarray:
        """Return the weights after this exchange's share of the gradient steps."""
        batches = self._batches[exchange.share_of(len(self._batches))]
        descent = Descent(batches, rate_factor * self._learning_rate, steering, self._anchor)
        return self._engine.fit(start, samples, descent, self._context)

    def measure(self, weights: np.ndarray, samples: Any) -> dict[str, float]:
        """Return the metrics of `weights`, over the whole rollout."""
        metrics = self._engine.measure(weights, samples, self._context)
        return {name: float(value) for name, value in metrics.items()}

    def next_loss_state(self, actor: np.ndarray, samples: fits.ActorSamples) -> Arrays:
        """Return what the loss keeps for the client, given the fitted `actor`."""
        state = fits.next_state(self._engine.plan, actor, samples, self._context)
        return {name: np.asarray(array) for name, array in state.items()}

    @property
    def _context(self) -> fits.LossContext:
        return self._first_context._replace(beta=self.beta)
