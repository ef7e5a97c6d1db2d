"""Start a run on real sites, or carry on the one in its folder."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedrac.backends import OpenBackend
from fedrac.config import PPO, Config, Population
from fedrac.config.base import fields_of, off_default, plain, values_of, with_values
from fedrac.config.conflicts import conflicts_in
from fedrac.config.derived import underived
from fedrac.config.population import Draw, checked_names
from fedrac.config.schema import STOPS, Site
from fedrac.config.sources import read_settings
from fedrac.core.errors import BadInput
from fedrac.population.clients import check_names
from fedrac.population.context import describe_context, range_of
from fedrac.population.draw import draw_clients
from fedrac.population.table import read_table
from fedrac.privacy.groups import check_fleet
from fedrac.privacy.state import discard_privacy_state, has_sums
from fedrac.runs.loop import Callback
from fedrac.runs.resolve import resolve
from fedrac.runs.train import Run, carry_on, start
from fedrac.sites.backend import Endpoint, at_sites
from fedrac.sites.roster import MAX_SITES, identity_file, roster_file
from fedrac.sites.settings import check_options
from fedrac.store.folder import RunFolder, locked

CHANGEABLE = (
    *("federation.rounds", "federation.quorum", "sites.deadline", "sites.wait"),
    *("federation.clients_per_round", "evaluation.references", *STOPS),
    *("population.keep_alive", "population.timeout", "population.fast_paths", "population.allow"),
)
KEPT = {  # of the population's settings, those that go into a served run as they are
    *("seed", "holdout", "context", "action_masks", "allow", "step_seconds"),
    *("keep_alive", "timeout", "fast_paths", "wrappers"),
}
LEFT_TO_SITES = ("env", "kwargs", "vary", "maps", "controller", "envs_per_client", "speeds")


def serve(
    config: Config,
    path: Path,
    endpoint: Endpoint | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Start or continue a run on real sites, and return it when it has ended.

    Args:
        config: The run's settings. Those that make an environment are left to the sites.
        path: The run's folder.
        endpoint: Where and how to listen.
        callback: Gets each round's metrics.
        progress: Whether to show progress on standard error.
    """
    backend = partial(at_sites, folder=path, endpoint=endpoint)
    return coordinate(_with_open_start(config, RunFolder(path)), path, backend, callback, progress)


def _with_open_start(config: Config, folder: RunFolder) -> Config:
    """Leave the start to the sites, unless it is set or cannot be theirs. One that began stays."""
    if "start" in config.federation.model_fields_set or config.start_from:
        return config
    from_controller = with_values(config, {"federation.start": "controller"})
    if _has_begun(folder):
        return from_controller if folder.read_config().federation.start == "controller" else config
    is_possible = config.federation.statistics == "shared" and not any(
        conflicts_in(from_controller)
    )
    return with_values(config, {"sites.start_is_open": is_possible})


