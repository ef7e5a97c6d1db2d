"""Fine-tuning is a run in mode "alone", in which every client begins at the trained policy."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import fields_of, plain, values_of, with_values
from fedrac.config.derived import underived
from fedrac.config.sac import MOST_STEPS
from fedrac.config.schema import STOPS
from fedrac.config.sources import build_config, to_table
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.seeds import reset_seed
from fedrac.federation.state import Imitation, State
from fedrac.imitation.coordinator import CHOICES_SCALE
from fedrac.learners.ppo.pacing import IMITATION_SPEEDUP
from fedrac.population.clients import Params
from fedrac.runs.resolve import resolve
from fedrac.store.folder import policy_in
from fedrac.store.personal import Choice

MAX_WEIGHTS = 250_000_000  # of all clients together, which are in memory at once
EPISODES = 20
RATE = 3e-4  # low, as one client's rollout is noisier than a round's
KEPT_SECTIONS = (
    "import_path",
    "population",
    "ppo",
    "sac",
    "network",
    "evaluation",
    "site",
    "safety",
)
CHANGEABLE = ("seed", "ppo.", "sac.", "federation.order", "federation.options")
MAY_CHANGE_MIDWAY = (
    *("federation.rounds", "evaluation.", "population.timeout"),
    *("import_path", "population.table", "site.folder"),  # paths may move
)
OF_THE_POLICY = (
    *("ppo.actor_hidden", "ppo.critic_hidden", "ppo.activation"),
    *(
        "sac.actor_hidden",
        "sac.critic_hidden",
        "ppo.normalise_observations",
        "ppo.observation_clip",
    ),
)


def tuning_config(
    trained: Config, clients: list[Params], rounds: int, changes: Mapping[str, Any]
) -> Config:
    """Return the settings that fine-tune each client alone, on the trained run's task."""
    if trained.population.env is None:
        raise BadInput(
            "This run's environments are at its sites. There, run: fedrac personalise site-ID"
        )
    if not (trained.uses_ppo or trained.uses_sac):
        raise BadInput("Fine-tuning goes on with PPO or SAC, and this run had another learner.")
    if fixed := changes.keys() & set(OF_THE_POLICY):
        raise BadInput(f"{min(fixed)} is a part of the trained policy, so it cannot change.")
    if noise := changes.keys() & {"ppo.initial_std", "sac.initial_std"}:
        raise BadInput(
            f"{min(noise)} has no effect here: fine-tuning goes on with the policy's own noise. "
            "To cap that, set site.max_noise."
        )
    table = {key: value for key, value in plain(underived(trained)).items() if key in KEPT_SECTIONS}
    table |= {"seed": trained.seed, "federation": {"options": trained.federation.options}}
    table.get("safety", {}).pop("start_noise", None)  # it goes on with the policy's own
    if trained.uses_sac:
        table["federation"]["learner"] = "sac"
        table["sac"] = table.get("sac", {}) | _gentle_sac(trained)
    else:
        table["federation"]["order"] = "critic-first"
        table["ppo"] = table.get("ppo", {}) | _learner(trained)
    alone = {"federation.mode": "alone", "federation.rounds": rounds, "federation.quorum": 0}
    alone |= {"federation.clients_per_round": len(clients), "population.holdout": 0}
    alone |= {"evaluation.every": 0, "evaluation.seed": None} | dict.fromkeys(STOPS)
    config = build_config(table, alone | dict(changes))
    # No episode is one that the run has trained on, or has chosen its best policy by.
    unmet = reset_seed(config.seed, "personalise", 0, 0)
    return resolve(with_values(config, {"seed": unmet}), clients)[0]


