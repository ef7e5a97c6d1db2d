"""Run clients, or whole runs, on a Dask cluster. Its machines need no shared disk."""

from fedrac.backends.dask.clients import on_cluster
from fedrac.backends.dask.runs import run_remotely

__all__ = ["on_cluster", "run_remotely"]
