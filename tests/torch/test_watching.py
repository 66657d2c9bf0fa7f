"""Watching loaders, and `pm.diagnose`."""

import pytest

from tests.torch.test_loaders import SETUP

SEEN = "def seen(name): return next(each for each in pm.snapshot()['loaders'] if each['name'] == name)"


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP)
    kernel.run(SEEN)
    return kernel


@pytest.mark.parametrize("make", ["DataLoader(data, 4)", "DataLoader(data, 4, num_workers=2)", "ours(data)"])
def test_the_verdict_follows_the_bottleneck(kernel, make):
    kernel.run(f"""
        data, delay = Rows(lambda i: time.sleep(delay) or i, 42), 0.03
        loaders = {{"train": {make}}}
        for _ in loaders["train"]: pass
        found = seen("loaders['train']")
        assert (found["verdict"], found["samples"], found["batches"]) == ("loader-bound", 42, 11), found
        delay = 0
        for step, _ in enumerate(loaders["train"]):
            time.sleep(0.3)
            while step == 3 and found["capacity"] and seen("loaders['train']")["ready"] < 4: time.sleep(0.05)
            if step == 3: rows = [row for row in pm.snapshot()["workers"] if row["loader"] == found["id"]]
        assert seen("loaders['train']")["wait_share"] < 0.33 and len(rows) >= found["workers"]
        assert all(row["role"] == "loader" and row["memory_bytes"] and row["done"] for row in rows), rows
        next(iter(loaders["train"]))
        assert seen("loaders['train']")["samples"] == 42
    """)
    assert "loaders['train'] (torch): " in kernel.run("%loaders").stdout


def test_watching_changes_nothing_and_keeps_nothing(kernel):
    kernel.run("""
        import weakref
        def run():
            torch.manual_seed(0)
            loader = DataLoader(Rows(noise), 4, shuffle=True, num_workers=2)
            return plain([list(loader), torch.rand(1)]), weakref.ref(loader), weakref.ref(loader.dataset)
        watched, *references = run()
        assert [each() for each in references] == [None, None]
        %loaders off
        assert run()[0] == watched and pm.snapshot()["loaders"] == []
        %loaders ON
    """)
    assert "Did you mean report?" in kernel.run("%loaders reprot", raises="UsageError").message
    assert (
        "parallel_magics" not in kernel.run("list(DataLoader(Rows(lambda i: 1 // i)))", "ZeroDivisionError").traceback
    )


ATTRIBUTES = """
    import fastai.data.load, torch.utils.data.dataloader
    def attributes():
        modules = [fastai.data.load, torch.utils.data.dataloader]
        classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
        return {(owner, name): id(value) for owner in modules + classes for name, value in vars(owner).items()}
    def changed():
        ignored = ("__slotnames__", "__warningregistry__")  # Python's own caches
        return {name for (_, name), _ in attributes().items() ^ original.items() if name not in ignored}
    def batches():
        return [len(list(each(range(4), num_workers=1))) for each in (DataLoader, fastai.data.load.DataLoader)]
"""


def test_switching_off_and_unloading_leave_torch_and_fastai_as_they_were(new_kernel):
    new_kernel.run("%unload_ext parallel_magics\nfrom torch.utils.data import DataLoader")
    new_kernel.run(ATTRIBUTES)
    new_kernel.run("""
        original = attributes()
        %load_ext parallel_magics
        assert batches() == [4, 4] and {"__next__", "__iter__"} <= changed()
        %loaders off
        assert not changed(), changed()
        assert "pm.loader" in repr(pm.diagnose(DataLoader(range(8), num_workers=1), seconds=30))
        assert not changed(), changed()
        ours = pm.loader(DataLoader(range(4), num_workers=1))
        %loaders on
        %loaders off
        assert "Multi" not in type(iter(ours)).__name__ and changed() == {"_get_iterator", "_loaders", "new"}
        %loaders on
        %unload_ext parallel_magics
        assert not changed(), changed()
        assert batches() == [4, 4] and len(list(ours)) == 4
    """)


def test_switching_off_keeps_a_later_patch_and_switching_on_counts_each_batch_once(kernel):
    kernel.run("""
        from unittest import mock
        base, calls, loader = torch.utils.data.dataloader._BaseDataLoaderIter, [], DataLoader(range(5))
        watching = base.__next__
        with mock.patch.object(base, "__next__", lambda self: calls.append(1) or watching(self)):
            %loaders off
            assert len(list(loader)) == 5 and len(calls) == 6
            %loaders on
            assert len(list(loader)) == 5 and seen("loader")["batches"] == 5
        %loaders off
        assert base.__next__ is watching.__wrapped__
        %loaders on
    """)


def test_a_moved_private_part_switches_it_off_and_training_goes_on(kernel):
    told = kernel.run("""
        from unittest import mock
        with mock.patch("multiprocessing.queues.Queue.qsize", None):
            assert len(list(DataLoader(range(9), num_workers=1))) == 9
    """).stderr
    assert told.count("no longer watched") == 1 and "not watched" in kernel.run("%loaders").stdout
    kernel.run("%loaders on")


def test_torch_may_be_imported_before_the_extension(kernel):
    kernel.run("""
        import subprocess
        cell = "import torch\\n%load_ext parallel_magics\\nlist(torch.utils.data.DataLoader(range(9)))\\n%loaders"
        done = subprocess.run([sys.executable, "-m", "IPython", "-c", cell], capture_output=True, text=True)
        assert "9 samples in 9 batches" in done.stdout, done
    """)


