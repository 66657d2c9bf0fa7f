"""Calls that depend on the operating system. The cgroup files are made up; the rest is real."""

import contextlib
import ctypes
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from parallel_magics import system


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, sys.maxsize),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, sys.maxsize),
        ({}, sys.maxsize),
    ],
)
def test_the_cpu_quota(tmp_path, files, cpus):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert system.machine.cpu_quota(tmp_path) == cpus


def test_a_private_map_shows_which_pages_were_written():
    fd = system.files.nameless()
    os.write(fd, b"a" * 3 * system.machine.PAGE)
    view = system.files.map_private(fd)
    address = ctypes.addressof(view.obj)
    assert view[0] == ord("a") and system.machine.is_untouched(address, len(view))
    view[2 * system.machine.PAGE] = 0
    assert system.machine.is_untouched(address, 2 * system.machine.PAGE) and not system.machine.is_untouched(
        address, len(view)
    )
    assert os.pread(fd, 1, 2 * system.machine.PAGE) == b"a"
    os.close(fd)
    del view
    assert not system.machine.is_untouched(address, 1)


def test_the_path_of_other_systems_runs_jobs_and_leaves_no_worker(tmp_path):
    """Every process is told that this is not Linux."""
    (tmp_path / "sitecustomize.py").write_text("from parallel_magics import system\nsystem.machine.LINUX = False")
    script = """
        import os, time, parallel_magics as pm
        table, file = bytearray(200_000), open("sitecustomize.py")
        def work(i):
            [int, os.abort, lambda: time.sleep(600)][i]()
            return table, file.read(4), "memfd:parallel" in open("/proc/self/maps").read(), pm.system.machine.LINUX
        good, *bad = pm.map(work, range(3), workers=2, timeout=2, errors="continue", private="file")
        assert good == (table, "from", False, False) and [type(b.error) for b in bad] == [pm.WorkerDied, pm.ItemTimeout]
        print(*pm.map(lambda _: os.getpid(), range(2), workers=2), flush=True)
        os.kill(os.getpid(), 9)
    """
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-c", textwrap.dedent(script)], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == -9, done.stderr
    for pid in map(int, done.stdout.split()):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert all(each.status() == "zombie" for each in psutil.wait_procs([psutil.Process(pid)], 10)[1])
