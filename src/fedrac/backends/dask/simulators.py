"""Another version of a simulator gives other results, but only a run that imports it need care."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from fedrac.core.errors import BadInput

PACKAGES = {  # by the name that imports each
    "mujoco": "mujoco",
    "sumo": "eclipse-sumo",
    "libsumo": "libsumo",
    "sumolib": "sumolib",
    "traci": "traci",
}
Versions = dict[str, tuple[str, str]]  # for each module, its version and who has that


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
