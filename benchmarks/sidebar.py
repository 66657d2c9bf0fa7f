"""Measures what an open sidebar costs: the CPU time of the browser, the server and the kernel, less that with it shut.

It needs the test extra, and Chromium. Run it on an idle machine.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.lab import Lab, Server, launch_browser

MOST_PERCENT = 2
JOB = "import time, parallel_magics as pm\npm.map(time.sleep, [0.5] * {}, workers={}, progress=False)"


def cpu_seconds(server):
    groups = {"server": [server], "kernel": server.children()}
    groups["browser"] = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
    return Counter({name: sum(sum(each.cpu_times()[:2]) for each in group) for name, group in groups.items()})


def percents(lab, seconds):
    """Over one job, from its start."""
    server = psutil.Process(lab.server.process.pid)
    time.sleep(3)
    before = cpu_seconds(server)
    lab.run(0)
    time.sleep(seconds)
    spent = cpu_seconds(server)
    time.sleep(3)
    return Counter({name: 100 * (each - before[name]) / seconds for name, each in spent.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    job = JOB.format(int(2 * options.seconds * options.workers), options.workers)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        server = Server(folder)
        try:
            lab = Lab(server, launch_browser(playwright).new_page(viewport={"width": 1300, "height": 1000}))
            lab.open("cost.ipynb", job)
            lab.command("parallel-magics:open")
            lab.run(0)
            lab.panel.locator(".js-plotly-plot").first.wait_for()
            time.sleep(options.seconds + 15)  # the page has just loaded, and is still compiling and collecting
            cost = Counter()
            for _ in range(options.rounds):
                cost.update(percents(lab, options.seconds))
                lab.command("application:toggle-right-area")
                cost.subtract(percents(lab, options.seconds))
                lab.command("parallel-magics:open")
        finally:
            server.stop()
    total = cost.total() / options.rounds
    parts = ", ".join(f"{name} {spent / options.rounds:.2f}" for name, spent in cost.items())
    print(f"With {options.workers} busy workers, an open sidebar takes {total:.2f}% of a core ({parts}).")
    return int(total > MOST_PERCENT)


if __name__ == "__main__":
    sys.exit(main())
