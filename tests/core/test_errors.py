"""Each error names the op, the values and the user's line, and the run changes nothing."""

import re
from functools import partial

import numpy as np
import pytest

import headrace as hr
from headrace import layers as L

from support.random_programs import state

pytestmark = pytest.mark.usefixtures("interpreted")


def assert_blames(error, function, text):
    """`function` is a lambda of one line."""
    assert re.search(text, str(error.value)), error.value
    assert f"at {__file__}:{function.__code__.co_firstlineno}" in str(error.value)
    assert "<locals>" not in str(error.value)


def x(width=3, **options):
    return L.data("x", [width], **options)


def ids(name="ids", **options):
    return L.data(name, [1], dtype="int64", **options)


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: x() + L.data("y", [4]), r"elementwise_add\(x, y\).*\[-1, 3\] and \[-1, 4\]"),
        (lambda: ids() * x(), r"elementwise_mul\(ids, x\).*int64.* and float32"),
        (lambda: ids() * 0.5, r"scale\(ids\): int64 cannot hold 0.5"),
        (lambda: L.tanh(ids()), r"tanh\(ids\).*not int64\[-1, 1\]"),
        (lambda: L.mul(x(), L.ones([4, 2], "float32")), r"mul\(x, .*\[-1, 3\] by float32\[4, 2\]"),
        (lambda: L.concat([x(), L.data("y", [4])]), r"concat\(x, y\).*\[-1, 3\] and \[-1, 4\]"),
        (lambda: L.split(x(), 2), r"split\(x\): sections \[1, 1\] do not add up"),
        (lambda: L.reshape(x(), [0, 2]), r"reshape\(x\).*cannot take the shape \[0, 2\]"),
        (lambda: L.reduce_sum(x(), 2), r"reduce_sum\(x\).*has no axis 2"),
        (lambda: L.sequence_pool(x(), "sum"), r"sequence_pool\(x\).*has no LoD"),
        (lambda: L.sequence_pool(x(lod_level=1), "mean"), r"sequence_pool\(x\).*'MEAN' is not"),
        (lambda: L.embedding(x(1), [5, 2]), r"lookup_table\(embedding_0.w_0, x\).*not float32"),
        (lambda: L.embedding(ids(), [5, 2], padding_idx=5), r"lookup_table.*padding_idx 5 is out"),
        (lambda: L.embedding(ids(), [5, 2], padding_idx=-6), r"lookup_table.*padding_idx -6 is"),
        (lambda: L.cross_entropy(x(), L.data("y", [1])), r"cross_entropy\(x, y\).*not float32"),
        (lambda: L.square_error_cost(x(), L.data("y", [1])), r"cost\(x, y\).*\[-1, 1\].*\[-1, 3\]"),
        (lambda: L.fc(x(), 2, act="rleu"), r"rleu\(.*did you mean relu"),
        (lambda: L.fc(x(), 2, act="mul"), r"mul\(.*input Y is missing"),
        (lambda: L.fc(L.data("x", [-1, -1]), 2), r"fc\(x\).*must be known"),
        (lambda: L.fc(ids(), 2), r"fc\(ids\).*int64"),
        (lambda: L.fill_constant([1], "int32", 2**31), "fill_constant.*int32 cannot hold 21474"),
        (lambda: L.cast(x(), "half"), r"cast\(x\): dtype 'half' is not one of"),
        (lambda: L.create_array("half"), r"create_array\(\): dtype 'half' is not one of"),
        (lambda: L.data("x", 3), r"data\(x\): a shape is a list"),
        (lambda: L.data("x", [1], "int64"), r"data\(x\).*dtype='int64'"),
        (lambda: L.data("x", [], False), r"data\(x\): it needs at least one axis"),
        (lambda: L.accuracy(x(), ids(), k=0), r"accuracy\(x, ids\): k must be at least 1, not 0"),
        (lambda: L.assign(ids(), x()), r"assign\(ids\).*int64\[-1, 1\] to 'x'"),
        (lambda: hr.append_backward(x()), r"backward\(x\).*one number, not float32\[-1, 3\]"),
        (lambda: hr.optimizer.SGD(1).minimize(L.mean(x())), "minimize.*no trainable parameter"),
    ],
    ids=lambda value: re.match(r"[\w ]*", value)[0] if isinstance(value, str) else "",
)
def test_a_mistake_in_the_model_is_reported_where_it_is_made(build, text):
    with pytest.raises(hr.ProgramError) as error:
        build()
    assert_blames(error, build, text)


def test_an_activation_is_given_by_its_name():
    with pytest.raises(TypeError, match='name of an activation, such as "relu"'):
        L.fc(x(), 2, act=L.relu)


def test_an_input_that_is_no_variable_of_this_program_is_refused():
    with pytest.raises(TypeError, match="relu takes Variables, not ndarray"):
        L.relu(np.ones(3))
    foreign = x()
    with hr.program_guard(hr.Program()), pytest.raises(hr.ProgramError, match="another program"):
        L.relu(foreign)


def stepping_through(*inputs):
    rnn = L.DynamicRNN()
    with rnn.block():
        rnn.output(L.sums([rnn.step_input(x) for x in inputs]))
    return rnn()


def table(ids, **options):
    return L.embedding(ids, [4, 3], param_attr="table", **options)


def lod(*lengths):
    return hr.create_lod_tensor(np.ones((sum(lengths[-1]), 3)), lengths)


