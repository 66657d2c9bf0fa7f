"""Finds the files that a loop's body visibly writes: those that all iterations share, and each item's own."""

import ast
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import FunctionType, ModuleType

from parallel_magics.loops.analysis import calls
from parallel_magics.loops.analysis.calls import Effect
from parallel_magics.loops.analysis.copying import called, rewritten, substituted
from parallel_magics.loops.analysis.effects import Effects
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.slots import Access, given_names
from parallel_magics.loops.analysis.traces import READING_WORDS
from parallel_magics.loops.analysis.usage import (
    Index,
    bound_by,
    callee,
    calls_in,
    own_calls,
    reachable,
    remembered,
    target_names,
    usage,
    walk,
)
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.names import strings_in

_GAP = "\0"  # marks a part of a path that is known only at run time
_LONGEST = 4096
_MOST_FORMS = 16
_PATH_KEYWORDS = ("file", "filename", "fname", "fp", "f", "name", "path", "path_or_buf")
_OF_A_PATH = ("open", "read_text", "read_bytes")  # the methods with which a `Path` is read
_WRITES = Effect.WRITES_PATH | Effect.WRITES_RECEIVER | Effect.OPENS
_TARGETS = (ast.Name, ast.Tuple, ast.List, ast.Starred)
# The syntax, apart from calls, that an expression may contain if it only builds a path.
_SPELLING = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.JoinedStr, ast.FormattedValue, ast.BinOp),
    *(ast.UnaryOp, ast.IfExp, ast.Compare, ast.Tuple, ast.keyword, ast.operator, ast.unaryop, ast.cmpop),
)


