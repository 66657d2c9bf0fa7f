"""Divides a loop's statements between the prologue and the rest of the body."""

import ast
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from parallel_magics.loops.analysis import early, estimators
from parallel_magics.loops.analysis.copying import replaced
from parallel_magics.loops.analysis.draws import place_of
from parallel_magics.loops.analysis.usage import (
    callee,
    calls_in,
    jumps,
    lookups,
    placed,
    reachable,
    target_names,
    usage,
    walk,
)
from parallel_magics.loops.planning.limits import spare_walks
from parallel_magics.loops.planning.prologue.expressions import Hoister, PrologueFlow
from parallel_magics.loops.planning.prologue.plan import ENDED, UNTIL, PrologueChoices, ProloguePlan
from parallel_magics.loops.planning.templates import expression, fill

_Halves = tuple[list[ast.stmt], list[ast.stmt]]  # statements for the prologue, and for the rest of the body
_USUAL_WALKS = 6  # walks over the body that are always allowed, to settle what goes into the prologue
_MOST_PASSES = 16  # passes over an inner loop in one walk; without a limit, each level of nesting could double them


def peel(loop: ast.For, given: PrologueChoices, takes_breaks: bool) -> ProloguePlan | None:
    """Return a prologue with as much of `given` as can go into one together, or None if nothing can.

    With `takes_breaks`, a prologue is tried even if it would only decide where the loop ends by `break`.
    """
    variables, draws, needed = given.variables | given.readers, dict(given.draws), set[str]()
    for _ in range(_USUAL_WALKS + spare_walks(loop.body)):
        if not (variables or draws or takes_breaks):
            break
        prologue = ProloguePlan(variables=variables, readers=given.readers & variables, draws=draws)
        peeler = _Peeler(loop, given, prologue, needed)
        peeler.run()
        if peeler.staying:
            variables, needed = variables - peeler.staying, set()
        elif peeler.staying_generators:
            draws, needed = {at: g for at, g in draws.items() if id(g) not in peeler.staying_generators}, set()
        elif peeler.needed <= needed:
            return prologue if prologue.body else None
        else:
            needed = reachable(peeler.needed, peeler.sources)
    return None


