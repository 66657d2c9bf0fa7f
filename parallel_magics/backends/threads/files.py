"""Notices which files the calls open for writing, as workers do of their items."""

import builtins
import io
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parallel_magics.backends.threads import calls
from parallel_magics.patches import Patches
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.worker.messages import FileWrite


class OpenedFiles:
    """It stands in for `open` until it is closed. IPython puts an `open` of its own in the notebook."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.writes: deque[FileWrite] = deque()
        self._patches = Patches()
        for home in (vars(builtins), vars(io), namespace):
            if ipython_.is_its_open(home.get("open")):
                self._patches.wrap(home, "open", self._watching)

    def _watching(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        def watched(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            opened = usual(file, mode, *arguments, **keywords)
            if (call := calls.current.get()) and ("w" in mode or "a" in mode):
                with suppress(TypeError, ValueError):  # a descriptor
                    if os.path.isfile(path := os.path.realpath(os.fsdecode(file))):
                        self.writes.append(FileWrite(path=path, item=call.index, empties="w" in mode))
            return opened

        return watched

    def close(self) -> None:
        self._patches.undo()
