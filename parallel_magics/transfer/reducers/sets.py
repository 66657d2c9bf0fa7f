"""Sends a set so that a worker iterates over it in the kernel's order.

A set's order follows from its members' hashes. Each process salts the hashes of strings differently, and Python has no
way to adopt another process's salt.
"""

from collections.abc import Callable
from typing import Any

from parallel_magics.transfer.kinds import all_flat, has_fixed_hash
from parallel_magics.transfer.recipes import Recipe, with_state

_CHANGING = (
    *("add", "clear", "discard", "pop", "remove", "__iand__", "__ior__", "__isub__", "__ixor__"),
    *(name for name in dir(set) if name.endswith("update")),
)


def _in_order(base: Any) -> type:
    """Make a subclass of `set` or `frozenset` that iterates in a given order until it is changed.

    Its `__iter__` is a slot, so that iterating runs no Python code.
    """

    def shown(members: Any) -> str:
        text = f"{{{', '.join(map(repr, members))}}}"
        return repr(base()) if not members else text if base is set else f"frozenset({text})"

    def copied(members: Any) -> Any:
        _set_order(copy := type(members)(order := list(members)), order)
        return copy

    def changing(method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method that changes the set, so that it first goes back to the set's natural order."""

        def changed(members: Any, *arguments: Any) -> Any:
            members.__iter__ = base.__iter__.__get__(members)
            return method(members, *arguments)

        return changed

    def start(members: Any, *arguments: Any) -> None:
        """Initialize a set, which iterates in its natural order until `_set_order` is called."""
        members.__iter__ = base.__iter__.__get__(members)
        if base is set:
            set.__init__(members, *arguments)

    body = {"__slots__": ("__iter__",), "__init__": start, "__repr__": shown, "copy": copied, "__copy__": copied}
    body["__reduce_ex__"] = lambda members, _: (
        with_state(set, (), set.update, tuple(members)) if base is set else (base, (tuple(members),))
    )
    return type(
        base.__name__, (base,), body | {name: changing(getattr(set, name)) for name in _CHANGING if base is set}
    )


SetInOrder, FrozenSetInOrder = _in_order(set), _in_order(frozenset)


def _set_order(members: Any, order: list[Any] | tuple[Any, ...]) -> None:
    """Make a `SetInOrder` or `FrozenSetInOrder` iterate in this order."""
    members.__iter__ = order.__iter__


def _empty() -> Any:
    return SetInOrder()


def _fill(members: Any, order: tuple[Any, ...]) -> None:
    set.update(members, order)
    _set_order(members, order)


def _frozen(order: tuple[Any, ...]) -> Any:
    _set_order(members := FrozenSetInOrder(order), order)
    return members


class Ordered:
    """A wrapper that pickles a set with its order. It is needed because the pickler calls no reducer for a set."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __reduce__(self) -> Recipe:
        order = tuple(self.original)
        return with_state(_empty, (), _fill, order) if type(self.original) is set else (_frozen, (order,))


def keeps_its_order(members: Any) -> bool:
    """Return whether to leave a set to plain `pickle`: its copy keeps the order, or it is a frozenset of objects.

    Such a frozenset may indirectly contain itself, and `Ordered` could not rebuild that cycle.
    """
    if len(members) < 2 or (type(members) is frozenset and not all_flat(members)):
        return True
    order = list(members)
    return has_fixed_hash(order[0]) and has_fixed_hash(order[-1]) and list(set(order)) == order
