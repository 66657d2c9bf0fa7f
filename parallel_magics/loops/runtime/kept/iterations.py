"""Turns a finished iteration into a record for the store, and a record back into a finished iteration."""

import ast
import bisect
import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.store import syntax
from parallel_magics.jobs.store.digests import digest
from parallel_magics.jobs.store.keeping import FinishedItem, Keeping, KeptWork, NotKept
from parallel_magics.jobs.store.keys import ItemKey
from parallel_magics.jobs.store.versions import ROOT, Version
from parallel_magics.loops.runtime.finals import Stored
from parallel_magics.loops.runtime.playback import open_step
from parallel_magics.loops.runtime.program import Program
from parallel_magics.loops.worker.history import Mark, is_brief
from parallel_magics.loops.worker.task import Opened, Raised
from parallel_magics.transfer.kinds import all_flat
from parallel_magics.transfer.names import names_in, words_of_code
from parallel_magics.transfer.pickling import Loose
from parallel_magics.worker.messages import TEMPORARIES, OutputEvent

_LARGEST_TEMPORARY = 256 << 20  # bytes; a larger last value is not saved
_BODY = "the loop's body"  # the name under which a `Version` lists the digest of the body


class Visit(NamedTuple):
    """One execution of an ordered statement by an iteration, with the values that the worker recorded for it."""

    number: int  # the step's number, or 0 if this only carries changes to objects
    values: tuple[Any, ...]
    deltas: tuple[Any, ...]  # the changes to objects that the kernel must make before the step


def _names(nodes: list[Any]) -> set[str]:
    """Return the names that this syntax mentions, including those in strings that may be code."""
    parts = [part for node in nodes for part in ast.walk(node)]
    texts = (part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str))
    return {part.id for part in parts if isinstance(part, ast.Name)}.union(*(words_of_code(t, True) for t in texts))


