"""Notices which files the calls open for writing, as workers do of their items."""

import builtins
import functools
import io
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics.backends.threads import calls
from parallel_magics.worker.messages import FileWrite


class OpenedFiles:
    """It stands in for `open` until it is closed. IPython puts an `open` of its own in the notebook."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.writes: deque[FileWrite] = deque()
        homes = [each for each in (vars(builtins), vars(io), namespace) if _is_open(each.get("open"))]
        self._replaced = [(home, home["open"], self._watching(home["open"])) for home in homes]
        for home, _, ours in self._replaced:
            home["open"] = ours

    def _watching(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(usual)
        def watched(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            opened = usual(file, mode, *arguments, **keywords)
            if (call := calls.current.get()) and ("w" in mode or "a" in mode):
                with suppress(TypeError, ValueError):  # a descriptor
                    if os.path.isfile(path := os.path.realpath(os.fsdecode(file))):
                        self.writes.append(FileWrite(path=path, item=call.index, empties="w" in mode))
            return opened

        return watched

    def close(self) -> None:
        for home, usual, ours in self._replaced:
            if home.get("open") is ours:
                home["open"] = usual


def _is_open(function: Any) -> bool:
    return getattr(function, "__module__", None) in ("io", "_io") and function.__name__ == "open"
