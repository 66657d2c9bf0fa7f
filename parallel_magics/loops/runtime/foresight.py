"""Finds reasons not to run a loop in workers, before any item has run.

Most of these checks only save a wasted attempt: the checks during a run would find the same problem later.
"""

import ast
import builtins
import functools
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from parallel_magics.backends.checks.lessons import Part
from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.early import PLAIN_CONTAINERS
from parallel_magics.loops.analysis.estimators import method_called
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, own_calls, target_names, usage
from parallel_magics.loops.analysis.visible_changes import changed_objects
from parallel_magics.loops.planning import advice
from parallel_magics.loops.planning.forms import PASS
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.program import Program
from parallel_magics.options import LoopOptions, Options
from parallel_magics.transfer.adapters import cpython
from parallel_magics.transfer.adapters.instances import peek_attributes
from parallel_magics.transfer.callees import Callees, callees, changes_itself
from parallel_magics.transfer.generators import global_source, is_generator, is_seeded
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import Names, names_in
from parallel_magics.transfer.origin import code_of, is_library_file, is_users, package_of

_FEW_ITEMS = 40  # with fewer, one wasted attempt in each worker would slow a loop noticeably
_FEW_OBJECTS = 3  # workers can record the changes to so many objects, such as a model and its counters
_PRECISIONS = frozenset({"prec", "rounding", "dps"})  # of decimal and mpmath
_COMMITS = frozenset({"commit", "executemany"})  # a database's driver does these in C, where no worker can stop it
# Calls that give a new iterator or view over their receiver or argument, which no other code holds.
_VIEWS = frozenset({"items", "keys", "values", "iterrows", "itertuples", "tqdm"})


def matches_plain_python(options: Options) -> bool:
    """Return whether workers and plain Python are interchangeable, because no option makes them behave differently.

    Only then may a loop be left to the kernel just because that is quicker.
    """
    is_special = options.keep or options.io or options.rate or options.retries or options.seed is not None
    return options.kernel_may_run and options.errors == "raise" and not is_special


def why_ordered(plan: Plan, in_threads: bool = False) -> Setback:
    """Return a setback that names the plan's costliest ordered statement, with advice."""
    step = max(plan.steps, key=lambda each: each.cost)
    return Setback(
        f"line {step.lineno} must run in order ({step.blocker})", advice.cure(step, plan, waits=not in_threads)
    )


def why_waiting(read: ast.expr) -> Setback:
    """Return the setback for iterations that must each wait for the one before, in order to read this element."""
    why = f"`{ast.unparse(read)}` on line {read.lineno} reads what an earlier iteration may write"
    return Setback(why, "Do the slow work that does not need it in a loop of its own.")


def _is_try_costly(program: Program, feed: LoopFeed, is_explicit: bool) -> bool:
    """Return whether a discarded attempt in workers would leave files behind, or slow the loop noticeably."""
    return program.leaves_traces or not is_explicit or (feed.total or _FEW_ITEMS) < _FEW_ITEMS


def _helpers(plan: Plan, facts: Facts) -> list[Any]:
    """Return the user's functions that workers may call."""
    return facts.called_by(plan.workers_side(), skipped=plan.carried).functions


def changed_by_calls(program: Program, facts: Facts, feed: LoopFeed, is_explicit: bool) -> dict[str, list[Part]]:
    """Return the variables that calls in the workers seem to change.

    Calls are examined only if a failed attempt would be costly or could not be undone. Each variable maps to the parts
    whose changes workers might record, or to an empty list if recording is unlikely to work.
    """
    plan = program.plan
    found = {name: parts for name, parts in plan.scratch.items() if parts}
    found |= {name: [] for name in _stepped_models(plan, facts)}
    if not _is_try_costly(program, feed, is_explicit):
        return found
    helpers = [(each, names_in(code_of(each))) for each in _helpers(plan, facts)]
    for name, method in map(method_called, own_calls(*plan.workers_side())):
        if name and name not in plan.bound and changes_itself(type(obj := facts.value(name)), method):
            own = [used for each, used in helpers if vars(type(obj)).get(each.__name__) is each]
            found[name] = _changed_parts(obj, own, may_store=is_explicit or (feed.total or 0) >= _FEW_ITEMS)
    for function, used in helpers:
        if (home := function.__globals__) is facts.namespace:
            changed = calls.changed_variables(used) & used.read
            found |= {name: [(home[name], None)] for name in changed if type(home.get(name)) in PLAIN_CONTAINERS}
            found |= {name: [(None, name)] for name in used.written}
    return {name: found[name] for name in sorted(found.keys() - plan.private - plan.carried.keys())}


