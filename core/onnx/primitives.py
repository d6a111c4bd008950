"""Each primitive in ONNX. Unlike the compiler's flat arrays, a tensor here has its value's dims."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from onnx import helper

from headrace.core.errors import ProgramError, RuleError, Site
from headrace.core.graph.nodes import Node
from headrace.core.graph.rewrite import ancestors
from headrace.core.graph.values import Dim, Kind, Value
from headrace.core.onnx import formulas
from headrace.core.onnx.builder import (
    END,
    Operand,
    Tensor,
    code_of,
    constant,
    counting,
    current,
    filled,
    integer,
    joined,
    needed,
    op,
    ops,
    vector,
    where,
)
from headrace.core.onnx.indices import HOST, segment_numbers
from headrace.core.primitives import layout, matmul, ordering, pointwise, reduce, rows, windows
from headrace.core.primitives.basic import Arithmetic, Host, View
from headrace.core.primitives.elementwise import Map
from headrace.core.primitives.loop import Loop, LoopParts

_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.truediv,  # Sizes are not negative.
    "<": lambda a, b: (a < b).to("int64"),
}


class Translation:
    def __init__(self) -> None:
        self.known: dict[Value, Tensor] = {}

    def __getitem__(self, value: Value) -> Tensor:
        if value.constant is not None:
            return constant(value.constant, value.dtype)
        if value not in self.known:
            raise RuleError("it needs a value that only the executor has")
        return self.known[value]

    def add(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        live = ancestors(nodes, results)
        for node in live:
            if isinstance(node, Map) and node.function == "mix" and node.site:
                raise refusal(node.site, "it draws random numbers")
        for node in live:
            try:
                self._add(node)
            except RuleError as problem:
                raise refusal(node.site or Site("the model"), problem) from None

    def _add(self, node: Node) -> None:
        if isinstance(node, Loop) and not node.scan:
            self._while(node.parts())
        elif isinstance(node, Host):
            for value, result in zip(node.outputs, self._host(node), strict=True):
                shape = [-1] if value.kind is Kind.OFFSETS else self._sizes(value.dims)
                self.known[value] = result.shaped(*shape)
        elif isinstance(node, layout.Split):
            widths = vector(*self._sizes(y.dims[1] for y in node.outputs))
            dtypes = [y.dtype for y in node.outputs]
            pieces = ops("Split", [self[node.inputs[0]], widths], dtypes, axis=1)
            self.known.update(zip(node.outputs, pieces, strict=True))
        elif isinstance(node, Map):
            self.known[node.output] = self._map(node)
        else:  # Any outputs before its last are only for its gradient.
            inputs = [self[x] for x in node.inputs]
            self.known[node.output] = _translated(node, inputs, self._sizes(node.output.dims))

    def _while(self, loop: LoopParts) -> None:
        """A branch is one too. Its first carry says whether it goes on."""
        builder, dtypes = current.get(), [carry.arg.dtype for carry in loop.carries]
        initials, args, results, finals = zip(*loop.carries, strict=True)
        with builder.subgraph() as nodes:
            step, going, *given = map(builder.fresh, ["int64", "bool", *dtypes])
            self.known.update(zip([loop.step, *args], [step, *given], strict=True))
            self.add(loop.nodes, results)
            made = [self[results[0]].to("bool"), *map(self.__getitem__, results)]
            made = [op("Identity", x, doc_string=f"result {k}") for k, x in enumerate(made)]
        inputs, outputs = (
            [
                helper.make_tensor_value_info(x.name, code_of(x.dtype), [] if k < scalars else None)
                for k, x in enumerate(tensors)
            ]
            for tensors, scalars in (([step, going, *given], 2), (made, 1))
        )
        nodes, _ = needed(nodes, (x.name for x in made))
        body = helper.make_graph(nodes, "body", inputs, outputs)
        start = [integer(END), self[initials[0]].to("bool"), *map(self.__getitem__, initials)]
        self.known.update(zip(finals, ops("Loop", start, dtypes, body=body), strict=True))

    def _sizes(self, dims: Iterable[Dim]) -> list[Operand]:
        return [dim if isinstance(dim, int) else self[dim] for dim in dims]

    def _map(self, node: Map) -> Tensor:
        operands = [
            self[x] if x.kind is Kind.TENSOR else self[x].to(node.dtype) for x in node.inputs
        ]
        result = formulas.apply(node.function, node.dtype, operands).to(node.output.dtype)
        if any(x.dims == node.output.dims for x in node.inputs):
            return result
        return result.expanded(*self._sizes(node.output.dims))

    def _host(self, node: Host) -> list[Tensor]:
        function = node.function
        inputs = [self[x].flat() if x.dims else self[x] for x in node.inputs]
        name = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
        if function is int and not inputs:
            return [integer(0)]
        if function is np.ndarray.item:
            return [inputs[0].to("int64")]
        if name in HOST:
            found = HOST[name](*node.options, *inputs)
            return [found] if isinstance(found, Tensor) else list(found)
        if not inputs and len(node.outputs) == 1 and name.startswith("headrace.core.ops.creation"):
            return [constant(function(), node.output.dtype)]
        if name == "headrace.core.primitives.windows._flat":
            return [constant(function(*node.options), node.output.dtype)]
        raise RuleError("part of it runs as Python code")


def refusal(site: Site, problem: object) -> ProgramError:
    return site.error(f"it cannot be exported to ONNX, since {problem}")


def _translated(node: Node, inputs: list[Tensor], sizes: list[Operand]) -> Tensor:
    match node, inputs:
        case View(), [x]:
            return x if node.inputs[0].dims == node.output.dims else x.shaped(*sizes)
        case Arithmetic(symbol=symbol), [a, b]:
            return integer(_ARITHMETIC[symbol](a, b))
        case matmul.MatMul(transpose_a=flip_a, transpose_b=flip_b), [a, b]:
            a, b = a.transposed(1, 0) if flip_a else a, b.transposed(1, 0) if flip_b else b
            return op("MatMul", a, b)
        case matmul.StackedMatMul(), [a, b]:
            return op("MatMul", a, b)
        case layout.Concat(), _:
            return joined(inputs, 1)
        case layout.Transpose(order=order), [x]:
            return x.transposed(*order)
        case pointwise.Position(axis=axis), []:
            places = counting(sizes[axis])
            return (places if axis else places.column()).expanded(*sizes)
        case pointwise.Serial(), []:
            return counting(vector(*sizes).reduced("Prod", 0).shaped()).shaped(*sizes)
        case reduce.Sum(start=start, stop=stop), [x]:
            return x.reduced("Sum", *range(start, stop))
        case reduce.RowMax(), [x]:
            return where(x.size() > 0, x.reduced("Max", 1), 0)
        case reduce.RowProduct(), [x]:
            return x.reduced("Prod", 1)
        case reduce.LogSoftmax(), [x]:
            return op("LogSoftmax", x, axis=1)
        case reduce.Pick(), [x, column]:
            column = column.shaped(*sizes)
            return where(column >= 0, op("GatherElements", x, column.maximum(0), axis=1), 0)
        case ordering.Ranking(), [x]:
            return ops("TopK", [x, vector(sizes[1])], [x.dtype, "int64"], axis=1)[1]
        case ordering.TakeColumns(), [x, columns]:
            return op("GatherElements", x, columns, axis=1)
        case ordering.RunningSum(exclusive=exclusive, backwards=backwards), [x]:
            return op("CumSum", x, integer(1), exclusive=int(exclusive), reverse=int(backwards))
        case rows.Gather(optional=False), [x, index]:
            return x[index.flat()]
        case rows.Gather(), [x, index]:  # ONNX takes -1 for the last row, if there is one.
            if node.inputs[0].shape[0] > 0:
                return where((index.flat() >= 0).column(), x[index.flat()], 0)
            return joined([x, filled(0, x.dtype, 1, sizes[1])])[index.flat()]
        case rows.SegmentSum(), [x, bounds]:
            return _pooled(x, bounds, filled(0, x.dtype, *sizes), "add")
        case rows.SegmentMax(), [x, bounds]:
            largest = _pooled(x, bounds, filled(-math.inf, x.dtype, *sizes), "max")
            return where((bounds[1:] > bounds[:-1]).column(), largest, 0)
        case windows.Unfold(), [x, pixels]:
            return _windowed(x, pixels, 0).transposed(1, 2, 0, 3)
        case windows.WindowSum(), [x, pixels]:
            return _windowed(x, pixels, 0).reduced("Sum", 2).shaped(*sizes)
        case windows.WindowMax(), [x, pixels]:
            largest = _windowed(x, pixels, -math.inf).reduced("Max", 2)
            return where(pixels.reduced("Max", 0) >= 0, largest, 0).shaped(*sizes)
        case windows.Fold(), [x, by_tap]:
            return _folded(x, by_tap.to("int64")).shaped(*sizes)
    raise RuleError(f"it needs the primitive {type(node).__name__}")


def _pooled(x: Tensor, bounds: Tensor, start: Tensor, reduction: str) -> Tensor:
    """Each row is scattered onto its segment's."""
    places = segment_numbers(bounds).column().expanded(x.size(0), x.size(1))
    return op("ScatterElements", start, places, x, reduction=reduction)


def _windowed(images: Tensor, pixels: Tensor, outside: float) -> Tensor:
    """[batch, channels, taps, windows]. Pixel -1 is one that is added at the end of each plane."""
    batch, channels, height, width = map(images.size, range(4))
    planes = images.shaped(batch, channels, height * width)
    planes = joined([planes, filled(outside, images.dtype, batch, channels, 1)], 2)
    return op("Gather", planes, pixels, axis=2)


def _folded(x: Tensor, by_tap: Tensor) -> Tensor:
    """`x` is [channels, taps, batch, windows], whose taps and windows are taken as one plane."""
    places = where(by_tap >= 0, by_tap + (counting(x.size(1)) * x.size(3)).column(), -1)
    return _windowed(x.transposed(2, 0, 1, 3), places, 0).reduced("Sum", 2)
