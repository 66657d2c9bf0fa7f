"""Runs the calls of Hugging Face's `Dataset.map` in workers. The library still makes the calls and the result."""

import functools
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any

from parallel_magics.loops.candidates import applies
from parallel_magics.loops.worker.arguments import DatasetRows, Example
from parallel_magics.transfer.kinds import loaded

# With any other option, the library calls the function in a way of its own.
_KNOWN = {
    *("function", "with_indices", "batched", "batch_size", "drop_last_batch", "remove_columns", "keep_in_memory"),
    *("load_from_cache_file", "writer_batch_size", "features", "fn_kwargs", "desc"),
}


def takes(method: Any) -> bool:
    """Return whether this is the `map` method of a `Dataset` or `DatasetDict`, whose calls `call` handles."""
    is_dataset = type(getattr(method, "__self__", None)) in loaded("datasets", "Dataset", "DatasetDict")
    return is_dataset and method.__name__ == "map"


def call(candidate: applies.Sharer, method: Any, frame: FrameType, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `map` with a stand-in for the user's function, or unchanged if its options are not supported."""
    options, dataset = dict(zip(["function"], arguments, strict=False)) | keywords, method.__self__
    function = options.get("function")
    is_known = len(options) == len(arguments) + len(keywords) and _KNOWN.issuperset(options)
    if not (is_known and applies.is_python(function)) or inspect.iscoroutinefunction(function):
        return method(*arguments, **keywords)
    if isinstance(dataset, Mapping):
        return type(method.__self__)(
            {name: call(candidate, each.map, frame, **options) for name, each in dataset.items()}
        )
    if dataset.format["type"] is not None:
        return method(**options)
    calls = _Calls(candidate, frame, dataset, options)
    try:
        return method(**options | {"function": calls.stand_in, "with_indices": True})
    finally:
        calls.close()


class _StandIn(functools.partial[Any]):
    """A stand-in whose pickle holds only `original`, since the library names its cache after that pickle."""

    original: tuple[Any, bool]  # the user's function, and the user's value of `with_indices`

    def __reduce__(self) -> Any:
        return tuple, (self.original,)


class _Calls(applies.Calls):
    """Receives the calls of one `Dataset.map`.

    Each call comes with the index of its row or the indices of its batch, which match it to a worker's answer.
    """

    def __init__(self, candidate: applies.Sharer, frame: FrameType, dataset: Any, options: dict[str, Any]) -> None:
        size = options.get("batch_size", 1000) if options.get("batched") else 1
        self._size = size if size and size > 0 else max(1, len(dataset))
        is_dropped = options.get("batched") and options.get("drop_last_batch")
        self._starts = range(0, len(dataset) - (self._size - 1 if is_dropped else 0), self._size)
        self._rows = DatasetRows(options["function"], dataset, options, self._size)
        super().__init__(candidate, frame, dataset, self._rows.call, by_rows=True)
        self.stand_in = _StandIn(self._timed)
        self.stand_in.original = options["function"], bool(options.get("with_indices"))

    def _total(self) -> int:
        """Return how many calls `map` will make: one for each row or batch."""
        return len(self._starts)

    def _start(self, argument: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Offer the remaining rows or batches to workers. Return False if the workers are not ready."""
        starts = self._starts[self._done :]
        return self._share(self._rows, starts, starts)

    def _answer(self, row: Any, /, *more: Any, **keywords: Any) -> Any:
        """Return a worker's result for this row or batch, and repeat its edits. Without one, run the rest here."""
        for (changes, value), start in self._answers:
            if start == (more[0][0] if isinstance(more[0], list) else more[0]):
                Example.apply(changes, row)
                return row if type(value) is Example else value
            break
        self._pass_to(self._function)
        return self._function(row, *more, **keywords)
