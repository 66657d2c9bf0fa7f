"""What is particular to a Dask cluster. The contracts of loops and maps run on one in their own files."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import STAND_IN
from tests.support.cluster import Cluster

WAIT = """
    def wait_for(name):
        while not os.path.exists(name): time.sleep(0.02)
    def note(name, text="x"):
        with open(name, "a") as file: file.write(text)
"""


@pytest.fixture(scope="module")
def lasting_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.stop()


@pytest.fixture
def cluster(kernel, lasting_cluster):
    kernel.run(lasting_cluster.connect)
    kernel.run(WAIT)
    yield lasting_cluster
    kernel.run("client.close()")


@pytest.fixture
def own_cluster(kernel, tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    kernel.run(cluster.connect)
    kernel.run(WAIT)
    yield cluster
    kernel.run("client.close(timeout=2) if client.status == 'running' else None")
    cluster.stop()


def test_a_crash_runs_once_and_the_client_is_left_as_it_was(kernel, cluster):
    output = kernel.run("""
        def footprint(dask_worker): return os.getpid(), sorted(dask_worker.plugins), len(dask_worker.state.tasks)
        before = client.run(footprint)
        got = pm.map(lambda i: i == 7 and (note("runs"), os.abort()) or i, range(20), pool=client, errors="continue")
        assert got[8:] == list(range(8, 20)) and open("runs").read() == "x"
        rows = [row for row in pm.snapshot()["workers"] if row["host"]]
        assert {row["host"] for row in rows} == {os.uname().nodename} and "dead" in {row["state"] for row in rows}
        deadline = time.time() + 30  # the tasks that stand for the job end a little after it
        while (client.run(footprint) != before or client.futures) and time.time() < deadline: time.sleep(0.1)
        assert client.run(footprint) == before and not client.futures
    """)
    assert f"on {os.uname().nodename} with SIGABRT" in output.stderr
    log = (cluster.folder / "worker0" / "log").read_text()
    assert log.count("parallel_magics_call") <= log.count("'eval'")  # once for each greeting
    assert (
        "one for each thread" in kernel.run("%%parallel --pool client -n 7\nfor _ in 'a': pass", "UsageError").message
    )


def test_a_job_keeps_its_modules_while_another_runs(kernel, cluster, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "tardy.py").write_text("WORD = 'tardy'")
    kernel.run("""
        sys.path.append(os.path.abspath("lib"))
        def work(i):
            if i < 8: return i
            import tardy
            return tardy.WORD
        stream = pm.imap(work, range(9), window=2, pool=client)
        assert next(stream) == 0 and pm.map(abs, [-1] * 9, pool=client) == [1] * 9
        assert list(stream)[-1] == "tardy"
    """)


def test_own_modules_and_variables_go_along(kernel, cluster, tmp_path):
    for name, source in {
        "helper.py": "import kit.deep\ndef scale(x):\n    return kit.deep.RATE // x",
        "kit/__init__.py": "",
        "kit/deep.py": "RATE = 6",
        "late.py": "WORD = 'late'",
    }.items():
        (tmp_path / "lib" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "lib" / name).write_text(source)
    kernel.run("""
        import importlib
        sys.path.append(os.path.abspath("lib"))
        import helper
        os.environ["SET_LATER"] = "yes"
        def work(x):
            import late
            return helper.scale(x), late.WORD, os.environ["SET_LATER"], any(p.endswith("/lib") for p in sys.path)
        assert pm.map(work, [2, 3], pool=client) == [(3, "late", "yes", False), (2, "late", "yes", False)]
        with open("lib/helper.py", "a") as file: file.write(" + 100")
        importlib.reload(helper)
        assert pm.map(helper.scale, [2, 3] * 4, pool=client) == [103, 102] * 4
    """)
    assert (
        "return kit.deep.RATE // x"
        in kernel.run("pm.map(helper.scale, [0], pool=client)", "ZeroDivisionError").traceback
    )
    kernel.run("sys.path.pop(); del sys.modules['helper'], sys.modules['kit'], sys.modules['kit.deep']")


def test_shared_data_crosses_once_to_a_machine(kernel, cluster):
    kernel.run("""
        import numpy as np
        table = np.arange(5_000_000)
        def work(i):
            note(f"at{pm.current_worker().index}"), wait_for("at0"), wait_for("at1")
            line = next(l for l in open("/proc/self/maps") if int(l.split("-")[0], 16) == table.ctypes.data)
            return int(table[-1]), os.getpid(), line.split()[4]
        last, pids, files = map(set, zip(*pm.map(work, range(2), pool=client)))
        assert last == {4_999_999} and len(pids) == 2 and len(files) == 1
    """)


def test_remote_figures_are_in_the_snapshot(kernel, cluster):
    kernel.run("""
        stream = pm.imap(wait_for, ["go", "go"], pool=client)
        def rows(): return [row for row in pm.snapshot()["workers"] if row["host"] and row["state"] == "busy"]
        while [row["item"] for row in rows()] != ["'go'"] * 2: time.sleep(0.1)
        assert all(row["memory_bytes"] > 1e6 and row["gpus"] == [] for row in rows())
        note("go")
        assert list(stream) == [None, None] and rows() == []
    """)


def test_a_missing_package_is_named_before_any_item_runs(kernel, cluster, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "rare.py").write_text("def twice(x): return 2 * x")
    kernel.run("sys.path.append(os.path.abspath('site-packages'))\ndef inside(x):\n    note('ran')\n    import rare")
    for code in ("pm.map(inside, [1], pool=client)", "import rare\npm.map(lambda x: rare.twice(x), [1], pool=client)"):
        message = kernel.run(code, raises="ParallelError").message
        assert f"{os.uname().nodename} (the Dask worker tcp://127.0.0.1:" in message and "lacks rare" in message
    kernel.run("sys.path.pop(); assert not os.path.exists('ran')")


def test_another_python_is_named(kernel, cluster):
    """There is one Python here, so a Dask worker's version number is faked."""
    kernel.run("client.run(exec, 'import sys; sys.real, sys.version_info = sys.version_info, (3, 99, 0)', {})")
    try:
        assert "has Python 3.99" in kernel.run("pm.map(abs, [1], pool=client)", raises="ParallelError").message
    finally:
        kernel.run("client.run(exec, 'import sys; sys.version_info = sys.real', {})")
    kernel.run("assert pm.map(abs, [-1], pool=client) == [1]")


