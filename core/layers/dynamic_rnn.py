"""`DynamicRNN`: any cell, run over sequences of any lengths."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from numpy.typing import DTypeLike

from headrace.core.errors import Origin, ProgramError, Site
from headrace.core.ir import unique_name
from headrace.core.ir.program import Block
from headrace.core.ir.variable import Variable
from headrace.core.layers.control_flow import lod_rank_table
from headrace.core.layers.helper import current_block, variable
from headrace.core.layers.tensor import fill_constant_batch_size_like
from headrace.core.primitives.basic import compatible

__all__ = ["DynamicRNN"]


class Recurrence:
    """Collects a block and what goes in and out of it, and appends them as a `recurrent` op."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._parent = current_block()
        self._body: Block | None = None
        self._table: Variable | None = None
        # Each maps a variable of the block to the one outside that it comes from.
        self._steps: dict[Variable, Variable] = {}
        self._statics: dict[Variable, Variable] = {}
        self._memories: dict[Variable, Variable] = {}
        self._updates: dict[Variable, Variable] = {}
        self._outputs: list[Variable] = []
        self._results: list[Variable] = []

    def _update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        self._check_inside("update_memory", ex_mem, new_mem)
        if ex_mem not in self._memories:
            raise self._error(f"{ex_mem.name!r} did not come from its memory()")
        if ex_mem.dtype != new_mem.dtype or not compatible(ex_mem.shape or (), new_mem.shape or ()):
            raise self._error(f"a memory of {ex_mem.describe()} cannot take {new_mem.describe()}")
        self._updates[ex_mem] = new_mem

    def output(self, *outputs: Variable) -> None:
        self._check_inside("output", *outputs)
        self._outputs += outputs

    def __call__(self) -> Variable | list[Variable]:
        """Each output at every step, laid out as the step inputs are."""
        results = self.results()
        return results[0] if len(results) == 1 else results

    def results(self) -> list[Variable]:
        """What calling it gives, but a list even for one output."""
        if not self._results:
            raise self._error("its outputs exist only after its block has ended")
        return list(self._results)

    @contextmanager
    def _block(self) -> Iterator[None]:
        if self._body is not None:
            raise self._error("its block can be entered only once")
        self._parent, origin = current_block(), Origin.of_caller()
        with self._parent.program.building_in(self._parent.program.create_block()) as self._body:
            yield
        self._append(self._body, origin)

    def _step_input(self, x: Variable, level: int) -> Variable:
        inner = self._bring_in(x, max(x.lod_level - level - 1, 0), self._steps)
        if self._table is None:
            with self._outside():
                self._table = lod_rank_table(x, level)
        if x.lod_level <= level or self._table.lod_level != level + 1:
            raise self._error(
                f"it steps through level {self._table.lod_level - 1}, not level {level} of {x!r}"
            )
        return inner

    def _append(self, body: Block, origin: Origin) -> None:
        reads, writes = body.outer_names()
        if self._table is None or not self._outputs:
            raise self._error("its block needs a step_input and an output")
        if writes:
            raise self._error(f"its block writes {writes[0]!r}, which is outside it; use a memory")
        if stale := [memory.name for memory in self._memories if memory not in self._updates]:
            raise self._error(
                f"{stale[0]!r} is never given to update_memory; use static_input for a constant"
            )
        results = [
            self._parent.create_var(
                self._parent.unused_name(f"{self._name}.out"),
                (-1, *(x.shape or ())[1:]),
                x.dtype,
                lod_level=self._table.lod_level + x.lod_level,
            )
            for x in self._outputs
        ]
        updates = [self._updates[memory] for memory in self._memories]
        reads += [x.name for x in (*updates, *self._outputs) if x.block is not body]
        inputs = {"X": self._steps, "Static": self._statics, "Initial": self._memories}
        outer = {slot: list(pairs.values()) for slot, pairs in inputs.items()}
        names = {
            "step_inputs": self._steps,
            "static_inputs": self._statics,
            "memories": self._memories,
            "updates": updates,
            "step_outputs": self._outputs,
        }
        self._parent.append_op(
            "recurrent",
            {"RankTable": self._table, "Captured": reads, **outer},
            {"Out": results},
            {"sub_block": body} | {name: [x.name for x in group] for name, group in names.items()},
        ).origin = origin
        self._results = results

    def _bring_in(self, x: Variable, lod_level: int, record: dict[Variable, Variable]) -> Variable:
        self._check_outer(x)
        name, shape = current_block().unused_name(f"{self._name}.in"), (-1, *(x.shape or ())[1:])
        inner = current_block().create_var(name, shape, x.dtype, lod_level=lod_level)
        record[inner] = x
        return inner

    def _outside(self, *inputs: Variable) -> AbstractContextManager[Block]:
        """Append ops before the loop, which read `inputs`."""
        self._check_outer(*inputs)
        return self._parent.program.building_in(self._parent)

    def _check_outer(self, *inputs: Variable) -> None:
        for x in inputs:
            if self._parent.find_var(x.name) is not x:
                raise self._error(f"{x.name!r} must be computed before its block")

    def _check_inside(self, method: str, *inputs: Variable, needs_steps: bool = True) -> None:
        for x in inputs:
            variable(x, method)
        if current_block() is not self._body:
            raise self._error(f"{method} can be called only inside its block")
        if needs_steps and self._table is None:
            raise self._error(f"step_input must come before {method}")

    def _error(self, problem: str) -> ProgramError:
        return Site(type(self).__name__, (self._name,), Origin.of_caller()).error(problem)


class DynamicRNN(Recurrence):
    """Its block runs once for each step, on the sequences that have not yet ended.

    rnn = DynamicRNN()
    with rnn.block():
        word, h = rnn.step_input(words), rnn.memory(shape=[32])
        new_h = fc([word, h], 32, act="tanh")
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    states = rnn()
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or unique_name.generate("dynamic_rnn"))

    def block(self) -> AbstractContextManager[None]:
        return self._block()

    def step_input(self, x: Variable, level: int = 0) -> Variable:
        """Each step's item of `x`: a row or, if `x` has finer levels, a sequence."""
        self._check_inside("step_input", x, needs_steps=False)
        return self._step_input(x, level)

    def static_input(self, x: Variable) -> Variable:
        """The row, or whole sequence, of `x` for each sequence that is still running."""
        self._check_inside("static_input", x)
        return self._bring_in(x, x.lod_level, self._statics)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        value: float = 0.0,
        need_reorder: bool = True,
        dtype: DTypeLike = "float32",
    ) -> Variable:
        """State for each sequence. `init` is in the batch's order, whatever `need_reorder` says."""
        self._check_inside("memory", *([] if init is None else [init]), needs_steps=init is None)
        if init is None:
            if shape is None or self._table is None:
                raise self._error("a memory needs an init or a shape")
            with self._outside():
                init = fill_constant_batch_size_like(self._table, [-1, *shape], dtype, value)
        return self._bring_in(init, 0, self._memories)

    def update_memory(self, ex_mem: Variable, new_mem: Variable) -> None:
        self._update_memory(ex_mem, new_mem)
