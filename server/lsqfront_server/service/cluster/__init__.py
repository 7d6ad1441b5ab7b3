"""Runs the workers on a `dask.distributed` cluster."""
