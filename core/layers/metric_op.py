"""Figures of merit inside the program. `headrace.metrics` has those for a whole data set."""

from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.arithmetic import round
from headrace.core.layers.helper import call
from headrace.core.layers.reductions import reduce_sum
from headrace.core.layers.shaping import concat, split
from headrace.core.layers.tensor import assign, create_global_var, ones_like

__all__ = ["accuracy", "auc"]


def accuracy(
    input: Variable,
    label: Variable,
    k: int = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """The share of the batch whose label is among the `k` highest scores.

    It writes their number to `correct`, and that of all samples to `total`.
    """
    share = call("accuracy", input, label, k=k)
    if correct is not None or total is not None:
        count = reduce_sum(ones_like(label).astype(share.dtype))
        for target, value in ((correct, round(share * count)), (total, count)):
            if target is not None:
                assign(value.astype(target.dtype), target)
    return share


def auc(
    input: Variable,
    label: Variable,
    curve: str = "ROC",
    num_thresholds: int = 4095,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """The AUC of all runs so far, that of the last `slide_steps` (0 is all), and their counts.

    The last column of `input` is the probability of class 1. The counts are state: the recent
    positives and negatives, and then all. Set them to 0 to start again.
    """
    if curve != "ROC" or slide_steps < 0:
        raise ValueError(f"auc takes 'ROC' and slide_steps from 0 up, not {curve!r}, {slide_steps}")
    stem, bins = unique_name.generate("auc"), num_thresholds + 1
    negatives, positives = split(call("count_scores", input, label, bins=bins, name=stem), 2, 0)

    def kept(counts: Variable, name: str, steps: int) -> Variable:
        state = create_global_var([steps or 1, bins], 0, "int64", name=f"{stem}.{name}")
        return assign(concat([state[1:], counts]) if steps else state + counts, state)

    states = [
        kept(counts, f"{span}_{name}", steps)
        for span, steps in (("recent", slide_steps), ("all", 0))
        for name, counts in (("positives", positives), ("negatives", negatives))
    ]
    recent, overall = (call("roc_area", states[k + 1], states[k], name=stem) for k in (0, 2))
    return overall, recent, states
