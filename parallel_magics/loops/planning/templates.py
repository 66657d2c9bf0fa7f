"""Makes syntax from a template of text."""

import ast
import functools
from typing import Any


@functools.lru_cache(maxsize=256)
def _parse(template: str) -> list[ast.stmt]:
    return ast.parse(template).body


def fill(template: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Return statements from a template, placed at the line of `at`. A name in capitals stands for one of `parts`.

    A part is a node, a list of statements, the name of a variable, or an integer.
    """
    place: dict[str, Any] = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}

    def made(node: Any) -> Any:
        """Return a new copy of a part of the template, with `parts` filled in."""
        if type(node) is ast.Name and node.id in parts:
            if type(part := parts[node.id]) is str:
                return ast.Name(part, node.ctx, **place)
            return ast.Constant(part, **place) if type(part) is int else part
        copy: Any = ast.AST.__new__(type(node))
        fields = vars(copy)
        for name, value in vars(node).items():
            if type(value) is list:
                value = made_all(value)
            elif isinstance(value, ast.AST) and value._fields + value._attributes:
                value = made(value)
            fields[name] = place.get(name, value)
        return fields["value"] if type(node) is ast.Expr and type(fields["value"]) is list else copy

    def made_all(nodes: list[Any]) -> list[Any]:
        """Return `made` of each node, with the statements of a part spliced in."""
        found = []
        for node in nodes:
            each = made(node) if isinstance(node, ast.AST) and node._fields + node._attributes else node
            found += each if type(each) is list else [each]
        return found

    return made_all(_parse(template))


def expression(template: str, at: Any, **parts: Any) -> Any:
    """Return one expression from a template, as `fill` does for statements."""
    [statement] = fill(f"({template},)", at, **parts)
    return statement.value.elts[0]  # type: ignore[attr-defined]
