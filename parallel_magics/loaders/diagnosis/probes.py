"""The measurements of `pm.diagnose`. Each takes its own copy of the loader, and runs it for a limited time."""

import importlib
import linecache
import os
import time
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from parallel_magics import system
from parallel_magics.errors import is_ours
from parallel_magics.loaders.adapters import adapter_of
from parallel_magics.loaders.leaves import Fingerprint
from parallel_magics.loaders.watching.watch import count_samples
from parallel_magics.telemetry.text import cut
from parallel_magics.transfer.origin import is_library_file

_LEAST_SECONDS, _ENOUGH_EPOCHS = 0.4, 2
_INTERVAL = 0.001
_CONTAINERS = ("Compose", "Pipeline", "Sequential")  # classes that only call a series of transforms
# Library files that only pass a call on to a transform.
_PLUMBING = (
    "torch/nn/modules/module.py",
    "fasttransform/transform.py",
    "fastcore/transform.py",
    "fastcore/dispatch.py",
)
_READERS = ("__getitem__", "__getitems__", "__iter__", "__next__")


class LoaderTiming(NamedTuple):
    """What one timed run of a loader has shown."""

    samples_per_s: float
    first_batch: float  # the seconds until it arrived


class Pass(NamedTuple):
    """The fingerprints from one run through a loader, and whether it reached the end."""

    fingerprints: list[Fingerprint]
    complete: bool


def load(modules: Iterable[str]) -> None:
    """Import torch and these modules in the helper process, so that no measurement includes their import."""
    for name in ("torch", *modules):
        importlib.import_module(name)


def speed(loader: Any, seconds: float) -> LoaderTiming:
    """Measure a loader's throughput, and the time to its first batch.

    Short epochs are timed whole. In a long one, each worker's first batch is left out.
    """
    adapter = adapter_of(loader)
    size, skipped = adapter.batch_size_of(loader), max(1, adapter.workers_of(loader))
    started, samples, epochs = time.perf_counter(), 0, 0
    marks: list[tuple[float, int]] = []
    while not marks or marks[-1][0] < (seconds if epochs < _ENOUGH_EPOCHS else min(seconds, _LEAST_SECONDS)):
        before = samples
        for batch in loader:
            samples += count_samples(batch, size)
            marks.append((time.perf_counter() - started, samples))
            if marks[-1][0] > seconds and len(marks) % skipped == 0:
                break
        else:
            epochs += 1
            if not samples:
                raise ValueError("the loader gives no batch")
            if samples == before:  # an iterable dataset that can be read once
                break
    then, before = marks[skipped - 1] if not epochs and len(marks) >= 3 * skipped else (0.0, 0)
    return LoaderTiming((samples - before) / (marks[-1][0] - then), marks[0][0])


def read(checker: Any, seconds: float) -> Pass:
    """Collect fingerprints from a loader prepared by `make_checker`, until it ends or time runs out.

    `pm.diagnose` compares such passes, to tell whether workers change the samples.
    """
    deadline, fingerprints = time.perf_counter() + seconds, list[Fingerprint]()
    for batch in checker:
        fingerprints += batch
        if time.perf_counter() > deadline:
            return Pass(fingerprints, False)
    return Pass(fingerprints, True)


def read_twice(checker: Any, seconds: float) -> tuple[Pass, Pass]:
    """Read the loader twice, so that the caller can tell which parts of its samples are random."""
    return read(checker, seconds), read(checker, seconds)


def profile(loader: Any, seconds: float) -> dict[str, float]:
    """Return each transform's share of the loading time, by sampling the stack every millisecond."""
    spent, last = Counter[str](), time.perf_counter()

    def look(frame: FrameType | None) -> None:
        """Charge the time since the last stack sample to whatever is running now."""
        nonlocal last
        weight = time.perf_counter() - last  # a sample is late if C code was running
        spent[_place_of(frame)] += round(1e6 * weight)
        last = time.perf_counter()

    with system.processes.sampling(look, _INTERVAL):
        speed(loader, seconds)
    return {name: count / spent.total() for name, count in spent.most_common()}


def _place_of(frame: FrameType | None) -> str:
    """Name what the stack is running: collation, the outermost transform, or else the dataset's own line."""
    stack = []
    while frame and frame.f_code is not speed.__code__:
        if not (is_ours(frame) or frame.f_globals.get("__name__") == "torch._ops"):  # these only wrap a plain call
            stack.append(frame)
        frame = frame.f_back
    place, container = "the loader itself", None
    for frame in reversed(stack):
        code = frame.f_code
        file = code.co_filename.replace(os.sep, "/")
        owner = frame.f_locals.get("self")
        if "collate" in code.co_name or code.co_name == "create_batch":
            return "collating"
        if any(cls.__name__ in _CONTAINERS for cls in type(owner).__mro__):
            container = owner
        elif code.co_name in ("__call__", "forward") and owner is not None:
            return cut(str(getattr(owner, "__dict__", {}).get("_name") or type(owner).__name__))
        elif container is not None and not file.endswith(_PLUMBING):
            return cut(code.co_qualname)
        elif code.co_name in _READERS and not file.endswith(("dataloader.py", "fastai/data/load.py")):
            line = linecache.getline(code.co_filename, frame.f_lineno).strip()
            place = cut(code.co_qualname if is_library_file(code.co_filename) or not line else line)
    return place
