"""Open whatever holds a trained policy: to run it on clients, or to deploy it."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import with_values
from fedrac.config.checks import refusal
from fedrac.config.privacy import Privacy
from fedrac.config.sources import build_config
from fedrac.core.errors import BadInput, nearest
from fedrac.core.moments import Moments, Statistics
from fedrac.core.plugins import UNNAMED
from fedrac.core.seeds import generator
from fedrac.federation.state import State
from fedrac.learners.registry import learner_for
from fedrac.models.built_in import built_in_of
from fedrac.models.networks import Network
from fedrac.models.policy import Policy, with_context
from fedrac.models.policy_file import POLICY_FILE, load_policy, policy_file_in
from fedrac.population.clients import Params, client_name, trainable
from fedrac.population.context import context_of, own_context
from fedrac.runs.resolve import own_fleet, reopen, resolve
from fedrac.sites.roster import is_served
from fedrac.store.best import Evaluation, chosen_checkpoint, read_best_evaluation
from fedrac.store.checkpoint import load_checkpoint
from fedrac.store.folder import RunFolder, policy_in
from fedrac.store.personal import PersonalFolder

SETTLED = 1e12  # a count of samples that no machine's own will move
FLEET_ONLY = ("clients", "vary", "table", "maps", "context", "context_ranges")
CHANGEABLE = ("population", "evaluation", "import_path", "site", "safety.limits", "safety.guard")


SAME_CLIENTS = (
    "population.env",
    "population.controller",
    "population.name_column",
    "population.timeout",
    "population.keep_alive",
    "population.fast_paths",
    "population.wrappers",
    "population.action_masks",
    "population.allow",
)
# The run does not go on, so its strategy and its round's size must not stand in the way.
UNUSED = {"federation.strategy": "fedavg", "federation.clients_per_round": None}

log = logging.getLogger("fedrac")


def is_standalone(path: Path) -> bool:
    """Return whether `path` is a policy file, or a folder that has a policy and is no run's."""
    is_bare = (path / POLICY_FILE).is_file() and not RunFolder(path).config.exists()
    return is_bare or path.is_file() or (path.suffix == ".safetensors" and not path.exists())


def standalone(
    path: Path, overrides: Mapping[str, Any], home: Path
) -> tuple[Config, list[Params], State]:
    """Return a policy file as a run of one client, whose environment is locked in `home`."""
    policy = load_policy(path)
    for key in overrides:
        if key.startswith("population.") and key.split(".")[1] in FLEET_ONLY:
            raise BadInput(f"A policy file runs on one environment, so it takes no {key}.")
    if "population.env" not in overrides:
        raise BadInput(f"{path} is a policy alone. Name its environment with --env.")
    site = {"folder": str(home), "max_correction": policy.bound}
    config = build_config(_settings_for(policy) | {"site": site}, overrides)
    if policy.context and config.site.context:
        policy.given(**config.site.context)  # it refuses any but the values that are built in
        config = with_values(config, {"site.context": None})
    own_context(policy.needs, config.population.kwargs, config.site.context or {})
    lacks_wrappers = len(policy.wrappers) > len(config.population.wrappers)
    if lacks_wrappers and "missing-wrappers" not in config.population.allow:
        raise refusal(
            "missing-wrappers",
            f"This policy was trained with the wrappers {policy.wrappers}, and a policy file never "
            "runs code. Give each with --wrapper.",
        )
    if policy.guard and not (config.safety.guard or "missing-guard" in config.population.allow):
        raise refusal(
            "missing-guard",
            f"This policy was trained under the guard {policy.guard:.200}, and a policy file never "
            "runs code. Give it with --set safety.guard=module:callable.",
        )
    config, clients = resolve(config, [{}])
    return config, clients, _state_of(config, policy)


