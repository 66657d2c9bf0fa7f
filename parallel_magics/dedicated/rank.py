"""Inside a rank: joins the group, runs the cell or the call, and sends back what it has done."""

from typing import Any, NamedTuple

from parallel_magics.dedicated import group
from parallel_magics.dedicated.messages import NotebookState
from parallel_magics.dedicated.workspace import Workspace
from parallel_magics.transfer.segment import Segment
from parallel_magics.worker import resident
from parallel_magics.worker.commands import Services

# The keys under which the shared data holds the code to run. Messages about that data show them to the user.
STATEMENTS, LAST, FUNCTION, ARGUMENTS = (
    "the cell",
    "its last line",
    "the function",
    "its arguments",
)
VALUE = "the value"  # the key of a rank's result in `Results.extras`


class RunRank(NamedTuple):
    """The command that makes a process run as one rank."""

    notebook: NotebookState
    rank: int
    folder: str  # holds the files through which the ranks find each other
    gpu: int | None  # in the kernel's numbering

    def run(self, services: Services, segments: list[Segment]) -> None:
        """Join the group, run the user's code, and send its outcome. Only rank 0 sends its changes."""
        workspace, size, extras = Workspace(self.notebook, services, segments), self.notebook.spec.workers, {}
        workspace.reducers = group.reducer_for
        try:
            own = group.ProcessGroup(self.rank, size, self.folder, has_gpus=self.gpu is not None)
            workspace.open()
            resident.identity = resident.Worker(index=self.rank, count=size, gpu=self.gpu)
            own.join()
            own.watch_for_lone_training()
            value = workspace.run(lambda: _evaluate(workspace.session.roots, workspace.namespace))
            own.check_accelerate()
            extras = {VALUE: value} if self.rank == 0 or FUNCTION in workspace.session.roots else {}
        except BaseException as error:
            workspace.finish(error, {}, with_changes=self.rank == 0)
            group.close_connections()
        else:
            workspace.finish(None, extras, with_changes=self.rank == 0)


def _evaluate(roots: dict[str, Any], namespace: dict[str, Any]) -> Any:
    """Call the function or run the cell, and return the result or the value of the last expression."""
    if FUNCTION in roots:
        return roots[FUNCTION](*roots[ARGUMENTS])
    exec(roots[STATEMENTS], namespace)
    return eval(roots[LAST], namespace)
