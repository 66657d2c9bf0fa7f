"""The switch, background cells and ranks, each beside what it replaces."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from kernel import kernel, rounded, verdict

QUICK = {
    "a call": "total = sum(range({number}, 60_000))",
    "a loop": "total = {number}\nfor n in range(9000):\n    total += abs(n)",
}
UNSHARED = [
    "state = 1\nfor _ in range(3_000_000):\n    state = (state * 31 + 7) % 1009",
    "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(31)",
    "matrix = np.random.default_rng(0).random((900, 900))\nvalues = np.linalg.eigvalsh(matrix @ matrix.T)",
    "frame = pd.DataFrame({'a': np.arange(3_000_000) % 97})\nsizes = frame.sort_values('a').groupby('a').size()",
]
SWEEP = "scores = [sum(k * k % (n + 2) for k in range(400_000)) + data[n] for n in range(200)]"
TIMED_SWEEP = (
    f"warm = [time.sleep(0.05) for _ in range(4)]\nbegan = time.time()\n{SWEEP}\nseconds = time.time() - began"
)
TRAIN = """
def train():
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    layers = torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 256), []
    for _ in range(600):
        optimizer.zero_grad(), model(batch).mean().backward(), optimizer.step()
        times.append(time.time())
    dist.destroy_process_group()
    return times[0], (times[-1] - times[99]) / 500
"""


def in_turns(rounds, ours, peer):
    pairs = [(ours(), peer()) for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*pairs, strict=True)]


def switch(notebook):
    def timed(position, cells):
        notebook.run(f"%parallel {position}")
        return sum(map(notebook.run, cells))

    numbers = itertools.count()  # each cell's text is new, as in a notebook, so that no cache knows it

    def quick(position, cell):
        return 1e3 * timed(position, [cell.format(number=next(numbers))])

    for kind, cell in QUICK.items():
        on, off = in_turns(200, partial(quick, "on", cell), partial(quick, "off", cell))
        title = f"A cell of 1 ms with {kind} under `%parallel on`, ms with its round trip"
        yield title, on, off, verdict(on - off, 1).replace(":", " ms more:")
    on, off = in_turns(9, lambda: timed("on", UNSHARED), lambda: timed("off", UNSHARED))
    yield "Four cells with nothing to share, s", on, off, verdict(on / off, 1.03)


def background(notebook):
    returned = []

    def timed(options):
        seconds = notebook.run(f"%%parallel -n 2 {options}\n{TIMED_SWEEP}")
        returned.extend([seconds] if options else [])
        return notebook.value("seconds")

    notebook.run("data = np.ones(12_500_000)")
    behind, in_front = in_turns(3, lambda: timed("--background"), lambda: timed(""))
    yield (
        "`--background` with 100 MB, until the next cell can start, s",
        (free := statistics.median(returned)),
        None,
        verdict(free, 0.3),
    )
    yield "The same as a kernel's first job, right after its imports, s", returned[0], None, verdict(returned[0], 0.3)
    yield "The cell's own time, beside the foreground's, s", behind, in_front, verdict(behind / in_front, 1.05)


def ranks(notebook):
    def by_torchrun():
        with tempfile.TemporaryDirectory() as folder:
            ending = "result = train()\nif __import__('os').environ['RANK'] == '0': print(list(result), flush=True)"
            (script := Path(folder) / "train.py").write_text(TRAIN + ending)
            command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
            began = time.time()
            # Its exit status is ignored, since gloo sometimes aborts a rank that has finished and is exiting.
            first, step = json.loads(subprocess.run([*command, script], capture_output=True, check=False).stdout)
        return first - began, 1e3 * step

    def by_launch():
        began = time.time()
        first, step = notebook.value("pm.launch(train, ranks=2)[0]")
        return first - began, 1e3 * step

    notebook.run(f"{TRAIN}\npm.launch(train, ranks=2)")
    ours, peer = zip(*((by_launch(), by_torchrun()) for _ in range(3)), strict=True)
    for n, title, most in (
        (1, "A step of a small model on 2 ranks, ms", 1.03),
        (0, "A second launch, until its first step, s", 0.25),
    ):
        one, other = (statistics.median(each[n] for each in side) for side in (ours, peer))
        yield f"{title}, beside torchrun", one, other, verdict(one / other, most)


def main():
    missed = False
    print("| Workload | Ours | The peer | Ratio |\n|---|---|---|---|")
    with kernel() as notebook:
        for part in [
            each for each in (switch, background, ranks) if each.__name__ in (sys.argv[1:] or [each.__name__])
        ]:
            for title, ours, peer, words in part(notebook):
                print(f"| {title} | {rounded(ours)} | {rounded(peer) if peer else ''} | {words} |", flush=True)
                missed |= "MISSED" in words
    return missed


if __name__ == "__main__":
    sys.exit(main())
