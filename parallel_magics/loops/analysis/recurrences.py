"""Recognises a loop such as `for t in range(1, n): x[t] = f(x[t - 1])`, whose iterations could only take turns."""

import ast
import builtins

from parallel_magics.loops.analysis.slots import Access, Slots
from parallel_magics.loops.analysis.usage import callee, jumps, target_names, usage, walk_scope

_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.Lambda)


def read_of_previous(loop: ast.For, slots: Slots) -> ast.expr | None:
    """Return an element that every iteration reads and that the one before it has written, if there is one."""
    step = _step_of(loop.iter) if slots.reads and isinstance(loop.target, ast.Name) else None
    if step is None or any(jumps(loop.body)):
        return None
    simple = [each for each in loop.body if not hasattr(each, "body")]
    always, name = set(walk_scope(*simple, skipped=_CONDITIONAL)), ast.unparse(loop.target)
    written = {_element(each, name, -step) for each in slots.writes if each.node in always} - {None}
    return next((each.node for each in slots.reads if each.node in always and _element(each, name, 0) in written), None)


def read_of_last(loop: ast.For) -> ast.expr | None:
    """Return the `chain[-1]` of a loop that only extends a chain, as in `chain.append(step(chain[-1]))`, or None.

    That is so if each function that it calls by name gets that element, and no call gets the loop's own variable. This
    needs no plan, which for a long body takes a tenth of a second.
    """
    made = [each for each in walk_scope(*loop.body, skipped=(ast.Lambda,)) if isinstance(each, ast.Call)]
    named = [each for each in made if isinstance(each.func, ast.Name) and not hasattr(builtins, each.func.id)]
    if not named or not usage(*made).reads.isdisjoint(target_names(loop.target)):
        return None
    for statement in loop.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))) if name not in usage(*loop.body).binds:
                reads = [_last_element(call, name) for call in named]
                if all(reads):
                    return reads[0]
    return None


def _last_element(node: ast.AST, name: str) -> ast.expr | None:
    """Return the expression `name[-1]` from this code, if it has one."""
    elements = (each for each in ast.walk(node) if isinstance(each, ast.Subscript))
    return next((each for each in elements if ast.unparse(each) == f"{name}[-1]"), None)


def _step_of(iterable: ast.expr) -> int | None:
    """Return the step of a `range`, if the iterable is one and its step is written as a number."""
    if not (isinstance(iterable, ast.Call) and callee(iterable) == "range"):
        return None
    return {"": 1, "1": 1, "-1": -1}.get("".join(map(ast.unparse, iterable.args[2:])))


def _element(access: Access, name: str, shift: int) -> tuple[object, ...] | None:
    """Describe the element that the access has once `name` has grown by `shift`, or return None if that is unknown."""
    parts: list[object] = []
    for part in access.key.elts if isinstance(access.key, ast.Tuple) else [access.key]:
        match part:
            case ast.Name(found) if found == name:
                parts.append(shift)
            case ast.BinOp(ast.Name(found), ast.Add() | ast.Sub() as sign, ast.Constant(int(by))) if found == name:
                parts.append(shift + (by if isinstance(sign, ast.Add) else -by))
            case _ if name not in {getattr(each, "id", None) for each in walk_scope(part)}:
                parts.append(ast.dump(part))
            case _:
                return None
    return access.container, access.family, *parts
