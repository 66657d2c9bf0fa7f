"""Each pool behind one interface, with two workers and its own default chunking."""

import functools
import importlib
import logging

WORKERS = 2


class Peer:
    """Constructing one only imports its library. `start` is part of the time to the first result."""

    def start(self):
        pass

    def map(self, fn, items):
        raise NotImplementedError

    def map_with(self, fn, array, items):
        """Call `fn(array, item)`, passing the array in the way that the library recommends."""
        return self.map(functools.partial(fn, array), items)

    def stop(self):
        pass


class Plain(Peer):
    def map(self, fn, items):
        return [fn(item) for item in items]


class ParallelMagics(Peer):
    def __init__(self):
        import IPython

        import parallel_magics

        self.map = functools.partial(parallel_magics.map, workers=WORKERS)
        self.stop = functools.partial(IPython.get_ipython().run_line_magic, "workers", "stop")


class Standard(Peer):
    """A class with the interface of `multiprocessing.Pool` or of `ProcessPoolExecutor`."""

    def __init__(self, module, name):
        self.make = getattr(importlib.import_module(module), name)

    def start(self):
        self.pool = self.make(WORKERS)
        self.stop = getattr(self.pool, "terminate", None) or self.pool.shutdown

    def map(self, fn, items):
        if hasattr(self.pool, "submit"):
            return [future.result() for future in [self.pool.submit(fn, item) for item in items]]
        return self.pool.map(fn, items)


class Joblib(Peer):
    def __init__(self):
        import joblib

        self.joblib = joblib

    def map(self, fn, items):
        return self.joblib.Parallel(WORKERS)(self.joblib.delayed(fn)(item) for item in items)

    def map_with(self, fn, array, items):
        return self.joblib.Parallel(WORKERS)(self.joblib.delayed(fn)(array, item) for item in items)

    def stop(self):
        self.joblib.externals.loky.get_reusable_executor().shutdown()


class Mpire(Peer):
    map_with = None  # it keeps its first copy of the array, and so would miss a change

    def __init__(self):
        import mpire

        self.library = mpire

    def start(self):
        self.pool = self.library.WorkerPool(WORKERS, use_dill=True, keep_alive=True)
        self.stop = self.pool.terminate

    def map(self, fn, items):
        return self.pool.map(fn, items, concatenate_numpy_output=False)


class Ipyparallel(Peer):
    def __init__(self):
        import ipyparallel

        self.library = ipyparallel

    def start(self):
        cluster = self.library.Cluster(n=WORKERS, log_level=logging.ERROR)
        self.view, self.stop = cluster.start_and_connect_sync(activate=False)[:], cluster.stop_cluster_sync
        self.view.use_cloudpickle().get()

    def map(self, fn, items):
        return self.view.map_sync(fn, items)

    def map_with(self, fn, array, items):
        self.view.push({"array": array}, block=True)
        return self.view.map_sync(fn, [self.library.Reference("array")] * len(items), items)


class Dask(Peer):
    def __init__(self):
        import distributed

        self.library = distributed

    def start(self):
        self.client = self.library.Client(
            n_workers=WORKERS, threads_per_worker=1, dashboard_address=None, silence_logs=logging.CRITICAL
        )
        self.stop = self.client.shutdown

    def map(self, fn, items):
        return self.client.gather(self.client.map(fn, items, pure=False))

    def map_with(self, fn, array, items):
        shared = self.client.scatter(array, broadcast=True, hash=False)
        return self.client.gather([self.client.submit(fn, shared, item, pure=False) for item in items])


PEERS = {
    "parallel-magics": ParallelMagics,
    "joblib": Joblib,
    "multiprocess": functools.partial(Standard, "multiprocess", "Pool"),
    "mpire": Mpire,
    "ipyparallel": Ipyparallel,
    "Dask": Dask,
    "plain Python": Plain,
    "`pm.Pool`": functools.partial(Standard, "parallel_magics", "Pool"),
    "`multiprocessing.Pool`": functools.partial(Standard, "multiprocessing", "Pool"),
    "`pm.Executor`": functools.partial(Standard, "parallel_magics", "Executor"),
    "`ProcessPoolExecutor`": functools.partial(Standard, "concurrent.futures", "ProcessPoolExecutor"),
}