class Files:
    """Finds the statements that must run in order because of a file, and the paths that an item may wait for."""

    def __init__(self, loop: ast.For, facts: Facts, effects: Effects, in_kernel: Mapping[str, int]) -> None:
        """Find the files that the loop writes.

        `in_kernel` maps each per-item path that an ordered statement writes to the first line that is affected.
        """
        self._facts, self._effects = facts, effects
        index = effects.index
        self._shared: set[str] = set()  # the syntax of each path that does not depend on the item
        self._names: dict[str, str] = {}  # maps each known file name to one of those paths
        self._formulas: dict[str, list[ast.expr]] = {}  # what is assigned to each temporary
        self._in_kernel = in_kernel
        self._overwritten = math.inf  # the first line that replaces what a shared file holds
        self._paths = paths = self._written(index.calls)
        if not (paths or self._read(index.calls)):
            return
        self._targets = set(target_names(loop.target)) | set(given_names(loop.body))
        for node in index.nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if self._only_spells(value):
                    self._formulas.setdefault(name, []).append(value)
        parameters = {node.arg for node in index.nodes if isinstance(node, ast.arg)}
        self._rebound = parameters.union(bound_by(index.nodes))
        varying = self._varying(index, self._targets | parameters)
        for path in paths:
            if self._only_spells(path) and varying.isdisjoint(usage(path).reads) and self._is_path(path):
                name = re.split(r"[/\\]", text := self._text(path))[-1]
                if text != os.devnull:
                    self._shared.add(ast.unparse(path))
                    if name and _GAP not in name:
                        self._names.setdefault(name, ast.unparse(path))
        names = "|".join(map(re.escape, self._names))
        self._finder = re.compile(rf"(?<![\w.-])({names})(?=$|\.(?:npy|npz|png)\b|[^\w./\\-])")
        for call in itertools.filterfalse(_appends, index.calls):
            if any(ast.unparse(path) in self._shared for path in self._written([call])):
                self._overwritten = min(self._overwritten, call.lineno)

    @remembered
    def _only_spells(self, node: ast.AST) -> bool:
        """Return whether the expression only builds a path, and so may be evaluated early, or twice."""
        return all(
            Effect.SPELLS_PATH in self._effects.of(part) if isinstance(part, ast.Call) else isinstance(part, _SPELLING)
            for part in walk(node)
        )

    def _varying(self, index: Index, known: set[str]) -> set[str]:
        """Return the variables that may differ between iterations, because they depend on `known` or on a call."""
        found, dependents = set(known), defaultdict[str, set[str]](set)
        for name, binder in ((name, each) for name, binders in index.binders.items() for each in binders):
            match next(each for each in index.ancestors(binder) if not isinstance(each, _TARGETS)):
                case ast.Assign(_, source) | ast.For(_, source) | ast.comprehension(_, source) as holder:
                    is_list = isinstance(source, ast.List) and not isinstance(holder, ast.Assign)
                    if not all(map(self._only_spells, getattr(source, "elts", []) if is_list else [source])):
                        found.add(name)
                    for read in usage(source).reads:
                        dependents[read].add(name)
                case other if not isinstance(other, ast.Delete):
                    found.add(name)
        return reachable(found, dependents)

    def _written(self, made: Iterable[ast.Call]) -> list[ast.expr]:
        """Return the expressions for the paths that these calls write to."""
        found = []
        for call in made:
            effects, arguments = self._effects.of(call), call.args
            if not effects & _WRITES:
                continue
            if isinstance(call.func, ast.Attribute) and (callee(call) == "open" or Effect.WRITES_RECEIVER in effects):
                is_module = isinstance(self._effects.values_of(call.func.value)[0], ModuleType)
                arguments = arguments if is_module else [call.func.value, *arguments]
            keywords = {each.arg: each.value for each in call.keywords}
            if Effect.OPENS not in effects or _is_for_writing(keywords.get("mode", next(iter(arguments[1:]), None))):
                given = [keywords[each] for each in _PATH_KEYWORDS if each in keywords]
                found += (arguments[Effect.WRITES_SECOND in effects :] or given)[:1]
        return found

    def _read(self, made: Iterable[ast.Call]) -> list[ast.expr]:
        """Return the expressions for the paths that these calls may read."""
        found: list[ast.expr] = []
        for call in made:
            name, index = callee(call), self._effects.index
            if Effect.OPENS in self._effects.of(call) or name.startswith(READING_WORDS):
                owner = getattr(call.func, "value", None)
                is_method = owner and not isinstance(self._effects.values_of(owner)[0], ModuleType)
                given = [*call.args, *(each.value for each in call.keywords if each.arg in _PATH_KEYWORDS)]
                for path in [owner] if owner and is_method and name in _OF_A_PATH else given[:1]:
                    binders = index.binders.get(getattr(path, "id", ""), ())
                    found += [] if any(index.is_inside(each, ast.withitem) for each in binders) else [path]
        return found

    def of_kernel(self, statements: list[ast.stmt]) -> tuple[list[str], list[str]]:
        """Return patterns for the paths that these ordered statements write directly, and for those that they read."""
        made = calls_in(*statements)
        return self._patterns(self._written(made)), self._patterns(self._read(made))

    def _patterns(self, paths: list[ast.expr]) -> list[str]:
        """Return a regular expression for the end of each path, which allows for a suffix such as `np.save` adds."""
        texts = [self._text(path) for path in paths if self._is_path(path)]
        names = {re.split(r"[/\\]", text)[-1] for text in texts if text != os.devnull}
        return [".*".join(map(re.escape, name.split(_GAP))) + r"(\.\w+)?$" for name in sorted(names)]

    def _is_path(self, node: ast.expr) -> bool:
        """Return whether an argument is a path, and not a file object or a buffer, which the same calls often take."""
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            is_temporary = any(map(self._effects.is_bound, usage(node).reads))
            return is_temporary or self._text(node) != _GAP
        return not isinstance(node, ast.Constant) or isinstance(node.value, str)

    def _text(self, node: ast.AST, depth: int = 8) -> str:
        """Return the path that an expression gives, with `_GAP` for each part that is known only at run time."""

        def of(*parts: ast.AST) -> list[str]:
            return [self._text(part, depth - 1) if depth else _GAP for part in parts]

        match node:
            case ast.Constant(str(text)):
                return text[:_LONGEST]
            case ast.JoinedStr(parts):
                return "".join(of(*parts))
            case ast.FormattedValue(value):
                return of(value)[0]
            case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
                return ("/" * isinstance(operator, ast.Div)).join(of(left, right))
            case ast.Call(_, arguments) if arguments and callee(node) in ("Path", "join", "joinpath", "str", "fspath"):
                return "/".join(of(*arguments))
            case ast.Name(name) if len(self._formulas.get(name, ())) == 1:
                return of(*self._formulas[name])[0]
            case ast.Name() | ast.Attribute() | ast.Subscript():
                if not any(map(self._effects.is_bound, usage(node).reads)):
                    return _as_text(self._effects.values_of(node)[0])
        return _GAP

    def obstacle(self, nodes: Iterable[ast.AST | None], used: Collection[str]) -> str | None:
        """Return why this code, which uses the variables `used`, must run in order because of a file, or None.

        That is so if it may use a file that all iterations write, or that the kernel writes. A read counts too, since
        in a worker it would come before the kernel's write.
        """
        if not (self._shared or self._in_kernel):
            return None
        parts = [part for part in walk(*filter(None, nodes)) if isinstance(part, ast.expr)]
        parts = [part for part in parts if not isinstance(getattr(part, "ctx", None), ast.Store)]
        spelt = {ast.unparse(part) for part in parts if isinstance(part, (*_SPELLING, ast.Call))}
        texts = [*map(self._text, parts), *(text for name in used for text in self._texts_of(name))]
        named = [self._names[name] for text in texts for name in self._finder.findall(text)] if self._names else []
        if paths := self._shared & {*spelt, *used, *named}:
            return f"the iterations write to the same file, `{min(paths)}`"
        made = [part for part in parts if isinstance(part, ast.Call)]
        if any(call.lineno >= self._overwritten for call in made) and self._starts_program(made, used):
            return f"the program may read the file that line {self._overwritten} writes"
        for part in parts if self._in_kernel else ():
            for path in self._spellings(part) & self._in_kernel.keys():
                if getattr(part, "lineno", 0) >= self._in_kernel[path]:
                    return f"the kernel writes to the file `{path}`"
        return None

    def _starts_program(self, made: list[ast.Call], used: Collection[str]) -> bool:
        """Return whether these calls, or the user's functions among `used`, may start an external program."""
        helpers = callees(self._facts.value(name) for name in used if not self._effects.is_bound(name))
        return any(Effect.STARTS_PROGRAM in each for each in (calls.of_code(helpers), *map(self._effects.of, made)))

    @remembered
    def _forms(self, node: ast.expr, depth: int = 4) -> list[ast.expr]:
        """Return the expressions that this one may equal, once temporaries are replaced by what is assigned to them."""
        names = sorted(usage(node).reads & self._formulas.keys()) if depth else []
        choices = ([form for each in self._formulas[name] for form in self._forms(each, depth - 1)] for name in names)
        chosen = itertools.islice(itertools.product(*choices), _MOST_FORMS)
        return [substituted(node, dict(zip(names, each, strict=True))) for each in chosen]

    def _spellings(self, node: ast.expr) -> set[str]:
        """Return the source texts by which a path may be written, or an empty set if the expression does more."""
        return set(map(ast.unparse, [node, *self._forms(node)])) if self._only_spells(node) else set()

    def written_by(self, statement: ast.stmt) -> set[str]:
        """Return the source texts of the paths that a statement writes, except those that all iterations share.

        If the statement runs in the kernel, the planner keeps later uses of these paths there too.
        """
        paths = [path for path in self._written(calls_in(statement)) if ast.unparse(path) not in self._shared]
        return {text for path in paths for text in self._spellings(path) if self._text(path) != os.devnull}

    def _texts_of(self, name: str) -> Iterator[str]:
        """Yield the strings that may be paths in a variable from outside the loop, or in the function it holds."""
        if not self._effects.is_bound(name):
            yield _as_text(value := self._facts.value(name))
            if type(value) in (list, tuple) and len(value) <= _MOST_FORMS:  # such as a command
                yield from map(_as_text, value)
            if isinstance(value, FunctionType) and value.__globals__ is self._facts.namespace:
                yield from strings_in(value.__code__)
                yield from map(_as_text, value.__defaults__ or ())

    def own_paths(self, in_worker: Iterable[ast.AST]) -> list[Access]:
        """Return the written paths that can be computed from the item alone.

        An item may have to wait for an earlier one with the same path. There are none unless workers write some file.
        """
        if not (self._paths and self._written(calls_in(*in_worker))):
            return []
        found = {}
        for path in self._paths:
            for form in (forms := self._forms(path)) if ast.unparse(path) not in self._shared else ():
                varies = len(forms) > 1 or not self._targets.isdisjoint(usage(form).reads)
                if varies and self._follows_from_item(form):
                    found[ast.dump(form)] = Access(container="", family="path", key=form, node=path, writes=True)
        return list(found.values())

    def with_reports(self, in_worker: list[ast.stmt]) -> list[ast.stmt]:
        """Rewrite the worker's code to report each written path that cannot be computed from the item beforehand.

        No item can wait for such a path, and C code may open it without the worker noticing.
        """
        reports = {}
        for call in own_calls(*in_worker) if self._paths else ():
            if self._effects.of(call) & Effect.WRITES_PATH and not _appends(call):
                for path in self._written([call]):
                    if path in call.args and not any(map(self._follows_from_item, self._forms(path))):
                        reports[path] = called("_pm_writes", path)
        return rewritten(in_worker, reports.get) if reports else in_worker

    def _follows_from_item(self, form: ast.expr) -> bool:
        """Return whether this path can be computed before the iteration runs: it needs nothing that the body binds."""
        return self._only_spells(form) and self._rebound.isdisjoint(usage(form).reads)


def _as_text(value: object) -> str:
    """Return a string or a path as text, or `_GAP` for any other value."""
    text = os.fspath(value) if isinstance(value, str | PurePath) else _GAP
    return text[:_LONGEST]


def _appends(call: ast.Call) -> bool:
    """Return whether the call appears to add to a file, and not to replace what it holds."""
    modes = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
    return callee(call) == "to_hdf" or any(getattr(each, "value", None) in ("a", "ab", "at", "a+") for each in modes)


def _is_for_writing(mode: ast.expr | None) -> bool:
    """Return whether a file mode may allow writing. A mode that is known only at run time may."""
    return mode is not None and not (
        isinstance(mode, ast.Constant) and set(re.split("[:|]", str(mode.value))[0][:3]).isdisjoint("wax+")
    )
