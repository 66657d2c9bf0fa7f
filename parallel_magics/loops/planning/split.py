"""Splits a loop's body into the code that runs in workers and the ordered steps that run in the kernel.

Control flow stays in the worker unless it depends on a variable that stays in the kernel. Where the worker comes to an
ordered statement, it records the step's number and the values that the step needs; the kernel plays the record.
"""

import ast
import builtins
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.carried import Uses
from parallel_magics.loops.analysis.copying import altered
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.files import Files
from parallel_magics.loops.analysis.traces import changes_argument
from parallel_magics.loops.analysis.usage import callee, calls_in, jumps, placed, sure_if_true, usage, walk_scope
from parallel_magics.loops.planning import shortcuts
from parallel_magics.loops.planning.steps import Reason, Step
from parallel_magics.loops.planning.subexpressions import Cutter, only_opens


@dataclass
class Flow:
    """What the `Splitter` knows about the variables at one point of an iteration."""

    held: dict[str, Reason]  # variables whose current value may be in the kernel
    assigned: set[str]  # those that this iteration is sure to have assigned
    skipped: Reason | None = None  # an ordered statement may have left the iteration
    dead: bool = False  # this point cannot be reached: it follows a `break`, `continue` or `raise`

    def copy(self) -> "Flow":
        return Flow(held=dict(self.held), assigned=set(self.assigned), skipped=self.skipped, dead=self.dead)

    def become(self, flows: Iterable["Flow"]) -> None:
        """Set this to what is known where the given paths of control flow meet."""
        flows = list(flows)
        live = [flow for flow in flows if not flow.dead] or flows
        self.held = {name: reason for flow in live for name, reason in flow.held.items()}
        self.assigned = set.intersection(*(flow.assigned for flow in live))
        self.skipped = next((flow.skipped for flow in live if flow.skipped), None)
        self.dead = all(flow.dead for flow in flows)


@dataclass
class SplitterInput:
    """What the `Splitter` needs to know about a loop and its variables."""

    effects: Effects
    uses: Uses
    files: Files
    carried: dict[str, str]  # the variables that stay in the kernel, each with the reason
    bound: set[str]  # the iteration's own variables, its targets among them
    targets: set[str]
    private: set[str]
    constant: set[str]  # targets that cannot change
    viewed: set[str]  # the kernel's variables of which the iteration holds parts
    made_in_kernel: set[str]  # variables that the kernel must compute itself, since their values cannot be sent
    from_worker: set[str]  # variables that may hold an object which came from the worker
    added_to_by_calls: set[str]  # with threads: variables that functions add to, between the steps
    in_threads: bool  # a step then runs later, on the iteration's own objects and not on copies


class _Lengths(NamedTuple):
    """The lengths of a `Splitter`'s `steps` and `_taken` at one moment, to find or undo what was added since."""

    steps: int
    taken: int


_EARLIER = "it may hold a value from an earlier iteration"
_OF_THE_PROCESS = frozenset({"id", "hash"})  # builtins whose results differ from one process to another
_MOST_PASSES = 16  # passes over an inner loop; a loop that needs more runs in the kernel as a whole


def _recorded(name: str) -> str:
    """Return the key in `Flow.held` which marks that a step has yet to read this variable's object."""
    return f"{name}, as a step has it"


def _handed_on(step: Step) -> set[str]:
    """Return the variables whose objects, or parts of them, the step receives."""
    paths = (part for part in step.subexpressions if isinstance(part, ast.Attribute | ast.Subscript))
    return {*step.exports, *usage(*paths).reads}


