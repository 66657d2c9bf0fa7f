"""`pm.loader` beside torch's own loader."""

import pytest

SETUP = """
    import collections, ctypes, gc, itertools, multiprocessing, random, socket, warnings, numpy as np, torch
    from torch.utils.data import *
    warnings.simplefilter("ignore")
    class Rows(Dataset):
        def __init__(self, make, length=24): self.make, self.length = make, length
        def __len__(self): return self.length
        def __getitem__(self, i): return self.make(i)
    def noise(i): return torch.rand(2), np.random.rand(2), random.random(), i, get_worker_info().id
    class Shards(IterableDataset):
        def __init__(self, least=5): self.least = least
        def __iter__(self):
            info = get_worker_info()
            return (noise(i) for i in range(self.least + 9 * info.id))
    def plain(batch):
        if isinstance(batch, torch.Tensor): return type(batch), batch.dtype, batch.stride(), batch.tolist()
        if isinstance(batch, np.ndarray): return batch.dtype, batch.tolist()
        if isinstance(batch, dict): return {key: plain(part) for key, part in batch.items()}
        return (type(batch), [plain(part) for part in batch]) if isinstance(batch, list | tuple) else batch
    def ours(dataset, size=4, **options): return pm.loader(DataLoader(dataset, size, num_workers=2, **options))
"""

LOADERS = {
    "shuffled": "Rows(noise), 5, shuffle=True, drop_last=True",
    "persistent": "Rows(noise), 4, shuffle=True, persistent_workers=True, worker_init_fn=lambda n: random.seed(n)",
    "weighted": "Rows(noise), 4, sampler=WeightedRandomSampler(range(24), 30), generator=torch.Generator()",
    "a sampler that draws as it goes": "Rows(noise), batch_sampler=Drawing()",
    "keys of a notebook class": "Rows(lambda key: key.n), 2, sampler=[Key(n) for n in range(9)]",
    "unbatched": "Rows(noise), None, prefetch_factor=1, pin_memory=True",
    "uneven shards": "Shards(), 3",
    # No shard may end in the epoch that is left early: how much torch then prefetches depends on timing.
    "persistent shards": "Shards(14), 3, persistent_workers=True",
    "a pipe": "torch.utils.data.datapipes.iter.IterableWrapper(range(30)).shuffle().sharding_filter(), 4",
    "tensors": "Subset(TensorDataset(torch.rand(40, 2, 3).mT, torch.arange(40)), range(3, 30)), 4, shuffle=True",
    "large and mixed": "Rows(lambda i: {'a': torch.rand(9000).half(), 'k': Key(i), 's': 'x'}, 12), 4",
    "own collate": "Rows(lambda i: np.full(20_000, i), 12), 4, collate_fn=lambda b: (b, default_collate(b)[1:])",
    "stored dicts": "[{'x': torch.rand(2, 3).T, 'n': i, 'w': i / 3} for i in range(1100)], 300, shuffle=True",
    "stored pairs": "Subset([(torch.rand(2).half(), i) for i in range(1100)], range(5, 40)), 8",
    "stored, and unlike": "[(torch.tensor(i), i if i < 1000 else i + 0.5, i > 7) for i in range(1100)], 500",
    "a dataset that counts": "Counting(), 4",
}


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def assert_equal_to_stock(kernel, arguments):
    output = kernel.run(f"""
        Key = collections.namedtuple("Key", "n")
        class Drawing:
            def __iter__(self): return (torch.randint(24, (n,)).tolist() for n in range(1, 9))
        class Counting(Dataset):
            seen = 0
            def __len__(self): return 16
            def __getitem__(self, i):
                self.seen += 1
                return self.seen
        def epochs(wrap):
            torch.manual_seed(3)
            loader = wrap(DataLoader({arguments}, num_workers=2))
            assert type(loader) is DataLoader
            kept = [(batch, torch.rand(1)) for stop in (None, 2, None) for batch in itertools.islice(loader, stop)]
            return plain(kept), torch.rand(1).item()
        assert epochs(pm.loader) == epochs(lambda loader: loader)
    """)
    assert output.stderr == ""


@pytest.mark.parametrize("name", LOADERS)
def test_batches_and_generators_equal_the_stock_loaders(kernel, name):
    assert_equal_to_stock(kernel, LOADERS[name])


def test_spawned_workers_give_the_same(kernel):
    kernel.run("%workers stop\nos.environ['PARALLEL_MAGICS_START_METHOD'] = 'spawn'")
    try:
        assert_equal_to_stock(kernel, LOADERS["large and mixed"])
    finally:
        kernel.run("os.environ['PARALLEL_MAGICS_START_METHOD'] = 'forkserver'")