def _gentle_sac(trained: Config) -> dict[str, Any]:
    """Return what fine-tuning changes in [sac]. Its buffer begins empty, and is soon overfitted."""
    sac = trained.sac
    return {
        "steps": sac.steps or MOST_STEPS,
        "updates": max(2, sac.updates // 4),
        "learning_rate": min(RATE, sac.learning_rate),
    }


def _learner(trained: Config) -> dict[str, Any]:
    """Return what fine-tuning changes in [ppo]. Its rate is never above that of the run's Adam.

    The default learner only slows its actor. SGD's rates would not suit one client's rollout.
    """
    federation = trained.federation
    ppo = trained.ppo
    if ppo.adaptive and (ppo.optimizer, federation.server_optimizer) == ("adam", "sgd"):
        rate = min(RATE, ppo.learning_rate)
        critics = ppo.rate("critic", 1)
        return {"search": False, "learning_rate": rate, "critic_learning_rate": critics}
    rates = [RATE]
    if ppo.optimizer == "adam":
        rates.append(ppo.learning_rate)
    if federation.server_optimizer != "sgd" and federation.server_learning_rate:
        rates.append(federation.server_learning_rate)
    return {
        "search": False,
        "optimizer": "adam",
        "critic_optimizer": None,
        "learning_rate": min(rates),
        "critic_learning_rate": 1e-3,
        "learning_rate_decay": 0.99,
        "critic_learning_rate_decay": None,
        "standardise_advantages": None,
        "kl_target": 0.03,
    }


def starting_state(config: Config, trained: State) -> State:
    """Return the state in which every client has the policy that it was scored with.

    Each client's own copy of the scales goes on from the shared ones, and so moves slowly.
    """
    clients = range(config.population.clients or 0)
    weights = len(clients) * sum(array.size for array in trained.weights.values())
    if weights > MAX_WEIGHTS:
        raise BadInput(
            f"{len(clients):,} clients would have {weights:,} weights, and the limit is "
            f"{MAX_WEIGHTS:,}. Take a part at a time, with --set population.table=FILE."
        )
    with_own_actors = clients if trained.acting else trained.own_weights
    return State(
        trained.spaces,
        trained.weights,
        trained.statistics,
        len(clients),
        own_weights={client: _deployed_weights(trained, client) for client in with_own_actors},
        own_statistics={client: trained.statistics_of(client) for client in clients},
        activation=trained.activation,
        keep_alive=trained.keep_alive,
    ).as_imitation(trained.current_imitation)


def _deployed_weights(trained: State, client: int) -> Arrays:
    return trained.weights_of(client) | {"actor": trained.actor_of(client)}


def with_gentle_steps(config: Config, state: State) -> State:
    """Return `state` with steps that suit its noise, if that is as small as an imitation's.

    Neither a policy file nor a site's folder of version 0.1 says how its run began.
    """
    if state.imitation or config.uses_sac:
        return state
    has_choices = bool(state.spaces.actions.choices)
    if has_choices and config.federation.start == "random":
        return state
    log_std = policy_in(config, state).log_std
    noise = CHOICES_SCALE if has_choices else float(np.exp(log_std).min())
    if IMITATION_SPEEDUP * noise >= 1:
        return state
    return state.as_imitation(Imitation(noise, noise, 0.0, None, None, False, has_choices))


def with_own_policies(start: State, tuned: State, choices: Sequence[Choice]) -> State:
    """Return `start`, but with the fine-tuned policy for each client that takes its own."""
    clients = [choice.id for choice in choices if choice.policy == "own"]
    return replace(
        start,
        spaces=tuned.spaces,  # which say whether there were action masks
        own_weights=start.own_weights | {c: tuned.weights_of(c) for c in clients},
        own_statistics=start.own_statistics | {c: tuned.statistics_of(c) for c in clients},
    )


def identity_of(clients: Sequence[Params], start: State) -> str:
    """Return a hash of the clients and of the policies that they start from."""
    digest = hashlib.sha256(json.dumps(clients).encode())
    for weights in (start.weights, *start.own_weights.values()):
        digest.update(weights["actor"].tobytes())
    return digest.hexdigest()


def changed_setting(stored: Config, asked: Config) -> str | None:
    """Return a setting that differs and would change the fine-tuned weights, or None."""
    keys = [key for key in fields_of(Config) if not key.startswith(MAY_CHANGE_MIDWAY)]
    old, new = (values_of(Config(**to_table(config)), keys) for config in (stored, asked))
    return next((key for key in keys if old.get(key) != new.get(key)), None)
