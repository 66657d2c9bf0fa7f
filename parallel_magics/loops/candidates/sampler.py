"""Samples where a cell spends its time in the kernel, to tell the user why that work did not go to workers."""

import contextvars
import dis
import functools
import inspect
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import is_ours, tell_of_fault
from parallel_magics.jobs.failures import cell_name
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.reporting.rows import Cause
from parallel_magics.loops.candidates.candidate import CandidateLoop
from parallel_magics.loops.candidates.head_start import HeadStart
from parallel_magics.loops.candidates.search import Search
from parallel_magics.loops.planning.forms import SEES_FRAME
from parallel_magics.patches import Patches
from parallel_magics.system import collector
from parallel_magics.system.pauses import forget_wakings, pause, stretched

_INTERVAL, _IDLE_TICKS = 0.05, 40  # seconds between samples, and ticks without a cell before the thread sleeps
_LONGEST, _LONGEST_AT_FIRST_ITEM = 2.0, 0.5  # the most seconds between samples, while the GIL is hard to get
_SLOW = 0.3  # seconds in the kernel below which a cell needs no explanation
_UNHOOKED = (
    "its loop is in a lambda of this cell or a class's body, or uses something such as `:=`, `while ... else` or `eval`"
)


class _Line(NamedTuple):
    """A line of the notebook's code that was running."""

    code: CodeType
    number: int
    callee: str  # the function outside the notebook that it was calling, if any


class _Clock:
    """The one thread that takes all samples. It goes on between cells, since waking it would slow a quick cell."""

    def __init__(self) -> None:
        self._samplers: list[Sampler] = []
        self._is_awake = threading.Event()  # it is cleared while the thread is in a long sleep
        self._is_closed = False
        threading.Thread(target=self._run, name="parallel-magics sampler", daemon=True).start()

    def add(self, sampler: "Sampler") -> None:
        forget_wakings()
        self._samplers.append(sampler)
        if not self._is_awake.is_set():
            self._is_awake.set()

    def remove(self, sampler: "Sampler") -> None:
        self._samplers.remove(sampler)

    def close(self) -> None:
        """End the thread, without waiting for it."""
        self._is_closed = True
        self._is_awake.set()

    def _run(self) -> None:
        """Tick at each interval, and sleep once no cell has run for a while."""
        idle = 0
        while not self._is_closed:
            samplers = list(self._samplers)
            longest = _LONGEST_AT_FIRST_ITEM if any(each.is_at_first_item for each in samplers) else _LONGEST
            seconds = None if idle > _IDLE_TICKS and not samplers else stretched(_INTERVAL, longest)
            if seconds == _INTERVAL:
                pause(time.sleep, _INTERVAL)
            elif self._sleep_until_next_cell(samplers, seconds):
                idle = 0
                continue
            idle = 0 if self._tick() else idle + 1

    def _sleep_until_next_cell(self, samplers: list["Sampler"], seconds: float | None) -> bool:
        """Sleep for at most `seconds`, and return whether a new sampler or `close` has ended the sleep."""
        self._is_awake.clear()
        has_changed = self._samplers != samplers or self._is_closed  # that may have come just before the `clear`
        is_woken = has_changed or pause(self._is_awake.wait, seconds)
        self._is_awake.set()
        return is_woken

    def _tick(self) -> bool:
        """Have each sampler take a sample, and return whether any sampler is active."""
        for sampler in list(self._samplers):
            sampler.tick()
        return bool(self._samplers)


@functools.cache
def _clock() -> _Clock:
    """Return the `_Clock`, which lasts until the extension is unloaded."""
    clock, patches = _Clock(), Patches()
    patches.on_undo(clock.close)
    patches.on_undo(_clock.cache_clear)
    return clock


system.processes.on_fork(_clock.cache_clear)


