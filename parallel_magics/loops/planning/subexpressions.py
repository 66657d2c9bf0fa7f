"""Cuts out of an ordered statement the subexpressions that a worker can evaluate."""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.copying import copied
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, usage, walk_scope
from parallel_magics.loops.planning import shortcuts

_DISPLAYS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.Slice, ast.FormattedValue)
_LAZY = ("map", "filter", "zip", "iter", "enumerate", "reversed", "open")
_WORK = (ast.Call, ast.BinOp, *COMPREHENSIONS)


def subexpression_name(number: int) -> str:
    return f"_pm_part{number}"


def text_of(part: ast.expr, stand_ins: dict[str, str]) -> str:
    """The part as the user wrote it."""
    text = ast.unparse(part.args[0] if isinstance(part, ast.Call) and callee(part) == "_pm_drain" else part)
    for ours, theirs in stand_ins.items():
        text = text.replace(ours, theirs)
    return text


def only_opens(node: ast.With) -> bool:
    return all(isinstance(item.context_expr, ast.Call) and callee(item.context_expr) == "open" for item in node.items)


@dataclass
class Cutter:
    """Moves subexpressions of an ordered statement to the worker.

    Parts are evaluated before the kernel's own, so none is cut that the change of order could affect.
    """

    is_free: Callable[[ast.expr], bool]  # it touches nothing carried
    effects: Effects
    changeable: Collection[str]  # the iteration's variables whose objects may change
    may_raise: bool = False  # a part arrives as its exception, which the kernel raises at its place
    subexpressions: list[ast.expr] = field(default_factory=list)
    _rebound: set[str] = field(default_factory=set)  # by the kernel's parts so far
    _inspected: bool = False  # those parts look at the iteration's objects
    _changed: bool = False  # or may change them

    def statement(self, original: ast.stmt, keep_call: bool) -> ast.stmt:
        """A copy with names in place of the parts. With `keep_call`, an assigned value is made in the kernel."""
        node = copied(original)
        match node:
            case ast.Assign():
                node.value = self._inside(node.value) if keep_call else self._cut(node.value)
                node.targets = [self._inside(target) for target in node.targets]
            case ast.AugAssign():
                self._inside(node.target)
                node.value = self._cut(node.value, consumed=True)
            case ast.Expr():
                node.value = self._cut(node.value)
            case ast.If() | ast.Assert():
                node.test = self._cut(node.test)
            case ast.For():
                self._inside(node.iter)
            case ast.With():
                self._inside(node.items[0].context_expr)
                if only_opens(node):  # which sets no mode, and swallows no exception
                    self._rebound |= usage(*node.items).binds
                    node.body[0] = self.statement(node.body[0], keep_call)
            case ast.Match():
                node.subject = self._cut(node.subject)
        return node

    def _is_worthwhile(self, node: ast.expr) -> bool:
        """A mere path into an outside variable stays: the kernel has the real object, and views stay views."""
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
        found = usage(node)
        if found.binds or not self._rebound.isdisjoint(found.reads) or not self.is_free(node):
            return False
        if found.reads.isdisjoint(self.changeable):
            return True
        return not (self._changed or (self._inspected and shortcuts.may_change_objects(node, self.effects)))

    def _note_kernels(self, node: ast.expr) -> None:
        found = usage(node)
        self._rebound |= found.binds
        inspected = usage(node.value) if isinstance(node, ast.Subscript) else found  # a key is only hashed
        if not isinstance(node, (ast.Name, *_DISPLAYS)) and not inspected.reads.isdisjoint(self.changeable):
            self._inspected = True
            self._changed = self._changed or shortcuts.may_change_objects(node, self.effects)

    def _cut(self, node: ast.expr, consumed: bool = False) -> ast.expr:
        lazy = isinstance(node, ast.GeneratorExp) or (isinstance(node, ast.Call) and callee(node) in _LAZY)
        if (lazy and not consumed) or not self._is_worthwhile(node) or not self._may_move(node):
            self._note_kernels(self._inside(node))
            return node
        drain = ast.copy_location(ast.Call(ast.Name("_pm_drain", ast.Load()), [node], []), node)
        self.subexpressions.append(drain if consumed and isinstance(node, ast.Call | ast.GeneratorExp) else node)
        name = ast.copy_location(ast.Name(subexpression_name(len(self.subexpressions) - 1), ast.Load()), node)
        opened = ast.Call(ast.Name("_pm_unwrap", ast.Load()), [name], [])
        return ast.copy_location(opened, node) if self.may_raise else name

    def _inside(self, node: ast.expr) -> ast.expr:
        """Cut among the operands that are sure to be evaluated."""
        match node:
            case ast.Lambda():
                pass
            case ast.BoolOp():
                node.values[0] = self._cut(node.values[0])
            case ast.IfExp():
                node.test = self._cut(node.test)
            case ast.Compare():
                node.left, node.comparators[0] = self._cut(node.left), self._cut(node.comparators[0])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                whole = not isinstance(node, ast.GeneratorExp)
                node.generators[0].iter = self._cut(node.generators[0].iter, consumed=whole)
            case ast.Starred(ctx=ast.Load()):
                node.value = self._cut(node.value, consumed=True)
            case ast.Call():
                self._receiver(node.func)
                node.args = [self._cut(each, consumed=callee(node) in calls.CONSUMERS) for each in node.args]
                for keyword in node.keywords:
                    changed = keyword.arg in calls.CHANGES_KEYWORD
                    keyword.value = self._receiver(keyword.value) if changed else self._cut(keyword.value)
            case ast.Attribute() | ast.Subscript() if not isinstance(node.ctx, ast.Load):
                self._receiver(node)
            case ast.JoinedStr():
                for part in node.values:
                    self._inside(part)
            case ast.FormattedValue():
                node.value = self._cut(node.value)
            case _:
                cut = self._cut if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else self._inside
                for name, value in ast.iter_fields(node):
                    if isinstance(value, ast.expr):
                        setattr(node, name, cut(value))
                    elif isinstance(value, list):
                        value[:] = [cut(each) if isinstance(each, ast.expr) else each for each in value]
        return node

    def _receiver(self, node: ast.expr) -> ast.expr:
        """An object that may be changed must be reached from its variable, so only keys and calls are cut."""
        if isinstance(node, ast.Attribute | ast.Subscript):
            node.value = self._receiver(node.value)
            if isinstance(node, ast.Subscript):
                node.slice = self._cut(node.slice)
            return node
        return self._cut(node)
