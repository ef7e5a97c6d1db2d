"""Know which files in a study's or a search's folder fedrac wrote, and touch no others.

Each output's hash is noted before it is written. So a file that the user has put in its place, or
has edited, is never taken for fedrac's.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, write_whole

FORMAT_VERSION = 1
RECORD_FILE = ".written.jsonl"
# What shows, near its start, that a release without that record wrote a file.
SIGNATURES = {
    ".csv": b",format_version\n",
    ".tex": b"% fedrac table",
    ".html": " · fedrac</title>".encode(),
    ".toml": b"format_version = ",
    ".png": b"Matplotlib",
    ".pdf": b"%PDF",
}


class OwnFiles:
    """Writes and deletes the outputs in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = folder / RECORD_FILE
        self._written = self._read()

    def adopt(self, paths: Iterable[Path]) -> None:
        """Take over those of `paths` that an earlier release wrote, which kept no record."""
        if self.record.exists():
            return
        for path in paths:
            if has_signature(path):
                self._note(path, path.read_bytes())

    def check(self, paths: Iterable[Path]) -> None:
        """Raise BadInput if any of `paths` exists, and is not as fedrac wrote it."""
        for path in paths:
            if os.path.lexists(path) and not self._is_own(path):
                raise BadInput(
                    f"{path} would be overwritten, but fedrac did not write it, or it has been "
                    "edited since. Move it away, or choose another folder."
                )

    def write(self, path: Path, content: bytes | str) -> None:
        raw = content.encode(errors="surrogateescape") if isinstance(content, str) else content
        self.check([path])
        self._note(path, raw)
        write_whole(path, raw)

    def remove(self, path: Path) -> None:
        """Delete `path` if fedrac wrote it, and otherwise leave it."""
        if self._is_own(path):
            path.unlink(missing_ok=True)

    def _is_own(self, path: Path) -> bool:
        if not path.is_file():
            return False
        entry = self._entry(path, path.read_bytes())
        if entry not in self._written:  # `fedrac report` may write while a study runs
            self._written = self._read()
        return entry in self._written

    def _entry(self, path: Path, content: bytes) -> tuple[str, str]:
        return path.relative_to(self.folder).as_posix(), hashlib.sha256(content).hexdigest()

    def _note(self, path: Path, content: bytes) -> None:
        name, sha256 = self._entry(path, content)
        if (name, sha256) in self._written:
            return
        line = json.dumps({"file": name, "sha256": sha256, "format_version": FORMAT_VERSION})
        with self.record.open("a", encoding="utf-8") as record:
            record.write(f"\n{line}")  # the break comes first, as a full disk may cut a line short
        self._written.add((name, sha256))

    def _read(self) -> set[tuple[str, str]]:
        written = set()
        for line in self.record.read_bytes().splitlines() if self.record.is_file() else ():
            with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
                entry = json.loads(line)
                check_format(self.record, entry["format_version"], FORMAT_VERSION)
                written.add((entry["file"], entry["sha256"]))
        return written


def has_signature(path: Path) -> bool:
    """Return whether `path` begins as such an output of fedrac's does."""
    with suppress(OSError), path.open("rb") as file:
        return SIGNATURES[path.suffix] in file.read(100_000)
    return False