def _stepped_models(plan: Plan, facts: Facts) -> Iterator[str]:
    """Yield each variable like `model` in a statement `model.step()`, if that visibly changes several of its objects.

    An attempt in workers could only fail, and to pickle those objects would slow every later use of them.
    """
    for statement in plan.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)), [], [])) if name not in plan.bound | plan.private:
                changed = {id(each) for each in changed_objects(facts.called_by([statement])) if is_users(type(each))}
                if len(changed.intersection(map(id, facts.survey(name).objects))) > _FEW_OBJECTS:
                    yield name


def _changed_parts(obj: object, methods: list[Names], may_store: bool) -> list[Part]:
    """Return the attributes and containers of `obj` that these methods change.

    Return an empty list if they assign an attribute and `may_store` is false.
    """
    attributes = peek_attributes(obj)
    stored = attributes.keys() & set[str]().union(*(each.stored_attributes for each in methods))
    changed = attributes.keys() & set[str]().union(*map(calls.changed_variables, methods))
    containers = [attributes[name] for name in sorted(changed - stored) if type(attributes[name]) in PLAIN_CONTAINERS]
    parts: list[Part] = [*((obj, name) for name in sorted(stored)), *((each, None) for each in containers)]
    return parts if may_store or not stored else []


def may_commit(facts: Facts) -> bool:
    """Return whether the loop seems to write to a database, so that none of its items could be run again."""
    return not _COMMITS.isdisjoint(facts.callees.words)


def check_work(program: Program, facts: Facts, options: LoopOptions, is_explicit: bool) -> None:
    """Raise `UnsafeLoop` if the workers' side would do something that their checks would miss, or see too late."""
    plan = program.plan
    code = facts.called_by(plan.workers_side(), skipped=plan.carried)
    words = set(map(callee, own_calls(*plan.workers_side())))
    words = words.union(*(names_in(code_of(each)).mentioned for each in code.functions))
    if setters := [word for word in words if calls.Effect.SETS_PROCESS in calls.of_name(word)]:
        raise UnsafeLoop(f"`{min(setters)}` changes a setting of its own process. Set it before the loop.")
    stored = set[str]().union(*(names_in(each).stored_attributes for each, _ in facts.callees.scopes))
    if stored & _PRECISIONS and words & {"getcontext", "mp"} and words.isdisjoint({"localcontext", "workdps"}):
        raise UnsafeLoop(f"`{min(stored & _PRECISIONS)}` is a setting of its own process. Set it before the loop.")
    _check_logging(code, words | code.words)
    if options.job.seed is None:
        _check_caches(code)
    if (not is_explicit and words & _COMMITS) or (plan.breaks and not options.allow_break and program.leaves_traces):
        cure = "If later items may do so before the `break` is known, add --allow-break."
        cure *= is_explicit or not words & _COMMITS
        raise UnsafeLoop(f"Its items write files or rows, which must not happen twice, or out of turn. {cure}")
    tensors = loaded("torch", "Tensor")
    wrappers = (each for each in facts.callees.objects if type(each) is FunctionType and "__wrapped__" in vars(each))
    is_decorated = any(package_of(each.__globals__.get("__name__")) == "torch" for each in wrappers)
    is_inference = is_decorated or not words.isdisjoint({"no_grad", "inference_mode"})
    for name in sorted({*facts.first, *plan.uses} - plan.carried.keys()) if tensors and not is_explicit else ():
        for tensor in (obj for obj in facts.survey(name).objects if isinstance(obj, tensors)):
            if tensor.device.type != "cpu":
                raise UnsafeLoop(f"`{name}` is on a GPU. Put the loop in a `%%parallel --gpus all` cell.")
            if tensor.requires_grad and sys.modules["torch"].is_grad_enabled() and not is_inference:
                raise UnsafeLoop(f"`{name}` takes gradients. If none are needed, use torch.no_grad().")


