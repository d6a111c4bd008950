"""`While`, with the tensor arrays and rank tables that a hand-built RNN needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from numpy.typing import DTypeLike

from headrace.core.errors import Origin, Site
from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call, current_block, dtype_name, variable
from headrace.core.ops.inference import infer_repeated

__all__ = [
    "While",
    "array_length",
    "array_read",
    "array_to_lod_tensor",
    "array_write",
    "create_array",
    "increment",
    "lod_rank_table",
    "lod_tensor_to_array",
    "max_sequence_len",
    "reorder_lod_tensor_by_rank",
    "shrink_memory",
]


class While:
    """Runs its block for as long as `cond` holds. The block must overwrite `cond`."""

    def __init__(self, cond: Variable, is_test: bool = False, name: str | None = None) -> None:
        if variable(cond, "While").dtype != bool or set(cond.shape or ()) != {1}:
            raise TypeError(f"the condition of a While must be bool[1], not {cond.describe()}")
        self._condition = cond

    @contextmanager
    def block(self) -> Iterator[None]:
        """Layers that are called inside it make up the body."""
        parent, origin = current_block(), Origin.of_caller()
        with parent.program.building_in(parent.program.create_block()) as body:
            yield
        infer_repeated(body)
        reads, writes = body.outer_names()
        if self._condition.name not in writes:
            raise Site("while", (self._condition.name,), origin).error(
                "its block never writes the condition, so it would not end; "
                "finish it with, say, less_than(i, n, cond=condition)"
            )
        # What the block writes is an input too: with no iteration, that is what comes out.
        inputs = {"X": list(dict.fromkeys(reads + writes)), "Condition": [self._condition.name]}
        parent.append_op("while", inputs, {"Out": writes}, {"sub_block": body}).origin = origin


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """x + value, written over `x` if `in_place`."""
    return call("increment", x, step=value, out=x if in_place else None)


def create_array(dtype: DTypeLike) -> Variable:
    """An empty tensor array, which holds a tensor for each step of a loop."""
    return call("create_array", dtype=dtype_name(dtype), name="array")


def array_write(x: Variable, i: Variable, array: Variable | None = None) -> Variable:
    """Put `x` at index `i`, an int64[1], of `array` or of a new one, and return that array."""
    array = create_array(variable(x, "array_write").dtype) if array is None else array
    return call("write_to_array", x, i, array, out=array)


def array_read(array: Variable, i: Variable) -> Variable:
    """The entry at index `i`. One that was never written is an error."""
    return call("read_from_array", array, i)


def array_length(array: Variable) -> Variable:
    """The highest index that has been written plus 1, as int64[1]."""
    return call("lod_array_length", array)


def lod_rank_table(x: Variable, level: int = 0) -> Variable:
    """The sequences of a LoD level by falling length. Equal lengths keep their order."""
    return call("lod_rank_table", x, level=level)


def max_sequence_len(rank_table: Variable) -> Variable:
    """The length of the table's longest sequence, as int64[1]."""
    return call("max_sequence_len", rank_table)


def lod_tensor_to_array(x: Variable, table: Variable) -> Variable:
    """Entry t holds item t of each sequence that has one, in the table's order."""
    return call("lod_tensor_to_array", x, table)


def array_to_lod_tensor(x: Variable, table: Variable) -> Variable:
    """The inverse of `lod_tensor_to_array`."""
    return call("array_to_lod_tensor", x, table)


def reorder_lod_tensor_by_rank(x: Variable, rank_table: Variable) -> Variable:
    """The rows of `x`, or its sequences if it has any, in the table's order."""
    return call("reorder_lod_tensor_by_rank", x, rank_table)


def shrink_memory(x: Variable, i: Variable, table: Variable) -> Variable:
    """The first rows of `x`: one for each sequence that is longer than `i`."""
    return call("shrink_rnn_memory", x, i, table)
