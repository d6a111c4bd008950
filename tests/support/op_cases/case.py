"""A row of the op table, and inputs that several families use."""

import numpy as np
from scipy import special

import headrace as hr
from headrace import layers as L
from headrace.core.layers.helper import temporary
from headrace.core.ops.registry import OPS

from support.checking import check, normal, sequences


class Case:
    compiled = True

    def __init__(self, name, build, reference, *inputs):
        """`name` is the op's type and, after a space, what is special about this use of it."""
        self.name, self.op = name, name.split()[0]
        self._arguments = build, reference, *inputs

    def __str__(self):
        return self.name.replace(" ", "-")

    def check(self, **options):
        """The options are those of `checking.check`: place, dtype and optimise."""
        program = check(*self._arguments, **options)
        assert self.op in {op.type for block in program.blocks for op in block.ops}


class Composed(Case):
    """An op of primitives that other rows compile, so the CPU's test saves that time."""

    compiled = False


X, Y, CUBE = normal(3, 4), normal(3, 4, seed=1), normal(2, 3, 4)
POSITIVE, PROBABILITIES = abs(Y) + 0.1, special.softmax(Y, 1)
SMALL, OTHER = np.array([[1, 2, 3]]), np.array([[3, 2, 1]])
RAGGED, NESTED = sequences([2, 0, 3, 1]), sequences([1, 3, 0, 2], [2, 1, 0, 3, 1, 2])


def raw(op_type, **attrs):
    """An op that has no layer, given its inputs in the order of its slots."""

    def build(*inputs):
        outputs = {slot: temporary(op_type) for slot in OPS[op_type].outputs}
        slots = dict(zip(OPS[op_type].inputs, inputs, strict=True))
        hr.default_main_program().current_block().append_op(op_type, slots, outputs, attrs)
        return list(outputs.values())

    return build


def index(value):
    return L.fill_constant([1], "int64", value)
