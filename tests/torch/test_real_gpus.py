"""On a real NVIDIA device. Each test is a script, so they need torch and no Jupyter."""

import shutil
import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")]


def run(script):
    source = f"import time, torch, parallel_magics as pm\n{textwrap.dedent(script)}"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr


def test_two_workers_are_each_shown_with_their_own_memory():
    run("""
        kept = pm.per_worker(lambda: [])
        def hold(_):
            kept().append(torch.ones((1 + 2 * pm.current_worker().index) << 30, dtype=torch.uint8, device="cuda"))
            time.sleep(600)
        stream, deadline = pm.imap(hold, range(2), workers=2, gpus=[0]), time.monotonic() + 120
        while True:
            kernel, *workers = (snapshot := pm.snapshot())["workers"]
            held = [sum(each["memory_bytes"] or 0 for each in row["gpus"]) / 2**30 for row in workers]
            if 1 <= held[0] < 2.5 and 3 <= held[1] < 4.5: break
            assert time.monotonic() < deadline, snapshot
            time.sleep(0.5)
        assert {each["uuid"] for row in workers for each in row["gpus"]} <= {gpu["uuid"] for gpu in snapshot["gpus"]}
        assert kernel["gpus"] == [] and not torch.cuda.is_initialized()
    """)


@pytest.mark.parametrize("option", ["", "gpus='all'"])
def test_cuda_tensors_and_models_cross(option):
    run(f"""
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        model, batches = torch.nn.Linear(8, 2).to(device), torch.rand(4, 5, 8, device=device)
        with torch.no_grad():
            got = pm.map(lambda batch: model(batch) + torch.ones(1, device=device), list(batches), {option})
            assert all(y.device == device and torch.allclose(y, model(x) + 1) for x, y in zip(batches, got))
        draw = lambda _: torch.rand((), device="cuda").item()
        first = pm.map(draw, range(6), seed=1, workers=1, {option})
        assert len(set(first)) == 6 and first == pm.map(draw, range(6), seed=1, workers=2, {option})
        assert all(type(each.error) is pm.CannotSend for each in pm.map(model, list(batches), errors="continue"))
    """)


def test_a_pinned_worker_sees_its_own_gpu_alone_and_the_kernel_starts_no_cuda():
    run("""
        def look(_): return torch.cuda.device_count(), str(torch.cuda.get_device_properties(0).uuid)
        last = torch.cuda.device_count() - 1
        [(count, uuid)] = pm.map(look, [0], gpus=[last])
        assert count == 1 and not torch.cuda.is_initialized()
        assert uuid == str(torch.cuda.get_device_properties(last).uuid)
    """)


def test_a_loader_pins_its_batches_and_its_workers_hold_no_gpu_memory():
    run("""
        torch.ones(1, device="cuda")
        data = torch.utils.data.TensorDataset(torch.rand(64, 10_000))
        stock = torch.utils.data.DataLoader(data, 8, num_workers=2, pin_memory=True)
        assert all(a.is_pinned() and torch.equal(a, b) for [a], [b] in zip(pm.loader(stock), stock, strict=True))
        assert [row["gpus"] for row in pm.snapshot()["workers"] if row["role"] == "loader"] == [[], []]
    """)


def test_memory_names_a_graph_on_the_device_and_what_it_cannot_explain():
    run("""
        import builtins, re
        from parallel_magics.memory.notebook import Reports
        weights = torch.ones(5_000_000, device="cuda", requires_grad=True)
        losses = [weights.exp().sum() for _ in range(3)]
        builtins.hidden = torch.ones(25_000_000, device="cuda")
        text = Reports().make(globals())
        assert re.search(r"cuda:0: 80 MB\\n  losses +60 MB", text), text
        assert re.search(r"10\\d MB is not explained", text), text
    """)


def test_idle_workers_give_back_their_cached_memory():
    run("""
        pm.map(lambda _: torch.ones(1 << 30, dtype=torch.uint8, device="cuda").sum().item(), [0], workers=1)
        [reserved] = pm.map(lambda _: torch.cuda.memory_reserved(), [0], workers=1)
        assert reserved < 1 << 27, reserved
    """)


def test_a_seed_reaches_the_gpu_in_the_kernel_too():
    run("""
        def draw(_): return torch.rand((), device="cuda").item()
        torch.manual_seed(3)
        assert pm.map(draw, range(3), seed=1, serial=True) == pm.map(draw, range(3), seed=1)
        after = draw(0)
        torch.manual_seed(3)
        assert after == draw(0)
    """)


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_ranks_train_the_kernels_model_after_it_has_used_cuda(ranks):
    if len(subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.splitlines()) < ranks:
        pytest.skip("there is only one GPU")
    run(f"""
        import torch.distributed as dist
        model = torch.nn.Linear(4, 1).cuda()
        before = model.bias.item()
        def train(model):
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            wrapped(torch.ones(1, 4, device="cuda")).sum().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            return model.bias.device.index, "nccl" in dist.get_backend()
        assert pm.launch(train, model, ranks={ranks}, gpus="all") == [(rank, True) for rank in range({ranks})]
        assert abs(model.bias.item() - (before - 1)) < 1e-5 and model.bias.is_cuda
    """)
