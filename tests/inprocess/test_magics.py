"""The magics' options, their help, and cells as people type them."""

import re

import pytest

from parallel_magics.options import FLAGS, LOOP_FLAGS


@pytest.mark.parametrize(
    "body",
    [
        "got = []\r\nfor größe in range(3):\r\n\tgot.append(größe)  # note\r\n",
        "\n\n# 注释\ngot = []\n\nfor 数 in range(3):\n\n    # why\n    got.append(\n 数)\n\n",
        "    got = []\n    for n in range(3):\n        got.append(n)",
        ">>> got = []\n>>> for n in range(3):\n...     got.append(n)",
        "%env SOME=1\ngot = [n for n in range(3)]",
    ],
)
def test_a_cell_as_typed_gives_the_same_result(notebook, body):
    notebook.run(f"get_ipython().run_cell_magic('parallel', '\\t-n2  # two', {body!r})\nassert got == [0, 1, 2]")
    notebook.run("assert not [name for name in globals() if name.startswith('_pm_')]")


def test_comments_may_stand_above_the_magic(notebook):
    cell = "# why\n\n  # and how\n%%parallel -n 2\nfor n in range(3):\n    assert pm.current_worker()\n    1 / (n - 2)"
    assert "-> 7 " in notebook.run(cell, raises="ZeroDivisionError").traceback
    assert notebook.run('# a comment\ntext = """\n%%parallel\n"""\ntext').value == repr("\n%%parallel\n")


def test_the_line_magic_expands_its_options_and_not_its_code(notebook):
    notebook.run("""
        n, k = 1, 99
        names = %parallel -n {n + 1} --chunk $n [f"{k}$n" for k in range(2)]
        table = %parallel {k: n for k in "ab"}
        assert names == ["0$n", "1$n"] and table == {"a": 1, "b": 1} and k == 99
    """)


def test_the_line_magic_sees_a_functions_locals(notebook):
    notebook.run("""
        k = "global"
        def helper(): return k
        def scaled(k, items):
            result = %parallel [(k * x, helper()) for x in items]
            return result
        assert scaled(3, [1, 2]) == [(3, "global"), (6, "global")]
    """)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%%parallel --wokers 2\nfor i in []: pass", "no option --wokers. Did you mean -n?"),
        ("%%parallel --Serial\nfor i in []: pass", "Did you mean --serial?"),
        ("%%parallel 4\nfor i in []: pass", "no option 4"),
        ("%%parallel -n two\nfor i in []: pass", "-n takes a whole number, not 'two'"),
        ("%%parallel -n\nfor i in []: pass", "-n"),
        ("%%parallel -n {nothing}\nfor i in []: pass", "nothing"),
        ("%%parallel --chunk 0\nfor i in []: pass", "--chunk must be from 1 to"),
        ("%%parallel --ordered nothing\nfor i in []: pass", "--ordered names nothing"),
        ("%%parallel --ordered os --private os\nfor i in []: pass", "cannot be both"),
        ("%parallel sum(range(3))", "comprehension"),
        ("%parallel\nfor i in []: pass", "%%parallel, with two signs"),
        ("out = []\n%%parallel -n 2\nfor i in []: pass", "must be the first line of its cell"),
    ],
)
def test_a_mistake_is_a_usage_error_that_names_the_word(notebook, code, words):
    assert words in notebook.run(code, raises="UsageError").stderr


def test_a_cell_with_no_loop_and_no_call_just_runs(notebook):
    notebook.run("%%parallel\n# only a comment")
    assert notebook.run("%%parallel\nx = 1\ndef f():\n  for i in [x]: return i\nx").value == "1"
    assert notebook.run("f()").value == "1"


def test_a_syntax_error_names_the_line_as_the_user_sees_it(notebook):
    assert "line 4" in notebook.run("%%parallel\n\nfor i in []:\n  1 +", raises="SyntaxError").message


def test_the_help_shows_every_option_with_an_example(notebook):
    shown = notebook.run("print(get_ipython().find_cell_magic('parallel').__doc__)").stdout
    assert all(f"%%parallel {flag.example}" in shown for flag in (FLAGS | LOOP_FLAGS).values())


def test_explain_knows_a_slot_by_its_key(notebook):
    notebook.run("import pandas as pd\nframe = pd.DataFrame({'x': [1]})")
    shown = notebook.parallel("for i in frame.index:\n    frame.loc[i, 'y'] = slow(frame['x'][i])", "--explain").stdout
    assert "^ worker: `slow(frame['x'][i])`" in shown


def test_explain_runs_nothing_and_gives_each_lines_side(notebook):
    cell = """
        import numpy as np
        scores, best = [], 0
        for path in open("never made", "w"):
            image = np.append(load(path), 0)
            scores.append(score(image))
            if scores[-1] > best:
                best = scores[-1]
    """
    rows = notebook.parallel(cell, "--explain").stdout.splitlines()
    sides = [row.split()[1] for row in rows if row.split()[0].isdecimal()]
    assert sides == ["kernel"] * 3 + ["worker", "both", "kernel", "kernel"]
    assert [row.strip() for row in rows[7:9]] == [
        "^ worker: `score(image)`",
        "^ kernel: `scores`: this line changes it",
    ]
    notebook.run("assert os.listdir() == [] and 'scores' not in globals()")


def test_a_last_semicolon_hides_the_cells_value(notebook):
    values = [notebook.parallel(f"[abs(n) for n in [-1]]{end}").value for end in ("", ";", ";  # hidden\n", " # a;")]
    assert values == ["[1]", "", "", "[1]"]


def test_a_traceback_names_the_item_once(notebook):
    assert notebook.run("pm.map(int, ['1', 'x'])", raises="ValueError").traceback.count("Raised by item 1 ('x')") == 1


def test_a_message_names_the_cell_of_a_function(notebook):
    notebook.run("def die(n):\n    os.abort()\n\n")
    message = notebook.parallel("for n in [0]:\n    die(n)", raises="WorkerDied").message
    assert len(set(re.findall(r"cell \[(\d+)\], line", message))) == 2 and "os.abort()" in message


def test_options_that_a_serial_cell_cannot_follow_are_named(notebook):
    output = notebook.parallel("got = [abs(n) for n in [1]]", "--serial --errors continue --retries 2")
    assert "--retries and --errors do nothing" in output.stderr


def test_explain_tells_of_the_loop_inside_each_step(notebook):
    notebook.run("def move(x): return x\nstate = [1, 2]")
    shown = notebook.parallel("for _ in range(9):\n    state = [move(x) for x in state]", "--explain").stdout
    assert re.search(r"3 +either .*the comprehension goes to workers", shown, re.S)
