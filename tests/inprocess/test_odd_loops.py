"""Loops whose order of effects is easy to get wrong, in a cell and inside a function."""

import textwrap

import pytest

from tests.support.serial import compare

COUNTER = """
class Counting:
    def __iter__(self): self.n = 0; return self
    def __next__(self):
        self.n += 1
        if self.n > 30:
            self.n = 0
            raise StopIteration
        return self.n
class Bare:
    def __init__(self): self.rest = iter(range(30))
    def __next__(self): return next(self.rest)
class Source:
    def __iter__(self): return Bare()
"""
MANAGERS = """
import contextlib
settings = {'rate': 0}
@contextlib.contextmanager
def ignoring():
    try: yield
    except KeyError: pass
"""
SIMULATION = """
import numpy as np
def states(n):
    state = np.zeros(1)
    for _ in range(3):
        state += work(n)
        yield state
"""
# Each has its setup, and statements that fill `out`.
LOOPS = {
    **{
        f"an iterator of one's own: {source}": (COUNTER, f"for n in {source}:\n    out.append((n, work(1)))")
        for source in ("Counting()", "enumerate(Counting())", "Source()")
    },
    "a key that is assigned": (
        "",
        "d = {(i, 0): 1 for i in range(24)}\nfor (a, b), v in d.items():\n    a = min(a + 1, 23)\n"
        "    d[a, b] = work(2) + v\nout += d.values()",
    ),
    "a label used as a position": (
        "import pandas as pd",
        "df = pd.DataFrame({'v': [1.0] * 24}, index=[*range(1, 24), 0])\nfor i, row in df.iterrows():\n"
        "    df.iloc[i, 0] = work(2) + row.iloc[0]\nout += df.v.tolist()",
    ),
    "quick items of such an iterator": (COUNTER, "out += [n for n in Counting()], sum(n for n in Source())"),
    "a traceback in a handler": (
        "import traceback",
        "for n in range(24):\n    try: out.append(work(n) / (n - 18))\n"
        "    except Exception: out.append((len(out), len(out) and traceback.format_exc().splitlines()[-1]))",
    ),
    "a bare raise in a handler": (
        "",
        "fails = 0\ntry:\n    for n in range(24):\n        try: out.append(1 / work(n))\n"
        "        except ZeroDivisionError:\n            fails += 1\n            if fails > 3: raise\n"
        "except ZeroDivisionError: out.append('raised')",
    ),
    "the precision of decimals": (
        "from decimal import Decimal, localcontext",
        "total = 0\nfor n in range(24):\n    with localcontext() as context:\n        context.prec = 50\n"
        "        total += Decimal(work(n)) / 7\nout.append(total)",
    ),
    "a setting that a manager overrides": (
        f"{MANAGERS}from unittest import mock",
        "for n in range(24):\n    with mock.patch.dict(settings, rate=n): out.append((settings['rate'], work(n)))",
    ),
    "an error that a manager swallows": (
        MANAGERS,
        "counts = {0: 0}\nfor n in range(24):\n    with ignoring(): counts[work(n)] += 1\nout.append(counts)",
    ),
    "an inner generator that reuses its array": (
        SIMULATION,
        "sums = np.zeros((3, 1))\nfor n in range(12):\n    for t, state in enumerate(states(n)): sums[t] += state\n"
        "out.append(sums.tolist())",
    ),
    "a slice that is a view": (
        "import numpy as np",
        "signal = np.arange(48.0)\nfor n in range(0, 48, 2):\n    part = signal[n : n + 2]\n"
        "    signal[n : n + 2] = part * work(3)\n    out.append(float(part.sum()))",
    ),
    "a length that a call changes": (
        "cache = dict.fromkeys(range(24))\ndef visit(n): cache[n + 100] = work(n)",
        "for n in list(cache):\n    visit(n)\n    out.append(len(cache))",
    ),
    "a row that the kernel changes": (
        "",
        "for n in range(24):\n    row = {'a': work(n)}\n    out += [row]\n    out[-1]['n'] = len(out)\n"
        "    row['b'] = work(n)",
    ),
    "a list in a row that the kernel changes": (
        "",
        "for n in range(24):\n    some = [work(n)]\n    out.append(dict(some=some))\n"
        "    out[-1]['some'].append(len(out))\n    some.append(work(n))",
    ),
    "a query in a variable": (
        "import pandas as pd\ntext = 'a > @least'",
        "frame, least = pd.DataFrame({'a': range(7), 'b': 0}), 0\nfor n in range(24):\n    least = work(n)\n"
        "    frame.loc[frame.query(text).index, 'b'] = n\nout.append(frame.b.tolist())",
    ),
    "a lambda that outlasts its iteration": (
        "from collections import defaultdict",
        "default, tables = 2, []\nfor n in range(24):\n    table = defaultdict(lambda: default)\n"
        "    table[n] = work(n)\n    tables.append(table)\nout += tables[-1]['other'], table['more']",
    ),
    "a temporary that holds a lambda": (
        "from collections import defaultdict",
        "default = 2\nfor n in range(24):\n    table = defaultdict(lambda: default)\n    out.append(table[work(n)])\n"
        "out.append(table['more'])",
    ),
    "a file that is dropped after the loop": (
        "",
        "file = open('head', 'w')\nfile.write('head')\nfor n in range(24):\n    out.append(work(n))\n"
        "file = None\nout.append(open('head').read())",
    ),
    "a reader of one's own with a well-known name": (
        "state = {'sum': 0}\ndef mean(values):\n    for each in values: state['sum'] += each\n    return state['sum']",
        "out.append(mean(work(n) - state['sum'] / 2 for n in range(24)))",
    ),
    "a parameter with the name of a local and a global": (
        "rate = 5",
        "rate = 2\nfor n in range(24):\n    out.append((lambda rate=1, **_: rate)(rate=work(n) * rate))",
    ),
    "vectorize of an object whose size is no number": (
        "import numpy as np\nclass Sized(tuple): size = (1, 2)",
        "out += np.vectorize(lambda v: v + 1)(Sized([1, 2])).tolist()",
    ),
}


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_the_answer_is_the_serial_one(notebook, name, in_function):
    setup, code = LOOPS[name]
    setup, code = f"{setup}\npm.map(abs, [1, 2], workers=2)", f"out = []\n{code}"
    if in_function:
        setup, code = f"{setup}\ndef run():\n{textwrap.indent(code, '    ')}\n    return out", "out = run()"
    compare(notebook, setup, code, "out")


