"""Losses, which give one value for each sample, and accuracy."""

import numpy as np

from headrace.core.errors import RuleError
from headrace.core.graph.nodes import record
from headrace.core.graph.values import Value, tensor
from headrace.core.ops.activations import log_softmax
from headrace.core.ops.reductions import mean
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import checked_ids
from headrace.core.ops.traced import axis_of, sharing_lod
from headrace.core.primitives.basic import Host, View, floats, matrix, require, view
from headrace.core.primitives.elementwise import Map, apply, cast, equal, less, where
from headrace.core.primitives.indices import Index
from headrace.core.primitives.layout import moved
from headrace.core.primitives.pointwise import position
from headrace.core.primitives.reduce import pick, sum_over


@op("X Label -> Y")
def cross_entropy(
    p: Value, label: Value, *, soft_label: bool = False, ignore_index: int = -100
) -> Value:
    # After a softmax, use the logarithms that it came from: its output may have rounded to 0.
    source = p
    while type(source.producer) is View:
        source = source.producer.inputs[0]
    if isinstance(source.producer, Map) and source.producer.function == "exp":
        loss = _negative_log_likelihood(
            view(source.producer.inputs[0], *p.dims), label, soft_label, ignore_index
        )
    elif soft_label:
        log_p = apply("log", where(equal(_same_shape(p, label), 0), 1, p))
        loss = _negative_log_likelihood(log_p, label, True, ignore_index)
    else:
        column = _labels(p, label, ignore_index)
        chosen = where(less(column, 0), 1, pick(matrix(p, -1), column))
        loss = view(-apply("log", chosen), *p.dims[:-1], 1)
    return sharing_lod(loss, p, label)


@op("Logits Label -> Softmax Loss")
def softmax_with_cross_entropy(
    logits: Value,
    label: Value,
    *,
    soft_label: bool = False,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Value, Value]:
    axis = axis_of(logits, axis)
    log_p = log_softmax(logits, axis=axis)
    wanted = moved(label, axis, -1) if len(label.dims) == len(logits.dims) else label
    loss = _negative_log_likelihood(moved(log_p, axis, -1), wanted, soft_label, ignore_index)
    loss = sharing_lod(moved(loss, -1, axis), logits, label)
    return sharing_lod(apply("exp", log_p), logits), loss


@op("X Label -> Out")
def sigmoid_cross_entropy_with_logits(
    x: Value, label: Value, *, ignore_index: int = -100, normalize: bool = False
) -> Value:
    """`normalize` divides by the number of labels that are not ignored."""
    y = cast(_same_shape(x, label), x.dtype)
    loss = where(equal(y, ignore_index), 0, apply("softplus", x) - x * y)
    if normalize:
        counted = cast(apply("not_equal", y, ignore_index), x.dtype)
        loss /= apply("maximum", sum_over(counted, range(len(x.dims))), 1)
    return sharing_lod(loss, x, label)


@op("X Y -> Out")
def square_error_cost(x: Value, label: Value) -> Value:
    error = x - _same_shape(x, label)
    return sharing_lod(error * error, x, label)


@op("Predicted Labels -> Loss")
def log_loss(p: Value, label: Value, *, epsilon: float = 1e-4) -> Value:
    y = cast(_same_shape(p, label), p.dtype)
    loss = -y * apply("log", p + epsilon) - (1 - y) * apply("log", 1 - p + epsilon)
    return sharing_lod(loss, p, label)


@op("X Y -> Out")
def huber_loss(x: Value, label: Value, *, delta: float) -> Value:
    size = apply("abs", x - _same_shape(x, label))
    loss = where(less(delta, size), (size - delta / 2) * delta, size * size * 0.5)
    return sharing_lod(loss, x, label)


@op("X Target -> Loss")
def kldiv_loss(log_p: Value, target: Value) -> Value:
    y = _same_shape(log_p, target)
    absent = apply("less_equal", y, 0)
    loss = where(absent, 0, y * (apply("log", where(absent, 1, y)) - log_p))
    return sharing_lod(loss, log_p, target)


