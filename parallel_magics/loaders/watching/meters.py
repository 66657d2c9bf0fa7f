"""A loader's timing figures, and the verdict on whether the loader or the model is the bottleneck."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.telemetry.page import Page

_RUNNING_SECONDS = 3.0  # a loader counts as running for this long after a batch, or ten steps if longer
_FEWEST_RESTARTS = 3  # with fewer, the user is probably just looking at a batch

now = time.perf_counter
_ids = itertools.count()


class _Thread(threading.local):
    """One thread's timing totals over all loaders."""

    waited = 0.0
    depth = 0  # nested requests for a batch: one loader may read another
    cell_began = 0.0
    backward = optimizer = 0.0  # the seconds spent in backward passes, and in optimizer steps
    is_in_step = False  # inside a timed backward pass or optimizer step
    step_began: tuple[float, float] | None = None  # when the optimizer step began, and `backward` at that time


thread = _Thread()


@dataclass(eq=False)
class Tally:
    """The figures of one epoch. A tally keeps neither the loader nor its iterator alive."""

    meter: "Meter"
    workers: int
    ours: bool  # the loader is from `pm.loader`
    iterator: Callable[[], Any] | None = None  # a weak reference to torch's iterator
    pages: dict[str, Page] = field(default_factory=dict)  # of forked workers, in order
    sizes: deque[int] = field(default_factory=deque)  # of the batches that the sampler has drawn
    samples: int = 0
    batches: int = 0
    waited: float = 0.0  # seconds that the loop has waited for batches
    worked: float = 0.0  # seconds that the loop has spent between batches
    fetched: float = 0.0  # the part of `waited` spent inside torch's iterator
    startup: float = 0.0  # the part of `waited` before the first batch or after the last
    elsewhere: float = 0.0  # time between batches spent waiting for other loaders
    ready: int = 0  # the number of batches ready at each request, summed
    capacity: int | None = None  # the most batches that workers prefetch
    asked: float | None = None  # when the current request for a batch began
    given: float | None = None  # when the loop got its last batch
    asker: threading.Thread | None = None
    parked: bool = False  # the cell that took the last batch has ended
    _waited_in_all: float = 0.0  # the thread's total wait at the last batch
    _had: int = 0  # `batches` when the current request began
    depth: int = 0  # nested requests: fastai's iterator wraps torch's
    ended: bool = False
    error: str | None = None  # the name of the error that the dataset has raised
    backward: float = 0.0  # the part of `worked` spent in backward passes
    optimizer: float = 0.0  # the part of `worked` spent in optimizer steps
    _steps_before: tuple[float, float] = (0.0, 0.0)  # the thread's backward and optimizer totals at the last batch
    cold: bool = False  # our workers had to start: a one-off cost that says nothing about the loader

    def ask(self) -> None:
        """Record that the loop has asked for a batch."""
        self.depth += 1
        if self.depth == 1:
            if self.parked:
                self.given, self.parked, self._waited_in_all = thread.cell_began or None, False, thread.waited
            self.asked, self.asker, self._had = now(), threading.current_thread(), self.batches
            self._note_step(self.asked)
            thread.depth += 1

    def _note_step(self, end: float) -> None:
        """Count the time since the last batch as the loop's own work, apart from waits for other loaders."""
        if self.given:
            others = min(end - self.given, max(0, thread.waited - self._waited_in_all))
            self.worked, self.elsewhere = self.worked + end - self.given - others, self.elsewhere + others
            self.backward += thread.backward - self._steps_before[0]
            self.optimizer += thread.optimizer - self._steps_before[1]
        self._steps_before = thread.backward, thread.optimizer

    def park(self) -> None:
        """Stop the clock at the end of a cell, so that the time until the next does not count as the model's."""
        if self.given and self.asked is None and not self.ended and self.asker is threading.current_thread():
            self._note_step(now())
            self.given, self.parked = None, True

    def give(self) -> None:
        """Record that the request begun by `ask` has ended, and add up the wait."""
        self.depth -= 1
        if not self.depth and self.asked:
            moment = now()
            waited, thread.depth = moment - self.asked, max(0, thread.depth - 1)
            self.waited, thread.waited = self.waited + waited, thread.waited + waited * (not thread.depth)
            self.asked, self.given, self._waited_in_all = None, moment if self.batches else None, thread.waited
            if self.batches == 1 and not self._had:
                self.waited, self.fetched = (0, 0) if self.cold else (self.waited, self.fetched)
                self.startup = self.waited
            elif self.batches == self._had > 0:
                self.startup += waited

    @property
    def running(self) -> bool:
        """Whether the epoch is in progress: a batch is awaited, or one was taken recently."""
        if self.ended or self.error or (self.iterator and self.iterator() is None):
            return False
        patience = max(_RUNNING_SECONDS, 10 * self.worked / max(1, self.batches))
        return self.asked is not None or (self.given is not None and now() - self.given < patience)


