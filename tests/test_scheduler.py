"""The scheduler alone, against simulated workers."""

from collections import Counter

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from parallel_magics.pool import scheduler as s
from parallel_magics.worker.lanes import UNCLAIMED


class Simulation:
    """Workers that follow the lanes' protocol, one item at a move."""

    def __init__(self, workers):
        self.scheduler, self.now = s.Scheduler(), 0.0
        self.queues = {}  # for each worker, its chunks with their state
        self.started, self.finished, self.lost, self.killed = Counter(), Counter(), Counter(), []
        self.handle(s.Resized(workers))

    def handle(self, event):
        answers = []
        for action in self.scheduler.handle(event, self.now):
            match action:
                case s.Start(worker):
                    self.queues[worker] = []
                    answers.append(s.WorkerReady(worker))
                case s.Send(place, chunk):
                    held = {"place": place, "chunk": chunk, "next": chunk.start, "limit": chunk.stop}
                    self.queues[place[0]].append(held | {"running": UNCLAIMED})
                case s.Trim(place, limit):
                    [held] = [each for each in self.queues[place[0]] if each["place"] == place]
                    held["limit"] = min(held["limit"], limit)
                    answers.append(s.Trimmed(place, limit, held["running"]))
                case s.Lose(_, chunk, index):
                    self.lost[chunk.job, index] += 1
                case s.Kill(worker):
                    self.killed.append(worker)
        for answer in answers:
            self.handle(answer)

    def advance(self, worker):
        """Finish the running item, and start the next."""
        if not self.queues.get(worker):
            return
        held = self.queues[worker][0]
        chunk = held["chunk"]
        if held["running"] == held["next"]:
            self.finished[chunk.job, held["next"]] += 1
            held["next"] += 1
            self.handle(s.Reported(held["place"], 1, ended=False))
        index = held["next"]
        inside_block = index > chunk.start and (index - chunk.origin) % chunk.block
        if index < chunk.stop and (inside_block or index < held["limit"]):
            held["running"] = index
            self.started[chunk.job, index] += 1
        else:
            self.queues[worker].pop(0)
            self.handle(s.Reported(held["place"], 0, ended=True))

    def die(self, worker):
        if worker in self.queues:
            running = {each["place"][1]: each["running"] for each in self.queues.pop(worker)}
            self.handle(s.WorkerExited(worker, running))
            self.tick(0)

    def tick(self, seconds):
        self.now += seconds
        self.handle(s.Tick({each["place"]: each["running"] for queue in self.queues.values() for each in queue}))

    def submit(self, job, start, stop, block=1):
        self.handle(s.Submitted(s.Chunk(job, start, stop, start, block)))


moves = st.one_of(
    st.tuples(st.just("submit"), st.integers(0, 1), st.integers(1, 12), st.integers(1, 4)),
    st.tuples(st.sampled_from(["advance"] * 4 + ["die"]), st.integers(0, 2)),
    st.tuples(st.just("tick"), st.sampled_from([0.001, 0.01])),
    st.tuples(st.just("resize"), st.integers(1, 3)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
)


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(moves, min_size=10, max_size=60))
def test_each_wanted_item_ends_exactly_once(script):
    pool, taken, cancelled_from = Simulation(3), [0, 0], None
    for name, *arguments in script:
        if name == "submit":
            job, count, block = arguments
            if job == 0 or cancelled_from is None:
                pool.submit(job, taken[job], taken[job] + count, block)
                taken[job] += count
        elif name == "resize":
            pool.handle(s.Resized(*arguments))
        elif name == "cancel":
            cancelled_from = min(arguments[0], 99 if cancelled_from is None else cancelled_from)
            pool.handle(s.Cancelled(1, cancelled_from))
        else:
            getattr(pool, name)(*arguments)
    for _ in range(2000):
        for worker in [worker for worker, queue in pool.queues.items() if queue]:
            pool.advance(worker)
    ended = pool.finished + pool.lost
    wanted = [(0, i) for i in range(taken[0])] + [(1, i) for i in range(taken[1])][:cancelled_from]
    assert all(ended[item] == 1 for item in wanted) and set(pool.started.values()) <= {1}
    assert pool.scheduler.chunks_of(0) == pool.scheduler.chunks_of(1) == 0


def test_an_idle_worker_takes_all_that_waits_behind_a_slow_item():
    pool = Simulation(2)
    pool.submit(0, 0, 50)
    pool.advance(0)
    for _ in range(100):
        pool.tick(s.STEAL_AFTER * 1.1)
        pool.advance(1)
    assert sorted(index for _, index in pool.finished) == list(range(1, 50))


def test_a_worker_that_ignores_an_interrupt_is_killed_after_the_grace():
    pool = Simulation(1)
    pool.submit(0, 0, 5)
    pool.advance(0)
    pool.handle(s.Cancelled(0))
    assert pool.scheduler.next_tick() == s.GRACE
    pool.tick(s.GRACE * 0.9)
    assert pool.killed == []
    pool.tick(s.GRACE * 0.2)
    pool.die(0)
    assert pool.killed == [0] and not pool.lost and pool.scheduler.chunks_of(0) == 0


def test_a_worker_whose_chunk_was_taken_back_is_not_busy():
    pool = Simulation(1)
    pool.submit(0, 0, 5)
    assert list(pool.scheduler.running()) == [0]
    pool.handle(s.Cancelled(0))
    assert pool.queues[0] and pool.scheduler.running() == {}
