"""Makes syntax from a template of text."""

import ast
from typing import Any


class _Filler(ast.NodeTransformer):
    """Puts syntax in place of the names in capitals of a template."""

    def __init__(self, parts: dict[str, Any]) -> None:
        self._parts = parts

    def visit_Expr(self, node: ast.Expr) -> Any:
        part = self._parts.get(getattr(node.value, "id", ""))
        return part if isinstance(part, list) else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return self._parts.get(node.id, node)


def fill(template: str, at: Any, **parts: Any) -> list[ast.stmt]:
    """Statements from a template, placed at the line of `at`. A name in capitals stands for one of `parts`."""
    tree = ast.parse(template)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = at.lineno  # type: ignore[attr-defined]
            node.col_offset = node.end_col_offset = 0  # type: ignore[attr-defined]
    return list(_Filler(parts).visit(tree).body)


def expression(template: str, at: Any, **parts: Any) -> Any:
    """The same for one expression."""
    [statement] = fill(f"({template},)", at, **parts)
    return statement.value.elts[0]  # type: ignore[attr-defined]
