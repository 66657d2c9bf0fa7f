"""Treats a library's own joblib loop, such as a scikit-learn parameter search, as a candidate loop."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from parallel_magics.loops.candidates.applies import CandidateSource
from parallel_magics.transfer.adapters import sklearn_

_FOR_JOBLIB = ("backend", "require", "verbose", "timeout")  # a `Parallel` with any of these options is left to joblib


def watch(candidates: CandidateSource, joblib: Any) -> None:
    """Patch `joblib.Parallel`, so that one whose `n_jobs` is unset gives its tasks to a candidate loop."""
    cls, unset = joblib.Parallel, WeakSet[Any]()
    make, call = cls.__init__, cls.__call__

    @functools.wraps(make)
    def made(parallel: Any, *arguments: Any, **keywords: Any) -> None:
        make(parallel, *arguments, **keywords)
        is_unset = keywords.get("n_jobs", next(iter(arguments), None)) is None and len(arguments) <= 1
        if is_unset and parallel.n_jobs == 1 and not any(map(keywords.get, _FOR_JOBLIB)):
            unset.add(parallel)

    @functools.wraps(call)
    def called(parallel: Any, tasks: Iterable[Any]) -> Any:
        if parallel not in unset or parallel.return_generator or not (entry := candidates.enter()):
            return call(parallel, tasks)
        iterator = map(sklearn_.lightened, tasks)  # list the first 1,000, so that a typical search has a known length
        listed = list(itertools.islice(iterator, 1000))
        tasks = listed if len(listed) < 1000 else itertools.chain(listed, iterator)
        run = sklearn_.run_task
        return list(entry[0].values(tasks, functools.partial(map, run), entry[1], None, run))

    candidates.patches.set(cls, "__init__", made)
    candidates.patches.set(cls, "__call__", called)
