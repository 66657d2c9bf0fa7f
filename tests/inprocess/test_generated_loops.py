"""Loops from a small grammar leave the same variables and output as plain `exec`, on real workers."""

import ast
import contextlib
import functools
import io
import linecache
import os
import re
import shutil
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

import parallel_magics as pm
from parallel_magics.loops.candidates.cell import SearchingCell
from parallel_magics.loops.planning.sites import find_sites
from parallel_magics.loops.runtime.playback import Playback
from parallel_magics.options import LoopOptions, Options
from parallel_magics.transfer.shared import SharedData

SETUP = """
import collections, contextlib, io, random, types
import numpy as np
from pathlib import Path
Path(folder, 'last').write_text('')
class Box:
    def __init__(self, n): self.n, self.log = n, []
    def bump(self, by):
        self.n += by
        self.log.append(self.n)
        return self.n
    def __repr__(self): return f"Box({self.n}, {self.log})"
def slow(v): return (v * 7 + 3) % 11
def picky(v):
    if v % 4 == 3: raise ValueError(v)
    return v
def grow(values): values.append(len(values))
def count_kept(): return len(out)
def doubled_item(): return 2 * x
def note(v): noted.append(v); return len(noted)
def roll(): return hidden_dice.randint(0, 9)
def count_call(v):
    global calls
    calls += 1
    return v
def tally(v): tallies[v % 3] += 1; return v
def recall(v):
    if v not in answers: answers[v] = slow(v)
    return answers[v]
def scaled(v): config.by = v % 3; return config.by * v
def reseeded(v): hidden_dice.seed(v); return roll()
def journal(v):
    with open(folder + "/journal", "a") as file: file.write(f"{v};")
    return v
def through_file(v):
    Path(folder, "scratch").write_text(str(v))
    return int(Path(folder, "scratch").read_text())
def make_meter(history):
    def add(v): history["all"].append(v)
    return add, lambda: sum(history["all"])
metered = []
add, measure = make_meter({"all": metered})
calls, tallies, answers, config = 0, collections.Counter(), {}, types.SimpleNamespace(by=0)
def save(name, v): Path(folder, f"{name}.own").write_text(str(v))
noted, hidden_dice, grid = [], random.Random(7), np.arange(14).reshape(7, 2)
total, best, a, b, tmp = 0, -1, 100, 200, [9]
out, rows, table, cells, seen, constants = [], [], {}, [0, 1, 2, 3, 4, 5, 6], set(), [5, 6, 7]
alias, state = out, Box(0)
numbers = [3, 1, 4, 1, 5, 9, 2]
boxes = [Box(n) for n in numbers]
groups = collections.defaultdict(list)
count, previous, settings, order = 0, 0, {"k": 0}, [1, 2, 3]
"""
WHILE = "{0} = x % 3\nwhile ({0} := {0} - 1) >= 0:\n{1}"
FILE = "<generated>"
HEADER = "for i, (x, box) in enumerate(zip(numbers, boxes)):"

ATOMS = ["x", "x", "i", "1", "2", "a", "b", "total", "best", "box.n", "len(tmp)", "len(out)", "len(alias)"]
ATOMS += ["cells[i]", "cells[i - 1]", "table.get(x, 0)", "count_kept()", "doubled_item()", "constants[i % 3]"]
ATOMS += ["state.n", "box.bump(1)", "sum(tmp)", "len(Path(folder, 'last').read_text())"]
ATOMS += ["note(x)", "roll()", "int(grid[i].sum())", "count_call(x)", "calls", "tally(x)", "recall(x)", "scaled(i)"]
ATOMS += ["reseeded(x)", "journal(i)", "through_file(x)", "picky(i)", "picky(len(out) + 1)"]
ATOMS += ["measure()", "len(metered)"]

values = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("slow({})".format, inner),
        st.builds("picky({})".format, inner),
        st.builds("({} + {})".format, inner, inner),
        st.builds("({} if {} % 2 else {})".format, inner, inner, inner),
        st.builds("({} and {})".format, inner, inner),
        st.builds("sum(k + {} for k in range(2))".format, inner),
        st.builds("(b := {})".format, st.sampled_from(ATOMS)).filter(lambda text: "for" not in text),
    ),
    max_leaves=3,
)
tests = st.one_of(
    st.builds("{} % 2".format, values),
    st.builds("{} > {}".format, values, values),
    st.sampled_from(["x in table", "x not in seen", "i == 3"]),
)

