"""Make the seed reach an environment that draws from other generators than Gymnasium's."""

import gc
import random
from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

MOST_SEARCHED = 50_000  # of the objects that an environment holds

AnyGenerator = np.random.BitGenerator | np.random.RandomState | random.Random


def seed_global_generators(seed: int) -> None:
    """Many environments ignore their own generator. This makes them repeatable too."""
    random.seed(seed)
    np.random.seed(seed)


def global_state() -> tuple[Any, ...]:
    """Changes with every draw from Python's or NumPy's global generator."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def reseeder(env: object) -> Callable[[int], None]:
    """A function that seeds the generators that `env` holds, each in a way of its own.

    An environment is always made from its client's seed, so that what it draws as it is made
    stays that client's. A generator that it drew then would replay the same episodes.
    """
    own = [(generator, _draw(generator)) for generator in _own_generators(env)]

    def reseed(seed: int) -> None:
        for generator, name in own:
            _seed(generator, name << 32 | seed)

    return reseed


def next_draws(env: object) -> set[int]:
    """What each generator that `env` can draw from would give next. None is moved on."""
    return set(map(_draw, [*_own_generators(env), *_global_generators()]))


def _global_generators() -> list[Any]:
    return [np.random.random.__self__, random.random.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]


def _own_generators(env: object) -> list[AnyGenerator]:
    held, shared = islice(_held_by(env), MOST_SEARCHED), _global_generators()
    return [each for each in held if issubclass(type(each), AnyGenerator) and each not in shared]


def _held_by(root: object) -> Iterator[Any]:
    """What `root` refers to, nearest first, but for modules, classes and what only they hold."""
    seen, waiting = {id(root)}, deque([root])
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
    """The generator's next number, which it will still give."""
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
