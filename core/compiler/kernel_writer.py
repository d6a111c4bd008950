"""Writing the kernel for a group of pointwise nodes.

The text depends on the group's structure alone. Sizes and constants are arguments, so that equal
formulas compile once.
"""

from collections.abc import Sequence
from itertools import groupby

from headrace.core.graph.nodes import record
from headrace.core.graph.values import Dim, Kind, Value, as_value
from headrace.core.kernels.dialect import Kernel
from headrace.core.primitives.basic import Launch, calculate, product
from headrace.core.primitives.pointwise import Pointwise, Store

_FLAT_WIDTH = 2048  # Work with no rows of its own is cut into rows of this many elements.


def emit_kernel(nodes: Sequence[Pointwise], outputs: list[Value]) -> None:
    writer = _Writer(nodes)
    stores = []  # They go last, so that every load sees the old values.
    for node in nodes:
        if isinstance(node, Store):
            stores.append(f"{node.formula(writer)} = {writer.element(node.inputs[1])}")
        else:
            writer.locals[node.output] = writer.per_element(node.formula(writer))
    names = [f"out{k}" for k in range(len(outputs))]
    stores += [
        f"{n}[i * width + j] = {writer.element(y)}" for n, y in zip(names, outputs, strict=True)
    ]

    loop = f"for j in range(lane, {writer.extent}, lanes):"
    body = [*writer.row_lines, loop, *(f"    {line}" for line in (*writer.element_lines, *stores))]
    code = Kernel("fused", (*writer.arguments, *names), "\n".join(body))
    record(Launch([as_value(writer.count), *writer.arguments.values()], outputs, code))


class _Writer:
    def __init__(self, nodes: Sequence[Pointwise]) -> None:
        self.domain = nodes[0].domain
        self.locals: dict[Value, str] = {}
        self.row_lines: list[str] = []
        self.element_lines: list[str] = []
        self._arrays: dict[Value, str] = {}

        self._split = 1 if any(node.uses_rows for node in nodes) else self._fewest_rows(nodes)
        if self._split:
            self.count = product(self.domain[: self._split])
            self.arguments = {"width": as_value(product(self.domain[self._split :]))}
            self.extent = "width"
        else:
            total = product(self.domain)
            self.count = calculate(calculate(total, "+", _FLAT_WIDTH - 1), "//", _FLAT_WIDTH)
            self.arguments = {"width": as_value(_FLAT_WIDTH)}
            self.extent = f"minimum(width, {self.number(total)} - i * width)"

    def element(self, value: Value) -> str:
        if value not in self.locals:
            present = self._axes(value)
            across = any(present.get(axis) for axis in range(self._split, len(self.domain)))
            row, array = self._row(present), self.array(value)
            index = (f"{row} * width + j" if row != "0" else "j") if across else row
            load = f"{array}[{index}]" + (" != 0" if value.dtype == "bool" else "")
            self.locals[value] = self.per_element(load) if across else self.per_row(load)
        return self.locals[value]

    def strided(self, value: Value, strides: Sequence[Dim]) -> str:
        terms = []
        for axis, size in enumerate(self.domain[: self._split]):
            if size != 1:
                rows = self.number(product(self.domain[axis + 1 : self._split]))
                terms.append(f"i // {rows} % {self.number(size)} * {self.number(strides[axis])}")
        step = "j" if strides[-1] == 1 else f"j * {self.number(strides[-1])}"
        load = f"{self.array(value)}[{self.per_row(' + '.join(terms) or '0')} + {step}]"
        return load + (" != 0" if value.dtype == "bool" else "")

    def number(self, value: Dim) -> str:
        return self._argument("n", as_value(value))

    def array(self, value: Value) -> str:
        if value not in self._arrays:
            self._arrays[value] = self.window(value)
        return self._arrays[value]

    def window(self, value: Value) -> str:
        return self._argument("a", value)

    def prefetch(self, source: Value, index: Value) -> None:
        rows, places, count = self.array(source), self.array(index), self.number(self.count)
        self.row_lines.append(f"prefetch({rows}, width, {places}, i, {count})")

    def per_row(self, expression: str) -> str:
        name = f"r{len(self.row_lines)}"
        self.row_lines.append(f"{name} = {expression}")
        return name

    def per_element(self, expression: str) -> str:
        name = f"t{len(self.element_lines)}"
        self.element_lines.append(f"{name} = {expression}")
        return name

    def _argument(self, prefix: str, value: Value) -> str:
        name = f"{prefix}{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def _axes(self, value: Value) -> dict[int, bool]:
        """For each axis of the domain that is not of size 1: does `value` vary along it?"""
        dims = (1,) * (len(self.domain) - len(value.dims)) + value.dims
        return {axis: dims[axis] != 1 for axis, size in enumerate(self.domain) if size != 1}

    def _fewest_rows(self, nodes: Sequence[Pointwise]) -> int:
        """The first axis from which on each input is either whole or wholly broadcast."""
        inputs = [self._axes(x) for node in nodes for x in node.aligned() if x.kind is Kind.TENSOR]
        return next(
            split
            for split in range(max(node.row_axes for node in nodes), len(self.domain) + 1)
            if all(len({v for axis, v in axes.items() if axis >= split}) < 2 for axes in inputs)
        )

    def _row(self, present: dict[int, bool]) -> str:
        """Which of an input's rows the kernel's row `i` reads."""
        leading = {axis: v for axis, v in present.items() if axis < self._split or not self._split}
        if not any(leading.values()):
            return "0"
        if all(leading.values()):
            return "i"
        row = "0"
        for varies, run in groupby(leading, key=leading.__getitem__):
            axes = list(run)
            if varies:
                size = self.number(product(self.domain[axes[0] : axes[-1] + 1]))
                stride = self.number(product(self.domain[axes[-1] + 1 : self._split]))
                row = self.per_row(f"{row} * {size} + i // {stride} % {size}")
        return row
