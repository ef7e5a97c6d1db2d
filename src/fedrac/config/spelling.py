"""Numbers and booleans from the command line that remember how they were typed.

`--kwarg firmware=2.10` is the number 2.1 for one environment and the text "2.10" for another.
Only the environment can tell, so the spelling is kept until `with_text_arguments` has asked it.
"""

import datetime
from typing import Any


class Spelled:
    """A value as TOML reads it, with the text that was typed."""

    value: Any
    spelling: str


class _SpelledInt(Spelled, int):
    """An integer with its spelling. It also stands for a boolean, which has no subclass."""


class _SpelledFloat(Spelled, float):
    pass


def with_spelling(value: Any, text: str) -> Any:
    """Return an environment's argument, given what TOML made of it and the text that was typed."""
    if isinstance(value, datetime.date | datetime.time):  # no argument can be a date
        return text
    if not isinstance(value, int | float):
        return value
    spelled = _SpelledInt(value) if isinstance(value, int) else _SpelledFloat(value)
    spelled.value = value
    spelled.spelling = text
    return spelled
