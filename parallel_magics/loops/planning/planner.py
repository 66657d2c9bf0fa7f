"""Makes a plan for one version of a loop's body, from facts about the notebook's variables. Nothing is run."""

import ast
import bisect
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from parallel_magics.errors import UnsafeLoop
from parallel_magics.loops.analysis import calls, early, guesses, iterable
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.carried import Carried, Uses
from parallel_magics.loops.analysis.copying import replaced
from parallel_magics.loops.analysis.draws import seeded_draws
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import UNKNOWN, Facts, is_immutable
from parallel_magics.loops.analysis.files import Files
from parallel_magics.loops.analysis.slots import SlotFinder, Slots, known_lengths, slot_name
from parallel_magics.loops.analysis.usage import (
    bound_by,
    calls_in,
    children,
    lookups,
    own_calls,
    target_names,
    usage,
    walk,
    walk_scope,
)
from parallel_magics.loops.analysis.visible_changes import changed_objects, changes_unknown_object
from parallel_magics.loops.planning import awaits, shortcuts
from parallel_magics.loops.planning.plan import FORCED, Plan
from parallel_magics.loops.planning.prologue.plan import PrologueChoices
from parallel_magics.loops.planning.split import Splitter, SplitterInput
from parallel_magics.loops.planning.steps import Step
from parallel_magics.loops.planning.templates import expression
from parallel_magics.options import LoopOptions
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of


