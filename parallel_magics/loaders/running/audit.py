"""Warns when every worker repeats an iterable dataset, or draws from a copy of the same random generator.

Workers gather clues from their first batches, and the kernel compares them.
"""

import pickle
import sys
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from parallel_magics.errors import ParallelWarning, warn
from parallel_magics.loaders import leaves
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.kinds import ATOMS, loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import is_library_file
from parallel_magics.worker.environment import rng

REPEATED = "stream from its start"  # part of one warning, which `pm.diagnose` drops because it has better figures
_DEPTH, _MOST_IN_A_LIST = 5, 32
_RESEEDERS = frozenset({"seed", "manual_seed", "set_state", "setstate"})


class Clues(NamedTuple):
    """What a worker has noticed in its first batches, for the audit to compare."""

    generators: list[tuple[str, int]]  # the path and initial state checksum of each generator that was used
    # For each leaf of an iterable dataset's first batch: its digest, and whether its rows differ.
    parts: list[tuple[int, bool]]
    shards: bool  # the dataset has asked which worker it is in
    hashes: bool = False  # the notebook's code has hashed a string


def _reseeds(owner: object) -> bool:
    """Return whether the object's sample-making methods seed a generator, as a reproducible dataset's do.

    Its generators are then left out of the audit, since equal copies of them do no harm.
    """
    methods = (getattr(type(owner), name, None) for name in ("__getitem__", "__iter__", "__call__", "encodes"))
    return any(type(each) is FunctionType and _RESEEDERS & names_in(each.__code__).mentioned for each in methods)


def _generators(dataset: object, variables: dict[str, Any]) -> Iterator[tuple[str, rng.Generator]]:
    """Yield the path and adapter of each non-global random generator that the dataset or the variables reach."""
    # torch seeds a DataPipe's generators itself.
    if _reseeds(dataset) or isinstance(dataset, loaded("torch.utils.data", "IterDataPipe")):
        return
    level = [(type(dataset).__name__, dataset), *variables.items()]
    seen = {id(rng.global_generator(module).source) for module in ("random", "numpy.random", "torch")}
    for _ in range(_DEPTH):
        inner: list[tuple[str, Any]] = []
        for path, obj in level:
            if type(obj) in ATOMS or id(obj) in seen or isinstance(obj, type | ModuleType | FunctionType):
                continue
            seen.add(id(obj))
            if generator := rng.adapt(obj):
                yield path, generator
            elif isinstance(obj, list | tuple | dict):
                if len(obj) <= _MOST_IN_A_LIST:
                    pairs = obj.items() if isinstance(obj, dict) else enumerate(obj)
                    inner += [(f"{path}[{key!r}]", part) for key, part in pairs]
            elif not _reseeds(obj):
                attributes = {k: v for k, v in vars(type(obj)).items() if k[:2] != "__"} | attributes_of(obj)
                inner += [(f"{path}.{name}", part) for name, part in attributes.items()]
        level = inner


def _state(generator: rng.Generator) -> int:
    """Return a checksum of the generator's state, to tell whether it was used and whether workers start alike."""
    return zlib.crc32(pickle.dumps(generator.state()))


class Witness:
    """Gathers `Clues` in a worker. Create it after `worker_init_fn`, which may seed the generators."""

    def __init__(self, dataset: object, variables: dict[str, Any], is_iterable: bool) -> None:
        self._is_iterable, self._batches = is_iterable, 0
        self._found = [(path, each, _state(each)) for path, each in _generators(dataset, variables)]
        self._before = [first for _, _, first in self._found]
        self._hashed = False

    def hash(self, value: object) -> int:
        """Stand in for the built-in `hash`, and note any use on a string, whose hash differs from the kernel's."""
        parts = value if isinstance(value, tuple) else (value,)
        if any(isinstance(part, str | bytes | PurePath) for part in parts):
            self._hashed |= sys._getframe(1).f_code.co_name != "__hash__"
        return hash(value)

    def after(self, batch: object, shards: bool) -> Clues | None:
        """Return the clues from the batch just made, or None once the first batches are past.

        An iterable dataset's generators are judged on its second batch: before the first, it may rightly shuffle the
        same way in every worker and then take its share.
        """
        self._batches += 1
        if self._batches > 1 + self._is_iterable:
            return None
        now = [_state(generator) for _, generator, _ in self._found]
        before, self._before = self._before, now
        if self._is_iterable and self._batches == 1:
            return Clues(
                generators=[],
                parts=[(leaves.digest(leaf), leaves.is_varied(leaf)) for _, leaf in leaves.leaves(batch)],
                shards=shards,
            )
        drawn = [(path, first) for (path, _, first), a, b in zip(self._found, before, now, strict=True) if a != b]
        return Clues(generators=drawn, parts=[], shards=shards, hashes=self._hashed)


class Audit:
    """Compares the clues of one loader's workers in the kernel, and warns of each thing once."""

    def __init__(self) -> None:
        self._states: set[tuple[str, int]] = set()
        self._told: set[str] = set()
        self._first: Clues | None = None

    def begin_epoch(self) -> None:
        """Forget the last epoch's first batch, so that only batches of one epoch are compared for repeats."""
        self._first = None

    def add(self, clues: Clues, name: str, workers: int) -> None:
        """Compare one worker's clues with those seen so far, and warn of any problem."""
        for path, first in clues.generators:
            if (path, first) in self._states:
                self._tell(
                    path,
                    f"Every worker of {name} gets a copy of the generator `{path}`, so they all draw the same numbers, "
                    "and again in each epoch. Draw from torch's, NumPy's or Python's global generator instead, or "
                    "seed it in worker_init_fn with get_worker_info().seed.",
                )
            self._states.add((path, first))
        if clues.hashes:
            self._tell(
                "hash()",
                f"{name} calls hash() on a string, which differs in each process, so its batches are not the stock "
                "loader's. Use zlib.crc32(text.encode()), which also stays the same after a restart.",
            )
        if clues.parts:
            if self._first and _is_repeat(self._first, clues):
                self._tell(
                    "",
                    f"Each of the {workers} workers runs {name}'s {REPEATED}, so samples come "
                    f"{'twice' if workers == 2 else f'{workers} times'}, and others may be lost. In {name}.__iter__, "
                    "take one share by torch.utils.data.get_worker_info().id and .num_workers, or use num_workers=1.",
                )
            self._first = self._first or clues

    def _tell(self, about: str, words: str) -> None:
        """Warn once per subject, attributing the warning to the user's own line."""
        if about not in self._told:
            self._told.add(about)
            frame = sys._getframe()
            while frame.f_back and is_library_file(frame.f_code.co_filename):
                frame = frame.f_back
            warn(ParallelWarning(words), (frame.f_code.co_filename, frame.f_lineno))


def _is_repeat(first: Clues, second: Clues) -> bool:
    """Return whether two workers' first batches appear to hold the same samples.

    The test is loose because augmentation makes parts of a repeated batch differ, and constant data makes different
    shards look alike.
    """
    alike = [varied for (digest, varied), (other, _) in zip(first.parts, second.parts, strict=False) if digest == other]
    whole = len(alike) == len(first.parts) == len(second.parts)
    return whole and any(alike) if first.shards else whole or any(alike)
