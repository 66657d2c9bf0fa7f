"""An interrupt or a failure keeps what has finished, and `resume` runs the rest."""

import pytest

pytestmark = pytest.mark.engines("forkserver", "dask")

NOTES = """
    def note(i):
        with open("runs", "a") as runs: runs.write(f"{i} ")
    def runs(): return sorted(map(int, open("runs").read().split()))
    def hold(others):
        while not os.path.exists("runs") or len(runs()) < others: time.sleep(0.02)
        time.sleep(0.4)
        print("now")
        while not os.path.exists("go"): time.sleep(0.02)
"""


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


@pytest.mark.parametrize("fn", ["work", "functools.partial(work)", "lambda i: work(i)"])
@pytest.mark.parametrize("serial", [False, True])
def test_a_map_goes_on_with_todays_definitions(kernel, fn, serial):
    kernel.run("import functools\nitems = list(range(6000))\ndef work(i): return 1 // (i % 2000 != 1999) * i")
    kernel.run(f"pm.map({fn}, items, serial={serial})", raises="ZeroDivisionError")
    kernel.run("job = pm.last_job()\nbefore = job.results\ndef work(i): return 1 // (i != 5999) * -i")
    kernel.run("job.resume()", raises="ZeroDivisionError")
    kernel.run("""
        def work(i): return -i
        assert before and job.resume() == [before.get(i, -i) for i in range(6000)] and job.failures == []
    """)


def test_failures_that_were_let_pass_are_tried_again(kernel):
    kernel.run(NOTES)
    kernel.run("""
        import numpy as np
        def frames():
            buffer = np.zeros(20_000)
            for buffer[:] in range(12): yield buffer
        def check(n): assert n % 5
        pm.map(lambda frame: (note(n := int(frame[0])), check(n), n)[2], frames(), errors="continue")
        assert [f.item[0] for f in pm.last_job().failures] == [0, 5, 10]
        def check(n): assert n
        assert pm.last_job().resume()[1:] == list(range(1, 12)) and len(pm.last_job().failures) == 1
        assert runs() == sorted([*range(12), 0, 5, 10])
    """)


def test_an_item_that_could_not_be_sent_can_be_mended(kernel):
    kernel.run("import socket\nrows = [{'n': n} for n in range(50)]\nrows[20]['link'] = socket.socket()")
    kernel.run("pm.map(lambda row: row['n'], rows)", raises="CannotSend")
    kernel.run("""
        [failure] = pm.last_job().failures
        del failure.item["link"], rows[:5]
        assert pm.last_job().resume() == list(range(50))
    """)


def test_a_stream_goes_on_from_where_it_stopped(kernel):
    kernel.run("def work(i): return 1 // (i != 1500) * i\ngot = []")
    kernel.run("got.extend(pm.imap(work, (i for i in range(4000))))", raises="ZeroDivisionError")
    kernel.run("""
        assert got == list(range(1500)) and all(i > 1500 for i in pm.last_job().results)
        def work(i): return i
        assert got + list(pm.last_job().resume()) == list(range(4000)) and pm.last_job().results == {}
        for last in pm.imap(work, range(4000)):
            if last == 777: break
        assert list(pm.last_job().resume()) == list(range(778, 4000))
        for _ in pm.imap(work, (i for i in range(4000))):
            if pm.last_job().results: break
        assert pm.last_job().results
    """)
    assert "was dropped" in kernel.run("pm.last_job().resume()", raises="ParallelError").message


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


def test_an_iteration_that_failed_in_the_kernel_runs_again(kernel):
    kernel.run("table, out = {0: 0, 1: 0, 3: 0}, []")
    kernel.parallel("for i in range(4):\n    table[i] += len(out)\n    out.append(i)", raises="KeyError")
    assert kernel.run("table[2] = 0\npm.last_job().resume()").stderr == ""
    kernel.run("assert table == {i: i for i in range(4)} and out == [0, 1, 2, 3]")
    kernel.parallel("for i in range(6):\n    out.append(i)\n    table[i] += len(out)", raises="KeyError")
    assert "they do twice" in kernel.run("table.update({4: 0, 5: 0})\npm.last_job().resume()").stderr


def test_a_loop_is_planned_anew_if_a_helper_now_uses_what_it_carries(kernel):
    kernel.run("def helper(i): return time.sleep(0.3) or 1 // 0 if i == 2 else i")
    kernel.parallel("out = []\nfor i in range(9):\n    out.append(helper(i))", raises="ZeroDivisionError")
    kernel.run("def helper(i): return len(out)\npm.last_job().resume()\nassert out == list(range(9))")


def test_the_rest_of_the_cell_runs_inside_what_surrounded_the_loop(kernel):
    kernel.run("import csv, numpy as np\ndef helper(i): return 1 // (i != 3)")
    body = """
        if True:
            try:
                with np.errstate(all="raise"), open("rows.csv", "w", newline="") as file:
                    writer = csv.writer(file)
                    for i in range(6):
                        writer.writerow([i, helper(i), np.geterr()["under"]])
                    file.write("end")
                table = {n: helper(n) for n in range(5)}
            except KeyError:
                caught = True
        done = True
    """
    kernel.parallel(body, raises="ZeroDivisionError")
    kernel.run("def helper(i): return 1 // (i != 2)\npm.last_job().resume()", raises="ZeroDivisionError")
    kernel.run("""
        assert open("rows.csv", newline="").read() == "".join(f"{i},1,raise\\r\\n" for i in range(6)) + "end"
        def helper(i): return 1
        pm.last_job().resume()
        assert table == dict.fromkeys(range(5), 1) and done and file.closed
    """)


def test_a_with_that_cannot_be_entered_again_is_refused(kernel):
    kernel.run("import sqlite3\ndb = sqlite3.connect(':memory:')")
    kernel.parallel("with db:\n    for i in range(3):\n        1 // (i - 1)", raises="ZeroDivisionError")
    assert "`with db` on line 2" in kernel.run("pm.last_job().resume()", raises="ParallelError").message


def test_a_cell_that_caught_the_error_is_not_run_twice(kernel):
    kernel.run("def helper(i): return 1 // (i - 1)")
    kernel.parallel(
        "out = []\ntry:\n    for i in range(3): out.append(helper(i))\nexcept Exception: pass\nout.append(9)"
    )
    kernel.run("helper = lambda i: 1\npm.last_job().resume()\nassert out == [-1, 9, 1, 1]")


def test_iterations_that_were_left_out_can_be_made_up(kernel):
    kernel.run("def helper(i): return 6 // i")
    kernel.parallel("d, after = {}, 0\nfor i in [1, 0, 3]:\n    d[i] = helper(i)\nafter += 1", "--errors continue")
    kernel.run("first = pm.last_job()\nrow = %parallel --errors continue [helper(i) for i in (1, 0, 2, 0, 3)]")
    assert "after the others" in kernel.run("second = pm.last_job()\nhelper = str\nfirst.resume()").stderr
    kernel.run("""
        assert list(d.items()) == [(1, 6), (3, 2), (0, "0")] and after == 1 and first.failures == []
        assert second.resume() is row and row == [6, "0", 3, "0", 2]
    """)


def test_each_thread_finds_its_own_last_job(kernel):
    kernel.run("""
        from concurrent.futures import ThreadPoolExecutor
        def own(k):
            pm.map(abs, [k])
            time.sleep(0.1)
            return pm.last_job().results[0]
        with ThreadPoolExecutor(4) as threads: assert list(threads.map(own, range(8))) == list(range(8))
    """)
