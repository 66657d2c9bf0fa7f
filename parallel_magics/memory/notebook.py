"""Builds the `%memory` report from everything in a notebook that can hold memory."""

import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from parallel_magics.jobs.latest import last_job
from parallel_magics.memory import parts, report, workers
from parallel_magics.memory.census import Census
from parallel_magics.system import collector
from parallel_magics.telemetry.text import size
from parallel_magics.transfer.adapters import matplotlib_
from parallel_magics.worker.resident import PerWorker

_OF_IPYTHON = re.compile(r"_{1,3}|_i{0,3}\d*|_[iod]h|In|Out|__\w+__|exit|quit|get_ipython")
_TRACEBACK = "Any other error frees it, such as 1/0 in a cell."
Root = tuple[str, str, Any]  # a path, the statement or advice that frees the object, and the object


def _of_traceback() -> Iterator[Root]:
    """Yield the local variables that the last traceback keeps alive."""
    error, seen = getattr(sys, "last_value", None), set[int]()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(vars(BaseException)["__traceback__"].__get__(error)):
            if not str(frame.f_globals.get("__name__")).startswith(("IPython", "parallel_magics")):
                for name, value in parts.variables_of(frame).items():
                    yield f"the last traceback's {name}, in {frame.f_code.co_name}", _TRACEBACK, value
        error = vars(BaseException)["__context__"].__get__(error)


class Reports:
    """Makes the reports of one notebook, and remembers the last one's sizes."""

    def __init__(self) -> None:
        self._before: dict[str, report.Sizes] = {}

    def make(self, namespace: dict[str, Any]) -> str:
        """Return the text that `%memory` prints, for the kernel and for each worker that has `per_worker` state."""
        variables = {name: value for name, value in namespace.items() if not _OF_IPYTHON.fullmatch(name)}
        names = {each.token: name for name, each in variables.items() if type(each) is PerWorker}
        outputs = namespace.get("_oh", {})
        census = Census(skipped=[namespace, outputs])
        with collector.Paused():
            census.add((name, f"del {name}", value) for name, value in variables.items())
            census.add((f"Out[{number}]", "%reset -f out", value) for number, value in outputs.items())
            census.add(workers.roots(names))
            census.add([("pyplot's open figures", 'plt.close("all")', matplotlib_.open_figures())])
            census.add(_of_traceback())
            census.add([("pm.last_job()", "The next job frees it.", last_job())])
            census.add_graphs()
        found = self._sections("", report.rows_of(census.holders))
        found = found or [f"No tensors or arrays here take {size(report.LEAST_BYTES)}."]
        found += ["There were too many objects to look at them all."] * census.is_cut_short
        for title, rows in workers.ask(names):
            sections = (
                [f"{title} is busy. Run %memory again when its job has ended."]
                if rows is None
                else self._sections(f"{title}, ", rows)
            )
            found += sections or [f"{title} has per_worker state, with no large tensors or arrays."]
        return "\n\n".join(found)

    def _sections(self, whose: str, rows: list[report.Row]) -> list[str]:
        """Format the rows of one process, and remember their sizes for the next report."""
        before, self._before[whose] = self._before.get(whose), {(row.device, row.path): row.bytes for row in rows}
        return list(report.sections(rows, before, whose))
