"""A video frame: the streets round the learning car, from above, with north at the top."""

import functools
import math
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from fedrac.envs.driving.maps import CREDIT
from fedrac.envs.driving.network import Line, RoadNetwork

PIXELS, METRES = 480, 160.0  # along each side of the frame
OVERSAMPLING = 2  # Pillow draws jagged edges, which shrinking smooths
LANE_WIDTH = 3.7  # lanes lie 3.2 m apart; the overlap hides the seams between them
CAR_LENGTH, CAR_WIDTH = 5.0, 2.0
GROUND, ROAD, INK, LEARNER, TRAFFIC = "#f3f1ea", "#b9bdc4", "#222222", "#d62718", "#1f4e9c"


class Car(NamedTuple):
    bumper: tuple[float, float]  # x and y of the front one's middle
    heading: float  # degrees clockwise from north


def draw_frame(network: RoadNetwork, learner: Car, others: list[Car], caption: str) -> np.ndarray:
    side = PIXELS * OVERSAMPLING
    scale = side / METRES
    left, top = learner.bumper[0] - METRES / 2, learner.bumper[1] + METRES / 2

    def on_canvas(line: Line) -> Line:
        return [((x - left) * scale, (top - y) * scale) for x, y in line]

    canvas = Image.new("RGB", (side, side), GROUND)
    pen = ImageDraw.Draw(canvas)
    lane_bounds, junction_bounds = _bounds(network)
    for n in _in_view(lane_bounds, learner):
        pen.line(on_canvas(network.lanes[n]), ROAD, round(LANE_WIDTH * scale), joint="curve")
    for n in _in_view(junction_bounds, learner):
        pen.polygon(on_canvas(network.junctions[n]), ROAD)
    for car in others:
        pen.polygon(on_canvas(_outline(car)), TRAFFIC)
    pen.polygon(on_canvas(_outline(learner)), LEARNER)

    frame = canvas.reduce(OVERSAMPLING)
    pen = ImageDraw.Draw(frame)
    pen.rectangle((0, PIXELS - 22, PIXELS, PIXELS), "white")
    pen.text((6, PIXELS - 11), caption, INK, _font(), anchor="lm")
    pen.text((PIXELS - 6, PIXELS - 11), CREDIT, INK, _font(), anchor="rm")
    return np.array(frame)


def _outline(car: Car) -> Line:
    east, north = math.sin(math.radians(car.heading)), math.cos(math.radians(car.heading))
    (x, y), half = car.bumper, CAR_WIDTH / 2
    corners = [(0, 0), (-1, half), (-CAR_LENGTH, half), (-CAR_LENGTH, -half), (-1, -half)]
    return [
        (x + ahead * east + aside * north, y + ahead * north - aside * east)
        for ahead, aside in corners
    ]


@functools.lru_cache(maxsize=4)
def _bounds(network: RoadNetwork) -> list[np.ndarray]:
    """For lanes, and for junctions: each one's lowest and highest x and y, as (n, 2, 2)."""
    return [
        np.reshape([(np.min(line, axis=0), np.max(line, axis=0)) for line in lines], (-1, 2, 2))
        for lines in (network.lanes, network.junctions)
    ]


def _in_view(bounds: np.ndarray, centre: Car) -> np.ndarray:
    offsets, reach = bounds - centre.bumper, METRES / 2 + LANE_WIDTH
    return np.flatnonzero(((offsets[:, 0] < reach) & (offsets[:, 1] > -reach)).all(axis=1))


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
