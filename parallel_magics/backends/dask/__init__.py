"""A pool whose workers are on a Dask cluster."""
