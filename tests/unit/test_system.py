"""Calls that depend on the operating system. The cgroup files are made up; the rest is real."""

import ctypes
import os
import subprocess
import sys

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


@pytest.mark.parametrize("folder", ["cpu/jobs", "cpu/jobs/mine", "user"])
def test_the_cpu_quota_of_a_parent(tmp_path, monkeypatch, folder):
    (tmp_path / "listing").write_text("5:cpuset:/other\n4:cpu,cpuacct:/jobs/mine\n0::/user/session\n")
    monkeypatch.setattr(system.machine, "_proc", lambda _: tmp_path / "listing")
    (tmp_path / folder).mkdir(parents=True)
    for name, text in {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000", "cpu.max": "200000 100000"}.items():
        (tmp_path / folder / name).write_text(text)
    assert system.machine.cpu_quota(tmp_path) == 2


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


def test_objects_are_aged_once_in_a_while_unless_the_user_has_frozen_some():
    code = """if 1:
        import gc
        from parallel_magics.system.collector import age_objects
        gc.disable()
        gc.freeze(), age_objects()
        assert gc.get_freeze_count()
        gc.unfreeze()
        for stays_young in False, True:
            young = [[]]
            age_objects()
            assert any(each is young for each in gc.get_objects(0)) == stays_young and not gc.get_freeze_count()
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
