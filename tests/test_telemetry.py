"""The snapshot, its findings, the inline monitor and the timeline. NVML and torch's CUDA books are stand-ins."""

import importlib.util
import json
import os
import stat
import sys
import time
from pathlib import Path

import pytest

from parallel_magics import system
from parallel_magics.telemetry import findings, gpu_memory, nvml, trends
from parallel_magics.telemetry.text import ITEM_LENGTH, glance

STAND_IN = Path(__file__).parent / "stand_in"
MB = 1_000_000
KEYS = {
    "jobs": {"id", "label", "state", "done", "failed", "total", "items_per_s"},
    "workers": {"pid", "role", "index", "state", "item", "done", "cpu_percent", "memory_bytes", "gpus"},
}
UNTIL = """
    def until(wanted):
        while not (found := wanted(pm.snapshot())): time.sleep(0.2)
        return found
    def pool(snapshot): return [row for row in snapshot["workers"] if row["role"] == "pool" and row["state"] != "dead"]
"""


def test_the_snapshot_follows_a_job(new_kernel):
    new_kernel.run(UNTIL)
    new_kernel.run(f"""
        import json
        def work(name):
            while name == "slow" and not os.path.exists("go"): pass
            return 1 / len(name)
        stream = pm.imap(work, ["a", "", "slow", "b"], workers=2, errors="continue", ordered=False)
        [next(stream) for _ in range(3)]
        def spins(row): return row["item"] == "'slow'" and (row["cpu_percent"] or 0) > 9
        [busy] = until(lambda now: list(filter(spins, pool(now))))
        now = json.loads(json.dumps(pm.snapshot()))
        assert all(keys <= row.keys() for name, keys in {KEYS}.items() for row in now[name])
        assert (busy["state"], busy["item_index"]) == ("busy", 2) and now["gpus"] == now["loaders"] == []
        [job], kernel = now["jobs"], now["workers"][0]
        assert [job[key] for key in ("label", "state", "done", "failed", "total")] == ["work", "running", 2, 1, 4]
        assert (kernel["pid"], kernel["role"], kernel["state"], kernel["done"]) == (os.getpid(), "kernel", "busy", None)
        open("go", "w").close()
        list(stream)
        now = pm.snapshot()
        assert now["jobs"][0]["state"] == "finished" and sum(row["done"] for row in pool(now)) == 3
        assert {{(row["state"], row["item"]) for row in pool(now)}} == {{("idle", None)}}
    """)


def test_memory_counts_shared_pages_once(new_kernel):
    new_kernel.run(UNTIL)
    new_kernel.run("""
        import numpy as np
        table = np.ones(50_000_000)
        def work(i): table.sum(), open(str(i), "w").close(), time.sleep(600)
        stream = pm.imap(work, range(3), workers=3)
        while not all(map(os.path.exists, "012")): time.sleep(0.1)
        assert 390e6 < sum(row["memory_bytes"] for row in pool(pm.snapshot())) < 600e6
    """)


def test_calls_on_a_pool_are_one_job_with_a_total(kernel):
    kernel.run(UNTIL)
    kernel.run("""
        with pm.Pool(1) as workers:
            calls = [workers.apply_async(time.sleep, [seconds]) for seconds in (0, 600, 600)]
            calls[0].get()
            job = pm.snapshot()["jobs"][0]
            assert [job[key] for key in ("label", "state", "done", "total")] == ["Calls of sleep", "running", 1, 3]
        assert pm.snapshot()["jobs"][0]["state"] == "cancelled"
    """)


def test_a_script_has_a_snapshot_too():
    import parallel_magics as pm

    pm.map(abs, range(5), workers=1)
    assert pm.snapshot()["jobs"][0]["done"] == 5


