"""Workers follow the kernel, share the work, and survive deaths and interrupts."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest


def test_loading_imports_no_heavy_library_and_starts_no_process(new_kernel):
    new_kernel.run("""
        %reload_ext parallel_magics
        assert not {"torch", "fastai", "pandas", "plotly", "dask", "numpy"} & set(sys.modules)
    """)
    assert new_kernel.process.children() == []


def test_a_warm_pool_follows_definitions_and_data(kernel):
    kernel.run("import numpy as np\ntable = np.zeros(400_000)\ndef g(): return 1\ndef f(_): return g() + table[9]")
    kernel.run("assert pm.map(f, range(4)) == [1] * 4")
    kernel.run("table[9] = 5\ndef g(): return 2\nassert pm.map(f, range(4)) == [7] * 4")
    kernel.run("del g\npm.map(f, range(4))", raises="NameError")


def test_a_function_that_is_mapped_again_is_sent_as_it_is_now(kernel):
    kernel.run("""
        def helper(x): return x + offset
        def f(x): return helper(abs(x))
        def agree(): assert pm.map(f, [-1]) == pm.map(f, [-1]) == [f(-1)]
        for offset in (0, 0.0, 5): agree()
        abs = lambda x: x
        agree()
        helper.__code__ = (lambda x, y=2: x * y).__code__
        for helper.__defaults__ in [(3,), (4,)]: agree()
        offset = [1]
        def helper(x): return x + offset[0]
        for offset[0] in (7, 8): agree()
    """)


def test_a_warm_pool_follows_the_users_modules(new_kernel, tmp_path):
    module = tmp_path / "tools.py"
    module.write_text("RATE = 1\ndef value(_): return 'first', RATE\n")
    new_kernel.run("import importlib, tools\nassert pm.map(tools.value, range(4)) == [('first', 1)] * 4")
    new_kernel.run("tools.RATE = 5\nassert pm.map(tools.value, range(4)) == [('first', 5)] * 4")
    module.write_text("RATE = 2\ndef value(_): return 'the second', RATE\n")
    assert "importlib.reload(tools)" in new_kernel.run("pm.map(tools.value, [0])").stderr
    output = new_kernel.run("importlib.reload(tools)\nassert pm.map(tools.value, range(4)) == [('the second', 2)] * 4")
    assert output.stderr == ""
    new_kernel.run("os.chdir('/')\n%workers restart\nassert pm.map(tools.value, [0]) == [('the second', 2)]")


def test_a_module_edited_before_the_first_job_is_noticed(new_kernel, tmp_path):
    (tmp_path / "tools.py").write_text("def value(_): return 1\n")
    new_kernel.run("import tools")
    (tmp_path / "tools.py").write_text("def value(_): return 22\n")
    assert "the module tools has been edited" in new_kernel.run("pm.map(tools.value, [0])").stderr


def test_workers_that_stay_keep_their_process(kernel):
    kernel.run("""
        def pids(n):
            def meet(i):
                io.FileIO(f"{n}-{os.getpid()}", "w").close()
                while sum(name.startswith(f"{n}-") for name in os.listdir()) < n: time.sleep(0.01)
                return os.getpid()
            return set(pm.map(meet, range(n), workers=n))
        two, three, one = pids(2), pids(3), pids(1)
        assert one < two < three
    """)
    assert len(kernel.run("%workers").stdout.splitlines()) == 2


def test_no_item_waits_behind_a_slow_one(kernel):
    kernel.run("""
        def work(i):
            while i == 3 and len(os.listdir()) < 39: time.sleep(0.01)
            io.FileIO(str(i), "w").close()
            return i
        assert pm.map(work, range(40), workers=2, chunk=10) == list(range(40))
    """)


def test_each_item_runs_once_however_chunks_are_divided(kernel):
    kernel.run("""
        def work(i):
            time.sleep(0.02 if i % 97 == 0 else 0)
            with io.FileIO("runs", "a") as runs: runs.write(b"%d " % i)
        pm.map(work, range(3000), workers=3, chunk=700)
        assert sorted(map(int, open("runs").read().split())) == list(range(3000))
    """)


def test_a_death_is_seen_though_a_child_holds_the_workers_pipes(kernel):
    kernel.run("def work(_): os._exit(1) if os.fork() else time.sleep(600)")
    kernel.run("pm.map(work, [0])", raises="WorkerDied")


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"])
def test_a_process_that_died_while_idle_costs_nothing(kernel, victim):
    kernel.run(f"""
        os.kill(pm.map(lambda _: {victim}, [0])[0], 9)
        time.sleep(0.3)
        assert pm.map(abs, range(-9, 0)) == list(range(9, 0, -1))
    """)


def test_workers_that_cannot_start_give_one_error(new_kernel, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "multiprocess.py").write_text("raise RuntimeError('no good')")
    new_kernel.run("sys.path.insert(0, os.path.abspath('broken'))")
    assert "no good" in new_kernel.run("pm.map(abs, [1])", raises="ParallelError").message
    new_kernel.run("del sys.path[0]\nassert pm.map(abs, [-1]) == [1]")


@pytest.mark.parametrize("wait", ["time.sleep(600)", "ctypes.PyDLL(None).sigwait(bytes(128), bytes(8))"])
def test_an_interrupt_stops_the_job_and_the_pool_goes_on(kernel, wait):
    kernel.run(f"import ctypes\ndef work(i):\n    print('begun'); time.sleep(0.3)\n    while True: {wait}")

    def interrupt(stdout):
        if stdout == "begun\n":
            time.sleep(0.6)
            kernel.manager.interrupt_kernel()

    kernel.run("pm.map(work, range(9), workers=2)", raises="KeyboardInterrupt", on_stdout=interrupt)
    kernel.run("assert pm.map(abs, [-1, -2, -3], workers=2) == [1, 2, 3]")
    assert "busy" not in kernel.run("%workers").stdout


def test_a_failure_does_not_wait_for_a_slow_neighbour(kernel):
    kernel.run("pm.map(lambda i: 1 / 0 if i else time.sleep(600), range(2), workers=2)", raises="ZeroDivisionError")


def test_a_script_needs_no_main_guard(tmp_path, start_method, monkeypatch):
    monkeypatch.setenv("PARALLEL_MAGICS_START_METHOD", start_method)
    script = """
        import parallel_magics as pm
        print("once")
        class Seven:
            n = 7
        print(pm.map(lambda x: print(x) or Seven.n * x, [1, 2]))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("once\n1\n2\n[7, 14]\n", "")


def test_the_workers_magic(kernel):
    assert "No workers" in kernel.run("%workers stop").stdout
    first = kernel.run("%workers start -n 3 --threads 2").stdout.splitlines()[1:]
    assert [row.split()[2] for row in first] == ["idle"] * 3
    kernel.run("assert pm.map(lambda _: os.environ['OMP_NUM_THREADS'], range(5)) == ['2'] * 5")
    assert sum(int(row.split()[3]) for row in kernel.run("%workers STATUS").stdout.splitlines()[1:]) == 5
    second = kernel.run("%workers restart").stdout.splitlines()[1:]
    assert len(second) == 3 and not {row.split()[1] for row in first} & {row.split()[1] for row in second}
    assert "Did you mean start?" in kernel.run("%workers strat", raises="UsageError").stderr
    kernel.run("%workers stop")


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


def test_an_import_is_enough_for_the_magics():
    cells = [
        "import parallel_magics as pm",
        "%%parallel -n 1\nfor _ in [0]: print(pm.current_worker().count, 'worker')",
    ]
    script = f"from IPython import InteractiveShell\nfor cell in {cells!r}: InteractiveShell.instance().run_cell(cell)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "1 worker\n", done.stderr
