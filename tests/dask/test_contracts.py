"""Maps, output, faults and resuming keep on a cluster what they promise on this machine."""

# ruff: noqa: F401, F403
import pytest

from tests.inprocess.test_maps import (
    test_a_reused_buffer_is_sent_as_it_was_when_taken,
    test_a_stream_reads_only_as_far_as_its_window,
    test_a_stream_yields_what_came_before_a_failure,
    test_an_unordered_stream_yields_what_is_ready,
    test_any_iterable_gives_the_serial_answer,
    test_jobs_share_the_pool,
)
from tests.inprocess.test_resume import *
from tests.kernel.test_faults import *
from tests.kernel.test_interrupts import *
from tests.kernel.test_output import *

pytestmark = pytest.mark.engines("dask")
