"""Chooses the best of several plans for a loop, from its syntax and the notebook's variables. Nothing is run."""

import ast
from dataclasses import replace

from parallel_magics.loops.analysis import early, guesses, iterable
from parallel_magics.loops.analysis.columns import with_read_columns
from parallel_magics.loops.analysis.copying import altered
from parallel_magics.loops.analysis.entries import with_own_entries
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import remembering, usage, walk
from parallel_magics.loops.planning import programs
from parallel_magics.loops.planning.limits import spare_walks, within_limits
from parallel_magics.loops.planning.plan import Plan
from parallel_magics.loops.planning.planner import Planner
from parallel_magics.loops.planning.prologue.statements import peel
from parallel_magics.loops.planning.steps import draws_in_calls
from parallel_magics.options import LoopOptions


def make_plan(
    loop: ast.For, facts: Facts, options: LoopOptions, reach: iterable.Reach, with_prologue: bool = True
) -> Plan:
    """Return the best plan for a loop, or raise `UnsafeLoop`.

    With `with_prologue`, the plan has a prologue if that gains anything.
    """
    facts.in_threads = bool(options.job.io)
    with remembering(), within_limits(loop.body):
        facts.note_functions(loop)
        plain = (planner := Planner(loop, facts, options, reach)).plan()
        plan = _best_plan(planner, plain, facts, options, reach, with_prologue)
        job = options.job
        may_guess = job.kernel_may_run and job.errors == "raise" and not (job.io or job.keep or job.retries)
        # Inner loops that call nothing, as a sieve's, would not repay the copies that a guess needs.
        inner_loops = sum(isinstance(each, ast.For) for each in walk(*(step.kernel for step in plan.steps)))
        if plan.cost > inner_loops and may_guess and guesses.may_apply(loop.body):
            plan = _with_guesses(planner, plain, plan, facts, options, reach)
        programs.worker_code(plan, "")  # find out now, while nothing has run, whether Python can compile each side
        programs.kernel_code(plan, "")
        if plan.prologue:
            programs.prologue_code(plan, plan.prologue, "")
    plan.incidental = plan.temporaries
    if facts.in_threads:  # threads can pass temporaries to the kernel after each iteration at no cost
        plan.handed_over, plan.temporaries = sorted({*plan.handed_over, *plan.temporaries}), []
    return plan


def _with_guesses(
    planner: Planner, plain: Plan, sure: Plan, facts: Facts, options: LoopOptions, reach: iterable.Reach
) -> Plan:
    """Return a plan that relies on the assumptions of `guesses` if it leaves less to the kernel, or else `sure`.

    `plain` is the planner's own plan. One that guesses may have to be given up while the loop runs.
    """
    loop, (body, skip) = plain.loop, planner.with_guessed_skip(plain)
    scratch = planner.only_assigned()
    stand_ins = {stand_in: name for name, stand_in in skip.stand_ins.items()} if skip else {}
    facts.stand_ins.update({stand_in: skip.copies[name] for stand_in, name in stand_ins.items()} if skip else {})
    for _ in range(2):  # the second time without the variables that the kernel needs anyway
        if not (skip or scratch):
            break
        facts.scratch = scratch
        plan, facts.scratch = Planner(altered(loop, body=body), facts, options, reach).plan(), ()
        in_kernel = plan.kernel_uses | plan.carried.keys()
        if in_kernel.isdisjoint(scratch):
            gains = (
                plan.cost < sure.cost and plan.carried.keys().isdisjoint(stand_ins) and not (skip and plan.slots.reads)
            )
            return replace(plan, skip=skip, scratch=scratch, stand_ins=stand_ins) if gains else sure
        scratch = {name: parts for name, parts in scratch.items() if name not in in_kernel}
    return sure


def _best_plan(
    planner: Planner, plain: Plan, facts: Facts, options: LoopOptions, reach: iterable.Reach, with_prologue: bool
) -> Plan:
    """Return the best of `plain` and the plans with a prologue, or with dict entries and columns rewritten."""
    loop = plain.loop
    best = _with_prologue(planner, plain, facts, options, reach) if with_prologue else plain
    if not plain.cost:
        return best
    alone = planner.reached_only_by_name()
    body, entries = with_own_entries(loop.body, facts, alone, plain.carried)
    body, columns = with_read_columns(body, facts, alone, plain.carried)
    if not (entries or columns):
        return best
    facts.stand_ins.update({each.stand_in: each.copy for each in columns})
    planner = Planner(altered(loop, body=body), facts, options, reach)
    looser = planner.plan()
    other = _with_prologue(planner, looser, facts, options, reach) if with_prologue else looser
    stand_ins = entries | {each.stand_in: each.variable for each in columns}
    in_kernel = {*looser.carried, *(name for step in other.steps for name in step.binds)}
    in_kernel |= usage(*other.prologue.body).binds if other.prologue else set()
    gains = other.cost < plain.cost and other.cost <= best.cost
    if not gains or (other.risky and entries) or not in_kernel.isdisjoint(stand_ins):
        return best
    return replace(other, columns=columns, stand_ins=stand_ins)


def _with_prologue(planner: Planner, plain: Plan, facts: Facts, options: LoopOptions, reach: iterable.Reach) -> Plan:
    """Return a plan with a prologue if that is better than `plain`, with as few variables in it as will do."""
    loop = plain.loop
    if not (given := planner.candidates(plain)):
        return plain
    moving = given.readers & early.moving_readers(given.effects)
    if not (given.draws or moving or plain.breaks or (plain.cost and (given.variables or given.readers))):
        return plain

    def plan_with_prologue(variables: set[str]) -> Plan:
        """Return the plan whose prologue takes as many of these variables as it can, or else `plain`."""
        if not (
            prologue := peel(loop, replace(given, variables=variables), takes_breaks=options.job.errors == "raise")
        ):
            return plain
        plan = Planner(altered(loop, body=prologue.rest), facts, options, reach, prologue.values).plan()
        plan.temporaries = [name for name in plan.temporaries if name not in prologue.variables - prologue.refitted]
        if prologue.draws and draws_in_calls(
            plan.steps, facts
        ):  # the steps' draws would come after those of later items
            return plain
        return replace(plan, prologue=prologue, kernel_uses=plan.kernel_uses | usage(*prologue.body).reads)

    def shortfall(plan: Plan) -> tuple[int, ...]:
        """Return a sort key by which a better plan is smaller."""
        draws, readers = (plan.prologue.draws, plan.prologue.readers) if plan.prologue else ({}, set())
        return len(moving - readers), -len(draws), bool(plan.breaks), plan.cost

    best = plan_with_prologue(given.variables)
    takes_all_work = plain.work and not (best.work or best.cost or given.draws or moving)  # as a slow `break` test may
    if shortfall(best) >= shortfall(plain) or takes_all_work:
        return plain
    counters = {name for name in given.variables if type(facts.value(name)) is int}  # free to keep in a prologue
    for name in (
        sorted(best.prologue.variables - best.prologue.readers - counters)[: spare_walks(loop.body)]
        if best.prologue
        else ()
    ):
        fewer = plan_with_prologue(best.prologue.variables - given.readers - {name}) if best.prologue else best
        best = min(fewer, best, key=shortfall)
    return best
