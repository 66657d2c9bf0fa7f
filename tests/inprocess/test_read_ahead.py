"""An iterable that prepares something for each item gives the serial answer, and a harmless one is still shared."""

import pytest

SETUP = """
    import contextlib, csv, fileinput, io, logging, random, shutil, tempfile, zipfile
    from pathlib import Path
    import numpy as np
    KERNEL, HOME = os.getpid(), os.getcwd()
    def slow(value): time.sleep(0.02); return value
    for n in range(12):
        Path(f"d{n}").mkdir(exist_ok=True), Path(f"d{n}/a").write_text(str(n))
        with zipfile.ZipFile(f"{n}.zip", "w") as archive: archive.write(f"d{n}/a", "inside")
    Path("log").write_text("")
    class Reader:
        def __init__(self): self.seen, self.size = [], 3
        def rows(self):
            for n in range(12):
                self.position = n
                self.seen.append(n)
                yield n
    def filling(state):
        for n in range(12):
            state["n"] = n
            yield n
    def add(text):
        with open("log", "a") as log: log.write(text)
    from sklearn.model_selection import KFold, ShuffleSplit
    np.random.seed(5)
    def np_roll(): return np.random.random()
    def fit(rows): return len(rows)
    def roll(): return random.random()
    dice = random.Random(random.seed(3) or 4)
    import decimal, itertools, sqlite3, pandas as pd
    from PIL import Image, ImageSequence
    pages = [Image.new("L", (2, 2), 10 * n) for n in range(12)]
    pages[0].save("pages.tif", save_all=True, append_images=pages[1:])
    bins, frame, numbers = [[], [], []], pd.DataFrame({"x": [np.nan] * 20}), itertools.count()
    class Agent:
        def __init__(self, n): self.n, self.alive = n, True
        def act(self):
            self.prey.alive = False
            return slow(self.n)
    agents = [Agent(n) for n in range(24)]
    for hunter, prey in zip(agents, [*agents[1:], Agent(24)]): hunter.prey = prey
    def make(n): return Path(f"d{slow(n)}/b").write_text("")
    for path in Path().glob("d*/b"): path.unlink()
    db = sqlite3.connect(":memory:")
    db.execute("create table jobs(n)"), db.executemany("insert into jobs values (?)", zip(range(12)))
    def finish(n):
        db.execute("delete from jobs where n = ?", [n])
        return n
    reader, state, count = Reader(), {}, 0
    table = csv.DictReader(["a", *map(str, range(12))])
    cells = np.nditer(np.arange(12).reshape(2, 6), flags=["multi_index"])
    pm.map(abs, [1, 2], workers=2)
"""
# The lines of a generator's loop over `n`, or an iterable, and what is worked out for each item `x`.
IN_ORDER = {
    "a reader's line number": ("table", "slow(x), table.line_num"),
    "a module's line number": ("fileinput.input([f'd{n}/a' for n in range(12)])", "slow(x), fileinput.lineno()"),
    "an iterator's index": ("cells", "slow(int(x)), cells.multi_index"),
    "an attribute": ("reader.rows()", "slow(x), reader.position"),
    "a list in an attribute": ("reader.rows()", "slow(x), len(reader.seen)"),
    "an argument": ("filling(state)", "slow(x), state['n']"),
    "a global": (["global count", "count += 1", "yield n"], "slow(x), count"),
    "a scratch file": (["shutil.copy(f'd{n}/a', 'scratch')", "yield n"], "slow(open('scratch').read())"),
    "a file that is removed": (["yield f'd{n}/a'", "os.remove(f'd{n}/a')"], "open(slow(x)).read()"),
    "a temporary folder": (["with tempfile.TemporaryDirectory() as folder: yield folder"], "os.listdir(slow(x))"),
    "an archive": (["yield zipfile.ZipFile(f'{n}.zip').extract('inside')"], "open(slow(x)).read()"),
    "the current folder": (["with contextlib.chdir(f'd{n}'): yield n"], "slow(open('a').read())"),
    "the environment": (["os.environ['TEST_ROW'] = str(n)", "yield n"], "slow(os.environ['TEST_ROW'])"),
    "a log of both": (["add(f'read {n};')", "yield n"], "add(f'done {slow(x)};')"),
    "a function in a map": ("map(lambda n: shutil.copy(f'd{n}/a', 'scratch'), range(12))", "open(slow(x)).read()"),
    "a file that is closed": (["with open(f'd{n}/a') as file: yield file"], "slow(x.read())"),
    "seeds": (["random.seed(n)", "yield n"], "slow(x), (lambda: random.random())()"),
    "draws of both": (["yield dice.random()"], "slow(x), dice.random()"),
    "draws in a helper": (["yield random.random()"], "slow(x), roll()"),
    "draws in a library": ("ShuffleSplit(12).split(range(20))", "slow(x[1].tolist()), np_roll()"),
    "the same object again": ("itertools.islice(itertools.cycle(bins), 12)", "x.append(slow(len(x))) or len(x)"),
    "a frame that is changed in place": (
        ["frame.fillna(1, limit=1, inplace=True)", "yield n"],
        "slow(int(frame.x.sum()))",
    ),
    "pages of a picture": ("ImageSequence.Iterator(Image.open('pages.tif'))", "slow(x.getpixel((0, 0)))"),
    "chunks of one iterator": (
        ["yield itertools.chain([next(numbers)], itertools.islice(numbers, 2))"],
        "slow(list(x))",
    ),
    "a record that is read back": (["row = {}", "yield row", "bins[0].append(row['n'])"], "x.update(n=slow(1))"),
    "a filter on what items change": ("filter(lambda each: each.alive, agents)", "x.act()"),
    "outputs that exist": ("(n // 2 for n in range(24) if not os.path.exists(f'd{n // 2}/b'))", "make(x)"),
    "a queue in a database": (["yield db.execute('select min(n) from jobs').fetchone()[0]"], "finish(slow(x))"),
    "decimal precision": (["with decimal.localcontext(prec=n + 2): yield n"], "slow(str(decimal.Decimal(1) / 3))"),
    "output of both": (["print('read', n)", "yield n"], "print('done', slow(x))"),
}
HARMLESS = {
    "fixed attributes": ("table", "table.fieldnames"),
    "another attribute": ("reader.rows()", "reader.size"),
    "draws of the iterable alone": ("KFold(12, shuffle=True).split(range(24))", "fit(x[0])"),
    "batches": (["batch = []", "batch.append(n)", "yield batch"], "len(x)"),
    "reading files": (["with open(f'd{n}/a') as file: yield file.read()"], "x"),
    "output of the iterable alone": (["print('read', n)", "yield n"], "x"),
}
FORMS = {
    "loop": "out = []\nfor x in {0}:\n    out.append(({1}))",
    "function": "def run(): return [({1}) for x in {0}]\nout = run()",
    "map": "out = list(MAP(lambda x: ({1}), {0}))",
}