class Iterations(KeptWork):
    """Tells the store what to save of a loop: the values for its ordered statements, its output and its temporaries.

    A small temporary is saved with each iteration. A large one is saved once, when the loop has ended.
    """

    kind = "loop"
    marks = {"unset": Mark.UNSET, "deleted": Mark.GONE, "large": Mark.LARGE}  # noqa: RUF012

    def __init__(
        self,
        name: str,
        program: Program,
        namespace: dict[str, Any],
        local: set[str],
        own: Mapping[str, Any] | None = None,
    ) -> None:
        plan, layout = program.plan, program.layout
        assert layout is not None
        self._plan, self._task = plan, program.task
        local = local | plan.carried.keys() | self._task.local
        super().__init__(name, Version(layout.work_text, namespace, local, own), namespace, local, own)
        quick = [part for step in layout.steps for part in step.labels if not isinstance(part, str)]
        only_in_quick = _names(quick) - _names(layout.work)
        names = names_in(program.worker)
        self.version.add_code(program.worker, names._replace(read=(names.read - only_in_quick) | plan.private))
        self.further_parts = {each: self._digest("", {each}) for each in self._values_of(only_in_quick)}
        self.further_parts[_BODY] = digest(layout.body_text.encode())
        steps = [(step.position, list(map(self._label, step.labels))) for step in layout.steps]
        self._outline = json.dumps([digest(layout.work_text.encode()).hex()[:8], steps], separators=(",", ":"))
        # The last item to assign each temporary, and its key if the value is still to be saved.
        self._latest: dict[str, tuple[int, ItemKey | None]] = {}

    def _values_of(self, names: set[str]) -> dict[str, Any]:
        """Return the values of those of these variables that exist and are not in `local`."""
        variables = self.version.variables
        return {name: variables[name] for name in names if name in variables and name not in self.local}

    def _digest(self, text: str, names: set[str]) -> bytes:
        """Return a digest of the text, together with the current values of these variables."""
        version = Version(text, self.namespace, self.local, self.own)
        version.add(self._values_of(names))
        return version.complete()

    def _label(self, part: str | ast.expr) -> str:
        """Return a step's label as text. An expression becomes a digest of its code and of the values that it reads."""
        return part if isinstance(part, str) else "=" + self._digest(syntax.dump(part), _names([part])).hex()

    def describe(self, part: str) -> str:
        """Return the user's name for a part of the version, for messages."""
        return _BODY if part in (ROOT, _BODY) else f"`{self._plan.stand_ins.get(part, part)}`"

    def divide(self, values: list[Any], count: int) -> Iterator[list[Any]]:
        """Split the flat record of `count` iterations into one list for each."""
        start = 0
        for _ in range(count):
            stop = self._task.offset_of(values, 1, start)
            yield values[start:stop]
            start = stop

    def _visits(
        self, packet: Packet, values: list[Any], variables: dict[str, Any], key: ItemKey
    ) -> Iterator[tuple[int, Visit]]:
        """Yield each visit with the offset at which it ends in `values`, and add what it binds to `variables`."""
        offset, returned = 0, list[Any]()
        while step := values[offset]:
            if type(step) is Loose:
                deltas, bindings, sent, _ = open_step(step, packet, self.namespace, returned)
                variables.update(bindings)
                offset += 1
            else:
                deltas, sent = (), tuple(values[offset : offset + 1 + len(self._task.labels[step])])
                offset += len(sent)
            number, *rest = sent or (0,)
            if any(type(each) is Raised for each in rest):
                raise NotKept
            if number > len(self._plan.steps):
                variables.update(zip(self._plan.handed_over, rest, strict=True))
                number, rest = 0, []
            if not all(id(each[0]) in (key.seen or ()) or id(each[0]) in map(id, returned) for each in deltas):
                raise NotKept("it has changed an object that a later kernel could not find")
            yield offset, Visit(number, tuple(rest), tuple(deltas))

    def to_record(self, packet: Packet, index: int, key: ItemKey, item: FinishedItem) -> tuple[Any, ...]:
        """Convert a finished iteration into a record for the store. Raise `NotKept` if it cannot be saved."""
        variables: dict[str, Any] = {}
        found = [(0, Visit(0, (), tuple(item.changes))), *self._visits(packet, item.values, variables, key)]
        ends, visits = [end for end, each in found if any(each)], [each for _, each in found if any(each)]
        for event in item.events:
            if event.kind == TEMPORARIES:
                variables = {
                    n: self._exported(n, visits) if v is Mark.IN_KERNEL else v for n, v in event.content
                } | variables
        self._leave_out_large(variables, visits, index, key)
        output = tuple(
            (bisect.bisect(ends, at), kind, what) for _, at, kind, what in item.events if kind != TEMPORARIES
        )
        is_plain = not (output or item.changes or any(type(each) is Mark for each in variables.values()))
        item.is_flat = is_plain and all_flat([*item.values, *variables.values()], depth=1)
        return (self._outline, tuple(map(tuple, visits)), tuple(variables.items()), item.halts), output, ()

    def _exported(self, name: str, visits: list[Visit]) -> Any:
        """Return the last value of this variable that a step sent to the kernel, or `Mark.LARGE` if there is none."""
        pairs = (zip(self._task.labels[each.number], each.values, strict=True) for each in visits if each.number)
        return {label: value for some in pairs for label, value in some}.get(name, Mark.LARGE)

    def _leave_out_large(self, variables: dict[str, Any], visits: list[Visit], index: int, key: ItemKey) -> None:
        """Put a mark in place of each temporary that is large, or that holds a string which may be a secret."""
        sent, secrets = {id(value) for visit in visits for value in visit.values}, self.keeping.bodies.secrets
        for name in self._plan.incidental:
            if (value := variables.get(name, Mark.UNSET)) is Mark.UNSET:
                variables.pop(name, None)
                continue
            is_known = type(value) is Mark or id(value) in sent or id(value) in (key.seen or ())
            if not is_known and not (is_brief(value) and not (isinstance(value, str) and secrets.are_in(value))):
                variables[name] = Mark.LARGE
            self._note_assigned(name, index, key if variables[name] is Mark.LARGE else None)

    def _note_assigned(self, name: str, index: int, key: ItemKey | None) -> None:
        """Remember the last item to assign a temporary. Pass the item's `key` if the value is still to be saved."""
        if index >= self._latest.get(name, (0,))[0]:
            self._latest[name] = index, key

    def keep_temporaries(self, variables: Mapping[str, Any]) -> None:
        """Save the last value of each large temporary. Call this once the loop has ended."""
        for name, (index, key) in self._latest.items():
            if isinstance(variables.get(name), FunctionType | type):  # only its name would be saved, so its item reruns
                continue
            if key and index < self.keeping.ledger.position and index not in self.keeping.ledger.failures:
                with suppress(Exception):
                    self.keeping.put_extra(key, name, (variables[name],), _LARGEST_TEMPORARY)
                    continue
                self.keeping.put_extra(key, name, (), _LARGEST_TEMPORARY)

    def from_record(self, packet: Packet, index: int, key: ItemKey, record: tuple[Any, ...]) -> FinishedItem:
        """Rebuild a finished iteration from its record.

        Raise `NotKept` if the record does not suit the current plan.
        """
        (outline, visits, pairs, halts), output = record[0], record[1] if record[1:] else ()
        if outline != self._outline:
            raise NotKept("the loop's statements, or a value that its ordered statements read, have changed")
        variables, plan = dict(pairs), self._plan
        values, ends = list[Any](), [0]
        for number, sent, deltas in visits:
            step = (number, *sent) if number else ()
            values += [Opened(deltas, (), step)] if deltas else step
            ends.append(len(values))
        if needed := [n for n in plan.handed_over if n not in plan.incidental and variables.get(n) is Mark.LARGE]:
            raise NotKept(f"the ordered statements now need `{needed[0]}`")
        names = [name for name in {*plan.handed_over, *plan.incidental} if name in variables]
        if bindings := tuple((name, self._value(name, variables[name], packet, index, key)) for name in names):
            values.append(Opened((), bindings, ()))
        for name, value in bindings:
            self._note_assigned(name, index, key if type(value) is Stored and not value.load else None)
        events = [OutputEvent(index, ends[at], kind, what) for at, kind, what in output]
        return FinishedItem(values=[*values, 0], events=events, halts=halts)

    def _value(self, name: str, value: Any, packet: Packet, index: int, key: ItemKey) -> Any:
        """Return a saved variable's value, or a `Stored` placeholder if it was too large to save with its iteration."""
        if value is not Mark.LARGE:
            return value
        if self.keeping.has_extra(key, name):
            return Stored(functools.partial(Keeping.extra, self.keeping, key, name), index, packet)
        if index + 1 == self.keeping.ledger.total:
            raise NotKept(f"the last one must give `{name}` its value")
        return Stored(None, index, packet)
