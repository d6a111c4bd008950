"""Windows that slide over images, for convolution and pooling.

A window's size, stride, padding and dilation are all in a table of pixel numbers, so one kernel
serves every geometry.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.core.graph.nodes import Contributions, Node, emit
from headrace.core.graph.values import Value, like, tensor
from headrace.core.kernels.dialect import Array, Kernel, int32, kernel, maximum, real
from headrace.core.primitives.basic import Host, launch, product

Table: TypeAlias = NDArray[np.int32]  # In a table, -1 is nothing: padding, say.
Reach: TypeAlias = tuple[tuple[int, ...], ...]  # Along one axis: [tap][window] -> pixel, or -1.


@dataclass(frozen=True)
class Windows:
    """A tap is one place within a window, such as its top left corner."""

    height: int
    width: int
    down: Reach
    across: Reach

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.down[0]), len(self.across[0])

    @cached_property
    def pixels(self) -> Table:
        """[tap, window] -> the pixel there."""
        y, x = np.array(self.down)[:, None, :, None], np.array(self.across)[None, :, None, :]
        table = np.where((y < 0) | (x < 0), -1, y * self.width + x)
        return table.reshape(len(self.down) * len(self.across), -1).astype(np.int32)

    @cached_property
    def by_tap(self) -> Table:
        """[tap, pixel] -> the window that has that pixel at that tap."""
        table = np.full((len(self.pixels), self.height * self.width), -1, np.int32)
        tap, window = np.nonzero(self.pixels >= 0)
        table[tap, self.pixels[tap, window]] = window
        return table

    @cached_property
    def covering(self) -> Table:
        """[k, pixel] -> the windows that hold the pixel, in as few rows as will do."""
        tap, window = np.nonzero(self.pixels >= 0)
        order = np.argsort(self.pixels[tap, window], kind="stable")
        pixel = self.pixels[tap, window][order]
        k = np.arange(len(pixel)) - np.searchsorted(pixel, pixel)
        table = np.full((k.max(initial=0) + 1, self.height * self.width), -1, np.int32)
        table[k, pixel] = window[order]
        return table

    @cached_property
    def sizes(self) -> Table:
        """How many pixels each window holds, or 1 if none."""
        return np.asarray(np.maximum((self.pixels >= 0).sum(0), 1), np.int32)


def table(windows: Windows, name: str) -> Value:
    shape = getattr(windows, name).shape
    return emit(Host([], [tensor("int32", *shape)], _flat, (windows, name)))


def _flat(windows: Windows, name: str) -> Table:
    flat: Table = getattr(windows, name).ravel()
    return flat


@kernel
def unfold_taps(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    pixels: Array,
    batch: int,
    channels: int,
    taps: int,
    area: int,
    width: int,
    out: Array,
) -> None:
    start = (i % batch * channels + i // (batch * taps)) * area
    row = i // batch % taps * width
    for j in range(lane, width, lanes):
        out[i * width + j] = x[start + pixels[row + j]] if pixels[row + j] >= 0 else real(0)


@kernel
def fold_taps(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    by_tap: Array,
    batch: int,
    channels: int,
    taps: int,
    windows: int,
    width: int,
    out: Array,
) -> None:
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for tap in range(taps):
        start = ((i % channels * taps + tap) * batch + i // channels) * windows
        for j in range(lane, width, lanes):
            window = by_tap[tap * width + j]
            out[i * width + j] += x[start + window] if window >= 0 else real(0)


@dataclass(eq=False)
class Unfold(Node):
    """Images [batch, channels, height, width] as [channels, taps, batch, windows]."""

    windows: Windows

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], fold(grads[0], self.windows)

    def expand(self) -> Sequence[Value]:
        channels, taps, batch, count = self.output.dims
        arguments = [*self.inputs, batch, channels, taps, product(self.inputs[0].dims[2:]), count]
        return launch(unfold_taps, product((channels, taps, batch)), arguments, self.output)


def unfold(x: Value, windows: Windows) -> Value:
    taps, count = windows.pixels.shape
    output = tensor(x.dtype, x.dims[1], taps, x.dims[0], count)
    return emit(Unfold([x, table(windows, "pixels")], [output], windows))


@dataclass(eq=False)
class Fold(Node):
    """The adjoint of `Unfold`: each pixel is the sum of the taps that lie on it."""

    windows: Windows

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        assert grads[0] is not None
        yield self.inputs[0], unfold(grads[0], self.windows)

    def expand(self) -> Sequence[Value]:
        channels, taps, batch, count = self.inputs[0].dims
        arguments = [*self.inputs, batch, channels, taps, count, product(self.output.dims[2:])]
        return launch(fold_taps, product((batch, channels)), arguments, self.output)


def fold(x: Value, windows: Windows) -> Value:
    output = tensor(x.dtype, x.dims[2], x.dims[0], windows.height, windows.width)
    return emit(Fold([x, table(windows, "by_tap")], [output], windows))


@kernel
def sum_listed(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    listed: Array,
    terms: int,
    area: int,
    width: int,
    out: Array,
) -> None:
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for k in range(terms):
        for j in range(lane, width, lanes):
            place = listed[k * width + j]
            out[i * width + j] += x[i * area + place] if place >= 0 else real(0)


def _per_plane(code: Kernel, node: Node) -> list[Value]:
    """Launch a kernel for each channel of each image. The node's last input is its table."""
    terms, width = node.inputs[-1].dims
    arguments = [*node.inputs, terms, product(node.inputs[0].dims[2:]), width]
    return launch(code, product(node.output.dims[:2]), arguments, *node.outputs)


