"""Unusual but valid code, which gives in parallel what it gives in plain Python."""

import sys

import pytest

from tests.support.serial import compare

# Each has its setup, and a cell that assigns `out`.
CASES = {
    "os.open with a mode": (
        "def make(n): os.close(os.open(f'{work(n)}-{n}', os.O_WRONLY | os.O_CREAT, mode=0o600))",
        "out = [make(n) for n in range(6)]",
    ),
    "a folder whose name ends in -packages": (
        "os.mkdir('npm-packages')\ndef log(n):\n    work(n)\n"
        "    with open('npm-packages/log', 'a') as f: f.write(str(n))",
        "out = [log(n) for n in range(8)]",
    ),
    "a cache that has an equal key of another type": (
        "import functools\n@functools.cache\ndef double(x): return 2 * x\ndouble(1.0)",
        "out = [(work(n), double(1)) for n in range(6)]",
    ),
    "an error with one slot": (
        "class Coded(Exception): __slots__ = 'code'\n"
        "def make(n):\n    (error := Coded()).code = work(n)\n    return error",
        "out = [make(n) for n in range(6)]\nout = [each.code for each in out]",
    ),
    "a lazy function that is called concat": (
        "def concat(some): return (x for each in some for x in each)\n"
        "def parts():\n    for n in range(9): print(n); yield [n]",
        "out = next(concat(parts()))",
    ),
    **{
        f"closures of {made}": (
            f"class Kept:\n    def __init__(self, call): self.call = call\n    def __call__(self): return self.call()\n"
            f"def make(): return {made}",
            f"out = [[each() for each in some] for some in (make(), {made})]",
        )
        for made in (
            "[lambda: n for n in range(5)]",
            "[(work(n), lambda: n)[1] for n in range(30)]",
            "[Kept(lambda: n) for n in range(30) if work(n) < 9]",
            "list(Kept(lambda: n) for n in range(30) if work(n) < 9)",
            "[(n + k for k in [work(n)]).__next__ for n in range(30)]",
        )
    },
    "closures in objects, at the top of a cell": (
        "import functools",
        "out = [functools.partial(lambda _: n, work(n)) for n in range(9)]\nout = [each() for each in out[:]]",
    ),
    "a set that meets a list": (
        "out = []\ndef values():\n    for n in range(20): out.append(work(n)); yield [n] if n == 12 else n",
        "try: set(values())\nexcept TypeError: pass",
    ),
    "a generator that raises StopIteration": (
        "def values():\n    for n in range(5): yield next(iter(range(3 - n)))",
        "try: list(values())\nexcept RuntimeError as error: out = str(error)",
    ),
    "rows that are changed while their table is read": (
        "import numpy as np\ntable = np.ones(8, [('a', 'i8')])\ndef step(row): row['a'] += work(3) + table['a'].sum()",
        "for row in table:\n    step(row)\nout = table.tolist()",
    ),
    "a row that comes back as a view": (
        "import numpy as np\ntable = np.zeros(8, [('a', 'i8')])",
        "for n in range(8):\n    row = table[n]\n    work(n)\nrow['a'] = 3\nout = table.tolist()",
    ),
    "a strict dialect": (
        "import csv\ncsv.register_dialect('strict', strict=True)",
        "out = [(work(n), csv.get_dialect('strict').strict) for n in range(8)]\ncsv.unregister_dialect('strict')",
    ),
    "a generator whose state is restored": (
        "import numpy as np\n(rng := np.random.default_rng()).bit_generator.state = np.random.PCG64(1).state\n"
        "def draw(n): return work(n) + rng.random()",
        "out = [draw(n) for n in range(8)]",
    ),
    "NumPy's global state restored": (
        "import numpy as np\nnp.random.set_bit_generator(np.random.MT19937())\n"
        "np.random.set_state(np.random.RandomState(0).get_state())\ndef draw(n): return work(n) + np.random.rand()",
        "out = [draw(n) for n in range(8)]",
    ),
    "eval as a key": ("def order(z): return sorted(['z', '-z'], key=eval)", "out = order(3)"),
    "a function whose code is saved": (
        "import marshal\ndef squares(n): return [k * k for k in range(n)]",
        "squares(3)\nout = marshal.loads(marshal.dumps(squares.__code__)).co_names",
    ),
    "a dict from one pair that is reused": (
        "def pairs():\n    pair = [0, 0]\n    for n in range(9):\n        pair[:] = n, work(n)\n        yield pair",
        "out = dict(pairs())",
    ),
}


