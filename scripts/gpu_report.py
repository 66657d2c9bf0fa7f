#!/usr/bin/env python3
"""Reports on this machine: the `gpu` tests, workers' GPU memory beside nvidia-smi's, ranks and the speed-up.

It runs from the clone, installs nothing and needs no network. It exits with 1 if a part has failed.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("dill", "multiprocess", "psutil", "threadpoolctl")
WORKERS = (1, 2, 4, 8, 16)
MB = 1 << 20


def smi(query):
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    text = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    return [[field.strip() for field in line.split(",")] for line in text.splitlines() if line.strip()]


def has(module):
    return importlib.util.find_spec(module) is not None


def why_no_gpu():
    if not shutil.which("nvidia-smi"):
        return "there is no nvidia-smi, and so no GPU"
    if not has("torch"):
        return "torch is not installed"
    check = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return "torch sees no GPU" if subprocess.run(check, capture_output=True, timeout=60).returncode else None


def tests(_):
    if not has("pytest"):
        return print("Skipped: pytest is not installed.")
    import pytest

    sys.exit(pytest.main(["-m", "gpu", "-q", "-rA", "-p", "no:cacheprovider", "tests/torch/test_real_gpus.py"]))


def memory_table(rows, apps):
    """`apps` are nvidia-smi's: a pid and MiB each. In many containers its pids are not those that we see."""
    theirs = dict(apps)
    yield "| Worker | pid | Allocated, MiB | Ours, MiB | Source | nvidia-smi, MiB |\n|---|---|---|---|---|---|"
    for row in rows:
        known = [each["memory_bytes"] for each in row["gpus"] if each["memory_bytes"] is not None]
        ours, sources = round(sum(known) / MB) if known else "-", ", ".join(each["source"] for each in row["gpus"])
        used = theirs.pop(str(row["pid"]), "not listed")
        yield f"| {row['index']} | {row['pid']} | {256 * (row['index'] + 1)} | {ours} | {sources or '-'} | {used} |"
    if theirs:
        yield f"\nnvidia-smi also lists: {', '.join(f'{used} MiB for pid {pid}' for pid, used in theirs.items())}."


def memory(_):
    import parallel_magics as pm

    def allocate():
        import torch

        return torch.ones(256 * MB * (pm.current_worker().index + 1), dtype=torch.uint8, device="cuda")

    held, seen = pm.per_worker(allocate), set()
    while len(seen) < 4:
        seen.update(pm.map(lambda _: (held(), time.sleep(1), os.getpid())[2], range(4), workers=4, gpus="all", chunk=1))
    time.sleep(5)  # a figure from torch is up to 2 s old
    rows = [row for row in pm.snapshot()["workers"] if row["role"] == "pool"]
    print(*memory_table(rows, smi("compute-apps=pid,used_memory")), sep="\n")
    sys.exit(not all(row["gpus"] for row in rows))


def launch(_):
    import torch
    import torch.distributed as dist

    import parallel_magics as pm

    def add_up():
        dist.all_reduce(value := torch.ones(1, device="cuda"))
        return value.item()

    torch.ones(1, device="cuda")  # after this a fork could not use CUDA
    for ranks in range(1, min(2, torch.cuda.device_count()) + 1):
        started = time.perf_counter()
        assert pm.launch(add_up, ranks=ranks, gpus="all") == [ranks] * ranks
        print(f"- {ranks} of {torch.cuda.device_count()} GPUs, through NCCL: {time.perf_counter() - started:.1f} s")


def speed(options):
    import parallel_magics as pm

    def work(n):
        return sum(k * k % (n + 2) for k in range(100_000))

    def timed(run):
        started = time.perf_counter()
        assert run(items) == expected
        return time.perf_counter() - started

    items, started = range(options.items), time.perf_counter()
    expected = [work(n) for n in items]
    serial = time.perf_counter() - started
    print(f"{len(items)} items of pure Python take {serial:.2f} s in a plain loop. Pools are warm; medians of 3.\n")
    if not has("joblib"):
        print("joblib is not installed, so its column is skipped.\n")
    print("| Workers | parallel-magics | joblib |\n|---|---|---|")
    for count in WORKERS:
        runs = [lambda some, count=count: pm.map(work, some, workers=count, progress=False)]
        if has("joblib"):
            from joblib import Parallel, delayed

            runs.append(lambda some, count=count: Parallel(count)(map(delayed(work), some)))
        for run in runs:
            run(range(4 * count))
        rounds = [list(map(timed, runs)) for _ in range(3)]
        gains = [f"{serial / statistics.median(times):.2f}" for times in zip(*rounds, strict=True)]
        print(f"| {count} | {' | '.join([*gains, '-'][:2])} |", flush=True)


# Each part runs in a process of its own, under a limit. Together they stay under ten minutes.
PARTS = {
    "tests": ("The gpu tests", tests, 240),
    "memory": ("Each worker's GPU memory", memory, 80),
    "launch": ("Ranks, after this process has used CUDA", launch, 60),
    "speed": ("Speed-up over a plain loop", speed, 180),
}


def run_part(name, seconds):
    """Returns whether it has passed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-u", Path(__file__).resolve(), *sys.argv[1:], "--part", name]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, start_new_session=True) as part:
        try:
            return part.wait(seconds) == 0
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(part.pid, signal.SIGKILL)
            if isinstance(reason, KeyboardInterrupt):
                raise
            print(f"Stopped after {seconds} s.")
            return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=512, help="of about 8 ms each, for the speed-up")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        return PARTS[options.part][1](options)
    if missing := [name for name in NEEDED if not has(name)]:
        return f"This Python lacks {', '.join(missing)}. Install {'them' if missing[1:] else 'it'} first."
    sys.stdout.reconfigure(line_buffering=True)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "joblib") if has(name)]
    print("# parallel-magics on this machine\n")
    print(", ".join([f"Python {platform.python_version()}", *versions, f"{len(os.sched_getaffinity(0))} CPUs"]))
    if not (why := why_no_gpu()):
        for name, size, driver in smi("gpu=name,memory.total,driver_version"):
            print(f"{name}, {size} MiB, driver {driver}")
        if not has("pynvml"):
            why = "nvidia-ml-py is not installed"
    failed = []
    for name, (title, _, seconds) in PARTS.items():
        print(f"\n## {title}\n")
        if why and name != "speed":
            print(f"Skipped: {why}.")
        elif not run_part(name, seconds):
            failed.append(title)
    return f"\nFailed: {'; '.join(failed)}." if failed else None


if __name__ == "__main__":
    sys.exit(main())
