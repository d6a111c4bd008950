"""What a checkpoint says about the training that made it, and whether this is the same."""

import platform
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.metadata import version

from headrace.core.checkpoint.reading import Checkpoint, Held
from headrace.core.errors import CheckpointError
from headrace.core.graph.values import HASHED
from headrace.core.ir.operator import Role
from headrace.core.ir.program import Program
from headrace.core.ir.serde import digest
from headrace.core.ir.variable import Parameter
from headrace.core.scope import DeviceTensor, Scope
from headrace.core.tables.declared import buckets_in
from headrace.core.tables.stored import Column
from headrace.core.transpiler.plan import table_names
from headrace.proto import checkpoint_pb2 as pb

START_AFRESH = (
    "To go on from its weights, give Trainer init_from= and use a new job folder; "
    "to start afresh, use a new job folder"
)


def describe(program: Program, forward_digest: str) -> pb.Model:
    """Its tensors are the parameters and all state that a step changes.

    So a constant, such as a plain learning rate, always comes from the script.
    """
    block, tables = program.global_block(), table_names(program)
    fed_by, meets = _neighbours(program)
    written = {name for op in block.ops for name in op.output_arg_names}
    tensors = [
        pb.Model.Tensor(
            name=name,
            dtype=variable.dtype.name,
            shape=variable.shape,
            is_parameter=isinstance(variable, Parameter),
            rows_of=variable.rows_of,
            is_table=(variable.rows_of or name) in tables,
            fed_by=sorted(fed_by[name]),
            meets=sorted(meets[name]),
            buckets=buckets_in(variable),
        )
        for name, variable in block.vars.items()
        if isinstance(variable, Parameter) or (variable.persistable and name in written)
    ]
    return pb.Model(
        seed=program.random_seed,
        forward_digest=forward_digest,
        digest=digest(program, program.startup),
        tensors=tensors,
    )


def held_in(scope: Scope, model: pb.Model, rows: Mapping[str, range]) -> dict[str, Held]:
    """The model's tensors that the scope has: the given `rows` of a parameter, or else all.

    The rows of a hash table are its buckets.
    """
    held = {}
    for t in model.tensors:
        if isinstance(found := scope.find_var(t.name), DeviceTensor | Column):
            height = found.table.limits.buckets if isinstance(found, Column) else found.dims[0]
            held[t.name] = Held(found, rows.get(t.rows_of or t.name, range(height)), t.is_table)
    return held


def check_resumable(checkpoint: Checkpoint, model: pb.Model) -> None:
    if change := next(_changes(checkpoint.manifest.model, model), None):
        raise CheckpointError(f"cannot resume from {checkpoint.path}: {change}. {START_AFRESH}")


def environment(**job: object) -> dict[str, str]:
    """What, besides the script, decides a job's bits."""
    from llvmlite.binding import get_host_cpu_name  # Slow to import.

    libraries = {name: version(name) for name in ("headrace", "numpy", "numba", "scipy")}
    found = {**job, "processor": f"{platform.machine()} {get_host_cpu_name()}", **libraries}
    return {name: str(value) for name, value in found.items()}


def type_of(tensor: pb.Model.Tensor) -> str:
    return f"{tensor.dtype}{[None if size == HASHED else size for size in tensor.shape]}"


def _changes(old: pb.Model, new: pb.Model) -> Iterator[str]:
    if old.seed != new.seed:
        yield f"the seed was {old.seed} and is now {new.seed}"
    before, now = ({t.name: type_of(t) for t in m.tensors if t.is_parameter} for m in (old, new))
    for name in before | now:
        if before.get(name) != now.get(name):
            was, became = before.get(name, "absent"), now.get(name, "absent")
            yield f"the model has changed: {name!r} was {was} and is now {became}"
    if old.forward_digest != new.forward_digest:
        yield "the model has changed: it has the same parameters, but other ops or initializers"
    if old.digest != new.digest:
        yield "the optimizer or its learning rate has changed"


def _neighbours(program: Program) -> tuple[Mapping[str, set[str]], Mapping[str, set[str]]]:
    """For each parameter, the data layers that reach the first op to read it, and the further ones
    that reach the first op to join its result with any."""
    block, names = program.global_block(), {x.name for x in program.all_parameters()}
    sources = defaultdict(set, {name: {name} for name, v in block.vars.items() if v.is_data})
    carried = defaultdict(set, {name: {name} for name in names})  # Those yet to meet anything.
    fed_by, meets = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for op in (op for op in block.ops if op.role is Role.FORWARD):
        reaching = set[str]().union(*(sources[name] for name in op.input_arg_names))
        for name in op.input_arg_names:
            fed_by.setdefault(name, reaching)
        behind = set[str]().union(*(carried[name] for name in op.input_arg_names)) - meets.keys()
        meets.update({name: more for name in behind if (more := reaching - fed_by[name])})
        sources.update(dict.fromkeys(op.output_arg_names, reaching))
        carried.update(dict.fromkeys(op.output_arg_names, behind))
    return fed_by, meets
