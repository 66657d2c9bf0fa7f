"""Moves the random draws and reads inside a statement to the prologue, and puts their values in their places."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from parallel_magics.loops.analysis import early, estimators
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import altered
from parallel_magics.loops.analysis.draws import place_of
from parallel_magics.loops.analysis.facts import is_immutable
from parallel_magics.loops.analysis.slots import GIVEN
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, calls_in, placed, target_names, usage, walk
from parallel_magics.loops.analysis.visible_changes import called_on_existing, changes_unknown_object
from parallel_magics.loops.planning.prologue.plan import PrologueChoices, ProloguePlan
from parallel_magics.loops.planning.templates import expression, fill
from parallel_magics.transfer.kinds import is_value_type
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of


@dataclass
class PrologueFlow:
    """What the prologue and the rest of the body each know at one point of an iteration."""

    known: set[str]  # the iteration's variables whose values the prologue has
    stale: set[str]  # variables whose latest values the rest of the body has not been given yet
    values: list[str]  # names of the values that are sent for one pass of the current loop
    inner: bool = False  # this point is inside an inner loop or a comprehension
    blocked: bool = False  # whether the iteration gets here depends on code outside the prologue

    def copy(self) -> "PrologueFlow":
        return PrologueFlow(set(self.known), set(self.stale), self.values, self.inner, self.blocked)


class Hoister:
    """Decides what the prologue can run, and moves that out of expressions.

    `needed` holds the temporaries that the prologue reads.
    """

    def __init__(self, loop: ast.For, given: PrologueChoices, prologue: ProloguePlan, needed: set[str]) -> None:
        self._loop, self._given, self._prologue, self.needed = loop, given, prologue, set(needed)
        self._effects, self._uses, self._serial = given.effects, given.uses, 0
        self._body, self._targets = loop.body, set(target_names(loop.target))
        # The prologue's variables whose values are sent to the rest of the body.
        self._changing = prologue.variables - prologue.readers
        self._changed_by_rest = set().union(*map(self._changed_by_slow_part, self._body)) - prologue.variables

    def _changed_by_slow_part(self, statement: ast.stmt) -> set[str]:
        """Return the iteration's variables whose objects a statement may change, except by a prologue's shuffle.

        The prologue runs ahead of such changes, so it must not keep anything that it reads from those variables.
        """
        found = {write.root for write in self._effects.writes(statement) if not self._is_draw(write.node)}
        for node in walk(statement):
            match node:
                case ast.Expr(ast.Call() as call) if not (self._is_draw(call) or self._is_harmless(call)):
                    parts = [*call.args[:1], getattr(call.func, "value", None)]
                    found |= {part.id for part in parts if isinstance(part, ast.Name)}
                case ast.Call() if self._effects.is_users_call(node) and self._changes_what_it_gets(node):
                    found |= self._given_to(node)
        totals = {getattr(node.target, "id", "") for node in walk(statement) if isinstance(node, ast.AugAssign)}
        constant = {name for name, value in self._given.facts.first.items() if is_value_type(type(value))}
        return {name for name in found - (constant - totals) if self._effects.is_bound(name)}

    def _changes_what_it_gets(self, call: ast.Call) -> bool:
        """Return whether a call of the user's code visibly changes an argument, or the object that it is made on."""
        code = self._given.facts.called_by([call.func])
        return changes_unknown_object(code) or any(
            names_in(code_of(each)).changes_own for each in called_on_existing(code)
        )

    def _given_to(self, call: ast.Call) -> set[str]:
        """Return the variables whose objects a call can reach, except those that are known never to change."""
        first, names = self._given.facts.first, self._uses.reach(usage(call).reads)
        return {name for name in names if name not in first or not is_immutable(first[name])}

    def _targets_given_away(self, node: ast.AST) -> set[str]:
        """Return the loop's targets whose objects the user's functions in this code could change, even unseen."""
        given = (self._given_to(call) for call in calls_in(node) if self._effects.is_users_call(call))
        return self._targets & set().union(*given)

    def _is_harmless(self, call: ast.Call) -> bool:
        """Return whether a call whose result is dropped has no hidden effect on its receiver or first argument.

        Any other such call is assumed to be there to change something.
        """
        saves = self._effects.of(call) & (Effect.HARMLESS | Effect.WRITES_PATH)
        return bool(saves) or self._effects.is_known_call(call)

    def _is_draw(self, node: ast.AST) -> bool:
        """Return whether the node is one of the random draws that the prologue is to make."""
        return isinstance(node, ast.Call) and place_of(node) in self._prologue.draws and callee(node) != "_pm_unwrap"

    def _is_effect(self, node: ast.AST) -> bool:
        """Return whether the node is a random draw or a read, which must happen exactly once, and in order."""
        reads = isinstance(node, ast.Call) and early.reader_of(node, self._effects) in self._prologue.readers
        return reads or self._is_draw(node)

    def _has_effect(self, node: ast.AST) -> bool:
        """Return whether the code contains a random draw or a read that the prologue is to make."""
        return any(map(self._is_effect, calls_in(node)))

    def _is_quick(self, node: ast.AST) -> bool:
        """Return whether the code is quick enough for the prologue, which the kernel runs for each item in turn."""
        return early.is_quick(node, self._effects, self._prologue.draws, self._prologue.readers)

    def _changes(self, node: ast.AST) -> set[str]:
        """Return the variables that the node binds, or changes in place."""
        found = set(usage(node).binds)
        for write in self._effects.writes(node):
            name, method = estimators.method_called(write.node)
            if not (name in self._prologue.refitted and method in estimators.FITS):  # such a fit changes only a copy
                found.add(write.root)
        return found

    def _can(self, node: ast.AST, flow: PrologueFlow) -> bool:
        """Return whether the prologue can run this code at this point."""
        if flow.blocked or not self._is_quick(node):
            return False
        found, prologue = usage(node), self._prologue
        for name, through in self._uses.reach(found.reads).items():
            is_own = self._effects.is_bound(name) or name in self._given.barred
            is_fitted = name in prologue.refitted and name not in flow.stale
            if is_own and (name not in flow.known or through != name or is_fitted):
                return False
        for write in self._effects.writes(node):
            is_followed = write.root in prologue.depths or write.root in prologue.readers
            if not (write.direct and is_followed) or write.root in self._targets:
                return False
        keeps = not self._changing.isdisjoint(self._changes(node))
        foreign = not found.binds & self._given.barred <= prologue.variables
        return not (found.deletes or foreign or (keeps and not self._changed_by_rest.isdisjoint(found.reads)))

    def _new_value(self, flow: PrologueFlow) -> tuple[ast.Call, str]:
        """Add a value for the prologue to send. Return the expression that reads it in the body, and its name."""
        self._serial += 1
        name = f"_pm_slots{self._serial}" if flow.inner else f"{GIVEN}{self._serial}"
        flow.values.append(name)
        return expression(f"_pm_unwrap({name})", self._loop), name

    def _value(self, node: ast.expr, flow: PrologueFlow) -> tuple[list[ast.stmt], ast.Call]:
        """Return the prologue's statements that evaluate `node`, and the body's expression for the result."""
        value, name = self._new_value(flow)
        self._prologue.texts[ast.unparse(value)] = ast.unparse(node)
        return fill(f"{name} = VALUE", node, VALUE=node), placed(value, node)

    def _hoist_all(self, node: ast.stmt, flow: PrologueFlow, *fields: str) -> tuple[ast.stmt, list[ast.stmt]]:
        """Move the draws and reads that a statement is sure to make in these `fields` to the prologue.

        Return the statement with their values in their places, and the prologue's statements that compute those.
        """
        first: list[ast.stmt] = []
        if self._has_effect(node):
            assigned = {part.target.id for part in walk(node) if isinstance(part, ast.NamedExpr)}
            inner = replace(flow, known=flow.known - assigned) if assigned else flow
            node = self._hoist_fields(node, fields, inner, first)
        if first:
            self._prologue.lines.setdefault(node.lineno, False)
        return node, first

    def _hoist_fields(self, node: Any, names: Iterable[str], flow: PrologueFlow, first: list[ast.stmt]) -> Any:
        """Return the node with `_hoist` applied to the fields in `names`."""
        consumed = Effect.CONSUMES in self._effects.of(node)
        fields = {name: getattr(node, name) for name in names if hasattr(node, name)}
        return altered(node, **{name: self._hoist(value, flow, first, consumed) for name, value in fields.items()})

    def _hoist(self, node: Any, flow: PrologueFlow, first: list[ast.stmt], consumed: bool = False) -> Any:
        """Return the node with values in place of its draws and reads, and add the code for those to `first`.

        `consumed` means that the node is an argument of a call that reads a generator at once.
        """
        if isinstance(node, list):
            return [self._hoist(each, flow, first, consumed) for each in node]
        if not isinstance(node, ast.AST) or not self._has_effect(node) or isinstance(node, ast.Lambda):
            return node
        if isinstance(node, ast.GeneratorExp) and not consumed:
            return node
        is_whole = self._is_effect(node) or isinstance(node, ast.BoolOp | ast.IfExp | ast.ListComp | ast.DictComp)
        copies = isinstance(node, ast.expr) and not self._prologue.depths.keys().isdisjoint(usage(node).reads)
        if is_whole and self._can(node, flow) and not self._changes(node) - self._prologue.readers:
            self.needed |= usage(node).reads
            kept: Any = expression("_pm_snapshot(VALUE, 1, None)", node, VALUE=node) if copies else node
            ours, value = self._value(kept, flow)
            first += ours
            return value
        if isinstance(node, COMPREHENSIONS):
            return self._hoist_from_comprehension(node, flow, first)
        if isinstance(node, ast.Dict):
            entries = [self._hoist(list(entry), flow, first) for entry in zip(node.keys, node.values, strict=True)]
            return altered(node, keys=[key for key, _ in entries], values=[value for _, value in entries])
        if isinstance(node, ast.BoolOp):
            return altered(node, values=[self._hoist(node.values[0], flow, first), *node.values[1:]])
        is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
        sure = ["test"] if isinstance(node, ast.IfExp) else ["left"] if is_chain else node._fields
        return self._hoist_fields(node, sure, flow, first)

    def _hoist_from_comprehension(self, node: Any, flow: PrologueFlow, first: list[ast.stmt]) -> Any:
        """Move a comprehension's clauses to the prologue, which records the variables and draws of each element.

        If the prologue cannot run the clauses, only the draws and reads of the outermost iterable are moved.
        """
        names = list(dict.fromkeys(target_names(*(clause.target for clause in node.generators))))
        clauses = altered(expression("[None for _ in ()]", node), generators=node.generators)
        if not self._can(clauses, flow) or self._changes(clauses):
            outermost = self._hoist_fields(node.generators[0], ["iter"], flow, first)
            return altered(node, generators=[outermost, *node.generators[1:]])
        inner, draws = PrologueFlow(flow.known | set(names), set(), [], inner=True), list[Any]()
        node = self._hoist_fields(node, ("key", "value", "elt"), inner, draws)
        parts = [*(ast.Name(name, ast.Load()) for name in names), *(each.value for each in draws)]
        clauses = altered(clauses, elt=ast.copy_location(ast.Tuple(parts, ast.Load()), node))
        self.needed |= usage(clauses).reads
        ours, records = self._value(clauses, flow)
        first += ours
        target = ast.Tuple([ast.Name(name, ast.Store()) for name in (*names, *inner.values)], ast.Store())
        return altered(node, generators=[ast.comprehension(placed(target, node), records, [], 0)])
