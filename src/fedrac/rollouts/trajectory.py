"""What environments hand to learners. Only the simulated `pooled` reference sends it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from fedrac.mdp import MDP

LEGAL_ACTIONS = "legal_actions"  # the metric that only a rollout with masks has
LONGEST_EPISODE = 10_000  # steps that are noted, or that are taken to finish one: see ongoing.py
RESERVED = (
    *("return", "worst", "seconds", "left_out", "cut", "id", "params", "clients"),
    *("tallies", "limits", "broken_limits", "decision", "breaking_clients", "deploying_clients"),
)


class BadStep(Exception):
    """The environment returned something that cannot be learned from."""


class Misfit(BadStep):
    """The environment has another interface than Gymnasium's, which no retry can mend."""

    def __str__(self) -> str:
        return f"it does not follow Gymnasium's interface: {super().__str__()}"


class Trajectory(NamedTuple):
    """Consecutive steps. They hold no values, since the update order chooses the critic."""

    observations: np.ndarray  # [steps, size]
    raw_actions: np.ndarray  # [steps, dimensions or choices]: the policy's samples, not yet clipped
    rewards: np.ndarray
    next_observations: np.ndarray  # the true ones, also where an episode ended
    terminated: np.ndarray
    truncated: np.ndarray  # by a time limit, or by the rollout's end

    @property
    def ends(self) -> np.ndarray:
        return (self.terminated | self.truncated).nonzero()[0]

    @property
    def resets(self) -> np.ndarray:
        """Return whether a network's memory begins afresh at each step: first, and after ends."""
        return np.append(True, (self.terminated | self.truncated)[:-1])

    @classmethod
    def joined(cls, stretches: Iterable["Trajectory"]) -> "Trajectory":
        return cls(*map(np.concatenate, zip(*stretches, strict=True)))


class Episode(NamedTuple):
    """How one episode went."""

    total: float  # the raw, undiscounted return
    tally: dict[str, float]  # the environment's own counts, from its last info["tally"]
    length: int | None = None  # None where the return is worked out, and not played
    terminated: bool = False  # it ended by its own rules, before any time limit


