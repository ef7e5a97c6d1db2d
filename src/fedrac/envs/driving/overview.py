"""Several networks on one sheet, like the paper's Figure 4."""

import io
import math
import warnings

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from fedrac.envs.driving.maps import CREDIT
from fedrac.envs.driving.network import RoadNetwork

COLUMNS, PANEL_INCHES, ROAD = 5, 2.6, "#27364b"
FONT = "DejaVu Sans"  # comes with Matplotlib


def draw_overview(networks: list[tuple[str, RoadNetwork]], file_format: str) -> bytes:
    """A picture with a numbered panel for each named network."""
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
    axes.add_collection(LineCollection(network.lanes, colors=ROAD, linewidths=0.6))
    axes.add_collection(PolyCollection(network.junctions, color=ROAD, linewidths=0.3))
    axes.margins(0.08)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("#cccccc")
    metres = 10 ** math.floor(math.log10(max(*axes.dataLim.size, 2) / 2))
    axes.add_artist(
        AnchoredSizeBar(axes.transData, metres, f"{metres} m", "lower left", frameon=False)
    )


def _fonts_for(text: str) -> list[str]:
    """The default font, then installed ones that have the characters it lacks."""
    fonts, missing = [FONT], set(map(ord, text)) - _characters(font_manager.findfont(FONT))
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
