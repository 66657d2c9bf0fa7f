"""Compares a worker's result for an item with the kernel's own result for it.

No list of library settings is complete: a call may have set something inside a library that workers lack, or pickling
may have dropped part of an object.
"""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from parallel_magics.jobs.ledger import ResultRange
from parallel_magics.jobs.run import RunSpec, Setback
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.differences import SAMPLE, differs
from parallel_magics.transfer.names import changed_in_place, names_in
from parallel_magics.transfer.origin import SLOW, code_of, own_file
from parallel_magics.transfer.quiet import quietly
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Repeat

LEAST_ITEMS, QUICK_SECONDS = 20, 0.002  # one extra item is cheap in a job this long, or with items this quick
_MOST_ITEMS = 3
# Code with these names is meant to differ between processes (_VARYING), or has visible side effects (_ACTING).
_VARYING = frozenset({"current_worker", "getpid", "get_ident", "gethostname", "current_process", "id", "breakpoint"})
_ACTING = frozenset({"write", "writerow", "writerows", "post", "put", "commit", "execute", "system", "Popen"})
_BY_CHANCE = frozenset({"default_rng", "Random", "SystemRandom", "urandom", "uuid1", "uuid4", "secrets", "tempfile"})
_CLOCK = re.compile(r"(perf_counter|monotonic|(process_|thread_)?time)(_ns)?|(utc)?now|today|default_timer|timeit")
_MAY_DRAW = re.compile(r"(?i)rand|sampl|shuffl|noise|kmeans|ransac")
# Libraries that are known to have no random generator hidden from us.
_WITHOUT_STATE = {*sys.stdlib_module_names, *SLOW, "numpy", "parallel_magics", "__main__", "PIL", "tqdm", "psutil"}
_QUICK_REPEAT = 0.25  # in a short job, only a first item that takes at most this many seconds runs twice
DIFFERS = Setback(
    "an item gives another result in a worker than in the kernel",
    "If a call has set something inside a library, make that call in the loop's function too.",
)


def can_be_compared(code: Callees) -> bool:
    """Return whether the code appears safe to run again in the kernel, and should give the same result there.

    The kernel may take another branch than the worker did, so no branch may have side effects.
    """
    for function in code.functions:
        names, home = names_in(code_of(function)), function.__globals__
        changed = changed_in_place(names)
        if names.written or any(type(home.get(name)) in (list, dict, set) for name in changed & names.read):
            return False
    return code.words.isdisjoint(_VARYING | _ACTING)


def may_vary(code: Callees) -> bool:
    """Return whether the code appears to read the clock or the system's randomness, so that results should differ.

    A second run of an item could then reveal no hidden generator, so `first_item_again` is not used.
    """
    summaries = [(names_in(each), home) for each, home in code.scopes]
    read = {word for names, _ in summaries for _, word in names.attributes}
    read |= {name for names, home in summaries for name in names.read if callable(home.get(name))}
    return any(map(_CLOCK.fullmatch, read)) or not code.words.isdisjoint(_BY_CHANCE)


def may_draw_unseen(code: Callees) -> bool:
    """Return whether a name in the code suggests random draws, which may use a generator that we cannot see.

    `first_item_again` then has the first item run twice, however long it takes.
    """
    return any(map(_MAY_DRAW.search, code.words))


def uses_unknown_library(shared: SharedData) -> bool:
    """Return whether the job uses an unfamiliar library, which may have a generator that Python code cannot see.

    Only such a job needs the test that `first_item_again` asks for.
    """
    return not all(own_file(sys.modules.get(name)) for name in shared.libraries - _WITHOUT_STATE)


def first_item_again(spec: RunSpec, may_draw: bool) -> Repeat | None:
    """Return a request that a worker run the first item twice and compare, or None for a job of one item.

    Different results reveal a library that draws from a generator that we cannot see. The kernel cannot make this
    test itself, since that would advance its own copy of that generator.
    """
    total = spec.ledger.feed.total
    seconds = math.inf if may_draw or (total or 0) >= LEAST_ITEMS else _QUICK_REPEAT
    return Repeat(item=spec.ledger.position, seconds=seconds) if total != 1 else None


class Comparison:
    """Runs a job's first item again in the kernel, and compares the result with the worker's.

    If workers may lack a setting (`CheckedRun.is_doubtful`), it also runs the first item with each type of result, up
    to three items. A function that catches an error often returns None, and may do so for only some of the items.
    """

    def __init__(
        self, run_in_kernel: Callable[[int, Any], object], results_of: Callable[[ResultRange], Iterable[object]]
    ) -> None:
        self._run_in_kernel, self._results_of = run_in_kernel, results_of
        self._kinds: set[object] = set()
        self.is_over = False

    def finds_difference(
        self, result_range: ResultRange, is_doubtful: bool, may_run_again: Callable[[int], bool]
    ) -> bool:
        """Compare the items of this range that are due for it, and return whether any result differs."""
        assert result_range.packet is not None
        self.is_over = not is_doubtful
        results = itertools.islice(self._results_of(result_range), SAMPLE if is_doubtful else 1)
        for index, theirs in enumerate(results, result_range.start):
            if (kind := _kind_of(theirs)) not in self._kinds and len(self._kinds) < _MOST_ITEMS:
                self._kinds.add(kind)
                if may_run_again(index) and self._differs(
                    theirs, index, result_range.packet.sent[index - result_range.packet.start]
                ):
                    return True
        self.is_over |= len(self._kinds) == _MOST_ITEMS
        return False

    def _differs(self, theirs: object, index: int, item: Any) -> bool:
        """Return whether the worker's result differs from the kernel's.

        Only parts on which two calls in the kernel agree count, since a result may contain a time.
        """
        with quietly():
            try:
                first = self._run_in_kernel(index, item)
                return differs(theirs, first, first) and differs(theirs, first, self._run_in_kernel(index, item))
            except Exception:  # an error here says nothing about the worker's result
                return False


def _kind_of(value: Any, depth: int = 3) -> object:
    """Return a hashable summary of the types in a result, in which NaN counts as a type of its own."""
    if type(value) in (list, tuple, dict) and depth:
        members = itertools.islice(value.values() if type(value) is dict else value, 16)
        return frozenset(_kind_of(each, depth - 1) for each in members)
    return "nan" if type(value) is float and math.isnan(value) else type(value)
