"""Holding a model against a NumPy reference, and its gradients against finite differences.

An input is an array or a LoDTensor, whose first axis becomes the batch, or `Fixed(array)`.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.testing import assert_allclose

import headrace as hr
from headrace import layers

_STEP = 1e-6


@dataclass
class Fixed:
    """An input whose whole shape is known when the model is built."""

    data: np.ndarray


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def sequences(*lengths, width=3, seed=0):
    """Random rows in sequences. Give a list of lengths for each level, outermost first."""
    return hr.create_lod_tensor(normal(sum(lengths[-1]), width, seed=seed), lengths)


def items(x):
    """The outermost sequences of a LoDTensor: arrays of rows or, with more levels, LoDTensors."""
    if len(x.levels) == 1:
        return [x.data[start:stop] for start, stop in pairwise(x.levels[0])]
    samples = [x.take(np.array([k])) for k in range(len(x))]
    return [hr.LoDTensor(sample.data, sample.levels[1:]) for sample in samples]


def with_lod(rows, lod, width=-1):
    """A LoDTensor from a list of rows, or of arrays of rows. If there are none, give `width`."""
    data = np.concatenate([np.atleast_2d(row) for row in rows]) if rows else np.empty((0, width))
    return hr.LoDTensor(data, lod)


def check(build, reference, *inputs, place=None, dtype="float64", optimise=True):
    """`build` makes outputs of variables, and `reference` the same of the inputs' values.

    Values, dtypes, shapes and LoD must agree. In float64, so must each float input's gradient.
    Returns the program.
    """
    program, executor = hr.Program(), hr.Executor(place, optimise=optimise)
    with hr.program_guard(program, hr.Program()):
        feed = {f"input{k}": _fed(x, dtype) for k, x in enumerate(inputs)}
        variables = [_layer(name, feed[name], x) for name, x in zip(feed, inputs, strict=True)]
        outputs = _listed(build(*variables))
        wanted = _listed(reference(*(x if x.levels else x.data for x in feed.values())))
        wanted = [x if isinstance(x, hr.LoDTensor) else hr.LoDTensor(x) for x in wanted]
        weights = {
            k: normal(*x.shape(), seed=k) for k, x in enumerate(wanted) if x.data.dtype.kind == "f"
        }
        sources = [x for x in variables if x.dtype == "float64"] if weights else []
        weights = {k: weight for k, weight in weights.items() if sources}
        grads = _gradients(outputs, weights, sources, feed)
    fetches = [*outputs, *grads.values()]

    def run():
        return executor.run(program, feed, fetches, return_numpy=False)

    def objective():
        return sum((x.data * weights[k]).sum() for k, x in enumerate(run()) if k in weights)

    fetched = run()
    for variable, found, expected in zip(outputs, fetched, wanted, strict=False):
        _assert_same(variable, found, expected, tolerance=1e-10 if dtype == "float64" else 2e-5)
    assert len(outputs) == len(wanted)
    found = dict(zip(grads, map(np.asarray, fetched[len(outputs) :]), strict=True))
    for x in sources:
        expected = _finite_differences(objective, feed[x.name].data)
        grad = found.get(x, np.zeros_like(expected))
        assert_allclose(grad, expected, 1e-5, 1e-7, err_msg=f"gradient of {x.name}", strict=True)
    return program


def _fed(x, dtype):
    data = np.array(x.data if isinstance(x, Fixed) else x)
    data = data.astype(dtype) if data.dtype.kind == "f" else data
    return hr.LoDTensor(data, getattr(x, "levels", ()))


def _layer(name, fed, given):
    shape = fed.shape() if isinstance(given, Fixed) else [-1, *fed.shape()[1:]]
    return layers.data(name, shape, False, fed.data.dtype, len(fed.levels), stop_gradient=False)


def _gradients(outputs, weights, sources, feed):
    """Those of a randomly weighted sum of the outputs. The weights are added to the feed."""
    if not sources:
        return {}
    terms = []
    for k, weight in weights.items():
        feed[f"weight{k}"] = weight
        factor = layers.data(f"weight{k}", outputs[k].shape, False, "float64")
        terms.append(layers.reduce_sum(layers.cast(outputs[k], "float64") * factor))
    grads = zip(sources, hr.gradients(layers.sums(terms), sources), strict=True)
    return {x: grad for x, grad in grads if grad is not None}


def _finite_differences(objective, data):
    result = np.empty_like(data)
    for index, value in np.ndenumerate(data.copy()):
        data[index] = value + _STEP
        above = objective()
        data[index] = value - _STEP
        result[index] = (above - objective()) / (2 * _STEP)
        data[index] = value
    return result


def _assert_same(variable, found, expected, tolerance):
    assert found.data.dtype == variable.dtype
    assert found.data.dtype.kind == expected.data.dtype.kind
    assert found.shape() == expected.shape()
    assert all(n in (-1, m) for n, m in zip(variable.shape, found.shape(), strict=True))
    assert found.lod() == expected.lod()
    assert variable.lod_level == len(expected.levels)
    assert_allclose(found.data, expected.data, tolerance, tolerance, err_msg=variable.name)


def _listed(outputs):
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
