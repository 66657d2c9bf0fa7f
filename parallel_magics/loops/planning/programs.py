"""Compiles a plan into functions: the worker's, the kernel's, the prologue, and the one that prepares items.

Each declares the loop's variables global, as they are in a cell, so that notebook functions see them.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from types import CodeType
from typing import Any

from parallel_magics.loops.analysis.copying import altered, called, copied, rewritten
from parallel_magics.loops.analysis.usage import jumps, target_names, usage
from parallel_magics.loops.planning import awaits
from parallel_magics.loops.planning.comprehensions import are_elements, inlined
from parallel_magics.loops.planning.limits import within_limits
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.prologue.plan import ENDED, UNTIL, ProloguePlan
from parallel_magics.loops.planning.steps import Step
from parallel_magics.loops.planning.subexpressions import subexpression_name
from parallel_magics.loops.planning.templates import expression, fill

# The parameters of the generated functions, each of which gets the prefix `_pm_`.
WORKER_PARAMETERS = (
    "items, start, running, values, send, close, end, "
    "drain, unwrap, Exception, raised, UNSET, GONE, IN_KERNEL, lookup, settle, writes, enumerate, len"
)
KERNEL_PARAMETERS = "items, step, get, bind, unwrap, UNSET"
ITEMS = "_pm_plain_items"  # the variable that holds the items of a loop that runs as plain Python
READ = "_pm_read"  # the variable that holds the replay buffer's `read`


def _prefixed(parameters: str) -> list[str]:
    return [f"_pm_{name}" for name in parameters.split(", ")]


def function_code(
    parameters: list[str], names: Iterable[str], body: list[ast.stmt], at: Any, filename: str, own: Collection[str] = ()
) -> CodeType:
    """Compile a function that assigns `names` outside itself. Those in `own` are free variables, the others globals."""
    outside = sorted(name for name in names if not name.startswith("_pm_"))
    declared = [f"{'nonlocal' if name in own else 'global'} {name}" for name in outside]
    name = "_pm_function" if own else "f"  # inside another function, its name would hide a variable of the user's
    template = f"def {name}({', '.join(parameters)}):\n  {'; '.join(declared) or 'pass'}\n  BODY"
    is_async = bool(awaits.first_in(body))
    [function] = fill("async " * is_async + template, at, BODY=awaits.restored(body) if is_async else body)
    function.lineno = 1  # tracebacks show the function as the cell's own code, which starts on line 1
    if own:
        [function] = fill(f"def outer({', '.join(own)}):\n  INNER", at, INNER=[function])
    with within_limits(body):
        code = compile(ast.fix_missing_locations(ast.Module([function], [])), filename, "exec")
    for _ in range(2 if own else 1):
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return renamed(code, "<module>", "<module>")


def renamed(code: CodeType, name: str, qualified: str) -> CodeType:
    """Return the code under a new name, with the qualified names of the functions and classes in it to match."""
    old, new = ("" if each == "<module>" else f"{each}.<locals>." for each in (code.co_qualname, qualified))

    def moved(inner: Any) -> Any:
        if not (isinstance(inner, CodeType) and inner.co_qualname.startswith(old)):
            return inner
        own, constants = new + inner.co_qualname.removeprefix(old), [*map(moved, inner.co_consts)]
        if not inner.co_flags & inspect.CO_OPTIMIZED:  # a class's body assigns `__qualname__` from a constant
            constants[constants.index(inner.co_qualname)] = own
        return inner.replace(co_qualname=own, co_consts=tuple(constants))

    return code.replace(co_name=name, co_qualname=qualified, co_consts=tuple(map(moved, code.co_consts)))


def _redirect(statements: list[ast.stmt], templates: dict[Any, str]) -> list[ast.stmt]:
    """Replace each `break` and `continue` of the parallel loop itself with the template for its node type."""
    leaving = {jump: fill(templates[type(jump)], jump) for jump in jumps(statements)}
    return rewritten(statements, leaving.get) if leaving else statements


def _value(name: str, plan: Plan) -> str:
    """Return source text that reads the variable, and gives `Mark.GONE` if the loop has deleted it."""
    return f"_pm_lookup({name!r}, _pm_GONE)" if name in plan.deleted else name


def exports(step: Step, plan: Plan) -> list[str]:
    """Return the variables that a worker sends with a step, without the targets that the kernel takes from the item."""
    return [n for n in step.exports if n in plan.rebound or n.startswith("_pm_") or n not in plan.sent_targets]


def _recording(step: Step, number: int, plan: Plan) -> list[ast.stmt]:
    """Return the worker's statements for a step, which evaluate its subexpressions and record their values."""
    subexpressions, names = [subexpression_name(n) for n in range(len(step.subexpressions))], exports(step, plan)
    work, exported = list[ast.stmt](), "".join(f"{_value(name, plan)}, " for name in names)
    for position, (name, part) in enumerate(zip(subexpressions, step.subexpressions, strict=True)):
        template = f"{name} = HOLE"
        if position in step.preceded:  # `step_cut_short` reads this; a `try` costs nothing until it catches
            failed = f"_pm_failed = _pm_raised(_pm_error), {number}, {position}, {len(subexpressions)}, ({exported})"
            template = f"try: {template}\nexcept _pm_Exception as _pm_error: {failed}; raise"
        work += fill(template, part, HOLE=part)
    for key in step.hashed or ():
        work += fill("{KEY}", step, KEY=key)
    if step.prelude is not None:  # the exception takes the place of whatever was not reached
        subexpressions.append("_pm_prelude")
        unreached = "".join(f"\n  if {name} is _pm_UNSET: {name} = _pm_raised(_pm_error)" for name in subexpressions)
        template = f"""
{" = ".join(subexpressions)} = _pm_UNSET
try:
  PRELUDE
  _pm_prelude = None
  WORK
except Exception as _pm_error:{unreached}"""
        work = fill(template, step, PRELUDE=step.prelude, WORK=work)
    values = ", ".join([str(number), *subexpressions, *(_value(name, plan) for name in names)])
    lines = [] if plan.quiet or (step.is_quiet and not plan.risky) else ["_pm_settle()"]
    if values == f"{number}, {subexpression_name(0)}" and are_elements(step.subexpressions[0]):
        # Send a tuple, since one of plain values need not be watched for changes.
        lines.append(f"if {subexpressions[0]}: _pm_send(({number}, (*{subexpressions[0]},)))")
    else:
        lines.append(f"_pm_send(({values},))")
    lines += [f"_pm_sent_{name} = {_value(name, plan)}" for name in names if name in plan.temporaries]
    lines += [f"{name} = _pm_UNSET" for name in sorted(step.binds) if name not in plan.carried]
    return work + fill("\n".join(lines), step)


