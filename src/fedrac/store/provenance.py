"""What made a run: the CPU and the software, with a new entry whenever a resume changes them."""

import functools
import hashlib
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from fedrac.core.documents import checked, read_json, write_json
from fedrac.core.plugins import PACKAGE
from fedrac.core.version import __version__

FORMAT_VERSION = 1
PROVENANCE_FILE = "provenance.json"
LIBRARIES = (
    *("jax", "jaxlib", "llvmlite", "optax", "numpy", "scipy"),
    *("gymnasium", "mujoco", "libsumo"),
)
OUTSIDE_A_RUN = ("cli", "study", "report")  # no edit to these can change a run's result


class Stage(BaseModel):
    """The rounds from `first_round` until the next stage's."""

    first_round: int
    cpu: str
    system: str
    python: str
    versions: dict[str, str]

    def __str__(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.cpu} ({self.system}), with Python {self.python}, {software}"


class Provenance(BaseModel):
    stages: list[Stage]


def read_stages(folder: Path) -> list[Stage]:
    """Return what computed each stretch of a run. A run from before this file has none."""
    path = folder / PROVENANCE_FILE
    if not path.is_file():
        return []
    return checked(path, read_json(path, FORMAT_VERSION), Provenance).stages


def record_stage(folder: Path, first_round: int) -> None:
    """Note that this process runs the rounds from `first_round` on."""
    stages = [stage for stage in read_stages(folder) if stage.first_round < first_round]
    here = Stage(
        first_round=first_round,
        cpu=_cpu(),
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        versions=versions(),
    )
    if not stages or stages[-1].model_copy(update={"first_round": first_round}) != here:
        stages.append(here)
    write_json(folder / PROVENANCE_FILE, Provenance(stages=stages).model_dump(), FORMAT_VERSION)


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of all that computes a run. fedrac's ends in a hash of its source."""
    found = {"fedrac": f"{__version__}+{source_hash(Path(PACKAGE))}"}
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def source_hash(package: Path) -> str:
    """Return a short hash of the package's files that can change a run's numbers."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("[!.]*.py"), *package.rglob("[!.]*.xml")]):
        if path.relative_to(package).parts[0] not in OUTSIDE_A_RUN:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _cpu() -> str:
    with suppress(OSError, KeyError):  # on Linux, `platform` knows only the architecture
        return cpu_type(Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return platform.processor() or platform.machine()


def cpu_type(cpuinfo: str) -> str:
    """Return what identifies a CPU. A virtual machine may give several kinds one name."""
    lines = (line.partition(":") for line in cpuinfo.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    numbers = (f"{name} {fields[name]}" for name in ("cpu family", "model") if name in fields)
    return ", ".join([fields["model name"], *numbers])
