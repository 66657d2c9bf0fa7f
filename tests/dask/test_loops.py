"""A loop is planned alike for any backend, so these are the loops in which something crosses in a way of its own."""

# ruff: noqa: F401
import pytest

from tests.inprocess import test_hidden_changes as hidden
from tests.inprocess.test_keeping import LOOPS, NOTING, ran
from tests.inprocess.test_loops import (
    IN_TURNS,
    PARALLEL,
    compare,
    test_a_death_keeps_earlier_iterations,
    test_a_failure_keeps_earlier_iterations_and_leaves_only_its_temporaries,
    test_a_private_buffer_is_read_as_it_was_at_that_point,
    test_a_temporary_that_cannot_be_sent_is_unbound_with_a_note,
    test_break_leaves_the_variables_as_python_does,
    test_only_the_last_value_of_a_temporary_is_sent,
)
from tests.kernel.test_debugger import test_pdb_on_opens_it_at_once
from tests.support import serial

pytestmark = pytest.mark.engines("dask")

CROSSING = [
    "a temporary that only some iterations set",
    "a kept array that changes afterwards",
    "items change themselves",
    "items that share a constant",
    "a frame's own slots",
    "an exception is raised at its own place",
    "functions made in the body",
    "a generator that reuses its buffer",
    "views stay views",
    "comprehensions",
]


@pytest.mark.parametrize("name", CROSSING)
def test_the_serial_answer_with_the_work_in_workers(kernel, name):
    assert not compare(kernel, PARALLEL[name])


def test_a_worker_gets_the_slot_that_an_earlier_item_has_written(kernel):
    assert not compare(kernel, IN_TURNS["a slot that an earlier item writes"], "--timeout 60")


def test_a_kept_loop_runs_once(kernel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        kernel.reset(tmp_path).run(NOTING.replace('"ran.txt"', repr(str(tmp_path / "ran.txt"))))
        kernel.parallel(LOOPS["items that change"], "--keep k")
        kernel.run("assert same and rows[5] == {'n': 5, 'seen': ['here'], 'square': 25}")
    assert ran() == list(range(6))


@pytest.mark.parametrize("name", ["a list", "groups", "a table of answers", "a setting"])
def test_a_hidden_change_comes_out_as_in_python(kernel, name):
    assert serial.compare(kernel, hidden.setup_of(name), hidden.LOOP, "held, out") <= 1  # for the comparison
