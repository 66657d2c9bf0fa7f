"""Loops as people write them, against plain Python in the same notebook."""

import textwrap

import pytest

SETUP = """
import collections, contextlib, csv, heapq, io, itertools, json, math, sqlite3
import numpy as np, pandas as pd, warnings
warnings.simplefilter('ignore', pm.SerialLoopWarning)  # it goes by the clock, so a busy machine may rightly earn it
KERNEL = os.getpid()
def slow(x):
    "Stands for the work. It leaves a trace if it runs in the kernel."
    if os.getpid() == KERNEL: open("ran in the kernel", "w").close()
    return x * 2
class Agent:
    def __init__(self, n): self.n, self.log = n, []
    def step(self):
        self.n = slow(self.n)
        self.log.append(self.n)
    def __repr__(self): return f"Agent({self.n}, {self.log})"
agents = [Agent(n) for n in range(6)]
words = "ant bee cat ape bat ant".split()
frame = pd.DataFrame({"x": range(6), "y": 0.0})
grid = np.arange(12.0).reshape(6, 2)
out = []
"""


# Each cell's last line is what is compared. `slow` must run in the workers.
PARALLEL = {
    "sums keep their order": """
        total, text = 0.0, ""
        for v in [1e16, 1.0, -1e16, 0.1] * 50:
            total += slow(v)
            text = text + str(v)[0]
        total, text, v
    """,
    "grouping": """
        groups, counts, first = collections.defaultdict(list), collections.Counter(), {}
        for w in words:
            groups[w[0]].append(slow(w))
            counts[w] += len(slow(w))
            first.setdefault(w[0], []).append(slow(w))
        groups, counts, first
    """,
    "the best so far": """
        best = None
        for w in words:
            score = slow(ord(w[1]))
            if best is None or score > best[0]:
                best = score, w
                print("new best", w)
        best, score
    """,
    "the previous value": """
        previous = 0
        for n in range(6):
            level = slow(n * n)
            out.append(level - previous)
            previous = level
        out, previous
    """,
    "a name used twice": """
        total = 0
        for n in range(6):
            v = slow(n)
            v = v + total
            total = v
            v = slow(n + 1)
            out.append(v)
        out, total, v
    """,
    "a value from an inner loop": """
        for n in range(4):
            for epoch in range(3):
                loss = n + epoch
            out.append(slow(loss))
        out, epoch, loss
    """,
    "a temporary that only some iterations set": """
        for n in range(40):
            if n % 9 == 2:
                rare = [slow(n)]
            scratch: int = n
            del scratch
        rare, "scratch" in globals()
    """,
    "a kept temporary that changes afterwards": """
        flat = []
        for n in range(4):
            row = [n]
            out.append(row); flat.extend(row)
            row.append(slow(n))
        out, flat, row is out[-1]
    """,
    "a kept array that changes afterwards": """
        total = 0
        for n in range(4):
            values = np.full(30_000, n)
            total = total + values
            out.append(values)
            np.multiply(values, slow(n), values)
        total[0], [v[0] for v in out]
    """,
    "items change themselves": """
        for i, agent in enumerate(agents):
            out.append((agent, agent.n))
            agent.step()
            print(f"{i} of {len(agents)}")
        out, out[2][0] is agents[2], agent is agents[-1]
    """,
    "the kernel sees an item as it was at that point": """
        total = 0
        for agent in agents:
            if total >= 0:
                out.append(agent.n)
            agent.step()
            log = agent.log
        out, agents, log is agents[-1].log
    """,
    "items that share a constant": """
        settings = {"table": list(range(9000))}
        rows = [{"settings": settings, "n": n} for n in range(30)]
        for row in rows:
            row["n"] = slow(row["settings"]["table"][row["n"]])
        [row["n"] for row in rows], rows[5]["settings"] is settings
    """,
    "an array's own slots": """
        for i in range(6):
            grid[i] = slow(grid[i])
        for i, j in itertools.product(range(6), range(2)):
            grid[i, j] = slow(grid[i, j]) + j
        grid
    """,
    "a frame's own slots": """
        for i in frame.index:
            frame.loc[i, "y"] = slow(frame.loc[i, "x"])
            frame.loc[i, "z"] = slow(frame.at[i, "x"] + 1)
        for i, row in frame.iterrows():
            frame.loc[i, "y"] += slow(row["x"])
        for row in frame.itertuples():
            frame.at[row.Index, "z"] = slow(row.y)
        frame
    """,
    "objects in a frame's rows": """
        frame["log"], frame["agent"] = [[] for _ in range(6)], agents
        for i, row in frame.iterrows():
            row["log"].append(slow(row["x"]))
            row["agent"].step()
        for _, group in frame.groupby("x"):
            group["log"].iloc[0].append(slow(1))
        frame, agents
    """,
    "a column that is read, and written behind the loop": """
        for i, x in enumerate(frame["x"]):
            frame.loc[i, "x"] = slow(x)
            frame.loc[5 - i, "y"] = x
        for i in frame.index:
            frame.loc[i, ["a", "b"]] = slow(frame.loc[i, "x"]), i
        frame
    """,
    "a frame that grows under the rows that are read": """
        numbers = pd.DataFrame({"x": range(6)})
        for i in range(6):
            row = numbers.loc[i]
            numbers.loc[i, "v"] = slow(len(repr(row)) / 4)
        grown = pd.DataFrame({"x": range(6), "y": 0})
        for i in range(6):
            grown.loc[i + 6, "y"] = slow(len(repr(grown.loc[i, "x"])))
        numbers, grown
    """,
    "slots that hold one object": """
        cells = [[1]] * 4
        for i in range(4):
            cells[i][0] = slow(cells[i][0])
        cells
    """,
    "a cache": """
        cache = {"A": None}
        for w in words:
            key = w[0].upper()
            if key not in cache:
                print("computing", key)
                cache[key] = slow(w)
            out.append(cache[key])
        cache, out
    """,
    "stores at the loop's own key": """
        table, cells = dict.fromkeys(words, 1), list(range(5))
        for k, v in table.items():
            table[k] = slow(v)
        for i, v in enumerate(cells):
            cells[i] = slow(v)
        for k in list(table):
            del table[k]
            table[slow(k)] = 0
        table, cells
    """,
    "a handler around an append": """
        bad, failures = [], 0
        for text in ["1", "x", "3"]:
            try:
                out.append(slow(int(text)))
            except ValueError as error:
                bad.append(str(error)); failures += 1
                continue
            print(slow(text))
        out, bad, failures, "error" in globals()
    """,
    "a handler around a statement that may fail in the kernel": """
        counts = {}
        for w in [*words, 5]:
            try:
                size = len(slow(w))
                counts[w] += size
            except KeyError:
                counts[w] = size
            except TypeError as error:
                out.append(str(error))
        counts, out
    """,
    "an exception is raised at its own place": """
        counts = {"1": 0}
        for text in ["1", "2", "x"]:
            try:
                counts[text] += slow(int(text))
            except (KeyError, ValueError) as error:
                out.append(repr(error))
        counts, out
    """,
    "files opened in the body": """
        texts = {}
        for w in words:
            with open(w, "w") as file: file.write(w)
        for w in sorted({*words, "missing"}):
            try:
                with open(w) as file:
                    texts[w] = slow(file.read())
            except OSError:
                out.append(w)
        texts, out, file.closed
    """,
    "writers and databases": """
        stream, db = io.StringIO(), sqlite3.connect(":memory:")
        db.execute("create table t(x)")
        with open("rows.csv", "w") as file:
            writer = csv.writer(file)
            for w in words:
                writer.writerow([slow(w)])
                print(slow(w), file=stream)
                json.dump(slow(w), stream)
                db.execute("insert into t values (?)", (slow(w),))
        open("rows.csv").read(), stream.getvalue(), db.execute("select * from t").fetchall()
    """,
    "a file that the kernel writes": """
        total = 0
        for n in range(3):
            total += slow(n)
            file = open(f"{n}.txt", "w")
            file.write(str(total))
            file.close()
            with open(f"{n}.txt", "a") as again:
                again.write(str(total))
        open("2.txt").read()
    """,
    "functions that change an argument": """
        heap, ids, add = [], itertools.count(), out.append
        for n in (5, 1, 3):
            heapq.heappush(heap, slow(n))
            add((next(ids), slow(n)))
            np.add(grid, slow(n), out=grid)
            longer = np.append(np.zeros(1), slow(n))
        heap, out, grid, longer
    """,
    "aliases and views": """
        same, column, holder = out, grid[:, 0], {"rows": out}
        sizes = []
        for n in range(4):
            out.append(slow(n))
            row = grid[n]
            row[0] = slow(n)
            sizes.append((len(same), column.sum(), len(holder["rows"])))
        sizes
    """,
    "generator expressions": """
        for n in range(3):
            out.extend(slow(k) for k in range(n))
            out += map(slow, [n])
        out
    """,
    "helpers see the loop's variables": """
        def scaled(): return slow(n) + extra
        def size(): return len(out) + extra
        for n in range(4):
            extra = n * 10
            out.append(scaled())
            out.append(size())
        out
    """,
    "functions made in the body": """
        for n in range(3):
            def twice(k): return slow(k) + n
            out.append((twice(1), lambda: n))
        [(value, late()) for value, late in out]
    """,
    "axes among the items": """
        from matplotlib.figure import Figure
        axes = Figure().subplots(3)
        for ax, n in zip(axes, range(3)):
            ax.plot([0, slow(n)])
        [ax.lines[0].get_ydata() for ax in axes]
    """,
    "a generator that reuses its buffer": """
        def frames():
            buffer = np.zeros(20_000)
            for n in range(30):
                buffer[:] = n
                yield n, buffer
        total = 0
        for n, image in frames():
            out.append(slow(image[0]))
            if total >= 0:
                total += image[0]
        out, total
    """,
    "a grid of axes": """
        from matplotlib.figure import Figure
        axes = Figure().subplots(2, 2)
        for n, ax in enumerate(axes.flat):
            ax.set_title(slow(n))
        [ax.get_title() for ax in axes.flat]
    """,
    "np.nan is itself": """
        labels, missing = collections.Counter(), [np.nan, None]
        for v in ["a", np.nan, 1.5, np.nan]:
            out.append((slow(v is np.nan), v in missing))
            labels[(lambda: v)()] += 1
        out, labels
    """,
    "views stay views": """
        rows = [grid[i, ::-1] for i in range(6) if slow(i)]
        for row in grid:
            out.append(row[:1])
        strided = [column[:2] for column in grid.T]
        values = str(strided)
        rows[0][0] = out[3][0] = -1
        grid, rows, values
    """,
    "part of a frame is a frame of its own": """
        parts = [frame.iloc[n : slow(n)] for n in (1, 2)]
        parts[0].iloc[0, 0] = -1
        parts, frame
    """,
    "new columns from old ones": """
        for width in (2, 3):
            frame[f"mean{width}"] = slow(frame.x.rolling(width).mean())
        frame
    """,
    "pages of a PDF": """
        from matplotlib.backends.backend_pdf import PdfPages
        import matplotlib.pyplot as plt
        with PdfPages("a.pdf") as pdf:
            for n in range(3):
                figure, ax = plt.subplots()
                ax.plot([0, slow(n)])
                pdf.savefig(figure); plt.close(figure); out.append(pdf.get_pagecount())
        out
    """,
    "groups": """
        for letter, group in itertools.groupby(sorted(words), lambda w: w[0]):
            out.append(slow(list(group)))
        out
    """,
    "comprehensions": """
        w, fail = "kept", False
        if not fail:
            pairs = [(w, slow(c)) for w in words if w != "bee" for c in w[:2]]
            table: dict = {w: y for w in words if (y := slow(w)) > "b"}
        out += [agent.step() for agent in agents]
        sizes = {slow(len(w)) for w in words}
        pairs, table, sizes, w, y, out, agents
    """,
    "loops under other statements": """
        try:
            with contextlib.nullcontext():
                for n in []: pass
                else:
                    for n in range(4):
                        out.append(slow(6 // (2 - n)))
        except ZeroDivisionError:
            out.append(("failed", n))
        out
    """,
}


