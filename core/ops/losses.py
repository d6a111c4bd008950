"""Losses, which give one value for each sample, and accuracy."""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ops.activations import log_softmax
from headrace.core.ops.reductions import mean
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import checked_ids
from headrace.core.ops.traced import sharing_lod
from headrace.core.primitives.basic import View, floats, matrix, require, view
from headrace.core.primitives.elementwise import Map, apply, cast, equal, less, where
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
    logits: Value, label: Value, *, soft_label: bool = False, ignore_index: int = -100
) -> tuple[Value, Value]:
    log_p = log_softmax(logits)
    loss = _negative_log_likelihood(log_p, label, soft_label, ignore_index)
    return sharing_lod(apply("exp", log_p), logits), sharing_lod(loss, logits, label)


@op("X Label -> Out")
def sigmoid_cross_entropy_with_logits(x: Value, label: Value, *, ignore_index: int = -100) -> Value:
    y = cast(_same_shape(x, label), x.dtype)
    return sharing_lod(where(equal(y, ignore_index), 0, apply("softplus", x) - x * y), x, label)


@op("X Y -> Out")
def square_error_cost(x: Value, label: Value) -> Value:
    error = x - _same_shape(x, label)
    return sharing_lod(error * error, x, label)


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
