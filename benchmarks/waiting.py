"""Loops that wait, beside the code that people write by hand. It exits with 1 if a target is missed."""

import sys

from forms import Row, measure
from kernel import kernel

SETUP = """
import asyncio, concurrent.futures, psutil

def wait(n):
    time.sleep(0.05)
    return n

async def ask(n, seconds=0.05):
    await asyncio.sleep(seconds)
    return n

async def gathered(count, limit):
    async def one(n):
        async with semaphore:
            return await ask(n)

    semaphore = asyncio.Semaphore(limit)
    return await asyncio.gather(*map(one, range(count)))
"""
LOOP = "answer = []\nfor n in range({}):\n    answer.append({})"
ROWS = {
    "--io 100": Row(
        "2,000 waits of 50 ms, `--io 100`",
        LOOP.format(2000, "wait(n)"),
        1.05,
        "`ThreadPoolExecutor.map`",
        "with concurrent.futures.ThreadPoolExecutor(100) as pool:\n    answer = list(pool.map(wait, range(2000)))",
    ),
    "--io 1000": Row(
        "20,000 awaits of 50 ms, `--io 1000`",
        LOOP.format(20_000, "await ask(n)"),
        1.15,
        "`asyncio.gather` under a semaphore",
        "answer = await gathered(20_000, 1000)",
    ),
}
GROWTH = """%%parallel --io {}
process, total = psutil.Process(), 0
before = peak = process.memory_info().rss
for n in range({}):
    total += {}
    if n % 1000 == 0:
        peak = max(peak, process.memory_info().rss)
"""


def growth(notebook, io, items, call):
    """Of the kernel's memory, in MB."""
    notebook.run(GROWTH.format(io, items, call))
    return notebook.value("(peak - before) / 1e6")


def main():
    print("| Cell | `%%parallel`, s | The peer, s | Ratio |\n|---|---|---|---|")
    with kernel() as notebook:
        notebook.run(SETUP)
        met = [measure(notebook, row, options) for options, row in ROWS.items()]
    print("\n| Growth of the kernel's memory, MB | 20,000 items | 200,000 items |\n|---|---|---|")
    for title, io, call in (("Threads", 100, "time.sleep(0.001) or n"), ("Tasks", 1000, "await ask(n, 0.001)")):
        with kernel() as notebook:
            notebook.run(SETUP)
            few, many = (growth(notebook, io, items, call) for items in (20_000, 200_000))
        print(f"| {title} | {few:.1f} | {many:.1f} |", flush=True)
        met.append(many < few + 10)
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
