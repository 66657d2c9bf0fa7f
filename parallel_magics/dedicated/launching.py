"""`pm.launch` and `%%parallel --ranks`: checks what is asked for, and starts the job."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from parallel_magics import system
from parallel_magics.dedicated import group, sending
from parallel_magics.dedicated.rank import ARGUMENTS, FUNCTION, LAST, STATEMENTS
from parallel_magics.dedicated.ranks import RankLayout, RanksConsumer
from parallel_magics.errors import ParallelError, hide_our_frames
from parallel_magics.jobs.failures import cell_name
from parallel_magics.jobs.job import Job
from parallel_magics.loops.planning.sites import fault_in
from parallel_magics.options import Options, check_ranks
from parallel_magics.pool import gpus as devices
from parallel_magics.pool.interrupts import DelayedInterrupts
from parallel_magics.telemetry.nvml import WITHOUT_GPUS
from parallel_magics.transfer.names import Names
from parallel_magics.worker import resident

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    *args: Any,
    ranks: int | str,
    gpus: Any = None,
    threads: int | None = None,
    timeout: float | None = None,
) -> list[T]:
    """Call `fn(*args)` once in each of `ranks` workers, which form one `torch.distributed` group.

    It returns each rank's value, in order. What rank 0 changes, such as a model that it is given, is changed in the
    notebook too. With `gpus`, each rank has one of those; `ranks="all"` is one rank for each::

        losses = pm.launch(train, model, ranks=2)
    """
    try:
        if not callable(fn):
            raise TypeError(f"the first argument must be a function, not a {type(fn).__name__}")
        options = Options.parse({"gpus": gpus, "threads": threads, "timeout": timeout, "progress": False})
        layout = lay_out(check_ranks("ranks", ranks), options, "")
        label = f"{getattr(fn, '__name__', type(fn).__name__)} on {layout.size} ranks"
        return _run(label, vars(sys.modules["__main__"]), {FUNCTION: fn, ARGUMENTS: args}, None, layout, options)
    except BaseException as error:
        hide_our_frames(error)
        raise


def lay_out(ranks: int | str, options: Options, prefix: str) -> RankLayout:
    """Return the ranks' layout, after checking it against the machine. Messages put `prefix` before option names."""
    if importlib.util.find_spec("torch") is None:
        raise ParallelError(
            f"{'--ranks' if prefix else 'pm.launch'} needs PyTorch, which is not installed. Run: pip install torch"
        )
    if resident.identity is not None:
        raise ParallelError("Ranks cannot be started inside a worker. Start them from a cell.")
    try:
        gpus = devices.resolve(options.gpus or ("all" if ranks == "all" else None))
    except ParallelError as error:
        if ranks != "all":
            raise
        why = str(error).removesuffix(f" {WITHOUT_GPUS}")
        raise ParallelError(
            f"{_spell_ranks(ranks, prefix)} is one rank for each GPU. {why} "
            f"Give a number of ranks, as in {_spell_ranks(2, prefix)}."
        ) from None
    size = len(gpus) if isinstance(ranks, str) else ranks
    if gpus and len(set(gpus[:size])) < size:
        count = len(set(gpus))
        raise ParallelError(
            f"{prefix}ranks asks for {size} ranks on {count} {'GPU' if count == 1 else 'GPUs'}, and NCCL needs a GPU "
            f"for each. Use fewer ranks, or name a different GPU for each in {'--gpus' if prefix else 'gpus='}."
        )
    return RankLayout(size, gpus[:size], options.threads or max(1, system.machine.usable_cpus() // size))


def _spell_ranks(ranks: int | str, prefix: str) -> str:
    """Return the `ranks` option as it is typed in a magic, which has a `prefix`, or in a call."""
    return f"{prefix}ranks {ranks}" if prefix else f"ranks={ranks!r}"


def check_cell(tree: ast.Module, namespace: dict[str, Any]) -> None:
    """Raise `ParallelError` if the cell has code that cannot run in a rank."""
    if fault := fault_in(tree.body, namespace):
        raise ParallelError(f"{fault}. With --ranks, move it to a cell of its own.")


def run_cell(tree: ast.Module, filename: str, namespace: dict[str, Any], ranks: int | str, options: Options) -> Any:
    """Run the whole cell in each rank. Returns the value of rank 0's last expression."""
    layout, body = lay_out(ranks, options, "--"), tree.body
    check_cell(tree, namespace)
    last = body[-1].value if body and isinstance(body[-1], ast.Expr) else None
    roots = {
        STATEMENTS: compile(ast.Module(body[:-1] if last else body, []), filename, "exec"),
        LAST: compile(ast.Expression(last) if last else "None", filename, "eval"),
    }
    names = sending.names_of(compile(tree, filename, "exec"), sending.needed_names(body))
    label = f"{(cell_name(filename) or 'a cell').capitalize()} on {layout.size} ranks"
    return _run(label, namespace, roots, names, layout, options.updated({"progress": False}))[0]


def _run(
    label: str,
    namespace: dict[str, Any],
    roots: Mapping[str, Any],
    names: Names | None,
    layout: RankLayout,
    options: Options,
) -> list[Any]:
    """Pack what the ranks need, run them as a job, and return each rank's value."""
    with DelayedInterrupts(guards_state=False):
        shared = sending.pack(namespace, roots, names)
        for obj in (*shared.variables.values(), *shared.objects):
            if isinstance(obj, group.made_for_one_process()):
                raise ParallelError(
                    f"The ranks would be given the kernel's {type(obj).__name__}, which was made for one process, so "
                    "each would train alone.\nMake it inside the cell or the function that the ranks run."
                )
        with suppress(ParallelError):
            if not layout.gpus and len(devices.resolve("all")) >= layout.size:
                option = "gpus='all'" if names is None else "--gpus all"
                print(f"The ranks run on the CPU. To give each a GPU, add {option}.", file=sys.stderr)
        consumer = RanksConsumer(label, shared, layout, names)
        return consumer.deliver(Job(consumer, options))
