import numpy as np
import pytest

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, check, items, normal, sequences, with_lod

pytestmark = pytest.mark.usefixtures("interpreted")
W, U = Fixed(normal(3, 3) / 2), Fixed(normal(3, 3, seed=1) / 2)
any_lengths = pytest.mark.parametrize("lengths", [[2, 0, 3, 1, 2], [0, 0], []], ids=str)
any_nesting = pytest.mark.parametrize(
    "lengths", [([1, 0, 3, 2], [2, 1, 0, 3, 1, 2]), ([2], [0, 0]), ([0], []), ([], [])], ids=str
)


def rnn_over(x, cell, first=None, level=0):
    """h = cell(rnn, item, h) for each item of `x`."""
    rnn = L.DynamicRNN()
    with rnn.block():
        item = rnn.step_input(x, level)
        h = rnn.memory(first, shape=[3], value=0.5, dtype="float64")
        new_h = cell(rnn, item, h)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    return rnn()


def states(sequence, cell, h=0.5):
    h = h * np.ones(3)
    return [h := cell(item, h) for item in sequence]


def reference_over(x, cell, first=None):
    """h = cell(k, item, h) for each item of each sequence k."""
    rows = []
    for k, sequence in enumerate(items(x)):
        sequence = items(sequence) if len(x.levels) > 1 else sequence
        h = 0.5 if first is None else first[k]
        rows += states(sequence, lambda item, h, k=k: cell(k, item, h), h)
    return with_lod(rows, x.levels[:1], 3)


@any_lengths
@pytest.mark.parametrize("optimise", [True, False])
def test_a_memory_starts_from_its_own_row_of_init(lengths, optimise):
    def build(x, first, w, u):
        return rnn_over(x, lambda rnn, row, h: L.tanh(L.mul(row, w) + L.mul(h, u)), first)

    def reference(x, first, w, u):
        return reference_over(x, lambda k, row, h: np.tanh(row @ w + h @ u), first)

    check(build, reference, sequences(lengths), normal(len(lengths), 3), W, U, optimise=optimise)


@any_lengths
def test_a_memory_multiplied_by_itself_gets_both_shares_of_its_gradient(lengths):
    check(
        lambda x, first: rnn_over(x, lambda rnn, row, h: h * h, first),
        lambda x, first: reference_over(x, lambda k, row, h: h * h, first),
        sequences(lengths),
        normal(len(lengths), 3) / 2,
    )


@any_lengths
def test_a_value_from_outside_gets_the_sum_of_the_steps_gradients(lengths):
    def build(x, v, w):
        y = L.mul(v, w)
        return rnn_over(x, lambda rnn, row, h: L.tanh(h * y + row))

    def reference(x, v, w):
        return reference_over(x, lambda k, row, h: np.tanh(h * (v @ w) + row))

    check(build, reference, sequences(lengths), Fixed(normal(1, 3)), W)


@any_lengths
def test_a_static_input_gives_each_step_its_own_row_or_whole_sequence(lengths):
    def build(x, rows, context):
        def cell(rnn, row, h):
            summary = L.sequence_pool(L.tanh(rnn.static_input(context)), "sqrt")
            return L.tanh(h * summary + row * rnn.static_input(rows))

        return rnn_over(x, cell)

    def reference(x, rows, context):
        summaries = [np.tanh(s).sum(0) / max(len(s), 1) ** 0.5 for s in items(context)]
        return reference_over(x, lambda k, row, h: np.tanh(h * summaries[k] + row * rows[k]))

    context = sequences([1, 2, 0, 4, 3][: len(lengths)], seed=1)
    check(build, reference, sequences(lengths), normal(len(lengths), 3), context)


@any_lengths
def test_several_inputs_memories_and_outputs(lengths):
    def build(x, y):
        rnn = L.DynamicRNN()
        with rnn.block():
            a, b = rnn.step_input(x), rnn.step_input(y)
            last, before = (rnn.memory(shape=[3], value=k, dtype="float64") for k in (1, 2))
            rnn.update_memory(last, a * before), rnn.update_memory(before, last)
            rnn.output(last, b, L.reduce_sum(a * before, 1, keep_dim=True) < 0)
        return rnn()

    def reference(x, y):
        lasts, signs = [], []
        for sequence in items(x):
            last, before = np.full(3, 1.0), np.full(3, 2.0)
            for a in sequence:
                lasts.append(last), signs.append([(a * before).sum() < 0])
                last, before = a * before, last
        signs = hr.LoDTensor(np.array(signs, bool).reshape(-1, 1), x.levels)
        return with_lod(lasts, x.levels, 3), y, signs

    check(build, reference, sequences(lengths), sequences(lengths, width=2, seed=1))


