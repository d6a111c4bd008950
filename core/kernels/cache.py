"""Generated source as real files in a private folder, so that errors can quote it."""

import hashlib
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace.core.files import write_once

_REMEDY = "set HEADRACE_CACHE_DIR to a folder of your own"
_importing = threading.RLock()


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("HEADRACE_CACHE_DIR") or Path(home, "headrace")) / "kernels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:  # A container's user often has no home.
        raise PermissionError(
            f"cannot make the kernel cache {folder} ({error.strerror}); {_REMEDY}"
        ) from None
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(
            f"the kernel cache {folder} holds code that is run, and other users can write to it; "
            f"{_REMEDY}"
        )
    return folder


def load_module(source: str, context: str, names: dict[str, Any] | None = None) -> ModuleType:
    """Import `source`, with `names` as extra globals.

    `context` must cover all else that the module depends on.
    """
    name = "headrace_kernel_" + hashlib.sha256(f"{context}\n{source}".encode()).hexdigest()[:32]
    with _importing:
        if name not in sys.modules:
            path = cache_folder() / f"{name}.py"
            write_once(path, source)
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None
            module = importlib.util.module_from_spec(spec)
            vars(module).update(names or {})
            exec(compile(source, path, "exec"), vars(module))
            sys.modules[name] = module
        return sys.modules[name]
