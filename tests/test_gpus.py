"""Pinning. Only the tests marked `gpu` use a real device; the others fake NVML's answers, since there may be none."""

import shutil

import pytest

from parallel_magics.transfer.adapters import torch_

FAKE_NVML = """
    import pynvml
    models = ["A", "A", "A"]
    pynvml.nvmlInit = pynvml.nvmlShutdown = int
    pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = models.__len__, int
    pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetName = "GPU-{}f".format, models.__getitem__
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    class Early:
        def __reduce__(self): return os.getenv, ("CUDA_VISIBLE_DEVICES",)
    early = Early()
    def pins(**options):
        def look(_):
            me = pm.current_worker()
            open(f"{me.index}.met", "w").close()
            while sum(name.endswith(".met") for name in os.listdir()) < me.count: time.sleep(0.01)
            assert early == os.environ.get("CUDA_VISIBLE_DEVICES")
            return me.index, me.gpu, early
        found = sorted(set(pm.map(look, range(4), chunk=1, **options)))
        for index, _, _ in found: os.remove(f"{index}.met")
        return [pin[1:] for pin in found]
"""


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")(test))


def test_workers_are_pinned_in_turn_within_the_inherited_devices(new_kernel):
    new_kernel.run(FAKE_NVML)
    new_kernel.run("""
        assert pins(gpus="all") == [(0, "GPU-0f"), (1, "GPU-1f"), (2, "GPU-2f")]
        assert pins(gpus=[2, 1], workers=3) == [(2, "GPU-2f"), (1, "GPU-1f"), (2, "GPU-2f")]
        assert pins(workers=1) == [(None, None)]
        os.environ["CUDA_VISIBLE_DEVICES"] = "2, GPU-0,MIG-7,9,1"
        assert pins(gpus="all") == [(0, "GPU-2f"), (1, "GPU-0f"), (2, "MIG-7")]
        models[0] = "a faster one"
        assert pins(gpus=0) == [(0, "2")]
        with pm.Pool(gpus="1") as pool: assert pins(pool=pool) == [(1, "GPU-0f")]
    """)
    assert "GPU 1" in new_kernel.run("%workers restart --gpus 1\nassert pins() == [(1, 'GPU-0f')]").stdout
    message = new_kernel.run("%parallel --gpus 0,3 [x for x in 'a']", raises="ParallelError").message
    assert "There is no GPU 3: the kernel sees GPUs 0 to 2, with CUDA_VISIBLE_DEVICES=" in message


def test_asking_for_a_gpu_that_is_not_there_is_a_clear_error(new_kernel):
    new_kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    for code in ("pm.map(abs, [1], gpus='all')", "pm.Pool(gpus=[0])", "%workers start --gpus 0"):
        assert "No GPU is available" in new_kernel.run(code, raises="ParallelError").message
    new_kernel.run("assert pm.map(abs, [-1]) == [1]")


def test_a_pinned_worker_renames_devices_both_ways():
    pinning = type(torch_.pinning)()
    assert pinning.arriving("cuda:3") == pinning.leaving("cuda:3") == "cuda:3"
    pinning.on = True
    assert [pinning.leaving("cuda:0"), pinning.arriving("cuda:3"), pinning.leaving("cuda:0")] == [
        "cuda",
        "cuda:0",
        "cuda:3",
    ]
    assert pinning.arriving("cpu") == pinning.leaving("cpu") == "cpu"


@gpu
@pytest.mark.parametrize("option", ["", "gpus='all'"])
def test_cuda_tensors_and_models_cross(new_kernel, option):
    new_kernel.run(f"""
        import torch
        device = torch.device("cuda", torch.cuda.device_count() - 1)
        model, batches = torch.nn.Linear(8, 2).to(device), torch.rand(4, 5, 8, device=device)
        with torch.no_grad():
            got = pm.map(lambda batch: model(batch) + torch.ones(1, device=device), list(batches), {option})
            assert all(y.device == device and torch.allclose(y, model(x) + 1) for x, y in zip(batches, got))
        draw = lambda _: torch.rand((), device="cuda").item()
        first = pm.map(draw, range(6), seed=1, workers=1, {option})
        assert len(set(first)) == 6 and first == pm.map(draw, range(6), seed=1, workers=2, {option})
    """)
    new_kernel.run("pm.map(model, list(batches))", raises="CannotSend")


@gpu
def test_a_pinned_worker_sees_its_own_gpu_alone_and_the_kernel_starts_no_cuda(new_kernel):
    new_kernel.run("""
        import torch
        def look(_):
            return torch.cuda.device_count(), f"GPU-{torch.cuda.get_device_properties(0).uuid}", pm.current_worker().gpu
        last = torch.cuda.device_count() - 1
        [(count, uuid, number)] = pm.map(look, [0], gpus=[last])
        assert (count, number) == (1, last) and not torch.cuda.is_initialized()
        assert uuid == f"GPU-{torch.cuda.get_device_properties(last).uuid}"
    """)
