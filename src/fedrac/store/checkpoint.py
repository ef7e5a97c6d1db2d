"""The coordinator's whole state as one safetensors file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.core.arrays import (
    Arrays,
    damaged,
    load_arrays,
    prefixed,
    save_arrays,
    stored_version,
    under,
)
from fedrac.core.moments import Moments, Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.state import Imitation, KLController, State
from fedrac.federation.tasks import NETWORKS

FORMAT_VERSION = 3
OLD_VARIANCE_FLOOR = 1e-12  # versions 1 and 2 took a smaller variance for none


def save_checkpoint(state: State, path: Path, private: bool = False) -> None:
    """Store `state` atomically. Only its owner can read a `private` file."""
    arrays = (
        state.weights
        | {"beta": state.betas}
        | prefixed("statistics", state.statistics.to_arrays())
        | _flattened("strategy", state.memory)
        | _flattened("own_weights", state.own_weights)
        | _flattened("own_statistics", {c: s.to_arrays() for c, s in state.own_statistics.items()})
        | _flattened("own_units", {c: m.to_arrays() for c, m in state.own_units.items()})
        | prefixed("acting", {str(client): actor for client, actor in state.acting.items()})
        | prefixed("personal", state.personal)
        | prefixed("history", state.history)
        | _flattened("optimizer", state.optimizer)
        | _flattened("witnesses", {c: s.to_arrays() for c, s in state.recent_moments.items()})
    )
    facts = {
        "round": state.round,
        "env_steps": state.env_steps,
        "spaces": state.spaces.to_json(),
        "activation": state.activation,
        "witnesses": list(state.recent_moments),
        "keep_alive": state.keep_alive,
        "pace": state.pace._asdict(),
        "shared_units": sorted(state.shared_units),
    }
    if state.imitation:
        facts["imitation"] = state.imitation._asdict()
    save_arrays(path, arrays, "checkpoint", FORMAT_VERSION, facts, private)


def load_checkpoint(path: Path) -> State:
    """Return the state in a checkpoint of any released format, or raise BadInput."""
    arrays, facts = load_arrays(path, "checkpoint", FORMAT_VERSION)
    if stored_version(path) in (1, 2):
        arrays = _without_tiny_variances(arrays)
    try:
        recent_moments = _statistics("witnesses", arrays)
        own_units = _grouped("own_units", arrays)
        return State(
            Spaces(**facts["spaces"]),
            {network: arrays[network] for network in NETWORKS},
            Statistics.from_arrays(under("statistics", arrays)),
            arrays["beta"],
            facts["round"],
            facts["env_steps"],
            memory=_grouped("strategy", arrays),
            own_weights={int(c): own for c, own in _grouped("own_weights", arrays).items()},
            own_statistics=_statistics("own_statistics", arrays),
            personal=under("personal", arrays),
            optimizer=_grouped("optimizer", arrays),
            history=under("history", arrays),
            recent_moments={
                client: recent_moments[client] for client in facts.get("witnesses", [])
            },
            pace=KLController(**facts.get("pace", {})),
            imitation=Imitation(**facts["imitation"]) if "imitation" in facts else None,
            activation=facts.get("activation", "relu"),
            keep_alive=facts.get("keep_alive", False),
            acting={int(client): actor for client, actor in under("acting", arrays).items()},
            own_units={int(c): Moments.from_arrays(own) for c, own in own_units.items()},
            shared_units=frozenset(facts.get("shared_units", ())),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"{error!r}") from error


def _without_tiny_variances(arrays: Arrays) -> Arrays:
    """Zero the variances that an older run ignored, so that its networks keep their inputs."""
    return arrays | {
        name: np.where(array > OLD_VARIANCE_FLOOR, array, 0.0)
        for name, array in arrays.items()
        if name.endswith("/variance") and not name.startswith("strategy/")
    }


def _statistics(prefix: str, arrays: Arrays) -> dict[int, Statistics]:
    return {int(c): Statistics.from_arrays(own) for c, own in _grouped(prefix, arrays).items()}


def _flattened(prefix: str, groups: Mapping[Any, Arrays]) -> Arrays:
    return {
        f"{prefix}/{group}/{name}": array
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }


def _grouped(prefix: str, arrays: Arrays) -> dict[str, Arrays]:
    groups: dict[str, Arrays] = defaultdict(dict)
    for path, array in under(prefix, arrays).items():
        group, _, name = path.partition("/")
        groups[group][name] = array
    return dict(groups)
