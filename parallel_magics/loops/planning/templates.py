"""Makes syntax from a template of text."""

import ast
import functools
from typing import Any

from parallel_magics.loops.analysis.usage import child_fields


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
        (fields := vars(copy)).update(vars(node), **place if node._attributes else {})
        for name in child_fields(node.__class__):
            if type(value := fields.get(name)) is list:
                fields[name] = made_all(value)
            elif isinstance(value, ast.AST) and (value._attributes or value._fields):
                fields[name] = made(value)
        return fields["value"] if type(node) is ast.Expr and type(fields["value"]) is list else copy

    def made_all(nodes: list[Any]) -> list[Any]:
        """Return `made` of each node, with the statements of a part spliced in."""
        found = []
        for node in nodes:
            each = made(node) if isinstance(node, ast.AST) and (node._attributes or node._fields) else node
            found += each if type(each) is list else [each]
        return found

    return made_all(_parse(template))


def expression(template: str, at: Any, **parts: Any) -> Any:
    """Return one expression from a template, as `fill` does for statements."""
    [statement] = fill(template, at, **parts)
    return statement.value  # type: ignore[attr-defined]
