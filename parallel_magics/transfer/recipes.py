"""Building blocks for reducers: their return type, their error, and calls that run during unpickling."""

from collections.abc import Callable
from typing import Any

Recipe = tuple[Any, ...]  # as returned by `__reduce__`


class Refused(Exception):
    """Raised by a reducer that will not send an object. The message describes it: "a file open for writing"."""

    def __init__(self, what: str, cure: str | None = None, for_kernel: bool = False) -> None:
        """`cure` is advice for the user. With `for_kernel`, a map should run in the kernel rather than fail."""
        super().__init__(what)
        self.cure, self.for_kernel = cure, for_kernel


class Deferred:
    """A placeholder in a pickle, whose recipe is worked out only when the pickler reaches it."""

    __slots__ = ("recipe",)

    def __init__(self, recipe: Callable[[], Recipe]) -> None:
        self.recipe = recipe


def call(function: Callable[..., Any], *arguments: object) -> Deferred:
    """Return an object that unpickles to the result of `function(*arguments)`."""
    return Deferred(lambda: (function, arguments))


def with_state(make: Callable[..., Any], arguments: object, fill: Callable[..., Any], state: object) -> Recipe:
    """Return a recipe that makes an object and then calls `fill(object, state)`, so the state may refer to it."""
    return make, arguments, state, None, None, fill


def same(value: Any) -> Any:
    """Return the argument. A recipe uses this to unpickle as another object."""
    return value
