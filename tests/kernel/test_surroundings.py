"""An unusual kernel, and the system's limits: the job works, or the error names the cause."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It sets Linux's limits")


def test_a_future_import_holds_from_one_cell_to_the_next(new_kernel):
    body = "for x in range(3):\n    def double(x: Later) -> Never: return 2 * x\n    y: Unknown = double(x)\n"
    new_kernel.parallel(f"from __future__ import annotations\n{body}")
    new_kernel.parallel(f"def outer(x: Unknown): pass\n{body}assert y == 4")
    new_kernel.run("def plain(x: Unknown): pass\nassert outer.__annotations__ == plain.__annotations__")


def test_streams_that_can_only_be_written_to(new_kernel):
    output = new_kernel.run("""
        class Tee:
            def __init__(self, stream): self.write, self.flush = stream.write, stream.flush
        sys.stdout, sys.stderr = Tee(sys.stdout), Tee(sys.stderr)
        pm.map(lambda n: time.sleep(0.3) or print(n), range(4), workers=2)
        sys.stdout, kept = None, sys.stdout
        pm.map(print, "ab")
        sys.stdout = kept
    """)
    assert output.stdout.split() == list("0123")


@pytest.mark.engines("forkserver", "spawn")
def test_a_folder_that_has_been_deleted(new_kernel):
    new_kernel.run("""
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        assert pm.map(abs, [-1, -2], workers=2) == [1, 2]
        with pm.Pool(1) as pool: assert pool.map(abs, [-1]) == [1]
    """)
    new_kernel.run("pm.map(lambda name: open(name, 'w').close(), ['relative'])", raises="FileNotFoundError")


LIMITED = """
    import contextlib, resource, numpy as np, psutil
    @contextlib.contextmanager
    def limited(name, most):
        which = getattr(resource, f"RLIMIT_{name}")
        usual = resource.getrlimit(which)
        resource.setrlimit(which, (most, usual[1]))
        try: yield
        finally: resource.setrlimit(which, usual)
"""


def test_too_few_open_files_are_named(new_kernel):
    new_kernel.run(f"{LIMITED}\n    pm.Pool, pm.Executor")
    for job in ("pm.Pool(8)", "pm.Executor(8)", "pm.map(time.sleep, [0.1] * 8, workers=8)"):
        cell = f"with limited('NOFILE', len(os.listdir('/proc/self/fd')) + 5): {job}"
        assert "The limit on open files (ulimit -n)" in new_kernel.run(cell, raises="ParallelError").message
    new_kernel.run("assert pm.map(abs, [-1]) == [1]")


def test_large_data_crosses_under_a_limit_on_the_size_of_files(new_kernel):
    new_kernel.run(f"""{LIMITED}
    small, table = np.ones(100_000), np.ones(2_000_000)
    with limited("FSIZE", 4 << 20):
        got = pm.map(lambda row: row * small[0] + table, (table * k for k in range(3)), workers=2)
        got[0][0] = 0
        assert [int(each.sum()) for each in got] == [1_999_999, 4_000_000, 6_000_000]
        assert pm.map(bytes, [5 << 20]) == [bytes(5 << 20)]
    """)
    output = new_kernel.run(
        "with limited('FSIZE', 4 << 20): pm.map(lambda _: open('big', 'wb').write(table), [0])", "OSError"
    )
    assert "The limit on file size (ulimit -f) is 4,194,304 bytes" in output.traceback


@pytest.mark.parametrize("result", ["np.ones(50 << 20, 'u1')", "bytes(50 << 20)"])
def test_results_that_exhaust_the_address_space_are_let_go(new_kernel, result):
    new_kernel.run(
        f"{LIMITED}\n    pm.map(lambda _: np.ones(1), [0, 1], workers=2)\n    used = psutil.Process().memory_info().vms"
    )
    cell = f"with limited('AS', used + (400 << 20)): pm.map(lambda _: {result}, range(40), workers=2)"
    assert "address space (ulimit -v)" in new_kernel.run(cell, raises="OutOfMemory").message
    new_kernel.run("assert pm.last_job().results == {} and psutil.Process().memory_info().vms < used + (250 << 20)")
    assert "out of memory" in new_kernel.run("pm.last_job().resume()", raises="ParallelError").message
    new_kernel.run("assert pm.map(abs, [-1]) == [1]")


def test_a_limit_on_processes_is_named(new_kernel):
    """The system lets root pass this limit, so the refusal is a stand-in."""
    cell = f"""{LIMITED}
    import errno
    from unittest import mock
    refusal = OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    with limited("NPROC", 5000), mock.patch("subprocess.Popen", side_effect=refusal): pm.map(abs, [1])
    """
    assert "The limit on processes (ulimit -u) is 5,000" in new_kernel.run(cell, raises="ParallelError").message


def test_a_workers_thread_survives_a_reading_that_fails_and_runs_no_finalizer(kernel):
    kernel.run("""
        import gc, threading
        from unittest import mock
        def work(_):
            from parallel_magics.telemetry import stacks
            collecting, frame = [], stacks.Frame
            def fail(**_):
                collecting.append(gc.isenabled())
                raise AttributeError("no frame")
            with mock.patch.object(stacks, "Frame", fail):
                while len(collecting) < 2: time.sleep(0.02)
            return any(collecting), any("reporter" in each.name for each in threading.enumerate())
        assert pm.map(work, [0], timeout=60) == [(False, True)]
    """)
