"""Hooks that accept a Dask client as a pool and register our joblib backend, without importing either library."""

from typing import Any

from parallel_magics.jobs import pools
from parallel_magics.patches import Patches
from parallel_magics.transfer.kinds import loaded
from parallel_magics.worker.environment.imports import importer

_patches = Patches()


def install() -> None:
    """Accept Dask clients as pools, and register our joblib backend once joblib is imported. Safe to repeat."""
    if _dask_pool not in pools.cluster_pools:
        pools.cluster_pools.append(_dask_pool)
    if not _patches.are_applied:
        importer.patch_when_imported("joblib", _register_backend, _patches)


def _register_backend(joblib: Any) -> None:
    joblib.register_parallel_backend("parallel_magics", _backend)
    _patches.on_undo(joblib.parallel.BACKENDS.pop, "parallel_magics", None)


def _dask_pool(pool: object) -> pools.PoolChoice | None:
    """Return the pool on the cluster if `pool` is a Dask client, and otherwise None."""
    if not isinstance(pool, loaded("distributed", "Client")):
        return None
    from parallel_magics.backends.dask.cluster import choose_pool

    return choose_pool(pool)


def _backend(**options: Any) -> Any:
    """Create our joblib backend, whose module is imported only when joblib asks for it."""
    from parallel_magics.backends.joblib_ import Backend

    return Backend(**options)
