"""Undoing a patch restores the original, and never removes a patch that someone else made later."""

import itertools
import weakref

import pytest

from parallel_magics.patches import Patches


def adding(letter):
    return lambda usual: lambda *arguments: usual(*arguments) + letter


@pytest.fixture
def cls():
    return type("Library", (), {"word": lambda self: "x"})


def test_an_attribute_that_was_inherited_or_missing_is_removed_again(cls):
    patches, instance, table = Patches(), cls(), {}
    patches.wrap(instance, "word", adding("a"))
    patches.set(table, "key", 1)
    assert (instance.word(), table, patches.are_applied) == ("xa", {"key": 1}, True)
    patches.undo()
    assert (vars(instance), table, patches.are_applied) == ({}, {}, False)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_groups_may_be_undone_in_any_order(cls, order):
    original, groups = cls.word, [Patches() for _ in order]
    for group, letter in zip(groups, "abc", strict=True):
        group.wrap(cls, "word", adding(letter))
    for number in order:
        assert "abc"[number] in cls().word()
        groups[number].undo()
    assert cls.word is original


def test_a_later_patch_stays_and_ours_is_not_applied_twice_under_it(cls):
    original, patches = cls.word, Patches()
    patches.wrap(cls, "word", adding("a"))
    ours = cls.word
    cls.word = theirs = adding("b")(ours)
    patches.undo()
    assert cls.word is theirs
    patches.wrap(cls, "word", adding("a"))
    assert cls().word() == "xab"
    cls.word = ours
    patches.undo()
    assert cls.word is original


def test_a_patch_is_made_again_if_someone_has_put_the_original_back(cls):
    original, patches = cls.word, Patches()
    for _ in range(2):
        cls.word = original
        patches.wrap(cls, "word", adding("a"))
        assert cls().word() == "xa"
    patches.undo()
    assert cls.word is original


def test_a_patch_that_someone_has_replaced_outright_is_forgotten(cls):
    """IPython does this to the `write` of the output streams, after every cell."""
    patches, instance = Patches(), cls()
    patches.wrap(instance, "word", adding("a"))
    instance.word = theirs = lambda: "y"
    patches.undo()
    assert instance.word is theirs
    reference, instance = weakref.ref(instance), None
    assert reference() is None


def test_callbacks_run_once_and_the_latest_first():
    patches, other, calls = Patches(), Patches(), []
    for group, number in (patches, 1), (other, 2), (patches, 3):
        group.on_undo(calls.append, number)
    patches.undo(), patches.undo()
    assert calls == [3, 1]
    other.undo()