# These have to run `slow` in the kernel, and must still be right.
ORDERED = {
    "a list in a frame's cells": """
        frame["log"] = [[]] * 6
        for i in frame.index:
            frame.at[i, "log"].append(slow(len(frame.at[i, "log"])))
        frame
    """,
    "an ordered continue": """
        seen = set()
        def is_old(w): return w in seen
        for w in words:
            if is_old(w): continue
            seen.add(w)
            out.append(slow(w))
        out
    """,
    "the kernel changes the item": """
        total = 0
        for agent in agents:
            total += agent.n
            agent.n = total
            agent.step()
        agents
    """,
    "an item's method reads a carried variable": """
        class Reader:
            def read(self): return slow(len(out))
        for reader in [Reader(), Reader(), Reader()]:
            out.append(reader.read())
        out
    """,
    "an item is the carried object": """
        leader = agents[0]
        for agent in agents:
            leader.n += 1
            out.append(slow(agent.n))
        out
    """,
    "parts of one statement keep their order": """
        def shift(agent, by): agent.n += by
        total = 1
        for agent in agents:
            total += 1
            out.append((shift(agent, total), slow(agent.n)))
        for agent in agents:
            out.append((len(out) and agent.n, agent.step(), (z := total), slow(z)))
            total += 1
        out
    """,
    "a first item that says nothing of the rest": """
        for rows in [None, [1], [2]]:
            if rows:
                rows.append(len(out))
                out.append(slow(len(rows)))
        out
    """,
    "frames of an image": """
        from PIL import Image
        Image.new("L", (1, 1)).save("a.tif", save_all=True, append_images=[Image.new("L", (1, 1), 9)])
        image = Image.open("a.tif")
        for n in range(2):
            image.seek(n)
            out.append(slow(image.getpixel((0, 0))))
        out
    """,
    "a function that assigns a global in the kernel": """
        level = 0
        def promote():
            global level
            level += 1
        for n in range(5):
            if len(out) % 2: promote()
            out.append(slow(level))
        out
    """,
}
# Each iteration needs the element that the last one wrote.
IN_TURNS = {
    "a frame that is addressed in several ways": """
        for i in range(len(frame)):
            j = 5 - i
            frame.loc[i, "v"] = slow(frame["x"][i]) + slow(frame.x[j]) + slow(frame["x"].iloc[-1])
        for i in range(1, len(frame)):
            frame.at[i, "y"] = slow(frame["y"][i - 1] + frame.iloc[i]["v"]) + slow(frame.iat[i - 1, 1])
        frame.index = frame.index[::-1]
        for i in range(len(frame)):
            frame.loc[i, "x"] = slow(frame.x.iloc[i]) + 1
        frame
    """,
    "a slot that an earlier item writes": """
        cells = [1] * 8
        for i in range(1, 8):
            cells[i] = slow(cells[i - 1]) + cells[-1]
        cells
    """,
}


