"""Adding gradients to a program."""

import warnings
from collections.abc import Iterable, Sequence

from headrace.core.compiler.lowering import Lowering
from headrace.core.errors import Origin, RuleError, Site
from headrace.core.graph.nodes import building, on_behalf_of
from headrace.core.graph.values import Rows
from headrace.core.ir.building import append_to
from headrace.core.ir.operator import Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import Parameter, Variable, VarType
from headrace.core.ops.registry import read_tensor
from headrace.core.ops.training import source_value
from headrace.core.primitives import gradient
from headrace.core.primitives.basic import floats

Named = Variable | str | Iterable[Variable | str]


def append_backward(
    loss: Variable, parameter_list: Named | None = None, no_grad_set: Named | None = None
) -> list[tuple[Parameter, Variable]]:
    """Return (parameter, gradient) for each trainable parameter that the loss depends on.

    They are in the order of creation. A table that is read only by sparse lookups gets a sparse
    gradient. Data layers with `stop_gradient=False` get a gradient too, named `name@GRAD`.
    """
    block = _block_of(loss)
    with on_behalf_of(Site("backward", (loss.name,), Origin.of_caller())):
        if set(loss.shape or ()) != {1}:
            raise RuleError(f"the loss must be one number, not {loss.describe()}; see layers.mean")
    chosen = set(
        block.all_parameters() if parameter_list is None else _variables(block, parameter_list)
    )
    sources = [
        variable
        for variable in block.vars.values()
        if variable.is_data
        or (isinstance(variable, Parameter) and variable.trainable and variable in chosen)
    ]
    grads = gradients(loss, sources, no_grad_set=no_grad_set)
    return [
        (x, grad)
        for x, grad in zip(sources, grads, strict=True)
        if grad is not None and isinstance(x, Parameter)
    ]


def gradients(
    targets: Variable | Sequence[Variable],
    inputs: Variable | Sequence[Variable],
    target_gradients: Variable | Sequence[Variable | None] | None = None,
    no_grad_set: Named | None = None,
) -> list[Variable | None]:
    """For each input the gradient of the targets' sum, or None where none arrives.

    `target_gradients` weigh the elements of each target in that sum.
    """
    target = _total(targets, target_gradients)
    block = _block_of(target)
    inputs = _variables(block, inputs)
    stopped = dict.fromkeys(_variables(block, () if no_grad_set is None else no_grad_set))
    sources = [
        x
        for x in dict.fromkeys(inputs)
        if not x.stop_gradient and x not in stopped and x.dtype.kind == "f"
    ]
    blocked = [x for x in stopped if not (x.persistable or x.is_data)]

    with on_behalf_of(Site("backward", (target.name,), Origin.of_caller())):
        reached = _gradient_types(target, sources, blocked)
    _warn_of_dense_tables(block.program, reached)
    grads = {}
    for x, kind in reached.items():
        name = f"{x.name}@GRAD"
        name = block.unused_name(name) if block.has_var(name) else name
        grads[x] = block.create_var(name, x.shape, x.dtype, type=kind, lod_level=x.lod_level)
    with block.program.building_in(block, Role.BACKWARD):
        slots = {"Loss": [target], "X": list(grads), "Blocked": blocked}
        block.append_op("backward", slots, {"Grad": list(grads.values())})
    return [grads.get(x) for x in inputs]


def _total(
    targets: Variable | Sequence[Variable], weights: Variable | Sequence[Variable | None] | None
) -> Variable:
    targets = targets if isinstance(targets, Sequence) else [targets]
    if weights is None and len(targets) == 1:
        return targets[0]
    weights = [weights] if isinstance(weights, Variable) else weights or [None] * len(targets)
    if not targets or len(weights) != len(targets):
        raise ValueError(f"there are {len(targets)} targets and {len(weights)} target_gradients")
    block, sums = _block_of(targets[0]), []
    for target, weight in zip(targets, weights, strict=True):
        if weight is not None:
            constant = append_to(block, "assign", {"X": weight})
            constant.stop_gradient = True
            target = append_to(block, "elementwise_mul", {"X": target, "Y": constant})
        sums.append(append_to(block, "reduce_sum", {"X": target}))
    return append_to(block, "sum", {"X": sums})


def _gradient_types(
    target: Variable, sources: list[Variable], blocked: list[Variable]
) -> dict[Variable, VarType]:
    """Differentiate once now, to learn which gradients exist and which are sparse."""
    with building():
        lowering = Lowering(target.block.program)
        lowering.watched.update(sources, blocked)
        lowering.run(target.block)
        loss = read_tensor(lowering, target)
        floats(loss)
        values = {x: source_value(lowering, x) for x in sources}
        found = gradient.gradients(
            loss, values.values(), [read_tensor(lowering, x) for x in blocked]
        )
    return {
        x: VarType.SELECTED_ROWS
        if x.persistable and isinstance(found[value], Rows)
        else VarType.LOD_TENSOR
        for x, value in values.items()
        if value in found
    }


def _warn_of_dense_tables(program: Program, kinds: dict[Variable, VarType]) -> None:
    ops, origin = (op for block in program.blocks for op in block.ops), Origin.of_caller()
    tables = {op.input("W")[0] for op in ops if op.all_attrs().get("is_sparse")}
    for x, kind in kinds.items():
        if isinstance(x, Parameter) and x.name in tables and kind is VarType.LOD_TENSOR:
            message = (
                f"{x.name!r} has is_sparse=True, but the loss also uses it in another way, "
                "so its gradient is dense: every step updates all of its rows"
            )
            warnings.warn_explicit(message, UserWarning, origin.file, origin.line)


def _block_of(loss: object) -> Block:
    if not isinstance(loss, Variable):
        raise TypeError(f"the loss must be a Variable, not {type(loss).__name__}")
    return loss.block.program.global_block()


def _variables(block: Block, named: Named) -> list[Variable]:
    return list(map(block.var, names_of(named)))


def names_of(named: Named) -> list[str]:
    listed = [named] if isinstance(named, str | Variable) else named
    return [x if isinstance(x, str) else x.name for x in listed]
