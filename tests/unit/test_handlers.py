"""A type's row in the table of handlers holds together: what is sent, noticed, restored and digested agrees."""

import array
import collections
import io
import random
import types

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from parallel_magics.jobs.store.digests import Digester
from parallel_magics.transfer import scope
from parallel_magics.transfer.pickling import Packing, pack, unpack_loose
from parallel_magics.transfer.tracking.changes import Watch, apply_delta

# Each has a function that makes a value, and one that changes it.
CASES = {
    "list": (lambda: [1], lambda it: it.append(2)),
    "dict": (lambda: {"a": 1}, lambda it: it.update(a=2)),
    "set": (lambda: {1}, lambda it: it.add(2)),
    "deque": (lambda: collections.deque([1], 2), lambda it: it.extend([2, 3])),
    "subclass of dict": (lambda: collections.OrderedDict(a=1, b=2), lambda it: it.move_to_end("a")),
    "namespace": (lambda: types.SimpleNamespace(a=1), lambda it: delattr(it, "a")),
    "exception": (lambda: ValueError("a"), lambda it: setattr(it, "code", 2)),
    "bytearray": (lambda: bytearray(b"a"), lambda it: it.extend(b"b")),
    "array.array": (lambda: array.array("i", [1]), lambda it: it.append(2)),
    "StringIO": (lambda: io.StringIO("a"), lambda it: it.write("bc")),
    "Random": (lambda: random.Random(1), lambda it: it.random()),
    "array": (lambda: np.zeros(3), lambda it: it.fill(1)),
    "array of objects": (lambda: np.array(["a", None]), lambda it: it.fill("b")),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), lambda it: it.__setitem__(0, 5)),
    "dataframe": (lambda: pd.DataFrame({"a": [1]}), lambda it: it.insert(1, "b", 2)),
    "sparse matrix": (lambda: scipy.sparse.csr_matrix(np.eye(2)), lambda it: it.data.fill(3)),
}


def digest(value):
    return Digester().of(value)


@pytest.mark.parametrize("name", CASES)
def test_a_change_to_a_copy_is_noticed_and_made_to_the_original(name):
    make, change = CASES[name]
    original = make()
    parcel = pack(original, Packing({}, track=True), dict).loose(snapshot=True)
    copy, sent = unpack_loose(parcel, scope.Scope({}), {}.__getitem__)
    watch = Watch(set(map(id, sent))).add([copy])
    assert digest(copy) == digest(original) and watch.deltas() == []
    change(copy)
    assert digest(copy) != digest(original)
    [(changed, content, attributes)] = watch.deltas()
    apply_delta(original, content, attributes)
    assert changed is copy and digest(original) == digest(copy)
