"""What a call does to shared data comes out as in Python, and the work stays shared where it can."""

import textwrap

import pytest

from tests.support.serial import compare

IMPORTS = "import types, numpy as np\nfrom collections import Counter, OrderedDict, defaultdict, deque\n"
LOOP = "out = []\nfor n in range(24):\n    out.append(step(n))"

# Each has its data, and the body of the function that changes it.
ADDITIONS = {
    "a list": ("held = [9]", "held.append(work(n)); held.extend([n, -n])"),
    "a deque with a limit": ("held = deque(maxlen=5)", "held.append(work(n)); held.appendleft(n)"),
    "a set": ("held = set()", "held.add(work(n))"),
    "a count": ("held = 0", "global held; work(n); held += 1"),
    "a sum whose order matters": ("held = 0.0", "global held; held += [1e16, 1.0, -1e16, work(n) / 9][n % 4]"),
    "a text": ("held = ''", "global held; held += str(work(n))"),
    "a tally": ("held = Counter()", "held[work(n)] += 1"),
    "groups": ("held = defaultdict(list)", "held[work(n)].append(n)"),
    "groups by setdefault": ("held = {}", "held.setdefault(work(n), []).append(n)"),
    "entries": ("held = {}", "held[n % 5] = work(n)"),
    "entries from pairs": ("held = {}", "held.update([(n % 5, [work(n)])])"),
    "entries from a mapping": ("held = {}", "held.update(types.MappingProxyType({'ab': work(n)}))"),
    "several sets at once": ("held = set()", "held.update([work(n)], [-n])"),
    "a list in a dict": ("held = {'rows': []}", "held['rows'].append(work(n))"),
    "an object's list and count": (
        "class Log:\n    def __init__(self): self.rows, self.count = [], 0\n"
        "    def add(self, x): self.rows.append(x); self.count += 1\n"
        "    def __repr__(self): return repr(vars(self))\nheld = Log()",
        "held.add(work(n))",
    ),
}
TABLES = {
    "a table of answers": ("held = {}", "key = n % 20\nif key not in held: held[key] = work(key)\nreturn held[key]"),
    "an attribute with 'cache' in its name": (
        "held = types.SimpleNamespace(_cache={})",
        "if n not in held._cache: held._cache[n] = work(n)\nreturn held._cache[n]",
    ),
}
SCRATCH = {
    "a setting": ("held = types.SimpleNamespace(rate=0)", "held.rate = n; return work(held.rate)"),
    "a fresh list": ("held = types.SimpleNamespace(rows=[])", "held.rows = []; held.rows.append(work(n))"),
    "a global": ("held = 0", "global held; held = work(n); return held + 1"),
    "the environment": (
        "class Held:\n    def __repr__(self): return os.environ.pop('TEST_RUN')\nheld = Held()",
        "os.environ['TEST_RUN'] = str(n); return work(int(os.environ['TEST_RUN']))",
    ),
}
OTHERS = {
    "a list that is read": ("held = []", "held.append(work(n)); return len(held)"),
    "a count that is read": ("held = 0", "global held; held += work(n); return held"),
    "an entry that feeds the next item": ("held = {'level': 1}", "held['level'] = held['level'] * 3 % 11 + work(n)"),
    "a late change": ("held = {'best': 0}", "if n == 17: held['best'] = 5\nreturn work(n) + held['best']"),
    "a tally that a late item reads": ("held = Counter()", "held[work(n)] += 1; return n == 20 and dict(held)"),
    "a list that a late item sorts": ("held = []", "held.append(work(n)); n == 19 and held.sort()"),
    "a read that a try swallows": ("held = []", "held.append(work(n))\ntry: return held[-1]\nexcept: return 'lost'"),
    "an array": ("held = np.zeros(3)", "held[n % 3] += work(n)"),
    "the order of a dict": ("held = OrderedDict(a=1, b=2)", "held.move_to_end('ab'[work(n) % 2])"),
    "a batch that is emptied": ("held = []", "global held; batch = [work(n)]; held += batch; batch.clear()"),
    "a text that joins": ("held = '-'", "global held; before, held = held, str(work(n)); return before.join('ab')"),
    "a slice": ("held = [0, 0]", "held[:1] = [held[1] + work(n)]; held[1:] = [n]"),
    "a private global": ("__count = 0\nheld = 0", "global __count; __count += work(n); return __count"),
    "an environment that is listed": (
        "class Held:\n    def __repr__(self): return str([os.environ.pop(f'TEST_RUN{n}') for n in range(24)])\n"
        "held = Held()",
        "os.environ[f'TEST_RUN{work(n) * 0 + n}'] = ''; return sum('TEST_RUN' in name for name in os.environ)",
    ),
    "a flag": ("held = None", "global held; first = held is None; held = work(n); return first"),
}
SHARED = ADDITIONS | TABLES | SCRATCH


