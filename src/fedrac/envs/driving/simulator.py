"""SUMO itself: importing it, running its converter, and its one simulation per process."""

import contextlib
import functools
import io
import os
import subprocess
from pathlib import Path
from types import ModuleType

from fedrac.core.errors import BadInput, import_extra
from fedrac.envs.driving.osm import BadMap

SYSTEM_LIBRARIES = "libgl1 libx11-6 libxext6 libxrender1 libatomic1 libexpat1"
NETCONVERT_SECONDS = 300

_holder: object = None  # who the running simulation belongs to


@functools.cache
def libsumo() -> ModuleType:
    """Import and return libsumo, or say how to install it."""
    try:
        # On import it prints advice about pyarrow, which would land among a command's results.
        with contextlib.redirect_stdout(io.StringIO()):
            return import_extra("libsumo", "sumo")
    except ImportError as error:
        raise _missing_library(str(error)) from error


def sumo_home() -> Path:
    """Return the wheel's own folder, since the user's SUMO_HOME may hold another version."""
    return Path(import_extra("sumo", "sumo").SUMO_HOME)


def netconvert(options: list[str], folder: Path) -> None:
    """Run SUMO's converter in `folder`."""
    quiet = ["--no-warnings", "--xml-validation", "never", "--xml-validation.net", "never"]
    try:
        result = subprocess.run(
            [str(sumo_home() / "bin" / "netconvert"), *quiet, *options],
            cwd=folder,
            env={**os.environ, "SUMO_HOME": str(sumo_home())},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=NETCONVERT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise BadMap(f"converting it took over {NETCONVERT_SECONDS} seconds.") from error
    if result.returncode:
        cause = result.stderr.strip().partition("\n")[0] or f"exit code {result.returncode}"
        if "shared libraries" in cause:
            raise _missing_library(cause)
        raise BadMap(f"SUMO's netconvert cannot use it: {cause.removeprefix('Error: ')}")


def load(holder: object, options: list[str]) -> None:
    """Start a fresh simulation for `holder`, in place of the one that is running."""
    global _holder
    sumo = libsumo()
    _holder = None
    if sumo.isLoaded():
        sumo.load(options)
    else:
        sumo.start(["sumo", *options])
    _holder = holder


def is_held_by(holder: object) -> bool:
    return _holder is holder


def release(holder: object) -> None:
    """End the simulation, unless it has passed to someone else."""
    global _holder
    if _holder is holder:
        _holder = None
        libsumo().close()


def _missing_library(cause: str) -> BadInput:
    return BadInput(
        f"SUMO lacks a system library ({cause}). "
        f"On Debian or Ubuntu, run: sudo apt-get install {SYSTEM_LIBRARIES}"
    )
