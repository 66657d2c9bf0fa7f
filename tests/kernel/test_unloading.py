"""`%unload_ext` takes back what the extension has done to IPython and to other libraries."""

STATE = """
    import builtins, io, joblib
    shell = get_ipython()
    def state():
        callbacks = [each for some in shell.events.callbacks.values() for each in some]
        return {
            "finders": list(sys.meta_path),
            "callbacks": callbacks,
            "transformers": list(shell.input_transformers_cleanup),
            "magics": {kind: set(table) for kind, table in shell.magics_manager.magics.items()},
            "methods": (shell.debugger, shell.InteractiveTB.structured_traceback, shell.display_pub.publish),
            "cells": "run_ast_nodes" in vars(shell),
            "output": [type(file.write).__module__ for file in (sys.stdout, sys.stderr)],  # IPython renews these
            "open": (builtins.open, io.open, open),
            "backends": set(joblib.parallel.BACKENDS),
        }
"""


def test_unloading_undoes_every_patch_and_stops_the_workers(new_kernel):
    new_kernel.run("%unload_ext parallel_magics")
    new_kernel.run(STATE)
    new_kernel.run("""
        assert not any(word in repr(state()) for word in ("parallel", "loaders")), state()
        original = state()
        %load_ext parallel_magics
    """)
    new_kernel.parallel("pids = []\nfor n in range(4):\n    pids.append(os.getpid())")
    writing = "opens = []\nfor n in range(2):\n    open(f'{n}.txt', 'w').close()\n    opens.append(builtins.open)"
    new_kernel.run(f"%%parallel --io 2\n{writing}")
    new_kernel.run("""
        assert builtins.open not in opens
        stream = pm.imap(abs, range(100), io=2, window=2)
        next(stream)
        unchanged = [name for name, value in state().items() if value == original[name]]
        assert not unchanged, unchanged
        %unload_ext parallel_magics
        differences = {name: (original[name], now) for name, now in state().items() if now != original[name]}
        assert not differences, differences
        assert shell.find_cell_magic("parallel") is None
        import psutil
        assert os.getpid() not in pids
        deadline = time.time() + 20
        while any(map(psutil.pid_exists, pids)):
            assert time.time() < deadline
            time.sleep(0.05)
    """)


def test_reloading_adds_no_thread_or_callback_and_unloading_ends_the_threads(new_kernel):
    new_kernel.run("""
        import threading
        def ours(): return sorted(each.name for each in threading.enumerate() if "parallel-magics" in each.name)
        def callbacks(): return sum(map(len, get_ipython().events.callbacks.values()))
        before = ours(), callbacks()
    """)
    for _ in range(3):
        new_kernel.run("%reload_ext parallel_magics")
    new_kernel.run("assert (ours(), callbacks()) == before and ours()\npm.map(abs, [1, 2], workers=2)")
    new_kernel.run("%%parallel --background\ntime.sleep(600)")
    new_kernel.run("""
        %unload_ext parallel_magics
        deadline = time.time() + 20
        while ours():
            assert time.time() < deadline, ours()
            time.sleep(0.05)
    """)


def test_a_cell_that_runs_under_the_switch_can_unload(new_kernel):
    new_kernel.run("%parallel on")
    assert new_kernel.run("time.sleep(0.1)\n%unload_ext parallel_magics\nprint(1)").stdout == "1\n"
