"""Tensors, models and torch's settings, through maps and loops."""

import json

import pytest

from parallel_magics.transfer.adapters import torch_
from tests.inprocess.test_data import check_lost_change
from tests.inprocess.test_definitions import check_definition
from tests.inprocess.test_loops import compare
from tests.kernel.test_telemetry import UNTIL
from tests.support import STAND_IN


def test_a_tensor_that_cannot_be_read_is_marked_by_its_version():
    tensor = __import__("torch").ones(2, device="meta")
    before = torch_.mark(tensor)
    assert before == torch_.mark(tensor) != torch_.mark(tensor.add_(1))


def test_each_process_reports_its_own_books_and_none_starts_cuda(new_kernel, tmp_path):
    (tmp_path / "nvml.json").write_text(
        json.dumps([{"uuid": f"GPU-{n}", "name": "Card", "used": 1, "total": 9} for n in "ab"])
    )
    new_kernel.run(UNTIL)
    new_kernel.run(f"""
        sys.path.insert(0, {str(STAND_IN)!r})
        import torch, types
        os.environ["STAND_IN_NVML"] = os.path.abspath("nvml.json")
        def hold(i):
            stats = {{"reserved_bytes.all.current": 1000 + i, "reserved_bytes.all.peak": 2000}}
            sys.modules["torch.cuda"] = types.SimpleNamespace(
                is_initialized=lambda: True, device_count=lambda: 1, memory_stats=lambda _: stats)
            time.sleep(600)
        stream = pm.imap(hold, range(2), gpus=[1, 0])
        rows = until(lambda now: all(row["gpus"] for row in pool(now)) and pool(now))
        assert ["{{uuid}} {{source}}".format(**row["gpus"][0]) for row in rows] == ["GPU-b torch", "GPU-a torch"]
        assert all(row["gpus"][0]["memory_bytes"] == 1000 + row["item_index"] for row in rows)
        assert [gpu["total_bytes"] for gpu in pm.snapshot()["gpus"]] == [9, 9] and not torch.cuda.is_initialized()
    """)


def test_tensors_keep_their_type_layout_and_gradient(kernel):
    kernel.run("""
        import torch
        weight = torch.nn.Parameter(torch.ones(3)); weight.grad = torch.full((3,), 2.0)
        image = torch.rand(2, 3, 90, 90).to(memory_format=torch.channels_last)
        tensors = [weight, image, image[0, 0, 0, :1], torch.ones(2, dtype=torch.bfloat16), torch.tensor(True),
                   torch.empty(0, 2), torch.ones(2).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj()]
        def look(t): return type(t), t.dtype, t.requires_grad, t.grad if t.grad is None else t.grad.tolist()
        for t, (facts, copy) in zip(tensors, pm.map(lambda t: (look(t), t.detach().clone()), tensors)):
            assert facts == look(t) and torch.equal(copy.to_dense(), t.to_dense())
        assert pm.map(lambda t: t.stride(), [image]) == [image.stride()]
        assert pm.map(lambda t: t.untyped_storage().nbytes(), [image[0, 0, 0, :1]]) == [4]
    """)
    assert "grad_fn" in kernel.run("pm.map(lambda x: weight * x, [1])", raises="CannotSend").message


def test_large_data_is_mapped_and_not_copied_into_each_worker(kernel):
    kernel.run("""
        import numpy as np, pandas as pd, psutil, torch
        array, tensor = np.ones(8_000_000), torch.ones(8_000_000)
        frame = pd.DataFrame({"a": np.ones(8_000_000)})
        def mapping_of(address):
            for each in psutil.Process().memory_maps(grouped=False):
                low, high = (int(bound, 16) for bound in each.addr.split("-"))
                if low <= address < high: return "memfd:parallel-magics" in each.path, each.anonymous
        def look(_):
            assert pm.current_worker() is not None  # the answer is about the process, so the kernel must not give it
            assert array.sum() == tensor.sum() == frame["a"].sum() == 8e6
            return [mapping_of(a) for a in (array.ctypes.data, tensor.data_ptr(), frame["a"].values.ctypes.data)]
        assert pm.map(look, range(2)) == [[(True, 0)] * 3] * 2
        [result] = pm.map(np.ones, [1_000_000])
        assert mapping_of(result.ctypes.data) == (True, 0)
    """)


