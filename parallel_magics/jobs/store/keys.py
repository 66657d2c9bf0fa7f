"""The keys by which items are found again."""

import bisect
import os
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from parallel_magics.jobs.store.digests import Digester, Seen, digest, of_atom
from parallel_magics.jobs.store.parts import stamp
from parallel_magics.transfer.origin import is_users

_LONGEST_PATH = 1024
_ALWAYS_TRIED = 8  # of an item's strings; a later one is taken for a path only if it looks like one
_MOST_PATHS = 1000

Repeats = dict[bytes, int | list[int]]  # the positions of the items that have each digest


@dataclass(slots=True)
class ItemKey:
    """What is known of an item before it runs."""

    digest: bytes
    of_value: bytes
    stamps: dict[str, tuple[int, int] | None] | None = None  # of the strings in it that may name files
    seen: Seen | None = None
    opaque: Collection[int] = field(default=())
    details: bytes = b""

    def afterwards(self, written: Container[str]) -> bytes:
        """A file that the item has made or written counts as the item has left it."""
        if not self.stamps:
            return self.digest
        now = {
            path: stamp(path) if before is None or (written and os.path.realpath(path) in written) else before
            for path, before in self.stamps.items()
        }
        return _with_stamps(self.of_value, now)


def _with_stamps(of_value: bytes, stamps: dict[str, tuple[int, int] | None]) -> bytes:
    found = sorted((path, *each) for path, each in stamps.items() if each)
    return digest(of_value + ascii(found).encode()) if found else of_value


def _paths(texts: list[str]) -> list[str]:
    short = [text for text in texts if 0 < len(text) < _LONGEST_PATH and "\n" not in text]
    if len(short) > _ALWAYS_TRIED:
        short = sorted({text for text in short if "." in text or "/" in text or os.sep in text})[:_MOST_PATHS]
    return short


class Keys:
    """Makes the keys of one run's items."""

    def __init__(
        self, digest_definition: Callable[[Any], bytes], repeats: Repeats, lasting: bool, sentinels: dict[int, int]
    ) -> None:
        """If the items are `lasting`, a large array that successive ones hold is read once."""
        self._sentinels = sentinels  # those of the work, by which an item's are numbered
        self._digest_definition, self._repeats, self._lasting = digest_definition, repeats, lasting
        self._definitions: Seen = {}
        self._large: Seen = {}

    def of(self, index: int, item: Any) -> ItemKey:
        if found := of_atom(item):
            key, texts = ItemKey(found, found), [item] if type(item) is str else None
        else:
            digester = Digester(self._of_definition, self._large)
            digester.sentinels.update(self._sentinels)
            key, texts = ItemKey(found := digester.of(item), found), digester.texts
            key.details = digester.take_details()
            key.seen, key.opaque, self._large = digester.seen, digester.opaque, digester.large if self._lasting else {}
        if self._repeats.setdefault(found, index) != index:
            key.digest = key.of_value = self._of_repeat(found, index)
        if texts:
            key.stamps = {path: stamp(path) for path in _paths(texts)}
            key.digest = _with_stamps(key.of_value, key.stamps)
        return key

    def _of_repeat(self, found: bytes, index: int) -> bytes:
        """Equal items are told apart by their count, since they may be samples whose randomness we cannot see."""
        earlier = self._repeats[found]
        earlier = self._repeats[found] = [earlier] if isinstance(earlier, int) else earlier
        count = bisect.bisect_left(earlier, index)
        if index not in earlier[count : count + 1]:
            earlier.insert(count, index)
        return digest(found + b"repeat %d" % count) if count else found

    def _of_definition(self, definition: Any) -> bytes | None:
        """A function or class that an item brings counts with all that it reaches."""
        if isinstance(definition, type) and not is_users(definition):
            return None
        if id(definition) not in self._definitions:
            found = self._digest_definition(definition)
            if isinstance(definition, FunctionType) and definition.__closure__:  # each item may have its own
                return found
            self._definitions[id(definition)] = definition, found
        return self._definitions[id(definition)][1]
