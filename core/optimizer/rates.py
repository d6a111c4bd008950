"""The learning rate of a running job: how it is read, and how it is overridden.

Every training program has the two variables below, each a persistable float64[1]. A program with
several optimizers has the rate of its first; the others keep their ratio to that.
"""

from headrace.core.errors import ProgramError
from headrace.core.initializer import Constant
from headrace.core.ir.building import append_to
from headrace.core.ir.program import Block
from headrace.core.ir.variable import Variable
from headrace.core.scope import Scope

RATE_OVERRIDE = "optimizer/rate_override"  # No op writes it. Negative or NaN means none.
LAST_RATE = "optimizer/last_rate"  # What the last step used, or negative if that is not known.


def append_rate(block: Block, scripted: float | Variable) -> Variable:
    """The rate that an optimizer is to use, given the one that its script asks for."""
    if isinstance(scripted, Variable):
        rate, first_value = _in_this_copy(block, scripted), -1.0
    else:
        rate, first_value = _scalar(block, block.unused_name("learning_rate"), scripted), scripted
    inputs = {"Rate": rate, "Override": _scalar(block, RATE_OVERRIDE, -1.0)}
    if first := next((op for op in block.ops if op.type == "learning_rate"), None):
        return append_to(block, "learning_rate", {**inputs, "First": first.input("Rate")})
    last = _scalar(block, LAST_RATE, first_value)
    block.append_op("learning_rate", inputs, {"Out": last})
    return last


def rate_in_force(scope: Scope) -> float | None:
    """The override, or else the last step's rate. A schedule has none before its first step."""
    rates = (float(scope.tensors[name].read()[0]) for name in (RATE_OVERRIDE, LAST_RATE))
    return next((rate for rate in rates if rate >= 0), None)


def _in_this_copy(block: Block, rate: Variable) -> Variable:
    """A `Trainer` trains a copy of the program. Another program may just have the same names."""
    found = block.find_var(rate.name)
    if found is None or found.origin != rate.origin:
        raise ProgramError(
            f"the learning rate from {rate.origin.file}:{rate.origin.line} belongs to another "
            "program than the loss; make both inside one program_guard"
        )
    return found


def _scalar(block: Block, name: str, value: float) -> Variable:
    return block.create_state(name, [1], "float64", Constant(value))
