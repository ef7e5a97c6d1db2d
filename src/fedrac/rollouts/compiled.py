"""Run a policy in an environment that is written in JAX, a whole rollout in one compiled loop.

It plays the episodes that stepping the environment would.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, cast

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv

import fedrac.models.passes  # noqa: F401  # lets a BoundNetwork into compiled code
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import BoxActions, ChoiceActions, action_encoder, option_grid
from fedrac.core.spaces.observations import Description
from fedrac.envs.functional.dynamics import (
    Dynamics,
    compiled_for_each_blueprint,
    dynamics_of,
    next_keys,
)
from fedrac.envs.functional.env import key_of
from fedrac.envs.functional.rules import FuncEnvRules, Rules
from fedrac.envs.stock import is_unchanged, unwrapped_limit
from fedrac.models.networks import BoundNetwork, Normaliser
from fedrac.models.policy import Policy
from fedrac.rollouts.action_masks import has_action_masks
from fedrac.rollouts.describe import describe
from fedrac.rollouts.trajectory import (
    BadStep,
    Episode,
    Misfit,
    Rollout,
    Scorekeeper,
    Trajectory,
    resumed_with,
    side_by_side,
    tally_of,
)
from fedrac.rollouts.watchdog import watch

ActingWeights = tuple[BoundNetwork, Normaliser]

PATIENCE = 10  # a rollout, with its compiling, may take as long as so many steps may
FEW_COPIES = 16
FEW_WEIGHTS = 6000


class Fixed:
    """What a loop is compiled for, beside the rules."""

    def __init__(self, spaces: Spaces, limit: int | None, seeds_every_reset: bool) -> None:
        self.spaces = spaces
        self.limit = limit
        self.seeds_every_reset = seeds_every_reset
        self._key = repr((spaces.observation, spaces.action)), limit, seeds_every_reset

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key


class EnvState(NamedTuple):
    """Where one copy of the environment stands."""

    key: Any
    first_key: Any
    episode: Any
    age: Any
    state: Any
    observation: Any
    memory: Any = None  # the network's state


class Step(NamedTuple):
    """What one step of a compiled rollout records."""

    scores: Any
    reward: Any
    after: Any
    terminated: Any
    truncated: Any
    tally: Any


@compiled_for_each_blueprint
def collect(
    fixed: Fixed,
    rules: Rules,
    actor: ActingWeights,
    env_states: Any,
    starts: Any,
    noises: Any,
    counts: Any,
) -> Any:
    """Return each copy's `counts` steps, and its new state. One yet to begin is only a key.

    `starts`, if there are any, are the first states of the episodes to come.
    """

    def one_copy(env_state: Any, starts: Any, noise: Any, count: Any) -> Any:
        env_state, used = (
            (env_state, 0) if isinstance(env_state, EnvState) else (begin(env_state, starts), 1)
        )
        offset = used - env_state.episode - 1

        def advance(env_state: EnvState, row: Any) -> Any:
            moved, step = _step(fixed, rules, actor, env_state, row[0])
            ended = step.terminated | step.truncated
            moved = jax.lax.cond(ended, restart, lambda same: same, moved)
            kept = jax.tree.map(partial(jnp.where, row[1] < count), moved, env_state)
            return kept if len(counts) > 1 else moved, (env_state.observation, step)

        def restart(old: EnvState) -> EnvState:
            episode = old.episode + 1
            key = jax.random.fold_in(old.first_key, episode) if fixed.seeds_every_reset else old.key
            fresh = _begin(fixed, rules, key, jax.tree.map(lambda s: s[episode + offset], starts))
            kept = {"first_key": old.first_key, "episode": episode, "memory": old.memory}
            return _typed_as(old, fresh._replace(**kept))

        return jax.lax.scan(advance, env_state, (noise, jnp.arange(len(noise))))

    def begin(key: Any, starts: Any) -> EnvState:
        fresh = _begin(fixed, rules, key, jax.tree.map(lambda s: s[0], starts))
        return _settled(fixed, rules, actor, fresh)

    each = env_states, starts, noises.swapaxes(0, 1), counts
    if _is_quicker_in_turn(actor[0], len(counts)):
        return jax.lax.map(lambda own: one_copy(*own), each)
    return jax.vmap(one_copy)(*each)


def _is_quicker_in_turn(network: BoundNetwork, copies: int) -> bool:
    """Return whether the copies should step one after another, and not side by side.

    Side by side, every step pays for a reset, and XLA no longer makes one kernel of a small loop.
    """
    is_small = sum(array.size for array in network.arrays) <= FEW_WEIGHTS
    return copies == 1 or (copies <= FEW_COPIES and is_small)


@compiled_for_each_blueprint
def play(fixed: Fixed, rules: Rules, actor: ActingWeights, key: Any, start: Any, noise: Any) -> Any:
    """Play one episode, and return its length, its rewards and its last step."""
    env_state = _settled(fixed, rules, actor, _begin(fixed, rules, key, start))
    _, shapes = jax.eval_shape(partial(_step, fixed, rules, actor), env_state, noise[0])

    def goes_on(carry: Any) -> Any:
        env_state, _, last = carry
        return ~(last.terminated | last.truncated) & (env_state.age < len(noise))

    def advance(carry: Any) -> Any:
        env_state, rewards, _ = carry
        moved, step = _step(fixed, rules, actor, env_state, noise[env_state.age])
        return moved, rewards.at[env_state.age].set(step.reward), step

    blank = env_state, jnp.zeros(len(noise)), jax.tree.map(jnp.zeros_like, shapes)
    env_state, rewards, last = jax.lax.while_loop(goes_on, advance, blank)
    return env_state.age, rewards, last


def can_flatten(space: Description) -> bool:
    return space["kind"] not in ("Text", "OneOf") and all(map(can_flatten, space.get("parts", ())))


def _begin(fixed: Fixed, rules: Rules, key: Any, start: Any) -> EnvState:
    used, kept = next_keys(key)
    state, observation, _ = rules.reset(used, start)
    zero = jnp.int32(0)
    return EnvState(kept, key, zero, zero, state, _flat(fixed.spaces.observation, observation))


def _step(
    fixed: Fixed, rules: Rules, actor: ActingWeights, env_state: EnvState, noise: Any
) -> tuple[EnvState, Step]:
    network, (mean, scale, limit) = actor
    inputs = ((env_state.observation - mean) / scale).clip(-limit, limit)
    scores, memory = _act(fixed.spaces, network, env_state, inputs, noise)
    used, kept = next_keys(env_state.key)
    state, seen, reward, terminated, info = rules.step(
        used, env_state.state, _action(fixed.spaces, scores)
    )
    after = _flat(fixed.spaces.observation, seen)
    age = env_state.age + 1
    late = age >= fixed.limit if fixed.limit else jnp.bool_(False)
    tally = info["tally"] if isinstance(info.get("tally"), dict) else {}
    reward = _shaped(reward, (), "a reward").astype(jnp.float32)
    terminated = _shaped(terminated, (), "a termination").astype(bool)
    step = Step(scores, reward, after, terminated, late, tally)
    moved = env_state._replace(key=kept, age=age, state=state, observation=after, memory=memory)
    return moved, step


def _act(
    spaces: Spaces, network: BoundNetwork, env_state: EnvState, inputs: Any, noise: Any
) -> tuple[Any, Any]:
    """Return the network's outputs with their noise, and its state once that action is taken."""
    if not network.architecture.has_memory:
        return network(inputs) + noise, None
    outputs, memory = network.apply(env_state.memory, inputs[None], env_state.age[None] == 0)
    scores = outputs + noise
    taken = action_encoder(spaces.actions)(spaces.actions.raw_actions(scores))
    return scores[0], network.architecture.after_action(memory, taken)


