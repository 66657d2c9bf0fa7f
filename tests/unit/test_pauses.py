"""Background threads wake less often while they are woken in vain."""

import time

import pytest

from parallel_magics.system.machine import thread_waits
from parallel_magics.system.pauses import Pauses


def sleep_often(seconds):
    for _ in range(100):
        time.sleep(seconds)
    return "done"


@pytest.mark.skipif(thread_waits() is None, reason="This system does not count a thread's waits")
def test_many_wakings_lengthen_the_intervals_up_to_a_limit_and_only_for_a_while():
    pauses = Pauses(most=4)
    assert pauses.wait(sleep_often, 0.001) == "done"
    assert pauses.slowing == 4
    pauses.wait(float, 0)
    assert 1 < pauses.slowing < 4
    for _ in range(10):
        pauses.wait(float, 0)
    assert pauses.slowing == 1
