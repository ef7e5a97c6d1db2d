"""A trained policy. Running one needs only NumPy."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from fedrac.core.errors import BadInput
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.actions import (
    BoxActions,
    ChoiceActions,
    action_encoder,
    flat_mask,
    leaves_no_option,
    masked,
)
from fedrac.core.spaces.images import pixels_of
from fedrac.core.spaces.observations import flatten
from fedrac.models.built_in import with_last_inputs
from fedrac.models.networks import HAS_MEMORY, BoundNetwork, Layers, Normaliser, WithPixels

UNMASKED = (
    "This policy was trained with action masks, so it never learned to avoid illegal actions. "
    'Call act(observation, mask=info["action_mask"]).'
)
UNBOUND = (
    "This policy only corrects your controller's action. "
    "Call act(observation, controller_action=controller.act(observation))."
)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Turns raw observations into valid actions. Get one from `fedrac.load_policy`."""

    spaces: Spaces
    normalise: Normaliser
    network: BoundNetwork
    context: dict[str, Any] = field(default_factory=dict)  # the values that are built in
    wrappers: list[dict[str, Any]] = field(default_factory=list)  # as text: deployment applies them
    bound: float | None = None  # on an action's distance from the controller's, in half ranges
    guard: str = ""  # the name of the one that it was trained under: deployment applies it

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
        self,
        observation: Any,
        rng: np.random.Generator | None = None,
        *,
        mask: Any = None,
        controller_action: Any = None,
    ) -> Any:
        """Return the mean or likeliest action for an observation, or for each of a batch.

        Args:
            observation: As the environment gives it.
            rng: With one, actions are sampled as they are in training.
            mask: The legal actions, as info["action_mask"] or action_masks() gives them. For a
                batch it has a row for each observation, or is one for all.
            controller_action: Your controller's for this observation, if the policy is bound to it.
        """
        if self.network.architecture.has_memory:
            raise BadInput(HAS_MEMORY)
        return self.start().act(observation, rng, mask=mask, controller_action=controller_action)

    def start(self) -> "EpisodeActor":
        """Return an actor for one episode. It holds the network's memory, if there is any."""
        return EpisodeActor(self)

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

    def __repr__(self) -> str:
        return f"Policy({self.spaces})"


class PlainActor:
    """Takes any network through consecutive steps on NumPy, and holds its state between them.

    Attributes:
        state: [copies, size], or None before the first step.
    """

    def __init__(self, policy: Policy, state: np.ndarray | None = None) -> None:
        self.state: Any = state
        self._network = policy.network
        self._normalise = policy.normalise
        self._actions = policy.spaces.actions

    def step(self, readings: np.ndarray, resets: Any, pixels: Any = None) -> np.ndarray:
        """Return the network's outputs, without noise.

        Args:
            readings: One flat, raw observation, or a row for each copy of an environment.
            resets: Whether an episode begins with each observation.
            pixels: The bytes of any images, in as many rows.
        """
        numbers = np.atleast_2d(self._normalise(readings))
        inputs = numbers if pixels is None else WithPixels(numbers, np.atleast_2d(pixels))
        if self.state is None:
            self.state = self._network.architecture.initial_state(len(numbers))
        outputs, self.state = self._network.apply(self.state, inputs, np.atleast_1d(resets))
        return np.asarray(outputs if readings.ndim == 2 else outputs[0], np.float32)

    def took(self, scores: np.ndarray) -> None:
        """Tell the network the step's action: its outputs, with any noise and mask."""
        architecture = self._network.architecture
        if architecture.has_memory:
            raw_actions = self._actions.raw_actions(np.atleast_2d(scores))
            self.state = architecture.after_action(self.state, self._encode(raw_actions))

    @cached_property
    def _encode(self) -> Callable[[Any], Any]:
        return action_encoder(self._actions)


