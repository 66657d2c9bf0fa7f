"""Keeps the candidate loops of one cell, or of one decorated function."""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from parallel_magics.callbacks import do_nothing
from parallel_magics.jobs import pools
from parallel_magics.loops.analysis.facts import Facts
from parallel_magics.loops.analysis.usage import lookups, walk, walk_scope
from parallel_magics.loops.candidates import functions
from parallel_magics.loops.candidates.candidate import CandidateLoop
from parallel_magics.loops.candidates.head_start import HeadStart
from parallel_magics.loops.planning import awaits, forms, nesting
from parallel_magics.loops.planning.forms import LoopSyntax
from parallel_magics.loops.planning.templates import expression
from parallel_magics.loops.runtime.loop import Loop
from parallel_magics.loops.runtime.variables import Variables
from parallel_magics.options import LoopOptions, Options
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.names import names_in
from parallel_magics.transfer.origin import code_of, package_of
from parallel_magics.worker import resident

_serial = itertools.count()
# These read the code or the source of a function that is passed to them, so it must have no hooks.
_READ_CODE = frozenset({"jit", "njit", "guvectorize", "cfunc", "script", "getsource", "Memory", "lprun", "__code__"})
_CODE_READERS = frozenset({"cloudpickle", "dill", "dis", "marshal", "cProfile", "profile"})  # the same, by library


