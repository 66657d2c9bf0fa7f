"""Candidate loops that are inside libraries, and so have no syntax in the notebook."""

import ast
import functools
import sys
from types import FrameType
from typing import Any

from parallel_magics.loops.candidates import joblib_, numpy_
from parallel_magics.loops.candidates.candidate import CandidateLoop
from parallel_magics.loops.candidates.search import Search
from parallel_magics.loops.planning.forms import LoopSyntax, Shape
from parallel_magics.options import Options
from parallel_magics.patches import Patches
from parallel_magics.worker.environment.imports import importer


class LibraryLoops:
    """Keeps the candidate loops inside libraries, each identified by the notebook line that led to it.

    It also owns the patches on those libraries, which last until it is closed, and so can serve one cell after another.
    """

    def __init__(self, options: Options) -> None:
        self.patches = Patches()
        self._cell: tuple[Search, dict[str, Any]] | None = None  # the running cell's search, and its namespace
        self._candidates: dict[object, CandidateLoop] = {}
        importer.patch_when_imported("joblib", functools.partial(joblib_.watch, self), self.patches)
        if not options.keep:  # NumPy's loops would shift the numbers by which a store knows the others
            importer.patch_when_imported("numpy", functools.partial(numpy_.watch, self), self.patches)

    def begin_cell(self, search: Search, namespace: dict[str, Any]) -> None:
        """Add the loops that are found from now on to this search."""
        self._cell = search, namespace

    def end_cell(self) -> None:
        """Forget the cell's loops, and leave the libraries' calls alone until the next cell."""
        self._cell, self._candidates = None, {}

    def close(self) -> None:
        self.patches.undo()

    def enter(self) -> tuple[CandidateLoop, FrameType] | None:
        """Return the candidate loop and the notebook's frame, if this entry should be watched.

        The function that is patched into the library must call this directly, since the callers above it are counted.
        """
        if not (cell := self._cell):
            return None
        frame: Any = sys._getframe(2)
        (search, namespace), callers = cell, []
        while frame and frame.f_globals is not namespace:
            callers.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        if frame is None:
            return None
        key = (*callers[:3], frame.f_code, frame.f_lineno)
        if key not in self._candidates:
            line = ast.Pass(lineno=frame.f_lineno, end_lineno=frame.f_lineno, col_offset=0)
            self._candidates[key] = search.new_candidate(LoopSyntax(Shape.MAP, line), frame.f_code.co_filename)
        return (candidate, frame) if (candidate := self._candidates[key]).enter() else None
