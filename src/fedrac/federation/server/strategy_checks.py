"""Load the run's strategy, and hold it to its contract."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.config.base import off_default, plain
from fedrac.config.federation import STRATEGIES
from fedrac.config.local import with_local_settings
from fedrac.core.arrays import Arrays
from fedrac.core.errors import BadInput
from fedrac.core.plugins import blaming, load_subclass, name_of
from fedrac.core.seeds import borrowed_global_generators
from fedrac.federation.scope import Scope
from fedrac.federation.server.strategies import FedAvg, FedProx, Scaffold, Update
from fedrac.federation.tasks import MOST_LOSS_VALUES
from fedrac.learners.protocol import Steering

TRUSTED = FedAvg, FedProx, Scaffold
NEED_EVERY_PART = ("population.holdout", "diagnostics.every")


def load_strategy(config: Config) -> FedAvg:
    """Return the run's strategy, or raise BadInput if the settings conflict with it."""
    kind = _strategy_class(config)
    is_asked_for = "federation.selection" not in config.derived
    if (
        config.federation.selection == "lowest-returns"
        and is_asked_for
        and overrides(config, "select_participants")
    ):
        raise BadInput(
            f"The strategy {kind.__name__} selects the clients itself, "
            "so leave federation.selection out."
        )
    if overrides(config, "private_parts") and (used := off_default(config, NEED_EVERY_PART)):
        raise BadInput(
            f"The strategy {kind.__name__} leaves a part of each network with its client, "
            f"and {min(used)} needs it."
        )
    return kind(config) if kind in TRUSTED else _Checked(config, kind)


def overrides(config: Config, method: str) -> bool:
    """Return whether the run's strategy has its own version of one of FedAvg's methods."""
    return getattr(_strategy_class(config), method) is not getattr(FedAvg, method)


def _strategy_class(config: Config) -> type[FedAvg]:
    given = config.federation.strategy
    return load_subclass(
        "federation.strategy", STRATEGIES.get(given, given), FedAvg, config.import_path
    )


class _Checked(FedAvg):
    """A strategy that is written as a user's is, and whose mistakes are named before they do harm.

    It gets copies of all that it may want to change, so it cannot harm the last good state.
    """

    def __init__(self, config: Config, kind: type[FedAvg]) -> None:
        super().__init__(config)
        self._name = f"The strategy {name_of(config.federation.strategy)}"
        with blaming(f"{self._name}: __init__()"), borrowed_global_generators(config.seed, "init"):
            self._inner = kind(config)

    def select_participants(self, history: Arrays, memory: Mapping[str, Arrays]) -> Iterable[int]:
        chosen = self._list("select_participants", deepcopy(history), dict(memory))
        total = len(history["return"])
        known = {c for c in chosen if isinstance(c, Integral) and 0 <= int(c) < total}
        if not chosen or len(known) < len(chosen) or isinstance(chosen[0], bool):
            raise self._mistake(
                "select_participants",
                f"should return one or more different numbers from 0 to {total - 1}, "
                f"not {plain(chosen)!r:.80}.",
            )
        return chosen

    def local_settings(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, float]:
        settings = plain(self._call("local_settings", client, dict(memory)))
        if not isinstance(settings, dict):
            raise self._mistake("local_settings", 'should return a dict, such as {"steps": 512}.')
        try:
            with_local_settings(self.config, settings)
        except BadInput as error:
            raise self._mistake("local_settings", f"is refused: {error}") from None
        return settings

    def starting_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        return self._weights("starting_weights", weights, client, memory)

    def deployed_weights(self, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        return self._weights("deployed_weights", weights, client, memory)

    def loss_values(self, client: int, memory: Mapping[str, Arrays]) -> Mapping[str, Any]:
        match self._call("loss_values", client, dict(memory)):
            case dict(values) if all(map(_can_be_stored, values.items())):
                arrays = [np.asarray(value, np.float32) for value in values.values()]
                is_small = sum(array.size for array in arrays) <= MOST_LOSS_VALUES
                if is_small and all(np.isfinite(array).all() for array in arrays):
                    return values
        raise self._mistake(
            "loss_values",
            f"should return a dict of finite numbers or arrays, {MOST_LOSS_VALUES:,} at most.",
        )

    def steer(self, weights: np.ndarray, client: int, memory: Arrays) -> Steering:
        match self._call("steer", weights.copy(), client, dict(memory)):
            case Steering(None | Real() as proximal, None):
                return Steering(proximal and float(proximal))
            case Steering(None | Real() as proximal, correction) if (
                np.asarray(correction).shape == weights.shape
            ):
                return Steering(proximal and float(proximal), np.array(correction, np.float32))
        raise self._mistake(
            "steer", "should return fedrac.Steering(a number, a vector like weights)."
        )

    def personal_parts(self) -> Iterable[str]:
        return self._parts("personal_parts")

    def private_parts(self) -> Iterable[str]:
        return self._parts("private_parts")

    def aggregate(
        self, weights: np.ndarray, updates: Sequence[Update], memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        combine = self.scope.combine
        uses = []

        def counted(vectors: Sequence[np.ndarray], sizes: Sequence[float]) -> np.ndarray:
            uses.append(len(vectors))
            return combine(vectors, sizes)

        self.scope: Scope = replace(self.scope, combine=counted)
        match self._call("aggregate", weights.copy(), deepcopy(updates), deepcopy(memory)):
            case (new, dict(kept)) if all(map(_can_be_stored, kept.items())):
                if not (uses or np.array_equal(new, weights)):
                    self._refuse_an_aggregator()
                return new, {name: np.asarray(value) for name, value in kept.items()}
        raise self._mistake(
            "aggregate",
            "should return (weights, memory), with memory from text, like str(client), to arrays.",
        )

    def _weights(self, method: str, weights: np.ndarray, client: int, memory: Arrays) -> np.ndarray:
        given = self._call(method, weights.copy(), client, dict(memory))
        if not _is_like(weights, given):
            raise self._mistake(method, "should return a finite vector like weights.")
        return np.array(given, np.float32)

    def _parts(self, method: str) -> list[str]:
        names = self._list(method)
        known = list(self.scope.layout)
        if any(name not in known for name in names):
            raise self._mistake(method, f"should return a list of some of {known}.")
        return names

    def _refuse_an_aggregator(self) -> None:
        if (aggregator := self.config.federation.aggregator) != "mean":
            raise self._mistake(
                "aggregate",
                f"ignores federation.aggregator = '{aggregator}'. Call super().aggregate or "
                "self.scope.combine in it, or leave that setting out.",
            )

    def _call(self, method: str, *arguments: Any) -> Any:
        self._inner.scope = self.scope
        with blaming(f"{self._name}: {method}()"), borrowed_global_generators(*self.scope.occasion):
            result = getattr(self._inner, method)(*arguments)
            return list(result) if isinstance(result, Iterator) else result  # which runs its code

    def _list(self, method: str, *arguments: Any) -> list[Any]:
        result = self._call(method, *arguments)
        return list(result) if np.iterable(result) else [result]

    def _mistake(self, method: str, what: str) -> BadInput:
        return BadInput(f"{self._name}: {method}() {what}")


def _is_like(weights: np.ndarray, given: Any) -> bool:
    array = np.asarray(given)
    return array.shape == weights.shape and array.dtype.kind in "iuf" and np.isfinite(array).all()


def _can_be_stored(item: tuple[Any, Any]) -> bool:
    return isinstance(item[0], str) and np.asarray(item[1]).dtype.kind in "biuf"