def setup_of(name):
    data, body = (SHARED | OTHERS)[name]
    return f"{IMPORTS}{data}\ndef step(n):\n{textwrap.indent(body, '    ')}"


@pytest.mark.parametrize("name", SHARED | OTHERS)
def test_in_a_loop(notebook, name):
    in_kernel = compare(notebook, setup_of(name), LOOP, "held, out")
    assert in_kernel < 12 or name in OTHERS


@pytest.mark.parametrize("name", SHARED | OTHERS)
def test_in_a_map(notebook, name):
    in_kernel = compare(notebook, setup_of(name), "out = spread(step, range(24))", "held, out", None)
    assert in_kernel < 12 or name in OTHERS


@pytest.mark.parametrize("name", ["a list", "a tally", "a table of answers", "a setting", "a list that is read"])
def test_in_a_loop_that_is_found(notebook, name):
    setup = f"{setup_of(name)}\ndef run(): return [step(n) for n in range(24)]"
    compare(notebook, setup, "out = run()", "held, out")


@pytest.mark.parametrize("name", ["a list", "a count", "groups", "a table of answers", "a setting"])
def test_in_a_loop_that_an_option_ties_to_workers(notebook, name):
    assert compare(notebook, setup_of(name), LOOP, "held, out", "--timeout 60") == 0


@pytest.mark.parametrize("name", [*ADDITIONS, *TABLES, "a list that is read", "a count that is read", "a late change"])
def test_in_threads(notebook, name):
    compare(notebook, setup_of(name), LOOP, "held, out", "--io 6")


def test_threads_that_only_add_still_wait_side_by_side(notebook):
    notebook.run("""
        import threading
        gate, held = threading.Barrier(4, timeout=20), []
        sys.modules["gates"] = __import__("types").SimpleNamespace(wait=gate.wait)
        def step(n):
            held.append(n)
            sys.modules["gates"].wait()
            held.append(-n)
    """)
    notebook.parallel("for n in range(1, 5): step(n)", "--io 4")
    notebook.run("del sys.modules['gates']\nassert held == [1, -1, 2, -2, 3, -3, 4, -4]")


def test_a_cheap_call_that_changes_its_object_is_ordered_and_its_argument_is_shared(notebook):
    setup = """
        class Mean:
            count = value = 0
            def learn(self, x):
                self.count += 1
                self.value += (x - self.value) / self.count
        mean = Mean()
    """
    assert compare(notebook, setup, "for n in range(24): mean.learn(work(n))", "vars(mean)") < 12


def test_the_body_sees_what_a_call_has_added_so_far(notebook):
    cell = "out = []\nfor n in range(24):\n    step(n)\n    out.append(len(held))"
    compare(notebook, setup_of("a list"), cell, "held, out")


@pytest.mark.parametrize(
    "setup",
    [
        "held = 0\ndef step(n):\n    global held\n    held += work(n)\n    return held",
        "held = {0: [], 1: []}\ndef step(n):\n    held[n % 2].append(work(n))\n    return held[n % 2]",
    ],
)
def test_a_temporary_gets_the_real_value_of_what_a_call_has_added_to(notebook, setup):
    compare(notebook, setup, "for n in range(24):\n    last = step(n)", "held, last")


def test_an_added_object_is_the_one_that_the_item_returns(notebook):
    setup = "held = []\ndef step(n):\n    held.append(row := [work(n)])\n    return row"
    assert compare(notebook, setup, LOOP, "held, [a is b for a, b in zip(held, out)]") < 12


@pytest.mark.parametrize(("stop", "raises"), [("if n == 13: break", None), ("fail(n)", "ZeroDivisionError")])
def test_nothing_is_added_past_a_break_or_an_error(notebook, stop, raises):
    setup = f"{setup_of('a list')}\ndef fail(n): return 1 / (n - 13)"
    compare(notebook, setup, f"for n in range(24):\n    step(n)\n    {stop}", "held, n", raises=raises)