def test_reading_raises_no_alarm(kernel):
    output = kernel.run("""
        import collections, logging, pathlib, re, numpy as np, pandas as pd, scipy.sparse, scipy.stats, torch
        frame = pd.DataFrame({"a": [1, 2], "b": ["x", "y"], "c": [0.5, 1], "d": pd.Categorical(["u", "v"])})
        sparse, law, path = scipy.sparse.eye(3).tocsr(), scipy.stats.norm(), pathlib.Path("a/b")
        net, pattern, log = torch.nn.Linear(2, 2), re.compile("a"), logging.getLogger("quiet")
        counts = collections.Counter("aab")
        def read(_):
            frame.groupby("b")["a"].sum(), frame.describe(), frame.values, frame.loc[0], frame.index.is_unique
            (sparse @ sparse).sum(), sparse.has_sorted_indices, law.cdf(0), law.rvs(), str(path), {path}
            net(torch.ones(2)), pattern.match("a"), log.debug("x"), counts["z"]
        pm.map(read, range(4));
    """)
    assert output.stderr == ""


@pytest.mark.engines("forkserver", "spawn")
def test_workers_are_not_forks_of_the_kernel(new_kernel, start_method):
    new_kernel.run(f"""
        import psutil, torch
        def work(_): return float((torch.ones(500, 500) @ torch.ones(500, 500))[0, 0])
        assert work(0) == 500 and pm.map(work, range(2)) == [500, 500]
        [(kernels_modules, command)] = pm.map(lambda _: ("ipykernel" in sys.modules, psutil.Process().cmdline()), [0])
        assert not kernels_modules and ("spawn_main" in str(command)) == {start_method == "spawn"}
    """)


def test_threads_are_capped_and_follow_the_option(kernel):
    kernel.run("""
        import numpy, threadpoolctl, torch
        def caps(_):
            numpy.ones(1)
            pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            return pools, torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]
        cpus = len(os.sched_getaffinity(0))
        assert pm.map(caps, [0], workers=cpus) == [({1}, 1, "1")]
        assert pm.map(caps, [0], threads=2) == [({2}, 2, "2")]
        assert pm.map(caps, [0], threads=1) == [({1}, 1, "1")]
    """)


def test_a_warm_pool_follows_the_process_and_its_libraries(new_kernel):
    new_kernel.run("""
        import decimal, logging, numpy as np, pandas as pd, torch, warnings
        def look(_):
            return (os.getcwd(), sys.path[-1], os.environ.get("LATE"), logging.getLogger("a.b").getEffectiveLevel(),
                    str(np.array([1 / 3])), np.geterr(), torch.ones(1).dtype, torch.is_grad_enabled(),
                    torch.is_inference_mode_enabled(), str(decimal.Decimal(1) / 3), pd.get_option("display.max_rows"))
        def agree(): assert pm.map(look, range(4)) == [look(0)] * 4, (pm.map(look, [0]), look(0))
        agree()
        os.mkdir("sub"); os.chdir("sub"); sys.path.append("more"); os.environ["LATE"] = "é"
        logging.getLogger("a").setLevel(5); np.set_printoptions(precision=2); torch.set_default_dtype(torch.float64)
        pd.set_option("display.max_rows", 7)
        with np.errstate(all="raise"), torch.inference_mode(), decimal.localcontext(prec=3):
            agree()
        del os.environ["LATE"]
        agree()
        pm.map(lambda _: (os.chdir("/"), os.environ.update(LATE="w"), torch.set_grad_enabled(False))[0], range(4))
        agree()
        warnings.simplefilter("error", FutureWarning)
    """)
    new_kernel.run("pm.map(lambda _: warnings.warn('soon', FutureWarning), [0])", raises="FutureWarning")


