import signal

import pytest

import headrace as hr
from headrace.core.ops.registry import CUSTOM, OPS


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_programs():
    """Each test builds into its own programs and scope, with names that count from zero."""
    with (
        hr.program_guard(hr.Program(), hr.Program()),
        hr.scope_guard(hr.Scope()),
        hr.unique_name.guard(),
    ):
        yield


@pytest.fixture(autouse=True)
def forget_custom_ops():
    """An op that a test defines would otherwise be there for every later test."""
    yield
    for name in [name for name in OPS if name.startswith(CUSTOM)]:
        del OPS[name]


@pytest.fixture
def interpreted(monkeypatch):
    """Executors run their kernels as plain Python; see `support.interpreted`."""
    from support.interpreted import backend

    shared = backend()  # Threads that all asked first would each make their own.
    monkeypatch.setattr("headrace.core.executor.backend_for", lambda place: shared)
