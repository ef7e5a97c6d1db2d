"""Set a worker process up to run clients on one thread, and tell how much memory it has left."""

import functools
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

from fedrac.core.files import cache_folder

CACHE_BYTES = 500_000_000
SECONDS_TO_TRY_FLAGS = 10

# Libraries read these as they load. PJRT_NPROC sizes XLA's pools, which its flags fail to do.
ONE_THREAD = dict.fromkeys(
    ["PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)
XLA_FLAGS = [
    "--xla_cpu_multi_thread_eigen=false",
    "--xla_cpu_prefer_vector_width=512",
    # A loop that touches less than this becomes one kernel, not a dispatch for each operation.
    # That halves the Mountain Car's rollout. The learner's loops are larger, and stay as they are.
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536",
]


RESERVED_ADDRESSES = 1_200_000_000  # which the threads of XLA take, if they can, and hardly touch
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def prepare_process() -> None:
    """Make JAX and BLAS use one CPU thread. Call it before the first JAX computation.

    More threads would change the rounding, and cost time.
    """
    os.environ.update(ONE_THREAD)
    threadpool_limits(1)

    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    users_flags = [
        flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag not in XLA_FLAGS
    ]
    known = known_flags([*XLA_FLAGS, *users_flags])
    os.environ["XLA_FLAGS"] = " ".join(known)
    if unknown := " ".join(flag for flag in users_flags if flag not in known):
        print(
            f"JAX {jax.__version__} refuses {unknown} in XLA_FLAGS. It is left out.",
            file=sys.stderr,
        )
    # The cache only saves time, so a read-only home, a full disk or a torn entry is no error.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with suppress(OSError):
        folder = cache_folder("compiled")
        folder.mkdir(parents=True, exist_ok=True)
        drop_torn_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def known_flags(flags: list[str]) -> list[str]:
    """Return the flags that XLA knows. It ends the process over any other."""
    if sys.platform != "linux" or _starts_with(flags) or not _starts_with([]):
        return flags
    return [flag for flag in flags if _starts_with([flag])]


def _starts_with(flags: list[str]) -> bool:
    """Return whether XLA starts with these flags, by trying them in a fork of this process."""
    with warnings.catch_warnings(action="ignore"):  # about threads: the alarm ends a stuck child
        child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        import jax

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(SECONDS_TO_TRY_FLAGS)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.environ["XLA_FLAGS"] = " ".join(flags)
        jax.devices()
        os._exit(0)
    finally:
        os._exit(1)


def drop_torn_entries(cache: Path) -> None:
    """Delete cache entries that a kill left without a time of use, as they block all others."""
    names = {path.name for path in cache.iterdir()}
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (cache / name).unlink(missing_ok=True)


def spare_bytes() -> int:
    """Return how much more memory the machine, a container and `ulimit` allow this process."""
    return max(0, min(_allowances()))


def _allowances() -> Iterator[int]:
    memory = psutil.Process().memory_info()
    yield psutil.virtual_memory().total - memory.rss
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            yield int(Path(file).read_text()) - memory.rss
    data = getattr(memory, "data", 0)  # only Linux tells
    for kind, used in ((resource.RLIMIT_AS, memory.vms), (resource.RLIMIT_DATA, data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield max(limit - used - RESERVED_ADDRESSES, (limit - used) // 4)
