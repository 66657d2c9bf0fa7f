"""Sees where a cell spends its time in the kernel, so that it can be said why that was not shared."""

import sys
import threading
import time
from collections import defaultdict
from types import CodeType
from typing import Any

from parallel_magics.jobs.failures import cell_name
from parallel_magics.loops.places.search import Search
from parallel_magics.telemetry.text import duration

_INTERVAL = 0.05
_SLOW = 1.0
Line = tuple[CodeType, int]


class Sampler:
    """A thread that looks at the cell's stack. Now and then it also wakes the places that rest."""

    def __init__(self, search: Search, namespace: dict[str, Any]) -> None:
        self._search, self._namespace, self._watched = search, namespace, threading.get_ident()
        self._stacks: defaultdict[tuple[Line, ...], float] = defaultdict(float)  # each from the cell inwards
        self._started, self._stop = time.perf_counter(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="parallel_magics sampler", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        last, wake_at = self._started, 0.5
        while not self._stop.wait(_INTERVAL):
            now, frame, stack = time.perf_counter(), sys._current_frames().get(self._watched), []
            while frame:
                if frame.f_globals is self._namespace and frame.f_lineno:
                    stack.append((frame.f_code, frame.f_lineno))
                frame = frame.f_back
            if stack and not self._search.sharing:
                self._stacks[tuple(reversed(stack))] += now - last
            last = now
            if now - self._started > wake_at:
                wake_at = 1.5 * (now - self._started)
                self._search.wake()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _seconds(self, filename: str, first: int, last: int) -> float:
        inside = lambda line: line[0].co_filename == filename and first <= line[1] <= last  # noqa: E731
        return sum(seconds for stack, seconds in self._stacks.items() if any(map(inside, stack)))

    def verdict(self) -> str | None:
        """One line, if the cell was slow and most of that was in the kernel."""
        whole, plain = time.perf_counter() - self._started, sum(self._stacks.values())
        if plain < max(_SLOW, whole / 2):
            return None
        spent = {
            place: self._seconds(place.filename, place.form.node.lineno, place.form.node.end_lineno)
            for place in self._search.places
            if place.why
        }
        place = max(spent, key=lambda each: round(spent[each] / plain, 1), default=None)
        lines = list(dict.fromkeys(line for stack in self._stacks for line in stack))
        if place and place.why and spent[place] > plain / 2:
            first, last = place.form.node.lineno, place.form.node.end_lineno
            code = next(code for code, line in lines if code.co_filename == place.filename and first <= line <= last)
            return _words((code, first), spent[place], whole, f"{place.why.why}. {place.why.advice}".strip(". "))
        own = {line: self._seconds(line[0].co_filename, line[1], line[1]) for line in lines}
        inside = {code: self._seconds_in(code) for code, _ in lines}
        code = max(inside, key=lambda each: (inside[each] > plain / 2 and self._depth(each), inside[each]))
        line = max((line for line in lines if line[0] is code), key=own.__getitem__)
        seconds = own[line] if code.co_qualname == "<module>" else inside[code]
        return _words(line, seconds, whole, "it has no loop whose items are slow enough to share")

    def _seconds_in(self, code: CodeType) -> float:
        return sum(seconds for stack, seconds in self._stacks.items() if any(each is code for each, _ in stack))

    def _depth(self, code: CodeType) -> int:
        return max(depth for stack in self._stacks for depth, (each, _) in enumerate(stack, 1) if each is code)


def _words(line: Line, seconds: float, whole: float, why: str) -> str:
    code, number = line
    cell, name = cell_name(code.co_filename), code.co_qualname.partition(".<")[0]
    where = f"line {number}" if name.startswith("<") else f"`{name}` ({f'{cell}, ' if cell else ''}line {number})"
    why = why[0].lower() + why[1:]
    return f"%%parallel: {duration(seconds)} of {duration(whole)} went to {where}, in the kernel: {why}."
