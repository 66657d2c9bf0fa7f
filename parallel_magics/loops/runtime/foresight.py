"""Reasons not to try a loop in workers, which show before any item has run.

Most of them only spare a wasted try: the checks of a run would find the same, later.
"""

import ast
import builtins
import itertools
import sys
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any

from parallel_magics.backends.processes.checked import DRAWS
from parallel_magics.errors import UnsafeLoop
from parallel_magics.jobs.run import Setback
from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.early import PLAIN_CONTAINERS
from parallel_magics.loops.analysis.estimators import method_called
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import callee, own_calls, target_names, usage, walk_scope
from parallel_magics.loops.planning import advice
from parallel_magics.loops.planning.forms import PASS
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.runtime.feed import LoopFeed
from parallel_magics.loops.runtime.program import Program
from parallel_magics.options import LoopOptions, Options
from parallel_magics.transfer.callees import callees, changes_itself
from parallel_magics.transfer.generators import GLOBAL_SOURCES, global_source, is_generator, is_seeded
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of

_FEW_ITEMS = 40  # with fewer, one wasted try for each worker would make a loop noticeably slower
_COMMITS = frozenset({"commit", "executemany"})  # a database's driver does these in C, where no worker can stop it
_VIEWS = frozenset({"items", "keys", "values", "iterrows", "itertuples", "tqdm"})
DRAWING = frozenset(
    {"random", "rand", "randn", "randint", "normal", "choice", "sample", "shuffle", "integers", "uniform", "rvs"}
)


def is_free(options: Options) -> bool:
    """Whether no option gives the work in workers a meaning that plain Python lacks."""
    is_special = options.keep or options.io or options.rate or options.retries or options.seed is not None
    return options.kernel_may_run and options.errors == "raise" and not is_special


def why_ordered(plan: Plan, in_threads: bool = False) -> Setback:
    step = max(plan.steps, key=lambda each: each.cost)
    return Setback(
        f"line {step.lineno} must run in order ({step.blocker})", advice.cure(step, plan, waits=not in_threads)
    )


def _is_try_costly(program: Program, feed: LoopFeed, is_chosen: bool) -> bool:
    """Whether a try that is thrown away would leave files behind, or make the loop noticeably slower."""
    return program.leaves_traces or not is_chosen or (feed.total or _FEW_ITEMS) < _FEW_ITEMS


def _helpers(plan: Plan, facts: Facts) -> list[Any]:
    """The user's functions that workers may call."""
    nodes = list(walk_scope(*plan.workers_side()))
    roots = [*facts.first.values(), *map(facts.value, sorted(usage(*plan.workers_side()).reads - plan.carried.keys()))]
    return callees(roots, {node.attr for node in nodes if isinstance(node, ast.Attribute)}).functions


def changed_by_calls(program: Program, facts: Facts, feed: LoopFeed, is_chosen: bool) -> dict[str, None]:
    """The variables that the workers' calls seem to change, if a try would cost too much or could not be undone."""
    plan, names = program.plan, set[str]()
    if not _is_try_costly(program, feed, is_chosen):
        return {}
    for name, method in map(method_called, own_calls(*plan.workers_side())):
        if name and name not in plan.bound and changes_itself(type(facts.value(name)), method):
            names.add(name)
    for function in _helpers(plan, facts):
        code, home = code_of(function), function.__globals__
        used = names_in(code)
        changed = calls.changed_variables(used)
        if home is facts.namespace:
            names |= used.written | {name for name in changed & used.read if type(home.get(name)) in PLAIN_CONTAINERS}
    return dict.fromkeys(sorted(names - plan.private - plan.carried.keys()))


def check_work(program: Program, facts: Facts, feed: LoopFeed, options: LoopOptions, is_chosen: bool) -> None:
    """Raises `UnsafeLoop` if the workers' side would do something that no check of theirs sees, or sees in time."""
    plan = program.plan
    words = set(map(callee, own_calls(*plan.workers_side())))
    words = words.union(*(names_in(code_of(each)).mentioned for each in _helpers(plan, facts)))
    for word in sorted(word for word in words if calls.Effect.SETS_PROCESS in calls.of_name(word)):
        raise UnsafeLoop(f"`{word}` changes a setting of its own process. Set it before the loop.")
    if (not is_chosen and words & _COMMITS) or (plan.breaks and not options.allow_break and program.leaves_traces):
        cure = "If later items may do so before the `break` is known, add --allow-break." * bool(plan.breaks)
        raise UnsafeLoop(f"Its items write files or rows, which must not happen twice, or out of turn. {cure}")
    may_draw = words & DRAWING and options.job.seed is None and not program.seeds_itself
    is_costly = _is_try_costly(program, feed, is_chosen)
    named = (facts.value(name) for name in plan.uses - plan.carried.keys() if program.leaves_traces)
    seeded = (is_generator(each) and is_seeded(each) for each in named)
    if may_draw and is_costly and (_names_seeded_generator(words, plan) or any(seeded)):
        raise UnsafeLoop(f"{DRAWS.why}. {DRAWS.advice}")
    tensors = loaded("torch", "Tensor")
    for name in sorted({*facts.first, *plan.uses} - plan.carried.keys()) if tensors and not is_chosen else ():
        for tensor in (obj for obj in facts.survey(name).objects if isinstance(obj, tensors)):
            if tensor.device.type != "cpu":
                raise UnsafeLoop(f"`{name}` is on a GPU. With --gpus, a cell's own loop gives each worker one.")
            if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
                raise UnsafeLoop(f"`{name}` takes gradients. If none are needed, use torch.no_grad().")


def _names_seeded_generator(words: set[str], plan: Plan) -> bool:
    """Whether the code names a module of random numbers, and all such modules are seeded."""
    sources = [global_source(name) for name in GLOBAL_SOURCES if name != "torch" and name in sys.modules]
    makes_its_own = not words.isdisjoint({"default_rng", "RandomState", "Random", "Generator"})
    return "random" in words | plan.uses and not makes_its_own and all(map(is_seeded, sources))


def check_input(plan: Plan, feed: LoopFeed, variables: Mapping[str, Any], options: LoopOptions) -> None:
    """Raises `UnsafeLoop` if to take items ahead of time would change what the loop does."""
    loop = plan.loop
    if plan.breaks and not options.allow_break:
        why = None
        if options.job.io:
            why = "later calls would have been made by then"
        elif PASS in target_names(loop.target):
            why = "only running tells when"
        elif not (feed.is_pure and is_private(loop.iter, feed, variables)):
            why = "later items would have been taken from its iterator by then"
        if why:
            cure = "If that does no harm, add --allow-break."
            raise UnsafeLoop(f"Line {plan.breaks[0].lineno} may leave the loop, and {why}. {cure}")
    walks = (obj for obj in feed.reach.objects.values() if isinstance(obj, GeneratorType))
    if any(obj.__name__.lstrip("_f") == "walk" for obj in walks):
        folders = target_names(loop.target)[1:2] or target_names(loop.target)
        if not usage(*loop.body).reads.isdisjoint(folders):
            raise UnsafeLoop(f"The loop may steer os.walk through `{folders[0]}`. Collect the paths in a list first.")
    if not plan.whole_item and feed.overwrites_items():
        raise UnsafeLoop("Its iterable overwrites each item with the next. Make it yield copies.")


def is_private(source: ast.expr, feed: LoopFeed, variables: Mapping[str, Any]) -> bool:
    """Whether no other code can come to read the iterators that this expression has given to the loop."""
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
