"""Programs to and from protobuf. Nothing else in the IR knows that protobuf exists."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from headrace.core.errors import Origin, ProgramError
from headrace.core.ir.attributes import AttrType
from headrace.core.ir.operator import Operator, Role
from headrace.core.ir.program import Block, Program
from headrace.core.ir.variable import GradientRule, Parameter, Variable, VarType, as_dtype, as_shape
from headrace.proto import program_pb2 as pb

MOST_NESTED, MOST_AXES = 32, 32
_FLAGS = ("lod_level", "persistable", "is_data", "stop_gradient", "rows_of")
_RULES: tuple[Any, ...] = ("regularizer", "clip")
_LISTS = (AttrType.BOOLS, AttrType.INTS, AttrType.FLOATS, AttrType.STRINGS)


def to_proto(program: Program) -> pb.Program:
    blocks = [
        pb.Block(
            parent=block.parent_idx,
            variables=map(_variable_to_proto, block.vars.values()),
            operators=map(_operator_to_proto, block.ops),
        )
        for block in program.blocks
    ]
    return pb.Program(blocks=blocks, random_seed=program.random_seed)


def from_proto(message: pb.Program) -> Program:
    program = Program()
    program.random_seed = message.random_seed
    depths = [0]
    for idx, block in enumerate(message.blocks[1:], 1):
        if not 0 <= block.parent < idx:
            raise ValueError(f"block {idx} has block {block.parent} as its parent")
        depths.append(depths[block.parent] + 1)
        if depths[-1] > MOST_NESTED:
            raise ValueError(f"its blocks are nested more than {MOST_NESTED} deep")
        program.create_block(program.block(block.parent))
    for target, source in zip(program.blocks, message.blocks, strict=True):
        target.vars = {v.name: _variable_from_proto(target, v) for v in source.variables}
        target.ops = [_operator_from_proto(target, op) for op in source.operators]
    return program


def parse(data: bytes) -> Program:
    try:
        return from_proto(pb.Program.FromString(data))
    except (DecodeError, ValueError, LookupError) as error:
        raise ProgramError(f"this is not a Headrace program: {error}") from None


def digest(*programs: Program) -> str:
    """Equal for programs that differ only in the files and lines that made them."""
    return hashlib.sha256(b"".join(map(anonymous, programs))).hexdigest()


def anonymous(program: Program) -> bytes:
    """Serialised without the files and lines that made it."""
    message = to_proto(program)
    for block in message.blocks:
        for item in (*block.variables, *block.operators):
            item.ClearField("origin")
    return message.SerializeToString(deterministic=True)


def _variable_to_proto(variable: Variable) -> pb.Variable:
    message = pb.Variable(
        name=variable.name,
        type=pb.Variable.Type.Value(variable.type.name),
        dtype=variable.dtype.name,
        shape=None if variable.shape is None else pb.Ints(values=variable.shape),
        origin=pb.Origin(**asdict(variable.origin)),
        **{flag: getattr(variable, flag) for flag in _FLAGS},
    )
    if isinstance(variable, Parameter):
        message.parameter.trainable = variable.trainable
        message.parameter.learning_rate = variable.learning_rate
        for field in _RULES:
            if rule := getattr(variable, field):
                getattr(message.parameter, field).CopyFrom(pb.Variable.GradientRule(**asdict(rule)))
    return message


def _variable_from_proto(block: Block, message: pb.Variable) -> Variable:
    if max(len(message.shape.values), message.lod_level) > MOST_AXES:
        raise ValueError(f"{message.name!r} has more than {MOST_AXES} axes or LoD levels")
    fields: dict[str, Any] = {flag: getattr(message, flag) for flag in _FLAGS}
    fields |= {
        "shape": as_shape(message.shape.values) if message.HasField("shape") else None,
        "dtype": as_dtype(message.dtype),
        "type": VarType(message.type),
        "origin": _origin(message.origin),
    }
    if not message.HasField("parameter"):
        return Variable(block, message.name, **fields)
    for field in filter(message.parameter.HasField, _RULES):
        rule = getattr(message.parameter, field)
        fields[field] = GradientRule(rule.op_type, tuple(rule.settings), rule.group)
    trainable, rate = message.parameter.trainable, message.parameter.learning_rate
    return Parameter(block, message.name, trainable=trainable, learning_rate=rate, **fields)


def _operator_to_proto(op: Operator) -> pb.Operator:
    return pb.Operator(
        type=op.type,
        inputs=[pb.Slot(name=slot, variables=names) for slot, names in op.inputs.items()],
        outputs=[pb.Slot(name=slot, variables=names) for slot, names in op.outputs.items()],
        attributes=[_attribute_to_proto(op, name) for name in op.attr_names],
        role=pb.Operator.Role.Value(op.role.name),
        origin=pb.Origin(**asdict(op.origin)),
    )


def _operator_from_proto(block: Block, message: pb.Operator) -> Operator:
    inputs, outputs = (
        {slot.name: [block.var(name).name for name in slot.variables] for slot in slots}
        for slots in (message.inputs, message.outputs)
    )
    op = Operator(block, message.type, inputs, outputs, Role(message.role), _origin(message.origin))
    for attribute in message.attributes:
        op.set_attr(attribute.name, _attribute_from_proto(block, attribute))
    return op


def _attribute_to_proto(op: Operator, name: str) -> pb.Attribute:
    kind, value = op.attr_type(name), op.attr(name)
    if kind is AttrType.BLOCK:
        value = value.idx
    elif kind is AttrType.TENSOR:
        value = pb.Tensor(dtype=value.dtype.name, shape=value.shape, data=value.tobytes())
    elif kind in _LISTS:
        value = {"values": value}
    return pb.Attribute(name=name, **{f"{kind.value}_value": value})


def _attribute_from_proto(block: Block, message: pb.Attribute) -> Any:
    field = message.WhichOneof("value") or ""
    kind = AttrType(field.removesuffix("_value"))
    value = getattr(message, field)
    if kind is AttrType.BLOCK:
        if value < 0 or block.program.block(value).parent is not block:
            raise ValueError(
                f"an op of block {block.idx} runs block {value}, which is not its child"
            )
        return block.program.block(value)
    if kind is AttrType.TENSOR:
        return np.frombuffer(value.data, as_dtype(value.dtype)).reshape(value.shape)
    return list(value.values) if kind in _LISTS else value


def _origin(message: pb.Origin) -> Origin:
    return Origin(message.function, message.file, message.line)
