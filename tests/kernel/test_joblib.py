"""The joblib back end."""

import subprocess
import sys

import pytest

SETUP = """
    import joblib, numpy as np
    from joblib import Parallel, delayed
    ours = lambda **options: Parallel(2, backend="parallel_magics", **options)
"""


@pytest.mark.parametrize("order", ["import joblib, parallel_magics", "import parallel_magics; SEEN; import joblib"])
def test_it_is_there_whichever_is_imported_first(order):
    unseen = "assert not {'joblib', 'torch', 'fastai', 'distributed', 'dask'} & set(__import__('sys').modules)"
    script = f"""{order.replace("SEEN", unseen)}
with joblib.parallel_config(backend="parallel_magics", n_jobs=2):
    print(joblib.Parallel()(joblib.delayed(lambda: parallel_magics.current_worker().count)() for _ in range(2)))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("[2, 2]\n", "")


def test_a_grid_search_gives_the_serial_scores_and_shows_in_the_monitor(kernel):
    kernel.run(SETUP)
    kernel.run("""
        from sklearn.datasets import load_digits
        from sklearn.model_selection import GridSearchCV
        from sklearn.svm import SVC
        class Mine(SVC): pass
        def search(**options):
            return GridSearchCV(Mine(), {"C": [0.1, 1]}, cv=3, **options).fit(*load_digits(return_X_y=True))
        with joblib.parallel_config(backend="parallel_magics"): found = search(n_jobs=2)
        assert found.cv_results_["mean_test_score"].tolist() == search().cv_results_["mean_test_score"].tolist()
        assert pm.snapshot()["jobs"][0]["label"] == "joblib: _fit_and_score"
    """)


def test_arrays_are_shared_as_joblib_shares_them(kernel):
    kernel.run(SETUP)
    kernel.run("""
        table, out = np.arange(500_000), np.memmap("out", "i8", "w+", shape=50)
        def work(i, table, out):
            out[i] = table[i] + 1
            return table.flags.writeable
        assert not any(ours()(delayed(work)(i, table, out=out) for i in range(50)))
        assert out.tolist() == list(range(1, 51)) and table.flags.writeable
    """)


def test_faults_are_named_and_the_pool_goes_on(kernel):
    kernel.run(SETUP)
    kernel.run("def share(n):\n    return time.sleep(600 * (n == 1)) or 6 // n")
    traceback = kernel.run("ours()(delayed(share)(n) for n in (0, 1))", raises="ZeroDivisionError").traceback
    assert "at `return time.sleep(600 * (n == 1)) or 6 // n` in cell [" in traceback
    assert "_exit(3)" in kernel.run("ours()(delayed(os._exit)(3) for _ in 'ab')", raises="WorkerDied").message
    kernel.run("ours(timeout=0.5)(delayed(share)(1) for _ in 'ab')", raises="TimeoutError")
    kernel.run("""
        with ours(return_as="generator") as parallel:
            for _ in range(2): assert list(parallel(delayed(share)(n) for n in (2, 3) * 500)) == [3, 2] * 500
    """)


def test_the_initializer_and_the_sharing_of_arrays_are_as_lokys(kernel):
    kernel.run("""
        import joblib, numpy as np
        from joblib import Parallel, delayed
        def prepare(word): os.environ["WORD"] = word
        def look(array): return os.getenv("WORD"), array.flags.writeable
        def outcome(backend, size, config, options):
            with joblib.parallel_config(backend, **config):
                return Parallel(2, **options)(delayed(look)(array) for array in [np.ones(size)] * 3)
        first = {"initializer": prepare, "initargs": ("ready",)}
        for size, config, options in [
            *([(9, {}, first), (9, first, {})] if joblib.__version__ >= "1.5" else []),
            (200_000, {}, {}), (200_000, {}, {"max_nbytes": None}),
            (999, {"max_nbytes": "1K"}, {}), (200_000, {}, {"mmap_mode": "c"}),
        ]:
            ours, lokys = (outcome(backend, size, config, options) for backend in ("parallel_magics", "loky"))
            assert ours == lokys, (size, config, options, ours, lokys)
    """)
    assert (
        "mmap_mode='r+'" in kernel.run("outcome('parallel_magics', 9, {}, {'mmap_mode': 'r+'})", "ValueError").message
    )
    assert "env" in kernel.run("outcome('parallel_magics', 9, {}, {'env': {}})", "TypeError").message
