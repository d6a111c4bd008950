"""The mean of any variable, such as the loss."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.executor import Executor
from headrace.core.ir.operator import Operator
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import needed_ops
from headrace.core.ir.variable import Variable
from headrace.core.scope import Scope
from headrace.trainer.metrics.base import Metric, ratio


class Mean(Metric):
    """The mean of a variable's elements, as if all the samples were one batch.

    A variable such as a loss has already reduced its batch, and averaging its values would make
    the result depend on how the samples were split. So each reduction that it is made of is taken
    over all the samples, and the ops that follow them run once, at the end.
    """

    def __init__(self, x: Variable) -> None:
        super().__init__(x)
        self._x = x
        self._ops, self._terms = _final_ops(x)
        self.inputs = tuple(v for term in self._terms for v in (term.variable, term.rows))

    def measure(self, samples: int, *values: HostArray) -> HostArray:
        if _has_rows(self._x):
            return np.array([values[0].sum(dtype=np.float64), values[0].size])
        parts = []
        for term, value, rows in zip(self._terms, values[::2], values[1::2], strict=True):
            weight = rows.size if _has_rows(term.rows) else samples
            factor = 1 if term.is_sum else weight
            parts += [value.ravel().astype(np.float64) * factor, np.array([weight])]
        return np.concatenate(parts)

    def result(self, summary: HostArray) -> float:
        if _has_rows(self._x):
            return ratio(summary)
        program, feed = Program(), {}
        block = program.global_block()
        for term in self._terms:
            x, size = term.variable, math.prod(term.variable.shape or ())
            total, weight, summary = summary[:size], summary[size], summary[size + 1 :]
            feed[x.name] = (total if term.is_sum else total / max(weight, 1)).reshape(x.shape or ())
            block.create_var(x.name, x.shape, x.dtype, is_data=True)
        if not self._ops:
            return float(feed[self._x.name].mean())
        for op in self._ops:
            for name in op.output_arg_names:
                block.create_var(name)
            block.append_op(op.type, op.inputs, op.outputs, op.all_attrs())
        return float(Executor().run(program, feed, [self._x.name], scope=Scope())[0].mean())


@dataclass(frozen=True)
class _Term:
    """A value of each batch, and how those of many batches are merged."""

    variable: Variable
    rows: Variable  # What it reduces, whose size is its weight; itself if it is no reduction.
    is_sum: bool = False


def _final_ops(x: Variable) -> tuple[list[Operator], list[_Term]]:
    """The ops between the reductions over the batch and `x`, and the values that they read."""
    ops = needed_ops(x.block.ops, [x.name])
    writes = Counter(name for op in ops for name in op.output_arg_names)
    of_data = {name for name, variable in x.block.vars.items() if variable.is_data}
    for op in ops:
        if not of_data.isdisjoint(op.input_arg_names):
            of_data.update(op.output_arg_names)

    final: list[Operator] = []
    terms = {x.name: _Term(x, x)}
    for op in reversed(ops):
        names = [name for name in op.output_arg_names if name in terms and name in of_data]
        in_place = any(writes[name] > 1 for name in (*op.input_arg_names, *names))
        if not names or in_place or op.has_attr("sub_block") or _has_rows(x):
            continue
        inputs = [x.block.var(name) for name in op.input_arg_names]
        if (rows := next(filter(_has_rows, inputs), None)) is not None:
            terms |= {n: _Term(x.block.var(n), rows, op.type == "reduce_sum") for n in names}
        else:
            final.insert(0, op)
            terms = {name: term for name, term in terms.items() if name not in names}
            terms |= {v.name: _Term(v, v) for v in inputs}
    return final, list(terms.values())


def _has_rows(x: Variable) -> bool:
    return -1 in (x.shape or ())
