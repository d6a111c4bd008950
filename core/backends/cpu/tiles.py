"""The innermost loops of a thin matrix product, as LLVM IR: numba has no way to name a vector."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from headrace.core.backends.cpu.intrinsics import intrinsic

_INT, _LONG = ir.IntType(32), ir.IntType(64)


def rows_multiplier(most_rows: int, sums: int, lanes: int) -> Any:
    """(rows, columns, depth, a, a_row, a_step, b, b_row, c, c_row, add): c = a @ b, or c += a @ b.

    a[i, p] is at i * a_row + p * a_step. So many `sums`, of `lanes` each, stay in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> None:
        rows, columns, *operands = cgutils.unpack_tuple(builder, packed[0])
        emitter, done = _Emitter(builder, lanes, operands), builder.append_basic_block()
        choice = builder.switch(rows, done)
        for count in range(1, most_rows + 1):
            builder.position_at_end(builder.append_basic_block())
            choice.add_case(_LONG(count), builder.block)
            emitter.tiles(count, columns, [n for n in (8, 4, 2) if count * n <= sums])
            builder.branch(done)
        builder.position_at_end(done)

    def define(typing: Any, *kinds: Any) -> Any:
        plain = [kind if isinstance(kind, types.CPointer) else types.int64 for kind in kinds]
        return types.void(types.StarArgTuple.from_types(plain)), generate

    return intrinsic(define)


@intrinsic
def scratch_like(typing: Any, data: Any, count: Any) -> Any:
    """So many elements on the stack, from the start of a cache line."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = builder.alloca(context.get_value_type(data.dtype), args[1])
        memory.align = 64
        return memory

    return data(data, types.int64), generate


@intrinsic
def fetch(typing: Any, data: Any, index: Any) -> Any:
    """Ask for an element's cache line. It need not exist."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = builder.bitcast(builder.gep(args[0], args[1:]), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [line.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [line, _INT(0), _INT(2), _INT(1)])

    return types.void(data, types.int64), generate


@intrinsic
def transpose_8_by_4(
    typing: Any, source: Any, source_row: Any, target: Any, target_row: Any
) -> Any:
    """Rows k and k + 4 share a vector, so that each shuffle stays within its halves."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(data: Any, stride: Any, k: int, length: int) -> Any:
            start = builder.gep(data, [builder.mul(_LONG(k), stride)])
            return builder.bitcast(start, ir.VectorType(data.type.pointee, length).as_pointer())

        def shuffled(pair: list[Any], order: Iterable[int]) -> Any:
            return builder.shuffle_vector(*pair, ir.VectorType(_INT, 8)(list(order)))

        rows = [builder.load(row(args[0], args[1], k, 4), align=1) for k in range(8)]
        rows = [shuffled(rows[k::4], range(8)) for k in range(4)]
        for half in (0, 2):
            order = [half + k for k in (0, 8, 1, 9, 4, 12, 5, 13)]
            pairs = [shuffled(rows[:2], order), shuffled(rows[2:], order)]
            for odd in (0, 1):
                column = shuffled(pairs, (2 * odd + k for k in (0, 1, 8, 9, 4, 5, 12, 13)))
                builder.store(column, row(args[2], args[3], half + odd, 8), align=1)

    return types.void(source, types.int64, target, types.int64), generate


class _Emitter:
    def __init__(self, builder: Any, lanes: int, operands: list[Any]) -> None:
        self.builder, self.lanes, self.operands = builder, lanes, operands
        real = operands[1].type.pointee
        self.vector, self._suffix = ir.VectorType(real, lanes), f"v{lanes}{real.intrinsic_name}"

    def tiles(self, rows: int, columns: Any, widths: list[int]) -> None:
        """The widest tiles that fit, and then single vectors that stop at the last column."""
        builder, start = self.builder, _LONG(0)
        for vectors in widths:
            width = _LONG(vectors * self.lanes)
            end = builder.sub(columns, builder.urem(columns, width))
            with cgutils.for_range_slice(builder, start, end, width) as (column, _):
                self._tile(rows, vectors, column)
            start = end
        with cgutils.for_range_slice(builder, start, columns, _LONG(self.lanes)) as (column, _):
            left = self._splat(builder.trunc(builder.sub(columns, column), _INT))
            places = left.type(list(range(self.lanes)))
            self._tile(rows, 1, column, builder.icmp_signed("<", places, left))

    def _tile(self, rows: int, vectors: int, column: Any, mask: Any = None) -> None:
        builder, (depth, a, a_row, a_step, b, b_row, c, c_row, add) = self.builder, self.operands
        columns = [builder.add(column, _LONG(v * self.lanes)) for v in range(vectors)]
        sums = {
            (i, v): cgutils.alloca_once_value(builder, self.vector(None))
            for i in range(rows)
            for v in range(vectors)
        }
        with cgutils.for_range(builder, depth) as (p, _):
            right = [self._load(self._at(b, p, b_row, j), mask) for j in columns]
            for i in range(rows):
                left = self._splat(
                    builder.load(self._at(a, p, a_step, builder.mul(_LONG(i), a_row)))
                )
                for v, x in enumerate(right):
                    terms = left, x, builder.load(sums[i, v])
                    builder.store(self._call("fmuladd.{}", x.type, *terms), sums[i, v])

        targets = {sums[i, v]: self._at(c, _LONG(i), c_row, columns[v]) for i, v in sums}
        with builder.if_then(cgutils.is_true(builder, add)):
            for total, target in targets.items():
                builder.store(builder.fadd(builder.load(total), self._load(target, mask)), total)
        for total, target in targets.items():
            self._store(builder.load(total), target, mask)

    def _at(self, data: Any, row: Any, stride: Any, column: Any) -> Any:
        return self.builder.gep(data, [self.builder.add(self.builder.mul(row, stride), column)])

    def _load(self, data: Any, mask: Any) -> Any:
        data = self.builder.bitcast(data, self.vector.as_pointer())
        if mask is None:
            return self.builder.load(data, align=1)
        return self._call("masked.load.{}.p0", self.vector, data, _INT(1), mask, self.vector(None))

    def _store(self, x: Any, data: Any, mask: Any) -> None:
        data = self.builder.bitcast(data, self.vector.as_pointer())
        if mask is None:
            self.builder.store(x, data, align=1)
        else:
            self._call("masked.store.{}.p0", ir.VoidType(), x, data, _INT(1), mask)

    def _splat(self, x: Any) -> Any:
        empty, zeros = (ir.VectorType(kind, self.lanes)(None) for kind in (x.type, _INT))
        first = self.builder.insert_element(empty, x, _INT(0))
        return self.builder.shuffle_vector(first, empty, zeros)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind, name = ir.FunctionType(result, [x.type for x in arguments]), name.format(self._suffix)
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments)
