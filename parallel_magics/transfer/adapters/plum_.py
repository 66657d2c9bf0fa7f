"""plum's dispatching functions, which hold the `encodes` and `decodes` of a fastai `Transform`."""

from typing import Any

from parallel_magics.transfer.recipes import Recipe, with_state


def implementations(function: Any) -> list[Any]:
    """Return the registered methods, without resolving the pending ones.

    If the notebook has defined one of them, it has patched the library, and workers need that patch too.
    """
    return [entry[0] for entry in (*function._resolved, *function._pending)]


def reduce_function(function: Any) -> Recipe:
    """Send a plum function as its registered methods, since once called it holds caches that cannot be pickled."""
    entries = tuple(
        (method, signature and signature.types, signature and signature.varargs, precedence)
        for method, signature, precedence in (*function._resolved, *function._pending)
    )
    return with_state(type(function), (function._f, function._owner_name), _register, entries)


def _register(function: Any, entries: tuple[tuple[Any, ...], ...]) -> None:
    """Register in the receiver the methods that `reduce_function` has sent."""
    from plum import Signature

    for method, types, varargs, precedence in entries:
        if types is None:
            function.register(method, precedence=precedence)
        else:
            function.register(method, Signature(*types, varargs=varargs), None)
