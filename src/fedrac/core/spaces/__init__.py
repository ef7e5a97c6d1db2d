"""An environment's spaces as plain data, so that a policy acts without Gymnasium."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fedrac.core.spaces.actions import Actions, actions_in
from fedrac.core.spaces.context import Context
from fedrac.core.spaces.images import Image, images_in
from fedrac.core.spaces.observations import Description, flat_size


@dataclass(frozen=True)
class Spaces:
    """An environment's observation and action spaces, with what the run adds to them.

    Two are equal if their environments' spaces are. The rest is the run's, so no client can differ
    in it.

    Under a `correction`, the networks read the controller's action after the observation, and their
    own action runs from −1 to 1. That stands for so many halves of the environment's range.
    """

    observation: Description
    action: Description
    context: list[Description] = field(default_factory=list, compare=False)
    masked: bool = field(default=False, compare=False)  # training has met action masks
    correction: float | None = field(default=None, compare=False)  # safety.max_correction

    @cached_property
    def observation_size(self) -> int:
        """Return how many readings the networks take. An image's pixels are none of them."""
        return flat_size(self.observation) + (self.env_actions.outputs if self.correction else 0)

    @cached_property
    def uncorrected(self) -> "Spaces":
        """Return these spaces without any correction."""
        return replace(self, correction=None)

    @cached_property
    def images(self) -> tuple[Image, ...]:
        return tuple(images_in(self.observation))

    @property
    def pixels(self) -> int:
        """Return how many bytes an observation's images have."""
        return sum(image.size for image in self.images)

    @cached_property
    def told(self) -> Context:
        return Context(self.context)

    @property
    def input_size(self) -> int:
        """Return how many inputs a network takes: an observation, and then any context."""
        return self.observation_size + self.told.size

    @property
    def step_size(self) -> int:
        """Return how many numbers a step takes up, where four pixels are as large as one."""
        return self.input_size + self.actions.outputs + self.pixels // 4

    @cached_property
    def env_actions(self) -> Actions:
        """Return the actions that the environment takes."""
        return actions_in(self.action)

    @cached_property
    def actions(self) -> Actions:
        """Return the actions that the networks give: the environment's, or corrections."""
        if not self.correction:
            return self.env_actions
        size = self.env_actions.outputs
        bounds = {"low": [-1.0] * size, "high": [1.0] * size}
        return actions_in({"kind": "Box", "shape": [size], "dtype": "float32"} | bounds)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached properties, which would weigh on every task."""
        return Spaces, (self.observation, self.action, self.context, self.masked, self.correction)

    def to_json(self) -> dict[str, Any]:
        newer: dict[str, Any] = {"context": self.context} if self.context else {}
        newer |= {"masked": True} if self.masked else {}
        newer |= {"correction": self.correction} if self.correction else {}
        return {"observation": self.observation, "action": self.action} | newer

    def contrast(self, other: "Spaces") -> str:
        """Describe where these spaces differ from `other`."""
        mine = self.to_json()
        theirs = other.to_json()
        role = "action" if self.observation == other.observation else "observation"
        return f"its {role} space is {_show(mine[role])}, not {_show(theirs[role])}"

    def __str__(self) -> str:
        return f"{_show(self.observation)} → {_show(self.action)}"


def _show(space: Description) -> str:
    fields = ", ".join(f"{key}={value}" for key, value in space.items() if key != "kind")
    if len(fields) > 200:
        fields = f"{fields[:200]}…"
    return f"{space['kind']}({fields})"
