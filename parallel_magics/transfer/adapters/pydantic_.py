"""pydantic's models."""

from typing import Any


def without_surroundings(attributes: dict[str, Any]) -> dict[str, Any]:
    """A model holds all the variables of the function that made it, or of the cell in IPython 7.

    They only serve to look up types that are named in strings, so a model that is complete can do without.
    """
    is_complete = attributes.get("__pydantic_complete__") is True
    return attributes | {"__pydantic_parent_namespace__": None} if is_complete else attributes
