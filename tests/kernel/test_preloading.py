"""Libraries are imported ahead of the first job, and no job can tell."""

from parallel_magics.notebook.preloading import leading_imports

ON = "os.environ['PARALLEL_MAGICS_PRELOAD'] = '1'"
LAUNCHER = """
    import psutil
    def launchers():
        return [each for each in psutil.Process().children() if "parallel_magics_launcher" in " ".join(each.cmdline())]
    def has_loaded(name): return any(name in part.path for each in launchers() for part in each.memory_maps())
"""


def test_only_the_imports_that_lead_a_cell_are_foreseen():
    cell = "%load_ext x\nimport a.b as c, d\nfrom e import f\nos.environ['K'] = '1'\nimport g"
    assert list(leading_imports(cell)) == ["a.b", "d", "e", "e.f"]
    assert list(leading_imports("import a\n%pip install b\nimport b")) == ["a"]
    assert list(leading_imports("import a,")) == []


def test_a_worker_has_a_library_already_and_sees_it_only_once_it_imports_it(new_kernel):
    new_kernel.run(LAUNCHER)
    new_kernel.run(ON)
    new_kernel.run("import pandas as pd\npd.options.display.precision = 3")
    new_kernel.run("while not has_loaded('pandas/_libs/parsers'): time.sleep(0.1)", seconds=90)
    new_kernel.run("""
        def look(_): return "pandas" in sys.modules, "pandas/_libs" in open("/proc/self/maps").read()
        assert pm.map(look, [0], workers=1) == [(False, True)]
        def use(_):
            import pandas
            return pandas.options.display.precision, pandas.Series([1, 2]).sum()
        assert pm.map(use, [0], workers=1) == [(3, 3)]
        assert [each.num_threads() for each in launchers()] == [1]  # or its forks would not be safe
    """)


def test_it_can_be_switched_off(new_kernel):
    new_kernel.run(LAUNCHER)
    new_kernel.run("os.environ['PARALLEL_MAGICS_PRELOAD'] = '0'")
    new_kernel.run("import pandas")
    new_kernel.run("time.sleep(1); assert not launchers()")


def test_loading_starts_the_launcher_and_unloading_ends_it(new_kernel):
    new_kernel.run(LAUNCHER)
    new_kernel.run(ON)
    new_kernel.run("%reload_ext parallel_magics")
    new_kernel.run("[launcher] = launchers(); assert not launcher.children()")
    new_kernel.run("assert pm.map(lambda _: os.getppid(), [0], workers=1) == [launcher.pid]")
    new_kernel.run("%unload_ext parallel_magics")
    new_kernel.run("assert not launchers()")
