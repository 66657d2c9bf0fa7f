"""`%parallel on`, `off` and `report`."""

import pytest

SLOW = """
    def slow(n):
        time.sleep(0.03)
        return os.getpid()
"""


@pytest.fixture
def switched(notebook):
    notebook.run(SLOW)
    notebook.run("%workers start -n 2\n%parallel on -n 2")
    yield notebook
    notebook.run("%parallel off")


@pytest.mark.parametrize(
    "cell",
    [
        "pids = [slow(n) for n in range(40)]",
        "pids = []\nfor n in range(40):\n    pids.append(slow(n))",
        "def survey(): return [slow(n) for n in range(40)]\npids = survey()",
        "%%time\npids = [slow(n) for n in range(40)]",
        "%time pids = [slow(n) for n in range(40)]",
        "%%capture\npids = [slow(n) for n in range(40)]",
    ],
)
def test_a_plain_cell_is_shared_until_the_switch_is_off(switched, cell):
    switched.run(cell)
    switched.run("assert len(pids) == 40 and len(set(pids) - {os.getpid()}) == 2\n%parallel OFF")
    switched.run(cell)
    switched.run("assert set(pids) == {os.getpid()} and not [name for name in globals() if name.startswith('_pm')]")


def test_a_quick_cell_starts_no_job_and_shows_only_its_value(switched):
    switched.run("before = pm.last_job()")
    output = switched.run("total = 0\nfor n in range(10):\n    total += abs(n)\n[total for _ in range(2)]")
    assert (output.value, output.stdout, output.stderr) == ("[45, 45]", "", "")
    switched.run("assert pm.last_job() is before")


def test_a_cells_own_line_wins(switched):
    switched.run("%%parallel --serial\npids = [slow(n) for n in range(20)]")
    switched.run("assert set(pids) == {os.getpid()}")


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("[missing(n) for n in range(3)]", "NameError"),
        ("[slow(n) // (30 - n) for n in range(40)]", "ZeroDivisionError"),
        ("for n in", "SyntaxError"),
        ("x = 1\nbreak", "SyntaxError"),
    ],
)
def test_errors_are_pythons_own(switched, cell, error):
    assert "parallel_magics" not in switched.run(cell, raises=error).traceback
    switched.run("assert all(job['state'] != 'running' for job in pm.snapshot()['jobs'] if 'Loop' in job['label'])")


def test_a_cell_may_await(switched):
    assert switched.run("import asyncio\n[await asyncio.sleep(0, n) for n in range(3)]").value == "[0, 1, 2]"


def test_the_report_has_the_slowest_first_with_what_was_saved_and_why_not(switched):
    from parallel_magics.notebook import report

    report.clear()
    switched.run("shared = [slow(n) for n in range(60)]")
    switched.run("x = 1\nfor _ in range(30):\n    x = slow(slow(slow(x)))")
    switched.run("%parallel off")
    switched.run("time.sleep(0.55)")
    chain, shared, plain = (next(each for each in report.entries() if each["start"][0] == c) for c in "xst")
    assert [each["seconds"] for each in report.entries()] == sorted(e["seconds"] for e in report.entries())[::-1]
    assert shared["share"] > 0.5 and shared["seconds"] + shared["saved_seconds"] > 1.5 and not shared["cause"]
    assert chain["share"] == 0 and "Line 2" in chain["cause"] and "`x`" in chain["cause"] and chain["cure"]
    assert "%parallel on" in plain["cure"]
    text = switched.run("%parallel report").stdout
    assert "In workers" in text and "`x`" in text


@pytest.mark.parametrize(
    ("line", "words"),
    [("on --explain", "--explain"), ("on -n 0", "-n must be"), ("off now", "no options"), ("onn", "on, off")],
)
def test_mistakes_are_named(notebook, line, words):
    assert words in notebook.run(f"%parallel {line}", raises="UsageError").message


def test_a_cell_goes_on_after_it_has_reset_the_namespace(switched):
    assert switched.run("%reset -f\nprint([n for n in range(3)], [n for n in globals() if '_pm_' in n])").stdout == (
        "[0, 1, 2] []\n"
    )


def test_off_holds_for_the_rest_of_its_own_cell(switched):
    switched.run("%parallel off\npids = [slow(n) for n in range(20)]\nassert set(pids) == {os.getpid()}")


@pytest.mark.parametrize(
    "cell", ["kept = [pid for n in range(20) if (pid := slow(n))]", "class Table: pids = [slow(n) for n in range(20)]"]
)
def test_a_loop_that_gets_no_hook_is_named_as_the_cause(switched, cell):
    switched.run(cell)
    report = " ".join(switched.run("%parallel report").stdout.split())
    assert "a class's body, or uses something such as `:=`" in report.partition(cell[:10])[2]


def test_a_loop_that_becomes_a_job_after_an_inner_one_has_run_once(switched):
    output = switched.run("for count in [60, 16, 16, 16]:\n    print(len([slow(n) for n in range(count)]))")
    assert output.stdout.split()[:1] == ["60"] and "It has run" not in output.stdout + output.stderr


def test_a_traceback_has_no_frame_of_a_hook(switched):
    assert "(_pm_items)" not in switched.run("[1 / n for n in range(3)]", raises="ZeroDivisionError").traceback
