"""Run a policy under the safety settings: add its correction, and note each step's costs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces.actions import BoxActions
from fedrac.models.policy import Policy
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.trajectory import Episode, Rollout, tally_of

COST = "cost"  # in a step's info, and the tally that sums it up
GUARDED = "guarded"  # the tally of the steps in which a guard was true


class SafeSimulator(GymSimulator):
    """A GymSimulator whose rollouts say what each step cost, and where a guard took over.

    The bound and the guard themselves are applied by its `machine`: see `shield.py`.

    Attributes:
        limited: The names of the tallies that have limits.
    """

    limited: Sequence[str] = ()

    def collect(self, policy: Policy, noise: Iterable[np.ndarray], seed: int) -> Rollout:
        self._notes: list[tuple[list[float], bool]] = []
        rollout = super().collect(policy, noise, seed)
        costs, guarded = map(np.array, zip(*self._notes, strict=True))
        return rollout._replace(costs=costs).with_imposed(guarded)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        self._notes = []
        episode = super().play(policy, seed, max_steps, rng)
        so_far = self._summed_costs | self._tally  # for one that was cut
        return episode._replace(tally=so_far | episode.tally)

    def reset(self, seed: int | None = None) -> np.ndarray:
        self._tally: dict[str, float] = {}  # each count, as a step last gave it
        self._summed_costs: dict[str, float] = {}
        return self._with_controllers_action(super().reset(seed), is_over=False)

    def _with_controllers_action(self, observation: np.ndarray, is_over: bool) -> np.ndarray:
        """Return the readings for the networks. After an episode's end, no controller is asked."""
        if not self.spaces.correction:
            return observation
        if not is_over:
            self._controllers = self.machine.controllers_action().ravel()
        return np.concatenate([observation, self._controllers])

    def _step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        if limit := self.spaces.correction:
            actions = cast(BoxActions, self.spaces.env_actions)
            corrected = actions.corrected(self._controllers, limit * action)
            action = actions.kept_near(self._controllers, corrected, limit)
        observation, reward, terminated, truncated, info = super()._step(action)
        observation = self._with_controllers_action(observation, terminated or truncated)
        self._note(info)
        if terminated or truncated:
            info = {"tally": self._whole_tally()}
        return observation, reward, terminated, truncated, info

    def _note(self, info: Any) -> None:
        """Note the step's cost for each limit, and whether a guard chose its action."""
        given = info.get(COST) if isinstance(info, dict) else None
        costs = tally_of({"tally": given if isinstance(given, Mapping) else {COST: given}})
        if (was_guarded := getattr(self.machine, "was_guarded", None)) is not None:
            costs[GUARDED] = float(was_guarded)
        for name, cost in costs.items():
            self._summed_costs[name] = self._summed_costs.get(name, 0.0) + cost
        if COST in costs and len(self.limited) == 1:
            costs.setdefault(self.limited[0], costs[COST])
        tally = tally_of(info)
        costs = {name: count - self._tally.get(name, 0) for name, count in tally.items()} | costs
        self._tally |= tally
        self._notes.append(
            ([costs.get(name, math.nan) for name in self.limited], bool(was_guarded))
        )

    def _whole_tally(self) -> dict[str, float]:
        """Return the episode's counts, or raise BadInput if a limit could not be judged by them."""
        tally = self._summed_costs | self._tally
        if missing := [name for name in self.limited if name not in tally]:
            raise BadInput(
                f"safety.limits names '{missing[0]}', and an episode gave no such finite number in "
                f'info["tally"]. It gave: {", ".join(tally) or "none"}. '
                "Give each limited tally in every episode, as 0 where nothing happened."
            )
        return tally
