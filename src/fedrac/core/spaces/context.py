"""A client's context: parameters that the networks are told, after each observation.

Their scales are fixed when a run begins. They are no part of the running statistics, so a client
whose context is far from the others' is never taken for one whose sensors are broken.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fedrac.core.errors import BadInput, nearest
from fedrac.core.spaces.observations import Description

EDGE = math.sqrt(3)  # of the trained range, so that an evenly spread input has a variance of 1
LIMIT = 3 * EDGE  # only what lies a whole range outside the trained one is clipped
SMALLEST = 1e-300  # stands in for what has no logarithm


@dataclass(frozen=True)
class Number:
    """One input, from −EDGE at `low` to EDGE at `high`. It is always 0 if they are the same."""

    name: str
    low: float
    high: float
    log: bool = False

    size = 1

    @property
    def line(self) -> tuple[float, float]:
        """The input is (x − centre) · slope, where x is the value, or its logarithm."""
        low, high = self._position(self.low), self._position(self.high)
        return low / 2 + high / 2, 2 * EDGE / (high - low) if high > low else 0.0

    def encode(self, value: Any) -> list[float]:
        if isinstance(value, bool) or not (isinstance(value, Real) and math.isfinite(value)):
            raise BadInput(f"The context '{self.name}' is a finite number, not {value!r:.80}.")
        centre, slope = self.line
        return [min(max((self._position(float(value)) - centre) * slope, -LIMIT), LIMIT)]

    def _position(self, value: float) -> float:
        return math.log(max(value, SMALLEST)) if self.log else value


@dataclass(frozen=True)
class Category:
    """An input for each of `categories`, of which one is 1."""

    name: str
    categories: Sequence[str | bool]

    @property
    def size(self) -> int:
        return len(self.categories)

    def encode(self, value: Any) -> list[float]:
        if not (np.isscalar(value) and value in self.categories):
            raise BadInput(
                f"The context '{self.name}' is {value!r:.80}, which the policy was not trained on. "
                f"It knows: {', '.join(map(repr, self.categories)):.500}."
            )
        return [float(value == category) for category in self.categories]


class Context:
    def __init__(self, descriptions: Sequence[Description]) -> None:
        self.parameters: list[Number | Category] = [
            Category(**each) if "categories" in each else Number(**each) for each in descriptions
        ]
        self.names = [parameter.name for parameter in self.parameters]
        self.size = sum(parameter.size for parameter in self.parameters)

    def encode(self, values: Mapping[str, Any]) -> np.ndarray:
        """The networks' inputs, for a value of each parameter."""
        if unknown := [name for name in values if name not in self.names]:
            raise BadInput(f"The context has no '{unknown[0]}'. {nearest(unknown[0], self.names)}")
        if missing := [name for name in self.names if name not in values]:
            raise BadInput(f"The context also needs {', '.join(missing)}.")
        return np.array([x for p in self.parameters for x in p.encode(values[p.name])], np.float32)

    def warnings(self, values: Mapping[str, Any]) -> Iterator[str]:
        for each in self.parameters:
            if isinstance(each, Number) and not each.low <= values[each.name] <= each.high:
                yield (
                    f"The context '{each.name}' is outside the range that the policy is trained "
                    f"on, {each.low:g} to {each.high:g}, so it may act badly."
                )
