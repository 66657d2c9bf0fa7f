"""Measures every loader in the kernel, through hooks on the libraries' iterators."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from parallel_magics import system
from parallel_magics.errors import ParallelWarning, headline, hide_our_frames, warn
from parallel_magics.loaders.adapters import adapter_of, fastai_, torch_
from parallel_magics.loaders.watching import forks, steps
from parallel_magics.loaders.watching.meters import Meter, Tally, now, thread
from parallel_magics.loaders.watching.names import in_callers, name_of
from parallel_magics.patches import Patches
from parallel_magics.telemetry.text import cut
from parallel_magics.worker.environment.imports import importer

T = TypeVar("T")

_TALLY = "_parallel_magics_tally"  # the attribute under which an iterator holds its `Tally`
_MOST_METERS = 12


class Watcher:
    """Hooks the libraries' iterators, and keeps a meter for each loader that runs."""

    def __init__(self) -> None:
        self.on = False
        self.meters: list[Meter] = []  # the latest first
        self._by_loader: dict[int, Meter] = {}
        self._patches = Patches()
        self._aside = threading.local()  # holds `iterators` while a thread is inside `unmeasured`
        self.on_epoch: Callable[[], object] = lambda: None
        self._timed: set[str] = set()  # the libraries whose training steps are timed

    def start(self) -> None:
        self.on = True
        self._install()

    def stop(self) -> None:
        """Stop watching, and give torch and fastai their own methods back."""
        self.on = False
        self._patches.undo()

    def _install(self) -> None:
        """Hook torch's and fastai's iterators, now or when they are imported, unless that is already done."""
        if not (patches := self._patches).are_applied:
            patches.on_undo(setattr, self, "on", False)
            hooks = _starting, _resetting, _advancing, _drawing
            importer.patch_when_imported(torch_.MODULE, lambda _: self.safely(torch_.hook, patches, *hooks), patches)
            if patches.are_applied:  # a failure above has undone them
                importer.patch_when_imported(
                    fastai_.MODULE, lambda _: self.safely(fastai_.hook, patches, _iterating), patches
                )

    def safely(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Call `function`. If it fails, stop watching and warn, so that a change in a library cannot break training."""
        try:
            return function(*arguments)
        except Exception as error:
            if self.on:
                self.stop()
                words = f"Loaders are no longer watched: this version of torch or fastai differs ({headline(error)})."
                try:
                    warn(ParallelWarning(f"{words} They run as before."))
                except ParallelWarning:  # a filter has made it an error
                    print(words)
            return None

    @contextmanager
    def unmeasured(self, iterators: list[Any]) -> Iterator[None]:
        """Within this context, do not measure this thread's epochs, and add their iterators to `iterators`.

        `pm.diagnose` uses this to keep its own runs out of the monitor, and to stop their workers afterwards.
        """
        self._aside.iterators = iterators
        try:
            self._install()
            yield
        finally:
            self._aside.iterators = None
            if not self.on:
                self.stop()

    def begin(self, loader: Any) -> Tally | None:
        """Start measuring an epoch, and return its tally, or None if the loader is not to be measured."""
        if not (adapter := adapter_of(loader)) or getattr(self._aside, "iterators", None) is not None:
            return None
        if (meter := self._by_loader.get(id(loader))) is None:
            variable = name_of(loader)
            local, site = (None, None) if variable else in_callers(loader)
            name = cut(variable or local or f"{type(loader).__name__} of {type(loader.dataset).__name__}")
            meter = self._by_loader[id(loader)] = Meter(name, bool(variable), adapter.KIND, None if local else site)
            weakref.finalize(loader, self._forget, id(loader))
        meter.batch_size = adapter.batch_size_of(loader)
        meter.is_iterable = adapter.is_iterable(loader)
        tally = meter.begin(adapter.workers_of(loader), adapter.is_ours(loader))
        others = [each for each in self.meters if each is not meter and not _gives_way(each, meter)]
        self.meters = [meter, *others][:_MOST_METERS]
        self._watch_steps()
        self.on_epoch()
        return tally

    def _watch_steps(self) -> None:
        """Start timing training steps. This waits until a loader runs, so other notebooks are left alone."""
        for module, watch in (("torch.optim", steps.watch_torch), ("fastai.optimizer", steps.watch_fastai)):
            if module in sys.modules and module not in self._timed:
                self._timed.add(module)
                self._patches.on_undo(self._timed.discard, module)
                watch(self._patches)

    def _forget(self, loader: int) -> None:
        """Mark the meter of a garbage-collected loader, given by its id, as dead. Its figures are still shown."""
        if meter := self._by_loader.pop(loader, None):
            meter.is_alive = False

    def before_cell(self, _: object) -> None:
        """Note when the cell begins, so that an epoch from an earlier cell starts its clock again from here."""
        thread.cell_began = now()

    def after_cell(self, _: object) -> None:
        """Stop each loader's clock, so that the time between cells does not count."""
        for meter in self.meters:
            if meter.current:
                meter.current.park()

    def attach(self, iterator: Any, source: Any) -> Tally | None:
        """Attach the epoch's tally to a torch iterator, and return the tally.

        `source` is a torch loader, or the `fake_l` of a fastai loader, whose epoch may already have begun.
        """
        loader = fastai_.loader_of(source) if fastai_.is_feeder(source) else source
        tally = meter.current if (meter := self._by_loader.get(id(loader))) else None
        if not (tally and tally.depth and tally.iterator is None) and (tally := self.begin(loader)) is None:
            return None
        earlier = vars(iterator).get(_TALLY)
        tally.iterator, tally.pages = weakref.ref(iterator), earlier.pages if earlier else {}
        tally.capacity = (tally.workers and tally.workers * source.prefetch_factor) or None
        vars(iterator).update({_TALLY: tally, f"{_TALLY}_keyed": torch_.has_keyed_batches(source)})
        if tally.workers and not earlier:
            weakref.finalize(iterator, forks.take_back, tally.pages, os.getpid())
        return tally

    def note(self, iterator: object) -> None:
        """Collect a new iterator if this thread is inside `unmeasured`.

        `pm.diagnose` can then stop that iterator's workers when it has finished.
        """
        if (iterators := getattr(self._aside, "iterators", None)) is not None:
            iterators.append(iterator)

    def disown(self) -> None:
        """Stop measuring in a forked child of the kernel."""
        self.on = False


def _gives_way(earlier: Meter, later: Meter) -> bool:
    """Return whether the later meter replaces the earlier one, because the same loader was created again."""
    runs = bool(earlier.current and earlier.current.running)
    return earlier.identity == later.identity and not runs and (later.variable or not earlier.is_alive)


watcher = Watcher()
system.processes.on_fork(watcher.disown)


def _begin_epoch(method: Any, iterator: Any, source: Any, arguments: Any, keywords: Any) -> None:
    """Call an iterator's `__init__` or `_reset`, and count its time as waiting in a new epoch."""
    tally = watcher.safely(watcher.attach, iterator, source) if watcher.on else None
    if tally is None:
        vars(iterator).pop(_TALLY, None)
        method(iterator, source, *arguments, **keywords)
        return
    tally.ask()
    started = now()
    try:
        with forks.giving_pages(tally.pages):
            method(iterator, source, *arguments, **keywords)
        if epochs := vars(iterator).get("epochs") if tally.ours else None:
            tally.cold = epochs.cold
            for worker in epochs.workers:
                worker.loader = str(tally.meter.id)
    finally:
        tally.fetched += now() - started
        tally.give()


def _starting(method: Any) -> Any:
    """Wrap an iterator's `__init__` to begin an epoch."""

    def start(self: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            watcher.note(self)
            _begin_epoch(method, self, loader, arguments, keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return start


def _resetting(method: Any) -> Any:
    """Wrap an iterator's `_reset` to begin an epoch, unless `__init__` is calling it and has already done so."""

    def reset(self: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            if (tally := vars(self).get(_TALLY)) and tally.depth:
                method(self, loader, *arguments, **keywords)
            else:
                _begin_epoch(method, self, loader, arguments, keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return reset


def _drawing(method: Any) -> Any:
    """Wrap an iterator's `_next_index` to record each batch's size."""

    def draw(self: Any) -> Any:
        keys = method(self)
        if watcher.on and (tally := self.__dict__.get(_TALLY)) and self.__dict__[f"{_TALLY}_keyed"]:
            tally.sizes.append(len(keys) if hasattr(type(keys), "__len__") else 1)
        return keys

    return draw


def _ready(iterator: Any, tally: Tally) -> int:
    """Return how many prefetched batches the iterator has ready."""
    if tally.ours:
        return queue.ready or 0 if (queue := iterator.epochs.queue()) else 0
    return min(torch_.ready_batches(iterator) or 0, tally.capacity or 0)


def count_samples(batch: object, batch_size: int | None) -> int:
    """Estimate the number of samples in a batch whose keys are not known."""
    return 1 if batch_size == 1 else min(torch_.first_length(batch) or batch_size or 1, batch_size or 1 << 62)


def _count(tally: Tally, batch: object, ready: int) -> None:
    """Add one batch to the figures of its epoch and its loader."""
    meter = tally.meter
    samples = tally.sizes.popleft() if tally.sizes else count_samples(batch, meter.batch_size)
    tally.samples += samples
    tally.batches += 1
    tally.ready += ready
    meter.total += samples
    meter.batches += 1


def _fault(error: BaseException) -> str | None:
    """Return the name of a dataset's error, or None for the end of the data or an interrupt."""
    is_fault = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return type(error).__name__ if is_fault else None


def _advancing(method: Any) -> Any:
    """Wrap an iterator's `__next__` to time and count each batch."""

    def advance(self: Any) -> Any:
        tally = self.__dict__.get(_TALLY) if watcher.on else None
        if tally and tally.ended:
            tally = None
        if tally:
            ready = (tally.workers and watcher.safely(_ready, self, tally)) or 0
            tally.ask()
            started = now()
        try:
            batch = method(self)
            if tally:
                tally.error = None  # the loop has caught any earlier error and continued
                watcher.safely(_count, tally, batch, ready)
            return batch
        except BaseException as error:
            if tally:
                tally.ended, tally.error = isinstance(error, StopIteration), _fault(error)
                tally.sizes.popleft() if tally.sizes else None
            hide_our_frames(error)
            raise
        finally:
            if tally:
                tally.fetched += now() - started
                tally.give()

    return advance


def _iterating(method: Any) -> Any:
    """Wrap fastai's `DataLoader.__iter__`, so that its own work, such as `after_batch`, counts as loading."""

    def iterate(self: Any) -> Iterator[Any]:
        batches = method(self)
        if not (tally := watcher.safely(watcher.begin, self) if watcher.on else None):
            yield from batches
            return
        try:
            while True:
                tally.ask()
                try:
                    batch = [next(batches)]
                except StopIteration:
                    return
                except Exception as error:
                    tally.error = _fault(error)
                    raise
                finally:
                    tally.give()
                yield batch.pop()  # so that this frame does not keep it
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            batches.close()

    return iterate
