"""pydantic's models."""

import operator
from typing import Any

from parallel_magics.transfer.recipes import Recipe


def without_surroundings(attributes: dict[str, Any]) -> dict[str, Any]:
    """A model holds all the variables of the function that made it, or of the cell in IPython 7.

    They only serve to look up types that are named in strings, so a model that is complete can do without.
    """
    is_complete = attributes.get("__pydantic_complete__") is True
    return attributes | {"__pydantic_parent_namespace__": None} if is_complete else attributes


def reduce_parametrised(cls: type) -> Recipe | None:
    """A class such as `Answer[Rating]` has no name by which pickle could find it."""
    generic = vars(cls).get("__pydantic_generic_metadata__") or {}
    return (operator.getitem, (generic["origin"], generic["args"])) if generic.get("origin") else None
