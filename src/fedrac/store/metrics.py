"""A line of JSON for each round, and the same numbers as TensorBoard events."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedrac.core.files import check_format, replacing
from fedrac.federation.server.records import Record

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
CURVES_FOLDER = "tensorboard"
NOT_CURVES = ("round", "format_version")


def read_metrics(folder: Path) -> Iterator[Record]:
    """Every whole line. A kill can leave half of one at the end."""
    path = folder / METRICS_FILE
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
                version, _ = record["format_version"], record["round"]
            except (KeyError, TypeError, ValueError):
                continue
            check_format(path, version, FORMAT_VERSION)
            yield record


class MetricsLog:
    """Opening it drops the lines past `rounds_done`, whose rounds will be run again."""

    def __init__(self, folder: Path, rounds_done: int) -> None:
        self._curves = _Curves(folder / CURVES_FOLDER)
        with replacing(folder / METRICS_FILE) as scratch, scratch.open("wb") as self._file:
            for record in read_metrics(folder):
                if record["round"] <= rounds_done:
                    self.append(record)
        self._file = (folder / METRICS_FILE).open("ab")

    def append(self, record: Record) -> None:
        line = json.dumps(record | {"format_version": FORMAT_VERSION}, allow_nan=False)
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        self._curves.append(record)

    def sync(self) -> None:
        """Before a checkpoint, so that the lines are never behind it."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        for file in (self._file, self._curves.file):
            with suppress(OSError):  # a full disk was reported at the write
                file.close()


class _Curves:
    """Written in step, not by tensorboardX's thread, which a full disk would leave stuck."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        folder.mkdir(exist_ok=True)
        for stale in folder.glob("events.out.tfevents.*.fedrac"):
            stale.unlink()
        self._writer = RecordWriter(
            str(folder.resolve() / f"events.out.tfevents.{time.time_ns()}.fedrac")
        )
        self._event, self.file = Event, self._writer._writer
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