@op("Label Left Right -> Out")
def margin_rank_loss(label: Value, left: Value, right: Value, *, margin: float = 0.1) -> Value:
    lead = cast(_same_shape(left, label), left.dtype) * (left - _same_shape(left, right))
    return sharing_lod(apply("relu", margin - lead), left, right, label)


@op("X Label -> Y")
def bpr_loss(x: Value, label: Value) -> Value:
    """The mean, over the other classes, of -log sigmoid(the label's lead over that class)."""
    column, scores = _labels(x, label, None), matrix(x, -1)
    terms = apply("softplus", scores - pick(scores, column))
    total = sum_over(where(equal(position(1, *scores.dims), column), 0, terms), [1])
    return sharing_lod(view(total / max(x.shape[-1] - 1, 1), *x.dims[:-1], 1), x, label)


@op("Loss Weight -> Out")
def weigh(loss: Value, weight: Value) -> Value:
    """The axes of `weight` line up with the first of `loss`, so [n] by [n, 1] is not [n, n]."""
    rank = len(loss.dims)
    if any(size != 1 for size in weight.dims[rank:]):
        raise RuleError(f"the weights {weight} have more axes than the loss {loss}")
    factor = view(cast(weight, loss.dtype), *(weight.dims + (1,) * rank)[:rank])
    return sharing_lod(require(loss * factor, *loss.dims), loss, weight)


@op("Label -> Nodes Codes")
def tree_path(label: Value, *, num_classes: int) -> tuple[Value, Value]:
    """From each class up a complete binary tree: the inner nodes, then -1, and the turns taken."""
    if num_classes < 2:
        raise RuleError(f"num_classes must be at least 2, not {num_classes}")
    leaf = checked_ids("label", require(matrix(label), label.dims[0], 1), num_classes, None)
    depth = (num_classes - 1).bit_length()
    paths = [tensor("int64", label.dims[0], depth) for _ in range(2)]
    nodes, codes = record(Host([leaf], paths, _climb, (num_classes, depth)))
    return sharing_lod(nodes, label), sharing_lod(codes, label)


def _climb(classes: int, depth: int, labels: Index) -> tuple[Index, Index]:
    """Numbered from 1, node n has the children 2n and 2n + 1, and the classes come last."""
    places = (labels[:, None] + classes >> np.arange(depth)).ravel()
    return (places >> 1) - 1, places & 1


@op("X Label -> Accuracy")
def accuracy(scores: Value, label: Value, *, k: int = 1) -> Value:
    """The share of samples whose label is among the k best. Ties go to the earlier class."""
    if k < 1:
        raise RuleError(f"k must be at least 1, not {k}")
    column, scores = _labels(scores, label, None), matrix(scores, -1)
    own = pick(scores, column)
    earlier = less(position(1, *scores.dims), column)
    ahead = where(earlier, apply("less_equal", own, scores), less(own, scores))
    among_best = less(sum_over(cast(ahead, "float32"), [1]), k)
    return mean(cast(apply("and", among_best, equal(own, own)), "float32"))  # NaN is never right.


def _negative_log_likelihood(log_p: Value, label: Value, soft: bool, ignore_index: int) -> Value:
    if soft:
        label = _same_shape(log_p, label)  # A masked class has log_p = -inf, and costs nothing.
        return -sum_over(where(equal(label, 0), 0, log_p * label), [len(log_p.dims) - 1])
    chosen = pick(matrix(log_p, -1), _labels(log_p, label, ignore_index))
    return view(0 - chosen, *log_p.dims[:-1], 1)


def _labels(scores: Value, label: Value, ignore_index: int | None) -> Value:
    """A column of checked class numbers, one for each row of `matrix(scores, -1)`."""
    floats(scores)
    if len(scores.dims) < 2 or scores.shape[-1] < 1:
        raise RuleError(f"the scores must be [samples, classes] with known classes, not {scores}")
    if len(label.dims) == len(scores.dims) - 1:
        label = view(label, *label.dims, 1)
    column = matrix(require(label, *scores.dims[:-1], 1), -1)
    return checked_ids("label", column, scores.shape[-1], ignore_index)


def _same_shape(x: Value, label: Value) -> Value:
    """Broadcasting here would silently compare every sample with every label."""
    floats(x)
    return require(label, *x.dims)
