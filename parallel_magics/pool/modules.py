"""Tracks the user's own modules in the kernel: which are loaded, reloaded, or edited but not reloaded."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from parallel_magics import system
from parallel_magics.errors import CannotSend, ParallelWarning, warn
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.blame import for_kernel
from parallel_magics.transfer.names import nested_code
from parallel_magics.transfer.origin import code_of, module_dict, own_module_names
from parallel_magics.transfer.recompiling import content_of

_EDITED = "has been edited since the kernel imported it"


@dataclass
class _Seen:
    """What was known of a module when it was first seen, or last reloaded."""

    spec: object  # the module's `__spec__`, which a reload replaces
    file: str
    version: int
    stamp: object
    edited: bool | None = None  # whether the file differs from the loaded code; None until it is first checked


def _stamp(file: str) -> object:
    """Return a value that changes when the file does, or None if the file cannot be found."""
    try:
        facts = os.stat(file)
    except OSError:
        return None
    return facts.st_mtime_ns, facts.st_size


class OwnModules:
    """Numbers each version of the user's own modules, so that workers know when to reload one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._seen: dict[str, _Seen] = {}
        self._versions = 0

    def versions(self) -> dict[str, tuple[str, int]]:
        """Return the file and version of each of the user's modules, the most recently loaded last."""
        found = {}
        for name in own_module_names():
            attributes = module_dict(sys.modules.get(name))
            if attributes.get("__name__") != name or not attributes.get("__file__"):
                continue
            seen = self._seen.get(name)
            if seen is None or seen.spec is not attributes.get("__spec__"):
                self._versions += 1
                file = os.path.abspath(attributes["__file__"])
                seen = self._seen[name] = _Seen(
                    spec=attributes.get("__spec__"), file=file, version=self._versions, stamp=_stamp(file)
                )
            found[name] = seen.file, seen.version
        return dict(sorted(found.items(), key=lambda pair: pair[1][1]))

    def edited(self, names: Iterable[str]) -> list[str]:
        """Return those of the named modules whose files no longer match the code in the kernel.

        If a file has changed but matches, as after `%autoreload`, the module gets a new version so that workers reload
        it.
        """
        found = []
        with self.lock:  # compiling swaps the warning filters, and two threads at once would leave them swapped
            self.versions()
            for name, seen in ((each, self._seen[each]) for each in names if each in self._seen):
                if (stamp := _stamp(seen.file)) != seen.stamp or seen.edited is not False:
                    seen.edited = _differs_from_file(name, seen.file)
                if stamp != seen.stamp and not seen.edited:
                    self._versions += 1
                    seen.version, seen.stamp = self._versions, stamp
                found += [name] * seen.edited
        return found

    def check(self, names: Iterable[str]) -> None:
        """Raise `CannotSend` if one of these modules has been edited, so that workers would import other code."""
        if name := next(iter(self.edited(names)), None):
            raise for_kernel(CannotSend(f"The module {name} {_EDITED}.\n{_how_to_reload(name)}"))

    def warn_of_edits(self, names: Iterable[str]) -> None:
        """Warn about each of these modules that has been edited but not reloaded."""
        for name in self.edited(names):
            words = f"The module {name} {_EDITED}, so workers may run another version of it."
            warn(ParallelWarning(f"{words} {_how_to_reload(name)}"))


def _how_to_reload(name: str) -> str:
    return f"Run `import importlib, {name}; importlib.reload({name})`, and then any `from {name} import` again."


def _live_code(attributes: Iterable[object], file: str) -> Iterator[CodeType]:
    """Yield the code objects of those functions and methods among `attributes` that were defined in `file`."""
    for value in attributes:
        if isinstance(value, type):
            yield from _live_code([each for each in vars(value).values() if not isinstance(each, type)], file)
        elif isinstance(value, FunctionType) and os.path.abspath(value.__code__.co_filename) == file:
            yield code_of(value)


def _differs_from_file(name: str, file: str) -> bool:
    """Return whether a loaded module's functions differ from its source file.

    Timestamps cannot answer this, because nothing records when a module was imported.
    """
    try:
        with cpython.ignoring_warnings():
            compiled = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    except (OSError, SyntaxError):
        return True
    attributes = module_dict(sys.modules.get(name))
    if not isinstance(attributes.get("__loader__"), SourceFileLoader):  # an import hook may rewrite the code
        return False
    on_disk = defaultdict[str, list[CodeType]](list)  # a reload leaves deleted functions in the module
    for code in nested_code(compiled):
        on_disk[code.co_name].append(code)
    live = (code for code in _live_code(attributes.values(), file) if code not in on_disk.get(code.co_name, [code]))
    return any(content_of(code) not in map(content_of, on_disk[code.co_name]) for code in live)


own_modules = OwnModules()
system.processes.on_fork(lambda: setattr(own_modules, "lock", threading.RLock()))
