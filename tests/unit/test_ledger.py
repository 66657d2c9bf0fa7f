"""The ledger and the feed alone: items finish, fail and are consumed in any order, across any number of stops."""

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from parallel_magics.errors import Failure
from parallel_magics.jobs.input.feed import Feed
from parallel_magics.jobs.input.packets import Packet
from parallel_magics.jobs.ledger import Ledger
from parallel_magics.transfer.shared import SharedData

ITEMS = [f"item {n}" for n in range(24)]
INPUTS = {"a list": list, "an iterator": iter, "a generator": lambda items: (each for each in items)}
picks = st.integers(0, 99)


def ledger_of(items):
    ledger = Ledger()
    ledger.feed = Feed(items)
    return ledger


def take(ledger, count):
    packet = Packet(start=ledger.feed.taken, block=1, shared=SharedData({}))
    ledger.take(packet, lambda: ledger.feed.fill(packet, count, exact=True))
    return packet


class AnyOrderOfItems(RuleBasedStateMachine):
    @initialize(kind=st.sampled_from(list(INPUTS)))
    def start(self, kind):
        self.ledger = ledger_of(INPUTS[kind](ITEMS))
        self.running, self.finished, self.failed, self.got = [], set(), set(), {}

    @rule(count=st.integers(1, 6))
    def take(self, count):
        if not self.ledger.feed.ended:
            packet = take(self.ledger, count)
            taken = range(packet.start, packet.stop)
            assert list(packet.items) == ITEMS[packet.start : packet.stop]
            assert not {*self.running, *self.finished, *self.failed} & set(taken)
            self.running += taken

    @rule(pick=picks, count=st.integers(1, 4))
    def finish(self, pick, count):
        if self.running:
            start = stop = self.running[pick % len(self.running)]
            packet = self.ledger.packet_of(start)
            while stop in self.running and stop < min(packet.stop, start + count):
                self.running.remove(stop)
                stop += 1
            self.ledger.add_values(packet, start, [packet.item(index).upper() for index in range(start, stop)])
            self.finished.update(range(start, stop))

    @rule(pick=picks)
    def fail(self, pick):
        if self.running:
            index = self.running.pop(pick % len(self.running))
            packet = self.ledger.packet_of(index)
            self.ledger.let_pass(Failure(index, packet.item(index), ValueError()), packet)
            self.failed.add(index)

    @rule(pick=picks, most=st.integers(1, 4))
    def consume(self, pick, most):
        if ranges := list(self.ledger.ranges.values()):
            result_range = ranges[pick % len(ranges)]
            if most < len(result_range.values):
                self.ledger.split(result_range, result_range.start + most, most)
            self.ledger.consume(result_range)
            for index, value in enumerate([] if result_range.failure else result_range.values, result_range.start):
                assert index not in self.got
                self.got[index] = value

    @rule(keep=st.booleans(), again=st.booleans())
    def stop_and_resume(self, keep, again):
        unseen = {index for index, result_range in self.ledger.ranges.items() if result_range.failure}
        self.ledger.pause()
        self.ledger.rewind(keep_results=keep, again=again)
        self.running, self.failed = [], set() if again else self.failed - unseen
        self.finished = self.finished if keep else set(self.got)

    @invariant()
    def the_counts_are_the_models(self):
        ledger = self.ledger
        assert (ledger.done, ledger.failed) == (len(self.finished), len(self.failed))
        assert ledger.waiting == len(self.finished) - len(self.got) and list(ledger.delivered()) == sorted(self.got)

    def teardown(self):
        self.stop_and_resume(keep=True, again=True)
        while not self.ledger.feed.ended:
            self.take(5)
        while self.running:
            self.finish(0, 4)
        while self.ledger.ranges:
            self.consume(0, 4)
        assert self.got == dict(enumerate(map(str.upper, ITEMS)))
        assert (self.ledger.position, self.ledger.bytes, self.ledger.packets) == (len(ITEMS), 0, [])


def test_each_item_is_handed_over_exactly_once():
    quick = settings(max_examples=150, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(1)(AnyOrderOfItems), settings=quick)


def test_an_interrupt_in_packing_loses_no_item_and_spares_the_generator():
    class Slow(list):
        def __reduce__(self):
            if self == [2] and not interrupted:
                interrupted.append(True)
                raise KeyboardInterrupt
            return list, (list(self),)

    interrupted, ledger = [], ledger_of(Slow([n]) for n in range(5))
    with pytest.raises(KeyboardInterrupt):
        take(ledger, 5)
    ledger.rewind()
    assert take(ledger, 9).items == [[n] for n in range(5)] and ledger.feed.error is None


def test_an_interrupt_inside_the_input_ends_it_with_a_message():
    def source():
        yield "first"
        raise KeyboardInterrupt

    ledger = ledger_of(source())
    with pytest.raises(KeyboardInterrupt):
        take(ledger, 5)
    ledger.rewind()
    assert take(ledger, 9).items == ["first"] and "cannot be read on" in str(ledger.feed.error)


def test_after_a_break_later_items_count_for_nothing():
    ledger = ledger_of(ITEMS)
    packet = take(ledger, 6)
    ledger.add_values(packet, 0, ["a", "b"])
    ledger.add_values(packet, 4, ["e"])
    ledger.let_pass(Failure(3, "d", ValueError()), packet)
    ledger.consume(ledger.ranges[0])
    ledger.end_here()
    assert (ledger.done, ledger.failed, ledger.total) == (2, 0, 2)
    ledger.rewind()
    assert take(ledger, 9).items == []
