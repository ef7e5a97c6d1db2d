"""Run clients on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrac.backends.pool import Pool, count_workers, routed
from fedrac.backends.registrations import with_users_ids
from fedrac.config import Config
from fedrac.federation.tasks import Backend
from fedrac.population.clients import Params
from fedrac.store.site import holding, outwait_last_worker, show_steps

if TYPE_CHECKING:
    from fedrac.federation.client.host import Host


@contextmanager
def processes(
    config: Config, clients: Sequence[Params], workers: int | None = None
) -> Iterator[Backend]:
    """Yield a backend of worker processes.

    Even one worker is a process of its own, so that no environment can take the run down.
    """
    useful = config.federation.clients_per_round or len(clients)
    size = count_workers(workers, useful)
    build = partial(make_host, config, clients)
    with pool_for(config, size, build, most=0 if workers else useful) as pool:
        yield routed(pool.run)


@contextmanager
def pool_for(
    config: Config, size: int, build: Callable[[], Callable[[Any], Any]], most: int = 0
) -> Iterator[Pool]:
    """Yield a pool for these settings. A site's has one worker, which closes what it opened."""
    build = with_users_ids(build, [config])
    if config.site.folder:
        folder = Path(config.site.folder)
        build = partial(_in_turn, folder, build)
        with holding(folder), Pool(1, build, config.population.timeout) as pool:
            yield pool
    else:
        with Pool(size, build, most=most) as pool:
            yield pool


def _in_turn(folder: Path, build: Callable[[], Callable[[Any], Any]]) -> Callable[[Any], Any]:
    outwait_last_worker(folder)
    show_steps(folder)
    return build()


@contextmanager
def inline(config: Config, clients: Sequence[Params]) -> Iterator[Backend]:
    """Yield a backend that runs tasks in this process, for a worker that has a whole run."""
    with closing(make_host(config, clients)) as host:
        yield lambda tasks: list(map(host, tasks))


def make_host(config: Config, clients: Sequence[Params]) -> "Host":
    """Return what runs these clients' tasks in this process."""
    from fedrac.backends.host import host_for  # imports JAX, which the coordinator never needs

    return host_for(config, clients)
