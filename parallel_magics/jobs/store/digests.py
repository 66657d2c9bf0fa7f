"""Computes digests that depend only on values, and so are the same in every process."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType, NoneType
from typing import Any

from parallel_magics.jobs.store.details import details_of
from parallel_magics.jobs.store.parts import BY_TYPE, parts_for
from parallel_magics.transfer.contents import Parts

_LITERAL = frozenset({NoneType, bool, int, float, complex, str})
_ATOMS = _LITERAL | {bytes, range}
_DEFINITIONS = (FunctionType, type, ModuleType)
_BARE = frozenset({list, tuple, dict, set, frozenset, FunctionType})
_LARGE = 1 << 16

Seen = dict[int, tuple[Any, bytes]]  # by id, each object with its digest


def digest(data: bytes) -> bytes:
    """Return the 16-byte hash from which all of the store's keys and versions are built."""
    return hashlib.sha256(data).digest()[:16]


def of_atom(value: Any) -> bytes | None:
    """Return the digest of a simple value, such as a number or a string, or None for any other object."""
    cls = type(value)
    if cls is int:
        return digest(b"int %x" % value)
    if cls is str:
        return digest(b"str " + value.encode(errors="surrogatepass"))
    if cls is bytes:
        return digest(b"bytes " + value)
    return digest(f"atom {value!a}".encode()) if cls in _ATOMS else None


def _of_literals(parts: Parts) -> bytes | None:
    """Digest parts in one step if they are all literals, and otherwise return None."""
    if _LITERAL.issuperset(map(type, parts.values)):
        with suppress(ValueError):  # a number with too many digits
            values = sorted(map(ascii, parts.values)) if parts.unordered else list(parts.values)
            return digest(f"{parts.tag} {values!a}".encode())
    return None


class Digester:
    """Computes the digests of nested values, and remembers the objects that it has met."""

    def __init__(self, outside: Callable[[Any], bytes | None] | None = None, earlier: Seen | None = None) -> None:
        """Start with no objects seen.

        `outside` may supply the digest of a function, class or module. `earlier` holds the digests of large arrays that
        are known not to have changed.
        """
        self._outside, self._earlier = outside, earlier or {}
        self.seen: Seen = {}
        self.large: Seen = {}  # the large arrays met, which a later digester may take as `earlier`
        self.definitions: list[Any] = []  # the functions, classes and modules met
        self.wrappers: list[Any] = []  # the libraries' wrappers met; see `wrappers.py`
        self.texts: list[str] = []  # strings met, which in an item may name files
        self.opaque: set[int] = set()  # the ids of the objects of which only the type is digested
        self.details: list[Any] = []  # collected since the last `take_details`
        self.sentinels: dict[int, int] = {}  # numbers for bare `object()` instances, by id, in the order met

    def of(self, root: object) -> bytes:
        """Return the digest of `root` and everything in it.

        The walk does not recurse, since a linked list may be long. A cycle is digested by how far back it leads.
        """
        done, depths = list[bytes](), dict[int, int]()
        stack: list[tuple[Any, Parts, Iterator[Any], list[bytes]]] = [(None, Parts(""), iter([root]), done)]
        while not done:
            owner, parts, rest, digests = stack[-1]
            for obj in rest:
                if id(obj) in depths:
                    digests.append(digest(b"cycle %d" % (len(stack) - depths[id(obj)])))
                elif isinstance(found := self._begin(obj), bytes):
                    digests.append(found)
                else:
                    depths[id(obj)] = len(stack)
                    stack.append((obj, found, iter(list(found.values)), []))
                    break
            else:
                if stack.pop() and stack:
                    del depths[id(owner)]
                    joined = b"".join(sorted(digests) if parts.unordered else digests)
                    stack[-1][3].append(self._note(owner, parts, digest(f"{parts.tag}:".encode() + joined)))
        return done[0]

    def _begin(self, obj: Any) -> bytes | Parts:
        """Return an object's digest if it needs no further walk, and otherwise the parts to walk."""
        if type(obj) in _ATOMS:
            if type(obj) is str:
                self.texts.append(obj)
            return of_atom(obj) or b""
        if type(obj) is object:  # only its identity tells one from another
            self.details.append(self.sentinels.setdefault(id(obj), len(self.sentinels)))
        if entry := self.seen.get(id(obj)):
            return entry[1]
        if entry := self._earlier.get(id(obj)):
            self.seen[id(obj)] = self.large[id(obj)] = entry
            return entry[1]
        if issubclass(type(obj), _DEFINITIONS):
            self.definitions.append(obj)
            if self._outside and (found := self._outside(obj)):
                self.seen[id(obj)] = obj, found
                return found
        parts = parts_for(type(obj))(obj)
        if parts.tag == "wrapper":
            self.wrappers.append(obj)
        self._note_details(obj, parts)
        if found := _of_literals(parts):
            if self._outside:
                self.texts += [each for each in parts.values if type(each) is str]
            return self._note(obj, parts, found)
        return parts

    def _note_details(self, obj: Any, parts: Parts) -> None:
        """Collect the object's state that its main digest leaves out, for `take_details`."""
        if type(obj) not in _BARE and (found := details_of(obj, parts, parts.tag == BY_TYPE)):
            self.details.append(found)

    def take_details(self) -> bytes:
        """Return the digest of the collected details and clear them, or empty bytes if there are none.

        Details are state that code can read but that `of` leaves out. They have a digest of their own, because the
        records in a store are found by the main digests alone.
        """
        details, self.details = self.details, []
        return Digester().of(details) if details else b""

    def _note(self, obj: Any, parts: Parts, found: bytes) -> bytes:
        """Remember an object's digest, and return it."""
        self.seen[id(obj)] = obj, found
        if parts.tag == BY_TYPE:
            self.opaque.add(id(obj))
        elif parts.tag == "bulk" and _elements(obj) >= _LARGE:
            self.large[id(obj)] = obj, found
        return found


def _elements(obj: Any) -> int:
    """Return the size of a tensor or an array, which decides whether its digest is kept for later items."""
    return int(obj.numel() if hasattr(type(obj), "numel") else obj.size)