class Splitter:
    """Walks a loop's body, and puts a step in place of each statement that must run in the kernel."""

    def __init__(self, body: list[ast.stmt], setting: SplitterInput) -> None:
        self.setting = setting
        self.steps: list[Step] = []
        self.exposed: set[str] = set()  # variables that may be read before the iteration assigns them
        self.risky = False  # the kernel may change the iteration's objects
        self._taken: list[tuple[str, Reason]] = []  # an entry for each time that a variable moved to the kernel
        self._exits: list[list[Flow]] = []  # the flows at `break` and `continue`, for each inner loop
        self._modes: list[ast.withitem] = []  # enclosing managers like `no_grad()`, which a step enters again
        # Nested blocks are walked repeatedly. Reusing earlier findings keeps the work from doubling at each level.
        self._held_in: dict[ast.stmt, dict[str, Reason]] = {}  # what each inner loop hands to the kernel
        self._with_steps: dict[ast.stmt, dict[str, Reason]] = {}  # the same for each statement that has a step
        self._changeable = setting.from_worker - setting.constant
        start = setting.targets | setting.private
        self.body = self._block(
            body, Flow(held={name: Reason(name, _EARLIER) for name in setting.bound - start}, assigned=start)
        )

    def _mark(self) -> _Lengths:
        """Return a bookmark for the `_since` methods, which look at what has been added after it."""
        return _Lengths(len(self.steps), len(self._taken))

    def _held_since(self, mark: _Lengths) -> dict[str, Reason]:
        """Return the variables that have moved to the kernel since `mark`, with the reasons."""
        return dict(self._taken[mark.taken :])

    def _leaving_since(self, mark: _Lengths) -> Reason | None:
        """Return the reason of the first step since `mark` that may skip the statements after it, or None."""
        return next((step.reason for step in self.steps[mark.steps :] if step.leaves), None)

    def _fallible_since(self, mark: _Lengths) -> Reason | None:
        """Return the reason of the first step since `mark` that may raise, or None."""
        return next((step.reason for step in self.steps[mark.steps :] if step.hashed is None), None)

    def _block(self, statements: list[ast.stmt], flow: Flow) -> list[ast.stmt]:
        return [self._statement(statement, flow) for statement in statements]

    def _statement(self, node: ast.stmt, flow: Flow) -> ast.stmt:
        """Return the worker's version of a statement: itself, with steps inside it if needed, or one step.

        Each handler returns either the split statement, or the `Reason` why all of it must be ordered.
        """
        if flow.skipped:
            return self._order(node, flow, flow.skipped, cut=False)
        handler, mark = _HANDLERS.get(type(node)), self._mark()
        before = flow.copy() if handler else flow
        outcome = (handler or Splitter._simple)(self, node, flow)
        if isinstance(outcome, Reason):
            del self.steps[mark.steps :], self._taken[mark.taken :]
            vars(flow).update(vars(before))
            order: Callable[..., ast.stmt] = self._ordered_try if isinstance(node, ast.Try) else self._order
            outcome = order(node, flow, outcome)
        self._with_steps.pop(node, None)
        if len(self.steps) > mark.steps:
            self._with_steps[node] = self._held_since(mark)
        return outcome

    def _obstacle(self, flow: Flow, *nodes: ast.AST | None) -> Reason | None:
        """Return why these nodes cannot be evaluated in a worker, or None if they can."""
        found, carried = usage(*nodes), self.setting.carried
        reach = self.setting.uses.reach(found.reads) | {name: name for name in sorted(found.binds) if name in carried}
        for name, through in reach.items():
            if reason := Reason(name, carried[name]) if name in carried else flow.held.get(name):
                return reason if through == name else reason._replace(why=f"{reason.why}; `{through}` uses it")
        for node in filter(None, nodes) if self.setting.in_threads else ():
            for write in self.setting.effects.writes(node):  # an earlier step may have yet to read the object
                if reason := flow.held.get(_recorded(write.root)):
                    return reason
            for call in calls_in(node):
                held = [flow.held[key] for key in map(_recorded, sorted(usage(call).reads)) if key in flow.held]
                if held and changes_argument(call, self.setting.effects.facts):
                    return held[0]
        for name in sorted(found.reads & self.setting.added_to_by_calls):
            return Reason(name, "a call adds to it, in order")
        for name in () if self.setting.in_threads else sorted(found.reads & _OF_THE_PROCESS):
            if self.setting.effects.values_of(ast.Name(name))[0] is vars(builtins)[name]:
                return Reason("", f"a worker's `{name}` is not the kernel's")
        why = self.setting.files.obstacle(nodes, reach)
        return Reason("", why) if why else None

    def _run_in_worker(self, flow: Flow, *nodes: ast.AST | None) -> None:
        """Update `flow` for code that the worker runs."""
        found = usage(*nodes)
        self._assign(flow, found.sure)
        for name in found.deletes - found.sure:
            flow.assigned.discard(name)
            self._hold(flow, name, Reason(name, "it may have been deleted"))

    def _assign(self, flow: Flow, names: Collection[str]) -> None:
        """Record that the worker has assigned these variables, so that their values are no longer in the kernel."""
        flow.assigned.update(names)
        for name in names:
            flow.held.pop(name, None)
            flow.held.pop(_recorded(name), None)

    def _hold(self, flow: Flow, name: str, reason: Reason) -> None:
        """Record that the variable's current value may be in the kernel from here on."""
        flow.held[name] = reason
        self._taken.append((name, reason))

    def _simple(self, node: ast.stmt, flow: Flow) -> ast.stmt | Reason:
        """Leave a statement with no handler of its own to the worker, or return why it must be ordered."""
        if reason := self._obstacle(flow, node):
            return reason
        if isinstance(node, ast.Break) and not self._exits:
            step = self._order(node, flow, Reason("", "it ends the loop"))
            flow.skipped, flow.dead = None, True
            return ast.copy_location(ast.If(ast.Constant(True), [step, node], []), node)
        self._run_in_worker(flow, node)
        if isinstance(node, ast.Break | ast.Continue) and self._exits:
            self._exits[-1].append(flow.copy())
        flow.dead = flow.dead or isinstance(node, ast.Break | ast.Continue | ast.Raise)
        return node

    def _if(self, node: ast.If, flow: Flow) -> ast.stmt | Reason:
        """Split the branches of an `if`, or return why all of it must be ordered."""
        if reason := self._obstacle(flow, node.test):
            return reason
        self._run_in_worker(flow, node.test)
        other = flow.copy()
        self._assign(flow, sure_if_true(node.test))
        split = ast.If(node.test, self._block(node.body, flow), self._block(node.orelse, other))
        flow.become([flow, other])
        return ast.copy_location(split, node)

    def _match(self, node: ast.Match, flow: Flow) -> ast.stmt | Reason:
        """Split the cases of a `match`, or return why all of it must be ordered."""
        headers = [ast.match_case(case.pattern, case.guard, []) for case in node.cases]
        if reason := self._obstacle(flow, node.subject, *headers):
            return reason
        self._run_in_worker(flow, node.subject)
        flows = [flow.copy() for _ in node.cases]
        cases = []
        for case, inner in zip(node.cases, flows, strict=True):
            self._run_in_worker(inner, case.pattern, case.guard)
            cases.append(altered(case, body=self._block(case.body, inner)))
        catches_all = isinstance(last := headers[-1].pattern, ast.MatchAs) and not (last.pattern or headers[-1].guard)
        flow.become(flows if catches_all else [flow, *flows])
        return ast.copy_location(ast.Match(node.subject, cases), node)

    def _for(self, node: ast.For | ast.While, flow: Flow) -> ast.stmt | Reason:
        """Split the body of an inner `for` or `while` loop, or return why all of it must be ordered."""
        if isinstance(node, ast.For):
            if reason := self._obstacle(flow, node.iter):
                return reason
            self._run_in_worker(flow, node.iter)
        header = node.target if isinstance(node, ast.For) else node.test
        mark, split, held = self._mark(), altered(node), self._held_in.setdefault(node, {})
        for name, known in held.items():
            if name not in flow.held:
                self._hold(flow, name, known)
        for passes in itertools.count(1):  # until what one pass hands to the kernel is known at the start of the next
            del self.steps[mark.steps :]
            if reason := self._obstacle(flow, header):
                return reason
            inner = flow.copy()
            self._assign(inner, usage(header).sure | sure_if_true(header))
            self._exits.append([])
            split.body = self._block(node.body, inner)
            exits = self._exits.pop()
            if reason := self._leaving_since(mark):
                return reason
            taken = {name: reason for name, reason in self._taken[mark.taken :] if name not in flow.held}
            flow.assigned -= usage(node).deletes
            if not taken:
                break
            if passes == _MOST_PASSES:
                return taken.popitem()[1]
            flow.held |= taken
            held |= taken
        items = shortcuts.known_items(node, self.setting.effects, self.setting.carried)
        flow.become([inner, *exits] if isinstance(items, list | tuple | dict | range | str) and items else [flow])
        flow.dead = False
        if node.orelse:
            broken = flow.copy()
            split.orelse = self._block(node.orelse, flow)
            flow.become([flow, *(broken for jump in jumps(node.body) if isinstance(jump, ast.Break))])
        return split

    def _with(self, node: ast.With, flow: Flow) -> ast.stmt | Reason:
        """Split the body of a `with`, or return why all of it must be ordered, as when a step needs the manager."""
        if reason := self._obstacle(flow, *node.items):
            return reason
        self._run_in_worker(flow, *node.items)
        before, mark = flow.copy(), self._mark()
        made = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        kinds, effects = list(map(callee, made)), self.setting.effects
        modes = [
            ast.withitem(call, None)
            for call in made
            if Effect.SETS_MODE in effects.of(call) and self.setting.bound.isdisjoint(usage(call).reads)
        ]
        outer, self._modes = self._modes, self._modes + modes
        split = ast.copy_location(ast.With(node.items, self._block(node.body, flow)), node)
        self._modes = outer
        harmless = len(modes) + kinds.count("open") == len(node.items)
        for step in self.steps[mark.steps :]:  # a step runs in the kernel, outside the worker's `with`
            needs_manager = not usage(*node.items).binds.isdisjoint(step.exports)
            fails = "suppress" in kinds and step.hashed is None
            if needs_manager or fails or not (harmless or shortcuts.ignores_managers(step, node, effects)):
                return step.reason
        if "suppress" in kinds:
            before.held |= self._held_since(mark)
            flow.become([before, flow])
        return split

    def _try(self, node: ast.Try | ast.TryStar, flow: Flow) -> ast.stmt | Reason:
        """Split the blocks of a `try`, or return why it must be ordered, as when a step in its body may raise."""
        before, mark, split = flow.copy(), self._mark(), altered(node)
        if reason := self._obstacle(flow, *(handler.type for handler in node.handlers)):
            return reason
        split.body = self._block(node.body, flow)
        if reason := self._fallible_since(mark):
            return reason
        before.held |= self._held_since(mark)
        before.assigned -= usage(node).deletes
        split.orelse, split.handlers, flows = self._block(node.orelse, flow), [], [flow]
        for handler in node.handlers:
            flows.append(inner := before.copy())
            if handler.name in self.setting.carried:
                return Reason(handler.name, self.setting.carried[handler.name])
            self._assign(inner, [handler.name] if handler.name else [])
            first = len(self.steps)
            split.handlers.append(altered(handler, body=self._block(handler.body, inner)))
            if step := next(
                (it for it in self.steps[first:] if self.setting.effects.may_use_exception(it.kernel)), None
            ):
                return step.reason
            self._run_in_worker(inner, ast.Name(handler.name, ast.Del()) if handler.name else None)
        flow.become(flows)
        if node.finalbody:
            if reason := self._fallible_since(mark):
                return reason
            before.held |= self._held_since(mark)  # `finally` also runs after an exception at any point
            mark = self._mark()
            split.finalbody = self._block(node.finalbody, before)
            if reason := self._leaving_since(mark):
                return reason
            self._assign(flow, before.assigned - before.held.keys() - flow.assigned)
            flow.held |= self._held_since(mark)
        return split

    def _ordered_try(self, node: ast.Try, flow: Flow, reason: Reason) -> ast.stmt:
        """Make a step of a `try` whose ordered statements may raise. The worker still runs the start of its body."""
        inner, prelude, mark = flow.copy(), list[ast.stmt](), self._mark()
        for statement in node.body:
            if statement in self._with_steps:
                self._taken += self._with_steps[statement].items()
                break
            trial = inner.copy()
            split = self._statement(statement, trial)
            if len(self.steps) > mark.steps or (node.finalbody and any(jumps([statement]))):
                del self.steps[mark.steps :]
                break
            prelude.append(split)
            inner = trial
        rest, cutter = node.body[len(prelude) :], self._cutter(inner)
        cutter.may_raise = True
        first = [cutter.statement(rest[0], self._keeps_call(rest[0]))] if rest else []
        resume = placed(ast.parse("_pm_unwrap(_pm_prelude)").body[0], node)
        kernel = altered(node, body=[resume, *first, *rest[1:]])
        flow.held |= self._held_since(mark)
        flow.assigned -= usage(*node.body).deletes
        step = self._record(node, kernel, cutter.subexpressions, flow, reason)
        step.prelude = prelude
        return step

    def _cutter(self, flow: Flow) -> Cutter:
        """Return a `Cutter` that moves to the worker what a worker can evaluate at this point of the iteration."""
        return Cutter(lambda part: not self._obstacle(flow, part), self.setting.effects, self._changeable)

    def _keeps_call(self, node: ast.stmt) -> bool:
        """Return whether the statement assigns a variable whose value the kernel must compute itself."""
        return not self.setting.made_in_kernel.isdisjoint(usage(node).binds)

    def _order(self, node: ast.stmt, flow: Flow, reason: Reason, cut: bool = True) -> Step:
        """Make a step of a statement. With `cut`, the worker evaluates those of its subexpressions that it can."""
        cutter = self._cutter(flow)
        kernel = cutter.statement(node, self._keeps_call(node)) if cut else node
        step = self._record(node, kernel, cutter.subexpressions, flow, reason)
        step.preceded = cutter.read_in_turn.union(cutter.preceded if step.hashed is None else ())
        return step

    def _record(
        self, node: ast.stmt, kernel: ast.stmt, subexpressions: list[ast.expr], flow: Flow, reason: Reason
    ) -> Step:
        """Create the `Step` for an ordered statement, and update `flow` with what the step does in the kernel."""
        setting, step, found = self.setting, ast.copy_location(Step(), node), usage(kernel)
        reads = setting.uses.reach(found.reads).keys()
        step.original, step.subexpressions, step.reason = node, subexpressions, reason
        costly = [call for call in calls_in(kernel) if not setting.effects.is_known_call(call)]
        step.cost = shortcuts.cost(kernel, setting.effects)
        step.blocker = (
            not flow.skipped and next(filter(None, (self._obstacle(flow, c) for c in costly)), None)
        ) or reason
        step.kernel = ast.copy_location(ast.With(self._modes, [kernel]), node) if self._modes else kernel
        step.is_quiet = shortcuts.is_inert(kernel, setting.effects)
        step.binds = found.binds | (setting.uses.rebinds(found.reads) & setting.bound)
        # If the step raises, only the kernel knows whether it had come to a `:=`, so it must have the earlier value.
        midway = usage(*(each.target for each in walk_scope(kernel) if isinstance(each, ast.NamedExpr))).binds
        overwritten = set() if flow.skipped else found.sure - midway
        own = setting.bound.intersection(reads | (step.binds - overwritten))
        step.exports = sorted(name for name in own if name not in setting.carried)
        step.assigned = {name for name in own if name in flow.assigned and name not in flow.held}
        step.hashed = shortcuts.keys_if_infallible(kernel, setting.effects, step.assigned)
        step.leaves = any(jumps([node] if isinstance(node, ast.Break | ast.Continue) else [kernel])) or any(
            isinstance(part, ast.Raise) for part in walk_scope(node)
        )
        self.steps.append(step)
        if setting.in_threads and step.hashed is None:
            for name in sorted(_handed_on(step) & self._changeable):
                self._hold(flow, _recorded(name), Reason(name, f"line {node.lineno} must see it as it was"))
        self.exposed |= setting.bound.intersection(reads) - flow.assigned
        if self._may_change_own(kernel, reads, bool(subexpressions)):
            self.risky = True
            for name in sorted(setting.bound - setting.constant - setting.private - flow.held.keys()):
                self._hold(flow, name, Reason(name, f"line {node.lineno} may change it, in the kernel"))
        for name in sorted(step.binds):
            kept = flow.held.get(name) if name in reads else None
            root = step.blocker.root or step.blocker.variable
            self._hold(flow, name, kept or Reason(name, f"line {node.lineno} sets it, in the kernel", root))
        flow.assigned -= found.deletes
        flow.assigned |= found.sure
        if step.leaves:
            flow.skipped = Reason(reason.variable, f"line {node.lineno}, which is ordered, may skip this line")
        return step

    def _may_change_own(self, kernel: ast.stmt, reads: Collection[str], has_subexpressions: bool) -> bool:
        """Return whether a step may change an object that the worker also holds, and could read afterwards."""
        setting = self.setting
        opened = usage(*kernel.items).binds if isinstance(kernel, ast.With) and only_opens(kernel) else set()
        for write in setting.effects.writes(kernel):
            if write.root in setting.from_worker and write.root not in opened:
                return True
            if write.root.startswith("_pm_part") or (
                write.root in setting.viewed and shortcuts.is_deep(write, setting.effects)
            ):
                return True
        given = has_subexpressions or not setting.bound.intersection(reads) <= setting.constant
        return given and any(map(setting.effects.is_users_call, calls_in(kernel)))


_HANDLERS: dict[type, Callable[[Splitter, Any, Flow], ast.stmt | Reason]] = {
    ast.If: Splitter._if,
    ast.Match: Splitter._match,
    ast.For: Splitter._for,
    ast.While: Splitter._for,
    ast.With: Splitter._with,
    ast.Try: Splitter._try,
    ast.TryStar: Splitter._try,
}
