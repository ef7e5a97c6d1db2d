"""The [safety] table: what a policy may do to a machine."""

from typing import Any, Literal

from pydantic import Field, field_validator

from fedrac.config.base import (
    Code,
    Common,
    Positive,
    Section,
    Shared,
    function_or_none,
)

MOST_LIMITS = 8
LONGEST_NAME = 80


class Safety(Section):
    """[What a policy may do to a machine](safety.md)."""

    limits: Common[Shared[dict[str, float | Literal["controller"]]]] = Field(default={})
    """The most for each client's mean of `info["tally"][NAME]`: a number, or `"controller"`."""
    max_correction: Common[Shared[Positive | None]] = None
    """The policy adds at most this to the controller's action, in halves of the action's range."""
    guard: Common[Code] = None
    """`module:callable`, made as a controller is. While it says so, the controller acts."""
    start_noise: Positive | None = None
    """The noise after a start from the controller or logs, in place of the one that is found."""

    @property
    def limited(self) -> list[str]:
        """Return the names of the tallies that have limits, in the order of their costs."""
        return sorted(self.limits)

    @property
    def follows_controller(self) -> bool:
        """Return whether any limit is the controller's own tally."""
        return "controller" in self.limits.values()

    @field_validator("limits", mode="before")
    @classmethod
    def _are_named_bounds(cls, limits: Any) -> Any:
        if not isinstance(limits, dict) or len(limits) > MOST_LIMITS:
            raise ValueError(
                f"give a table of up to {MOST_LIMITS} tallies, as in "
                '{ overheated = 0.01, travel = "controller" }.'
            )
        for name, limit in limits.items():
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME):
                raise ValueError(f"a tally's name is one line of up to {LONGEST_NAME} characters.")
            if limit != "controller" and type(limit) not in (int, float):
                raise ValueError(
                    f'the limit of {name} is a number or "controller", not {limit!r:.80}.'
                )
        return limits

    @field_validator("guard")
    @classmethod
    def _is_code(cls, guard: Any) -> Any:
        return function_or_none(guard)
