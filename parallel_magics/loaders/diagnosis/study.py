"""`pm.diagnose`: tries copies of a loader with several settings.

Runs with no workers happen in a helper process, so that they cannot change the dataset or hang the kernel.
"""

import itertools
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from parallel_magics.api.dropins.pool import Pool
from parallel_magics.errors import ParallelWarning, headline, hide_our_frames, message_of
from parallel_magics.jobs.pools import choose_pool, shape
from parallel_magics.jobs.reporting import status
from parallel_magics.jobs.reporting.line import Line
from parallel_magics.loaders.adapters import fastai_, torch_
from parallel_magics.loaders.diagnosis import comparison, probes
from parallel_magics.loaders.diagnosis.report import NONE, OURS, STOCK, Diagnosis, Trial, setting
from parallel_magics.loaders.running import audit, wrap
from parallel_magics.loaders.watching.names import name_of
from parallel_magics.loaders.watching.watch import count_samples, watcher
from parallel_magics.options import FLAGS, Options
from parallel_magics.patches import Patches
from parallel_magics.worker.environment import rng

_MOST_WORKERS = 16
_START_SECONDS = 120  # for a new process to import the libraries
_SHORT_GRACE = 1.0  # seconds for torch's workers to exit after a failed run; after others they may finish their batch


