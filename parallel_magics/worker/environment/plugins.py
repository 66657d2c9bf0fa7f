"""Has workers import what the notebook has imported, where that may change a library which they use.

To import everything would take long. So a worker imports a module only once it has all that the module needs anyway.
"""

import contextlib
import functools
import importlib
import io
import sys
import warnings
from collections import defaultdict
from types import FunctionType, ModuleType

from parallel_magics.transfer import cells
from parallel_magics.transfer.origin import SLOW, module_dict, package_of
from parallel_magics.worker.environment.imports import importer

Import = tuple[str, tuple[str, ...]]  # a module, and the packages that a worker must have first

_MOST_MODULES = 50  # of a package that counts as a plug-in
_NO_HOSTS = {*sys.stdlib_module_names, "numpy", "typing_extensions", "packaging", "parallel_magics", "IPython", "None"}
_failed: set[str] = set()


def wanted() -> list[Import]:
    """The imports that workers should follow. Call it in the kernel."""
    return _wanted(cells.read().imported)


@functools.lru_cache(maxsize=1)
def _wanted(imported: tuple[str, ...]) -> list[Import]:
    """A library's own modules may patch each other, as fastai's do. A small package may be a plug-in of others."""
    names = [name for name in imported if package_of(name) not in _NO_HOSTS and package_of(name) not in SLOW]
    modules = defaultdict[str, list[object]](list)
    for name, module in list(sys.modules.items()) if names else ():
        modules[package_of(name)].append(module)
    found: list[Import] = [(name, (package_of(name),)) for name in names if "." in name]
    for name in names:
        if len(own := modules[package_of(name)]) <= _MOST_MODULES:
            hosts = set[str]().union(*map(_packages_used_by, own)) - _NO_HOSTS - {package_of(name)}
            if hosts := {each for each in hosts if each in sys.modules and not each.startswith("_")}:
                found.append((name, tuple(sorted(hosts))))
    return found


def _packages_used_by(module: object) -> set[str]:
    values = list(module_dict(module).values())
    defined = (each.__module__ for each in values if issubclass(type(each), type | FunctionType))
    imported = (module_dict(each).get("__name__") for each in values if issubclass(type(each), ModuleType))
    return set(map(package_of, (*defined, *imported)))


def follow(name: str, needed: tuple[str, ...], _: object = None) -> None:
    """Have this worker import a module, as soon as it has all the `needed` packages."""
    if name in sys.modules or name in _failed:
        return
    if needed:
        importer.when_imported(needed[0], functools.partial(follow, name, needed[1:]))
        return
    quiet = io.StringIO()  # the notebook has shown what the import prints
    try:
        with contextlib.redirect_stdout(quiet), warnings.catch_warnings(action="ignore"):
            importlib.import_module(name)
    except (Exception, SystemExit):  # the job may have no use for it
        _failed.add(name)