def worker_code(plan: Plan, filename: str) -> CodeType:
    """Compile the function that runs the worker's side of some iterations.

    Besides `WORKER_PARAMETERS`, it takes one callable for each temporary, which keeps that variable's value.
    """
    recordings = {step: _recording(step, number, plan) for number, step in enumerate(plan.steps, 1)}
    body = rewritten(plan.body, recordings.get)
    body = inlined(body[0]) if plan.only_gathers else body
    body = _redirect(body, {ast.Continue: "break", ast.Break: "_pm_halt = True; break"})
    exported = {name for step in plan.steps for name in step.exports}
    own = (plan.rebound - plan.carried.keys() - plan.private) - set(plan.sent_targets)
    before = [f"{name} = _pm_UNSET" for name in sorted(own)]
    before += [f"_pm_sent_{name} = _pm_UNSET" for name in plan.temporaries if name in exported]
    after = []
    if plan.handed_over:
        after.append(f"_pm_send(({len(plan.steps) + 1}, {', '.join(_value(n, plan) for n in plan.handed_over)},))")
    for name in plan.temporaries:
        kept = f"_pm_IN_KERNEL if _pm_last is _pm_sent_{name} else _pm_last" if name in exported else "_pm_last"
        after.append(
            f"if (_pm_last := {_value(name, plan)}) is not _pm_UNSET: _pm_keep_{name}((_pm_running[0], {kept}))"
        )
    template = """
_pm_halt = False
for _pm_running[0], TARGET in _pm_enumerate(_pm_items, _pm_start):
  BEFORE
  while True:
    BODY
    break
  AFTER
  if _pm_close: _pm_close()
  _pm_values.append(0)
  _pm_end(_pm_len(_pm_values))
  if _pm_halt: return True
"""
    loop = plan.loop
    names = ast.Tuple([ast.Name(name, ast.Store()) for name in plan.sent_targets], ast.Store())
    parts = {"BEFORE": fill("\n".join(before), loop), "BODY": body, "AFTER": fill("\n".join(after), loop)}
    statements = fill(template, loop, TARGET=loop.target if plan.whole_item else names, **parts)
    parameters = _prefixed(WORKER_PARAMETERS) + [f"_pm_keep_{name}" for name in plan.temporaries]
    return function_code(parameters, plan.bound, statements, loop, filename)


