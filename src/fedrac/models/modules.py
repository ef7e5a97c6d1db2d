"""A user's Flax or Equinox module as a Network.

The module turns one observation into features, and a last linear layer of fedrac's own follows it.
JAX and the module's library are imported only once there is such a module.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from fedrac.models.networks import Network
from fedrac.models.perceptron import Perceptron

LAST_LAYER = "output"

# A module's weights as a tree, and the function from such a tree and an observation to features.
Split = tuple[Any, Callable[[Any, Any], Any]]


def as_network(kind: Any) -> Any:
    """Return a Network's class for a Flax or Equinox module's class, and anything else as it is."""
    return _network_around(kind) if isinstance(kind, type) and _splitter(kind) else kind


@cache
def _network_around(module: type) -> type[Network]:
    return type(module.__name__, (ModuleNetwork,), {"module": module})


@dataclass(frozen=True)
class ModuleNetwork(Network):
    """A network without memory, whose class has the user's `module`."""

    module: ClassVar[type]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        tree, _ = self._split(int(rng.integers(2**31)))
        _, features = self._shapes[f"{LAST_LAYER}/weights"]
        last = Perceptron(features, self.outputs).initial_weights(rng, output_gain)
        return _named(tree) | {
            f"{LAST_LAYER}/weights": last["0/weights"],
            f"{LAST_LAYER}/biases": last["0/biases"],
        }

    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        return self._forward(dict(weights), inputs), state

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        tree, features_of = self._example
        features = features_of(tree, np.zeros(self.inputs, np.float32))
        if np.ndim(features) != 1:
            raise ValueError("It should turn one observation into one vector of features.")
        return {name: array.shape for name, array in _named(tree).items()} | {
            f"{LAST_LAYER}/weights": (self.outputs, len(features)),
            f"{LAST_LAYER}/biases": (self.outputs,),
        }

    @cached_property
    def _forward(self) -> Callable[[Any, Any], Any]:
        import jax

        example, features_of = self._example
        names = list(_named(example))

        def forward(weights: Mapping[str, Any], inputs: Any) -> Any:
            tree = jax.tree.unflatten(jax.tree.structure(example), [weights[n] for n in names])
            features = jax.vmap(features_of, (None, 0))(tree, inputs)
            return features @ weights[f"{LAST_LAYER}/weights"].T + weights[f"{LAST_LAYER}/biases"]

        return jax.jit(forward)

    @cached_property
    def _example(self) -> Split:
        return self._split(0)

    def _split(self, seed: int) -> Split:
        """Make the module with those of the sizes that it names, and take it apart."""
        import jax

        sizes = {"inputs": self.inputs, "outputs": self.outputs, "hidden": self.hidden}
        named = inspect.signature(self.module.__init__).parameters  # type: ignore[misc]
        arguments = {name: size for name, size in sizes.items() if name in named}
        return _splitter(self.module)(self.module, arguments, jax.random.key(seed), self.inputs)


def _named(tree: Any) -> dict[str, Any]:
    """Return a tree's arrays by their paths."""
    from jax import tree_util

    return {
        "module." + tree_util.keystr(path, simple=True, separator="/"): array
        for path, array in tree_util.tree_leaves_with_path(tree)
    }


def _splitter(kind: type) -> Any:
    """Return the function that takes a module of this class apart, or None if it is no module."""
    splitters = {"flax.linen.": _split_linen, "flax.nnx.": _split_nnx, "equinox.": _split_equinox}
    homes = [base.__module__ for base in kind.__mro__]
    found = (split for at, split in splitters.items() if any(h.startswith(at) for h in homes))
    return next(found, None)


def _split_linen(kind: type, arguments: dict[str, Any], key: Any, inputs: int) -> Split:
    module = kind(**arguments)
    variables = module.init(key, np.zeros(inputs, np.float32))
    if others := variables.keys() - {"params"}:
        raise ValueError(f"It may have parameters only, and not {min(others)}.")
    return variables["params"], lambda params, seen: module.apply({"params": params}, seen)


def _split_nnx(kind: type, arguments: dict[str, Any], key: Any, inputs: int) -> Split:
    from flax import nnx

    graph, params, *others = nnx.split(kind(**arguments, rngs=nnx.Rngs(key)), nnx.Param, ...)
    if any(others):
        raise ValueError("It may have parameters only: no batch statistics, and no dropout.")
    return params, lambda params, seen: nnx.merge(graph, params)(seen)


def _split_equinox(kind: type, arguments: dict[str, Any], key: Any, inputs: int) -> Split:
    import equinox

    params, rest = equinox.partition(kind(**arguments, key=key), equinox.is_inexact_array)
    return params, lambda params, seen: equinox.combine(params, rest)(seen)
