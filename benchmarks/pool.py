"""Runs the pool's workloads beside its peers in a real kernel, and prints a Markdown table of medians.

It exits with 1 if a target is missed. Arguments choose the rows whose titles hold them. Run it on an idle machine.
"""

import compileall
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from kernel import HERE, Kernel, kernel, rounded, verdict

OURS = "parallel-magics"
ALL = ["joblib", "multiprocess", "mpire", "ipyparallel", "Dask"]
Measure = Callable[[Kernel], float]


class Row(NamedTuple):
    title: str
    ours: Measure
    peers: dict[str, Measure]  # the fastest counts
    most: float | None  # of its figure
    rounds: int = 5
    setup: str = "pass"


def figure(expression, before="pass"):
    return lambda notebook: notebook.run(before) and notebook.value(expression)


def beside(title, expression, peers, most, ours=OURS, before="pass", **rest):
    """`expression` has `{}` for the peer."""
    mine, *theirs = (figure(expression.format(f"peer({name!r})"), before) for name in (ours, *peers))
    return Row(title, mine, dict(zip(peers, theirs, strict=True)), most, **rest)


def cell(code):
    return lambda notebook: notebook.run(code)


IMPORTS = """
import matplotlib.pyplot as plt, numpy as np
from sklearn.datasets import make_classification
from sklearn.tree import DecisionTreeClassifier
"""
FITS = """
scores = []
for seed in range(24):
    X, y = make_classification(2500, random_state=seed)
    tree = DecisionTreeClassifier(random_state=seed).fit(X, y)
    scores.append(plt.Normalize(0, 2)(tree.score(X, y)))
"""


def first_job(magic, pause):
    def measure(_):
        with kernel("%load_ext parallel_magics") as notebook:
            notebook.run(IMPORTS)
            time.sleep(pause)
            return notebook.run(magic + FITS)

    return measure


def after_imports(title, pause, most):
    return Row(title, first_job("%%parallel -n 2", pause), {"plain Python": first_job("", 0.5)}, most, rounds=3)


TINY = "`x + 1` over 100,000, µs an item"
REDEFINED = "def fresh(x):\n    return x + 1"
FILTER = "likely = {word for word in words if is_likely(word)}"
ROWS = [
    beside("First result from cold, s", "cold({})", ["joblib"], 0.6),
    beside("Map of 2 items, warm, ms", "warm({})", ["multiprocess"], 0.8, rounds=15),
    beside(
        "The same with a warm function of the user's module", "warm_from_module({})", ["multiprocess"], 0.8, rounds=15
    ),
    beside(
        "The first map after a function is redefined, ms",
        "timed(lambda: {}.map(fresh, [1, 2]), [2, 3]) * 1e3",
        ["joblib"],
        1,
        before=REDEFINED,
    ),
    Row(
        "A job inside a loop of steps, ms",
        figure("cost_of_inner_job()"),
        {"a bare pipe": figure("pipe_round_trip()")},
        None,
    ),
    beside(TINY, "per_item({})", ["joblib"], 0.1, rounds=3),
    beside(TINY, "per_item({})", ["ipyparallel"], 0.9, rounds=9),
    beside("Tiny items through a helper, `math` and NumPy", "per_item({}, through_helper)", ["joblib"], 0.2, rounds=3),
    Row(
        "Tiny items in a `%%parallel` loop with `append`",
        figure("as_loop()"),
        {"`pm.map`": figure(f"per_item(peer({OURS!r}))")},
        2,
    ),
    beside("Tiny items by `pm.Pool.map`", "per_item({})", ["`multiprocessing.Pool`"], 1, ours="`pm.Pool`", rounds=9),
    beside(
        "5,000 calls of `pm.Executor.submit`, µs a call",
        "per_item({}, count=5000)",
        ["`ProcessPoolExecutor`"],
        1,
        ours="`pm.Executor`",
    ),
    Row(
        "184 sleeps of 1 ms, then 16 of 100 ms, s",
        figure(f"skewed(peer({OURS!r}))"),
        {"the ideal": lambda _: 0.892},
        1.05,
    ),
    beside("200 items of 10 ms of pure Python, s", "python({})", ALL[:4], 1.03),
    beside("16 results of 32 MB, s", "results({})", ["Dask"], 1),
    beside("16 items that read one array of 256 MB: the first job, s", "array_job({}, 0)", ["joblib"], 1),
    beside("The second job on that array", "array_job({}, 1)", ["joblib"], 0.35),
    beside(
        "16 items that read a list of 1,000,000 dicts: the first job, s",
        "records_job({})",
        ["joblib"],
        0.5,
        before="new_records()",
        rounds=3,
    ),
    beside(
        "The second job on those dicts",
        "records_job({})",
        ["joblib"],
        0.15,
        rounds=3,
        setup=f"new_records(); records_job(peer({OURS!r}))",
    ),
    Row(
        "A worker's memory with those dicts, MB",
        figure(f"megabytes_with_records(peer({OURS!r}))"),
        {"a plain process": figure("megabytes_of_plain_process()")},
        1.3,
        rounds=1,
        setup="new_records()",
    ),
    Row(
        "A filter over a set of 2,500,000 short strings, s",
        cell(f"%%parallel -n 2\n{FILTER}"),
        {"plain Python": cell(FILTER)},
        0.8,
        rounds=3,
        setup="new_words()",
    ),
    after_imports("The first loop of 1 s, 5 s after the imports of scikit-learn and matplotlib, s", 5, 0.75),
    after_imports("The same right after the imports", 0, 1.3),
]


