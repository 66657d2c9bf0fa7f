"""An interrupt from the front end keeps what has finished, and `resume` runs the rest."""

import pytest

from tests.inprocess.test_resume import NOTES


def interrupted(kernel, code):
    sent = []

    def interrupt(stdout):
        if "now" in stdout and not sent:
            sent.append(kernel.manager.interrupt_kernel())

    return kernel.run(code, raises="KeyboardInterrupt", on_stdout=interrupt)


@pytest.mark.parametrize("items", ["range(30)", "list(range(30))", "(i for i in range(30))"])
def test_an_interrupted_map_runs_only_the_rest(kernel, items):
    kernel.run(NOTES)
    output = interrupted(kernel, f"pm.map(lambda i: (i or hold(29), note(i), -i)[2], {items}, workers=2, chunk=7)")
    assert "Go on with pm.last_job().resume()" in output.traceback
    kernel.run("""
        job = pm.last_job()
        assert job.results == {i: -i for i in range(1, 30)} and job.failures == []
        open("go", "w").close()
        assert job.resume() == [-i for i in range(30)] == job.resume() and runs() == list(range(30))
    """)


def test_an_interrupt_spares_a_generator_or_says_that_it_did_not(kernel):
    kernel.run("""
        hurry = False
        def source(pause):
            for i in range(900):
                i == 9 and print("now", flush=True)
                time.sleep(0 if i < 9 or hurry else pause)
                yield i
    """)
    interrupted(kernel, "pm.map(abs, source(0.03))")
    kernel.run("hurry = True\nassert pm.last_job().resume() == list(range(900))\nhurry = False")
    interrupted(kernel, "pm.map(abs, source(600))")
    assert "cannot be read on" in kernel.run("pm.last_job().resume()", raises="ParallelError").message
    kernel.run("assert list(pm.last_job().results) == list(range(9))")


def test_a_loop_keeps_iterations_that_finished_out_of_turn(kernel):
    kernel.run(NOTES)
    cell = """%%parallel -n 2 --quiet
out, cache = [], {}
for i in range(20):
    if i in cache: continue
    i == 2 and time.sleep(0.3)  # the result of a quicker item may wait for the check after the next one
    i == 3 and hold(19)
    note(i)
    square = [i * i]
    print(i)
    out.append(square[0])
    cache[i] = True
else:
    out.append("else")
len(out)"""
    assert interrupted(kernel, cell).stdout.split() == ["0", "1", "2", "now"]
    output = kernel.run("assert out == [0, 1, 4] and square == [4]\nopen('go', 'w').close()\npm.last_job().resume()")
    assert output.stdout.split() == ["now", *map(str, range(3, 20))] and output.value == "21"
    output = kernel.run("""
        assert out == [i * i for i in range(20)] + ["else"] and square == [361] and runs() == list(range(20))
        assert pm.last_job().resume() is None and len(out) == 21
    """)
    assert "Nothing is left to run" in output.stderr


@pytest.mark.local
def test_an_interrupt_does_not_cut_the_kernels_side_of_an_iteration(kernel):
    cell = "%%parallel --quiet\na, b = [], []\nfor i in range(900_000):\n    a.append(i)\n    b.append(len(a))\n"
    interrupted(
        kernel, cell + "    if len(a) == 5000: print('now', flush=True)\n    if 5000 < len(a) < 6000: time.sleep(0.002)"
    )
    assert (
        kernel.run("pm.last_job().resume()\nassert a == [n - 1 for n in b] == list(range(900_000))").stderr.count(
            "twice"
        )
        == 0
    )


def test_an_iteration_that_swallows_an_interrupt_is_not_applied(kernel):
    cell = "out = []\nfor n in range(2):\n    try: print(n), time.sleep(600)\n    except: out.append(n)"
    kernel.parallel(cell, raises="KeyboardInterrupt", on_stdout=lambda _: kernel.manager.interrupt_kernel())
    kernel.run("assert out == []")


def test_an_interrupt_keeps_finished_iterations(kernel):
    cell = "out = []\nfor n in range(99):\n    if n >= 6: print(n), time.sleep(600)\n    out.append(n)"
    kernel.parallel(cell, "--chunk 20", raises="KeyboardInterrupt", **kernel.interrupt_at_print())
    kernel.run("assert out == list(range(6))")


@pytest.mark.local
def test_a_signal_at_timed_moments_never_leaves_the_job_before(kernel):
    """`inprocess` chooses the steps. This is the wiring: a kernel's own handler, and a signal from outside."""
    kernel.run("""
        import signal, subprocess
        def work(n): return time.sleep(0.002) or -n
        for delay in [0.001 * n * n for n in range(1, 13)]:
            pm.map(abs, [1])
            earlier, got = pm.last_job(), []
            def items():
                subprocess.Popen(["sh", "-c", f"sleep {delay}; kill -INT {os.getpid()}"])
                yield from range(200)
            try:
                got.extend(pm.imap(work, items(), workers=2))
                time.sleep(600)
            except KeyboardInterrupt:
                assert pm.last_job() is not earlier
                assert got + list(pm.last_job().resume()) == [-n for n in range(200)]
    """)
