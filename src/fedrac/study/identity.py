"""Name a run's folder after all that decides its result, and after nothing else."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedrac.config import Config
from fedrac.config.layers import Table
from fedrac.config.sources import to_table
from fedrac.config.tags import Tag, tagged, tagged_values
from fedrac.core.errors import BadInput
from fedrac.core.files import numbered
from fedrac.core.plugins import UNNAMED, load_module, users_registration
from fedrac.population.clients import Params
from fedrac.population.maps import map_files
from fedrac.store.best import starting_checkpoint
from fedrac.store.folder import RunFolder
from fedrac.study.fingerprint import fingerprint, sources_of
from fedrac.study.spec import dotted

PATHS = tagged(Config, Tag.PATH)  # a file counts by what it holds, not by where it lies
KEY_LENGTH = 12


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


def settings_of(config: Config) -> Table:
    unheeded = [*PATHS, "evaluation.references"]  # no result of a study comes from these
    return {key: value for key, value in dotted(to_table(config)).items() if key not in unheeded}


def changed_settings(config: Config) -> Table:
    """Return the settings that are off their default, so that a new one renames no run."""
    defaults = settings_of(Config())
    return {k: v for k, v in settings_of(config).items() if v not in (defaults.get(k), {})}


def contents_of(config: Config, clients: Sequence[Params]) -> dict[str, list[str]]:
    """Return a digest of each file that a run reads, and of each piece of the user's code."""
    population = config.population
    parts: dict[str, Iterable[Path | str]] = {
        "table": [Path(population.table)] if population.table else [],
        "maps": map(Path, map_files(config, clients)),
        "start_from": [starting_checkpoint(config.start_from)] if config.start_from else [],
    }
    names = settings_of(config)
    for key, code in tagged_values(config, Tag.CODE).items():
        named = code if names[key] == UNNAMED else names[key]
        parts[key.rpartition(".")[2]] = _behind(named, config.import_path)
    wrappers = (_behind(name, config.import_path) for name in population.wrapper_names)
    parts["wrappers"] = itertools.chain.from_iterable(wrappers)
    digests = {what: [_digest_of(what, part) for part in found] for what, found in parts.items()}
    return {what: found for what, found in digests.items() if found}


def folder_name(runs: Path, config: Config, contents: dict[str, list[str]]) -> str:
    """Return the run's key. If that holds another run, as after a new default, add a number."""
    key = digest([changed_settings(config), contents])
    return next(name for name in numbered(key) if _is_free_for(config, RunFolder(runs / name)))


def _is_free_for(config: Config, folder: RunFolder) -> bool:
    if not folder.holds_a_run():
        return True
    with suppress(BadInput):
        masks = {"population.action_masks": True}  # which a run from before them resumes without
        return settings_of(folder.read_config()) | masks == settings_of(config) | masks
    return False


def _behind(code: Any, import_path: str | None) -> list[Path | str]:
    """Return the sources of a "module:name", a registered id, or an object."""
    if not isinstance(code, str):
        own, modules = fingerprint(code)
        return [own, *(part for module in modules for part in sources_of(module, import_path))]
    module, colon, _ = code.partition(":")
    if colon:
        return sources_of(module, import_path) or _own_file(module, import_path)
    if (spec := users_registration(code)) is None:
        return []
    return _behind(spec, import_path) + _behind(spec.entry_point, import_path)


def _own_file(module: str, import_path: str | None) -> list[Path | str]:
    """Return the file of a library's module, and refuse one that does not exist."""
    if module.partition(".")[0] == "fedrac":
        return []
    file = getattr(load_module(module, import_path), "__file__", None)
    return [Path(file)] if file else []


def _digest_of(what: str, path: Path | str) -> str:
    if isinstance(path, str):
        return path
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"{what}: cannot read {path}: {error.strerror}.") from error
