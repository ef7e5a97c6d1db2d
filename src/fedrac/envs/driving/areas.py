"""Boxes on the globe, and ours for the ten areas that the paper names."""

import math
from typing import NamedTuple

from fedrac.core.errors import BadInput

MAX_SQUARE_KM = 25
KM_PER_DEGREE = 111.2


class Area(NamedTuple):
    """A box on the globe, in degrees."""

    south: float
    west: float
    north: float
    east: float


# The paper gives names and no coordinates, so the boxes are ours.
HONG_KONG = {
    "causeway_bay": Area(22.2755, 114.1800, 22.2840, 114.1910),
    "central": Area(22.2780, 114.1510, 22.2870, 114.1620),
    "chai_wan": Area(22.2610, 114.2335, 22.2715, 114.2450),
    "clear_water_bay": Area(22.3310, 114.2590, 22.3410, 114.2700),
    "kai_tak": Area(22.3250, 114.1935, 22.3350, 114.2045),
    "kennedy_town": Area(22.2790, 114.1235, 22.2875, 114.1350),
    "north_point": Area(22.2865, 114.1925, 22.2945, 114.2040),
    "po_lam": Area(22.3180, 114.2525, 22.3280, 114.2635),
    "sham_shui_po": Area(22.3250, 114.1580, 22.3326, 114.1680),
    "tseung_kwan_o": Area(22.3020, 114.2545, 22.3120, 114.2655),
}


def parse_area(text: str) -> Area:
    """Return the box that "SOUTH,WEST,NORTH,EAST" gives, or raise BadInput."""
    form = "Give SOUTH,WEST,NORTH,EAST in degrees, such as 22.278,114.151,22.287,114.162."
    try:
        south, west, north, east = map(float, text.replace(",", " ").split())
    except ValueError:
        raise BadInput(f"The box '{text}' is not four numbers. {form}") from None
    if not (-90 <= south < north <= 90 and -180 <= west < east <= 180):
        raise BadInput(f"The box '{text}' has its numbers out of order or out of range. {form}")
    square_km = (north - south) * (east - west) * KM_PER_DEGREE**2
    square_km *= math.cos(math.radians((south + north) / 2))
    if square_km > MAX_SQUARE_KM:
        raise BadInput(
            f"The box '{text}' covers {square_km:,.1f} km², past the limit of {MAX_SQUARE_KM}. "
            "About 1 km² is enough for the traffic."
        )
    return Area(south, west, north, east)