def test_the_board_is_the_users_alone_and_goes_with_the_kernel(new_kernel):
    new_kernel.run("pm.map(abs, [1], workers=2)\npm.snapshot()")
    file = Path(new_kernel.manager.connection_file)
    [board] = file.parent.glob(f"parallel-magics-{file.stem}-*")
    assert len(list(board.iterdir())) >= 6
    assert not any(
        stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [board, *board.glob("[!s]*"), board / "state.json"]
    )
    new_kernel.process.kill()
    deadline = time.monotonic() + 5
    while board.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_findings_name_a_stall_a_straggler_and_a_leak(new_kernel):
    new_kernel.run(UNTIL)
    new_kernel.run("""
        import ctypes
        pm.snapshot()
        telemetry = sys.modules["parallel_magics.telemetry"]
        telemetry.stalls.LEAST_SECONDS, telemetry.findings.STRAGGLER_SECONDS = 3, 1
        telemetry.trends.WINDOWS = 5, 60
        def texts(kind): return until(lambda now: [each["text"] for each in now["findings"] if each["kind"] == kind])
        def work(name):
            if name == "stuck":
                ctypes.PyDLL(None).sleep(600)
    """)
    new_kernel.run("""
        stream = pm.imap(work, ["a", "b", "stuck"], workers=2)
        next(stream), next(stream)
        [text] = texts("straggler")
        assert "on item 2 ('stuck')" in text and "the other worker is idle" in text, text
        [text] = texts("stalled")
        assert "item 2 ('stuck'), at `ctypes.PyDLL(None).sleep(600)` in cell [3], line 9" in text, text
        del stream
        kept, seen = pm.per_worker(lambda: []), set()
        for _ in pm.imap(lambda _: len(b"x" * 9_000_000) and time.sleep(0.1), range(140), workers=2):
            seen.update(each["kind"] for each in pm.snapshot()["findings"])
        assert not seen, seen
        for _ in pm.imap(lambda _: kept().append(b"x" * 5_000_000) or time.sleep(0.1), range(400), workers=1):
            if found := pm.snapshot()["findings"]: break
        assert [each["kind"] for each in found] == ["memory-growth"] and "Worker 0's memory climbs" in found[0]["text"]
    """)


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


def books(*reserved, **more):
    return {"reserved": reserved, "peak": reserved, **more}


def held(attribution, pid, figures):
    return [(each["uuid"], each["memory_bytes"], each["source"]) for each in attribution.of(pid, figures)]


def test_without_a_driver_torchs_own_figure_serves(gpus):
    assert gpus().devices == [] == held(gpus(), 7, {})
    assert held(gpus(), 7, books(0, 900)) == [(None, 900, "torch")]


def test_nvml_attributes_compute_and_graphics_memory_once(gpus):
    seen = gpus({"compute": [[7, 500], [8, 90]], "graphics": [[7, 500]], "used": 590, "total": 999, "load": 0}, {})
    assert held(seen, 7, books(200, 0)) == [("GPU-a", 500, "nvml")] and held(seen, 8, {}) == [("GPU-a", 90, "nvml")]
    assert [device[3:6] for device in seen.devices] == [(590, 999, 0), (None, None, None)]


@pytest.mark.parametrize("listed", [[[7, None]], [[7, 0]], [[4242, 800]], [[7, 50]]])
def test_memory_that_nvml_hides_or_gives_to_another_pid_comes_from_torch(gpus, listed):
    assert held(gpus({"compute": listed}), 7, books(300)) == [("GPU-a", 300, "torch")]


def test_unknown_memory_is_none_and_never_zero(gpus):
    assert held(gpus({"compute": [[7, 0]]}), 7, {}) == [("GPU-a", None, "nvml")]


def test_in_a_container_a_hosts_pid_is_not_taken_for_ours(gpus, monkeypatch):
    monkeypatch.setattr(system.machine, "in_container", lambda: True)
    monkeypatch.setattr(system.machine, "has_opened_cuda", lambda pid: pid == 8)
    seen = gpus({"compute": [[7, 800], [8, 900]]}, {})
    assert held(seen, 7, {}) == [] and held(seen, 8, {}) == [("GPU-a", 900, "nvml")]
    assert held(seen, 8, books(300, listed="1")) == [("GPU-b", 300, "torch")]


def test_reordered_devices_are_keyed_by_uuid(gpus):
    assert held(gpus({}, {}, {}), 7, books(10, 20, listed="2,GPU-a")) == [
        ("GPU-c", 10, "torch"),
        ("GPU-a", 20, "torch"),
    ]
    unlike = gpus({}, {"name": "Faster"})
    assert held(unlike, 7, books(10, 0)) == [(None, 10, "torch")]
    assert held(unlike, 7, books(10, 0, order="PCI_BUS_ID")) == [("GPU-a", 10, "torch")]


