"""Sends pint quantities with their registry. pint's pickle drops it, and quantities of two registries do not mix."""

import sys
from typing import Any
from weakref import WeakKeyDictionary

from parallel_magics.transfer.origin import comes_by_value, module_dict, own_file
from parallel_magics.transfer.recipes import Recipe, call, with_state


def reduce_registry(registry: Any) -> Recipe | None:
    """Send a registry that is a global of a user's module as the receiver's own, which that module's functions use."""
    for name, module in list(sys.modules.items()):
        for attribute, value in list(module_dict(module).items()) if own_file(module) else ():
            if value is registry:
                return getattr, (call(__import__, name, None, None, ("",)), attribute)
    return None


def reduce_quantity(quantity: Any) -> Recipe | None:
    """Send a quantity or unit with its registry's own class, which is sent once and comes back as the original."""
    cls = type(quantity)
    if not comes_by_value(cls) or cls._REGISTRY is sys.modules["pint"].get_application_registry().get():
        return None
    return with_state(object.__new__, (_class_of(cls),), _fill, tuple(vars(quantity).items()))


def _fill(quantity: Any, state: tuple[tuple[str, Any], ...]) -> None:
    vars(quantity).update(state)


def _class_of(cls: Any) -> Any:
    """Return what to pickle for a registry's class: a lookup on the receiver's own registry if possible."""
    if cls not in _named:
        _named[cls] = reduce_registry(cls._REGISTRY)
    recipe = _named[cls]
    is_own = recipe and getattr(cls._REGISTRY, cls.__name__, None) is cls
    return call(getattr, call(recipe[0], *recipe[1]), cls.__name__) if recipe and is_own else cls


_named: "WeakKeyDictionary[type, Recipe | None]" = WeakKeyDictionary()  # how the receiver finds each class's registry