def diagnose(dl: Any, *, seconds: float = 20) -> Diagnosis:
    """Try a torch or fastai loader for about `seconds`, and return a report that displays itself.

    It has the throughput at several worker counts, with the setting to use; where a sample's time goes; samples
    that workers duplicate, lose or change; and the first that holds NaN. The loader is left as it was.
    """
    patches = Patches()
    try:
        if (budget := FLAGS["timeout"].check("seconds", seconds)) is None:
            raise ValueError("seconds must be finite")
        group = fastai_.members(dl)
        loader = group[0] if group else dl
        adapter = wrap.checked_adapter("diagnose", loader)
        wrap.install(patches)
        with rng.restoring_globals(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")  # our own warnings bypass this filter
            report = _Study(adapter, loader, name_of(dl) or "dl", budget).run()
        told = [str(each.message) for each in caught if issubclass(each.category, ParallelWarning)]
        report.problems += sorted({words for words in told if audit.REPEATED not in words})
        return report
    except BaseException as error:
        hide_our_frames(error)
        raise
    finally:
        patches.undo()


class _Study:
    """Runs the measurements on one loader within a time budget, and fills in the report."""

    def __init__(self, adapter: Any, loader: Any, name: str, seconds: float) -> None:
        self._adapter, self._loader, own = adapter, loader, adapter.workers_of(loader)
        cpus = min(shape(None, None, ())[0], _MOST_WORKERS)
        self._counts = sorted({1, 2, cpus // 4, cpus // 2, cpus, own} - {0})
        self._slice = seconds / (2 * len(self._counts) + 6)  # the seconds for one measurement
        self._patience = max(1.0, seconds / 2)  # the timeout for one batch
        self._left, self._begun, self._line = 2 * seconds, 0, Line()
        self._report = Diagnosis(
            name=name,
            dataset=type(loader.dataset).__name__,
            is_iterable=adapter.is_iterable(loader),
            is_fastai=adapter is fastai_,
            seconds=seconds,
        )
        self._report.current = (OURS if adapter.is_ours(loader) else STOCK) if own else NONE, own
        self._keys = adapter.keys_to_check(self._variant(0, NONE))

    def run(self) -> Diagnosis:
        try:
            self._probe()
            return self._report
        finally:
            self._line.show("", None)

    def _show(self, doing: str) -> None:
        most = 2 * len(self._counts) + 7
        self._line.show(f"pm.diagnose: {doing}", f'<progress value="{min(self._begun, most - 1)}" max="{most}">')

    def _probe(self) -> None:
        """Run every measurement: first without workers, then with torch's workers, then with ours."""
        report = self._report
        with Pool(1, threads=sys.modules["torch"].get_num_threads()) as helper:
            status.hide_pool(choose_pool(Options(pool=helper)).engine.number)
            self._show("starting")
            helper.apply_async(probes.load, [self._adapter.imports()]).get(_START_SECONDS)

            def aside(probe: Any, loader: Any) -> Any:
                """Run a measurement in the helper process, with a time limit."""
                limit = 2 * (self._slice + self._patience)
                return self._attempt(NONE, 0, lambda: helper.apply_async(probe, [loader, self._slice]).get(limit))

            if speed := aside(probes.speed, self._variant(0, NONE)):
                report.trials.append(Trial(NONE, 0, *speed))
                self._patience = max(self._patience, 2 * speed.first_batch)
            passes = aside(probes.read_twice, self._checker(0, NONE))
            report.steps = aside(probes.profile, self._variant(0, NONE)) or {}
        self._try_workers(STOCK)
        # After a timeout in the helper, skip our workers: unpickling the dataset may be what hangs.
        if not (NONE in report.failed and report.failed[NONE][2]):
            self._try_workers(OURS)
        if passes:
            self._check_samples(*(_keyed(each, self._keys) for each in passes))
        if report.is_fastai and (best := report.best):
            source = self._variant(max(1, best.workers), STOCK if best.kind == STOCK else OURS)
            seconds = self._attempt(STOCK if best.kind == STOCK else OURS, 1, lambda: self._time_after_batch(source))
            report.count_after_batch(seconds or 0.0)

    def _time_after_batch(self, source: Any) -> float:
        """Return the seconds per sample in `after_batch`. The fastest batch counts: the first may start a GPU."""
        transform, size, times = (
            fastai_.after_batch_of(self._loader),
            self._adapter.batch_size_of(source),
            list[float](),
        )
        deadline = time.perf_counter() + self._slice
        for batch in itertools.islice(source, 4):
            started = time.perf_counter()
            transform(batch)
            times.append((time.perf_counter() - started) / count_samples(batch, size))
            if times[1:] and time.perf_counter() > deadline:
                break
        return min(times, default=0.0)

    def _variant(self, workers: int, kind: str) -> Any:
        """Return a copy of the loader with this many workers of this kind."""
        return self._adapter.variant(self._loader, workers, kind == OURS, self._patience)

    def _checker(self, workers: int, kind: str) -> Any:
        """Return a copy of the loader that yields its samples' fingerprints."""
        self._adapter.make_checker(made := self._variant(workers, kind), self._keys)
        return made

    def _attempt(self, kind: str, workers: int, work: Callable[[], Any]) -> Any:
        """Run one measurement, and return its result, or None if it fails or the time budget is spent.

        After a failure, that kind of loader is not tried again.
        """
        self._report.cut_short |= self._left <= 0
        if kind in self._report.failed or self._report.cut_short:
            return None
        self._show(setting(kind, workers).lower().replace("with", "trying it with", 1))
        self._begun += 1
        iterators, started, grace = list[Any](), time.perf_counter(), _SHORT_GRACE
        try:
            with watcher.unmeasured(iterators):
                result, grace = work(), self._patience
            return result
        except Exception as error:
            late = isinstance(error, multiprocessing.TimeoutError) or "timed out" in message_of(error)
            words = f"no batch came in {time.perf_counter() - started:.0f} s" if late else _cause(error)
            self._report.failed[kind] = workers, words, late
            return None
        finally:
            for iterator in iterators:
                iterator.epochs.close() if kind == OURS else torch_.stop_stock_workers(iterator, grace)
            self._left -= time.perf_counter() - started

    def _try_workers(self, kind: str) -> None:
        """Time one kind of loader at each worker count. Our workers are started first, outside the time budget."""
        if kind == OURS:
            left, most = self._left, self._counts[-1]
            warm_up = self._attempt(kind, most, lambda: probes.speed(self._variant(most, kind), 1e-9))
            self._left, self._report.cold_start = left, warm_up and warm_up.first_batch
        for workers in reversed(self._counts):
            loader = self._variant(workers, kind)
            if speed := self._attempt(kind, workers, lambda: probes.speed(loader, self._slice)):  # noqa: B023
                self._report.trials.append(Trial(kind, workers, *speed))

    def _check_samples(self, reference: probes.Pass, second: probes.Pass) -> None:
        """Compare the samples from workers with two passes made without workers, and look for NaN and infinity."""
        report, workers = self._report, max(2, self._adapter.workers_of(self._loader))
        report.checked, report.checked_all = len(reference.fingerprints), reference.complete
        report.not_finite = next((each for each in reference.fingerprints if each.not_finite is not None), None)
        random = comparison.random_parts(reference, second)
        report.has_random_parts = bool(random)

        def read(kind: str, count: int) -> probes.Pass | None:
            found = self._attempt(kind, count, lambda: probes.read(self._checker(count, kind), 2 * self._slice))
            return _keyed(found, self._keys) if found else None

        def compare(first: probes.Pass, other: probes.Pass) -> comparison.Differences | None:
            return comparison.compare(first, other, random, report.is_iterable)

        runs = {kind: found for kind in (STOCK, OURS) if (found := read(kind, workers))}
        if STOCK in runs and (stock := compare(reference, runs[STOCK])) and stock.different:
            # A single forked worker has the kernel's string hashes, and shares its files with no other worker.
            single = read(STOCK, 1)
            if single and (alone := compare(reference, single)) and alone.different:
                reference, report.depends_on_process = single, True
        report.differences = {kind: (workers, compare(reference, run)) for kind, run in runs.items()}


def _keyed(found: probes.Pass, keys: list[Any] | None) -> probes.Pass:
    """Fill in the keys that a pass's fingerprints lack. An iterable dataset's samples are keyed by position."""
    known = keys if keys is not None and len(keys) >= len(found.fingerprints) else range(len(found.fingerprints))
    pairs = zip(found.fingerprints, known, strict=False)
    return found._replace(fingerprints=[each._replace(key=key) if each.key is None else each for each, key in pairs])


def _cause(error: BaseException) -> str:
    """Summarize an error, without the worker's traceback that torch puts in its message."""
    text = message_of(error).strip()
    words = text.splitlines()[-1] if text.startswith("Caught ") else headline(error)
    # "Raised by item" is a note from the helper's pool, and says nothing about the loader.
    notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith("Raised by item")]
    return ". ".join(part.removesuffix(".") for part in (words, *notes[:1]))
