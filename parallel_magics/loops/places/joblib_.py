"""A library's own joblib loop, such as a search of scikit-learn's, as a place."""

import ast
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

from parallel_magics.loops.places.place import Place
from parallel_magics.loops.planning.forms import Form, Shape
from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import sklearn_
from parallel_magics.worker.environment.imports import importer

_FOR_JOBLIB = ("backend", "require", "verbose", "timeout")


def _run(task: sklearn_.Task) -> Any:
    function, arguments, keywords = task
    return function(*arguments, **keywords)


class JoblibLoops:
    """While it is open, a `Parallel` whose `n_jobs` is left unset gives its tasks to a place."""

    def __init__(self, new_place: Callable[[Form, str], Place], namespace: dict[str, Any]) -> None:
        self._new_place, self._namespace, self._undo = new_place, namespace, Patches()
        self._unset: WeakSet[Any] = WeakSet()
        self._places: dict[object, Place] = {}
        hook = self._wrap
        self._undo.on_undo(importer.forget_hook, "joblib", hook)
        importer.when_imported("joblib", hook)

    def close(self) -> None:
        self._undo.undo()

    def _wrap(self, joblib: Any) -> None:
        cls = joblib.Parallel
        make, call = cls.__init__, cls.__call__

        @functools.wraps(make)
        def made(parallel: Any, *arguments: Any, **keywords: Any) -> None:
            make(parallel, *arguments, **keywords)
            is_unset = keywords.get("n_jobs", next(iter(arguments), None)) is None and len(arguments) <= 1
            if is_unset and parallel.n_jobs == 1 and not any(map(keywords.get, _FOR_JOBLIB)):
                self._unset.add(parallel)

        @functools.wraps(call)
        def called(parallel: Any, tasks: Iterable[Any]) -> Any:
            if parallel not in self._unset or parallel.return_generator:
                return call(parallel, tasks)
            return self._values(tasks, functools.partial(call, parallel))

        self._undo.set(cls, "__init__", made)
        self._undo.set(cls, "__call__", called)

    def _values(self, tasks: Iterable[Any], plainly: Callable[[Iterable[Any]], list[Any]]) -> list[Any]:
        frame: Any = sys._getframe(2)
        callers = []
        while frame and frame.f_globals is not self._namespace:
            callers.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        if frame is None:
            return plainly(tasks)
        key = (*callers[:3], frame.f_code, frame.f_lineno)
        if key not in self._places:
            line = ast.Pass(lineno=frame.f_lineno, end_lineno=frame.f_lineno, col_offset=0)
            self._places[key] = self._new_place(Form(Shape.MAP, line), frame.f_code.co_filename)
        if not (place := self._places[key]).enter():
            return plainly(tasks)
        iterator = map(sklearn_.lightened, tasks)  # as many as a search has are listed, so that their number is known
        listed = list(itertools.islice(iterator, 1000))
        tasks = listed if len(listed) < 1000 else itertools.chain(listed, iterator)
        return list(place.values(tasks, functools.partial(map, _run), frame, None, _run))
