"""A trained policy. Running one needs only NumPy."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import ChoiceActions, flat_mask, leaves_no_option, masked
from fedrac.core.spaces.observations import flatten
from fedrac.models.networks import BoundNetwork, Layers, Normaliser
from fedrac.models.perceptron import with_last_inputs

UNMASKED = (
    "This policy was trained with action masks, so it never learned to avoid illegal actions. "
    'Call act(observation, mask=info["action_mask"]).'
)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Turns raw observations into valid actions. Get one from `fedrac.load_policy`."""

    spaces: Spaces
    normalise: Normaliser
    network: BoundNetwork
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
        """Return a perceptron's weights and biases, layer by layer."""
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
        return self.act_through(self.network, observation, rng, mask)

    def start(self) -> "EpisodeActor":
        """Return an actor for one episode. It holds the network's memory, if there is any."""
        return EpisodeActor(self)

    def act_through(
        self,
        network: Callable[[np.ndarray], np.ndarray],
        observation: Any,
        rng: np.random.Generator | None,
        mask: Any,
    ) -> Any:
        """Act as `act` does, with the outputs that `network` gives for normalised observations."""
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
        scores = network(self.normalise(flat))
        scores = masked(scores, self._legal(mask, scores.shape))
        if rng is not None:
            steps = scores.size // self.spaces.actions.outputs
            scores = scores + self.noise(rng, steps).reshape(scores.shape)
        return self.spaces.actions.decode(scores)

    def noise(self, rng: np.random.Generator, steps: int, correlation: float = 0.0) -> np.ndarray:
        """Return what to add to the network's outputs, step by step, to sample from the policy."""
        noise = self.spaces.actions.noise(rng, steps, correlation)
        noise[:, : self.log_std.size] *= np.exp(self.log_std)
        return noise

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
            raise BadInput(
                "This policy's actions are continuous or have parts, so it takes no mask."
            )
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


class EpisodeActor:
    """Acts with a policy through one episode, or through a batch of them side by side."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._state: np.ndarray | None = None

    def act(
        self, observation: Any, rng: np.random.Generator | None = None, *, mask: Any = None
    ) -> Any:
        """Return the action for the episode's next observation. The arguments are as in `act`."""
        return self.policy.act_through(self._outputs, observation, rng, mask)

    def _outputs(self, inputs: np.ndarray) -> np.ndarray:
        network = self.policy.network
        rows = np.atleast_2d(inputs)
        resets = np.full(len(rows), self._state is None)
        if self._state is None:
            self._state = network.architecture.initial_state(len(rows))
        outputs, self._state = network.apply(self._state, rows, resets)
        return np.asarray(outputs if inputs.ndim == 2 else outputs[0])


def with_context(policy: Policy, values: Mapping[str, Any]) -> Policy:
    """Build a context into a policy's first biases, so that it costs nothing at each step."""
    if not policy.needs:
        return policy
    network = with_last_inputs(policy.network, policy.spaces.told.encode(values))
    return replace(policy, network=network, context=policy.spaces.told.read(values))
