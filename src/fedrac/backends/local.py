"""Run clients on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from fedrac.backends.pool import Pool, count_workers
from fedrac.backends.registrations import with_users_ids
from fedrac.backends.routing import routed
from fedrac.config import Config
from fedrac.federation.messages import Backend
from fedrac.population.params import Params

if TYPE_CHECKING:
    from fedrac.federation.client.host import Host


@contextmanager
def processes(
    config: Config, clients: Sequence[Params], workers: int | None = None
) -> Iterator[Backend]:
    """Even one worker is a process of its own, so that no environment can take the run down."""
    size = count_workers(workers, config.federation.clients_per_round or len(clients))
    with Pool(size, with_users_ids(partial(make_host, config, clients), [config])) as pool:
        yield routed(pool.run)


@contextmanager
def inline(config: Config, clients: Sequence[Params]) -> Iterator[Backend]:
    """In this very process: for a worker that is given a whole run. A hang ends the process."""
    with closing(make_host(config, clients)) as host:
        yield lambda tasks: list(map(host, tasks))


def make_host(config: Config, clients: Sequence[Params]) -> "Host":
    from fedrac.federation.client.host import Host  # imports JAX, which the coordinator never needs

    return Host(config, clients)
