"""The kernel's side of running a pool's initializer in each worker."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from parallel_magics.backends.processes.spec import make_spec
from parallel_magics.errors import ParallelError, headline
from parallel_magics.jobs import randomness
from parallel_magics.jobs.pools import PoolChoice
from parallel_magics.jobs.reporting.output import Output
from parallel_magics.options import Options
from parallel_magics.transfer.adapters import multiprocessing_
from parallel_magics.transfer.reducers.inheritance import InheritedResources
from parallel_magics.transfer.segment import Segment
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.home import ARGUMENTS, INITIALIZER
from parallel_magics.worker.mapping import MapTask
from parallel_magics.worker.messages import Initialize, Initialized


class BrokenPool(ParallelError, BrokenProcessPool):
    """Raised when the initializer fails. It is also a `BrokenProcessPool`, which existing code catches."""


class Initializer:
    """Packs a pool's initializer once, for each new worker to run, and turns its failure into the pool's error."""

    def __init__(self, function: Callable[..., object], arguments: Iterable[Any], choice: PoolChoice) -> None:
        # `inherited` holds the resources in the arguments, such as queues, that each new worker inherits.
        self.inherited, self.call = InheritedResources(), (function, arguments := tuple(arguments))
        self.shared = shared = SharedData(vars(sys.modules["__main__"]))
        shared.reducers = self.inherited.reducer_for
        try:
            with multiprocessing_.spawning(self.inherited):
                shared.add({ARGUMENTS: arguments, INITIALIZER: function})
        except BaseException:
            self.inherited.close()
            raise
        shared.add_patches()
        task = MapTask(label=INITIALIZER, star=True, by_reference=False, local=tuple(shared.written))
        self._spec = make_spec(
            task, choice, Options(), entropy=randomness.unique(), checks_changes=False, may_be_eager=False
        )

    def command(self) -> tuple[Initialize, list[Segment]]:
        """Return the message that makes a new worker run the initializer, and the segments to send with it."""
        message = Initialize(spec=self._spec, shares=self.shared.parcels, mapped=self.shared.segment.fd is not None)
        return message, [self.shared.segment, *self.inherited.descriptors]

    def conclude(self, message: Initialized, memory: memoryview | None) -> ParallelError | None:
        """Show the initializer's output from one worker, and return the pool's error if the initializer raised."""
        output = Output(self._spec.output_limit)
        output.add(message.events)
        output.show_item(0)
        if message.failure is None:
            return None
        try:
            cause = self.shared.open(message.failure, memory)
        except (Exception, SystemExit) as trouble:
            cause = trouble
        error = self.failed(f"The pool's initializer raised {headline(cause)}")
        error.__cause__ = cause
        return error

    def failed(self, words: str) -> ParallelError:
        """Return the error that breaks the pool, with `words` as its cause."""
        return BrokenPool(f"{words}\nFix the initializer, and make a new pool.")
