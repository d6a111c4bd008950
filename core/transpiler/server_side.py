"""A server's programs: the optimizer ops, on the rows that it holds."""

from dataclasses import replace

from headrace.core.errors import Site
from headrace.core.graph.nodes import building
from headrace.core.graph.values import Value, tensor
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.slicing import needed_ops
from headrace.core.ir.variable import Variable
from headrace.core.ops.inference import Placeholders
from headrace.core.ops.registry import Definition, definition
from headrace.core.primitives.basic import View
from headrace.core.primitives.elementwise import Map
from headrace.core.transpiler.plan import Plan, written_state
from headrace.core.transpiler.trainer_side import backward_op, sent_gradients


def server_program(program: Program, plan: Plan, server: int, trainers: int) -> Program:
    """One `listen_and_serv` op, whose block merges what the trainers push and applies it."""
    builder = _ServerBuilder(program, plan.held_by(server))
    block, root, step = program.global_block(), builder.main.global_block(), builder.step
    for name in builder.held:
        builder.declare(block.var(name))
    weights = root.create_var("@WEIGHTS@", [trainers], "float64", is_data=True)
    received: dict[str, list[Variable]] = {}

    def receive(name: str, pushed: Variable) -> dict[str, Variable | list[Variable]]:
        held = root.var(name)
        received[name] = [
            root.create_var(
                f"{pushed.name}.trainer_{k}", held.shape, held.dtype, type=pushed.type, is_data=True
            )
            for k in range(trainers)
        ]
        return {"X": received[name], "Weights": weights}

    for name, grad in sent_gradients(program).items():
        if name in builder.held:
            merged = step.create_var(grad)
            step.append_op("merge_gradients", receive(name, block.var(grad)), {"Out": merged})
    owned, owners = _owned_ops(program)
    for op, owner in owned:
        if op.type == "squared_norms":
            builder.take_norms(op, owners, alone=plan.servers == 1)
        elif owner is None or owner in builder.held:
            builder.copy(op)
    # State that the optimizer reads, such as a schedule's counter, each server works out itself.
    computed = {name for op, _ in owned for name in op.output_arg_names}
    for state in written_state(program):
        if state.name in builder.held:
            shares = receive(state.name, state)
            if state.name not in computed:
                step.append_op("merge_states", shares, {"Out": state.name})

    attrs = {"sub_block": step, "server": server, "trainers": trainers, "plan": plan.to_json()}
    inputs = {
        "X": [share for shares in received.values() for share in shares],
        "Weights": [weights],
    }
    root.append_op("listen_and_serv", inputs, {}, attrs | {"parameters": list(received)})
    return builder.main


def _owned_ops(program: Program) -> tuple[list[tuple[Operator, str | None]], dict[str, str]]:
    """The ops that follow the gradients, each with the parameter whose rows it works on.

    One with no owner, such as a learning rate's, runs on every server. Also returns the
    parameter that each variable goes with.
    """
    block, backward = program.global_block(), backward_op(program)
    updated = {name for op in block.ops if op.role is Role.OPTIMIZE for name in op.output_arg_names}
    owners = {grad: name for name, grad in sent_gradients(program).items()}
    owners |= {parameter.name: parameter.name for parameter in block.all_parameters()}
    owners |= {name: variable.rows_of for name, variable in block.vars.items() if variable.rows_of}
    owned: list[tuple[Operator, str | None]] = []
    for op in needed_ops([op for op in block.ops if op is not backward], updated):
        found = {owners[name] for name in op.input_arg_names if name in owners}
        if op.type == "squared_norms" and owners.keys() >= set(op.input("X")):
            found.clear()  # Servers add up their parts of these.
        owner = min(found, default=None)
        if any(block.var(name).is_data for name in op.input_arg_names):
            raise op.site.error("the optimizer depends on it, but servers never see the data")
        if len(found) > 1 or (owner and not _keeps_rows(op, block.var(owner))):
            raise op.site.error(
                "the optimizer depends on it, but it mixes rows that different servers hold"
            )
        owners |= dict.fromkeys(op.output_arg_names, owner) if owner else {}
        owned.append((op, owner))
    return owned, owners


