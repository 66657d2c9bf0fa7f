"""Runs every workload on one peer, in this fresh process, and prints the figures as JSON.

The functions live in `__main__`, as a notebook's do. Every result is checked.
"""

import json
import math
import statistics
import sys
import time

from peers import PEERS, WORKERS


def increment(x):
    return x + 1


def root(x):
    return math.sqrt(x)


def through_helper(x):
    return root(x) + 1


def nap(seconds):
    time.sleep(seconds)
    return seconds


def make_array(i):
    import numpy

    return numpy.full(4_000_000, float(i))


def read_slice(array, i):
    return float(array[i * 2_000_000 : (i + 1) * 2_000_000].sum())


def spin(seconds):
    """Counted in CPU time, since a shared machine's speed drifts by more than the peers differ."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        total = sum(i * i % 7 for i in range(500))
    return total


def timed(run, expected, repeats):
    """The median seconds of `run()`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
        assert result == expected
    return statistics.median(times)


def per_item(peer, fn, count):
    items = list(range(count))
    return timed(lambda: peer.map(fn, items), [fn(x) for x in items], 5) / count * 1e6


def as_loop(count):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "parallel_magics")
    shell.user_ns["items"] = list(range(count))
    cell = "out = []\nfor x in items:\n    out.append(x + 1)\nout"
    expected = list(range(1, count + 1))
    return timed(lambda: shell.run_cell_magic("parallel", f"-n {WORKERS} --quiet", cell), expected, 5) / count * 1e6


def measure(name):
    peer, figures = PEERS[name](), {}
    figures["cold"] = timed(lambda: peer.start() or peer.map(increment, [1]), [2], 1)
    peer.map(nap, [0.2] * 2 * WORKERS)  # until every worker is up
    figures["warm"] = timed(lambda: peer.map(increment, [1, 2]), [2, 3], 201) * 1e3
    count = 2000 if name == "Dask" else 100_000
    figures["tiny"] = per_item(peer, increment, count)

    import numpy

    peer.map(make_array, range(2 * WORKERS))  # the workers import NumPy too
    figures["helper"] = per_item(peer, through_helper, count)
    naps = [0.001] * 184 + [0.1] * 16
    figures["skewed"] = timed(lambda: peer.map(nap, naps), naps, 1) / (sum(naps) / WORKERS)
    # The time includes reading the results, since a mapped result costs nothing until it is read.
    sums = [4e6 * i for i in range(16)]
    figures["results"] = timed(lambda: [each.sum() for each in peer.map(make_array, list(range(16)))], sums, 3)
    if peer.map_with:
        array = numpy.ones(32_000_000)
        repeats = 1 if name == "multiprocess" else 3
        figures["shared"] = timed(lambda: peer.map_with(read_slice, array, list(range(16))), [2e6] * 16, repeats)
    figures["python"] = timed(lambda: peer.map(spin, [0.01] * 200), [spin(0.01)] * 200, 3)
    if name == "parallel-magics":
        figures["tiny x10"] = per_item(peer, increment, 10 * count)
        figures["loop"], figures["loop x10"] = as_loop(count), as_loop(10 * count)
    peer.stop()
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])), file=sys.__stdout__)
