"""The files of a study. study.json says which run folders make up the latest one."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from fedrac.core.arrays import damaged
from fedrac.core.files import check_format, write_whole

FORMAT_VERSION = 1
FAILURE_FILE = "failure.json"


class Arm(BaseModel):
    label: str  # tells it from the other arms of its population
    population: str  # the title of its panel
    place: dict[str, str]
    reference: bool
    rounds: int
    settings: dict[str, Any]  # dotted, without the seed
    runs: list[str]  # a folder's name for each seed


class Manifest(BaseModel):
    name: str
    fedrac: str
    seeds: list[int]
    axes: list[str]
    compare: str | None
    arms: list[Arm]
    pairs: list[tuple[int, int]]  # an arm and its baseline, as indices

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        paired = {index for pair in self.pairs for index in pair}
        lengths = {len(arm.runs) for arm in self.arms}
        if not (self.seeds and lengths == {len(self.seeds)} and paired <= {*range(len(self.arms))}):
            raise ValueError("its arms, seeds and pairs do not match")
        return self


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "study.json"
        self.runs = path / "runs"
        self.summary = path / "summary.csv"
        self.differences = path / "differences.csv"
        self.figures = path / "figures"
        self.report = path / "report.html"

    def write_manifest(self, manifest: Manifest) -> None:
        _write(self.manifest, manifest.model_dump())

    def read_manifest(self) -> Manifest:
        stored = _read(self.manifest)
        try:
            return Manifest.model_validate(stored)
        except ValueError as error:
            raise damaged(self.manifest, "it does not describe a study") from error


def write_failure(run: Path, error: str) -> None:
    run.mkdir(parents=True, exist_ok=True)
    _write(run / FAILURE_FILE, {"error": error})


def read_failure(run: Path) -> str | None:
    path = run / FAILURE_FILE
    return str(_read(path).get("error")) if path.is_file() else None


def clear_failure(run: Path) -> None:
    (run / FAILURE_FILE).unlink(missing_ok=True)


def _write(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps({"format_version": FORMAT_VERSION} | content, indent=1))


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    check_format(path, version, FORMAT_VERSION)
    return content
