"""Names the function of a map, and finds its current definition for a resume."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any


def label_of(fn: Any, namespace: dict[str, Any]) -> tuple[str, dict[str, object]]:
    """Return a label for the function, and the objects that messages about it may mention, by name."""
    owner = getattr(fn, "__self__", fn)
    name = getattr(fn, "__name__", None)
    if owner is not fn or name is None:
        for variable, value in list(namespace.items()):
            if value is owner and not variable.startswith("_"):
                label = variable if owner is fn else f"{variable}.{name}"
                return label, {variable: owner, label: fn}
    label = str(name or type(fn).__name__)
    return label, {label: fn}


def follow(fn: Any) -> Callable[[], Any]:
    """Return a callable that looks up `fn` again later, since the user may redefine it or reload its module."""
    if type(fn) is functools.partial:
        inner = follow(fn.func)
        return lambda: functools.partial(inner(), *fn.args, **fn.keywords)
    main = sys.modules["__main__"]
    places = [(sys.modules.get(getattr(fn, "__module__", None) or ""), str(getattr(fn, "__qualname__", "")).split("."))]
    if isinstance(fn, FunctionType) and (fn.__name__ == "<lambda>" or "<locals>" in fn.__qualname__):
        places = [(main, [name]) for name, value in list(vars(main).items()) if value is fn and name[0] != "_"]
    for home, path in places:
        if _find(home, path) is fn:
            return lambda: today if callable(today := _find(home, path)) else fn
    return lambda: fn


def _find(home: object, path: list[str]) -> Any:
    """Follow a path of attribute names from `home`. Return None if one is missing."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, home)
