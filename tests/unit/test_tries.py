"""The parts by which a try is checked or undone, each by itself."""

import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from parallel_magics.backends.checks.conflicts import FileConflicts
from parallel_magics.backends.checks.files import ChangedFiles
from parallel_magics.worker.accesses import Use
from parallel_magics.worker.environment import rng
from parallel_magics.worker.tries import twister
from parallel_magics.worker.tries.patterns import Pattern, Recording
from parallel_magics.worker.tries.undo import LOG, Entry, UndoLog, UndoReader

FAR = (twister.WORDS << twister.LEAST_POWER) * 3 + 12_345
SOURCES = {
    "random": (lambda: random.Random(1), lambda source, n: source.getrandbits(32 * n)),
    "RandomState": (lambda: np.random.RandomState(1), lambda source, n: source.bytes(4 * n)),
    "PCG64": (lambda: np.random.default_rng(1), lambda source, n: source.random(n)),
}


@pytest.mark.parametrize("words", [1, 623, 625, FAR])
@pytest.mark.parametrize("name", SOURCES)
def test_to_skip_words_is_the_same_as_to_draw_them(name, words):
    make, draw = SOURCES[name]
    drawn, skipped = make(), make()
    draw(drawn, 5), draw(skipped, 5), draw(drawn, words)
    Pattern(words=words).skip(rng.adapt(skipped), 1)
    assert [skipped.random() for _ in range(700)] == [drawn.random() for _ in range(700)]


def learn_and_skip(item, variables, count):
    """Run one item that draws from `dice`, skip the draws of `count` more, and return the pattern."""
    generator = rng.adapt(variables["dice"])
    start, recording = generator.save(), Recording(generator, variables)
    exec(item, variables)
    recording.stop()
    (pattern := recording.pattern(start, generator.save(), 1)).skip(generator, count)
    return pattern


@pytest.mark.parametrize("item", ["dice.random()", "dice.normal(size=3), dice.integers(5)", "dice.shuffle([1, 2, 3])"])
def test_what_one_item_has_drawn_tells_where_the_tenth_begins(item, monkeypatch):
    monkeypatch.delitem(sys.modules, "numba", raising=False)  # with it, no call is recorded
    variables, plain = {"dice": (source := np.random.default_rng(2))}, {"dice": np.random.default_rng(2)}
    learn_and_skip(item, variables, 9)
    exec(f"for _ in range(10): {item}", plain)
    assert variables["dice"] is source and source.random() == plain["dice"].random()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize(
    ("item", "calls", "is_one_series"),
    [
        ("dice.choice([-1, 1], 5)", 1, True),
        ("dice.choice(np.arange(7), size=(2, 3), replace=True)", 1, True),
        ("dice.choice(3, p=[0.2, 0.3, 0.5]), dice.uniform(2, 3, 4)", 1, True),
        ("[dice.normal(n, 1 + n) for n in range(9)]", 1, True),
        ("[dice.choice(6) for _ in range(9)], dice.normal(size=3), dice.standard_normal()", 2, False),
        ("dice.binomial(50, 0.3), dice.binomial(50, 0.3, 4)", 1, True),
        ("dice.poisson([1, 20])", 1, False),
        ("dice.choice(9, size=4, replace=False)", 1, False),
    ],
)
def test_an_items_calls_are_merged_and_still_skip_the_same_draws(make, item, calls, is_one_series, monkeypatch):
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    variables, plain = {"dice": (source := make(2)), "np": np}, {"dice": make(2), "np": np}
    pattern = learn_and_skip(item, variables, 7999)
    exec(f"for _ in range(8000): {item}", plain)
    assert (len(pickle.loads(pattern.calls)), pattern.is_one_series) == (calls, is_one_series)
    assert source.normal() == plain["dice"].normal()


