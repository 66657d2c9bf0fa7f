"""Makes Dask clients and joblib's name for us work, without importing either library."""

from typing import Any

from parallel_magics.jobs import pools
from parallel_magics.transfer.kinds import loaded
from parallel_magics.worker.environment.imports import importer


def install() -> None:
    pools.cluster_pools.append(_dask_pool)
    importer.install()
    importer.when_imported("joblib", lambda joblib: joblib.register_parallel_backend("parallel_magics", _backend))


def _dask_pool(pool: object) -> pools.PoolChoice | None:
    if not isinstance(pool, loaded("distributed", "Client")):
        return None
    from parallel_magics.backends.dask.cluster import choose_pool

    return choose_pool(pool)


def _backend(**options: Any) -> Any:
    from parallel_magics.backends.joblib_ import Backend

    return Backend(**options)