class Sampler:
    """Samples the cell's stack from another thread.

    It also switches idle candidate loops on again from time to time, and drives each `HeadStart`.
    """

    def __init__(self, search: Search, namespace: dict[str, Any], outside: FrameType) -> None:
        self._search, self._namespace, self._watched = search, namespace, threading.get_ident()
        self._stacks: defaultdict[tuple[_Line, ...], float] = defaultdict(float)  # seconds sampled in each stack
        self._latest: tuple[_Line, ...] = ()  # the last sample's stack, if it counted as time in the kernel
        self._outside = outside  # the frames from here up are not the cell's
        self._started = self._last = time.perf_counter()
        self._wake_at = 0.5  # the cell's age at which idle hooks are next switched on
        self._lock, self._is_stopped = threading.Lock(), False
        self._context, self._clock = contextvars.copy_context(), _clock()
        self._clock.add(self)

    @property
    def is_at_first_item(self) -> bool:
        """Whether a loop is at its first item, so that samples must go on in order to drive its `HeadStart`."""
        return bool(self._search.head_starts)

    def tick(self) -> None:
        """Take a sample, unless stopped. A fault is reported, and ends the sampling."""
        with self._lock:
            try:
                if not self._is_stopped:
                    self._context.run(self._sample)
            except Exception as error:
                self._is_stopped = True
                tell_of_fault("the thread that samples the cell", error)

    def _sample(self) -> None:
        """Sample the cell's stack, drive head starts, update the bar, and wake idle hooks."""
        now, stack = time.perf_counter(), self._stack(collector.frames_of(self._watched))
        self._latest = ()
        if stack and not self._search.sharing:
            head_start = next(filter(HeadStart.attend, list(self._search.head_starts)), None)
            if not (head_start and head_start.has_job):
                self._stacks[stack] += now - self._last
                self._latest = stack
        self._last = now
        self._search.on_tick()
        for remind in list(self._search.reminders):
            self._search.reminders.discard(remind)
            remind()
        if (row := rows.of_cell()) and (outermost := row.outermost) and not outermost.is_job:
            outermost.show_progress()
        if now - self._started > self._wake_at:
            self._wake_at = 1.5 * (now - self._started)
            self._search.wake()

    def _stack(self, frames: list[FrameType]) -> tuple[_Line, ...]:
        """Return the notebook's lines on a stack, the outermost first."""
        stack, callee = list[_Line](), ""
        for frame in itertools.takewhile(lambda each: each is not self._outside, frames):
            if frame.f_globals is self._namespace:
                stack, callee = [_Line(frame.f_code, _line_of(frame), callee), *stack], ""
            elif not is_ours(frame):
                callee = f"{str(frame.f_globals.get('__name__')).partition('.')[0]}'s `{frame.f_code.co_qualname}`"
            else:
                callee = ""
        return tuple(stack)

    def stop(self) -> None:
        """End the sampling. Set `seconds` to the cell's time and `kernel_seconds` to the part sampled outside jobs."""
        self._is_stopped = True
        self._clock.remove(self)
        with self._lock:  # wait for a sample that has begun
            self.seconds = time.perf_counter() - self._started
            if self._latest:
                self._stacks[self._latest] += self._started + self.seconds - self._last
            self.kernel_seconds = sum(self._stacks.values())
            del self._outside

    def _seconds(self, is_wanted: Callable[[_Line], bool]) -> float:
        """Return the total time of the samples that include a wanted line."""
        return sum(seconds for stack, seconds in self._stacks.items() if any(map(is_wanted, stack)))

    def cause(self) -> Cause | None:
        """Return the slowest line and why it ran in the kernel, if the cell was slow and ran mostly there."""
        plain = self.kernel_seconds
        if plain < max(_SLOW, self.seconds / 2):
            return None
        stack = max(self._stacks, key=self._stacks.__getitem__)
        spent = {line: self._seconds(lambda each: each.code is line.code) for line in stack}  # noqa: B023
        slow = [line for line in stack if spent[line] > plain / 2] or [stack[0]]
        for line in slow:
            advice = ""
            if line.code.co_flags & inspect.CO_GENERATOR and _is_in_loop(line):
                why, advice = "a generator makes each item only when it is asked for", "Make a list instead."
            elif line.code.co_flags & inspect.CO_COROUTINE and _is_in_loop(line):
                why, advice = (
                    "its loop uses `await`, which workers cannot",
                    "With `%%parallel --io N`, N items wait at a time.",
                )
            elif found := self._loop_at(line, plain):
                around = slow[: slow.index(line)]
                if not (outer := next(filter(self._is_in_unhooked_loop, around), None)):
                    return found
                line, why = outer, _UNHOOKED
            elif line.callee and line is not stack[-1]:
                why, advice = f"{line.callee} makes the calls", "If they do not need each other, write a `for` loop."
            elif (names := SEES_FRAME.intersection(line.code.co_names)) and _is_in_loop(line):
                why, advice = f"it calls `{min(names)}()`, which a loop in workers cannot", "Call that before the loop."
            elif line is not slow[-1]:
                continue
            elif line.callee:
                why = f"it calls {line.callee}, whose work cannot be divided from outside"
            elif candidate := next(self._candidates_at(line), None):
                why, advice = candidate.reason[:2]
            elif outer := next((each for each in reversed(slow) if _is_in_loop(each)), None):
                line, why = outer, _UNHOOKED
            else:
                why = "it has no loop that takes most of that time"
            return Cause(spent[line], _where(line), why, advice)
        return None

    def _loop_at(self, line: _Line, plain: float) -> Cause | None:
        """Return the cause for the outermost candidate loop around this line that took most of the kernel's time.

        `plain` is the total of that time, in seconds.
        """
        for candidate in self._candidates_at(line):
            lines = _lines_of(candidate)
            seconds = self._seconds(lambda each: each.code is line.code and each.number in lines)  # noqa: B023
            if seconds > plain / 2:
                return Cause(seconds, _where(line._replace(number=lines[0])), *candidate.reason[:2])
        return None

    def _is_in_unhooked_loop(self, line: _Line) -> bool:
        """Return whether the line is in a loop whose form has kept it from being a candidate loop."""
        lines = (_lines_of(each) for each in self._search.candidates if each.filename == line.code.co_filename)
        return _is_in_loop(line) and not any(line.number in each for each in lines)

    def _candidates_at(self, line: _Line) -> Iterator[CandidateLoop]:
        """Yield the candidate loops around this line that have run several items or been refused, outermost first."""
        for each in self._search.candidates:
            is_around = each.filename == line.code.co_filename and line.number in _lines_of(each)
            if is_around and (each.why or each.costs.most_items > 1):
                yield each


def _line_of(frame: FrameType) -> int:
    """Return the line that a frame is at. The jump at the end of a loop may have none, so take the one before it."""
    earlier = (line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti)
    return frame.f_lineno or [frame.f_code.co_firstlineno, *earlier][-1]


def _lines_of(candidate: CandidateLoop) -> range:
    return range(candidate.form.node.lineno, candidate.form.node.end_lineno + 1)


def _is_in_loop(line: _Line) -> bool:
    """Return whether the line is inside a loop, judging by the backward jumps in the bytecode."""
    steps = list(dis.get_instructions(line.code))
    offsets = [each.offset for each in steps if each.positions and each.positions.lineno == line.number]
    return any(jump.argval <= at <= jump.offset for jump in steps if "BACKWARD" in jump.opname for at in offsets)


def _where(line: _Line) -> str:
    """Name a line for a message, with its function and cell if it is inside a function."""
    cell, name = cell_name(line.code.co_filename), line.code.co_qualname.partition(".<")[0]
    where = f"line {line.number}"
    return where if name.startswith("<") else f"`{name}` ({f'{cell}, ' if cell else ''}{where})"
