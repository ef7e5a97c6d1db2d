"""A line of JSON for each round, and the same numbers as TensorBoard events."""

import itertools
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from fedrac.core.documents import parse_json
from fedrac.core.errors import BadInput
from fedrac.core.files import OWNER_ONLY, check_format, replacing
from fedrac.federation.server.records import Record
from fedrac.store.evaluation import Absence

log = logging.getLogger("fedrac")

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
CURVES_FOLDER = "tensorboard"
NOT_CURVES = ("round", "format_version")


class _Line(BaseModel):
    """The entries that reports compute with. A line may have any others."""

    model_config = ConfigDict(strict=True)

    format_version: int
    round: PositiveInt
    env_steps: NonNegativeInt = 0
    bytes_up: NonNegativeInt = 0
    bytes_down: NonNegativeInt = 0
    seconds: float = 0
    eval_seconds: float = 0
    train_return: float | None = None
    eval_return: float | None = None
    eval_worst: float | None = None
    held_out_return: float | None = None
    left_out: list[Absence] = []
    eval_left_out: list[Absence] = []


def read_metrics(folder: Path) -> Iterator[Record]:
    """Yield each round's record. Half a line at the end, as a kill leaves, is ignored."""
    path = folder / METRICS_FILE
    last_round = 0
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if line.isspace():
                continue
            try:
                record = parse_json(line)
            except ValueError as error:
                if isinstance(error, json.JSONDecodeError) and not line.endswith(b"\n"):
                    return
                raise _damaged(path, number, getattr(error, "msg", error)) from None
            _check(record, last_round, path, number)
            last_round = record["round"]
            yield record


def unbroken_metrics(folder: Path, rounds: int) -> Iterator[Record]:
    """Yield the first `rounds` records, or those before the first that is missing."""
    for expected, record in zip(range(1, rounds + 1), read_metrics(folder), strict=False):
        if record["round"] != expected:
            return
        yield record


def _check(record: object, last_round: int, path: Path, number: int) -> None:
    if isinstance(record, dict) and isinstance(version := record.get("format_version"), int):
        check_format(path, version, FORMAT_VERSION)
    try:
        line = _Line.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join(map(str, [*problem["loc"][:1], problem["msg"]]))
        raise _damaged(path, number, cause) from None
    if line.round <= last_round:
        raise _damaged(path, number, f"round {line.round} comes after round {last_round}")


def _damaged(path: Path, number: int, cause: object) -> BadInput:
    return BadInput(
        f"{path} is damaged in line {number} ({str(cause).rstrip('.')}). Restore it from a copy, "
        "or delete that line. A study runs a run again if a line is missing."
    )


class MetricsLog:
    """Appends to metrics.jsonl. Opening it drops the lines past `rounds_done`."""

    def __init__(self, folder: Path, rounds_done: int, private: bool = False) -> None:
        kept = _records_up_to(folder, rounds_done)
        self._curves = _Curves(folder / CURVES_FOLDER, private)
        with replacing(folder / METRICS_FILE, private) as scratch, scratch.open("wb") as self._file:
            for record in kept:
                self.append(record)
        self._file = (folder / METRICS_FILE).open("ab")

    def append(self, record: Record) -> None:
        line = json.dumps(record | {"format_version": FORMAT_VERSION}, allow_nan=False)
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        self._curves.append(record)

    def sync(self) -> None:
        """Write the lines to the disk, so that they are never behind the next checkpoint."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        for file in (self._file, self._curves.file):
            with suppress(OSError):  # a full disk was reported at the write
                file.close()


def _records_up_to(folder: Path, last_round: int) -> list[Record]:
    """Return the records up to the checkpoint. Past it, a power cut can leave anything."""
    lines = itertools.islice(read_metrics(folder), last_round)
    kept = [record for record in lines if record["round"] <= last_round]
    if missing := last_round - len(kept):
        log.warning(f"{folder / METRICS_FILE} has lost {missing} of its {last_round} lines.")
    return kept


class _Curves:
    """Writes TensorBoard events directly, since a full disk would hang tensorboardX's thread."""

    def __init__(self, folder: Path, private: bool) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        folder.mkdir(exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*.fedrac"):
            stale.unlink()
        file = folder.resolve() / f"events.out.tfevents.{time.time_ns()}.fedrac"
        if private:
            file.touch(OWNER_ONLY)
        self._writer = RecordWriter(str(file))
        self._event = Event
        self.file = self._writer._writer
        self._write(file_version="brain.Event:2")

    def append(self, record: Record) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in record.items()
            if isinstance(value, int | float) and name not in NOT_CURVES
        ]
        self._write(step=record["round"], summary={"value": values})

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self.file.flush()  # the writer's own flush also waits for the disk