def test_mig_instances_are_the_devices(gpus):
    instances = [{"uuid": f"MIG-{n}", "name": "1g", "used": n, "total": 9, "compute": [[n, 40]]} for n in (1, 2)]
    seen = gpus({"instances": instances, "compute": [[1, 40], [2, 40]]})
    assert [(each.uuid, each.number, each.utilization) for each in seen.devices] == [
        ("MIG-1", 0, None),
        ("MIG-2", 0, None),
    ]
    assert held(seen, 2, {}) == [("MIG-2", 40, "nvml")] and held(seen, 7, books(5, listed="MIG-2")) == [
        ("MIG-2", 5, "torch")
    ]


def test_findings_name_a_stray_context_and_a_gpu_leak(gpus, monkeypatch):
    watch, devices = findings.MemoryWatch(), [{"uuid": "GPU-a", "index": 0}, {"uuid": "GPU-b", "index": 1}]

    def look(second, stray, memory):
        monkeypatch.setattr(findings.time, "perf_counter", lambda: second)
        seen = gpus({"compute": [[7, 400 * MB]] * stray}, {"compute": [[7, memory + 400 * MB]]})
        row = {"id": "1", "role": "pool", "index": 3, "host": None, "done": second}
        row["gpus"] = seen.of(7, books(0, memory))
        return [each["text"] for each in watch.look([(row, 0)], devices, collecting=True, loaders=[])]

    assert look(0, False, 0) == [] == look(1, False, 900 * MB)
    [stray] = look(2, True, 900 * MB)
    assert stray.startswith("Worker 3 holds a context of 400 MB on GPU 0") and "--gpus" in stray
    [leak] = [look(second, False, (900 + 50 * second) * MB) for second in range(3, 30)][-1]
    assert leak.startswith("Worker 3's memory on GPU 1 climbs steadily")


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


def test_a_glance_is_short_and_runs_no_code_of_the_item():
    class Trap:
        def __repr__(self):
            raise AssertionError

    assert glance((1, "a", [Trap(), 2.5], Path("p"), None)) == "(1, 'a', [Trap, 2.5], 'p', …)"
    for path in ("/long" * 40 + "/scan.tif", Path("/long" * 40, "scan.tif")):
        assert len(glance(path)) == ITEM_LENGTH and glance(path).endswith("/long/scan.tif'")
    assert len(glance("é" * 10**6)) == ITEM_LENGTH and glance(10**9999) == "int" and glance(os.environ) == "_Environ"


def test_the_inline_monitor_ends_each_cell_as_static_html(new_kernel):
    output = new_kernel.run("%monitor\npm.map(int, ['<img src=x onerror=alert(1)>'], errors='continue')")
    markup = output.displays[0]["text/html"]
    assert "&lt;img src=x" in markup and "<img" not in markup and "No GPU found." in markup
    assert "takes no options" in new_kernel.run("%monitor on", raises="UsageError").stderr


def test_the_timeline_has_each_item_once_and_stays_small(kernel):
    kernel.run("""
        def work(item): time.sleep(0.15) or (item == "die" and os._exit(1)) or int(item)
        pm.map(work, ["1", "<b>$x$", "die", "2"], workers=2, errors="continue")
        finished, failed = pm.last_job().plot().data
        assert sorted(text.split(":")[0] for text in finished.hovertext) == ["item 0", "item 3"]
        assert len(failed.x) == 2 and "&lt;b&gt;&#36;x" in str(failed.hovertext) and min(*finished.x, *failed.x) > 0.14
        assert {*finished.y, *failed.y} <= {"worker 0", "worker 1"}
        pm.map(abs, range(9000), chunk=1)
        [bars] = pm.last_job().plot().data
        counts = [1 if text.startswith("item") else int(text.split()[0].replace(",", "")) for text in bars.hovertext]
        assert sum(counts) == 9000 and len(counts) <= 4000
    """)
