"""What a pass over a large input has found, kept so that the next process need not repeat it."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headrace.core.files import write_whole
from headrace.core.kernels.cache import cache_folder

WORTH_KEEPING = 64 << 20  # Bytes of input.
_VERSION = 1  # It rises whenever the same input may give another result.


def remembered(key: object, size: int, find: Callable[[], Any]) -> Any:
    """`find()`, which is JSON data. The repr of `key` must cover all that it depends on."""
    if size < WORTH_KEEPING:
        return find()
    path = cache_folder() / f"table_{hashlib.sha256(repr((_VERSION, key)).encode()).hexdigest()}"
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())
    found = find()
    with suppress(OSError):
        write_whole(path, json.dumps(found))
    return found