class _Peeler(Hoister):
    """Makes one attempt to divide the body, and records what cannot go into the prologue after all."""

    def run(self) -> None:
        """Fill in the `ProloguePlan`. It is valid only if `staying` and `staying_generators` are empty afterwards."""
        prologue = self._prologue
        self.staying: set[str] = set()  # the variables that cannot go into the prologue after all
        self.staying_generators: set[int] = set()  # the ids of the random generators that cannot go into it either
        self.sources: defaultdict[str, set[str]] = defaultdict(set)  # what the prologue needs for each temporary
        self._passes = Counter[ast.For]()
        self._note_depths()
        known = (self._targets - self._changed_by_rest) | prologue.variables
        prologue.body, prologue.rest = self._block(
            self._body, PrologueFlow(known, set(self._changing), prologue.values)
        )
        prologue.rest = prologue.rest or [ast.copy_location(ast.Pass(), self._loop)]
        if not (self.staying or self.staying_generators):
            self._check_copies()
        reads = (call for call in calls_in(*prologue.body) if early.reader_of(call, self._effects) in prologue.readers)
        prologue.reads = set(map(ast.unparse, reads))

    def _note_depths(self) -> None:
        """Record which estimators are refitted, and how many levels deep the prologue changes each container."""
        prologue = self._prologue
        for node in walk(*self._body):
            name, method = estimators.method_called(node)
            if name in prologue.variables and method in estimators.FITS and not self._effects.is_bound(name):
                prologue.refitted.add(name)
            match node:
                case ast.AugAssign(ast.Name(name)) if name in prologue.variables:
                    if not early.is_scalar(node.value, self._effects, prologue.draws):
                        prologue.depths.setdefault(name, 1)
            if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.Delete) and self._is_quick(node):
                for write in self._effects.writes(node):
                    if write.root in self._changing or _shuffles(write.node):
                        prologue.depths[write.root] = max(len(write.path) + 1, prologue.depths.get(write.root, 0))
        for name in self._changing:
            if estimators.is_estimator(self._given.facts.value(name)):
                prologue.depths[name] = 1

    def _block(self, statements: list[ast.stmt], flow: PrologueFlow) -> _Halves:
        """Divide the statements between the prologue and the rest of the body."""
        first, rest = list[ast.stmt](), list[ast.stmt]()
        for statement in statements:
            for part in _unchained(statement):
                ours, theirs = self._statement(part, flow)
                if ours and not flow.inner:
                    first += fill(f"if {part.lineno} > {UNTIL}: continue", part)
                first += ours
                rest += theirs
        return first, rest

    def _statement(self, node: ast.stmt, flow: PrologueFlow) -> _Halves:
        """Divide a statement by its `_on_` method. If it has none, or that returns None, it stays in the rest."""
        handler = None if flow.blocked else getattr(self, f"_on_{type(node).__name__}", None)
        return (handler and handler(node, flow)) or self._leave(node, [], flow)

    def _on_Assign(
        self, node: ast.Assign | ast.AugAssign | ast.Expr | ast.Delete, flow: PrologueFlow
    ) -> _Halves | None:
        """Put a simple statement in the prologue if it can and should run there; else move only its draws and reads."""
        changes, found = self._changes(node), usage(node)
        is_alias = not self._changed_by_rest.isdisjoint(changes) and not self._has_effect(node)
        may_not_bind = found.binds - found.sure - found.deletes - self._prologue.variables  # a skipped `:=`
        can = self._can(node, flow) and not (is_alias or may_not_bind)
        if can and (self._is_wanted(changes) or (isinstance(node, ast.Expr) and self._is_effect(node.value))):
            return self._take(node, flow)
        known = (flow.known & changes) | found.sure
        halves = self._leave(*self._hoist_all(node, flow, "target", "value", "targets"), flow)
        if can:  # it would be taken if a later line turned out to need it
            flow.known |= known
            for name in changes:
                self.sources[name] |= found.reads
        return halves

    _on_AugAssign = _on_Expr = _on_Delete = _on_Assign

    def _on_Continue(self, node: ast.Continue | ast.Break, flow: PrologueFlow) -> _Halves:
        """Put a `continue` or `break` in both halves. A `break` of the whole loop marks its item as the last."""
        self._prologue.lines[node.lineno] = True
        if isinstance(node, ast.Continue) or flow.inner:
            return [node], [node]
        first, rest = self._give_nothing(node, flow)  # a prologue that gives no value is not run
        return first + fill(f"{ENDED} = True; break", node), rest + fill("continue", node)  # its item is the last

    _on_Break = _on_Continue

    def _on_If(self, node: ast.If, flow: PrologueFlow) -> _Halves | None:
        """Divide an `if` whose test the prologue can evaluate, so that both halves take the same branch."""
        if not self._can(node.test, flow) or not self._prologue.variables.isdisjoint(usage(node.test).binds):
            return self._leave(*self._hoist_all(node, flow, "test"), flow)
        if not self._concerns_prologue(node, flow):
            return None
        self.needed |= usage(node.test).reads
        first, test = self._value(expression("True if TEST else False", node, TEST=node.test), flow)
        self._prologue.texts[ast.unparse(test)] = ast.unparse(node.test)
        self._prologue.lines[node.lineno] = True
        flow.known |= usage(node.test).sure
        bound = self._give(usage(node.test).sure, node, flow)
        other = flow.copy()
        (body, theirs), (orelse, their_else) = self._block(node.body, flow), self._block(node.orelse, other)
        flow.known, flow.stale = flow.known & other.known, flow.stale | other.stale
        flow.blocked |= other.blocked
        nothing = fill("pass", node)
        ours = ast.copy_location(ast.If(test.args[0], body or nothing, orelse), node)
        return [*first, *bound[0], ours], [
            *bound[1],
            ast.copy_location(ast.If(test, theirs or nothing, their_else), node),
        ]

    def _on_Try(self, node: ast.Try, flow: PrologueFlow) -> _Halves | None:
        """Divide the usual way to read to the end: `try: row = next(rows)`, `except StopIteration: break`.

        Any other `try` stays in the rest of the body.
        """
        match node:
            case ast.Try([ast.Assign() as read], [ast.ExceptHandler(kind, None, [ast.Break() as jump])], [], []):
                if self._has_effect(read) and self._can(read, flow) and (kind is None or self._can(kind, flow)):
                    flag, name = self._new_value(flow)
                    (first, rest), (ending, end) = self._take(read, flow), self._on_Continue(jump, flow)
                    handler = ast.ExceptHandler(kind, None, [*fill(f"{name} = True", jump), *ending])
                    ours = ast.Try(first, [ast.copy_location(handler, jump)], fill(f"{name} = False", node), [])
                    self._prologue.lines |= dict.fromkeys((node.lineno, node.handlers[0].lineno), True)
                    return [ast.copy_location(ours, node)], [ast.copy_location(ast.If(flag, end, []), node), *rest]
        return None

    def _on_With(self, node: ast.With, flow: PrologueFlow) -> _Halves | None:
        """Divide the body of a `with no_grad()`. Any other `with` stays in the rest of the body."""
        made = [item.context_expr for item in node.items if not item.optional_vars]
        if len(made) < len(node.items) or not all(isinstance(c, ast.Call) and callee(c) == "no_grad" for c in made):
            return None
        first, rest = self._block(node.body, flow)
        return first, [ast.copy_location(ast.With(node.items, rest or fill("pass", node)), node)]

    def _on_For(self, node: ast.For, flow: PrologueFlow) -> _Halves | None:
        """Divide an inner loop: the prologue runs it too, and records each pass for the rest of the body."""
        targets = set(target_names(node.target))
        clashes = targets & self._given.barred or targets & self._prologue.variables
        if (
            node.orelse
            or clashes
            or not self._can(node.iter, flow)
            or not self._concerns_prologue(node, flow, jumps=False)
        ):
            return self._leave(*self._hoist_all(node, flow, "iter"), flow)
        changes = self._changes(node)
        start = PrologueFlow(
            flow.known | (targets - self._changed_by_rest), flow.stale | (changes & self._prologue.variables), []
        )
        start.inner, start.stale = True, start.stale - self._prologue.readers
        while True:  # until what is unknown after one pass is also unknown at the start of the next
            self._passes[node] += 1
            if self._passes[node] > _MOST_PASSES:
                return None
            inner = start.copy()
            inner.values = []
            first, rest = self._block(node.body, inner)
            if inner.blocked and any(isinstance(jump, ast.Break) for jump in jumps(node.body)):
                return None
            if start.known - targets <= inner.known:
                break
            start.known &= inner.known | targets
        self.needed |= usage(node.iter).reads
        flow.known, flow.stale = flow.known & inner.known, start.stale | inner.stale
        records, name = self._new_value(flow)
        element, values = f"_pm_element{name}", "".join(f"{each}, " for each in inner.values)
        template = f"""
_pm_list{name} = []
for {element} in SOURCE:
  TARGET = {element}
  {" = ".join([*inner.values, "None"])}
  try:
    BODY
    pass
  finally:
    _pm_list{name}.append(({element}, {values}))
{name} = _pm_list{name}"""
        ours = fill(template, node, SOURCE=node.iter, TARGET=node.target, BODY=first)
        self._prologue.texts[ast.unparse(records)] = ast.unparse(node.iter)
        self._prologue.lines.setdefault(node.lineno, False)
        theirs = fill(
            f"for (TARGET, {values}) in RECORDS:\n  BODY\n  pass", node, TARGET=node.target, RECORDS=records, BODY=rest
        )
        return ours, theirs

    def _concerns_prologue(self, node: ast.stmt, flow: PrologueFlow, jumps: bool = True) -> bool:
        """Return whether a compound statement holds anything that the prologue should run.

        Without `jumps`, neither a `break` or `continue` nor a change to a `needed` temporary counts.
        """
        leaves = jumps and any(isinstance(part, ast.Break | ast.Continue) for part in walk(node))
        binds = self._changes(node) if jumps else self._changes(node) - self.needed
        return leaves or self._has_effect(node) or self._is_wanted(binds)

    def _is_wanted(self, names: set[str]) -> bool:
        """Return whether the prologue must follow changes to any of these variables, because it owns or reads them."""
        return any(
            name in self._prologue.variables or name in self._prologue.depths or name in self.needed for name in names
        )

    def _take(self, node: ast.stmt, flow: PrologueFlow) -> _Halves:
        """Put the whole statement in the prologue, and send its results to the rest of the body."""
        found, prologue = usage(node), self._prologue
        changes = self._changes(node)
        self.needed |= found.reads
        flow.known |= found.sure
        flow.known -= found.binds - found.sure - prologue.variables
        flow.stale |= (changes & prologue.variables) - prologue.readers
        prologue.lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), True)
        first, rest = self._give(changes - prologue.variables, node, flow)
        if not rest:  # the rest still needs a point at which to raise the statement's exception, if any
            first, rest = self._give_nothing(node, flow)
        return [node, *first], rest

    def _give_nothing(self, at: ast.stmt, flow: PrologueFlow) -> _Halves:
        """Send a dummy value, which only shows the rest of the body that the prologue has come this far."""
        first, done = self._value(placed(ast.Constant(None), at), flow)
        return first, [ast.copy_location(ast.Expr(done), at)]

    def _give(self, names: Iterable[str], at: ast.stmt, flow: PrologueFlow) -> _Halves:
        """Send the prologue's current values of these variables, for the rest of the body to assign."""
        first, rest = list[ast.stmt](), list[ast.stmt]()
        for name in sorted(names):
            depth = self._prologue.depths.get(name)
            is_carried = name in self._prologue.variables
            if depth and is_carried and early.outgrows_copies(name, self._given.facts, self._effects):
                self.staying.add(name)
            is_followed = depth or (is_carried and name in self.needed)  # a later item depends on its content
            source = expression(f"_pm_snapshot({name}, {depth or 0}, {name!r})" if is_followed else name, at)
            ours, value = self._value(source, flow)
            self._prologue.texts[ast.unparse(value)] = name
            first, rest = first + ours, rest + fill(f"{name} = VALUE", at, VALUE=value)
            flow.stale.discard(name)
        return first, rest

    def _leave(self, node: ast.stmt, first: list[ast.stmt], flow: PrologueFlow) -> _Halves:
        """Leave the statement in the rest of the body. `first` holds what was moved out of it to the prologue."""
        prologue, reads = self._prologue, usage(node).reads
        used, changes = set(self._uses.reach(reads)), self._changes(node) | self._uses.rebinds(reads)
        names = (changes & prologue.variables) | (used & prologue.readers)
        names |= {
            name for name in used & prologue.refitted & flow.stale if not estimators.begins_by_fitting(node, name)
        }
        self.staying |= names
        self.staying_generators |= {
            id(prologue.draws[place_of(call)]) for call in calls_in(node) if self._is_draw(call)
        }
        given = self._give(used & flow.stale, node, flow)
        flow.known -= changes | self._targets_given_away(node)
        flow.blocked = flow.blocked or any(jumps([node]))
        return [*given[0], *first], [*given[1], node]

    def _check_copies(self) -> None:
        """Keep out of the prologue any variable or random draw for which sending copies would be wrong.

        The rest of the body gets copies of what the prologue changes in place, so it must neither keep nor change them.
        """
        prologue, effects, given = self._prologue, self._effects, self._given
        for name in (self._changing & self.needed) - prologue.depths.keys():
            is_scalar = type(given.facts.value(name)) in (int, float, str, bytes)
            if not is_scalar and name in early.changed_in_calls(given.facts, effects):
                self.staying.add(name)
        writes = sorted((write.node.lineno, write.root) for each in self._body for write in effects.writes(each))
        last_changed = {name: line for line, name in writes if line in prologue.lines}
        first_bound = {name: each.lineno for each in reversed(self._body) for name in usage(each).binds}
        for name, depth in prologue.depths.items():
            keepers = effects.keepers(name, depth)
            kept_early = any(first_bound[each] < last_changed.get(name, 0) for each in keepers if each in first_bound)
            if name in prologue.variables:
                is_hidden = name not in prologue.refitted and name in early.changed_in_calls(given.facts, effects)
                self.staying.update([name] if kept_early or is_hidden or keepers & given.barred else [])
            elif kept_early:
                self.staying_generators.update(map(id, prologue.draws.values()))


def _shuffles(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and callee(node) == "shuffle"


def _unchained(statement: ast.stmt) -> list[ast.stmt]:
    """Split `model.set_params(...).fit(...)` into two statements. Return any other statement as it is, in a list."""
    chain = lookups(value) if isinstance(value := getattr(statement, "value", None), ast.expr) else []
    for parent, node in itertools.pairwise(itertools.takewhile(lambda n: not isinstance(n, ast.Subscript), chain)):
        if isinstance(parent, ast.Attribute) and estimators.method_called(node)[1] == "set_params":
            return [ast.copy_location(ast.Expr(node), statement), *replaced([statement], {node: node.func.value})]
    return [statement]
