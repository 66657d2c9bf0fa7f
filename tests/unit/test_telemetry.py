"""Trends, glances, and whose GPU memory is whose. NVML and torch's CUDA books are stand-ins."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from parallel_magics import system
from parallel_magics.pool.gpus import resolve
from parallel_magics.telemetry import findings, gpu_memory, nvml, trends
from parallel_magics.telemetry.text import ITEM_LENGTH, glance
from tests.support import STAND_IN

MB = 1_000_000


@pytest.mark.parametrize(
    ("megabytes", "climbs"),
    [
        (lambda t: 10 * t, True),
        (lambda t: 2 * t + 300 * (t % 3), True),  # a slow leak under large swings
        (lambda t: 200 * (t // 3), True),
        (lambda t: 500, False),
        (lambda t: 0.2 * t, False),
        (lambda t: 400 * min(t, 12), False),  # an allocator warms up
        (lambda t: 4000 * (1 - 0.85**t), False),
        (lambda t: 3000 * (t > 30), False),
        (lambda t: 100 * (t % 9), False),
    ],
)
def test_only_a_steady_climb_is_one(megabytes, climbs):
    trend, verdicts = trends.Trend(), []
    for second in range(200):
        trend.add(trends.Point(second, int(megabytes(second) * MB), second))
        verdicts.append(trend.climb() is not None)
    assert verdicts[-1] == any(verdicts) == climbs


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Call it with the devices that the stand-in should report."""
    spec = importlib.util.spec_from_file_location("pynvml", STAND_IN / "pynvml.py")
    monkeypatch.setitem(sys.modules, "pynvml", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["pynvml"])
    monkeypatch.setenv("STAND_IN_NVML", str(tmp_path / "nvml.json"))

    def install(*devices):
        named = [{"uuid": f"GPU-{'abc'[n]}", "name": "Card", **device} for n, device in enumerate(devices)]
        (tmp_path / "nvml.json").write_text(json.dumps(named)) if devices else None
        nvml._library.cache_clear()
        return gpu_memory.Attribution()

    yield install
    nvml._library.cache_clear()


def locked(*reserved, **more):
    return {"reserved": reserved, "peak": reserved, **more}


def held(attribution, pid, figures):
    return [(each["uuid"], each["memory_bytes"], each["source"]) for each in attribution.of(pid, figures)]


def test_without_a_driver_torchs_own_figure_serves(gpus):
    assert gpus().devices == [] == held(gpus(), 7, {})
    assert held(gpus(), 7, locked(0, 900)) == [(None, 900, "torch")]


def test_nvml_attributes_compute_and_graphics_memory_once(gpus):
    seen = gpus({"compute": [[7, 500], [8, 90]], "graphics": [[7, 500]], "used": 590, "total": 999, "load": 0}, {})
    assert held(seen, 7, locked(200, 0)) == [("GPU-a", 500, "nvml")] and held(seen, 8, {}) == [("GPU-a", 90, "nvml")]
    assert [device[3:6] for device in seen.devices] == [(590, 999, 0), (None, None, None)]


@pytest.mark.parametrize("listed", [[[7, None]], [[7, 0]], [[4242, 800]], [[7, 50]]])
def test_memory_that_nvml_hides_or_gives_to_another_pid_comes_from_torch(gpus, listed):
    assert held(gpus({"compute": listed}), 7, locked(300)) == [("GPU-a", 300, "torch")]


def test_unknown_memory_is_none_and_never_zero(gpus):
    assert held(gpus({"compute": [[7, 0]]}), 7, {}) == [("GPU-a", None, "nvml")]


def test_in_a_container_a_hosts_pid_is_not_taken_for_ours(gpus, monkeypatch):
    monkeypatch.setattr(system.machine, "in_container", lambda: True)
    monkeypatch.setattr(system.machine, "has_opened_cuda", lambda pid: pid == 8)
    seen = gpus({"compute": [[7, 800], [8, 900]]}, {})
    assert held(seen, 7, {}) == [] and held(seen, 8, {}) == [("GPU-a", 900, "nvml")]
    assert held(seen, 8, locked(300, listed="1")) == [("GPU-b", 300, "torch")]


