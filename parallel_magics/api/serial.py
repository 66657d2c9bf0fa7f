"""A map that runs in this process: with `serial=True`, or inside a worker, so that processes do not multiply."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from parallel_magics.errors import Failure, ParallelError
from parallel_magics.jobs import failures, functions
from parallel_magics.jobs.input import sources
from parallel_magics.jobs.record import Job
from parallel_magics.jobs.reporting.timeline import Timeline
from parallel_magics.options import Options


class SerialJob(Job):
    def __init__(self, fn: Any, items: Iterable[Any], star: bool, options: Options, stream: bool) -> None:
        super().__init__(functions.label_of(fn, {})[0], Timeline())
        self._fn, self._today, self._star, self._options, self._stream = fn, functions.follow(fn), star, options, stream
        self._items, self._taken = iter(items), 0
        self._input, self._passed = self._items, sources.InputErrors()
        self._owed: deque[tuple[int, Any]] = deque()
        self._values: dict[int, Any] = {}

    @property
    def results(self) -> dict[int, Any]:
        return dict(self._values)

    def start(self) -> Any:
        self._make_latest()
        if self._stream:
            return self._to_stream()
        with self._running():
            while outcome := self._step():
                if outcome[0] not in self._failures:
                    self._values[outcome[0]] = outcome[1]
        self._list_failures()
        return [value for _, value in sorted({**self._values, **self._failures}.items())]

    def _to_stream(self) -> Iterator[Any]:
        while outcome := self._step():
            yield outcome[1]
        self._list_failures()

    def _list_failures(self) -> None:
        if self._failures:
            failures.list_failures(self._label, self.failures, self._taken, is_loop=False)

    def _resume(self) -> Any:
        self._fn = self._today()
        if not self._stream:
            failed = {each.index: each.item for each in self.failures if each.index not in self._passed.places}
            self._owed = deque(sorted((failed | dict(self._owed)).items()))
        for index, _ in self._owed:
            self._failures.pop(index, None)
        return self.start()

    def _step(self) -> tuple[int, Any] | None:
        try:
            if not self._owed and not self._take():
                return None
        except Exception as error:
            if self._options.errors == "raise":
                raise
            return self._let_pass(error)
        index, item = self._owed[0]
        for tries_left in reversed(range(self._options.retries + 1)):
            try:
                value = self._fn(*item) if self._star else self._fn(item)
                break
            except Exception as error:
                if not tries_left:
                    value = self._failures[index] = Failure(index, item, error)
                    if self._options.errors == "raise":
                        raise
        self._owed.popleft()
        return index, value

    def _let_pass(self, error: Exception) -> tuple[int, Failure]:
        """The input's error takes the place of an item, as it does on a pool."""
        index, self._taken = self._taken, self._taken + 1
        self._failures[index] = Failure(index, None, error)
        self._items = self._input if self._passed.add(error, index, self._input) else iter(())
        return index, self._failures[index]

    def _take(self) -> bool:
        items, self._items = self._items, iter(_unreadable, None)
        for item in items:
            self._owed.append((self._taken, item))
            self._taken += 1
            break
        self._items = items
        return bool(self._owed)


def _unreadable() -> None:
    raise ParallelError("The input has raised an exception, so it cannot be read on.")
