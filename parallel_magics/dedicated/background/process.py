"""Inside a background cell's process. It acts as a kernel does: it runs the cell, and drives workers of its own."""

import ast
import builtins
import queue
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from parallel_magics import system
from parallel_magics.backends import hooks
from parallel_magics.dedicated import arrival, launching, randomness
from parallel_magics.dedicated.messages import FAILURE, Cancel, Described, Earlier, NotebookState, Outcome, Peek, Peeked
from parallel_magics.dedicated.workspace import Workspace
from parallel_magics.errors import CannotSend, ParallelError, hide_our_frames
from parallel_magics.jobs import debugging, failures, latest
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.reporting import output, rows, status
from parallel_magics.jobs.reporting.publisher import publisher
from parallel_magics.loops.candidates.cell import SearchingCell
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.options import LoopOptions
from parallel_magics.pool import pages
from parallel_magics.pool.context import recorder
from parallel_magics.telemetry import numbers
from parallel_magics.telemetry.board import Board
from parallel_magics.transfer import references, tokens
from parallel_magics.transfer.adapters import ipython_
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import resident
from parallel_magics.worker.commands import Services
from parallel_magics.worker.debugging.debugger import PostMortem
from parallel_magics.worker.environment import context
from parallel_magics.worker.messages import Typed
from parallel_magics.worker.output import displays

# Keys of `Results.extras`. `HANDOVER` is also the key under which a resumed loop is sent to this process.
HANDOVER, RESULTS, FAILURES, TIMELINE = "its stopped loop", "its job's results", "its failures", "its timeline"
NO_INPUT = "A background cell cannot take input. Ask for it in a cell before this one."
_DESCRIBE_SECONDS = 0.25
# The least time between saves of a loop's progress, and the share of the time that saving may take.
_LEAST_SAVE_SECONDS, _SAVE_SHARE = 2.0, 0.01


class Needed(NamedTuple):
    """An earlier background cell whose results this one waits for, and how to resolve their references.

    The references index the objects of all `spaces`, concatenated. Each entry is either the numbers that those objects
    have in this process, or the id of a still earlier cell whose results contain them.
    """

    cell: int
    spaces: list[list[int] | int]
    kept: frozenset[str]  # the variables that later cells have assigned, which these results must not replace


class RunInBackground(NamedTuple):
    """The command that makes a dedicated process run a background cell."""

    notebook: NotebookState
    tree: ast.Module
    filename: str
    options: LoopOptions
    needed: list[Needed]
    board: Path | None
    number: int  # selects a range of ids for its workers and jobs, apart from the kernel's

    def run(self, services: Services, segments: list[Segment]) -> None:
        _CellRunner(self, services, segments).run()


def _no_input(*_: object, **__: object) -> NoReturn:
    raise ParallelError(NO_INPUT)


