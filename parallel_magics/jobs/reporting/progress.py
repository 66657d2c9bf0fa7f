"""A job's progress bar. It appears after half a second, and ends as one line."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from parallel_magics.jobs.ledger import Counts, Ledger
from parallel_magics.jobs.reporting.rows import MonitorRow
from parallel_magics.jobs.reporting.speed import Speed
from parallel_magics.jobs.state import JobState, Life
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.jobs.throttle import Throttle
from parallel_magics.system.pauses import stretched
from parallel_magics.telemetry.text import duration, is_overdue

DELAY = 0.5
_INTERVAL, _LONGEST_PAUSE = 0.2, 2.0
WITH_INNER_JOBS = "in the kernel, with inner loops in workers"


class ShownRun(Protocol):
    """What the progress bar and the closing line need of a run."""

    ledger: Ledger
    throttle: Throttle
    keeping: Keeping | None

    @property
    def where(self) -> str:
        """Where the items ran, such as "on 2 workers"."""

    @property
    def in_flight(self) -> int | None:
        """How many calls are running in threads or asyncio tasks, or None for other backends."""

    @property
    def hint(self) -> str:
        """Text to show at the end of the progress bar."""

    @property
    def remark(self) -> str:
        """Text to add at the end of the closing line."""

    @property
    def kept_remark(self) -> str:
        """The closing line's text about the store."""

    @property
    def always_shows_summary(self) -> bool:
        """Whether the closing line, with `remark`, is shown even after a short job."""


def _rate(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.1f}/s" if rate >= 0.95 else f"1 per {duration(1 / rate)}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 item" or "2,000 items"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _no_counts() -> Counts:
    """Stand in for the job's `counts` once the bar is closed, so that the bar does not keep the job alive."""
    return Counts(done=0, failed=0, total=None)


