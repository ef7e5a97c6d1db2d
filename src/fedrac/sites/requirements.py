"""The settings of a run that say how environments are stepped, and to which each site is held."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import Field

from fedrac.config import Population
from fedrac.config.base import Section
from fedrac.config.tags import off_default
from fedrac.core.errors import BadInput
from fedrac.sites.protocol import printable

STEPPING = ("keep_alive", "timeout", "fast_paths")


class _Wrapper(Section):
    """Enough to compare a wrapper with a site's own, and too little to import it."""

    name: str  # without its module, as a site may keep it in another
    arguments: str  # a hash


class Requirements(Section):
    """How the run wants every site's environment to be stepped."""

    keep_alive: bool = False
    timeout: Annotated[float, Field(gt=0, le=1e6)] | None = None
    fast_paths: bool = True
    wrappers: list[_Wrapper] = Field(default=[])


def requirements_of(population: Population) -> dict[str, Any]:
    """Return the run's requirements as plain data. It is empty if the run has none."""
    required = off_default(population, STEPPING)
    if population.wrappers:
        required["wrappers"] = [_summary(table).model_dump() for table in population.wrappers]
    return required


def meet(required: Requirements, own: Population) -> dict[str, Any]:
    """Return the population's settings that a site takes over from the run.

    It raises BadInput where the site's owner has to act: only they may name code, or leave a
    machine running between rollouts.
    """
    if required.keep_alive and not own.keep_alive:
        raise BadInput(
            "This run has population.keep_alive: an environment stays open in mid-episode while "
            "its site waits. If that is safe here, add: --keep-alive"
        )
    _check_wrappers(required.wrappers, [_summary(table) for table in own.wrappers])
    settings: dict[str, Any] = {} if required.fast_paths else {"fast_paths": False}
    if required.timeout is None:
        return settings
    if "timeout" not in own.model_fields_set:
        return settings | {"timeout": required.timeout}
    if own.timeout > required.timeout:
        raise BadInput(
            f"This run has population.timeout = {required.timeout:g}, and --timeout is "
            f"{own.timeout:g}. Leave --timeout out, or lower it."
        )
    return settings


def _check_wrappers(required: list[_Wrapper], own: list[_Wrapper]) -> None:
    """Raise BadInput unless the run's wrappers are the site's outermost ones."""
    outermost = own[-len(required) :] if required else []
    if outermost == required:
        return
    names = [wrapper.name for wrapper in required]
    has_the_same_names = [wrapper.name for wrapper in outermost] == names
    fault = "gives them other arguments" if has_the_same_names else "does not end with them"
    raise BadInput(
        f"This run has the wrappers {printable(', '.join(names))}, and this site's --wrapper "
        f"{fault}. Code never travels to a site: ask for the run's population.wrappers, and add "
        "each in that order, as --wrapper '{name=\"module:Name\", key=value}'"
    )


def _summary(table: dict[str, Any]) -> _Wrapper:
    arguments = {key: value for key, value in table.items() if key != "name"}
    as_floats = json.loads(json.dumps(arguments), parse_int=float)  # so that 1 is 1.0
    digest = hashlib.sha256(json.dumps(as_floats, sort_keys=True).encode()).hexdigest()
    return _Wrapper(name=table["name"].replace(":", ".").rpartition(".")[2], arguments=digest)
