"""Helps to pickle pydantic's model classes."""

import operator
from typing import Any

from parallel_magics.transfer.recipes import Recipe


def without_surroundings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return a model class's attributes, without the captured namespace if the model is complete.

    A model holds all the variables of the function that defined it, or of the cell in IPython 7. They only serve to
    look up types that are named in strings, which a complete model has already done.
    """
    is_complete = attributes.get("__pydantic_complete__") is True
    return attributes | {"__pydantic_parent_namespace__": None} if is_complete else attributes


def reduce_parametrised(cls: type) -> Recipe | None:
    """Send a class such as `Answer[Rating]` as its generic class and arguments, since pickle cannot find it by name."""
    generic = vars(cls).get("__pydantic_generic_metadata__") or {}
    return (operator.getitem, (generic["origin"], generic["args"])) if generic.get("origin") else None
