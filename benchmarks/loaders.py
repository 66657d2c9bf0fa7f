"""Loaders: ours beside the stock ones, and the cost of watching. It exits with 1 if a target is missed."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from fastai.vision.all import CategoryBlock, DataBlock, ImageBlock, IndexSplitter, set_seed
from IPython import get_ipython
from kernel import exit_after_running_in_kernel
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import parallel_magics as pm

WATCHING_TARGET = 20  # µs a batch


class Floats(Dataset):
    def __len__(self):
        return 2048

    def __getitem__(self, i):
        return torch.full((3, 224, 224), float(i)), i


class Dicts(Dataset):
    def __len__(self):
        return 6400

    def __getitem__(self, i):
        return {name: torch.full((128,), i) for name in "abcdef"}


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return self.rows[i]


class Photos(Dataset):
    def __init__(self, files):
        self.files = files
        self.transform = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        return self.transform(Image.open(self.files[i]).convert("RGB")), i


def pictures(folder, suffix, size):
    """Smooth noise, which decodes about as slowly as a photograph."""
    rng, files = np.random.default_rng(0), [folder / f"{i % 2}_{i}.{suffix}" for i in range(1024)]
    for file in files:
        coarse = rng.integers(0, 255, (size[1] // 6, size[0] // 6, 3), dtype="u1")
        Image.fromarray(coarse).resize(size, Image.BICUBIC).save(file, quality=90)
    return files


def torch_loader(dataset, batch):
    return lambda **options: DataLoader(dataset, batch, shuffle=True, **options)


def fastai_loader(files):
    block = DataBlock((ImageBlock, CategoryBlock), get_y=lambda file: file.name[0], splitter=IndexSplitter([]))
    return lambda **options: block.dataloaders(files, bs=64, **options).train


def workloads(folder):
    stored = [Dicts()[i] for i in range(6400)]
    yield "2,048 cheap 3×224×224 floats, batch 32", lambda: torch_loader(Floats(), 32), 4  # noqa: RUF001
    yield "6,400 dicts of six 128-element tensors, batch 16", lambda: torch_loader(Dicts(), 16), 4
    yield "The same dicts, kept in a list", lambda: torch_loader(stored, 16), 4
    yield "The same list of dicts, inside a `Dataset`", lambda: torch_loader(Rows(stored), 16), 1
    name = "1,024 JPEGs of 500×375, random crop to 224, batch 32"  # noqa: RUF001
    yield name, lambda: torch_loader(Photos(pictures(folder, "jpg", (500, 375))), 32), 1.3
    yield "fastai, 1,024 PNGs of 32 px, batch 64", lambda: fastai_loader(pictures(folder, "png", (32, 32))), 1.25


def parts(batch):
    return batch.values() if isinstance(batch, dict) else batch


def epoch(loader):
    """Samples a second. A value of each row is read, as a model would map every page."""
    started, samples = time.perf_counter(), 0
    for batch in loader:
        first = next(iter(parts(batch))).as_subclass(torch.Tensor)
        first.view(-1)[::1024].sum()
        samples += len(first)
    return samples / (time.perf_counter() - started)


def checksums(make, wrap):
    set_seed(0)
    return [float(part.double().sum()) for batch in wrap(make(num_workers=2)) for part in parts(batch)]


def row(name, make, target, rounds):
    assert checksums(make, pm.loader) == checksums(make, lambda loader: loader), name
    loaders = [
        pm.loader(make(num_workers=2)),
        make(num_workers=2),
        make(num_workers=2, persistent_workers=True),
        make(num_workers=0),
    ]
    rates = [[epoch(loader) for loader in loaders] for _ in range(rounds + 1)][1:]
    ours, stock, persistent, alone = map(statistics.median, zip(*rates, strict=True))
    ratio = ours / max(stock, persistent)
    verdict = f": {'met' if ratio >= target else 'MISSED'} (≥ {target})"
    print(
        f"| {name} | {ours:,.0f} | {stock:,.0f} | {persistent:,.0f} | {alone:,.0f} | {ratio:.2f}{verdict} |", flush=True
    )
    return ratio >= target


def watching(rounds):
    """The CPU time of the thread that iterates, before the hooks go in and after."""

    def cost(workers):
        loader, times = DataLoader(range(300), 1, num_workers=workers, collate_fn=tuple), []
        for _ in range(10 * rounds):
            batches = iter(loader)
            started = time.thread_time()
            for _ in range(300):
                next(batches)
            times.append((time.thread_time() - started) / 300 * 1e6)
        return statistics.median(times)

    get_ipython().run_line_magic("loaders", "off")
    before = [cost(workers) for workers in (0, 2)]
    get_ipython().run_line_magic("loaders", "on")
    added = [cost(workers) - plain for workers, plain in zip((0, 2), before, strict=True)]
    met = max(added) <= WATCHING_TARGET
    verdict = f"{'met' if met else 'MISSED'} (≤ {WATCHING_TARGET})"
    print(f"Watching adds {added[0]:.1f} µs a batch with no workers, and {added[1]:.1f} µs with two: {verdict}\n")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a word of the workload's name")
    given = parser.parse_args()
    met = [watching(given.rounds)] if given.only in "watching" else []
    print("| Workload | pm.loader | Stock | Persistent | No workers | ÷ the better stock |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, prepare, target in workloads(Path(folder)):
            if given.only in name:
                met.append(row(name, prepare(), target, given.rounds))
    return not all(met)


exit_after_running_in_kernel("loaders.py", main)
