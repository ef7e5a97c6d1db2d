"""Step an environment's own vector form: the `vector_entry_point` of its Gymnasium id."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers.vector import DictInfoToList

from fedrac.config import Config
from fedrac.core.spaces.masks import masked
from fedrac.core.spaces.observations import flatten
from fedrac.envs.stock import is_unchanged
from fedrac.models.policy import Policy
from fedrac.population.arguments import environment_arguments
from fedrac.population.factory import find_creator
from fedrac.population.params import Params
from fedrac.rollouts.gym_simulator import GymSimulator
from fedrac.rollouts.lockstep import side_by_side
from fedrac.rollouts.masks import has_action_masks, mask_reader, stacked_masks
from fedrac.rollouts.randomness import seed_global_generators
from fedrac.rollouts.readings import needs_float64
from fedrac.rollouts.simulator import LEAST_SECONDS_TO_MAKE
from fedrac.rollouts.stepper import stepper
from fedrac.rollouts.steps import BadStep, Rollout, Scorekeeper, Steps, tally_of
from fedrac.rollouts.watchdog import watch


def open_native(config: Config, params: Params, one: GymSimulator, width: int) -> "Native | None":
    """None if there is no such form, or if it might do other than copies of `one` would."""
    population, spec, kind = config.population, find_creator(config), type(one.env.unwrapped)
    if not (isinstance(spec, EnvSpec) and spec.vector_entry_point and population.fast_paths):
        return None
    is_wrapped = population.wrappers or spec.additional_wrappers
    needs_each = population.keep_alive or one.seeds_every_reset or has_action_masks(one.env)
    if is_wrapped or needs_each or one.reseed:  # with `reseed`, it draws its own parameters
        return None
    arguments = environment_arguments(config, params)
    with suppress(TypeError, ImportError), watch(max(one.timeout, LEAST_SECONDS_TO_MAKE)):
        if not _is_its_twin(spec, kind, arguments):
            return None
        env = gym.make_vec(spec, width, "vector_entry_point", **arguments)
        if _is_alike(env, one, width):
            return Native(env, one, config.uses_masks)
        env.close()
    return None


def _is_its_twin(spec: EnvSpec, kind: type, arguments: Params) -> bool:
    """Not if it could drop an argument in its **kwargs, or was written for another class."""
    single, vector = map(_loaded, (spec.entry_point, spec.vector_entry_point))
    is_stock = getattr(vector, "__module__", "").startswith("gymnasium.")
    if is_stock and not (single is kind and kind.__module__ == vector.__module__):
        return False
    if kind.__module__.startswith("gymnasium.") and not is_unchanged(kind):
        return False
    limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
    named = {"max_episode_steps", *inspect.signature(single).parameters}
    needed = named & (limit | spec.kwargs | arguments).keys()
    return needed <= inspect.signature(vector).parameters.keys()


def _loaded(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _is_alike(env: gym.vector.VectorEnv, one: GymSimulator, width: int) -> bool:
    """Some prepare their observations, as by stacking frames, where the single form does not."""
    spaces = (getattr(env, f"single_{kind}_space", None) for kind in ("observation", "action"))
    has_its_spaces = tuple(spaces) == (one.env.observation_space, one.env.action_space)
    return has_its_spaces and env.num_envs == width and _autoreset(env) in ("NextStep", "SameStep")


def _autoreset(env: gym.vector.VectorEnv) -> str:
    mode = env.metadata.get("autoreset_mode", "NextStep")
    return str(getattr(mode, "value", mode))


class Native:
    def __init__(self, env: gym.vector.VectorEnv, one: GymSimulator, masks: bool) -> None:
        self.env: Any = DictInfoToList(env)
        self.spaces, self.timeout = one.spaces, one.timeout
        self._resets_at_once = _autoreset(env) == "SameStep"
        actions: Any = self.spaces.actions
        self._read_mask = mask_reader(None, actions) if masks and actions.choices else None

    def collect_each(
        self, policy: Policy, noises: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> list[Rollout]:
        """Each copy's rollout. A copy that resets in a step of its own takes that much longer."""
        outputs, actions = stepper(policy, copies=len(noises)), self.spaces.actions
        precision, noise = policy.normalise.mean.dtype, side_by_side(noises)
        wanted, copies = np.array([len(each) for each in noises]), np.arange(len(noises))
        taken, is_real = np.zeros_like(wanted), np.ones(len(noises), bool)
        rows, endings = [], []
        ended: Any
        seed_global_generators(seeds[0])
        with watch(self.timeout) as still_alive:
            observations, infos = self.env.reset(seed=seeds[0])
            seen = self._flat(observations, len(noises))
            while (taken < wanted).any():
                still_alive()
                masks = self._masks(infos, is_real)
                scores = outputs(seen.astype(precision)) + noise[taken % len(noise), copies]
                scores = masked(scores, masks)
                observations, rewards, *ends, infos = self.env.step(actions.decode(scores))
                now, ends = self._flat(observations, len(noises)), np.array(ends, bool)
                after, ended = self._last_seen(now, infos), ends.any(0)
                rows.append((is_real, seen, scores, np.array(rewards, float), after, *ends, masks))
                endings.append(infos if ended.any() else None)
                seen, taken, is_real = now, taken + is_real, ~ended | self._resets_at_once
        return self._rollouts(rows, endings, wanted, precision)

    def _flat(self, observations: Any, rows: int) -> np.ndarray:
        flat = flatten(self.spaces.observation, observations, np.float64).reshape(rows, -1)
        if not np.isfinite(flat).all():
            raise BadStep("its vector form returned an observation that holds NaN or infinity.")
        return flat

    def _last_seen(self, now: np.ndarray, infos: list[dict[str, Any]]) -> np.ndarray:
        if not self._resets_at_once:
            return now
        pairs = zip(now, infos, strict=True)
        return np.array(
            [self._flat(i["final_obs"], 1)[0] if "final_obs" in i else x for x, i in pairs]
        )

    def _masks(self, infos: list[dict[str, Any]], is_real: np.ndarray) -> np.ndarray | None:
        if not (self._read_mask and any(infos)):
            return None
        pairs = zip(infos, is_real, strict=True)
        return stacked_masks([self._read_mask(info) if real else None for info, real in pairs])

    def _rollouts(self, rows: Any, endings: Any, wanted: Any, precision: Any) -> list[Rollout]:
        *columns, masks = zip(*rows, strict=True)
        is_real, seen, scores, rewards, after, *ends = map(np.array, columns)
        if not np.isfinite(rewards).all():
            raise BadStep("its vector form returned a reward that is not finite.")
        dtype = np.float64 if needs_float64(seen[:, 0]) else precision
        draws, legal, rollouts = self.spaces.actions.draws(scores), stacked_masks(masks), []
        whole = Steps(seen.astype(dtype), draws, rewards, after.astype(dtype), *ends)
        for copy, count in enumerate(wanted):
            own = np.flatnonzero(is_real[:, copy])[:count]
            steps = Steps(*(part[own, copy] for part in whole))
            infos = (endings[t][copy] for t in own[steps.ends])
            tallies = (tally_of(info.get("final_info", info)) for info in infos)
            episodes = Scorekeeper().episodes(steps, tallies)
            rollouts.append(
                Rollout(steps, episodes, masks=None if legal is None else legal[own, copy])
            )
        return rollouts
