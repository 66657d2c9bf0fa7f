"""What the notebook has put on a library reaches the workers."""

from importlib.util import find_spec

HOME = "fasttransform" if find_spec("fasttransform") else "fastcore.transform"  # of `Transform`, by fastai's version


def test_patches_of_library_classes_reach_the_workers_and_leave_again(new_kernel):
    new_kernel.run("""
        import fractions, pathlib, textwrap
        from fastcore.basics import patch
        def call(x): return str(fractions.Fraction(x)), hasattr(pathlib.Path(), "shout"), textwrap.dedent(" a")
        assert pm.map(call, [1]) == [("1", False, "a")]
        plain_str, plain_dedent = fractions.Fraction.__str__, textwrap.dedent
        @patch
        def shout(self: pathlib.Path): return self.name.upper()
        fractions.Fraction.__str__ = lambda self: f"<{plain_str(self)}>"
        textwrap.dedent = lambda text: plain_dedent(text) * 2
        assert pm.map(call, [1, 2]) == [("<1>", True, "aa"), ("<2>", True, "aa")]
        fractions.Fraction.__str__, textwrap.dedent = plain_str, plain_dedent
        assert pm.map(call, [1, 2]) == [("1", True, "a"), ("2", True, "a")]
    """)


def test_methods_added_to_a_library_transform_reach_the_workers(new_kernel, tmp_path):
    (tmp_path / "tfms.py").write_text(
        f"from {HOME} import *\nclass ToNumber(Transform):\n    def encodes(self, x: str): return len(x)\n"
        "class Heir(ToNumber): pass"
    )
    output = new_kernel.run("""
        from tfms import ToNumber
        def convert(x): return ToNumber()(x)
        assert pm.map(convert, ["ab", 1.5]) == [2, 1.5]
        @ToNumber
        def encodes(self, x: float): return round(x * 10)
        assert pm.map(convert, ["ab", 1.5]) == [2, 15]
        from tfms import Heir
        heir = Heir()
        class Own(ToNumber):
            def encodes(self, x: bytes): return x[0]
        own = Own()
        def both(x): return heir(x), own(x)
        assert pm.map(both, ["ab", 1.5, b"a"]) == [both(x) for x in ["ab", 1.5, b"a"]]
    """)
    assert output.stderr == ""
