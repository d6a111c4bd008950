"""Arithmetic, comparisons and activations."""

from functools import partial

import numpy as np
from scipy import special

from headrace import layers as L

from support.checking import Fixed, with_lod
from support.op_cases.case import (
    CUBE,
    NESTED,
    OTHER,
    POSITIVE,
    SMALL,
    Case,
    Composed,
    X,
    Y,
)

P, Q = np.array([[True, True, False, False]]), np.array([[True, False, True, False]])


# fmt: off
CASES = [
    Case("relu", L.relu, lambda x: np.maximum(x, 0), X),
    Case("leaky_relu", partial(L.leaky_relu, alpha=0.1), lambda x: np.maximum(x, 0.1 * x), X),
    Case("sigmoid", L.sigmoid, special.expit, X),
    Case("tanh", L.tanh, lambda x: with_lod([np.tanh(x.data)], x.levels), NESTED),
    Case("softplus", L.softplus, lambda x: np.logaddexp(x, 0), X),
    Case("exp", L.exp, np.exp, X),
    Case("log", L.log, np.log, POSITIVE),
    Case("sqrt", L.sqrt, np.sqrt, POSITIVE),
    Case("abs", L.abs, np.abs, X),
    Case("square", L.square, np.square, X),
    Case("scale", lambda x: L.scale(x, 2, 0.5), lambda x: 2 * x + 0.5, X),
    Case("scale bias first", lambda x: L.scale(x, 2, 0.5, False), lambda x: 2 * x + 1, X),
    Case("increment", lambda x: L.increment(x, 2, False), lambda x: x + 2, SMALL),
    Case("cast", lambda x: L.cast(x, "int32"), lambda x: x.astype("int32"), 3 * X),
    Case("sum", lambda x, y: L.sums([x, y, x]), lambda x, y: 2 * x + y, X, Y),
    Case("elementwise_add", L.elementwise_add, np.add, X, Fixed(Y[0])),
    Case("elementwise_add axis", partial(L.elementwise_add, axis=1),
         lambda x, y: x + y[:, None], CUBE, Fixed(Y[:, 0])),
    Case("elementwise_sub", L.elementwise_sub, np.subtract, X[:, :1], Y),
    Case("elementwise_mul", L.elementwise_mul, np.multiply, CUBE[:, :1], Fixed(Y[:, :1])),
    Case("elementwise_div", L.elementwise_div, np.divide, X, POSITIVE),
    Case("elementwise_max", L.elementwise_max, np.maximum, X, Y),
    Case("elementwise_min", L.elementwise_min, np.minimum, X, Y),
    Case("less_than", L.less_than, np.less, SMALL, OTHER),
    Case("less_equal", L.less_equal, np.less_equal, SMALL, OTHER),
    Case("greater_than", L.greater_than, np.greater, SMALL, OTHER),
    Case("greater_equal", L.greater_equal, np.greater_equal, SMALL, OTHER),
    Case("equal", L.equal, np.equal, SMALL, OTHER),
    Case("not_equal", L.not_equal, np.not_equal, SMALL, OTHER),
    Case("logical_and", L.logical_and, np.logical_and, P, Q),
    Case("logical_or", L.logical_or, np.logical_or, P, Q),
    Case("logical_not", L.logical_not, np.logical_not, P),
    Composed("logical_xor", L.logical_xor, np.logical_xor, P, Q),
    Case("sin", L.sin, np.sin, X),
    Composed("cos", L.cos, np.cos, X),
    Case("asin", L.asin, np.arcsin, np.tanh(X)),
    Case("acos", L.acos, np.arccos, np.tanh(X)),
    Case("atan", L.atan, np.arctan, X),
    Case("erf", L.erf, special.erf, X),
    Composed("floor", L.floor, np.floor, X),
    Composed("ceil", L.ceil, np.ceil, X),
    Case("round", lambda n: L.round(L.cast(n, "float32") / 2), lambda n: np.array([4.0, -4, 3, -1]),
         np.array([7, -7, 5, -1])),
    Composed("sign", L.sign, np.sign, X),
    Composed("log1p", L.log1p, np.log1p, POSITIVE),
    Composed("reciprocal", L.reciprocal, np.reciprocal, POSITIVE),
    Composed("rsqrt", L.rsqrt, lambda x: x**-0.5, POSITIVE),
    Composed("pow", lambda x: (x**3, (x * x) ** 0.5, x**-2), lambda x: (x**3, abs(x), x**-2),
             X + 4),
    Case("elementwise_pow", lambda x, y: x**y, np.power, POSITIVE, X),
    Case("elementwise_floordiv", lambda a, b: (a // b, a / b, a % b, a**2, 2**b),
         lambda a, b: tuple(np.array([[3, -3, -3, 3, 0], [3, -3, -3, 3, 0], [1, 1, -1, -1, 5],
                                      [49, 49, 49, 49, 25], [4, 4, 0, 0, 1]])),
         np.array([7, -7, 7, -7, 5]), np.array([2, 2, -2, -2, 0])),
    Composed("elementwise_mod", L.elementwise_mod, np.mod, 3 * X, POSITIVE),
    Composed("clip", lambda x: L.clip(x, -0.5, 0.7), lambda x: x.clip(-0.5, 0.7), X),
    Composed("select", lambda x, y: L.where(x < y, x, y), np.minimum, X, Y),
]
# fmt: on