def compare(notebook, cell, options=""):
    """Returns whether `slow` ran in the kernel."""
    notebook.run(SETUP)
    expected = notebook.run(cell)
    notebook.run(SETUP + "for name in filter(os.path.isfile, os.listdir()): os.remove(name)")
    got = notebook.parallel(cell, options)
    assert (got.value, got.stdout, got.stderr) == (expected.value, expected.stdout, "")
    assert got.value
    return notebook.run("os.path.exists('ran in the kernel')").value == "True"


@pytest.mark.parametrize("name", PARALLEL)
def test_the_serial_answer_with_the_work_in_workers(notebook, name):
    assert not compare(notebook, PARALLEL[name])


@pytest.mark.parametrize("name", ORDERED)
def test_the_serial_answer_where_order_matters(notebook, name):
    assert compare(notebook, ORDERED[name])


@pytest.mark.parametrize("name", IN_TURNS)
def test_a_recurrence_uses_workers_only_if_an_option_needs_them(notebook, name):
    assert not compare(notebook, IN_TURNS[name], "--timeout 60")
    assert compare(notebook, IN_TURNS[name])


def test_break_leaves_the_variables_as_python_does(notebook):
    for condition in ("n == 70", "len(out) == 70"):
        cell = f"""
            for n in itertools.count():
                pair = [slow(n)]
                if n % 20 == 1: rare = [n]
                if {condition}: break
                out.append(n)
            else:
                out.append("else")
            n, pair, rare, out
        """
        assert not compare(notebook, cell, "--allow-break")


