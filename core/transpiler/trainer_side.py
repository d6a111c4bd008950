"""The trainer's programs: pull, forward, backward, push."""

from collections.abc import Sequence
from itertools import product

from headrace.core.errors import ProgramError
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.transpiler.plan import Plan, written_state

FINITE = "@FINITE@"


def trainer_program(program: Program, plan: Plan, trainers: int) -> Program:
    """`program` without its optimizer ops. Its startup initialises only what stays local."""
    moved = [op for op in program.global_block().ops if op.role is Role.OPTIMIZE]
    twin = reading_from_servers(program, plan)
    block, backward = twin.global_block(), backward_op(twin)
    finite = check_gradients(twin)
    block.ops = [op for op in block.ops if op.role is not Role.OPTIMIZE]
    _check_no_feedback(block.ops, moved, plan)

    grads = sent_gradients(program)
    state = _keep_for_one_run(twin, [variable.name for variable in written_state(program)])
    weight = block.create_var("@PUSH_WEIGHT@", [2], "float64")
    [own_loss] = backward.input_variables("Loss")
    loss = block.create_var("@PUSH_LOSS@", own_loss.shape, own_loss.dtype)
    backward.inputs["State"] = state
    backward.outputs |= {"Weight": [weight.name], "MergedLoss": [loss.name], "State": state}
    backward.set_attr("trainers", trainers)
    marker = {"Weight": weight, "Loss": loss, "Finite": finite}
    with twin.building_in(block, Role.BACKWARD):
        block.append_op(
            "send",
            {"X": list(grads.values()), "State": state, **marker},
            {},
            {"parameters": list(grads)},
        )

    used = {name for op in block.ops for name in (*op.input_arg_names, *op.output_arg_names)}
    block.vars = {name: v for name, v in block.vars.items() if name in used or v.is_data}
    local = [
        name for name, v in block.vars.items() if v.persistable and name not in plan.placements
    ]
    twin.startup = pruned(program.startup, local)
    return twin


def reading_from_servers(program: Program, plan: Plan) -> Program:
    """A copy that gets the plan's parameters from the servers and not from its scope."""
    twin = program.clone()
    block = twin.global_block()
    remote = [placement for placement in plan.placements.values() if placement.name in block.vars]
    for placement in remote:
        if (
            variable := block.vars[placement.name]
        ).shape != placement.shape or variable.dtype != placement.dtype:
            raise ProgramError(
                f"the servers hold {placement.dtype}{list(placement.shape)} for {variable!r}"
            )
    tables = [placement.name for placement in remote if placement.is_table]
    block.prepend_op(
        "recv", {}, {"Out": [placement.name for placement in remote]}, {"tables": tables}
    )
    kept = [name for op in block.ops if op.type == "keep_state" for name in op.input("X")]
    _keep_for_one_run(twin, [name for name in kept if name in plan.placements])
    return twin


def leaving_state_alone(program: Program) -> Program:
    """A copy whose runs store nothing, for evaluation."""
    twin = program.clone()
    if state := written_state(twin):
        twin.global_block().append_op("keep_state", {"X": state}, {})
    return twin


def check_gradients(program: Program) -> Variable:
    """Make a step change nothing unless each of `sent_gradients` is finite. Returns which are."""
    block, grads = program.global_block(), list(sent_gradients(program).values())
    finite = block.create_var(FINITE, [len(grads)], "bool")
    with program.building_in(block, Role.BACKWARD):
        block.append_op("check_gradients", {"X": grads}, {"Finite": finite})
    return finite


def join_backward_ops(program: Program) -> None:
    """Make one backward op of those from several calls of `minimize`: a step is one push."""
    block = program.global_block()
    found = [op for op in block.ops if op.type == "backward"]
    for first, op in product(found[:1], found[1:]):
        if any(op.input(slot) != first.input(slot) for slot in ("Loss", "Blocked")):
            raise op.site.error(
                "to be distributed, all calls of minimize need the same loss and no_grad_set; "
                "add the losses up"
            )
        for x, grad in zip(op.input_variables("X"), op.output("Grad"), strict=True):
            if isinstance(x, Parameter) and x.name in first.input("X"):
                raise op.site.error(
                    f"two optimizers update {x.name!r}; give each its own parameter_list"
                )
            first.inputs["X"].append(x.name)
            first.outputs["Grad"].append(grad)
        block.ops.remove(op)


def backward_op(program: Program) -> Operator:
    ops = program.global_block().ops
    found = [op for op in ops if op.type == "backward"]
    if len(found) != 1 or not any(op.role is Role.OPTIMIZE for op in ops):
        raise ProgramError("to be distributed, a program needs a call of an optimizer's minimize")
    return found[0]


def sent_gradients(program: Program) -> dict[str, str]:
    """For each parameter that has a gradient, that variable's name."""
    op = backward_op(program)
    pairs = zip(op.input_variables("X"), op.output("Grad"), strict=True)
    return {x.name: grad for x, grad in pairs if isinstance(x, Parameter)}


def _keep_for_one_run(program: Program, names: list[str]) -> list[str]:
    """These are pulled when a run begins, and what it writes to them is not stored."""
    for variable in map(program.global_block().var, names):
        variable.persistable = variable.stop_gradient = False
    return names


def _check_no_feedback(kept: Sequence[Operator], moved: Sequence[Operator], plan: Plan) -> None:
    on_servers = {name for op in moved for name in op.output_arg_names} - plan.placements.keys()
    for op in kept:
        if names := on_servers.intersection(op.input_arg_names):
            raise op.site.error(f"it reads {min(names)!r}, which only the servers' optimizer keeps")
