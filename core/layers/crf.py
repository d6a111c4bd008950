"""A linear-chain conditional random field, for tagging each item of a sequence.

For n tags its parameter is [n + 2, n]: the scores for starting with each tag, those for ending with
it, and then in row i those for going on from tag i.
"""

import numpy as np

from headrace.core.ir import unique_name
from headrace.core.ir.variable import Variable
from headrace.core.layers.arithmetic import equal, exp, log, matmul
from headrace.core.layers.dynamic_rnn import DynamicRNN
from headrace.core.layers.helper import parameter
from headrace.core.layers.indexing import one_hot
from headrace.core.layers.nn import sequence_first_step, sequence_last_step, sequence_pool
from headrace.core.layers.reductions import argmax, reduce_max, reduce_sum
from headrace.core.layers.sequence import (
    lod_reset,
    row_width,
    sequence_pad,
    sequence_reverse,
    sequence_unpad,
)
from headrace.core.layers.shaping import reshape, split, unsqueeze
from headrace.core.layers.tensor import assign, zeros_like
from headrace.core.param_attr import ParamAttrLike

__all__ = ["crf_decoding", "linear_chain_crf"]


def linear_chain_crf(
    input: Variable,
    label: Variable,
    param_attr: ParamAttrLike = None,
    length: Variable | None = None,
) -> Variable:
    """-log of the probability of each sequence's tags, given a score for each item and tag.

    With `length`, `input` and `label` are padded tensors instead of sequences.
    """
    if length is not None:
        input, label = (sequence_unpad(x, reshape(length, [-1])) for x in (input, label))
    tags, first, end, moves = _parts("linear_chain_crf", input, param_attr)
    chosen = lod_reset(one_hot(label, tags).astype(input.dtype), input)
    rnn = DynamicRNN()
    with rnn.block():
        scores, tag = rnn.step_input(input), rnn.step_input(chosen)
        # For each next tag: the score of reaching it by any path, and by the labels' last move.
        by_any, by_labels = rnn.memory(first), rnn.memory(first)
        paths = scores + by_any
        rnn.update_memory(by_any, _log_sum_exp(unsqueeze(paths, 2) + moves))
        rnn.update_memory(by_labels, matmul(tag, moves))
        closed = _log_sum_exp(unsqueeze(paths + end, 2)) - _picked(end, tag)
        rnn.output(closed, _picked(scores + by_labels, tag))
    closed, earned = rnn.results()
    return sequence_last_step(closed) - sequence_pool(earned, "sum")


def crf_decoding(
    input: Variable,
    param_attr: ParamAttrLike,
    label: Variable | None = None,
    length: Variable | None = None,
) -> Variable:
    """The likeliest tags, by the parameter of `linear_chain_crf` that `param_attr` names.

    With `label` it is 1 where they are right and 0 elsewhere. With `length` all is padded.
    """
    if length is not None:
        steps, length = (input.shape or (-1, -1))[1], reshape(length, [-1])
        label = None if label is None else sequence_unpad(label, length)
        found = crf_decoding(sequence_unpad(input, length), param_attr, label)
        return reshape(sequence_pad(found, 0, steps if steps > 0 else None)[0], [0, 0])
    tags, first, end, moves = _parts("crf_decoding", input, param_attr)
    forward = DynamicRNN()
    with forward.block():
        scores, reaching = forward.step_input(input), forward.memory(first)
        best = scores + reaching
        forward.update_memory(reaching, reduce_max(unsqueeze(best, 2) + moves, 1))
        forward.output(best)
    from_the_end, last = sequence_reverse(forward.results()[0]), zeros_like(first) + end
    backward, every_tag = DynamicRNN(), assign(np.arange(tags, dtype=np.int64)[None])
    with backward.block():
        best, leaving = backward.step_input(from_the_end), backward.memory(last)
        tag = unsqueeze(argmax(best + leaving, 1), 1)
        # Unlike `one_hot` this checks no range, for which a GPU would be waited for at each step.
        hot = equal(tag, every_tag).astype(input.dtype)
        backward.update_memory(leaving, matmul(hot, moves, transpose_y=True))
        backward.output(tag)
    path = sequence_reverse(backward.results()[0])
    return path if label is None else equal(path, reshape(label, [-1, 1])).astype("int64")


def _parts(
    layer: str, input: Variable, attr: ParamAttrLike
) -> tuple[int, Variable, Variable, Variable]:
    """The number of tags, the starts with a row for each sequence, the ends, and the moves."""
    tags = row_width(layer, input)[1]
    weight = parameter(attr, unique_name.generate(layer), [tags + 2, tags], input.dtype)
    start, end, moves = split(weight, [1, 1, tags], 0)
    return tags, zeros_like(sequence_first_step(input)) + start, end, moves


def _log_sum_exp(x: Variable) -> Variable:
    """Over axis 1."""
    largest = reduce_max(x, 1)
    largest.stop_gradient = True  # It cancels out.
    return log(reduce_sum(exp(x - unsqueeze(largest, 1)), 1)) + largest


def _picked(scores: Variable, hot: Variable) -> Variable:
    return reduce_sum(scores * hot, 1, keep_dim=True)