class Planner:
    """Makes a plan, by splitting the body again and again until no further variable has to stay in the kernel."""

    def __init__(
        self, loop: ast.For, facts: Facts, options: LoopOptions, reach: iterable.Reach, given: Sequence[str] = ()
    ) -> None:
        """Prepare to plan `loop`. `given` names the values that the prologue sends with each item."""
        ast.fix_missing_locations(loop)
        self._loop, self._facts, self._reach, self._options, self._given = loop, facts, reach, options, list(given)
        self._usage = usage(*loop.body)
        self._targets = list(dict.fromkeys(target_names(loop.target)))
        self._private = {name for name in options.job.private if name in facts.variables} - set(self._targets)
        self._bound = self._usage.binds | {*self._targets, *given} | self._private
        # Variables that must stay in the kernel whatever `Carried` finds, each with the reason.
        self._forced = dict.fromkeys(self._usage.binds_later, "a function in the loop assigns it")
        self._forced |= facts.changed_by_calls | dict.fromkeys(options.ordered, FORCED)
        self._made_in_kernel = {*options.ordered, *facts.changed_by_calls}
        self._exposed: set[str] = set()  # variables that may be read before the iteration assigns them
        self._kernel_paths: dict[str, int] = {}  # paths that steps write, each with the first line affected

    def _learnt(self) -> object:
        """Return a value that changes whenever a split reveals something new."""
        return len(self._forced), len(self._exposed), dict(self._kernel_paths)

    def plan(self) -> Plan:
        """Return the plan. One split may force more variables into the kernel, so repeat until nothing changes."""
        while True:
            known = self._learnt()
            self._analyse()
            plan, splitter = self._best_split()
            self._learn(splitter)
            self._order_clocks(plan)
            if known == self._learnt():
                plan.kernel_files = self._files.of_kernel(self._followed_by_calls(plan))
                return plan

    def _followed_by_calls(self, plan: Plan) -> list[ast.stmt]:
        """Return the ordered statements after which a worker may still make a call that uses a file."""
        made = [call for call in calls_in(*plan.workers_side()) if not self._effects.is_known_call(call)]
        last = max((call.lineno for call in made), default=0)
        loops = [each for each in walk_scope(*plan.body) if isinstance(each, ast.For | ast.While)]
        last = max([last, *(each.end_lineno or 0 for each in loops if each.lineno <= last)])
        return self._facts.with_functions([step.original for step in plan.steps if step.lineno <= last])

    def candidates(self, plan: Plan) -> PrologueChoices | None:
        """Return what may go into a prologue, given the plan without one, or None if a prologue would gain nothing."""
        effects, carried, facts, job = self._effects, self._carried, self._facts, self._options.job
        draws = seeded_draws(effects) if job.seed is None else {}
        if not (draws or plan.cost or plan.breaks or early.moving_readers(effects)):
            return None
        fixed = self._forced.keys() | self._private | set(self._targets) | self._reach.variables
        fixed |= {name for name in carried.writes if id(facts.value(name)) in self._reach.objects}
        fixed |= {name for name, writes in carried.writes.items() if any(each.is_later for each in writes)}
        variables, readers = set[str](), set[str]()
        if job.errors == "raise":  # otherwise the prologue could not know which iterations are left out
            readers = early.readers(self._loop.body, facts, effects, plan.carried) - fixed
            rebound = {name for name in self._exposed - carried.writes.keys() if facts.value(name) is not UNKNOWN}
            copyable = {name for name in carried.writes if early.can_be_copied(facts.value(name))}
            variables = (rebound | copyable) - {*carried.aliases, *carried.aliases.values(), *fixed, *readers}
            variables = {name for name in variables if not facts.survey(name).obstacle}
        barred = plan.carried.keys() | self._exposed | self._private
        return PrologueChoices(facts, effects, self._uses, variables, readers, draws, barred)

    def reached_only_by_name(self) -> set[str]:
        """Return the variables that the body changes, and whose objects no function or other variable reaches.

        Only for these is it safe to try a plan that treats a dict's entries or a dataframe's columns separately.
        """
        return set(self._carried.unshared(self._facts, self._forced)) - self._bound

    def only_assigned(self) -> dict[str, guesses.Parts]:
        """Return the outer variables that the body changes only as in `config.lr = lr`, with the parts it assigns.

        A second plan can guess that workers may assign these on their own copies, and so leave less to the kernel.
        """
        found = guesses.only_assigned(self._carried.writes, self._effects)
        return {name: parts for name, parts in found.items() if name not in self._forced and name not in self._bound}

    def with_guessed_skip(self, plan: Plan) -> tuple[list[ast.stmt], guesses.Skip | None]:
        """Return the body with a test like `if x in seen: continue` made on copies, and the `Skip` that describes it.

        A plan for that body may leave less to the kernel. The body is unchanged, and the `Skip` is None, if there is no
        such test or it reads a variable that is forced into the kernel.
        """
        body, skip = guesses.with_guessed_skip(self._loop.body, self._facts, self._effects, plan.carried)
        return (body, skip) if skip and self._forced.keys().isdisjoint(skip.copies) else (self._loop.body, None)

    def _analyse(self) -> None:
        """Work out which variables must stay in the kernel, from what has been learnt so far."""
        loop, facts, rebound = self._loop, self._facts, self._usage.binds | self._usage.binds_later
        self._effects = effects = Effects(loop.body, facts, self._bound, set(self._exposed))
        self._files = Files(loop, facts, effects, dict(self._kernel_paths))
        self._uses = uses = Uses(loop.body, facts, self._bound - self._private)
        self._carried = carried = Carried(loop.body, facts, effects, uses, self._private)
        self._own_key = own_key = iterable.check(loop, self._reach, facts, carried, rebound)
        for name in list(carried.reasons):
            if name in self._targets:
                if carried.aliases.get(name) in own_key and not self._facts.survey(name).obstacle:
                    del carried.reasons[name], carried.aliases[name]
            elif name in self._bound:  # the splitter follows these from line to line
                del carried.reasons[name]
        carried.reasons |= self._forced
        for target in self._targets:
            for name in sorted(uses.reach([target]).keys() & carried.reasons.keys()):
                carried.reasons.setdefault(target, f"its class uses `{name}`, which stays in the kernel")

    def _best_split(self) -> tuple[Plan, Splitter]:
        """Split the body, with the kernel reading container elements in advance if that moves work to workers.

        Such reads are otherwise avoided, since an item may have to wait for an earlier item's write.
        """
        fixed = usage(self._loop.iter).reads - self._bound - self._carried.reasons.keys()
        fixed -= {
            name
            for each in self._carried.names
            if each not in self._uses.skipped
            for name in self._facts.survey(each).reads
        }
        lengths = known_lengths(self._effects.index, self._facts, fixed)
        plain = self._split(lengths, Slots())
        if not plain[0].cost:
            return plain
        slots = SlotFinder(self._loop.body, self._facts, self._effects, self._carried, self._targets).find(self._forced)
        if not slots.reads:
            return plain
        reads = {read.node: expression(text, read.node) for read, text in zip(slots.reads, slots.texts(), strict=True)}
        prefetched = self._split(lengths | reads, slots)
        return prefetched if prefetched[0].cost < plain[0].cost else plain

    def _split(self, known: dict[Any, Any], slots: Slots) -> tuple[Plan, Splitter]:
        """Split the body once, and return the plan with the `Splitter` that made it.

        `known` maps nodes of the body to replacements that a worker can evaluate, such as an element read in advance.
        """
        facts, carried, reasons = self._facts, self._carried, self._carried.reasons
        body = replaced(self._loop.body, known)
        slot_names = [*self._given, *map(slot_name, range(len(slots.reads)))]
        bound, targets = self._bound | set(slot_names), {*self._targets, *slot_names}
        effects = Effects(body, facts, bound, self._exposed) if known else self._effects
        constant = {name for name in facts.first if name not in self._usage.binds and is_immutable(facts.value(name))}
        viewed = self._own_key | {access.container for access in slots.writes}
        setting = SplitterInput(
            effects=effects,
            uses=self._uses,
            files=self._files,
            carried=reasons,
            bound=bound,
            targets=targets,
            private=self._private,
            constant=constant,
            viewed=viewed,
            made_in_kernel=self._made_in_kernel,
            from_worker=targets | self._assigned_plainly(body),
            added_to_by_calls=_added_to_by_calls(facts) if facts.in_threads else set(),
            in_threads=facts.in_threads,
        )
        splitter = Splitter(body, setting)
        steps = splitter.steps
        body = self._files.with_reports(splitter.body)
        in_worker = [*body, *(part for step in steps for part in step.workers_part())]
        slots = replace(slots, paths=self._files.own_paths(in_worker))
        own = self._usage.binds - reasons.keys() - self._private
        in_kernel = own & (splitter.exposed | {name for step in steps for name in step.binds})
        sent = [name for name in self._targets if name not in reasons]
        plan = Plan(
            loop=self._loop,
            body=body,
            steps=steps,
            carried=reasons,
            sent_targets=sent + slot_names,
            whole_item=sent == self._targets and not slot_names,
            slots=slots,
            bound=bound,
            rebound=self._usage.binds,
            private=self._private,
            handed_over=sorted(in_kernel & usage(*in_worker).binds),
            temporaries=sorted(name for name in own - in_kernel if not name.startswith("_pm_")),
            deleted=self._usage.deletes,
            changed={name: objects for name, objects in carried.changed.items() if name not in viewed},
            paths={name: [w.path for w in writes] for name, writes in carried.writes.items() if name not in viewed},
            dataframes=carried.dataframes(facts),
            risky=splitter.risky,
            cost=sum(step.cost for step in steps),
            work=sum(shortcuts.cost(part, effects) for part in in_worker),
            uses=set(carried.names),
            kernel_uses=set(self._uses.reach(usage(*(step.kernel for step in steps)).reads)),
        )
        made = calls_in(*(step.kernel for step in steps))
        plan.makes_calls = not all(map(effects.is_known_call, own_calls(*in_worker)))
        plan.makes_calls |= bool(awaits.first_in(in_worker))
        plan.makes_calls |= not all(calls.is_data(facts.value(n)) for n in usage(*in_worker).reads)
        plan.hides_changes = splitter.risky or not all(map(effects.is_known_call, made))
        plan.hides_changes = plan.hides_changes or _changes_something(facts.called_by([step.kernel for step in steps]))
        plan.quiet = not plan.hides_changes and not any(Effect.SHOWS in effects.of(call) for call in made)
        _mark_settled(plan.body, effects, changes_later=False)
        plan.careful = not all(step.settled for step in steps) or bool(self._private)
        return plan, splitter

    def _assigned_plainly(self, body: list[ast.stmt]) -> set[str]:
        """Return the iteration's variables, except running totals that only augmented assignments like `+=` change.

        Such a total never holds an object that came from the worker.
        """
        totals = {node.target for node in walk_scope(*body) if isinstance(node, ast.AugAssign)}
        plain = set(bound_by(node for node in walk_scope(*body) if node not in totals))
        return self._bound - ({getattr(total, "id", "") for total in totals} - plain - self._private)

    def _learn(self, splitter: Splitter) -> None:
        """Record the further variables and files that this split shows must stay in the kernel."""
        uses, carried = self._uses, self._carried
        self._exposed |= splitter.exposed
        needed = {name for step in splitter.steps for name in step.exports}
        figures, lines = self._assigned_from(Effect.GIVES_FIGURE), sorted(s.lineno for s in self._loop.body)
        seeded = _random_modules(self._loop.body, seeding=True)
        for step in splitter.steps:
            reads = usage(step.kernel).reads
            for path in self._files.written_by(step.original):  # in an inner loop, earlier lines follow it too
                line = lines[bisect.bisect(lines, step.lineno) - 1]
                self._kernel_paths[path] = min(line, self._kernel_paths.get(path, line))
            if private := step.binds & self._private:
                raise UnsafeLoop(
                    f"Line {step.lineno} runs in the kernel ({step.reason}), so it cannot assign `{min(private)}`, "
                    f"which --private gives to the workers. Take `{min(private)}` out of --private."
                )
            for name in uses.rebinds(reads):
                self._forced.setdefault(name, f"a function that line {step.lineno} calls in the kernel assigns it")
            if not set(carried.pyplot).isdisjoint(uses.reach(reads)) or not figures.isdisjoint(step.exports):
                why = f"line {step.lineno} draws on the figure in the kernel"
                for name in [*carried.pyplot, *figures]:
                    self._forced.setdefault(name, why)
        for step in splitter.steps if seeded else ():
            for module in seeded & _random_modules([step.kernel], seeding=False):
                self._forced.setdefault(module, f"the loop seeds it, and line {step.lineno} draws in the kernel")
        for name in needed & self._assigned_from(Effect.GIVES_HANDLE):
            self._forced.setdefault(name, "the kernel needs it, and it cannot be sent")
            self._made_in_kernel.add(name)

    def _order_clocks(self, plan: Plan) -> None:
        """Move reads of the clock to the kernel if all the slow work is there.

        A worker would read the clock long before the work that it is meant to time.
        """
        made, effects = own_calls(*plan.workers_side()), self._effects
        clocks = [call for call in made if not call.args and Effect.READS_CLOCK in effects.of(call)]
        if plan.cost and clocks and plan.work <= sum(shortcuts.cost(call, effects) for call in clocks):
            for name in usage(*clocks).reads - self._bound:
                self._forced.setdefault(name, "its clock times work that runs in the kernel")

    def _assigned_from(self, wanted: Effect) -> set[str]:
        """Return the variables that are assigned the result of a call with the `wanted` effect."""
        assignments = (node for node in walk_scope(*self._loop.body) if isinstance(node, ast.Assign))
        return {name for node in assignments if wanted in self._effects.of(node.value) for name in usage(node).binds}


