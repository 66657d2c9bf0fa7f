"""Candidate loops that are inside libraries, and so have no syntax in the notebook."""

import ast
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from parallel_magics.loops.candidates.candidate import CandidateLoop
from parallel_magics.loops.planning.forms import LoopSyntax, Shape
from parallel_magics.patches import Patches
from parallel_magics.worker.environment.imports import importer


class LibraryLoops:
    """Keeps the candidate loops inside libraries, each identified by the notebook line that led to it.

    It also owns the patches on those libraries, which last until it is closed.
    """

    def __init__(self, new_candidate: Callable[[LoopSyntax, str], CandidateLoop], namespace: dict[str, Any]) -> None:
        self._new_candidate, self._namespace, self.patches = new_candidate, namespace, Patches()
        self._candidates: dict[object, CandidateLoop] = {}

    def when_imported(self, library: str, hook: Callable[[Any], object]) -> None:
        """Call `hook` with the library once that is imported, unless this object is closed first."""
        self.patches.on_undo(importer.forget_hook, library, hook)
        importer.when_imported(library, hook)

    def close(self) -> None:
        self.patches.undo()

    def enter(self) -> tuple[CandidateLoop, FrameType] | None:
        """Return the candidate loop and the notebook's frame, if this entry should be watched.

        The function that is patched into the library must call this directly, since the callers above it are counted.
        """
        frame: Any = sys._getframe(2)
        callers = []
        while frame and frame.f_globals is not self._namespace:
            callers.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        if frame is None:
            return None
        key = (*callers[:3], frame.f_code, frame.f_lineno)
        if key not in self._candidates:
            line = ast.Pass(lineno=frame.f_lineno, end_lineno=frame.f_lineno, col_offset=0)
            self._candidates[key] = self._new_candidate(LoopSyntax(Shape.MAP, line), frame.f_code.co_filename)
        return (candidate, frame) if (candidate := self._candidates[key]).enter() else None
