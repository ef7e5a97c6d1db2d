"""Make the seed reach every generator of an environment, and notice episodes that ignore it."""

import gc
import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice, pairwise
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fedrac.rollouts.trajectory import Rollout

MOST_SEARCHED = 50_000  # of the objects that an environment holds

AnyGenerator = np.random.BitGenerator | np.random.RandomState | random.Random


SEED_CURE = (
    "In reset, call super().reset(seed=seed), and draw all that sets an episode apart, "
    "such as its day, from self.np_random."
)
REPLAYS = f"Its episodes ignore the seed and follow from those before them. {SEED_CURE}"
COMPARED_STARTS = 16
ENOUGH_COINCIDENCES = 20  # with two equally likely starts, chance gives this one time in a million


def seed_global_generators(seed: int) -> None:
    """Many environments ignore their own generator. This makes them repeatable too."""
    random.seed(seed)
    np.random.seed(seed)


def global_state() -> tuple[Any, ...]:
    """Return a value that changes with every draw from Python's or NumPy's global generator."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def reseeder(env: object) -> Callable[[int], None]:
    """Return a function that seeds the generators that `env` holds, each in a way of its own.

    An environment is always made from its client's seed, so that what it draws as it is made
    stays that client's. A generator that it drew then would replay the same episodes.
    """
    own = [(generator, _draw(generator)) for generator in _own_generators(env)]

    def reseed(seed: int) -> None:
        for generator, name in own:
            _seed(generator, name << 32 | seed)

    return reseed


def next_draws(env: object) -> set[int]:
    """Return what each generator that `env` can draw from would give next. None is moved on."""
    return set(map(_draw, [*_own_generators(env), *_global_generators()]))


def _global_generators() -> list[Any]:
    return [np.random.random.__self__, random.random.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]


def _own_generators(env: object) -> list[AnyGenerator]:
    held = islice(_held_by(env), MOST_SEARCHED)
    shared = _global_generators()
    return [each for each in held if issubclass(type(each), AnyGenerator) and each not in shared]


def _held_by(root: object) -> Iterator[Any]:
    """Yield what `root` refers to, nearest first, but for modules, classes and their contents."""
    seen = {id(root)}
    waiting = deque([root])
    while waiting:
        yield (holder := waiting.popleft())
        for each in filter(gc.is_tracked, _referents(holder)):
            if id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)


def _referents(holder: Any) -> list[Any]:
    if type(holder) is FunctionType:
        return [holder.__closure__, holder.__defaults__]
    is_end = issubclass(type(holder), type | ModuleType | AnyGenerator)
    return [] if is_end else gc.get_referents(holder)


def _draw(generator: AnyGenerator) -> int:
    """Return the generator's next number, which it will still give."""
    if isinstance(generator, random.SystemRandom):
        return 0
    if isinstance(generator, np.random.BitGenerator):
        return int(deepcopy(generator).random_raw())
    return int(deepcopy(generator).random() * 2**53)


def _seed(generator: AnyGenerator, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        _seed(generator._bit_generator, seed)
        generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})
    else:
        generator.seed(seed)


class Replays:
    """A client replays if its episodes start in several ways, but always in the same sequence.

    This uses only rollouts that are collected anyway, since a site's machine is never probed.
    """

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, list[int]]] = {}
        self._coincidences: defaultdict[int, float] = defaultdict(float)

    def add(self, client: int, seed: int, rollout: Rollout) -> None:
        """Compare the starts of a new environment's episodes with those under the last seed."""
        steps = rollout.steps
        played = len(steps.rewards) // (1 if rollout.twins is None else 2)
        firsts = steps.resets[:played].nonzero()[0][:COMPARED_STARTS]
        seen = [steps.observations] + ([] if rollout.pixels is None else [rollout.pixels])
        starts = [hash(tuple(part[step].tobytes() for part in seen)) for step in firsts]
        last_seed, before = self._last.get(client, (seed, []))
        self._last[client] = seed, starts
        if seed != last_seed:
            shared = starts[: len(before)]
            changes = sum(one != other for one, other in pairwise(shared))
            self._coincidences[client] += changes if shared == before[: len(shared)] else -math.inf

    def is_replaying(self, client: int) -> bool:
        return self._coincidences[client] >= ENOUGH_COINCIDENCES