def test_diagnose_finds_the_slow_transform_the_nan_and_the_setting(kernel):
    output = kernel.run("""
        class Slow:
            def __call__(self, x): return time.sleep(0.01) or x
        class Compose:
            def __init__(self, *steps): self.steps = steps
            def __call__(self, x):
                for step in self.steps: x = step(x)
                return x
        class Scans(Dataset):
            reads, transform = 0, Compose(lambda x: x + torch.rand(2), Slow())
            def __len__(self): return 64
            def __getitem__(self, i):
                self.reads += 1
                return {"<b>": self.transform(torch.tensor([1, float("nan") if i == 3 else 1])), "y": i}
        dl = DataLoader(Scans(), 2, shuffle=True, generator=torch.Generator())
        def states():
            return plain([torch.get_rng_state(), dl.generator.get_state(), np.random.get_state(), random.getstate()])
        before = states()
        report = pm.diagnose(dl, seconds=8)
        assert states() == before and dl.dataset.reads == 0 and dl.num_workers == 0
        assert report.best in report.trials
        assert {each[:2] for each in report.trials} >= {("no workers", 0), ("stock", 2), ("pm.loader", 2)}
        assert next(iter(report.steps)) == "Slow"
        report
    """)
    progress, text, *_, plot = output.displays  # plotly 5 first displays its script
    assert output.updates[0]["text/plain"] and not progress["text/plain"]
    assert "Sample 3 is the first that holds NaN" in text["text/plain"] and text["text/plain"].count("agree") == 2
    assert "<b>'" not in text["text/html"] and "application/vnd.plotly.v1+json" in plot and output.stderr == ""


def test_diagnose_finds_wrong_samples(kernel):
    text = kernel.run("""
        class Stream(IterableDataset):
            def __iter__(self): return ((i, torch.rand(1)) for i in range(40))
        report = pm.diagnose(DataLoader(Stream(), 4, num_workers=2), seconds=6)
        assert report.best.workers <= 1
        report
    """).displays[1]["text/plain"]
    assert "40 duplicated" in text and "get_worker_info" in text
    text = kernel.run("""
        with open("rows", "wb") as file: file.write(bytes(range(64)))
        file = open("rows", "rb", buffering=0)
        def read(i): return file.seek(i), time.sleep(0.005) or file.read(1)[:1].ljust(1)[0] + torch.rand(1) / 9
        report = pm.diagnose(DataLoader(Rows(read, 64), 4, num_workers=2), seconds=6)
        assert report.best.kind != "stock"
        report
    """).displays[1]["text/plain"]
    assert " different. The first is sample" in " ".join(text.split()) and "share open files" in " ".join(text.split())


def test_diagnose_blames_neither_a_sampler_nor_a_fork_for_what_they_have_not_done(kernel):
    kernel.run("""
        dl = DataLoader(Rows(lambda i: hash("a")), sampler=WeightedRandomSampler([1] * 24, 24))
        report = pm.diagnose(dl, seconds=6)
        (_, stock), (_, ours) = report.differences.values()
        assert not stock.any and not ours.missing and "depends on the process" in " ".join(str(report).split()), report
        assert "Raised by sample 9," in " ".join(str(pm.diagnose(DataLoader(Rows(lambda i: 1 // (i - 9))))).split())
    """)


def test_diagnose_ends_though_the_loader_hangs(kernel):
    text = kernel.run("print(pm.diagnose(DataLoader(Rows(lambda i: time.sleep(600))), seconds=3))", seconds=60).stdout
    assert "No setting worked" in text and text.count("no batch came") == 2


def test_diagnose_leaves_the_datasets_lock_free_and_no_folder(kernel):
    kernel.run("""
        import multiprocessing, tempfile
        from unittest import mock
        lock = multiprocessing.Lock()
        class Cached(Dataset):
            def __len__(self): return 10_000
            def __getitem__(self, i):
                with lock: return time.sleep(0.01) or torch.ones(1)
        with mock.patch.object(tempfile, "tempdir", os.getcwd()):
            report = pm.diagnose(DataLoader(Cached(), 2), seconds=6)
        assert {each[:2] for each in report.trials} >= {("stock", 1), ("stock", 2)} and "stock" not in report.failed
        assert lock.acquire(timeout=30)
        assert not [name for name in os.listdir() if name.startswith("pymp")]
    """)


def test_diagnose_ends_though_a_stock_worker_is_stopped_inside_torchs_lock(kernel):
    """A busy machine can stop a worker there. This one goes there on purpose."""
    text = kernel.run("""
        def stop(seat):
            frame = sys._getframe(1)
            if frame.f_code.co_name == "_worker_loop" and seat == 0:
                with frame.f_locals["done_event"]._cond: time.sleep(600)
        print(pm.diagnose(DataLoader(Rows(float, 64), worker_init_fn=stop), seconds=3))
    """).stdout
    assert text.count("no batch came") == 1


def test_gpu_memory_that_climbs_with_each_step_is_a_finding(new_kernel):
    """There is no GPU, so torch's books are faked; and the trend's window is short."""
    new_kernel.run("""
        import torch
        from unittest import mock
        from parallel_magics.telemetry import trends
        trends.WINDOWS, kept = (5.0, 120.0), []
        books = lambda: {"reserved": [len(kept) * 20_000_000], "peak": [1]}
        with mock.patch("parallel_magics.jobs.reporting.publisher.own_figures", books):
            for batch in torch.utils.data.DataLoader(range(600)):
                kept.append(batch), time.sleep(0.1)
                if found := [each for each in pm.snapshot()["findings"] if each["kind"] == "gpu-memory-growth"]: break
        assert "MB with each step" in found[0]["text"] and "loss.item()" in found[0]["text"]
    """)
