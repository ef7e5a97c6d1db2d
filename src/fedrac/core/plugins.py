"""Find the user's own code, which settings name as "module:name"."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from fedrac.core.errors import BadInput, nearest

Base = TypeVar("Base")

PACKAGE = str(Path(__file__).parents[1])
UNNAMED = "<python>"  # stands in a file for code that only a Python program can give


def load_module(name: str, import_path: str | None) -> ModuleType:
    """Import a user's module, from `import_path` first, or raise BadInput."""
    if import_path and not name.startswith("fedrac."):
        _prefer(import_path, name.partition(".")[0])
    try:
        if name in sys.modules:
            return importlib.import_module(name)
        # A banner must not mix with the command's results, nor a chdir move its relative paths.
        with redirect_stdout(sys.stderr), chdir("."):
            return importlib.import_module(name)
    except BadInput:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise BadInput(
                f"There is no module '{name}'. Install it, put it beside the settings file, "
                "or set import_path to its folder."
            ) from error
        raise BadInput(f"Importing '{name}' failed.\n{users_traceback(error)}") from error


def _prefer(folder: str, top: str) -> None:
    """Make `folder` supply the module `top`, since two projects may each have one of that name."""
    sys.path[:] = [folder, *(path for path in sys.path if path != folder)]
    here = PathFinder.find_spec(top, [folder])
    loaded = getattr(sys.modules.get(top), "__file__", None)
    if here and here.origin and loaded and Path(loaded).resolve() != Path(here.origin).resolve():
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]


def load_callable(reference: str, import_path: str | None) -> Any:
    """Return the function or class that "module:name" refers to, or raise BadInput."""
    module, _, name = reference.partition(":")
    found: Any = load_module(module, import_path)
    for part in name.split("."):
        if not callable(getattr(found, part, None)):
            offered = [n for n, x in vars(found).items() if callable(x) and n[0] != "_"]
            raise BadInput(
                f"'{module}' has no function or class '{name}'. {nearest(part, offered)}"
            )
        found = getattr(found, part)
    return found


def users_traceback(error: BaseException) -> str:
    """Return the error's traceback as text, without fedrac's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith((PACKAGE, "<frozen"))
    ]
    return "".join(report.format()).rstrip()


def load_subclass(key: str, given: Any, base: type[Base], import_path: str | None) -> type[Base]:
    """Return the subclass of `base` that the setting `key` gives, by name or as itself."""
    if given == UNNAMED:
        raise BadInput(
            f"This run's {key} was a Python object, which no file holds. In Python, pass it "
            f"again: fedrac.resume(folder, {key.rpartition('.')[2]}=…)."
        )
    kind = load_callable(given, import_path) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise BadInput(f"{key}: '{name_of(given)}' should be a subclass of fedrac.{base.__name__}.")
    return kind


def name_of(code: Any) -> str:
    return str(getattr(code, "__name__", code))


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn an error in the user's code into BadInput that names `culprit`, with its traceback."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise BadInput(f"{culprit} failed.\n{users_traceback(error)}") from error


def is_built_in(code: Any) -> bool:
    """Return whether the name of an environment or a wrapper is fedrac's or Gymnasium's own."""
    if not isinstance(code, str):
        return False
    if ":" in code:
        return code.startswith(("fedrac.", "gymnasium."))
    return users_registration(code) is None


def users_registration(name: str) -> Any:
    """Return the EnvSpec of an id that the program has registered, or None."""
    spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(name)
    return None if spec is None or str(spec.entry_point).startswith("gymnasium.") else spec
