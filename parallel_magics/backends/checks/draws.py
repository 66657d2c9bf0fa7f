"""Checks that a loop's items have drawn the same random numbers in workers as they would have in a serial run.

Each block of successive items must begin with the generators in the state that the previous block left.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from parallel_magics.backends.checks.lessons import Lessons
from parallel_magics.transfer import references
from parallel_magics.transfer.generators import GLOBAL_SOURCES, is_seeded, note_seeding
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import SerialDraws
from parallel_magics.worker.tries.draws import Drawn, Key


class KernelDraws(NamedTuple):
    """The random draws that a loop makes in the kernel."""

    may_draw: bool = False  # whether its ordered statements may draw
    of_prologue: tuple[Any, ...] = ()  # the generators from which its prologue draws


class _DrawnBlock(NamedTuple):
    """A block that is being applied, with the state that the kernel's generator had before it."""

    items: range
    before: object
    drawn: Drawn


class DrawChain:
    """Advances the kernel's random generators as blocks are applied, so that they match a serial loop."""

    def __init__(self, lessons: Lessons, shared: SharedData, first: int, kernel: KernelDraws) -> None:
        self._lessons, self._shared, self._kernel = lessons, shared, kernel
        found: dict[Key, rng.Generator] = {
            name: rng.global_generator(name) for name in GLOBAL_SOURCES if name in sys.modules
        }
        for each in rng.generators_of(shared.variables, shared.generators.values()):
            if id(each.source) in shared.known and not any(each.source is other.source for other in found.values()):
                found[shared.known[id(each.source)]] = each
        self._generators = found
        self.seeded = {key for key, each in found.items() if is_seeded(each.source)}
        sources = {key: id(found[key].source) for key in self.seeded}
        self.for_workers = SerialDraws(
            first=first,
            origins={key: found[key].save() if type(key) is str else None for key in self.seeded},
            patterns={key: lessons.patterns[each][1] for key, each in sources.items() if each in lessons.patterns},
            learns=lessons.learns_draws and not lessons.patterns,
        )
        self._blocks: dict[Key, _DrawnBlock] = {}  # the latest applied block of each generator, for `stop_at`
        self._expected: list[tuple[rng.Generator, int]] = []  # generators that ordered statements must not move

    def _generator(self, key: Key) -> rng.Generator:
        """Return the kernel's generator for a worker's key, which is a module's name or an object's reference."""
        if key not in self._generators:
            if type(key) is str:
                __import__(key)  # the item imported it in the worker
            found = rng.global_generator(key) if type(key) is str else None
            found = found or rng.adapt(references.resolver(self._shared.objects)(int(key)))
            assert found is not None
            self._generators[key] = found
        return self._generators[key]

    def cannot_follow(self, blocks: Iterable[Drawn]) -> bool:
        """Return whether these blocks draw in such a way that workers can never reproduce the serial numbers.

        If so, the job gives up on getting those numbers from workers, and does not try again.
        """
        for each in blocks:
            if each.seeds or each.key in self.seeded:
                is_ahead = any(self._generator(each.key).source is source for source in self._kernel.of_prologue)
                is_lost = each.end is None and each.start != 0
                if is_ahead or is_lost or (each.after_step and self._kernel.may_draw):
                    return True
        return False

    def is_broken(self, blocks: Iterable[Drawn]) -> bool:
        """Return whether the next block began with a generator in a different state from the kernel's.

        If so, its worker has drawn other numbers than a serial run would, and the block must not be applied.
        """
        guessed = (each for each in blocks if each.key in self.seeded and each.start is not None)
        return any(each.start != self._generator(each.key).mark() for each in guessed)

    def apply(self, index: int, blocks: Iterable[Drawn]) -> bool:
        """Move the generators to the states in which the block ended.

        Return whether the block also revealed a `Pattern`, which predicts what later items will draw.
        """
        has_taught, self._expected = False, []
        for each in (each for each in blocks if each.end is not None):
            generator = self._generator(each.key)
            self._blocks[each.key] = _DrawnBlock(range(index, index + each.items), generator.save(), each)
            if each.key not in self.seeded:  # for NumPy and `random`, the state does not show the seeding
                generator.seed(0)
                note_seeding(generator.source, True)
                self.seeded.add(each.key)
            generator.restore(each.end)
            self._expected += [(generator, generator.mark())] if each.after_step else []
            if each.pattern:
                self._lessons.patterns[id(generator.source)], has_taught = (generator.source, each.pattern), True
        return has_taught

    @property
    def is_disturbed(self) -> bool:
        """Whether an ordered statement drew from a generator that its iteration went on to use in the worker.

        Reading this property resets it.
        """
        expected, self._expected = self._expected, []
        return any(generator.mark() != mark for generator, mark in expected)

    def states_before(self, index: int) -> dict[Key, Any]:
        """Return the state in which this item's block found each generator that it has used."""
        return {key: before for key, (items, before, _) in self._blocks.items() if index in items}

    def rewind(self, states: dict[Key, Any]) -> None:
        """Put generators in states from inside their latest blocks, unless the kernel has drawn from them since."""
        for key, state in states.items():
            generator = self._generators[key]
            now, mark = generator.save(), generator.mark()
            generator.restore(self._blocks[key].drawn.end)
            generator.restore(state if generator.mark() == mark else now)

    def stop_at(self, position: int) -> None:
        """Rewind the generators, as far as possible, because the items from `position` on will not be applied."""
        for key, (items, before, drawn) in self._blocks.items():
            pattern = self.for_workers.patterns.get(key) or drawn.pattern
            if position == items.start or (position in items and pattern):
                self._generators[key].restore(before)
                if pattern and position > items.start:
                    pattern.skip(self._generators[key], position - items.start)
        self._blocks = {}
