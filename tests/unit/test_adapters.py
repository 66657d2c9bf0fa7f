"""The private parts of other libraries that we rely on. These fail when one moves."""

import abc
import asyncio
import dataclasses
import dis
import enum
import gc
import os
import random
import signal
import struct
import sys
import threading
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GridSearchCV

from parallel_magics.transfer.adapters import asyncio_, cpython, numpy_, pandas_, plum_, sklearn_, torch_
from parallel_magics.transfer.callees import callees
from parallel_magics.transfer.pickling import Packing, pack


def test_the_raw_environment_is_live(monkeypatch):
    monkeypatch.setenv("ADAPTER", "x")
    assert dict(cpython.raw_environment()) == dict(os.environb)


def test_abstract_classes():
    made = type.__new__(abc.ABCMeta, "Made", (), {"f": abc.abstractmethod(lambda: 0)})
    cpython.init_abc(made)
    made.register(int)
    assert made.__abstractmethods__ == {"f"} and cpython.virtual_subclasses(made) == [int]
    assert set(cpython.class_attributes(made)) >= {"f"} and "_abc_impl" in vars(made)


def test_enums_and_dataclasses():
    level = enum.IntEnum("Level", "LOW")
    assert cpython.enum_members(level) == {"LOW": level.LOW} and cpython.enum_mixin(level) is int
    [field] = dataclasses.fields(dataclasses.make_dataclass("Row", ["n"]))
    assert type(field._field_type) in cpython.DATACLASS_MARKERS


def test_signals_and_warning_filters():
    assert cpython.signals.getsignal(signal.SIGINT) == signal.getsignal(signal.SIGINT)
    with warnings.catch_warnings(record=True, action="default") as seen:
        for step in (bool, bool, cpython.warning_filters_changed):
            step()
            warnings.warn("again", stacklevel=1)
    assert len(seen) == 2


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
def test_a_text_files_newline_mode(newline):
    with open(__file__, newline=newline) as file:
        file.readline()
        assert cpython.newline_mode(file) == newline


def test_the_generators_state_is_read_in_place():
    python, numpy = random.Random(1), np.random.RandomState(1)
    read_python, read_numpy = cpython.random_state(python), numpy_.random_state(numpy)
    python.random(), numpy.random()
    *key, position = python.getstate()[1]
    assert struct.unpack("625I", read_python()) == (position, *key)
    assert struct.unpack("625I", read_numpy()) == (*numpy.get_state()[1], numpy.get_state()[2])


def test_a_lists_addresses_are_read_in_place():
    objects = [1.5, "a", []]
    assert struct.unpack("3P", cpython.addresses(objects)) == tuple(map(id, objects)) and cpython.addresses([]) == b""


def test_a_classs_dict_has_a_version_that_follows_its_changes():
    made = type("Made", (), {"f": len})
    attributes = cpython.own_dict(made)
    version, seen = cpython.version_of(attributes), []
    for change in (bool, lambda: made.f, lambda: setattr(made, "f", abs), lambda: setattr(made, "g", abs)):
        change()
        seen.append(version.value)
    assert attributes["g"] is abs and seen[0] == seen[1] and len(set(seen)) == 3


def test_a_frames_variables_are_stored():
    def run():
        count = 1
        frame = sys._getframe()
        frame.f_locals["count"] = 2
        cpython.store_locals(frame)
        return count

    assert run() == 2


def test_a_series_is_filled_again_whatever_was_done_to_it():
    row = pd.Series([1.0, 2.0], ["a", "b"], name=0)
    refill = pandas_.refiller(row)
    row["c"] = 3.0
    pd.testing.assert_series_equal(refill(np.array([4.0, 5.0]), 7), pd.Series([4.0, 5.0], ["a", "b"], name=7))


def test_a_groupbys_generator_is_known():
    frame = pd.DataFrame({"a": [1, 2]})
    assert pandas_.yields_groups(iter(frame.groupby("a"))) and not pandas_.yields_groups(frame.iterrows())


def test_scikit_learns_tasks_lose_torchs_filters_and_their_empty_callbacks(monkeypatch):
    seen, call = [], joblib.Parallel.__call__
    monkeypatch.setattr(joblib.Parallel, "__call__", lambda self, tasks: call(self, seen.extend(tasks) or seen))
    category = type("TracerWarning", (Warning,), {"__module__": "torch.jit"})
    with warnings.catch_warnings(action="ignore", category=category):
        GridSearchCV(DummyRegressor(), {"strategy": ["mean"]}, cv=2).fit(np.eye(4), np.arange(4))
    assert seen[0][0].warning_filters[0][2] is category and seen[0][2]["callback_ctx"] is not None
    function, _, keywords = sklearn_.lightened(seen[0])
    assert function.warning_filters[0][2] is not category and keywords["callback_ctx"] is None


