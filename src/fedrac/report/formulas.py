"""Tell the math in a label from its text. What cannot be typeset is text."""

import functools
import re

from matplotlib.mathtext import MathTextParser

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


def pieces(label: str) -> list[tuple[str, bool]]:
    """Each stretch of the label, and whether it is a formula, with its dollars."""
    line = "".join(letter if letter.isprintable() else " " for letter in label)
    parts = FORMULA.split(line)
    return [(part, bool(n % 2) and _is_math(part)) for n, part in enumerate(parts) if part]


def for_latex(label: str) -> str:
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