def _keeps_rows(op: Operator, parameter: Variable) -> bool:
    """The optimizers' own ops do. One that a script applies to a gradient must be elementwise."""
    if op.type == "limit_norm":  # Its norms may have any shape.
        return True
    inputs, outputs = (
        {variable.shape for variable in map(op.block.var, names) if not variable.rows_of}
        for names in (op.input_arg_names, op.output_arg_names)
    )
    if not (outputs <= {parameter.shape} and inputs <= {parameter.shape, (1,)}):
        return False
    if op.role is Role.OPTIMIZE:
        return True
    rule = definition(op.type)
    if not isinstance(rule, Definition):  # A loop may do anything.
        return False
    with building() as nodes:
        rule.trace(op, _DenseInputs())
    return all(isinstance(node, Map | View) for node in nodes)


class _DenseInputs(Placeholders):
    def read(self, variable: Variable) -> Value:
        return tensor(variable.dtype.name, *variable.shape or ())


class _ServerBuilder:
    def __init__(self, source: Program, held: dict[str, range]) -> None:
        self.source, self.held = source, held
        self.main = Program()
        self.main.role = Role.OPTIMIZE
        self.main.random_seed = source.random_seed
        self.main.startup.random_seed = source.startup.random_seed
        self.step = self.main.create_block()
        self._init_ops = {
            name: op for op in source.startup.global_block().ops for name in op.output_arg_names
        }

    def copy(self, op: Operator) -> None:
        for name in (*op.input_arg_names, *op.output_arg_names):
            self.declare(op.block.var(name))
        _append_copy(self.step, op)

    def take_norms(self, op: Operator, owners: dict[str, str], alone: bool) -> None:
        """Every server brings a part of every norm, which is 0 if it holds none of those rows."""
        [name], count = op.output("Out"), op.attr("count")
        pairs = zip(op.input("X"), op.attr("groups"), strict=True)
        groups = {grad: group for grad, group in pairs if owners[grad] in self.held}
        norms = self.step.create_var(name, [count], "float64")
        if groups:
            attrs = {"groups": list(groups.values()), "count": count}
            self.step.append_op(op.type, {"X": list(groups)}, {"Out": norms}, attrs)
        else:
            attrs = {"shape": [count], "dtype": "float64", "value": 0.0}
            self.step.append_op("fill_constant", {}, {"Out": norms}, attrs)
        if not alone:
            self.step.append_op("sum_over_shards", {"X": norms}, {"Out": norms})

    def declare(self, variable: Variable) -> None:
        """State is declared with this server's rows, and gets its init op for just those."""
        if self.step.has_var(variable.name):
            return
        if not variable.persistable:
            self.step.create_var(variable.name)
            return
        rows = None if variable.is_hashed else self.held.get(variable.rows_of or variable.name)
        height, *row_shape = variable.shape or (0,)
        shape = (height if rows is None else len(rows), *row_shape)
        startup = self.main.startup.global_block()
        for block in (self.main.global_block(), startup):
            block.vars[variable.name] = replace(variable, block=block, shape=shape)
        if variable.name not in self._init_ops:
            raise Site("state", (variable.name,), variable.origin).error(
                "the startup program does not initialise it"
            )
        part = {} if rows is None else {"rows": [rows.start, rows.stop, rows.step]}
        _append_copy(startup, self._init_ops[variable.name], **part)


def _append_copy(block: Block, op: Operator, **attrs: list[int] | Block) -> None:
    """A block that the op runs, as a schedule's `Switch` does, is copied with it."""
    if op.has_attr("sub_block"):
        source, body = op.attr("sub_block"), block.program.create_block(block)
        body.vars = {name: replace(variable, block=body) for name, variable in source.vars.items()}
        for inner in source.ops:
            _append_copy(body, inner)
        attrs["sub_block"] = body
    block.append_op(op.type, op.inputs, op.outputs, op.all_attrs() | attrs).origin = op.origin
