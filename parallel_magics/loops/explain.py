"""Shows where each line of a cell would run, without running any."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from parallel_magics.loops.cell import Site
from parallel_magics.loops.facts import UNKNOWN, Facts
from parallel_magics.loops.holes import text_of
from parallel_magics.loops.iterable import Reach, reach_of
from parallel_magics.loops.plan import Plan, make_plan
from parallel_magics.loops.usage import callee, walk_scope
from parallel_magics.options import LoopOptions

_EMPTY: dict[Any, Any] = {
    ast.List: list,
    ast.ListComp: list,
    ast.Dict: dict,
    ast.DictComp: dict,
    ast.Set: set,
}
_EMPTY |= {"list": list, "set": set, "dict": dict, "Counter": dict}


def _guess(value: ast.expr) -> Any:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(value)
    make = _EMPTY.get(callee(value) if isinstance(value, ast.Call) else type(value))
    return make() if make else UNKNOWN


def _foreseen(tree: ast.Module, line: int, namespace: dict[str, Any]) -> dict[str, Any]:
    """The namespace as the cell's statements before `line` would leave it, as far as their syntax tells."""
    seen = dict(namespace)
    for node in walk_scope(tree):
        if not isinstance(node, ast.stmt) or (node.end_lineno or 0) >= line:
            continue
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                seen[alias.asname or name] = sys.modules.get(name, ModuleType(name))
        elif isinstance(node, ast.FunctionDef):
            module = compile(ast.Module([node], []), "", "exec")
            code = next(each for each in module.co_consts if getattr(each, "co_name", "") == node.name)
            seen[node.name] = FunctionType(code, seen)
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                for part, value in pairs:
                    if isinstance(part, ast.Name) and (guess := _guess(value)) is not UNKNOWN:
                        seen[part.id] = guess
    for name, value in namespace.items():  # so that the notebook's functions count as this namespace's
        if isinstance(value, FunctionType) and value.__globals__ is namespace and seen[name] is value:
            seen[name] = FunctionType(value.__code__, seen, name, value.__defaults__, value.__closure__)
    return seen


def _sides(site: Site, plan: Plan) -> Iterator[tuple[int, str, str]]:
    loop = site.loop
    if site.container:
        ordered = [step for step in plan.steps if isinstance(step.original, ast.For)]
        yield (
            loop.lineno,
            *(("kernel", str(ordered[0].reason)) if ordered else ("worker", "the result is built in order")),
        )
        return
    for line in range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1):
        yield line, "worker", ""
    slots = ", ".join(dict.fromkeys(f"`{ast.unparse(read.node)}`" for read in plan.slots.reads))
    if loop.body[0].lineno > loop.lineno:
        yield loop.lineno, "kernel", f"takes the items, and reads {slots} for each" if slots else "takes the items"
    for step in plan.steps:
        early = {line for each in step.prelude or () for line in range(each.lineno, (each.end_lineno or 0) + 1)}
        for line in range(step.lineno, (step.end_lineno or 0) + 1):
            parts = ", ".join(f"`{text_of(hole, plan.slots.texts())}`" for hole in step.holes if hole.lineno == line)
            reason = str(step.reason) if line == step.lineno else f"under line {step.lineno}"
            if line not in early:
                yield (
                    line,
                    "both" if parts else "kernel",
                    f"worker: {parts}; kernel: {reason}" if parts else reason,
                )


def explain(
    lines: list[str], tree: ast.Module, sites: list[Site], namespace: dict[str, Any], options: LoopOptions
) -> str:
    sides: dict[int, tuple[str, str]] = {}
    for site in sites:
        seen = _foreseen(tree, site.loop.lineno, namespace)
        source = seen.get(getattr(site.loop.iter, "id", ""))
        stored = type(source) in (list, tuple, dict, set)
        plan = make_plan(site.loop, Facts(seen), options, reach_of(iter(source), seen) if stored else Reach())  # type: ignore[arg-type]
        sides.update({line: (side, reason) for line, side, reason in _sides(site, plan)})
    shown = {
        number: text.expandtabs(4).rstrip()
        for number, text in enumerate(lines, 1)
        if number >= tree.body[0].lineno and text.strip() and not text.lstrip().startswith("#")
    }
    width = min(60, max(map(len, shown.values())))
    rows = []
    for number, text in shown.items():
        side, reason = sides.get(number, ("kernel", ""))
        rows.append(f"{number:>3}  {side:<6}  {text:<{width}}{f'  # {reason}' if reason else ''}".rstrip())
    return "\n".join([*rows, "Nothing was run. What only running can tell, such as the items' types, may move a line."])
