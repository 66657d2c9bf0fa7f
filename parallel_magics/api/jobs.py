"""The public function `pm.last_job`."""

from typing import cast

from parallel_magics.jobs import latest
from parallel_magics.jobs.job import Job


def last_job() -> Job | None:
    """The latest map or loop, with its `results` and `failures`, and `resume()` to run the rest.

    The next job takes its place, so keep it in a variable if you want to try something first. A thread that has
    run a job gets its own. The main thread sees other threads' jobs too, unless its own has work left.
    """
    return cast(Job | None, latest.last_job())
