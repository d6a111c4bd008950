"""Convolution and pooling of images, which are [batch, channels, height, width].

`paddings` is [top, bottom, left, right]. With `same` they are chosen so that there is a window
for each stride.
"""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ops.registry import op
from headrace.core.primitives.basic import floats, product, same_dtype, view, with_lod
from headrace.core.primitives.elementwise import cast
from headrace.core.primitives.layout import transpose
from headrace.core.primitives.matmul import stacked_matmul
from headrace.core.primitives.windows import (
    Reach,
    Windows,
    fold,
    table,
    unfold,
    window_max,
    window_sum,
)


@op("Input Filter -> Output")
def conv2d(
    x: Value,
    filters: Value,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int = 1,
    same: bool = False,
) -> Value:
    """`filters` is [outputs, channels / groups, height, width]."""
    (batch, channels), (outputs, depth, *size) = x.dims[:2], _filter_shape(x, filters, groups)
    if depth * groups != channels:
        raise RuleError(f"{groups} groups of the filters {filters} do not fit the channels of {x}")
    windows = _sliding(_plane(x), size, strides, paddings, dilations, same)
    terms = depth * size[0] * size[1]
    columns = view(unfold(x, windows), groups, terms, product((batch, *windows.shape)))
    result = stacked_matmul(view(filters, groups, outputs // groups, terms), columns)
    return with_lod(transpose(view(result, outputs, batch, *windows.shape), 1, 0, 2, 3), x.lod)


@op("Input Filter -> Output")
def conv2d_transpose(
    x: Value,
    filters: Value,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    output_size: list[int],
    groups: int = 1,
) -> Value:
    """The adjoint of `conv2d` on images of `output_size`, with the same filters."""
    (batch, channels), (inputs, depth, *size) = x.dims[:2], _filter_shape(x, filters, groups)
    windows = _sliding(output_size, size, strides, paddings, dilations)
    if inputs != channels or list(windows.shape) != _plane(x):
        raise RuleError(f"the filters {filters} do not take {x} to images of {output_size}")
    flipped = transpose(view(filters, groups, inputs // groups, depth * size[0] * size[1]), 0, 2, 1)
    rows = view(transpose(x, 1, 0, 2, 3), groups, inputs // groups, product((batch, *x.dims[2:])))
    taps, count = windows.pixels.shape
    columns = view(stacked_matmul(flipped, rows), groups * depth, taps, batch, count)
    return with_lod(fold(columns, windows), x.lod)


@op("X -> Out")
def pool2d(
    x: Value,
    *,
    pooling_type: str,
    ksize: list[int],
    strides: list[int],
    paddings: list[int],
    same: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> Value:
    """Unless `exclusive`, an average counts the padding."""
    windows = _sliding(_plane(x), ksize, strides, paddings, [1, 1], same, ceil_mode)
    return _pooled(x, windows, pooling_type, None if exclusive else ksize[0] * ksize[1])


@op("X -> Out")
def adaptive_pool2d(x: Value, *, pooling_type: str, output_size: list[int]) -> Value:
    _check_pair("pool_size", output_size)
    height, width = _plane(x)
    down, across = map(_evenly, (height, width), output_size)
    return _pooled(x, Windows(height, width, down, across), pooling_type)


def _pooled(x: Value, windows: Windows, pooling_type: str, divisor: int | None = None) -> Value:
    if pooling_type == "max":
        return with_lod(window_max(x, windows), x.lod)
    if pooling_type != "avg":
        raise RuleError(f"pool_type is 'max' or 'avg', not {pooling_type!r}")
    sizes = divisor or view(cast(table(windows, "sizes"), x.dtype), *windows.shape)
    return with_lod(window_sum(x, windows) / sizes, x.lod)


def _plane(x: Value) -> list[int]:
    floats(x)
    if len(x.dims) != 4 or min(x.shape[1:]) < 1:
        raise RuleError(f"it takes [batch, channels, height, width], the last three known, not {x}")
    return list(x.shape[2:])


def _filter_shape(x: Value, filters: Value, groups: int) -> tuple[int, ...]:
    _plane(x)
    same_dtype(x, filters)
    if len(filters.dims) != 4 or min(filters.shape) < 1:
        raise RuleError(f"the filters must have four known sizes, unlike {filters}")
    if groups < 1 or filters.shape[0] % groups:
        raise RuleError(f"the filters {filters} do not divide into {groups} groups")
    return filters.shape


def _check_pair(what: str, pair: list[int]) -> None:
    if len(pair) != 2 or min(pair) < 1:
        raise RuleError(f"{what} must be one or two numbers of at least 1, not {pair}")


def _sliding(
    plane: list[int],
    size: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    same: bool = False,
    ceil_mode: bool = False,
) -> Windows:
    pairs = {"an image": plane, "a window": size, "a stride": strides, "a dilation": dilations}
    for what, pair in pairs.items():
        _check_pair(what, pair)
    if len(paddings) != 4 or min(paddings) < 0:
        raise RuleError(f"the padding must be one, two or four sizes of at least 0, not {paddings}")
    reaches = []
    for axis, (length, taps, stride, gap) in enumerate(zip(*pairs.values(), strict=True)):
        gap = 1 if same else gap  # As in Fluid.
        span, (before, after) = gap * (taps - 1) + 1, paddings[2 * axis : 2 * axis + 2]
        if same:
            total = max((length - 1) // stride * stride + span - length, 0)
            before, after = total // 2, total - total // 2
        count = (before + length + after - span + ceil_mode * (stride - 1)) // stride + 1
        if count < 1:
            raise RuleError(f"a window of {size} does not fit into images of {plane}")
        starts = range(-before, count * stride - before, stride)
        places = ([start + tap * gap for start in starts] for tap in range(taps))
        reaches.append(tuple(tuple(p if 0 <= p < length else -1 for p in row) for row in places))
    return Windows(plane[0], plane[1], *reaches)


def _evenly(length: int, count: int) -> Reach:
    """`count` windows that cover `length` pixels."""
    spans = [range(k * length // count, -(-(k + 1) * length // count)) for k in range(count)]
    taps = range(max(map(len, spans)))
    return tuple(tuple(span[tap] if tap < len(span) else -1 for span in spans) for tap in taps)
