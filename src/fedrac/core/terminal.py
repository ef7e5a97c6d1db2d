"""Show a user's text on a terminal, without the control codes in it taking effect."""

import logging
import re
from typing import Any, TextIO

# All control characters but the tab and the line feed, and those that reverse the text's direction.
CONTROL_CODE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    r"""Return `text` with each control code spelled out, as in \x1b."""
    return CONTROL_CODE.sub(lambda code: code[0].encode("unicode_escape").decode(), text)


def escape_record(record: logging.LogRecord) -> bool:
    """Spell out the control codes in a log's message. It is a filter that lets every record by."""
    record.msg = escape_controls(record.getMessage())
    record.args = ()
    return True


class EscapingStream:
    """A text stream that spells out the control codes in whatever is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_controls(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
