"""Where a definition comes from: the notebook, a module of the user's own, or a library."""

import functools
import os
import site
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), OUR_FOLDER}
    folders.discard(sys.prefix)  # Windows lists it, and a project may lie in its environment's folder
    return tuple(os.path.normcase(os.path.join(folder, "")) for folder in folders)


class Original:
    """The last constant of code that we have rewritten. It holds the code as the user wrote it."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __reduce__(self) -> Any:
        return tuple, ()


def code_of(function: FunctionType) -> CodeType:
    """As the user wrote it."""
    code = function.__code__
    return last.code if code.co_consts and type(last := code.co_consts[-1]) is Original else code


def module_dict(module: object) -> dict[str, Any]:
    """The globals of an entry of `sys.modules`. `vars` would wake a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def own_file(module: object) -> str | None:
    """The source file of a module of the user's own; None for a library's."""
    attributes = module_dict(module)
    file = attributes.get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or attributes.get("__name__") == "__main__":
        return None
    return None if is_library_file(file) else file


def is_library_file(file: str) -> bool:
    return os.path.normcase(file).startswith((*_library_folders(), "<frozen ")) or f"-packages{os.sep}" in file


def is_users(cls: type | FunctionType) -> bool:
    return cls.__module__ == "__main__" or own_file(sys.modules.get(cls.__module__)) is not None


def is_importable_module(name: object) -> bool:
    if name == "__main__" or not isinstance(name, str) or name not in sys.modules:
        return False
    module = sys.modules[name]
    if getattr(module, "__spec__", None) is not None or getattr(module, "__file__", None):
        return True
    return is_importable_module(name.rpartition(".")[0])  # extension modules make bare submodules


def is_importable(definition: object) -> bool:
    """True if another process gets this class or function by importing its name."""
    module, name = getattr(definition, "__module__", None), getattr(definition, "__qualname__", None)
    if not is_importable_module(module) or not isinstance(name, str):
        return False
    found: object = sys.modules[str(module)]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is definition


def is_mutable_class(cls: type) -> bool:
    heap, immutable = 1 << 9, 1 << 8
    return cls.__flags__ & (heap | immutable) == heap


def comes_by_value(cls: type) -> bool:
    """True for a class that was made at run time and cannot be imported."""
    return is_mutable_class(cls) and not is_importable(cls)