def test_a_view_keeps_its_batch_and_free_memory_is_used_again(kernel):
    kernel.run("""
        loader = ours(Rows(lambda i: torch.full((50_000,), i), 400), 2)
        views, addresses = {}, set()
        for n, batch in enumerate(loader):
            addresses.add(batch.data_ptr())
            if n % 25 == 0: views[2 * n + 1] = batch[1, -3:].numpy()
        assert all(view.tolist() == [i] * 3 for i, view in views.items()) and len(addresses) < 60
        many = list(ours(Rows(lambda i: torch.full((17_000,), float(i)), 2300), 1))
        assert [batch[0, -1] for batch in many] == list(range(2300))
        assert [len(b) for b in ours(Rows(lambda i: np.zeros(9000), 300), 300, collate_fn=list)] == [300]
        del many, batch
        while open("/proc/self/maps").read().count("memfd:parallel") > 100: time.sleep(0.1)
    """)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_last_and_see_changes(kernel, persistent):
    kernel.run(f"""
        table, shared = np.zeros(50_000), multiprocessing.Value("i", 0)
        data = Rows(lambda i: (float(table[-1]), data.epoch, shared.value, os.getpid()), 8)
        data.epoch, loader = 0, ours(data, 1, persistent_workers={persistent})
        def run(): return {{tuple(part.item() for part in batch) for batch in loader}}
        pids = {{row[3] for row in run()}}
        for table[-1], data.epoch, shared.value in [(0, 0, 0), (1, 0, 0), (1, 2, 0), (1, 2, 3), (4, 2, 3)]:
            assert run() == {{(table[-1], data.epoch, shared.value, pid) for pid in pids}} and len(pids) == 2
    """)


def test_open_handles_and_a_thread_pool_in_the_kernel(new_kernel):
    new_kernel.run(SETUP)
    new_kernel.run("""
        import h5py, OpenEXR
        OpenEXR.set_global_thread_count(2)
        header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
        OpenEXR.File(header, {"RGB": np.full((256, 256, 3), 7, "f")}).write("a.exr")
        def frame(_):
            with OpenEXR.File("a.exr") as file: return int(file.channels()["RGB"].pixels[0, 0, 0])
        assert frame(0) == 7 and torch.cat(list(ours(Rows(frame, 8)))).tolist() == [7] * 8
        with h5py.File("a.h5", "w") as file: file["x"] = np.repeat(np.arange(2000)[:, None], 256, 1)
        rows = h5py.File("a.h5", driver="stdio")["x"]
        assert all((x == i[:, None]).all() for i, x in ours(Rows(lambda i: (i, rows[i]), 2000), 50, shuffle=True))
    """)
    new_kernel.run("""
        from unittest import mock
        import threading
        stock, seen = DataLoader(Rows(frame, 8), 2, num_workers=2), []
        def look():
            while not seen:
                time.sleep(0.3)
                snapshot = pm.snapshot()
                seen.extend(snapshot for each in snapshot["loaders"] if each["verdict"] == "stalled")
            os.kill(os.getpid(), 2)
        mock.patch("parallel_magics.telemetry.stalls.LEAST_SECONDS", 2).start()
        threading.Thread(target=look).start()
    """)
    new_kernel.run("batches = iter(stock); next(batches)", raises="KeyboardInterrupt")
    new_kernel.run("""
        [finding] = [each["text"] for each in seen[0]["findings"] if each["kind"] == "stalled"]
        assert all(part in finding for part in ("waits for worker 0", "OpenEXR.File", "`pm.loader(stock)`")), finding
        assert any(line.startswith("frame, at `with OpenEXR") for line in seen[0]["loaders"][0]["stack"])
    """)


FAULTS = [
    ("1 // 0", "ZeroDivisionError", ["sample 77, in worker 1 of Rows", "----> 2"]),
    ("next(iter(()))", "RuntimeError", ["StopIteration", "sample 77"]),
    ("ctypes.string_at(0)", "WorkerDied", ["sample 77 killed worker 1 of Rows with SIGSEGV", "line 2"]),
    ("sys.exit(3)", "WorkerDied", ["sys.exit(3)", "sample 77"]),
    ("ctypes.PyDLL(None).sleep(600)", "ItemTimeout", ["timed out after 3 s", "sample 77", "line 2"]),
    ("socket.socket()", "CannotSend", ["batch[1]` is a socket", "samples 76, 77, 78, 79"]),
]


