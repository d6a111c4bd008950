"""What these tests need besides Python. Without it they are skipped, except in CI."""

import importlib
import os

import pytest


def require(present, what):
    if not present:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"it needs {what}")


def needed(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return require(False, f"{module}, which the dev extra installs on Linux")
