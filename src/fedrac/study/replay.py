"""Notice that an environment has changed since a run was made, by replaying an episode.

A run's key covers its settings and its code. It cannot cover a data file that the code reads.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from fedrac.config import Config
from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.moments import Statistics
from fedrac.core.plugins import is_built_in
from fedrac.core.runtime import prepare_process
from fedrac.learners.registry import learner_for, policy_of
from fedrac.population.clients import Params
from fedrac.runs.resolve import resolve
from fedrac.study.identity import digest
from fedrac.study.plan import Job

FORMAT_VERSION = 1
REPLAYS_FILE = "replays.json"
MAX_CLIENTS = 256  # of a larger population, this many are spread evenly
OBSERVED_STEPS = 64
UNKNOWN_CHANGES = (
    "Earlier runs are reused, but their environment fails or does not repeat a seeded episode, "
    "so a change to its data would go unseen. After such a change, use a new folder."
)

Episodes = list[str | None]  # a hash for each client, or None if it could not be played
Play = Callable[[Sequence[Config]], list[Episodes]]


class Replays(BaseModel):
    """The episodes that each run's environment played when the run was made."""

    episodes: dict[str, Episodes]  # by their digest, as many runs share them
    runs: dict[str, str]  # that digest, by the name of the run's folder

    def of_run(self, run: Path) -> Episodes | None:
        return self.episodes.get(self.runs.get(run.name, ""))


@dataclass
class Comparison:
    """How today's episodes compare with the stored ones. Runs are named by their folders."""

    today: dict[Path, Episodes] = field(default_factory=dict)
    changed: set[Path] = field(default_factory=set)
    unknown: set[Path] = field(default_factory=set)  # their episodes fail, or never repeat


def read_replays(folder: Path) -> Replays:
    """Return the episodes that a study's folder has stored, if any."""
    path = folder / REPLAYS_FILE
    if not path.exists():
        return Replays(episodes={}, runs={})
    return checked(path, read_json(path, FORMAT_VERSION), Replays)


def record_replays(folder: Path, today: dict[Path, Episodes]) -> None:
    """Store the episodes of each run that is new. Call it before those runs begin."""
    replays = read_replays(folder)
    new = [run for run in today if not run.exists() or not any(replays.of_run(run) or [])]
    for run in new:
        key = digest(today[run])
        replays.runs[run.name] = key
        replays.episodes[key] = today[run]
    if new:
        write_json(folder / REPLAYS_FILE, replays.model_dump(), FORMAT_VERSION)


def compare_replays(folder: Path, jobs: Sequence[Job], play: Play) -> Comparison:
    """Find the runs whose environment plays other episodes than it did.

    Args:
        folder: The study's or the search's.
        jobs: The runs to look at. They need not have begun.
        play: Returns `play_episodes` of each of some settings.
    """
    stored = read_replays(folder)
    result = Comparison(_play_once_each([job for job in jobs if _may_read_data(job.config)], play))
    earlier = {run: stored.of_run(run) for run in result.today if run.exists()}
    doubted = [
        job for job in jobs if earlier.get(job.path) not in (None, result.today.get(job.path))
    ]
    for run, again in _play_once_each(doubted, play).items():
        plays = zip(earlier[run] or [], result.today[run], again, strict=False)
        # A client shows a change only if it repeats today's episode.
        if any(old and new and old != new == repeated for old, new, repeated in plays):
            result.changed.add(run)
        else:
            result.unknown.add(run)
    result.unknown |= {run for run in earlier if not any(result.today[run])}
    return result


def play_episodes(config: Config) -> Episodes:
    """Play each client with one seed and one random policy, and hash what happens."""
    prepare_process()
    config, clients = resolve(config)
    count = min(len(clients), MAX_CLIENTS)
    episodes: Episodes = [None] * count
    for place in range(count):
        client = place * len(clients) // count
        with suppress(Exception, SystemExit):  # the runs will say what is wrong
            episodes[place] = _play(config, client, clients[client])
    return episodes


def _play(config: Config, client: int, params: Params) -> str:
    from fedrac.rollouts.controlled import open_shielded  # imports Gymnasium

    with closing(open_shielded(config, client, params)) as simulator:
        spaces = simulator.spaces
        small = Config(ppo={"actor_hidden": [1]})
        actor = np.zeros(learner_for(small, spaces).sizes["actor"], np.float32)
        policy = policy_of(small, spaces, actor, Statistics.empty(spaces.observation_size), 0)
        rng = np.random.default_rng(0)
        episode = simulator.play(policy, 0, config.evaluation.max_steps, rng)
        rollout = simulator.collect(policy, policy.noise(rng, OBSERVED_STEPS), 1)
    steps = rollout.steps
    pixels = () if rollout.pixels is None else rollout.pixels
    parts = [episode.total, episode.length or 0], steps.observations, steps.rewards, pixels
    # Single precision hides most of what two CPUs round differently.
    numbers = b"".join(np.asarray(part, np.float32).tobytes() for part in parts)
    return hashlib.sha256(numbers).hexdigest()[:12]


def _play_once_each(jobs: Sequence[Job], play: Play) -> dict[Path, Episodes]:
    """Return each job's episodes. Those that several jobs share are played once."""
    keys = [_environment_of(job.config) for job in jobs]
    distinct = {key: job.config for key, job in zip(keys, jobs, strict=True)}
    played = dict(zip(distinct, play(list(distinct.values())), strict=True)) if jobs else {}
    return {job.path: played[key] for key, job in zip(keys, jobs, strict=True)}


def _environment_of(config: Config) -> tuple[object, ...]:
    """Return all that decides a run's episodes. Two of a notebook's classes may have one name."""
    population = config.population
    code = id(population.env) if callable(population.env) else None
    return code, repr(population), config.import_path, config.evaluation.max_steps, config.ppo.gamma


def _may_read_data(config: Config) -> bool:
    """Return False for an environment whose files are all in a run's key or its provenance."""
    population = config.population
    if not all(map(is_built_in, [population.env, *population.wrapper_names])):
        return True
    if population.env.startswith("fedrac."):
        return False
    listed = [value for draw in population.vary.values() for value in draw.values or []]
    may_name_a_file = any(isinstance(x, str) for x in [*population.kwargs.values(), *listed])
    return may_name_a_file or bool(population.table)