def measure(notebook, row):
    """They take turns, and only the peers of this row are up."""
    notebook.run(row.setup)
    measures = {OURS: row.ours} | row.peers
    figures = {name: [] for name in measures}
    for number in range(row.rounds):
        for name in list(measures)[:: (-1) ** number]:
            figures[name].append(measures[name](notebook))
    notebook.run("stop_all(); records = words = None")
    ours, *theirs = map(statistics.median, figures.values())
    best, name = min(zip(theirs, row.peers, strict=True))
    ratio = verdict(ours / best, row.most) if row.most else rounded(ours / best)
    print(f"| {row.title} | {rounded(ours)} | {name}: {rounded(best)} | {ratio} |", flush=True)
    return not row.most or ours / best <= row.most


def stream_memory(count):
    return float(subprocess.check_output([sys.executable, HERE / "stream_memory.py", str(count)]))


def print_scaling(notebook):
    def by(expression, before="pass"):
        return lambda size: figure(expression.format(ours=f"peer({OURS!r})", size=size), before.format(size=size))(
            notebook
        )

    rows = [
        ("`pm.map` over 100,000 items, µs an item", 100_000, by("per_item({ours}, count={size})")),
        ("`%%parallel` over 100,000 items, µs an item", 100_000, by("as_loop({size})")),
        ("The kernel's peak memory over `pm.imap` of 100,000, MB", 100_000, stream_memory),
        ("A first job on an array of 64 MB, ms a MB", 64, by("array_job({ours}, 0, {size}) / {size} * 1e3")),
        (
            "A first job on 100,000 dicts, µs a dict",
            100_000,
            by("records_job({ours}) / {size} * 1e6", "new_records({size})"),
        ),
    ]
    print("\n| Scaling | At that size | At ten times |\n|---|---|---|")
    for title, size, take in rows:
        medians = (statistics.median(take(each) for _ in range(3)) for each in (size, 10 * size))
        print(f"| {title} | {' | '.join(map(rounded, medians))} |", flush=True)


def main():
    def is_chosen(title):
        return not sys.argv[1:] or any(word in title for word in sys.argv[1:])

    compileall.compile_dir(HERE.parent / "parallel_magics", quiet=1)  # as pip has for the peers
    print("| Workload | Ours | The peer | Ratio |\n|---|---|---|---|")
    with kernel() as notebook:
        notebook.load("workloads.py")
        met = [measure(notebook, row) for row in ROWS if is_chosen(row.title)]
        if is_chosen("Scaling"):
            print_scaling(notebook)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
