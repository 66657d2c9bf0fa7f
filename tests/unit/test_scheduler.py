"""The scheduler alone, against simulated workers."""

from collections import Counter

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from parallel_magics.pool import events as s
from parallel_magics.pool.scheduler import GRACE, STEAL_AFTER, Scheduler
from parallel_magics.telemetry.lanes import UNCLAIMED

TIMEOUT = 1.0


class Simulation:
    """Workers that follow the lanes' protocol, one item at a move."""

    def __init__(self, workers, quota=None):
        self.scheduler, self.now = Scheduler(quota), 0.0
        self.queues = {}  # for each worker, its chunks with their state
        self.started, self.finished, self.lost, self.killed = Counter(), Counter(), Counter(), []
        self.cut_short = Counter()  # begun, and then stopped with no report
        self.timed_out, self.dismissed, self.began = [], set(), {}
        self.handle(s.Resized(workers))

    def held(self, place):
        [held] = [each for each in self.queues[place[0]] if each["place"] == place]
        return held

    def handle(self, event):
        answers = []
        for action in self.scheduler.handle(event, self.now):
            match action:
                case s.Start(worker):
                    self.queues[worker] = []
                    answers.append(s.WorkerReady(worker))
                case s.Send(place, chunk):
                    assert place[0] not in self.dismissed
                    held = {"place": place, "chunk": chunk, "next": chunk.start, "limit": chunk.stop}
                    self.queues[place[0]].append(held | {"running": UNCLAIMED, "interrupted": False})
                case s.Trim(place, limit):
                    self.held(place)["limit"] = min(self.held(place)["limit"], limit)
                    answers.append(s.Trimmed(place, limit, self.held(place)["running"]))
                case s.Expire(place):
                    held = self.held(place)
                    assert self.now - self.began[held["chunk"].job, held["running"]] >= TIMEOUT - 1e-9
                case s.Interrupt(place):
                    self.held(place)["interrupted"] = True
                case s.Lose(chunk, items, timed_out):
                    self.lost.update((chunk.job, index) for index in items)
                    self.timed_out += items if timed_out else []
                    answers.append(s.Resized(self.scheduler.size))
                case s.Kill(worker):
                    self.killed.append(worker)
                case s.Dismiss(worker):
                    self.dismissed.add(worker)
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
            held["running"], self.began[chunk.job, index] = index, self.now
            self.started[chunk.job, index] += 1
        else:
            self.end_chunk(worker, s.Reported(held["place"], 0, ended=True))

    def end_chunk(self, worker, event):
        held = self.queues[worker].pop(0)
        self.cut_short[held["chunk"].job, held["running"]] += held["running"] == held["next"]
        self.handle(event)

    def obey(self, worker):
        if self.queues.get(worker) and (held := self.queues[worker][0])["interrupted"]:
            self.end_chunk(worker, s.Reported(held["place"], 0, ended=True))

    def fail_to_load(self, worker):
        if self.queues.get(worker) and (held := self.queues[worker][0])["running"] == UNCLAIMED:
            self.end_chunk(worker, s.Abandoned(held["place"]))

    def die(self, worker):
        if worker in self.queues:
            self.dismissed.discard(worker)
            queue = self.queues.pop(worker)
            self.cut_short.update(
                (each["chunk"].job, each["next"]) for each in queue if each["running"] == each["next"]
            )
            suspects = {each["place"][1]: range(each["running"], each["running"] + 1) for each in queue}
            self.handle(s.WorkerExited(worker, suspects))

    def tick(self, seconds):
        self.now += seconds
        self.handle(s.Tick({each["place"]: each["running"] for queue in self.queues.values() for each in queue}))

    def submit(self, job, start, stop, block=1, timeout=None):
        self.handle(s.Submitted(s.Chunk(job, start, stop, start, block, timeout=timeout)))


workers, jobs = st.integers(0, 2), st.integers(0, 1)