class Search:
    """Puts hooks around the repeated work of statements, and of the notebook's functions that they may call."""

    def __init__(self, options: LoopOptions, follows_calls: bool) -> None:
        self.options, self.name = options, f"_pm_search{next(_serial)}"
        self.candidates: list[CandidateLoop] = []
        self.on_tick: Callable[[], object] = do_nothing  # the sampler's thread calls this at each sample
        self.head_starts: list[HeadStart] = []
        self.reminders: set[Callable[[], object]] = set()
        self.thread: int | None = None  # if set, the only thread that may start jobs
        self._follows_calls, self.takes_keywords = follows_calls, not follows_calls
        self.jobs = self.sharing = 0  # how many jobs its candidate loops have run, and how many are open now
        self._has_seen_patch, self._numbered = False, 0
        self._unread: list[tuple[list[ast.stmt], dict[str, Any]]] = []  # for `may_patch`
        # The results of `listing`, by the generator function's code.
        self._listings: dict[CodeType, tuple[CodeType, list[CandidateLoop]] | None] = {}
        self._process, self._open = os.getpid(), weakref.WeakSet[Generator[Any, None, None]]()
        # The indexes in `candidates` of the hooked loops that begin at each file, line and column.
        self._by_position: dict[tuple[str, int, int], list[int]] = {}
        # The hooked code and its candidate loops: for each function that is hooked now, and cached by code and file.
        self._hooked: dict[FunctionType, tuple[CodeType, list[CandidateLoop]] | None] = {}
        self._codes: dict[tuple[CodeType, str], tuple[CodeType, list[CandidateLoop]] | None] = {}

    @property
    def may_patch(self) -> bool:
        """Whether the code may have patched a library. If not, a repeated loop can skip the search for patches."""
        while self._unread:
            statements, namespace = self._unread.pop()
            stores = (it for it in walk_scope(*statements) if type(it) is ast.Attribute and type(it.ctx) is ast.Store)
            self._note_patches((getattr(lookups(node)[-1], "id", "") for node in stores), namespace)
        return self._has_seen_patch or not self._follows_calls

    def may_share(self) -> bool:
        """Return whether the calling process and thread may start a job."""
        here = os.getpid() == self._process and resident.identity is None
        return here and self.thread in (None, threading.get_ident())

    def keep(self, job: Generator[Any, None, None]) -> None:
        """Remember a job's generator, so that `close` ends it if its reader leaves it open."""
        self._open.add(job)

    def new_candidate(self, form: LoopSyntax, filename: str, function: ast.AST | None = None) -> CandidateLoop:
        """Make, number and keep the hook for a loop. `function` is the syntax of the function around it, if any."""
        self.candidates.append(candidate := CandidateLoop(form, filename, self, function))
        self._numbered += form.is_numbered
        candidate.number = self._numbered
        return candidate

    def listing(self, function: Any) -> Any:
        """Return a version of a notebook's generator function that makes all its values at once, and has hooks.

        Any other function is returned as it is. A call such as `list(generate())` uses it, so that the loops inside
        `generate` can go to workers.
        """
        plain: Any = function.__func__ if type(function) is MethodType else function
        is_generator = type(plain) is FunctionType and code_of(plain).co_flags & inspect.CO_GENERATOR
        if not (is_generator and plain.__globals__.get("__name__") == "__main__") or self.options.job.keep:
            return function
        if (code := code_of(plain)) not in self._listings:
            self._listings[code] = self.candidates_in(code, lists=True)
        if not (hooked := self._listings[code]):
            return function
        made = FunctionType(hooked[0], plain.__globals__, plain.__name__, plain.__defaults__, plain.__closure__)
        made.__kwdefaults__ = plain.__kwdefaults__
        return made if function is plain else MethodType(made, function.__self__)

    def with_hooks(self, statements: list[ast.stmt], filename: str, variables: Variables) -> list[ast.stmt]:
        """Hook these statements and the functions that they call. They must find this search under `self.name`."""
        if self.options.job.serial:
            return statements
        self.follow(statements, variables.namespace, variables)
        return self.hooked(statements, filename)

    def prefers_inner_loop(self, loop: Loop, options: LoopOptions) -> bool:
        """Return whether a loop has so few items that an inner loop should get the workers, and if so mark that one."""
        job, total = options.job, loop.feed.total
        usual = Options(workers=job.workers, threads=job.threads, progress=job.progress)
        if job.io and not awaits.first_in(loop.syntax.body):
            usual = dataclasses.replace(usual, io=job.io, rate=job.rate, retries=job.retries)
        if job != usual or options.ordered or not total or 2 * total > (job.io or pools.choose_pool(job).workers):
            return False
        facts = Facts(loop.variables.namespace, loop.first_targets(), own=loop.variables.own())
        if not (inner := nesting.better_inner_loop(loop.syntax, facts, options, total)):
            return False
        loop.with_hooks(loop.syntax.body)
        for candidate in self.candidates:
            candidate.is_known_slow |= candidate.form.node is inner
        return True

    def hooked(self, statements: list[ast.stmt], filename: str, may_recur: bool = True) -> list[ast.stmt]:
        """Return the statements with a hook around each candidate loop. The same syntax always gets the same hook."""

        def hook(form: LoopSyntax) -> ast.expr:
            earlier = self._by_position.setdefault((filename, form.node.lineno, form.node.col_offset), [])
            same = (index for index in earlier if ast.dump(self.candidates[index].form.node) == ast.dump(form.node))
            if (index := next(same, None)) is None:
                earlier.append(index := len(self.candidates))
                self.new_candidate(form, filename)
            return cast(ast.expr, expression("SEARCH.candidates[INDEX]", form.node, SEARCH=self.name, INDEX=index))

        return forms.with_hooks(statements, hook, may_recur)

    def follow(self, statements: Iterable[ast.AST], namespace: dict[str, Any], variables: Mapping[str, Any]) -> None:
        """Hook the notebook's functions that these statements may call, until this search is closed."""
        nodes = walk(*statements) if self._follows_calls else []
        if not any(isinstance(node, ast.Call) for node in nodes):
            return
        words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        found = callees(roots := [variables.get(name) for name in sorted(names)], words | names)
        self._has_seen_patch |= "setattr" in found.words or "patch" in " ".join(found.words)
        if not found.functions:
            return
        for function in found.functions:
            self._note_patches(names_in(code_of(function)).given_attributes, function.__globals__)
        libraries = {
            each.__name__ if isinstance(each, ModuleType) else each.__module__
            for each in roots
            if type(each) in (ModuleType, FunctionType, BuiltinFunctionType)
        }
        reads_code = not (_READ_CODE.isdisjoint(found.words) and _CODE_READERS.isdisjoint(map(package_of, libraries)))
        for function in found.functions:
            if reads_code and self._hooked.pop(function, None):
                function.__code__ = code_of(function)
            elif not reads_code and function.__globals__ is namespace and function not in self._hooked:
                self._hooked[function] = self._code_for(function)
                self._swap(function)

    def watch_for_patches(self, statements: list[ast.stmt], namespace: dict[str, Any]) -> None:
        """Have `may_patch` consider these statements. They are read only when a job asks."""
        self._unread.append((list(statements), namespace))

    def _note_patches(self, names: Iterable[str], namespace: dict[str, Any]) -> None:
        """Record whether any of these variables, whose attributes some code assigns, is a module or a class.

        A name that has no value yet counts too, since the cell may import it later.
        """
        owners = (namespace.get(name, type) for name in names)
        self._has_seen_patch |= any(isinstance(owner, ModuleType | type) for owner in owners)

    def _code_for(self, function: FunctionType) -> tuple[CodeType, list[CandidateLoop]] | None:
        """Return a function's hooked code and its candidate loops, or None if it has none or is hooked already."""
        code = function.__code__
        if code is not code_of(function) or not forms.may_repeat(code):
            return None
        key = code, code.co_filename
        if key not in self._codes:
            self._codes[key] = self.candidates_in(code)
        for candidate in ((hooked := self._codes[key]) and hooked[1]) or ():
            candidate.on_rest = functools.partial(self._swap, function)
        return hooked

    def candidates_in(self, code: CodeType, lists: bool = False) -> tuple[CodeType, list[CandidateLoop]] | None:
        """Return the code with hooks and its new candidate loops, or None if it has none or cannot be recompiled."""
        made = functions.rewritten(code, code.co_filename, lists)
        if not made or not made.forms:
            return None
        candidates = [self.new_candidate(form, code.co_filename, made.syntax) for form in made.forms]
        return made.with_candidates(candidates, code), candidates

    def _swap(self, function: FunctionType) -> None:
        """Give a function its hooked code while any of its hooks is on, and otherwise its original code."""
        if hooked := self._hooked.get(function):
            code, candidates = hooked
            if function.__code__ in (code, code.co_consts[-1].code):  # the cell, or threads, may have given it another
                function.__code__ = code if any(candidate.on for candidate in candidates) else code_of(function)

    def wake(self) -> None:
        """Switch on again the hooks that were switched off for being cheap.

        This is done now and then while a cell runs, since a loop that was cheap may since have become slow.
        """
        for candidate in list(self.candidates):
            candidate.wake()
        for function in list(self._hooked):
            self._swap(function)

    def close(self) -> None:
        """Restore every function's original code, and close open jobs. The candidate loops are kept, for a resume."""
        for candidate in self.candidates:
            candidate.on = False
        for function in self._hooked:
            self._swap(function)
        self._hooked, self.on_tick = {}, do_nothing
        for job in list(self._open):
            job.close()
