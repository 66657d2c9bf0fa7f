"""What `system` does on each operating system, through a real kernel. `scripts/test_windows` runs these under Wine."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from parallel_magics.server.view import Gone, KernelView

NATIVE = """
    import ctypes, faulthandler, subprocess, threading
    def c_library(kind): return kind("ucrtbase" if sys.platform == "win32" else None)
    def hold_the_gil(): getattr(c_library(ctypes.PyDLL), "_sleep" if sys.platform == "win32" else "sleep")(600_000)
"""


def eventually(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_each_fault_is_named_and_costs_its_item_alone(kernel):
    kernel.run(NATIVE)
    kernel.run("""
        def crash(): faulthandler._read_null() if sys.platform == "win32" else ctypes.string_at(0)
        def work(i): return [int, crash, lambda: os._exit(7), lambda: time.sleep(600), hold_the_gil, int][i]()
        first, crashed, left = pm.map(work, range(3), workers=2, errors="continue")
        slept, held, last = pm.map(work, range(3, 6), workers=2, timeout=3, errors="continue")
        assert first == last == 0 and type(slept.error) is type(held.error) is pm.ItemTimeout
        cause = "an access violation" if sys.platform == "win32" else "SIGSEGV"
        assert f"with {cause}, at `def crash()" in str(crashed.error), crashed.error
        assert "with exit code 7, at `def work" in str(left.error) and "at `def work" in str(slept.error)
    """)


def test_a_timeout_interrupts_a_sleep_and_spares_the_worker(kernel):
    kernel.run("""
        def work(seconds): return time.sleep(seconds) or os.getpid()
        before, _, after = pm.map(work, [0, 600, 0], workers=1, timeout=2, errors="continue")
        assert before == after
    """)


def test_an_interrupt_keeps_what_has_finished_and_each_item_runs_once(kernel):
    """The seed keeps these quick items in workers. In the kernel, Windows would not interrupt the sleep."""
    cell = """
        out = []
        for i in range(600):
            while i == 400 and not os.path.exists("go"): print("now", end="") or time.sleep(600)
            with io.FileIO(f"runs {os.getpid()}", "a") as runs: runs.write(b"%d " % i)
            out.append(i)
    """
    kernel.parallel(cell, "--seed 0", raises="KeyboardInterrupt", **kernel.interrupt_at_print())
    kernel.run("""
        assert out == list(range(400)) and not os.path.exists(f"runs {os.getpid()}")
        open("go", "w").close()
        pm.last_job().resume()
        runs = [int(word) for name in os.listdir() for word in open(name).read().split()]
        assert out == sorted(set(runs)) == list(range(600)) and all(runs.count(i) == 1 for i in range(401))
    """)


def test_output_of_python_c_and_children_comes_in_order(kernel):
    kernel.run(NATIVE)
    body = """
        for i in range(3):
            print("p", i)
            c_library(ctypes.CDLL).puts(b"c %d" % i)
            subprocess.run([sys.executable, "-S", "-c", f"print('s', {i})"])
    """
    assert kernel.parallel(body).stdout.splitlines() == [f"{kind} {i}" for i in range(3) for kind in "pcs"]


def test_large_data_crosses_both_ways_and_a_write_to_it_is_seen(kernel):
    kernel.run("""
        import numpy as np
        table = np.arange(3_000_000)
        assert all((got == table + i).all() for i, got in enumerate(pm.map(lambda i: table + i, range(4), workers=2)))
        assert pm.map(len, [bytes(range(256)) * 9000, "\\r\\n\\x1a" * 99_999]) == [2_304_000, 299_997]
    """)
    assert "its items change `table`" in kernel.run("pm.map(table.fill, [0]); assert table[9] == 0").stderr


def test_a_pool_shares_a_writable_memmap(kernel):
    kernel.run("""
        import numpy as np
        cells = np.memmap("cells", "i8", "w+", offset=8, shape=9000)[8000:]
        with pm.Pool(1) as pool: pool.map(lambda i: cells.put(i, i), range(4))
        assert cells[:5].tolist() == [0, 1, 2, 3, 0]
    """)


def test_the_environment_follows_the_kernel(kernel):
    kernel.run("""
        def look(_): return os.environ.get("GRÖSSE"), os.environ.setdefault("STRAY", str(time.time()))
        os.environ["GRÖSSE"] = "é"
        [(first, stray)] = pm.map(look, [0], workers=1)
        assert os.environ.pop("STRAY") == stray
        del os.environ["GRÖSSE"]
        [(second, other)] = pm.map(look, [0], workers=1)
        assert (first, second) == ("é", None) and stray != other
    """)


def test_the_server_sees_and_steers_a_kernel_whose_death_leaves_nothing(new_kernel, tmp_path):
    new_kernel.run(NATIVE)
    new_kernel.run("""
        def wait(name): time.sleep(600)
        stream = pm.imap(wait, ["a"], workers=1)
    """)
    view, file = KernelView(), Path(new_kernel.manager.connection_file)

    def busy():
        with suppress(Gone):
            view.follow(str(file), new_kernel.process.pid)
            return next((row for row in view.snapshot()["workers"] if row["item"] == "'a'"), None)

    first = eventually(busy)
    eventually(lambda: "wait, at `def wait(name)" in "".join(view.stack(first["id"])[:1]))
    view.restart(first["id"])
    eventually(lambda: (row := busy()) and row["pid"] != first["pid"])
    view.cancel(str(view.snapshot()["jobs"][0]["id"]))
    assert "cancelled from the monitor" in new_kernel.run("next(stream)", raises="ParallelError").message
    held = list(view._pages.values())  # as the traceback of an error of psutil does
    view.close()
    new_kernel.run("""
        def cling(_):
            child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
            with open("new", "w") as file: file.write(f"{os.getppid()} {os.getpid()} {child.pid}")
            os.replace("new", "pids"), hold_the_gil()
        stream = pm.imap(cling, [0], workers=1)
        while not os.path.exists("pids"): time.sleep(0.05)
    """)
    family = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    new_kernel.process.kill()
    eventually(lambda: all(each.status() == "zombie" for each in psutil.wait_procs(family, 0.1)[1]))
    eventually(lambda: not list(file.parent.glob(f"parallel-magics-{file.stem}-*")))
    assert held


def test_a_cell_runs_in_the_background_and_can_be_cancelled(new_kernel):
    new_kernel.run("%%parallel --background\nsquares = []\nfor n in range(4):\n    squares.append(n * n)")
    new_kernel.run("assert squares == [0, 1, 4, 9]", seconds=120)
    new_kernel.run("%%parallel --background\nopen('begun', 'w').close()\nwhile True:\n    time.sleep(0.05)")
    new_kernel.run("while not os.path.exists('begun'): time.sleep(0.05)\npm.last_job().cancel()", seconds=120)
    new_kernel.run("while 'running' in repr(pm.last_job()): time.sleep(0.05)", seconds=120)