def _settled(fixed: Fixed, rules: Rules, actor: ActingWeights, env_state: EnvState) -> EnvState:
    """Return the state with the types that a step leaves, as `initial` may give 0 for a float."""
    noise = jnp.zeros(fixed.spaces.actions.outputs)
    if (architecture := actor[0].architecture).has_memory:
        env_state = env_state._replace(memory=architecture.initial_state(1))
    return _typed_as(
        jax.eval_shape(partial(_step, fixed, rules, actor), env_state, noise)[0], env_state
    )


def _typed_as(model: EnvState, env_state: EnvState) -> EnvState:
    def typed(like: Any, leaf: Any) -> Any:
        return jnp.asarray(leaf, like.dtype).reshape(like.shape)

    return jax.tree.map(typed, model, env_state)


def _shaped(value: Any, shape: tuple[int, ...], what: str) -> jax.Array:
    array = jnp.asarray(value)
    size = math.prod(shape)
    if array.size != size:
        raise Misfit(f"it gave {what} of {array.size} numbers, and not of {size}.")
    return array.reshape(shape)


def _flat(space: Description, observation: Any) -> jax.Array:
    """Flatten an observation, as `core.spaces.observations.flatten` does."""
    if "parts" in space:
        values = [observation[key] for key in space.get("keys", range(len(space["parts"])))]
        return jnp.concatenate(list(map(_flat, space["parts"], values)))
    numbers = _shaped(observation, (math.prod(space["shape"]),), "an observation")
    if "sizes" in space:
        choices = zip(numbers, space["starts"], space["sizes"], strict=True)
        numbers = jnp.concatenate([x == start + jnp.arange(size) for x, start, size in choices])
        numbers = jnp.where(numbers.sum() == len(space["sizes"]), numbers, jnp.nan)  # to be refused
    return numbers.astype(jnp.float32)


