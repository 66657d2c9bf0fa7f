"""An iteration that raises leaves what plain Python would, whichever of its two sides has raised."""

import functools
import textwrap
from unittest import mock

import pytest

from parallel_magics.loops.runtime import reruns
from parallel_magics.loops.runtime.playback import Playback
from parallel_magics.loops.runtime.split import SplitLoop
from tests.inprocess.test_generated_forms import searching
from tests.inprocess.test_generated_loops import (
    HEADER,
    TRIP,
    in_parallel,
    no_search_for_patches,  # noqa: F401
    outcome,
    stop_and_resume,
)
from tests.support import serial

FAILS = "cells[7 * (i == 4)] += 1"  # an ordered statement that raises in the kernel, in iteration 4


def compare(body, start="", **options):
    source = f"{start}\n{HEADER}\n{textwrap.indent(body, '    ')}"
    expected = outcome(functools.partial(exec, source))
    with mock.patch.object(Playback, "play", autospec=True, side_effect=Playback.play) as play:
        assert outcome(functools.partial(in_parallel, source, chunk=3, **options)) == expected
    assert expected.error and play.called


@pytest.mark.parametrize("options", [{}, {"timeout": 60}, {"io": 1}], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "with open(folder + '/last', 'w') as file: file.write(str(picky(i)))",
        "groups[i].append(picky(i))",
        "groups[i] += [slow(i), picky(i)]",
        "cells[i * 3] += picky(i)",
        "out.append((b := len(out)) + picky(i))",
        "out.extend(picky(i + k) for k in range(2))",
        "out += map(picky, [i, i + 1])",
        "table.update((k, picky(i + k)) for k in range(2))",
        "out.extend(pair(i))",
        "try: out.extend(picky(i + k) for k in range(2))\nexcept ValueError: a = picky(i)",
    ],
)
def test_a_statement_runs_up_to_the_part_that_raises_in_a_worker(body, options):
    compare(body, "def pair(v): yield v; yield picky(v + 1)", **options)


@pytest.mark.parametrize(
    "body",
    [
        f"a = slow(x)\n{FAILS}\na = slow(a)",
        f"a = roll()\n{FAILS}\nb = roll()",
        f"{FAILS}\nx = slow(x)",
        f"tmp = [slow(x)]\n{FAILS}\ntmp.append(1)",
        f"a = slow(x)\n{FAILS}\nout.append(a)",
        f"a = slow(x)\n{FAILS}\na += total",
        f"for j in range(3):\n    a = slow(j)\n    if j == 1: {FAILS}",
        f"a = box.bump(1)\nprint(a)\n{FAILS}\na = box.bump(1)",
        f"a = count_call(x)\nsave(i, a)\n{FAILS}\na = journal(i)",
        f"rows.append(tmp := [x]); tmp = [slow(x)]; rows.append(tmp)\n{FAILS}\ntmp = []",
        f"a = slow(x)\n{FAILS}\na = picky(3 * (i == 4))",
    ],
)
def test_what_a_worker_did_after_an_ordered_statement_that_raises_does_not_count(body):
    compare(body)


def test_an_iteration_is_repeated_although_later_items_have_changed_every_workers_data():
    def wind_up(split, error, real=SplitLoop.wind_up):
        split.run._spoilt.update(dict.fromkeys(split.run.workers))
        real(split, error)

    with mock.patch.object(SplitLoop, "wind_up", wind_up):
        compare(f"a = slow(x)\n{FAILS}\na = slow(a)")


def test_the_draws_of_later_items_in_the_same_block_do_not_count():
    compare(
        "a = roll()\nout.append(slow(a) + cells[7 * (i == 2500)])", "numbers *= 500; boxes = [Box(n) for n in numbers]"
    )


@pytest.mark.parametrize("call", ["note(x)", "roll()", "journal(i)", "box.bump(1)", "loud(x)"])
def test_a_call_does_not_get_ahead_of_an_earlier_call_in_its_statement(call):
    compare(f"a = slow(x)\nout.append(loud(picky(len(out))) + {call})", "def loud(v): print(v); return v")


