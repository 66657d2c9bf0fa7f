"""Builds the part of a cell that remains to be run when one of its loops is resumed."""

import ast
import io
from collections.abc import Iterator
from typing import Any

from parallel_magics.errors import ParallelError
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import altered, copied
from parallel_magics.loops.analysis.usage import DEFINITIONS, callee, placed


def blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """Yield the blocks of a statement in which a loop still counts as outermost."""
    if isinstance(statement, ast.For | ast.AsyncFor):
        yield statement.orelse
    elif not isinstance(statement, (ast.While, *DEFINITIONS)):
        for holder in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from (getattr(holder, name, []) for name in ("body", "orelse", "finalbody"))


def remainder(
    block: list[ast.stmt], call: ast.Call, instead: ast.Call, namespace: dict[str, Any], whole: bool
) -> list[ast.stmt]:
    """Return the statements that a resume must run, or an empty list if the block does not hold the loop's `call`.

    The first is the statement that holds `call`, with `instead` in its place. With `whole`, all later ones follow.
    """
    for position, statement in enumerate(block):
        rest: list[ast.stmt] = []
        for field in ("test", "value"):
            if getattr(statement, field, None) is call:
                rest = [altered(statement, **{field: instead})]
        if rest and not whole:  # the rest of the cell is not run again, so only an assignment remains to be made
            rest = [altered(rest[0], body=[ast.Pass()])] if isinstance(statement, ast.If) else rest
        for inner in () if rest else blocks(statement):
            if found := remainder(inner, call, instead, namespace, whole):
                rest = _within(statement, inner, found, namespace, whole)
        if rest:
            return [*rest, *block[position + 1 :]] if whole else rest
    return []


def _within(
    statement: ast.stmt, block: list[ast.stmt], rest: list[ast.stmt], namespace: dict[str, Any], whole: bool
) -> list[ast.stmt]:
    """Wrap `rest`, the remainder of one of the statement's blocks, in the `with` or `try` that it still needs."""
    if isinstance(statement, ast.With | ast.AsyncWith):
        items = [item for each in statement.items for item in _entered_again(each, namespace)]
        return [altered(statement, items=items, body=rest)] if items else rest
    if isinstance(statement, ast.Try | ast.TryStar) and whole:
        if block is statement.body:
            return [altered(statement, body=rest)]
        if statement.finalbody and block is not statement.finalbody:
            return [ast.copy_location(ast.Try(rest, [], [], statement.finalbody), statement)]
    return rest


def _entered_again(item: ast.withitem, namespace: dict[str, Any]) -> list[ast.withitem]:
    """Return what replaces a `with` item when the loop inside it is resumed, or raise `ParallelError`.

    The exception has already ended the `with`. Evaluating the item again might empty a file, or hide a rollback.
    """
    expression, name = item.context_expr, getattr(item.optional_vars, "id", "")
    if isinstance(expression, ast.Call) and Effect.REPEATABLE in calls.of_name(callee(expression)):
        return [item]
    file = namespace.get(name)
    if type(file) in (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter) and hasattr(file, "mode"):
        if set(file.mode) <= set("rbt"):  # type: ignore[union-attr]
            return []  # it stays closed, and any further use of it says so
        if "+" not in file.mode:  # type: ignore[union-attr]
            parts = [ast.Name(name, ast.Load())]
            source = f"__import__({__name__!r}, fromlist=['_']).appending"
            call = ast.Call(ast.parse(source, mode="eval").body, [*parts, _newline(expression)], [])
            return [ast.withitem(placed(call, expression))]
    raise ParallelError(
        f"The loop ran under `with {ast.unparse(expression)}` on line {expression.lineno}, which has ended and cannot "
        "safely be entered again. If the rest can do without it, take it out of the cell and add --resume."
    )


def _newline(call: ast.expr) -> ast.expr:
    """Return the `newline` keyword argument of an `open` call, or the syntax for None."""
    given = [keyword.value for keyword in getattr(call, "keywords", ()) if keyword.arg == "newline"]
    return copied(given[0]) if given else ast.Constant(None)


def appending(file: Any, newline: str | None) -> Any:
    """Open a closed file again, at its end. It stays the same object, since a csv writer or the like holds it."""
    if file.closed:
        raw = io.FileIO(file.name, "a")
        if isinstance(file, io.TextIOWrapper):
            type(file).__init__(file, io.BufferedWriter(raw), file.encoding, file.errors, newline)
        else:
            type(file).__init__(file, raw)
    return file
