"""Cuts out of an ordered statement the subexpressions that a worker can evaluate."""

import ast
import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import altered, called
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.usage import COMPREHENSIONS, callee, usage, walk_scope
from parallel_magics.loops.planning import shortcuts

_DISPLAYS = (ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Starred, ast.Slice, ast.FormattedValue)
_WORK = (ast.Call, ast.BinOp, *COMPREHENSIONS)


def subexpression_name(number: int) -> str:
    return f"_pm_part{number}"


def text_of(part: ast.expr, stand_ins: dict[str, str]) -> str:
    """The part as the user wrote it."""
    try:
        text = ast.unparse(part.args[0] if isinstance(part, ast.Call) and callee(part) == "_pm_drain" else part)
    except RecursionError:
        return f"the long expression on line {part.lineno}"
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

    def statement(self, node: ast.stmt, keep_call: bool) -> ast.stmt:
        """The statement with names in place of the parts. With `keep_call`, an assigned value is made in the kernel."""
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
                if only_opens(node):  # which sets no mode, and swallows no exception
                    self._rebound |= usage(item, *items).binds
                    first = self.statement(first, keep_call)
                return altered(node, items=[item, *items], body=[first, *rest])
            case ast.Match(subject):
                return altered(node, subject=self._cut(subject))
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
        lazy = Effect.GIVES_ITERATOR in self.effects.of(node)
        if (lazy and not consumed) or not self._is_worthwhile(node) or not self._may_move(node):
            self._note_kernels(node := self._inside(node))
            return node
        drains = consumed and isinstance(node, ast.Call | ast.GeneratorExp)
        self.subexpressions.append(called("_pm_drain", node) if drains else node)
        name = ast.copy_location(ast.Name(subexpression_name(len(self.subexpressions) - 1), ast.Load()), node)
        return called("_pm_unwrap", name) if self.may_raise else name

    def _inside(self, node: ast.expr) -> ast.expr:
        """Cut among the operands that are sure to be evaluated."""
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
        """Cut the longest start of `a + b + c` that can move, and then each further operand. The chain may be long."""
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        del links[bisect.bisect_left(links, True, lo=1, key=self._may_move) :]
        made = operand = self._cut(links[-1].left)
        examples = {}  # of the operands so far, one for each way in which they matter to `_note_kernels`
        for link in reversed(links):
            looks = not usage(operand).reads.isdisjoint(self.changeable)
            examples[looks, shortcuts.may_change_objects(operand, self.effects)] = operand
            made = altered(link, left=made, right=(operand := self._cut(link.right)))
            self._note_kernels(altered(made, left=ast.Tuple(list(examples.values()), ast.Load())))
        return made

    def _keyword(self, node: ast.keyword) -> ast.keyword:
        return altered(node, value=(self._receiver if node.arg in calls.CHANGES_KEYWORD else self._cut)(node.value))

    def _receiver(self, node: ast.expr) -> ast.expr:
        """An object that may be changed must be reached from its variable, so only keys and calls are cut."""
        if isinstance(node, ast.Subscript):
            return altered(node, value=self._receiver(node.value), slice=self._cut(node.slice))
        return altered(node, value=self._receiver(node.value)) if isinstance(node, ast.Attribute) else self._cut(node)
