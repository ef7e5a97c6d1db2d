"""PPO under `safety.limits`: the actor's advantages are less the priced ones of its costs."""

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.learners.limits import MULTIPLIER, Multipliers, spread
from fedrac.learners.ppo.learner import PPOLearner
from fedrac.learners.ppo.update import PPOUpdate
from fedrac.learners.protocol import ClientRound, Exchange, Fit, Steering


class LimitedUpdate(PPOUpdate):
    """One client's round, in which each cost critic is fitted just as the critic is."""

    def __init__(self, learner: PPOLearner, this_round: ClientRound) -> None:
        super().__init__(learner, this_round)
        config = learner.config
        rollout = this_round.rollout
        assert rollout.costs is not None
        before = Multipliers.of(config, this_round.client_state, this_round.controllers_episodes)
        self._multipliers = before.after(config, rollout.episodes)
        costs = self._multipliers.as_rewards(spread(rollout.costs, self.steps.ends))
        self._costs = {
            name: PPOUpdate(learner, _as_a_critics_round(this_round, name, column))
            for name, column in zip(learner.cost_critics, costs.T, strict=True)
        }

    def fit(
        self,
        network: str,
        start: np.ndarray,
        teachers: Arrays,
        steering: Steering,
        exchange: Exchange,
    ) -> Fit:
        if network in self._costs:
            fitted, _ = self._costs[network].fit_critic(start, steering, exchange)
            return fitted, {}
        self._teachers = teachers
        fitted, metrics = super().fit(network, start, teachers, steering, exchange)
        if network == "actor" and exchange.last:
            metrics[MULTIPLIER] = float(self._multipliers.values.max())
        return fitted, metrics

    def client_state(self) -> Arrays:
        return super().client_state() | self._multipliers.to_arrays(self.learner.config)

    def _actors_advantages(self, critic: np.ndarray) -> np.ndarray:
        advantages = self.advantages_by(critic)
        for price, (name, costs) in zip(self._multipliers.values, self._costs.items(), strict=True):
            advantages = advantages + price * costs.advantages_by(self._teachers[name])
        return advantages

    @property
    def _tells_anything(self) -> bool:
        costs_vary = any(np.ptp(costs.steps.rewards) for costs in self._costs.values())
        return costs_vary or super()._tells_anything


def _as_a_critics_round(this_round: ClientRound, name: str, rewards: np.ndarray) -> ClientRound:
    """Return the round in which the cost critic `name` is the critic, of these `rewards`."""
    is_known = ~np.isnan(rewards)
    usual = rewards[is_known].mean() if is_known.any() else 0.0  # for an unfinished episode
    steps = this_round.rollout.steps._replace(rewards=np.where(is_known, rewards, usual))
    earlier = this_round.global_weights
    return this_round._replace(
        rollout=this_round.rollout._replace(steps=steps),
        received=this_round.received | {"critic": this_round.received[name]},
        global_weights={**earlier, "critic": earlier[name]} if earlier else {},
    )
