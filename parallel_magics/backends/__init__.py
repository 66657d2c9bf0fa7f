"""Who runs a job's items: the kernel, or a pool of processes here or on a Dask cluster. And joblib's way to them."""
