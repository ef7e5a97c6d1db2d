"""Spread one run's clients over a cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from fedrac.backends.dask.bundle import Bundle, Unpacked
from fedrac.backends.dask.children import Home
from fedrac.backends.dask.cluster import open_cluster
from fedrac.backends.local import make_host
from fedrac.backends.registrations import with_users_ids
from fedrac.backends.routing import routed
from fedrac.config import Config
from fedrac.federation.messages import Backend, Failure, Outcome, Task
from fedrac.population.params import Params


@contextmanager
def on_cluster(config: Config, clients: Sequence[Params], scheduler: Any) -> Iterator[Backend]:
    """`scheduler` is an address or a Dask client."""
    bundle = Bundle()
    bundle.add_environment(config, clients)
    build = with_users_ids(partial(_host, config, clients), [config])
    with open_cluster(scheduler, bundle, build) as cluster:
        yield routed(cluster.run, _located)


def _host(
    config: Config, clients: Sequence[Params], unpacked: Unpacked
) -> Callable[[Task], Outcome]:
    return make_host(unpacked.config(config), list(map(unpacked.params, clients)))


def _located(failure: Failure, home: Home) -> Failure:
    where = f"This happened on the Dask worker at {home.worker}."
    return replace(failure, detail=f"{failure.detail}\n{where}".lstrip())
