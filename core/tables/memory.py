"""Arrays that grow without ever being in memory twice."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.backends.base import HostArray

_HUGE_PAGE = 2 << 20


class Growing:
    """A flat array of zeros. Its pages take memory once they are written.

    It grows by remapping them, which is refused while a view exists, so nobody keeps one.
    """

    def __init__(self, dtype: DTypeLike, width: int = 1, rows: int = 1) -> None:
        self.dtype, self.width = np.dtype(dtype), width
        self.row_bytes = width * self.dtype.itemsize
        self._pages = _mapped(mmap.PAGESIZE)
        self.flat: HostArray = np.frombuffer(self._pages, self.dtype)
        self.reserve(rows)

    def reserve(self, rows: int) -> None:
        if rows * self.width <= len(self.flat):
            return
        needed = max(rows * self.row_bytes, len(self._pages) * 5 // 4)
        size = needed + -needed % (_HUGE_PAGE if needed >= 2 * _HUGE_PAGE else mmap.PAGESIZE)
        del self.flat
        try:
            self._pages = _resized(self._pages, size)
        except OSError:
            raise MemoryError(f"a hash table cannot grow to {rows:,} rows") from None
        finally:
            self.flat = np.frombuffer(self._pages, self.dtype)


def _mapped(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _resized(pages: mmap.mmap, size: int) -> mmap.mmap:
    if sys.platform != "linux":  # No other system can remap them.
        larger = _mapped(size)
        larger[: len(pages)] = pages
        return larger
    pages.resize(size)
    if size >= 2 * _HUGE_PAGE:  # With small pages, each row that is looked up misses the TLB too.
        with suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
