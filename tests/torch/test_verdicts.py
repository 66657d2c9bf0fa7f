"""Training loops whose bottleneck is known."""

import pytest

SETUP = """
    import torch
    from torch.utils.data import DataLoader
    class Rows(torch.utils.data.Dataset):
        def __init__(self, seconds, length): self.seconds, self.length = seconds, length
        def __len__(self): return self.length
        def __getitem__(self, i): return time.sleep(self.seconds) or i
    def make(seconds, batches=8, **options): return DataLoader(Rows(seconds, batches), **options)
    def slow_start(_): time.sleep(0.4)
    def train(loader, step, epochs=1):
        for _ in range(epochs):
            for batch in loader: time.sleep(step)
"""
LOADER, MODEL = "loader-bound", "model-bound"
TABLE = {
    "a slow dataset": (["train(make(0.04), 0.002)"], [LOADER]),
    "a slow model": (["train(make(0), 0.05)"], [MODEL]),
    "equal halves": (["train(make(0.04), 0.05)"], ["balanced"]),
    "a slow dataset with workers": (["train(make(0.1, 12, num_workers=2), 0.002)"], [LOADER]),
    "a slow model with workers that start slowly": (
        ["train(make(0.01, num_workers=2, worker_init_fn=slow_start), 0.1)"],
        [MODEL],
    ),
    "workers that start anew for short epochs": (
        ["train(make(0, 4, num_workers=2, worker_init_fn=slow_start), 0.01, 2)"],
        [LOADER],
    ),
    "a slow model with our workers": (["train(pm.loader(make(0.01, num_workers=2)), 0.1)"], [MODEL]),
    "one slow batch": (["whole = make(0.02, batch_size=8)\ntrain(whole, 0.002, 2)"], [LOADER]),
    "one batch for a slow model": (["whole = make(0, batch_size=8)\ntrain(whole, 0.2, 2)"], [MODEL]),
    "a new iterator at each step": (
        ["one = make(0.04)\nfor _ in range(5): next(iter(one)), time.sleep(0.002)"],
        [LOADER],
    ),
    "two slow loaders under zip": (["for _ in zip(make(0.03), make(0.03)): pass"], [LOADER, LOADER]),
    "a slow and a quick one under zip": (
        ["for _ in zip(make(0.05), make(0)): time.sleep(0.002)"],
        [LOADER, "balanced"],
    ),
    "two under zip with a slow model": (["for _ in zip(make(0.001), make(0.001)): time.sleep(0.06)"], [MODEL, MODEL]),
    "two that a function makes": (
        [
            "def both():\n    fit, check = make(0), make(0.04)\n    train(fit, 0.05), train(check, 0.002)",
            "both(), both()",
        ],
        [MODEL, LOADER],
    ),
    "batches taken by hand, with other work between": (
        [
            "loader = make(0.2)\nit = iter(loader)",
            "next(it);",
            "time.sleep(1)",
            "next(it);",
            "time.sleep(1)",
            "next(it);",
        ],
        [LOADER],
    ),
}


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP + "    from parallel_magics.loaders.watching.watch import watcher\n    watcher.meters.clear()")
    return kernel


@pytest.mark.parametrize("name", TABLE)
def test_the_verdict_is_right_and_nothing_is_found(kernel, name):
    cells, verdicts = TABLE[name]
    for cell in cells:
        kernel.run(cell)
    kernel.run("seen = pm.snapshot()\nassert seen['findings'] == [], seen")
    kernel.run(f"assert [each['verdict'] for each in seen['loaders']] == {verdicts}, seen['loaders']")


def test_a_dataset_that_hangs_with_no_workers_is_a_stall_with_its_line(kernel):
    kernel.run("""
        import threading
        gate, seen = threading.Event(), []
        class Hangs(Rows):
            def __getitem__(self, i):
                return i == 3 and gate.wait()
        def watch():
            while not (snapshot := pm.snapshot())["findings"]: time.sleep(1)
            seen.append(snapshot), gate.set()
        threading.Thread(target=watch).start()
        train(DataLoader(Hangs(0, 5)), 0.001)
    """)
    kernel.run("""
        [loader], [finding] = seen[0]["loaders"], seen[0]["findings"]
        assert loader["verdict"] == "stalled" and "gate.wait()" in finding["text"]
        assert "num_workers" not in loader["advice"]
    """)


def test_the_debugger_and_the_stacks_reach_a_loaders_workers(kernel):
    kernel.run("""
        class Odd(Rows):
            def __getitem__(self, i):
                pixels = [i] * 3
                if i == 1: breakpoint()
                if i == 4: time.sleep(60)
                return 6 // (2 - i)
        it = iter(pm.loader(DataLoader(Odd(0, 8), num_workers=2)))
    """)
    assert "[1, 1, 1]" in kernel.run("next(it), next(it)", typed=["p pixels", "c"]).stdout
    assert "time.sleep(60)" in kernel.run("time.sleep(0.5)\n%workers stacks").stdout
    kernel.run(
        "del it\nlist(pm.loader(DataLoader(Odd(0, 3), sampler=[0, 2], num_workers=1)))", raises="ZeroDivisionError"
    )
    assert "[2, 2, 2]" in kernel.run("%debug", typed=["p pixels", "q"]).stdout


def test_hdf5_through_a_file_object(kernel):
    kernel.run("""
        import h5py, io, numpy as np
        with h5py.File("rows.h5", "w") as out: out["x"] = np.arange(40)
        class Stored(Rows):
            def __getitem__(self, i): return self.seconds["x"][i]
        for file in (open("rows.h5", "rb"), io.BytesIO(open("rows.h5", "rb").read())):
            ours = pm.loader(DataLoader(Stored(h5py.File(file), 40), batch_size=4, num_workers=2))
            assert torch.cat(list(ours)).tolist() == list(range(40))
    """)


def test_a_training_step_is_divided_into_its_parts(kernel):
    kernel.run("""
        import torch
        class Slow(torch.autograd.Function):
            forward = staticmethod(lambda context, x: time.sleep(0.02) or x * 1)
            backward = staticmethod(lambda context, grad: time.sleep(0.08) or grad)
        class Stepper(torch.optim.Optimizer):
            def step(self): time.sleep(0.04)
        weight = torch.ones(1, requires_grad=True)
        optimizer = Stepper([weight], {})
        for batch in (timed := torch.utils.data.DataLoader(range(10))):
            Slow.apply(weight).backward()
            optimizer.step()
        [step] = [each["step"] for each in pm.snapshot()["loaders"] if each["name"] == "timed"]
        assert sorted(step, key=step.get) == ["loading", "forward", "optimizer", "backward"], step
    """)
    assert "A step: loading" in kernel.run("%loaders").stdout


def test_a_loader_whose_dataset_has_raised_has_no_verdict_and_running_ones_come_first(kernel):
    kernel.run("""
        import torch, types
        class Broken(torch.utils.data.Dataset):
            def __len__(self): return 9
            def __getitem__(self, n): return 1 / (5 - n)
        broken = torch.utils.data.DataLoader(Broken())
    """)
    kernel.run("list(broken)", raises="ZeroDivisionError")
    kernel.run("""
        def train():
            data = types.SimpleNamespace(train=torch.utils.data.DataLoader(range(9)))
            for batch in data.train:
                if batch == 3: return pm.snapshot()["loaders"]
        first, *others = train()
        [failed] = [each for each in others if each["name"] == "broken"]
        assert first["name"] == "data.train in train"
        assert (failed["verdict"], failed["error"]) == (None, "ZeroDivisionError")
    """)
