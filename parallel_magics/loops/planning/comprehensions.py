"""Rewrites a comprehension as a `for` loop.

Each iteration runs the comprehension itself over one item, so its variables stay local to it.
"""

import ast
import copy
from collections.abc import Callable
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.usage import callee, placed, target_names, usage, walk
from parallel_magics.loops.planning.templates import fill

RESULT = "_pm_result"  # the variable for the list, set or dict that the loop builds

_FORMS: dict[type, tuple[str, Callable[[], Any]]] = {
    ast.ListComp: (f"for _pm_value in 0: {RESULT}.append(_pm_value)", list),
    ast.SetComp: (f"for _pm_value in 0: {RESULT}.add(_pm_value)", set),
    ast.DictComp: (f"for _pm_name, _pm_value in 0: {RESULT}[_pm_name] = _pm_value", dict),
}


def as_loop(node: ast.ListComp | ast.SetComp | ast.DictComp) -> tuple[ast.For, Callable[[], Any]]:
    """Return the loop for a comprehension, and the type that makes its empty result."""
    template, container = _FORMS[type(node)]
    loop = placed(ast.parse(f"for _pm_each in 0:\n  {template}").body[0], node)
    element = ast.Tuple([node.key, node.value], ast.Load()) if isinstance(node, ast.DictComp) else node.elt
    clauses = copied(node.generators)
    loop.iter, clauses[0].iter = clauses[0].iter, ast.Tuple([ast.Name("_pm_each", ast.Load())], ast.Load())
    loop.body[0].iter = ast.copy_location(ast.ListComp(copied(element), clauses), node)
    return ast.fix_missing_locations(loop), container


def are_elements(part: ast.expr) -> bool:
    """Return whether `part` is the inner comprehension of an `as_loop` loop, which lists one item's elements.

    The planner recognises by this a loop that was made from a comprehension, for which it writes quicker code.
    """
    match part:
        case ast.ListComp(_, [ast.comprehension(_, ast.Tuple([ast.Name("_pm_each")])), *_]):
            return True
    return False


def over_items(node: ast.ListComp | ast.SetComp | ast.DictComp, items: str) -> list[ast.stmt]:
    """Return a statement that runs the comprehension over the variable `items`, and adds its values to the result.

    The kernel uses it to run the items that are not left to workers.
    """
    first = copy.copy(node.generators[0])
    first.iter = ast.copy_location(ast.Name(items, ast.Load()), first.iter)
    # A set's order depends on how it grew, so add one value at a time.
    made = ast.ListComp(node.elt, []) if isinstance(node, ast.SetComp) else copy.copy(node)
    made.generators = [first, *node.generators[1:]]
    method = "extend" if isinstance(node, ast.ListComp) else "update"
    return fill(f"{RESULT}.{method}(VALUES)", node, VALUES=ast.copy_location(made, node))


def must_run_whole(node: ast.expr) -> bool:
    """Return whether a comprehension cannot be divided, because it makes lambdas or generators that may last.

    In Python, those lambdas or generators all share one set of the comprehension's variables.
    """
    parts = walk(node)[1:]
    readers = (each for each in parts if isinstance(each, ast.Call) and Effect.CONSUMES in calls.of_name(callee(each)))
    consumed = [argument for each in readers for argument in each.args]
    return any(type(each) is ast.Lambda or (type(each) is ast.GeneratorExp and each not in consumed) for each in parts)


def shared_variables(loop: ast.For) -> frozenset[str]:
    """Return the variables of the comprehension that an `as_loop` loop runs, or none for any other loop.

    A worker refuses to send back a lambda that uses one of them, since in Python all such lambdas share it.
    """
    parts = (each for each in walk(*loop.body) if are_elements(each))
    return frozenset(target_names(*(clause.target for each in parts for clause in each.generators)))


def check_late_binding(node: ast.ListComp | ast.SetComp | ast.DictComp) -> None:
    """Raise `UnsafeLoop` if the comprehension's results are lambdas that use its loop variable.

    In Python such lambdas all see the last item; in workers each would see its own.
    """
    kept = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
    for part in kept:
        kept += getattr(part, "elts", [])
        if isinstance(part, ast.Lambda):
            parameters = {each.arg for each in ast.walk(part.args) if isinstance(each, ast.arg)}
            if shared := (usage(part.body).reads - parameters) & set(target_names(node.generators[0].target)):
                name = min(shared)
                raise UnsafeLoop(
                    f"The lambdas on line {part.lineno} share `{name}`. Bind it: lambda {name}={name}: ..."
                )


def inlined(inner: ast.For) -> list[ast.stmt]:
    """Return quicker statements for a worker, which do what an `as_loop` inner loop does without its comprehension.

    They bind the comprehension's variables, so no other code of the user's may be in the same function.
    """
    match inner.iter:
        case ast.ListComp(element, [clause]) if not (clause.is_async or usage(inner.iter).binds):
            made = fill("TARGET = ELEMENT\nBODY", element, TARGET=inner.target, ELEMENT=element, BODY=inner.body)
            for test in reversed(clause.ifs):
                made = fill("if TEST:\n  BODY", test, TEST=test, BODY=made)
            return fill("TARGET = _pm_each", clause.target, TARGET=clause.target) + made
    return [inner]
