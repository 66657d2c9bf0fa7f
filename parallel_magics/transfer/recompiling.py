"""Compiles one of the user's functions again from its source, with another body."""

import ast
import dis
import functools
import linecache
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

from parallel_magics.transfer.names import nested_code
from parallel_magics.transfer.origin import Original

_COMPILERS = ("jit", "vectorize", "compile", "stencil", "kernel", "tf.function", "cfunc")
_FUTURES = 0x1000000  # the flag of `from __future__ import annotations`


class FunctionSource(NamedTuple):
    """A function's syntax tree, with the code object that it is known to compile to."""

    code: CodeType
    statement: ast.stmt  # the top-level statement that contains the function
    node: Any

    @property
    def body(self) -> list[ast.stmt]:
        """The function's statements, which callers must not change. A lambda has one expression statement."""
        body = self.node.body
        return body if isinstance(body, list) else [ast.copy_location(ast.Expr(body), body)]

    def compiled_with(self, body: list[Any]) -> CodeType | None:
        """Compile the function with another body. Return None if its code cannot be identified in the result."""
        node, usual = self.node, self.node.body
        node.body = body if isinstance(usual, list) else body[0].value
        try:
            return _compiled(self.statement, _first_line(node), self.code)
        finally:
            node.body = usual


def with_constants(code: CodeType, objects: Mapping[str, object], original: CodeType | None = None) -> CodeType:
    """Return the code with each string constant that is a key of `objects` replaced by its value.

    Syntax cannot hold an object such as a loop's hook, so it is compiled with a string in that object's place.
    If `original` is given, it is stored in the result, where `code_of` finds it.
    """
    constants = [objects.get(each, each) if type(each) is str else each for each in code.co_consts]
    constants = [with_constants(each, objects) if type(each) is CodeType else each for each in constants]
    if original is None:
        return code.replace(co_consts=tuple(constants))
    return code.replace(co_consts=(*constants, Original(original)), co_qualname=original.co_qualname)


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _first_line(node: Any) -> int:
    """Return the line on which a statement starts, counting its decorators, as `co_firstlineno` does."""
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _compiled(statement: ast.stmt, line: int, code: CodeType) -> CodeType | None:
    """Compile a statement, and return the function in it that corresponds to `code`, or None unless just one does."""
    module = ast.fix_missing_locations(ast.Module([statement], []))
    whole = compile(module, code.co_filename, "exec", code.co_flags & _FUTURES, dont_inherit=True)
    found = [each for each in nested_code(whole) if each.co_firstlineno == line and _key(each) == _key(code)]
    return found[0] if len(found) == 1 else None


def _key(code: CodeType) -> object:
    """Return what tells a function's code from that of others that start on the same line."""
    return code.co_name, code.co_freevars, code.co_argcount, code.co_kwonlyargcount


def content_of(code: CodeType) -> object:
    """Return a comparable summary of the code, without details that depend on what was compiled with it.

    Comparing two of these tells whether a function's source has been edited since it was compiled.
    """
    loose = ("LOAD_METHOD", "LOAD_ATTR", "PUSH_NULL", "EXTENDED_ARG")
    steps = [each for each in dis.get_instructions(code) if each.opname not in loose and "JUMP" not in each.opname]
    constants = [content_of(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return (
        code.co_names,
        code.co_varnames,
        constants,
        [(each.opname, each.opname == "BINARY_OP" and each.arg) for each in steps],
    )


@functools.lru_cache(maxsize=512)
def source_of(code: CodeType, filename: str) -> FunctionSource | None:
    """Return the source of a function's code.

    Return None if the source is unavailable, no longer matches the code, or is meant for a compiler such as numba.
    """
    linecache.checkcache(filename)
    try:
        tree = _parsed("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None
    here = [each for each in tree.body if _first_line(each) <= code.co_firstlineno <= (each.end_lineno or 0)]
    found = [each for each in _definitions(here, code) if _first_line(each.node) == code.co_firstlineno][:1]
    if not found and code.co_name != "<lambda>":  # `%autoreload` compiles a function by itself, from line 1
        found = _definitions(tree.body, code)
    return next(filter(_matches_code, found), None)


def _definitions(statements: list[ast.stmt], code: CodeType) -> list[FunctionSource]:
    """Return every function or lambda inside these statements that has the code's name."""
    kinds = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
    functions = (
        FunctionSource(code, top, node) for top in statements for node in ast.walk(top) if isinstance(node, kinds)
    )
    return [each for each in functions if getattr(each.node, "name", "<lambda>") == code.co_name]


def _matches_code(source: FunctionSource) -> bool:
    """Return whether the source still compiles to the code, and has no decorator of a compiler such as numba."""
    decorators = " ".join(map(ast.unparse, getattr(source.node, "decorator_list", ())))
    try:
        as_written = source.compiled_with(source.body)
    except SyntaxError:  # the statement uses a cell's top-level `await`
        return False
    is_same = as_written is not None and content_of(as_written) == content_of(source.code)
    return is_same and not any(word in decorators for word in _COMPILERS)
