"""Cuts out of an ordered statement the subexpressions that a worker can evaluate."""

import ast
import bisect
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import altered, called
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.traces import has_visible_effects
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, calls_in, usage, walk_scope
from parallel_magics.loops.planning import shortcuts

# Syntax that only puts its operands together, without looking inside them.
_DISPLAYS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.Slice, ast.FormattedValue)
_WORK = (ast.Call, ast.BinOp, *COMPREHENSIONS)


def subexpression_name(number: int) -> str:
    """Return the name by which the kernel's part of a statement refers to a value that the worker has computed."""
    return f"_pm_part{number}"


def text_of(part: ast.expr, stand_ins: dict[str, str]) -> str:
    """Return the source text of a subexpression, with the user's own text in place of generated names.

    `--explain` and error messages show it.
    """
    try:
        text = ast.unparse(part.args[0] if isinstance(part, ast.Call) and callee(part) == "_pm_drain" else part)
    except RecursionError:
        return f"the long expression on line {part.lineno}"
    for ours, theirs in stand_ins.items():
        text = text.replace(ours, theirs)
    return text


def only_opens(node: ast.With) -> bool:
    """Return whether every context manager of the `with` is a call of `open`.

    Such a block sets no mode and swallows no exception, so a worker may evaluate parts of its body outside it.
    """
    return all(isinstance(item.context_expr, ast.Call) and callee(item.context_expr) == "open" for item in node.items)


