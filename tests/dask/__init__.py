"""A real Dask cluster on loopback."""