def _binding(name: str) -> str:
    """Return source text that gives a variable the record's next value, unless the worker had not assigned it."""
    return f"if (_pm_got := _pm_get()) is not _pm_UNSET: _pm_bind({name!r}, _pm_got)"


def kernel_code(
    plan: Plan, filename: str, hooks: Callable[[list[ast.stmt]], list[ast.stmt]] = list, own: Collection[str] = ()
) -> CodeType:
    """Compile the function that plays the recorded steps of some iterations, and returns True after a `break`.

    `hooks` adds hooks to the candidate loops in steps that may be slow. `own` is as for `function_code`.
    """
    loop, branches = plan.loop, []
    skips = any(step.leaves for step in plan.steps)
    for step in plan.steps:
        lines = [f"{subexpression_name(n)} = _pm_get()" for n in range(len(step.subexpressions))]
        lines += ["_pm_prelude = _pm_get()"] * (step.prelude is not None)
        for name in exports(step, plan):
            sure = (name in step.assigned and name not in plan.deleted) or name.startswith("_pm_slot")
            lines.append(f"{name} = _pm_get()" if sure else _binding(name))
        lines.append("if not _pm_skip:\n  STATEMENT" if skips else "STATEMENT")
        templates = {
            ast.Continue: "_pm_skip = True; continue",
            ast.Break: "_pm_skip = _pm_broke = True; continue",
        }
        statements = hooks([copied(step.kernel)]) if step.cost else [step.kernel]
        branches.append(fill("\n".join(lines), step, STATEMENT=_redirect(statements, templates)))
    if plan.handed_over:
        branches.append(fill("\n".join(map(_binding, plan.handed_over)), loop))
    template = """
_pm_broke = False
for TARGET in _pm_items:
  _pm_skip = False
  while _pm_number := _pm_step():
    CHOICE
    pass
  if _pm_broke: return True
"""
    statements = fill(template, loop, TARGET=loop.target, CHOICE=_choice(branches, 1, loop))
    return function_code(_prefixed(KERNEL_PARAMETERS), plan.bound, statements, loop, filename, own)


def with_unwrapping(step: Step) -> Step:
    """Return the step with its statement changed to raise where it comes to a `Raised` in place of a worker's value."""
    names = {subexpression_name(number) for number in step.preceded}

    def unwrapped(node: ast.AST) -> ast.expr | None:
        return called("_pm_unwrap", node) if isinstance(node, ast.Name) and node.id in names else None

    [kernel] = rewritten([step.kernel], unwrapped)
    return altered(step, kernel=kernel)


def _choice(branches: list[list[ast.stmt]], first: int, at: ast.AST) -> list[ast.stmt]:
    """Return statements that run the branch numbered `_pm_number`, where `branches` are numbered from `first`.

    They use a binary search, since Python limits the length of an `elif` chain.
    """
    if len(branches) <= 1:
        return branches[0] if branches else []
    half = len(branches) // 2
    lower, upper = _choice(branches[:half], first, at), _choice(branches[half:], first + half, at)
    return fill(f"if _pm_number < {first + half}:\n  LOWER\nelse:\n  UPPER", at, LOWER=lower, UPPER=upper)


