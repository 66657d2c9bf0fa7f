"""Copies syntax."""

import ast
from typing import Any, TypeVar

T = TypeVar("T")


def copied(syntax: T, copies: dict[int, Any] | None = None) -> T:
    """A copy of a node or a list of them. `copies` gets each node's copy, by the original's id.

    `deepcopy` will not do. The parser shares one `Load` among all trees, and IPython's tracebacks give it a parent,
    which leads to the whole syntax of some other file.
    """
    made: Any = syntax
    if isinstance(syntax, list):
        made = [copied(each, copies) for each in syntax]
    elif isinstance(syntax, ast.AST) and (syntax._fields or syntax._attributes):
        made = type(syntax).__new__(type(syntax))
        vars(made).update(vars(syntax), **{name: copied(value, copies) for name, value in ast.iter_fields(syntax)})
        if copies is not None:
            copies[id(syntax)] = made
    return made  # type: ignore[no-any-return]
