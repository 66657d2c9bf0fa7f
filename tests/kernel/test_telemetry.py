"""The snapshot, its findings, the inline monitor and the timeline. NVML and torch's CUDA books are stand-ins."""

import stat
import time
from pathlib import Path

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


def test_a_fault_of_the_publisher_is_told_once_and_it_goes_on(new_kernel):
    output = new_kernel.run("""
        from unittest import mock
        from parallel_magics.jobs.reporting.publisher import pages, status
        def fail(): raise LookupError("no rows")
        with mock.patch.object(status, "entries", side_effect=fail) as entries:
            pm.map(abs, [1])
            while entries.call_count < 6: pm.map(abs, [1]), time.sleep(0.05)
        pm.map(len, ["a"])
        while not any(job["label"] == "len" for job in pages.board.read_state()["jobs"]): time.sleep(0.05)
    """)
    assert output.stderr.count("has failed") == output.stderr.count("LookupError: no rows") == 1


def test_items_in_threads_count_in_the_throughput(notebook):
    notebook.run("""
        def ask(n):
            time.sleep(0.1)
            rates.extend(point["items_per_s"] or 0 for point in pm.snapshot()["history"][-1:] if point["time"] > start)
        rates, start = [], time.time() + 0.5
        pm.map(ask, range(60), io=2)
        assert 1 < max(rates) < 30, rates
    """)
