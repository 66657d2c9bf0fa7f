"""Runs the pool's workloads beside its peers, and prints a Markdown table of medians with the targets.

For the long workloads each peer runs alone, since an idle cluster takes CPU time. For the short ones all stay up
and take quick turns, so that a drift in the machine's speed falls on all alike. Run it on an idle machine.
"""

import argparse
import compileall
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from peers import PEERS

HERE = Path(__file__).parent
OURS = "parallel-magics"

# The figure, its title, the most that it may be, and the peer and figure of which that is a multiple.
ROWS = [
    ("cold", "First result from cold, s", 0.6, "joblib", "cold"),
    ("warm", "Map of 2 items, warm, ms", 1, "multiprocess", "warm"),
    ("tiny", "`x + 1` over 100,000, µs an item", 0.1, "joblib", "tiny"),
    ("helper", "The same through a helper and `math.sqrt`, NumPy imported", 0.2, "joblib", "helper"),
    ("loop", "`x + 1` as a `%%parallel` loop with `append`", 0.33, "joblib", "tiny"),
    ("skewed", "184 sleeps of 1 ms, then 16 of 100 ms, ÷ ideal", 1.05, None, None),
    ("results", "16 results of 32 MB, s", 1, "Dask", "results"),
    ("shared", "16 items that read one 256 MB array, s", 1, "joblib", "shared"),
    ("python", "200 items of 10 ms of pure Python, s", 1.05, "the best peer", "python"),
]


def start(name):
    command = [sys.executable, HERE / "workloads.py", name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def measure(names, rounds):
    """For each peer, the median of each figure."""
    figures = {name: defaultdict(list) for name in names}

    def take(name, process, workload):
        print(workload, file=process.stdin)
        if not (line := process.stdout.readline()):
            sys.exit(f"{name} failed at {workload}")
        if line.strip():
            figures[name][workload].append(float(line))

    for number in range(rounds):
        print(f"round {number + 1}", file=sys.stderr)
        for name in names:
            process = start(name)
            for workload in ("cold", "skewed", "python", "results", "shared"):
                take(name, process, workload)
            process.communicate()
    processes = {name: start(name) for name in names}
    for name in names:
        take(name, processes[name], "cold")
    notebook = start(OURS)  # IPython takes over `__main__`, so loops have a process of their own
    for workload in ["warm"] * 5 + ["tiny", "helper"]:
        print(workload, file=sys.stderr)
        for _ in range(rounds):
            if workload == "tiny":
                take(OURS, processes[OURS], "tiny x10")
                take(OURS, notebook, "loop x10")
                take(OURS, notebook, "loop")
            for name in names:
                take(name, processes[name], workload)
    for process in (notebook, *processes.values()):
        process.communicate()
    return {name: {key: statistics.median(each) for key, each in figures[name].items()} for name in names}


def stream_memory(count):
    return float(subprocess.check_output([sys.executable, HERE / "stream_memory.py", str(count)]))


def verdict(medians, figure, most, peer, basis):
    """The target's cell of the table, and whether it is met."""
    others = {name: each[basis] for name, each in medians.items() if name != OURS and basis in each}
    others["the best peer"] = min(others.values(), default=None)
    if peer and not others.get(peer):
        return "not compared", True
    ratio = medians[OURS][figure] / (others[peer] if peer else 1)
    against = f" of {peer}" if peer else ""
    return f"{ratio:.3g}{against}: {'met' if ratio <= most else 'MISSED'} (≤ {most})", ratio <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", default=[name for name in PEERS if name != OURS], choices=PEERS)
    options = parser.parse_args()
    compileall.compile_dir(HERE.parent / "parallel_magics", quiet=1)  # as pip has for the peers
    medians = measure([OURS, *options.peers], options.rounds)
    print(f"| Workload | {' | '.join(medians)} | Target |\n{'|---' * (len(medians) + 2)}|")
    all_met = True
    for figure, title, *target in ROWS:
        cells = [f"{float(f'{each[figure]:.3g}'):,g}" if figure in each else "" for each in medians.values()]
        text, met = verdict(medians, figure, *target)
        all_met &= met
        print(f"| {title} | {' | '.join(cells)} | {text} |")
    ours, memory = medians[OURS], [stream_memory(count) for count in (100_000, 1_000_000)]
    print("\n| Scaling | 100,000 items | 1,000,000 items |\n|---|---|---|")
    print(f"| `pm.map`, µs an item | {ours['tiny']:.2f} | {ours['tiny x10']:.2f} |")
    print(f"| `%%parallel`, µs an item | {ours['loop']:.2f} | {ours['loop x10']:.2f} |")
    print(f"| The kernel's peak memory over `pm.imap`, MB | {memory[0]:.0f} | {memory[1]:.0f} |")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
