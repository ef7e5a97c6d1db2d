"""The source files behind a module that the settings name, found without running any."""

import functools
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from fedrac.backends.dask.bundle import imported_by
from fedrac.store.provenance import LIBRARIES

# A run's provenance has their versions, so a change in one makes it stale and renames nothing.
RECORDED = {"fedrac", "__main__", *LIBRARIES, *sys.stdlib_module_names}


def sources_of(module: str, import_path: str | None) -> list[Path | str]:
    """The files of the module's whole package, and of the user's modules that these import.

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
