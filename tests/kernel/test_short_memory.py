"""Jobs under a real limit on memory. They need the right to make a cgroup."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from parallel_magics.system import machine
from tests.support.kernel import Kernel

LIMIT = 900 << 20
LARGE = """
    def large(n, megabytes=550, pause=0.002):
        blocks = []
        for _ in range(megabytes // 5):
            blocks.append(b"x" * (5 << 20))
            time.sleep(pause)
        os.__dict__.setdefault("cache", []).append(b"x" * (1 << 20))  # it outlives the item, at the top of the heap
        time.sleep(0.2)
        return n
"""


@pytest.fixture
def limited(tmp_path, start_method):
    for controller, file in (("memory", "memory.limit_in_bytes"), ("", "memory.max")):
        folder = Path("/sys/fs/cgroup", controller, machine.cgroups(controller)[0], f"parallel-magics-{os.getpid()}")
        with suppress(OSError):
            if (folder.parent / "cgroup.procs").exists():
                folder.mkdir()
                if (folder / file).exists():
                    break
                folder.rmdir()
    else:
        pytest.skip("no cgroup with a limit on memory can be made here")
    try:
        (folder / file).write_text(str(LIMIT))
        kernel = Kernel(tmp_path, start_method)
        try:
            (folder / "cgroup.procs").write_text(str(kernel.process.pid))
            kernel.run(LARGE)
            yield kernel
        finally:
            kernel.stop()
    finally:
        deadline = time.monotonic() + 20
        while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        folder.rmdir()


def test_items_that_fit_only_one_at_a_time_finish_and_the_line_says_why(limited):
    output = limited.run("%%parallel -n 2\nout = []\nfor n in range(4):\n    out.append(large(n))")
    limited.run("assert out == [0, 1, 2, 3]")
    assert "Memory was short" in (line := output.displays[0]["text/plain"]) and "only 1 ran at a time" in line
    output = limited.run("assert pm.map(large, range(4), [100] * 4, workers=2) == [0, 1, 2, 3]")
    assert "Memory" not in str(output.displays)


def test_an_item_that_the_system_kills_runs_again_alone(limited):
    """Nobody reads the stream while its items grow, so nothing holds them back."""
    limited.run("""
        def wait_until(condition):
            deadline = time.time() + 60
            while not condition() and time.time() < deadline: time.sleep(0.02)
        def pids(): return [name[:-4] for name in os.listdir() if name.endswith(".pid")]
        def one_is_killed(): return any(not os.path.exists(f"/proc/{pid}") for pid in pids())
        def together(n):
            if len(pids()) < 2:
                io.FileIO(f"{os.getpid()}.pid", "w").close()
                wait_until(lambda: len(pids()) == 2)
                held = [b"x" * (5 << 20) for _ in range(110)]
                wait_until(one_is_killed)
            return n
        stream = pm.imap(together, range(4), workers=2, retries=1, chunk=1, timeout=200)
        wait_until(one_is_killed)
    """)
    limited.run("assert list(stream) == [0, 1, 2, 3] and pm.snapshot()['jobs'][0]['retries'] >= 1")
    output = limited.run("try: pm.map(large, [0], [2000], [0], workers=2)\nexcept pm.ParallelError as end: print(end)")
    assert "out-of-memory" in output.stdout and "at a time" not in str(
        output.displays
    )  # the launcher may have gone too