class Progress:
    """Shows a job's counts in the cell: as a bar while it runs, and then as a closing line.

    A job inside another loop shows neither. It updates that loop's bar, and passes on its own closing remark.
    """

    def __init__(
        self, label: str, counts: Callable[[], Counts], row: MonitorRow, speed: Speed, enabled: bool, bars: list[Any]
    ) -> None:
        """Start the clock. `bars` are the user's own tqdm bars, which take the place of ours."""
        self._label, self._counts, self._enabled, self._bars = label, counts, enabled, bars
        self._row, self._speed = row, speed
        self._is_inner = row.inner_counts is not None
        self._before = counts().done - counts().kept  # how many items had run before a resume
        self._started = time.perf_counter()
        self._drawn, self._pause = self._started, DELAY  # when the bar was last drawn, and how long until it is due
        self._counted = 0  # how many items the user's own bars have been told of
        self._moved = self._before, self._started  # the count, and when it last changed
        self._has_line = False  # a bar has been due, so the job gets a closing line
        self._places: list[str] = []  # where earlier runs have finished items
        self._placed = counts().done  # how many were done when the latest run began

    def note_change(self, where: str) -> None:
        """Record that the items so far ran `where`, because another run is about to take over."""
        if (done := self._counts().done) > self._placed and where not in self._places:
            self._places.append(where)
        self._placed = done

    def update(self, run: ShownRun | None) -> None:
        """Refresh the bar, if that is due. `run` is None for a loop that runs as plain Python."""
        if self._bars:
            self._update_bars(self._counts())
        if self._is_inner:
            self._row.show_progress()
        elif self._enabled and not self._bars and (now := time.perf_counter()) >= self._drawn + self._pause:
            self._has_line = True
            if now >= self._drawn + stretched(self._pause, _LONGEST_PAUSE):  # the kernel's output thread needs the GIL
                self._drawn, self._pause = now, _INTERVAL
                self._show_bar(self._counts(), now, run)

    def _update_bars(self, counts: Counts) -> None:
        """Advance the user's own tqdm bars to the number of items that have ended."""
        for bar in self._bars:
            bar.update(counts.done + counts.failed - self._counted)
        self._counted = counts.done + counts.failed

    def _show_bar(self, counts: Counts, now: float, run: ShownRun | None) -> None:
        """Draw our own bar, with the counts, the rate, the time left and whatever the job waits for."""
        done, ended, pause = counts.done, counts.done + counts.failed, run.throttle.pause if run else 0
        total = counts.total if counts.total and counts.total >= ended else None
        parts = [_of_total(done, total), *([f"{counts.failed:,} failed"] if counts.failed else ())]
        parts += [f"{counts.kept:,} kept"] if counts.kept else []
        if speed := self._speed.update(done - counts.kept, bool(pause)):
            parts.append(_rate(speed))
        self._moved = self._moved if ended == self._moved[0] else (ended, now)
        left = (total - ended) / speed + pause if total and speed else None
        is_unknown = left is None or is_overdue(left, now - self._moved[1])
        parts.append(duration(now - self._started) if is_unknown else f"{duration(left or 0)} left")
        text = ", ".join(parts + (_waits(run) if run else []))
        if (inner := self._row.inner_counts) and now - self._moved[1] > DELAY:
            text += f". Inner loop: {_of_total(inner.done, inner.total)}"
        hint = (run.hint or (run.keeping.hint if run.keeping else "")) if run else ""
        self._show(text + hint, f'<progress value="{ended}" max="{total}">' if total else "<progress>", done, total)

    @property
    def lasted(self) -> bool:
        """Whether the job has run long enough for a bar to appear, and so for an error to get advice on resuming."""
        return time.perf_counter() - self._started > DELAY

    def close(self, life: Life, run: ShownRun | None, handed_back: str = "") -> None:
        """Show the closing line. `handed_back` says why the job has left items to the code around it."""
        count, self._counts = self._counts, _no_counts  # drop the reference to the job
        if self._bars:
            self._update_bars(count())
            for bar in self._bars:
                bar.close()
        remark = run.kept_remark + (run.remark if run.always_shows_summary or self._has_line else "") if run else ""
        if self._is_inner:
            self._row.inner_remark = remark or self._row.inner_remark
            return
        remark, self._row.inner_remark = remark or self._row.inner_remark, ""
        if self._has_line or (self._enabled and remark):
            counts, here = count(), run.where if run else WITH_INNER_JOBS
            places = [*self._places, here] if counts.done > self._placed or not self._places else self._places
            where = " and ".join(dict.fromkeys(places))
            line = closing_line(life, counts, self._before, time.perf_counter() - self._started, where)
            line += f" The kernel runs the rest: {handed_back}." if handed_back else ""
            line += f" {_retries(run)}." if run and run.ledger.retries else ""
            line += f" It has run {times:,} times." if (times := self._row.times_run[self._label]) > 1 else ""
            self._show(line + remark, None, counts.done, counts.total)

    def _show(self, text: str, bar: str | None, done: int, total: int | None) -> None:
        """Write the text on this job's line of the cell: after `bar`, or as the closing line if that is None."""
        self._has_line, line = True, self._row.lines[self._label]
        line.show(f"{self._label}: {text}", bar, job=self._row.id, running=bool(bar), done=done, total=total)

    def make_way(self) -> None:
        """Erase the row's bars on a terminal, so that the next output does not mix with them."""
        for line in list(self._row.lines.values()):
            line.make_way()


def _retries(run: ShownRun) -> str:
    return f"{run.ledger.retries:,} {'retry' if run.ledger.retries == 1 else 'retries'}"


def _waits(run: ShownRun) -> list[str]:
    """Return the bar's phrases for calls in flight, retries and a server's pause."""
    parts = [] if (calls := run.in_flight) is None else [f"{calls:,} in flight"]
    parts += [_retries(run)] if run.ledger.retries else []
    return parts + ([f"paused for {duration(pause)}, as the server asks"] if (pause := run.throttle.pause) else [])


def _of_total(count: int, total: int | None) -> str:
    return f"{count:,} of {counted(total, 'item')}" if total else counted(count, "item")


def closing_line(life: Life, counts: Counts, before: int, seconds: float, where: str) -> str:
    """Return the summary of an ended job. `before` is the number of items that had run before a resume."""
    done, failed, total, waiting, kept = counts
    if life.state is not JobState.FINISHED:
        count = f"stopped after {_of_total(done, total)}"
    else:
        count = _of_total(done, total if failed else None) + (f", the last {done - before:,}" if before else "")
    ran = done + waiting - kept - before
    how = f" {where} ({_rate(ran / seconds)})" if ran > 0 else "" if kept else f" {where}"
    words = [f"{count} in {duration(seconds)}{how}."]
    if failed:
        words.append(f"{failed:,} failed.")
    if waiting:
        words.append(
            f"{waiting:,} more had finished out of turn, and a resume applies {'them' if waiting > 1 else 'it'}."
        )
    return " ".join(words)
