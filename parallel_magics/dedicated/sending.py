"""Packs what a cell or a call needs of the notebook, for a dedicated process."""

import ast
import io
import logging
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from parallel_magics import system
from parallel_magics.dedicated import randomness
from parallel_magics.dedicated.messages import NotebookState
from parallel_magics.dedicated.workspace import NoItems
from parallel_magics.errors import CannotSend
from parallel_magics.jobs.failures import cell_name
from parallel_magics.loops.analysis.usage import calls_in, usage
from parallel_magics.pool.context import current_context
from parallel_magics.pool.modules import own_modules
from parallel_magics.pool.processes import fork_safe
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.names import Names, names_in
from parallel_magics.transfer.origin import package_of
from parallel_magics.transfer.shared import SharedData
from parallel_magics.transfer.tracking import registries
from parallel_magics.worker import resident
from parallel_magics.worker.environment import rng
from parallel_magics.worker.messages import Entropy, JobSpec


def needed_names(body: list[ast.stmt]) -> set[str]:
    """Return the variables whose present values these statements, or the functions that they define, may use.

    Only these are sent to the cell's process. One that the statements assign before any use is left out.
    """
    needed, bound, in_functions = set[str](), set[str](), set[str]()
    for statement in body:
        used = usage(statement)
        in_functions |= used.later
        at_once = usage(*_evaluated_at_once(statement)).reads
        runs_code = calls_in(*_evaluated_at_once(statement)) or getattr(statement, "decorator_list", None)
        needed |= (at_once | used.deletes | (in_functions if runs_code else set())) - bound
        bound |= used.sure
    return needed


def _evaluated_at_once(statement: ast.AST) -> list[ast.AST]:
    """Return the parts of a statement that are evaluated when it runs, leaving out the body of a `def`."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        arguments = (each for each in ast.walk(statement.args) if isinstance(each, ast.expr))
        return [*statement.decorator_list, *arguments, *filter(None, [statement.returns])]
    if isinstance(statement, ast.ClassDef):
        inner = (part for each in statement.body for part in _evaluated_at_once(each))
        return [*statement.decorator_list, *statement.bases, *statement.keywords, *inner]
    return [statement]


def names_of(code: CodeType, variables: Collection[str]) -> Names:
    """Summarise a cell's code so that only these variables are sent, and any that its strings name, as in a query."""
    names = names_in(code)
    return names._replace(read=frozenset(variables) | (names.read - names.mentioned))


def pack(namespace: dict[str, Any], roots: Mapping[str, object], names: Names | None) -> SharedData:
    """Pack the labelled objects in `roots`, with the variables that they use or that a cell's `names` read.

    Raise `CannotSend` if any of that cannot leave the kernel.
    """
    shared = SharedData(namespace)
    shared.add(roots, names)
    _add_classes(shared)
    shared.add_patches()
    own_modules.check(shared.own_modules)
    registries.check(shared.words, shared.libraries)
    if shared.kernel_state:
        raise CannotSend(shared.kernel_state)
    for obj in (*shared.variables.values(), *shared.objects):
        if what := _what_belongs_to_kernel(obj):
            name = next((f"`{name}`" for name, value in shared.variables.items() if value is obj), "One of its objects")
            raise CannotSend(f"{name} is {what}, of which another process could have only a copy.")
    return shared


def _add_classes(shared: SharedData) -> None:
    """Also send the notebook's classes by name, since `pickle` and `torch.save` look them up that way."""
    loads = not shared.words.isdisjoint(("load", "loads", "read_pickle", "load_learner"))
    for name, value in list(shared.namespace.items()):
        if isinstance(value, type) and (value.__module__, value.__name__) == ("__main__", name):
            with suppress(CannotSend):
                if name not in shared.variables and (loads or id(value) in shared.known):
                    shared.add({}, Names(read=frozenset([name]), written=frozenset(), mentioned=frozenset()))


def _what_belongs_to_kernel(obj: object) -> str | None:
    """Describe an object that only makes sense in the kernel, such as an open file. Return None for any other."""
    if isinstance(
        obj, loaded("matplotlib.figure", "Figure") + loaded("ipywidgets", "Widget") + loaded("tqdm.std", "tqdm")
    ):
        return "shown in the notebook"
    if isinstance(obj, io.TextIOWrapper | io.BufferedReader | io.FileIO) and obj not in (sys.stdout, sys.stderr):
        return None if obj.closed else "an open file"
    return "a database connection" if hasattr(type(obj), "commit") and hasattr(type(obj), "cursor") else None


def notebook_state_for(shared: SharedData, processes: int, threads: int, names: Names | None) -> NotebookState:
    """Collect what a dedicated process needs to reproduce the notebook as it is now.

    `names` summarises a cell's code, and is None for a function call.
    """
    spec = JobSpec(
        task=NoItems(),
        context=current_context(),
        workers=processes,
        threads=threads,
        entropy=Entropy(rng.kernel_entropy(None)),
        private=(),
        output_limit=float("inf"),
        factories=resident.living_factories(),
        checks_changes=False,
    )
    cells = {file: (cell_name(file), "".join(lines)) for file, lines in ipython_.cells()}
    return NotebookState(
        spec=spec,
        parcels=shared.parcels,
        cells=cells,
        generators=randomness.seeded_states(),
        own_modules=shared.own_modules,
        imports=sorted(names.imported if names else ()),
        has_log_handlers=bool(logging.root.handlers),
    )


def preloads(shared: SharedData, *also: str) -> list[str]:
    """Return the modules for the launcher to import, so that the next such process starts quickly.

    Libraries that probe CUDA on import are left out, since a forked process could then not use it.
    """
    libraries = shared.libraries | {*map(package_of, shared.required), *also}
    # Any optimizer imports this on first use.
    lazy = ["torch._dynamo"] * ("torch" in libraries and not system.machine.has_gpu_driver())
    return [*fork_safe(libraries), *lazy]
