"""The part of a program that computes some outputs once training is over."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from headrace.core.errors import ProgramError
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Variable, VarType

Outputs = Variable | str | Iterable[Variable | str] | Mapping[str, Variable]


@dataclass(frozen=True)
class Inference:
    program: Program
    inputs: list[str]
    outputs: list[str]

    @property
    def weights(self) -> list[Variable]:
        """The parameters, and any other state that the program reads."""
        return [x for x in self.program.global_block().vars.values() if x.persistable]


def names_in(program: Program, variables: Outputs) -> list[str]:
    """A variable of another program would be taken for whatever has its name in this one."""
    if isinstance(variables, Mapping):
        variables = variables.values()
    listed = [variables] if isinstance(variables, Variable | str) else list(variables)
    block = program.global_block()
    for x in listed:
        if not isinstance(x, Variable | str):
            raise TypeError(f"give Variables or their names, not {type(x).__name__}")
        found = block.find_var(x if isinstance(x, str) else x.name)
        if found is None or (isinstance(x, Variable) and x.origin != found.origin):
            raise ProgramError(
                f"{x!r} is no variable of this model, outside its loops; a model that has been "
                "built again needs a new Trainer"
            )
        if found.type is not VarType.LOD_TENSOR:
            raise ProgramError(f"{found!r} is not a tensor")
    return [x if isinstance(x, str) else x.name for x in listed]


def needed_inputs(program: Program, outputs: Sequence[str]) -> list[str]:
    """The data layers that a pruned program reads."""
    block = program.global_block()
    read = {*outputs, *(name for op in block.ops for name in op.input_arg_names)}
    return [name for name, x in block.vars.items() if x.is_data and name in read]


def for_inference(
    program: Program, outputs: Outputs, inputs: Sequence[str] | None = None
) -> Inference:
    """Without `inputs`, they are the data layers that are needed. One may be an inner variable."""
    if not (names := names_in(program, outputs)):
        raise ProgramError("a model needs at least one output")
    twin = program.clone(for_test=True)
    block, fed = twin.global_block(), names_in(program, inputs or ())
    for op in block.ops:
        for variable in op.output_variables("Out") if op.type == "recv" else ():
            variable.persistable = True  # A trainer's program only borrows them.
    block.ops = [op for op in block.ops if op.type != "recv"]
    for name in fed:
        block.ops = [op for op in block.ops if name not in op.output_arg_names]
        block.vars[name].is_data, block.vars[name].persistable = True, False

    twin = pruned(twin, names)
    needed = needed_inputs(twin, names)
    if inputs is not None and (missing := [name for name in needed if name not in fed]):
        raise ProgramError(f"the outputs need {missing}, but only {fed} are listed as fed")
    if isinstance(outputs, Mapping):
        names = [_also_named(twin, *pair) for pair in zip(names, outputs, strict=True)]
    return Inference(twin, needed if inputs is None else fed, names)


def _also_named(program: Program, name: str, new: str) -> str:
    block = program.global_block()
    if not (isinstance(new, str) and new):
        raise ProgramError(f"the name of an output must be text, not {new!r}")
    if new != name:
        if block.has_var(new):
            raise ProgramError(f"an output cannot be named {new!r}, which the model already uses")
        block.append_op("assign", {"X": name}, {"Out": block.create_var(new)})
    return new
