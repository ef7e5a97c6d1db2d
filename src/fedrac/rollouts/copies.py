"""Share a rollout's steps among several copies of a client's environment.

They step side by side, with one pass of the policy for all, unless they turn out to share state.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from fedrac.config import Config
from fedrac.core.seeds import generator
from fedrac.core.spaces.actions import masked
from fedrac.models.policy import Policy
from fedrac.population.clients import Params
from fedrac.rollouts.action_masks import has_action_masks, stacked_masks
from fedrac.rollouts.controlled import open_shielded
from fedrac.rollouts.describe import needs_float64
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.ongoing import within_one_episode
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.simulator import LEAST_SECONDS_TO_MAKE, Simulator, more_like
from fedrac.rollouts.trajectory import (
    Episode,
    Rollout,
    Scorekeeper,
    Trajectory,
    resumed_with,
    side_by_side,
    tally_of,
)
from fedrac.rollouts.watchdog import watch
from fedrac.rollouts.wrappers import is_one_per_process, time_limit

TOO_LONG = (
    "Its episodes are too long for every copy to finish one, and the policy would never meet "
    "their ends. So it steps fewer copies than population.envs_per_client. "
    "Raise ppo.steps to use them all."
)
ONE_AT_A_TIME = "A process can run one of it at a time, so population.envs_per_client is not used."

# (policy, each copy's noise, each copy's seed) → each copy's rollout
Collector = Callable[[Policy, Sequence[np.ndarray], Sequence[int]], list[Rollout]]

LARGEST_SQUARE = 1e76  # of a number that float32 holds

SEED = 1
OTHER_SEED = 2
STEPS = 32

Sharing = Literal["none", "found", "declared"]  # declared by metadata["one_per_process"]


class Copies:
    """A Simulator that is as wide as `population.envs_per_client`, if its episodes allow that.

    Copies begin afresh in each round, so each needs the steps for a whole episode. Without a time
    limit to say how many those are, the first episode is played alone, to see.
    """

    def __init__(self, first: Simulator, config: Config, client: int, params: Params) -> None:
        self.members: list[Any] = [first]
        self.spaces = first.spaces
        self.seeds_every_reset = False
        self._config = config
        self._client = client
        self._params = params
        self._collector: Collector | None = None
        self._width = 1
        self._warnings: tuple[str, ...] = ()

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Return the copies' steps, one copy's after another's. A second call carries on."""
        parts = [] if self._collector else self._begin(policy, noise, seed)
        noise = noise[sum(len(part.steps.rewards) for part in parts) :]
        if self._collector and len(noise):
            seeds = generator(seed, "copies").integers(2**31, size=self._width).tolist()
            parts += self._collector(policy, np.array_split(noise, self._width), seeds)
        return Rollout.joined(parts)._replace(warnings=self._warnings)

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        return self.members[0].play(policy, seed, max_steps, rng)

    def close(self) -> None:
        with watch(self._config.population.timeout) as still_alive, ExitStack() as closing:
            for each in self.members:
                closing.callback(getattr(each.env, "close", lambda: None))
                closing.callback(still_alive)

    def _begin(self, policy: Policy, noise: np.ndarray, seed: int) -> list[Rollout]:
        """Choose the width and open the copies. It gives any steps that this took."""
        first: Any = self.members[0]
        population = self._config.population
        first.seeds_every_reset = self.seeds_every_reset
        limit = 1 if population.keep_alive else getattr(first, "limit", 0) or time_limit(first.env)
        length, pilot = (limit, []) if limit else _first_episode(first, policy, noise, seed)
        steps = len(noise) - length * len(pilot)
        self._width = max(1, min(population.envs_per_client, steps // length))
        if self._width < population.envs_per_client:
            self._warnings = (TOO_LONG,)
        if is_one_per_process(first.env):
            self._width = 1
            self._warnings = (ONE_AT_A_TIME,)
        self._collector = self._collector_for(first)
        return pilot

    def _collector_for(self, first: Any) -> Collector:
        if hasattr(first, "collect_each"):
            return first.collect_each
        is_plain = type(first) is GymSimulator and self._width > 1
        another = partial(more_like, first) if is_plain else open_shielded
        with watch(max(self._config.population.timeout, LEAST_SECONDS_TO_MAKE)) as still_alive:
            for _ in range(self._width - 1):
                still_alive()
                self.members.append(another(self._config, self._client, self._params))
                self.members[-1].seeds_every_reset = self.seeds_every_reset
        if is_plain and not self.spaces.images:
            return Lockstep(self.members).collect_each
        return partial(_in_turn, self.members)


def _first_episode(
    simulator: Any, policy: Policy, noise: np.ndarray, seed: int
) -> tuple[int, list[Rollout]]:
    """Play one episode, and return its length and any steps that are worth keeping."""
    if not isinstance(simulator, GymSimulator):
        return simulator.play(policy, seed, len(noise), np.random.default_rng(seed)).length, []
    pilot = simulator.collect(policy, within_one_episode(simulator, noise), seed)
    return len(pilot.steps.rewards), [pilot]


def _in_turn(
    members: Any, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
) -> list[Rollout]:
    return [each.collect(policy, *own) for each, *own in zip(members, noises, seeds, strict=True)]


class Lockstep:
    """Steps several copies side by side."""

    def __init__(self, copies: Sequence[GymSimulator]) -> None:
        self.copies = copies
        self.spaces = copies[0].spaces
        self._keepers = [Scorekeeper() for _ in copies]
        self._asks = False  # whether the copies have action_masks, which shows after a reset
        self._seen: np.ndarray | None = None  # where the last call stopped
        self._states: np.ndarray | None = None  # the network's, there
        self._resets: np.ndarray | bool = True  # whether an episode begins there

    def collect_each(
        self, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Return each copy's rollout. The first ones may have one more row of noise."""
        copies = self.copies
        actions = self.spaces.actions
        counts = list(map(len, noises))
        actor = copies[0].make_actor(policy, len(copies))
        precision = policy.normalise.mean.dtype
        scores = side_by_side(noises)
        record = _Record(counts, self.spaces.observation_size)
        record.resets[0] = self._resets
        first_states = self._states
        actor.state = first_states
        steps = [copy.env.step for copy in copies]
        may_mask = bool(copies[0].read_mask)
        seed_global_generators(seeds[0])
        with watch(copies[0].timeout) as still_alive:

            def take(step: Any, action: Any) -> Any:
                still_alive()
                return step(action)

            fresh = map(take, [copy.reset for copy in copies], seeds)
            record.seen[0] = list(fresh) if self._seen is None else self._seen
            self._asks = may_mask and has_action_masks(copies[0].env)
            for t, row in enumerate(scores):
                if t == len(scores) - 1:
                    before = actor.state
                row += actor.step(record.seen[t].astype(precision), record.resets[t])
                if may_mask:
                    record.masks.append(stacked_masks([copy.mask for copy in copies]))
                    row[:] = masked(row, record.masks[-1])
                actor.took(row)
                stepping = steps if t < counts[-1] else steps[: counts.count(counts[0])]
                results = list(map(take, stepping, actions.decode(row)))
                has_masks = may_mask and self._has_masks(results)
                if has_masks or not self._took_at_once(record, t, results):
                    self._take_each(record, t, results, seeds)
        self._seen = record.seen[counts, range(len(copies))]
        self._resets = record.resets[counts, range(len(copies))]
        self._states = actor.state
        if before is not None:  # some copies sat the last step out
            self._states = np.where(np.equal(counts, counts[0])[:, None], actor.state, before)
        rollouts = record.rollouts(actions.raw_actions(scores), precision, self._keepers)
        if first_states is None:
            return rollouts
        return [
            rollout if is_reset else rollout._replace(resumed=resumed_with(state))
            for rollout, state, is_reset in zip(
                rollouts, first_states, record.resets[0], strict=True
            )
        ]

    def _has_masks(self, results: list[Any]) -> bool:
        """Return whether a copy has a mask now, or had one that must be cleared."""
        with suppress(Exception):  # `_take_each` names any fault
            is_told = any("action_mask" in result[4] for result in results)
            return self._asks or is_told or any(copy.mask is not None for copy in self.copies)
        return True

    def _took_at_once(self, record: "_Record", t: int, results: list[Any]) -> bool:
        """Record the usual step, in which all are sound and none ends. Return whether it was."""
        with suppress(Exception):  # `_take_each` names any fault
            seen, rewards, terminated, truncated, _ = zip(*results, strict=True)
            if self.spaces.observation["kind"] != "Box":
                seen = tuple(map(self.copies[0].flatten, seen))
            after = record.seen[t + 1]
            paid = record.rewards[t]
            after[:] = np.array(seen).reshape(after.shape)
            paid[:] = rewards
            is_sound = np.vdot(after, after) + paid.dot(paid) < LARGEST_SQUARE
            return is_sound and not (any(terminated) or any(truncated))
        return False

    def _take_each(self, record: "_Record", t: int, results: list[Any], seeds: Any) -> None:
        for n, (copy, result) in enumerate(zip(self.copies, results, strict=False)):
            seen, record.rewards[t, n], *ends, info = copy.checked_step(result)
            if any(ends):
                record.ends[:, t, n] = ends
                record.resets[t + 1, n] = True
                record.endings[n][t] = (seen, tally_of(info))
                seen = copy.reset(copy.later_seed(seeds[n], len(record.endings[n])))
            elif copy.read_mask:
                copy.mask = copy.read_mask(info)
            record.seen[t + 1, n] = seen


class _Record:
    """Arrays of [steps, copies]."""

    def __init__(self, counts: list[int], size: int) -> None:
        self.counts = counts
        shape = (counts[0], len(counts))
        self.seen = np.zeros((counts[0] + 1, len(counts), size))
        self.rewards = np.zeros(shape)
        self.ends = np.zeros((2, *shape), bool)
        self.resets = np.zeros(self.seen.shape[:2], bool)
        self.masks: list[Any] = []
        self.endings: list[dict[int, Any]] = [{} for _ in counts]  # last observations and tallies

    def rollouts(
        self, raw_actions: Any, precision: Any, keepers: list[Scorekeeper]
    ) -> list[Rollout]:
        dtype = np.float64 if needs_float64(self.seen[:, 0]) else precision
        masks = stacked_masks(self.masks)
        rollouts = []
        for n, (count, endings) in enumerate(zip(self.counts, self.endings, strict=True)):
            seen = self.seen[: count + 1, n].astype(dtype)
            own = (slice(count), n)
            after = seen[1:].copy()
            ends = self.ends[:, :count, n]
            for t, (last, _) in endings.items():
                after[t] = last
            steps = Trajectory(seen[:-1], raw_actions[own], self.rewards[own], after, *ends)
            episodes = keepers[n].episodes(steps, [tally for _, tally in endings.values()])
            rollouts.append(Rollout(steps, episodes, masks=None if masks is None else masks[own]))
        return rollouts


def sharing_of(open_simulator: Callable[[], Simulator], policy: Policy) -> tuple[Sharing, int]:
    """Return whether an environment plays otherwise beside a second copy, and the steps taken."""
    noise = policy.noise(generator(0, "probe"), STEPS)
    with suppress(Exception), closing(open_simulator()) as one:  # training names any fault
        if not isinstance(one, GymSimulator):
            return "none", 0
        if is_one_per_process(one.env):
            return "declared", 0
        alone = _trace(one, policy, noise, lambda: None)
        if alone != _trace(one, policy, noise, lambda: None):
            return "none", 2 * STEPS  # its episodes do not repeat, so nothing can be told
        with closing(open_simulator()) as other:
            rows = iter(-noise[:, None])
            beside = _trace(
                one, policy, noise, lambda: other.collect(policy, next(rows), OTHER_SEED)
            )
        return "none" if beside == alone else "found", 4 * STEPS
    return "none", 0


def _trace(
    simulator: GymSimulator, policy: Policy, noise: np.ndarray, meanwhile: Callable[[], object]
) -> list[bytes]:
    machine = simulator.machine
    simulator.machine = _Interrupted(machine, meanwhile)
    simulator.start_over()
    try:  # a step at a time, as the other copy's step ends the watchdog's watch
        stretches = [simulator.collect(policy, [row], SEED) for row in noise]
    finally:
        simulator.machine = machine
    return [part for stretch in stretches for part in stretch.as_bytes()]


class _Interrupted:
    """An environment in which, as in lockstep, another copy steps before its result is read."""

    def __init__(self, env: Any, meanwhile: Callable[[], object]) -> None:
        self._env = env
        self._meanwhile = meanwhile

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self._meanwhile()
        seed_global_generators(SEED)  # copies may share these: they are only luck
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)