class EpisodeActor:
    """Acts with a policy through one episode, or through a batch of them side by side."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._state: np.ndarray | None = None

    def act(
        self,
        observation: Any,
        rng: np.random.Generator | None = None,
        *,
        mask: Any = None,
        controller_action: Any = None,
    ) -> Any:
        """Return the action for the episode's next observation. The arguments are as in `act`.

        An observation or a mask that is refused leaves the memory as it was.
        """
        policy = self.policy
        actions = policy.spaces.actions
        if policy.needs:
            raise BadInput(
                f"This policy needs its context before it acts: {', '.join(policy.needs)}. "
                "Act with the policy that policy.given(name=value) returns."
            )
        readings, pixels = self._read(observation)
        controllers = self._controllers(controller_action, readings.shape[:-1])
        if policy.spaces.correction:
            readings = np.concatenate([readings, controllers], -1, dtype=readings.dtype)
        copies = len(np.atleast_2d(readings))
        if self._state is not None and self._state.size and len(self._state) != copies:
            raise BadInput(f"This actor remembers {len(self._state)} episodes, and not {copies}.")
        actor = PlainActor(policy, self._state)
        scores = actor.step(readings, np.full(copies, self._state is None), pixels)
        scores = masked(scores, self._legal(mask, scores.shape))
        if rng is not None:
            scores = scores + policy.noise(rng, copies).reshape(scores.shape)
        actor.took(scores)
        self._state = actor.state
        action = actions.decode(scores)
        return self._bounded(action, controllers) if policy.bound else action

    def _controllers(self, given: Any, batch: tuple[int, ...]) -> np.ndarray:
        """Return the controller's flat action, within the action's bounds, for each of a batch."""
        if not self.policy.bound:
            if given is not None:
                raise BadInput("This policy acts by itself, so it takes no controller_action.")
            return np.zeros((*batch, 0))
        if given is None:
            raise BadInput(UNBOUND)
        actions = cast(BoxActions, self.policy.spaces.env_actions)
        try:
            flat = np.asarray(given, np.float64).reshape(*batch, actions.outputs)
        except (TypeError, ValueError):
            raise BadInput(
                f"controller_action should have the shape {batch + actions.shape}, "
                f"and is {given!r:.100}."
            ) from None
        if not np.isfinite(flat).all():
            raise BadInput("controller_action holds NaN or infinity.")
        return flat.clip(actions.low, actions.high).astype(actions.dtype)

    def _bounded(self, action: np.ndarray, controllers: np.ndarray) -> np.ndarray:
        """Return the environment's action, for the network's own or for its correction."""
        policy = self.policy
        assert policy.bound
        actions = cast(BoxActions, policy.spaces.env_actions)
        flat = action.reshape(controllers.shape)
        if limit := policy.spaces.correction:
            flat = actions.corrected(controllers, limit * flat)
        return actions.kept_near(controllers, flat, policy.bound)

    def _read(self, observation: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return an observation's flat readings, and the pixels of any images."""
        policy = self.policy
        spaces = policy.spaces.uncorrected
        try:
            readings = flatten(spaces.observation, observation, policy.normalise.mean.dtype)
            pixels = pixels_of(spaces.images, observation) if spaces.images else None
            if pixels is not None:
                readings = readings.reshape(*pixels.shape[:-1], spaces.observation_size)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            names = ", ".join(wrapper["name"] for wrapper in policy.wrappers)
            hint = names and f" It was trained with wrappers, which you must apply too: {names}."
            raise BadInput(f"The observation does not fit the policy: {error!r}{hint}") from error
        if not np.isfinite(readings).all():
            raise BadInput("The observation holds NaN or infinity.")
        return readings, pixels

    def _legal(self, mask: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        spaces = self.policy.spaces
        if mask is None:
            if spaces.masked:
                raise BadInput(UNMASKED)
            return None
        if not isinstance(actions := spaces.actions, ChoiceActions):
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


def with_context(policy: Policy, values: Mapping[str, Any]) -> Policy:
    """Build a context into a policy's first biases, so that it costs nothing at each step."""
    if not policy.needs:
        return policy
    network = with_last_inputs(policy.network, policy.spaces.told.encode(values))
    return replace(policy, network=network, context=policy.spaces.told.read(values))