def _settings_for(policy: Policy) -> dict[str, Any]:
    network = built_in_of(policy.network, "A policy file without its run's folder")
    return {
        "population": {"clients": 1},
        "evaluation": {"references": ["controller"]},  # nothing random runs on a machine unasked
        "safety": {"max_correction": policy.spaces.correction},
        "network": {"memory": network.memory, "images": bool(policy.spaces.images)},
        "ppo": {
            "actor_hidden": list(network.hidden),
            "activation": network.activation,
            "observation_clip": min(float(policy.normalise.limit), SETTLED),
        },
    }


def _state_of(config: Config, policy: Policy) -> State:
    """Return a state that acts as `policy` does, with a new critic and no scale of rewards."""
    arrays = [*map(np.ravel, policy.network.arrays), policy.log_std]
    mean, scale = (part.astype(np.float64) for part in policy.normalise[:2])
    fresh = learner_for(config, policy.spaces).initial_weights(generator(config.seed, "weights"))
    return State(
        policy.spaces,
        fresh | {"actor": np.concatenate(arrays, dtype=np.float32)},
        Statistics(Moments(SETTLED, mean, scale**2), Moments.empty()),
        clients=1,
        activation=config.ppo.activation,
    )


def open_trained(
    path: Path, overrides: dict[str, Any], best: bool, home: Path, last: bool = False
) -> tuple[Config, list[Params], State]:
    """Return a trained policy's settings, clients and state.

    What follows is the work of whoever holds the environments, so it goes without privacy.

    Args:
        path: A run's folder, a site's, a personalisation, or a policy file.
        overrides: Changes to the population or the evaluation, by dotted names.
        best: Insist on the best policy, which a run that has ended gives anyway.
        home: Where a policy file's environment keeps its lock.
        last: Take the last policy in place of the best.
    """
    config, clients, state = _open(path, overrides, best, home, last)
    return with_values(config, {"privacy": Privacy()}), clients, state


def refuse_choice_outside_a_run(path: Path, best: bool, last: bool) -> None:
    """Raise BadInput if --best or --last is given for something that has only one policy."""
    if (best or last) and (is_standalone(path) or PersonalFolder(path).manifest.is_file()):
        option = "--best" if best else "--last"
        raise BadInput(f"{option} chooses among a run's evaluations, and {path} is no run.")


def _open(
    path: Path, overrides: dict[str, Any], best: bool, home: Path, last: bool
) -> tuple[Config, list[Params], State]:
    for key in overrides:
        if not key.startswith(CHANGEABLE):
            raise BadInput(
                f"Here population and evaluation can change, and limits and a guard, not '{key}'."
            )
    if "population.holdout" in overrides:
        raise BadInput("population.holdout is settled when a run begins, so leave it out here.")
    personal = PersonalFolder(path)
    refuse_choice_outside_a_run(path, best, last)
    if is_standalone(path):
        return standalone(path, overrides, home)
    if personal.manifest.is_file():
        personal.read_finished()
        return _open_run(personal.tuning, overrides, personal.chosen)
    folder = RunFolder(path)
    return _open_run(folder, overrides, chosen_checkpoint(folder, best, last))


def _open_run(
    folder: RunFolder, overrides: dict[str, Any], checkpoint: Path
) -> tuple[Config, list[Params], State]:
    config, clients = reopen(folder, overrides | UNUSED)
    state = _whole_state(folder, config, checkpoint)
    if told := overrides.get("site.context"):
        own_context(state.spaces.told.names, config.population.kwargs | clients[0], told)
    if any(key.startswith("population") and key not in SAME_CLIENTS for key in overrides):
        if not state.has_one_policy:
            raise BadInput(
                "A personalisation, or a run in mode 'alone' or with private parts, "
                "has no policy for other clients than its own."
            )
        state = state.without_clients()
        own = folder.read_config(UNUSED).population
        fleet = own_fleet(folder, overrides | UNUSED)
        if fleet and own.env in (config.population.env, UNNAMED):
            trained = trainable(own, range(len(fleet.clients)))
            _warn_of_met_clients(config, clients, [own.kwargs | fleet.clients[c] for c in trained])
        config = with_values(config, {"population.holdout": 0.0})  # it was a share of the others
    return config, clients, state


