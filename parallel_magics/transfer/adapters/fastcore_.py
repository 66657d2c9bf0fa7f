"""fastcore's `TypeDispatch`, which up to fastai 2.7 holds the `encodes` and `decodes` of a `Transform`."""

import sys
from typing import Any

from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.recipes import Recipe, with_state

_MODULE = "fastcore.dispatch"


def dispatch_types() -> tuple[Any, ...]:
    """Return `TypeDispatch` if it has been imported, so that its instances can be recognized without importing it."""
    return loaded(_MODULE, "TypeDispatch")


def implementations(dispatch: Any) -> list[Any]:
    """Return the functions registered with a dispatcher and with its bases.

    The bases count because a subclass refers to its base's own dispatcher, which a patch replaces in a worker. If one
    of them is the notebook's, the dispatcher counts as patched and must be sent to workers.
    """
    own = [function for table in dispatch.funcs.d.values() for function in table.d.values()]
    return own + [each for base in dispatch.bases if type(base) is type(dispatch) for each in implementations(base)]


def reduce_dispatch(dispatch: Any) -> Recipe:
    """Send a dispatcher without its caches, and without the transform that last used it."""
    tables = tuple((first, tuple(table.d.items())) for first, table in dispatch.funcs.d.items())
    return with_state(type(dispatch), (), _fill, (tables, tuple(dispatch.bases)))


def _fill(dispatch: Any, state: tuple[Any, Any]) -> None:
    """Give a new dispatcher the function tables and bases that `reduce_dispatch` sent."""
    tables, dispatch.bases = state
    for first, pairs in tables:
        dispatch.funcs.d[first] = table = sys.modules[_MODULE]._TypeDict()
        table.d.update(pairs)
