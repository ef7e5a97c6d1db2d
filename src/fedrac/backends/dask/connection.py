"""Reach a scheduler, and make sure that its machines would compute what this one does."""

import platform
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any
from urllib.parse import urlsplit

from fedrac.core.errors import BadInput, import_extra

DEFAULT_PORT = 8786
SECONDS_TO_REACH = 5
SECONDS_TO_GREET = 20
MATCHED = ("fedrac", "distributed", "jax", "jaxlib", "llvmlite", "optax", "numpy", "gymnasium")

PACKAGES = {  # by the name that imports each
    "mujoco": "mujoco",
    "sumo": "eclipse-sumo",
    "libsumo": "libsumo",
    "sumolib": "sumolib",
    "traci": "traci",
}
Versions = dict[str, tuple[str, str]]  # for each module, its version and who has that


@contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """Yield a client for an address or a cluster. A client that is given stays open."""
    distributed = import_extra("distributed", "dask")
    if isinstance(scheduler, distributed.Client):
        if scheduler.status != "running":
            raise BadInput(f"The Dask client is {scheduler.status}. Give one that is connected.")
        yield scheduler
        return
    try:
        address = _reachable(getattr(scheduler, "scheduler_address", scheduler))
        client = distributed.Client(address, timeout=SECONDS_TO_GREET, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise BadInput(
            f"No Dask scheduler answers at {scheduler} ({error}). "
            "Give the address that `dask scheduler` printed, as in tcp://HOST:8786."
        ) from None
    with client:
        yield client


def check_scheduler(client: Any) -> None:
    """Refuse a scheduler without this fedrac, which it needs to unpack the tasks."""
    try:
        found = client.run_on_scheduler(version, "fedrac")
    except ImportError as error:
        found = error
    _compare(f"scheduler at {client.scheduler.address}", "fedrac", version("fedrac"), found)


def check_workers(client: Any, workers: Sequence[str]) -> None:
    """Refuse workers with other versions. Only the standard library's functions are sent."""
    questions: dict[str, tuple[Any, ...]] = {"Python": (platform.python_version_tuple,)}
    for name, (ask, *arguments) in (questions | {p: (version, p) for p in MATCHED}).items():
        here = ask(*arguments)
        for worker, there in client.run(
            ask, *arguments, workers=workers, on_error="return"
        ).items():
            if not isinstance(there, OSError):  # that worker has just left
                _compare(f"worker at {worker}", name, here, there)


def _compare(where: str, name: str, here: Any, there: Any) -> None:
    here, there = (".".join(v[:2]) if isinstance(v, tuple | list) else v for v in (here, there))
    if here != there:
        found = f"no {name}" if isinstance(there, Exception) else f"{name} {there}"
        raise BadInput(
            f"The Dask {where} has {found}, and this machine has {name} {here}. "
            "Install the same versions on both."
        )


def _reachable(address: Any) -> str:
    """Dask would try a closed port again and again until its timeout."""
    if not isinstance(address, str):
        raise TypeError("that is neither an address nor a Dask client")
    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    if parts.scheme not in ("tcp", "tls"):
        return address
    if not parts.hostname:
        raise ValueError("it names no host")
    socket.create_connection((parts.hostname, parts.port or DEFAULT_PORT), SECONDS_TO_REACH).close()
    return parts.geturl() if parts.port else f"{parts.geturl()}:{DEFAULT_PORT}"


def installed() -> dict[str, str]:
    """Return the version of each simulator that is installed here."""
    found = {}
    for module, package in PACKAGES.items():
        with suppress(PackageNotFoundError):
            found[module] = version(package)
    return found


def agreed_versions(client: Any, workers: Sequence[str], so_far: Versions) -> Versions:
    """Return each simulator's version on this machine or, failing that, on the first worker."""
    replies = client.run(installed, workers=workers, on_error="ignore")
    machines = {"this machine": installed()} | {f"the worker at {w}": v for w, v in replies.items()}
    agreed = dict(so_far)
    for machine, versions in machines.items():
        agreed = {module: (number, machine) for module, number in versions.items()} | agreed
    return agreed


def refuse_other_versions(agreed: Versions, worker: str) -> None:
    """Make importing a simulator of another version bad input, in this process."""
    refusals = {
        module: f"The Dask worker at {worker} has {PACKAGES[module]} {here}, and "
        f"{agreed[module][1]} has {PACKAGES[module]} {agreed[module][0]}. "
        "Install the same versions on both."
        for module, here in installed().items()
        if module in agreed and here != agreed[module][0]
    }

    class Refuser:
        def find_spec(self, name: str, *_: Any) -> None:
            if name in refusals:
                raise BadInput(refusals[name])

    if refusals:
        sys.meta_path.insert(0, Refuser())