def test_reordered_devices_are_keyed_by_uuid(gpus):
    assert held(gpus({}, {}, {}), 7, locked(10, 20, listed="2,GPU-a")) == [
        ("GPU-c", 10, "torch"),
        ("GPU-a", 20, "torch"),
    ]
    unlike = gpus({}, {"name": "Faster"})
    assert held(unlike, 7, locked(10, 0)) == [(None, 10, "torch")]
    assert held(unlike, 7, locked(10, 0, order="PCI_BUS_ID")) == [("GPU-a", 10, "torch")]


@pytest.mark.parametrize(
    ("listed", "names"),
    [(None, ["MIG-1", "MIG-2", "GPU-b"]), ("1,0", ["GPU-b", "MIG-1", "MIG-2"]), ("MIG-2", ["MIG-2"])],
)
def test_all_gpus_are_a_cards_mig_instances(gpus, monkeypatch, listed, names):
    gpus({"instances": [{"uuid": f"MIG-{n}", "name": "1g"} for n in (1, 2)]}, {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert [each.name for each in resolve("all")] == names


@pytest.mark.parametrize("query", ["nvmlDeviceGetName", "nvmlDeviceGetUUID", "nvmlDeviceGetMemoryInfo", "nvmlInit"])
def test_bytes_from_the_driver_that_are_no_text_cost_one_figure(gpus, monkeypatch, query):
    monkeypatch.setattr(sys.modules["pynvml"], query, lambda *_: b"\xf8".decode())
    assert len(gpus({"used": 1, "total": 2}).devices) == (query != "nvmlInit")
    assert query == "nvmlInit" or resolve("all")[0].name in ("GPU-a", "0")


def test_mig_instances_are_the_devices(gpus):
    instances = [{"uuid": f"MIG-{n}", "name": "1g", "used": n, "total": 9, "compute": [[n, 40]]} for n in (1, 2)]
    seen = gpus({"instances": instances, "compute": [[1, 40], [2, 40]]})
    assert [(each.uuid, each.number, each.utilization) for each in seen.devices] == [
        ("MIG-1", 0, None),
        ("MIG-2", 0, None),
    ]
    assert held(seen, 2, {}) == [("MIG-2", 40, "nvml")] and held(seen, 7, locked(5, listed="MIG-2")) == [
        ("MIG-2", 5, "torch")
    ]


def test_findings_name_a_stray_context_and_a_gpu_leak(gpus, monkeypatch):
    watch, devices = findings.MemoryWatch(), [{"uuid": "GPU-a", "index": 0}, {"uuid": "GPU-b", "index": 1}]

    def look(second, stray, memory):
        monkeypatch.setattr(findings.time, "perf_counter", lambda: second)
        seen = gpus({"compute": [[7, 400 * MB]] * stray}, {"compute": [[7, memory + 400 * MB]]})
        row = {"id": "1", "role": "pool", "index": 3, "host": None, "done": second}
        row["gpus"] = seen.of(7, locked(0, memory))
        return [each["text"] for each in watch.look([(row, 0)], devices, collecting=True, loaders=[])]

    assert look(0, False, 0) == [] == look(1, False, 900 * MB)
    [stray] = look(2, True, 900 * MB)
    assert stray.startswith("Worker 3 holds a context of 400 MB on GPU 0") and "--gpus" in stray
    [leak] = [look(second, False, (900 + 50 * second) * MB) for second in range(3, 30)][-1]
    assert leak.startswith("Worker 3's memory on GPU 1 climbs steadily")


def test_a_glance_is_short_and_runs_no_code_of_the_item():
    class Trap:
        def __repr__(self):
            raise AssertionError

    assert glance((1, "a", [Trap(), 2.5], Path("p"), None)) == "(1, 'a', [Trap, 2.5], 'p', …)"
    for path in ("/long" * 40 + "/scan.tif", Path("/long" * 40, "scan.tif")):
        assert len(glance(path)) == ITEM_LENGTH and glance(path).endswith("/long/scan.tif'")
    assert len(glance("é" * 10**6)) == ITEM_LENGTH and glance(10**9999) == "int" and glance(os.environ) == "_Environ"
