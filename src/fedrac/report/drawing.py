"""One look for every figure, and labels that fit, with their math told from their text."""

import functools
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import font_manager, style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import MaxNLocator

# Pandoc's rule, which keeps prices text: no space just inside the dollars, and no digit after.
FORMULA = re.compile(r"((?<![\\$])\$[^\s$][^$]{0,200}(?<![\s\\])\$(?![\d$]))")
# Matplotlib lets these pass, and LaTeX would obey them.
UNSAFE = re.compile(r"[%#&]|\^\^|\\text\s*\{[^}]*[\\{^_]")
LATEX_TEXT = str.maketrans(
    {letter: rf"\{letter}" for letter in "#$%&_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}  # after \\, they would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
# pdfTeX takes none of these as it is typed, in text or in math.
COMMANDS = {
    "αβγδεζηθικλμ": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu",
    "νξπρστυφχψω": "nu xi pi rho sigma tau upsilon varphi chi psi omega",
    "ΓΔΘΛΞΠΣΦΨΩ≤≥≈≠∞": "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega le ge approx ne infty",
}
LATEX_SYMBOLS = {ord("−"): r"{\ensuremath{-}}"} | {
    ord(symbol): rf"{{\ensuremath{{\{name}}}}}"
    for symbols, names in COMMANDS.items()
    for symbol, name in zip(symbols, names.split(), strict=True)
}


WIDTH = 10.5  # inches
DPI = 160
LETTER_POINTS = 6.5  # the width of a digit in a tick's label
STEPS = [1, 2, 5, 10]
INK, MUTED, FAINT = "#1c2430", "#5d6878", "#e4e8ee"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")

STYLE = {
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


def pieces(label: str) -> list[tuple[str, bool]]:
    """Return each stretch of the label, and whether it is a formula, with its dollars."""
    line = "".join(letter if letter.isprintable() else " " for letter in label)
    parts = FORMULA.split(line)
    return [(part, bool(n % 2) and _is_math(part)) for n, part in enumerate(parts) if part]


def for_latex(label: str) -> str:
    """Return `label` escaped for LaTeX, but for its formulas."""
    return "".join(
        part if is_math else part.translate(LATEX_TEXT) for part, is_math in pieces(label)
    ).translate(LATEX_SYMBOLS)


@functools.cache
def _is_math(formula: str) -> bool:
    try:
        MathTextParser("path").parse(formula)
    except Exception:  # the parser's failures are of many types
        return False
    return not UNSAFE.search(formula)


@contextmanager
def house_style(math: bool = False) -> Iterator[None]:
    """Apply fedrac's style. Both draw and render within it, as tick labels are made late.

    With `math`, a user's words have to go through `typeset`. Without, they are only ever text.
    """
    wide = sorted({font.name for font in font_manager.fontManager.ttflist if "CJK" in font.name})
    fonts = {"font.family": ["DejaVu Sans", *wide[:1]], "text.parse_math": math}
    with style.context(["default", STYLE | fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the same words
        yield


def render(figure: Figure, file_format: str = "png") -> bytes:
    """Return the figure as a file's bytes, without a date, so that equal figures are equal."""
    picture = io.BytesIO()
    undated: dict[str, Any] = {"CreationDate": None} if file_format == "pdf" else {}
    figure.savefig(picture, format=file_format, dpi=DPI, metadata=undated)
    figure.set_layout_engine("none")  # laying out is most of the cost, and once is enough
    return picture.getvalue()


def fitted(text: str, width: int, lines: int = 2) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(printable, width, max_lines=lines, placeholder="…", break_on_hyphens=False)


def typeset(label: str, width: int, lines: int = 2) -> str:
    """Return `label` as `fitted` does, with formulas as math. No line breaks inside one."""
    formulas = [part for part, is_math in pieces(label) if is_math]
    masked = "".join(_stand_in(part) if is_math else part for part, is_math in pieces(label))
    masked = re.sub(rf"\S{{{width + 1},}}", lambda word: word[0].replace("=", "= "), masked)
    wrapped = textwrap.fill(masked, width, max_lines=lines, placeholder="…", break_on_hyphens=False)
    return re.sub("\0", lambda _: formulas.pop(0), wrapped.replace("$", r"\$").replace("\1", ""))


def _stand_in(formula: str) -> str:
    """Return a word about as long as the formula will look, of letters that no label has."""
    return "\0".ljust(len(re.sub(r"\\[a-zA-Z]+|[${}^_]", "", formula)) + 1, "\1")


def add_legend(owner: Any, handles: Sequence[Artist], labels: Sequence[str], **place: Any) -> None:
    """Add a legend whose labels may begin with `_`, which Matplotlib would drop."""
    legend = owner.legend(handles, ["label"] * len(handles), **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def count_along_x(axes: Axes, what: str) -> None:
    axes.set_xlabel(what)
    space_ticks(axes, integer=True)


def space_ticks(axes: Axes, integer: bool = False) -> None:
    axes.xaxis.set_major_locator(_RoomyLocator(6, integer=integer, steps=STEPS, min_n_ticks=1))


class _RoomyLocator(MaxNLocator):
    """Matplotlib allows each label three ems. This drops ticks until the real labels fit."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        axis: Any = self.axis
        width = axis.axes.bbox.width / axis.axes.figure.dpi * 72
        for intervals in range(6, 0, -1):
            self.set_params(nbins=intervals)
            ticks = super().tick_values(vmin, vmax)
            letters = max(map(len, axis.get_major_formatter().format_ticks(ticks)))
            if (ticks[1] - ticks[0]) * width >= (letters + 1) * LETTER_POINTS * abs(vmax - vmin):
                break
        return ticks
