"""SAC's two critics, as one network that values an observation and an action."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fedrac.models.networks import Network

TWINS = 2
LOG_TEMPERATURE = "log_temperature"
FIRST_TEMPERATURE = 0.02


@dataclass(frozen=True)
class TwinCritics(Network):
    """Two perceptrons whose hidden layers are normalised, as RLPD's are.

    That keeps a value within bounds where the buffer has nothing to say. The temperature is a
    weight of theirs, so that it is averaged and stored with them.
    """

    @property
    def depths(self) -> range:
        return range(len(self.hidden) + 1)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {LOG_TEMPERATURE: ()}
        for depth, (inputs, outputs) in enumerate(pairwise((self.inputs, *self.hidden, 1))):
            for twin in range(TWINS):
                shapes[f"{depth}/weights_{twin}"] = (outputs, inputs)
                shapes[f"{depth}/biases_{twin}"] = (outputs,)
        return shapes

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        weights = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        weights[LOG_TEMPERATURE] = np.log(FIRST_TEMPERATURE)
        for depth in self.depths:
            gain = output_gain if depth == len(self.hidden) else 1
            for twin in range(TWINS):
                outputs, inputs = self.shapes()[f"{depth}/weights_{twin}"]
                drawn = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
                weights[f"{depth}/weights_{twin}"] = drawn
        return weights

    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        return inputs.__array_namespace__().stack(self.values(weights, inputs.T), 1), state

    def values(self, weights: Mapping[str, Any], columns: Any) -> list[Any]:
        """Return each critic's values, for `columns` of an observation and then an action."""
        xp = columns.__array_namespace__()
        values = []
        for twin in range(TWINS):
            units = columns
            for depth in self.depths:
                if depth:
                    units = xp.maximum(units * ((units * units).mean(0) + 1e-5) ** -0.5, 0)
                units = weights[f"{depth}/weights_{twin}"] @ units
                units += weights[f"{depth}/biases_{twin}"][:, None]
            values.append(units[0])
        return values
