"""The closing line, the monitor and `last_job()` tell the same counts, however a job ends."""

import re

import pytest

from parallel_magics.jobs.reporting import progress, status

SETUP = """
    import threading
    from parallel_magics.jobs.reporting import rows, status
    def work(n): return 1 // (n not in bad) * n
    def held(n):
        while n == 5 and not os.path.exists("go"): time.sleep(0.01)
        return n
    def row(): return pm.snapshot()["jobs"][0]
    def cancel_at(done):
        "As the sidebar's button does, from another thread."
        def press():
            while (row()["state"], row()["done"]) != ("running", done): time.sleep(0.01)
            rows.running[row()["id"]].cancel()
        threading.Thread(target=press).start()
    bad, got = (), []
"""
FORMS = {
    "map": "got = pm.map({fn}, range(12), workers=2, chunk=1, {keywords})",
    "serial map": "got = pm.map({fn}, range(12), serial=True, {keywords})",
    "stream": "got.extend(pm.imap({fn}, range(12), workers=2, chunk=1, {keywords}))",
    "loop": "%%parallel -n 2 --chunk 1 {flags}\nfor n in range(12): got.append({fn}(n))",
}


@pytest.fixture
def lines(notebook, monkeypatch):
    """What the bar shows, which it does from the start."""
    shown = []
    monkeypatch.setattr(progress, "DELAY", 0)
    show = progress.Progress._show
    monkeypatch.setattr(
        progress.Progress, "_show", lambda self, text, *rest: shown.append(text) or show(self, text, *rest)
    )
    notebook.run(SETUP)
    return shown


def code(form, fn="work", errors="raise"):
    return FORMS[form].format(fn=fn, keywords=f"errors={errors!r}", flags=f"--errors {errors}")


def agreed(notebook, lines, form):
    """The state, and how many items are done and have failed, once all sources are seen to agree on those."""
    pm, got = notebook.variables["pm"], notebook.variables["got"]
    job, row = pm.last_job(), pm.snapshot()["jobs"][0]
    yielded = sum(not isinstance(each, pm.Failure) for each in got) if form == "stream" else 0
    done, failed = re.match(r"(?:stopped after )?(\d+)", lines[-1])[1], re.search(r"(\d+) failed|$", lines[-1])[1]
    assert (int(done), int(failed or 0)) == (row["done"], row["failed"]) and row["total"] == 12
    assert (len(job.results) + yielded, len(job.failures)) == (row["done"], row["failed"])
    assert f"{row['state']}, {done} done" in repr(job) and (form != "loop" or len(got) == row["done"])
    return row["state"], row["done"], row["failed"]


def resume(form):
    return "got.extend(pm.last_job().resume())" if form == "stream" else "pm.last_job().resume()"


@pytest.mark.parametrize("form", FORMS)
def test_after_a_success(notebook, lines, form):
    notebook.run(code(form))
    assert agreed(notebook, lines, form) == ("finished", 12, 0)


@pytest.mark.parametrize("form", FORMS)
def test_after_a_failure_and_a_resume(notebook, lines, form):
    notebook.run("bad = [4]")
    notebook.run(code(form), raises="ZeroDivisionError")
    state, done, failed = agreed(notebook, lines, form)
    assert (state, failed) == ("failed", 1) and (done == 4 or form in ("map", "stream"))
    notebook.run(f"bad, first = (), row()['id']\n{resume(form)}")
    assert agreed(notebook, lines, form) == ("finished", 12, 0)
    notebook.run("assert first not in [each['id'] for each in pm.snapshot()['jobs']]")


@pytest.mark.parametrize("form", FORMS)
def test_after_failures_that_were_let_pass(notebook, lines, form):
    notebook.run("bad = [1, 4, 7, 10]")
    assert "4 of 12 items failed" in notebook.run(code(form, errors="continue")).stderr
    assert agreed(notebook, lines, form) == ("finished", 8, 4) and lines[-1].startswith("8 of 12 items in")


@pytest.mark.parametrize(("form", "done"), [("map", 11), ("stream", 11), ("loop", 5)])
def test_after_a_cancel_and_a_resume(notebook, lines, form, done):
    notebook.run("cancel_at(11)")
    assert "cancelled from the monitor" in notebook.run(code(form, fn="held"), raises="ParallelError").message
    assert agreed(notebook, lines, form) == ("cancelled", done, 0) and ("6 more" in lines[-1]) == (form == "loop")
    notebook.run(f"open('go', 'w').close()\n{resume(form)}")
    assert agreed(notebook, lines, form) == ("finished", 12, 0)


def test_a_failure_in_the_kernels_side_and_a_break(notebook, lines):
    notebook.run("%%parallel\ntable = {0: 0, 1: 0}\nfor n in range(12): got.append(table[n] + len(got))", "KeyError")
    assert agreed(notebook, lines, "loop") == ("failed", 2, 1)
    notebook.run("%%parallel --allow-break\nfor n in range(12):\n    if n == 3: break\n    1 / (n - 5)")
    notebook.run("assert [row()[key] for key in ('state', 'done', 'failed')] == ['finished', 4, 0]")
    notebook.run("assert list(pm.last_job().results) == [0, 1, 2, 3] and not pm.last_job().failures")


@pytest.mark.parametrize(
    ("stop", "state"), [("rows.running[row()['id']].cancel()", "cancelled"), ("%workers stop", "failed")]
)
@pytest.mark.parametrize("read_first", [False, True])
def test_a_stream_that_is_stopped_between_cells(notebook, lines, stop, state, read_first):
    notebook.run("""
        stream = pm.imap(held, range(12), workers=2, chunk=4)
        got += next(stream), next(stream)
    """)
    notebook.run(stop)
    assert agreed(notebook, lines, "stream")[0] == state and not status.running
    if read_first:
        notebook.run("next(stream)", raises="ParallelError")
    notebook.run("open('go', 'w').close()\nassert got + list(pm.last_job().resume()) == list(range(12))")


def test_a_cancelled_executor_does_not_point_to_another_job(notebook, lines):
    notebook.run("""
        pm.map(abs, [1])
        earlier = pm.last_job()
        with pm.Executor(2) as executor:
            cancel_at(7)
            futures = [executor.submit(held, n) for n in range(8)]
            message = str(futures[5].exception())
            assert "cancelled from the monitor" in message and "last_job" not in message, message
            assert (row()["state"], row()["done"], row()["total"]) == ("cancelled", 7, 8)
            assert executor.submit(abs, -1).result() == 1 and pm.last_job() is earlier
        assert (row()["state"], row()["done"]) == ("finished", 1)
    """)
