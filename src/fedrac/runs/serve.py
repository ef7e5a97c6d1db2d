"""Start a run on real sites, or carry on the one in its folder."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends.sites.backend import Endpoint, at_sites
from fedrac.backends.sites.roster import is_served
from fedrac.backends.sites.settings import check_options
from fedrac.config import Config, Population
from fedrac.config.base import fields_of
from fedrac.config.derived import underived
from fedrac.config.population import Draw
from fedrac.config.tags import values_of
from fedrac.core.errors import BadInput
from fedrac.population.context import describe_context, range_of
from fedrac.population.draw import draw_clients
from fedrac.population.table import read_table
from fedrac.runs.loop import Callback
from fedrac.runs.resolve import resolve
from fedrac.runs.train import Run, carry_on, start
from fedrac.store.folder import RunFolder, locked

log = logging.getLogger("fedrac")

MAX_SITES = 10_000
CHANGEABLE = (
    *("federation.rounds", "federation.quorum", "sites.deadline", "sites.wait"),
    *("evaluation.references", "evaluation.patience"),
)


def serve(
    config: Config,
    path: Path,
    endpoint: Endpoint | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    config, _ = resolve(_without_environments(underived(config)))
    check_options(config)
    folder, backend = RunFolder(path), partial(at_sites, folder=path, endpoint=endpoint)
    if folder.checkpoint.exists():
        return carry_on(path, _changes(config, folder), backend, callback, progress)
    if is_served(path):
        with locked(path):  # nothing was trained, so any setting may still change
            folder.config.unlink(missing_ok=True)
    return start(config, path, backend, callback, progress)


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
    ranges = {name: _context_range(name, population) for name in population.context}
    bare = Population(
        clients=count,
        seed=population.seed,
        holdout=population.holdout,
        context=population.context,
        context_ranges=ranges,
        wrappers=population.wrappers,
        **population.model_dump(include={"action_masks"}, exclude_unset=True),
    )
    describe_context(bare, [])  # refuses a bad one before any site is invited
    return config.model_copy(update={"population": bare})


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
    return {key: asked.get(key) for key in CHANGEABLE}
