"""Read TOML and JSON, within limits that keep any file from exhausting the stack or the memory."""

import itertools
import json
import math
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, damaged, read_bytes, read_text, write_atomic

MAX_DEPTH = 32  # of tables and lists in what a user writes
MAX_STORED_DEPTH = 100
MAX_DIGITS = 300
MAX_STORED_BYTES = 250_000_000

TOML_TEXT = re.compile(  # strings and comments, closed or not
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.)*+"?'''
    r"""|'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+""",
    re.DOTALL,
)
LONG_KEY = re.compile(rf"\.(?:[\w \t-]++\.){{{MAX_DEPTH}}}")
LONG_NUMBER = re.compile(rf"\b\d\w{{{MAX_DIGITS}}}")
LEVELS = {"[": 1, "{": 1, "]": -1, "}": -1}

Stored = TypeVar("Stored")


class PastLimit(BadInput):
    """Input is nested too deeply, or holds too long a number."""


def too_deep(limit: int = MAX_DEPTH) -> PastLimit:
    return PastLimit(f"Tables, lists and dotted names are nested past the limit of {limit} levels.")


def too_long() -> PastLimit:
    return PastLimit(f"A number is past the limit of {MAX_DIGITS} digits.")


def check_depth(value: Any, limit: int = MAX_DEPTH) -> None:
    """Refuse dicts and lists that nest more than `limit` deep. A dot in a key is a level too."""
    waiting = [(value, 1)] if isinstance(value, dict | list) else []
    while waiting:
        group, depth = waiting.pop()
        for key, item in group.items() if isinstance(group, dict) else enumerate(group):
            if (level := depth + (key.count(".") if isinstance(key, str) else 0)) > limit:
                raise too_deep(limit)
            if isinstance(item, dict | list):
                waiting.append((item, level + 1))


def parse_toml(text: str) -> dict[str, Any]:
    """Return the table in `text`. Raise PastLimit or tomllib.TOMLDecodeError if it has none."""
    # Before parsing, as tomllib recurses into lists and needs n² bytes for a key of n parts.
    bare = TOML_TEXT.sub("_", text)
    depths = itertools.accumulate(map(LEVELS.__getitem__, filter(LEVELS.__contains__, bare)))
    if MAX_DEPTH + 1 in depths or LONG_KEY.search(bare):
        raise too_deep()
    if LONG_NUMBER.search(bare):
        raise too_long()
    check_depth(table := tomllib.loads(text))
    return table


def read_toml(path: Path, max_bytes: int, newest: int) -> dict[str, Any]:
    """Read a user's TOML file, whose format_version is at most `newest`."""
    text, _ = read_text(path, max_bytes)
    try:
        table = parse_toml(text)
    except PastLimit as error:
        raise BadInput(f"{path}: {error}") from None
    if isinstance(version := table.get("format_version"), int):
        check_format(path, version, newest)
    return table


def parse_json(text: str | bytes, depth: int = MAX_STORED_DEPTH) -> Any:
    """Parse strict JSON, with finite numbers and at most `depth` levels, or raise ValueError."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite, parse_int=_whole)
    except RecursionError:
        raise too_deep(depth) from None
    check_depth(value, depth)
    return value


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON file that fedrac stored, whose format_version is at most `newest`."""
    raw = read_bytes(path, MAX_STORED_BYTES)
    try:
        content = parse_json(raw)
    except ValueError as error:
        raise damaged(path, str(error).rstrip(".")) from None
    if not (isinstance(content, dict) and type(content.get("format_version")) is int):
        raise damaged(path, "it has no format_version")
    check_format(path, content["format_version"], newest)
    return content


def write_json(path: Path, content: dict[str, Any], version: int, private: bool = False) -> None:
    text = json.dumps(content | {"format_version": version}, allow_nan=False)
    write_atomic(path, text, private)


def checked(path: Path, content: dict[str, Any], schema: type[Stored]) -> Stored:
    """Return a file's `content` as a dataclass or a pydantic model, or say what is damaged."""
    from pydantic import (
        TypeAdapter,
        ValidationError,
    )  # here, so that `load_policy` works without it

    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise damaged(path, f"{key:.80}: {problem['msg'].lower()}".lstrip(": ")) from None


def _finite(figure: str) -> float:
    if not math.isfinite(number := float(figure)):
        raise ValueError(f"'{figure:.40}' is not a finite number.")
    return number


def _whole(figure: str) -> int:
    if len(figure) > MAX_DIGITS + 1:
        raise too_long()
    return int(figure)