def _action(spaces: Spaces, scores: jax.Array) -> jax.Array:
    """Turn scores into an action, as `spaces.actions.decode` does."""
    actions = cast(BoxActions | ChoiceActions, spaces.actions)
    action: Any
    if isinstance(actions, BoxActions):
        action = (scores * actions.scale + actions.centre).clip(actions.low, actions.high)
        action = jnp.rint(action) if actions.is_integer else action
    else:
        action = scores[option_grid(actions.choices)[0]].argmax(-1) + actions.starts
    return action.astype(jax.dtypes.canonicalize_dtype(actions.dtype)).reshape(actions.shape)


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
            has_parts = "parts" in simulator.spaces.action
            if can_flatten(simulator.spaces.observation) and not (is_masked or has_parts):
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
        self._env_states: Any = None
        self.seeds_every_reset = False

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        """Take a step for each row of `noise`. A second call carries on from the first."""
        return self.collect_each(policy, [noise], [seed])[0]

    def collect_each(
        self, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Return a rollout of each of several copies."""
        if is_first := self._env_states is None:
            self._env_states = np.array([key_of(seed) for seed in seeds])
            self._rngs = [np.random.default_rng(seed) for seed in seeds]
            self._keepers = [Scorekeeper() for _ in seeds]
        before = self._env_states
        counts = np.array(list(map(len, noises)), np.int32)
        padded = side_by_side(noises)
        draw = self._draw_starts
        states = [rng.bit_generator.state for rng in self._rngs]
        starts = draw and np.array([draw(rng, len(padded) + 1) for rng in self._rngs])
        self._env_states, taken = self._run(
            collect, policy, self._env_states, starts, padded, counts
        )
        taken = jax.tree.map(np.array, taken)
        rollouts = []
        for copy, count in enumerate(counts):
            seen, step = jax.tree.map(itemgetter((copy, slice(count))), taken)
            _check(step.reward, seen, step.after)
            steps = Trajectory(seen, self.spaces.actions.raw_actions(step.scores), *step[1:5])
            tallies = map(partial(_tally, step.tally), steps.ends)
            episodes = self._keepers[copy].episodes(steps, tallies)
            is_under_way = not is_first and before.memory is not None and before.age[copy] > 0
            resumed = resumed_with(np.asarray(before.memory)[copy] if is_under_way else None)
            rollouts.append(Rollout(steps, episodes, resumed=resumed))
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
        played = self._run(play, policy, key_of(seed), start, noise)
        length, rewards, last = jax.tree.map(np.asarray, played)
        _check(rewards, last.after)
        tally = _tally(last.tally, ()) if last.terminated or last.truncated else {"cut": 1.0}
        return Episode(float(rewards.sum(dtype=float)), tally, int(length), bool(last.terminated))

    def close(self) -> None:
        self.env.close()

    def _run(self, loop: Any, policy: Policy, *arguments: Any) -> Any:
        blueprint, numbers, *_ = self._dynamics
        fixed = Fixed(self.spaces, self.limit, self.seeds_every_reset)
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
