"""Dask and joblib: ours beside each one's own way. It exits with 1 if a target is missed."""

import statistics
import time

import joblib
from distributed import Client
from kernel import exit_after_running_in_kernel
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import parallel_magics as pm

ITEMS, GRID = range(20_000), {"C": [0.1, 1, 10, 100], "gamma": [1e-4, 1e-3, 1e-2]}


def compare(title, ours, theirs, most, rounds):
    """They take turns, and must agree."""
    times = [[], []]
    for number in range(rounds):
        results = []
        for seconds, work in list(zip(times, (ours, theirs), strict=True))[:: (-1) ** number]:
            started = time.perf_counter()
            results.append(work())
            seconds.append(time.perf_counter() - started)
        assert results[0] == results[1]
    a, b = map(statistics.median, times)
    print(
        f"| {title} | {a:.3g} | {b:.3g} | {a / b:.3g}: {'met' if a / b <= most else 'MISSED'} (≤ {most}) |", flush=True
    )
    return a / b <= most


def search(backend):
    with joblib.parallel_config(backend=backend):
        fitted = GridSearchCV(SVC(), GRID, n_jobs=2, refit=False).fit(*load_digits(return_X_y=True))
    return fitted.cv_results_["mean_test_score"].tolist()


def main():
    print("| Workload | parallel-magics, s | The peer, s | Ratio |\n|---|---|---|---|")
    search("parallel_magics"), search("loky")
    title = "`GridSearchCV` on digits, 60 fits, beside joblib's default"
    met = compare(title, lambda: search("parallel_magics"), lambda: search("loky"), 1, rounds=15)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        pm.map(abs, [1, 2], pool=client)
        met &= compare(
            "`x + 1` over 20,000 on a Dask cluster, beside `client.map`",
            lambda: pm.map(lambda x: x + 1, ITEMS, pool=client, progress=False),
            lambda: client.gather(client.map(lambda x: x + 1, ITEMS, pure=False)),
            0.05,
            rounds=1,
        )
        started = time.perf_counter()
        pm.map(abs, range(500), pool=client, chunk=1, progress=False)
        print(f"\nA chunk through the cluster takes {(time.perf_counter() - started) / 500 * 1e3:.1f} ms.")
    return not met


exit_after_running_in_kernel("engines.py", main)
