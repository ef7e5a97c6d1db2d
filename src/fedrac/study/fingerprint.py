"""Know a user's code again: the files behind a module, or a notebook's class or function."""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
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
from fedrac.core.errors import BadInput
from fedrac.store.provenance import LIBRARIES

# A run's provenance has their versions, so a change in one makes it stale and renames nothing.
RECORDED = {"fedrac", "__main__", *LIBRARIES, *sys.stdlib_module_names}


ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, bytearray, TypeVar)
# Notes on a class that differ between processes: where it was written, caches and addresses.
NOTES = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "_abc_impl"),
    *("__slotnames__", "__annotations__", "__pydantic_parent_namespace__"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
}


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
