"""Chooses the workers of a job: a pool of the user's own, or the default pool."""

import sys
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.options import Options
from parallel_magics.pool import gpus
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.local import LocalEngine
from parallel_magics.transfer.origin import own_file
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Gpu

_QUICK = {*sys.stdlib_module_names, "__main__", "parallel_magics"}  # modules that are quick to import


class PoolChoice(NamedTuple):
    """The pool that a job runs on, and how much of it the job gets."""

    engine: Engine
    workers: int
    threads: int  # in each worker

    def get_ready(self, modules: Collection[str]) -> float:
        """Prepare the workers for a job with these modules, and leave a core to the kernel meanwhile.

        Returns about how many seconds that job would wait for them now.
        """
        return self.engine.get_ready(self.workers, _slow(modules), at_once=max(1, shape(None, None, ())[0] - 1))

    def is_cold(self, modules: Collection[str]) -> bool:
        """Return whether local workers would have to start, or to import a library that none of them has yet.

        A candidate loop with little work then stays in the kernel, since it would not repay that delay.
        """
        workers = list(self.engine.workers.values())
        known = {name.partition(".")[0] for worker in workers for name in list(worker.modules)}
        return self.engine.is_local and not (workers and known >= {name.partition(".")[0] for name in _slow(modules)})

    def shared_data(
        self,
        namespace: dict[str, Any],
        local: Collection[str] = (),
        carried: Collection[str] = (),
        data_cache: bool = True,
    ) -> SharedData:
        """Create the shared data for a job on this pool, without the variables that the pool's initializer sets."""
        if self.engine.setup is None:
            return SharedData(namespace, local, carried, uses_cache=data_cache and self.engine.is_local)
        theirs = self.engine.setup.shared
        shared = SharedData(namespace, {*local, *theirs.written}, carried, uses_cache=data_cache)
        shared.modules_seen.update(theirs.own_modules)
        return shared


def _slow(modules: Collection[str]) -> list[str]:
    """Return those of the modules that may be slow to import: the third-party libraries that the kernel has loaded."""
    libraries = (name for name in modules if name.partition(".")[0] not in _QUICK and name in sys.modules)
    return sorted(name for name in libraries if not own_file(sys.modules[name]))


def setup_of(options: Options) -> tuple[dict[str, Any], set[str]]:
    """Return the initializer of the job's `pm.Pool`, and the names of the variables that it sets.

    The initializer and its arguments are in a dict, under a label for messages. Both results are empty without one.
    With `keep`, the initializer is part of the version under which results are saved.
    """
    setup = options.pool._choice().engine.setup if isinstance(options.pool, OwnWorkers) else None
    return ({"the pool's initializer": setup.call}, setup.shared.written) if setup else ({}, set())


class OwnWorkers:
    """The base class of `pm.Pool`, by which this module recognises one in the `pool` option."""

    def _choice(self) -> PoolChoice:
        """Return the pool's workers, for a job that names it in its `pool` option."""
        raise NotImplementedError


# Functions that recognise other values of the `pool` option, such as a Dask client. `backends.hooks` adds them.
cluster_pools: list[Callable[[object], PoolChoice | None]] = []


def shape(workers: int | None, threads: int | None, pinned: tuple[Gpu, ...]) -> tuple[int, int]:
    """Return the number of workers and of threads in each, filling in defaults from the CPUs and the pinned GPUs."""
    cpus = system.machine.usable_cpus()
    workers = max(1, cpus + 1 + workers) if workers and workers < 0 else workers or len(pinned) or cpus
    return workers, threads or max(1, cpus // workers)


def choose_pool(options: Options) -> PoolChoice:
    """Return the pool that the options ask for: the default one, a `pm.Pool` or a cluster."""
    if options.pool is None:
        return pool.choose(options)
    if isinstance(options.pool, OwnWorkers):
        choice, whose = options.pool._choice(), "Give those to pm.Pool instead."
    elif found := next(filter(None, (find(options.pool) for find in cluster_pools)), None):
        choice, whose = found, "It has one for each thread of a Dask worker."
    else:
        kind = type(options.pool)
        raise TypeError(
            f"pool takes a pm.Pool or a Dask Client, not a {kind.__module__}.{kind.__name__}".replace("builtins.", "")
            + ". Pass Client(cluster)." * kind.__name__.endswith("Cluster")
        )
    if options.gpus is not None or options.workers not in (None, -1, choice.workers):
        raise ValueError(f"The pool sets the number of workers and their GPUs. {whose}")
    return choice._replace(threads=options.threads or choice.threads)


class DefaultPool:
    """The workers that jobs get unless they name a pool.

    A worker cannot change its GPU, so workers that are pinned to GPUs have an engine of their own.
    """

    def __init__(self) -> None:
        self.defaults = Options()  # from `%workers start`
        self._plain, self._pinned = LocalEngine(), LocalEngine()
        self._lock = threading.Lock()

    @property
    def engines(self) -> list[Engine]:
        """Both engines of the default pool, for `stop` to end and for `%workers` to list."""
        return [self._plain, self._pinned]

    def choose(self, options: Options) -> PoolChoice:
        """Return the engine, worker count and thread count for a job, from its options or else the defaults."""
        publisher.start()  # the board must exist before a worker starts, since each writes its status there
        pinned = gpus.resolve(options.gpus or self.defaults.gpus)
        engine = self._pinned_to(pinned) if pinned else self._plain
        defaults = self.defaults if options.gpus in (None, self.defaults.gpus) else Options()
        workers, threads = shape(options.workers or defaults.workers, options.threads or defaults.threads, pinned)
        return PoolChoice(engine=engine, workers=workers, threads=threads)

    def _pinned_to(self, pinned: tuple[Gpu, ...]) -> Engine:
        """Return the engine whose workers are pinned to these GPUs, replacing one that is pinned to others."""
        with self._lock:
            if pinned != self._pinned.gpus:
                old, self._pinned = self._pinned, LocalEngine(pinned)
                old.retired = True
                if not old.accounts:
                    old.stop()
            return self._pinned

    def start(self, options: Options) -> None:
        """Make these options the defaults, start the workers, and wait until they are ready."""
        gpus.resolve(options.gpus)  # raises for invalid GPUs, before they become the default
        self.defaults = options
        engine, workers, _ = self.choose(options)
        engine.pump(0)
        engine.resize(workers)
        while not all(worker.ready for worker in list(engine.workers.values())):
            engine.pump(0.05)
        if not engine.workers and engine.last_error:
            self.defaults = Options()
            raise engine.last_error
        publisher.ring()

    def preload(self, modules: list[str], launcher_only: bool = False) -> bool:
        """Have idle workers or the launcher import these modules in advance. Return whether any does."""
        return self._plain.preload(modules, launcher_only)

    def forget_preloads(self) -> None:
        """Stop the launcher if it has no workers, so that the next one imports its libraries afresh.

        This is called after a cell's import has failed, since the user may now install another release.
        """
        if not self._plain.workers:
            self._plain.stop()

    def stop(self) -> None:
        """Stop all workers, and forget the defaults from `%workers start`."""
        self.defaults = Options()
        for engine in self.engines:
            engine.stop()
        publisher.ring()


pool = DefaultPool()
system.processes.on_fork(lambda: DefaultPool.__init__(pool))