def test_a_private_buffer_is_read_as_it_was_at_that_point(notebook):
    cell = """
        buffer, total = np.zeros(20_000), 0
        for n in range(20):
            buffer[:] = slow(n)
            total = total + buffer
        total[0]
    """
    assert not compare(notebook, cell, "--private buffer --chunk 5")
    notebook.run("assert not buffer.any()")


def test_a_hidden_change_comes_out_as_in_python_with_or_without_a_hint(notebook):
    cell = "one = Agent(1)\nfor n in range(4):\n    one.step()\none"
    for options in ("", "--ordered one", "--serial"):
        compare(notebook, cell, options)


def test_a_value_that_cannot_be_sent_back_is_made_in_the_kernel_unless_an_option_forbids_that(notebook):
    notebook.run("def count(n): yield n\nout = []")
    cell = "for n in range(2):\n    out.append(count(n))"
    assert "`count(n)` is a generator" in notebook.parallel(cell, "--timeout 60", raises="CannotSend").message
    notebook.parallel(cell)
    notebook.run("assert [list(each) for each in out] == [[0], [1]]")


def test_a_setting_that_the_body_changes_is_the_kernels(notebook):
    notebook.parallel("os.makedirs('a/a')\nfor n in range(2):\n    os.chdir('a')")
    notebook.run("assert os.getcwd().endswith(os.path.join('a', 'a'))")


