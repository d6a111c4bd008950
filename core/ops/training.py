"""The backward op, and the ops that the transpiler adds round it."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit, record
from headrace.core.graph.values import Rows, Value, as_value, like, tensor
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable, VarType
from headrace.core.ops.registry import Written, op, read_tensor, structure
from headrace.core.ops.traced import Traced, placeholder
from headrace.core.primitives import remote, rows
from headrace.core.primitives.basic import Host, host, product, require, same_dtype, view, with_lod
from headrace.core.primitives.elementwise import cast, equal, full
from headrace.core.primitives.gradient import Gradient
from headrace.core.primitives.joint_loss import JointLoss, joint_loss
from headrace.core.primitives.layout import concat, split
from headrace.core.primitives.reduce import sum_over

if TYPE_CHECKING:
    from headrace.core.compiler.lowering import Lowering


@structure("backward")
def backward(op: Operator, lowering: Lowering) -> Written:
    """The gradient of the sum of Loss for each of X. The compiler expands it into ordinary nodes.

    With a Weight output it is one trainer's share; see `joint_loss` for how shares are merged.
    MergedLoss is then merged as the gradients are, and each of State becomes the joined batch's.
    """
    loss = read_tensor(lowering, *op.input_variables("Loss"))
    sources = [source_value(lowering, variable) for variable in op.input_variables("X")]
    blocked = [read_tensor(lowering, variable) for variable in op.input_variables("Blocked")]
    written: list[tuple[Variable, Traced]] = []
    for weight in op.output_variables("Weight"):
        states = {state: read_tensor(lowering, state) for state in op.input_variables("State")}
        joint = (
            joint_loss(lowering.link, loss, list(states.values()))
            if op.attr("trainers") > 1
            else JointLoss(loss, as_value(1))
        )
        loss = joint.loss
        blocked += [joint.twins[x] for x in blocked if x in joint.twins]
        marker = host(remote.marker, [joint.weight, int(joint.additive)], tensor("float64", 2))
        written += [(weight, marker), (op.output_variables("MergedLoss")[0], loss)]
        written += [(state, joint.twins.get(x, x)) for state, x in states.items()]

    grads: list[Value | Rows] = []
    outputs: list[Value] = []
    for variable, source in zip(op.output_variables("Grad"), sources, strict=True):
        if variable.type is VarType.SELECTED_ROWS:
            sparse, (data, count, index) = placeholder(variable)
            assert isinstance(sparse, Rows)
            grads.append(replace(sparse, distinct=True))
            outputs += [count, index, data]
        else:
            outputs.append(like(source))
            grads.append(outputs[-1])
    record(Gradient([loss, *sources, *blocked], outputs, len(sources)))
    for variable, grad, source in zip(op.output_variables("Grad"), grads, sources, strict=True):
        written.append((variable, with_lod(grad, source.lod) if isinstance(grad, Value) else grad))
    return written


@structure("check_gradients")
def check_gradients(op: Operator, lowering: Lowering) -> Written:
    """Finite says of each of X whether it is. Unless all are, the run changes no state."""
    sums = []  # An infinity or a NaN anywhere survives a sum.
    for variable in op.input_variables("X"):
        grad = lowering.read(variable)
        data = grad.data if isinstance(grad, Rows) else grad
        assert isinstance(data, Value)
        sums.append(sum_over(view(data, product(data.dims)), [0]))
    widest = max(total.dtype for total in sums)
    zeros = concat([cast(total, widest) for total in sums], 0) * 0
    lowering.commit_only_if = equal(sum_over(zeros, [0]), 0)
    [finite] = op.output_variables("Finite")
    return [(finite, equal(zeros, 0))]


@structure("keep_state")
def keep_state(op: Operator, lowering: Lowering) -> Written:
    """What the program writes to its state, X, lasts only until the end of the run."""
    lowering.commit_only_if = full(0, "bool")
    return []


def source_value(lowering: Lowering, variable: Variable) -> Value:
    """What a gradient is taken at. For state, the value that the forward pass saw."""
    value = lowering.initial(variable) if variable.persistable else read_tensor(lowering, variable)
    assert isinstance(value, Value)
    return value


@structure("recv")
def recv(op: Operator, lowering: Lowering) -> Written:
    """Its outputs live on the servers. Of its `tables`, only the rows in use are fetched.

    An output that is not persistable is the run's own copy, which later ops may write.
    """
    written: list[tuple[Variable, Traced]] = []
    for variable in op.output_variables("Out"):
        value = tensor(variable.dtype.name, *variable.shape or ())
        is_table = variable.name in op.attr("tables")
        value = emit(remote.Remote([lowering.link], [value], variable.name, is_table))
        if variable.persistable:
            lowering.provide(variable, value)
        else:
            written.append((variable, value))
    return written


class _PushState(Host):
    """Unlike a gradient's push it is not moved up, where a bad batch could still end the step."""

    effect = True


