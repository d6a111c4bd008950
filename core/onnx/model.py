"""From an exported model to an ONNX file."""

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, ValueInfoProto, helper

from headrace.core.compiler.lowering import lower
from headrace.core.compiler.prune import prune
from headrace.core.errors import ProgramError
from headrace.core.graph.values import Value
from headrace.core.ir.variable import Variable
from headrace.core.onnx.builder import PREFIX, Builder, Tensor, code_of, current, needed
from headrace.core.onnx.indices import as_offsets
from headrace.core.onnx.primitives import Translation, refusal
from headrace.core.saving.folder import ModelFolder
from headrace.core.saving.inference import Inference
from headrace.core.saving.saved import replacing

OPSET, IR_VERSION = 18, 8
MOST_INLINE_BYTES = 1 << 30  # A protobuf message ends at twice this.
_PAGE = 1 << 16  # External tensors start at multiples of it, so that they can be mapped.


def write_onnx(folder: ModelFolder, path: Path) -> None:
    token = current.set(Builder())
    try:
        graph, weights = _graph(folder.model())
    finally:
        current.reset(token)
    if sum(folder.types[name].bytes for name in weights) <= MOST_INLINE_BYTES:
        graph.initializer.extend(onnx.numpy_helper.from_array(folder.read(x), x) for x in weights)
    else:
        graph.initializer.extend(_write_beside(path, folder, weights))
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="headrace"
    )
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _graph(model: Inference) -> tuple[onnx.GraphProto, list[str]]:
    """The graph, and the weights that it needs."""
    block, builder, translation = model.program.global_block(), current.get(), Translation()
    for operator in (op for each in model.program.blocks for op in each.ops):
        if operator.type == "recurrent":
            raise refusal(operator.site, "it is a loop over sequences")
        if operator.type == "hash_lookup":
            raise refusal(operator.site, "it looks ids up in a hash table")
    if taken := [name for name in block.vars if name[:1] == PREFIX and name[1:].isdecimal()]:
        raise ProgramError(f"rename {taken[0]!r}: the ONNX graph has such names of its own")
    lowered = lower(model.program, list(map(block.var, dict.fromkeys(model.outputs))))
    results = lowered.graph.results

    inputs = []
    for variable in filter(lowered.feeds.__contains__, map(block.var, model.inputs)):
        inputs += _declared(variable, variable.name)
        _feed(translation, variable, lowered.feeds[variable])
    for variable, value in lowered.states.items():
        translation.known[value] = Tensor(variable.name, value.dtype)
    translation.add(prune(lowered.graph).nodes, results)

    outputs, defined = [], {*model.inputs, *(x.name for x in lowered.states)}
    for variable, count in lowered.fetches:
        leaves, results = results[:count], results[count:]
        declared = _declared(variable, variable.name + ".out" * (variable.name in defined))
        outputs += declared
        levels = leaves[count - variable.lod_level :]
        for info, leaf in zip(declared, [leaves[0], *levels], strict=True):
            copy = helper.make_node("Identity", [translation[leaf].name], [info.name])
            builder.nodes.append(copy)

    nodes, read = needed(builder.nodes, (info.name for info in outputs))
    constants = [x for x in builder.constants if x.name in read]
    weights = [x.name for x in model.weights if x.name in read]
    return helper.make_graph(nodes, "headrace", inputs, outputs, constants), weights


def _feed(translation: Translation, variable: Variable, leaves: list[Value]) -> None:
    """Its leaves are the rows, each size, each level's length and each level's offsets."""
    x = Tensor(variable.name, variable.dtype.name)
    sizes = list(map(x.size, range(len(variable.shape or ()))))
    counts, levels = sizes[:1], list[Tensor]()
    for level in reversed(range(variable.lod_level)):
        count, offsets = as_offsets(Tensor(_level(variable.name, level), "int64"), counts[0])
        counts, levels = [count, *counts], [offsets, *levels]
    translation.known.update(zip(leaves, [x, *sizes, *counts[:-1], *levels], strict=True))


def _level(name: str, level: int) -> str:
    return f"{name}.lod{level}"


def _declared(variable: Variable, name: str) -> list[ValueInfoProto]:
    shape = [None if size < 0 else size for size in variable.shape or ()]
    levels = [_level(name, level) for level in range(variable.lod_level)]
    return [
        helper.make_tensor_value_info(name, code_of(variable.dtype.name), shape),
        *(helper.make_tensor_value_info(level, TensorProto.INT64, [None]) for level in levels),
    ]


def _write_beside(path: Path, folder: ModelFolder, names: Sequence[str]) -> list[TensorProto]:
    """The file's name follows the weights, so an earlier model never meets later ones."""
    location, tensors = f"{path.name}.{folder.checksum[:16]}.data", []
    with replacing(path.with_name(location)) as file:
        for name in names:
            file.write(bytes(-file.tell() % _PAGE))
            kind = folder.types[name]
            tensor = TensorProto(name=name, data_type=code_of(kind.dtype), dims=kind.shape)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": location, "offset": file.tell(), "length": kind.bytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            file.writelines(stretch.values.data for stretch in folder.stretches([name]))
    return tensors
