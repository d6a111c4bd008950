"""A server's rows of the parameters, and the program that updates them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.executor import Executor
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable, VarType
from headrace.core.primitives.indices import checked
from headrace.core.scope import DeviceTensor, Scope
from headrace.core.tensors import SelectedRows
from headrace.core.transpiler.plan import Plan
from headrace.proto.frames import DATA, ROWS, Key, Message, ProtocolError


class Shard:
    def __init__(self, program: Program, scope: Scope) -> None:
        """`program` is a server's, and `scope` holds what its startup program made."""
        [op] = program.global_block().ops
        self.server: int = op.attr("server")
        self.trainers: int = op.attr("trainers")
        self.plan = Plan.from_json(op.attr("plan"))
        self.step = 0
        self._scope, self._update = scope, Executor().compile(program)
        [self._weights] = op.input("Weights")
        shares = iter(op.input_variables("X"))
        self._shares = {
            name: [next(shares) for _ in range(self.trainers)] for name in op.attr("parameters")
        }
        if missing := self.plan.held_by(self.server).keys() - scope.tensors.keys():
            raise ProtocolError(
                f"{min(missing)!r} has no value; run the server's startup program first"
            )

    def read(self, name: str, rows: HostArray | None) -> HostArray:
        """Flat, and without `rows` not a copy. `rows` count within this shard."""
        matrix = self._matrix(name)
        if rows is not None:
            if rows.dtype != np.int64:
                raise ProtocolError(f"the rows wanted of {name!r} are {rows.dtype}")
            matrix = matrix.take(checked(f"{name!r} row", len(matrix), None, rows), axis=0)
        return matrix.ravel()

    def write(self, name: str, values: HostArray) -> None:
        self._scope.tensors[name].set(values.reshape(self._scope.tensors[name].dims))

    def apply(self, pushes: Mapping[int, Message]) -> None:
        """One optimizer step on the trainers' merged gradient. One that has left weighs nothing."""
        weights = np.zeros(self.trainers)
        for trainer, push in pushes.items():
            weights[trainer] = push.header.end_of_push.weight
        if weights.any() and not any(push.header.end_of_push.additive for push in pushes.values()):
            weights /= weights.sum()
        feed: dict[str, Any] = {self._weights: weights}
        for name, shares in self._shares.items():
            for trainer, share in enumerate(shares):
                tensors = pushes[trainer].tensors if trainer in pushes else None
                feed[share.name] = _gradient(name, share, tensors)
        self._update.run(feed, self._scope, self.step)
        self.step += 1

    def _matrix(self, name: str) -> HostArray:
        held = self._scope.find_var(name)
        if not isinstance(held, DeviceTensor):
            raise ProtocolError(f"server {self.server} holds no part of {name!r}")
        matrix: HostArray = held.array.reshape(held.dims[0], -1)
        return matrix


def _gradient(
    name: str, share: Variable, tensors: Mapping[Key, HostArray] | None
) -> HostArray | SelectedRows:
    height, *row_shape = share.shape or (0,)
    sparse = share.type is VarType.SELECTED_ROWS
    if tensors is None:
        rows, data = (
            np.empty(0, np.int64),
            np.zeros((0 if sparse else height, *row_shape), share.dtype),
        )
    elif (name, DATA) not in tensors or sparse != ((name, ROWS) in tensors):
        raise ProtocolError(
            f"a push lacks the {'sparse' if sparse else 'dense'} gradient of {name!r}"
        )
    else:
        rows, data = (
            tensors.get((name, ROWS), np.empty(0)),
            tensors[name, DATA].reshape(-1, *row_shape),
        )
    return SelectedRows(rows, data, height) if sparse else data