def test_a_map_reads_an_iterator_of_ones_own_once(notebook):
    compare(notebook, COUNTER, "out = [spread(work, each) for each in (Counting(), Source())]", "out", options=None)


def test_a_loop_sees_what_a_sibling_function_assigns(notebook):
    setup = """
        def make():
            count = 0
            def bump():
                nonlocal count
                count += 1
            def run():
                out = []
                for n in range(24):
                    value = work(n)
                    bump()
                    out.append((value, count))
                return out
            return run
        run = make()
    """
    compare(notebook, setup, "out = run()", "out")


def test_an_input_that_exits_does_not_look_finished(notebook):
    notebook.run("def some():\n    yield 1\n    sys.exit('bad')")
    assert (
        "bad" in notebook.run("with pm.Pool(2) as pool: list(pool.imap(abs, some()))", raises="ParallelError").message
    )


@pytest.mark.parametrize("options", ["", "--io 2"])
def test_an_error_leaves_a_carried_variable_as_python_does_until_the_resume(notebook, options):
    setup = "last, out = 100, []\ndef picky(n): return work(n) // (n != 3 or os.path.exists('mended'))"
    cell = "for n in range(6):\n    out.append(last)\n    last = -n\n    last = picky(n)"
    compare(notebook, setup, cell, "last, out", options, raises="ZeroDivisionError")
    notebook.run(setup)
    notebook.parallel(cell, options, raises="ZeroDivisionError")
    notebook.run("open('mended', 'w').close()\npm.last_job().resume()\nassert out == [100, 0, 1, 4, 2, 2], out")
