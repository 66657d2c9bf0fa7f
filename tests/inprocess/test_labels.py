"""A call's change to what an object holds beside its content, such as a name or a cause, comes out as in Python."""

import pytest

from tests.support.serial import compare

IMPORTS = """
import collections, numpy as np, pandas as pd
from PIL import Image
def picture(kind="JPEG"):
    tags = Image.Exif()
    tags[271], tags.get_ifd(0x8769)[36867] = "maker", "2020"
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), kind, exif=tags.tobytes())
    return Image.open(file)
def with_a_thumbnail():
    import struct
    tags = b"Exif\\0\\0II*\\0" + struct.pack("<LHL HHHLLL", 8, 0, 14, 1, 259, 3, 1, 6, 0)
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", exif=tags)
    return Image.open(file)
def decoded(image): return image.load() and image
def frame(): return pd.DataFrame({"a": [1, 2]})
def tensor():
    import torch
    return torch.ones(2, requires_grad=True)
def gradient(it): return it.sum().backward() or it.grad.tolist()
"""
TAGS = "sorted(it.getexif().items()), it.getexif().get_ifd(0x8769)"
# Each has an object, a change to `it`, and an expression that shows the change.
CHANGES = {
    "an index's name": ("pd.Index([1, 2])", "it.name = n", "it.name"),
    "an index's names": ("pd.MultiIndex.from_tuples([(1, 2)])", "it.names = [n, 'b']", "it.names"),
    "an index's frequency": ("pd.date_range('2020', periods=3)", "it.freq = None", "it.freq"),
    "an index in a dict": ("{'rows': pd.RangeIndex(2)}", "it['rows'].rename(n, inplace=True)", "it['rows'].name"),
    "a frame's index": ("frame()", "it.index.name = n", "it.index.name"),
    "a frame's columns": ("frame()", "it.columns.name = n", "it.columns.name"),
    "a frame's attrs": ("frame()", "it.attrs['n'] = n", "it.attrs"),
    "a frame's flags": ("frame()", "it.flags.allows_duplicate_labels = False", "it.flags"),
    "a frame's index that has a variable": ("(f := frame(), f.index)", "it[0].index.name = n", "it[1].name"),
    "an index that a frame has": ("(f := frame(), f.index)", "it[1].name = n", "it[0].index.name"),
    "a series' name": ("pd.Series([1])", "it.name = n", "it.name"),
    "a series' index": ("pd.Series([1])", "it.index.name = n", "it.index.name"),
    **{
        f"{what} of {whose}": (make, change, shown)
        for whose, make in {
            "an opened image": "picture()",
            "a decoded image": "decoded(picture())",
            "a new image": "Image.new('L', (2, 2))",
        }.items()
        for what, (change, shown) in {
            "the format": ("it.format = str(n)", "it.format"),
            "an attribute": ("it.label = n", "it.label"),
            "the info": ("it.info['n'] = n", "it.info['n']"),
            "a tag": ("it.getexif()[271] = str(n)", TAGS),
            "a nested tag": ("it.getexif().get_ifd(0x8769)[36867] = str(n)", TAGS),
        }.items()
    },
    "a deleted tag": ("picture()", "it.getexif().pop(271, None)", TAGS),
    "a tensor's hook": ("tensor()", "it.register_hook(lambda grad: grad + n)", "gradient(it)"),
    "a tensor's later hook": (
        "tensor()",
        "it.register_post_accumulate_grad_hook(lambda it: (it.grad.add_(n), None)[1])",
        "gradient(it)",
    ),
    "a cause": ("ValueError()", "it.__cause__ = KeyError(n)", "it.__cause__, it.__suppress_context__"),
    "a context": ("ValueError()", "it.__context__ = KeyError(n)", "it.__context__"),
    "notes, by a call that the code does not name": (
        "ValueError()",
        "getattr(it, 'add' + '_note'[:n + 5])(str(n))",
        "it.__notes__",
    ),
    "an exception's arguments": ("ValueError()", "it.args += (n,)", "it.args"),
    "an exception's file": ("OSError(2, 'gone')", "it.filename = n", "it.filename"),
    "a default factory": ("collections.defaultdict(int)", "it.default_factory = list", "it.default_factory"),
    "a default factory and an entry": (
        "collections.defaultdict(int)",
        "it[n] += 1; it.default_factory = float if n > 2 else int",
        "it, it.default_factory",
    ),
}
# Each has the objects, and a cell that calls `step` on them.
JOBS = {
    "a loop's items": ("[make() for _ in range(6)]", "for n, it in enumerate(held):\n    step(n, it)"),
    "a loop's shared data": ("[make()]", "for n in range(6):\n    step(n)"),
    "a map's items": ("[make() for _ in range(6)]", "spread(step, range(6), held);"),
}


