"""The task of a map: call one function on each item."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from parallel_magics.errors import brief
from parallel_magics.worker.messages import Change
from parallel_magics.worker.session import ChunkResults, Session
from parallel_magics.worker.tries.journal import Edited


class FunctionItem(NamedTuple):
    """An item that brings its own function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __repr__(self) -> str:
        arguments = [*map(brief, self.args), *(f"{name}={brief(value)}" for name, value in self.kwargs.items())]
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}({', '.join(arguments)})"


def make_call(call: FunctionItem) -> Any:
    """Make the call that an item describes. This is the function that is mapped over `FunctionItem` objects."""
    return call.function(*call.args, **call.kwargs)


class JoblibTasks(NamedTuple):
    """A batch of tasks that joblib submits as one call, with a name to display."""

    run: Any
    name: str

    def __repr__(self) -> str:
        return self.name


def joblib_tasks(tasks: JoblibTasks) -> Any:
    """Run one batch of joblib's tasks. This is the function that is mapped over the batches."""
    return tasks.run()


class MapTask(NamedTuple):
    """Says which function of the shared data to call on each item, and how."""

    label: str  # the function's label in the shared data
    star: bool  # whether to unpack each item into arguments, as `starmap` does
    by_reference: bool  # whether an item that is returned unchanged resolves to the kernel's original object
    local: tuple[str, ...] = ()
    cure: str = "Return plain data instead. Keep what must stay in a worker with pm.per_worker(factory)."

    def label_values(self, values: list[Any]) -> dict[str, Any]:
        """Name an item's result, for the error message when it cannot be sent."""
        return {"result": values[0]}

    def start(self, session: Session) -> "_MapRunner":
        """Return the `Runner` that runs this map's items in a worker."""
        return _MapRunner(self, session)


class _MapRunner:
    """Calls the function on each item of a block."""

    def __init__(self, task: MapTask, session: Session) -> None:
        self._task, self._session, self._function = task, session, session.roots[task.label]
        self._reported = False

    def begin(self, work: ChunkResults) -> None:
        """Start a chunk, whose items will add their results to `work`."""
        self._work = work
        work.as_copies = not self._task.by_reference

    def run(self, items: Sequence[Any], start: int) -> None:
        """Call the function on a block of items. Each loop stores the item's index in the lane, as `running[0]`."""
        function, values, running = self._function, self._work.values, self._work.running
        if journal := self._session.journal:
            for running[0], item in enumerate(items, start):
                values.append(Edited(self._run_watched(running[0], item), journal.take_edits()))
        elif self._work.mutable:
            for running[0], item in enumerate(items, start):
                values.append(self._run_watched(running[0], item))
        elif self._task.star:
            for running[0], item in enumerate(items, start):
                values.append(function(*item))
        else:
            for running[0], item in enumerate(items, start):
                values.append(function(item))

    def _run_watched(self, index: int, item: Any) -> Any:
        """Call the function on an item. If that mutates the item, report it once, and send results back as copies."""
        session = self._session
        watch = session.watch_item(item)
        result = self._function(*item) if self._task.star else self._function(item)
        changed = watch.changed()
        if changed and not self._reported:
            self._reported = True
            kind = type(changed[0][0] if isinstance(item, tuple) else item)
            session.changes.add(Change(variable=None, type_name=kind.__name__, item=index))
        if changed:
            self._work.as_copies = True
        return result

    def answer(self, question: object, segment: object) -> None:
        pass  # part of `Runner`, but a map has nothing to tell the kernel besides its results
