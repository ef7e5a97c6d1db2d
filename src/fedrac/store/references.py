"""references.json: what each reference earned in each episode, so that none has to play twice."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from fedrac.config import Config
from fedrac.config.sources import to_table
from fedrac.core.documents import checked, read_json, write_json
from fedrac.federation.server.references import Returns
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 1


class _Stored(BaseModel):
    settings: dict[str, Any]
    returns: dict[str, dict[int, list[float]]]


def write_references(folder: RunFolder, config: Config, returns: Mapping[str, Returns]) -> None:
    write_json(
        folder.references, {"settings": _deciding(config), "returns": returns}, FORMAT_VERSION
    )


def read_references(folder: RunFolder, config: Config) -> dict[str, Any]:
    """Nothing, if the settings that decide the episodes have been edited since."""
    if not folder.references.is_file():
        return {}
    stored = checked(folder.references, read_json(folder.references, FORMAT_VERSION), _Stored)
    return stored.returns if stored.settings == _deciding(config) else {}


def _deciding(config: Config) -> dict[str, Any]:
    table = to_table(config)
    population = {k: x for k, x in table["population"].items() if k not in ("table", "maps")}
    evaluation = {k: x for k, x in table["evaluation"].items() if k not in ("every", "patience")}
    return {"seed": config.seed, "population": population, "evaluation": evaluation}
