"""Run jobs on a Dask cluster. Its machines need no shared disk."""
