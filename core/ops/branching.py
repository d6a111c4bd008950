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
from headrace.core.primitives.basic import Host, View, host, with_lod
from headrace.core.primitives.elementwise import full


@op("-> Out")
def vacant(*, shape: list[int], dtype: str, lod_level: int = 0) -> Value:
    """Zeros, with no sequences and with 0 for each unknown size: what a branch overwrites."""
    nothing = host(int, [], number())
    zeros = full(0, as_dtype(dtype).name, *(nothing if size < 0 else size for size in shape))
    return with_lod(zeros, [host(_no_sequences, [], offsets(nothing)) for _ in range(lod_level)])


def _no_sequences() -> indices.Index:
    return np.zeros(1, np.int64)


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
