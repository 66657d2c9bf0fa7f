"""Each shortcut through private memory passes its self-test here, and has a correct way out when that test fails."""

import ctypes
import functools
import gc
import random
import sys
import threading
import types

import numpy as np
import pytest

from parallel_magics.errors import CannotSend
from parallel_magics.transfer.adapters import cpython, numpy_
from parallel_magics.transfer.pickling import Packing, pack
from parallel_magics.transfer.tracking import trees
from parallel_magics.transfer.tracking.attachments import PatchFinder

ONLY_3_11 = pytest.mark.skipif(sys.version_info >= (3, 12), reason="C code has a recursion limit of its own there")
BEFORE_3_14 = pytest.mark.skipif(sys.version_info >= (3, 14), reason="dicts have no version there")


def missing(*_):
    raise AttributeError("this Python does not have it")


# For each self-test: its module and name, and a patch that breaks the shortcut as another Python might.
BREAKAGES = {
    "locals": (cpython, "can_store_locals", (cpython, "_store_locals", lambda frame: None)),
    "random": (cpython, "_can_read_twister", (cpython, "_HEADER", cpython._HEADER - 4)),
    "numpy": (numpy_, "_can_read_twister", (numpy_, "_twister_in_place", missing)),
    "recursion": (cpython, "_can_limit_one_thread", (cpython, "_RECURSION_REMAINING", 0)),
    "newline": (cpython, "_can_read_newline", (gc, "get_referents", lambda _: [])),
    "caches": (cpython, "_can_read_caches", (gc, "get_referents", lambda _: [])),
    "lists": (cpython, "_can_read_lists", (cpython, "_HEADER", cpython._HEADER - cpython._WORD)),
    "class dict": (cpython, "_can_reach_class_dict", (gc, "get_referents", lambda proxy: [dict(proxy)])),
    "versions": (cpython, "_can_read_versions", (cpython, "_version_in_place", lambda _: ctypes.c_uint64())),
    "references": (cpython, "can_count_references", (sys, "getrefcount", lambda _: 1)),
}
MARKS = {"recursion": ONLY_3_11, "versions": BEFORE_3_14}


@pytest.fixture
def break_shortcut(monkeypatch):
    """Break a shortcut, and make its self-test run again, now and after the test."""
    self_tests = []

    def apply(name):
        module, test, patch = BREAKAGES[name]
        self_tests.append(getattr(module, test))
        self_tests[-1].cache_clear()
        monkeypatch.setattr(*patch)

    yield apply
    for test in self_tests:
        test.cache_clear()


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in BREAKAGES])
def test_a_self_test_passes_until_its_shortcut_is_broken(name, break_shortcut):
    if name == "locals" and sys.version_info >= (3, 13):
        pytest.skip("f_locals writes through there")
    test = getattr(*BREAKAGES[name][:2])
    assert test() is True
    break_shortcut(name)
    assert test() is False


def test_variables_that_cannot_be_stored_are_not_lost_silently(monkeypatch):
    monkeypatch.setattr(cpython, "can_store_locals", lambda: False)
    with pytest.raises(RuntimeError, match="running function"):
        cpython.store_locals(sys._getframe())


@pytest.mark.parametrize(
    ("name", "adapter", "make"), [("random", cpython, random.Random), ("numpy", numpy_, np.random.RandomState)]
)
def test_a_generators_state_is_the_same_bytes_either_way(name, adapter, make, break_shortcut):
    source = make(5)
    in_place = adapter.random_state(source)
    break_shortcut(name)
    portable, before = adapter.random_state(source), in_place()
    assert portable() == before
    source.random()
    assert portable() == in_place() != before


@ONLY_3_11
def test_the_recursion_limit_is_lowered_until_the_last_thread_leaves(break_shortcut):
    def depth():
        try:
            return depth() + 1
        except RecursionError:
            return 0

    def other():
        with cpython.ShallowRecursion(100):
            entered.set()
            left.wait(30)
            seen.append(depth())

    break_shortcut("recursion")
    limit, entered, left, seen = sys.getrecursionlimit(), threading.Event(), threading.Event(), []
    with cpython.ShallowRecursion(100):
        seen.append(depth())
        (thread := threading.Thread(target=other)).start()
        entered.wait(30)
    left.set()
    thread.join()
    assert len(seen) == 2 and all(50 < each <= 105 for each in seen) and sys.getrecursionlimit() == limit


def test_a_text_file_is_refused_if_its_newline_mode_is_unknown(break_shortcut):
    with open(__file__, newline="") as text, open(__file__, "rb") as binary:
        break_shortcut("newline")
        pack(binary, Packing({}), dict)
        with pytest.raises(CannotSend, match="open text file"):
            pack(text, Packing({}), dict)


@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_cache_that_cannot_be_read_shows_nothing(maxsize, break_shortcut, monkeypatch):
    function = functools.lru_cache(maxsize)(lambda key: [key])
    assert function(1) in cpython.cached_results(function)
    break_shortcut("caches")
    monkeypatch.setattr(gc, "get_referents", missing)
    assert cpython.cached_results(function) == []


def test_a_change_in_a_large_container_is_found_without_reading_lists_in_place(break_shortcut):
    break_shortcut("lists")
    rows = [{"n": n, "tags": []} for n in range(5000)]
    tree = trees.Tree(trees.survey(rows).objects)
    assert tree.is_unchanged()
    rows[4500]["n"] = -1
    assert not tree.is_unchanged()


@pytest.mark.parametrize("name", ["class dict", "versions", "references"])
def test_a_patch_to_a_library_is_found_the_portable_way(name, break_shortcut, monkeypatch):
    library, namespace, finder = types.ModuleType("library"), {"__name__": "__main__"}, PatchFinder()
    library.__file__, library.Model = "library.py", type("Model", (), {"__module__": "library", "fit": len})
    monkeypatch.setitem(sys.modules, "library", library)
    exec("def fit(self): pass", namespace)
    break_shortcut(name)
    if name == "class dict":
        monkeypatch.setattr(gc, "get_referents", missing)
    assert finder.find(namespace, search=True) == []
    library.Model.fit = namespace["fit"]
    assert finder.find(namespace, search=True) == [("library", ("Model",), "fit", namespace["fit"], False)]
