"""Models so small that a test can state their gradients."""

import numpy as np

import headrace as hr
from headrace import layers


def weight(name, value=0, shape=(1,), **options):
    attr = hr.ParamAttr(name, hr.initializer.Constant(value), **options)
    return layers.create_parameter(shape, "float32", attr=attr)


def lookup(is_sparse=True, shape=(6, 1), **options):
    """The rows that `ids` name, of a table of ones."""
    attr = hr.ParamAttr("table", hr.initializer.Constant(1), **options)
    ids = layers.data("ids", [1], dtype="int64")
    return layers.embedding(ids, shape, is_sparse, param_attr=attr)


def column(*values):
    return np.array(values, np.float32).reshape(-1, 1)


def stepper():
    """Runs the startup program. Returns a function that takes a step and gives the parameters."""
    executor = hr.Executor()
    executor.run(hr.default_startup_program())

    def step(**feed):
        executor.run(feed=feed)
        return {name: value.ravel() for name, value in hr.Parameters().items()}

    return step