def test_pandas():
    frame = pd.DataFrame({"a": [1]})
    pandas_.overwrite(frame, pd.DataFrame({"b": [2, 3]}))
    assert frame.to_dict("list") == {"b": [2, 3]}
    assert [block.tolist() for block in pandas_.blocks(frame)] == [[[2, 3]]]
    with pd.option_context("display.html.border", 7):
        assert pandas_.options()["display.html.border"] == 7


def test_plum():
    plum = pytest.importorskip("plum")  # fastai 2.7 does without

    def first(x: int):
        return "int"

    def second(x):
        return "text"

    function = plum.Function(first).dispatch(first)
    function(1)
    function.dispatch_multi((str,))(second)
    make, arguments, state, *_, fill = plum_.reduce_function(function)
    fill(copy := make(*arguments), state)
    assert plum_.implementations(function) == [first, second] and (copy(1), copy("a")) == ("int", "text")


def test_a_pinned_worker_renames_devices_both_ways():
    pinning = type(torch_.pinning)()
    assert pinning.arriving("cuda:3") == pinning.leaving("cuda:3") == "cuda:3"
    pinning.on = True
    assert [pinning.leaving("cuda:0"), pinning.arriving("cuda:3"), pinning.leaving("cuda:0")] == [
        "cuda",
        "cuda:0",
        "cuda:3",
    ]
    assert pinning.arriving("cpu") == pinning.leaving("cpu") == "cpu"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="C code has a recursion limit of its own there")
def test_one_threads_recursion_is_limited_and_the_limit_is_left_alone():
    def depth():
        try:
            return depth() + 1
        except RecursionError:
            return 0

    limit, before, elsewhere = sys.getrecursionlimit(), depth(), []
    with cpython.ShallowRecursion(100):
        assert 90 < depth() <= 105 and sys.getrecursionlimit() == limit
        (thread := threading.Thread(target=lambda: elsewhere.append(depth()))).start()
        thread.join()
    assert depth() == before <= elsewhere[0]


def test_a_running_event_loop_is_turned_from_inside_a_task():
    async def outer():
        loop, task, seen = asyncio.get_running_loop(), asyncio.current_task(), []
        inner = loop.create_task(asyncio.sleep(0.01, "done"))
        loop.call_soon(seen.append, 1)
        asyncio_.turn(loop, inner.done, 30)
        return inner.result(), seen, asyncio.current_task() is task

    async def both():
        return await asyncio.gather(outer(), asyncio.sleep(0, "beside"))

    assert asyncio.run(both()) == [("done", [1], True), "beside"]


def test_ignoring_warnings_for_a_while_does_not_show_an_earlier_one_again():
    def warn():
        warnings.warn("once", stacklevel=1)

    with warnings.catch_warnings(record=True, action="default") as shown:
        warn()
        with cpython.ignoring_warnings():
            warnings.warn("hidden", stacklevel=1)
        warn()
    assert [str(each.message) for each in shown] == ["once"]


def make_instance():
    """Return an object of a class that counts as the notebook's, with its attributes stored as Python first does."""
    obj = type("Agent", (), {"__module__": "__main__", "step": lambda self: self.helper()})()
    obj.rows, obj.helper = [1], len
    return obj


def test_finding_an_objects_functions_does_not_make_its_dict():
    obj = make_instance()
    before = list(map(id, gc.get_referents(obj)))
    assert any(each is obj.rows for each in callees([obj]).objects)
    assert list(map(id, gc.get_referents(obj))) == before
    vars(obj)
    assert any(each is obj.rows for each in callees([obj]).objects)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="its instances stay quick")
def test_a_pickled_objects_attributes_are_read_by_a_specialized_instruction():
    def read(obj):
        return obj.rows

    obj = make_instance()
    own = vars(obj)
    pack(obj, Packing({}, track=True), dict)
    assert vars(obj) is own and list(own.items()) == [("rows", [1]), ("helper", len)]
    for number in range(500):
        read(obj)
        if "LOAD_ATTR_WITH_HINT" not in [each.opname for each in dis.get_instructions(read, adaptive=True)]:
            missed = number
    assert missed < 50  # with shared keys, Python would keep giving that instruction up
