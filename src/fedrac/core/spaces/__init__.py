"""An environment's spaces as plain data, so that a policy acts without Gymnasium."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedrac.core.spaces.actions import Actions, actions_in
from fedrac.core.spaces.context import Context
from fedrac.core.spaces.images import Image, images_in
from fedrac.core.spaces.observations import Description, flat_size


@dataclass(frozen=True)
class Spaces:
    """An environment's observation and action spaces, with what the run adds to them.

    Two are equal if their environments' spaces are. The context and `masked` are the run's, so no
    client can differ in them.
    """

    observation: Description
    action: Description
    context: list[Description] = field(default_factory=list, compare=False)
    masked: bool = field(default=False, compare=False)  # training has met action masks

    @cached_property
    def observation_size(self) -> int:
        """Return how many readings an observation has. An image's pixels are none of them."""
        return flat_size(self.observation)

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
    def actions(self) -> Actions:
        return actions_in(self.action)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached properties, which would weigh on every task."""
        return Spaces, (self.observation, self.action, self.context, self.masked)

    def to_json(self) -> dict[str, Any]:
        newer: dict[str, Any] = {"context": self.context} if self.context else {}
        newer |= {"masked": True} if self.masked else {}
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