# Workers alone would get these wrong, or could not run them.
NOT_FOR_WORKERS = [
    "for i, x in enumerate(frame.x):\n    frame.loc[5, 'x'] = 9\n    out.append(slow(x))",
    "for i, x in zip(frame.index[:5], frame.x.values):\n    frame.iat[i + 1, 0] += slow(x) + 1",
    "frame.index = [0, 1] * 3\nfor row in frame.itertuples():\n    frame.loc[row.Index, 'x'] = slow(row.x) + 9",
    *(
        f"text = pd.Series(words, dtype='string[{storage}]')\n"
        "for i, w in text.items():\n    text[5] = 'z'\n    out.append(slow(w))"
        for storage in ("python", "pyarrow")
    ),
    "for x in frame['x']:\n    frame.loc[5, 'x'] = 9\n    out.append(slow(x))",
    "sets = {'a': frame}\nfor x in sets['a'].x:\n    sets['a'].loc[5, 'x'] = 9\n    out.append(slow(x))",
    "one = Agent(frame)\nfor x in one.n['x']:\n    one.n.iat[4, 0] = 9\n    out.append(slow(x))",
    "for n in out:\n    if n < 500: out.append(slow(n))",
    "for n in (k for k in range(9) if k not in out):\n    out.append(slow(n) + 1)",
    "for i, w in enumerate(words, 1):\n    words[i % 6] = slow(w)",
    "for row in grid:\n    grid[3] = slow(row)",
    "low = 0\nfor n in (k for k in range(9) if k > low):\n    low = n + 1\n    out.append(slow(n))",
    "for a, b in zip(agents, agents[1:]):\n    b.n += slow(a.n)",
    "for a, b in zip(agents, agents[1:]):\n    b.n = slow(a.n) + len(out)\n    out.append(1)",
    "for a in agents:\n    a.n = slow(max(b.n for b in agents)) + 1",
    "for window in [grid[i : i + 2] for i in range(5)]:\n    window += slow(window.sum())",
    "last = agents[-1]\nfor a in agents:\n    last.n += slow(a.n)",
    "one = Agent(1)\nfor n in range(9):\n    out.append(slow(one.n))\n    if out[-1]: one.step()",
    "one = Agent(1)\nfor _ in (one.step() for _ in range(9)):\n    out.append(slow(one.n))",
    """
    for name in ('a/b', 'c'): os.makedirs(name, exist_ok=True)
    for top, folders, _ in os.walk('.'):
        folders.clear()
        out.append(slow(top))
    """,
    "fs = [lambda: slow(n) for n in range(3)]\nout = [f() for f in fs]",
    "for n in range(3):\n    out.append(slow(eval('n')))",
    "for n in range(3):\n    exec('made = slow(n)')\n    out.append(made)",
    "for n in range(3):\n    globals()['made'] = slow(n)\nout.append(made)",
    "for n in range(3):\n    %config InteractiveShell.ast_node_interactivity = 'last_expr'\n    out.append(slow(n))",
    "f = (lambda seen: lambda x: seen.append(x) or len(seen))([])\nout = [f(n) for n in range(20)]",
    "for out[0] in range(3):\n    out.append(slow(out[0]))",
    "for n in range(3):\n    from math import *\n    out.append(slow(floor(n)))",
    "for n in range(3):\n    out.append(" + " + ".join(["slow(n)"] * 400) + ")",
    "".join(f"{' ' * n}for n{n} in range(1 + ({n} < 2)):\n" for n in range(19)) + " " * 19 + "out.append(slow(n1))",
    """
    def count():
        total = 0
        def add():
            nonlocal total
            for n in range(5):
                total += slow(n)
        add()
        return total
    out.append(count())
    """,
    """
    for n in range(3):
        def make(k):
            def add():
                nonlocal k
                k += 1
            add()
            return k
        out.append(slow(make(n)))
    """,
]


