"""Hold every action to the bound and the guard, just before the bare environment gets it."""

from typing import Any

import numpy as np

from fedrac.config import Config
from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import BoxActions, ChoiceActions
from fedrac.population.clients import Params
from fedrac.population.controller import GUARD, Act
from fedrac.rollouts.trajectory import BadStep
from fedrac.rollouts.wrappers import with_own_observation


class Shield:
    """Decides what becomes of a proposed action.

    Args:
        config: Has the guard and the bound.
        params: The client's arguments, for its guard.

    Attributes:
        was_guarded: Whether the guard was true at the latest step. None if there is no guard.
    """

    def __init__(self, config: Config, params: Params) -> None:
        self.is_on = config.is_shielded
        self.bound = config.bound
        self.was_guarded: bool | None = None
        self._make_guard = GUARD.maker(config, params) if config.safety.guard else None
        self._is_unsafe: Act | None = None
        self._latest: Any = None

    def check(self, actions: BoxActions | ChoiceActions | None) -> None:
        """Raise BadInput if the environment's `actions` cannot be held to the bound."""
        if self.bound and (not isinstance(actions, BoxActions) or actions.is_integer):
            raise BadInput(
                "A bound on the correction (max_correction) needs actions that are a Box of "
                "floats. A guard works with any actions."
            )

    def begin_episode(self) -> None:
        self._is_unsafe = self._make_guard() if self._make_guard else None

    def see(self, result: Any) -> None:
        """Hold a reset's or a step's result for the guard, in a copy that no controller edits."""
        self._latest = with_own_observation(result) if self._is_unsafe else None

    def allowed(self, proposed: Any, controllers: Any, actions: Any) -> Any:
        """Return the action to take.

        Args:
            proposed: The action that came through any wrappers.
            controllers: The controller's for the latest observation.
            actions: The bare environment's.
        """
        if self._is_unsafe:
            self.was_guarded = _as_answer(self._is_unsafe(self._latest[0]))
        if self.was_guarded:
            return controllers
        if not self.bound:
            return proposed
        flat = np.ravel(proposed)
        if not np.isfinite(flat).all():
            raise BadStep("The policy's action is not finite.")
        return actions.kept_near(controllers.ravel(), flat, self.bound)


def _as_answer(answer: Any) -> bool:
    """Return a guard's answer. One that forgot to return must not pass for "safe"."""
    if np.size(answer) != 1 or np.ravel(answer)[0] not in (True, False):
        raise BadInput(f"The guard should return True or False, and not {answer!r:.60}.")
    return bool(np.ravel(answer)[0])
