"""Gets ready for the first job while the notebook imports its libraries, or waits for the user."""

import ast
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from parallel_magics.errors import tell_of_fault
from parallel_magics.jobs import pools
from parallel_magics.jobs.reporting import status
from parallel_magics.transfer.origin import SLOW, is_library_file
from parallel_magics.transfer.shared import library_patches

SWITCH = "PARALLEL_MAGICS_PRELOAD"
_TOP_ALONE = ("torch", "datasets", "transformers")
_PAUSE = 0.5
_HARMLESS_MAGICS = ("%load_ext", "%matplotlib", "%autoreload", "%config")


def is_wanted(name: str) -> bool:
    top, _, rest = name.partition(".")
    if top not in SLOW or (rest and (top in _TOP_ALONE or rest[0] == "_" or "." in rest)):
        return False
    spec = importlib.util.find_spec(top) if top == "datasets" else None  # many projects have a module of that name
    return top != "datasets" or bool(spec and spec.origin and is_library_file(spec.origin))


def leading_imports(cell: str) -> Iterator[str]:
    """Any other statement may change what a later import finds. One of `from a import b` may be no module."""
    lines = [line for line in cell.splitlines() if not line.startswith(_HARMLESS_MAGICS)]
    end = next((number for number, line in enumerate(lines) if line.startswith(("%", "!"))), len(lines))
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        for node in ast.parse("\n".join(lines[:end])).body:
            match node:
                case ast.Import(names):
                    yield from (each.name for each in names)
                case ast.ImportFrom(str(module), names, 0):
                    yield from (module, *(f"{module}.{each.name}" for each in names))
                case _:
                    return


class Preloader:
    """Follows the cells, and tells the default pool of the slow libraries that they import."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._announced: set[str] = set()  # the packages that the running cell is about to import
        self._told: set[str] = set()
        self._modules = 0
        self._timer: threading.Timer | None = None

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join(0.02)  # long enough for it to end, unless its work has begun
            self._timer = None

    def before_cell(self, info: Any) -> None:
        self.cancel()
        if "import" in info.raw_cell and any(name in info.raw_cell for name in SLOW) and _is_on():
            parts = (name.split(".") for name in leading_imports(info.raw_cell))
            names = [name for each in parts for name in (each[0], ".".join(each[:2])) if is_wanted(name)]
            if not sys.modules.keys() >= set(names) and pools.pool.preload(_in_order(names), launcher_only=True):
                self._announced = {name.partition(".")[0] for name in names}

    def after_cell(self, result: Any) -> None:
        announced, self._announced = self._announced, set()
        if not sys.modules.keys() >= announced:  # the user may now install another release than the launcher has
            pools.pool.forget_preloads()
        if result and result.info.raw_cell.lstrip().startswith("%workers"):  # the user has taken charge
            self._told.update(_loaded())
        if self._modules != len(sys.modules) and _is_on():
            self._timer = threading.Timer(_PAUSE, self._in_pause)
            self._timer.name, self._timer.daemon = "parallel-magics preloading", True
            self._timer.start()

    def _in_pause(self) -> None:
        try:
            if not status.running:
                self._modules, names = len(sys.modules), _loaded()
                if not self._told.issuperset(names):
                    self._told.update(names)
                    pools.pool.preload(_in_order(names))
                    library_patches(self._namespace, search=True)  # the first search is the long one
        except Exception as error:
            tell_of_fault("the preloading of libraries", error)


def _is_on() -> bool:
    return os.environ.get(SWITCH, "").strip() != "0"


def _loaded() -> list[str]:
    return list(filter(is_wanted, list(sys.modules)))


def _in_order(names: Iterable[str]) -> list[str]:
    """A job that needs one wakes those before it too, so what costs each job most comes last."""
    names = sorted(dict.fromkeys(names), key=lambda name: (name == "transformers", name == "torch"))
    with_models = ["transformers.modeling_utils"] * ("transformers" in names and "torch" in names)  # it imports lazily
    return ["numpy", "numpy.random", *names, *with_models]