@pytest.mark.parametrize(
    "body",
    [f"a = slow(x)\n{FAILS}\nb = slow(a)", f"a = slow(os.system('exit 0'))\n{FAILS}\na = slow(a)"],
    ids=["needless", "unsafe"],
)
def test_an_iteration_is_repeated_only_if_that_is_needed_and_safe(body):
    source = f"import os\n{HEADER}\n{textwrap.indent(body, '    ')}"
    with mock.patch.object(reruns, "Rerun") as rerun:
        assert outcome(functools.partial(in_parallel, source, chunk=3)).error
    assert not rerun.called


def test_a_file_keeps_the_failed_iterations_first_lines_when_a_later_item_meets_it_there():
    source = f"{HEADER}\n    journal(i)\n    cells[7 * (i == 0)] += 1"
    expected = outcome(functools.partial(exec, source))
    for _ in range(20):  # the workers race
        assert outcome(functools.partial(in_parallel, source, chunk=None)) == expected


@pytest.mark.parametrize("name", ["late", "total"], ids=["local", "global too"])
@pytest.mark.parametrize(
    "line",
    [
        "if k == 4: out.append(slow(k) + len(out) + {0})",
        "{0} = slow(k); save(k, k); del {0}; out.append(slow({0}) if k == 4 else 0)",
        "{0} = slow(k); del {0}; out.append(len(out) + {0} if k == 4 else 0)",
        "out.append(slow(k))\n        try: out.append({0})\n        except UnboundLocalError: out.append(None)",
    ],
)
def test_a_local_with_no_value_raises_as_in_its_function(line, name):
    source = f"""
def run():
    for k in range(7):
        a = slow(k)
        {line.format(name)}
    {name} = 1
try:
    run()
except NameError as error:
    caught = repr(error)
"""
    assert outcome(lambda namespace: searching(source, namespace, 3, 1)) == outcome(functools.partial(exec, source))


def test_a_file_that_the_failed_iteration_writes_in_the_kernel_is_not_undone_with_a_later_items():
    start = "import time\ndef late(i): time.sleep(0.1 * (i == 0)); return picky(3 * (i == 0))"
    body = "a = total + 1\ntotal = through_file(a)\nout.append(late(i))\nif i == 3: through_file(x)"
    source = f"{start}\n{HEADER}\n{textwrap.indent(body, '    ')}"
    assert outcome(functools.partial(in_parallel, source, chunk=3)) == outcome(functools.partial(exec, source))


def test_a_second_error_after_a_resume_leaves_the_values_of_the_iteration_before():
    source = f"{HEADER}\n    trip(i)\n    out.append(picky(i))\n    tmp = [slow(x)]\n    import math as maths"
    expected = outcome(functools.partial(exec, f"{TRIP}\n_armed = None\n{source}"))
    assert outcome(functools.partial(stop_and_resume, source, chunk=1, armed=0)) == expected


RUN_EARLIER = [
    f"a = slow(x)\n{FAILS}\na = slow(a)",
    f"tmp = [slow(x)]\n{FAILS}\ntmp.append(1)",
    f"a = box.bump(1)\n{FAILS}\na = box.bump(1)",
    f"random.seed(x); a = random.random()\n{FAILS}\na = random.random()",
    f"a = slow(x)\n{FAILS}\ntmp = {{slow(x): i}}\nb = slow(a)",
    f"if i in (2, 5, 6): tmp = {{slow(x): i}}\n{FAILS}",
]


@pytest.mark.parametrize("body", RUN_EARLIER)
def test_an_iteration_that_had_finished_before_a_resume_is_run_again(body):
    source = f"{HEADER}\n    trip(i)\n{textwrap.indent(body, '    ')}"
    expected = outcome(functools.partial(exec, f"{TRIP}\n_armed = None\n{source}"))
    assert outcome(functools.partial(stop_and_resume, source, chunk=1, armed=0)) == expected


@pytest.mark.parametrize("body", RUN_EARLIER)
def test_a_kept_iteration_is_run_again_although_no_worker_has_the_job(body, tmp_path):
    source = f"{HEADER}\n{textwrap.indent(body, '    ')}"
    run = functools.partial(in_parallel, chunk=3, keep=str(tmp_path))
    assert not outcome(functools.partial(run, f"cells += [0]\n{source}")).error
    assert outcome(functools.partial(run, source)) == outcome(functools.partial(exec, source))