@dataclass
class Cutter:
    """Moves subexpressions of an ordered statement to the worker.

    The worker evaluates them before the kernel evaluates the remainder, so none is moved if that change of order could
    matter.
    """

    worker_can_evaluate: Callable[[ast.expr], bool]  # whether an expression needs nothing that stays in the kernel
    effects: Effects
    changeable: Collection[str]  # the iteration's variables whose objects may change
    may_raise: bool = False  # a subexpression may arrive as an exception, which the kernel raises in its place
    subexpressions: list[ast.expr] = field(default_factory=list)
    # The numbers of the subexpressions before which the kernel's part may have an effect, or raise.
    preceded: set[int] = field(default_factory=set)
    read_in_turn: set[int] = field(default_factory=set)  # those of the iterators that the kernel's part reads
    _has_begun: bool = False  # the kernel's parts so far do more than look up names and attributes
    _has_called: bool = False  # the kernel's parts so far call the user's code
    _rebound: set[str] = field(default_factory=set)  # variables bound by the kernel's parts so far
    _inspected: bool = False  # the kernel's parts so far look at the iteration's objects
    _changed: bool = False  # the kernel's parts so far may change the iteration's objects

    def statement(self, node: ast.stmt, keep_call: bool) -> ast.stmt:
        """Return the statement with names in place of the subexpressions that move to the worker.

        With `keep_call`, the kernel computes an assigned value itself, and only its operands may move.
        """
        match node:
            case ast.Assign(targets, value):
                value = self._inside(value) if keep_call else self._cut(value)
                return altered(node, value=value, targets=list(map(self._inside, targets)))
            case ast.AugAssign(target, _, value):
                return altered(node, target=self._inside(target), value=self._cut(value, consumed=True))
            case ast.Expr(value):
                return altered(node, value=self._cut(value))
            case ast.If(test) | ast.Assert(test):
                return altered(node, test=self._cut(test))
            case ast.For(_, source):
                return altered(node, iter=self._inside(source))
            case ast.With([item, *items], [first, *rest]):
                item = altered(item, context_expr=self._inside(item.context_expr))
                if only_opens(node):  # `open` sets no mode and swallows no exception, so the body can be cut too
                    self._rebound |= usage(item, *items).binds
                    self._has_begun = True
                    first = self.statement(first, keep_call)
                return altered(node, items=[item, *items], body=[first, *rest])
            case ast.Match(subject):
                return altered(node, subject=self._cut(subject))
        return node

    def _is_worthwhile(self, node: ast.expr) -> bool:
        """Return whether there is any gain in evaluating this expression in the worker.

        A mere lookup in an outer variable stays in the kernel, which has the real object, so that views stay views.
        """
        if isinstance(node, (ast.Name, ast.Constant, ast.Lambda, *_DISPLAYS)):
            return False
        root = node
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name):
            return self.effects.is_bound(root.id)
        return any(
            isinstance(part, _WORK) or self.effects.is_bound(getattr(part, "id", "")) for part in walk_scope(node)
        )

    def _may_move(self, node: ast.expr) -> bool:
        """Return whether a worker can safely evaluate this expression before the kernel's parts so far."""
        found = usage(node)
        if found.binds or not self._rebound.isdisjoint(found.reads) or not self.worker_can_evaluate(node):
            return False
        # An earlier call in the kernel may raise, or must print first.
        if self._has_called and has_visible_effects(node, self.effects.facts):
            return False
        if found.reads.isdisjoint(self.changeable):
            return True
        return not (self._changed or (self._inspected and shortcuts.may_change_objects(node, self.effects)))

    def _note_kernels(self, node: ast.expr) -> None:
        """Record what an expression that stays in the kernel binds, reads and may change."""
        found = usage(node)
        self._rebound |= found.binds
        self._has_begun |= not isinstance(node, (ast.Name, ast.Constant, ast.Attribute, *_DISPLAYS))
        self._has_called = self._has_called or any(map(self.effects.is_users_call, calls_in(node)))
        inspected = usage(node.value) if isinstance(node, ast.Subscript) else found  # a key is only hashed
        if not isinstance(node, (ast.Name, *_DISPLAYS)) and not inspected.reads.isdisjoint(self.changeable):
            self._inspected = True
            self._changed = self._changed or shortcuts.may_change_objects(node, self.effects)

    def _cut(self, node: ast.expr, consumed: bool = False) -> ast.expr:
        """Move the expression to the worker and return a name for it, or else move what can be moved inside it.

        `consumed` means that an iterator is read to its end here, so the worker may turn it into a list.
        """
        lazy = Effect.GIVES_ITERATOR in self.effects.of(node)
        if (lazy and not consumed) or not self._is_worthwhile(node) or not self._may_move(node):
            self._note_kernels(node := self._inside(node))
            return node
        drains = consumed and isinstance(node, ast.Call | ast.GeneratorExp)
        if self._has_begun:
            self.preceded.add(len(self.subexpressions))
        if drains and (lazy or inspect.isgeneratorfunction(self.effects.outer_value(getattr(node, "func", node)))):
            self.read_in_turn.add(len(self.subexpressions))
        self.subexpressions.append(called("_pm_drain", node) if drains else node)
        name = ast.copy_location(ast.Name(subexpression_name(len(self.subexpressions) - 1), ast.Load()), node)
        return called("_pm_unwrap", name) if self.may_raise else name

    def _inside(self, node: ast.expr) -> ast.expr:
        """Keep the expression in the kernel, but move what can be moved of the operands that it always evaluates."""
        match node:
            case ast.Lambda():
                return node
            case ast.BinOp():
                return self._inside_chain(node)
            case ast.BoolOp(_, [first, *rest]):
                return altered(node, values=[self._cut(first), *rest])
            case ast.IfExp(test):
                return altered(node, test=self._cut(test))
            case ast.Compare(left, _, [first, *rest]):
                return altered(node, left=self._cut(left), comparators=[self._cut(first), *rest])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                source = self._cut(node.generators[0].iter, consumed=not isinstance(node, ast.GeneratorExp))
                return altered(node, generators=[altered(node.generators[0], iter=source), *node.generators[1:]])
            case ast.Starred(value, ast.Load()):
                return altered(node, value=self._cut(value, consumed=True))
            case ast.Call(function, arguments, keywords):
                function, consumes = self._receiver(function), Effect.CONSUMES in self.effects.of(node)
                arguments = [self._cut(each, consumes) for each in arguments]
                return altered(node, func=function, args=arguments, keywords=list(map(self._keyword, keywords)))
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                return self._receiver(node)
            case ast.JoinedStr(parts):
                return altered(node, values=list(map(self._inside, parts)))
            case ast.FormattedValue(value):
                return altered(node, value=self._cut(value))
        cut = self._cut if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else self._inside
        fields = dict(ast.iter_fields(node))
        for name, operand in fields.items():
            if isinstance(operand, ast.expr):
                fields[name] = cut(operand)
            elif isinstance(operand, list):
                fields[name] = [cut(each) if isinstance(each, ast.expr) else each for each in operand]
        return altered(node, **fields)

    def _inside_chain(self, node: ast.BinOp) -> ast.expr:
        """Move the longest start of `a + b + c` that can move, and then each further operand that can.

        This does not recurse along the chain, which may be long.
        """
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        del links[bisect.bisect_left(links, True, lo=1, key=self._may_move) :]
        made = operand = self._cut(links[-1].left)
        examples = {}  # one earlier operand of each kind that `_note_kernels` distinguishes
        for link in reversed(links):
            looks = not usage(operand).reads.isdisjoint(self.changeable)
            examples[looks, shortcuts.may_change_objects(operand, self.effects)] = operand
            made = altered(link, left=made, right=(operand := self._cut(link.right)))
            self._note_kernels(altered(made, left=ast.Tuple(list(examples.values()), ast.Load())))
        return made

    def _keyword(self, node: ast.keyword) -> ast.keyword:
        """Move what can be moved of a keyword argument, but not an object that the call changes, such as `out`."""
        return altered(node, value=(self._receiver if node.arg in calls.CHANGES_KEYWORD else self._cut)(node.value))

    def _receiver(self, node: ast.expr) -> ast.expr:
        """Move only the keys and calls in an expression whose object may be changed.

        The kernel must reach that object from its variable, to change the original and not a copy.
        """
        if isinstance(node, ast.Subscript):
            node = altered(node, value=self._receiver(node.value), slice=self._cut(node.slice))
            self._has_begun = True  # the lookup may raise, or add an entry to a `defaultdict`
            return node
        return altered(node, value=self._receiver(node.value)) if isinstance(node, ast.Attribute) else self._cut(node)
