"""Starts background cells, and makes later statements wait for those that they need."""

import ast
import copy
import dataclasses
import functools
import sys
from contextlib import suppress
from typing import Any

from parallel_magics import system
from parallel_magics.dedicated import launching, randomness, sending
from parallel_magics.dedicated.background import objects
from parallel_magics.dedicated.background.cell import RunningCell
from parallel_magics.dedicated.background.job import BackgroundJob, Claims, pending
from parallel_magics.dedicated.background.needs import Needs, surely_assigned
from parallel_magics.dedicated.background.process import HANDOVER, NO_INPUT, Needed, RunInBackground
from parallel_magics.errors import CannotSend, ParallelError
from parallel_magics.jobs import latest
from parallel_magics.jobs.failures import cell_name
from parallel_magics.jobs.job import Job
from parallel_magics.jobs.reporting import rows
from parallel_magics.jobs.state import JobState
from parallel_magics.loops.analysis.usage import usage, walk
from parallel_magics.loops.candidates.cell import SearchingCell
from parallel_magics.loops.planning import awaits, mending
from parallel_magics.loops.planning.sites import fault_in, find_sites
from parallel_magics.loops.runtime.stopped import Handover, consumer_of, handover_of, stopped_loops
from parallel_magics.options import LoopOptions
from parallel_magics.pool import pages
from parallel_magics.transfer.shared import SharedData


def take_arrivals() -> None:
    """Apply the results of the background cells that have ended."""
    for job in list(pending):
        if job.cell.has_ended.is_set():
            job.arrive()


def wait_for(needs: Needs) -> None:
    """Wait for the background cells that some statements need, and raise the error of one that has failed."""
    for job in list(pending):
        if job in pending and (reason := job.claims.reason(needs)):
            if not job.cell.has_ended.is_set():
                print(f"Waiting for {job.cell.name} in the background, {reason}.", file=sys.stderr, flush=True)
            job.wait()
            if pending:  # the new values may lead to objects of other pending cells
                return wait_for(needs.again())
    for job in pending:
        job.touched |= job.shared.known.keys() & needs.objects.keys() if job.shared.known else set()
    return None


def note_assigned(names: set[str]) -> None:
    """Record that a statement has assigned these variables, so that no background cell's results replace them."""
    for job in pending:
        job.claims.assigned_since |= names


def wait_for_all() -> None:
    """Wait for every background cell, for `%parallel wait`, and then raise the first error."""
    for job in list(pending):
        while not job.cell.has_ended.wait(0.1):
            pass
    take_arrivals()
    for job in list(pending):
        job.forget_error() if job.claims.is_replaced else job.wait()


def cancel_all() -> None:
    """Cancel every pending background cell and drop its error, when the extension is unloaded."""
    for job in list(pending):
        job.cancel()
        job.forget_error()


def _new_cell(tree: ast.Module, filename: str, namespace: dict[str, Any], options: LoopOptions) -> SearchingCell:
    """Build the cell in the kernel without running it, to find or rebuild one of its loops for `--resume`."""
    return SearchingCell(tree, list(find_sites(tree.body)), filename, namespace, options, {})


def _stopped_job(tree: ast.Module, filename: str, namespace: dict[str, Any], options: LoopOptions, at: Handover) -> Job:
    """Rebuild in the kernel a loop that has stopped in the background, so that it can be resumed."""
    return _new_cell(tree, filename, namespace, options).stopped_job(at)


