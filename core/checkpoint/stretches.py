"""The runs of rows that a tensor is saved in, each of which can say how it has changed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.manifest import key_of
from headrace.core.scope import DeviceTensor
from headrace.proto.checkpoint_pb2 import Piece

Arrays = dict[str, HostArray]
MOST_CHANGED = 1 / 3  # With more of its rows in the patch, a stretch is written afresh.


class Stretch(ABC):
    """The arrays that it gives are copies."""

    piece: Piece
    bytes = 0  # Its size, if few of its rows may change between two checkpoints.

    @abstractmethod
    def whole(self) -> Arrays: ...

    def mark(self) -> Any:
        """What `patch` will need to know of it as it is now."""
        return None

    def patch(self, mark: Any) -> Arrays | None:
        """What has changed since `mark`, unless that is so much that a patch is no use."""
        return None


class _Rows(Stretch):
    def __init__(self, piece: Piece, data: HostArray, is_table: bool) -> None:
        self.piece, self._data, self.bytes = piece, data, data.nbytes * is_table

    def whole(self) -> Arrays:
        return {key_of(self.piece): self._data}

    def mark(self) -> HostArray:
        return self._hashes

    def patch(self, mark: HostArray) -> Arrays | None:
        changed, key = np.flatnonzero(mark != self._hashes), key_of(self.piece)
        if len(changed) > MOST_CHANGED * len(mark):
            return None
        patch = {f"{key}.places": changed, f"{key}.rows": self._data[changed]}
        return patch if len(changed) else {}

    @cached_property
    def _hashes(self) -> HostArray:
        """Comparing these finds changed rows whatever changed them, and costs a step nothing."""
        words = self._data.reshape(len(self._data), -1).view(np.uint32)
        hashes: HostArray = np.einsum("ij,j->i", words, _multipliers(words.shape[1]))
        return hashes


def row_stretches(
    name: str, tensor: DeviceTensor, held: range, is_table: bool, size: int
) -> Iterator[Stretch]:
    """Each has about `size` bytes at most."""
    width = math.prod(tensor.dims[1:])
    height = max(size // (width * tensor.dtype.itemsize), 1)
    for top in range(0, len(held), height):
        rows = held[top : top + height]
        data = tensor.backend.download(tensor.array[top * width :][: len(rows) * width])
        piece = Piece(tensor=name, start=rows[0], stop=rows[-1] + 1, step=rows.step)
        yield _Rows(piece, data.reshape(len(rows), *tensor.dims[1:]), is_table)


@cache
def _multipliers(count: int) -> HostArray:
    return np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64) | np.uint64(1)
