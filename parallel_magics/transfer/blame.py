"""Builds the error for an object that cannot be sent, with the path to that object from the user's variable."""

import functools
import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from parallel_magics.errors import CannotSend, message_of
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.origin import comes_by_value, is_users
from parallel_magics.transfer.recipes import Refused

CURE = "Make it in each worker with pm.per_worker(factory), or keep it out of the parallel code."
_PLAIN = ("builtins", "collections", "types", "argparse", "functools")
_MOST_OBJECTS = 500_000
# Kept outside the error, because the error itself may be sent to another process.
_culprits: "WeakKeyDictionary[CannotSend, UnsendablePart]" = WeakKeyDictionary()


def _parts(obj: Any) -> Iterator[tuple[str, object]]:
    """Yield the objects that `obj` holds, each with a path template in which a NUL stands for the path to `obj`."""
    if isinstance(obj, ModuleType) or (isinstance(obj, type) and not comes_by_value(obj)):
        return
    if isinstance(obj, dict):
        yield from ((f"\0[{key!r}]", value) for key, value in obj.items() if type(value) not in ATOMS)
        yield from (("a key of \0", key) for key in obj)
    elif isinstance(obj, list | tuple | deque):
        yield from ((f"\0[{i}]", value) for i, value in enumerate(obj) if type(value) not in ATOMS)
    elif isinstance(obj, set | frozenset):
        yield from (("a member of \0", member) for member in obj)
    elif isinstance(obj, MethodType):
        yield from (("\0.__self__", obj.__self__), ("\0", obj.__func__))
    elif isinstance(obj, functools.partial):
        yield from ((f"\0.{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif isinstance(obj, FunctionType):
        for name, parameter in inspect.signature(obj, follow_wrapped=False).parameters.items():
            yield f"\0(..., {name}=...)", parameter.default
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield f"\0.<closure>.{name}", cell.cell_contents
    yield from ((f"\0.{name}", value) for name, value in attributes_of(obj).items())
    yield "type(\0)", type(obj)


def _find(target: object, roots: Mapping[str, object]) -> "UnsendablePart | None":
    """Search breadth-first from the roots for `target`. Return None if it is not found within `_MOST_OBJECTS`."""
    queue, seen = deque((path, path, "", obj) for path, obj in roots.items()), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        root, path, own_path, obj = queue.popleft()
        if obj is target:
            return UnsendablePart(obj=obj, root=root, path=path, own_path=own_path or path)
        if type(obj) not in ATOMS and id(obj) not in seen:
            seen.add(id(obj))
            path = path if len(path) < 200 else f"{path[:90]}...{path[-90:]}"
            is_own = type(obj).__module__ in _PLAIN or is_users(type(obj))
            own_path = own_path or ("" if is_own else path)
            queue.extend((root, template.replace("\0", path), own_path, part) for template, part in _parts(obj))
    return None


def for_kernel(error: CannotSend) -> CannotSend:
    """Mark the error so that a map runs in the kernel instead of failing, if its options allow. Return the error."""
    vars(error)["_for_kernel"] = True
    return error


def needs_kernel(error: CannotSend) -> bool:
    """Return whether `for_kernel` has marked this error, so that a map may run in the kernel instead."""
    return "_for_kernel" in vars(error)


class UnsendablePart(NamedTuple):
    """An object that cannot be sent, and the path to it from a variable."""

    obj: object
    root: str
    path: str
    # The path up to the first library object on it, since that library's code may use anything the object holds.
    own_path: str


def culprit_of(error: CannotSend) -> UnsendablePart | None:
    """Return the object that caused this error, with its path, or None if it was not found.

    The caller can then pack the value again without that object.
    """
    return _culprits.get(error)


def cannot_send(error: Exception, culprit: object, roots: Mapping[str, object], cure: str) -> CannotSend:
    """Turn a pickling error into a `CannotSend` that names the offending object and gives `cure` as advice.

    `culprit` is the last object that the pickler saw. The last of `roots` is named if no path to it is found.
    """
    last = next(reversed(list(roots)), "the value")
    if isinstance(error, RecursionError):
        return CannotSend(f"`{last}` is nested too deeply to be sent. Flatten it, or nest it with lists or instances.")
    found = _find(culprit, roots)
    where = f"`{found.path}`" if found else f"part of `{last}`"
    if isinstance(error, Refused):
        advice = f"{error.cure} Or {cure[:1].lower()}{cure[1:]}" if error.cure and cure else error.cure or cure
        made = CannotSend(f"{where} is {error}, which cannot be sent.\n{advice}")
    else:
        why = message_of(error) or type(error).__name__
        made = CannotSend(f"{where} is a {type(culprit).__name__}, which cannot be sent ({why}).\n{cure}")
    if type(culprit).__module__ in ("ssl", "socket", "asyncio.unix_events", "_asyncio"):
        made.args = (
            f"{made} If a loop or a map waits for a server, --io 32 or io=32 runs it in threads, and sends nothing.",
        )
    if found:
        _culprits[made] = found
    return for_kernel(made) if isinstance(error, Refused) and error.for_kernel else made
