"""The cells against loops in NumPy. tests/conformance holds them against Fluid."""

import numpy as np
import pytest
from scipy.special import expit

import headrace as hr
from headrace import layers as L

from support.checking import Fixed, check, items, normal, sequences, with_lod
from support.listing import calls

pytestmark = pytest.mark.usefixtures("interpreted")

H = 2
LENGTHS = pytest.mark.parametrize("lengths", [[2, 0, 3, 1], [0, 0], []], ids=str)


@pytest.fixture
def given(monkeypatch):
    """Makes the cells take these variables for their parameters, so that `check` can vary them."""

    def use(*variables):
        waiting = list(variables)
        monkeypatch.setattr("headrace.core.layers.cells.parameter", lambda *_, **__: waiting.pop(0))

    return use


def scanned(step, x, initials, reverse):
    """Each state after each row of each innermost sequence."""
    direction, results = -1 if reverse else 1, []
    innermost = items(hr.LoDTensor(x.data, x.levels[-1:]))
    for rows, *states in zip(innermost, *initials, strict=True):
        results += [states := step(row, *states) for row in rows[::direction]][::direction]
    return [with_lod([r[k] for r in results], x.levels, H) for k in range(len(initials))]


def gru_step(row, h, w, b, act=np.tanh):
    (u, r, c), flat = np.split(row + b[0], 3, -1), w.ravel()
    u, r = np.split(expit(np.hstack([u, r]) + h @ flat[: 2 * H * H].reshape(H, -1)), 2, -1)
    c = act(c + r * h @ flat[2 * H * H :].reshape(H, H))
    return (1 - u) * h + u * c, r * h, np.hstack([u, r, c])


@LENGTHS
@pytest.mark.parametrize(("reverse", "optimise"), [(False, True), (True, True), (True, False)])
def test_lstm_with_peepholes_and_an_initial_state(given, lengths, reverse, optimise):
    def build(x, h_0, c_0, projection, shift, w, b):
        given(w, b)
        return L.dynamic_lstm(L.mul(x, projection) + shift, 4 * H, h_0, c_0, is_reverse=reverse)

    def reference(x, h_0, c_0, projection, shift, w, b):
        def step(row, h, c):
            g, i, f, o = np.split(row @ projection + shift + h @ w + b[0, : 4 * H], 4)
            to_i, to_f, to_o = np.split(b[0, 4 * H :], 3)
            c = expit(i + to_i * c) * np.tanh(g) + expit(f + to_f * c) * c
            return expit(o + to_o * c) * np.tanh(c), c

        return scanned(step, x, [h_0, c_0], reverse)

    initials = [normal(len(lengths), H, seed=k) for k in range(2)]
    weights = [Fixed(normal(*s)) for s in ([3, 4 * H], [4 * H], [H, 4 * H], [1, 7 * H])]
    check(build, reference, sequences(lengths), *initials, *weights, optimise=optimise)


def test_gru_runs_backwards_over_the_innermost_of_two_levels(given):
    def build(x, h_0, w, b):
        given(w, b)
        return L.dynamic_gru(x, H, is_reverse=True, h_0=h_0)

    def reference(x, h_0, w, b):
        return scanned(lambda row, h: gru_step(row, h, w, b)[:1], x, [h_0], reverse=True)

    x = sequences([1, 0, 2], [2, 0, 3], width=3 * H)
    check(build, reference, x, normal(3, H), Fixed(normal(H, 3 * H)), Fixed(normal(1, 3 * H)))


def test_gru_unit_uses_the_activation_that_it_is_given_and_may_have_no_bias(given):
    def build(x, h, w):
        given(w)
        return L.gru_unit(x, h, 3 * H, bias_attr=False, activation="identity")

    def reference(x, h, w):
        return gru_step(x, h, w, np.zeros((1, 3 * H)), act=lambda c: c)

    check(build, reference, normal(3, 3 * H), normal(3, H), Fixed(normal(H, 3 * H)))


@pytest.mark.parametrize("steps", [3, 0])
@pytest.mark.parametrize("batch", [2, 0])
def test_a_static_rnn_steps_through_the_first_axis_and_sees_whole_outer_batches(steps, batch):
    def build(x, y, outer):
        rnn = L.StaticRNN()
        with rnn.step():
            h = rnn.memory(shape=[-1, 3], batch_ref=x, init_value=0.5)
            new_h = L.tanh(outer * h + rnn.step_input(x))
            rnn.update_memory(h, new_h)
            rnn.output(new_h, rnn.step_input(y) * L.reduce_sum(h, 1))
        return rnn()

    def reference(x, y, outer):
        h = np.full((steps + 1, batch, 3), 0.5)
        for t in range(steps):
            h[t + 1] = np.tanh(outer * h[t] + x[t])
        return h[1:], y * h[:-1].sum(2)

    check(build, reference, normal(steps, batch, 3), normal(steps, batch), normal(batch, 3))


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x: L.dynamic_lstm(x, 6), "4 times the hidden width, so it cannot be 6"),
        (lambda x: L.dynamic_lstm(x, 8), r"not 12; project it first with fc\(input, 8\)"),
        (lambda x: L.dynamic_lstm(x, 12, c_0=x), r"c_0 must be \[batch, 3\]"),
        (lambda x: L.dynamic_gru(x, 12), "needs an input of 36 columns"),
        (lambda x: L.dynamic_gru(L.sequence_last_step(x), 4), "has no LoD"),
        (lambda x: L.dynamic_gru(L.cast(x, "int64"), 4), "float rows of a known width"),
        (lambda x: L.dynamic_gru(x, 4, gate_activation="sigmod"), "did you mean sigmoid"),
        (lambda x: L.lstm_unit(x, L.fc(x, 2), x), r"hidden_t_prev must be \[batch, 12\]"),
    ],
)
def test_misuse_is_explained(build, problem):
    with pytest.raises(hr.ProgramError, match=problem):
        build(L.data("x", [12], lod_level=1))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_lstm_packs_its_narrow_input_and_takes_one_matmul_a_step(reverse):
    x = L.embedding(L.data("words", [1], dtype="int64", lod_level=1), [9, 3])
    hidden, _ = L.dynamic_lstm(L.fc(x, 20), 20, is_reverse=reverse)
    before, step = calls(hidden)
    assert step == ["gemm", "fused"]
    assert before.count("gemm") == 1
    assert before[before.index("gemm") + 1 :].count("fused") == 3  # Two states, and the result.