class _Restarts(NamedTuple):
    """Totals for consecutive epochs that were abandoned after one batch, as by `next(iter(loader))`."""

    epochs: int = 0
    waited: float = 0.0
    worked: float = 0.0


class Meter:
    """The figures of one loader over its epochs, and the verdict on it."""

    def __init__(self, name: str, variable: bool, kind: str, site: object) -> None:
        """Start the figures for one loader, whose `kind` is "torch" or "fastai".

        `variable` says whether `name` is an expression that reaches the loader from the notebook's variables. If not,
        `site`, the line that iterates over it, tells it from other loaders of that name.
        """
        self.identity, self.epochs, self.is_alive = (name, None if variable else site), 0, True
        self.id, self.name, self.variable, self.kind = next(_ids), name, variable, kind
        self.batch_size: int | None = None
        self.is_iterable, self._restarts = False, _Restarts()
        self.total = 0  # samples, over all epochs
        self.batches = 0
        self.current: Tally | None = None
        self._earlier: Tally | None = None

    def begin(self, workers: int, ours: bool) -> Tally:
        """Start a new epoch, and return its tally."""
        self.epochs += 1
        last, (epochs, waited, worked), self._restarts = self.current, self._restarts, _Restarts()
        if last and last.batches == 1 and last.given and not last.ended:
            self._restarts = _Restarts(epochs + 1, waited + last.waited, worked + now() - last.given)
        self._earlier, self.current = self.shown, Tally(meter=self, workers=workers, ours=ours)
        return self.current

    @property
    def shown(self) -> Tally | None:
        """The tally to display. A look at one batch, as by `show_batch`, does not replace an epoch's figures."""
        tally, earlier = self.current, self._earlier
        if tally and earlier and tally.batches <= 1 and not (tally.ended or tally.error):
            asked = tally.asked
            return tally if asked is not None and now() - asked > _RUNNING_SECONDS else earlier
        return tally

    def entry(self) -> dict[str, Any]:
        """Return the loader's entry for the board. The queue's figures are averages over the epoch."""
        tally = self.shown
        assert tally is not None
        asked, counted = tally.asked, tally.samples
        waited = tally.waited + (now() - asked if asked is not None and tally.batches else 0)
        rest = tally.worked + tally.elsewhere
        seconds, share, verdict = waited + rest, None, None
        if rest and (tally.batches > 1 or tally.ended):
            if tally.workers and tally.batches > 1 and not self._starts_slowly(tally):
                waited -= tally.startup
            share, of_all = waited / (waited + rest), (waited + tally.elsewhere) / (waited + rest)
            is_culprit = tally.elsewhere > 0 and waited >= tally.elsewhere / 2
            verdict = _verdict(of_all if is_culprit else share, tally.workers)
            if verdict == "model-bound" and tally.elsewhere > tally.worked:
                verdict = "balanced"
        advice = None if share is None else self._advice(tally, verdict, share)
        if (restarts := self._restarts).epochs >= _FEWEST_RESTARTS and self.current and self.current.batches <= 1:
            seconds = (restarts.waited + restarts.worked) / restarts.epochs * max(1, tally.batches)
            verdict = _verdict(share := restarts.waited / (restarts.waited + restarts.worked), workers=0)
            advice = self._advice(tally, verdict, share)
            advice += " Each step starts the loader anew, as `next(iter(loader))` does. Make the iterator once."
        if tally.error:
            verdict, advice = None, f"It has no verdict, since its last epoch ended with {tally.error}."
        return {
            "id": str(self.id),
            "name": self.name,
            "kind": self.kind,
            "ours": tally.ours and tally.workers > 0,
            "workers": tally.workers,
            "running": bool(self.current and self.current.running),
            "samples": counted,
            "batches": tally.batches,
            "total_samples": self.total,
            "total_batches": self.batches,
            "samples_per_s": counted / seconds if counted and share is not None else None,
            "wait_share": share,
            # `batch_seconds` is a lower bound.
            "batch_seconds": (tally.waited - tally.startup) * max(1, tally.workers) / max(1, tally.batches),
            "ready": round(tally.ready / tally.batches) if tally.capacity and tally.batches else None,
            "capacity": tally.capacity,
            "verdict": verdict,
            "error": tally.error,
            "step": _shares_of_step(tally, waited) if share is not None and tally.backward else None,
            "advice": advice,
            "call": f"pm.loader({self.name.removesuffix('.train').removesuffix('.valid') if self.variable else '...'})",
            "blocker": None,
        }

    def _starts_slowly(self, tally: Tally) -> bool:
        """Return whether starting and stopping the workers takes a large share of each epoch."""
        return tally.ended and self.epochs > 1 and tally.startup > (tally.worked + tally.elsewhere) / 2

    def _advice(self, tally: Tally, verdict: str | None, share: float) -> str:
        """Return the sentences that explain the verdict and say what to try."""
        opening, name = f"The loop waits for batches {share:.0%} of the time.", self.name if self.variable else "..."
        if verdict == "model-bound":
            return f"{opening} The rest goes to its own step, so more workers would not help."
        if verdict == "balanced":
            other = " It waits longer for another loader." * (tally.elsewhere > max(tally.worked, tally.waited))
            return f"{opening} A faster loader would save no more than that.{other}"
        cpus = system.machine.usable_cpus()
        if tally.fetched < tally.waited / 2 and self.kind == "fastai":
            cure = "Most of that is `after_batch`, which runs in the kernel. Make it cheaper, or run it on a GPU."
        elif tally.ended and tally.workers and not tally.ours and tally.startup > tally.waited / 2:
            cure = "Most of that is before the first batch. `pm.loader` keeps its workers from epoch to epoch."
        elif tally.workers < cpus:
            cure = (
                f"Try num_workers={min(cpus, max(2, 2 * tally.workers))}. `pm.diagnose({name})` finds the best number."
            )
            cure += " First make the dataset give each worker its own share." * (self.is_iterable and tally.workers < 2)
        else:
            cure = (
                f"Every CPU has a worker, so make samples cheaper. `pm.diagnose({name})` shows where their time goes."
            )
        return f"{opening} {cure}"


def _shares_of_step(tally: Tally, waited: float) -> dict[str, float]:
    """Return each phase's share of a training step. Time not otherwise measured counts as the forward pass."""
    forward = max(0, tally.worked - tally.backward - tally.optimizer)
    parts = {"loading": waited, "forward": forward, "backward": tally.backward, "optimizer": tally.optimizer}
    return {name: round(seconds / sum(parts.values()), 3) for name, seconds in parts.items()}


def _verdict(wait_share: float, workers: int) -> str:
    """Classify a loader by the share of the time that the loop waits for it.

    Loader-bound means that loading takes over 1.5 times as long as a step. Workers load during the step, so with them
    the thresholds are lower.
    """
    bound, free = (1 / 3, 0.1) if workers else (0.6, 0.25)
    return "loader-bound" if wait_share > bound else "model-bound" if wait_share < free else "balanced"
