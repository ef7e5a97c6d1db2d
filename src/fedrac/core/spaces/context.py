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
LIMIT = 3 * EDGE  # one whole range outside the trained one. `Context.check` refuses more
ROUNDING = 1e-7  # relative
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
        """Return (centre, slope), where the input is (x − centre) · slope. x may be a logarithm."""
        low = self._position(self.low)
        high = self._position(self.high)
        return low / 2 + high / 2, 2 * EDGE / (high - low) if high > low else 0.0

    @property
    def limits(self) -> tuple[float, float]:
        """Return the lowest and the highest value that the input can tell from its neighbours."""
        if self.log:
            ratio = self.high / self.low
            return self.low / ratio, self.high * ratio
        width = self.high - self.low
        return self.low - width, self.high + width

    def read(self, value: Any) -> float:
        """Return `value` as a number. From the command line it comes as text."""
        number = _as_number(value)
        if number is None:
            raise BadInput(f"The context '{self.name}' is a finite number, not {value!r:.80}.")
        return number

    def encode(self, value: Any) -> list[float]:
        centre, slope = self.line
        return [min(max((self._position(self.read(value)) - centre) * slope, -LIMIT), LIMIT)]

    def is_within(self, value: Any, low: float, high: float) -> bool:
        """Return whether `value` is from `low` to `high`, but for the rounding of a float32."""
        number = self.read(value)
        slack = ROUNDING * abs(number)
        if low < high:  # a narrow range may lie far from 0
            slack = min(slack, (high - low) / 100)
        return low - slack <= number <= high + slack

    def describe_range(self) -> str:
        return f"{self.low:g} to {self.high:g}" if self.low < self.high else f"only {self.low:g}"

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

    def read(self, value: Any) -> str | bool:
        """Return the category that `value` names. The number 300 names "300"."""
        value = value.item() if isinstance(value, np.generic) else value
        if np.isscalar(value):
            for category in self.categories:
                if category == value:
                    return category
            alike = [category for category in self.categories if _is_alike(category, value)]
            if len(alike) == 1:
                return alike[0]
        raise BadInput(
            f"The context '{self.name}' is {value!r:.80}, which the policy was not trained on. "
            f"It knows: {', '.join(map(repr, self.categories)):.500}."
        )

    def encode(self, value: Any) -> list[float]:
        chosen = self.read(value)
        return [float(category == chosen) for category in self.categories]


class Context:
    """The parameters that a policy is told, in the order of its inputs."""

    def __init__(self, descriptions: Sequence[Description]) -> None:
        self.parameters: list[Number | Category] = [
            Category(**each) if "categories" in each else Number(**each) for each in descriptions
        ]
        self.names = [parameter.name for parameter in self.parameters]
        self.size = sum(parameter.size for parameter in self.parameters)

    def read(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a number or a category for each parameter. Raise BadInput if one is missing."""
        if unknown := [name for name in values if name not in self.names]:
            raise BadInput(f"The context has no '{unknown[0]}'. {nearest(unknown[0], self.names)}")
        if missing := [name for name in self.names if name not in values]:
            raise BadInput(f"The context also needs {', '.join(missing)}.")
        return {each.name: each.read(values[each.name]) for each in self.parameters}

    def encode(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the networks' inputs, for a value of each parameter."""
        values = self.read(values)
        return np.array([x for p in self.parameters for x in p.encode(values[p.name])], np.float32)

    def check(self, values: Mapping[str, Any]) -> None:
        """Raise BadInput for a value that the networks would mistake for another."""
        values = self.read(values)
        for each in self.parameters:
            if isinstance(each, Number) and not each.is_within(values[each.name], *each.limits):
                raise BadInput(
                    f"The context '{each.name}' is too far outside the range that the policy is "
                    f"trained on, {each.describe_range()}, so the policy cannot be told its value. "
                    f"Check its units, or train with a wider population.context_ranges.{each.name}."
                )

    def warnings(self, values: Mapping[str, Any]) -> Iterator[str]:
        """Name each number that is told exactly, but for which the policy must extrapolate."""
        for each in self.parameters:
            value = values[each.name]
            if isinstance(each, Number) and not each.is_within(value, each.low, each.high):
                yield (
                    f"The context '{each.name}' is outside the range that the policy is trained "
                    f"on, {each.describe_range()}, so it may act badly."
                )


def _as_number(value: Any) -> float | None:
    """Return the finite number that `value` is or spells, or None."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return None
    if not math.isfinite(number):
        return None
    return value if type(value) is int else number


def _is_alike(category: str | bool, value: Any) -> bool:
    """Return whether one is text, and the other is the boolean or the number that it spells."""
    if isinstance(category, bool) or isinstance(value, bool):
        return str(category).lower() == str(value).lower()
    if isinstance(value, str):  # "2.1" is other text than "2.10"
        return False
    return _as_number(category) is not None and _as_number(category) == _as_number(value)
