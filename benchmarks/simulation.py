"""How busy many workers stay, by the cost of an item. Only the scheduler and the pacing are real.

With --check it also runs real workers that only sleep, beside the simulation of them.
"""

import argparse
import heapq
import itertools
import random
import time
from collections import defaultdict, deque
from typing import NamedTuple

import parallel_magics as pm
from parallel_magics.backends.dask.cluster import CALL_COST, chunk_cost
from parallel_magics.jobs.input.pace import Pace
from parallel_magics.pool import events
from parallel_magics.pool.engine import Engine
from parallel_magics.pool.scheduler import Scheduler
from parallel_magics.telemetry.lanes import UNCLAIMED

LOOK = 0.1  # a job that hears nothing looks around so often


class Network(NamedTuple):
    """Messages take turns at one hub, and then the latency. Those that wait for one link go together."""

    workers: int
    per_link: int
    call_seconds: float  # of the hub, for each call either way
    latency: float

    @property
    def chunk_cost(self):
        return chunk_cost(self.per_link) if self.call_seconds else Engine.chunk_cost


class Lease:
    def __init__(self, place, chunk, item_seconds):
        self.place, self.start, self.stop, self.item_seconds = place, chunk.start, chunk.stop, item_seconds
        self.began = None

    def running(self, now):
        if self.began is None:
            return UNCLAIMED
        return min(self.stop - 1, self.start + int((now - self.began) / self.item_seconds))


class Simulation:
    def __init__(self, network, item_seconds, items):
        self.network, self.item_seconds, self.items = network, item_seconds, items
        self.scheduler, self.pace = Scheduler(), Pace(network.workers, None, None, network.chunk_cost)
        self.now = self.hub_free = self.busy = 0.0
        self.taken = self.done = 0
        self.events, self.order, self.rng = [], itertools.count(), random.Random(0)
        self.queues, self.waiting, self.calling = defaultdict(deque), defaultdict(list), set()
        self.leases, self.trims = {}, set()

    def later(self, seconds, *call):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), call))

    def send(self, worker, way, *call):
        link = worker // self.network.per_link, way
        self.waiting[link].append(call)
        if link not in self.calling:
            self.calling.add(link)
            self.later(0, self.call, link)

    def call(self, link):
        if not (calls := self.waiting.pop(link, [])):
            self.calling.remove(link)
            return
        self.hub_free = max(self.now, self.hub_free) + self.network.call_seconds + len(calls) * Engine.chunk_cost / 2
        delay = self.hub_free - self.now + self.network.latency
        for call in calls:
            self.later(delay, *call)
        self.later(delay + self.network.latency, self.call, link)

    def handle(self, event):
        for action in self.scheduler.handle(event, self.now):
            if isinstance(action, events.Start):
                self.later(0, self.handle, events.WorkerReady(action.worker))
            elif isinstance(action, events.Send):
                lease = Lease(action.place, action.chunk, self.item_seconds * self.rng.uniform(0.9, 1.1))
                self.leases[action.place] = lease
                self.send(action.place[0], "out", self.arrive, lease)
            elif isinstance(action, events.Trim) and (lease := self.leases[action.place]) not in self.trims:
                self.trims.add(lease)
                self.send(action.place[0], "out", self.trim, lease, action.limit)

    def top_up(self):
        while self.taken < self.items and self.scheduler.chunks_of(0) < self.pace.chunks_wanted(self.now):
            start = self.taken
            self.taken = min(self.items, start + self.pace.chunk_size(self.items - start))
            self.handle(events.Submitted(events.Chunk(0, start, self.taken, start, 1)))

    def look(self):
        self.top_up()
        if (due := self.scheduler.next_tick()) is not None and due <= self.now:
            self.handle(events.Tick({place: each.running(self.now) for place, each in self.leases.items()}, []))
        self.later(LOOK if due is None else LOOK / 10, self.look)

    def arrive(self, lease):
        self.queues[lease.place[0]].append(lease)
        if len(self.queues[lease.place[0]]) == 1:
            self.begin(lease)

    def begin(self, lease):
        lease.began = self.now
        self.end_in_time(lease)

    def end_in_time(self, lease):
        self.later(
            lease.began + (lease.stop - lease.start) * lease.item_seconds - self.now, self.end, lease, lease.stop
        )

    def trim(self, lease, limit):
        if lease in self.queues[lease.place[0]]:
            running = lease.running(self.now)
            if (stop := max(limit, running + 1)) < lease.stop:
                lease.stop = stop
                if lease.began is not None:
                    self.end_in_time(lease)
            self.send(lease.place[0], "in", self.trimmed, lease, limit, running)

    def trimmed(self, lease, limit, running):
        self.trims.discard(lease)
        self.handle(events.Trimmed(place=lease.place, limit=limit, running=running))

    def end(self, lease, stop):
        if stop == lease.stop:  # else it has been trimmed since
            queue, seconds = self.queues[lease.place[0]], self.now - lease.began
            self.busy += seconds
            self.send(lease.place[0], "in", self.report, queue.popleft(), seconds)
            if queue:
                self.begin(queue[0])

    def report(self, lease, seconds):
        del self.leases[lease.place]
        if count := lease.stop - lease.start:
            self.done += count
            self.pace.note_time(count, seconds)
        self.handle(events.Reported(lease.place, count, ended=True))
        self.top_up()

    def run(self):
        """The share of the job's time that workers were busy."""
        self.handle(events.Resized(self.network.workers))
        self.later(0, self.look)
        while self.done < self.items:
            self.now, _, (function, *arguments) = heapq.heappop(self.events)
            function(*arguments)
        return self.busy / (self.now * self.network.workers)


def simulated(network, item_seconds, seconds):
    return Simulation(network, item_seconds, round(seconds * network.workers / item_seconds)).run()


def nap(seconds):
    started = time.perf_counter()
    time.sleep(seconds * random.uniform(0.9, 1.1))
    return time.perf_counter() - started


def real(workers, item_seconds, seconds):
    pm.map(nap, [0.5] * 2 * workers, workers=workers, progress=False)  # until every worker is up
    started = time.perf_counter()
    slept = pm.map(nap, [item_seconds] * round(seconds * workers / item_seconds), workers=workers, progress=False)
    return sum(slept) / ((time.perf_counter() - started) * workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of work for each worker")
    parser.add_argument("--check", action="store_true")
    given, costs = parser.parse_args(), [1, 0.1, 0.01, 0.001, 0.0001]
    networks = {
        "256 on one machine": Network(256, 1, 0, 0),
        "256 in 16 Dask workers": Network(256, 16, CALL_COST, 0.005),
        "256 in as many Dask workers": Network(256, 1, CALL_COST, 0.005),
        "64 on one machine": Network(64, 1, 0, 0),
    }
    print(f"| Workers | {' | '.join(f'{1e3 * cost:g} ms' for cost in costs)} |\n{'|---' * (len(costs) + 1)}|")
    for name, network in networks.items():
        print(
            f"| {name} | {' | '.join(f'{simulated(network, cost, given.seconds):.1%}' for cost in costs)} |", flush=True
        )
    if given.check:
        print(f"| The same, real | {' | '.join(f'{real(64, cost, given.seconds):.1%}' for cost in costs[:3])} | | |")


if __name__ == "__main__":
    main()
