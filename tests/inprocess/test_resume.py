"""An interrupt or a failure keeps what has finished, and `resume` runs the rest."""

import pytest

NOTES = """
    def note(i):
        with io.FileIO("runs", "a") as runs: runs.write(b"%d " % i)
    def runs(): return sorted(map(int, io.FileIO("runs").read().split()))
    def hold(others):
        while not os.path.exists("runs") or len(runs()) < others: time.sleep(0.02)
        time.sleep(0.4)
        print("now")
        while not os.path.exists("go"): time.sleep(0.02)
"""


@pytest.mark.parametrize("fn", ["work", "functools.partial(work)", "lambda i: work(i)"])
@pytest.mark.parametrize("serial", [False, True])
def test_a_map_goes_on_with_todays_definitions(notebook, fn, serial):
    notebook.run("import functools\nitems = list(range(6000))\ndef work(i): return 1 // (i % 2000 != 1999) * i")
    notebook.run(f"pm.map({fn}, items, serial={serial})", raises="ZeroDivisionError")
    notebook.run("job = pm.last_job()\nbefore = job.results\ndef work(i): return 1 // (i != 5999) * -i")
    notebook.run("job.resume()", raises="ZeroDivisionError")
    notebook.run("""
        def work(i): return -i
        assert before and job.resume() == [before.get(i, -i) for i in range(6000)] and job.failures == []
    """)


