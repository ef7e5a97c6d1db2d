"""The coordinator's whole state as one safetensors file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrac.core.arrays import Arrays, damaged, load_arrays, prefixed, save_arrays, under
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import NETWORKS
from fedrac.federation.state import State

FORMAT_VERSION = 1


def save_checkpoint(state: State, path: Path) -> None:
    own_statistics = {client: own.to_arrays() for client, own in state.own_statistics.items()}
    arrays = (
        state.weights
        | {"beta": state.betas}
        | prefixed("statistics", state.statistics.to_arrays())
        | _flattened("strategy", state.memory)
        | _flattened("own_weights", state.own_weights)
        | _flattened("own_statistics", own_statistics)
    )
    facts = {"round": state.round, "env_steps": state.env_steps, "spaces": state.spaces.to_json()}
    save_arrays(path, arrays, "checkpoint", FORMAT_VERSION, facts)


def load_checkpoint(path: Path) -> State:
    arrays, facts = load_arrays(path, "checkpoint", FORMAT_VERSION)
    try:
        return State(
            Spaces(**facts["spaces"]),
            {network: arrays[network] for network in NETWORKS},
            Statistics.from_arrays(under("statistics", arrays)),
            arrays["beta"],
            facts["round"],
            facts["env_steps"],
            _grouped("strategy", arrays),
            {int(client): own for client, own in _grouped("own_weights", arrays).items()},
            {
                int(client): Statistics.from_arrays(own)
                for client, own in _grouped("own_statistics", arrays).items()
            },
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"{error!r}") from error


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
