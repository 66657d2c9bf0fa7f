"""How busy a large cluster stays, by the cost of an item. Only the scheduler and the pacing are real."""

import argparse
import heapq
import itertools
import random
from collections import defaultdict, deque

from parallel_magics.backends.dask.cluster import CHUNK_COST
from parallel_magics.jobs.input.pace import Pace
from parallel_magics.pool import events
from parallel_magics.pool.scheduler import Scheduler


class Cluster:
    """Every message, either way, takes its turn at one hub for half of a chunk's cost, and then the latency."""

    def __init__(self, workers, latency, item_seconds, items):
        self.workers, self.latency, self.item_seconds, self.items = workers, latency, item_seconds, items
        self.scheduler, self.pace = Scheduler(), Pace(workers, None, None, CHUNK_COST)
        self.now = self.hub_free = self.busy = 0.0
        self.taken = self.done = self.open = 0
        self.events, self.order, self.rng = [], itertools.count(), random.Random(0)
        self.queues = defaultdict(deque)

    def later(self, seconds, *call):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), call))

    def send(self, *call):
        self.hub_free = max(self.now, self.hub_free) + CHUNK_COST / 2
        self.later(self.hub_free - self.now + self.latency, *call)

    def handle(self, event):
        for action in self.scheduler.handle(event, self.now):
            if isinstance(action, events.Start):
                self.later(0, self.handle, events.WorkerReady(action.worker))
            elif isinstance(action, events.Send):
                self.send(self.arrive, action.place, action.chunk)

    def top_up(self):
        while self.open < self.pace.chunks_wanted and self.taken < self.items:
            start = self.taken
            self.taken = min(self.items, start + self.pace.chunk_size(self.items - start))
            self.open += 1
            self.handle(events.Submitted(events.Chunk(0, start, self.taken, start, 1)))

    def arrive(self, place, chunk):
        self.queues[place[0]].append((place, chunk.stop - chunk.start))
        if len(self.queues[place[0]]) == 1:
            self.begin(place[0])

    def begin(self, worker):
        count = self.queues[worker][0][1]
        seconds = count * self.item_seconds * self.rng.uniform(0.9, 1.1)
        self.busy += seconds
        self.later(seconds, self.end, worker, seconds)

    def end(self, worker, seconds):
        self.send(self.report, *self.queues[worker].popleft(), seconds)
        if self.queues[worker]:
            self.begin(worker)

    def report(self, place, count, seconds):
        self.done, self.open = self.done + count, self.open - 1
        self.pace.note_time(count, seconds)
        self.handle(events.Reported(place, count, ended=True))
        self.top_up()

    def run(self):
        """The share of the job's time that workers were busy. No idle worker takes over another's items."""
        self.handle(events.Resized(self.workers))
        self.top_up()
        while self.done < self.items:
            self.now, _, (function, *arguments) = heapq.heappop(self.events)
            function(*arguments)
        return self.busy / (self.now * self.workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=256)
    parser.add_argument("--latency", type=float, default=0.005)
    given = parser.parse_args()
    costs = [1, 0.1, 0.01, 0.001, 0.0002, 0.0001, 0.00005, 0.00002, 0.00001]
    print(
        f"| Work for each worker | {' | '.join(f'{1e3 * cost:g} ms' for cost in costs)} |\n{'|---' * (len(costs) + 1)}|"
    )
    for seconds in (10, 120):
        counts = [round(seconds * given.workers / cost) for cost in costs]
        shares = [Cluster(given.workers, given.latency, *each).run() for each in zip(costs, counts, strict=True)]
        print(f"| {seconds} s | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
