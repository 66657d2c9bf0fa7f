"""Background threads wake less often while they are woken in vain."""

import time

import pytest

from parallel_magics.system.machine import thread_waits
from parallel_magics.system.pauses import forget_wakings, pause, stretched


def sleep_often(seconds):
    for _ in range(100):
        time.sleep(seconds)
    return "done"


@pytest.mark.skipif(thread_waits() is None, reason="This system does not count a thread's waits")
def test_many_wakings_lengthen_the_intervals_up_to_a_limit_and_only_for_a_while():
    assert pause(sleep_often, 0.001) == "done"
    assert stretched(0.01, 0.04) == 0.04 and stretched(0.01, 60) > 0.05
    assert stretched(0.01, 60, system_calls=10) > 0.5
    longest = stretched(0.01, 60)
    pause(float, 0)
    assert 0.01 < stretched(0.01, 60) < longest
    for _ in range(30):
        pause(float, 0)
    assert stretched(0.01, 0.04) == 0.01
    pause(sleep_often, 0.001)
    forget_wakings()
    assert stretched(0.01, 0.04) == 0.01