class _CellRunner:
    """Runs the cell in the main thread, while the reporter thread answers the kernel."""

    def __init__(self, command: RunInBackground, services: Services, segments: list[Segment]) -> None:
        self._command, self._services = command, services
        self._workspace = Workspace(command.notebook, services, segments)
        self._row, self._cell = rows.CellRow(), list[SearchingCell]()
        self._earlier: queue.SimpleQueue[tuple[Earlier, Segment]] = queue.SimpleQueue()
        self._peeks: list[Peek] = []
        self._is_open = False  # whether the variables have been loaded
        self._next_description, self._next_save = 0.0, time.perf_counter() + _LEAST_SAVE_SECONDS
        self._workspace.on_tick = self._answer_kernel

    def run(self) -> None:
        """Load the variables, run the cell, and send the kernel its outcome, also after an error."""
        workspace, failure = self._workspace, None
        try:
            self._become_kernel()
            self._take_earlier_results()
            tokens.make_own()
            self._is_open = True
            workspace.run(self._run_cell)
        except BaseException as error:
            hide_our_frames(failure := error)
        self._row.close()
        self._next_description = 0.0
        extras = self._about_job() | ({HANDOVER: self._cell[0].handover()} if failure and self._cell else {})
        origin = debugging.origin_of(failure.__traceback__) if failure else None
        workspace.finish(failure, extras, True, status.traceback_text(failure) if failure else "")
        if origin:
            self._relay_debugger(origin)

    def _become_kernel(self) -> None:
        """Set up this process to act as a kernel, with the notebook's variables and the real kernel's board."""
        command = self._command
        numbers.set_apart(command.number)
        pages.board = Board(command.board) if command.board else None
        failures.cell_names.update({file: name for file, (name, _) in command.notebook.cells.items() if name})
        output.is_relayed = True
        self._workspace.open()
        resident.identity, builtins.input = None, _no_input
        recorder.watches_loaders = lambda: context.load(command.notebook.spec.context).watches_loaders
        rows.cell.set(self._row)
        hooks.install()

    def _take_earlier_results(self) -> None:
        """Wait for the results of each earlier cell that this one needs, and apply them."""
        workspace, brought = self._workspace, dict[int, list[Any]]()
        resolve = references.resolver(list(workspace.objects))
        for needed in self._command.needed:
            message, segment = self._earlier.get()
            objects: list[Any] = []
            for space in needed.spaces:
                objects += brought[space] if isinstance(space, int) else [each and resolve(each) for each in space]
            results, brought[needed.cell] = arrival.open_results(message.results, segment, workspace.namespace, objects)
            arrival.apply(results, workspace.namespace, needed.kept)
            randomness.restore(results.generators)
            workspace.objects += brought[needed.cell]

    def _run_cell(self) -> None:
        """Run the cell, or resume its stopped loop, and display the value of its last expression."""
        _, tree, filename, options, *_ = self._command
        namespace = self._workspace.namespace
        if options.ranks:
            value = launching.run_cell(tree, filename, namespace, options.ranks, options.job)
        else:
            self._cell.append(
                cell := SearchingCell(tree, list(find_sites(tree.body)), filename, namespace, options, {})
            )
            cell.on_iteration = self._save_progress
            handover = self._workspace.session.roots.get(HANDOVER)
            value = cell.stopped_job(handover).go_on(options.job) if handover else cell.start()
        if value is not None and not ipython_.is_silenced(filename):
            displays.display(value)

    def _about_job(self) -> dict[str, Any]:
        """Return the results, failures and timeline of the cell's last job, for `pm.last_job()` in the kernel."""
        if not isinstance(job := latest.last_job(), Job):
            return {}
        return {RESULTS: job.results, FAILURES: job.failures, TIMELINE: job.ledger.timeline}

    def _save_progress(self) -> None:
        """Send the kernel what the loop has done so far, so that this process's death does not lose it."""
        if (started := time.perf_counter()) < self._next_save:
            return
        if handover := self._cell[0].handover():
            sent = self._workspace.pack_results({HANDOVER: handover}, segment := Segment())
            self._workspace.send(Outcome(sent, None, is_final=False), segment)
        now = time.perf_counter()
        self._next_save = now + max(_LEAST_SAVE_SECONDS, (now - started) / _SAVE_SHARE)

    def _answer_kernel(self) -> None:
        """Handle the kernel's messages, and send it the monitor's state. The reporter thread's lock is held."""
        try:
            arrived = self._services.mail.arrived()
        except EOFError:  # the kernel has gone, and this process will soon end too
            return
        for message, segments in arrived:
            if isinstance(message, Earlier):
                self._earlier.put((message, segments[0] if segments else Segment()))
            elif isinstance(message, Peek):
                self._peeks.append(message)
            elif isinstance(message, Cancel):
                self._cancel()
        while self._peeks and self._is_open:
            segment = Segment()
            self._services.channel.send(self._peek(self._peeks.pop(0), segment), [segment])
        if time.perf_counter() >= self._next_description:
            self._next_description = time.perf_counter() + _DESCRIBE_SECONDS
            with suppress(RuntimeError):  # the main thread has changed a table meanwhile
                self._services.channel.send(Described(publisher.state()))

    def _cancel(self) -> None:
        """Cancel the running jobs, or interrupt the cell's own code if there is none."""
        if running := list(rows.running.values()):
            for row in running:
                row.cancel()
        else:
            system.processes.interrupt_main_thread()

    def _peek(self, request: Peek, segment: Segment) -> Peeked:
        """Answer `job.peek` with a copy of the variable, packed into `segment`, or with why there is none."""
        variables = self._workspace.namespace | (self._cell[0].values_so_far if self._cell else {})
        if request.name not in variables:
            return Peeked(request.number, None, f"It has not assigned `{request.name}` yet.")
        trouble = ""
        for _ in range(3):  # the cell may change the variable while it is packed
            try:
                return Peeked(
                    request.number, self._workspace.pack_copy(request.name, variables[request.name]).seal(segment)
                )
            except CannotSend as error:
                trouble = str(error)
        return Peeked(request.number, None, trouble)

    def _relay_debugger(self, origin: debugging.Origin) -> None:
        """Relay debugger messages between the kernel and the worker of this process that holds the failure."""
        mail, channel, contact = self._services.mail, self._services.channel, origin.contact
        while True:
            message, _ = mail.next()
            if isinstance(message, PostMortem | Typed):
                contact.send(PostMortem(origin.failure) if message == PostMortem(FAILURE) else message)
                if prompt := contact.receive():
                    channel.send(prompt)
                else:
                    sys.exit()
