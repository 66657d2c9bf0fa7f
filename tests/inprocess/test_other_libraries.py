"""A worker is not the kernel. Each defence is shown on a small library that these tests install."""

import sys

import pytest

from tests.inprocess.test_origin import install
from tests.support.serial import compare

LIBRARIES = {
    "shapes": {
        "shapes/__init__.py": """
from shapes.core import Bag, Index, Label, Square, area, register
from shapes import core
def tune(**settings): vars(core).setdefault("_hidden", {}).update(settings)
def use_units(name): tune(units=name)
OPTIONS = {"digits": 1}
class set_options:
    def __init__(self, **options): OPTIONS.update(options)
def register_name(name): tune(name=name)
def name(): return vars(core).get("_hidden", {}).get("name", "none")
def units(): return vars(core).get("_hidden", {})["units"]
""",
        "shapes/core.py": """
import random
AREAS, dice = {}, random.Random()
def register(name, function=None):
    AREAS[name] = function
def area(name, size): return AREAS[name](size)
_ticks = __import__("itertools").count()
def noise(): return next(_ticks)
def roll(): return dice.random()
class Square:
    def __init__(self, side): self.side = side
class Bag:
    def __init__(self, size): self.size = size
    def __reduce__(self): return Bag, (self.size,)
class Index:
    def __init__(self): self.name, self._members = "index", []
    def add(self, member): self._members.append(member)
    def __len__(self): return len(self._members)
    def __getstate__(self): return {"name": self.name}
    def __setstate__(self, state): self.__init__()
class Label:
    __slots__ = ("text", "note")
    def __init__(self, text, note=None): self.text, self.note = text, note
    def __reduce__(self): return Label, (self.text,)
""",
        "shapes/logs.py": """
import logging
class Log(logging.Logger):
    def set_up(self): self.setLevel(30)
logging.setLoggerClass(Log)
log = logging.getLogger("shapes.logs")
logging.setLoggerClass(logging.Logger)
log.set_up()
""",
        "shapes/more.py": "from shapes.core import Square\nSquare.doubled = lambda self: 2 * self.side",
    },
    "circles": {"circles.py": "import shapes\ndef area(r): return 3 * r * r\nshapes.register('circle', area)"},
}


@pytest.fixture
def notebook(notebook, tmp_path_factory, monkeypatch):
    """Neither the kernel nor a worker has imported the libraries yet."""
    folder = tmp_path_factory.mktemp("libraries")
    for name, files in LIBRARIES.items():
        install(folder, name, files)
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    notebook.run("%workers stop")
    yield notebook
    notebook.run("%workers stop")
    for name in [name for name in sys.modules if name.partition(".")[0] in LIBRARIES]:
        del sys.modules[name]


def loop(value, count=6):
    return f"out = []\nfor n in range({count}):\n    work(n)\n    out.append({value})"


