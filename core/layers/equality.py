"""`x == y` on variables, which a model means as an op, and a list as "is it the same one?"."""

from typing import Any

from headrace.core.ir.defaults import default_main_program, program_guard
from headrace.core.ir.variable import Variable
from headrace.core.layers.arithmetic import binary


class Equality(Variable):
    """The result of `==` or `!=`. Its first use makes it a plain variable, with its ops in the
    place where it was written. Asking only for its truth, as `in` does, leaves the program alone.
    """

    def __init__(self, op_type: str, x: Variable, y: object) -> None:
        block = default_main_program().current_block()
        _state(self)["pending"] = op_type, x, y, block, block.ops[-1:]

    def __bool__(self) -> bool:
        op_type, x, y, *_ = _state(self)["pending"]
        return (x is y) == (op_type == "equal") if isinstance(y, Variable) else bool(x)

    def __getattribute__(self, name: str) -> Any:
        op_type, x, y, block, previous = _state(self)["pending"]
        place, end = block.ops.index(*previous) + 1 if previous else 0, len(block.ops)
        with program_guard(block.program), block.program.building_in(block):
            result = binary(op_type, x, y)
        block.ops[place:] = block.ops[end:] + block.ops[place:end]
        object.__setattr__(self, "__dict__", vars(result))
        object.__setattr__(self, "__class__", Variable)
        block.vars[result.name] = self
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.block.vars[self.name], name, value)


def _state(equality: Equality) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(equality, "__dict__")
    return state
