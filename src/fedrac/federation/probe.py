"""The client's half of the diagnostics: measure networks on its own states, and return numbers.

The paper weights κ and Ω by an optimal policy, which nobody has. For its states we take those
that the round's policy visited, and for its actions the new global policy's.
"""

from collections.abc import Sequence

import numpy as np

from fedrac.analysis.measures import critic_error, federation_target, heterogeneity
from fedrac.config import Config
from fedrac.envs.solved import as_table, every_state
from fedrac.federation.messages import Task
from fedrac.federation.model import networks_for
from fedrac.mdp import MDP
from fedrac.policy import Policy, forward
from fedrac.ppo.distributions import divergences
from fedrac.spaces.actions import softmax
from fedrac.steps import Rollout


def probe(
    config: Config,
    task: Task,
    policy: Policy,
    rollout: Rollout,
    peers: Sequence[MDP],
    reward_scale: float,
) -> dict[str, float]:
    """`policy` collected `rollout`. Values come out in the environment's own units of reward."""
    networks, sent, gamma = networks_for(config, policy.spaces), task.weights, config.ppo.gamma
    if mdp := rollout.mdp:
        states, visits = every_state(policy), mdp.visitation(as_table(policy), gamma).clip(0)
    else:
        states = policy.normalise(rollout.steps.observations)
        visits = np.full(len(states), 1 / len(states))
    merged, own = (
        networks.behaviour(sent[name], task.round) for name in ("new_actor", "own_actor")
    )
    outputs = forward(merged.layers, states)

    def values(critic: np.ndarray) -> np.ndarray:
        return reward_scale * networks.values(critic, states, outputs).astype(np.float64)

    own_values = values(sent["own_critic"])
    by_action = own_values.shape[1] > 1
    occupancy = visits[:, None] * (softmax(outputs) if by_action else 1)
    gaps = np.asarray(divergences(merged, own, states, policy.spaces.actions.choices))
    metrics = {
        "kappa": heterogeneity(own_values, list(map(values, sent["critics"])), occupancy),
        "omega": abs(float(visits @ gaps)),  # with these actions, Lemma 4.6's mean is a KL
    }
    if not mdp:
        return metrics
    table = as_table(policy)
    targets = {
        "local": mdp.action_values(table, gamma),
        "federation": federation_target([mdp, *peers], table, gamma),
    }
    occupancy = visits[:, None] * (table if by_action else 1)
    for name, action_values in targets.items():
        target = action_values if by_action else (table * action_values).sum(1, keepdims=True)
        metrics[f"critic_error_{name}"] = critic_error(own_values, target, occupancy)
        metrics[f"global_critic_error_{name}"] = critic_error(
            values(sent["critic"]), target, occupancy
        )
    return metrics
