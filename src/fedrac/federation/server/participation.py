"""Who takes part in a round, and how many of them must report."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import RunFailed
from fedrac.federation.outcomes import FailureCode, Report
from fedrac.federation.server.dispatch import Results


def blank_history(clients: int) -> Arrays:
    """Return the history of clients that have never trained: an array over them for each name.

    "rounds" counts a client's rounds, and "last_round" is the latest. "return" and every other
    metric hold its latest value, or NaN.
    """
    never = np.zeros(clients, np.int64)
    return {"rounds": never, "last_round": never.copy(), "return": np.full(clients, np.nan)}


def extended(history: Arrays, number: int, reports: Sequence[Report]) -> Arrays:
    """Return `history` after round `number`, which gave `reports` in any number of exchanges."""
    history = {name: array.copy() for name, array in history.items()}
    clients = sorted({report.client for report in reports})
    history["rounds"][clients] += 1
    history["last_round"][clients] = number
    for report in reports:
        for name, value in report.metrics.items():
            if name not in history:
                history[name] = np.full(len(history["rounds"]), np.nan)
            history[name][report.client] = value
    return history


def uniform(history: Arrays, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(len(history["return"]), count, replace=False)


def lowest_returns(history: Arrays, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` clients, with chances in proportion to 1 / rank, from the lowest return up.

    One with no return yet ranks as the median. Were it first, a broken client would fill a place
    in every round.
    """
    returns = history["return"]
    known = returns[~np.isnan(returns)]
    returns = np.nan_to_num(returns, nan=np.median(known) if known.size else 0)
    ranking = np.lexsort((rng.random(len(returns)), returns))  # chance breaks the ties
    chances = 1 / np.arange(1, len(returns) + 1)
    return rng.choice(ranking, count, replace=False, p=chances / chances.sum())


SELECTIONS = {"uniform": uniform, "lowest-returns": lowest_returns}


def quorum(config: Config, clients: int) -> int:
    """Return how many of `clients` must report. The margin keeps 0.7 × 10 from becoming 8."""
    return max(1, math.ceil(config.federation.quorum * clients - 1e-9))


class Quorum:
    """Counts one round's reports, through all its exchanges."""

    def __init__(self, config: Config, size: int, fewest: int) -> None:
        """Begin a round of `size` clients, whose aggregation needs at least `fewest` reports."""
        self._config = config
        self._size = size
        self._fewest = fewest
        self._excused = 0

    @property
    def needed(self) -> int:
        """Return how many sound reports the next exchange needs."""
        return quorum(self._config, self._size) - self._excused

    @property
    def _may_be_empty(self) -> bool:
        """Return whether the round was drawn by chance, and so small that it may have no report."""
        return self._fewest == 0 and self.needed <= 1

    def worth_asking(
        self, drawn: Sequence[int], absent: Collection[int], still_working: int = 0
    ) -> list[int]:
        """Return the drawn clients that are present or, if those are too few, all of them.

        Clients that are `still_working` on an earlier round count towards the quorum.
        """
        if self._config.privacy.secure_aggregation:  # it draws whole groups, which stay whole
            return list(drawn)
        present = [client for client in drawn if client not in absent]
        needed = max(self.needed - still_working, self._fewest)
        return present if len(present) >= needed else list(drawn)

    def require(self, results: Results) -> None:
        """Raise RunFailed if `results` brought too few sound reports."""
        codes = [failure.code for failure in results.failures]
        self._size -= codes.count(FailureCode.REVOKED)
        self._excused += codes.count(FailureCode.EXCUSED)
        if self._config.privacy.secure_aggregation:  # it checks `needed` before it stores a sum
            return
        needed = max(1, self.needed - results.still_working)
        if self._may_be_empty or len(results.clients) >= needed:
            return
        number = results.tasks[0].round
        for failure in results.failures:
            if failure.code == FailureCode.DIVERGED:
                raise RunFailed(
                    f"In round {number}, on client {failure.client}, {failure.cause}. "
                    "The last good state is kept. Try a lower ppo.learning_rate."
                )
        causes = "; ".join(
            f"client {failure.client}, {failure.cause}" for failure in results.failures[:3]
        )
        raise RunFailed(
            f"Round {number} has {len(results.clients)} sound reports, and federation.quorum "
            f"needs {self.needed}. Left out: {causes}"
        )
