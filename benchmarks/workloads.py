"""The pool's workloads. This file is run as a cell. Each gives a peer's figure, and checks its results."""

import math
import multiprocessing
import os
import random
import statistics
import string
import time

import numpy as np
import own_module
from IPython import get_ipython
from peers import PEERS, WORKERS

import parallel_magics as pm

running = {}


def peer(name):
    if name not in running:
        running[name] = PEERS[name]()
        running[name].start()
        running[name].map(nap, [0.1] * 2 * WORKERS)  # until every worker is up
    return running[name]


def stop_all():
    while running:
        running.popitem()[1].stop()


def increment(x):
    return x + 1


def root(x):
    return math.sqrt(x)


def through_helper(x):
    return root(x) + np.pi


def nap(seconds):
    time.sleep(seconds)
    return seconds


def make_array(i):
    return np.full(4_000_000, float(i))


def read_slice(array, i):
    share = len(array) // 16
    return float(array[i * share : (i + 1) * share].sum())


def read_records(i):
    return sum(record["count"] for record in records[i : i + 1000])


def spin(seconds):
    """Counted in CPU time, since a shared machine's speed drifts by more than the peers differ."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        total = sum(i * i % 7 for i in range(500))
    return total


def timed(run, expected, repeats=1):
    """The median seconds of `run()`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
        assert result == expected
    return statistics.median(times)


def cold(peer):
    peer.stop()
    return timed(lambda: peer.start() or peer.map(increment, [1]), [2])


def warm(peer, fn=increment):
    return timed(lambda: peer.map(fn, [1, 2]), [2, 3], 101) * 1e3


def warm_from_module(peer):
    return warm(peer, own_module.increment)


def per_item(peer, fn=increment, count=100_000):
    items = list(range(count))
    return timed(lambda: peer.map(fn, items), [fn(x) for x in items], 3) / count * 1e6


def as_loop(count=100_000):
    shell, cell = get_ipython(), "out = []\nfor x in numbers:\n    out.append(x + 1)\nout"
    shell.user_ns["numbers"], expected = list(range(count)), list(range(1, count + 1))
    return timed(lambda: shell.run_cell_magic("parallel", f"-n {WORKERS} --quiet", cell), expected, 3) / count * 1e6


def skewed(peer):
    naps = [0.001] * 184 + [0.1] * 16
    return timed(lambda: peer.map(nap, naps), naps)


def python(peer):
    return timed(lambda: peer.map(spin, [0.01] * 200), [spin(0.01)] * 200)


def results(peer):
    """The time includes reading them, since a mapped result costs nothing until it is read."""
    sums = [4e6 * i for i in range(16)]
    return timed(lambda: [each.sum() for each in peer.map(make_array, list(range(16)))], sums)


def array_job(peer, earlier_jobs, megabytes=256):
    array = np.full(megabytes * 125_000, value := float(random.randrange(1000)))
    expected = [value * len(array) / 16] * 16
    times = [timed(lambda: peer.map_with(read_slice, array, range(16)), expected) for _ in range(earlier_jobs + 1)]
    return times[-1]


records = []


def new_records(count=1_000_000):
    global records
    records = [{"count": i, "price": random.random(), "name": f"item {i}"} for i in range(count)]


def records_job(peer):
    return timed(lambda: peer.map(read_records, range(16)), [read_records(i) for i in range(16)])


def own_megabytes(_=None):
    import psutil

    assert pm.current_worker(), "the kernel has run this item"
    return psutil.Process().memory_full_info().uss / 1e6


def megabytes_with_records(peer):
    return max(peer.map(lambda i: read_records(i) and own_megabytes(), range(16)))


def megabytes_of_plain_process():
    import pickle
    import subprocess
    import sys

    code = (
        "import pickle, psutil, sys; r = pickle.load(sys.stdin.buffer); print(psutil.Process().memory_full_info().uss)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(records, 5))) / 1e6


def new_words(count=2_500_000):
    global words
    letters = np.array(list(string.ascii_lowercase))[np.random.default_rng(0).integers(0, 26, (count, 8))]
    words = set(letters.view("U8").ravel().tolist())


def is_likely(word):
    return (
        (sum(letter in "aeiou" for letter in word) > 3 and word[::-1] != word)
        or len(set(word)) < 4
        or sorted(word)[0] > "q"
    )


def echo(link):
    while True:
        link.send(link.recv())


def pipe_round_trip():
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.Process(target=echo, args=[theirs], daemon=True)
    child.start()
    milliseconds = timed(lambda: ours.send([1, 2]) or ours.recv(), [1, 2], 1001) * 1e3
    child.kill()
    return milliseconds


def step(_):
    return nap(0.015) and os.getpid()


def cost_of_inner_job(steps=80):
    """What a step takes beyond the two sleeps that each worker has in it. In the first 30 the workers start."""
    cell = f"""
state, marks = [0] * 4, []
for _ in range({steps}):
    state = [step(x) for x in state]
    marks.append((time.perf_counter(), set(state)))
marks[30:]"""
    times, pids = zip(*get_ipython().run_cell_magic("parallel", "-n 2 --quiet", cell), strict=True)
    assert os.getpid() not in set().union(*pids)
    return (float(np.median(np.diff(times))) - 2 * timed(lambda: step(0), os.getpid(), 11)) * 1e3
