"""What layers do besides computing a formula, which the op table checks."""

from itertools import pairwise, product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import headrace as hr
from headrace import layers as L
from headrace.core.shares import ops_on_shares

from support.checking import Fixed, check, normal, sequences, with_lod

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.fixture
def run():
    executor = hr.Executor()

    def fetched(*fetches, test=False, **feed):
        if not hr.global_scope().tensors:
            executor.run(hr.default_startup_program())
        program = hr.default_main_program()
        names = [x.name for x in fetches]
        return executor.run(program.clone(for_test=True) if test else program, feed, names)

    return fetched


def test_dropout_draws_anew_for_each_op_and_step_and_its_gradient_has_the_same_mask(run):
    x = L.data("x", [500], stop_gradient=False)
    first, second = L.dropout(x, 0.3), L.dropout(x, 0.3)
    [grad], ones = hr.gradients(first, x), np.ones((2, 500))
    a, b, slope = run(first, second, grad, x=ones)
    assert_array_equal(slope, a)
    assert a.mean() == pytest.approx(0.7, abs=0.05)
    for other in (b, a[::-1], *run(first, x=ones)):
        assert (a * other).mean() == pytest.approx(0.49, abs=0.07)
    assert_allclose(run(first, test=True, x=ones)[0], 0.7)


def test_batch_norm_tests_with_running_statistics_that_only_training_moves(run):
    x = normal(6, 2) + 5
    y = L.batch_norm(L.data("x", [2]), momentum=0.5)
    run(y, x=x)
    run(y, x=x[:0])
    for _ in range(2):
        expected = (x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2)
        assert_allclose(run(y, test=True, x=x)[0], expected, 1e-4)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda x: L.layer_norm(x - L.reduce_mean(x, 0)) @ L.ones([3, 2], "float32"), []),
        (lambda x: L.softmax(L.reduce_max(L.stack([x, x], 1), 1))[:, 1:], []),
        (lambda x: [L.dropout(x, 0.5), L.batch_norm(x, use_global_stats=True)][1], []),
        (lambda x: L.batch_norm(L.dropout(x, 0.5)), ["dropout", "batch_norm"]),
        (lambda x: L.matmul(x, x, transpose_y=True), ["matmul"]),
        (lambda x: L.softmax(x, axis=0) - L.reduce_max(x), ["softmax", "reduce_max"]),
        (lambda x: L.reshape(x, [L.shape(x)[0], 3, 1]), []),
        (lambda x: L.reduce_sum(x) / L.shape(x)[0], ["shape"]),
        (lambda x: L.cumsum(x, 0)[1:], ["cumsum", "slice"]),
    ],
)
def test_the_ops_that_act_on_a_share_are_those_behind_the_loss_that_couple_samples(build, named):
    loss = L.mean(build(L.data("x", [3])))
    assert [site.op for site in ops_on_shares(loss)] == named


def test_an_empty_batch_goes_through_and_gives_gradients_of_zero(run):
    x = L.pool2d(L.batch_norm(L.conv2d(L.data("x", [2, 4, 4]), 2, 3, groups=2)), 2)
    x = L.dropout(L.flatten(x), 0.5)
    similar = L.softmax(L.matmul(x, x, transpose_y=True))
    loss = L.mean(similar) + L.reduce_max(L.topk(x, 1)[0][1:]) + L.mean(L.argsort(x, 0)[0])
    grads = [grad for _, grad in hr.append_backward(loss)]
    assert not any(value.any() for value in run(loss, *grads, x=np.empty((0, 2, 4, 4))))


def test_ranking_agrees_with_a_stable_sort_at_every_width(run):
    x, rng = hr.data("x", [None, None]), np.random.default_rng(0)
    order, best = L.argsort(x)[1], L.topk(x, 3)[1]
    for width in range(3, 20):
        data = rng.integers(6, size=(4, width))
        found = run(order, best, x=data)
        assert_array_equal(found[0], data.argsort(kind="stable"))
        assert_array_equal(found[1], (-data).argsort(kind="stable")[:, :3])
    with pytest.raises(hr.ProgramError, match="k must be from 1 to the size of the axis, 2, not 3"):
        run(best, x=np.ones((1, 2)))


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (lambda x, i: L.gather(x, i), "index 3 is outside the range 0 to 1"),
        (lambda x, i: L.index_sample(x, i), "index 3 is outside the range 0 to 2"),
        (lambda x, i: L.gather_nd(x, i), "index 3 is outside the range 0 to 1"),
        (lambda x, i: L.scatter(x, i, x), "index 3 is outside the range 0 to 1"),
        (lambda x, i: L.one_hot(i, 3), "id 3 is outside the range 0 to 2"),
        (lambda x, i: L.sampled_softmax(x, i, 3, 2), "3 is outside the range 0 to 2"),
        (lambda x, i: x[2], r"shape \[0, 3\] where \[1, 3\] is needed"),
    ],
)
def test_a_place_outside_the_tensor_is_an_error(run, pick, message):
    picked = pick(L.data("x", [3]), L.data("i", [1], dtype="int64"))
    with pytest.raises(hr.ProgramError, match=message):
        run(picked, x=np.ones((2, 3)), i=np.array([[0], [3]]))