def _push_state(name: str, link: remote.Link, value: HostArray) -> None:
    link.push(name, None, value)


@structure("send")
def send(op: Operator, lowering: Lowering) -> Written:
    """Pushes the gradient of each of `parameters`, each of State, and then the end marker."""
    for name, variable in zip(op.attr("parameters"), op.input_variables("X"), strict=True):
        grad = lowering.read(variable)
        assert isinstance(grad, Value | Rows)
        remote.push(lowering.link, name, grad)
    for state in op.input_variables("State"):
        value = require(read_tensor(lowering, state), *state.shape or ())
        record(_PushState([lowering.link, value], [], _push_state, (state.name,)))
    marker = [read_tensor(lowering, *op.input_variables(s)) for s in ("Weight", "Loss", "Finite")]
    remote.end_push(lowering.link, op.attr("parameters"), *marker)
    return []


@structure("listen_and_serv")
def listen_and_serv(op: Operator, lowering: Lowering) -> Written:
    """Its block is a server's step, which that server runs once all gradients have arrived."""
    lowering.run(op.attr("sub_block"))
    return []


class _SumOverShards(Host):
    """It stays even if this server has no use for the sum, since the others wait for its part."""

    effect = True


def _sum_over_shards(link: remote.Link, part: HostArray) -> HostArray:
    return link.all_sum(part)


@structure("sum_over_shards")
def sum_over_shards(op: Operator, lowering: Lowering) -> Written:
    """The sum of every server's X, with the same bits on all of them."""
    part = cast(read_tensor(lowering, *op.input_variables("X")), "float64")
    total = emit(_SumOverShards([lowering.link, part], [like(part)], _sum_over_shards))
    [out] = op.output_variables("Out")
    return [(out, require(total, *out.shape or ()))]


@op("X Weights -> Out")
def merge_states(values: list[Value], weights: Value) -> Value:
    """The weighted mean of the trainers' values, and exactly that value if they all agree.

    Of integers it is the first with any weight.
    """
    inputs = [require(weights, len(values)), *(require(x, *values[0].dims) for x in values)]
    same_dtype(*values)
    return host(_merged_states, inputs, like(values[0]))


def _merged_states(weights: HostArray, *values: HostArray) -> HostArray:
    counted = [(weight, x) for weight, x in zip(weights, values, strict=True) if weight > 0]
    if not counted:  # Every share was empty. A trainer that has left is fed as zeros.
        return next(filter(np.any, values), values[0]).copy()
    first = counted[0][1]
    if first.dtype.kind != "f":
        return first.copy()
    shift = sum(weight * (x - first) for weight, x in counted) / weights.sum()
    merged: HostArray = (first + shift).astype(first.dtype)
    return merged


@op("X Weights -> Out")
def merge_gradients(grads: list[Value | Rows], weights: Value) -> Value | Rows:
    """The weighted sum of the trainers' gradients, taken in their order."""
    factors = split(require(weights, len(grads)), [1] * len(grads), 0)
    whole = [
        g * cast(w, g.dtype) for g, w in zip(grads, factors, strict=True) if isinstance(g, Value)
    ]
    parts = [
        replace(g, data=g.data * cast(w, g.data.dtype))
        for g, w in zip(grads, factors, strict=True)
        if isinstance(g, Rows)
    ]
    if whole and parts:
        raise RuleError("the gradients must be all dense or all sparse")
    return rows.added(parts) if parts else reduce(lambda a, b: a + require(b, *a.dims), whole)
