"""Finds the notebook's name for a loader, without running any of the user's code."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

from parallel_magics.loaders.adapters import fastai_
from parallel_magics.transfer.kinds import ATOMS
from parallel_magics.transfer.origin import is_library_file

_DEPTH, _WIDTH, _MOST_LOOKS = 3, 64, 5000
_DEAD_ENDS = (type, ModuleType, FunctionType, BuiltinFunctionType)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that a value holds, each with the index or attribute syntax that reaches it."""
    if (members := fastai_.members(value)) is not None:
        yield from ((([".train", ".valid"][n] if n < 2 else f"[{n}]"), each) for n, each in enumerate(members))
    elif type(value) is dict:
        yield from ((f"[{key!r}]", part) for key, part in value.items() if type(key) in (str, int))
    elif type(value) in (list, tuple):
        yield from ((f"[{n}]", part) for n, part in enumerate(value))
    elif type(value).__dictoffset__:
        # A fastai learner also holds its running loader temporarily, so only its `dls` is followed.
        own = object.__getattribute__(value, "__dict__")
        yield from ((f".{name}", part) for name, part in own.items() if name == "dls" or "dls" not in own)


def name_of(loader: object) -> str | None:
    """Return the shortest expression for the loader in the notebook, such as `dls.train`, or None."""
    return _path_to(loader, vars(sys.modules["__main__"]))


def _path_to(loader: object, variables: Mapping[str, Any]) -> str | None:
    """Search the variables breadth first, and return an expression that reaches the loader, or None."""
    queue = deque((name, value, 0) for name, value in list(variables.items()) if not name.startswith("_"))
    for _ in range(len(queue) + _MOST_LOOKS):
        if not queue:
            break
        path, value, depth = queue.popleft()
        if value is loader:
            return path
        if depth < _DEPTH and type(value) not in ATOMS and not issubclass(type(value), _DEAD_ENDS):
            try:
                queue += [(path + lookup, part, depth + 1) for lookup, part in itertools.islice(_parts(value), _WIDTH)]
            except (AttributeError, RuntimeError):  # it has no plain attributes, or another thread is changing it
                continue
    return None


def in_callers(loader: object) -> tuple[str | None, object]:
    """Return the loader's name in the outermost user function that has one, and the user's line that iterates it.

    The monitor identifies the loader by these when no variable of the notebook leads to it.
    """
    name, site = None, None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not is_library_file((code := frame.f_code).co_filename):
            site = site or (code.co_name, frame.f_lineno)
            own = frame.f_locals if frame.f_locals is not frame.f_globals else {}
            name = f"{path} in {code.co_name}" if (path := _path_to(loader, own)) else name
        frame = frame.f_back
    return name, site
