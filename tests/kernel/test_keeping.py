"""What a store holds after its kernel has been killed."""

import random
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from tests.support.kernel import Kernel

WORK = """
    def work(n):
        time.sleep(0.03)
        with io.FileIO("ran.txt", "a") as ran: ran.write(b"%d\\n" % n)
        return [n] * 20_000
"""
CELL = """%%parallel {} --keep k
out, total = [], 0.0
for n in range(240):
    made = work(n)
    print(n)
    out.append(made[0])
    total += made[0] / 7
"""


def ran(folder):
    with suppress(FileNotFoundError):
        return (folder / "ran.txt").read_text().split()
    return []


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kill_when(folder, start_method, cell, condition, delay):
    kernel = Kernel(folder, start_method)
    try:
        kernel.run(WORK)
        kernel.client.execute(cell)
        until(condition)
        time.sleep(delay)
        kernel.process.kill()
    finally:
        kernel.stop()


def test_a_kernel_that_is_killed_again_and_again_ends_with_the_serial_answer(tmp_path, start_method):
    chance = random.Random(15)
    for flags in ("-n 2", "--io 2", "-n 3", "--io 3"):
        enough = len(ran(tmp_path)) + chance.randint(25, 45)
        kill_when(tmp_path, start_method, CELL.format(flags), lambda: len(ran(tmp_path)) >= enough, chance.random() / 8)  # noqa: B023
    before, kernel = len(ran(tmp_path)), Kernel(tmp_path, start_method)
    try:
        kernel.run(WORK)
        output = kernel.run(CELL.format("-n 2"))
        kernel.run("import functools, operator\nexpected = functools.reduce(operator.add, (n / 7 for n in range(240)))")
        kernel.run("assert out == list(range(240)) and total == expected and made == [239] * 20_000")
    finally:
        kernel.stop()
    kept = 240 - (len(ran(tmp_path)) - before)
    assert output.stdout.split() == list(map(str, range(240))) and kept > 20
    assert f"{kept} were kept from before" in output.displays[0]["text/plain"]


@pytest.mark.parametrize(
    "cell",
    [
        "%%parallel -n 2 --keep k\nout = []\nfor n in range(2):\n"
        "    out.append(time.sleep(n) or work(n))\n    out.sort(key=lambda _: time.sleep(600))",
        "stream = pm.imap(work, range(2), workers=2, keep='k')",
        "pm.map(lambda n: work(n) if n < 2 else time.sleep(600), range(3), io=3, keep='k')",
    ],
    ids=["while an ordered statement runs", "while nobody reads a stream", "while a call hangs"],
)
def test_finished_items_reach_the_disk_whatever_the_kernel_is_doing(kernel, tmp_path, cell):
    kernel.run(WORK)
    running = threading.Thread(target=kernel.run, args=(cell, None if "imap" in cell else "KeyboardInterrupt"))
    running.start()
    try:
        until(lambda: sum(each.stat().st_size for each in tmp_path.glob("k/*.kept")) > 2 * 40_000)
    finally:
        if "imap" not in cell:
            kernel.manager.interrupt_kernel()
        running.join()


def test_two_processes_share_a_folder(tmp_path):
    script = """
import sys, time, parallel_magics as pm
def work(n):
    time.sleep(0.002)
    return str(n) * 100
items = range(1000)[:: -1 if sys.argv[1] == "back" else 1]
assert pm.map(work, items, keep="k", io=2) == [str(n) * 100 for n in items]
print(pm.snapshot()["jobs"][0]["kept"])
"""
    (tmp_path / "script.py").write_text(script)

    def start(word):
        command = [sys.executable, "script.py", word]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    for process in [start("forth"), start("back")]:
        assert process.communicate(timeout=120)[0].strip().isdigit() and process.returncode == 0
    assert start("last").communicate(timeout=120)[0] == "1000\n"
