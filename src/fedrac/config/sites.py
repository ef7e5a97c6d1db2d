"""How long `fedrac serve` waits for its sites."""

from typing import Annotated

from pydantic import Field

from fedrac.config.base import Section

Seconds = Annotated[float, Field(gt=0, le=1e7)]


class Sites(Section):
    deadline: Seconds = 600.0  # for the reports of a round, or of one of its stages
    wait: Seconds = 86_400.0  # for the sites to join
