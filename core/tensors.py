"""The host-side values that are fed and fetched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from headrace.core.backends.base import HostArray
from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import on_behalf_of
from headrace.core.primitives.indices import Index, contents, lengths, offsets_of


class LoDTensor:
    """Rows, and the levels of detail (LoD) that group them into sequences.

    Each level is a list of offsets into the next one, outermost first; the last points into the
    rows. Lengths [2, 3] are offsets [0, 2, 5].
    """

    def __init__(self, data: ArrayLike = (), lod: Sequence[ArrayLike] = ()) -> None:
        self.set(data)
        self.set_lod(lod)

    def set(self, data: ArrayLike, place: object = None) -> None:
        self.data: HostArray = np.asarray(data)

    def set_lod(self, lod: Sequence[ArrayLike]) -> None:
        self.levels: list[Index] = [converted(level, np.dtype("int64")) for level in lod]

    def set_recursive_sequence_lengths(self, lengths: Sequence[ArrayLike]) -> None:
        self.set_lod(lengths)
        if any(np.ndim(level) != 1 for level in lengths):
            raise RuleError(
                f"give a list of lengths for each level, such as [[2, 3]], not {lengths}"
            )
        self.levels = list(map(offsets_of, self.levels))

    def lod(self) -> list[list[int]]:
        return [level.tolist() for level in self.levels]

    def recursive_sequence_lengths(self) -> list[list[int]]:
        return [lengths(level).tolist() for level in self.levels]

    def shape(self) -> list[int]:
        return list(self.data.shape)

    def check(self) -> None:
        """Kernels trust offsets, so every fed tensor passes here."""
        inner = len(self.data) if self.data.ndim else 0
        for depth, level in reversed(list(enumerate(self.levels))):
            if level.ndim != 1 or not len(level) or level[0] != 0 or (lengths(level) < 0).any():
                shown = np.array2string(level, threshold=16)
                raise RuleError(f"LoD level {depth} must be offsets that rise from 0, not {shown}")
            if level[-1] != inner:
                below = (
                    "rows" if depth == len(self.levels) - 1 else f"sequences in level {depth + 1}"
                )
                raise RuleError(
                    f"the lengths of LoD level {depth} add up to {level[-1]}, "
                    f"but there are {inner} {below}"
                )
            inner = len(level) - 1

    def __len__(self) -> int:
        """The number of samples: outermost sequences, or rows if there is no LoD."""
        return len(self.levels[0]) - 1 if self.levels else len(self.data)

    def take(self, samples: Index) -> "LoDTensor":
        lod = []
        for level in self.levels:
            _, offsets, samples = contents(level, samples)
            lod.append(offsets)
        return LoDTensor(self.data.take(samples, axis=0), lod)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"LoDTensor({self.data!r}, lod={self.lod()})"


def create_lod_tensor(
    data: ArrayLike | LoDTensor, recursive_seq_lens: Sequence[ArrayLike], place: object = None
) -> LoDTensor:
    """`data` is the rows as an array, or a list of the innermost sequences."""
    with on_behalf_of(Site("create_lod_tensor", (), Origin.of_caller())):
        tensor = LoDTensor()
        tensor.set_recursive_sequence_lengths(recursive_seq_lens)
        if isinstance(data, list) and all(hasattr(sequence, "__len__") for sequence in data):
            found = list(map(len, data))
            if [found] != tensor.recursive_sequence_lengths()[-1:]:
                raise RuleError(f"the sequences have lengths {found}, not {recursive_seq_lens}")
            data = [row for sequence in data for row in sequence]
        rows = np.asarray(data)
        tensor.set(rows[:, None] if rows.ndim == 1 else rows)
        tensor.check()
    return tensor


@dataclass(frozen=True)
class SelectedRows:
    """A sparse gradient: `value[k]` belongs to row `rows[k]` of a matrix of `height` rows."""

    rows: Index
    value: HostArray
    height: int

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        whole = np.zeros((self.height, *self.value.shape[1:]), dtype or self.value.dtype)
        np.add.at(whole, self.rows, self.value)
        return whole


def converted(values: Any, dtype: np.dtype[Any]) -> HostArray:
    """`values` as a contiguous array of `dtype`. Floats may be rounded; integers never are."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise RuleError(
            "its values are lists of different lengths; sequences need a lod_level"
        ) from None
    if array.dtype == dtype:
        return np.ascontiguousarray(array)
    if array.dtype.kind not in "biuf":
        example = f", such as {array.ravel()[:1].tolist()[0]!r}" if array.size else ""
        raise RuleError(f"it takes {dtype} numbers, but got {array.dtype.name} values{example}")
    try:
        with np.errstate(invalid="ignore", over="raise"):
            result = np.ascontiguousarray(array, dtype)
    except FloatingPointError:
        largest = abs(array[np.isfinite(array)]).max()
        raise RuleError(f"it takes {dtype}, which cannot hold a value of size {largest}") from None
    if dtype.kind != "f" and (changed := (result != array).ravel()).any():
        raise RuleError(
            f"it takes {dtype}, which cannot hold the {array.dtype} value "
            f"{array.ravel()[changed][0]}"
        )
    if dtype.kind == "i" and array.dtype.kind == "f":
        largest = abs(array).max(initial=0)
        if largest >= 2.0 ** (np.finfo(array.dtype).nmant + 1):
            raise RuleError(
                f"it takes {dtype}, but got {array.dtype} values as large as {largest:.0f}, which "
                "that type rounds to their neighbours; keep them as integers from the start"
            )
    return result