def lookups(**options):
    for bad in (4, -1):
        build = lambda: table(ids(), **options)  # noqa: E731
        yield build, {"ids": [[0], [bad]]}, rf"lookup_table\(table, ids\): id {bad} .* 0 to 3"


ROWS, SEQUENCES = np.ones((2, 3)), {"lod_level": 1}
# fmt: off
BAD_FEEDS = [
    *lookups(), *lookups(is_sparse=True), *lookups(is_sparse=True, padding_idx=-1),
    (lambda: L.cross_entropy(L.fc(x(), 2, act="softmax"), ids()),
     {"x": ROWS, "ids": [[0], [2]]}, r"cross_entropy\(.*, ids\): label 2 .* 0 to 1"),
    (lambda: L.softmax_with_cross_entropy(L.fc(x(), 2), ids()),
     {"x": ROWS, "ids": [[0]]}, r"entropy\(.*, ids\).*\[1, 1\].*\[2, 1\]"),
    (lambda: L.fc(x(), 2), {"x": np.ones((2, 4))}, r"feed\(x\).*\[-1, 3\].*\[2, 4\]"),
    (lambda: L.fc(x(), 2), {}, r"feed\(x\): it is needed"),
    (lambda: L.fc(x(), 2), {"x": lod([2])}, r"feed\(x\).*lod_level 0.*has 1 levels"),
    (lambda: table(ids()), {"ids": [[0.5]]}, r"feed\(ids\).*int64.*0\.5"),
    (lambda: L.fc(x(**SEQUENCES), 2), {"x": ROWS}, r"feed\(x\).*lod_level 1.*has 0 levels"),
    (lambda: L.fc(x(**SEQUENCES), 2), {"x": hr.LoDTensor(ROWS, [[0, 9]])}, r"feed\(x\).*9.*2 rows"),
    (lambda: L.fc(x(**SEQUENCES), 2), {"x": hr.LoDTensor(ROWS, [[0, 3, 2]])}, r"\[0 3 2\]"),
    (lambda: x() + table(ids()), {"x": ROWS, "ids": [[0]] * 5}, r"add\(x, .*(2.*5|5.*2)"),
    (lambda: table(ids()) + x(), {"x": ROWS, "ids": [[0]] * 5}, r"add\(.*, x\).*(2.*5|5.*2)"),
    (lambda: L.concat([table(ids()), x()], 1), {"x": ROWS, "ids": [[0]]}, r"concat.*(2.*1|1.*2)"),
    (lambda: L.reshape(table(ids()), [-1, 2]), {"ids": [[0]]}, "reshape.*3 elements"),
    (lambda: L.reshape(table(ids()), [2, 3]), {"ids": [[0]] * 3}, "reshape.*(9.*6|6.*9)"),
]
# fmt: on


@pytest.mark.parametrize("fetch_loss", [True, False], ids=["fetching", "silent"])
@pytest.mark.parametrize(
    ("build", "feed", "text"),
    BAD_FEEDS,
    ids=lambda value: re.match(r"\w*", value)[0] if isinstance(value, str) else "",
)
def test_a_bad_feed_is_blamed_on_its_op_and_changes_nothing(build, feed, text, fetch_loss):
    """A run that fetches nothing needs little of the forward pass, but still all of its checks."""
    loss = L.mean(build())
    hr.optimizer.Adam().minimize(loss)
    error = failed_run(feed, [loss] * fetch_loss)
    assert re.search(text, str(error.value)), error.value
    assert f"at {__file__}:" in str(error.value)


def failed_run(feed, fetches):
    executor = hr.Executor()
    executor.run(hr.default_startup_program())
    before = state(hr.global_scope())
    with pytest.raises(hr.ProgramError) as error:
        executor.run(feed=feed, fetch_list=fetches)
    np.testing.assert_equal(state(hr.global_scope()), before)
    return error


def test_an_error_at_run_time_names_the_line_of_the_layer():
    inputs = ids()
    build = lambda: L.embedding(inputs, [4, 3])  # noqa: E731
    assert_blames(failed_run({"ids": [[7]]}, build()), build, "id 7 .*\n  made by embedding")


def test_an_unknown_feed_name_is_refused():
    loss = L.mean(L.fc(x(), 2))
    hr.optimizer.SGD(1).minimize(loss)
    assert failed_run({"x": ROWS, "z": ROWS}, loss).match(r"feed\(z\).*only x")


@pytest.mark.parametrize(
    ("op", "combine"),
    [
        ("recurrent", stepping_through),
        ("elementwise_add", L.elementwise_add),
        ("concat", lambda *xs: L.concat(xs, 1)),
        ("square_error_cost", L.square_error_cost),
        ("softmax_with_cross_entropy", partial(L.softmax_with_cross_entropy, soft_label=True)),
    ],
)
def test_inputs_whose_sequences_differ_in_length_are_refused(op, combine):
    loss = L.mean(combine(L.fc(x(**SEQUENCES), 3), L.data("y", [3], **SEQUENCES)))
    hr.optimizer.SGD(1).minimize(loss)
    error = failed_run({"x": lod([1, 2]), "y": lod([2, 1])}, loss)
    assert error.match(rf"{op}\(.*\[1 2\] and \[2 1\]")


def test_running_before_the_startup_program_says_so():
    with pytest.raises(hr.ProgramError, match=r"state\(w\).*run the startup program"):
        hr.Executor().run(fetch_list=L.create_parameter([1], "float32", "w"))


def test_fetching_an_unknown_name_is_a_key_error():
    with pytest.raises(KeyError, match="no variable 'loss'"):
        hr.Executor().run(fetch_list=["loss"])
