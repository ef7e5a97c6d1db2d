"""How long `fedrac serve` waits for its sites, and what `fedrac join` keeps of its own."""

from typing import Annotated, Any

from pydantic import Field

from fedrac.config.base import Section
from fedrac.config.numbers import Positive
from fedrac.config.tags import PathText

Seconds = Annotated[float, Field(gt=0, le=1e7)]


class Sites(Section):
    deadline: Seconds = 600.0  # for the reports of a round, or of one of its stages
    wait: Seconds = 86_400.0  # for the sites to join


class Site(Section):
    """These never travel, and hold for whatever a site later runs by itself."""

    folder: PathText = None  # with it, the environment is treated as a machine
    max_noise: Positive | None = None
    context: dict[str, Any] | None = None  # the values that are not the environment's arguments
