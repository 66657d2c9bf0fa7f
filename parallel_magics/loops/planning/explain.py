"""Shows where each line of a cell would run, without running any."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts
from parallel_magics.loops.analysis.iterable import Reach, reach_of
from parallel_magics.loops.analysis.usage import callee, target_names, usage, walk_scope
from parallel_magics.loops.planning.choice import make_plan
from parallel_magics.loops.planning.forms import Shape, forms_in, may_repeat
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.programs import plain_code
from parallel_magics.loops.planning.sites import Site, check
from parallel_magics.loops.planning.subexpressions import text_of
from parallel_magics.options import LoopOptions
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.names import nested_code
from parallel_magics.transfer.origin import code_of

_WIDTH = 88  # the width in characters of a notebook between two sidebars
_KINDS = {
    Shape.LOOP: "the loop",
    Shape.COMPREHENSION: "the comprehension",
    Shape.GENERATOR: "the generator",
    Shape.MAP: "the map",
    Shape.METHOD: "a library's loop",
    Shape.GENERATING: "a generator function's loop",
}
_EMPTY: dict[Any, Any] = {
    ast.List: list,
    ast.ListComp: list,
    ast.Dict: dict,
    ast.DictComp: dict,
    ast.Set: set,
}
_EMPTY |= {"list": list, "set": set, "dict": dict, "Counter": dict}


def _guess(value: ast.expr) -> Any:
    """Return a literal's value, an empty container for an expression that makes a container, or else `UNKNOWN`.

    `--explain` runs nothing, so this stands for the value that an assignment above the loop would give.
    """
    with suppress(ValueError, TypeError):
        return ast.literal_eval(value)
    make = _EMPTY.get(callee(value) if isinstance(value, ast.Call) else type(value))
    return make() if make else UNKNOWN


def _foreseen(tree: ast.Module, line: int, namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the namespace as the cell's statements before `line` would leave it, as far as their syntax shows."""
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
            code = next(each for each in nested_code(module) if each.co_name == node.name)
            seen[node.name] = FunctionType(code, seen, closure=tuple(CellType() for _ in code.co_freevars))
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


def _keys_among_targets(loop: ast.For) -> set[str]:
    """Return the loop's targets that are used in keys and never indexed or asked for an attribute.

    `--explain` takes no item from the iterable, so it assumes that these targets are numbers.
    """
    lookups = [node for node in walk_scope(*loop.body) if isinstance(node, ast.Subscript | ast.Attribute)]
    keys = usage(*(node.slice for node in lookups if isinstance(node, ast.Subscript))).reads
    return keys.intersection(target_names(loop.target)) - {getattr(node.value, "id", "") for node in lookups}


def _sides(site: Site, plan: Plan) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each line's number, where it runs, and notes on it. A later entry for a line replaces an earlier one."""
    loop = site.loop
    if site.container:
        ordered = [str(step.reason) for step in plan.steps if isinstance(step.original, ast.For)]
        yield loop.lineno, "kernel" if ordered else "worker", ordered[:1] or ["the result is built in order"]
        return
    for line in range(loop.body[0].lineno, (loop.body[-1].end_lineno or 0) + 1):
        yield line, "worker", []
    slots = ", ".join(dict.fromkeys(f"`{ast.unparse(read.node)}`" for read in plan.slots.reads))
    if loop.body[0].lineno > loop.lineno:
        yield loop.lineno, "kernel", [f"takes the items, and reads {slots} for each" if slots else "takes the items"]
    early_lines = plan.prologue.lines if plan.prologue else {}
    for line, is_whole in early_lines.items():
        yield (line, "ahead", []) if is_whole else (line, "both", [_prologue_note(site, plan, line)])
    simple = (node for node in walk_scope(*plan.body) if isinstance(node, ast.Assign | ast.Expr))
    of_workers = {node.lineno for node in simple}  # a semicolon may put an ordered statement on the same line
    for step in plan.steps:
        early = {line for each in step.prelude or () for line in range(each.lineno, (each.end_lineno or 0) + 1)}
        for line in set(range(step.lineno, (step.end_lineno or 0) + 1)) - early:
            parts = ", ".join(f"`{text_of(part, plan.texts())}`" for part in step.subexpressions if part.lineno == line)
            reason = str(step.blocker).replace(f": line {line} ", ": this line ")
            reason = reason if line == step.lineno else f"under line {step.lineno}"
            notes = [_prologue_note(site, plan, line)] * (line in early_lines)
            notes += [f"worker: {parts}", f"kernel: {reason}"] if parts else [f"kernel: {reason}" if notes else reason]
            yield line, "both" if parts or line in of_workers else "kernel", notes


