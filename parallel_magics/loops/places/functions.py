"""Compiles a function again from its source, with hooks around its repeated work."""

import ast
import dis
import functools
import linecache
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from parallel_magics.loops.planning.forms import Form, with_hooks
from parallel_magics.transfer.names import nested_code
from parallel_magics.transfer.origin import Original

_MARK = "\0place "  # with its number, it is the constant that stands for a place
_COMPILERS = ("jit", "vectorize", "compile", "stencil", "kernel", "tf.function", "cfunc")
_FUTURES = 0x1000000  # the flag of `from __future__ import annotations`


class Rewritten(NamedTuple):
    """A function's code, with marks for its places."""

    code: CodeType
    forms: list[Form]
    syntax: ast.AST

    def with_places(self, places: Sequence[object], original: CodeType) -> CodeType:
        marks = {f"{_MARK}{number}": place for number, place in enumerate(places)}
        constants = [marks.get(each, each) if type(each) is str else each for each in self.code.co_consts]
        return self.code.replace(co_consts=(*constants, Original(original)), co_qualname=original.co_qualname)


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def _compiled(statement: ast.stmt, line: int, code: CodeType) -> CodeType | None:
    module = ast.fix_missing_locations(ast.Module([statement], []))
    whole = compile(module, code.co_filename, "exec", code.co_flags & _FUTURES, dont_inherit=True)
    found = [each for each in nested_code(whole) if each.co_firstlineno == line and _key(each) == _key(code)]
    return found[0] if len(found) == 1 else None


def _key(code: CodeType) -> object:
    return code.co_name, code.co_freevars, code.co_argcount, code.co_kwonlyargcount


def _content(code: CodeType) -> object:
    """Its instructions, as far as they do not depend on what else was compiled with it."""
    loose = ("LOAD_METHOD", "LOAD_ATTR", "PUSH_NULL", "EXTENDED_ARG")
    steps = [each for each in dis.get_instructions(code) if each.opname not in loose and "JUMP" not in each.opname]
    constants = [_content(each) if isinstance(each, CodeType) else repr(each) for each in code.co_consts]
    return (
        code.co_names,
        code.co_varnames,
        constants,
        [(each.opname, each.opname == "BINARY_OP" and each.arg) for each in steps],
    )


@functools.lru_cache(maxsize=512)
def rewritten(code: CodeType, filename: str) -> Rewritten | None:
    """None if the source cannot be had, is no longer that of the code, or is another compiler's to read."""
    linecache.checkcache(filename)
    try:
        tree = _parsed("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None
    here = [each for each in tree.body if _first_line(each) <= code.co_firstlineno <= (each.end_lineno or 0)]
    found = [pair for pair in _definitions(here, code.co_name) if _first_line(pair[1]) == code.co_firstlineno][:1]
    if not found and code.co_name != "<lambda>":  # `%autoreload` compiles a function by itself, from line 1
        found = _definitions(tree.body, code.co_name)
    made = (_rewrite(node, functools.partial(_compiled, top, _first_line(node), code), code) for top, node in found)
    return next(filter(None, made), None)


def _definitions(statements: list[ast.stmt], name: str) -> list[tuple[ast.stmt, Any]]:
    """The functions of that name, each after the statement that holds it."""
    nodes = ((top, node) for top in statements for node in ast.walk(top))
    functions = ((top, node) for top, node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))
    return [(top, node) for top, node in functions if getattr(node, "name", "<lambda>") == name]


def _rewrite(node: Any, compiled: Callable[[], CodeType | None], code: CodeType) -> Rewritten | None:
    decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
    try:
        as_written = compiled()
    except SyntaxError:  # the statement awaits, at the top of a cell
        return None
    if not as_written or _content(as_written) != _content(code) or any(word in decorators for word in _COMPILERS):
        return None
    forms: list[Form] = []

    def hook(form: Form) -> ast.expr:
        forms.append(form)
        return ast.Constant(f"{_MARK}{len(forms) - 1}")

    body = node.body
    if isinstance(node, ast.Lambda):
        node.body = with_hooks([ast.copy_location(ast.Expr(body), body)], hook)[0].value  # type: ignore[attr-defined]
    else:
        node.body = with_hooks(body, hook)
    try:
        made = compiled()
    finally:
        node.body = body
    return made and Rewritten(made, forms, node if isinstance(body, list) else ast.Module([], []))
