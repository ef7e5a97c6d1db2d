"""A trained policy. Loading and running one needs only NumPy and safetensors."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.core.arrays import damaged, load_arrays, save_arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.observations import flatten
from fedrac.models.networks import Layers, Network
from fedrac.models.normaliser import Normaliser

POLICY_FILE = "policy.safetensors"
FORMAT_VERSION = 2  # adds the activation. A ReLU policy stays at 1, which every release can run


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Raw observations in, valid actions out. Get one from `load_policy`."""

    spaces: Spaces
    normalise: Normaliser
    network: Network

    @property
    def layers(self) -> Layers:
        return self.network.layers

    @property
    def log_std(self) -> np.ndarray:
        """Empty for discrete actions."""
        return self.network.log_std

    def act(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """The mean or likeliest action for an observation, or for each of a batch.

        With `rng`, actions are sampled as they are in training.
        """
        try:
            flat = flatten(self.spaces.observation, observation, self.normalise.mean.dtype)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            raise BadInput(f"The observation does not fit the policy: {error!r}") from error
        if not np.isfinite(flat).all():
            raise BadInput("The observation holds NaN or infinity.")
        scores = self.network(self.normalise(flat))
        if rng is not None:
            steps = scores.size // self.spaces.actions.outputs
            scores += self.noise(rng, steps).reshape(scores.shape)
        return self.spaces.actions.decode(scores)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float = 0.0) -> np.ndarray:
        """What to add to the network's outputs, step by step, to sample from the policy."""
        noise = self.spaces.actions.noise(rng, steps, correlation)
        return noise * np.exp(self.log_std) if self.log_std.size else noise

    def __repr__(self) -> str:
        return f"Policy({self.spaces})"


def save_policy(policy: Policy, path: Path) -> None:
    arrays = {f"observation/{name}": array for name, array in policy.normalise._asdict().items()}
    arrays["actor/log_std"] = policy.log_std
    for index, (weights, biases) in enumerate(policy.layers):
        arrays |= {f"actor/{index}/weights": weights, f"actor/{index}/biases": biases}
    facts = {"spaces": policy.spaces.to_json(), "layers": len(policy.layers)}
    newer = {} if policy.network.activation == "relu" else {"activation": policy.network.activation}
    save_arrays(path, arrays, "policy", FORMAT_VERSION if newer else 1, facts | newer)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a run's folder or a policy file. It holds numbers and JSON; nothing in it is run."""
    path = Path(path)
    if path.is_dir():
        path /= POLICY_FILE
    arrays, facts = load_arrays(path, "policy", FORMAT_VERSION)
    try:
        layers = [
            (arrays[f"actor/{index}/weights"], arrays[f"actor/{index}/biases"])
            for index in range(facts["layers"])
        ]
        policy = Policy(
            Spaces(**facts["spaces"]),
            Normaliser(*(arrays[f"observation/{name}"] for name in Normaliser._fields)),
            Network(layers, arrays["actor/log_std"], facts.get("activation", "relu")),
        )
        sizes = policy.normalise.mean.size, policy.network(policy.normalise.mean).size
        if sizes != (policy.spaces.observation_size, policy.spaces.actions.outputs):
            raise ValueError("its network does not fit its spaces")
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    return policy
