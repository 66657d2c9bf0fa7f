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

_QUICK = {*sys.stdlib_module_names, "__main__", "parallel_magics"}  # to import


class PoolChoice(NamedTuple):
    """The pool that a job runs on, and how much of it the job gets."""

    engine: Engine
    workers: int
    threads: int  # in each

    def get_ready(self, modules: Collection[str]) -> float:
        """Prepare the workers for a job with these modules, and leave a core to the kernel meanwhile.

        Returns about how many seconds that job would wait for them now.
        """
        return self.engine.get_ready(self.workers, _slow(modules), at_once=max(1, shape(None, None, ())[0] - 1))

    def is_cold(self, modules: Collection[str]) -> bool:
        """Whether workers would have to start, or to import a library that no job has needed yet."""
        workers = list(self.engine.workers.values())
        known = {name.partition(".")[0] for worker in workers for name in list(worker.modules)}
        return self.engine.is_local and not (workers and known >= {name.partition(".")[0] for name in _slow(modules)})

    def shared_data(
        self, namespace: dict[str, Any], local: Collection[str] = (), carried: Collection[str] = (), spares: bool = True
    ) -> SharedData:
        """What the pool's initializer sets in the workers is not sent."""
        if self.engine.setup is None:
            return SharedData(namespace, local, carried, uses_spares=spares and self.engine.is_local)
        theirs = self.engine.setup.shared
        shared = SharedData(namespace, {*local, *theirs.written}, carried, uses_spares=spares)
        shared.modules_seen.update(theirs.own_modules)
        return shared


def _slow(modules: Collection[str]) -> list[str]:
    """Those that may take long to import."""
    libraries = (name for name in modules if name.partition(".")[0] not in _QUICK and name in sys.modules)
    return sorted(name for name in libraries if not own_file(sys.modules[name]))


def setup_of(options: Options) -> tuple[dict[str, Any], set[str]]:
    """What the initializer of the job's pool is and takes, and the variables that it sets."""
    setup = options.pool._choice().engine.setup if isinstance(options.pool, OwnWorkers) else None
    return ({"the pool's initializer": setup.call}, setup.shared.written) if setup else ({}, set())


class OwnWorkers:
    """The base of what the `pool` option takes."""

    def _choice(self) -> PoolChoice:
        raise NotImplementedError


cluster_pools: list[Callable[[object], PoolChoice | None]] = []  # the layer above adds its kinds of pool


def shape(workers: int | None, threads: int | None, pinned: tuple[Gpu, ...]) -> tuple[int, int]:
    cpus = system.machine.usable_cpus()
    workers = max(1, cpus + 1 + workers) if workers and workers < 0 else workers or len(pinned) or cpus
    return workers, threads or max(1, cpus // workers)


def choose_pool(options: Options) -> PoolChoice:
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
        )
    if options.gpus is not None or options.workers not in (None, -1, choice.workers):
        raise ValueError(f"The pool sets the number of workers and their GPUs. {whose}")
    return choice._replace(threads=options.threads or choice.threads)


class DefaultPool:
    """The workers that jobs get unless they name a pool. A worker cannot change its GPU, so pinned ones are apart."""

    def __init__(self) -> None:
        self.defaults = Options()  # from `%workers start`
        self._plain, self._pinned = LocalEngine(), LocalEngine()
        self._lock = threading.Lock()

    @property
    def engines(self) -> list[Engine]:
        return [self._plain, self._pinned]

    def choose(self, options: Options) -> PoolChoice:
        publisher.start()  # before any worker, whose page goes on the board
        pinned = gpus.resolve(options.gpus or self.defaults.gpus)
        engine = self._pinned_to(pinned) if pinned else self._plain
        defaults = self.defaults if options.gpus in (None, self.defaults.gpus) else Options()
        workers, threads = shape(options.workers or defaults.workers, options.threads or defaults.threads, pinned)
        return PoolChoice(engine=engine, workers=workers, threads=threads)

    def _pinned_to(self, pinned: tuple[Gpu, ...]) -> Engine:
        with self._lock:
            if pinned != self._pinned.gpus:
                old, self._pinned = self._pinned, LocalEngine(pinned)
                old.retired = True
                if not old.accounts:
                    old.stop()
            return self._pinned

    def start(self, options: Options) -> None:
        gpus.resolve(options.gpus)  # a mistake must not become the default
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
        return self._plain.preload(modules, launcher_only)

    def forget_preloads(self) -> None:
        if not self._plain.workers:
            self._plain.stop()

    def stop(self) -> None:
        self.defaults = Options()
        for engine in self.engines:
            engine.stop()
        publisher.ring()


pool = DefaultPool()
system.processes.on_fork(lambda: DefaultPool.__init__(pool))
