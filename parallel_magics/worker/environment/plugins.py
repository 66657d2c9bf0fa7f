"""Makes workers repeat those of the notebook's imports that may change a library that they use, such as plug-ins.

Importing everything would be slow, so a worker imports such a module only once it has all the module's dependencies.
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

_MOST_MODULES = 50  # a package with more modules is not considered a plug-in
_NO_HOSTS = {*sys.stdlib_module_names, "numpy", "typing_extensions", "packaging", "parallel_magics", "IPython", "None"}
_failed: set[str] = set()


def wanted() -> list[Import]:
    """Return the imports that workers should repeat. Call this in the kernel."""
    return _wanted(cells.read().imported)


@functools.lru_cache(maxsize=1)
def _wanted(imported: tuple[str, ...]) -> list[Import]:
    """Select the imports that may patch a library, each with the packages that must be loaded first.

    A submodule may patch its own package, as fastai's do. A small package may be a plug-in of the packages that it
    uses.
    """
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
    """Return the packages of the modules, classes and functions among a module's globals."""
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
