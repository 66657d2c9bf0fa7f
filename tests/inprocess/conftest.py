import signal

import pytest

from tests.support.shell import Shell, show_warnings_as_a_kernel_does


@pytest.fixture(scope="session")
def lasting_shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("ipython"))


@pytest.fixture
def notebook(lasting_shell, tmp_path, monkeypatch):
    """An empty namespace and folder, in a shell whose pool may be warm."""
    monkeypatch.chdir(tmp_path)
    show_warnings_as_a_kernel_does()
    return lasting_shell.reset(tmp_path)


@pytest.fixture(autouse=True)
def usual_handler():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
