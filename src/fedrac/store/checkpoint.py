"""The coordinator's whole state as one safetensors file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from fedrac.federation.state import Imitation, Lateness, State
from fedrac.store.lateness import lateness_from, stored_lateness
from fedrac.store.migrations import upgrade_checkpoint

FORMAT_VERSION = 3


def save_checkpoint(state: State, path: Path, private: bool = False, notes: Any = None) -> None:
    """Store `state` atomically.

    Args:
        state: What to store.
        path: The file.
        private: Whether only its owner may read it.
        notes: Any further JSON, which `load_notes` returns.
    """
    arrays = (
        state.weights
        | prefixed("learner", state.learner_memory)
        | prefixed("statistics", state.statistics.to_arrays())
        | _flattened("strategy", state.memory)
        | _flattened("own_weights", state.own_weights)
        | _flattened("held_weights", state.held_weights)
        | _flattened("own_statistics", {c: s.to_arrays() for c, s in state.own_statistics.items()})
        | _flattened("own_units", {c: m.to_arrays() for c, m in state.own_units.items()})
        | prefixed("acting", {str(client): actor for client, actor in state.acting.items()})
        | prefixed("personal", state.personal)
        | prefixed("history", state.history)
        | _flattened("optimizer", state.optimizer)
        | _flattened("recent_moments", {c: s.to_arrays() for c, s in state.recent_moments.items()})
    )
    facts = {
        "round": state.round,
        "env_steps": state.env_steps,
        "spaces": state.spaces.to_json(),
        "activation": state.activation,
        "recent_moments": list(state.recent_moments),
        "keep_alive": state.keep_alive,
        "clients": state.clients,
        "state_versions": list(state.state_versions.items()),
        "networks": list(state.weights),
        "shared_units": sorted(state.shared_units),
    }
    if state.lateness != Lateness():
        facts["lateness"], late_arrays = stored_lateness(state.lateness)
        arrays |= prefixed("late", late_arrays)
    if state.has_private_parts:
        facts["has_private_parts"] = True
    if state.imitation:
        facts["imitation"] = state.imitation._asdict()
    if notes:
        facts["notes"] = notes
    save_arrays(path, arrays, "checkpoint", FORMAT_VERSION, facts, private)


def load_checkpoint(path: Path) -> State:
    """Return the state in a checkpoint of any released format, or raise BadInput."""
    arrays, facts = load_arrays(path, "checkpoint", FORMAT_VERSION)
    try:
        if stored_version(path) in (1, 2):
            arrays, facts = upgrade_checkpoint(arrays, facts)
        recent_moments = _statistics("recent_moments", arrays)
        own_units = _by_client("own_units", arrays)
        spaces = Spaces(**facts["spaces"])
        return State(
            spaces,
            {network: arrays[network] for network in facts["networks"]},
            Statistics.from_arrays(under("statistics", arrays)),
            facts["clients"],
            facts["round"],
            facts["env_steps"],
            memory=_grouped("strategy", arrays),
            own_weights=_by_client("own_weights", arrays),
            held_weights=_by_client("held_weights", arrays),
            own_statistics=_statistics("own_statistics", arrays),
            personal=under("personal", arrays),
            has_private_parts=facts.get("has_private_parts", False),
            optimizer=_grouped("optimizer", arrays),
            history=under("history", arrays),
            recent_moments={client: recent_moments[client] for client in facts["recent_moments"]},
            state_versions=dict(facts["state_versions"]),
            learner_memory=under("learner", arrays),
            imitation=Imitation(**facts["imitation"]) if "imitation" in facts else None,
            activation=facts["activation"],
            keep_alive=facts["keep_alive"],
            acting={int(client): actor for client, actor in under("acting", arrays).items()},
            own_units={client: Moments.from_arrays(own) for client, own in own_units.items()},
            shared_units=frozenset(facts["shared_units"]),
            lateness=lateness_from(facts.get("lateness"), under("late", arrays), spaces),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"{error!r}") from error


def load_notes(path: Path) -> Any:
    """Return the notes that a checkpoint was saved with, or None."""
    _, facts = load_arrays(path, "checkpoint", FORMAT_VERSION)
    return facts.get("notes")


def _statistics(prefix: str, arrays: Arrays) -> dict[int, Statistics]:
    return {c: Statistics.from_arrays(own) for c, own in _by_client(prefix, arrays).items()}


def _by_client(prefix: str, arrays: Arrays) -> dict[int, Arrays]:
    return {int(client): own for client, own in _grouped(prefix, arrays).items()}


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
