"""Fill a template. Every value is escaped, and every picture goes inside the page."""

import base64
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedrac.core.errors import BadInput
from fedrac.core.files import write_atomic
from fedrac.core.version import __version__

MISSING = "–"
FOOTER = b"<footer>Written by fedrac "


def fill(template: str, **values: Any) -> str:
    """Return the page that `template` makes of `values`."""
    pages = Environment(
        loader=PackageLoader("fedrac.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "count": count, "size": size, "inlined": inlined}
    page = pages.get_template(template).render(version=__version__, **values)
    return page.encode(errors="replace").decode()  # a file's name need not be valid Unicode


def check_page(path: Path) -> None:
    """Raise BadInput if writing a page at `path` would overwrite a file that is not fedrac's."""
    if os.path.lexists(path) and not (path.is_file() and FOOTER in path.read_bytes()):
        raise BadInput(f"fedrac did not write {path}, and the report would overwrite it. Move it.")


def write_page(path: Path, page: str, private: bool) -> None:
    check_page(path)
    write_atomic(path, page, private)


def number(value: float | None, signed: bool = False) -> str:
    """Format a number with three significant digits, and all those before the point."""
    if value is None or not math.isfinite(value):
        return MISSING
    sign = "+" if signed and value else ""
    digits = ",.0f" if 99.95 <= abs(value) < 1e9 else "#.3g" if value else ".0f"
    return format(value, sign + digits).replace("-", "−")


def count(value: float) -> str:
    return f"{value:,.0f}" if math.isfinite(value) else MISSING


def size(octets: float) -> str:
    """Format a number of bytes, as in "4.39 MB"."""
    if not math.isfinite(octets):
        return MISSING
    for unit in ("B", "kB", "MB", "GB"):
        if octets < 999.5:
            return f"{octets:.3g} {unit}"
        octets /= 1000
    return f"{octets:,.1f} TB"


def coverage(scored: Sequence[int], clients: int) -> str:
    """Return "of 3 in 5 clients" for scores over `scored` clients, or "" if none is missing."""
    fewest = min(scored, default=clients)
    most = max(scored, default=clients)
    span = f"{fewest:,} to {most:,}" if fewest < most else f"{fewest:,}"
    return f"of {span} in {clients:,} clients" if fewest < clients else ""


def coverage_of(evaluation: Mapping[str, Any] | None) -> str:
    """Return the `coverage` of one evaluation."""
    apart, summed, absent = (
        len((evaluation or {}).get(part, ())) for part in ("clients", "summed", "left_out")
    )
    return coverage([apart + summed], apart + summed + absent)


def inlined(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
