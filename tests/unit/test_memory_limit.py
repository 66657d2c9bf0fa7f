"""How many items run at a time when memory is short."""

from parallel_magics.pool.memory_limit import MemoryLimit, MemoryReading

MB = 1 << 20
IDLE = 50


def reading(time, used, total=4000):
    """Each worker's megabytes beyond those of an idle one. None is idle."""
    workers = {n: (IDLE + (each or 0)) * MB for n, each in enumerate(used)}
    running = [n for n, each in enumerate(used) if each is not None]
    return MemoryReading(time, total * MB - sum(workers.values()), total * MB, workers, running)


def test_items_that_fit_are_left_alone():
    memory_limit = MemoryLimit(4)
    assert [memory_limit.look(reading(n / 10, [80 * n] * 4), 1) for n in range(10)] == [[]] * 10
    assert (memory_limit.allowed, memory_limit.fewest) == (4, 4)


def test_one_large_item_holds_others_back_until_it_is_forgotten():
    memory_limit = MemoryLimit(4)
    memory_limit.look(reading(0, [None] * 4), 1)
    assert memory_limit.look(reading(1, [1500, 10, 10, 10]), 1) == [] and memory_limit.allowed == 2
    memory_limit.look(reading(3, [10, 10, None, None]), 1)
    assert memory_limit.allowed == 2
    memory_limit.look(reading(9, [10, 10, None, None]), 1)
    assert (memory_limit.allowed, memory_limit.fewest, memory_limit.item_bytes) == (4, 2, 1500 * MB)


def test_items_that_grow_together_are_stopped_before_memory_runs_out():
    memory_limit, time, size = MemoryLimit(2), 0.0, 0.0
    while not (victims := memory_limit.look(now := reading(time, [int(size)] * 2), 0)):
        time, size = time + memory_limit.next_look, size + 3000 * memory_limit.next_look
    assert victims == [1] and 0 < now.available < 1000 * MB and memory_limit.allowed == 1
    memory_limit.look(reading(time + 1, [40]), 0)
    assert memory_limit.allowed == 1


def test_memory_that_others_take_stops_no_small_item():
    memory_limit = MemoryLimit(2)
    assert [memory_limit.look(reading(n, [5, 5], total=4000 - 390 * n), 1) for n in range(11)] == [[]] * 11
    assert memory_limit.allowed == 2
