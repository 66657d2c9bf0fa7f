"""Takes functions, classes and other objects apart for digesting, into values that are the same in every process.

The types of data that need parts of their own have them in the table of `transfer/handlers.py`.
"""

import copyreg
import dataclasses
import functools
import os
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_magics.jobs.store import syntax
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.contents import Parts, of_cell, stable_state
from parallel_magics.transfer.generators import GLOBAL_SOURCES, global_source, is_generator, is_seeded
from parallel_magics.transfer.handlers import handler_for
from parallel_magics.transfer.kinds import ATOMS, by_type
from parallel_magics.transfer.origin import code_of, is_importable, is_library_file, is_users, module_dict
from parallel_magics.transfer.reducers import handles
from parallel_magics.worker.resident import PerWorker

BY_TYPE = "by type"  # the tag for an object of which only the type is digested
_OURS = __name__.partition(".")[0]
_CLIENT = re.compile(r".*(Client|ClientSession|PoolManager)|(requests|boto3)\..*Session|sqlalchemy\..*Engine")
_MACHINERY = re.compile(r"(_?thread(ing)?|_?queue|_?asyncio|concurrent|multiprocess(ing)?|tqdm|ipywidgets|logging)\..*")
_BEHAVIOUR = (FunctionType, classmethod, staticmethod, property)
_TELLING = ("__annotations__", "__slots__", "__doc__", "__pydantic_fields__")  # other dunder attributes to digest
_FILLED_LATER = ("_value2member_map_", "_hashable_values_")  # an enum's lookup tables, which it fills itself


def stamp(path: str | bytes) -> tuple[int, int] | None:
    """Return a regular file's size and modification time, or None for any other path.

    They stand for the file's content in a digest, so that an item runs again once its file has been edited.
    """
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return (facts.st_size, facts.st_mtime_ns) if facts.st_mode >> 12 == 8 else None


def public_name(definition: Any) -> str:
    """Return a definition's dotted name without private submodules, since libraries move definitions between those."""
    module = str(getattr(definition, "__module__", None)).split(".")
    if module[0] == _OURS:
        return _OURS
    if module_dict(sys.modules.get(module[0])).get(definition.__qualname__) is definition:
        del module[1:]
    return ".".join([module[0], *(each for each in module[1:] if each[:1] != "_"), definition.__qualname__])


def is_written_by_user(function: FunctionType) -> bool:
    """Return whether the function's code is the user's, so that its syntax is digested and not just its name.

    `__module__` cannot tell, since a library's wrapper takes the name and module of the function that it wraps.
    """
    return not is_library_file(code_of(function).co_filename) and not (
        isinstance(home := function.__globals__.get("__file__"), str)
        and is_library_file(home)
        and function.__globals__.get("__name__") != "__main__"
    )


def _function(function: FunctionType) -> Parts:
    """Return a function's parts: the user's by its syntax, a wrapper by what it wraps, and a library's by name."""
    cells = function.__closure__ or ()
    held = [function.__defaults__, function.__kwdefaults__, *cells]
    if is_written_by_user(function):
        return Parts("function", [syntax.text_of(code_of(function)), *held, *sorted(vars(function).items())])
    if (wrapped := vars(function).get("__wrapped__")) is not None:  # the rest of what it holds may be statistics
        settings = [cell for cell in cells if ATOMS.issuperset(map(type, of_cell(cell).values))]
        registry = dict(vars(function).get("registry", ())) if hasattr(function, "dispatch") else None
        return Parts("wrapper", [code_of(function).co_name, wrapped, registry, *settings])
    return Parts("name", [public_name(function), *(() if is_importable(function) else held)])


def _comes_from_source(name: str, value: object) -> bool:
    """Return whether a class's attribute comes from its source. Others vary by Python version, or hold addresses."""
    if not (name.startswith("__") and name.endswith("__")):
        return name not in _FILLED_LATER
    if isinstance(value, FunctionType):
        return is_written_by_user(value) and value.__code__.co_filename != "<string>"
    return isinstance(value, _BEHAVIOUR) or (name in _TELLING and bool(value))


