"""Compares what a worker has made of an item with what the kernel itself makes of it.

No list of libraries is whole. A call may have set something inside one, or a pickle may have dropped a part.
"""

import contextlib
import io
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics.jobs.ledger import Piece
from parallel_magics.jobs.run import Setback
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.kinds import ATOMS, dataframe_types, loaded
from parallel_magics.transfer.names import ADDS, names_in
from parallel_magics.transfer.origin import code_of

LEAST_ITEMS, QUICK_SECONDS = 20, 0.002  # one item more is a small part of such a job, or of no account in any
_SAMPLE = 1000
_MOST_ITEMS = 3
# Code with one of these means to give something else in each process, or would do something that shows.
_VARYING = frozenset({"current_worker", "getpid", "get_ident", "gethostname", "current_process", "id", "breakpoint"})
_ACTING = frozenset({"write", "writerow", "writerows", "post", "put", "commit", "execute", "system", "Popen"})
DIFFERS = Setback(
    "an item gives another result in a worker than in the kernel",
    "If a call has set something inside a library, make that call in the loop's function too.",
)


def can_be_compared(code: Callees) -> bool:
    """In the kernel the code may take another branch than it did in a worker, so no branch may leave a trace."""
    for function in code.functions:
        names, home = names_in(code_of(function)), function.__globals__
        changed = names.stored_into | {name for name, word in names.attributes if word in ADDS}
        if names.written or any(type(home.get(name)) in (list, dict, set) for name in changed & names.read):
            return False
    return code.words.isdisjoint(_VARYING | _ACTING)


class Comparison:
    """Has the kernel run a job's first item. Where there is cause for doubt, also the first with each kind of result.

    A helper that catches an error often returns None, and may do so for only some of the items.
    """

    def __init__(
        self, run_in_kernel: Callable[[int, Any], object], results_of: Callable[[Piece], Iterable[object]]
    ) -> None:
        self._run_in_kernel, self._results_of = run_in_kernel, results_of
        self._kinds: set[object] = set()
        self.is_over = False

    def finds_difference(self, piece: Piece, is_doubtful: bool, may_run_again: Callable[[int], bool]) -> bool:
        assert piece.packet is not None
        self.is_over = not is_doubtful
        results = itertools.islice(self._results_of(piece), _SAMPLE if is_doubtful else 1)
        for index, theirs in enumerate(results, piece.start):
            if (kind := _kind_of(theirs)) not in self._kinds and len(self._kinds) < _MOST_ITEMS:
                self._kinds.add(kind)
                if may_run_again(index) and self._differs(theirs, index, piece.packet.sent[index - piece.packet.start]):
                    return True
        self.is_over |= len(self._kinds) == _MOST_ITEMS
        return False

    def _differs(self, theirs: object, index: int, item: Any) -> bool:
        """Only a part on which two runs in the kernel agree counts, since a result may hold a time."""
        with contextlib.ExitStack() as quiet:
            quiet.enter_context(contextlib.redirect_stdout(io.StringIO()))
            quiet.enter_context(contextlib.redirect_stderr(io.StringIO()))
            quiet.enter_context(warnings.catch_warnings(action="ignore"))
            quiet.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            try:
                first = self._run_in_kernel(index, item)
                return _differs(theirs, first, first) and _differs(theirs, first, self._run_in_kernel(index, item))
            except Exception:  # which says nothing about the worker's result
                return False


def _kind_of(value: Any, depth: int = 3) -> object:
    if type(value) in (list, tuple, dict) and depth:
        members = itertools.islice(value.values() if type(value) is dict else value, 16)
        return frozenset(_kind_of(each, depth - 1) for each in members)
    return "nan" if type(value) is float and math.isnan(value) else type(value)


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
