"""Read a Minari dataset from its folder."""

from pathlib import Path

import minari
import numpy as np
from gymnasium.spaces import flatdim
from minari.dataset.minari_storage import MinariStorage

from fedrac.config.logs import Logs
from fedrac.core.spaces import Spaces
from fedrac.core.spaces.observations import column_names, flatten
from fedrac.logs.rows import BadLog, Rows, check_size


def read_rows(path: Path, spaces: Spaces) -> Rows:
    """Return the dataset as rows. Each episode ends with one that has only an observation."""
    dataset = _opened(path / "data" if (path / "data").is_dir() else path)
    shape = tuple(spaces.action["shape"])
    sizes = flatdim(dataset.observation_space), dataset.action_space.shape
    if sizes != (spaces.observation_size, shape):
        raise BadLog(
            f"its spaces are {dataset.observation_space} → {dataset.action_space}, and the "
            f"environment's are {spaces}."
        )
    names = Logs(
        observation=column_names(spaces.observation),
        action=[f"action{list(place) or ''}" for place in np.ndindex(*shape)],
        reward="reward",
        terminated="terminated",
        episode="episode",
    )
    count = dataset.total_steps + dataset.total_episodes
    check_size(count, len(names.columns))
    columns = np.full((len(names.columns), count), np.nan)
    first = 0
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        seen = flatten(spaces.observation, episode.observations, np.float64)
        done = [np.reshape(episode.actions, (steps, -1)), episode.rewards, episode.terminations]
        rows = columns[:, first : first + steps + 1].T
        rows[:, : spaces.observation_size] = seen
        rows[:-1, spaces.observation_size : -1] = np.column_stack(done)
        rows[:, -1] = number
        first += steps + 1
    cells = dict(zip(names.numeric_columns, columns[:-1], strict=True))
    return Rows(names, cells, np.arange(1, count + 1), columns[-1])


def _opened(folder: Path) -> minari.MinariDataset:
    if not (folder / "metadata.json").is_file():
        raise BadLog(
            "it is a folder, but no Minari dataset. For a file of each client, use {name}."
        )
    # Without them, Minari would run the environment's code that the dataset names.
    if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
        raise BadLog("its metadata does not describe its spaces. Save it with a newer Minari.")
    return minari.MinariDataset(folder)