def test_failures_that_were_let_pass_are_tried_again(notebook):
    notebook.run(NOTES)
    notebook.run("""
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


def test_an_item_that_could_not_be_sent_can_be_mended(notebook):
    notebook.run("import socket\nrows = [{'n': n} for n in range(50)]\nrows[20]['link'] = socket.socket()")
    notebook.run("pm.map(lambda row: row['n'], rows)", raises="CannotSend")
    notebook.run("""
        [failure] = pm.last_job().failures
        del failure.item["link"], rows[:5]
        assert pm.last_job().resume() == list(range(50))
    """)


def test_a_stream_goes_on_from_where_it_stopped(notebook):
    notebook.run("def work(i): return 1 // (i != 1500) * i\ngot = []")
    notebook.run("got.extend(pm.imap(work, (i for i in range(4000))))", raises="ZeroDivisionError")
    notebook.run("""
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
    assert "was dropped" in notebook.run("pm.last_job().resume()", raises="ParallelError").message


def test_an_iteration_that_failed_in_the_kernel_runs_again(notebook):
    notebook.run("table, out = {0: 0, 1: 0, 3: 0}, []")
    notebook.parallel("for i in range(4):\n    table[i] += len(out)\n    out.append(i)", raises="KeyError")
    assert notebook.run("table[2] = 0\npm.last_job().resume()").stderr == ""
    notebook.run("assert table == {i: i for i in range(4)} and out == [0, 1, 2, 3]")
    notebook.parallel("for i in range(6):\n    out.append(i)\n    table[i] += len(out)", raises="KeyError")
    assert "they do twice" in notebook.run("table.update({4: 0, 5: 0})\npm.last_job().resume()").stderr


def test_a_loop_is_planned_anew_if_a_helper_now_uses_what_it_carries(notebook):
    notebook.run("def helper(i): return time.sleep(0.3) or 1 // 0 if i == 2 else i")
    notebook.parallel("out = []\nfor i in range(9):\n    out.append(helper(i))", raises="ZeroDivisionError")
    notebook.run("def helper(i): return len(out)\npm.last_job().resume()\nassert out == list(range(9))")


def test_the_rest_of_the_cell_runs_inside_what_surrounded_the_loop(notebook):
    notebook.run("import csv, numpy as np\ndef helper(i): return 1 // (i != 3)")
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
    notebook.parallel(body, raises="ZeroDivisionError")
    notebook.run("def helper(i): return 1 // (i != 2)\npm.last_job().resume()", raises="ZeroDivisionError")
    notebook.run("""
        assert open("rows.csv", newline="").read() == "".join(f"{i},1,raise\\r\\n" for i in range(6)) + "end"
        def helper(i): return 1
        pm.last_job().resume()
        assert table == dict.fromkeys(range(5), 1) and done and file.closed
    """)


def test_a_with_that_cannot_be_entered_again_is_refused(notebook):
    notebook.run("import sqlite3\ndb = sqlite3.connect(':memory:')")
    notebook.parallel("with db:\n    for i in range(3):\n        1 // (i - 1)", raises="ZeroDivisionError")
    assert "`with db` on line 2" in notebook.run("pm.last_job().resume()", raises="ParallelError").message


def test_a_cell_that_caught_the_error_is_not_run_twice(notebook):
    notebook.run("def helper(i): return 1 // (i - 1)")
    notebook.parallel(
        "out = []\ntry:\n    for i in range(3): out.append(helper(i))\nexcept Exception: pass\nout.append(9)"
    )
    notebook.run("helper = lambda i: 1\npm.last_job().resume()\nassert out == [-1, 9, 1, 1]")


def test_iterations_that_were_left_out_can_be_made_up(notebook):
    notebook.run("def helper(i): return 6 // i")
    notebook.parallel("d, after = {}, 0\nfor i in [1, 0, 3]:\n    d[i] = helper(i)\nafter += 1", "--errors continue")
    notebook.run("first = pm.last_job()\nrow = %parallel --errors continue [helper(i) for i in (1, 0, 2, 0, 3)]")
    assert "after the others" in notebook.run("second = pm.last_job()\nhelper = str\nfirst.resume()").stderr
    notebook.run("""
        assert list(d.items()) == [(1, 6), (3, 2), (0, "0")] and after == 1 and first.failures == []
        assert second.resume() is row and row == [6, "0", 3, "0", 2]
    """)


def test_each_thread_finds_its_own_last_job(notebook):
    notebook.run("""
        from concurrent.futures import ThreadPoolExecutor
        def own(k):
            pm.map(abs, [k])
            time.sleep(0.1)
            return pm.last_job().results[0]
        with ThreadPoolExecutor(4) as threads: assert list(threads.map(own, range(8))) == list(range(8))
    """)


@pytest.mark.parametrize(
    "form", ["pm.map(nap, range(5), timeout=0.2)", "got.extend(pm.imap(nap, range(5), timeout=0.2))"]
)
def test_resume_takes_other_options(notebook, form):
    notebook.run("def nap(n): return time.sleep(0.7 * (n == 2)) or n\ngot = []")
    notebook.run(form, raises="ItemTimeout")
    assert "Did you mean timeout?" in notebook.run("pm.last_job().resume(timout=9)", raises="TypeError").message
    notebook.run("pm.last_job().resume(private='nothing')", raises="ValueError")
    notebook.run("assert [f.index for f in pm.last_job().failures] == [2]")
    notebook.run("assert got + list(pm.last_job().resume(timeout=None, workers=1)) == [0, 1, 2, 3, 4]")


def test_options_that_are_not_given_stay(notebook):
    notebook.run("def work(n): return 1 // (n % 3)\npm.map(work, range(7), errors='continue');")
    notebook.run("assert sum(isinstance(each, pm.Failure) for each in pm.last_job().resume(chunk=2)) == 3")
    notebook.run("pm.last_job().resume(errors='raise')", raises="ZeroDivisionError")


@pytest.mark.local
def test_a_resume_can_change_the_backend(notebook):
    notebook.run("def where(n): return 1 // (n not in bad) and os.getpid()\nbad = [2, 4]")
    notebook.run("pm.map(where, range(6), serial=True)", raises="ZeroDivisionError")
    notebook.run("bad = [4]\npm.last_job().resume(serial=False, workers=1, chunk=1)", raises="ZeroDivisionError")
    notebook.run("""
        bad = []
        assert [pid == os.getpid() for pid in pm.last_job().resume(serial=True)][:5] == [True, True, False, False, True]
        stream = pm.imap(where, range(90), window=2, workers=2)
        got = [next(stream)]
        with pm.Pool(1) as pool:
            assert pm.last_job().resume(pool=pool) is stream and len(got := got + list(stream)) == 90
            assert got[-1] == pool.apply(os.getpid)
    """)


def test_a_job_that_could_not_be_packed_is_the_last_one(notebook):
    notebook.run("lazy = (n for n in [1])\npm.map(abs, [7])")
    notebook.run("pm.map(lambda n: lazy and n, iter(range(3)))", raises="CannotSend")
    notebook.run("lazy = True\nassert pm.last_job().resume() == [0, 1, 2]")


STOPS = "sizes = []\nfor row in rows:\n    sizes.append(('old', row['size']))\nelse:\n    ends += 1\nlen(sizes)"
MENDED = STOPS.replace("'old', row['size']", "'new', row.get('size', 0)")


def stop_a_loop(notebook, options=""):
    notebook.run("rows, ends = [{'size': n} if n != 3 else {} for n in range(6)], 0")
    notebook.parallel(STOPS, options, raises=None if options else "KeyError")


@pytest.mark.parametrize("options", ["", "--serial"])
def test_a_mended_body_runs_the_items_that_are_left(notebook, options):
    stop_a_loop(notebook)
    notebook.run("pm.map(abs, [1])")
    output = notebook.parallel(f"# mended\n{MENDED}", f"--resume {options}")
    assert (output.value, output.stderr) == ("6", "")
    notebook.run("""
        assert sizes == [("old", 0), ("old", 1), ("old", 2), ("new", 0), ("new", 4), ("new", 5)] and ends == 1
        assert list(pm.last_job().results) == list(range(6)) and row is rows[5]
    """)
    assert "The loop had finished" in notebook.parallel(MENDED, "--resume").stderr


def test_a_mistake_in_the_mended_cell_loses_nothing(notebook):
    stop_a_loop(notebook)
    notebook.parallel(MENDED + " +", "--resume", raises="SyntaxError")
    notebook.parallel(MENDED, "--resume --explain", raises="UsageError")
    assert (
        "over `rows`"
        in notebook.parallel(MENDED.replace("rows", "rows[1:]"), "--resume", raises="ParallelError").message
    )
    assert "-> 4 " in notebook.parallel(MENDED.replace(".get", ".got"), "--resume", raises="AttributeError").traceback
    output = notebook.parallel(f"unused = 1\n{MENDED}", "--resume")
    assert output.value == "6" and output.stderr.startswith("Line 2 has changed, but --resume skips")


def test_there_must_be_a_loop_to_go_on_with(notebook):
    stop_a_loop(notebook)
    notebook.parallel(STOPS.replace("\n", "\n1 / 0\n", 1), raises="ZeroDivisionError")  # it has emptied `sizes`
    assert "no stopped loop" in notebook.parallel(MENDED, "--resume", raises="ParallelError").message


def test_a_mended_body_makes_up_what_was_left_out(notebook):
    stop_a_loop(notebook, "--errors continue")
    assert "after the others" in notebook.parallel(MENDED, "--resume").stderr
    notebook.run("assert sizes[3:] == [('old', 4), ('old', 5), ('new', 0)] and not pm.last_job().failures")


def test_a_mended_comprehension_and_the_loops_around_it(notebook):
    cell = "for n in 'ab': log.append(n)\nhalves = [6 // n for n in (3, 0, 2)]\nfor n in 'cd': log.append(n)"
    notebook.run("log = []")
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.parallel(cell.replace("6 // n", "n and 6 // n"), "--resume")
    notebook.run("assert halves == [2, 0, 3] and log == list('abcd')")


def test_iterations_that_finished_out_of_turn_are_kept_if_the_workers_side_is_the_same(notebook):
    notebook.run(NOTES)
    notebook.run("""
        def work(i):
            while i == 0 and not (os.path.exists("runs") and len(runs()) >= 3): time.sleep(0.01)
            return note(i) or time.sleep(0.4 * (i == 0)) or i * i
        table, out = {}, []
    """)
    cell = "for i in range(4):\n    table[i] = work(i)\n    out.append(-sum(table.values()) // len(out))"
    notebook.parallel(cell, "--chunk 1", raises="ZeroDivisionError")
    notebook.parallel(cell.replace(" // len(out)", " + 0 * len(out)"), "--resume")
    notebook.run("assert (out, runs()) == ([0, -1, -5, -14], [0, 0, 1, 2, 3]), (out, runs())")


def test_a_loop_is_resumed_with_other_options(notebook):
    notebook.parallel(
        "out = []\nfor n in range(5): out.append(6 // (n - 2))\nafter = [1 // n for n in (0, 1)]",
        raises="ZeroDivisionError",
    )
    notebook.run("pm.last_job().resume(errors='continue')\nassert out == [-3, -6, 6, 3] and after == [1]")


@pytest.mark.local
def test_a_loop_is_resumed_in_the_kernel_as_plain_python(notebook):
    cell = "out = []\nfor n in range(9):\n    out.append(os.getpid())\n    1 / (n - zero)\n"
    cell += "    if n == 6: break\nelse: out = None"
    notebook.run("zero = 2")
    notebook.parallel(cell, "--allow-break", raises="ZeroDivisionError")
    notebook.run("zero = 4\npm.last_job().resume(serial=True)", raises="ZeroDivisionError")
    assert "they do twice" in notebook.run("zero = -1\npm.last_job().resume()").stderr
    notebook.run("assert [pid == os.getpid() for pid in out] == [False] * 2 + [True] * 6 and n == 6")


@pytest.mark.local
@pytest.mark.parametrize("source", ["ys", "enumerate(ys)", "zip(ys, reversed(ys))", "zip(*[iter(ys)] * 2)"])
@pytest.mark.parametrize("edit", ["ys.remove(0)", "ys[-1] = 7", "ys = ys[4:]"])
def test_an_input_that_was_edited_meanwhile_goes_on_as_it_was_with_a_warning(notebook, source, edit):
    notebook.run(f"ys, out = list(range(-4, 4000)), []\nwanted = list({source})\nbad = wanted[2]")
    notebook.parallel(f"for each in {source}:\n    out.append(1 / (each != bad) and each)", raises="ZeroDivisionError")
    notebook.run(edit)
    output = notebook.parallel(f"for each in {source}:\n    out.append(each)", "--resume")
    assert "The input has been changed" in output.stderr
    notebook.run("assert out == wanted")


@pytest.mark.local
def test_an_output_that_has_changed_meanwhile_is_named(notebook):
    cell = "for n in [4, 0, 1]:\n    out.append(8 // n)\n    total += n"
    notebook.parallel(f"out, total = [], 0\n{cell}", raises="ZeroDivisionError")
    notebook.run("out.append(0)\ntotal = 5")
    told = notebook.parallel(cell.replace("// n", "* n") + "\n    more.add(n)", "--resume", raises="NameError").stderr
    assert all(words in told for words in ("`out` has changed", "`total` has changed", "`more` is new"))


@pytest.mark.local
def test_a_filter_may_be_added_and_a_bar_entered_again(notebook):
    cell = "from tqdm import tqdm\nwith tqdm(disable=True) as bar:\n    out = [8 // n for n in [4, 0, 1]]"
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.parallel(cell.replace("1]]", "1] if n]"), "--resume")
    notebook.run("assert out == [2, 8]")


@pytest.mark.local
def test_a_later_loop_of_the_cell_does_not_hide_what_an_earlier_one_left_out(notebook):
    cell = "a = [8 // n for n in [4, 0, 1]]\nb = [-n for n in a]"
    notebook.parallel(cell, "--errors continue")
    notebook.parallel(cell.replace("// n", "// (n or 8)"), "--resume")
    notebook.run("assert (a, b) == ([2, 1, 8], [-2, -1, -8])")


@pytest.mark.local
def test_a_file_that_its_with_has_closed_is_named(notebook):
    notebook.run("open('lines', 'w').write('1\\n0\\n' * 9000)")
    cell = "with open('lines') as file:\n    for line in file: 1 / int(line)"
    notebook.parallel(cell, raises="ZeroDivisionError")
    output = notebook.parallel(cell.replace("1 /", ""), "--resume", raises="ValueError")
    assert "loop over list(file)" in output.traceback


def test_a_resume_applies_no_try_that_has_drawn_or_changed_what_it_should_not(notebook):
    notebook.run("""
        import random
        dice, is_broken = random.Random(7), True
        def roll(n):
            if n == 0 and is_broken: time.sleep(0.3); raise KeyError
            return getattr(dice, "random")()
    """)
    notebook.parallel("out = []\nfor n in range(50):\n    out.append(roll(n))", raises="KeyError")
    notebook.run("is_broken = False\npm.last_job().resume()")
    notebook.run("other = random.Random(7)\nassert [*out, dice.random()] == [other.random() for _ in range(51)]")


def test_a_failed_iteration_has_run_as_far_as_its_error_and_a_resume_takes_that_back(notebook):
    notebook.run("import numpy as np\nrows, names, sums, count = [{'n': n} for n in range(6)], [], np.zeros(2), 0")
    cell = """
        for row in rows:
            names.append(row["n"])
            row["seen"] = row.get("seen", 0) + 1
            sums += row["n"]
            count += len(names)
            row["share"] = share(row["n"])
    """
    notebook.run("def share(n): return 6 // (n - 3)")
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.run("assert (names, list(sums), count, rows[3]) == ([0, 1, 2, 3], [6, 6], 10, {'n': 3, 'seen': 1})")
    assert notebook.run("share = abs\npm.last_job().resume()").stderr == ""
    notebook.run("assert (names, list(sums), count) == ([*range(6)], [15, 15], 21) and rows[3]['seen'] == 1")


def test_a_resume_warns_if_what_the_failed_iteration_did_cannot_be_taken_back(notebook):
    notebook.run("log = io.StringIO()\ndef share(n): return 6 // (n - 1)")
    notebook.parallel("for n in range(3):\n    log.write(str(n))\n    share(n)", raises="ZeroDivisionError")
    assert "they do twice" in notebook.run("assert log.getvalue() == '01'\nshare = abs\npm.last_job().resume()").stderr


def test_of_two_errors_in_one_iteration_the_first_is_raised(notebook):
    cell = "table = {}\nfor n in range(3):\n    table[n] += len(table)\n    print(n)\n    abs(1 / 0)"
    told = notebook.parallel(cell, raises="KeyError")
    assert told.stdout == "" and "ZeroDivisionError" not in told.traceback


def test_a_resume_leaves_the_generator_as_the_last_run_of_a_sweep_did(notebook):
    notebook.run("""
        import random
        def run(n): return (n or time.sleep(0.3) or 1 / divisor), random.seed(n), random.random()
        divisor = 0
    """)
    notebook.parallel("out = [run(n) for n in range(4)]", raises="ZeroDivisionError")
    notebook.run("divisor = 1\npm.last_job().resume()\nother = random.Random(3)\nother.random()")
    notebook.run("found = random.random()\nrandom.seed()\nassert found == other.random()")