class Rollout(NamedTuple):
    """A client's steps in one round, with all else that a learner needs to know of them."""

    steps: Trajectory
    episodes: list[Episode]  # only those that ended within the steps
    mdp: MDP | None = None  # a tabular problem's own dynamics
    context: np.ndarray | None = None  # [steps, inputs]: each step's client's, as networks take it
    masks: np.ndarray | None = None  # [steps, options]: which were legal, if the environment says
    twins: np.ndarray | None = None  # for each step, the one that had the same luck
    breaks: Sequence[int] = ()  # steps after which another copy's follow
    warnings: tuple[str, ...] = ()
    imposed: np.ndarray | None = None  # whether a disturbance or a guard chose each step's action
    costs: np.ndarray | None = None  # [steps, limits]. NaN where the next known one includes it
    taken: np.ndarray | None = None  # the raw actions that the environment got, if they were others
    resumed: Mapping[int, np.ndarray] = {}  # the actor's state, where it took an episode up again
    pixels: np.ndarray | None = None  # [steps, bytes] of any images
    last_pixels: Mapping[int, np.ndarray] = {}  # those after each step at which a stretch ends

    @classmethod
    def joined(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        episodes = [episode for rollout in rollouts for episode in rollout.episodes]
        steps = Trajectory.joined(rollout.steps for rollout in rollouts)
        context = _joined([each.context for each in rollouts])
        firsts = np.cumsum([0, *(len(each.steps.rewards) for each in rollouts)])
        twins = [
            None if each.twins is None else first + each.twins
            for first, each in zip(firsts, rollouts, strict=False)
        ]
        masks = _joined_masks(rollouts)
        joined = cls(steps, episodes, rollouts[0].mdp, context, masks, _joined(twins))
        return joined._replace(
            breaks=firsts[1:-1] - 1,
            warnings=rollouts[0].warnings,
            imposed=_joined([each.imposed for each in rollouts]),
            costs=_joined([each.costs for each in rollouts]),
            taken=np.concatenate([each.actions_taken for each in rollouts]),
            resumed=_renumbered([each.resumed for each in rollouts], firsts),
            pixels=_joined([each.pixels for each in rollouts]),
            last_pixels=_renumbered([each.last_pixels for each in rollouts], firsts),
        )

    @property
    def actions_taken(self) -> np.ndarray:
        """Return the raw actions that the environment got, with any disturbance."""
        return self.steps.raw_actions if self.taken is None else self.taken

    def scored_as(self, raw_actions: np.ndarray) -> "Rollout":
        """Return the rollout in which a learner takes these for the policy's own draws."""
        steps = self.steps._replace(raw_actions=raw_actions)
        return self._replace(steps=steps, taken=self.actions_taken)

    def with_imposed(self, imposed: np.ndarray) -> "Rollout":
        """Return the rollout in which the policy had no say in these steps either."""
        return self._replace(imposed=imposed if self.imposed is None else imposed | self.imposed)

    def as_bytes(self) -> list[bytes]:
        """Return all that was seen, done and earned, so that two rollouts can be compared."""
        pixels = [] if self.pixels is None else [self.pixels, *self.last_pixels.values()]
        return [part.tobytes() for part in (*self.steps, *pixels)]

    def with_warning(self, warning: str) -> "Rollout":
        return self._replace(warnings=(*self.warnings, warning))

    @property
    def metrics(self) -> dict[str, float]:
        legal = {} if self.masks is None else {LEGAL_ACTIONS: float(self.masks.mean())}
        return episode_metrics(self.episodes) | legal

    def inputs(self, normalised: np.ndarray) -> np.ndarray:
        """Return what the networks take for each step: its observation, and then any context."""
        return normalised if self.context is None else np.hstack([normalised, self.context])


def _joined(parts: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if present else None


def _renumbered(
    parts: Sequence[Mapping[int, np.ndarray]], firsts: np.ndarray
) -> dict[int, np.ndarray]:
    """Join arrays that are known by their steps, in rollouts that begin at the steps `firsts`."""
    pairs = zip(firsts.tolist(), parts, strict=False)
    return {first + step: array for first, part in pairs for step, array in part.items()}


def _joined_masks(rollouts: Sequence[Rollout]) -> np.ndarray | None:
    """Join the rollouts' masks. One that has none allows everything."""
    widths = [each.masks.shape[1] for each in rollouts if each.masks is not None]
    if not widths:
        return None
    free = (np.ones((len(each.steps.rewards), widths[0]), bool) for each in rollouts)
    pairs = zip(rollouts, free, strict=True)
    return np.concatenate([ones if each.masks is None else each.masks for each, ones in pairs])


class Scorekeeper:
    """Finds the episodes in one environment's steps, which may come in several stretches."""

    def __init__(self) -> None:
        self._total = 0.0
        self._age = 0

    def episodes(self, steps: Trajectory, tallies: Iterable[dict[str, float]]) -> list[Episode]:
        """Return the episodes that end in `steps`. `tallies` has one for each end."""
        episodes = []
        first = 0
        for end, tally in zip(steps.ends.tolist(), tallies, strict=True):
            self._add(steps.rewards[first : end + 1])
            episodes.append(Episode(self._total, tally, self._age, bool(steps.terminated[end])))
            first = end + 1
            self._total = 0.0
            self._age = 0
        self._add(steps.rewards[first:])
        return episodes

    def _add(self, rewards: np.ndarray) -> None:
        self._total += float(rewards.sum(dtype=np.float64))
        self._age += len(rewards)


def tally_of(info: Any) -> dict[str, float]:
    """Return the finite numbers in info["tally"], but for names that fedrac's own scores have."""
    counts = info.get("tally") if isinstance(info, dict) else None
    return {
        str(name): float(count)
        for name, count in (counts.items() if isinstance(counts, dict) else ())
        if _is_number(count) and math.isfinite(count) and name not in RESERVED
    }


def sent_tallies(limited: Sequence[str]) -> list[str]:
    """Return the metrics of the only tallies that leave a site: the `limited` ones, and cuts."""
    return [f"tally/{name}" for name in ("cut", *limited)]


def _is_number(count: Any) -> bool:
    """Return whether `count` is one number. In JAX that is an array without axes."""
    has_no_axes = getattr(count, "shape", None) == () and hasattr(count, "__array__")
    return isinstance(count, Real) or (has_no_axes and np.asarray(count).dtype.kind in "biuf")


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the number of episodes, and the means of their returns, lengths and tallies."""
    metrics = {"episodes": float(len(episodes))}
    if episodes:
        metrics["return"] = fmean(episode.total for episode in episodes)
    if lengths := [episode.length for episode in episodes if episode.length]:
        metrics["episode_length"] = fmean(lengths)
        metrics["early_terminations"] = fmean(episode.terminated for episode in episodes)
    for name in sorted({name for episode in episodes for name in episode.tally}):
        metrics[f"tally/{name}"] = fmean(episode.tally.get(name, 0) for episode in episodes)
    return metrics


def side_by_side(noises: Sequence[np.ndarray]) -> np.ndarray:
    """Return the noises as [steps, copies, outputs], with zeros for a copy's missing step."""
    rows = np.zeros((len(noises[0]), len(noises), noises[0].shape[1]), np.float32)
    for copy, noise in enumerate(noises):
        rows[: len(noise), copy] = noise
    return rows


def resumed_with(state: Any) -> dict[int, np.ndarray]:
    """Return a Rollout's `resumed`, for an actor that had this `state` at the first step."""
    return {0: np.ravel(state)} if state is not None and state.size else {}
