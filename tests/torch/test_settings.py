"""torch's settings reach the workers, and a change to a tensor on a device shows. The CPU stands in for the device."""

import pytest

STATE = """
    import torch
    b = torch.backends
    def attempt(read):
        try: return str(read())
        except RuntimeError: return "mixed"
    def state(_):
        flags = b.cudnn.deterministic, b.cudnn.benchmark, b.cudnn.enabled, b.mkldnn.enabled, b.cuda.flash_sdp_enabled()
        precisions = [each.fp32_precision for each in (b, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]
        modes = torch.is_deterministic_algorithms_warn_only_enabled(), torch.is_anomaly_enabled(), torch.ones(1).device
        return *flags, *precisions, *modes, repr(torch.ones(1, device="cpu") / 3), torch.cuda.is_initialized()
"""
STEPS = [
    "b.cudnn.deterministic = b.cudnn.benchmark = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest')",
    "b.cudnn.allow_tf32 = False",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'ieee'; b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cudnn.enabled = b.mkldnn.enabled = False; b.cuda.enable_flash_sdp(False)",
    "torch.use_deterministic_algorithms(True, warn_only=True); torch.set_printoptions(precision=9)",
    "torch.set_default_device('meta'); torch.set_anomaly_enabled(True)",
    "torch.set_default_device(None)",
]


def test_each_setting_is_followed(new_kernel):
    new_kernel.run(STATE)
    for step in STEPS:
        check = "got = pm.map(state, [0], workers=1)\nassert got == [state(0)] != [before], (got, state(0))"
        assert new_kernel.run(f"before = state(0)\n{step}\n{check}").stderr == "", step
    new_kernel.run("""
        rows = [torch.ones(0), torch.ones(2, 3).T, torch.ones(99_999)]
        with torch.device("meta"):
            got = pm.map(lambda row: (torch.ones(1).device.type, row + 1), rows, workers=1)
        assert all(device == "meta" and back.equal(row + 1) for (device, back), row in zip(got, rows))
        torch.set_default_device("cuda")
        assert pm.map(abs, [-1], workers=1) == [1] and not torch.cuda.is_initialized()
    """)


CHANGES = [
    "p.data.mul_(2)",
    "p.data[-1, -1] += 1e-3",
    "p.data.copy_(p.data.flip(0))",
    "model.half()",
    "p.grad = torch.ones_like(p); torch.optim.AdamW([p], fused=True).step()",
]


@pytest.mark.parametrize("change", CHANGES)
def test_the_mark_of_a_tensor_on_a_device_misses_no_change(kernel, change):
    kernel.run(f"""
        import torch
        from unittest import mock
        from parallel_magics.transfer.adapters import torch_
        model = torch.nn.Linear(33, 7)
        p = model.weight
        with mock.patch.object(torch_, "_is_on_host", lambda _: False), mock.patch.object(torch_, "_WORDS_AT_ONCE", 50):
            before = torch_.mark(p)
            assert before == torch_.mark(p.detach().clone().requires_grad_())
            {change}
            assert torch_.mark(p) != before
            assert torch_.mark(p[:1, 0]) != torch_.mark(p[:1, 1]) or p[0, 0] == p[0, 1]  # one element, with a stride
            odd = torch.arange(9, dtype=torch.uint8)
            others = odd[1:5], odd[2:6], odd[:0], odd[3], odd > 3, odd[::2], odd.to_sparse(), (2 * odd).to_sparse()
            assert len(set(map(torch_.mark, others))) == len(others)
    """)


def test_what_torch_puts_off_until_cuda_starts(new_kernel):
    """No GPU is needed: the test plays the start by making the calls that torch has queued."""
    new_kernel.run("""
        import torch
        from unittest import mock
        from parallel_magics.transfer.adapters import cuda_
        torch.cuda.manual_seed_all(5)
        saved, users = cuda_.save_generators(), list(torch.cuda._lazy_seed_tracker.get_calls())
        torch.cuda.manual_seed_all(6)
        assert torch.cuda._lazy_seed_tracker.get_calls() != users
        cuda_.restore_generators(saved)
        assert torch.cuda._lazy_seed_tracker.get_calls() == users

        def device_at_start(_):
            with mock.patch.object(torch.cuda, "set_device") as set_device:
                torch.cuda._queued_calls[-1][0]()
            return set_device.call_args.args, torch.cuda.is_initialized()
        cuda_.set_device(1)
        assert pm.map(device_at_start, [0], timeout=100) == [((1,), False)]
    """)
