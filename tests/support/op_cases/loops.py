"""Tensor arrays and loops."""

import numpy as np

from headrace import layers as L

from support.checking import items, with_lod
from support.op_cases.case import NESTED, RAGGED, Case, X, Y, index


def overwritten(x, y):
    array = L.array_write(x, index(1))
    before = L.array_read(array, index(1))
    return before, L.array_read(L.array_write(y, index(1), array), index(1))


def squared_twice(x):
    t, h = index(0), L.assign(x)
    running = t < 2
    with L.While(running).block():
        L.assign(h * h, h)
        L.less_than(L.increment(t), index(2), cond=running)
    return h


def running_sum(x):
    rnn = L.DynamicRNN()
    with rnn.block():
        row, total = rnn.step_input(x), rnn.memory(shape=[3], dtype=x.dtype)
        rnn.update_memory(total, total := total + row)
        rnn.output(total)
    return rnn()


# fmt: off
CASES = [
    Case("create_array", lambda: L.array_length(L.create_array("float32")), lambda: np.array([0])),
    Case("lod_array_length", lambda x: L.array_length(L.array_write(x, index(4))),
         lambda x: np.array([5]), X),
    Case("write_to_array", overwritten, lambda x, y: (x, y), X, Y[:2]),
    Case("read_from_array", lambda x: L.array_read(L.array_write(x, index(0)), index(0)),
         lambda x: x, NESTED),
    Case("while", squared_twice, lambda x: x**4, X),
    Case("recurrent", running_sum,
         lambda x: with_lod([s.cumsum(0) for s in items(x)], x.levels), RAGGED),
]
# fmt: on
