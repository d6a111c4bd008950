"""Losses that touch only a few of very many classes in each step.

A class's weights are a row of a [classes, width] table, read by a sparse lookup. So a trainer
pulls and pushes just those rows, and the table can be shared by name with an embedding.
"""

import math
from collections.abc import Sequence

import numpy as np

from headrace.core.errors import Origin, Site
from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers import tensor
from headrace.core.layers.activations import log_softmax
from headrace.core.layers.arithmetic import clip, equal, log, logsigmoid, matmul, softplus
from headrace.core.layers.helper import call, call_all, parameter, random_stream, variable
from headrace.core.layers.indexing import index_sample, index_select, where
from headrace.core.layers.reductions import reduce_sum
from headrace.core.layers.shaping import concat, reshape, squeeze, unsqueeze
from headrace.core.param_attr import ParamAttrLike

__all__ = ["hsigmoid", "nce", "sampled_softmax", "sampled_softmax_with_cross_entropy"]


def sampled_softmax(
    input: Variable,
    label: Variable,
    num_classes: int,
    num_samples: int,
    sampler: str = "log_uniform",
    custom_dist: Sequence[float] | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    seed: int = 0,
    return_logits: bool = False,
    name: str | None = None,
) -> Variable | tuple[Variable, Variable]:
    """The cross entropy of a softmax layer, estimated from `num_samples` random classes.

    In a test it is exact. `return_logits` also gives the scores of all classes, which cost nothing
    unless they are fetched. "log_uniform" suits classes that are numbered by falling frequency.
    """
    classes = _Classes("sampled_softmax", input, num_classes, param_attr, bias_attr, name)
    label = _column(label)
    samples, counts, _ = _sampled(
        label, num_classes, num_samples, sampler, custom_dist, seed, False
    )
    loss = _estimate(classes.own(label), classes.shared(samples), label, samples, counts)
    if return_logits:
        return loss, classes.shared(tensor.range(0, num_classes, 1, "int64"))
    return loss


def sampled_softmax_with_cross_entropy(
    logits: Variable, label: Variable, num_samples: int, *, seed: int = 0
) -> Variable:
    """`sampled_softmax` for logits that are all computed already, so it saves little."""
    classes, label = (variable(logits, "sampled softmax").shape or ())[-1], _column(label)
    samples, counts, _ = _sampled(label, classes, num_samples, "log_uniform", None, seed, False)
    others = index_select(logits, samples, 1)
    return _estimate(index_sample(logits, label), others, label, samples, counts)


def nce(
    input: Variable,
    label: Variable,
    num_total_classes: int,
    sample_weight: Variable | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    num_neg_samples: int | None = None,
    name: str | None = None,
    sampler: str = "uniform",
    custom_dist: Sequence[float] | None = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> Variable:
    """Noise-contrastive estimation. As in Fluid, it is divided by the number of samples + 1."""
    classes = _Classes("nce", input, num_total_classes, param_attr, bias_attr, name, is_sparse)
    count = 10 if num_neg_samples is None else num_neg_samples
    samples, noise, own = _sampled(
        label, num_total_classes, count, sampler, custom_dist, seed, None
    )
    wanted = softplus(-(logsigmoid(classes.own(label)) - log(own)))
    unwanted = softplus(logsigmoid(classes.shared(samples)) - log(noise))
    loss = (reduce_sum(wanted, 1, True) + reduce_sum(unwanted, 1, True)) / (count + 1)
    return loss if sample_weight is None else call("weigh", loss, sample_weight)


def hsigmoid(
    input: Variable,
    label: Variable,
    num_classes: int,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    name: str | None = None,
    path_table: Variable | None = None,
    path_code: Variable | None = None,
    is_custom: bool = False,
    is_sparse: bool = False,
) -> Variable:
    """Hierarchical softmax, on a complete binary tree or on the paths that are given.

    As in Fluid, each unused place of a short path adds log 2, which has no gradient.
    """
    if not is_custom == (path_table is not None) == (path_code is not None):
        raise ValueError("is_custom, path_table and path_code must be given together")
    if path_table is None or path_code is None:
        path_table, path_code = call_all("tree_path", label, num_classes=num_classes)
    count = num_classes if is_custom else num_classes - 1
    nodes = _Classes("hierarchical_sigmoid", input, count, param_attr, bias_attr, name, is_sparse)
    scores = clip(nodes.own(path_table * (path_table >= 0)), -40, 40) * (path_table >= 0)
    return reduce_sum(softplus(scores) - scores * path_code, 1, keep_dim=True)


class _Classes:
    """The weights and biases of a layer that scores classes."""

    def __init__(
        self,
        layer: str,
        x: Variable,
        count: int,
        param_attr: ParamAttrLike,
        bias_attr: ParamAttrLike,
        name: str | None,
        is_sparse: bool = True,
    ) -> None:
        shape, stem = variable(x, layer).shape or (), name or unique_name.generate(layer)
        if len(shape) != 2 or shape[1] < 1:
            problem = f"it takes [samples, width] with a known width, not {x.describe()}"
            raise Site(layer, (x.name,), Origin.of_caller()).error(problem)
        self._x, self._is_sparse = x, is_sparse
        self._weight = parameter(param_attr, stem, [count, shape[1]], x.dtype)
        self._bias = None
        if bias_attr is not False:
            self._bias = parameter(bias_attr, stem, [count, 1], x.dtype, is_bias=True)

    def shared(self, ids: Variable) -> Variable:
        """Each sample's scores for a vector of classes."""
        return self._biased(matmul(self._x, self._rows(self._weight, ids), transpose_y=True), ids)

    def own(self, ids: Variable) -> Variable:
        """Each sample's scores for the classes in its row of `ids`."""
        products = unsqueeze(self._x, 1) * self._rows(self._weight, ids)
        return self._biased(reduce_sum(products, -1), ids)

    def _biased(self, scores: Variable, ids: Variable) -> Variable:
        return scores if self._bias is None else scores + squeeze(self._rows(self._bias, ids), [-1])

    def _rows(self, table: Variable, ids: Variable) -> Variable:
        return call("lookup_table", table, unsqueeze(ids, -1), is_sparse=self._is_sparse)


def _column(label: Variable) -> Variable:
    return reshape(label, [0, 1]).astype("int64")


def _sampled(
    label: Variable,
    classes: int,
    count: int,
    sampler: str,
    custom_dist: Sequence[float] | None,
    seed: int,
    is_test: bool | None,
) -> tuple[Variable, Variable, Variable]:
    """With `is_test` None, a test samples as training does."""
    samples, counts, own = call_all(
        "sample_classes",
        label,
        stream=random_stream(),
        num_classes=classes,
        num_samples=count,
        sampler=sampler,
        custom_dist=None if custom_dist is None else np.asarray(custom_dist, np.float64),
        seed=seed,
        is_test=is_test,
    )
    return samples, counts, own


def _estimate(
    own: Variable, others: Variable, label: Variable, samples: Variable, counts: Variable
) -> Variable:
    """Each sample stands for 1 / its expected count classes, so the denominator has no bias."""
    never = tensor.fill_constant([1], own.dtype, -math.inf)
    others = where(equal(label, samples), never, others - log(counts))
    return -log_softmax(concat([own, others], 1))[:, :1]
