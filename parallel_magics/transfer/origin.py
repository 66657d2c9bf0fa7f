"""Finds out where a definition comes from: the notebook, one of the user's own modules, or a library."""

import functools
import os
import re
import site
import sys
import sysconfig
from contextlib import suppress
from importlib.machinery import all_suffixes
from types import CodeType, FunctionType, ModuleType
from typing import Any

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))
# Libraries that are slow to import, and safe to import before a fork: when limited to one thread, they start no other
# thread and no GPU.
SLOW: tuple[str, ...] = (
    "pandas",
    "scipy",
    "sklearn",
    "skimage",
    "statsmodels",
    "matplotlib",
    "seaborn",
    "networkx",
    "sympy",
    "torch",
    "datasets",
    "transformers",
)
INSTALLED = re.compile(r"[/\\](site|dist)-packages([/\\]|$)")  # matches a path inside any environment's libraries
_MODULE_SUFFIXES = tuple(all_suffixes())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    """Return the folders of Python, its installed packages and this one, whose files are not the user's code."""
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), OUR_FOLDER}
    folders.discard(sys.prefix)  # Windows lists it, and a project may lie in its environment's folder
    return tuple(os.path.normcase(os.path.join(folder, "")) for folder in folders)


class Original:
    """Holds the code as the user wrote it. Code that we have rewritten has one of these as its last constant."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __reduce__(self) -> Any:
        """Pickle as an empty tuple, so that rewritten code can be sent without its original."""
        return tuple, ()


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the values of the variables that a function shares with the function that made it."""
    found = {}
    for name, cell in zip(code_of(function).co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def code_of(function: FunctionType) -> CodeType:
    """Return the function's code as the user wrote it, even if we have rewritten it."""
    code = function.__code__
    return last.code if code.co_consts and type(last := code.co_consts[-1]) is Original else code


def module_dict(module: object) -> dict[str, Any]:
    """Return the globals of an entry of `sys.modules`. Unlike `vars`, this does not load a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def own_file(module: object) -> str | None:
    """Return the source file of one of the user's own modules, or None for a library or `__main__`."""
    attributes = module_dict(module)
    file = attributes.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or attributes.get("__name__") == "__main__":
        return None
    return None if is_library_file(file) else file


def own_module_names() -> list[str]:
    """Return the names of the user's own modules that have been imported. It is quick while none is added."""
    last = None
    with suppress(RuntimeError):  # another thread has just imported a module
        last = next(reversed(sys.modules))
    return _own_module_names(len(sys.modules), last)


@functools.lru_cache(maxsize=1)
def _own_module_names(count: int, last: str | None) -> list[str]:
    """List the user's modules. The arguments, which describe `sys.modules`, serve only as the cache's key."""
    return [name for name, module in list(sys.modules.items()) if own_file(module)]


def is_library_file(file: str) -> bool:
    """Return whether a file or folder belongs to Python, to this package or to an installed library."""
    is_in_usual_place = os.path.normcase(file).startswith((*_library_folders(), "<frozen "))
    return is_in_usual_place or bool(INSTALLED.search(file)) or _is_installed_elsewhere(file)


@functools.lru_cache(maxsize=1 << 14)
def _is_installed_elsewhere(file: str) -> bool:
    """Return whether an installer put this module or package in a folder on `sys.path`, as `pip --target` does."""
    if not (file.rstrip(os.sep).endswith(_MODULE_SUFFIXES) or os.path.isdir(file)):
        return False
    for entry in sys.path:
        with suppress(OSError, TypeError):  # the entry is an archive, or is gone, or is no path
            path, folder = (os.path.normcase(os.path.abspath(each)) for each in (file, entry))
            if path.startswith(os.path.join(folder, "")) and path in _installed_in(folder, os.stat(folder).st_mtime_ns):
                return True
    return False


@functools.lru_cache(maxsize=64)
def _installed_in(folder: str, modified: int) -> set[str]:
    """Return the paths of the modules and packages installed in a folder. `modified` only serves as a cache key.

    The user's files may lie beside them, so only what a `RECORD` lists counts. An editable install's `RECORD` does not
    list the sources, and the `.egg-info` in a project's own folder has no `RECORD`.
    """
    found: set[str] = set()
    for name in os.listdir(folder):
        if name.endswith(".dist-info"):
            import csv  # these are slow to import, and most folders have no use for them
            from importlib.metadata import Distribution

            with suppress(OSError, ValueError, csv.Error):  # `Distribution.files` would take many times as long
                record = Distribution.at(os.path.join(folder, name)).read_text("RECORD") or ""
                for file, *_ in filter(None, csv.reader(record.splitlines())):
                    path = os.path.normcase(os.path.normpath(os.path.join(folder, file)))
                    while file.endswith(_MODULE_SUFFIXES) and len(path) > len(folder) and path not in found:
                        found.add(path)
                        path = os.path.dirname(path)
    return found


def is_users(cls: type | FunctionType) -> bool:
    """Return whether a class or function was defined in the notebook or in one of the user's own modules."""
    return cls.__module__ == "__main__" or own_file(sys.modules.get(cls.__module__)) is not None


def is_importable_module(name: object) -> bool:
    """Return whether this names a loaded module that another process could import too."""
    if name == "__main__" or not isinstance(name, str) or name not in sys.modules:
        return False
    module = sys.modules[name]
    if getattr(module, "__spec__", None) is not None or getattr(module, "__file__", None):
        return True
    return is_importable_module(name.rpartition(".")[0])  # extension modules make bare submodules


def is_library(module: object) -> bool:
    """Return whether this is an importable module that is not one of the user's own.

    A worker gets such a module by importing it, so only the notebook's changes to it need to be sent.
    """
    return is_importable_module(module_dict(module).get("__name__")) and not own_file(module)


def package_of(module: object) -> str:
    """Return the top-level package of a dotted module name."""
    return str(module).partition(".")[0]


def is_importable(definition: object) -> bool:
    """Return whether another process can get this class or function by importing its name."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    if not is_importable_module(module) or not isinstance(name, str):
        return False
    found: object = sys.modules[str(module)]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is definition


def is_mutable_class(cls: type) -> bool:
    """Return whether attributes can be set on the class, as they cannot on a built-in type."""
    heap, immutable = 1 << 9, 1 << 8
    return cls.__flags__ & (heap | immutable) == heap


def comes_by_value(cls: type) -> bool:
    """Return whether a class must be pickled by value, because it was made at run time and cannot be imported."""
    return is_mutable_class(cls) and not is_importable(cls)
