"""Gathers what a run's workers have noticed, and words what the user must be told of it."""

from parallel_magics.errors import ParallelWarning
from parallel_magics.pool.members import Member
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Change, Findings, Unfollowed


class Notes:
    """The findings of one run's workers. Each thing is told once."""

    def __init__(self, shared: SharedData) -> None:
        self._shared = shared
        self.unsettled: set[Member] = set()  # they have more to say at the end
        self.drawn: set[str | int] = set()
        self.changes: list[Change] = []  # that have yet to be told
        self.warnings: list[ParallelWarning] = []  # the same
        self._is_forgotten = False
        self._told: set[object] = set()

    def forget(self) -> None:
        """The run's tries have been thrown away, so nothing that they did is told, and no generator moves on."""
        self.drawn, self._is_forgotten = set(), True

    def add(self, findings: Findings, worker: Member) -> None:
        if self._is_forgotten:
            return
        for change in findings.changes:
            if change.variable not in self._told:
                self._told.add(change.variable)
                self.changes.append(change)
        for setting in findings.unfollowed:
            self._on_unfollowed(setting)
        self.drawn.update(findings.drawn)
        (self.unsettled.add if findings.unsettled else self.unsettled.discard)(worker)

    def _on_unfollowed(self, setting: Unfollowed) -> None:
        is_used = setting.library == "sys" or setting.library.partition(".")[0] in self._shared.libraries
        if is_used and setting not in self._told:
            self._told.add(setting)
            words = f"Workers run without the notebook's setting of {setting.name} ({setting.why.rstrip('.')})."
            self.warnings.append(ParallelWarning(f"{words} If it matters, set it in the function."))