@dataclass(eq=False)
class WindowSum(Node):
    """The sum of each window. Given the table `covering`, it is its own gradient."""

    windows: Windows

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, g = self.inputs[0], grads[0]
        assert g is not None
        yield x, emit(WindowSum([g, table(self.windows, "covering")], [like(x)], self.windows))

    def expand(self) -> Sequence[Value]:
        return _per_plane(sum_listed, self)


def window_sum(x: Value, windows: Windows) -> Value:
    output = tensor(x.dtype, *x.dims[:2], *windows.shape)
    return emit(WindowSum([x, table(windows, "pixels")], [output], windows))


@kernel
def largest_listed(
    i: int,
    lane: int,
    lanes: int,
    x: Array,
    listed: Array,
    terms: int,
    area: int,
    width: int,
    winner: Array,
    out: Array,
) -> None:
    """The earliest of equal pixels wins, and NaN beats any number."""
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
        winner[i * width + j] = -1
    for k in range(terms):
        for j in range(lane, width, lanes):
            pixel, best = listed[k * width + j], winner[i * width + j]
            value = x[i * area + maximum(pixel, int32(0))]
            wins = (pixel >= 0) & ((best < 0) | (value > out[i * width + j]) | (value != value))
            out[i * width + j] = value if wins else out[i * width + j]
            winner[i * width + j] = pixel if wins else best


@kernel
def sum_won(
    i: int,
    lane: int,
    lanes: int,
    g: Array,
    winner: Array,
    covering: Array,
    terms: int,
    area: int,
    width: int,
    out: Array,
) -> None:
    for j in range(lane, width, lanes):
        out[i * width + j] = real(0)
    for k in range(terms):
        for j in range(lane, width, lanes):
            window = covering[k * width + j]
            at = i * area + maximum(window, int32(0))
            share = g[at]
            out[i * width + j] += share if (window >= 0) & (winner[at] == j) else real(0)


@dataclass(eq=False)
class WindowMax(Node):
    """The largest of each window, after the pixel that it came from."""

    windows: Windows

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        x, g = self.inputs[0], grads[1]
        assert g is not None
        yield x, emit(_ToWinners([g, self.outputs[0], table(self.windows, "covering")], [like(x)]))

    def expand(self) -> Sequence[Value]:
        return _per_plane(largest_listed, self)


class _ToWinners(Node):
    def expand(self) -> Sequence[Value]:
        return _per_plane(sum_won, self)


def window_max(x: Value, windows: Windows) -> Value:
    outputs = [tensor(dtype, *x.dims[:2], *windows.shape) for dtype in ("int32", x.dtype)]
    return emit(WindowMax([x, table(windows, "pixels")], outputs, windows))
