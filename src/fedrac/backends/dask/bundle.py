"""The user's files that a worker needs. There, they keep their whole paths, under one folder."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedrac.backends.registrations import users_specs
from fedrac.config import Config
from fedrac.config.base import Tag, tagged_values, with_values
from fedrac.config.sources import all_code
from fedrac.core.errors import BadInput
from fedrac.population.clients import Params
from fedrac.population.maps import map_files, moved_arguments, moved_params

MAX_BYTES = 500_000_000
ENTRY_POINT = re.compile(r"([\w.]+):[A-Za-z_][\w./-]*")


@dataclass
class Bundle:
    """The files that go to a cluster's workers, by their paths."""

    files: dict[str, bytes] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # for each path as the settings spell it
    import_paths: set[str] = field(default_factory=set)

    def add_environment(self, config: Config, clients: Sequence[Params]) -> None:
        """Add the user's own modules, and every client's map."""
        for folder, module in _own_modules(config):
            self.import_paths.add(self._place(folder))
            self._pack(_with_imports(Path(folder), module))
        for path in map_files(config, clients):
            self.add_file(path)

    def add_file(self, path: str) -> None:
        self._place(path)
        self._pack([Path(path)])

    def add_from_folder(self, folder: str, paths: Iterable[Path]) -> None:
        self._place(folder)
        self._pack(paths)

    def unpack(self, root: Path) -> "Unpacked":
        write_files(root, self.files)
        moved = {path: str(root / place) for path, place in self.places.items()}
        return Unpacked(root, moved, sorted(str(root / place) for place in self.import_paths))

    def _place(self, path: str) -> str:
        return self.places.setdefault(path, _rootless(Path(path)))

    def _pack(self, paths: Iterable[Path]) -> None:
        bytes_left = MAX_BYTES - sum(map(len, self.files.values()))
        for path in (path for path in paths if _rootless(path) not in self.files):
            try:
                if (bytes_left := bytes_left - path.stat().st_size) < 0:
                    raise BadInput(
                        f"With {path}, the files for the Dask workers pass {MAX_BYTES / 1e6:g} MB. "
                        "Install the environment and its data on the workers instead."
                    )
                self.files[_rootless(path)] = path.read_bytes()
            except OSError as error:
                raise BadInput(f"Cannot send {path} to the workers: {error.strerror}.") from None


@dataclass(frozen=True)
class Unpacked:
    """Where a bundle lies on one worker."""

    root: Path
    moved: dict[str, str]
    import_paths: list[str]

    def params(self, params: Params) -> Params:
        return moved_params(params, self._at)

    def config(self, config: Config) -> Config:
        paths = {key: self._at(path) for key, path in tagged_values(config, Tag.PATH).items()}
        return with_values(config, paths | moved_arguments(config.population, self._at))

    def _at(self, path: Any) -> Any:
        return self.moved.get(path, path) if isinstance(path, str) else path


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """Write each of `files` under `folder`, by its relative name."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def visible_files(folder: Path) -> list[Path]:
    """Return the files under `folder`, but for hidden ones and Python's caches."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(
            part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts
        )
    ]


def _rootless(path: Path) -> str:
    return "/".join((path.resolve() if ".." in path.parts else path.absolute()).parts[1:])


def _own_modules(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each named module that is not installed, with the folder to import it from."""
    for name in all_code(config):
        if isinstance(name, str) and ":" in name and config.import_path:
            yield config.import_path, name.partition(":")[0].partition(".")[0]
        elif callable(name):
            yield from _unless_installed(name)
    for spec in users_specs([config]):
        yield from _unless_installed(spec.entry_point)


def _unless_installed(creator: Any) -> Iterator[tuple[str, str]]:
    """Yield the folder and the module of a callable or a "module:name", if not installed."""
    owner = getattr(getattr(creator, "func", creator), "__module__", None)
    top = (creator if isinstance(creator, str) else owner or "").partition(":")[0].partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    if top and top not in sys.modules and (spec := find_spec(top)) and spec.has_location:
        file = spec.origin
    if file and top not in ("fedrac", "gymnasium") and "-packages" not in file:
        path = Path(file)
        path = path.parent if path.stem == "__init__" else path
        yield str(path.parent), path.stem


def _with_imports(folder: Path, module: str) -> list[Path]:
    """Return the files of a module in `folder`, and of those beside it that it imports."""
    found: list[Path] = []
    waiting = {module}
    seen = {"fedrac"}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        single = folder / f"{name}.py"
        package = folder / name
        paths = []
        if single.is_file():
            paths = [single]
        elif package.is_dir() and any(package.rglob("*.py")):
            paths = list(visible_files(package))
        found += paths
        for path in paths:
            if path.suffix == ".py":
                waiting |= imported_by(path)
    return found


def imported_by(path: Path) -> set[str]:
    """Return the top-level modules that a file imports, or names as "module:Name"."""
    names = []
    with suppress(OSError, SyntaxError, ValueError):  # the worker's import will name the fault
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
                names += [str(name.value) for name in node.args if isinstance(name, ast.Constant)]
            elif isinstance(node, ast.Constant) and (
                named := ENTRY_POINT.fullmatch(str(node.value))
            ):
                names.append(named[1])
    return {name.partition(".")[0] for name in names} - {""}