def start(tree: ast.Module, filename: str, namespace: dict[str, Any], options: LoopOptions) -> None:
    """Start a cell in the background. Raises `CannotSend` if only the kernel can run it."""
    body, cell_id = tree.body, row.cell_id if (row := rows.of_cell()) else None
    _check(tree, namespace, options)
    take_arrivals()
    for job in [each for each in pending if cell_id and each.cell_id == cell_id]:  # a rerun drops the old error
        job.forget_error()
    resumed, roots = _find_stopped(tree, filename, namespace, options) if options.resume else (None, {})
    options = dataclasses.replace(options, background=False, resume=False)
    needs, used = Needs(body, namespace), usage(*body)
    needed = _needed_cells(needs)
    variables = sending.needed_names(body).union(*(job.reads_later for job in needed))
    variables |= {node.id for node in walk(*body) if isinstance(node, ast.Name)} if resumed else set()
    roots |= {f"the variables of {job.cell.name}": list(job.shared.variables.values()) for job in needed}
    shared = sending.pack(namespace, roots, names := sending.names_of(awaits.compiled(tree, filename), variables))
    earlier = [_describe_needed(job, shared) for job in needed]
    assigned = used.binds | used.binds_later | shared.written
    changes = objects.may_change(body, needs.callees.functions, shared.objects, namespace)
    is_seeded = bool(randomness.seeded_states()) or any("seed" in word for word in shared.words | needs.callees.words)
    claims = Claims(assigned, changes, is_seeded and needs.may_draw, namespace)
    claims.words = needs.words
    notebook = sending.notebook_state_for(shared, 1, _threads_of_kernel(), names)
    preload = [*sending.preloads(shared), RunInBackground.__module__]
    cell = RunningCell(
        cell_name(filename) or "a cell", cell_id, preload, [job.cell for job in needed], has_ranks=bool(options.ranks)
    )
    board = pages.board.folder if pages.board else None
    cell.start(RunInBackground(notebook, tree, filename, options, earlier, board, cell.id), shared.segment)
    shared.forget_parcels()
    job = BackgroundJob(
        cell, shared, claims, needed, functools.partial(_stopped_job, tree, filename, namespace, options)
    )
    job.cell_id, job.reads_later = cell_id, used.later
    # Later statements get these variables from the new cell, so they need not wait for older cells that assign them.
    for other in pending:
        had_names, other.claims.names = bool(other.claims.names), other.claims.names - surely_assigned(body)
        other.claims.is_replaced |= had_names and not (other.claims.names or other.claims.changes or other in needed)
    pending.append(job)
    latest.note(job)
    if resumed:
        resumed.refusal = f"This loop has gone on in {cell.name}, in the background."
    else:
        sites = list(find_sites(body))
        stopped_loops.begin_cell(sites, used.binds.union(*map(mending.outputs, sites)))


def _check(tree: ast.Module, namespace: dict[str, Any], options: LoopOptions) -> None:
    """Raise `ParallelError` if the cell cannot run as asked, or `CannotSend` if only the kernel can run it."""
    if "input" in (used := usage(*tree.body)).reads - used.binds and "input" not in namespace:
        raise ParallelError(NO_INPUT)
    if options.ranks:
        launching.lay_out(options.ranks, options.job, "--")
        launching.check_cell(tree, namespace)
    if fault := fault_in(tree.body, namespace):
        raise CannotSend(f"{fault}.")
    if options.job.pool is not None:
        raise CannotSend("Only the kernel can reach the workers of --pool.")


def _find_stopped(
    tree: ast.Module, filename: str, namespace: dict[str, Any], options: LoopOptions
) -> tuple[Job, dict[str, object]]:
    """Return the stopped job that `--resume` continues, and the data that the new process needs for it."""
    job, number = _new_cell(copy.deepcopy(tree), filename, namespace, options).find_stopped()
    consumer_of(job).loop.take_back_iteration()
    if job.life.state is JobState.FINISHED or not (handover := handover_of(job, number)):
        raise CannotSend("The rest of its loop's items can be read only in the kernel.")
    return job, {HANDOVER: handover}


def _needed_cells(needs: Needs) -> list[BackgroundJob]:
    """Return the running cells that a new one must wait for, directly or not. Raise the error of a failed one."""
    if needs.may_use_anything:
        raise CannotSend(
            "One of its functions uses `globals`, `eval` or the like, which hides the variables that it needs."
        )
    found: set[BackgroundJob] = set()
    for job in reversed(list(pending)):
        if job.has_arrived and job.claims.reason(needs):
            job.wait()
        elif not job.has_arrived and (job in found or job.claims.reason(needs)):
            found |= {job, *(each for each in job.needed if not each.has_arrived)}
    return [job for job in pending if job in found]


def _describe_needed(job: BackgroundJob, shared: SharedData) -> Needed:
    """Prepare a new cell's process to receive the results of the earlier cell `job`, which is still running.

    Those results may refer to the notebook's objects. Add the objects to `shared`, and return the table by which the
    new process finds its copies of them.
    """
    later = {id(each.brought): each.cell.id for each in job.needed if not each.has_arrived}
    present = [obj for space in job.spaces if id(space) not in later for obj in space]
    with suppress(CannotSend):  # such objects were only temporaries made while pickling others
        shared.add({f"the objects of {job.cell.name}": [obj for obj in present if id(obj) not in shared.known]})
    spaces: list[list[int] | int] = [
        later[id(space)] if id(space) in later else [shared.known.get(id(obj), 0) for obj in space]
        for space in job.spaces
    ]
    return Needed(job.cell.id, spaces, frozenset(job.claims.kept()))


def _threads_of_kernel() -> int:
    """Return how many threads the kernel would compute with, so that a background cell gets as many."""
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads()) if torch else system.machine.usable_cpus()
