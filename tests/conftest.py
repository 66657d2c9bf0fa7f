"""Real kernels, under both ways of starting workers, or on a Dask cluster.

A test that takes `notebook` needs no more than cells and their output. It gets a shell in `inprocess`, and a kernel in
any folder that imports it. An `engines` mark says how that kernel's jobs run; `local` leaves a test out on a cluster.
"""

import os
import sys

import pytest

from tests.support.kernel import Kernel

pytest.register_assert_rewrite("tests.support.serial")
os.environ.setdefault("PARALLEL_MAGICS_PRELOAD", "0")  # it would import ahead for every test; its own turn it on

# These go first, so that no core is left alone with one at the end.
LONG_FILES = ["generated_loops", "tutorials", "sidebar", "contracts", "tensors", "watching", "fastai", "resources"]


def pytest_generate_tests(metafunc):
    if "start_method" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("engines")
        methods = mark.args if mark else ["forkserver"]
        if sys.platform == "win32":
            methods = sorted({method.replace("forkserver", "spawn") for method in methods})
        metafunc.parametrize("start_method", methods, scope="module")


def pytest_collection_modifyitems(items):
    def rank(item):
        name = item.path.stem.removeprefix("test_")
        return LONG_FILES.index(name) if name in LONG_FILES else len(LONG_FILES)

    items[:] = [item for item in items if not (item.get_closest_marker("local") and item.path.parent.name == "dask")]
    deep = [item for item in items if item.path.parent.name == "dask" and "a_fault_deep" in item.name]
    items[:] = [item for item in items if item not in deep or deep.index(item) % 4 == 0]  # each takes seconds there
    items.sort(key=rank)


@pytest.fixture(scope="module")
def lasting_kernel(start_method, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), start_method)
    yield kernel
    kernel.stop()


@pytest.fixture
def kernel(lasting_kernel, tmp_path):
    """An empty namespace and folder, in a kernel whose pool may be warm."""
    return lasting_kernel.reset(tmp_path)


@pytest.fixture
def notebook(kernel):
    return kernel


@pytest.fixture
def new_kernel(start_method, tmp_path):
    kernel = Kernel(tmp_path, start_method)
    yield kernel
    kernel.stop()
