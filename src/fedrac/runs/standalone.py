"""A policy file and one environment, as a run of one client. No coordinator is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.checks import refusal
from fedrac.config.sources import build_config
from fedrac.config.tags import with_values
from fedrac.core.errors import BadInput
from fedrac.core.moments import Moments, Statistics
from fedrac.core.seeds import generator
from fedrac.federation.state import State
from fedrac.learners.models import model_for
from fedrac.models.policy import POLICY_FILE, Policy, load_policy
from fedrac.population.context import own_context
from fedrac.population.params import Params
from fedrac.runs.resolve import resolve
from fedrac.store.folder import RunFolder

SETTLED = 1e12  # a count of samples that no machine's own will move
FLEET_ONLY = ("clients", "vary", "table", "maps", "context", "context_ranges")


def is_standalone(path: Path) -> bool:
    """A file, or a folder that has a policy and is no run's."""
    is_bare = (path / POLICY_FILE).is_file() and not RunFolder(path).config.exists()
    return is_bare or path.is_file() or (path.suffix == ".safetensors" and not path.exists())


def standalone(
    path: Path, overrides: Mapping[str, Any], home: Path
) -> tuple[Config, list[Params], State]:
    """The environment is treated as a site's machine, whose lock is kept in `home`."""
    policy = load_policy(path)
    for key in overrides:
        if key.startswith("population.") and key.split(".")[1] in FLEET_ONLY:
            raise BadInput(f"A policy file runs on one environment, so it takes no {key}.")
    if "population.env" not in overrides:
        raise BadInput(f"{path} is a policy alone. Name its environment with --env.")
    config = build_config(_settings_for(policy) | {"site": {"folder": str(home)}}, overrides)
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
    config, clients = resolve(config, [{}])
    return config, clients, _state_of(config, policy)


def _settings_for(policy: Policy) -> dict[str, Any]:
    return {
        "population": {"clients": 1},
        "evaluation": {"references": ["controller"]},  # nothing random runs on a machine unasked
        "ppo": {
            "actor_hidden": [len(biases) for _, biases in policy.layers[:-1]],
            "activation": policy.network.activation,
            "observation_clip": min(float(policy.normalise.limit), SETTLED),
        },
    }


def _state_of(config: Config, policy: Policy) -> State:
    """It acts as `policy` does. Its critic and its rewards' scale are yet to be learned."""
    arrays = [array.ravel() for layer in policy.layers for array in layer] + [policy.log_std]
    mean, scale = (part.astype(np.float64) for part in policy.normalise[:2])
    fresh = model_for(config, policy.spaces).initial(generator(config.seed, "weights"))
    return State(
        policy.spaces,
        fresh | {"actor": np.concatenate(arrays, dtype=np.float32)},
        Statistics(Moments(SETTLED, mean, scale**2), Moments.empty()),
        np.array([config.ppo.initial_beta]),
        activation=config.ppo.activation,
    )
