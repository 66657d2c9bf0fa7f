"""The function of a map: what to call it, and what has become of it since."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any


def label_of(fn: Any, namespace: dict[str, Any]) -> tuple[str, dict[str, object]]:
    """What to call the function, and the objects to name in messages about it."""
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
    """A way to get the function as it will be then: the user may define it anew, or reload its module."""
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
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, home)
