"""On a Dask worker: running the jobs of a pool on another machine."""
