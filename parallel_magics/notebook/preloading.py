"""Preloads slow libraries for the first job, while the notebook imports them itself or waits for the user."""

import ast
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.errors import tell_of_fault
from parallel_magics.jobs import pools
from parallel_magics.jobs.reporting import status
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.origin import SLOW, is_library_file
from parallel_magics.transfer.shared import library_patches

SWITCH = "PARALLEL_MAGICS_PRELOAD"
_TOP_ALONE = ("torch", "datasets", "transformers")  # libraries whose submodules are not preloaded by name
_PAUSE = 0.5  # seconds that the notebook must be idle after a cell before preloading starts
_HARMLESS_MAGICS = ("%load_ext", "%matplotlib", "%autoreload", "%config")


def is_wanted(name: str) -> bool:
    """Return whether a module is worth preloading: a slow library or, for most, a public direct submodule."""
    top, _, rest = name.partition(".")
    if name == "numpy":
        return True
    if top not in SLOW or (rest and (top in _TOP_ALONE or rest[0] == "_" or "." in rest)):
        return False
    spec = importlib.util.find_spec(top) if top == "datasets" else None  # many projects have a module of that name
    return top != "datasets" or bool(spec and spec.origin and is_library_file(spec.origin))


def leading_imports(cell: str) -> Iterator[str]:
    """Yield the names that a cell imports before any other statement, which could change what an import finds.

    `from a import b` yields both `a` and `a.b`, though the latter may not be a module.
    """
    lines = [line for line in cell.splitlines() if not line.startswith(_HARMLESS_MAGICS)]
    end = next((number for number, line in enumerate(lines) if line.startswith(("%", "!"))), len(lines))
    with suppress(SyntaxError, ValueError, RecursionError), cpython.ignoring_warnings():
        for node in ast.parse("\n".join(lines[:end])).body:
            match node:
                case ast.Import(names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(str(module), names, 0):
                    yield from (module, *(f"{module}.{each.name}" for each in names))
                case _:
                    return


class Preloader:
    """Watches the cells, and has the default pool preload the slow libraries that they import."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._announced: set[str] = set()  # the packages that the running cell is about to import
        self._told: set[str] = set()  # the modules that need no more preloading
        self._modules = 0  # the size of `sys.modules` at the last check
        self._timer: threading.Timer | None = None

    def start(self) -> None:
        """Start the launcher now, so that the first job only has to wait for it to fork."""
        if _is_on():
            pools.pool.preload([], launcher_only=True)

    def cancel(self) -> None:
        """Call off the preloading that `after_cell` has scheduled, if it has not begun."""
        if self._timer:
            self._timer.cancel()
            self._timer.join(0.02)  # long enough for it to end, unless its work has begun
            self._timer = None

    def before_cell(self, info: Any) -> None:
        """Have the launcher import the slow libraries that this cell begins with, while the kernel does the same."""
        self.cancel()
        if "import" in info.raw_cell and any(name in info.raw_cell for name in ("numpy", *SLOW)) and _is_on():
            parts = (name.split(".") for name in leading_imports(info.raw_cell))
            names = [name for each in parts for name in (each[0], ".".join(each[:2])) if is_wanted(name)]
            if not sys.modules.keys() >= set(names) and pools.pool.preload(_in_order(names), launcher_only=True):
                self._announced = {name.partition(".")[0] for name in names}

    def after_cell(self, result: Any) -> None:
        """Schedule the preloading of any new libraries, for when the notebook has been idle for a moment."""
        announced, self._announced = self._announced, set()
        # An import failed or did not run, and the user may now install a different release from the launcher's.
        if not sys.modules.keys() >= announced:
            pools.pool.forget_preloads()
        if result and result.info.raw_cell.lstrip().startswith("%workers"):  # the user is managing the workers
            self._told.update(_loaded())
        if self._modules != len(sys.modules) and _is_on():
            self._timer = threading.Timer(_PAUSE, self._in_pause)
            self._timer.name, self._timer.daemon = "parallel-magics preloading", True
            self._timer.start()

    def _in_pause(self) -> None:
        """Preload newly imported libraries, unless a job is running. A timer calls this shortly after a cell ends."""
        try:
            if not status.running:
                self._modules, names = len(sys.modules), _loaded()
                if not self._told.issuperset(names):
                    self._told.update(names)
                    pools.pool.preload(_in_order(names))
                    library_patches(self._namespace, search=True)  # get the slow first search done in advance
        except Exception as error:
            tell_of_fault("the preloading of libraries", error)


def _is_on() -> bool:
    return os.environ.get(SWITCH, "").strip() != "0"


def _loaded() -> list[str]:
    """Return the modules that the kernel has imported and that are worth preloading."""
    return list(filter(is_wanted, list(sys.modules)))


def _in_order(names: Iterable[str]) -> list[str]:
    """Return the modules in the order in which to preload them.

    A job that imports one preloaded module also puts the earlier ones in `sys.modules`, and each of those slows every
    later job a little. So the modules that slow jobs most come last.
    """
    names = sorted(dict.fromkeys(names), key=lambda name: (name == "transformers", name == "torch"))
    # transformers imports its model code lazily, so it must be named.
    with_models = ["transformers.modeling_utils"] * ("transformers" in names and "torch" in names)
    return ["numpy", "numpy.random", *names, *with_models]
