"""What a helper does to the state of its own process, or to objects that it also returns, ends as in Python."""

import pytest

from tests.support.serial import compare

SETUP = """
import decimal, functools, glob, logging, random, numpy as np
from pathlib import Path
np.random.seed(2), decimal.setcontext(decimal.Context())
log, runs = logging.getLogger("state"), []
log.setLevel("INFO"), log.handlers.clear(), log.addHandler(logging.FileHandler("main.log"))
@functools.cache
def data(n): return np.random.rand(n)
class Source:
    @functools.cached_property
    def data(self): return np.random.rand(3)
source = Source()
def step(n):
    """
LOOP = "out = [step(n) for n in range(8)]"
CASES = {
    "a cached draw": ("return work(n), data(3).sum()", "out, np.random.rand()"),
    "a cached property that draws": ("return work(n), source.data.sum()", "out, np.random.rand()"),
    "handlers that are replaced": (
        "log.handlers.clear(), log.addHandler(logging.FileHandler(f'{n}.log')), log.info(work(n))",
        "len(log.handlers)",
    ),
    "a handler that stays": ("log.addHandler(logging.FileHandler(f'{n}.log')), log.info(work(n))", "len(log.handlers)"),
    "a log that is read": ("log.info(work(n)); return Path('main.log').read_text()", "out"),
    "decimal's precision": ("decimal.getcontext().prec = 5 + work(n)", "decimal.Decimal(1) / 3"),
}


@pytest.fixture(autouse=True)
def usual_state_afterwards(notebook):
    yield
    notebook.run("np.random.seed(None), decimal.setcontext(decimal.DefaultContext.copy()), log.handlers.clear()")


@pytest.mark.parametrize("name", CASES)
def test_a_helper_uses_state_that_each_process_has_for_itself(notebook, name):
    compare(notebook, SETUP + CASES[name][0], LOOP, CASES[name][1])


@pytest.mark.parametrize(("store", "stored"), [("runs.append(made)", "runs[-1]"), ("global now; now = made", "now")])
def test_what_a_helper_stores_and_returns_is_one_object(notebook, store, stored):
    setup = f"{SETUP}made = [work(n)]\n    {store}\n    return made"
    assert compare(notebook, setup, "for n in range(8): last = step(n)", f"last, last is {stored}") == 0


def test_a_class_that_the_body_defines_is_the_class_of_its_instances(notebook):
    cell = "for n in range(8):\n    class Net: pass\n    net = Net(); runs.append((Net(), work(n)))"
    assert compare(notebook, f"{SETUP}pass", cell, "type(net) is Net is type(runs[-1][0])") == 0


def test_the_files_of_later_items_are_newer(notebook):
    setup = f"{SETUP}Path(f'{{n}}.pt').write_text(str(work(n)))"
    assert compare(notebook, setup, LOOP, "sorted(glob.glob('*.pt'), key=lambda p: os.stat(p).st_mtime_ns)") == 0


def test_vectorize_counts_the_calls_of_arguments_that_broadcast(notebook):
    cell = "out = np.vectorize(lambda a, b: work(a + b + 1, 0.05))(np.arange(6)[:, None], np.arange(6))"
    assert compare(notebook, f"{SETUP}pass", cell, "out.tolist()") < 36
