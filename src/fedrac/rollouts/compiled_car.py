"""ShiftedMountainCar and its policy as one compiled loop. It plays the same episodes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedrac.models.passes  # noqa: F401  # lets a Network into compiled code
from fedrac.core.spaces import Spaces
from fedrac.envs.mountain_car import ShiftedMountainCar
from fedrac.models.networks import Network
from fedrac.models.normaliser import Normaliser
from fedrac.models.policy import Policy
from fedrac.rollouts.describe import describe
from fedrac.rollouts.steps import Episode, Rollout, Steps

EPISODE_STEPS = 999
LEFT_WALL, RIGHT_WALL, GOAL, TOP_SPEED = -1.2, 0.6, 0.45, 0.07
SHORTEST_EPISODE = 12  # the goal is at least 0.85 away, at 0.07 a step

Driver = tuple[Network, Normaliser, float]  # the policy, and the client's shift


def physics(state: jax.Array, push: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(position, velocity) and the shifted action in; next state, reward and arrival out."""
    velocity = state[1] + (0.0015 * push.clip(-1, 1) - 0.0025 * jnp.cos(3 * state[0]))
    velocity = velocity.clip(-TOP_SPEED, TOP_SPEED)
    position = (state[0] + velocity).clip(LEFT_WALL, RIGHT_WALL)
    velocity = jnp.where((position == LEFT_WALL) & (velocity < 0), 0, velocity)
    arrived = (position >= GOAL) & (velocity >= 0)
    return jnp.stack([position, velocity]), 100 * arrived - 0.1 * push**2, arrived


def _drive(driver: Driver, state: jax.Array, noise: jax.Array) -> tuple[jax.Array, ...]:
    network, (mean, scale, limit), shift = driver
    draw = network(((state - mean) / scale).clip(-limit, limit)) + noise
    return draw, *physics(state, draw[0] + shift)


@jax.jit
def _collect(driver: Driver, starts: jax.Array, noises: jax.Array) -> Steps:
    def step(carry: Any, noise: jax.Array) -> tuple[Any, Any]:
        state, age, episode = carry
        draw, after, reward, arrived = _drive(driver, state, noise)
        late = age + 1 >= EPISODE_STEPS
        ended = arrived | late
        episode += ended
        carry = jnp.where(ended, starts[episode], after), jnp.where(ended, 0, age + 1), episode
        return carry, (state, draw, reward, after, arrived, late)

    return Steps(*jax.lax.scan(step, (starts[0], 0, 0), noises)[1])


@jax.jit
def _play(driver: Driver, start: jax.Array, noises: jax.Array) -> tuple[Any, ...]:
    def step(carry: Any) -> Any:
        state, age, total, _ = carry
        _, after, reward, arrived = _drive(driver, state, noises[age])
        return after, age + 1, total + reward, arrived

    def goes_on(carry: Any) -> jax.Array:
        return ~carry[3] & (carry[1] < len(noises))

    return jax.lax.while_loop(goes_on, step, (start, 0, 0.0, False))[1:]


class CompiledCar:
    def __init__(self, shift: float = 0.0) -> None:
        self.shift = float(shift)
        self.spaces = _spaces()

    def collect(self, policy: Policy, noise: np.ndarray, seed: int) -> Rollout:
        starts = _starts(seed, len(noise) // SHORTEST_EPISODE + 2)
        steps = Steps(*map(np.array, _collect(self._driver(policy), starts, noise)))
        ends = np.flatnonzero(steps.terminated | steps.truncated)
        totals = np.diff(steps.rewards.cumsum(dtype=np.float64)[ends], prepend=0)
        lengths, arrivals = np.diff(ends, prepend=-1).tolist(), steps.terminated[ends].tolist()
        episodes = zip(totals.tolist(), lengths, arrivals, strict=True)
        return Rollout(steps, [Episode(total, {}, *ending) for total, *ending in episodes])

    def play(
        self, policy: Policy, seed: int, max_steps: int, rng: np.random.Generator | None
    ) -> Episode:
        length = min(max_steps, EPISODE_STEPS)
        noise = policy.noise(rng, length) if rng else np.zeros((length, 1), np.float32)
        age, total, arrived = _play(self._driver(policy), _starts(seed, 1)[0], noise)
        cut = length < EPISODE_STEPS and not arrived
        return Episode(float(total), {"cut": 1} if cut else {}, int(age), bool(arrived))

    def close(self) -> None:
        pass

    def _driver(self, policy: Policy) -> Driver:
        return policy.network, policy.normalise, self.shift


def _starts(seed: int, episodes: int) -> np.ndarray:
    """The states that Gymnasium's resets give, one after another, from this seed."""
    starts = np.zeros((episodes, 2), np.float32)
    starts[:, 0] = np.random.default_rng(seed).uniform(-0.6, -0.4, episodes)
    return starts


@functools.cache
def _spaces() -> Spaces:
    return describe(ShiftedMountainCar())
