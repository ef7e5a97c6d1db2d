"""The kinds of number that settings hold, each with its limits."""

from typing import Annotated

from pydantic import Field

MAX_CLIENTS = 100_000

Seed = Annotated[int, Field(ge=0, lt=2**63)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Period = Annotated[int, Field(ge=0, le=1_000_000)]  # in rounds; 0 is never
Clients = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Positive = Annotated[float, Field(gt=0, le=1e12)]
Range = Annotated[list[float], Field(min_length=2, max_length=2)]
