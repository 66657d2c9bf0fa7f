"""Libraries whose state the code does not name give the serial answer, in the kernel if need be."""

import pytest

from tests.kernel.test_faults import TROUBLE

SAME = """
    def outcome(i): return os.getpid(), work(i)
    pids, got = zip(*pm.map(outcome, range(4), workers=2))
    assert list(got) == [work(i) for i in range(4)], got
"""


def same(kernel, cell, where="workers"):
    """The cell defines `work`. A map and a loop of it give the serial answer. Returns what the map has said."""
    kernel.run(cell)
    told = kernel.run(SAME).stderr
    kernel.run(f"assert (os.getpid() in pids) == {where == 'kernel'}")
    kernel.parallel("got = []\nfor i in range(4):\n    got.append(work(i))")
    kernel.run("assert got == [work(i) for i in range(4)], got")
    assert where == "kernel" or told == ""
    return told


SETTINGS = {
    "mpmath": ("import mpmath\nmpmath.mp.dps = 50", "str(mpmath.sqrt(i + 2))", "mpmath.mp.dps = 15"),
    "mpmath's context by name": (
        "from mpmath import mp, sqrt\nmp.prec = 200",
        "(str(mp.pi * i), sqrt(i))",
        "mp.prec = 53",
    ),
    "under a magic": (
        "%%time\nimport string\nsetattr(string, 'digits', '01')",
        "string.digits",
        "string.digits = '0123456789'",
    ),
    "in a function": (
        "def prepare(to):\n    from PIL import ImageFile\n    ImageFile.LOAD_TRUNCATED_IMAGES = to\nprepare(True)",
        "__import__('PIL.ImageFile').ImageFile.LOAD_TRUNCATED_IMAGES",
        "prepare(False)",
    ),
    "a class, and a table": (
        "import mimetypes, reprlib\nfrom argparse import Namespace\nfrom reprlib import aRepr\n"
        "Namespace.kind, aRepr.maxlist = 'set', 2\nmimetypes.suffix_map.update({'.x': '.gz'})",
        "Namespace.kind, reprlib.repr([i] * 4), mimetypes.suffix_map.get('.x')",
        "Namespace.kind, aRepr.maxlist = None, 6\ndel mimetypes.suffix_map['.x']",
    ),
    "the standard library": (
        "import calendar, csv, socket\ncalendar.setfirstweekday(6); csv.field_size_limit(99)\n"
        "csv.register_dialect('bars', delimiter='|'); socket.setdefaulttimeout(99); sys.set_int_max_str_digits(0)\n"
        "os.environ['TZ'] = 'XXX-5'; time.tzset()",
        "calendar.monthcalendar(2020, 1), csv.field_size_limit(), [*csv.reader(['a|b'], 'bars')], "
        "socket.getdefaulttimeout(), sys.get_int_max_str_digits(), time.ctime(0)",
        "calendar.setfirstweekday(0); csv.field_size_limit(131072); socket.setdefaulttimeout(None)\n"
        "sys.set_int_max_str_digits(4300); del os.environ['TZ']; time.tzset()",
    ),
    "NumPy's handler": (
        "import numpy as np\ndef refuse(*_): raise KeyError\nnp.seterrcall(refuse)",
        "getattr(np.geterrcall(), '__name__', None)",
        "np.seterrcall(None)",
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_followed_there_and_back(kernel, name):
    there, work, back = SETTINGS[name]
    kernel.run(there)
    same(kernel, f"def work(i): return {work}")
    kernel.run("before = got")
    same(kernel, back)
    kernel.run("assert got != before")


def test_a_setting_that_cannot_cross_is_named_to_a_job_that_uses_its_library(kernel):
    kernel.run(
        "import json, socket, pandas as pd\njson.link = link = socket.socket()\npd.set_option('display.width', 77)"
    )
    kernel.run("pd.set_option('display.float_format', lambda x, link=link: '')")
    try:
        job = "assert pm.map(lambda _: (json.dumps(1), pd.options.display.width), [0], timeout={}) == [('1', 77)]"
        assert "runs in the kernel" in kernel.run(job.format(None)).stderr
        output = kernel.run(job.format(60))
        assert "json.link" in output.stderr and "pandas's display.float_format" in output.stderr
        assert kernel.run("assert pm.map(abs, [-1]) == [1]").stderr == ""
    finally:
        kernel.run("del json.link\npd.reset_option('display.float_format'), pd.reset_option('display.width')")


def test_what_a_factory_sets_in_a_worker_stays(new_kernel):
    new_kernel.run("""
        import string
        def prepare(): string.digits = 40
        once = pm.per_worker(prepare)
        def work(_): return once() or string.digits
        assert pm.map(work, [0], workers=1) == pm.map(work, [0], workers=1) == [40]
    """)


def test_duckdb_finds_frames_and_tables(kernel):
    kernel.run("""
        import duckdb, pandas as pd
        from duckdb import sql
        sales = pd.DataFrame({"n": [1, 2, 3]})
        duckdb.execute("create or replace table rents as select 10 as rent")
    """)
    same(kernel, "def work(i): return duckdb.connect().sql(f'SELECT sum(n) + {i} FROM range(1) r, sales').fetchall()")
    for call in ("duckdb.sql", "sql"):
        cell = f"def work(i): return {call}(f'select rent + {{i}} from rents').fetchall()"
        assert "DuckDB's default connection" in same(kernel, cell, "kernel")
    kernel.parallel(
        "got = []\nfor i in range(3):\n    part = sales * i\n    got += duckdb.sql('from part').fetchall()[2]"
    )
    kernel.run("assert got == [0, 3, 6]\npm.map(work, [0], timeout=9)", raises="CannotSend")


def test_pillows_default_font(kernel):
    cell = "from PIL import ImageFont\nfont = ImageFont.load_default(12)\ndef work(i): return font.getbbox('W' * i)"
    same(kernel, cell)


def test_what_packs_but_cannot_be_loaded_runs_in_the_kernel(kernel):
    kernel.run(f"{TROUBLE}\n    model = AtUnpickle(refuse)")
    assert "workers cannot load" in same(kernel, "def work(i): return i + (model is None)", "kernel")
    kernel.run("assert list(pm.imap(work, (i for i in range(3000)))) == list(range(3000))")
    kernel.run("assert pm.snapshot()['jobs'][0]['state'] == 'finished'")


def test_numba_keeps_the_globals_that_it_has_frozen(kernel):
    kernel.run("""
        import numba, numpy as np
        from numba.experimental import jitclass
        SCALE, TABLE, LARGE = 2.0, np.ones(3), np.ones(1_000_000)
        @numba.njit
        def inner(n): return SCALE * n + TABLE[n % 3]
        @numba.njit
        def total(n): return total(n - 1) + inner(n) if n > 0 else 0.0
        @numba.njit
        def by_address(n): return LARGE[n] * SCALE
        twice = numba.vectorize(["float64(float64)"])(lambda v: SCALE * v)
        @numba.njit
        def later(n): return inner(n) + SCALE
        weights = numba.typed.Dict(); weights[1] = 0.5
        @jitclass([("v", numba.float64)])
        class Cell:
            def __init__(self, v): self.v = v
        total(1), by_address(1)
        SCALE, TABLE[:], cell = 5.0, 7, Cell(1.0)
    """)
    same(kernel, "def work(i): return total(i), later(i), weights[1]")
    for call, words in [
        ("by_address(i)", "earlier `SCALE`"),
        ("twice(i)", "earlier `SCALE`"),
        ("cell.v", "jitclass"),
        ("Cell(i).v", "jitclass"),
    ]:
        assert words in same(kernel, f"def work(i): return {call}", "kernel")


@pytest.mark.parametrize("registry", ["ureg = pint.UnitRegistry()", "from units import ureg"])
def test_pints_quantities_come_back_in_their_registry(kernel, registry):
    kernel.run("import pint\nopen('units.py', 'w').write('import pint; ureg = pint.UnitRegistry()')")
    kernel.run("__import__('importlib').invalidate_caches()")
    same(kernel, f"{registry}\ndef work(i): return (i * ureg.km / ureg('2 h')).to('m/s'), ureg.meter")
    kernel.run("assert sum(pm.map(lambda q: q.to('m'), [1 * ureg.km] * 3), 1 * ureg.m).magnitude == 3001")


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_a_sparse_matrix_may_sort_itself_but_a_change_is_told(kernel, layout):
    kernel.run(f"""
        import numpy as np, scipy.sparse as sp
        rng = np.random.default_rng(0)
        parts = rng.integers(1, 9, 30_000), rng.integers(0, 200, 30_000), np.arange(0, 30_001, 150)
        matrix = sp.csr_array(parts).tocoo() if "{layout}" == "coo" else sp.{layout}_array(parts)
    """)
    for _ in ("as it was made", "in order"):
        same(kernel, "def work(i): return int(matrix.max() + (matrix @ matrix).sum())")
        assert "changed `matrix`" in kernel.run("pm.map(lambda _: matrix.data.fill(0), [0], timeout=60)").stderr
    kernel.parallel("items = [sp.eye_array(3, format='csr') for _ in 'ab']\nfor each in items: each.data *= 2")
    kernel.run("assert [each.sum() for each in items] == [6, 6]")