@any_nesting
def test_a_step_of_two_level_input_is_a_whole_sequence(lengths):
    check(
        lambda x: rnn_over(x, lambda rnn, words, h: L.tanh(h + L.sequence_pool(words, "sum"))),
        lambda x: reference_over(x, lambda k, words, h: np.tanh(h + words.sum(0))),
        sequences(*lengths),
    )


@any_nesting
def test_stepping_through_the_inner_level_keeps_the_outer_one(lengths):
    def reference(x):
        inner = reference_over(hr.LoDTensor(x.data, x.levels[1:]), lambda k, row, h: h * row)
        return hr.LoDTensor(inner.data, x.levels)

    check(
        lambda x: rnn_over(x, lambda rnn, row, h: h * row, level=1), reference, sequences(*lengths)
    )


@any_nesting
@pytest.mark.parametrize("optimise", [True, False])
def test_an_rnn_over_words_inside_one_over_sentences(lengths, optimise):
    def build(x, w):
        outer = L.DynamicRNN()
        with outer.block():
            words, h = outer.step_input(x), outer.memory(shape=[3], value=0.5, dtype="float64")
            inner = rnn_over(words, lambda rnn, row, g: L.tanh(L.mul(g, w) + row), first=h)
            summary = L.sequence_last_step(inner) + h
            outer.update_memory(h, summary)
            outer.output(inner, summary)
        return outer()

    def reference(x, w):
        inner = []

        def sentence(k, words, h):
            inner.extend(states(words, lambda row, g: np.tanh(g @ w + row), h))
            return inner[-1] + h if len(words) else h

        summaries = reference_over(x, sentence)
        return with_lod(inner, x.levels, 3), summaries

    check(build, reference, sequences(*lengths), W, optimise=optimise)


def test_each_step_draws_its_own_random_numbers():
    x = L.data("x", [3], dtype="float64", lod_level=1)
    noise = rnn_over(x, lambda rnn, row, h: row * 0 + L.uniform_random([3], "float64"))
    assert len(np.unique(hr.Executor().run(feed={"x": sequences([4])}, fetch_list=noise))) == 12


@pytest.mark.parametrize("name", ["first", "static"])
def test_an_input_without_one_row_for_each_sequence_is_refused(name):
    x, first, static = (
        L.data(n, [3], dtype="float64", lod_level=int(n == "x")) for n in ("x", "first", "static")
    )
    out = rnn_over(x, lambda rnn, row, h: h + rnn.static_input(static), first)
    feed = {"x": sequences([1, 2]), "first": normal(2, 3), "static": normal(2, 3)}
    with pytest.raises(hr.ProgramError, match=r"recurrent.*3 rows or sequences for a batch of 2"):
        hr.Executor().run(feed=feed | {name: normal(3, 3)}, fetch_list=out)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda rnn, x: rnn.memory(shape=[3]), "step_input must come before memory"),
        (lambda rnn, x: rnn.step_input(x), "needs a step_input and an output"),
        (lambda rnn, x: rnn.step_input(x * 2), "must be computed before its block"),
        (lambda rnn, x: rnn.step_input(L.data("y", [3])), "has no LoD"),
        (lambda rnn, x: rnn.step_input(x, level=1), "no level 1"),
        (lambda rnn, x: rnn.output(rnn.step_input(x), rnn.memory(shape=[3])), "never given"),
        (lambda rnn, x: (rnn.step_input(x), rnn.memory()), "needs an init or a shape"),
        (lambda rnn, x: rnn.update_memory(row := rnn.step_input(x), row), "did not come from"),
        (
            lambda rnn, x: rnn.update_memory(
                new_mem=rnn.step_input(x), ex_mem=rnn.memory(None, [2])
            ),
            r"float32\[-1, 2\] cannot take float32\[-1, 3\]",
        ),
        (lambda rnn, x: rnn.output(rnn.step_input(x), L.increment(x)), "writes 'x'"),
        (lambda rnn, x: rnn(), "only after its block has ended"),
    ],
)
def test_misuse_is_explained(body, problem):
    rnn, x = L.DynamicRNN(), L.data("x", [3], lod_level=1)
    with pytest.raises(hr.ProgramError, match=problem), rnn.block():
        body(rnn, x)
    assert hr.default_main_program().current_block().idx == 0
