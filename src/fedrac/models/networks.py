"""The Network protocol, the layout of its weights in a flat vector, and its inputs' normaliser.

A `Network` holds no weights. Outside a learner they are one flat float32 vector, which a `Layout`
unpacks into a `BoundNetwork`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fedrac.core.errors import BadInput

Layers = Sequence[tuple[Any, Any]]  # (weights [outputs, inputs], biases), NumPy's or JAX's

# JAX and the kernel both train with these.
ADAM: dict[str, Any] = {"b1": 0.9, "b2": 0.999, "eps": 1e-5}
IMPOSSIBLE = -1e9  # an illegal option's score: finite, so that 0 · log 0 is 0

LARGEST_FLOAT32_OFFSET = 2**15  # in deviations, where float32's steps are up to 0.4% of one
HAS_MEMORY = (
    "This network has memory, so it takes an episode's observations in order. "
    "Begin each episode with actor = policy.start(), and call actor.act(observation)."
)


@dataclass(frozen=True)
class Network(ABC):
    """A network's architecture. Subclass this for your own, and define no `__init__`.

    Attributes:
        inputs: The size of one normalised observation.
        outputs: The number of actions' means or scores, or 1 for a critic.
        hidden: `ppo.actor_hidden` or `ppo.critic_hidden`.
        actions: The size of one action, as `after_action` gets it.
    """

    inputs: int
    outputs: int
    hidden: tuple[int, ...] = ()
    actions: int = field(default=0, kw_only=True)

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array of weights, by its name."""

    @abstractmethod
    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        """Return the first weights, by the names in `shapes`.

        Args:
            rng: The only source of random numbers to use.
            output_gain: A factor for the last weights. An actor's is small, so that its first
                actions are all about as likely.
        """

    def initial_state(self, copies: int) -> np.ndarray:
        """Return zeros in the shape of the state, [copies, size]. By default there is no memory."""
        return np.zeros((copies, 0), np.float32)

    @abstractmethod
    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        """Take one step, and return the outputs as [copies, outputs] and the next state.

        The arrays are NumPy's while acting and JAX's while learning. `inputs.__array_namespace__()`
        is the module that fits them.

        Args:
            weights: The arrays, by the names in `shapes`.
            state: What the previous step returned, or `initial_state`.
            inputs: [copies, inputs]
            resets: [copies], true where an episode begins. There the state must begin afresh.
        """

    def after_action(self, state: Any, actions: Any) -> Any:
        """Return the state once the step's actions are taken. By default they leave it as it is.

        Args:
            state: What `apply` returned.
            actions: [copies, actions]: numbers from −1 to 1, and then a 1 for each chosen option.
        """
        return state

    @cached_property
    def has_memory(self) -> bool:
        """Return whether the network carries a state from step to step."""
        return bool(self.initial_state(1).size)


class WithPixels(NamedTuple):
    """The inputs of a network that sees images, with a row for each sample."""

    numbers: Any  # as any other network takes them
    pixels: Any  # uint8


@dataclass(frozen=True)
class BoundNetwork:
    """A network together with its weights. Without memory, calling it gives its outputs."""

    architecture: Network
    arrays: tuple[Any, ...]  # in the order of the architecture's `shapes`
    log_std: Any  # empty except in a Gaussian actor

    @cached_property
    def weights(self) -> dict[str, Any]:
        """Return the arrays by their names."""
        return dict(zip(self.architecture.shapes(), self.arrays, strict=True))

    @property
    def layers(self) -> Layers:
        """Return a perceptron's weights and biases, layer by layer."""
        return list(zip(self.arrays[::2], self.arrays[1::2], strict=True))

    def apply(self, state: Any, inputs: Any, resets: Any) -> tuple[Any, Any]:
        """Take one step, as `Network.apply` does."""
        return self.architecture.apply(self.weights, state, inputs, resets)

    def __call__(self, inputs: Any) -> Any:
        """Return the outputs for one input, or for rows of them."""
        if self.architecture.has_memory:
            raise BadInput(HAS_MEMORY)
        if isinstance(inputs, WithPixels):
            count = len(inputs.pixels)
            return self.apply(self.architecture.initial_state(count), inputs, np.ones(count, bool))[
                0
            ]
        rows = inputs.reshape(-1, inputs.shape[-1])
        state = self.architecture.initial_state(len(rows))
        outputs, _ = self.apply(state, rows, np.ones(len(rows), bool))
        return outputs.reshape(*inputs.shape[:-1], self.architecture.outputs)


class Part(NamedTuple):
    """Where one array lies in a flat vector: it is `flat[span].reshape(shape)`."""

    span: slice
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """A flat vector that holds a network's arrays in order, and last any log_std.

    Attributes:
        network: The architecture.
        stds: The number of continuous actions for a Gaussian actor, and otherwise 0.
    """

    network: Network
    stds: int = 0

    @cached_property
    def parts(self) -> dict[str, Part]:
        """Return the parts by name: "0/weights", "0/biases" and so on, and any "log_std"."""
        shapes = dict(self.network.shapes())
        if self.stds:
            shapes["log_std"] = (self.stds,)
        parts = {}
        start = 0
        for name, shape in shapes.items():
            stop = start + math.prod(shape)
            parts[name] = Part(slice(start, stop), tuple(shape))
            start = stop
        return parts

    @property
    def size(self) -> int:
        """Return the length of the flat vector."""
        return max(part.span.stop for part in self.parts.values())

    def unpack(self, flat: Any) -> BoundNetwork:
        """Return the network with the weights in `flat`. NumPy's arrays are views of it."""
        parts = [part for name, part in self.parts.items() if name != "log_std"]
        arrays = tuple(flat[part.span].reshape(part.shape) for part in parts)
        return BoundNetwork(self.network, arrays, flat[self.size - self.stds :])

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float = 1.0, std: float = 1.0
    ) -> np.ndarray:
        """Return a flat vector of first weights.

        Args:
            rng: The source of random numbers.
            output_gain: A factor for the last weights.
            std: A Gaussian actor's first exploration noise.
        """
        flat = np.zeros(self.size, np.float32)
        network = self.unpack(flat)
        drawn = self.network.initial_weights(rng, output_gain)
        for name, array in network.weights.items():
            array[...] = drawn[name]
        network.log_std[:] = np.log(std)
        return flat


class Normaliser(NamedTuple):
    """Standardises observations, and clips them at ± `limit`."""

    mean: np.ndarray  # observations are centred in its dtype
    scale: np.ndarray
    limit: np.ndarray

    @classmethod
    def of(cls, mean: np.ndarray, scale: np.ndarray, limit: float) -> Self:
        precision = np.float64 if too_fine_for_float32(mean, scale) else np.float32
        return cls(mean.astype(precision), scale.astype(np.float32), np.array(limit, np.float32))

    def __call__(self, observations: Any) -> np.ndarray:
        centred = np.subtract(observations, self.mean, dtype=self.mean.dtype)
        centred = centred.astype(np.float32, copy=False)
        centred /= self.scale
        return centred.clip(-self.limit, self.limit, out=centred)


def too_fine_for_float32(mean: np.ndarray, deviation: np.ndarray) -> bool:
    """Return whether any reading varies so little, for its size, that float32 blurs it."""
    return bool((abs(mean) > LARGEST_FLOAT32_OFFSET * deviation).any())


def mask_of(parts: Mapping[str, Part], names: Iterable[str]) -> np.ndarray:
    """Return which weights of a flat network with these `parts` belong to the named ones."""
    mask = np.zeros(max(part.span.stop for part in parts.values()), bool)
    for name in names:
        mask[parts[name].span] = True
    return mask
