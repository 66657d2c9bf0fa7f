"""Collects what a run's workers have noticed, and prepares the warnings for the user."""

from parallel_magics.errors import ParallelWarning
from parallel_magics.pool.members import Member
from parallel_magics.transfer.shared import SharedData
from parallel_magics.worker.messages import Change, Findings, Unfollowed


class Notes:
    """The `Findings` of one run's workers, with duplicates removed so that each is reported once."""

    def __init__(self, shared: SharedData) -> None:
        self._shared = shared
        self.unsettled: set[Member] = set()  # workers that have more findings to send at the end
        self.drawn: set[str | int] = set()  # the generators that items have drawn from
        self.changes: list[Change] = []  # not reported yet
        self.warnings: list[ParallelWarning] = []  # not reported yet
        self._is_forgotten = False
        self._told: set[object] = set()

    def forget(self) -> None:
        """Ignore further findings and advance no generator, because the run's attempts have been discarded."""
        self.drawn, self._is_forgotten = set(), True

    def add(self, findings: Findings, worker: Member) -> None:
        """Collect a worker's findings, and queue the changes and warnings that are new."""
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
        """Queue a warning about a setting that workers could not copy, if the job uses that library."""
        is_used = setting.library == "sys" or setting.library.partition(".")[0] in self._shared.libraries
        if is_used and setting not in self._told:
            self._told.add(setting)
            words = f"Workers run without the notebook's setting of {setting.name} ({setting.why.rstrip('.')})."
            self.warnings.append(ParallelWarning(f"{words} If it matters, set it in the function."))
