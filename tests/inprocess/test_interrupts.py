"""An interrupt at each step of a job, from the call to the last result. The signal is real; only its moment is ours.

Python looks for signals when a function is entered and when a call into C returns, so those are the steps. Inside our
package, each function is interrupted at one seeded step, and so is each step at which nothing holds the signal back.
"""

import os
import random
import signal
import sys
from collections import defaultdict

import pytest

import parallel_magics as pm
from parallel_magics.backends.processes import run
from parallel_magics.loops.runtime import loop
from parallel_magics.pool import interrupts
from parallel_magics.transfer.shared import SharedData

OURS = os.path.dirname(pm.__file__)
# These only compute, inside some step of the others.
PURE = tuple(
    os.path.join(OURS, *part.split("/")) for part in ("loops/analysis", "loops/planning", "transfer", "system")
)
ENTRIES = {"_call", "parallel"}  # until one of these has been entered, the call has not begun
SEED = int(os.environ.get("INTERRUPT_SEED", 2026))


class Steps:
    """Counts the steps, and raises SIGINT at one of them."""

    def __init__(self, target=None):
        self.target, self.seen, self.counts = target, [], defaultdict(int)
        self.begun = self.fired = False

    def __call__(self, frame, event, _):
        file = frame.f_code.co_filename
        if event not in ("call", "c_return") or not file.startswith(OURS) or file.startswith(PURE):
            return
        if not self.begun:
            self.begun = frame.f_code.co_name in ENTRIES
            return
        place = frame.f_code, frame.f_lasti
        self.counts[place] += 1
        step = *place, self.counts[place]
        self.seen.append((step, signal.getsignal(signal.SIGINT) is signal.default_int_handler))
        if step == self.target:
            self.fired = True
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    def during(self, work):
        sys.setprofile(self)
        try:
            return work()
        finally:
            sys.setprofile(None)

    def chosen(self):
        by_function = defaultdict(list)
        for step, exposed in self.seen:
            by_function[step[:2] if exposed else step[0]].append(step)
        return list(map(random.Random(SEED).choice, by_function.values()))


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """On a busy machine these would run out by the clock, and the steps would no longer be ours to choose."""
    monkeypatch.setattr(interrupts, "PATIENCE", 60)
    monkeypatch.setattr(run, "_HURRIED_SECONDS", 60)
    monkeypatch.setattr(
        SharedData, "add_patches", lambda *_, **__: None
    )  # it has no step, and is slow under a profiler


def interrupt_at_each_step(start, carry_on, stride=1):
    """`start(steps)` runs the job under `steps`. `carry_on(job)` resumes it, and checks what it gives."""
    start(Steps())
    start(dry := Steps())
    fired, targets = 0, dry.chosen()[SEED % stride :: stride]
    for target in targets:
        pm.map(abs, [-1], serial=True)
        earlier, steps = pm.last_job(), Steps(target)
        try:
            start(steps)
        except KeyboardInterrupt:
            fired += 1
            job, where = pm.last_job(), f"{target[0].co_qualname}, at {target[1:]}"
            assert job is not earlier and "running" not in repr(job), where
            try:
                carry_on(job)
            except BaseException as error:
                error.add_note(f"It was interrupted in {where}.")
                raise
        else:
            assert not steps.fired
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert fired > 0.7 * len(targets) > 40


def rows():
    """A generator, whose items cannot be had twice."""
    return ([n] for n in range(9))


SQUARES = [n * n for n in range(9)]


@pytest.mark.parametrize("options", [{"workers": 2, "chunk": 2}, {"serial": True}], ids=["pool", "kernel"])
def test_a_map(notebook, options):
    notebook.run("def square(row): return row[0] ** 2")

    def start(steps):
        items = rows()
        assert steps.during(lambda: pm.map(notebook.variables["square"], items, **options)) == SQUARES

    def carry_on(job):
        assert job.resume() == SQUARES

    interrupt_at_each_step(start, carry_on)


@pytest.mark.parametrize("options", [{"workers": 2, "chunk": 3}, {"serial": True}], ids=["pool", "kernel"])
def test_a_stream(notebook, options):
    notebook.run("def square(row): return row[0] ** 2")
    got = []

    def start(steps):
        items = rows()
        got.clear()
        steps.during(lambda: got.extend(pm.imap(notebook.variables["square"], items, **options)))
        assert got == SQUARES

    def carry_on(job):
        assert got + list(job.resume()) == SQUARES

    interrupt_at_each_step(start, carry_on)


def test_a_loop(notebook, monkeypatch):
    def unprofiled(*arguments, make_plan=loop.make_plan):
        steps = sys.getprofile()
        sys.setprofile(None)
        plan = make_plan(*arguments)
        sys.setprofile(steps)
        return plan

    monkeypatch.setattr(loop, "make_plan", unprofiled)  # it has no step, and takes most of the time
    cell = (
        "out, total = [], 0\nfor row in items:\n    y = [row[0] ** 2]\n    out.append(y[0])\n    total += 1\nends += 1"
    )
    variables, magic = notebook.variables, notebook.variables["get_ipython"]().find_cell_magic("parallel")

    def check():
        assert [variables[name] for name in ("out", "total", "row", "y", "ends")] == [SQUARES, 9, [8], [64], 1]

    def start(steps):
        variables.update(items=rows(), ends=0, out=None, y=None)
        steps.during(lambda: magic("-n 2 --chunk 2", cell))
        check()

    def carry_on(job):
        job.resume()
        check()

    interrupt_at_each_step(start, carry_on, stride=2)  # an odd and an even INTERRUPT_SEED take the two halves
