"""A trainer's exchanges with its servers. Each takes the link as its first input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.graph.nodes import Contributions, Node, emit, record
from headrace.core.graph.values import Rows, Value, like
from headrace.core.primitives.basic import Host
from headrace.core.primitives.indices import Index
from headrace.core.primitives.pooling import Pooling

POOLED = 3  # The inputs of a pull of sums: the rows, and the bounds and picks of a `Pooling`.
Wanted = tuple[str, Index | None] | tuple[str, Index, Pooling]


class Link(Protocol):
    """The trainer's side of the protocol, as a compiled program sees it. Arrays are flat."""

    def by_server(self, name: str, rows: Index, places: Index) -> tuple[Index, Index]:
        """The rows in the order that is cheapest to pull and push, and `places` among those."""

    def pull(self, wanted: Sequence[Wanted]) -> list[HostArray]:
        """All of each parameter, the given rows or sums of those, in one round trip."""

    def push(self, name: str, rows: Index | None, gradient: HostArray) -> None: ...

    def push_sums(
        self, name: str, rows: Index, gradient: HostArray, terms: HostArray, pooling: Pooling
    ) -> None:
        """The gradient is `pooling` of `terms`, and may travel as either."""

    def end_push(
        self, weight: float, additive: bool, loss: float, not_finite: Sequence[str]
    ) -> None:
        """`not_finite` names the parameters whose gradients are not."""

    def all_sum(self, values: HostArray) -> HostArray:
        """The sum of every trainer's `values`."""


@dataclass(eq=False)
class Remote(Node):
    """A parameter that lives on the servers. A pass turns each use of it into a `Pull`."""

    name: str
    is_table: bool


class Pull(Host):
    @property
    def wanted(self) -> tuple[tuple[str, int], ...]:
        """Each output's parameter and number of inputs: 0 for all, 1 for rows, or `POOLED`."""
        return cast(tuple[tuple[str, int], ...], self.options[0])


def pull(link: Value, name: str, result: Value, *index: Value) -> Value:
    return emit(Pull([link, *index], [result], fetch, (((name, len(index)),),)))


def fetch(wanted: Sequence[tuple[str, int]], link: Link, *indices: Index) -> Any:
    given = iter(indices)
    values = link.pull(
        [
            (name, next(given), Pooling(next(given), next(given)))
            if inputs == POOLED
            else (name, next(given) if inputs else None)
            for name, inputs in wanted
        ]
    )
    return values if len(values) > 1 else values[0]


def by_server(link: Value, name: str, rows: Value, places: Value) -> list[Value]:
    return record(Host([link, rows, places], [like(rows), like(places)], _by_server, (name,)))


def _by_server(name: str, link: Link, rows: Index, places: Index) -> tuple[Index, Index]:
    return link.by_server(name, rows, places)


class Push(Host):
    effect = True


def push(link: Value, name: str, gradient: Value | Rows) -> None:
    parts = [gradient.data, gradient.index] if isinstance(gradient, Rows) else [gradient]
    record(Push([link, *parts], [], _push, (name,)))


def _push(
    name: str, link: Link, gradient: HostArray, rows: Index | None = None, *sums: Any
) -> None:
    if sums and rows is not None:
        link.push_sums(name, rows, gradient, sums[0], Pooling(*sums[1:]))
    else:
        link.push(name, rows, gradient)


class EndPush(Host):
    effect = True


def marker(weight: int, additive: int) -> HostArray:
    return np.array([weight, additive], np.float64)


def end_push(link: Value, names: Sequence[str], marker: Value, loss: Value, finite: Value) -> None:
    record(EndPush([link, marker, loss, finite], [], _end_push, (tuple(names),)))


def _end_push(
    names: Sequence[str], link: Link, marker: HostArray, loss: HostArray, finite: HostArray
) -> None:
    link.end_push(float(marker[0]), bool(marker[1]), float(loss[0]), not_finite(names, finite))


def not_finite(names: Sequence[str], finite: HostArray) -> list[str]:
    return [] if finite.all() else [name for name, ok in zip(names, finite, strict=True) if not ok]


class AllSum(Host):
    differentiable = True

    def gradient(self, grads: Sequence[Value | None], active: Collection[Value]) -> Contributions:
        link, x = self.inputs
        assert grads[0] is not None
        yield x, all_sum(link, grads[0])


def all_sum(link: Value, x: Value) -> Value:
    return emit(AllSum([link, x], [like(x)], _all_sum))


def _all_sum(link: Link, x: HostArray) -> HostArray:
    return link.all_sum(x.astype(np.float64)).astype(x.dtype)