def run(notebook, job, make, body, shown):
    """Compare the job with Python, and return how many items the kernel ran."""
    for library in ("PIL", *["torch"] * ("tensor" in make)):
        pytest.importorskip(library)
    held, cell = JOBS[job]
    step = "def step(n, it):" if "items" in job else "def step(n):\n    it = held[0]"
    setup = f"{IMPORTS}def make(): return {make}\nheld = {held}\n{step}\n    work(n)\n    {body}"
    return compare(notebook, setup, cell, f"[({shown}) for it in held]", None if "map" in job else "")


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_a_call_is_not_lost(notebook, name, job):
    run(notebook, job, *CHANGES[name])


READS = {
    "an index": ("pd.Index(['a', 'b'], name='x')", "it.get_loc('b'), it.is_unique, it.rename('y')"),
    "a frame": ("frame()", "it.loc[1], it.rename_axis('y'), it.groupby('a').size()"),
    "a hook that is removed": ("tensor()", "it.register_hook(print).remove()"),
    "an exception": ("OSError(2, 'gone')", "str(it), it.args"),
    "a TIFF file that is closed": ("picture().save('a.tif') or decoded(Image.open('a.tif'))", TAGS),
    **{
        f"a {kind} image": (f"picture({kind!r})", f"{TAGS}, it.resize((2, 2)), {TAGS}")
        for kind in ("JPEG", "PNG", "TIFF", "GIF", "BMP")
    },
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", READS)
def test_reading_is_no_change(notebook, name, job):
    assert run(notebook, job, *READS[name], "0") <= 2  # the kernel may run an item to compare its result


@pytest.mark.parametrize(
    ("make", "change", "use"),
    [
        ("tensor()", "it.register_hook(lambda grad: grad * 3)", "gradient(it)"),
        ("picture()", "it.getexif()[271] = 'other'", TAGS),
        ("decoded(picture())", "it.getexif()[271] = 'other'", TAGS),
        ("decoded(picture('TIFF'))", "it.getexif()[271] = 'other'", TAGS),
        ("Image.new('L', (2, 2))", "it.getexif()[271] = 'other'", TAGS),
        ("with_a_thumbnail()", "it.getexif()[271] = 'other'", "it.getexif().get_ifd(-1)[259]"),
    ],
)
def test_a_worker_sees_what_the_kernel_has_changed(notebook, make, change, use):
    pytest.importorskip("torch" if "tensor" in make else "PIL")
    setup = f"{IMPORTS}held = [{make} for _ in range(6)]\nfor it in held: {change}\ndef step(it): return work(1), {use}"
    assert compare(notebook, setup, "out = [step(it) for it in held]", "out") <= 2


def test_a_frames_renamed_index_is_the_one_that_a_call_returns(notebook):
    setup = (
        f"{IMPORTS}held = [frame() for _ in range(6)]\ndef step(it):\n    it.index.name = work(3)\n    return it.index"
    )
    assert compare(notebook, f"{setup}\nold = held[3].index", "out = [step(it) for it in held]", "out, held, old") <= 2
