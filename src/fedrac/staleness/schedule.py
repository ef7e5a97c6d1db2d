"""Who was counted when, as each line of metrics records it."""

import zlib

from pydantic import BaseModel, NonNegativeInt

from fedrac.federation.state import State


class Arrival(BaseModel):
    """A late report, which came with this round's last exchange."""

    client: NonNegativeInt
    rounds_late: NonNegativeInt


class Dropout(BaseModel):
    """A client that brought no sound report in one of this round's exchanges."""

    client: NonNegativeInt
    exchange: NonNegativeInt


class RoundSchedule(BaseModel):
    """All that chance and time decided in one round."""

    asked: list[NonNegativeInt] = []
    behind: list[NonNegativeInt] = []  # those of them that the round went on without
    arrived: list[Arrival] = []
    failed: list[Dropout] = []
    checksum: int = 0  # of the networks after the round


def checksum_of(state: State) -> int:
    return zlib.crc32(b"".join(state.weights[name].tobytes() for name in sorted(state.weights)))
