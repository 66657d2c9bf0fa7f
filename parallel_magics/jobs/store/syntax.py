"""Converts code to text that does not depend on comments, spacing, line numbers or the cell that it is in."""

import ast
import functools
import os
from collections import defaultdict
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from parallel_magics.transfer.adapters import cpython, ipython_
from parallel_magics.transfer.names import nested_code

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IGNORED = ("ctx", "kind", "type_comment")


def dump(root: Any) -> str:
    """Return a syntax tree as text. Empty fields are left out, so that those a later Python adds change nothing.

    The store digests this text, to tell whether code has changed since its results were saved.
    """
    words, stack = [], [root]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Constant):
            words.append(hex(node.value) if type(node.value) is int else ascii(node.value))
        elif isinstance(node, ast.AST):
            fields = [(n, v) for n, v in ast.iter_fields(node) if n not in _IGNORED and v is not None and v != []]
            words.append(f"{type(node).__name__}({','.join(name for name, _ in fields)})")
            stack += reversed([value for _, value in fields])
        elif isinstance(node, list):
            words.append(f"[{len(node)}]")
            stack += reversed(node)
        else:
            words.append(ascii(node))
    return " ".join(words)


class _Source(NamedTuple):
    """The parsed source of a cell or a file."""

    tree: ast.Module
    definitions: dict[tuple[str, int], list[Any]]  # by name and first line
    compiled: frozenset[CodeType] | None  # a file's current code, to detect edits since it was imported


@functools.lru_cache(maxsize=64)
def _parsed(text: str | bytes, filename: str) -> _Source:
    """Parse source, and index its functions. A file's source comes as bytes, and is compiled as well."""
    with cpython.ignoring_warnings():
        tree = ast.parse(text, filename)
        code = compile(tree, filename, "exec", dont_inherit=True) if isinstance(text, bytes) else None
    definitions = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            definitions[getattr(node, "name", "<lambda>"), first].append(node)
    return _Source(tree, definitions, code and frozenset(nested_code(code)))


def _source(filename: str) -> _Source | None:
    """Return the parsed source of a cell or a file, or None if it cannot be read or parsed."""
    try:
        if (source := ipython_.cell_source(filename)) is not None:
            return _parsed(source, filename)
        return _parsed(Path(filename).read_bytes(), filename) if os.path.isfile(filename) else None
    except (OSError, SyntaxError, ValueError):
        return None


def _holds(node: Any, code: CodeType) -> bool:
    """Return whether this lambda's body spans all of the code, which tells apart the lambdas on one line."""
    body = node.body
    spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (c, d) != (0, 0)]
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def _bytecode(value: Any) -> Any:
    """Return a code object's bytecode, names and constants, without its line numbers or file name."""
    if isinstance(value, CodeType):
        shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_exceptiontable, shape, names, _bytecode(value.co_consts)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return tuple(map(_bytecode, value)) if isinstance(value, tuple) else value


def text_of(code: CodeType) -> str:
    """Return a function's syntax as text. Without a source, use its bytecode, which even spacing may change.

    This text stands for the function in a store's version, so that editing a comment does not lose saved results.
    """
    source = _source(code.co_filename)
    if source and source.compiled is not None and code not in source.compiled:  # edited; workers may run either version
        return f"{_bytecode(code)!a} {dump(source.tree)}"
    found = source.definitions.get((code.co_name, code.co_firstlineno), []) if source else []
    if len(found) > 1 and code.co_name == "<lambda>":
        found = [node for node in found if _holds(node, code)][-1:]  # the innermost
    return dump(found[0]) if len(found) == 1 else ascii(_bytecode(code))
