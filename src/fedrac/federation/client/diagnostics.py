"""The client's half of the diagnostics: measure networks on its own states, and return numbers.

The paper weights κ and Ω by an optimal policy, which nobody has. For its states we take those
that the round's policy visited, and for its actions the new global policy's.
"""

import numpy as np

from fedrac.config import Config
from fedrac.core.spaces.actions import softmax
from fedrac.federation.client.environments import Environments
from fedrac.federation.client.scaling import policy_from, reward_scale
from fedrac.federation.outcomes import Report
from fedrac.federation.tasks import Diagnose
from fedrac.learners.analysed.measures import critic_error, federation_target, heterogeneity
from fedrac.learners.distributions import divergences
from fedrac.learners.registry import learner_for
from fedrac.rollouts.solved import as_table, every_state


def diagnose(config: Config, environments: Environments, task: Diagnose) -> Report:
    """Values come out in the environment's own units of reward."""
    policy = policy_from(config, task, task.round - 1)
    rollout = environments.rollout(task, policy)
    scale = reward_scale(config, task, rollout.steps)
    learner = learner_for(config, policy.spaces)
    sent = task.weights
    gamma = config.ppo.gamma
    if mdp := rollout.mdp:
        states = every_state(policy)
        visits = mdp.visitation(as_table(policy), gamma).clip(0)
    else:
        states = policy.normalise(rollout.steps.observations)
        visits = np.full(len(states), 1 / len(states))
    states = np.hstack([states, np.tile(policy.spaces.told.encode(task.context), (len(states), 1))])
    merged, own = (
        learner.acting_network(sent[name], task.round) for name in ("new_actor", "own_actor")
    )
    outputs = merged(states)

    def values(critic: np.ndarray) -> np.ndarray:
        return scale * learner.values(critic, states, outputs).astype(np.float64)

    own_values = values(sent["own_critic"])
    by_action = own_values.shape[1] > 1
    occupancy = visits[:, None] * (softmax(outputs) if by_action else 1)
    choices = policy.spaces.actions.choices
    gaps = np.asarray(divergences(merged, own, states, choices, rollout.masks))
    metrics = {
        "kappa": heterogeneity(own_values, list(map(values, sent["critics"])), occupancy),
        "omega": float(visits @ gaps),  # with these actions, Lemma 4.6's mean is a KL
    }
    if not mdp:
        return task.answer(metrics=metrics)
    table = as_table(policy)
    peers = filter(None, map(environments.mdp, task.peers))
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
    return task.answer(metrics=metrics)
