"""The built-in network with memory: a minimal GRU, and a perceptron that reads it.

The cell is Feng and others' minGRU (2024). Its gates look at the step alone, and not at the state,
so all the products of a sequence are taken at once, and only a running average is left to unroll.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedrac.models.perceptron import THE_PAST, BuiltIn, Perceptron, orthogonal

CHANGE_GAIN = 10.0  # a reading moves by about a tenth of its deviation in a step
LONGEST_SPAN = 200  # steps. The units' first spans are spread from 2 to this
MOST_RECENT_STEPS = 4
CHANGE_SIZE = 0.4  # so that the changes are about as large as the other features


@dataclass(frozen=True)
class Recurrent(BuiltIn):
    """A network that remembers, and that sees its last actions and how the readings changed.

    Running averages blur the order of events, which a plant with a delay needs. So beside the
    cell's units, the last few steps are kept exactly, each as the readings' changes and the action
    before them.

    The state is the units, the last readings, a 1 once there are any, the recent steps but for the
    latest, and the last action. All of it is 0 as an episode begins.

    Attributes:
        readings: How many of the first inputs are readings, whose changes count.
    """

    readings: int = 0

    @property
    def recent_steps(self) -> int:
        """Return how many steps are kept exactly. Large ones are fewer, to fit in `memory`."""
        return max(1, min(MOST_RECENT_STEPS, self.memory // (self.readings + self.actions)))

    @property
    def earlier(self) -> int:
        """Return how many numbers the recent steps have, without the latest."""
        return (self.recent_steps - 1) * (self.readings + self.actions)

    @property
    def features(self) -> int:
        """Return how many numbers `features_of` gives for a step."""
        return self.readings + self.actions + self.earlier + 1 + self.inputs

    @cached_property
    def head(self) -> Perceptron:
        """Return the perceptron that turns the units and the features into the outputs."""
        inputs = self.memory + self.features
        return Perceptron(inputs, self.outputs, self.hidden, self.activation, self.hidden_gain)

    def input_columns(self) -> dict[str, np.ndarray]:
        features = np.append(np.full(self.features - self.inputs, THE_PAST), np.arange(self.inputs))
        return {"memory": features, "0": np.append(np.full(self.memory, THE_PAST), features)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shapes. The cell's rows are each unit's gate, and then each one's content."""
        rows = 2 * self.memory
        cell = {"memory/weights": (rows, self.features), "memory/biases": (rows,)}
        return cell | self.head.shapes()

    def initial_weights(
        self, rng: np.random.Generator, output_gain: float
    ) -> Mapping[str, np.ndarray]:
        """Return units that average over spans of many lengths. Half hold on to the first step."""
        gate_biases = -np.log(np.geomspace(2, LONGEST_SPAN, self.memory) - 1)
        gates = np.zeros((self.memory, self.features))
        gates[::2, -self.inputs - 1] = 2 - gate_biases[::2]
        contents = orthogonal(rng, self.memory, self.features)
        contents *= 0.5 / np.linalg.norm(contents, axis=1, keepdims=True)
        return {
            "memory/weights": np.vstack([gates, contents]),
            "memory/biases": np.append(gate_biases, np.zeros(self.memory)),
            **self.head.initial_weights(rng, output_gain),
        }

    def initial_state(self, copies: int) -> np.ndarray:
        size = self.memory + self.readings + 1 + self.earlier + self.actions
        return np.zeros((copies, size), np.float32)

    def apply(
        self, weights: Mapping[str, Any], state: Any, inputs: Any, resets: Any
    ) -> tuple[Any, Any]:
        xp = inputs.__array_namespace__()
        state = xp.where(resets[:, None], 0, state)
        features = self.features_of(state, inputs)
        gate, content = self.gate_and_content(weights, features)
        units = state[:, : self.memory]
        units = units + gate * (content - units)
        outputs, _ = self.head.apply(weights, None, xp.concatenate([units, features], 1), resets)
        has_begun = xp.ones((len(state), 1), np.float32)
        kept = [inputs[:, : self.readings], has_begun, features[:, : self.earlier]]
        return outputs, xp.concatenate([units, *kept, state[:, -self.actions :]], 1)

    def after_action(self, state: Any, actions: Any) -> Any:
        return state.__array_namespace__().concatenate([state[:, : -self.actions], actions], 1)

    def features_of(self, state: Any, inputs: Any) -> Any:
        """Return the recent steps from the latest back, a 1 at a first step, and the inputs.

        A change is far smaller than its reading, so it is magnified. A large one grows as its root.
        """
        xp = inputs.__array_namespace__()
        end = self.memory + self.readings
        has_begun = state[:, end : end + 1]
        changes = inputs[:, : self.readings] - state[:, self.memory : end]
        changes = CHANGE_GAIN * has_begun * changes
        changes = CHANGE_SIZE * changes / xp.sqrt(xp.sqrt(1 + changes * changes))
        earlier = state[:, end + 1 : -self.actions]
        last_action = state[:, -self.actions :]
        return xp.concatenate([changes, last_action, earlier, 1 - has_begun, inputs], 1)

    def gate_and_content(self, weights: Mapping[str, Any], features: Any) -> tuple[Any, Any]:
        """Return how far each unit moves in this step, from 0 to 1, and what it moves towards."""
        xp = features.__array_namespace__()
        sums = features @ weights["memory/weights"].T + weights["memory/biases"]
        gate = 0.5 + 0.5 * xp.tanh(0.5 * sums[:, : self.memory])  # a sigmoid that cannot overflow
        return gate, xp.tanh(sums[:, self.memory :])
