"""`%debug` after a worker's failure, and `breakpoint()` in a worker."""

import time

import pytest

FAILING = """
    import socket
    SCALE = 3
    def inner(n):
        link, rest = socket.socket(), n - 7
        return SCALE // rest
    def outer(n):
        label = f"row {n}"
        return inner(n)
"""
STOPPING = """
    def work(n):
        doubled = 2 * n
        if n in (2, 3):
            breakpoint()
        tripled = 3 * n
        return doubled + tripled
"""


@pytest.mark.parametrize(
    "cell",
    [
        "pm.map(outer, range(20))",
        "list(pm.imap(outer, range(20), retries=1))",
        "%%parallel\nfor k in range(20): outer(k)",
    ],
    ids=["map", "stream", "loop"],
)
def test_debug_has_the_workers_frames_and_globals(kernel, cell):
    kernel.run(FAILING)
    kernel.run(cell, raises="ZeroDivisionError")
    for _ in range(2):
        shown = kernel.run(
            "%debug", typed=["p type(link), SCALE + rest", "print('so', n)", "l", "up", "p label", "q"]
        ).stdout
        assert "item 7 (7) failed" in shown and "(<class 'socket.socket'>, 3)" in shown and "so 7" in shown
        assert "->\t    return SCALE // rest" in shown and "'row 7'" in shown and "parallel_magics" not in shown
    kernel.run("assert pm.map(abs, [-1, -2]) == [1, 2]")


def test_pdb_on_opens_it_at_once(kernel):
    kernel.run(FAILING + "    %pdb on")
    try:
        assert "1007" in kernel.run("pm.map(outer, [7])", raises="ZeroDivisionError", typed=["p n + 1000", "c"]).stdout
    finally:
        kernel.run("%pdb off")


@pytest.mark.local
@pytest.mark.parametrize(
    ("cell", "raises", "between", "words"),
    [
        ("pm.map(outer, [7])", "ZeroDivisionError", "%workers stop", "its worker has ended"),
        ("pm.map(outer, [7], workers=1)", "ZeroDivisionError", "pm.map(abs, [1], workers=1)", "until its next job"),
        ("pm.map(lambda n: bytearray(1 << 60), [7])", "MemoryError", "", "memory has run out"),
        ("pm.map(lambda n: os._exit(3), [7])", "WorkerDied", "", "killed worker"),
    ],
)
def test_debug_says_so_when_the_frames_are_gone(kernel, cell, raises, between, words):
    kernel.run(FAILING)
    kernel.run(cell, raises=raises)
    kernel.run(between)
    assert words in kernel.run("%debug", typed=["q"]).stderr


@pytest.mark.parametrize("options", ["", "--io 4"])
def test_the_temporaries_are_those_of_the_iteration_that_failed(kernel, options):
    body = "out = []\nfor n in range(9):\n    before = [n]\n    after = str(1 / (5 - n))\n    out.append(n)"
    kernel.run(f"%%parallel {options}\n{body}", raises="ZeroDivisionError")
    kernel.run("assert (n, before, after, out) == (5, [5], '1.0', [0, 1, 2, 3, 4])")


@pytest.mark.local
def test_an_interrupt_of_a_slow_command_frees_the_pool(kernel):
    kernel.run(FAILING)
    kernel.run("pm.map(outer, [7], workers=1)", raises="ZeroDivisionError")

    def never_ending():
        kernel.client.input("!import time; time.sleep(600)")
        time.sleep(0.5)
        kernel.manager.interrupt_kernel()

    kernel.run("%debug", raises="KeyboardInterrupt", typed=[never_ending])
    kernel.run("assert pm.map(abs, [-1, -2], workers=1) == [1, 2]")


def test_a_loops_frame_has_the_loops_variables_and_commands_are_no_timeout(kernel):
    typed = ["!import time; time.sleep(2)", "p [each for each in dir() if each in ('low', 'high', '_pm_items')]"]
    body = "out = []\nfor n in [1]:\n    low = n + 1\n    breakpoint()\n    high = low * 2\n    out.append(high)"
    assert "['low']" in kernel.run(f"%%parallel --timeout 1\n{body}", typed=[*typed, "!low = 50", "c"]).stdout
    kernel.run("assert out == [100], out")


def test_breakpoints_take_turns_and_their_pause_is_no_timeout(kernel):
    kernel.run(STOPPING)

    def slowly():
        time.sleep(2.5)
        kernel.client.input("doubled = 1000")

    typed = [slowly, "n", "p 'stepped', tripled == 3 * n", "c", "p 'second', n", "c"]
    output = kernel.run("out = pm.map(work, range(6), workers=2, timeout=1.5)", typed=typed)
    assert (
        output.stdout.count("has stopped in item") == 2 and "('stepped', True)" in output.stdout and not output.stderr
    )
    kernel.run("assert out in ([0, 5, 1006, 15, 20, 25], [0, 5, 10, 1009, 20, 25])")


@pytest.mark.local
def test_a_breakpoint_ends_by_quit_by_an_interrupt_or_for_want_of_a_user(kernel):
    kernel.run(STOPPING)
    kernel.run("pm.map(work, range(6), workers=2)", raises="BdbQuit", typed=["q"])
    kernel.run("pm.map(work, [2, 3] * 3, workers=2, errors='continue', retries=1)", raises="BdbQuit", typed=["q"])
    kernel.run("pm.map(work, range(6), workers=2)", raises="KeyboardInterrupt", typed=[kernel.manager.interrupt_kernel])
    output = kernel.parallel("for n in range(6): work(n)", raises="ParallelError")
    assert "nobody to answer" in output.message and "bdb.py" not in output.traceback
    assert (
        "nobody to answer" in kernel.run("with pm.Pool(1) as pool: pool.map(work, [2])", raises="ParallelError").message
    )
    kernel.run("assert pm.map(work, [0, 1, 4], workers=2) == [0, 5, 20]")


def test_a_print_before_a_breakpoint_shows_before_it(kernel):
    kernel.run("def work(n):\n    print('before')\n    breakpoint()\n    print('between')\n    return n")
    text = kernel.run("pm.map(work, [1], workers=1)", typed=["n", "p 'typed'", "c"]).stdout
    assert text.index("before") < text.index("has stopped in") and text.index("between\n") < text.index("'typed'")