QUIET = """
    def quietly(function, *arguments):
        try:
            return function(*arguments)
        except KeyError:
            return None
"""
FOLLOWED = {
    "a plug-in": ("import shapes, circles", "shapes.area('circle', n)"),
    "a module that patches its own library": ("import shapes.more\nfrom shapes import Square", "Square(n).doubled()"),
    "a table of options": ("import shapes\nshapes.set_options(digits=3)", "round(n / 7, shapes.OPTIONS['digits'])"),
    "a registered function": (
        "import shapes\nscale = 5\nshapes.register('mine', lambda size: scale * size)",
        "shapes.area('mine', n)",
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.parametrize("options", ["", "--timeout 60"])
def test_workers_follow_imports_and_registrations(notebook, name, options):
    setup, value = FOLLOWED[name]
    assert compare(notebook, setup, loop(value), "out", options) <= 1


def test_a_pool_follows_them_too(notebook):
    notebook.run("""
        import shapes, circles
        shapes.register("twice", lambda size: 2 * size)
        with pm.Pool(1) as pool: assert pool.starmap(shapes.area, [("circle", 2), ("twice", 2)]) == [12, 4]
    """)


def test_a_worker_imports_no_plug_in_of_a_library_that_it_does_not_use(notebook):
    notebook.run("import circles\nassert pm.map(lambda _: ('circles' in sys.modules, os.getpid()), [0])[0][0] is False")


def test_a_kept_result_is_not_used_once_another_function_is_registered(notebook):
    for factor in (2, 3):
        notebook.run(f"import shapes\nshapes.register('kept', lambda size: {factor} * size)")
        notebook.run(f"assert pm.map(lambda n: shapes.area('kept', n), [1], keep='k') == [{factor}]")


def test_an_accessor_that_the_notebook_has_registered(notebook):
    setup = """
        import pandas as pd, warnings
        with warnings.catch_warnings(action="ignore"):
            @pd.api.extensions.register_series_accessor("for_test")
            class Doubling:
                def __init__(self, series): self.total = 2 * int(series.sum())
    """
    assert compare(notebook, setup, loop("pd.Series([n, 1]).for_test.total"), "out") <= 1
    notebook.run("del pd.Series.for_test")


@pytest.mark.parametrize("setting", ["shapes.use_units('mm')", "shapes.tune(units='mm')"])
def test_an_item_that_fails_only_in_a_worker_is_run_in_the_kernel(notebook, setting):
    assert compare(notebook, f"import shapes\n{setting}", loop("shapes.units()"), "out") == 6
    told = notebook.run("assert pm.map(lambda _: shapes.units(), range(3)) == ['mm'] * 3").stderr
    assert "raises an error in a worker alone (KeyError: 'units')" in told


def test_an_error_that_the_kernel_raises_too_is_the_users_and_nothing_else_is_said(notebook):
    compare(notebook, "import shapes", loop("shapes.area('none', n)"), "out, n", raises="KeyError")
    assert notebook.run("pm.map(lambda n: shapes.area('none', n), range(4))", raises="KeyError").stderr == ""


@pytest.mark.parametrize("first", [0, 3])
def test_an_error_that_a_helper_hides_is_found_by_comparing(notebook, first):
    setup = f"{QUIET}\n    import shapes\n    shapes.use_units('mm')\n"
    setup += f"    def step(n): return work(n), quietly(shapes.units) if n >= {first} else 'none'"
    assert compare(notebook, setup, "out = [step(n) for n in range(6)]", "out") >= 6 - first
    assert compare(notebook, setup, "out = spread(step, range(6))", "out", None) >= 6 - first


def test_a_registration_that_cannot_be_followed_keeps_the_job_in_the_kernel(notebook):
    setup = "import shapes\nshapes.register_name('mine')"
    assert compare(notebook, setup, loop("shapes.name() if n == 4 else 'other'"), "out") == 6


def test_state_that_a_library_hides_is_found_by_running_an_item_twice(notebook):
    setup = "import itertools, shapes\nvars(shapes.core).update(_ticks=itertools.count())"
    assert compare(notebook, setup, loop("shapes.core.noise()"), "out, shapes.core.noise()") == 6


@pytest.mark.parametrize("size", [None, 8])
def test_a_cache_that_was_filled_from_older_data(notebook, size):
    setup = f"""
        import functools
        @functools.lru_cache({size})
        def table(*key): return [rate * k for k in range(6)]
        rate = 1
        table(), table(3), table("a", 2)
        rate = 10
    """
    assert compare(notebook, setup, loop("(table()[n], table(n)[n], table('a', n)[n])"), "out") <= 2


def test_a_logger_of_a_librarys_own_class(notebook):
    notebook.run("import shapes.logs\nassert pm.map(lambda _: shapes.logs.log.level, [0], timeout=60) == [30]")


KEPT_WHOLE = {
    "an object with its own pickle": "shapes.Bag(n)",
    "a dataframe": "pd.DataFrame({'n': [n]})",
    "an array's subclass": "np.arange(3).view(Marked)",
}


@pytest.mark.parametrize("name", KEPT_WHOLE)
def test_attributes_that_a_pickle_drops_cross_both_ways(notebook, name):
    setup = f"""
        import shapes, numpy as np, pandas as pd
        class Marked(np.ndarray): pass
        def make(n):
            made = {KEPT_WHOLE[name]}
            made.source = f"file {{n}}"
            return made
        items = [make(n) for n in range(6)]
    """
    cell = "out = [(work(n), getattr(each, 'source', None), make(n + 6)) for n, each in enumerate(items)]"
    assert compare(notebook, setup, cell, "[(theirs, made.source) for _, theirs, made in out]") <= 1
    cell = "for n, each in enumerate(items):\n    each.source = work(n)"
    compare(notebook, setup, cell, "[each.source for each in items]")
    for _ in range(2):
        notebook.run("assert pm.map(make, [1], keep='k')[0].source == 'file 1'")


def test_a_kept_result_is_not_used_for_a_frame_with_another_label(notebook):
    notebook.run("""
        import pandas as pd
        frame = pd.DataFrame({"n": [1]})
        for frame.source in "ab":
            assert pm.map(lambda _: frame.source, [0], keep="k") == [frame.source]
    """)


def test_an_object_whose_pickle_drops_its_members_stays_in_the_kernel(notebook):
    setup = "import shapes\nindex = shapes.Index()\nindex.add(1)\ndef size(n): return work(n), len(index)"
    assert compare(notebook, setup, "out = [size(n) for n in range(6)]", "out") == 6
    assert "whose pickle drops its 1 members" in notebook.run("assert pm.map(size, [0]) == [(0, 1)]").stderr


def test_what_an_unknown_pickle_drops_is_found_by_comparing(notebook):
    setup = "import shapes\nlabels = [shapes.Label(n, 'noted') for n in range(6)]"
    assert compare(notebook, setup, "out = [(work(each.text), each.note) for each in labels]", "out") >= 6


def test_a_librarys_own_generator(notebook):
    notebook.run("from shapes.core import dice, roll\nimport shapes\nholder = [[[[[dice]]]]]")
    for value in ("roll()", "holder[0][0][0][0][0].random()"):
        notebook.parallel(f"out = [(time.sleep(0.01), {value}, os.getpid()) for n in range(12)]")
        notebook.run("assert len({row[1] for row in out}) == 12 and os.getpid() not in {row[2] for row in out}")
    setup = "from shapes.core import dice, roll\ndice.seed(4)"
    compare(notebook, setup, loop("roll()", 12), "out, dice.random()")


IMAGES = """
    import numpy as np
    from PIL import Image
    pixels = np.random.default_rng(0).integers(0, 255, (64, 96, 3), "u1")
    for n in range(4): Image.fromarray(pixels + n).save(f"{{n}}.{0}", exif={1})
    images = [Image.open(f"{{n}}.{0}") for n in range(4)]
"""
EXIF = "(lambda tags: tags.update({270: f'slide {n}'}) or tags)(Image.Exif())"


@pytest.mark.parametrize("kind", ["jpg", "png", "tif"])
@pytest.mark.parametrize("before", ["", "for image in images: image.load()"])
def test_an_opened_image_keeps_its_tags_and_its_changes(notebook, kind, before):
    setup = f"{IMAGES.format(kind, EXIF)}    {before}"
    cell = "out = [(work(1), each.getexif()[270], each.format, each.getpixel((3, 3))) for each in images]"
    assert compare(notebook, setup, cell, "out") <= 1
    cell = (
        "for n, each in enumerate(images):\n    work(n)\n    each.thumbnail((12, 12))\n    each.paste(0, (0, 0, n, n))"
    )
    assert compare(notebook, setup, cell, "[(each.size, each.tobytes()) for each in images]") <= 1


def test_to_decode_or_rotate_a_shared_image_is_no_change(notebook):
    setup = IMAGES.format("png", EXIF) + "    picture = images[0]"
    assert compare(notebook, setup, loop("work(picture.rotate(n).getpixel((9, 9))[0])"), "out") <= 2


def test_a_parametrised_model_of_pydantics_is_kept(notebook):
    notebook.run("""
        import pydantic, typing
        T = typing.TypeVar("T")
        class Answer(pydantic.BaseModel, typing.Generic[T]):
            parsed: T
        class Rating(pydantic.BaseModel):
            stars: int
        def ask(n):
            io.FileIO("paid", "a").write(b"x")
            return Answer[Rating](parsed=Rating(stars=n))
        for _ in range(2):
            assert pm.map(ask, range(3), io=2, keep="k")[2].parsed == Rating(stars=2)
        assert os.path.getsize("paid") == 3
    """)


@pytest.mark.parametrize("options", ["", "--io 2", "--errors continue", "--retries 1"])
def test_an_error_that_cannot_be_printed_is_still_the_one_that_is_raised(notebook, options):
    notebook.run("""
        class Mute(ValueError):
            def __str__(self): raise RuntimeError("no text")
            __repr__ = __str__
        def step(n):
            time.sleep(0.5 * (n == 0))
            if n == 1: raise Mute
    """)
    notebook.run(f"""
        try: get_ipython().run_cell_magic("parallel", "-n 2 {options}", "for n in range(4): step(n)")
        except Mute: pass
    """)
    notebook.run(
        "assert type(pm.last_job().failures[0].error) is Mute and repr(pm.last_job().failures) and pm.snapshot()"
    )


def test_looking_at_what_a_pickle_drops_opens_no_second_figure(notebook):
    from parallel_magics.transfer.reducers import whole

    whole._dropped.clear()
    notebook.run("import matplotlib; matplotlib.use('agg'); import matplotlib.pyplot as plt; plt.close('all')")
    notebook.parallel("figure, axes = plt.subplots()\nfor n in range(4):\n    axes.plot([0, abs(n)])")
    notebook.run("assert plt.get_fignums() == [figure.number] and plt.gca() is axes\nplt.close('all')")