def coordinate(
    config: Config,
    path: Path,
    backend: OpenBackend,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Start or continue a run on any `backend` whose clients choose their own environments."""
    folder = RunFolder(path)
    given = _with_stored_learner(underived(config), folder)
    config, clients = resolve(_with_stored_fleet(_without_environments(given, folder), folder))
    check_options(config)
    check_fleet(config)
    if _has_begun(folder):
        return carry_on(path, _changes(config, folder), backend, callback, progress)
    if given.population.revoked:
        raise BadInput(
            "population.revoked follows a run's roster, so a new run cannot set it. "
            f"Leave it out, and shut a site out with: {folder.command('revoke')} ID"
        )
    if for_a_site := list(off_default(given, [f"site.{name}" for name in Site.model_fields])):
        flag = for_a_site[0].removeprefix("site.").replace("_", "-")
        raise BadInput(
            f"{for_a_site[0]} is each site's own choice, and never travels. "
            f"Leave it out, and let the sites join with --{flag}."
        )
    set_here = off_default(given, [*(f"population.{name}" for name in LEFT_TO_SITES), "logs.path"])
    if unused := [key for key, value in set_here.items() if value]:
        _tell(f"Not used, as each site runs one environment of its own: {', '.join(unused)}")
    if not _is_only_invited(folder):
        return start(config, path, backend, callback, progress)
    with locked(path):  # nothing was trained, so any setting may still change
        discard_privacy_state(path)
        folder.write_clients(config, clients)
        folder.write_config(config)
    return carry_on(path, {}, backend, callback, progress)


def _is_only_invited(folder: RunFolder) -> bool:
    """Return whether the folder holds an earlier `serve` that stopped before any result."""
    has_sites = roster_file(folder.path).is_file() or identity_file(folder.path).is_file()
    results = [folder.policy, folder.metrics, folder.evaluation]
    results += [folder.best_policy, folder.best_checkpoint, folder.best_evaluation]
    if not has_sites or any(file.exists() for file in results):
        return False
    try:
        stored = folder.read_config()
    except BadInput:
        return False
    is_fedracs = bool(stored.derived) or "derived" in read_settings(folder.config)
    return is_fedracs and stored.population.env is None


def _has_begun(folder: RunFolder) -> bool:
    """Return whether the run has a checkpoint, or a private sum that must not be asked again."""
    return folder.checkpoint.exists() or (folder.config.exists() and has_sums(folder.path))


def _without_environments(config: Config, folder: RunFolder) -> Config:
    """Return `config` without the settings that make an environment, which each site chooses."""
    population = config.population
    if config.federation.mode != "federated":
        raise BadInput(
            f"federation.mode '{config.federation.mode}' is for simulations. Use fedrac train."
        )
    if config.federation.schedule_from:
        raise BadInput("federation.schedule_from replays a run in a simulation. Use fedrac train.")
    count = population.clients or len(
        read_table(Path(population.table), (), True, encoding=population.table_encoding)
        if population.table
        else draw_clients(config)
    )
    if count > MAX_SITES:
        raise BadInput(f"population.clients is {count:,}. The limit is {MAX_SITES:,} sites.")
    ranges = {name: _context_range(name, population, folder) for name in population.context}
    bare = Population(
        clients=count,
        names=_names(population, count),
        context_ranges=ranges,
        **population.model_dump(include=KEPT, exclude_unset=True),
    )
    describe_context(bare, [])  # refuses a bad one before any site is invited
    return with_values(config, {"population": bare, "logs.path": None})


def _with_stored_learner(config: Config, folder: RunFolder) -> Config:
    """Take over plain PPO, and pixels as readings, from a run that has them, unless told not to."""
    if not _has_begun(folder):
        return config
    stored = folder.read_config()
    if "adaptive" not in config.ppo.model_fields_set and not stored.ppo.adaptive:
        config = with_values(config, {"ppo": PPO(**plain(config.ppo), adaptive=False)})
    if "images" not in config.network.model_fields_set and not stored.network.images:
        config = with_values(config, {"network.images": False})
    return config


def _with_stored_fleet(config: Config, folder: RunFolder) -> Config:
    """Take over the stored members, so that the command that began a run also resumes it."""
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
        table = Path(population.table)
        encoding = population.table_encoding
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


def _context_range(name: str, population: Population, folder: RunFolder) -> Draw:
    """Return a context's range from the settings or the table, as sites never send their values."""
    if name in population.context_ranges:
        return population.context_ranges[name]
    if name in population.vary:
        return population.vary[name]
    if population.table:
        rows = read_table(Path(population.table), [name], True, encoding=population.table_encoding)
        with suppress(BadInput):
            return range_of(name, population.model_copy(update={"kwargs": {}}), rows)
    stored = folder.read_config().population.context_ranges if _has_begun(folder) else {}
    if name in stored:
        return stored[name]
    raise BadInput(
        f"The context '{name}' has no range, and sites never send their values. Set "
        f"population.context_ranges.{name} to {{ uniform = [low, high] }} or "
        '{ values = ["a", "b"] }.'
    )


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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
