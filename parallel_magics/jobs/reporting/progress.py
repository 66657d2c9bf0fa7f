"""A job's progress bar. It appears after half a second, and ends as one line."""

import html
import sys
import time
from typing import Any

from parallel_magics.jobs.reporting.output import shell
from parallel_magics.telemetry.text import duration, is_overdue

DELAY = 0.5
_INTERVAL = 0.2


def _rate(count: int, seconds: float) -> str:
    rate = count / seconds
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.1f}/s" if rate >= 0.95 else f"1 per {duration(1 / rate)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Progress:
    """`bars` are the user's own tqdm bars, which take the place of ours."""

    def __init__(self, label: str, total: int | None, workers: int, enabled: bool, bars: list[Any], done: int) -> None:
        """`done` items had finished before a resume."""
        self._label, self._total, self._workers = label, total, workers
        self._enabled, self._bars, self._before = enabled, bars, done
        self._started = time.perf_counter()
        self._next = self._started + DELAY
        self._counted = 0
        self._moved = done, self._started  # the count, and since when it has stood
        self._shown = False
        self._handle: Any = None

    def update(self, done: int) -> None:
        for bar in self._bars:
            bar.update(done - self._counted)
        self._counted = done
        if not self._enabled or self._bars or (now := time.perf_counter()) < self._next:
            return
        self._next, seconds = now + _INTERVAL, now - self._started
        total = self._total if self._total and self._total >= done else None
        parts = [f"{done:,} of {counted(total, 'item')}" if total else counted(done, "item")]
        if new := done - self._before:
            parts.append(_rate(new, seconds))
        self._moved = self._moved if done == self._moved[0] else (done, now)
        left = (total - done) * seconds / new if total and new else None
        parts.append(
            duration(seconds) if left is None or is_overdue(left, now - self._moved[1]) else f"{duration(left)} left"
        )
        self._show(", ".join(parts), f'<progress value="{done}" max="{total}">' if total else "<progress>", done, total)

    @property
    def lasted(self) -> bool:
        return time.perf_counter() - self._started > DELAY

    def close(self, done: int, complete: bool, remark: str = "", insist: bool = False) -> None:
        """With `insist`, the remark is shown even for a short job."""
        self.update(done) if self._bars else None
        for bar in self._bars:
            bar.close()
        if not (self._shown or (self._enabled and remark and insist)):
            return
        seconds = time.perf_counter() - self._started
        count = counted(done, "item")
        if complete and self._before:
            count = f"{count}, the last {done - self._before:,}"
        if not complete:
            count = f"stopped after {done:,} of {counted(self._total, 'item')}" if self._total else f"{count} done"
        rate = f" ({_rate(done - self._before, seconds)})" if done > self._before else ""
        self._show(f"{count} in {duration(seconds)} on {counted(self._workers, 'worker')}{rate}.{remark}", None)

    def _show(self, text: str, bar: str | None, done: int = 0, total: int | None = None) -> None:
        text, self._shown = f"{self._label}: {text}", True
        if getattr(shell(), "kernel", None):
            from IPython.display import display

            markup = f"{bar}</progress> " if bar else ""
            data = {"text/plain": text, "text/html": f"<div>{markup}<small>{html.escape(text)}</small></div>"}
            metadata = {"parallel_magics": {"running": bool(bar), "done": done, "total": total}}  # for the status bar
            if self._handle:
                self._handle.update(data, raw=True, metadata=metadata)
            else:
                self._handle = display(data, raw=True, metadata=metadata, display_id=True)
        elif sys.stderr is not None and sys.stderr.isatty():
            # The cursor goes back to the start of the line, so the next output overwrites a running bar.
            print(f"\033[K{text}", end="\r" if bar else "\n", file=sys.stderr, flush=True)

    def make_way(self) -> None:
        """Other output is about to be written. On a terminal it would mix with the bar."""
        if self._shown and not self._handle and sys.stderr is not None and sys.stderr.isatty():
            print("\033[K", end="", file=sys.stderr, flush=True)
