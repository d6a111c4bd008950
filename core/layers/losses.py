"""Losses.

A loss gives one value for each sample, unless it says otherwise. `sample_weight` multiplies that.
"""

from typing import Any

from headrace.core.ir.variable import Variable
from headrace.core.layers.helper import call, call_all, variable
from headrace.core.layers.indexing import one_hot
from headrace.core.layers.reductions import mean, reduce_sum
from headrace.core.layers.shaping import flatten

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "dice_loss",
    "huber_loss",
    "kldiv_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


def cross_entropy(
    input: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """-log(input[label]), for probabilities."""
    loss = call("cross_entropy", input, label, soft_label=soft_label, ignore_index=ignore_index)
    return _weighted(loss, sample_weight)


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    *,
    sample_weight: Variable | None = None,
) -> Variable | tuple[Variable, Variable]:
    """The cross entropy of softmax(logits), for each row."""
    attrs: dict[str, Any] = {"soft_label": soft_label, "ignore_index": ignore_index, "axis": axis}
    softmax, loss = call_all("softmax_with_cross_entropy", logits, label, **attrs)
    loss = _weighted(loss, sample_weight)
    return (loss, softmax) if return_softmax else loss


def sigmoid_cross_entropy_with_logits(
    x: Variable,
    label: Variable,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """The log loss of sigmoid(x). `normalize` divides by the number of labels not ignored."""
    loss = call(
        "sigmoid_cross_entropy_with_logits",
        x,
        label,
        ignore_index=ignore_index,
        normalize=normalize,
        name=name,
    )
    return _weighted(loss, sample_weight)


def log_loss(
    input: Variable,
    label: Variable,
    epsilon: float = 1e-4,
    name: str | None = None,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """The cross entropy of two classes, for a probability."""
    loss = call("log_loss", input, label, epsilon=epsilon, name=name)
    return _weighted(loss, sample_weight)


def square_error_cost(
    input: Variable, label: Variable, *, sample_weight: Variable | None = None
) -> Variable:
    """(input - label) squared, for each element."""
    loss = call("square_error_cost", input, label)
    return _weighted(loss, sample_weight)


def huber_loss(
    input: Variable, label: Variable, delta: float, *, sample_weight: Variable | None = None
) -> Variable:
    """Half the squared error up to `delta`, and linear beyond, for each element."""
    loss = call("huber_loss", input, label, delta=delta)
    return _weighted(loss, sample_weight)


def bpr_loss(
    input: Variable,
    label: Variable,
    name: str | None = None,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """The mean, over the other classes, of -log sigmoid(the label's lead over that class)."""
    loss = call("bpr_loss", input, label, name=name)
    return _weighted(loss, sample_weight)


def rank_loss(
    label: Variable,
    left: Variable,
    right: Variable,
    name: str | None = None,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """RankNet's: `label` is 1 if `left` should be higher, and 0 if `right`."""
    loss = sigmoid_cross_entropy_with_logits(left - right, label, name=name)
    return _weighted(loss, sample_weight)


def margin_rank_loss(
    label: Variable,
    left: Variable,
    right: Variable,
    margin: float = 0.1,
    name: str | None = None,
    *,
    sample_weight: Variable | None = None,
) -> Variable:
    """`label` is 1 if `left` should be higher, and -1 if `right`."""
    loss = call("margin_rank_loss", label, left, right, margin=margin, name=name)
    return _weighted(loss, sample_weight)


def mse_loss(input: Variable, label: Variable) -> Variable:
    """One number: the mean of `square_error_cost`."""
    return mean(square_error_cost(input, label))


def smooth_l1(
    x: Variable,
    y: Variable,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """For each sample, the sum of a Huber loss that has slope 1 beyond 1 / sigma²."""
    sharpness = (1.0 if sigma is None else sigma) ** 2
    terms = huber_loss(_weighted(x, inside_weight), _weighted(y, inside_weight), 1 / sharpness)
    return reduce_sum(flatten(_weighted(terms * sharpness, outside_weight)), 1, keep_dim=True)


def kldiv_loss(
    x: Variable, target: Variable, reduction: str = "mean", name: str | None = None
) -> Variable:
    """target * (log target - x), reduced by "mean", "batchmean", "sum" or "none"."""
    terms = call("kldiv_loss", x, target, name=name)
    match reduction:
        case "none":
            return terms
        case "sum":
            return reduce_sum(terms)
        case "mean":
            return mean(terms)
        case "batchmean":
            return mean(reduce_sum(flatten(terms), 1))
    raise ValueError(f"the reduction is 'mean', 'batchmean', 'sum' or 'none', not {reduction!r}")


def dice_loss(
    input: Variable, label: Variable, epsilon: float = 1e-5, name: str | None = None
) -> Variable:
    """One number: the mean of 1 - the Dice overlap of each sample's probabilities and labels."""
    hot = one_hot(label, (variable(input, "dice_loss").shape or ())[-1])
    both, either = (reduce_sum(flatten(x), 1) for x in (input * hot, input + hot))
    return mean(1 - 2 * both / (either + epsilon), name)


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: str = "float32",
    name: str | None = None,
) -> Variable:
    """Moves one-hot labels a part `epsilon` of the way to `prior_dist`, by default uniform."""
    classes = (variable(label, "label_smooth").shape or ())[-1]
    if not 0 <= epsilon <= 1 or classes < 1:
        raise ValueError(f"it needs epsilon from 0 to 1 and known classes, not {epsilon}, {label}")
    prior = 1 / classes if prior_dist is None else prior_dist
    return call("scale", label, scale=1 - epsilon, name=name) + epsilon * prior


def _weighted(loss: Variable, weight: Variable | None) -> Variable:
    return loss if weight is None else call("weigh", loss, weight)
