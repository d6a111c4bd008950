"""`StaticRNN`: any cell, run over the first axis of tensors [steps, batch, ...]."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.dynamic_rnn import Recurrence
from headrace.core.layers.helper import call
from headrace.core.layers.tensor import fill_constant_batch_size_like

__all__ = ["StaticRNN"]


class StaticRNN(Recurrence):
    """The scan of `DynamicRNN`, over sequences that all have one length.

    rnn = StaticRNN()
    with rnn.step():
        word = rnn.step_input(words)
        h = rnn.memory(shape=[-1, 32], batch_ref=word)
        new_h = fc([word, h], 32, act="tanh")
        rnn.update_memory(h, new_h)
        rnn.step_output(new_h)
    states = rnn()
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name or unique_name.generate("static_rnn"))
        self._inputs: list[Variable] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._block():
            yield
        self._results = [call("sequences_to_time_major", y, self._inputs[0]) for y in self._results]

    def step_input(self, x: Variable) -> Variable:
        """`x[t]` at step t."""
        self._check_inside("step_input", x, needs_steps=False)
        with self._outside(x):
            sequences = call("time_major_to_sequences", x)
        self._inputs.append(x)
        return self._step_input(sequences, 0)

    def memory(
        self,
        init: Variable | None = None,
        shape: Sequence[int] | None = None,
        batch_ref: Variable | None = None,
        init_value: float = 0.0,
        init_batch_dim_idx: int = 0,
        ref_batch_dim_idx: int = 1,
    ) -> Variable:
        """State that starts as `init`, or as `init_value` in a `shape` whose first axis is the
        batch. `batch_ref` gives the dtype, and the batch's size if there is no step input yet."""
        given = [x for x in (init, batch_ref) if x is not None]
        self._check_inside("memory", *given, needs_steps=False)
        if init is None:
            if shape is None or batch_ref is None or init_batch_dim_idx != 0:
                raise self._error("a memory needs an init, or a batch_ref and a batch-first shape")
            like, axis = (self._inputs[0], 1) if self._inputs else (batch_ref, ref_batch_dim_idx)
            dtype = batch_ref.dtype if batch_ref.dtype.kind == "f" else "float32"
            with self._outside(like):
                init = fill_constant_batch_size_like(like, shape, dtype, init_value, axis)
        return self._bring_in(init, 0, self._memories)

    def update_memory(self, mem: Variable, var: Variable) -> None:
        self._update_memory(mem, var)

    def step_output(self, o: Variable) -> None:
        self.output(o)