def _changes_something(code: Callees) -> bool:
    """Return whether the code may change something in a function that no call shows, such as a property's setter."""
    return bool(code.functions) and (changes_unknown_object(code) or any(True for _ in changed_objects(code)))


def _added_to_by_calls(facts: Facts) -> set[str]:
    """Return the lists and counters among the notebook's variables that its functions change."""
    summaries = [names_in(code_of(each)) for each in facts.callees.functions if each.__globals__ is facts.namespace]
    names = {name for each in summaries for name in each.written | (calls.changed_variables(each) & each.read)}
    return {name for name in names if isinstance(facts.namespace.get(name), list | deque | int | float)}


def _random_modules(statements: list[ast.stmt], seeding: bool) -> set[str]:
    """Return the variables through which these statements seed a global generator or, without `seeding`, draw."""
    found = set()
    for call in own_calls(*statements):
        words = [getattr(each, "attr", getattr(each, "id", "")) for each in lookups(call.func)]
        if len(words) > 1 and (words[0].endswith("seed") if seeding else "rand" in " ".join(words)):
            found.add(words[-1])
    return found - {""}


def _mark_settled(nodes: list[Any], effects: Effects, changes_later: bool) -> None:
    """Mark the steps after which no code of the worker's can change an object, by walking that code backwards.

    `changes_later` means that the code which follows `nodes` may change one.
    """
    for node in reversed(nodes):
        if isinstance(node, Step):
            node.settled = not changes_later
        elif isinstance(node, ast.For | ast.While):  # its next pass follows each of its statements
            again = [*node.body, node.test if isinstance(node, ast.While) else node.target]
            source = getattr(node, "iter", None)
            lazy = source is not None and _may_change_between_items(source, effects)
            _mark_settled(children(node), effects, changes_later or lazy or any(_changes(n, effects) for n in again))
        elif not isinstance(node, ast.expr):
            _mark_settled(children(node), effects, changes_later)
        changes_later = changes_later or _changes(node, effects)


def _may_change_between_items(source: ast.expr, effects: Effects) -> bool:
    """Return whether an inner loop's iterable may run code that changes an object, after it has given an item."""
    if isinstance(source, ast.ListComp):  # it has run to its end before the loop gets its first item
        return False
    return effects.has_generators or not all(map(effects.is_pure_call, calls_in(source)))


def _changes(node: ast.AST, effects: Effects) -> bool:
    """Return whether the worker's side of this code, including its steps, may change an object in place."""
    parts = (part for each in walk(node) if isinstance(each, Step) for part in each.workers_part())
    return any(shortcuts.may_change_objects(part, effects) for part in (node, *parts))
