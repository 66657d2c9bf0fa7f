"""The line that a job leaves in its cell."""

import pytest

from parallel_magics.jobs.ledger import Counts
from parallel_magics.jobs.reporting.progress import closing_line
from parallel_magics.jobs.state import JobEvent, JobState, Life

FINISHED, STOPPED = Life(JobState.FINISHED), Life(JobState.STOPPED, JobEvent.CANCEL)


@pytest.mark.parametrize(
    ("life", "counts", "before", "line"),
    [
        (FINISHED, Counts(30, 0, 30), 0, "30 items in 2.0 s here (15.0/s)."),
        (FINISHED, Counts(20, 10, 30), 0, "20 of 30 items in 2.0 s here (10.0/s). 10 failed."),
        (FINISHED, Counts(20, 1, None), 0, "20 items in 2.0 s here (10.0/s). 1 failed."),
        (FINISHED, Counts(12, 0, 12), 8, "12 items, the last 4 in 2.0 s here (2.0/s)."),
        (STOPPED, Counts(0, 1, 12), 0, "stopped after 0 of 12 items in 2.0 s here. 1 failed."),
        (
            STOPPED,
            Counts(5, 0, 12, waiting=6),
            0,
            "stopped after 5 of 12 items in 2.0 s here (5.5/s). "
            "6 more had finished out of turn, and a resume applies them.",
        ),
    ],
)
def test_it_says_what_the_counts_do(life, counts, before, line):
    assert closing_line(life, counts, before, 2.0, "here") == line
