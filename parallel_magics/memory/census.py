"""Walks from some roots, and counts each block of memory once, for the first that holds it."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.memory import parts
from parallel_magics.transfer.adapters import numpy_, torch_
from parallel_magics.transfer.kinds import ATOMS, loaded

_DEEPEST = 3  # of a path, after its variable
_MOST_OBJECTS = 3_000_000
NODE_BYTES = 700  # about what torch allocates for a node of a graph, with its edges and their metadata
_NOTHING = frozenset(map(id, ATOMS))


@dataclass(eq=False)
class Holder:
    """What one path holds."""

    path: str
    release: str  # the statement that lets go of it
    bytes: Counter[str] = field(default_factory=Counter)  # by device
    in_graphs: int = 0  # of those, what autograd has saved
    nodes: int = 0  # of autograd's graphs, which stay after `backward` has freed what they saved
    in_gradients: int = 0
    unseen: int = 0  # and what lies outside the views that hold it
    tensors: int = 0
    arrays: int = 0
    others: Counter["Holder"] = field(default_factory=Counter)  # the later ones that hold the same, with how much

    def is_akin_to(self, other: "Holder") -> bool:
        """Whether one's path leads through the other's."""
        shorter, longer = sorted((self.path, other.path), key=len)
        return longer.startswith((f"{shorter}.", f"{shorter}["))


class Census:
    """It runs none of the user's code: no property, no `__iter__`, no `__torch_function__` and no hook."""

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self.holders: list[Holder] = []
        self.is_cut_short = False
        self._seen: dict[int, tuple[Any, Holder | None]] = {id(each): (each, None) for each in skipped}
        self._named: dict[int, Holder] = {}  # by the object that the path leads to
        self._blocks: dict[tuple[str, int], Holder] = {}
        self._graphs: list[tuple[Any, Holder]] = []
        self._visitors: dict[int, Callable[[Any, Holder], Iterable[Any]] | None] = {}

    def add(self, roots: Iterable[tuple[str, str, Any]]) -> None:
        """Each has a path and a statement that releases it. Shorter paths get what several hold."""
        queue, found = deque((*root, 0) for root in roots), []
        while queue:
            path, release, obj, depth = queue.popleft()
            if id(type(obj)) in _NOTHING:
                continue
            holder = Holder(path, release)
            if first := self._named.get(id(obj)):
                first.others[holder] = sys.maxsize
                continue
            self._named[id(obj)] = holder
            found.append((obj, holder))
            if depth < _DEEPEST and id(obj) not in self._seen:
                for lookup, part in parts.named(obj):
                    own = release + lookup if release.startswith("del ") else release
                    queue.append((path + lookup, own, part, depth + 1))
        self.holders += [holder for _, holder in found]
        with torch_.without_overrides():
            for obj, holder in found:
                self._walk(obj, holder)

    def add_graphs(self) -> None:
        """Last, so that a model's weights stay with the model."""
        nodes: dict[int, Any] = {}
        with torch_.without_overrides():
            for first, holder in self._graphs:  # which grows meanwhile
                before = holder.bytes.total(), holder.tensors, holder.unseen
                known = len(nodes)
                for saved in torch_.saved_by(first, nodes):
                    self._walk(saved, holder, is_saved=True)
                holder.nodes += len(nodes) - known
                holder.in_graphs += holder.bytes.total() - before[0]
                holder.tensors, holder.unseen = before[1:]
        for holder in self.holders:
            holder.bytes += Counter(cpu=holder.nodes * NODE_BYTES)

    def _walk(self, root: Any, holder: Holder, is_saved: bool = False) -> None:
        stack, seen, visitors, named = [root], self._seen, self._visitors, self._named
        while stack:
            obj = stack.pop()
            if (kind := id(type(obj))) in _NOTHING:
                continue
            if (owner := named.get(id(obj), holder)) is not holder:
                if not is_saved and not owner.is_akin_to(holder):
                    owner.others[holder] = sys.maxsize
                continue
            if kind not in visitors:
                visitors[kind] = self._visitor(type(obj))
            if (visit := visitors[kind]) is None:
                continue
            if (earlier := seen.get(id(obj))) is None:
                seen[id(obj)] = obj, holder
                stack += visit(obj, holder)
            elif earlier[1] not in (holder, None) and not is_saved and visit in (self._of_tensor, self._of_array):
                visit(obj, holder)
            if len(seen) > _MOST_OBJECTS:
                self.is_cut_short = True
                return

    def _visitor(self, cls: type) -> Callable[[Any, Holder], Iterable[Any]] | None:
        if issubclass(cls, loaded("torch", "Tensor")):
            return self._of_tensor
        if issubclass(cls, loaded("numpy", "ndarray")):
            return self._of_array
        if (read := parts.reader(cls)) is None:
            return None
        return lambda obj, _: read(obj)

    def _count(self, holder: Holder, device: str, address: int, size: int, visible: int) -> bool:
        """Returns whether the block is new."""
        if (first := self._blocks.get((device, address))) is None:
            self._blocks[device, address] = holder
            holder.bytes[device] += size
            holder.unseen += max(0, size - visible)
        elif first is holder:
            holder.unseen = max(0, holder.unseen - visible)
        else:
            first.others[holder] += size
        return first is None

    def _of_tensor(self, tensor: Any, holder: Holder) -> Iterable[Any]:
        blocks, node, gradient = torch_.holdings(tensor)
        for block in blocks:
            holder.tensors += self._count(holder, *block)
        if node is not None:
            self._graphs.append((node, holder))
        for block in torch_.holdings(gradient)[0] if gradient is not None else ():
            holder.in_gradients += block[2] * self._count(holder, *block)
        return ()

    def _of_array(self, array: Any, holder: Holder) -> Iterable[Any]:
        block, held = numpy_.holdings(array)
        if block:
            holder.arrays += self._count(holder, "cpu", *block)
        return held
