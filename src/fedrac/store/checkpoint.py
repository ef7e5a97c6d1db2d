"""The coordinator's whole state as one safetensors file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrac.core.arrays import Arrays, damaged, load_arrays, prefixed, save_arrays, under
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.messages import NETWORKS
from fedrac.federation.state import Imitation, Pace, State

FORMAT_VERSION = 2  # a run that uses nothing which it added is still written as version 1


def save_checkpoint(state: State, path: Path) -> None:
    arrays = (
        state.weights
        | {"beta": state.betas}
        | prefixed("statistics", state.statistics.to_arrays())
        | _flattened("strategy", state.memory)
        | _flattened("own_weights", state.own_weights)
        | _flattened("own_statistics", {c: s.to_arrays() for c, s in state.own_statistics.items()})
    )
    added = (
        prefixed("personal", state.personal)
        | prefixed("history", state.history)
        | _flattened("optimizer", state.optimizer)
        | _flattened("witnesses", {c: s.to_arrays() for c, s in state.witnesses.items()})
    )
    facts = {"round": state.round, "env_steps": state.env_steps, "spaces": state.spaces.to_json()}
    version = 1
    newer_spaces = state.spaces.context or state.spaces.masked
    if added or newer_spaces or state.activation != "relu" or state.pace != Pace():
        version = FORMAT_VERSION
        facts |= {"activation": state.activation, "witnesses": list(state.witnesses)}
        facts |= {"pace": state.pace._asdict()}
    if state.imitation:
        version, facts = FORMAT_VERSION, facts | {"imitation": state.imitation._asdict()}
        facts |= {"activation": state.activation}
    save_arrays(path, arrays | added, "checkpoint", version, facts)


def load_checkpoint(path: Path) -> State:
    arrays, facts = load_arrays(path, "checkpoint", FORMAT_VERSION)
    try:
        witnesses = _statistics("witnesses", arrays)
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
            witnesses={client: witnesses[client] for client in facts.get("witnesses", [])},
            pace=Pace(**facts.get("pace", {})),
            imitation=Imitation(**facts["imitation"]) if "imitation" in facts else None,
            activation=facts.get("activation", "relu"),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"{error!r}") from error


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
