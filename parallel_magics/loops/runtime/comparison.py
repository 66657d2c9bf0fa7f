"""Compares one iteration's record with what the kernel itself makes of it.

No list of libraries is whole. A call may have set something inside one, which workers then lack.
"""

import contextlib
import io
import logging
import math
import warnings
from types import FunctionType
from typing import Any

from parallel_magics.jobs.run import Setback
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.worker.task import HELPERS
from parallel_magics.transfer.kinds import ATOMS, dataframe_types, loaded

LEAST_ITEMS, QUICK_SECONDS = 20, 0.002  # one item more is a small part of such a job, or of no account in any
_SAMPLE = 1000
DIFFERS = Setback(
    "an item gives another result in a worker than in the kernel",
    "If a call has set something inside a library, make that call in the loop's function too.",
)


def differs_in_kernel(program: Program, variables: dict[str, Any], index: int, item: Any, record: list[Any]) -> bool:
    """Only a part on which two runs in the kernel agree counts, since a result may hold a time."""
    try:
        first = _record_of(program, variables, index, item)
        return _differs(record, first, first) and _differs(record, first, _record_of(program, variables, index, item))
    except Exception:  # which says nothing about the worker's result
        return False


def _record_of(program: Program, variables: dict[str, Any], index: int, item: Any) -> list[Any]:
    values, scope, ignore = list[Any](), dict(variables), [bool] * len(program.task.temporaries)
    recording: tuple[Any, ...] = [0], values, values.extend, None, bool
    with contextlib.ExitStack() as quiet:
        quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
        quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
        quiet.enter_context(warnings.catch_warnings(action="ignore"))
        quiet.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        helpers = *HELPERS, scope.get, bool, lambda path: path, enumerate, len
        FunctionType(program.worker, scope)((item,), index, *recording, *helpers, *ignore)
    return values


def _differs(theirs: Any, ours: Any, again: Any) -> bool:
    """Rounding may differ with the number of threads. Of other objects than plain data, nothing is compared."""
    kind = type(ours)
    if not (type(theirs) is kind is type(again)):
        return kind is type(again) and (kind in ATOMS or type(theirs) in ATOMS)
    if kind is float:
        return ours == again and not math.isclose(theirs, ours, rel_tol=1e-3, abs_tol=1e-6)
    if kind in ATOMS:
        return bool(ours == again and ours != theirs)
    if kind is dict:
        return _differs(list(theirs.values()), list(ours.values()), list(again.values()))
    if kind in (list, tuple):
        if len(ours) != len(again) or len(ours) != len(theirs):
            return len(ours) == len(again)
        return any(map(_differs, theirs[:_SAMPLE], ours, again))
    if isinstance(ours, dataframe_types()):
        return _differs(*(each.head(_SAMPLE).to_numpy() for each in (theirs, ours, again)))
    if isinstance(ours, loaded("numpy", "ndarray", "generic")):
        return _differs(*(each.ravel()[:_SAMPLE].tolist() for each in (theirs, ours, again)))
    return False
