"""A trained policy. Loading and running one needs only NumPy and safetensors."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedrac.core.arrays import damaged, load_arrays, save_arrays
from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import ChoiceActions
from fedrac.core.spaces.masks import flat_mask, leaves_no_option, masked
from fedrac.core.spaces.observations import flatten
from fedrac.models.networks import Layers, Network, Normaliser

POLICY_FILE = "policy.safetensors"
LAST_FILE = "last.safetensors"  # in an ended run whose POLICY_FILE is its best policy
SHARED_FILE = "shared.safetensors"  # in place of both, where each client has a policy of its own
FORMAT_VERSION = 2  # version 1 had no activation, context or masks
UNMASKED = (
    "This policy was trained with action masks, so it never learned to avoid illegal actions. "
    'Call act(observation, mask=info["action_mask"]).'
)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Turns raw observations into valid actions. Get one from `fedrac.load_policy`."""

    spaces: Spaces
    normalise: Normaliser
    network: Network
    context: dict[str, Any] = field(default_factory=dict)  # the values that are built in
    wrappers: list[dict[str, Any]] = field(default_factory=list)  # as text: deployment applies them

    @property
    def needs(self) -> list[str]:
        """Return the names of the context that the policy must be `given` before it can act."""
        return [] if self.context else self.spaces.told.names

    def given(self, /, **context: Any) -> "Policy":
        """Return the policy for one client, with its context built in.

        Args:
            context: A value for each name in population.context. Dotted names are written
                `given(**{"motor.resistance": 0.02})`. A number outside the trained range is a
                warning. One that is more than a whole range outside is an error, and so is an
                unknown category.
        """
        values = {k: x.item() if isinstance(x, np.generic) else x for k, x in context.items()}
        if values and self._has_built_in(values):
            return self
        if values and not self.needs:
            built_in = f"has {self.context} built in already" if self.context else "has no context"
            raise BadInput(f"This policy {built_in}, so it cannot be given {min(values)}.")
        if values:
            self.spaces.told.check(values)
            for warning in self.spaces.told.warnings(values):
                warnings.warn(warning, stacklevel=2)
        return with_context(self, values)

    @property
    def layers(self) -> Layers:
        return self.network.layers

    @property
    def log_std(self) -> np.ndarray:
        """Return the logarithm of the exploration noise. It is empty for discrete actions."""
        return self.network.log_std

    def act(
        self, observation: Any, rng: np.random.Generator | None = None, *, mask: Any = None
    ) -> Any:
        """Return the mean or likeliest action for an observation, or for each of a batch.

        Args:
            observation: As the environment gives it.
            rng: With one, actions are sampled as they are in training.
            mask: The legal actions, as info["action_mask"] or action_masks() gives them. For a
                batch it has a row for each observation, or is one for all.
        """
        if self.needs:
            raise BadInput(
                f"This policy needs its context before it acts: {', '.join(self.needs)}. "
                "Act with the policy that policy.given(name=value) returns."
            )
        try:
            flat = flatten(self.spaces.observation, observation, self.normalise.mean.dtype)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            names = ", ".join(wrapper["name"] for wrapper in self.wrappers)
            hint = names and f" It was trained with wrappers, which you must apply too: {names}."
            raise BadInput(f"The observation does not fit the policy: {error!r}{hint}") from error
        if not np.isfinite(flat).all():
            raise BadInput("The observation holds NaN or infinity.")
        scores = self.network(self.normalise(flat))
        scores = masked(scores, self._legal(mask, scores.shape))
        if rng is not None:
            steps = scores.size // self.spaces.actions.outputs
            scores += self.noise(rng, steps).reshape(scores.shape)
        return self.spaces.actions.decode(scores)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float = 0.0) -> np.ndarray:
        """Return what to add to the network's outputs, step by step, to sample from the policy."""
        noise = self.spaces.actions.noise(rng, steps, correlation)
        return noise * np.exp(self.log_std) if self.log_std.size else noise

    def _has_built_in(self, values: Mapping[str, Any]) -> bool:
        """Compare as text too, since a command line gives 0.5 as "0.5"."""
        return values.keys() == self.context.keys() and all(
            value in (self.context[name], str(self.context[name])) for name, value in values.items()
        )

    def _legal(self, mask: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        if mask is None:
            if self.spaces.masked:
                raise BadInput(UNMASKED)
            return None
        if not isinstance(actions := self.spaces.actions, ChoiceActions):
            raise BadInput("This policy's actions are continuous, so it takes no mask.")
        try:
            legal = flat_mask(actions, mask)
        except ValueError as error:
            raise BadInput(f"The mask {error}, and is {mask!r:.100}.") from None
        if legal.size != actions.outputs and legal.shape != shape:
            raise BadInput(f"The mask has {len(legal)} rows. Give one for each observation.")
        if fault := leaves_no_option(actions, legal):
            raise BadInput(f"The mask {fault}.")
        return legal if legal.shape == shape else legal.ravel()

    def __repr__(self) -> str:
        return f"Policy({self.spaces})"


def with_context(policy: Policy, values: Mapping[str, Any]) -> Policy:
    """Build a context into a policy's first biases, so that it costs nothing at each step."""
    if not policy.needs:
        return policy
    network = policy.network.with_last_inputs(policy.spaces.told.encode(values))
    return replace(policy, network=network, context=policy.spaces.told.read(values))


def save_policy(policy: Policy, path: Path, private: bool = False) -> None:
    """Store a policy atomically. Only the owner can read a `private` one, or one with a context."""
    arrays = {f"observation/{name}": array for name, array in policy.normalise._asdict().items()}
    arrays["actor/log_std"] = policy.log_std
    for index, (weights, biases) in enumerate(policy.layers):
        arrays |= {f"actor/{index}/weights": weights, f"actor/{index}/biases": biases}
    spaces = policy.spaces if policy.needs else replace(policy.spaces, context=[])
    facts = {"spaces": spaces.to_json(), "layers": len(policy.layers)}
    facts |= {"given": policy.context} if policy.context else {}
    facts |= {"wrappers": policy.wrappers} if policy.wrappers else {}
    facts["activation"] = policy.network.activation
    save_arrays(path, arrays, "policy", FORMAT_VERSION, facts, private or bool(policy.context))


def policy_file_in(folder: Path, last: bool = False) -> Path:
    """Return the file of a folder's best policy, or of its last one."""
    if (folder / SHARED_FILE).is_file() and not (folder / POLICY_FILE).exists():
        raise BadInput(
            f"Each client of {folder} has a policy of its own. Choose one with --client NAME, or "
            f"in Python with client=. For a client that never trained, take {folder / SHARED_FILE}."
        )
    has_other_last = last and (folder / LAST_FILE).is_file()
    return folder / (LAST_FILE if has_other_last else POLICY_FILE)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Load a run's folder or a policy file. It holds numbers and JSON; nothing in it is run."""
    path = Path(path)
    if path.is_dir():
        path = policy_file_in(path)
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
            facts.get("given", {}),
            facts.get("wrappers", []),
        )
        sizes = policy.normalise.mean.size, policy.network(np.zeros(policy.spaces.input_size)).size
        if sizes != (policy.spaces.observation_size, policy.spaces.actions.outputs):
            raise ValueError("its network does not fit its spaces")
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    return policy
