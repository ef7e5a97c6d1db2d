"""The files of a study. study.json says which run folders make up the latest one."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from fedrac.config.sac import SAC
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.errors import BadInput
from fedrac.core.files import check_format, write_atomic
from fedrac.study.spec import Reporting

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


MANIFEST_VERSION = 2
FAILURE_VERSION = 1
FAILURE_FILE = "failure.json"
FIGURE_FILE = re.compile(r"\d+-(differences|curves|scores)(-\d+)?\.(png|pdf)")
NEEDED_SETTINGS = {
    *("population.clients", "population.seed"),
    *("federation.mode", "federation.clients_per_round", "ppo.steps"),
}


class OwnFiles:
    """Writes and deletes the outputs in one folder, and touches no other file.

    Each output's hash is noted before it is written. So a file that the user has put in its place,
    or has edited, is never taken for fedrac's.
    """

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
        write_atomic(path, raw)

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
        if not self.record.is_file():
            return set()
        written = set()
        for line in self.record.read_bytes().splitlines():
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


class Arm(BaseModel):
    """One arm, as study.json holds it."""

    label: str  # tells it from the other arms of its population
    population: str  # the title of its panel
    place: dict[str, str]
    reference: bool
    rounds: int
    settings: dict[str, Any]  # dotted, without the seed
    runs: list[str]  # a folder's name for each seed

    @property
    def steps_of_a_client(self) -> int:
        """Return the steps of a client that takes part in every round."""
        if self.settings.get("federation.learner") != "sac":
            return int(self.rounds * self.settings["ppo.steps"])
        sac = SAC(steps=self.settings.get("sac.steps"))
        return sum(map(sac.steps_in, range(1, self.rounds + 1)))


class Manifest(BaseModel):
    """The fields that have a default came with version 2."""

    name: str
    fedrac: str
    seeds: list[int]
    axes: list[str]
    compare: str | None
    arms: list[Arm]
    pairs: list[tuple[int, int]]  # an arm and its baseline, as indices
    vary_population: bool = False
    reporting: Reporting = Reporting()
    versions: dict[str, str] = {}  # a run that was made with others is stale
    warnings: list[str] = []  # those of the latest command, for the report

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        paired = {index for pair in self.pairs for index in pair}
        lengths = {len(arm.runs) for arm in self.arms}
        if not (self.seeds and lengths == {len(self.seeds)} and paired <= {*range(len(self.arms))}):
            raise ValueError("its arms, seeds and pairs do not match")
        if not all(arm.settings.keys() >= NEEDED_SETTINGS for arm in self.arms):
            raise ValueError("an arm lacks its settings")
        return self


class StudyFolder:
    """The paths of a study's files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "study.json"
        self.runs = path / "runs"
        self.summary = path / "summary.csv"
        self.differences = path / "differences.csv"
        self.curves = path / "curves.csv"
        self.clients = path / "clients.csv"
        self.latex = path / "table.tex"
        self.figures = path / "figures"
        self.report = path / "report.html"

    def figure_files(self) -> list[Path]:
        """Return the files that are named as a study's figures are, whoever wrote them."""
        return [file for file in self.figures.glob("*") if FIGURE_FILE.fullmatch(file.name)]

    def claim_outputs(self) -> OwnFiles:
        """Return the writer of the outputs. Raise BadInput if a user's file is in the way."""
        own = OwnFiles(self.path)
        tables = [self.summary, self.differences, self.curves, self.clients, self.latex]
        outputs = [*tables, self.report, *self.figure_files()]
        if self.manifest.exists():
            try:
                self.read_manifest()
            except BadInput as error:
                raise BadInput(
                    f"{self.manifest} is not a study that fedrac can read, so it is left as it is. "
                    f"Move it away, or choose another folder.\n{error}"
                ) from None
            own.adopt(outputs)
        own.check(outputs)
        for folder in (self.runs, self.figures):
            if folder.is_file():
                raise BadInput(f"{folder} has to be a folder. Move that file away.")
        return own

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.manifest, manifest.model_dump(), MANIFEST_VERSION)

    def read_manifest(self) -> Manifest:
        return checked(self.manifest, read_json(self.manifest, MANIFEST_VERSION), Manifest)


def write_failure(run: Path, error: str) -> None:
    run.mkdir(parents=True, exist_ok=True)
    write_json(run / FAILURE_FILE, {"error": error}, FAILURE_VERSION)


def read_failure(run: Path) -> str | None:
    path = run / FAILURE_FILE
    return str(read_json(path, FAILURE_VERSION).get("error")) if path.is_file() else None


def clear_failure(run: Path) -> None:
    (run / FAILURE_FILE).unlink(missing_ok=True)
