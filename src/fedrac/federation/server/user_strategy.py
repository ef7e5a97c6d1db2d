"""Find the strategy that the settings name, and hold a user's own to its contract."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.plugins import load_callable, users_traceback
from fedrac.federation.server.strategies import BUILT_IN, FedAvg, Update
from fedrac.learners.protocol import Steering


class _Checked(FedAvg):
    """A user's strategy, whose mistakes are named here and not where they would do harm."""

    def __init__(self, config: Config, kind: type[FedAvg]) -> None:
        super().__init__(config)
        self._inner = self._call("__init__", kind, config)

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        steering = self._call("steer", self._inner.steer, weights.copy(), client, dict(memory))
        match steering:
            case Steering(None | Real() as proximal, None):
                return Steering(proximal and float(proximal))
            case Steering(None | Real() as proximal, correction) if (
                np.asarray(correction).shape == weights.shape
            ):
                return Steering(proximal and float(proximal), np.asarray(correction, np.float32))
        raise self._mistake(
            "steer", "should return fedrac.Steering(a number, a vector like weights)."
        )

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """It gets copies, so that changes made in place cannot harm the last good state."""
        match self._call(
            "aggregate", self._inner.aggregate, weights.copy(), updates, deepcopy(memory)
        ):
            case (new, dict(kept)):
                arrays = {name: np.asarray(value) for name, value in kept.items()}
                if all(
                    isinstance(name, str) and a.dtype.kind in "biuf" for name, a in arrays.items()
                ):
                    return new, arrays
        raise self._mistake(
            "aggregate",
            "should return (weights, memory), with memory from text, like str(client), to arrays.",
        )

    def _call(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            raise self._mistake(name, f"failed.\n{users_traceback(error)}") from error

    def _mistake(self, method: str, what: str) -> BadInput:
        return BadInput(f"The strategy {self.config.federation.strategy}: {method}() {what}")


def load_strategy(config: Config) -> FedAvg:
    name = config.federation.strategy
    if name in BUILT_IN:
        return BUILT_IN[name](config)
    kind = load_callable(name, config.import_path)
    if not (isinstance(kind, type) and issubclass(kind, FedAvg)):
        raise BadInput(f"federation.strategy: '{name}' should be a subclass of fedrac.FedAvg.")
    return _Checked(config, kind)
