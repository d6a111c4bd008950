"""Marking work whose result depends on how the batch is shared out among trainers."""

from collections.abc import Container

from headrace.core.graph.nodes import emit
from headrace.core.graph.values import Value
from headrace.core.primitives.basic import Host, View
from headrace.core.primitives.reduce import batch_axis


class OnShare(View):
    """What reads this view mixes the samples of one trainer, or draws numbers for them."""


class AsSize(Host):
    """Reads a tensor as a size. To shape something like a share does not mix its samples."""


def on_share(x: Value) -> Value:
    return emit(OnShare([x], [Value(x.kind, x.dtype, x.dims, lod=x.lod)]))


def mixing(x: Value, axes: Container[int | None]) -> Value:
    """`x`, for an op that mixes its elements along `axes`."""
    return on_share(x) if batch_axis(x) in axes else x
