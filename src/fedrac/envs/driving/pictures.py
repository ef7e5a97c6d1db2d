"""Draw streets: a video frame round the learning car, and a sheet of several networks."""

import functools
import io
import math
import warnings
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image, ImageDraw, ImageFont

from fedrac.envs.driving.maps import CREDIT
from fedrac.envs.driving.network import Line, RoadNetwork

PIXELS = 480  # along each side of the frame
METRES = 160.0  # that those pixels show
OVERSAMPLING = 2  # Pillow draws jagged edges, which shrinking smooths
LANE_WIDTH = 3.7  # lanes lie 3.2 m apart; the overlap hides the seams between them
CAR_LENGTH = 5.0
CAR_WIDTH = 2.0
GROUND, ROAD, INK, LEARNER, TRAFFIC = "#f3f1ea", "#b9bdc4", "#222222", "#d62718", "#1f4e9c"
COLUMNS, PANEL_INCHES, ROAD_ON_SHEET = 5, 2.6, "#27364b"


class Car(NamedTuple):
    bumper: tuple[float, float]  # x and y of the front one's middle
    heading: float  # degrees clockwise from north


def draw_frame(network: RoadNetwork, learner: Car, others: list[Car], caption: str) -> np.ndarray:
    """Return a video's frame of the streets round the `learner`, as an RGB array."""
    side = PIXELS * OVERSAMPLING
    scale = side / METRES
    left = learner.bumper[0] - METRES / 2
    top = learner.bumper[1] + METRES / 2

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
    east = math.sin(math.radians(car.heading))
    north = math.cos(math.radians(car.heading))
    x, y = car.bumper
    half = CAR_WIDTH / 2
    corners = [(0, 0), (-1, half), (-CAR_LENGTH, half), (-CAR_LENGTH, -half), (-1, -half)]
    return [
        (x + ahead * east + aside * north, y + ahead * north - aside * east)
        for ahead, aside in corners
    ]


@functools.lru_cache(maxsize=4)
def _bounds(network: RoadNetwork) -> list[np.ndarray]:
    """Return the lowest and highest x and y of each lane, and of each junction, as (n, 2, 2)."""
    return [
        np.reshape([(np.min(line, axis=0), np.max(line, axis=0)) for line in lines], (-1, 2, 2))
        for lines in (network.lanes, network.junctions)
    ]


def _in_view(bounds: np.ndarray, centre: Car) -> np.ndarray:
    offsets = bounds - centre.bumper
    reach = METRES / 2 + LANE_WIDTH
    return np.flatnonzero(((offsets[:, 0] < reach) & (offsets[:, 1] > -reach)).all(axis=1))


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)


FONT = "DejaVu Sans"  # comes with Matplotlib


def draw_overview(networks: list[tuple[str, RoadNetwork]], file_format: str) -> bytes:
    """Return a picture with a numbered panel for each named network."""
    columns = min(len(networks), COLUMNS)
    rows = math.ceil(len(networks) / columns)
    size = (max(columns, 2) * PANEL_INCHES, rows * PANEL_INCHES + 0.5)
    figure = Figure(size, layout="constrained")
    fonts = _fonts_for("".join(name for name, _ in networks))
    for number, (name, network) in enumerate(networks, start=1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(f"{number}. {name}", fontsize=11, family=fonts, parse_math=False)
        _draw_network(axes, network)
    figure.supxlabel(f"{CREDIT} · openstreetmap.org/copyright", fontsize=9)

    picture = io.BytesIO()
    with warnings.catch_warnings():
        # With no font for a name's script, the panel's number still tells which map it is.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format=file_format, dpi=120)
    return picture.getvalue()


def _draw_network(axes: Axes, network: RoadNetwork) -> None:
    axes.add_collection(LineCollection(network.lanes, colors=ROAD_ON_SHEET, linewidths=0.6))
    axes.add_collection(PolyCollection(network.junctions, color=ROAD_ON_SHEET, linewidths=0.3))
    axes.margins(0.08)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("#cccccc")
    metres = 10 ** math.floor(math.log10(max(*axes.dataLim.size, 2) / 2))
    axes.add_artist(
        AnchoredSizeBar(axes.transData, metres, f"{metres} m", "lower left", frameon=False)
    )


def _fonts_for(text: str) -> list[str]:
    """Return the default font, and then installed ones that have the characters it lacks."""
    fonts = [FONT]
    missing = set(map(ord, text)) - _characters(font_manager.findfont(FONT))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        if not missing:
            break
        if not font.name.startswith("Last Resort") and (found := missing & _characters(font.fname)):
            fonts.append(font.name)
            missing -= found
    return fonts


def _characters(font_file: str) -> set[int]:
    try:
        return set(font_manager.get_font(font_file).get_charmap())
    except OSError:  # Matplotlib's list of fonts outlives the ones that are uninstalled
        return set()