@pytest.mark.parametrize(("fault", "error", "words"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_fault_names_its_sample_and_the_next_epoch_works(kernel, fault, error, words):
    kernel.run(f"def make(i):\n    return {fault} if i == bad else i")
    kernel.run("bad, got, loader = 77, [], ours(Rows(make, 100), collate_fn=list, timeout=3)")
    output = kernel.run("for batch in loader: got += batch", raises=error)
    assert all(word in output.traceback for word in words) and "parallel_magics/" not in output.traceback, (
        output.traceback
    )
    assert kernel.run("assert got == list(range(76))\nbad = None\nassert len(list(loader)) == 25").stderr == ""


def test_the_sample_is_named_behind_a_subset_a_batched_read_and_a_stream(kernel):
    kernel.run("""
        class Many(Rows):
            def __getitems__(self, keys): return [self.make(key) for key in keys]
        class Stream(IterableDataset):
            def __iter__(self): return (1 // (i - 5) + get_worker_info().id for i in range(9))
        def note(dataset):
            try: list(ours(dataset))
            except (ZeroDivisionError, RuntimeError) as error: return error.__notes__[0]
        assert "sample 3 (index 13 of the whole Rows)" in note(Subset(Rows(lambda i: 1 // (i - 13)), range(10, 20)))
        assert "sample 13," in note(Many(lambda i: 1 // (i - 13)))
        assert "sample 5 of the worker's stream" in note(Stream())
        assert "collating of a batch (samples 0, 1, 2, 3)" in note(Rows(torch.zeros))
        batches = iter(ours(Rows(lambda i: 1 // i, 3), 1))
        try: next(batches)
        except ZeroDivisionError: assert [each.item() for each in batches] == [1, 0]
    """)


def test_an_interrupt_a_break_and_two_loaders_at_once(kernel):
    kernel.run(
        "slow = True\nloader = ours(Rows(lambda i: time.sleep(600 * (slow and i > 3)) or i), persistent_workers=True)"
    )
    kernel.run(
        "for batch in loader: print('one')", "KeyboardInterrupt", on_stdout=lambda _: kernel.manager.interrupt_kernel()
    )
    output = kernel.run("""
        slow, other = False, ours(Rows(lambda i: print(i) or i), in_order=False)
        pairs = list(zip(loader, other, strict=True))
        assert torch.cat([a for a, _ in pairs]).tolist() == sorted(torch.cat([b for _, b in pairs]).tolist())
        def count(): return sum(row["role"] == "loader" for row in pm.snapshot()["workers"])
        before = count()
        for _ in range(20):
            for batch in ours(Rows(int)): break
        assert count() <= before + 2, (before, count())
        del loader
    """)
    assert output.stderr == "" and sorted(map(int, output.stdout.split())) == list(range(24))


WARNINGS = {
    "def __iter__(self): return iter(range(8))": "get_worker_info().id",
    "def __iter__(self): return ((torch.rand(2), i) for i in range(8))": "Each of the 2 workers runs Mine's stream",
    "def __iter__(self): return (self.aug.rng.random() + get_worker_info().id for i in range(8))": "`Mine.aug.rng`",
    "def __getitem__(self, i): return self.aug.rng.random()": "`Mine.aug.rng`",
    "def __getitem__(self, i): return dice.random()": "`dice`",
    "def __getitem__(self, i): return hash(str(i)) % 9": "calls hash() on a string",
    "def __getitem__(self, i): return hash(i)": None,
    "def __getitem__(self, i): return dice.seed(i) or dice.random()": None,
    "def __getitem__(self, i): return np.random.rand()": None,
    "def __iter__(self): return (torch.rand(2) for i in range(8))": None,
    "def __iter__(self): return (0 for i in range(get_worker_info().id, 16, 2))": None,
    "def __iter__(self): return iter(self.aug.rng.permutation(16)[get_worker_info().id :: 2])": None,
}


@pytest.mark.parametrize("method", WARNINGS)
def test_repeated_streams_and_copied_generators_are_told_once(kernel, method):
    told = kernel.run(f"""
        import types
        dice = random.Random(0)
        class Mine({"IterableDataset" if "__iter__" in method else "Dataset"}):
            def __init__(self): self.aug = types.SimpleNamespace(rng=np.random.default_rng(0))
            def __len__(self): return 8
            {method}
        loader = ours(Mine(), 2)
        list(loader), list(loader);
    """).stderr
    assert (WARNINGS[method] in told and told.count("ParallelWarning") == 1) if WARNINGS[method] else told == ""


def test_a_generator_that_each_worker_seeds_is_not_told(kernel):
    told = kernel.run("""
        data = Rows(lambda i: data.rng.random())
        data.rng = random.Random(0)
        loader = ours(data, worker_init_fn=lambda _: get_worker_info().dataset.rng.seed(get_worker_info().seed))
        list(loader), list(loader);
    """)
    assert told.stderr == ""


def test_what_it_cannot_take(kernel):
    assert "stays in the kernel" in kernel.run("assert len(list(pm.loader(DataLoader(range(3))))) == 3").stderr
    assert "not a list" in kernel.run("pm.loader([1])", raises="TypeError").message
    kernel.run("data = Rows(int)\ndata.log = open('log', 'w')")
    kernel.run("assert len(list(ours(data))) == 6  # no item uses it")
    kernel.run("class Logs(Rows):\n    def __getitem__(self, i): return self.log.write('x')\ndata.__class__ = Logs")
    assert "dataset.log" in kernel.run("list(ours(data))", raises="CannotSend").message


def test_diagnose_names_the_datasets_own_line_when_that_sleeps(kernel):
    report = kernel.run("""
        from torch.utils.data import DataLoader
        class Sleepy:
            def __len__(self): return 40
            def __getitem__(self, n):
                time.sleep(0.004)
                return n
        print(pm.diagnose(DataLoader(Sleepy(), 4), seconds=2))
    """).stdout
    assert "time.sleep(0.004)" in report
