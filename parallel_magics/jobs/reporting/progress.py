"""A job's progress bar. It appears after half a second, and ends as one line."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from parallel_magics.jobs.ledger import Counts, Ledger
from parallel_magics.jobs.reporting.line import Line
from parallel_magics.jobs.state import Life, State
from parallel_magics.jobs.store.keeping import Keeping
from parallel_magics.jobs.throttle import Throttle
from parallel_magics.telemetry.text import duration, is_overdue

DELAY = 0.5
_INTERVAL = 0.2


class ShownRun(Protocol):
    """What the progress bar and the closing line need of a run."""

    ledger: Ledger
    throttle: Throttle
    keeping: Keeping | None

    @property
    def where(self) -> str: ...

    @property
    def in_flight(self) -> int | None: ...

    @property
    def hint(self) -> str: ...

    @property
    def remark(self) -> str: ...

    @property
    def kept_remark(self) -> str: ...

    @property
    def insists(self) -> bool: ...


def _rate(count: int, seconds: float) -> str:
    rate = count / seconds
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.1f}/s" if rate >= 0.95 else f"1 per {duration(1 / rate)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _no_counts() -> Counts:
    return Counts(done=0, failed=0, total=None)


class Progress:
    """Shows a run's counts in the cell: as a bar while it goes on, and as a closing line."""

    def __init__(self, label: str, counts: Callable[[], Counts], enabled: bool, bars: list[Any]) -> None:
        """`bars` are the user's own tqdm bars, which take the place of ours."""
        self._label, self._counts, self._enabled, self._bars = label, counts, enabled, bars
        self._before = counts().done - counts().kept  # these had run before a resume
        self._started = time.perf_counter()
        self._next = self._started + DELAY
        self._counted = 0
        self._moved = self._before, self._started  # the count, and since when it has stood
        self.job: int | None = None  # by which the status bar and the sidebar know whose counts its messages bring
        self._line = Line()
        self._places: list[str] = []  # where earlier runs have finished items
        self._placed = counts().done  # how many were done when the latest run began

    def note_change(self, where: str) -> None:
        """Record that the items so far ran `where`, and that the next run elsewhere."""
        if (done := self._counts().done) > self._placed and where not in self._places:
            self._places.append(where)
        self._placed = done

    def update(self, run: ShownRun) -> None:
        if self._bars:
            self._update_bars(self._counts())
        elif self._enabled and (now := time.perf_counter()) >= self._next:
            self._next = now + _INTERVAL
            self._show_bar(self._counts(), now, run)

    def _update_bars(self, counts: Counts) -> None:
        for bar in self._bars:
            bar.update(counts.done + counts.failed - self._counted)
        self._counted = counts.done + counts.failed

    def _show_bar(self, counts: Counts, now: float, run: ShownRun) -> None:
        done, ended, seconds = counts.done, counts.done + counts.failed, now - self._started
        total = counts.total if counts.total and counts.total >= ended else None
        parts = [_of_total(done, total), *([f"{counts.failed:,} failed"] if counts.failed else ())]
        parts += [f"{counts.kept:,} kept"] if counts.kept else []
        if (new := done - counts.kept - self._before) > 0:
            parts.append(_rate(new, seconds))
        self._moved = self._moved if ended == self._moved[0] else (ended, now)
        left = (total - ended) * seconds / new + run.throttle.pause if total and new > 0 else None
        parts.append(
            duration(seconds) if left is None or is_overdue(left, now - self._moved[1]) else f"{duration(left)} left"
        )
        parts += _waits(run)
        self._show(
            ", ".join(parts) + (run.hint or (run.keeping.hint if run.keeping else "")),
            f'<progress value="{ended}" max="{total}">' if total else "<progress>",
            done,
            total,
        )

    @property
    def lasted(self) -> bool:
        return time.perf_counter() - self._started > DELAY

    def close(self, life: Life, run: ShownRun, handed_back: str = "") -> None:
        """`handed_back` says why the job has left items to the code around it."""
        count, self._counts = self._counts, _no_counts  # it lets go of the job
        if self._bars:
            self._update_bars(count())
            for bar in self._bars:
                bar.close()
        if self._line.is_shown or (self._enabled and ((run.insists and run.remark) or run.kept_remark)):
            counts = count()
            places = [*self._places, run.where] if counts.done > self._placed or not self._places else self._places
            where = " and ".join(dict.fromkeys(places))
            line = closing_line(life, counts, self._before, time.perf_counter() - self._started, where)
            if handed_back:
                line += f" The kernel runs the rest: {handed_back}."
            retries = f" {_retries(run)}." if run.ledger.retries else ""
            self._show(f"{line}{retries}{run.kept_remark}{run.remark}", None, counts.done, counts.total)

    def _show(self, text: str, bar: str | None, done: int = 0, total: int | None = None) -> None:
        self._line.show(
            f"{self._label}: {text}", bar, {"job": self.job, "running": bool(bar), "done": done, "total": total}
        )

    def make_way(self) -> None:
        self._line.make_way()


def _retries(run: ShownRun) -> str:
    return f"{run.ledger.retries:,} {'retry' if run.ledger.retries == 1 else 'retries'}"


def _waits(run: ShownRun) -> list[str]:
    parts = [] if (calls := run.in_flight) is None else [f"{calls:,} in flight"]
    parts += [_retries(run)] if run.ledger.retries else []
    return parts + ([f"paused for {duration(pause)}, as the server asks"] if (pause := run.throttle.pause) else [])


def _of_total(count: int, total: int | None) -> str:
    return f"{count:,} of {counted(total, 'item')}" if total else counted(count, "item")


def closing_line(life: Life, counts: Counts, before: int, seconds: float, where: str) -> str:
    """`before` items had run when the job was resumed."""
    done, failed, total, waiting, kept = counts
    if life.state is not State.FINISHED:
        count = f"stopped after {_of_total(done, total)}"
    else:
        count = _of_total(done, total if failed else None) + (f", the last {done - before:,}" if before else "")
    ran = done + waiting - kept - before
    how = f" {where} ({_rate(ran, seconds)})" if ran > 0 else "" if kept else f" {where}"
    words = [f"{count} in {duration(seconds)}{how}."]
    if failed:
        words.append(f"{failed:,} failed.")
    if waiting:
        words.append(
            f"{waiting:,} more had finished out of turn, and a resume applies {'them' if waiting > 1 else 'it'}."
        )
    return " ".join(words)