JOB = """class Job:
    def __init__(self): self.model, self.runs, self.tries = None, 0, 0
    def __getstate__(self): return vars(self) | {"model": None, "runs": 0}
    def fit(self, value): self.model = value
"""
# Each has its setup, which makes `items`, a change to the item `x`, and what to show of it.
CHANGES = {
    "a row with fields": ("items = np.zeros(8, [('a', 'f8'), ('b', 'i4', 2)])", "x['a'] = work(3)", "x.tolist()"),
    "a record": ("items = np.zeros(8, [('a', 'f8')]).view(np.recarray)", "x.a = work(3)", "x.a"),
    "a flag": ("items = [np.zeros(2) for _ in range(8)]", "x.setflags(write=not work(3))", "x.flags.writeable"),
    "a first text": ("items = list(ET.fromstring('<r>' + '<a/>' * 8 + '</r>'))", "x.text = str(work(3))", "x.text"),
    "a first attribute": (
        "items = list(minidom.parseString('<r>' + '<a/>' * 8 + '</r>').firstChild.childNodes)",
        "x.setAttribute('k', str(work(3)))",
        "x.toxml()",
    ),
    "what a pickle leaves out": (f"{JOB}items = [Job() for _ in range(8)]", "x.fit(work(3))", "vars(x)"),
    "an attribute that is deleted": (
        f"{JOB}items = [Job() for _ in range(8)]",
        "work(3); vars(x).pop('tries', 0)",
        "vars(x)",
    ),
    "what a pickle makes again": (
        f"{JOB}    def __setstate__(self, state): vars(self).update(state, model=state['tries'])\n"
        "    def retry(self, n): self.tries = self.model = n\nitems = [Job() for _ in range(8)]",
        "x.retry(work(3))",
        "vars(x)",
    ),
    "beside what a pickle leaves out": (
        f"{JOB}items = [Job() for _ in range(8)]\nfor each in items: each.fit('old')",
        "x.tries = work(3)",
        "vars(x)",
    ),
}


@pytest.mark.parametrize("way", ["in the body", "in a helper", "to a shared object"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_place_is_kept(notebook, name, way):
    setup, change, shown = CHANGES[name]
    imports = "import numpy as np, xml.etree.ElementTree as ET\nfrom xml.dom import minidom"
    cell = {
        "in the body": f"for x in items:\n    {change}",
        "in a helper": "for x in items:\n    change(x)",
        "to a shared object": "for n in range(1, 8):\n    change(one if n == 5 else fresh())",
    }[way]
    helpers = f"def change(x): {change}\none = items[0]\ndef fresh(): return __import__('copy').deepcopy(one)"
    compare(notebook, f"{imports}\n{setup}\n{helpers}", cell, f"[{shown} for x in items]")


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_the_serial_one(notebook, name):
    compare(notebook, *CASES[name], "out")


@pytest.mark.parametrize(
    "generator",
    [
        "def walk():\n    for n in range(12): yield n",
        "def walk():\n    todo = list(range(12))\n    while todo: yield (n := todo[0]); todo.remove(todo[0])",
    ],
)
def test_a_generator_is_not_judged_by_a_name_alone(notebook, generator):
    assert compare(notebook, generator, "out = []\nfor n in walk():\n    out.append(work(n))", "out") < 6


def test_a_hash_sign_inside_an_option_is_no_comment(notebook, tmp_path):
    notebook.parallel("out = [abs(n) for n in range(3)]", "--keep run#2  # but this isn't an option")
    assert (tmp_path / "run#2").is_dir() and not (tmp_path / "run").exists()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters are new in Python 3.12")
def test_a_generic_function_can_be_explained(notebook):
    cell = "def same[T](x: T) -> T: return x\nout = [same(n) for n in range(3)]"
    assert "worker" in notebook.parallel(cell, "--explain").stdout


def test_a_comprehension_whose_lambdas_do_not_last_is_still_shared(notebook):
    setup = "def best(): return [max([1, 2], key=lambda k: k * work(n, 0.02)) for n in range(40)]"
    assert compare(notebook, f"{setup}\npm.map(abs, [1, 2], workers=2)", "out = best()", "out") < 40


READERS = """
import functools, operator
level, seen = 0, []
def adds(total, value):
    global level
    level += 1
    return total + value
def notes(value): return seen.append(value) or value
def noting(): return notes
def values(): return READER
pm.map(abs, [1, 2], workers=2)
"""
VALUES = "(work(n, 0.02) + level + len(seen) for n in range(30))"


def setup_for(reader):
    return READERS.replace("READER", reader.replace("VALUES", VALUES))


@pytest.mark.parametrize(
    "reader",
    [
        "functools.reduce(adds, VALUES)",
        "max(VALUES, key=notes)",
        "max(VALUES, key=noting())",
        "min((print('made', n) or work(n, 0.02) for n in range(30)), key=lambda n: print('judged', n) or n)",
    ],
)
def test_a_reader_whose_function_acts_gets_one_value_at_a_time(notebook, reader):
    assert compare(notebook, setup_for(reader), "out = values()", "out, level, seen") == 30


@pytest.mark.parametrize(
    "reader",
    [
        "functools.reduce(operator.add, VALUES)",
        "functools.reduce(lambda a, b: a + b, VALUES)",
        "max(VALUES, key=lambda n: -abs(n - 3))",
    ],
)
def test_a_reader_whose_function_only_computes_leaves_the_values_to_workers(notebook, reader):
    assert compare(notebook, setup_for(reader), "out = values()", "out") < 30


def test_calls_that_begin_quick_and_become_slow_are_shared(notebook):
    notebook.run("""
        import numpy as np
        def uneven(n): return 0 if n < 300 else sum(range(2000)) and os.getpid()
        pm.map(lambda _: np.pi, [1, 2], workers=2)
    """)
    notebook.parallel("pids = np.vectorize(uneven)(np.arange(60_000))")
    notebook.run("assert not pids[:300].any() and pids[300:].all() and set(pids[300:]) - {os.getpid()}")
