"""Sweeps as people write them, and what we assume of pandas and scikit-learn."""

import random

import pytest

from tests.support.serial import compare

CONFIGS = {
    "an object": ("config = types.SimpleNamespace(rate=0, depth=2)", "config.rate", "config"),
    "a nested one": (
        "config = types.SimpleNamespace(part=types.SimpleNamespace(rate=0))",
        "config.part.rate",
        "config",
    ),
    "a class": ("class config: rate = 0", "config.rate", "config.rate"),
    "a dict inside": ("config = types.SimpleNamespace(table={'rate': 0})", "config.table['rate']", "config"),
    "the environment": ("os.environ['TEST_RATE'] = '0'", "os.environ['TEST_RATE']", "os.environ.pop('TEST_RATE')"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_one_config_is_set_for_each_run(notebook, name):
    make, place, shown = CONFIGS[name]
    setup = f"import types\n{make}\ndef run(): return work(int({place}))"
    cell = f"out = []\nfor n in range(1, 13):\n    {place} = str(n)\n    out.append(run())"
    assert compare(notebook, setup, cell, f"out, {shown}") < 6


@pytest.mark.parametrize(
    "body",
    [
        "config.rate = config.rate + n; out.append(run())",
        "out.append(run()); config.rate = n",
        "if n % 3 == 0: config.rate = n\n    out.append(run())",
        "config.rate = n; out.append((run(), config))",
        "config.rate = n; out.append(run()); config.rate = len(out)",
    ],
)
def test_a_config_that_carries_over_is_as_in_python(notebook, body):
    setup = "import types\nconfig = types.SimpleNamespace(rate=0)\ndef run(): return work(config.rate), config.rate"
    compare(notebook, setup, f"out = []\nfor n in range(12):\n    {body}", "out, config")


SKIPS = {
    "a frame": (
        "import pandas as pd\ndone = pd.DataFrame({'n': [1, 4], 'score': [0, 0]})",
        "if (done.n == n).any():\n        print('has', n)\n        continue\n    done.loc[len(done)] = [n, step(n)]",
    ),
    "a dict": ("done = {(1,): 0, (4,): 0}", "key = (n,)\n    if key in done: continue\n    done[key] = step(n)"),
    "no continue": ("done = {1: 0, 4: 0}", "if n not in done:\n        done[n] = step(n)"),
}
STEP = """
def step(n):
    with open(f"{n}.log", "a") as log: log.write("x")
    print("runs", n)
    if n in fatal: raise ValueError(n)
    return work(n)
"""


@pytest.mark.parametrize("name", SKIPS)
def test_settings_that_the_results_have_are_skipped(notebook, name):
    setup, body = SKIPS[name]
    setup += STEP + "fatal = {1, 4}"
    assert compare(notebook, setup, f"for n in range(12):\n    {body}", "done") == 0
    compare(notebook, setup, f"for n in [0, 2, 2, 1, 3, 0, 5, 6]:\n    {body}", "done")
    compare(notebook, setup + " | {7}", f"for n in range(12):\n    {body}", "done, n", raises="ValueError")


def test_the_best_state_is_tracked_by_epoch_while_workers_train(notebook):
    setup = """
        import collections, copy
        class Model:
            def __init__(self): self.weight = 0
            def state_dict(self): return {"weight": self.weight}
        def train(model, n):
            model.weight += work(n)
            return model.weight
    """
    cell = """
        best, losses = -1, []
        for n in range(8):
            model = Model()
            for epoch in range(3):
                loss = train(model, n + epoch)
                losses.append(loss)
                if loss > best:
                    best, state = loss, copy.deepcopy(model.state_dict())
    """
    assert compare(notebook, setup, cell, "best, state, losses, model.weight") <= 3


def test_a_stopped_loop_is_resumed_after_another_has_run(notebook):
    cell = "rows = []\nfor n in range(6):\n    rows.append(1 / (n != bad))"
    notebook.run("bad = 3")
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.parallel("bad, looked = 9, []\nfor row in range(2):\n    looked.append(str(row))")
    notebook.parallel(cell, "--resume")
    notebook.run("assert rows == [1] * 6; bad = 3")
    notebook.parallel(cell, raises="ZeroDivisionError")
    notebook.parallel("rows = []\nfor row in range(2):\n    rows.append(str(row))")
    notebook.parallel(cell, "--resume", raises="ParallelError")


FITS = {
    "plain": ("SGDRegressor(max_iter=2, tol=None, random_state=0)", "model.set_params(alpha=0.1 / n).fit(X, y)"),
    "warm_start in the body": (
        "SGDRegressor(max_iter=1, tol=None, random_state=0)",
        "model.set_params(**{'warm' + '_start': n > 2}).fit(X, y)",
    ),
    "coef_init": (
        "SGDRegressor(max_iter=1, tol=None, random_state=0).fit(X, y)",
        "model.set_params(alpha=0.1 / n).fit(X, y, coef_init=model.coef_)",
    ),
    "prefit": (
        "make_pipeline(SelectFromModel(Ridge().fit(X, y), prefit=True, threshold=0), Ridge())",
        "model.set_params(selectfrommodel__max_features=1 + n % 4).fit(X, y)",
    ),
    "a generator in a splitter": (
        "RidgeCV(cv=ShuffleSplit(1, test_size=0.8, random_state=np.random.RandomState(0)))",
        "model.set_params(alphas=list(np.geomspace(1e-3, n, 30))).fit(X, y)",
    ),
    "a step of the notebook's": (
        "make_pipeline(Counting(), Ridge())",
        "model.set_params(ridge__alpha=n).fit(X, y)",
    ),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_forgets_the_last_one_only_where_it_does(notebook, name):
    make, fit = FITS[name]
    setup = f"""
        import numpy as np
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.datasets import make_regression
        from sklearn.feature_selection import SelectFromModel
        from sklearn.linear_model import Ridge, RidgeCV, SGDRegressor
        from sklearn.model_selection import ShuffleSplit
        from sklearn.pipeline import make_pipeline
        class Counting(TransformerMixin, BaseEstimator):
            def fit(self, X, y):
                self.fits_ = getattr(self, "fits_", 0) + 1
                return self
            def transform(self, X): return X / self.fits_
        X, y = make_regression(40, 5, noise=30, random_state=0)
        model = {make}
    """
    cell = f"out = []\nfor n in range(1, 7):\n    {fit}\n    out.append((work(n), round(model.score(X, y), 9)))"
    in_kernel = compare(notebook, setup, cell, "out, model.predict(X).round(6).tolist()")
    assert in_kernel <= 1 or name != "plain"


COLUMNS = {
    "whole": "np.arange(30) % 7",
    "real": "np.linspace(0, 1, 30)",
    "gaps": "np.where(np.arange(30) % 4, np.arange(30), np.nan)",
    "nullable": "pd.array([None, *range(29)], 'Int64')",
    "small": "np.arange(30, dtype='f4')",
}
INDEXES = [
    "range(30)",
    "[n // 2 for n in range(30)]",
    "pd.date_range('2020', periods=30)",
    "[f'r{n}' for n in range(30)]",
]
METHODS = [
    *(f"df.{method}(total, axis=1)" for method in ("apply", "agg", "aggregate")),
    *(f"df.T.{method}(total)" for method in ("apply", "agg")),
    *(f"df.{each}(same, axis=1)" for each in ("apply", "transform")),
    "df.T.transform(same)",
    "df.apply(total, axis=1, raw=True)",
    "df.apply(same, axis=1, raw=True)",
    "df.apply(lambda row: [total(row), 1], axis=1, result_type='expand')",
    "df.map(same)",
    *(f"df.a.{method}(same)" for method in ("apply", "map", "transform")),
    *(f"df.groupby(keys).a.{method}(total)" for method in ("apply", "agg", "transform")),
    *(f"df.groupby(keys).{method}(total)" for method in ("apply", "agg", "transform")),
    "df.groupby(keys).a.transform(same)",
    *(f"df.rolling(3).apply(total, raw={raw})" for raw in (True, False)),
    "df.a.expanding().agg(total)",
]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_of_pandas_that_we_take_gives_its_own_result(notebook, method):
    dice = random.Random(method)
    notebook.run("""
        import numpy as np, pandas as pd
        def same(value): return time.sleep(0.008) or value * 2
        def total(part): return time.sleep(0.008) or float(pd.DataFrame(part).sum().sum())
        keys = np.arange(30) * 7 % 20
        pm.map(total, [[1]] * 4, chunk=1, progress=False)
    """)
    for kinds in (["real", "gaps"], dice.sample(sorted(COLUMNS), 2)):
        columns = ", ".join(f"{label!r}: {COLUMNS[kind]}" for label, kind in zip("ab", kinds, strict=True))
        notebook.run(f"df = pd.DataFrame({{{columns}}}).set_axis({dice.choice(INDEXES)})")
        assert notebook.parallel(f"got = {method}").stderr == ""
        notebook.run(
            f"want = {method}\ngetattr(pd.testing, 'assert_%s_equal' % ('series', 'frame')[want.ndim - 1])(got, want)"
        )
