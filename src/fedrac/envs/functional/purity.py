"""Notice functions that are not pure. Compiled, their draws and changes would happen just once."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import jax
import numpy as np

DRAWS = "It draws from a generator of NumPy's or Python's, and not from the key that it is given."
CHANGES = "It changes its own attributes, and not only the state that it returns."


class Impure(Exception):
    pass


@contextmanager
def without_side_effects(env: Any) -> Iterator[None]:
    """It puts the global generators back, as a process traces each environment only once."""
    pythons, numpys, (before, layout) = random.getstate(), np.random.get_state(), _contents(env)
    try:
        yield
        is_same = map(np.array_equal, np.random.get_state(), numpys)
        if random.getstate() != pythons or not all(is_same):
            raise Impure(DRAWS)
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
    after, new_layout = _contents(env)
    if new_layout != layout or any(x is not y for x, y in zip(before, after, strict=True)):
        raise Impure(CHANGES)


def unless_a_generator(leaf: Any) -> Any:
    """In a generator's place, something that refuses to be drawn from."""
    is_generator = isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random)
    return _Refusal() if is_generator else leaf


class _Refusal:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Impure(DRAWS)


def _contents(env: Any) -> tuple[list[Any], Any]:
    """Its attributes, but for those that only cache a result."""
    kind, attributes = type(env), vars(env).items()
    kept = {k: x for k, x in attributes if not isinstance(getattr(kind, k, None), cached_property)}
    return jax.tree.flatten(kept)
