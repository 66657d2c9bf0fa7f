"""The default pool, and the defaults that `%workers start` sets for it."""

import atexit
import functools
import os
from dataclasses import dataclass, field

from parallel_magics import system
from parallel_magics.options import Options
from parallel_magics.pool.engine import Engine

_quota = functools.cache(system.cpu_quota)


def usable_cpus() -> int:
    return min(system.allowed_cpus(), _quota())


@dataclass
class DefaultPool:
    engine: Engine = field(default_factory=Engine)
    defaults: Options = field(default_factory=Options)

    def shape(self, options: Options) -> tuple[int, int]:
        """The number of workers, and of threads in each."""
        cpus = usable_cpus()
        workers = options.workers or self.defaults.workers or cpus
        return workers, options.threads or self.defaults.threads or max(1, cpus // workers)

    def start(self, options: Options) -> None:
        self.defaults = options
        engine = self.engine
        engine.pump(0)
        engine.resize(self.shape(options)[0])
        while not all(worker.pid for worker in list(engine.workers.values())):
            engine.pump(0.05)
        if not engine.workers and engine.last_error:
            raise engine.last_error

    def stop(self) -> None:
        self.defaults = Options()
        self.engine.stop()

    def _after_fork(self) -> None:
        self.engine.disown()
        self.engine = Engine()


pool = DefaultPool()
atexit.register(pool.stop)
os.register_at_fork(after_in_child=pool._after_fork)