def test_later_forms_of_layers_keep_an_axis_of_size_one():
    ids = hr.data("ids", [None, 1], "int64", lod_level=1)
    for y in (hr.embedding(ids, [5, 4]), hr.one_hot(ids, 4)):
        assert (y.shape, y.lod_level) == ((-1, 1, 4), 1)


@pytest.mark.parametrize("sampler", ["uniform", "log_uniform", "custom_dist"])
def test_a_sampled_softmax_estimates_the_whole_one_and_is_exact_in_a_test(run, sampler):
    x, label = L.data("x", [3]), L.data("label", [1], dtype="int64")
    chances = [1, 2, 3, 4, 5, 6] if sampler == "custom_dist" else None
    loss, logits = L.sampled_softmax(x, label, 6, 2000, sampler, chances, return_logits=True)
    feed = {"x": normal(3, 3), "label": np.array([[0], [5], [2]])}
    estimate, scores = run(loss, logits, **feed)
    exact = -np.take_along_axis(special.log_softmax(scores, 1), feed["label"], 1)
    assert_allclose(estimate, exact, atol=0.06)
    assert_allclose(run(loss, test=True, **feed)[0], exact, 1e-5)


@pytest.mark.parametrize("layer", ["sampled_softmax", "nce"])
def test_a_sampled_loss_has_gradients_for_the_labels_and_samples_only(run, layer):
    x, label = L.data("x", [3]), L.data("label", [1], dtype="int64")
    options = {"num_neg_samples": 4, "is_sparse": True} if layer == "nce" else {"num_samples": 4}
    loss = L.mean(getattr(L, layer)(x, label, 1000, **options))
    grads = [grad for _, grad in hr.append_backward(loss)]
    for sparse in run(*grads, x=normal(2, 3), label=np.array([[777], [888]])):
        assert {777, 888} < set(sparse.rows)
        assert len(sparse.rows) <= 6


def test_a_branch_that_is_not_taken_raises_nothing_and_spoils_no_gradient(run):
    x, ids = L.data("x", [1], stop_gradient=False), L.data("ids", [1], dtype="int64")
    y = L.cond(L.mean(x) > 0, lambda: L.sqrt(x) + L.embedding(ids, [2, 1]), lambda: 3 * x)
    found = run(y, *hr.gradients(y, x), x=np.array([[-1.0]]), ids=np.array([[9]]))
    assert_array_equal(found, [[[-3]], [[3]]])


def test_branches_may_return_several_values_and_sequences():
    def build(x, w):
        return L.cond(w[0] < 0, lambda: (x, w), lambda: (x * w, -w))

    def reference(x, w):
        return with_lod([x.data * w], x.levels), -w

    check(build, reference, sequences([2, 0, 1]), Fixed(np.array([1.0, 2, 3])))


def test_branches_that_return_different_things_are_refused():
    x = L.data("x", [3])
    with pytest.raises(hr.ProgramError, match=r"returns float32\[-1, 3\], but another None"):
        L.cond(L.mean(x) > 0, lambda: x)
    with pytest.raises(TypeError, match=r"use layers\.where"):
        L.cond(x > 0)


def test_the_first_case_that_holds_is_the_only_one_that_runs(run):
    n, state = hr.data("n", [1], "int64"), L.create_global_var([1], 0, "float32", True)
    with L.Switch() as switch:
        for limit in (1, 2):
            with switch.case(n < limit):
                L.increment(state, limit)
        with switch.default():
            L.increment(state, 10)
    chosen = L.switch_case(n, {2: lambda: n * 20, 0: lambda: n - 1})
    found = [run(state, chosen, n=np.array([k])) for k in range(3)]
    assert np.squeeze(found).tolist() == [[1, -1], [3, 20], [13, 40]]


def test_a_functional_loop_may_swap_its_variables(run):
    start = [L.fill_constant([1], "int64", k) for k in (0, 1)]
    ends = L.while_loop(lambda a, b: b < 50, lambda a, b: (b, a + b), start)
    assert np.ravel(run(*ends, *start)).tolist() == [34, 55, 0, 1]


