"""Run clients on this machine."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from fedrac.backends.pool import Pool, count_workers
from fedrac.backends.routing import routed
from fedrac.config import Config
from fedrac.envs.population import Params
from fedrac.federation.messages import Backend

if TYPE_CHECKING:
    from fedrac.federation.host import Host


@contextmanager
def processes(
    config: Config, clients: Sequence[Params], workers: int | None = None
) -> Iterator[Backend]:
    """Even one worker is a process of its own, so that no environment can take the run down."""
    size = count_workers(workers, config.federation.clients_per_round or len(clients))
    with Pool(size, partial(make_host, config, clients, _users_registrations(config))) as pool:
        yield routed(pool.run)


@contextmanager
def inline(config: Config, clients: Sequence[Params]) -> Iterator[Backend]:
    """In this very process: for a worker that is given a whole run. A hang ends the process."""
    with closing(make_host(config, clients)) as host:
        yield lambda tasks: list(map(host, tasks))


def make_host(
    config: Config, clients: Sequence[Params], registrations: Sequence[Any] = ()
) -> "Host":
    import gymnasium

    from fedrac.federation.host import Host  # imports JAX, which the coordinator never needs

    gymnasium.registry.update({spec.id: spec for spec in registrations})
    return Host(config, clients)


def _users_registrations(config: Config) -> list[Any]:
    """Ids that the user's program gave to `gymnasium.register`, which a fresh process lacks.

    A callable may make any of them.
    """
    env, registry = config.population.env, getattr(sys.modules.get("gymnasium"), "registry", {})
    wanted = (spec for name, spec in registry.items() if callable(env) or name == env)
    return [spec for spec in wanted if not str(spec.entry_point).startswith("gymnasium.")]
