"""Supports `from __future__ import annotations`, which holds for all later cells. Other futures are ignored."""

import __future__

import ast
from typing import Any

_FLAG = __future__.annotations.compiler_flag


def follow(tree: ast.Module, compiler: Any) -> None:
    """Rewrite the cell so that its statements, compiled separately, behave as under IPython's future flags."""
    for position, statement in enumerate(tree.body):
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            compiler(ast.Module([statement], []), "<future>", "exec")  # the compiler remembers the flag
            tree.body[position] = ast.copy_location(ast.Pass(), statement)
    for node in ast.walk(tree) if compiler.flags & _FLAG else ():
        for field in ("annotation", "returns"):
            if annotation := getattr(node, field, None):
                setattr(node, field, ast.copy_location(ast.Constant(ast.unparse(annotation)), annotation))
