"""The batches in which the kernel runs a loop, and the warm-up's choices by the times that it is told."""

import ast

import pytest

from parallel_magics.loops.candidates.warm_up import Costs, WarmUp
from parallel_magics.loops.runtime.stretches import FromIterator, FromRange

KINDS = pytest.mark.parametrize("batch", [FromRange, lambda numbers, count: FromIterator(iter(numbers), count)])


@KINDS
def test_a_batch_that_is_cut_ends_after_the_running_item(batch):
    stretch, seen = batch(range(20, 0, -2), 6), []
    for number in stretch.items:
        seen.append(number)
        if number == 16:
            stretch.cut()
    assert seen == list(stretch.begun()) == [20, 18, 16]
    assert not stretch.has_met_end()


@KINDS
def test_a_batch_that_is_left_early_tells_what_has_begun(batch):
    stretch = batch(range(10**30), 6)
    assert [next(stretch.items), next(stretch.items)] == list(stretch.begun()) == [0, 1]


@KINDS
@pytest.mark.parametrize(("length", "has_met_end"), [(0, True), (5, True), (7, False)])
def test_a_batch_knows_whether_the_input_has_ended(batch, length, has_met_end):
    stretch = batch(range(length), 6)
    assert list(stretch.items) == list(stretch.begun()) == list(range(min(6, length)))
    assert stretch.has_met_end() == has_met_end


def warmed_up(each):
    warm_up = WarmUp(costs := Costs(ast.parse("[f(x) for x in xs]"), waits=False))
    for count in (1, 1000, 4000):
        warm_up.note(count, count * each)
    return warm_up, costs


@pytest.mark.parametrize(
    ("each", "left", "item", "is_worth"),
    [
        (2e-6, 1_000_000, 7, True),
        (2e-6, 1_000_000, "word", True),
        (2e-6, 100_000, 7, False),
        (1e-6, 10_000_000, 7, False),
        (2e-6, 1_000_000, tuple(range(9)), False),
        (2e-6, 1_000_000, [1, 2], False),
        (6e-6, 30_000, [1, 2], True),
    ],
)
def test_the_quicker_the_items_the_simpler_and_the_more_they_must_be(each, left, item, is_worth):
    assert warmed_up(each)[0].is_worth_a_job(left, item) == is_worth


def test_a_batch_in_which_the_input_ended_does_not_make_its_items_seem_quick():
    warm_up, costs = warmed_up(1.2e-6)
    warm_up.note(16_000, 10 * 1.2e-6)
    warm_up.note_end_in_last_batch()
    assert "take 1.2 µs each" in costs.shortfall
