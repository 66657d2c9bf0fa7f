"""Runs the pool's workloads beside its peers, and prints a Markdown table of medians with the targets.

Each round starts a fresh process for each peer in turn. Run it on an idle machine.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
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


def run(script, *arguments):
    done = subprocess.run([sys.executable, HERE / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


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
    runs = {name: [] for name in [OURS, *options.peers]}
    for number in range(options.rounds):
        for name, figures in runs.items():
            print(f"round {number + 1}: {name}", file=sys.stderr)
            figures.append(run("workloads.py", name))
    medians = {
        name: {key: statistics.median(each[key] for each in figures) for key in figures[0]}
        for name, figures in runs.items()
    }
    print(f"| Workload | {' | '.join(medians)} | Target |\n{'|---' * (len(medians) + 2)}|")
    all_met = True
    for figure, title, *target in ROWS:
        cells = [f"{float(f'{each[figure]:.3g}'):,g}" if figure in each else "" for each in medians.values()]
        text, met = verdict(medians, figure, *target)
        all_met &= met
        print(f"| {title} | {' | '.join(cells)} | {text} |")
    ours, memory = medians[OURS], [run("stream_memory.py", count) for count in (100_000, 1_000_000)]
    print("\n| Scaling | 100,000 items | 1,000,000 items |\n|---|---|---|")
    print(f"| `pm.map`, µs an item | {ours['tiny']:.2f} | {ours['tiny x10']:.2f} |")
    print(f"| `%%parallel`, µs an item | {ours['loop']:.2f} | {ours['loop x10']:.2f} |")
    print(f"| The kernel's peak memory over `pm.imap`, MB | {memory[0]:.0f} | {memory[1]:.0f} |")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