def test_a_module_of_the_users_own_keeps_its_list_and_its_count(notebook, tmp_path, monkeypatch):
    text = "seen, calls = [], 0\ndef note(x):\n    global calls\n    calls += 1\n    seen.append(x)\n"
    (tmp_path / "notes_of_mine.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    setup = "import notes_of_mine as notes\nnotes.seen.clear(); notes.calls = 0\ndef step(n): notes.note(work(n))"
    compare(notebook, setup, LOOP, "notes.seen, notes.calls")
    notebook.run("del sys.modules['notes_of_mine']")


def test_a_call_in_the_kernel_that_sets_what_a_later_line_reads_is_ordered_with_it(notebook):
    setup = (
        f"{IMPORTS}held = types.SimpleNamespace(by=0)\ndef tune(total): held.by = total\ndef step(n): return held.by"
    )
    cell = "out = []\nfor n in range(9):\n    if len(out) > 5: tune(sum(out) + 1)\n    out.append(step(n) + work(n))"
    compare(notebook, setup, cell, "held, out")


def test_a_plain_error_in_a_map_that_changes_shared_data_gets_no_warning(notebook):
    notebook.run("seen = []\ndef invert(n): return seen.append(n) or 1 / (n - 3)")
    assert "in the kernel" not in notebook.run("pm.map(invert, range(8))", raises="ZeroDivisionError").stderr
    notebook.run("assert seen == [0, 1, 2, 3]")


@pytest.mark.parametrize(
    "shown",
    ["if n > 1 and not warned: print('once'); warned = True", "print([dice.random() for _ in range(1 + (n == 2))])"],
)
def test_what_a_slow_item_prints_from_stale_data_is_never_shown(notebook, shown):
    setup = f"""
        import random
        warned, dice = False, random.Random(1)
        def step(n):
            global warned
            {shown}
            return work(n, 0.6 if n % 2 else 0.02)
    """
    compare(notebook, setup, "out = [step(n) for n in range(4)]", "out")


METER = "def meter():\n    {}\n    def log(x): {}\n    return log, lambda: {}\nlog, read = meter()"
LOGGER = "class Logger:\n    def __init__(self, h): self.h = h\n    def log(self, x): {}\n"
# In each, `log` is taken for a quick call and runs in the kernel, and `read` sees its change under another name.
READ_UNDER_ANOTHER_NAME = {
    "a list in a dict": "h = {'a': []}; a = h['a']\ndef log(x): h['a'].append(x)\ndef read(): return a[-1]",
    "a list under any key": (
        "h = {'a': []}; a = h['a']\ndef log(x):\n    for k in h: h[k].append(x)\ndef read(): return a[-1]"
    ),
    "an entry": "h = [[0]]; a = h[0]\ndef log(x): h[0][0] += x\ndef read(): return a[0]",
    "a closure's list": METER.format("a = []", "a.append(x)", "a[-1]"),
    "a closure's count": METER.format("a = 0", "nonlocal a; a += x", "a"),
    "a closure's object": METER.format("a = types.SimpleNamespace(n=0)", "a.n += x", "a.n"),
    "an object's list": LOGGER.format("self.h.append(x)") + "a = []; log = Logger(a).log\ndef read(): return a[-1]",
    "an object's count": LOGGER.format("self.h += x") + "a = Logger(0); log = a.log\ndef read(): return a.h",
    "an argument": (
        "import functools\ndef add(to, x): to.append(x)\n"
        "a = []; log = functools.partial(add, a)\ndef read(): return a[-1]"
    ),
    "a library's call": "import bisect; h = [[]]; a = h[0]\ndef log(x): bisect.insort(h[0], x)\nread = lambda: a[-1]",
    "a new attribute": LOGGER.format("self.last = x") + "a = Logger(0); log = a.log\ndef read(): return a.last",
    "a local name": "h = [[]]; a = h[0]\ndef log(x):\n    mine = h[0]; mine.append(x)\ndef read(): return a[-1]",
}


@pytest.mark.parametrize("use", ["out.append(read())", "if read() == 2: break"])
@pytest.mark.parametrize("name", READ_UNDER_ANOTHER_NAME)
def test_a_change_in_the_kernel_is_seen_later_in_its_iteration(notebook, name, use):
    cell = f"out = []\nfor n in range(24):\n    log(work(n))\n    {use}"
    in_kernel = compare(notebook, IMPORTS + READ_UNDER_ANOTHER_NAME[name], cell, "out, n, read()")
    assert in_kernel < 12 or "break" in use


def test_data_that_a_call_in_the_kernel_only_reads_stays_with_the_workers(notebook):
    setup = "config, rows = {'scale': 2}, []\ndef log(x): rows.append(x * config['scale'])"
    cell = "for n in range(12):\n    for k in range(2): log(work(n * config['scale'] + k))"
    assert compare(notebook, setup, cell, "rows") < 12


def test_what_an_object_only_reads_beside_its_change_stays_with_the_workers(notebook):
    setup = (
        LOGGER.format("self.rows.append(x * self.h['scale'])") + "held = Logger(config := {'scale': 2}); held.rows = []"
    )
    cell = "for n in range(24):\n    held.log(work(n * config['scale']))\n    print(config['scale'], len(held.rows))"
    assert compare(notebook, setup, cell, "held.rows") < 12


def test_a_test_for_break_sees_a_change_under_another_name(notebook):
    setup = IMPORTS + READ_UNDER_ANOTHER_NAME["a list in a dict"]
    compare(notebook, setup, "for n in range(24):\n    log(work(n))\n    if not a: break", "n, a")


def test_an_error_from_a_stale_copy_is_not_passed_off_as_the_loops_own(notebook):
    notebook.run("h = [[]]; a = h[0]\ndef log(x): getattr(h[0], 'append')(x)\ndef read(): return a[-1]")
    cell = "out = []\nfor n in range(24):\n    for k in range(2): log(n); out.append(read() + k)"
    assert "--ordered a" in notebook.parallel(cell, raises="UnsafeLoop").message


HANDLER = "import logging; logger = logging.Logger.manager.getLogger(os.getcwd()); logger.propagate = False\n"
# Each has a setup, a statement whose change no call shows, and an expression that sees that change.
CHANGED_WITHOUT_A_CALL = {
    "a setter": (
        "a = {'rate': 1}\nclass Schedule:\n    rate = property(lambda s: a['rate'])\n"
        "    @rate.setter\n    def rate(s, value): a['rate'] = value\nheld = Schedule()",
        "if n % 8 == 7: held.rate *= 2",
        "a['rate']",
    ),
    "a store of an item": (
        "a = []\nclass Noting(dict):\n    def __setitem__(s, key, value): a.append(value)\nheld = Noting()",
        "held['last'] = value",
        "len(a)",
    ),
    "a view of a dict": ("held = {}; a = held.values()", "held[n] = value", "sum(a)"),
    "a view that a helper changes": (
        "held = Counter(); a = held.items()\ndef step(n): held[n] += 1",
        "step(value)",
        "[*a]",
    ),
    "an object that agents share": (
        "class Agent:\n    def pay(s, v): s.paid = v; s.bank.total += v\n"
        "a = types.SimpleNamespace(total=0); agents = [Agent()]; agents[0].bank = a",
        "for agent in agents: agent.pay(value)",
        "abs(a.total)",
    ),
    "a proxy": ("held = {}; a = types.MappingProxyType(held)", "held[n] = value", "len(a)"),
    "a list of hooks": (
        "a = []; add = a.append; hooks = [lambda v: v > 2 and add(v)]\ndef last(): return a[-1:]",
        "for hook in hooks: hook(value)",
        "last()",
    ),
    "a name that the code hides": (
        "h = [[]]; a = h[0]\ndef log(x): getattr(h[0], 'append')(x)\ndef last(): return a[-1:]",
        "log(value)",
        "last()",
    ),
    "a log handler": (
        HANDLER + "class Count(logging.Handler):\n    n = 0\n    def emit(s, _): s.n += 1\n"
        "logger.addHandler(a := Count())",
        "if value > 1: logger.error('high')",
        "a.n",
    ),
    "a log's stream": (
        HANDLER + "logger.addHandler(logging.StreamHandler(a := io.StringIO()))",
        "logger.error(value)",
        "a.getvalue()",
    ),
    "a log's file": (
        HANDLER + "logger.addHandler(logging.FileHandler('log'))",
        "logger.error(value)",
        "open('log').read()",
    ),
    "an open file": ("held = open('rows', 'w')", "print(value, file=held, flush=True)", "open('rows').read()"),
    "an object's open file": (
        "class Rows:\n    def log(s, v): s.file.write(str(v)); s.file.flush()\n"
        "held = Rows(); held.file = open('rows', 'w')",
        "held.log(value)",
        "open('rows').read()",
    ),
}


@pytest.mark.parametrize("form", ["before", "after", "found"])
@pytest.mark.parametrize("name", CHANGED_WITHOUT_A_CALL)
def test_a_change_that_no_call_shows_is_seen(notebook, name, form):
    setup, change, seen = CHANGED_WITHOUT_A_CALL[name]
    lines = [change, f"out.append({seen})"][:: -1 if form == "before" else 1]
    cell = "\n    ".join(["for n in range(24):", "value = work(n)", *lines])
    if form == "found":
        setup, cell = f"{setup}\ndef run():\n{textwrap.indent(cell, '    ')}", "run()"
    compare(notebook, f"{IMPORTS}out = []\n{setup}", cell, f"out, {seen}")