def prepared(notebook, source):
    """Make everything afresh, and return the iterable's text."""
    notebook.run(SETUP)
    if isinstance(source, str):
        return source
    notebook.run("def items():\n    for n in range(12):\n        " + "\n        ".join(source))
    return "items()"


@pytest.mark.parametrize(
    ("name", "form"),
    [
        (name, form)
        for name in IN_ORDER
        for form in FORMS
        # A map has its own random numbers, and refuses what it cannot send.
        if form != "map"
        or (name not in ("seeds", "output of both", "a file that is closed") and not name.startswith("draws"))
    ],
)
def test_each_item_sees_what_its_iterable_had_prepared(notebook, name, form):
    source, value = IN_ORDER[name]
    cell = FORMS[form].format(prepared(notebook, source), value)
    expected = notebook.run(cell.replace("MAP", "map")).stdout, notebook.run("out, open('log').read()").value
    prepared(notebook, source)
    got = notebook.run(cell.replace("MAP", "pm.map")) if form == "map" else notebook.parallel(cell)
    assert (got.stdout, notebook.run("out, open('log').read()").value) == expected


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_iterable_is_read_ahead(notebook, name):
    source, value = HARMLESS[name]
    notebook.parallel(FORMS["loop"].format(prepared(notebook, source), f"slow(os.getpid()), {value}"))
    notebook.run("assert len(out) == 12 and KERNEL not in [pid for pid, _ in out]")


@pytest.mark.parametrize("make", ["tempfile.TemporaryDirectory()", "Folder()"])
def test_a_result_that_removes_its_files_when_freed_still_has_them(notebook, make):
    notebook.run(SETUP)
    notebook.run("""
        class Folder:
            def __init__(self): self.name = tempfile.mkdtemp(dir=HOME)
            def __del__(self): self.close()
            def close(self): shutil.rmtree(self.name, ignore_errors=True)
    """)
    notebook.parallel(f"folders = [slow({make}) for _ in range(6)]")
    notebook.run("pm.map(abs, range(4), chunk=1)\nassert all(os.path.isdir(each.name) for each in folders)")


XML = """
    import io, xml.etree.ElementTree as ET
    def slow(value): time.sleep(0.02); return value
    text, out = b"<all>" + b"<one>1</one>" * 12 + b"</all>", []
    root = ET.fromstring(text)
"""
XML_LOOPS = {
    "a first attribute": "for element in root:\n    element.set('x', slow('1'))",
    "children that are cleared before their parent comes": """
for _, element in ET.iterparse(io.BytesIO(text)):
    out.append(slow([child.text for child in element]))
    element.clear()
root = element
""",
}


@pytest.mark.parametrize("name", XML_LOOPS)
def test_changes_to_compiled_items_reach_the_originals(notebook, name):
    outcomes = []
    for run in notebook.run, notebook.parallel:
        notebook.run(XML)
        run(XML_LOOPS[name])
        outcomes.append(notebook.run("out, ET.tostring(root)").value)
    assert outcomes[0] == outcomes[1]