TEMPLATES = """
a = {}
b = {}
a += {}
x = {} % 5
total += {}
best = max(best, {})
out.append({})
alias.append({})
out.extend(slow(k) + {} for k in range(2))
table[x] = {}
table[{} % 3] = i
cells[i] = {}
cells[i] = slow(cells[i]) + {}
seen.add({})
add({})
state.n = {}
box.n = {}
box.bump({})
tmp = [{}]
tmp = [{}]; rows.append(tmp); tmp.append(x)
tmp = [{}]; rows.append(tmp); grow(tmp)
tmp = [{}]; out.extend(tmp); grow(tmp)
tmp = [{}]; rows.append(tmp); rows[-1].append(total)
tmp.append({})
rows.append((box, {}))
rows.append(box.log); box.bump({})
part = table.setdefault("all", []); part.append({})
print({})
print(i, {}, end=";")
a, b = b, {}
with open(folder + "/log", "a") as log: log.write(str({}) + ";")
with open(f"{{folder}}/{{x}}.own", "a") as own: print(i, {}, file=own)
Path(folder, "last").write_text(str({}))
with open(folder + "/last", "w") as last: last.write(str({}))
groups[x % 3].append({})
out.append(picky(total + i))
place = f"{{folder}}/{{i % 2}}.own"; Path(place).write_text(str({}))
note({})
save(f"saved{{i}}", {})
view = grid[i]; view += {}
view = grid[max(i - 1, 0)]; grid[i] = view + {}
b = {}; del b; b = i
import math as maths; a = maths.gcd(6, {})
continue
break
""".strip().splitlines()


@pytest.fixture(autouse=True, scope="module")
def no_search_for_patches():
    """No library is patched here, and the search would take most of each example's time."""
    with mock.patch.object(SharedData, "add_patches"):
        yield


@pytest.fixture(autouse=True, scope="module")
def same_examples():
    """Hypothesis also draws constants from our loaded modules, so its examples would depend on the tests before."""
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        providers.CONSTANTS_CACHE.cache.clear()
        yield


def indented(lines):
    return textwrap.indent("\n".join(lines), "    ")


def compound(inner):
    block = st.lists(inner, min_size=1, max_size=3).map(indented)
    return st.one_of(
        st.builds("if {}:\n{}".format, tests, block),
        st.builds("if {}:\n{}\nelse:\n{}".format, tests, block, block),
        st.builds("for j in range({}):\n{}".format, st.sampled_from(["2", "x % 3", "total % 2"]), block),
        block.map(lambda text: WHILE.format(f"left{text.count('while')}", text)),
        st.builds("def local(k):\n    return k + {}\na = local(i)".format, st.sampled_from(ATOMS)),
        st.builds("for j in range(2):\n{}\nelse:\n{}".format, block, block),
        st.builds("try:\n{}\nexcept ValueError as error:\n{}".format, block, block),
        st.builds("try:\n{}\nexcept ValueError:\n    pass\nelse:\n{}".format, block, block),
        st.builds("try:\n{}\nfinally:\n    out.append(i)".format, block),
        st.builds("with contextlib.suppress(ValueError):\n{}".format, block),
        st.builds("match {} % 3:\n  case 0:\n{}\n  case a:\n{}".format, values, block, block),
    )


simple = st.builds(str.format, st.sampled_from(TEMPLATES), values)
bodies = st.lists(st.recursive(simple, compound, max_leaves=5), min_size=1, max_size=4).map(indented)


class Outcome(NamedTuple):
    printed: str
    error: str | None
    variables: dict


def outcome(run, lasting_folder=None):
    """The printed text, the exception, every variable and every file. Identity shows as a list of who is who."""
    namespace, printed, error = {"__name__": "__main__"}, io.StringIO(), None
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(printed),
        warnings.catch_warnings(action="error"),
    ):
        warnings.simplefilter("ignore", pm.SerialLoopWarning)  # it goes by the clock
        warnings.filterwarnings("ignore", ".* (are|is|were|was) not kept", pm.ParallelWarning)
        if lasting_folder:  # its name is then the same value each time
            shutil.rmtree(folder := lasting_folder), os.mkdir(folder)
        namespace["folder"] = folder
        exec(SETUP, namespace)
        try:
            run(namespace)
        except (ValueError, TypeError, IndexError) as raised:
            error = repr(raised)
        files = {path.name: path.read_text() for path in Path(folder).iterdir()}
    shown = {
        name: repr(value).replace(folder, "")
        for name, value in namespace.items()
        if name[0] != "_" and not callable(value) and not isinstance(value, io.IOBase)
    }
    shown |= {name: value.random() for name, value in namespace.items() if name in ("dice", "hidden_dice", "rng")}
    shown["files"] = files
    shown["callables"] = sorted(name for name, value in namespace.items() if name[0] != "_" and callable(value))
    held = [row[0] if isinstance(row, tuple) else row for row in namespace["rows"]]
    known = [*namespace["boxes"], *(box.log for box in namespace["boxes"]), *held]
    shown["identity"] = [[id(other) for other in known].index(id(obj)) for obj in held]
    return Outcome(printed.getvalue(), error, shown)