@functools.lru_cache(maxsize=32)
def binding_code(loop: ast.For, filename: str) -> CodeType:
    """Compile code that unpacks `_pm_item` into the loop's targets.

    The kernel uses it to learn the loop's variables for an item, such as a failed one, without running the body.
    """
    module = ast.Module(fill("TARGET = _pm_item", loop, TARGET=loop.target), [])
    return compile(ast.fix_missing_locations(module), filename, "exec")


def without_line_numbers(code: CodeType) -> CodeType:
    """Return the code without line numbers, so that it compares equal wherever it stands in its cell.

    A resume compares such code, to tell whether an edit to the cell has changed what workers run.
    """
    constants = tuple(without_line_numbers(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_consts=constants, co_firstlineno=1, co_linetable=b"")


def plain_code(loop: ast.For, filename: str) -> CodeType:
    """Compile the loop as written, over the variable `ITEMS`, which it sets to None unless it ends by `break`.

    The kernel runs this when it takes the loop over, and the planner reads from it which names the loop uses.
    """
    template = f"for TARGET in {ITEMS}:\n  BODY\nelse:\n  {ITEMS} = None"
    module = ast.Module(fill(template, loop, TARGET=loop.target, BODY=loop.body), [])
    with within_limits(loop.body):
        return awaits.compiled(module, filename)


def preparing_code(plan: Plan, filename: str, own: Collection[str] = ()) -> CodeType:
    """Compile the function with which the kernel works out what to send with an item, and when it may be sent.

    A body such as `table[n] = slow(table[n])` needs one element of a table that the kernel keeps. So besides the loop's
    targets, the function returns lambdas for those elements, for the keys that the item reads and writes, and for its
    file paths. An item waits for earlier ones that write the same key or path, and only then are its elements read.
    """
    loop, slots = plan.loop, plan.slots

    def lambdas(expressions: Iterable[Any]) -> ast.Tuple:
        return ast.Tuple([expression("lambda: VALUE", loop, VALUE=each) for each in expressions], ast.Load())

    def key(access: Any) -> ast.expr:  # a slice is valid only as a subscript
        return ast.Subscript(ast.Name("_pm_key", ast.Load()), access.key, ast.Load())

    targets = "".join(f"{name}, " for name in plan.sent_targets if not name.startswith("_pm_slot"))
    parts = {
        "VALUES": lambdas(read.value for read in slots.reads),
        "READS": lambdas(map(key, slots.reads)),
        "WRITES": lambdas(map(key, slots.writes)),
        "PATHS": lambdas(path.key for path in slots.paths),
    }
    statements = fill(
        f"TARGET = _pm_item\nreturn ({targets}), VALUES, READS, WRITES, PATHS", loop, TARGET=loop.target, **parts
    )
    given = plan.prologue.values if plan.prologue else []
    return function_code(["_pm_item", "_pm_key", "_pm_unwrap", *given], (), statements, loop, filename, own)


def with_replayed_reads(body: list[ast.stmt], reads: Collection[str]) -> list[ast.stmt]:
    """Return the body with the calls in `reads` routed through `READ`, which may answer from the replay buffer."""

    def replayed(node: ast.AST) -> Any:
        is_read = isinstance(node, ast.Call) and (text := ast.unparse(node)) in reads
        return expression(f"{READ}({text!r}, lambda: CALL)", node, CALL=node) if is_read else None

    return copied(rewritten(body, replayed)) if reads else body


def prologue_code(plan: Plan, prologue: ProloguePlan, filename: str) -> CodeType:
    """Compile the function that runs the prologue for one item.

    It returns the values to send, whether the item is the last, and any error.
    """
    loop, values = plan.loop, "".join(f"{name}, " for name in prologue.values)
    template = f"""
{" = ".join([*prologue.values, "_pm_UNSET"])}
{ENDED} = False
try:
  for TARGET in (_pm_item,):
    BODY
except Exception as _pm_error:
  return ({values}), False, _pm_error
return ({values}), {ENDED}, None"""
    statements = fill(template, loop, TARGET=loop.target, BODY=with_replayed_reads(prologue.body, prologue.reads))
    names = usage(*prologue.body).binds | set(target_names(loop.target))
    return function_code(["_pm_item", UNTIL, "_pm_UNSET", "_pm_snapshot", READ], names, statements, loop, filename)