def _check_logging(code: Callees, words: set[str]) -> None:
    """Raise `UnsafeLoop` if the code uses a logger's handlers, which stay in the kernel, or leaves new ones behind."""
    if "getLogger" not in words and not any(isinstance(it, logging.Logger) or it is logging for it in code.objects):
        return
    found = words & {"handlers", "hasHandlers"}
    found |= words & {"addHandler"} if "removeHandler" not in words else set()
    found |= words & {"basicConfig"} if not logging.root.handlers or "force" in code.strings else set()
    if found:
        raise UnsafeLoop(
            f"`{min(found)}` works on the log handlers of its own process. "
            "Set them up before the loop, or add a handler and remove it again within one call."
        )


def _check_caches(code: Callees) -> None:
    """Raise `UnsafeLoop` if a cached function draws seeded numbers, which each worker would draw anew."""
    for each in code.objects:
        if isinstance(each, functools.cached_property):
            function, is_filled = each.func, any(each.attrname in peek_attributes(obj) for obj in code.objects)
        elif type(each) is cpython.CACHED_FUNCTION and type(function := each.__wrapped__) is FunctionType:
            is_filled = each.cache_info().currsize > 0 and not function.__code__.co_argcount
        else:
            continue
        if not is_filled and _draws_seeded(callees([function])):
            raise UnsafeLoop(
                f"`{function.__name__}` caches what it draws from a seeded generator, and each worker would draw anew. "
                "Call it before the loop, and use that value."
            )


def _draws_seeded(code: Callees) -> bool:
    """Return whether the code visibly draws from a seeded generator that it has not made itself."""
    sources = [
        getattr(each, "__self__", each) if isinstance(each, MethodType | BuiltinMethodType) else each
        for each in code.objects
    ]
    modules = {each.__name__ for each in code.objects if isinstance(each, ModuleType)}
    modules |= {"numpy.random"} if "numpy" in modules and "random" in code.words else set()
    sources += [global_source(name) for name in ("random", "numpy.random") if name in modules]
    is_shared = code.words.isdisjoint({"Random", "default_rng"})
    return is_shared and any(is_generator(each) and is_seeded(each) for each in sources)


def check_threads(plan: Plan, facts: Facts) -> None:
    """Raise `UnsafeLoop` if the code visibly draws from a seeded generator, which the threads would share."""
    code = facts.called_by(plan.workers_side(), skipped=plan.carried)
    if _draws_seeded(code):
        raise UnsafeLoop(
            "Its calls draw from a seeded generator, and threads would do so out of turn. "
            "Draw in the loop's body and pass the numbers on, or from a new generator, such as random.Random()."
        )


def check_input(plan: Plan, feed: LoopFeed, variables: Mapping[str, Any], options: LoopOptions) -> None:
    """Raise `UnsafeLoop` if taking items ahead of time would change what the loop does."""
    loop = plan.loop
    if plan.breaks and not options.allow_break:
        why = None
        if options.job.io:
            why = "later calls would have been made by then"
        elif PASS in target_names(loop.target):
            why = "later iterations would have started by then"
        elif not (feed.is_pure and is_private(loop.iter, feed, variables)):
            why = "later items would have been taken from its iterator by then"
        if why:
            cure = "If that does no harm, add --allow-break."
            raise UnsafeLoop(f"Line {plan.breaks[0].lineno} may leave the loop, and {why}. {cure}")
    walks = (obj for obj in feed.reach.objects.values() if isinstance(obj, GeneratorType))
    if any(obj.__name__.lstrip("_f") == "walk" and is_library_file(obj.gi_code.co_filename) for obj in walks):
        folders = target_names(loop.target)[1:2] or target_names(loop.target)
        if not usage(*loop.body).reads.isdisjoint(folders):
            raise UnsafeLoop(f"The loop may steer os.walk through `{folders[0]}`. Collect the paths in a list first.")
    if not plan.whole_item and feed.overwrites_items():
        raise UnsafeLoop("Its iterable overwrites each item with the next. Make it yield copies.")


def is_private(source: ast.expr, feed: LoopFeed, variables: Mapping[str, Any]) -> bool:
    """Return whether only this loop can read the iterators that the expression `source` gave it.

    If so, no other code can notice that items were taken early, such as those after a `break`.
    """
    if not feed.was_iterator:
        return True
    called = [node.func for node in ast.walk(source) if isinstance(node, ast.Call)]
    for node in ast.walk(source):
        if node in called:
            word = getattr(node, "attr", None) or getattr(node, "id", "")
            if not (word in _VIEWS or hasattr(builtins, word) or hasattr(itertools, word)):
                return False
        elif isinstance(node, ast.Name) and isinstance(variables.get(node.id), Iterator):
            return False
    return isinstance(source, ast.Call)