@pytest.mark.parametrize(
    ("item", "bounds"),
    [
        ("dice.randint(1, 6), dice.choice('ab'), dice.randrange(3, 900, 7)", 3),
        ("dice.randrange(10**30), dice.randrange(1)", 2),
        ("dice.shuffle(list(range(52)))", 51),
        ("dice.sample(range(60), 25), dice.sample('abcd', k=2)", 27),
        ("dice.sample(range(22), 5)", 0),
        ("dice.randint(1, 6), dice.random()", 0),
    ],
)
def test_whole_numbers_are_skipped_without_their_calls(item, bounds, monkeypatch):
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    variables, plain = {"dice": (source := random.Random(2))}, {"dice": random.Random(2)}
    pattern = learn_and_skip(item, variables, 999)
    exec(f"for _ in range(1000): {item}", plain)
    assert len(pattern.bounds) == bounds and source.getstate() == plain["dice"].getstate()


@pytest.mark.parametrize(
    ("first", "second", "meets"),
    [
        (Use.READ, Use.READ, False),
        (Use.READ, Use.REPLACE, True),
        (Use.APPEND, Use.APPEND, True),
        (Use.REPLACE, Use.READ, True),
    ],
)
def test_two_items_meet_at_a_path_if_either_writes_and_they_overlap(first, second, meets):
    for item, begun_after, expected in [(1, 0, meets), (0, 0, False), (1, 1, False)]:
        conflicts = FileConflicts()
        assert conflicts.add(0, "a", first, 0, 0) is None
        assert bool(conflicts.add(item, "a", second, begun_after, begun_after)) == expected


CHANGES = {
    Use.REPLACE: lambda path: path.write_text("new"),
    Use.APPEND: lambda path: path.write_text(path.read_text() + "more"),
    Use.UPDATE: lambda path: path.write_text("Mine"),
    Use.REMOVE: lambda path: path.unlink(),
}


@pytest.mark.parametrize("use", CHANGES)
def test_an_undone_file_has_its_content_and_its_time(tmp_path, use):
    old, new, log = tmp_path / "old", tmp_path / "new", UndoLog(str(tmp_path / "log"))
    old.write_text("mine"), os.utime(old, (1e9, 1e9))
    assert log.add(0, 0, str(old), use, False) and log.add(0, 0, str(new), use, False)
    CHANGES[use](old), new.touch()
    for entry in UndoReader(str(tmp_path / "log")).new_entries():
        entry.undo()
    assert (old.read_text(), old.stat().st_mtime, new.exists()) == ("mine", 1e9, False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's writes")
@pytest.mark.parametrize(("calls", "is_mapped", "counts"), [(0, False, False), (0, True, True), (1, False, True)])
def test_bytes_for_the_disk_count_only_with_a_write_call_or_a_mapped_file(tmp_path, calls, is_mapped, counts):
    """The counters are a stand-in: whether a read changes a file's time of access on disk depends on the moment."""
    code = f"""if True:
        import numpy
        from parallel_magics.worker import actions, messages
        mapped = {is_mapped} and numpy.memmap("m", mode="w+", shape=9)
        actions._writes = iter([actions._Writes(0, 0), actions._Writes({calls}, 4096)]).__next__
        actions.DiskWrites(done := actions.Actions(messages.Permission.ANYTHING, bool)).look(0)
        assert bool(done.lasting) is {counts}
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize("is_restored", [True, False])
def test_only_the_undo_of_a_paths_earliest_change_can_fail(tmp_path, is_restored):
    (path := tmp_path / "log").write_text("1;2;3;")
    files = ChangedFiles(run=0, gives_turns=False, orders_times=False)
    os.mkdir(files.folder)
    with open(os.path.join(files.folder, f"1{LOG}"), "wb") as log:
        for item, existed in enumerate([not is_restored, True, False]):  # the last found no file, and logged that late
            pickle.dump(Entry(item + 1.0, item, 0, str(path), Use.APPEND, existed), log)
    errors = list(files.undo(lambda _: True))
    files.close()
    assert not path.exists() and len(errors) == (not is_restored)
