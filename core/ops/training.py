"""The backward op, and the ops that the transpiler adds round it."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import emit, record
from headrace.core.graph.values import Rows, Value, as_value, like, tensor
from headrace.core.ir.operator import Operator
from headrace.core.ir.variable import Variable, VarType
from headrace.core.ops.registry import Written, op, read_tensor, structure
from headrace.core.ops.traced import Traced, placeholder
from headrace.core.primitives import remote, rows
from headrace.core.primitives.basic import host, product, require, view, with_lod
from headrace.core.primitives.elementwise import cast, equal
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
    """
    loss = read_tensor(lowering, *op.input_variables("Loss"))
    sources = [source_value(lowering, variable) for variable in op.input_variables("X")]
    blocked = [read_tensor(lowering, variable) for variable in op.input_variables("Blocked")]
    written: list[tuple[Variable, Traced]] = []
    for weight in op.output_variables("Weight"):
        joint = (
            joint_loss(lowering.link, loss)
            if op.attr("trainers") > 1
            else JointLoss(loss, as_value(1))
        )
        loss = joint.loss
        written.append(
            (weight, host(remote.marker, [joint.weight, int(joint.additive)], tensor("float64", 2)))
        )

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
        sums.append(cast(sum_over(view(data, product(data.dims)), [0]), "float64"))
    zeros = concat(sums, 0) * 0
    lowering.commit_only_if = equal(sum_over(zeros, [0]), 0)
    [finite] = op.output_variables("Finite")
    return [(finite, equal(zeros, 0))]


def source_value(lowering: Lowering, variable: Variable) -> Value:
    """What a gradient is taken at. For state, the value that the forward pass saw."""
    value = lowering.initial(variable) if variable.persistable else read_tensor(lowering, variable)
    assert isinstance(value, Value)
    return value


@structure("recv")
def recv(op: Operator, lowering: Lowering) -> Written:
    """Its outputs live on the servers. Of its `tables`, only the rows in use are fetched."""
    for variable in op.output_variables("Out"):
        value = tensor(variable.dtype.name, *variable.shape or ())
        is_table = variable.name in op.attr("tables")
        lowering.provide(
            variable, emit(remote.Remote([lowering.link], [value], variable.name, is_table))
        )
    return []


@structure("send")
def send(op: Operator, lowering: Lowering) -> Written:
    """Pushes the gradient of each of `parameters`, and then the marker that ends the push."""
    for name, variable in zip(op.attr("parameters"), op.input_variables("X"), strict=True):
        grad = lowering.read(variable)
        assert isinstance(grad, Value | Rows)
        remote.push(lowering.link, name, grad)
    marker = [read_tensor(lowering, *op.input_variables(s)) for s in ("Weight", "Loss", "Finite")]
    remote.end_push(lowering.link, op.attr("parameters"), *marker)
    return []


@structure("listen_and_serv")
def listen_and_serv(op: Operator, lowering: Lowering) -> Written:
    """Its block is a server's step, which that server runs once all gradients have arrived."""
    lowering.run(op.attr("sub_block"))
    return []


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
