"""A run's clients as they were drawn, so that no later reader of a table changes them."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedrac.config import Population
from fedrac.core.errors import BadInput
from fedrac.core.files import read_bytes
from fedrac.population.params import Params
from fedrac.population.table import MAX_BYTES


class Origin(BaseModel):
    """The settings that drew the clients, but for their number."""

    seed: int
    vary: dict[str, Any]
    maps: str | None = None
    table_sha256: str | None = None
    table_encoding: str | None = None

    @property
    def table(self) -> tuple[str | None, str | None]:
        return self.table_sha256, self.table_encoding


class Fleet(BaseModel):
    origin: Origin
    clients: list[Params] = Field(min_length=1)

    @property
    def rows(self) -> list[Params]:
        """What the table gave."""
        varied = self.origin.vary
        return [{k: x for k, x in params.items() if k not in varied} for params in self.clients]


def origin_of(population: Population) -> Origin:
    origin = Origin(**population.model_dump(include=set(Origin.model_fields), exclude_none=True))
    if population.table:
        with suppress(BadInput):  # whoever needs its rows will say why there are none
            table = read_bytes(Path(population.table), MAX_BYTES)
            origin.table_sha256 = hashlib.sha256(table).hexdigest()
    return origin