def _prologue_note(site: Site, plan: Plan, line: int) -> str:
    """Return the note that says which parts of a line the prologue runs."""
    values = plan.prologue.texts.values() if plan.prologue else ()
    texts = {ast.unparse(node) for node in walk_scope(*site.loop.body) if getattr(node, "lineno", 0) == line}
    return f"ahead: {', '.join(dict.fromkeys(f'`{text}`' for text in values if text in texts)) or 'a part of it'}"


def _found(shape: Shape) -> str:
    """Return the note for a line that has a candidate loop of this shape."""
    return f"{_KINDS[shape]} goes to workers, if that is safe and its first items are slow"


def _watched(statements: list[ast.stmt], inside: set[ast.AST], namespace: dict[str, Any]) -> Iterator[tuple[int, str]]:
    """Yield a line number and a note for each candidate loop that the statements hold or call, except in `inside`."""
    for form in forms_in(statements):
        if form.node not in inside:
            yield form.node.lineno, _found(form.shape)
    for call in (node for node in walk_scope(*statements) if isinstance(node, ast.Call) and node not in inside):
        words = {node.attr for node in ast.walk(call) if isinstance(node, ast.Attribute)}
        called = callees([namespace.get(name) for name in sorted(usage(call).reads)], words).functions
        if names := [f"`{each.__qualname__}`" for each in called if _repeats(each)]:
            yield call.lineno, f"the loops in {', '.join(names)} go to workers, if that is safe and they are slow"


def _in_threads(words: str) -> str:
    """Reword a label or note to say "thread" in place of "worker"."""
    return re.sub(r"^worker|(?<= to )worker(?=s,)", "thread", words)


def _repeats(function: FunctionType) -> bool:
    """Return whether this is a function of the notebook's that may contain a candidate loop."""
    return function.__globals__.get("__name__") == "__main__" and may_repeat(code_of(function))


def explain(
    lines: list[str],
    tree: ast.Module,
    sites: list[Site],
    namespace: dict[str, Any],
    caller: dict[str, Any],
    options: LoopOptions,
) -> str:
    """Return a table of the cell's lines that shows where each would run, and why.

    `caller` holds the locals that the code reads, if it is inside a function.
    """
    sides: dict[int, tuple[str, list[str]]] = {}
    for site in sites:
        seen = _foreseen(tree, site.loop.lineno, namespace)
        seen.update(caller)
        source: Any = seen.get(getattr(site.loop.iter, "id", ""))
        reach = reach_of(iter(source), seen) if type(source) in (list, tuple, dict, set) else Reach()
        facts = Facts(seen, dict.fromkeys(_keys_among_targets(site.loop), 0), plain_code(site.loop, ""))
        try:
            check(site, seen, options)
            plan = make_plan(site.loop, facts, options, reach)
        except UnsafeLoop as error:
            sides[site.loop.lineno], in_kernel = ("kernel", [str(error)]), site.loop.body
        else:
            sides.update({line: (side, notes) for line, side, notes in _sides(site, plan)})
            in_kernel = [step.kernel for step in plan.steps if step.cost]
        for number, note in dict.fromkeys(_watched(in_kernel, set(), seen)) if not site.container else ():
            sides[number] = "either", [*sides.get(number, ("", []))[1], note]
    inside = {node for site in sites for node in ast.walk(site.statement)}
    seen = _foreseen(tree, len(lines) + 1, namespace)
    for number, note in dict.fromkeys(_watched(tree.body, inside, seen)):
        sides[number] = "either", [*sides.get(number, ("", []))[1], note]
    if options.job.io:
        sides = {n: (_in_threads(side), list(map(_in_threads, notes))) for n, (side, notes) in sides.items()}
    rows = ["Line  Side    Code"]
    for number, line in enumerate(lines, 1):
        if (
            tree.body
            and number >= tree.body[0].lineno
            and (text := line.expandtabs(4).rstrip()).lstrip()[:1] not in ("", "#")
        ):
            side, notes = sides.get(number, ("kernel", []))
            rows.append(f"{number:>4}  {side:<6}  {text}")
            margin = " " * (len(rows[-1]) - len(text.lstrip()))
            for note in notes:
                rows += textwrap.wrap(
                    note, max(_WIDTH, len(margin) + 40), initial_indent=f"{margin}^ ", subsequent_indent=f"{margin}  "
                )
    return "\n".join([*rows, "Nothing was run. What only running can tell, such as an item's type, may move a line."])
