"""Python's own rules of scope, identity and iteration hold in a loop that is shared."""

import pytest

from tests.support.serial import compare

SETUP = """
    import itertools, logging, numpy as np
    def slow(x): time.sleep(0.03 * (x % 2 == 0)); return x + 1
    class Cell:
        def __init__(self): self.level = 0
        def fill(self, level): self.level = slow(level)
    @np.errstate(divide="ignore")
    def inverse(x): return float(np.float64(1) / x)
    def start():
        global out, seen, rows, cells
        out, seen, rows, cells = [], set(), [[0] for _ in range(6)], [Cell() for _ in range(6)]
"""
LOOPS = {
    "the id of an item": "for c in cells: seen.add((slow(1), id(c)))\nout = [(2, id(c)) in seen for c in cells]",
    "the hash of a word": "for word in 'abc': out.append((slow(1), hash(word)))",
    "a skipped walrus": "for i in range(6):\n a = slow(i)\n out += [(a := 9) for _ in [0] * (not out)]\nout = a",
    "a method in the iterable": (
        "for x in itertools.filterfalse(seen.__contains__, [1, 1, 2, 2]):\n out.append(slow(x))\n seen.add(x)"
    ),
    "a method under another name": "for i in range(6):\n push = out.append\n push(slow(i))",
    "an item that the next one reads": "for i, row in enumerate(rows): row[0] = slow(rows[i - 1][0])\nout = rows",
    "the same by a method": "for i, c in enumerate(cells): c.fill(cells[i - 1].level)\nout = [c.level for c in cells]",
    "a library's marker in a decorator": "out = [inverse(x) for x in range(3)]",
}


@pytest.mark.parametrize("options", ["", "--io 4"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_what_python_does(notebook, name, options):
    notebook.run(SETUP)
    expected = notebook.run(f"start()\n{LOOPS[name]}\nout").value
    assert notebook.parallel(f"start()\n{LOOPS[name]}\nout", options).value == expected


def test_a_found_loop_names_its_function_in_logs_and_tracebacks(notebook):
    notebook.run(f"""{SETUP}
    records = []
    log = logging.getLogger("found")
    log.handlers[:], log.propagate = [logging.Handler()], False
    log.handlers[0].emit = records.append
    @pm.parallel(workers=2)
    def survey():
        for i in range(6):
            log.warning(slow(i))
            records.append(1 // (5 - i)) if i > 4 else None
    """)
    traceback = notebook.run("survey()", raises="ZeroDivisionError").traceback
    assert {each.funcName for each in notebook.variables["records"]} == {"survey"}
    assert traceback.count("in survey") >= 1 and traceback.count("in <module>") == 0


WORDS = "words = [f'word{n}' for n in range(30)]\nvocabulary, frozen = set(words), frozenset(words)\n"


@pytest.mark.parametrize(
    "use", ["list(vocabulary)", "[*frozen]", "next(iter(vocabulary))", "repr(vocabulary)", "hash(words[n]) % 64"]
)
def test_a_helper_sees_the_kernels_hashes_and_order_of_a_set(notebook, use):
    compare(notebook, f"{WORDS}def step(n): return work(n), {use}", "out = [step(n) for n in range(8)]", "out")


def test_a_shared_set_is_still_a_set_and_comes_back_as_the_original(notebook):
    setup = (
        f"{WORDS}def step(n): return work(n), vocabulary, isinstance(vocabulary, set), len(vocabulary & {{'word1'}})"
    )
    shown = "[(each[1] is vocabulary, *each[2:]) for each in out]"
    assert compare(notebook, setup, "out = [step(n) for n in range(24)]", shown) < 12


def test_a_call_that_has_configured_a_library_is_found_by_comparing_with_the_kernel(notebook):
    setup = "import mimetypes\nmimetypes.add_type('image/x-test', '.mine')"
    cell = "out = [(work(n), mimetypes.guess_type(f'{n}.mine')[0]) for n in range(24)]"
    assert compare(notebook, setup, cell, "out") >= 24


def test_a_result_that_holds_a_time_is_no_difference(notebook):
    compare(notebook, "def step(n): return work(n), time.time()", "out = [step(n) for n in range(24)]", "len(out)")
    assert compare(notebook, "", "out = [(work(n), os.urandom(4)) for n in range(24)]", "len(out)") <= 2


@pytest.mark.parametrize("is_found", [False, True])
def test_what_a_loop_defines_has_its_usual_qualified_name(notebook, is_found):
    cell = """
for n in range(24):
    class Row:
        def get(self): return lambda: 0
    def inner(): pass
    names.append((work(n), Row.__qualname__, Row().get().__qualname__, inner.__qualname__, (lambda: 0).__qualname__))
"""
    if is_found:
        compare(notebook, "names = []\ndef run():" + cell.replace("\n", "\n    "), "run()", "names")
    else:
        assert compare(notebook, "names = []", cell, "names") < 12
