"""references.json: how each reference fared in each episode, so that none has to play twice."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.schema import STOPS
from fedrac.config.sources import to_table
from fedrac.core.documents import checked, read_json, write_json
from fedrac.federation.outcomes import Ending, Report
from fedrac.store.folder import RunFolder

# Version 1 held only the returns, and its controller played through the policy's wrappers.
# So such a file opens with no `played`, and the references play again.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Played:
    """How one player fared in one client's episodes."""

    returns: tuple[float, ...]
    lengths: tuple[int, ...] = ()
    endings: tuple[Ending, ...] = ()
    tallies: dict[str, tuple[float, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, report: Report) -> "Played":
        return cls(report.returns, report.lengths, report.endings, report.tallies)


Plays = dict[int, Played]  # by client


class StoredReferences(BaseModel):
    settings: dict[str, Any]
    played: dict[str, dict[int, Played]] = {}


def write_references(folder: RunFolder, config: Config, plays: Mapping[str, Plays]) -> None:
    """Store the references' episodes, with the settings that decide them."""
    played = {
        name: {client: asdict(episodes) for client, episodes in by_client.items()}
        for name, by_client in plays.items()
    }
    content = {"settings": _deciding(config), "played": played}
    write_json(folder.references, content, FORMAT_VERSION, folder.is_private)


def read_references(folder: RunFolder, config: Config) -> dict[str, Plays]:
    """Return what the references played, unless the settings that decide it have been edited."""
    if not folder.references.is_file():
        return {}
    stored = read_stored_references(folder)
    return stored.played if stored.settings == _deciding(config) else {}


def read_stored_references(folder: RunFolder) -> StoredReferences:
    content = read_json(folder.references, FORMAT_VERSION)
    return checked(folder.references, content, StoredReferences)


def _deciding(config: Config) -> dict[str, Any]:
    table = to_table(config)
    population = {k: x for k, x in table["population"].items() if k not in ("table", "maps")}
    timing = ("evaluation.every", *STOPS)
    evaluation = {k: x for k, x in table["evaluation"].items() if f"evaluation.{k}" not in timing}
    deciding = {"seed": config.seed, "population": population, "evaluation": evaluation}
    # Episodes from before there were safety settings have no tallies, and so are played again.
    return deciding | {"safety": [config.safety.limited, table["safety"].get("guard")]}
