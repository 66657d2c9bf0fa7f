"""A cell is one row in the monitor, with true counts, whatever loops and jobs run inside it."""

import pytest

from parallel_magics.jobs.reporting import speed
from parallel_magics.telemetry import stalls, text

SETUP = """
    from parallel_magics.jobs.reporting import rows, status
    %workers start -n 2
    seen = []
    def work(n): return time.sleep(0.02) or n
    def look(step):
        shown = [each for each in status.entries() if each["state"] == "running"]
        seen.append((step, [(each["id"], each["done"], each["total"]) for each in shown]))
        return step
"""
STEPS = """
    state = 0
    for step in range(8):
        state = sum([work(state + n) for n in range(12)]) % 7
        look(step)
"""
IN_FUNCTION = f"def simulate():{STEPS}\nsimulate()"


@pytest.mark.parametrize("cell", [STEPS, IN_FUNCTION], ids=["own", "found"])
def test_steps_in_time_have_one_row_that_counts_the_steps(notebook, cell):
    notebook.run(SETUP)
    notebook.run("before = {each['id'] for each in status.entries()}")
    notebook.parallel(cell, "--ordered look")
    seen = notebook.variables["seen"]
    [row] = {shown[0][0] for _, shown in seen}
    assert seen == [(step, [(row, step, 8)]) for step in range(8)]
    notebook.run("[row] = [each for each in status.entries() if each['id'] not in before]")
    row = notebook.variables["row"]
    assert (row["state"], row["done"], row["total"]) == ("finished", 8, 8)


def test_an_inner_loop_that_needs_the_last_step_is_shared(notebook):
    notebook.run(SETUP)
    notebook.run("def where(n): return work(n) * 0 + os.getpid()")
    notebook.parallel("""
        state = 0
        for step in range(3):
            pids = []
            for n in range(20):
                pids.append(where(state))
            state = len(pids)
    """)
    notebook.run("assert len(set(pids) - {os.getpid()}) == 2")


def test_a_slow_ordered_statement_counts_towards_its_item(notebook):
    notebook.run(SETUP)
    notebook.run("def slowly(total, n): return time.sleep(0.1) or total + look(n)")
    notebook.parallel("total = 0\nfor n in range(8):\n    value = work(n)\n    total = slowly(total, value)")
    assert [(n, shown[0][1]) for n, shown in notebook.variables["seen"]] == [(n, n) for n in range(8)]


@pytest.mark.parametrize("cell", [STEPS, IN_FUNCTION], ids=["own", "found"])
def test_cancel_stops_the_whole_cell(notebook, cell):
    notebook.run(SETUP)
    notebook.run("def look(step):\n    seen.append(step)\n    if step == 2: rows.cell.get().cancel()")
    assert "cancelled" in notebook.parallel(cell, "--ordered look", raises="ParallelError").message
    notebook.run("assert seen == [0, 1, 2] and status.entries()[0]['state'] == 'cancelled' and not rows.running")


def test_cancel_interrupts_a_loop_that_comes_to_no_further_job(notebook):
    notebook.run(SETUP)
    notebook.run("def look(step):\n    if step == 2: rows.cell.get().cancel(), time.sleep(100)")
    notebook.parallel(IN_FUNCTION, "--ordered look", raises="KeyboardInterrupt")


def test_the_rows_that_the_kernel_has_run_are_counted(notebook):
    notebook.run(f"{SETUP}\n    import pandas as pd\n    frame = pd.DataFrame({{'n': range(200)}})")
    notebook.run("from parallel_magics.jobs import pools\npm.map(lambda n: work(len(frame)), range(8), workers=2)")
    notebook.run("while pools.choose_pool(pools.Options(workers=2)).get_ready(['pandas', 'numpy']): time.sleep(0.05)")
    notebook.parallel("made = frame.apply(lambda row: work(row.n), axis=1)")
    notebook.run("assert (status.entries()[0]['done'], status.entries()[0]['total']) == (200, 200)")
    notebook.run("""
        hover = [words for bars in pm.last_job().plot().data for words in bars.hovertext]
        assert all(words.partition(":")[0].split()[-1] != "0" for words in hover), hover
    """)


