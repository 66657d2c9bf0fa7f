"""What reducers share: their result, their refusal, and calls that run while a parcel is opened."""

from collections.abc import Callable
from typing import Any

Recipe = tuple[Any, ...]  # as returned by `__reduce__`


class Refused(Exception):
    """A reducer will not send this object. The message says what it is: "a file open for writing"."""

    def __init__(self, what: str, cure: str | None = None, for_kernel: bool = False) -> None:
        """With `for_kernel`, the user has made no mistake, and a map had better run in the kernel than fail."""
        super().__init__(what)
        self.cure, self.for_kernel = cure, for_kernel


class Deferred:
    """Stands in a pickle for a recipe that is worked out only when the pickler reaches it."""

    __slots__ = ("recipe",)

    def __init__(self, recipe: Callable[[], Recipe]) -> None:
        self.recipe = recipe


def call(function: Callable[..., Any], *arguments: object) -> Deferred:
    """Unpickles to `function(*arguments)`."""
    return Deferred(lambda: (function, arguments))


def with_state(make: Callable[..., Any], arguments: object, fill: Callable[..., Any], state: object) -> Recipe:
    """Make an empty object and then `fill(object, state)`, so that the state may refer to the object."""
    return make, arguments, state, None, None, fill


def same(value: Any) -> Any:
    return value


def ignore(*_: object) -> None:
    pass
