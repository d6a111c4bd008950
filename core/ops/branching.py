"""What a conditional needs besides a loop, and printing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import Contributions, emit, record
from headrace.core.graph.values import Value, as_value, like, number, offsets
from headrace.core.ir.variable import as_dtype
from headrace.core.ops.registry import op
from headrace.core.primitives import indices
from headrace.core.primitives.basic import Host, View, host, ids, require, view, with_lod
from headrace.core.primitives.elementwise import full
from headrace.core.primitives.layout import concat
from headrace.core.primitives.rows import gather


@op("-> Out")
def vacant(*, shape: list[int], dtype: str, lod_level: int = 0) -> Value:
    """Zeros, with no sequences and with 0 for each unknown size: what a branch overwrites."""
    nothing = host(int, [], number())
    zeros = full(0, as_dtype(dtype).name, *(nothing if size < 0 else size for size in shape))
    return with_lod(zeros, [host(_no_sequences, [], offsets(nothing)) for _ in range(lod_level)])


def _no_sequences() -> indices.Index:
    return np.zeros(1, np.int64)


@op("X Mask -> Out")
def rows_where(x: Value, mask: Value, *, holds: bool) -> Value:
    if x.lod:
        raise RuleError("it chooses rows, not sequences; pool them first, or use layers.where")
    count, flags = number(), require(_flags(mask), x.dims[0])
    return gather(x, host(_chosen, [flags, int(holds)], count, ids(count)))


def _chosen(flags: HostArray, holds: int) -> tuple[int, indices.Index]:
    found = np.flatnonzero(flags == holds).astype(np.int64)
    return len(found), found


@op("Mask True False -> Out")
def merge_rows(mask: Value, true: Value, false: Value) -> Value:
    """The inverse of `rows_where`."""
    inputs = [_flags(mask), true.dims[0], false.dims[0]]
    return gather(concat([true, false], 0), host(_sources, inputs, ids(mask.dims[0])))


def _sources(flags: HostArray, trues: int, falses: int) -> indices.Index:
    wanted = int(flags.sum()), int((~flags).sum())
    if (trues, falses) != wanted:
        raise RuleError(f"the blocks got {wanted} rows, but their outputs have {trues, falses}")
    places = np.where(flags, flags.cumsum(), trues + (~flags).cumsum()) - 1
    return places.astype(np.int64)


def _flags(mask: Value) -> Value:
    if mask.dtype != "bool" or mask.dims[1:] not in ((), (1,)):
        raise RuleError(f"the condition must be one bool for each row, not {mask}")
    return view(mask, mask.dims[0])


@dataclass(eq=False)
class _Printer:
    title: str
    first_n: int
    summarize: int
    printed: int = 0

    def show(self, rank: int, values: HostArray, *rest: int | indices.Index) -> None:
        """`rest` is the sizes, and then the LoD."""
        if self.printed != self.first_n:
            self.printed += 1
            shown = values if self.summarize < 0 else values[: self.summarize]
            lod = f" lod {[np.asarray(level).tolist() for level in rest[rank:]]}" * (
                len(rest) > rank
            )
            data = " ".join([*map(str, shown), *["..."] * (len(shown) < len(values))])
            print(
                f"{self.title} {values.dtype}{list(map(int, rest[:rank]))}{lod}: {data}", flush=True
            )


class _Print(Host):
    effect = True


def _print(printer: _Printer, x: Value) -> None:
    record(_Print([x, *map(as_value, x.dims), *x.lod], [], printer.show, (len(x.dims),)))


@dataclass(eq=False)
class _PrintsGradient(View):
    printer: _Printer

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        _print(self.printer, grads[0])
        return super().gradient(grads, active)

    def is_row_wise(self, rows: Value) -> bool:
        return False


@op("In -> Out", "print")
def show(
    x: Value, *, title: str, first_n: int = -1, summarize: int = 20, print_phase: str = "both"
) -> Value:
    if print_phase not in ("forward", "backward", "both"):
        raise RuleError(f"print_phase is 'forward', 'backward' or 'both', not {print_phase!r}")
    if print_phase != "backward":
        _print(_Printer(title, first_n, summarize), x)
    if print_phase == "forward":
        return x
    printer = _Printer(f"gradient of {title}", first_n, summarize)
    return with_lod(emit(_PrintsGradient([x], [like(x)], printer)), x.lod)
