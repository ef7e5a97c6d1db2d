"""steps.json: every step that each client's environment has taken for a run."""

from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel, NonNegativeInt

from fedrac.config import Config
from fedrac.core.documents import checked, read_json, write_json
from fedrac.federation.server.dispatch import PURPOSES
from fedrac.store.folder import RunFolder

FORMAT_VERSION = 1
UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}

Steps = dict[int, Sequence[int]]  # by client, for each of PURPOSES


class _Stored(BaseModel):
    purposes: list[str]
    clients: dict[int, tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]]


class StepCounts:
    """Adds the steps of this process, which go on growing in `new`, to those in the folder."""

    def __init__(self, folder: RunFolder, new: Mapping[int, Sequence[int]]) -> None:
        self._folder = folder
        self._new = new
        self._earlier = read_steps(folder)

    def save(self) -> None:
        clients = dict(self._earlier)
        for client, steps in self._new.items():
            earlier = clients.get(client, [0] * len(PURPOSES))
            clients[client] = [one + other for one, other in zip(earlier, steps, strict=True)]
        content = {"purposes": PURPOSES, "clients": dict(sorted(clients.items()))}
        write_json(self._folder.steps, content, FORMAT_VERSION, self._folder.is_private)


def read_steps(folder: RunFolder) -> Steps:
    """Return each client's steps. A run of an earlier version has counted none."""
    if not folder.steps.is_file():
        return {}
    return dict(checked(folder.steps, read_json(folder.steps, FORMAT_VERSION), _Stored).clients)


def steps_in_words(config: Config, steps: Iterable[Sequence[float]]) -> str:
    """Say how many steps a client takes. It is empty if none is known to take any.

    Args:
        config: May say how long a step is.
        steps: Each client's: at the start, in training and in evaluations.
    """
    if config.privacy.secure_aggregation:  # which hides them
        return ""
    each = list(steps)
    busiest = max(each, key=sum, default=[])
    if not (most := round(sum(busiest))):
        return ""
    start, training, evaluation = busiest
    seconds = config.population.step_seconds
    time = f", or {_span(most * seconds)}," if seconds else ""
    words = (
        f"{most:,}{time} for the busiest client: {start:,.0f} at the start, {training:,.0f} in "
        f"training and {evaluation:,.0f} in evaluations."
    )
    mean = round(sum(map(sum, each)) / len(each))
    return words if mean == most else f"{words} The mean is {mean:,}."


def _span(seconds: float) -> str:
    unit = next((unit for unit, size in UNITS.items() if seconds >= size), "seconds")
    return f"{seconds / UNITS[unit]:,.1f} {unit}"
