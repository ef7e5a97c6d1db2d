"""One look for every figure, in which a user's words are only ever text."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import font_manager, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

WIDTH = 10.5  # inches
DPI = 160
INK, MUTED, FAINT = "#1c2430", "#5d6878", "#e4e8ee"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

STYLE = {
    "text.parse_math": False,
    "font.size": 9.5,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.formatter.useoffset": False,
    "axes.edgecolor": "#aab2bf",
    "grid.color": FAINT,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
    "text.color": INK,
    **dict.fromkeys(["axes.labelcolor", "xtick.color", "ytick.color"], MUTED),
}


@contextmanager
def house_style() -> Iterator[None]:
    """Both draw and render within it, since Matplotlib makes its tick labels late."""
    wide = sorted({font.name for font in font_manager.fontManager.ttflist if "CJK" in font.name})
    fonts = {"font.family": ["DejaVu Sans", *wide[:1]]}
    with style.context(["default", STYLE | fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the same words
        yield


def render(figure: Figure, file_format: str = "png") -> bytes:
    picture = io.BytesIO()
    undated: dict[str, Any] = {"CreationDate": None} if file_format == "pdf" else {}
    figure.savefig(picture, format=file_format, dpi=DPI, metadata=undated)
    figure.set_layout_engine("none")  # laying out is most of the cost, and once is enough
    return picture.getvalue()


def fitted(text: str, width: int, lines: int = 2) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(printable, width, max_lines=lines, placeholder="…", break_on_hyphens=False)


def add_legend(owner: Any, handles: Sequence[Artist], labels: Sequence[str], **place: Any) -> None:
    """The words go in afterwards, because Matplotlib drops a label that starts with `_`."""
    legend = owner.legend(handles, ["label"] * len(handles), **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def count_along_x(axes: Axes, what: str) -> None:
    axes.set_xlabel(what)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
