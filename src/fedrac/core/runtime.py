"""Set a process up to run clients: one thread, on the CPU, with compiled code cached on disk."""

import functools
import os
import warnings
from contextlib import suppress

from threadpoolctl import threadpool_limits

from fedrac.core.files import cache_folder

CACHE_BYTES = 500_000_000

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


@functools.cache
def prepare_process() -> None:
    """Call before the first JAX computation. Threads would change rounding, and cost time."""
    os.environ.update(ONE_THREAD)
    os.environ["XLA_FLAGS"] = " ".join([*XLA_FLAGS, os.environ.get("XLA_FLAGS", "")]).strip()
    threadpool_limits(1)

    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # The cache only saves time, so a read-only home, a full disk or a torn entry is no error.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    with suppress(OSError):
        folder = cache_folder("compiled")
        folder.mkdir(parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
