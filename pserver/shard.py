"""A server's rows of the parameters, and the program that updates them."""

import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core import tracing
from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import merge_weights
from headrace.core.executor import Executor
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable, VarType
from headrace.core.orders import Override
from headrace.core.primitives.indices import checked, composed
from headrace.core.primitives.pooling import Pooling
from headrace.core.scope import DeviceTensor, Scope
from headrace.core.tables.stored import Column
from headrace.core.tensors import SelectedRows
from headrace.core.transpiler.plan import Plan
from headrace.proto.frames import BOUNDS, DATA, PICKS, ROWS, Key, Message, ProtocolError
from headrace.proto.service_pb2 import Pull
from headrace.pserver.tables import MOST_BYTES, HeldTable


class Shard:
    def __init__(self, program: Program, scope: Scope) -> None:
        """`program` is a server's, and `scope` holds what its startup program made."""
        [op] = program.global_block().ops
        self.server: int = op.attr("server")
        self.trainers: int = op.attr("trainers")
        self.plan = Plan.from_json(op.attr("plan"))
        self.held = self.plan.held_by(self.server)
        self.program, self.step, self.override = program, 0, Override(scope)
        self.compute_seconds = 0.0
        self.sums_norms = any(x.type == "sum_over_shards" for x in op.attr("sub_block").ops)
        self._scope, self._update = scope, Executor().compile(program)
        [self._weights] = op.input("Weights")
        shares = iter(op.input_variables("X"))
        self._shares = {
            name: [next(shares) for _ in range(self.trainers)] for name in op.attr("parameters")
        }
        if missing := self.held.keys() - scope.tensors.keys():
            raise ProtocolError(
                f"{min(missing)!r} has no value; run the server's startup program first"
            )
        self.tables = {
            name: HeldTable(column, buckets, is_trained=name in self._shares)
            for name, buckets in self.held.items()
            if isinstance(column := scope.tensors[name], Column)
        }
        # The most that a push can hold: each row once, with its number.
        matrices = [self._matrix(name) for name in self.held if name not in self.tables]
        self.push_bytes = sum(m.nbytes + 8 * len(m) for m in matrices)
        self.push_bytes += MOST_BYTES * bool(self.tables)

    def read(self, name: str, rows: HostArray | None, view: int = Pull.ROWS) -> HostArray:
        """Flat, and without `rows` not a copy. `rows` count within this shard, or are keys."""
        if rows is not None and rows.dtype != np.int64:
            raise ProtocolError(f"the rows wanted of {name!r} are {rows.dtype}")
        if name in self.tables:
            return self.tables[name].read(rows, view)
        matrix = self._matrix(name)
        if rows is not None:
            if len(rows) > len(matrix):
                raise ProtocolError(f"more rows are wanted of {name!r} than it has")
            matrix = matrix.take(checked(f"{name!r} row", len(matrix), None, rows), axis=0)
        return matrix.ravel()

    def answer(self, key: Key, pull: Message) -> HostArray:
        """The rows that a pull lists under this key, or the sums that it has a recipe for."""
        name, rows, pooling = key[0], pull.tensors.get(key), _recipe(key, pull)
        if pooling is None or rows is None:
            return self.read(name, rows, pull.header.pull.view)
        if name in self.tables or rows.dtype != np.int64:
            return self._summed(name, self.read(name, rows, pull.header.pull.view), pooling)
        matrix = self._matrix(name)  # Its rows are summed where they are.
        pooling.check(len(rows), matrix.shape[1] * matrix.itemsize)
        rows = checked(f"{name!r} row", len(matrix), None, rows)
        in_place = Pooling(pooling.bounds, composed(rows, pooling.picks))
        return in_place.of(matrix.ravel(), matrix.shape[1])

    def squares(self, name: str) -> float:
        if name in self.tables:
            return self.tables[name].column.table.squares()
        values = self.read(name, None)
        return float(np.einsum("i,i", values, values, dtype=np.float64))

    def write(self, name: str, tensors: Mapping[Key, HostArray]) -> None:
        if name not in self.held:
            return
        if name in self.tables:
            self.tables[name].assign(tensors.get((name, ROWS)), tensors[name, DATA])
            return
        matrix, data = self._matrix(name), tensors[name, DATA]
        if (rows := tensors.get((name, ROWS))) is None:
            stored = self._scope.tensors[name]
            stored.set(data.reshape(stored.dims))
        else:
            rows = checked(f"{name!r} row", len(matrix), None, rows)
            matrix[rows] = data.reshape(len(rows), matrix.shape[1])

    def check_push(self, push: Message) -> None:
        """It also works out the gradients that came as sums. Row numbers are checked as they are
        fed, which is before any weight changes too."""
        if not 0 <= (weight := push.header.end_of_push.share.weight) < math.inf:
            raise ProtocolError(f"a push has the weight {weight}")
        for name, (share, *_) in self._shares.items():
            height, *row_shape = share.shape or (0,)
            data, rows = push.tensors.get((name, DATA)), push.tensors.get((name, ROWS))
            if data is None or (rows is None) == (share.type is VarType.SELECTED_ROWS):
                raise ProtocolError(f"a push lacks the gradient of {name!r}, or its rows")
            if data.dtype == share.dtype and (pooling := _recipe((name, DATA), push)):
                data = push.tensors[name, DATA] = self._summed(name, data, pooling)
            size = (height if rows is None else len(rows)) * math.prod(row_shape)
            if (data.dtype, len(data)) != (share.dtype, size):
                raise ProtocolError(
                    f"the gradient of {name!r} is {data.dtype}[{len(data)}], "
                    f"not {share.dtype}[{size}]"
                )
            if name in self.tables:
                self.tables[name].own(rows)

    def apply(self, pushes: Mapping[int, Message], peers: Any = None) -> None:
        """One optimizer step on the trainers' merged gradient. One that has left weighs nothing."""
        if self.trainers == 1:  # As in async mode, where the one push is any trainer's.
            pushes = dict(enumerate(pushes.values()))
        weights = np.zeros(self.trainers)
        factors = merge_weights({k: push.header.end_of_push.share for k, push in pushes.items()})
        weights[list(factors)] = list(factors.values())
        feed: dict[str, Any] = {self._weights: weights}
        for name, shares in self._shares.items():
            for trainer, share in enumerate(shares):
                tensors = pushes[trainer].tensors if trainer in pushes else None
                feed[share.name] = _gradient(name, share, tensors)
        self._run_update(feed, peers)

    def _run_update(self, feed: Mapping[str, Any], peers: Any) -> None:
        began = time.perf_counter()
        self.override.prepare(self.step)
        self._update.run(feed, self._scope, self.step, peers)
        self.compute_seconds += time.perf_counter() - began
        tracing.record("update", "compute", began, step=self.step)
        tracing.flush()

    def _summed(self, name: str, rows: HostArray, pooling: Pooling) -> HostArray:
        width = self.plan.placements[name].width
        pooling.check(len(rows) // width, width * rows.itemsize)
        return pooling.of(rows, width)

    def _matrix(self, name: str) -> HostArray:
        held = self._scope.find_var(name)
        if not isinstance(held, DeviceTensor):
            raise ProtocolError(f"server {self.server} holds no part of {name!r}")
        matrix: HostArray = held.array.reshape(held.dims[0], -1)
        return matrix


def _recipe(key: Key, message: Message) -> Pooling | None:
    bounds, picks = (message.tensors.get((key[0], key[1] + k)) for k in (BOUNDS, PICKS))
    return None if bounds is None or picks is None else Pooling(bounds, picks)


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
    else:
        rows, data = (
            tensors.get((name, ROWS), np.empty(0)),
            tensors[name, DATA].reshape(-1, *row_shape),
        )
    return SelectedRows(rows, data, height) if sparse else data
