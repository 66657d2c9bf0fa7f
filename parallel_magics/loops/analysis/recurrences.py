"""Recognises a loop such as `for t in range(1, n): x[t] = f(x[t - 1])`, whose iterations could only take turns."""

import ast

from parallel_magics.loops.analysis.slots import Access, Slots
from parallel_magics.loops.analysis.usage import callee, jumps, walk_scope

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
