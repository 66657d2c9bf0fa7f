"""Cells as people write them, with `%%parallel` and without. It exits with 1 if a target is missed.

Arguments choose the rows whose titles hold them.
"""

import statistics
import sys
from typing import NamedTuple

from kernel import kernel

SETUP = """
import itertools, random
# pandarallel imports these by names that pandas 3.1 has changed.
for kind in ("Expanding", "Rolling"):
    setattr(getattr(pd.core.window, kind.lower()), f"{kind}Groupby", getattr(pd.api.typing, f"{kind}GroupBy"))
from pandarallel import pandarallel
pandarallel.initialize(nb_workers=2, verbose=0)

def spin(count):
    # It makes no object: with new integers, its speed would vary by half with the state of the heap.
    total = 1
    for _ in itertools.repeat(None, count):
        total = (total * 3 + 1) % 7
    return total

def seconds_to_spin():
    started = time.perf_counter()
    spin(200_000)
    return time.perf_counter() - started

MILLISECOND = int(200 / min(seconds_to_spin() for _ in range(20)))
rng = np.random.default_rng(0)
rows = pd.DataFrame({"count": range(20_000), "price": rng.random(20_000), "shop": rng.choice(list("abc"), 20_000)})
groups = rows.assign(key=rows["count"] % 2000)
numbers, data = pd.Series(range(1_000_000)), rng.normal(size=500)

def score(row):
    return row["price"] * spin(MILLISECOND // 5) + len(row["shop"])

def summary(group):
    return group["price"].sum() + spin(2 * MILLISECOND)

def trial():
    spin(MILLISECOND // 50)
    return random.random() < 0.7

def frequency(trials):
    return round(sum(trial() for _ in range(trials)) / trials, 1)

def small(x):
    for k in (1, 2, 3):
        x = (x * 31 + k) % 1009
    return x

def chain(steps):
    x = 1
    for _ in range(steps):
        x = small(x)
    return x

def move(x, mean):
    return (x + mean + spin(MILLISECOND // 2)) % 101
"""


class Row(NamedTuple):
    title: str
    cell: str  # it sets `answer`
    most: float  # of the peer's time
    peer: str = "plain Python"
    peers_cell: str = ""


APPLY = "`df.apply(f, axis=1)`, 20,000 mixed rows of 200 µs"
BOOTSTRAP = """
generator, answer = np.random.default_rng(1), []
for _ in range(2000):
    sample = generator.choice(data, len(data))
    answer.append(sample.mean() + spin(2 * MILLISECOND))
"""
STEPS = """
answer = list(range(40))
for step in range(500):
    mean = sum(answer) / len(answer)
    answer = [move(x, mean) for x in answer]
"""
ROWS = [
    Row(APPLY, "answer = rows.apply(score, axis=1)", 1 / 1.7),
    Row(APPLY, "answer = rows.apply(score, axis=1)", 1, "pandarallel", "answer = rows.parallel_apply(score, axis=1)"),
    Row("`Series.apply`, 1,000,000 items of 0.2 µs", "answer = numbers.apply(lambda x: x * 2 + 1)", 1.2),
    Row("`groupby.apply`, 2,000 groups of 2 ms", "answer = groups.groupby('key').apply(summary)", 1 / 1.6),
    Row("A seeded bootstrap, 2,000 draws with 2 ms of work each", BOOTSTRAP, 1 / 1.7),
    Row("A call whose generator makes 100,000 unseeded trials of 20 µs", "answer = frequency(100_000)", 1 / 1.6),
    Row("A call that cannot be shared, with 1,000,000 calls of a small helper", "answer = chain(1_000_000)", 1.05),
    Row("500 steps in time, each with 40 items of 0.5 ms", STEPS, 1 / 1.6),
]


def measure(notebook, row, options="-n 2", rounds=5):
    """They take turns, and must agree."""
    times, cells = ([], []), (f"%%parallel {options}\n{row.cell}", row.peers_cell or row.cell)
    for number in range(rounds):
        answers = []
        for seconds, cell in list(zip(times, cells, strict=True))[:: (-1) ** number]:
            seconds.append(notebook.run(cell))
            answers.append(notebook.value("np.asarray(answer).tolist()"))
        assert answers[0] == answers[1]
    ours, theirs = map(statistics.median, times)
    verdict = f"{ours / theirs:.2f}: {'met' if ours / theirs <= row.most else 'MISSED'} (≤ {row.most:.3g})"
    print(f"| {row.title} | {ours:.3g} | {row.peer}: {theirs:.3g} | {verdict} |", flush=True)
    return ours / theirs <= row.most


def main():
    print("| Cell | `%%parallel`, s | The peer, s | Ratio |\n|---|---|---|---|")
    with kernel() as notebook:
        notebook.run(SETUP)
        rows = [row for row in ROWS if all(word in row.title for word in sys.argv[1:])]
        return False in [measure(notebook, row) for row in rows]


if __name__ == "__main__":
    sys.exit(main())
