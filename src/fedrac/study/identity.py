"""Name a run's folder after all that decides its result: its settings, files and code."""

import dis
import functools
import hashlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from fedrac.backends.dask.bundle import imported_by
from fedrac.backends.pool import pickled
from fedrac.config import Config
from fedrac.config.base import Tag, tagged, tagged_values
from fedrac.config.derived import PLAIN
from fedrac.config.layers import Table
from fedrac.config.sources import to_table
from fedrac.core.errors import BadInput
from fedrac.core.files import numbered
from fedrac.core.plugins import UNNAMED, load_module, users_registration
from fedrac.logs.reading import log_files
from fedrac.population.clients import Params
from fedrac.population.maps import map_files
from fedrac.store.best import starting_checkpoint
from fedrac.store.folder import RunFolder
from fedrac.store.provenance import LIBRARIES
from fedrac.study.spec import dotted

PATHS = tagged(Config, Tag.PATH)  # a file counts by what it holds, not by where it lies
KEY_LENGTH = 12

# A run's provenance has their versions, so a change in one makes it stale and renames nothing.
RECORDED = {"fedrac", "__main__", *LIBRARIES, *sys.stdlib_module_names}


ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, bytearray, TypeVar)
# Notes on a class that differ between processes: where it was written, caches and addresses.
NOTES = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "_abc_impl"),
    *("__slotnames__", "__annotations__", "__pydantic_parent_namespace__"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
}


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


def settings_of(config: Config) -> Table:
    unheeded = [*PATHS, "evaluation.references"]  # no result of a study comes from these
    return {key: value for key, value in dotted(to_table(config)).items() if key not in unheeded}


def changed_settings(config: Config) -> Table:
    """Return the settings that are off their first default, so that no later one renames a run."""
    defaults = settings_of(Config(**PLAIN))
    return {k: v for k, v in settings_of(config).items() if v not in (defaults.get(k), {})}


def contents_of(config: Config, clients: Sequence[Params]) -> dict[str, list[str]]:
    """Return a digest of each file that a run reads, and of each piece of the user's code."""
    population = config.population
    parts: dict[str, Iterable[Path | str]] = {
        "table": [Path(population.table)] if population.table else [],
        "maps": map(Path, map_files(config, clients)),
        "logs": log_files(config, clients),
        "start_from": [starting_checkpoint(config.start_from)] if config.start_from else [],
    }
    if replayed := config.federation.schedule_from:
        parts["schedule_from"] = [RunFolder(Path(replayed)).metrics]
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


def sources_of(module: str, import_path: str | None) -> list[Path | str]:
    """Return the files of the module's package, and of the user's modules that these import.

    An installed library that they import counts by its version.
    """
    found: list[Path | str] = []
    waiting = [module.partition(".")[0]]
    for top in waiting:  # which grows
        if top in RECORDED or not (spec := _find(top, import_path)):
            continue
        if top != waiting[0] and _is_installed(spec):
            found += _releases(top)
            continue
        found += (files := _files_of(spec))
        if not _is_installed(spec):
            waiting += sorted(set().union(*map(imported_by, files)) - set(waiting))
    return found


def _find(top: str, import_path: str | None) -> ModuleSpec | None:
    beside = PathFinder.find_spec(top, [import_path]) if import_path else None
    with suppress(ImportError, ValueError):  # a module that was made in memory
        return beside or find_spec(top)
    return None


def _files_of(spec: ModuleSpec) -> list[Path]:
    folders = spec.submodule_search_locations or []
    inside = sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
    return inside or ([Path(spec.origin)] if spec.has_location and spec.origin else [])


def _is_installed(spec: ModuleSpec) -> bool:
    return "-packages" in str(spec.origin or spec.submodule_search_locations)


def _releases(top: str) -> Iterable[str]:
    return sorted({f"{name} {metadata.version(name)}" for name in _distributions().get(top, [])})


_distributions = functools.cache(metadata.packages_distributions)


def fingerprint(code: Any) -> tuple[str, list[str]]:
    """Return a hash of the code and the values that it uses, and the modules that it needs."""
    pickled(code)  # refuses what no worker could be given
    walk = _Walk()
    try:
        walk.add(code)
    except RecursionError:
        raise BadInput(f"{code!r:.80} uses data nested too deeply. Put it in a module.") from None
    return walk.hash.hexdigest(), sorted(walk.modules)


class _Walk:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        self._seen: dict[
            int, tuple[int, Any]
        ] = {}  # holds each value, so that its id stays its own

    def add(self, value: Any) -> None:
        if type(value) in ATOMS:
            self.hash.update(f"{value!r},".encode())
            return
        self.hash.update(f"{type(value).__name__}(".encode())
        for part in self._parts(value):
            self.add(part)
        self.hash.update(b")")

    def _parts(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return value
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            self.modules.update(_operands(value, "IMPORT_NAME"))
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if name := _imported_name(value):
            self.modules.add(name[0])
            return name
        if id(value) in self._seen:
            return [self._seen[id(value)][0]]
        self._seen[id(value)] = len(self._seen), value
        return _contents(value)


def _imported_name(value: Any) -> list[str] | None:
    """Return the module, and the name in it, by which a worker finds `value`, or None."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None)
    if isinstance(module, str) and isinstance(name, str) and module != "__main__":
        return [module, name] if getattr(sys.modules.get(module), name, None) is value else None
    return None


def _contents(value: Any) -> Any:
    if type(value) is dict:
        return value.items()
    if isinstance(value, FunctionType):
        used = _operands(value.__code__, "LOAD_GLOBAL", "LOAD_NAME")
        known = [(name, value.__globals__[name]) for name in used if name in value.__globals__]
        bound = value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)
        return value.__code__, known, bound
    if isinstance(value, type):
        own = [(name, item) for name, item in vars(value).items() if name not in NOTES]
        return value.__name__, value.__bases__, own
    if callable(value) and hasattr(value, "__wrapped__"):  # cached, compiled or static
        return [value.__wrapped__]
    with suppress(TypeError):  # one of the interpreter's own objects, which its type describes
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]
    return []


def _operands(code: CodeType, *operations: str) -> Iterator[str]:
    """Yield the operands of these operations, also in the functions and classes inside."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _operands(inner, *operations)
