"""Makes the steps that today's plan needs from those that were kept under another."""

import ast
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from parallel_magics.jobs.store.keeping import NotKept
from parallel_magics.loops.runtime.kept.layout import Layout, Place
from parallel_magics.loops.worker.history import Mark
from parallel_magics.loops.worker.task import drain, unwrap

_OTHER_STEPS = "the ordered statements have moved"


class Visit(NamedTuple):
    """One recording of a step."""

    number: int  # 0 if it only brings changes
    values: tuple[Any, ...]
    deltas: tuple[Any, ...]


@functools.lru_cache(maxsize=256)
def _compiled(part: ast.expr) -> Any:
    return compile(ast.fix_missing_locations(ast.Expression(part)), "<kept>", "eval")


class Translator:
    """For the iterations that were kept under one outline."""

    def __init__(
        self, theirs: str, ours: str, layout: Layout, is_own: Callable[[str], bool], namespace: dict[str, Any]
    ) -> None:
        """An outline is JSON: a digest of the work, and each step's place and labels."""
        (their_work, their_steps), (our_work, our_steps) = json.loads(theirs), json.loads(ours)
        self.is_needed, self._is_same_work = their_steps != our_steps, their_work == our_work
        self._layout, self._is_own, self._namespace = layout, is_own, namespace
        self._theirs = [(tuple(place), labels) for place, labels in their_steps]
        self._ours: dict[Place, list[tuple[int, list[str]]]] = {}
        for number, (place, labels) in enumerate(our_steps, 1):
            self._ours.setdefault(tuple(place), []).append((number, labels))
        self._bound_from = {place: layout.bound_from(place) for place in self._ours}
        places = list(dict.fromkeys(place for place, _ in self._theirs))
        self._new = [place for place in self._ours if place not in places] if self._is_same_work else []
        self._places = dict(zip(places, places if self._is_same_work else self._ours, strict=False))
        self._fits = self._is_same_work or len(places) == len(self._ours)
        self._fits &= not (self._new and (layout.may_skip or any(len(place) > 1 for place in self._new)))
        if self._fits and not self._is_same_work:
            renamed = {place: self._renaming(place, self._ours[ours]) for place, ours in self._places.items()}
            self._theirs = [(place, [renamed[place].get(n, n) for n in labels]) for place, labels in self._theirs]

    def _renaming(self, place: Place, ours: list[tuple[int, list[str]]]) -> dict[str, str]:
        """Slow work goes by its text. Where that has changed it goes by its order, unless some has come or gone."""
        old = [label for at, labels in self._theirs if at == place for label in labels if label[0] == "#"]
        new = [label for _, labels in ours for label in labels if label[0] == "#"]
        found = dict.fromkeys(old, "")
        for label in old:
            found[label] = next((n for n in new if n.split()[1] == label.split()[1] and n not in found.values()), "")
        left, free = [label for label in old if not found[label]], [n for n in new if n not in found.values()]
        return found | (dict(zip(left, free, strict=True)) if len(left) == len(free) else {})

    def _stops(self, visits: list[Visit]) -> Iterator[tuple[Place | None, dict[str, Any], tuple[Any, ...], int]]:
        """Each place that the iteration came to, with the values and changes there, and how many visits it took."""
        stops: list[list[Any]] = []
        last = 0
        for number, values, deltas in visits:
            place, labels = self._theirs[number - 1] if number else (None, [])
            if not (stops and place and stops[-1][0] == self._places[place] and number > last and not deltas):
                stops.append([place and self._places[place], {}, deltas, 0])
            stops[-1][1].update(zip(labels, values, strict=True))
            stops[-1][3], last = stops[-1][3] + 1, number
        new = list(self._new)
        for place, values, deltas, count in stops:
            while new and place and new[0][0] <= place[0]:
                yield new.pop(0), {}, (), 0
            yield place, values, deltas, count
        yield from ((place, {}, (), 0) for place in new)

    def translate(self, visits: list[Visit], last: Mapping[str, Any]) -> tuple[list[Visit], list[int]]:
        """`last` has the variables as the iteration left them. Also returns where each count of visits now ends."""
        has_changes = any(visit.deltas for visit in visits)
        if not self._fits or (has_changes and sum(bool(visit.number) for visit in visits) > 1):
            raise NotKept(_OTHER_STEPS)
        made, ends = list[Visit](), [0]
        for place, values, deltas, count in self._stops(visits):
            made += [Visit(0, (), deltas)] if deltas else []
            ends += [len(made)] * (count - 1)
            if place in self._ours:
                borrowed = {} if has_changes else {n: v for n, v in last.items() if n not in self._bound_from[place]}
                made += self._steps(place, borrowed | values)
            ends += [len(made)] * bool(count)
        return made, ends

    def _steps(self, place: Place, known: dict[str, Any]) -> Iterator[Visit]:
        for number, labels in self._ours[place]:
            parts = zip(labels, self._layout.steps[number - 1].labels, strict=True)
            yield Visit(number, tuple(known[n] if n in known else self._made(part, known) for n, part in parts), ())

    def _made(self, part: str | ast.expr, known: dict[str, Any]) -> Any:
        if isinstance(part, str):
            if part in self._layout.of_kernel:
                return Mark.UNSET
            raise NotKept(_OTHER_STEPS if part[0] == "#" else f"the ordered statements now need `{part}`")
        scope = {"_pm_drain": drain, "_pm_unwrap": unwrap}
        for name in (node.id for node in ast.walk(part) if isinstance(node, ast.Name) and node.id not in scope):
            if self._is_own(name) and type(known.get(name, Mark.UNSET)) is Mark:
                raise NotKept(f"the ordered statements now need `{name}`")
            if name in (source := known if self._is_own(name) else self._namespace):
                scope[name] = source[name]
        return eval(_compiled(part), scope)
