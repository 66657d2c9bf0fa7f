"""`%%parallel`, `%parallel`, `%workers`, `%loaders`, `%memory` and `%monitor`."""

import ast
import functools
import inspect
import re
import sys
from collections import ChainMap
from itertools import takewhile
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display
from IPython.utils.text import DollarFormatter

from parallel_magics.errors import CannotSend, ParallelWarning, hide_our_frames, warn
from parallel_magics.jobs import pools
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.jobs.store import folder
from parallel_magics.loops.analysis.usage import usage
from parallel_magics.loops.candidates.cell import SearchingCell
from parallel_magics.loops.planning import lifting
from parallel_magics.loops.planning.explain import explain
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.loops.runtime.cell import Cell
from parallel_magics.loops.runtime.unbegun import note_unbegun
from parallel_magics.memory.notebook import Reports
from parallel_magics.notebook import arguments, futures, loaders, monitor, report, switch, waiting, workers
from parallel_magics.options import LoopOptions
from parallel_magics.pool.interrupts import DelayedInterrupts
from parallel_magics.transfer.adapters import ipython_

_GATHERS = (
    "This starts all its calls at once: --io, --rate and --retries do not reach them. "
    "Write `results = [await f(x) for x in items]` in its place."
)
_MEASURING = re.compile(r"\s*%%(time|timeit|capture|prun)\b(.*)\n")


