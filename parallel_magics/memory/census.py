"""Walks the objects reachable from some roots, and counts each block of memory once, for its first holder."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from parallel_magics.memory import parts
from parallel_magics.transfer.adapters import numpy_, torch_
from parallel_magics.transfer.kinds import ATOMS, loaded

_DEEPEST = 3  # the most attribute or key lookups in a path, after its variable
_MOST_OBJECTS = 3_000_000
NODE_BYTES = 700  # about what torch allocates for a node of a graph, with its edges and their metadata
_NOTHING = frozenset(map(id, ATOMS))  # the ids of the types that can hold no tensor or array


@dataclass(eq=False)
class Holder:
    """The memory that is reachable from one path, such as `model` or `results['loss']`."""

    path: str
    release: str  # the statement or advice that frees it
    bytes: Counter[str] = field(default_factory=Counter)  # by device
    in_graphs: int = 0  # the part of `bytes` that autograd has saved
    nodes: int = 0  # nodes of autograd graphs, which remain after `backward` has freed their tensors
    in_gradients: int = 0
    unseen: int = 0  # the part of `bytes` that lies outside the views that keep it alive
    tensors: int = 0
    arrays: int = 0
    # The holders found later that share this memory, each with the bytes shared, or `sys.maxsize` for all of them.
    others: Counter["Holder"] = field(default_factory=Counter)

    def is_akin_to(self, other: "Holder") -> bool:
        """Return whether either holder's path is an extension of the other's.

        `model` and `model.head` are such a pair, and are not reported as sharing memory with each other.
        """
        shorter, longer = sorted((self.path, other.path), key=len)
        return longer.startswith((f"{shorter}.", f"{shorter}["))


class Census:
    """Attributes the memory of tensors and arrays to the paths that hold them.

    No user code is run: no property, `__iter__`, `__torch_function__` or hook.
    """

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self.holders: list[Holder] = []
        self.is_cut_short = False
        self._seen: dict[int, tuple[Any, Holder | None]] = {id(each): (each, None) for each in skipped}
        self._named: dict[int, Holder] = {}  # by the id of the object that the path leads to
        self._blocks: dict[tuple[str, int], Holder] = {}
        self._graphs: list[tuple[Any, Holder]] = []
        self._visitors: dict[int, Callable[[Any, Holder], Iterable[Any]] | None] = {}

    def add(self, roots: Iterable[tuple[str, str, Any]]) -> None:
        """Count the memory under each root, given as a path, the statement that frees it, and the object.

        Memory that several of them hold goes to the shorter path.
        """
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
        """Count what autograd graphs have saved. Call this last, so that a model's weights count for the model."""
        nodes: dict[int, Any] = {}
        with torch_.without_overrides():
            for first, holder in self._graphs:  # the list grows during this loop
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
        """Count everything reachable from `root` for `holder`, stopping at objects that have a path of their own."""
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
        """Return the function that counts an object of this class and lists its contents, or None to skip it."""
        if issubclass(cls, loaded("torch", "Tensor")):
            return self._of_tensor
        if issubclass(cls, loaded("numpy", "ndarray")):
            return self._of_array
        if (read := parts.reader(cls)) is None:
            return None
        return lambda obj, _: read(obj)

    def _count(self, holder: Holder, device: str, address: int, size: int, visible: int) -> bool:
        """Count a block for `holder`, or note that it is shared if already counted. Return whether it is new."""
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
        """Count the memory of a tensor and its gradient, and keep its autograd graph for `add_graphs`."""
        blocks, node, gradient = torch_.holdings(tensor)
        for block in blocks:
            holder.tensors += self._count(holder, *block)
        if node is not None:
            self._graphs.append((node, holder))
        for block in torch_.holdings(gradient)[0] if gradient is not None else ():
            holder.in_gradients += block[2] * self._count(holder, *block)
        return ()

    def _of_array(self, array: Any, holder: Holder) -> Iterable[Any]:
        """Count an array's memory, and return the objects that it holds."""
        block, held = numpy_.holdings(array)
        if block:
            holder.arrays += self._count(holder, "cpu", *block)
        return held
