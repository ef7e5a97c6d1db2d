"""Run a policy in any Gymnasium environment."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np

from fedrac.core.seeds import reset_seed
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import ChoiceActions, masked
from fedrac.core.spaces.images import pixels_of
from fedrac.models.policy import Policy
from fedrac.rollouts.action_masks import Mask, mask_reader, refuse_masks, stacked_masks
from fedrac.rollouts.actors import MakeActor, fastest_actor
from fedrac.rollouts.describe import (
    bad_observation,
    bad_reset,
    bad_step,
    describe,
    flattener,
    needs_float64,
)
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.trajectory import BadStep, Episode, Rollout, Trajectory, resumed_with, tally_of
from fedrac.rollouts.watchdog import watch


class GymSimulator:
    """Runs a policy in a Gymnasium environment, one step at a time.

    Args:
        env: The environment, with its wrappers.
        timeout: The seconds after which a step counts as a hang.
        reseed: Is told the seed of each reset that has one.
        masks: Whether to honour action masks.
        spaces: The environment's, if they are known already.
        make_actor: Makes what passes each observation through a policy.

    Attributes:
        machine: What is reset and stepped: `env`, or `env` with a controller beside it.
    """

    def __init__(
        self,
        env: gym.Env,
        timeout: float,
        reseed: Callable[[int], None] | None = None,
        masks: bool = False,
        spaces: Spaces | None = None,
        make_actor: MakeActor = fastest_actor,
    ) -> None:
        self.env = env
        self.machine: Any = env
        self.timeout = timeout
        self.reseed = reseed
        self.make_actor = make_actor
        self.use_spaces(spaces or describe(env))
        self._state: np.ndarray | None = None  # the network's, as the last `collect` left it
        self._pixels: np.ndarray | None = None  # of the latest observation
        self.observation: np.ndarray | None = None  # None until the first reset
        self._total = 0.0
        self.age = 0
        actions = self.spaces.actions
        self.read_mask = (
            mask_reader(env, actions) if masks and isinstance(actions, ChoiceActions) else None
        )
        self._would_ignore_masks = masks and bool(actions.choices) and not self.read_mask
        self.mask: Mask = None  # for the next action
        self.seeds_every_reset = False  # some environments take a reset without one for a new draw

    def use_spaces(self, spaces: Spaces) -> None:
        """Read observations and give actions as these spaces say."""
        self.spaces = spaces
        self.flatten = flattener(self.env.observation_space, spaces.observation)
        self._ones = np.ones(spaces.uncorrected.observation_size, np.float32)

    def collect(self, policy: Policy, noise: Iterable[np.ndarray], seed: int) -> Rollout:
        """Take a step for each row of `noise`. A second call carries on from the first."""
        actor = self.make_actor(policy, None)
        decode = self.spaces.actions.decode
        precision = policy.normalise.mean.dtype
        rows: list[tuple[Any, ...]] = []
        episodes = []
        masks = []
        pixels = []
        last_pixels: dict[int, Any] = {}
        is_under_way = self.observation is not None and self.age
        first_state = self._state if is_under_way else None
        actor.state = first_state
        seed_global_generators(seed)
        with watch(self.timeout) as still_alive:
            observation = self.reset(seed) if self.observation is None else self.observation
            for jitter in noise:
                still_alive()
                readings = observation.astype(precision, copy=False)
                scores = actor.step(readings, not self.age, self._pixels) + jitter
                scores = masked(scores, self.mask)
                actor.took(scores)
                masks.append(self.mask)
                pixels.append(self._pixels)
                after, reward, terminated, truncated, info = self._step(decode(scores))
                rows.append((observation, scores, reward, after, terminated, truncated))
                observation = after
                if terminated or truncated:
                    episodes.append(Episode(self._total, tally_of(info), self.age, terminated))
                    last_pixels[len(rows) - 1] = self._pixels
                    observation = self.reset(self.later_seed(seed, len(episodes)))
        self.observation = observation
        self._state = actor.state
        steps = _stacked(rows, precision)
        steps = steps._replace(raw_actions=self.spaces.actions.raw_actions(steps.raw_actions))
        resumed = resumed_with(first_state)
        rollout = Rollout(steps, episodes, masks=stacked_masks(masks), resumed=resumed)
        if not self.spaces.images:
            return rollout
        last_pixels.setdefault(len(rows) - 1, self._pixels)
        return rollout._replace(pixels=np.array(pixels), last_pixels=last_pixels)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        """Play one episode. With an `rng`, its actions are sampled."""
        actor = self.make_actor(policy, None)
        decode = self.spaces.actions.decode
        precision = policy.normalise.mean.dtype
        seed_global_generators(seed)
        with watch(self.timeout) as still_alive:
            observation = self.reset(seed)
            for _ in range(max_steps):
                still_alive()
                readings = observation.astype(precision, copy=False)
                scores = actor.step(readings, not self.age, self._pixels)
                if rng:
                    scores = scores + policy.noise(rng, 1)[0]
                scores = masked(scores, self.mask)
                actor.took(scores)
                observation, _, terminated, truncated, info = self._step(decode(scores))
                if terminated or truncated:
                    return Episode(self._total, tally_of(info), self.age, terminated)
        return Episode(self._total, {"cut": 1}, self.age)

    def begin(self, seed: int) -> None:
        """Reset, so that the next `collect` goes on from this episode's first observation."""
        with watch(self.timeout):
            self.observation = self.reset(seed)

    def start_over(self) -> None:
        """Make the next `collect` begin with a reset."""
        self.observation = None

    def close(self) -> None:
        with watch(self.timeout):
            getattr(self.env, "close", lambda: None)()

    def later_seed(self, first: int, episode: int) -> int | None:
        return reset_seed(first, "reset", episode, 0) if self.seeds_every_reset else None

    def reset(self, seed: int | None = None) -> np.ndarray:
        if self.reseed and seed is not None:
            self.reseed(seed)
        result = self.machine.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise bad_reset(result)
        self._total = 0.0
        self.age = 0
        if self.read_mask:
            self.mask = self.read_mask(result[1])
        if self._would_ignore_masks:
            refuse_masks(self.env, result[1])
        return self._checked(result[0], "reset")

    def _step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        result = self.checked_step(self.machine.step(action))
        _, reward, terminated, truncated, info = result
        self._total += reward
        self.age += 1
        if self.read_mask and not (terminated or truncated):  # at an end nothing need be legal
            self.mask = self.read_mask(info)
        return result

    def checked_step(self, result: Any) -> tuple[np.ndarray, float, bool, bool, Any]:
        try:
            observation, reward, terminated, truncated, info = result
            reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
            if (terminated or truncated) and dict in (type(terminated), type(truncated)):
                raise bad_step(result)
        except (TypeError, ValueError):
            raise bad_step(result) from None
        if not math.isfinite(reward):
            raise BadStep(f"step() returned a reward that is not finite: {reward}.")
        return self._checked(observation, "step"), reward, bool(terminated), bool(truncated), info

    def _checked(self, observation: Any, method: str) -> np.ndarray:
        """Return a flat copy. It is checked at once, so no machine is sent a NaN action."""
        try:
            flat = self.flatten(observation)
            finite = math.isfinite(flat.astype(np.float32, copy=False).dot(self._ones))
            if self.spaces.images:
                pixels = pixels_of(self.spaces.images, observation)
                self._pixels = pixels.reshape(self.spaces.pixels)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise bad_observation(observation, self.env.observation_space, method) from error
        if not finite:
            raise BadStep(f"{method}() returned an observation that holds NaN or infinity.")
        return flat


def _stacked(rows: list[tuple[Any, ...]], precision: np.dtype) -> Trajectory:
    """Stack the steps, with observations in the policy's `precision` unless they need more."""
    seen, scores, rewards, after, *ends = zip(*rows, strict=True)
    dtype = np.float64 if needs_float64(seen) else precision
    acted = np.array(seen, dtype), np.array(scores), np.array(rewards)
    return Trajectory(*acted, np.array(after, dtype), *map(np.array, ends))
