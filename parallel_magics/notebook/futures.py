"""`from __future__ import annotations` holds for every later cell. No other future changes anything in Python 3."""

import __future__

import ast
from typing import Any

_FLAG = __future__.annotations.compiler_flag


def follow(tree: ast.Module, compiler: Any) -> None:
    """Rewrite the cell so that each of its pieces, compiled alone, does what IPython's compiler would have made."""
    for position, statement in enumerate(tree.body):
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            compiler(ast.Module([statement], []), "<future>", "exec")  # it remembers
            tree.body[position] = ast.copy_location(ast.Pass(), statement)
    for node in ast.walk(tree) if compiler.flags & _FLAG else ():
        for field in ("annotation", "returns"):
            if annotation := getattr(node, field, None):
                setattr(node, field, ast.copy_location(ast.Constant(ast.unparse(annotation)), annotation))
