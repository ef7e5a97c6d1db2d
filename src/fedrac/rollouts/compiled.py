"""Run a policy in an environment that is written in JAX, a whole rollout in one call.

It plays the episodes that stepping the environment would.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

import gymnasium as gym
import jax
import numpy as np
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv

from fedrac.envs.functional.dynamics import Dynamics, dynamics_of
from fedrac.envs.functional.env import key_of
from fedrac.envs.functional.rules import FuncEnvRules, Rules
from fedrac.envs.stock import is_unchanged, unwrapped_limit
from fedrac.models.policy import Policy
from fedrac.rollouts import jax_loops
from fedrac.rollouts.action_masks import has_action_masks
from fedrac.rollouts.describe import describe
from fedrac.rollouts.lockstep import side_by_side
from fedrac.rollouts.trajectory import BadStep, Episode, Rollout, Scorekeeper, Trajectory, tally_of
from fedrac.rollouts.watchdog import watch

PATIENCE = 10  # a rollout, with its compiling, may take as long as so many steps may


def compiled_simulator(env: gym.Env, timeout: float, masks: bool) -> "CompiledSimulator | None":
    """Return a compiled simulator, or None if `env` is not in JAX or must see each step."""
    inner, limit = unwrapped_limit(env)
    if not is_unchanged(inner, ("reset", "step")) or (masks and has_action_masks(env)):
        return None
    rules = FuncEnvRules(inner.func_env) if isinstance(inner, FunctionalJaxEnv) else None
    if hasattr(type(inner), "jax_rules"):
        rules = inner.jax_rules()
    with suppress(Exception):  # Gymnasium also steps functions that JAX cannot trace
        if rules:
            dynamics = getattr(inner, "dynamics", None) or dynamics_of(rules)
            simulator = CompiledSimulator(env, rules, dynamics, limit, timeout)
            is_masked = masks and "action_mask" in dynamics.info_keys
            if jax_loops.can_flatten(simulator.spaces.observation) and not is_masked:
                return simulator
    return None


class CompiledSimulator:
    """Runs the policy and an environment in JAX as one compiled loop."""

    def __init__(
        self, env: gym.Env, rules: Rules, dynamics: Dynamics, limit: int | None, timeout: float
    ) -> None:
        self.env = env
        self.spaces = describe(env)
        self._dynamics = dynamics
        self.limit = min(filter(None, [limit, rules.limit]), default=None)
        self._seconds = PATIENCE * timeout
        # An environment that mirrors one in NumPy draws its first states there, as that one does.
        self._draw_starts = getattr(rules.env, "initial_states", None)
        self._courses: Any = None
        self.seeds_every_reset = False

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Take a step for each row of `noise`. A second call carries on from the first."""
        return self.collect_each(policy, [noise], [seed])[0]

    def collect_each(
        self, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Return a rollout of each of several copies."""
        if is_first := self._courses is None:
            self._courses = np.array([key_of(seed) for seed in seeds])
            self._rngs = [np.random.default_rng(seed) for seed in seeds]
            self._keepers = [Scorekeeper() for _ in seeds]
        counts = np.array(list(map(len, noises)), np.int32)
        padded = side_by_side(noises)
        draw = self._draw_starts
        states = [rng.bit_generator.state for rng in self._rngs]
        starts = draw and np.array([draw(rng, len(padded) + 1) for rng in self._rngs])
        self._courses, taken = self._run(
            jax_loops.collect, policy, self._courses, starts, padded, counts
        )
        taken = jax.tree.map(np.array, taken)
        rollouts = []
        for copy, count in enumerate(counts):
            seen, step = jax.tree.map(itemgetter((copy, slice(count))), taken)
            _check(step.reward, seen, step.after)
            steps = Trajectory(seen, self.spaces.actions.draws(step.scores), *step[1:5])
            tallies = map(partial(_tally, step.tally), steps.ends)
            episodes = self._keepers[copy].episodes(steps, tallies)
            rollouts.append(Rollout(steps, episodes))
            if draw:  # as if it had drawn only those that it used
                self._rngs[copy].bit_generator.state = states[copy]
                draw(self._rngs[copy], len(episodes) + is_first)
        return rollouts

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        shape = min(max_steps, self.limit or max_steps), self.spaces.actions.outputs
        noise = policy.noise(rng, shape[0]) if rng else np.zeros(shape, np.float32)
        start = self._draw_starts and self._draw_starts(np.random.default_rng(seed), 1)[0]
        played = self._run(jax_loops.play, policy, key_of(seed), start, noise)
        length, rewards, last = jax.tree.map(np.asarray, played)
        _check(rewards, last.after)
        tally = _tally(last.tally, ()) if last.terminated or last.truncated else {"cut": 1.0}
        return Episode(float(rewards.sum(dtype=float)), tally, int(length), bool(last.terminated))

    def close(self) -> None:
        self.env.close()

    def _run(self, loop: Any, policy: Policy, *arguments: Any) -> Any:
        blueprint, numbers, *_ = self._dynamics
        fixed = jax_loops.Fixed(self.spaces, self.limit, self.seeds_every_reset)
        with watch(self._seconds):
            actor = policy.network, policy.normalise
            return jax.block_until_ready(loop(blueprint, fixed)(numbers, actor, *arguments))


def _tally(tallies: dict[str, np.ndarray], step: Any) -> dict[str, float]:
    return tally_of({"tally": {name: counts[step] for name, counts in tallies.items()}})


def _check(rewards: np.ndarray, *observations: np.ndarray) -> None:
    if not all(np.isfinite(each).all() for each in observations):
        raise BadStep(
            "it gave an observation that holds NaN, infinity or a choice outside its space."
        )
    if not np.isfinite(rewards).all():
        raise BadStep("it gave a reward that is not finite.")
