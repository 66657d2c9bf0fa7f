"""Runs many jobs while workers are killed at random. It fails if a result is lost or doubled, or anything leaks."""

import argparse
import gc
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

import parallel_magics as pm

MOST_GROWTH_MB = 15


def work(item):
    index, pause = item
    time.sleep(pause) if pause else None
    return np.full(20_000, index) if index % 50 == 0 else index


def by_retries(items, **options):
    return pm.map(work, items, retries=100, **options)


def by_stream(items, **options):
    return list(pm.imap(work, (item for item in items), retries=100, **options))


def by_unordered_stream(items, **options):
    return sorted(pm.imap(work, items, ordered=False, retries=100, **options), key=np.max)


def by_resuming(items, **options):
    with suppress(pm.WorkerDied):
        return pm.map(work, items, **options)
    while True:
        with suppress(pm.WorkerDied):
            return pm.last_job().resume()


def by_resuming_a_stream(items, **options):
    results, stream = [], pm.imap(work, iter(items), **options)
    while True:
        with suppress(pm.WorkerDied):
            results += stream
            return results
        stream = pm.last_job().resume()


WAYS = [by_retries, by_stream, by_unordered_stream, by_resuming, by_resuming_a_stream]


def kill_workers(chance, stop, tally):
    while not stop.wait(chance.expovariate(1 / 0.08)):
        with suppress(psutil.Error, IndexError, ProcessLookupError):
            workers = [worker for launcher in psutil.Process().children() for worker in launcher.children()]
            os.kill(chance.choice(workers).pid, signal.SIGKILL)
            tally["kills"] += 1


def holdings():
    """The descriptors and memory of this process and of the launcher, which live through it all."""
    pm.map(time.sleep, [0.3] * 2, workers=2, progress=False)
    gc.collect()
    lasting = [psutil.Process(), *psutil.Process().children()]
    return sum(each.num_fds() for each in lasting), sum(each.memory_info().rss for each in lasting) / 1e6


def run_jobs(count, chance, tally):
    stop = threading.Event()
    killer = threading.Thread(target=kill_workers, args=(random.Random(chance.random()), stop, tally), daemon=True)
    killer.start()
    for _ in range(count):
        size = chance.choice([1, 3, 30, 300, 3000])
        items = [(index, chance.choice([0.005, 0.03]) * (chance.random() < 2 / size)) for index in range(size)]
        way = chance.choice(WAYS)
        results = way(items, workers=chance.choice([2, 2, 2, 3]), chunk=chance.choice([None, None, 7]), progress=False)
        if [int(np.max(result)) for result in results] != list(range(size)):
            sys.exit(f"{way.__name__} lost, doubled or misplaced a result among {size}")
        tally["items"] += size
    stop.set()
    killer.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance, tally = random.Random(options.seed), Counter()
    run_jobs(100, chance, Counter())  # caches and the allocator settle
    before, started = holdings(), time.monotonic()
    run_jobs(options.jobs, chance, tally)
    seconds, after = time.monotonic() - started, holdings()
    print(f"{options.jobs:,} jobs, {tally['items']:,} items, {tally['kills']:,} workers killed, {seconds:.0f} s.")
    print("No result was lost or doubled.")
    print(f"Descriptors: {before[0]}, then {after[0]}. Memory: {before[1]:.0f} MB, then {after[1]:.0f} MB.")
    return int(after[0] > before[0] or after[1] > before[1] + MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
