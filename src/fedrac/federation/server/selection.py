"""Who takes part in a round, given what the clients have reported so far."""

from collections.abc import Sequence

import numpy as np

from fedrac.core.arrays import Arrays
from fedrac.federation.outcomes import Report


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