@magics_class
class ParallelMagics(Magics):
    """The magics that `%load_ext parallel_magics` adds."""

    shell: Any

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def parallel(self, line: str, body: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run the cell's loops and comprehensions in workers, and leave what plain Python would have.

        %%parallel [options]
        for path in files:
            sizes.append(measure(path))

        squares = %parallel [options] [x * x for x in range(10)]

        %parallel on [options]    every later cell runs as if it had %%parallel
        %parallel off
        %parallel wait            until every background cell has ended
        %parallel report          the slow cells so far, the time saved, and why any stayed in the kernel

        Options
        -------
        """
        cell = None
        try:
            if body is None and (command := arguments.COMMAND.fullmatch(line)):
                return self._command(command[1].lower(), command[2], local_ns or self.shell.user_ns)
            # Swap the two magics, so that the inner one measures the parallel run.
            if body and (outer := _MEASURING.match(body)):
                inner = f"%%parallel {line}\n{body[outer.end() :]}"
                return self.shell.run_cell_magic(outer[1], outer[2].strip(), inner)
            with DelayedInterrupts(guards_state=False):
                cell = self._read(line, body, local_ns or self.shell.user_ns)
                value = cell and cell.start()
            is_hidden = cell is None or value is None or ipython_.is_silenced(cell.filename)
            return None if is_hidden else value
        except BaseException as error:
            if cell is None and isinstance(error, KeyboardInterrupt):
                note_unbegun(
                    None, error, again=functools.partial(self.shell.find_cell_magic("parallel"), line, body, local_ns)
                )
            hide_our_frames(error)
            raise

    parallel.__doc__ = f"{inspect.cleandoc(parallel.__doc__ or '')}\n" + arguments.document(
        arguments.PARALLEL_FLAGS, lambda flag: f"%%parallel {flag.example}"
    )

    def _command(self, name: str, rest: str, variables: dict[str, Any]) -> None:
        """Carry out `%parallel on`, `off`, `wait` or `report`."""
        if name == "on":
            words = self._expand(rest, variables)
            switch.turn_on(arguments.parse_loop_options("%parallel on", words, ChainMap(variables, self.shell.user_ns)))
        elif word := rest.partition("#")[0].strip():
            raise UsageError(f"%parallel {name} takes no options, but was given {word}")
        elif name == "off":
            switch.turn(is_on=False)
        elif name == "wait":
            if background := waiting.order():
                background.wait_for_all()
        else:
            display(monitor.with_text(report.as_html()), raw=True)

    def _read(self, line: str, body: str | None, variables: dict[str, Any]) -> "Cell | _OnRanks | None":
        """Parse and check the magic's options and code, and return the cell to start.

        Return None if nothing is left to run: `--explain` prints the plan, and `--background` starts the cell in its
        own process. None of the user's statements runs in the kernel here.
        """
        shell, magic = self.shell, "%parallel" if body is None else "%%parallel"
        words, code = arguments.split_line(line) if body is None else (line, body)
        options = arguments.parse_loop_options(
            magic, self._expand(words, variables), ChainMap(variables, shell.user_ns)
        )
        code = code.replace("\r\n", "\n").replace("\r", "\n")
        # Lines are numbered as the user sees them, with the magic's own as the first.
        shown = code if body is None else f"%%parallel {line}\n{code}"
        blank = len(list(takewhile(str.isspace, code.splitlines(keepends=True))))  # IPython drops these
        source = "\n" * (blank + (body is not None)) + shell.transform_cell(code)
        filename = ipython_.add_cell(shell, source, shown)
        publisher.publish_cell(filename, source)
        tree = ast.parse(source, filename)
        futures.follow(tree, shell.compile)
        if body is None and (options.background or options.ranks):
            flag = "--background" if options.background else "--ranks"
            raise UsageError(f"{flag} is for a whole cell. Begin the cell with %%parallel {flag}, with two signs.")
        if body is None and not (
            len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr) and any(find_sites(tree.body))
        ):
            raise UsageError(
                "%parallel takes one list, set or dict comprehension: %parallel [f(x) for x in items]\n"
                "For a `for` loop, put %%parallel, with two signs, on the first line of its cell.\n"
                "For the whole notebook there are %parallel on, off, report and wait."
            )
        namespace = shell.user_global_ns
        caller = _locals_of_caller(tree, variables) if body is None and variables is not namespace else {}
        if options.job.io:
            lifting.lift_awaiting(tree.body)
            if line_number := lifting.gathering_line(tree.body):
                warn(ParallelWarning(_GATHERS), (filename, line_number))
        sites = list(find_sites(tree.body))
        _check_names(magic, tree, namespace, options)
        if not options.ranks and (options.job.pool is not None or options.job.gpus is not None):
            try:
                pools.choose_pool(options.job)  # so that a mistake shows before any statement runs
            except (TypeError, ValueError) as error:
                raise UsageError(f"{magic}: {error}") from None
        if not options.explain:
            if idle := _idle_under_serial(options):
                warn(ParallelWarning(f"With --serial the cell is plain Python, so {idle} nothing."), (filename, 1))
            elif options.job.keep:
                folder.claim(options.job.keep)  # so that a mistake shows before any statement runs
            if options.background and _starts_in_background(shell, tree, filename, options):
                return None
            if options.ranks:
                return _OnRanks(tree, filename, namespace, options)
            return SearchingCell(tree, sites, filename, namespace, options, caller)
        print(explain(shown.splitlines(), tree, sites, namespace, caller, options))
        return None

    def _expand(self, words: str, variables: dict[str, Any]) -> str:
        """Expand `$name` and `{expression}` in the options, as IPython does for other magics."""
        try:
            return str(DollarFormatter().vformat(words, (), {**self.shell.user_ns, **variables}))
        except Exception as error:
            raise UsageError(f"cannot expand the options {words.strip()!r}: {error}") from None

    @line_magic
    def workers(self, line: str) -> None:
        """Show or control the default pool.

        %workers [status]
        %workers stacks                                      where each busy worker is, even in a deadlock
        %workers start [-n N] [--gpus LIST] [--threads N]    start them now; later jobs default to these
        %workers restart [-n N] [--gpus LIST] [--threads N]
        %workers stop                                        the next job starts new workers
        """
        try:
            print(workers.command(line))
        except BaseException as error:
            hide_our_frames(error)
            raise

    @line_magic
    def loaders(self, line: str) -> None:
        """Report on the torch and fastai loaders seen so far, or switch the watching of them.

        %loaders [report]    each one's throughput and verdict
        %loaders off
        %loaders on          the default
        """
        print(loaders.command(line))

    @line_magic
    def memory(self, line: str) -> None:
        """Show what holds tensors and large arrays, by device, with the growth since the last call and the cure."""
        if word := line.partition("#")[0].strip():
            raise UsageError(f"%memory takes no options, but was given {word}")
        print(self._memory.make(self.shell.user_ns))

    @functools.cached_property
    def _memory(self) -> Reports:
        return Reports()

    @line_magic
    def monitor(self, line: str) -> None:
        """Show the jobs, workers and GPUs in this cell's output, live while later cells run.

        It is for front ends that have no sidebar, such as VS Code and Colab. A terminal gets the figures once, as text.
        """
        if word := line.partition("#")[0].strip():
            raise UsageError(f"%monitor takes no options, but was given {word}")
        monitor.show(self.shell)


def _starts_in_background(shell: Any, tree: ast.Module, filename: str, options: LoopOptions) -> bool:
    """Start the cell in the background, and return True.

    If only the kernel can run it, say why, wait for the background cells that it needs, and return False.
    """
    from parallel_magics.dedicated.background import order

    try:
        order.start(tree, filename, shell.user_global_ns, options)
    except CannotSend as error:
        print(f"This cell runs in the foreground. {str(error).partition(chr(10))[0]}", file=sys.stderr, flush=True)
        waiting.wait_for(shell, tree.body)
        return False
    return True


class _OnRanks(NamedTuple):
    """A cell with `--ranks`, whose `start` runs the whole cell in each rank."""

    tree: ast.Module
    filename: str
    namespace: dict[str, Any]
    options: LoopOptions

    def start(self) -> Any:
        from parallel_magics.dedicated import launching

        assert self.options.ranks is not None
        return launching.run_cell(self.tree, self.filename, self.namespace, self.options.ranks, self.options.job)


def _idle_under_serial(options: LoopOptions) -> str:
    """Name the options that `--serial` makes useless, followed by "do" or "does", or return an empty string.

    With `--rate` or `--resume` a loop still runs as a job, so `--errors` still applies.
    """
    job, is_plain = options.job, not (options.resume or options.job.rate)
    given: dict[str, object] = {"--keep": job.keep, "--timeout": job.timeout, "--retries": job.retries}
    given["--errors"] = is_plain and job.errors == "continue"
    names = [name for name, value in given.items() if value and job.serial]
    return f"{' and '.join(names)} {'do' if names[1:] else 'does'}" if names else ""


def _check_names(magic: str, tree: ast.Module, namespace: dict[str, Any], options: LoopOptions) -> None:
    """Raise `UsageError` if `--ordered` or `--private` names an unknown variable."""
    assigned = usage(tree).binds
    for flag, names in (("--ordered", options.ordered), ("--private", options.job.private)):
        for name in names:
            if name not in namespace and name not in assigned:
                raise UsageError(f"{magic}: {flag} names {name}, which is not a variable.")


def _locals_of_caller(tree: ast.Module, variables: dict[str, Any]) -> dict[str, Any]:
    """Rename the caller's locals in the tree, so that they clash with no global, and return them by new name.

    This lets `%parallel` inside a function see that function's variables.
    """
    names = {name: f"{name}_of_caller" for name in usage(tree).reads if name in variables}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
    return {new: variables[old] for old, new in names.items()}
