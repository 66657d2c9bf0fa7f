"""Computes the keys by which items are looked up in a store."""

import bisect
import itertools
import os
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from parallel_magics.jobs.store.digests import Digester, Seen, digest, of_atom
from parallel_magics.jobs.store.parts import stamp
from parallel_magics.jobs.store.versions import Version
from parallel_magics.transfer.origin import is_users

_LONGEST_PATH = 1024
_ALWAYS_TRIED = 8  # if an item has more strings than this, only those that look like paths are tried as files
_MOST_PATHS = 1000

Repeats = dict[bytes, int | list[int]]  # the positions of the items that have each digest


@dataclass(slots=True)
class ItemKey:
    """An item's key in the store, with what was learnt about the item while computing it."""

    digest: bytes
    of_value: bytes  # the digest without the files' sizes and times
    stamps: dict[str, tuple[int, int] | None] | None = None  # size and mtime of each file that the item may name
    seen: Seen | None = None  # the objects inside the item, which a record may refer to
    opaque: Collection[int] = field(default=())  # the ids of those objects of which only the type is digested
    details: bytes = b""  # the digest of what the main digest leaves out; see `details.py`
    reached_details: bytes = b""  # the same for the values that the item's functions and classes use
    of_wrappers: bytes = b""  # the digest of the settings of the libraries' wrappers that the item reaches

    @property
    def all_details(self) -> list[bytes]:
        """The details that a record of this item may have. Older records have fewer, and the last entry is complete."""
        return list(itertools.accumulate((self.details, self.reached_details, self.of_wrappers)))

    def afterwards(self, written: Container[str]) -> bytes:
        """Return the key to store the item under, with the new size and time of any file that it created or wrote."""
        if not self.stamps:
            return self.digest
        now = {
            path: stamp(path) if before is None or (written and os.path.realpath(path) in written) else before
            for path, before in self.stamps.items()
        }
        return _with_stamps(self.of_value, now)


def _with_stamps(of_value: bytes, stamps: dict[str, tuple[int, int] | None]) -> bytes:
    """Combine an item's digest with the size and modification time of the files that it names."""
    found = sorted((path, *each) for path, each in stamps.items() if each)
    return digest(of_value + ascii(found).encode()) if found else of_value


def _paths(texts: list[str]) -> list[str]:
    """Return those of an item's strings that may be file paths."""
    short = [text for text in texts if 0 < len(text) < _LONGEST_PATH and "\n" not in text]
    if len(short) > _ALWAYS_TRIED:
        short = sorted({text for text in short if "." in text or "/" in text or os.sep in text})[:_MOST_PATHS]
    return short


class Keys:
    """Makes the keys of one run's items."""

    def __init__(
        self, version_of: Callable[[Any], Version], repeats: Repeats, lasting: bool, sentinels: dict[int, int]
    ) -> None:
        """Prepare for one run.

        `lasting` means that all the items exist beforehand, as in a list. A large array that successive items share is
        then digested only once.
        """
        self._sentinels = sentinels  # the version's numbering of bare `object()` instances, which each item extends
        self._version_of, self._repeats, self._lasting = version_of, repeats, lasting
        self._definitions: dict[int, tuple[Any, bytes, bytes, bytes]] = {}  # by id: each one, and its three digests
        self._reached_details = self._of_wrappers = b""  # of the definitions in the item whose key is being made
        self._large: Seen = {}

    def of(self, index: int, item: Any) -> ItemKey:
        """Return the key of the item at this index."""
        if found := of_atom(item):
            key, texts = ItemKey(found, found), [item] if type(item) is str else None
        else:
            digester = Digester(self._of_definition, self._large)
            self._reached_details = self._of_wrappers = b""
            digester.sentinels.update(self._sentinels)
            key, texts = ItemKey(found := digester.of(item), found), digester.texts
            key.details, key.reached_details = digester.take_details(), self._reached_details
            if digester.wrappers:  # they are objects, since a function has gone through `_of_definition`
                (version := self._version_of(digester.wrappers)).complete()
                self._of_wrappers += version.of_wrappers()
            key.of_wrappers = self._of_wrappers
            key.seen, key.opaque, self._large = digester.seen, digester.opaque, digester.large if self._lasting else {}
        if self._repeats.setdefault(found, index) != index:
            key.digest = key.of_value = self._of_repeat(found, index)
        if texts:
            key.stamps = {path: stamp(path) for path in _paths(texts)}
            key.digest = _with_stamps(key.of_value, key.stamps)
        return key

    def _of_repeat(self, found: bytes, index: int) -> bytes:
        """Return the digest of an item that equals another, which includes how many equal items precede it.

        Equal items need separate results, since they may be samples whose randomness we cannot see.
        """
        earlier = self._repeats[found]
        earlier = self._repeats[found] = [earlier] if isinstance(earlier, int) else earlier
        count = bisect.bisect_left(earlier, index)
        if index not in earlier[count : count + 1]:
            earlier.insert(count, index)
        return digest(found + b"repeat %d" % count) if count else found

    def _of_definition(self, definition: Any) -> bytes | None:
        """Return the digest of a definition in an item, with all that it reaches, or None for a library's class."""
        if isinstance(definition, type) and not is_users(definition):
            return None
        if not (found := self._definitions.get(id(definition))):
            version = self._version_of(definition)
            found = definition, version.complete(), version.joined_details, version.of_wrappers()
            if not (isinstance(definition, FunctionType) and definition.__closure__):  # each item may have its own
                self._definitions[id(definition)] = found
        self._reached_details += found[2]
        self._of_wrappers += found[3]
        return found[1]