class AnyOrderOfFaults(RuleBasedStateMachine):
    @initialize(quota=st.sampled_from([None, None, None, 1, 2]))
    def start(self, quota):
        self.pool, self.taken, self.wanted = Simulation(3, quota), [0, 0], [999, 999]

    @rule(job=jobs, count=st.integers(1, 12), block=st.integers(1, 4), timeout=st.sampled_from([None, TIMEOUT]))
    def submit(self, job, count, block, timeout):
        if self.wanted[job] == 999:
            self.pool.submit(job, self.taken[job], self.taken[job] + count, block, timeout)
            self.taken[job] += count

    @rule(worker=workers, moves=st.integers(1, 3))
    def advance(self, worker, moves):
        for _ in range(moves):
            self.pool.advance(worker)

    @rule(worker=workers, fault=st.sampled_from(["die", "obey", "fail_to_load"]))
    def fault(self, worker, fault):
        getattr(self.pool, fault)(worker)

    @rule(seconds=st.sampled_from([0.001, 0.01, GRACE, TIMEOUT]))
    def wait(self, seconds):
        self.pool.tick(0)
        self.pool.tick(seconds)

    @rule(size=st.integers(1, 3))
    def resize(self, size):
        self.pool.handle(s.Resized(size))

    @rule(first=st.integers(0, 20))
    def cancel(self, first):
        self.wanted[1] = min(first, self.wanted[1])
        self.pool.handle(s.Cancelled(1, self.wanted[1]))

    @invariant()
    def no_item_ends_twice_or_runs_in_two_places(self):
        pool = self.pool
        assert set((pool.finished + pool.lost).values()) <= {1}
        assert all(count <= 1 + pool.cut_short[item] for item, count in pool.started.items())

    def teardown(self):
        pool = self.pool
        for _ in range(2000):
            for worker in [*pool.killed, *pool.dismissed]:
                pool.die(worker)
            pool.killed.clear()
            if not any(pool.queues.values()):
                break
            for worker in list(pool.queues):
                pool.advance(worker)
        wanted = [(job, index) for job in (0, 1) for index in range(min(self.taken[job], self.wanted[job]))]
        ended = pool.finished + pool.lost
        assert all(ended[item] == 1 for item in wanted)
        assert pool.scheduler.chunks_of(0) == pool.scheduler.chunks_of(1) == 0


def test_each_wanted_item_ends_exactly_once():
    quick = settings(max_examples=300, stateful_step_count=60, deadline=None, database=None)
    run_state_machine_as_test(seed(1)(AnyOrderOfFaults), settings=quick)


def test_a_timeout_costs_the_item_alone_whether_or_not_its_worker_obeys():
    for reaction in ("obey", "die"):
        pool = Simulation(1)
        pool.submit(0, 0, 3, timeout=TIMEOUT)
        pool.advance(0)
        while not pool.held((0, 0))["interrupted"]:
            pool.tick(pool.scheduler.next_tick() - pool.now)
        assert TIMEOUT <= pool.now <= 1.11 * TIMEOUT
        getattr(pool, reaction)(0)
        for _ in range(9):
            pool.advance(0)
        assert pool.timed_out == [0] and list(pool.finished) == [(0, 1), (0, 2)]


def test_an_idle_worker_takes_all_that_waits_behind_a_slow_item():
    pool = Simulation(2)
    pool.submit(0, 0, 50)
    pool.advance(0)
    for _ in range(100):
        pool.tick(STEAL_AFTER * 1.1)
        pool.advance(1)
    assert sorted(index for _, index in pool.finished) == list(range(1, 50))


def test_a_worker_that_ignores_an_interrupt_is_killed_after_the_grace():
    pool = Simulation(1)
    pool.submit(0, 0, 5)
    pool.advance(0)
    pool.handle(s.Cancelled(0))
    assert pool.scheduler.next_tick() == GRACE
    pool.tick(GRACE * 0.9)
    assert pool.killed == []
    pool.tick(GRACE * 0.2)
    pool.die(0)
    assert pool.killed == [0] and not pool.lost and pool.scheduler.chunks_of(0) == 0


def test_a_worker_whose_chunk_was_taken_back_is_not_busy():
    pool = Simulation(1)
    pool.submit(0, 0, 5)
    assert list(pool.scheduler.running()) == [0]
    pool.handle(s.Cancelled(0))
    assert pool.queues[0] and pool.scheduler.running() == {}