def test_print_shows_values_and_gradients_for_the_first_runs(run, capsys):
    x = L.data("x", [2], lod_level=1, stop_gradient=False)
    [grad] = hr.gradients(L.Print(x, 1, "seen", 3) * 2, x)
    L.Print(L.shape(x), print_tensor_name=False, message="unused")
    for _ in range(2):
        run(grad, x=hr.create_lod_tensor(np.eye(2), [[2]]))
    assert capsys.readouterr().out.splitlines() == [
        "seen x float32[2, 2] lod [[0, 2]]: 1.0 0.0 0.0 ...",
        "gradient of seen x float32[2, 2]: 2.0 2.0 2.0 ...",
        *["unused int32[2]: 2 2"] * 2,
    ]


def test_equality_is_an_op_where_it_was_written(run):
    x, count = L.data("x", [1], dtype="int64"), L.fill_constant([1], "int64", 2)
    same, other = x == count, x != 0
    other.stop_gradient = True
    L.increment(count)
    found = run(same, other, L.ones([1], "float32") * (x == count), x=np.array([[0], [2], [3]]))
    assert_array_equal(np.hstack(found), [[0, 0, 0], [1, 1, 0], [0, 1, 1]])


def test_looking_for_a_variable_in_a_list_changes_no_program():
    x, y, z = (L.data(name, [k + 2]) for k, name in enumerate("xyz"))
    before = str(hr.default_main_program())
    assert ([x, y].index(y), z in [x, y, None, "z"], bool(x != y)) == (1, False, True)
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(x == 0)
    assert str(hr.default_main_program()) == before


@pytest.mark.parametrize(("slide_steps", "recent"), [(0, 7 / 9), (1, 0), (2, 1 / 2)])
def test_auc_covers_all_runs_and_the_last_few(run, slide_steps, recent):
    p, label = L.data("p", [2]), L.data("label", [1], dtype="int64")
    overall, sliding, states = L.auc(p, label, slide_steps=slide_steps)
    for negative, positive in ((0, 1), (0.2, 0.4), (0.4, 0.2)):
        feed = {"p": [[1 - negative, negative], [1 - positive, positive]], "label": [[0], [1]]}
        found = run(overall, sliding, states[2], **feed)
    assert_allclose(np.hstack(found[:2]), [7 / 9, recent])
    assert found[2].sum() == 3
    with pytest.raises(hr.ProgramError, match="probabilities, not 2"):
        run(overall, p=[[0, 2]], label=[[1]])


def test_accuracy_can_give_its_counts(run):
    counts = L.create_tensor("int64"), L.create_tensor("int32")
    L.accuracy(L.data("x", [2]), L.data("label", [1], dtype="int64"), 1, *counts)
    assert run(*counts, x=[[0, 1]] * 3, label=[[1], [0], [1]]) == [2, 3]


@pytest.mark.parametrize("padded", [False, True])
def test_a_crf_agrees_with_trying_every_path(run, padded):
    x, weight = normal(3, 3, 2) * 50, normal(4, 2) * 50
    tags, lengths = np.array([[1, 0, 1], [0, 0, 0], [0, 0, 0]]), [3, 0, 1]
    scores, label = L.data("x", [3, 2], dtype="float64"), L.data("tags", [3, 1], dtype="int64")
    length = L.data("length", [1], dtype="int64")
    if not padded:
        scores, label, length = *(L.sequence_unpad(v, length[:, 0]) for v in (scores, label)), None
    attr = hr.ParamAttr("moves", hr.initializer.NumpyArrayInitializer(weight))
    outputs = (
        L.linear_chain_crf(scores, label, attr, length),
        L.crf_decoding(scores, attr, None, length),
    )
    costs, paths = run(*outputs, x=x, tags=tags[..., None], length=np.array([lengths]).T)

    def score(k, path):
        moves = sum(weight[2 + a, b] for a, b in pairwise(path))
        return weight[0, path[0]] + x[k, range(len(path)), path].sum() + moves + weight[1, path[-1]]

    paths = [paths[0], None, paths[2, :1]] if padded else np.split(paths[:, 0], [3, 3])
    assert costs[1] == 0
    for k in (0, 2):
        every = {path: score(k, path) for path in product(range(2), repeat=lengths[k])}
        given = every[tuple(tags[k, : lengths[k]])]
        assert_allclose(costs[k], special.logsumexp(list(every.values())) - given, atol=1e-9)
        assert tuple(paths[k]) == max(every, key=every.get)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda x, n: L.zeros([n - 9], "float32"), "size cannot be -6"),
        (lambda x, n: L.reshape(x, [n, 3]), "shape"),
        (lambda x, n: L.reshape(x, [n + 1, -1]), "do not divide"),
        (lambda x, n: L.range(0, 1, n - 3, "int64"), "steps of 0"),
        (lambda x, n: L.expand(x, [x, 1]), "one integer"),
    ],
)
def test_a_size_from_a_variable_that_cannot_be_is_refused(run, build, problem):
    x = L.data("x", [2])
    with pytest.raises(hr.ProgramError, match=problem):
        run(build(x, L.shape(x)[0]), x=normal(3, 2))