def _class(cls: Any) -> Parts:
    """Return a class's parts: a library's by name, and the user's or a local one by its bases and attributes."""
    if not is_users(cls) and (is_importable(cls) or not cls.__flags__ & 1 << 9 or "<locals>" not in cls.__qualname__):
        return Parts("name", [public_name(cls), tuple(getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ())])
    own, name = (
        {key: value for key, value in cpython.class_attributes(cls).items() if _comes_from_source(key, value)},
        cls.__name__,
    )
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        given = [[each for each in (f.default, f.default_factory) if each is not dataclasses.MISSING] for f in fields]
        own["__dataclass__"] = given, [(f.init, f.repr, f.compare) for f in fields], cpython.dataclass_options(cls)
        if not isinstance(text := own.get("__doc__"), str) or text.startswith(f"{name}("):  # it was generated
            own.pop("__doc__", None)
    return Parts("class", [cls.__qualname__, type(cls), cls.__bases__, *sorted(own.items())])


def _builtin(function: Any) -> Parts:
    """Return a built-in function's parts: its name and, for a method, the object that it is bound to."""
    owner = function.__self__
    return Parts("builtin", [public_name(function), None if isinstance(owner, ModuleType) else owner])


def _generator(source: Any) -> Parts:
    """Return a random generator's parts, which are its state if the user has seeded it.

    Of a global generator only the type is digested. So it is with an unseeded one, from which any numbers will do.
    """
    if any(source is global_source(module) for module in GLOBAL_SOURCES) or not is_seeded(source):
        return Parts(BY_TYPE, [type(source)])
    if hasattr(source, "bit_generator"):
        return Parts("generator", [source.bit_generator.state, source.bit_generator.seed_seq])
    return Parts("generator", [source.getstate() if hasattr(source, "getstate") else source.get_state()])


def _reduced(obj: Any) -> Parts:
    """Return an object's parts as pickling would give them.

    If that fails, an instance of the user's class counts by its attributes, and any other object by its type alone.
    """
    cls = type(obj)
    if is_generator(obj):
        return _generator(obj)
    if callable(obj) and not is_users(cls) and (wrapped := attributes_of(obj).get("__wrapped__")) is not None:
        settings = ((name, value) for name, value in attributes_of(obj).items() if type(value) in ATOMS)
        return Parts("wrapper", [cls, wrapped, *sorted(each for each in settings if each[0][0] != "_")])
    try:
        handler = handler_for(cls)  # an opened image counts by its own pickle
        reducer = (not handler.complete and handler.reduce) or copyreg.dispatch_table.get(cls)
        recipe: Any = (reducer and reducer(obj)) or obj.__reduce_ex__(4)
        if isinstance(recipe, str):
            return Parts("singleton", [cls, getattr(obj, "__module__", None), recipe])
        make, arguments, state, elements, entries = (*recipe, None, None, None)[:5]
        assert arguments is not None
        if getattr(make, "__module__", None) == handles.__name__:  # an open file
            return Parts("handle", [cls, arguments, *(stamp(each) for each in arguments[:1] if isinstance(each, str))])
        maker = make if isinstance(make, MethodType | functools.partial) else None
        return Parts(
            "object", [cls, maker, arguments, stable_state(cls, state), list(elements or ()), list(entries or ())]
        )
    except Exception:
        return Parts("object", [cls, stable_state(cls, attributes_of(obj))]) if is_users(cls) else Parts(BY_TYPE, [cls])


_OF_CODE: dict[type, Callable[[Any], Parts]] = {
    FunctionType: _function,
    BuiltinFunctionType: _builtin,
    CodeType: lambda code: Parts("code", [syntax.text_of(code)]),
    PerWorker: lambda made: Parts("per worker", [made.factory]),
}


def counts_by_type(cls: type) -> bool:
    """Return whether only the type of such an object is digested.

    That is so for a library's client, lock or pool, which changes as it is used and says nothing about the results.
    """
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    return not is_users(cls) and any(_CLIENT.fullmatch(name) or _MACHINERY.fullmatch(name) for name in names)


@by_type
def parts_for(cls: type) -> Callable[[Any], Parts]:
    """Return the function that takes an object of this type apart."""
    if issubclass(cls, type):
        return _class
    if found := _OF_CODE.get(cls) or handler_for(cls).parts:
        return found
    return (lambda obj: Parts(BY_TYPE, [type(obj)])) if counts_by_type(cls) else _reduced
