"""Pickles exceptions with their arguments, causes and tracebacks, whatever their `__init__` takes."""

from typing import Any

from parallel_magics.transfer.attributes import slots_of
from parallel_magics.transfer.recipes import Recipe, with_state
from parallel_magics.transfer.reducers import tracebacks

_BUILTIN_FIELDS = {NameError: ("name",), AttributeError: ("name",)}


def reduce_exception(error: BaseException) -> Recipe:
    cls = type(error)
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    links = error.__cause__, error.__context__, error.__suppress_context__, tracebacks.describe(error.__traceback__)
    if cls.__reduce__ is not base.__reduce__:  # use the class's own reducer, which may leave out the notes
        notes = {"__notes__": error.__notes__} if hasattr(error, "__notes__") else {}
        return with_state(_make_own, (error.__reduce__()[:3],), _fill, (notes, *links))
    recipe: Any = base.__reduce__(error)
    _, arguments, *state = recipe
    attributes = {name: getattr(error, name) for name in _BUILTIN_FIELDS.get(base, ())}
    for name in slots_of(cls):
        if hasattr(error, name):
            attributes[name] = getattr(error, name)
    attributes.update(state[0] if state and state[0] else {})
    return with_state(_make, (cls, base, arguments), _fill, (attributes, *links))


def _make(cls: type[BaseException], base: Any, arguments: tuple[Any, ...]) -> BaseException:
    """Create an exception by its built-in base class, skipping an `__init__` that may take other arguments."""
    error: BaseException = base.__new__(cls, *arguments)
    base.__init__(error, *arguments)
    return error


def _make_own(recipe: Recipe) -> Any:
    """Create an exception from the recipe of its class's own `__reduce__`."""
    error = recipe[0](*recipe[1])
    if len(recipe) > 2 and recipe[2] is not None:
        error.__setstate__(recipe[2])
    return error


def _fill(error: BaseException, state: tuple[Any, ...]) -> None:
    """Give a rebuilt exception its attributes, cause, context and traceback."""
    attributes, cause, context, suppress, stack = state
    links = {"__cause__": cause, "__context__": context, "__suppress_context__": suppress}
    for name, value in (attributes | links).items():
        BaseException.__setattr__(error, name, value)  # the class may be frozen
    error.with_traceback(tracebacks.rebuild(stack))
