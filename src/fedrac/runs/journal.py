"""Record a run as it goes, so that a kill at any moment loses little and breaks nothing."""

from time import monotonic
from typing import Self

from fedrac.config import Config
from fedrac.federation.server.records import Record
from fedrac.federation.state import State
from fedrac.privacy.secret_folder import forget_sums
from fedrac.store.folder import RunFolder
from fedrac.store.metrics import MetricsLog
from fedrac.store.provenance import record_stage
from fedrac.store.warnings import Warnings

MOST_SECONDS_UNSAVED = 4.0  # with the round in progress, a kill then costs under ten
SAVING_SHARE = 0.01  # a small state is saved sooner, for this share of the time


class Journal:
    """Appends each round's metrics, and saves a checkpoint whenever one is due."""

    def __init__(self, folder: RunFolder, config: Config, state: State, warnings: Warnings) -> None:
        self.folder = folder
        self.config = config
        self.state = state
        self._warnings = warnings
        if state.round < config.federation.rounds:
            record_stage(folder.path, state.round + 1)
        self._log = MetricsLog(folder.path, state.round, folder.is_private)
        self._saved_round = -1
        self.save()

    def add(self, state: State, record: Record) -> None:
        self._log.append(record)
        self.state = state  # only now: a checkpoint is never ahead of the metrics
        # Clients keep only two versions of their state, so the checkpoint must not fall behind.
        if state.state_versions or monotonic() >= self._due:
            self.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            self.save()
        except OSError:
            if error_type is None:  # else it would hide the error that stopped the run
                raise
        finally:
            self._log.close()

    def save(self) -> None:
        self._warnings.save(self.folder)
        if self._saved_round == self.state.round:
            return
        started = monotonic()
        self._log.sync()
        self.folder.write_state(self.config, self.state)
        forget_sums(self.folder.path, self.state.round)
        self._saved_round = self.state.round
        self._due = monotonic() + min(MOST_SECONDS_UNSAVED, (monotonic() - started) / SAVING_SHARE)
