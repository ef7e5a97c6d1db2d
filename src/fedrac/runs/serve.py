"""Start a run on real sites, or carry on the one in its folder."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.backends.sites.backend import Endpoint, at_sites
from fedrac.backends.sites.roster import MAX_SITES, is_served
from fedrac.backends.sites.settings import check_options
from fedrac.config import Config, Population
from fedrac.config.base import fields_of
from fedrac.config.derived import underived
from fedrac.config.population import Draw, checked_names
from fedrac.config.tags import values_of, with_values
from fedrac.core.errors import BadInput
from fedrac.population.context import describe_context, range_of
from fedrac.population.draw import draw_clients
from fedrac.population.names import check_names
from fedrac.population.table import read_table
from fedrac.runs.loop import Callback
from fedrac.runs.resolve import resolve
from fedrac.runs.train import Run, carry_on, start
from fedrac.store.folder import RunFolder, locked
from fedrac.store.ledger import has_sums

log = logging.getLogger("fedrac")

CHANGEABLE = (
    *("federation.rounds", "federation.quorum", "sites.deadline", "sites.wait"),
    *("federation.clients_per_round", "evaluation.references", "evaluation.patience"),
)


def serve(
    config: Config,
    path: Path,
    endpoint: Endpoint | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    backend = partial(at_sites, folder=path, endpoint=endpoint)
    return coordinate(config, path, backend, callback, progress)


def coordinate(
    config: Config,
    path: Path,
    backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """For any `backend` whose clients choose their own environments."""
    folder = RunFolder(path)
    config, _ = resolve(_with_stored_fleet(_without_environments(underived(config)), folder))
    check_options(config)
    if _has_begun(folder):
        return carry_on(path, _changes(config, folder), backend, callback, progress)
    if is_served(path) or (folder.config.exists() and not folder.read_config().population.env):
        with locked(path):  # nothing was trained, so any setting may still change
            folder.config.unlink(missing_ok=True)
    return start(config, path, backend, callback, progress)


def _has_begun(folder: RunFolder) -> bool:
    """A protected run has from its first sum on, which must not be asked for a second time."""
    return folder.checkpoint.exists() or (folder.config.exists() and has_sums(folder.path))


def _without_environments(config: Config) -> Config:
    """Each site chooses its own, so nothing remains that would make one."""
    population = config.population
    if config.federation.mode != "federated":
        raise BadInput(
            f"federation.mode '{config.federation.mode}' is for simulations. Use fedrac train."
        )
    count = population.clients or len(
        read_table(Path(population.table), (), True, encoding=population.table_encoding)
        if population.table
        else draw_clients(config)
    )
    if count > MAX_SITES:
        raise BadInput(f"population.clients is {count:,}. The limit is {MAX_SITES:,} sites.")
    if population.wrappers:
        log.warning("population.wrappers never travel to a site. Each must join with --wrapper.")
    if population.envs_per_client > 1:
        log.warning("population.envs_per_client is not used: a site runs one environment.")
    ranges = {name: _context_range(name, population) for name in population.context}
    bare = Population(
        clients=count,
        names=_names(population, count),
        seed=population.seed,
        holdout=population.holdout,
        context=population.context,
        context_ranges=ranges,
        wrappers=population.wrappers,
        **population.model_dump(include={"action_masks"}, exclude_unset=True),
    )
    describe_context(bare, [])  # refuses a bad one before any site is invited
    return config.model_copy(update={"population": bare})


def _with_stored_fleet(config: Config, folder: RunFolder) -> Config:
    """The command that began a run also resumes it, however its fleet has changed since."""
    if not _has_begun(folder):
        return config
    stored = folder.read_config()
    if config.population.clients not in (stored.population.clients, stored.population.founders):
        return config
    keys = (f"population.{name}" for name in ("clients", "added", "names", "revoked"))
    return with_values(config, values_of(stored, keys))


def _names(population: Population, count: int) -> list[str]:
    names = population.names
    if population.table and (column := population.name_column):
        table, encoding = Path(population.table), population.table_encoding
        check_names(population, rows := read_table(table, [column], True, _text, encoding))
        cells = (str(row[column]).strip() for row in rows)
        names = [f"{column} {cell}" if cell.isdecimal() else cell for cell in cells]
    if len(names) > count:
        raise BadInput(f"There are {len(names)} names, but population.clients is {count}.")
    try:
        return checked_names(names)
    except ValueError as error:
        raise BadInput(f"population.name_column: {error}") from None


def _text(column: str) -> type:
    return str


def _context_range(name: str, population: Population) -> Draw:
    """Sites never send their values, so it comes from the settings, or from the table."""
    rows: list[dict[str, Any]] = [{}]
    if name in population.vary:
        return population.context_ranges.get(name, population.vary[name])
    if population.table:
        rows = read_table(Path(population.table), [name], True, encoding=population.table_encoding)
    try:
        return range_of(name, population, rows)
    except BadInput:
        log.warning(
            f"The context '{name}' is taken to be a number from -1 to 1. If it is not, set "
            f"population.context_ranges.{name} to {{ uniform = [low, high] }} or "
            '{ values = ["a", "b"] }.'
        )
        return Draw(uniform=[-1, 1])


def _changes(config: Config, folder: RunFolder) -> dict[str, Any]:
    keys = [key for key in fields_of(Config) if key not in ("preset", "import_path")]
    if "action_masks" not in config.population.model_fields_set:  # an older run goes on without
        keys.remove("population.action_masks")
    asked, stored = (values_of(each, keys) for each in (config, folder.read_config()))
    for key in keys:
        if key not in CHANGEABLE and asked.get(key) != stored.get(key):
            raise BadInput(
                f"{folder.path} holds a run with {key} = {stored.get(key)}, not {asked.get(key)}. "
                f"Choose another folder, or continue it with: {folder.command('resume')}"
            )
    size = "federation.clients_per_round"  # if it is left alone, it goes on following the fleet
    return {key: asked.get(key) for key in CHANGEABLE if key != size or asked[key] != stored[key]}
