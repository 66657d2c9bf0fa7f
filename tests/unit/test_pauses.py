"""Background threads wake less often while their waits cost CPU time."""

import time

from parallel_magics.system.pauses import Pauses


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
    return "done"


def test_a_costly_wait_lengthens_the_intervals_up_to_a_limit_and_only_for_a_while(monkeypatch):
    pauses = Pauses(most=4)
    assert pauses.wait(burn, 0.01) == "done"
    assert pauses.slowing == 4
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)  # no real wait is sure to be cheap
    pauses.wait(time.sleep, 0)
    assert 1 < pauses.slowing < 4
    for _ in range(20):
        pauses.wait(time.sleep, 0)
    assert pauses.slowing == 1
