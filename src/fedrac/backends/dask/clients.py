"""Spread one run's clients over a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fedrac.backends.dask.cluster import open_cluster
from fedrac.backends.dask.crew import Home
from fedrac.backends.dask.luggage import Arrival, Luggage
from fedrac.backends.local import make_host
from fedrac.backends.pool import Crash
from fedrac.config import Config
from fedrac.envs.population import Params
from fedrac.federation.messages import Backend, Failure, Outcome, Task


@contextmanager
def on_cluster(config: Config, clients: Sequence[Params], scheduler: Any) -> Iterator[Backend]:
    """`scheduler` is an address or a Dask client."""
    luggage = Luggage()
    luggage.add_environment(config, clients)
    last_trained: dict[int, Home] = {}

    def run(tasks: Sequence[Task]) -> list[Outcome]:
        homes = {
            job: last_trained[task.client]
            for job, task in enumerate(tasks)
            if task.pinned and task.client in last_trained
        }
        outcomes = []
        for job, home, result in cluster.run(tasks, homes):
            if tasks[job].kind == "train":
                last_trained[tasks[job].client] = home
            outcomes.append(_outcome(tasks[job], home, result))
        return outcomes

    with open_cluster(scheduler, luggage, partial(_host, config, clients)) as cluster:
        yield run


def _host(config: Config, clients: Sequence[Params], arrival: Arrival) -> Callable[[Task], Outcome]:
    return make_host(arrival.config(config), list(map(arrival.params, clients)))


def _outcome(task: Task, home: Home, result: Outcome | Crash) -> Outcome:
    if isinstance(result, Crash):
        result = Failure(task.client, result.cause, result.traceback)
    if isinstance(result, Failure):
        where = f"This happened on the Dask worker at {home.worker}."
        return replace(result, detail=f"{result.detail}\n{where}".lstrip())
    return result
