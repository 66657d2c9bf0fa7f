"""Remembers the files and environment variables that the user's cached functions read, for the store.

Only the item that fills a cache makes those reads, but any later item may depend on them.
"""

import functools
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from parallel_magics.transfer.adapters import cpython


class CachedReads:
    """The reads that one job's items have made inside an `lru_cache` function or a `cached_property`."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self._code: set[CodeType] = set()
        self._reads: dict[tuple[str, str], Any] = {}  # the content of each event, by its kind and its path or name
        self.add_functions(objects)

    def add_functions(self, objects: Iterable[Any]) -> None:
        """Start watching the cached functions among these objects."""
        for each in objects:
            if type(each) in (cpython.CACHED_FUNCTION, functools.cached_property):
                function = getattr(each, "__wrapped__", None) or each.func
                self._code.update([function.__code__] if type(function) is FunctionType else ())

    def note(self, kind: str, content: Any) -> None:
        """Remember the event of a read that this thread is making, if a cached function is running."""
        if self._code and any(frame.f_code in self._code for frame, _ in traceback.walk_stack(sys._getframe())):
            self._reads[kind, content[0]] = content

    def events(self) -> list[tuple[str, Any]]:
        """Return the kind and the content of an event for each read so far."""
        return [(kind, content) for (kind, _), content in list(self._reads.items())]
