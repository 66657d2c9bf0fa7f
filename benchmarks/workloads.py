"""Holds one peer. For each workload named on a line of input, it prints a figure on a line of output.

The functions live in `__main__`, as a notebook's do. Every result is checked.
"""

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
    items, repeats = list(range(count)), 3 if count >= 100_000 else 1
    return timed(lambda: peer.map(fn, items), [fn(x) for x in items], repeats) / count * 1e6


def as_loop(count):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.extension_manager.load_extension("parallel_magics")
    shell.user_ns["items"] = list(range(count))
    cell = "out = []\nfor x in items:\n    out.append(x + 1)\nout"
    expected = list(range(1, count + 1))
    return timed(lambda: shell.run_cell_magic("parallel", f"-n {WORKERS} --quiet", cell), expected, 3) / count * 1e6


def cold(peer):
    seconds = timed(lambda: peer.start() or peer.map(increment, [1]), [2], 1)
    peer.map(nap, [0.2] * 2 * WORKERS)  # until every worker is up
    return seconds


def helper(peer, count):
    import numpy

    assert peer.map(make_array, [1] * 2 * WORKERS)[0].dtype == numpy.float64  # the workers import NumPy too
    return per_item(peer, through_helper, count)


def skewed(peer):
    naps = [0.001] * 184 + [0.1] * 16
    return timed(lambda: peer.map(nap, naps), naps, 1) / (sum(naps) / WORKERS)


def results(peer):
    """The time includes reading them, since a mapped result costs nothing until it is read."""
    sums = [4e6 * i for i in range(16)]
    return timed(lambda: [each.sum() for each in peer.map(make_array, list(range(16)))], sums, 3)


def shared(peer):
    import numpy

    array = numpy.ones(32_000_000)
    repeats = 1 if isinstance(peer, PEERS["multiprocess"]) else 3  # it takes ten seconds
    return peer.map_with and timed(lambda: peer.map_with(read_slice, array, list(range(16))), [2e6] * 16, repeats)


def serve(name):
    peer, count = PEERS[name](), 2000 if name == "Dask" else 100_000
    workloads = {
        "cold": lambda: cold(peer),
        "warm": lambda: timed(lambda: peer.map(increment, [1, 2]), [2, 3], 41) * 1e3,
        "tiny": lambda: per_item(peer, increment, count),
        "tiny x10": lambda: per_item(peer, increment, 10 * count),
        "loop": lambda: as_loop(count),
        "loop x10": lambda: as_loop(10 * count),
        "helper": lambda: helper(peer, count),
        "skewed": lambda: skewed(peer),
        "results": lambda: results(peer),
        "shared": lambda: shared(peer),
        "python": lambda: timed(lambda: peer.map(spin, [0.01] * 200), [spin(0.01)] * 200, 1),
    }
    answers, sys.stdout = sys.stdout, sys.stderr  # a peer may print
    for line in sys.stdin:
        print(workloads[line.strip()]() or "", file=answers, flush=True)
    peer.stop()


if __name__ == "__main__":
    serve(sys.argv[1])
