"""FedKL (Xie and Song, 2023): one adaptive penalty on each step, and one on the whole drift.

The local penalty is PPO's own, whose β a client adapts after each of its rollouts. The global one
is on the distance from the global policy. The two policies differ only under local rollouts.
"""

from collections.abc import Mapping
from typing import Any

from fedrac.core.arrays import Arrays
from fedrac.federation.server.strategies import FedAvg
from fedrac.learners.ppo.losses import ActorBatch, Array, Loss

TOLERANCE = 1.1
FIRST_WEIGHT = 0.1
WEIGHTS = 1e-4, 20.0
TINY = 1e-8  # keeps the root's gradient finite where the policies agree


class FedKL(FedAvg):
    """Tells each client how far it may drift: `global_kl_target` in [federation.options].

    By default that is PPO's KL target for each local rollout, added up.
    """

    def loss_values(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, Any]:
        usual = self.config.federation.local_rollouts * self.config.ppo.kl_target_in(
            self.scope.round
        )
        kl = self.scope.options.get("global_kl_target", usual)
        if not kl > 0:
            raise ValueError("federation.options.global_kl_target should be above 0.")
        return {"distance": (kl / 2) ** 0.5}


class GlobalPenalty(Loss):
    """PPO's loss with a penalty on the drift, whose weight each client adapts and keeps."""

    def initial_state(self) -> dict[str, Any]:
        return {"weight": FIRST_WEIGHT}

    def actor(self, batch: ActorBatch) -> Array:
        return super().actor(batch) + batch.state["weight"] * distance(batch)

    def next_state(self, batch: ActorBatch) -> Mapping[str, Array]:
        """Double the weight after too long a drift, and halve it after too short a one."""
        ratio = distance(batch) / batch.from_strategy["distance"]
        doublings = 1.0 * (ratio > TOLERANCE) - 1.0 * (ratio < 1 / TOLERANCE)
        return {"weight": (batch.state["weight"] * 2**doublings).clip(*WEIGHTS)}

    def metrics(self, batch: ActorBatch) -> dict[str, Array]:
        return {"global_distance": distance(batch), "global_weight": batch.state["weight"]}


def distance(batch: ActorBatch) -> Array:
    """Return the mean √(KL / 2) from the global policy, which bounds their total variation."""
    return ((batch.global_policy.kl(batch.new) / 2 + TINY) ** 0.5).mean()
