"""The states of a job, and the table of transitions between them. This module uses no I/O and no clock.

             START             FINISH
PREPARING ─────────► RUNNING ─────────► FINISHED ─┐
  ▲   │                 │                  ▲      │
  │   └── a cause ──► STOPPING ── FINISH ──┘      │
  │                     │ SETTLE                  │
  │                  STOPPED                      │
  └─────── RESUME ──────┴─────────────────────────┘
"""

import enum
from typing import NamedTuple


class JobState(enum.Enum):
    """Where a job is in its life."""

    PREPARING = "It opens its input, plans, and packs what the items need."
    RUNNING = "Items run, or a stream waits for its reader."
    STOPPING = "No further item starts, and those that run are being stopped."
    STOPPED = "Items are still owed."
    FINISHED = "Every item has a result, or a failure that was let pass."


class JobEvent(enum.Enum):
    """What moves a job from one state to another."""

    START = "It is prepared."
    FINISH = "The consumer has taken the last item."
    FAIL = "An item, the input, the consumer or the backend has raised."
    INTERRUPT = "The user has interrupted the kernel."
    CANCEL = "The monitor, or the owner of its pool, has called it off."
    DROP = "Its stream has been closed or dropped."
    SETTLE = "Nothing of it runs any more."
    RESUME = "The user wants the rest."


CAUSES = JobEvent.FAIL, JobEvent.INTERRUPT, JobEvent.CANCEL, JobEvent.DROP  # the events that stop a job

TRANSITIONS: dict[JobState, dict[JobEvent, JobState]] = {
    JobState.PREPARING: {JobEvent.START: JobState.RUNNING, **dict.fromkeys(CAUSES, JobState.STOPPING)},
    JobState.RUNNING: {JobEvent.FINISH: JobState.FINISHED, **dict.fromkeys(CAUSES, JobState.STOPPING)},
    JobState.STOPPING: {
        JobEvent.SETTLE: JobState.STOPPED,
        # Another thread may cancel just before the job starts, or too late to keep it from finishing.
        JobEvent.START: JobState.STOPPING,
        JobEvent.FINISH: JobState.FINISHED,
        **dict.fromkeys(CAUSES, JobState.STOPPING),
    },
    JobState.STOPPED: {JobEvent.RESUME: JobState.PREPARING, **dict.fromkeys(CAUSES, JobState.STOPPED)},
    JobState.FINISHED: {JobEvent.RESUME: JobState.PREPARING, **dict.fromkeys(CAUSES, JobState.FINISHED)},
}

_WORDS = {
    JobEvent.FAIL: "failed",
    JobEvent.INTERRUPT: "stopped",
    JobEvent.CANCEL: "cancelled",
    JobEvent.DROP: "stopped",
}


class Life(NamedTuple):
    """A job's state and, if it is stopping or stopped, the cause. Of several causes, the first is kept."""

    state: JobState = JobState.PREPARING
    cause: JobEvent | None = None

    def after(self, event: JobEvent) -> "Life":
        """Return the state after `event`. An event that the table does not allow is a bug, and raises `ValueError`."""
        if (state := TRANSITIONS[self.state].get(event)) is None:
            raise ValueError(f"a job that is {self.state.name.lower()} cannot {event.name.lower()}")
        stops = state is JobState.STOPPING or state is JobState.STOPPED
        return Life(state, cause=(self.cause or event) if stops else None)

    @property
    def is_over(self) -> bool:
        return self.state is JobState.STOPPED or self.state is JobState.FINISHED

    @property
    def word(self) -> str:
        """The word for this state that users see, such as "running" or "failed"."""
        if not self.is_over:
            return "running"
        return _WORDS[self.cause] if self.cause else "finished"