@pytest.mark.engines("forkserver", "spawn")
def test_a_worker_may_have_children_and_its_maps_start_none(kernel):
    kernel.run("""
        import multiprocessing, psutil, torch
        def batches(_): return [b.tolist() for b in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)]
        def pooled(n):
            with multiprocessing.get_context("fork").Pool(1) as pool: return pool.map(abs, [-n])
        def pid(_): return os.getpid()
        def nested(_): return set(pm.imap(pid, range(9))) == {os.getpid()} == set(pm.map(pid, range(9)))
        assert pm.map(batches, [0]) == [[[0, 1], [2, 3]]] and pm.map(pooled, [3]) == [[3]]
        assert all(pm.map(nested, range(3)))
        assert pm.current_worker() is None
    """)


def test_memory_that_the_user_has_shared_stays_shared(kernel):
    kernel.run("""
        import multiprocessing as mp, numpy as np, torch
        from multiprocessing.shared_memory import SharedMemory
        raw, block, plain = mp.RawArray("d", 3), SharedMemory(create=True, size=48), np.zeros(3)
        viewed, backwards = np.frombuffer(mp.RawArray("d", 3)), np.ndarray(6, buffer=block.buf)[::-2]
        on_disk, tensor = np.memmap("map", "f8", "w+", shape=3), torch.zeros(3, 2).share_memory_()
        def start(array):
            global given
            given = array
        def fill(i, column, argument): raw[i] = given[i] = backwards[i] = on_disk[i] = column[i] = argument[i] = i + 1
        with pm.Pool(2, start, [viewed]) as pool: pool.starmap(fill, [(i, tensor[:, 1], plain) for i in range(3)])
        assert all(list(each) == [1, 2, 3] for each in (raw, viewed, backwards, on_disk, tensor[:, 1]))
        assert not plain.any() and not tensor[:, 0].any()
        del backwards
        block.close(), block.unlink()
    """)


PARALLEL = {
    "rows, frames and tensors as items": """
        frames, tensors = [frame.copy() for _ in grid], [torch.ones(2) for _ in grid]
        for row, part, tensor in zip(grid, frames, tensors):
            row *= slow(2)
            part["z"] = row[0]
            tensor.add_(row[1])
        grid, frames, tensors
    """,
    "models as items": """
        from sklearn.linear_model import Ridge
        torch.manual_seed(0)
        models, nets = [Ridge(a) for a in (1, 2)], [torch.nn.Linear(1, 1) for _ in "ab"]
        weight = nets[1].weight
        for model, net in zip(models, nets):
            model.fit(grid, slow(grid[:, 0]))
            net(torch.ones(1)).backward()
            torch.optim.SGD(net.parameters(), 0.5).step()
        [m.coef_ for m in models], weight, weight.grad, weight is nets[1].weight
    """,
    "a mode around an ordered statement": """
        weight, total = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
        for n in range(3):
            with torch.no_grad():
                total = total + slow(weight * n)
        total
    """,
}
ORDERED = {
    "a training loop": """
        torch.manual_seed(0)
        net = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            loss = slow(net(torch.ones(1))).pow(2).sum()
            loss.backward()
            optimizer.step()
            out.append(loss.item())
        out, net.weight
    """,
}


@pytest.mark.parametrize("name", PARALLEL | ORDERED)
def test_a_loop_gives_the_serial_answer(kernel, name):
    kernel.run("import torch")
    assert compare(kernel, (PARALLEL | ORDERED)[name]) == (name in ORDERED)


MODULE = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def forward(self, x): return self.layer(x)
        net = Net()
        def f(x): return net(torch.ones(2) * x).item()
    """


def test_a_module_gives_the_serial_answer(kernel):
    check_definition(kernel, MODULE)


def test_a_lost_gradient_is_reported_once_unless_private(kernel):
    check_lost_change(kernel, "import torch\nheld = torch.nn.Linear(1, 1)", "held(torch.ones(1)).sum().backward()")