@pytest.mark.parametrize("cell", NOT_FOR_WORKERS, ids=lambda cell: " ".join(cell.split())[:70])
def test_no_loop_is_refused(notebook, cell):
    compare(notebook, f"out = [1]\n{textwrap.dedent(cell).strip()}\nout, words, agents, grid.tolist(), frame.to_dict()")


def test_a_loop_that_only_computes_may_break_with_no_flag(notebook):
    cell = (
        "out = []\nfor n in range(500):\n    found = os.getpid(), 2 * n\n    if found[1] > 70: break\n    out.append(n)"
    )
    notebook.parallel(cell)
    notebook.run("assert (n, found[1], out) == (36, 72, list(range(36))) and found[0] != os.getpid()")


def test_no_item_past_a_break_leaves_a_file(notebook):
    notebook.run(SETUP + "def save(n):\n    getattr(io, 'op' + 'en')(f'{n}.txt', 'w').close()\n    return n")
    notebook.parallel("for n in range(50):\n    if save(n) == 3: break")
    notebook.run("assert sorted(os.listdir()) == ['0.txt', '1.txt', '2.txt', '3.txt']")


def test_a_mapped_file_is_not_copied_by_a_loop_that_writes_to_a_frame(notebook):
    notebook.run(SETUP + "import tracemalloc\nrows = np.memmap('rows', mode='w+', shape=(200_000, 1000))")
    notebook.run("tracemalloc.start()")
    try:
        notebook.parallel("for i, row in zip(range(6), rows):\n    frame.loc[i, 'y'] = slow(len(row))")
        notebook.run("assert list(frame.y) == [2000] * 6 and tracemalloc.get_traced_memory()[1] < rows.nbytes / 4")
    finally:
        notebook.run("tracemalloc.stop()")


def test_a_failure_keeps_earlier_iterations_and_leaves_only_its_temporaries(notebook):
    cell = """
        out = []
        for n in range(50):
            time.sleep(0.3 * (n == 0))
            out.append(n)
            square = n * n
            1 / (n - 5)
    """
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.run("assert (out, n, square) == ([0, 1, 2, 3, 4, 5], 5, 25)")


def test_a_failure_in_the_kernels_side_stops_at_its_line(notebook):
    cell = "out, table = [], {0: 1}\nfor n in range(900):\n    out.append(n)\n    table[n] += 1\n    out.append(n)"
    assert "item 1 (1)" in notebook.parallel(cell, raises="KeyError").traceback
    notebook.run("assert (out, n) == ([0, 0, 1], 1)")


def test_a_death_keeps_earlier_iterations(notebook):
    cell = "out = []\nfor n in range(5000):\n    n == 4321 and os._exit(1)\n    out.append(n)"
    notebook.parallel(cell, "--timeout 600", raises="WorkerDied")  # else the kernel would take such quick items back
    notebook.run("assert out == list(range(4321)) and n == 4321")


LAZY = "lazy = 'old'\nfor n in range(3):\n    lazy = (k for k in [n, 7])\n    kept = [next(lazy)]"


def test_the_kernel_runs_the_last_iteration_if_a_temporary_cannot_be_sent(notebook):
    assert (
        notebook.parallel(f"{LAZY}\n    print(n, pm.current_worker() is None)").stdout == "0 False\n1 False\n2 True\n"
    )
    notebook.run("assert kept == [2] and list(lazy) == [7]")


def test_a_temporary_that_cannot_be_sent_is_unbound_with_a_note(notebook):
    output = notebook.parallel(LAZY, "--timeout 60")
    assert "`lazy` is unbound after the loop: `lazy` is a generator" in output.stderr
    notebook.run("assert kept == [2] and 'lazy' not in globals()")


def test_only_the_last_value_of_a_temporary_is_sent(notebook):
    notebook.run(
        textwrap.dedent("""
        class Heavy:
            def __getstate__(self):
                with open("sent", "a") as sent: sent.write("x")
    """)
    )
    notebook.parallel(
        "for n in range(50):\n    heavy = Heavy()\nassert type(heavy) is Heavy and open('sent').read() == 'x'"
    )