def test_a_kept_iteration_is_not_run_again_for_a_value_that_the_store_has(tmp_path):
    for _ in range(2):
        with mock.patch.object(reruns, "Rerun") as rerun:
            compare(f"a = slow(x)\n{FAILS}\nb = slow(a)", keep=str(tmp_path))
    assert not rerun.called


LATE = "import time\ndef late(i): time.sleep(0.1 * (i == 3)); return picky(3 * (i == 3))"


@pytest.mark.parametrize("line", ["tmp = np.arange(slow(i))", "def local(k): return k + roll()", "tmp = {i: box}"])
@pytest.mark.parametrize("failing", ["out.append(late(i))", "out.append(slow(i) + cells[7 * (i == 3)])"])
def test_a_variable_keeps_its_value_from_the_iteration_before_although_workers_have_gone_on(failing, line):
    source = f"{LATE}\n{HEADER}\n    {failing}\n    {line}"
    assert outcome(functools.partial(in_parallel, source, chunk=1)) == outcome(functools.partial(exec, source))


@pytest.mark.parametrize("line", ["save(i, x)", "a = noise()"])
def test_a_kept_iteration_is_not_run_to_its_end_again_if_it_writes_or_draws_other_numbers(line, tmp_path, capsys):
    source = f"{HEADER}\n    {FAILS}\n    {line}\n    tmp = {{i: x}}"
    start = f"def noise(): return random.random()\nrandom.seed(); folder = {str(tmp_path)!r}"
    run = functools.partial(in_parallel, chunk=3, keep=str(tmp_path / "store"))
    assert not outcome(functools.partial(run, f"{start}; cells += [0]\n{source}")).error
    assert "tmp" not in outcome(functools.partial(run, f"{start}\n{source}")).variables
    assert "`tmp` is unbound" in capsys.readouterr().err


def test_a_kept_iteration_that_had_finished_before_a_resume_is_run_again(tmp_path):
    source = f"{HEADER}\n    trip(i)\n    {FAILS}\n    tmp = {{i: slow(box.n)}}"
    expected = outcome(functools.partial(exec, f"{TRIP}\n_armed = None\n{source}"))
    for _ in range(2):
        assert outcome(functools.partial(stop_and_resume, source, chunk=1, armed=0, keep=str(tmp_path))) == expected


@pytest.mark.parametrize("again", ["b = work(b) + 10", "b += len(out) + 10", "if n > 2: b = len(out) + 10"])
def test_a_variable_that_is_assigned_early_and_then_again_has_its_later_value(notebook, again):
    cell = f"""out = []
for n in range(6):
    b = dice.randint(0, 9)
    c = work(b)
    {again}
    out.append(c / (len(out) - 4))"""
    serial.compare(notebook, "import random\ndice = random.Random(1)", cell, "b, c, out", raises="ZeroDivisionError")


def test_an_ordered_statement_that_raises_keeps_what_it_has_assigned_midway(notebook):
    cell = "out = []\nfor n in range(6):\n    b = work(n)\n    if (b := len(out) + 10): out.append(1 / (n - 4))"
    serial.compare(notebook, "", cell, "b, out", raises="ZeroDivisionError")


@pytest.mark.parametrize("failing", ["work(n) / (n - 4)", "out.append(work(n) / (n - 4))"])
def test_an_object_that_a_step_has_stored_is_still_the_variables_after_an_error(notebook, failing):
    cell = f"out = []\nfor n in range(6):\n    row = [work(n)]; out.append(row); row.append(len(out))\n    {failing}"
    serial.compare(notebook, "", cell, "row, row is out[-1]", raises="ZeroDivisionError")


def test_both_sides_of_one_statement_raise(notebook):
    body = "a = work(n)\n    for j in range(2): a = inverse(len(out) - 3) + inverse(n - 3)\n    out.append(a)"
    cell = f"out = []\nfor n in range(6):\n    {body}"
    serial.compare(notebook, "def inverse(v): return 1 / v", cell, "a, j, out", raises="ZeroDivisionError")