def _whole_state(folder: RunFolder, config: Config, checkpoint: Path) -> State:
    """Return a checkpoint's state, or raise BadInput if parts of its policies are at the sites."""
    state = folder.read_state(config, checkpoint)
    if state.has_private_parts and folder.read_config(UNUSED).population.env is None:
        raise BadInput(
            f"The sites of {folder.path} never uploaded their private parts. "
            "Take each site's policy from its own folder."
        )
    return state


def _warn_of_met_clients(config: Config, clients: list[Params], trained: list[Params]) -> None:
    met = set(map(_identity, trained))
    count = sum(_identity(config.population.kwargs | params) in met for params in clients)
    if count == len(clients):
        log.warning(
            "These are the same clients that the policy trained on. population.seed draws new ones "
            "only from a range in population.vary. Or give another table, other maps or values."
        )
    elif count:
        log.warning(
            f"{count} of these {len(clients)} clients are the same that the policy trained on."
        )


def _identity(arguments: Params) -> str:
    """Return text that is the same for 1 and 1.0, and for any order of the names."""
    return json.dumps(json.loads(json.dumps(arguments), parse_int=float), sort_keys=True)


def policy_for(
    path: Path,
    client: str | int | None,
    best: bool = False,
    last: bool = False,
    network: type[Network] | None = None,
) -> Policy:
    """Return the policy to deploy from a run's folder, a personalisation or a policy file.

    Args:
        path: Where it is.
        client: A name or a number, for that client's own policy with its context built in.
        best: Insist on the best policy, which a run that has ended gives anyway.
        last: Take the last policy in place of the best.
        network: The class of the policy's own network, if it has one.
    """
    refuse_choice_outside_a_run(path, best, last)
    folder = RunFolder(path)
    personal = PersonalFolder(path)
    if personal.manifest.is_file():
        if client is None:
            raise BadInput(f"{path} has a policy for each client. Choose one with --client NAME.")
        return load_policy(personal.policy(find_client(personal.tuning, client)), network)
    checkpoint = chosen_checkpoint(folder, best, last)
    if client is None:
        file = policy_file_in(path, last) if path.is_dir() else path
        return load_policy(folder.best_policy if best else file, network)
    code = {"network.module": network} if network else {}
    config, clients = reopen(folder, UNUSED | code)
    number = client_number(config, clients, client)
    policy = policy_in(config, _whole_state(folder, config, checkpoint), number)
    if policy.needs and is_served(path):  # only the site knows its context
        return policy
    return with_context(policy, context_of(config, policy.needs, clients[number]))


def evaluation_of(path: Path, best: bool, last: bool) -> Evaluation | None:
    """Return the evaluation of the policy that `policy_for` gives, if its run made one."""
    folder = RunFolder(path)
    if not folder.evaluation.is_file():
        return None
    checkpoint = chosen_checkpoint(folder, best, last)
    if checkpoint == folder.best_checkpoint and folder.best_evaluation.is_file():
        return read_best_evaluation(folder)
    latest = folder.read_evaluation()
    if latest and checkpoint.is_file() and latest["round"] == load_checkpoint(checkpoint).round:
        return latest
    return None


def find_client(folder: RunFolder, client: str | int) -> int:
    """Return the number of a run's client, given its name or its number."""
    return client_number(*reopen(folder, UNUSED), client)


def client_number(config: Config, clients: Sequence[Params], client: str | int) -> int:
    """Return a client's number. Text is a name where a client has it, and else a number."""
    names = [client_name(config.population, *each) for each in enumerate(clients)]
    if isinstance(client, str) and client in names:
        return names.index(client)
    try:
        number = int(client)
    except ValueError:
        hint = nearest(client, names)
        raise BadInput(f"There is no client {client!r:.80}. {hint:.300}") from None
    if not 0 <= number < len(clients):
        raise BadInput(f"There is no client {number}. They are numbered 0 to {len(clients) - 1}.")
    return number