@pytest.mark.parametrize("options", ["workers=2", "io=2"])
def test_the_plot_of_a_stopped_job_has_the_item_that_was_running(notebook, options):
    notebook.run("""
        import threading
        def work(n):
            if n: io.FileIO("begun", "w").close(), time.sleep(3)
        def stop():
            while not os.path.exists("begun"): time.sleep(0.01)
            pm.last_job().cancel()
        threading.Thread(target=stop).start()
    """)
    notebook.run(f"pm.map(work, [0, 1], chunk=1, {options})", raises="ParallelError")
    notebook.run("[bars] = [each for each in pm.last_job().plot().data if each.name == 'stopped']")
    assert any(words.startswith("item 1:") for words in notebook.variables["bars"].hovertext)


def test_the_rate_is_the_recent_one_and_leaves_out_a_pause(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    meter, done = speed.Speed(0), 0

    def run(seconds, each_second, is_paused=False):
        nonlocal done
        for _ in range(seconds):
            clock[0], done = clock[0] + 1, done + each_second
            rate = meter.update(done, is_paused)
        return rate

    assert run(1, 0) is None
    assert run(60, 100) == 100
    assert run(120, 0, is_paused=True) == run(2, 100) == 100
    assert run(10, 10) == 10


def test_a_first_item_that_sleeps_or_waits_for_a_server_gets_more_time_than_one_at_a_lock():
    assert stalls.patience(0, may_be_meant=False) < 12 < stalls.patience(0, may_be_meant=True)
    assert stalls.patience(12, may_be_meant=False) > 12


def test_long_urls_keep_their_host_and_their_end_and_backticks_are_no_markup():
    shown = text.glance(f"https://example.org/{'folder/' * 40}page-17.html")
    assert shown.startswith("'https://example.org/") and shown.endswith("page-17.html'") and len(shown) <= 120
    assert text.place("cell [1]", 2, "run('`a`')").count("`") == 2


@pytest.mark.parametrize(
    "body", ["[slow(n) // (30 - n) for n in range(40)]", "for n in range(40): slow(n) // (30 - n)"]
)
def test_an_error_in_a_found_loop_ends_its_row_at_the_item_that_raised(notebook, body):
    notebook.run(f"def slow(n): return time.sleep(0.02) or n\ndef run():\n    {body}\npm.map(abs, [1, 2], workers=2)")
    notebook.parallel("run()", raises="ZeroDivisionError")
    notebook.run("""
        row = pm.snapshot()["jobs"][0]
        assert row["state"] in ("stopped", "failed") and (row["done"], row["total"]) == (30, 40), row
    """)


@pytest.mark.parametrize("options", ["", "--errors continue"])
@pytest.mark.parametrize("first", ["", "\n    value = work(step)"], ids=["plain", "split"])
def test_a_cancel_during_an_inner_job_is_no_failure(notebook, options, first):
    notebook.run(SETUP)
    notebook.run("""
        import threading
        def cancel_in_a_job(row):
            while not ((counts := row.inner_counts) and counts.done > 20): time.sleep(0.02)
            row.cancel()
    """)
    cell = f"""
threading.Thread(target=cancel_in_a_job, args=[rows.cell.get()], daemon=True).start()
state = [1] * 1000
for step in range(5):{first}
    total = sum(state)
    state = [work(total + n) for n in state]
"""
    output = notebook.parallel(cell, options, raises="ParallelError")
    assert "can resume" in output.message and "Raised by" not in output.traceback
    notebook.run("row = status.entries()[0]\nassert (row['state'], row['failed']) == ('cancelled', 0), row")
