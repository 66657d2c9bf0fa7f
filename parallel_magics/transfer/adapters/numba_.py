"""Sends numba functions with the machine code that the kernel has compiled, in the form that numba's cache uses.

numba freezes a function's globals when it compiles it, but its own pickle would compile again with their current
values. Sending the compiled code avoids that, and saves the time of compiling.
"""

import copy
import hashlib
import itertools
import os
import pickle
from collections.abc import Iterator
from typing import Any, NoReturn

from parallel_magics.transfer.kinds import ATOMS, loaded
from parallel_magics.transfer.recipes import Recipe, Refused, with_state

_numbered_apart: set[int] = set()  # the processes that have been given their own range of symbol numbers


def container_types() -> tuple[Any, ...]:
    """Return numba's typed dict and list classes, if it is imported, for which `reduce_container` is to be used."""
    return loaded("numba.typed.typeddict", "Dict") + loaded("numba.typed.typedlist", "List")


def is_compiled_class(cls: type) -> bool:
    """Return whether the class is a numba jitclass, which cannot be sent by value and goes to `refuse_class`."""
    return type(cls).__name__ == "JitClassType" and isinstance(
        cls, loaded("numba.experimental.jitclass.base", "JitClassType")
    )


def refuse_class(_: object) -> NoReturn:
    """Refuse to send a jitclass or an instance of one, so that the work runs in the kernel."""
    raise Refused("a numba jitclass", for_kernel=True)


def reduce_container(container: Any) -> Recipe:
    """Send a numba typed dict or list as its numba type and its content."""
    kind = container._numba_type_ if container._typed else None
    is_dict = hasattr(container, "items")
    return _make_container, (type(container), pickle.dumps(kind), list(container.items() if is_dict else container))


def _make_container(cls: Any, kind: bytes, content: list[Any]) -> Any:
    is_dict, typed = hasattr(cls, "items"), pickle.loads(kind)
    container = cls(**{"dcttype" if is_dict else "lsttype": typed}) if typed else cls()
    if content:
        (container.update if is_dict else container.extend)(content)
    return container


def _can_cross(result: Any) -> bool:
    """Return whether compiled code can be sent. Addresses of large arrays or C functions hold in one process only."""
    return not (result.objectmode or result.lifted or result.library.has_dynamic_globals)


def reduce_ufunc(ufunc: Any) -> None:
    """Refuse a vectorized function whose globals have been rebound. Leave any other to numba's own pickle."""
    _refuse_if_stale(ufunc._dispatcher)


def reduce_function(dispatcher: Any) -> Recipe | None:
    """Send a jitted function with its compiled code if possible, or else leave it to numba's own pickle."""
    results = list(dispatcher.overloads.values())
    if not all(map(_can_cross, results)):
        _refuse_if_stale(dispatcher)
        return None
    states = dispatcher._reduce_states()
    compiled = tuple(map(_serialized, results))
    names = "".join(result.fndesc.mangled_name for result in results)
    states |= {"uuid": hashlib.sha1(f"{states['uuid']}{names}".encode()).hexdigest(), "sigs": []}
    return with_state(_rebuild, (type(dispatcher), tuple(states.items())), _add_compiled, compiled or None)


def _serialized(result: Any) -> bytes:
    """Pickle the machine code of one compiled signature, in the form that `CompileResult._rebuild` takes."""
    from numba.core.serialize import dumps

    library, description = result.library, copy.copy(result.fndesc)
    description.typemap = description.calltypes = None
    code = (
        library.serialize_using_object_code() if library._object_caching_enabled else library.serialize_using_bitcode()
    )
    environments = tuple(result._find_referenced_environments())
    parts = code, description, result.environment, result.signature, False, (), "", result.reload_init, environments
    return bytes(dumps(parts))


def _rebuild(cls: Any, states: tuple[tuple[str, Any], ...]) -> Any:
    """Make the receiver's jitted function, to which `_add_compiled` then adds the machine code."""
    from numba.core.bytecode import FunctionIdentity

    if os.getpid() not in _numbered_apart:  # symbols are told apart by a number, which must not be one of the sender's
        _numbered_apart.add(os.getpid())
        FunctionIdentity._unique_ids = itertools.count(os.getpid() << 32)
    return cls._rebuild(**dict(states))


def _add_compiled(dispatcher: Any, compiled: tuple[bytes, ...]) -> None:
    """Install the machine code from `_serialized`, for each signature that the function does not have yet."""
    from numba.core.compiler import CompileResult
    from numba.core.compiler_lock import global_compiler_lock

    context = dispatcher.targetctx
    with global_compiler_lock:
        context.refresh()
        for parts in map(pickle.loads, compiled):
            if tuple(parts[3].args) not in dispatcher.overloads:
                result = CompileResult._rebuild(context, *parts)
                context.insert_user_function(result.entry_point, result.fndesc, [result.library])
                dispatcher.add_overload(result)


def _frozen(dispatcher: Any) -> Iterator[tuple[str, Any]]:
    """Yield the globals that were frozen into the compiled code, as far as numba has kept a record."""
    for result in dispatcher.overloads.values():
        blocks = getattr(result.type_annotation, "blocks", {}).values()
        values: Iterator[Any] = (getattr(statement, "value", None) for block in blocks for statement in block.body)
        yield from ((each.name, each.value) for each in values if type(each).__name__ == "Global")


def _refuse_if_stale(dispatcher: Any) -> None:
    """Raise `Refused` if a global has been rebound since compiling, since a worker would compile the new value in."""
    for name, then in _frozen(dispatcher):
        now = dispatcher.py_func.__globals__.get(name, then)
        if now is not then and not (type(now) in ATOMS and repr(now) == repr(then)):
            raise Refused(f"a numba function that was compiled with an earlier `{name}`", for_kernel=True)
