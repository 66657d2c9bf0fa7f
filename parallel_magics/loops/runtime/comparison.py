"""Lets `Comparison` check a loop's iterations, by comparing a worker's record with one made in the kernel."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from parallel_magics.backends.checks.comparison import Comparison
from parallel_magics.callbacks import do_nothing
from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.loops.worker.task import HELPERS
from parallel_magics.transfer.pickling import Loose


def comparison_for(program: Program, variables: Variables) -> Comparison:
    """Return a `Comparison` that can repeat the workers' side of an iteration in the kernel."""

    def record_of(index: int, item: Any) -> list[Any]:
        """Run the workers' code for one item in the kernel, and return the steps that it records, unapplied."""
        values, scope, ignore = list[Any](), dict(variables.merged()), [do_nothing] * len(program.task.temporaries)
        # These match the parameters of the generated worker function. Only the recording of values has an effect.
        recording: tuple[Any, ...] = [0], values, values.extend, None, do_nothing
        helpers = *HELPERS, scope.get, do_nothing, lambda path: path, enumerate, len
        FunctionType(program.worker, scope)((item,), index, *recording, *helpers, *ignore)
        return values

    def records_in(result_range: ResultRange) -> Iterator[list[Any]]:
        """Yield each iteration's recorded steps from a worker's results, until one has changed its item."""
        start = 0
        while start < len(result_range.values):
            record = result_range.values[start : (start := program.task.offset_of(result_range.values, 1, start))]
            if any(type(each) is Loose for each in record):  # the iteration changed its item, so it must not run again
                return
            yield record

    return Comparison(record_of, records_in)
