"""The tasks that are still running, as facts and arrays in a checkpoint."""

from typing import Any

from fedrac.core.arrays import Arrays, prefixed, under
from fedrac.core.moments import Statistics
from fedrac.core.spaces import Spaces
from fedrac.federation.state import Lateness
from fedrac.federation.tasks import Train
from fedrac.learners.protocol import Steering

PLAIN_FIELDS = (
    *("round", "client", "pinned", "state_version"),
    *("settings", "hyperparameters", "keep_alive"),
)


def stored_lateness(lateness: Lateness) -> tuple[dict[str, Any], Arrays]:
    """Return `lateness` as JSON and as arrays."""
    tasks = []
    arrays: Arrays = {}
    for client, task in lateness.tasks.items():
        facts = {name: getattr(task, name) for name in PLAIN_FIELDS}
        proximal = {name: mu and float(mu) for name, (mu, _) in task.steering.items()}
        tasks.append(facts | {"proximal": proximal})
        arrays |= prefixed(str(client), _arrays_of(task))
    due = list(lateness.due.items())
    return {
        "tasks": tasks,
        "slow": sorted(lateness.slow),
        "time": lateness.time,
        "due": due,
    }, arrays


def lateness_from(facts: dict[str, Any] | None, arrays: Arrays, spaces: Spaces) -> Lateness:
    """Return what `stored_lateness` was given. Without `facts`, nobody is late."""
    if not facts:
        return Lateness()
    tasks = {
        own["client"]: _task_from(own, under(str(own["client"]), arrays), spaces)
        for own in facts["tasks"]
    }
    return Lateness(tasks, frozenset(facts["slow"]), facts["time"], dict(facts["due"]))


def _arrays_of(task: Train) -> Arrays:
    corrections = {
        name: steering.correction
        for name, steering in task.steering.items()
        if steering.correction is not None
    }
    return (
        prefixed("weights", task.weights)
        | prefixed("statistics", task.statistics.to_arrays())
        | prefixed("corrections", corrections)
        | prefixed("from_strategy", task.from_strategy)
    )


def _task_from(facts: dict[str, Any], arrays: Arrays, spaces: Spaces) -> Train:
    corrections = under("corrections", arrays)
    return Train(
        spaces=spaces,
        weights=under("weights", arrays),
        statistics=Statistics.from_arrays(under("statistics", arrays)),
        steering={n: Steering(mu, corrections.get(n)) for n, mu in facts["proximal"].items()},
        from_strategy=under("from_strategy", arrays),
        **{name: facts[name] for name in PLAIN_FIELDS},
    )