def test_machines_are_lost_and_join_mid_job(kernel, own_cluster, tmp_path):
    def replace_both(_):
        if len(own_cluster.workers) == 2:
            family = own_cluster.descendants()
            for worker in own_cluster.workers[:]:
                worker.kill()
            assert not [each for each in psutil.wait_procs(family, 20)[1] if each.status() != "zombie"]
            for _ in range(3):
                own_cluster.add_worker()

    output = kernel.run(
        """
        first = set(client.run(os.getpid).values())
        def work(i):
            import psutil
            machine = psutil.Process().parent().ppid()
            if machine in first and i >= 4:
                note(f"old{machine}"), [wait_for(f"old{each}") for each in first], print("held"), time.sleep(600)
            elif i >= 4:
                note(f"new{machine}")
                while sum(name.startswith("new") for name in os.listdir()) < 3: time.sleep(0.02)
            return i
        assert pm.map(work, range(40), pool=client, chunk=1) == list(range(40))
        """,
        on_stdout=replace_both,
    )
    assert output.stderr.count("was lost") == 2


def test_a_lost_scheduler_keeps_what_has_finished(kernel, own_cluster, lasting_cluster):
    kernel.run("def work(i): return (time.sleep(2), print('held'), time.sleep(600)) if i == 5 else i")
    code = "pm.map(work, range(6), pool=client, chunk=1)"
    output = kernel.run(code, raises="ParallelError", on_stdout=lambda _: own_cluster.scheduler.kill())
    assert "lost its scheduler" in output.message
    kernel.run("assert pm.last_job().results == {i: i for i in range(5)}")
    assert "Connect a new one as `client`" in kernel.run("pm.last_job().resume()", raises="ParallelError").message
    kernel.run(lasting_cluster.connect)
    kernel.run("def work(i): return -i\nassert pm.last_job().resume() == [0, 1, 2, 3, 4, -5]")


