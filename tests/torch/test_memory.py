"""`%memory`."""

import re

import pytest

SETUP = """
    import functools, numpy as np, pandas as pd, torch
    model = torch.nn.Sequential(torch.nn.Linear(250, 2000), torch.nn.Tanh(), torch.nn.Linear(2000, 1))
    def loss(): return model(torch.rand(1000, 250)).mean()
"""


def rows(kernel):
    """By path: the megabytes, and the rest of its two lines."""
    text = kernel.run("%memory").stdout
    return {path: (int(size), rest) for path, size, rest in re.findall(r"(?m)^  (\S.*?)  +(\d+) MB(.*\n.*)", text)}


def test_each_holder_has_its_path_size_and_cure(kernel):
    kernel.run(SETUP)
    kernel.run("""
        history = {"valid": [loss() for _ in range(4)], "train": [loss().detach()]}
        whole = torch.ones(5_000_000); half, as_array = whole[:2_500_000], whole.numpy()
        head = np.ones(3_000_000)[:5]
        frame = pd.DataFrame({"a": np.ones(1_000_000)})
        @functools.cache
        def load(n): return np.ones(n)
        load(500_000)
        torch.ones(1_500_000)
    """)
    kernel.run("def step():\n    activations = torch.ones(7_000_000)\n    1 / 0\nstep()", raises="ZeroDivisionError")
    found = rows(kernel)
    output = next(path for path in found if path.startswith("Out["))
    assert {path: size for path, (size, _) in found.items()} == {
        "history['valid']": 36,
        "the last traceback's activations, in step": 28,
        "head": 24,
        "whole": 20,
        "frame": 8,
        output: 6,
        "load": 4,
        "model": 2,
    }
    assert [size for size, _ in found.values()] == sorted((size for size, _ in found.values()), reverse=True)
    assert ".detach()" in found["history['valid']"][1] and ".copy()" in found["head"][1]
    assert "del whole; del half; del as_array" in found["whole"][1] and "%reset -f out" in found[output][1]
    kernel.run("history['valid'].append(loss())\n1 / 0", raises="ZeroDivisionError")
    later = rows(kernel)
    assert later["history['valid']"][1].split()[:2] == ["+9", "MB"] and not any("traceback" in path for path in later)


def test_the_cure_names_every_holder(kernel):
    kernel.run(SETUP)
    kernel.run("""
        import matplotlib.pyplot as plt
        plt.switch_backend("agg")
        optimizer = torch.optim.SGD(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        plt.imshow(np.ones((1000, 1000)));
    """)
    found = rows(kernel)
    assert "del model; del optimizer; del schedule" in found["model"][1] and found["pyplot's open figures"][0] == 8
    assert "gc.collect()" in kernel.run("plt.close('all')\n%memory").stdout


def test_it_runs_none_of_the_users_code(kernel):
    kernel.run("""
        import numpy as np, torch
        ran = []
        def noisy(name): return lambda *_, **__: ran.append(name) or 1 / 0
        class Tensor(torch.Tensor): pass
        class Array(np.ndarray): pass
        class Rows(list): pass
        class Table(dict): pass
        class Holder:
            __slots__ = ("slot", "__dict__")
        holder = Holder()
        holder.slot = Rows([torch.ones(1_000_000).as_subclass(Tensor), np.ones(500_000).view(Array)])
        holder.table = Table(x=torch.ones(500_000))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), noisy("hook")):
            graph = torch.ones(750_000, requires_grad=True).sin().sum()
        Tensor.__torch_function__ = classmethod(noisy("function"))
        for cls in (Tensor, Array, Rows, Table, Holder):
            for name in "__getattribute__ __iter__ __len__ __repr__ __eq__ __bool__ __array_finalize__ items".split():
                setattr(cls, name, noisy(name))
    """)
    assert {path: size for path, (size, _) in rows(kernel).items()} == {
        "holder.slot": 8,
        "graph": 3,
        "holder.table['x']": 2,
    }
    kernel.run("assert ran == [], ran\ndel holder")


def test_it_lists_the_workers_own_state(kernel):
    kernel.run("import numpy as np\ntable = pm.per_worker(lambda: np.ones(1_000_000))")
    kernel.run("pm.map(lambda n: time.sleep(0.1) or table().sum(), range(4), workers=1)")
    assert re.search(r"Worker 0, CPU: 8 MB\n  table\(\) +8 MB", kernel.run("%memory").stdout)
    assert "no options" in kernel.run("%memory -v", raises="UsageError").stderr


@pytest.mark.parametrize(("name", "keep"), [("losses", "losses.append(loss)"), ("total", "total += loss")])
def test_losses_that_keep_their_graphs_after_backward_are_found(kernel, name, keep):
    kernel.run(f"""
        import torch
        model, losses, total = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(10))), [], 0
        for _ in range(500):
            (loss := model(torch.ones(1, 2)).sum()).backward()
            {keep}
    """)
    report = kernel.run("%memory").stdout
    assert re.search(rf"{name} +\d+ MB .*nodes of autograd's graphs\n +Keep .detach\(\) or .item\(\)", report), report