class Main:
    def __init__(self, namespace):
        self.__dict__ = namespace


def in_parallel(source, namespace, chunk, **more):
    """Run it as the magic does."""
    linecache.cache[FILE] = len(source), None, source.splitlines(keepends=True), FILE
    tree, options = ast.parse(source), LoopOptions(Options(workers=2, chunk=chunk, progress=False, **more))
    with mock.patch.dict(sys.modules, __main__=Main(namespace)):
        SearchingCell(tree, list(find_sites(tree.body)), FILE, namespace, options, {}).start()


def seeded(count, *strategies):
    quick = settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(int(os.environ.get("GENERATED_SEED", 2026)))(quick(given(*strategies)(test)))


def generated(share, *strategies, bodies=bodies):
    """The test also fails if few of its examples have applied a worker's record, as they would with no planner."""

    def decorate(test):
        count, shared = int(share * int(os.environ.get("GENERATED_LOOPS", 120))), []

        @seeded(count, st.tuples(bodies, st.sampled_from([None, 3]), *strategies))
        def example(arguments):
            with mock.patch.object(Playback, "play", autospec=True, side_effect=Playback.play) as play:
                test(*arguments)
            shared.append(play.called)

        def all_examples():
            example()
            assert sum(shared) > len(shared) / 6

        return all_examples

    return decorate


STAGE_SETUP = """
dice, rng, stream = random.Random(5), np.random.default_rng(5), io.StringIO("0123456789" * 30)
"""
EARLY = ["x", "i", "count", "previous", "settings['k']", "order[0]", "dice.randint(0, 9)", "int(rng.integers(9))"]
EARLY += ["int(stream.read(1))", "sum(dice.randint(0, k) for k in range(3))"]
early = st.sampled_from(EARLY)
STAGE_TEMPLATES = """
count += 1
count += {0}
previous = {0}
a = {0}; previous = a + 1
settings["k"] = {0}
dice.shuffle(order)
order.append({0})
out.append(slow({0} + {1}))
out.append(picky({0} + {1}))
out.append(slow(sum(order) + len(settings)) + {0})
out.append([slow(k + dice.randint(0, 9)) for k in range({0} % 3)])
total += slow({0})
print({0}, slow({1}))
if {0} % 3 == 0: continue
if {0} == 7: break
if {0} % 2: count += {1}
for j in range({0} % 3): count += 1; out.append(slow(count + {1}))
""".strip().splitlines()
staged_bodies = st.lists(st.builds(str.format, st.sampled_from(STAGE_TEMPLATES), early, early), min_size=2, max_size=5)


@generated(0.5, bodies=staged_bodies.map(indented))
def test_generated_loop_that_reads_counts_and_draws_equals_plain_exec(body, chunk):
    source = f"{STAGE_SETUP}{HEADER}\n{body}\nelse:\n    out.append('else')"

    expected = outcome(lambda namespace: exec(source, namespace))
    with contextlib.redirect_stderr(io.StringIO()) as told:
        got = outcome(lambda namespace: in_parallel(source, namespace, chunk))
    assert not told.getvalue(), source
    assert got == expected, source


@generated(1)
def test_generated_loop_equals_plain_exec(body, chunk):
    source = f"{HEADER}\n{body}\nelse:\n    out.append('else')"
    try:
        compile(source, "", "exec")
    except SyntaxError:  # `:=` is not allowed in every place
        return
    expected = outcome(lambda namespace: exec(source, namespace))
    got = outcome(lambda namespace: in_parallel(source, namespace, chunk))
    assert got == expected, source


FAILING = [
    "total += 1; cells[7 * (i == {})] += 1",
    "with open(folder + '/last', 'w') as last: last.write(str(picky(3 * (i == {}))))",
    "groups[i].append(picky(3 * (i == {})))",
    "out.append(picky(3 * (i == {}) + 4 * len(out)) + note(roll()))",
]


@generated(0.25, st.sampled_from(FAILING), st.integers(0, 6), bodies)
def test_generated_loop_with_an_ordered_statement_that_raises_equals_plain_exec(body, chunk, failing, item, rest):
    source = f"{HEADER}\n{body}\n    {failing.format(item)}\n{rest}"
    try:
        expected = outcome(functools.partial(exec, source))
    except SyntaxError:
        return
    assert outcome(functools.partial(in_parallel, source, chunk=chunk)) == expected, source


