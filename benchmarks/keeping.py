"""What `keep` costs, and how fast a new kernel reads a store. It exits with 1 if a target is missed."""

import statistics
import sys
import tempfile

from kernel import kernel

SETUP = """
import joblib, psutil, shutil

def spin(n):
    end = time.process_time() + 0.001
    while time.process_time() < end:
        pass
    return n / 7

def square(n):
    return {{"n": n, "square": n * n}}

folder = {folder!r}
pm.map(abs, range(4), workers=2, keep=folder + "/warm")
"""
COSTS = {
    "A map of 2,000 items of 1 ms": ("pm.map(spin, range(2000), workers=2{})", ", keep=folder + '/cost'"),
    "The same as a loop": (
        "%%parallel -n 2{}\nout = []\nfor n in range(2000):\n    value = spin(n)\n    out.append(value)",
        " --keep {folder}/cost",
    ),
}
OURS = "out = pm.map(square, range({0}), workers=2, keep=folder + '/{0}')"
THEIRS = "cached = joblib.Memory(folder + '/joblib', verbose=0).cache(square)\nout = list(map(cached, range(20_000)))"
LARGE = "total = sum(map(len, pm.imap(bytes, [1 << 20] * {}, workers=2, keep=folder + '/large')))"


def row(title, ours, theirs, peer, most):
    verdict = f"{ours / theirs:.3g}: {'met' if ours / theirs <= most else 'MISSED'} (≤ {most})"
    print(f"| {title} | {ours:.3g} | {peer}: {theirs:.3g} | {verdict} |", flush=True)
    return ours / theirs <= most


def cost(notebook, title, cell, option):
    times = {option: [], "": []}
    for number in range(11):
        notebook.run("shutil.rmtree(folder + '/cost', ignore_errors=True)")
        for each in list(times)[:: (-1) ** number]:
            times[each].append(notebook.run(cell.format(each)))
    return row(title, *map(statistics.median, times.values()), "without `keep`", 1.05)


def main():
    print("| Workload | With `keep`, s | The peer, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        with kernel() as notebook:
            notebook.run(setup := SETUP.format(folder=folder))
            met = [cost(notebook, title, *cells) for title, cells in COSTS.items()]
            writing = [notebook.run(OURS.format(items)) / items for items in (20_000, 200_000)]
            notebook.run(f"{THEIRS}\n{LARGE.format(500)}")
        rounds = []
        for _ in range(3):
            with kernel() as notebook:
                notebook.run(setup + "before = psutil.Process().memory_info().rss")
                notebook.run(LARGE.format(1))
                growth = notebook.value("(psutil.Process().memory_info().rss - before) / 1e6")
                rounds.append([notebook.run(cell) for cell in (OURS.format(20_000), THEIRS, OURS.format(200_000))])
                assert notebook.value("pm.snapshot()['jobs'][0]['kept']") == 200_000
    few, theirs, many = map(statistics.median, zip(*rounds, strict=True))
    met.append(row("20,000 kept items, read by a new kernel", few, theirs, "`joblib.Memory`", 0.05))
    print("\n| µs an item | 20,000 items | 200,000 items |\n|---|---|---|")
    print(f"| Running and keeping | {writing[0] * 1e6:.1f} | {writing[1] * 1e6:.1f} |")
    print(f"| Reading | {few / 0.02:.1f} | {many / 0.2:.1f} |")
    print(f"\nTo read one item of a store of 500 MB took {growth:.1f} MB.")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
