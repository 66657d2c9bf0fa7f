"""Gives each block of a loop the random generator states that a serial run would have, where they can be predicted.

The worker only guesses. It reports each block's start and end states, and the kernel checks that they join up.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.generators import global_source
from parallel_magics.worker.environment.imports import importer
from parallel_magics.worker.environment.rng import ItemGenerators
from parallel_magics.worker.messages import Entropy, SerialDraws, Trace
from parallel_magics.worker.output.capture import capture
from parallel_magics.worker.tries.patterns import Pattern, Recording

Key = str | int
_SEEDING = {"numpy.random": ["seed"], "torch": ["manual_seed", "random.manual_seed"]}
_RESTORING = {"numpy.random": ["set_state"], "torch": ["set_rng_state", "random.set_rng_state"]}
_patches = Patches()
_listener: "SerialGenerators | None" = None


class Drawn(NamedTuple):
    """How one block of items has used one random generator. `--keep` stores this as a tuple."""

    key: Key
    items: int
    # The `Generator.mark` at the block's start. It is None if the block began by seeding the generator, and 0 if the
    # worker seeded it by the block's position.
    start: int | None
    end: Any  # the final state; None if the worker seeded the generator, or if the state does not show all its use
    seeds: bool  # the block has seeded the generator
    after_step: bool  # the generator was used after one of the block's ordered statements
    pattern: Pattern | None = None


class SerialGenerators(ItemGenerators):
    """Puts seeded generators in the predicted serial state before each block, and reports how they were used.

    Without `SerialDraws`, as in a map, each block gets independent random numbers.
    """

    def __init__(self, entropy: Entropy, draws: SerialDraws | None, namespace: dict[str, Any]) -> None:
        super().__init__(entropy)
        self._draws, self._namespace, self._learns = draws, namespace, bool(draws and draws.learns)
        self._origins = dict(draws.origins) if draws else {}
        self._next: dict[Key, int] = {}  # the item whose starting state each seeded generator is in
        self._marks: dict[Key, tuple[object, int]] = {}  # each one's `Generator.spare` and `mark` at that item
        self._starts: dict[Key, object] = {}  # the state of every generator at the start of the block
        self._at_step: dict[Key, object] | None = None  # the same, at the block's first ordered statement
        self._reseeded: dict[Key, bool] = {}  # the generators that the block seeded; True if before any draw
        self._unseeded: dict[Key, object] = {}  # the state of each of those before its first seeding
        self._recordings: dict[Key, tuple[Recording, object]] = {}
        self._item = 0
        self.has_drawn = False

    def watch_seeding(self, undo: ExitStack) -> None:
        """Detect calls that seed a generator, until `undo` is closed."""
        global _listener
        if self._draws:
            _listener = self
            undo.callback(globals().__setitem__, "_listener", None)
            if not _patches.are_applied:
                cpython.watch_seeding(
                    _patches,
                    lambda source, _: _listener.note_seeding(source) if _listener else None,
                    lambda source, state: _listener and _listener.undoes_seeding(source, state),
                )
            for module in _SEEDING:
                importer.when_imported(module, _watch_library)

    def note_seeding(self, source: object) -> None:
        """Record that the block is about to seed this generator, and whether it has drawn from it first."""
        for key, start in self._starts.items():
            if (generator := self._generators[key][0]).source is not source:
                continue
            if self._at_step:  # this counts as a use after the step, even if it leads to the same state
                self._at_step[key] = None
            if key not in self._reseeded:
                self._reseeded[key] = generator.state() == start
                self._unseeded[key] = generator.save() if isinstance(source, random.Random) else generator.state()

    def undoes_seeding(self, source: object, state: object = None) -> bool:
        """Return whether the block puts a generator back as it was before it seeded it, and if so forget the seeding.

        Later draws then depend on the earlier items again. `state` is what a `random.Random` is about to be given.
        Any other generator has been given its state already.
        """
        for key in self._reseeded:
            generator = self._generators[key][0]
            if generator.source is source and self._unseeded[key] == (generator.state() if state is None else state):
                del self._reseeded[key]
                return True
        return False

    def begin(self, index: int, attempt: int = 0) -> None:
        """Set up every generator for the block that starts at `index`, and forget the last block's seeding calls."""
        self._item, self._at_step, self._reseeded = index, None, {}
        super().begin(index, attempt)

    def _seed_one(self, key: Key, index: int) -> None:
        """Put a generator in its predicted serial state if it has one, or else seed it by the block's position."""
        generator = self._generators[key][0]
        if key in self._origins:
            self._position(key)
            if key == "torch":
                self._seed_devices(index)
        else:
            super()._seed_one(key, index)
        if self._draws:
            self._starts[key] = self._seeded.pop(key, None) or generator.state()

    def _position(self, key: Key) -> None:
        """Move a seeded generator to its predicted state for the current item, by skipping earlier items' draws."""
        assert self._draws is not None
        generator, pattern = self._generators[key][0], self._draws.patterns.get(key)
        if self._origins[key] is None:  # the generator came with the shared data, already in its initial state
            self._origins[key] = generator.save()
        if (at := self._next.get(key)) is None or at > self._item or (at < self._item and not pattern):
            generator.restore(self._origins[key])
            self._marks.pop(key, None)
            at = self._draws.first
        if pattern and at < self._item:
            pattern.skip(generator, self._item - at)
            self._marks.pop(key, None)
        if key not in self._marks:
            self._marks[key] = generator.spare(), generator.mark()
        if self._learns:
            self._recordings[key] = Recording(generator, self._namespace), generator.save()

    def restore(self, states: dict[Key, Any]) -> None:
        """Put generators in the states that the kernel gives, for a block that runs a second time."""
        for key, state in states.items():
            self._generators[key][0].restore(state)

    def save(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Return the present states of these generators."""
        return {key: self._generators[key][0].save() for key in keys}

    def note_step(self) -> None:
        """Save the states at the block's first step, to detect later draws, which are wrong if the step draws too."""
        if self._at_step is None:
            self._at_step = {key: self._generators[key][0].state() for key in self._starts}

    def end(self, items: int = 1) -> None:
        """Report how the finished block has used each generator."""
        starts, self._starts, self._learns = self._starts, {}, False
        for recording, _ in self._recordings.values():
            recording.stop()
        for key, start in starts.items():
            if drawn := self._drawn(key, start, items):
                capture.emit(Trace.DRAWS, tuple(drawn))
                self.has_drawn = True
        self._recordings = {}
        super().end()
        self.has_drawn |= bool(self.drawn)

    def _drawn(self, key: Key, start: object, items: int) -> Drawn | None:
        """Return how the block has used one generator, or None if it has not."""
        generator, is_foreseen, seeds = self._generators[key][0], key in self._origins, key in self._reseeded
        state, (spare, mark) = generator.state(), self._marks.get(key, (None, 0))
        on_device = key == "torch" and self._has_drawn_on_device() and not seeds
        self._next[key] = self._item + items
        has_reset = seeds and is_foreseen  # the kernel's may be in another state
        if state == start and not (has_reset or on_device) and (spare is None or generator.spare() == spare):
            return None
        after_step = self._at_step is not None and self._at_step.get(key) != state
        if not (is_foreseen or seeds):
            self.drawn.add(key)
            return Drawn(key, items, 0, None, False, after_step)
        end, has_spawned = generator.save(), type(spare) is int and generator.spare() != spare
        if is_foreseen:
            self._marks[key] = generator.spare(), generator.mark()
        if self._reseeded.get(key):
            return Drawn(key, items, None, end, True, after_step)
        recording, saved = self._recordings.get(key, (None, None))
        pattern = recording.pattern(saved, end, items) if recording and not seeds else None
        return Drawn(key, items, mark, None if on_device or has_spawned else end, seeds, after_step, pattern)

    @property
    def has_drawn_seeded(self) -> bool:
        """Whether the running block has used a seeded generator in a state that was only a guess.

        Its results may then be thrown away, so the worker stops it before any action that must not be repeated.
        """
        is_guess = self._draws is not None and self._item != self._draws.first
        unseeded = (key for key in self._origins.keys() & self._starts.keys() if not self._reseeded.get(key))
        return is_guess and any(self._generators[key][0].state() != self._starts[key] for key in unseeded)


def _watch_library(module: Any) -> None:
    """Wrap the functions of NumPy or torch that seed or restore a generator, so that calls to them are noticed."""

    def telling(real: Callable[..., Any]) -> Callable[..., Any]:
        def seed(*arguments: Any, **keywords: Any) -> Any:
            if _listener:
                _listener.note_seeding(global_source(module.__name__))
            return real(*arguments, **keywords)

        return seed

    def telling_afterwards(real: Callable[..., Any]) -> Callable[..., Any]:
        def restore(*arguments: Any, **keywords: Any) -> None:
            real(*arguments, **keywords)
            if _listener:
                _listener.undoes_seeding(global_source(module.__name__))

        return restore

    for table, make_wrapper in (_SEEDING, telling), (_RESTORING, telling_afterwards):
        for *inner, name in (path.split(".") for path in table[module.__name__]):
            if "numba" not in sys.modules:  # numba recognizes only the original function
                _patches.wrap(functools.reduce(getattr, inner, module), name, make_wrapper)