ORDERED = ["total += x", "out.append(a)", "out.append((i, b * 2))", "rows.append(tmp)", "best = max(best, a)"]
ORDERED += ["a += total", "if total % 2: b = 1"]


@generated(0.1, st.sampled_from(ORDERED), st.integers(0, 4), st.booleans(), bodies=bodies | staged_bodies.map(indented))
def test_generated_loop_that_is_kept_equals_plain_exec(body, chunk, ordered, at, in_threads):
    """Some items are kept first, then all are, and then one more ordered statement comes in."""
    lines = body.splitlines()
    gaps = [n for n, line in enumerate([*lines, "    x"]) if re.match(r"    (?!\s|el(se|if)|except|finally)", line)]
    at = gaps[at % len(gaps)]
    longer = "\n".join([*lines[:at], f"    {ordered}", *lines[at:]])
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as folder:
        for text, items, io_ in [(body, 4, None), (body, 7, 3 * in_threads), (body, 7, None), (longer, 7, None)]:
            source = f"{STAGE_SETUP}del numbers[{items}:]\n{HEADER}\n{text}\nelse:\n    out.append('else')"
            try:
                expected = outcome(functools.partial(exec, source), folder)
            except SyntaxError:
                return
            with contextlib.redirect_stderr(io.StringIO()):
                got = outcome(lambda variables: in_parallel(source, variables, chunk, keep=store, io=io_), folder)  # noqa: B023
            if is_cut_short := io_ and expected.error:
                time.sleep(0.1)  # the threads that are in flight go on, and must not write to the next folder
            if expected.error:  # later items are kept, and so the files that they have made stay
                files = got.variables["files"]
                got.variables["files"] = {name: files[name] for name in files if name in expected.variables["files"]}
            assert got.error == expected.error if is_cut_short else got == expected, source


def test_items_that_were_kept_in_threads_run_again_if_a_helper_has_appended():
    source = f"{HEADER}\n    for j in range(x % 3): b = a\n    for j in range(x % 3): add(slow(x))"
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as folder:
        expected = outcome(functools.partial(exec, source), folder)
        for io_ in 3, None, 3:
            assert outcome(functools.partial(in_parallel, source, chunk=None, keep=store, io=io_), folder) == expected


def test_kept_items_that_append_to_one_file_all_run_again_when_it_has_been_deleted():
    """Items 1 and 3 meet at a file, which costs item 1 its record. It then makes the file before 3 is looked up."""
    body = '    with open(f"{folder}/{x}.own", "a") as own: print(i, x, file=own)'
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as folder:
        for items in 4, 7:
            source = f"del numbers[{items}:]\n{HEADER}\n{body}"
            expected = outcome(functools.partial(exec, source), folder)
            assert outcome(functools.partial(in_parallel, source, chunk=None, keep=store), folder) == expected


TRIP = """
import time
def trip(i):
    if i == _armed:
        time.sleep(0.01)  # later iterations finish meanwhile
        raise ZeroDivisionError
"""


def stop_and_resume(source, namespace, chunk, armed, **more):
    """Run a loop that calls `trip`, which stops it at item `armed`, and then resume it."""
    exec(f"{TRIP}\n_armed = {armed}", namespace)
    try:
        in_parallel(source, namespace, chunk, **more)
    except ZeroDivisionError:
        namespace["_armed"] = None
        pm.last_job().resume()


@generated(0.4, st.integers(0, 6))
def test_generated_loop_that_is_resumed_equals_plain_exec(body, chunk, armed):
    source = f"{HEADER}\n    trip(i)\n{body}\nelse:\n    out.append('else')\nout.append('after')"
    try:
        expected = outcome(lambda namespace: exec(f"{TRIP}\n_armed = None\n{source}", namespace))
    except SyntaxError:
        return
    assert outcome(functools.partial(stop_and_resume, source, chunk=chunk, armed=armed)) == expected, source


@generated(0.1, st.integers(1, 6), bodies)
def test_generated_loop_that_raises_in_a_resumed_or_kept_iteration_equals_plain_exec(body, chunk, item, rest):
    source = f"{HEADER}\n    trip(i)\n{body}\n    {FAILING[0].format(item)}\n{rest}"
    unarmed = f"{TRIP}\n_armed = None\n"
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as folder:
        try:
            expected = outcome(functools.partial(exec, unarmed + source), folder)
        except SyntaxError:
            return
        assert outcome(functools.partial(stop_and_resume, source, chunk=chunk, armed=0), folder) == expected, source
        if re.search(r"journal|through_file|save|\.own", source):  # later items are kept, and so their files stay
            return
        for _ in range(2):
            got = outcome(functools.partial(in_parallel, unarmed + source, chunk=chunk, keep=store), folder)
            assert got == expected, source
