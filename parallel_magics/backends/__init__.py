"""The backends that run a job's items: the kernel, its threads, and worker processes here or on a Dask cluster.

The adapter for joblib is here too.
"""