def test_an_interrupt_returns_though_a_machine_is_silent(kernel, own_cluster):
    def freeze(_):
        for worker in own_cluster.workers:
            worker.send_signal(signal.SIGSTOP)
        kernel.manager.interrupt_kernel()

    code = "pm.map(lambda i: (print('held'), time.sleep(600)), [0], pool=client)"
    kernel.run(code, raises="KeyboardInterrupt", on_stdout=freeze, seconds=25)
    for worker in own_cluster.workers:
        worker.send_signal(signal.SIGCONT)
    kernel.run("assert pm.map(abs, [-1, -2], pool=client) == [1, 2]")


def test_a_script_leaves_nothing_on_the_cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), workers=1, start_method="spawn")
    try:
        lines = [line.strip() for line in cluster.connect.splitlines()]
        script = "\n".join([*lines, "import parallel_magics as pm", "print(pm.map(lambda x: -x, [1], pool=client))"])
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
        assert (done.stdout, done.stderr) == ("[-1]\n", "")
        deadline = time.monotonic() + 45
        while cluster.descendants():
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        cluster.stop()


def test_a_remote_workers_gpu_memory_is_shown(kernel, tmp_path, tmp_path_factory):
    """There is no GPU, so the Dask worker has a stand-in for the driver."""
    cluster, path = Cluster(tmp_path_factory.mktemp("cluster"), workers=0), str(STAND_IN)
    (tmp_path / "nvml.json").write_text(json.dumps([{"uuid": "GPU-a", "name": "Card"}]))
    try:
        cluster.add_worker(
            PYTHONPATH=os.pathsep.join(filter(None, [path, os.environ.get("PYTHONPATH")])),
            STAND_IN_NVML=str(tmp_path / "nvml.json"),
            DASK_DISTRIBUTED__DIAGNOSTICS__NVML="False",
        )
        kernel.run(cluster.connect)
        kernel.run("""
            import json
            def hold(_):
                card = {"uuid": "GPU-a", "name": "Card", "used": 500, "total": 900, "compute": [[os.getpid(), 500]]}
                with open("new.json", "w") as file: json.dump([card], file)
                os.replace("new.json", "nvml.json"), time.sleep(600)
            stream = pm.imap(hold, [0], pool=client)
            while not (held := [row["gpus"] for row in pm.snapshot()["workers"] if row["gpus"]]): time.sleep(0.2)
            assert [(gpu["uuid"], gpu["memory_bytes"], gpu["source"]) for [gpu] in held] == [("GPU-a", 500, "nvml")]
            assert [(gpu["host"], gpu["total_bytes"]) for gpu in pm.snapshot()["gpus"]] == [(os.uname().nodename, 900)]
            del stream
            client.close()
        """)
    finally:
        cluster.stop()


def test_a_fault_of_a_link_is_told_and_the_job_goes_on(kernel, cluster):
    output = kernel.run("""
        from unittest import mock
        from parallel_magics.backends.dask.links import RelayLink
        faults, require = [LookupError("no greeting")], RelayLink.require
        async def fail_once(link, modules):
            if faults: raise faults.pop()
            await require(link, modules)
        with mock.patch.object(RelayLink, "require", fail_once):
            assert pm.map(abs, [-1, -2], pool=client) == [1, 2] and not faults
    """)
    assert "a link to the Dask cluster has failed" in output.stderr and "LookupError: no greeting" in output.stderr


def test_two_jobs_at_once_each_keep_their_modules(kernel, cluster):
    kernel.run("""
        import importlib
        def lazily(name):
            os.mkdir(name), sys.path.append(os.path.abspath(name))
            open(f"{name}/{name}.py", "w").write(f"NAME = {name!r}")
            importlib.invalidate_caches()
            exec(f"def work(n):\\n    if n >= 20:\\n        import {name}\\n        return {name}.NAME", globals())
            return pm.imap(work, range(24), pool=client, window=2)
        first, second = lazily("first_own"), lazily("second_own")
        for name in ("first_own", "second_own"): os.remove(f"{name}/{name}.py")
        assert list(zip(first, second))[-1] == ("first_own", "second_own")
    """)
