"""ONNX files in onnxruntime, against the executor."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import headrace as hr
from headrace import layers

from support import checking
from support.op_cases import CASES

pytestmark = pytest.mark.usefixtures("interpreted")

# fmt: off
REFUSED = {
    "recurrent", "create_array", "lod_array_length", "write_to_array",
    "read_from_array", "lod_rank_table", "reorder_lod_tensor_by_rank", "max_sequence_len",
    "shrink_rnn_memory", "lod_tensor_to_array", "array_to_lod_tensor",
    "uniform_random", "gaussian_random", "truncated_gaussian_random", "sample_classes",
    "merge_states", "squared_norms", "count_scores", "roc_area",
}
# fmt: on
EXPORTABLE = [case for case in CASES if case.op != "backward"]  # An export drops gradients.


def converted(folder, outputs, feed):
    """A function from a feed to what onnxruntime makes of it."""
    hr.io.save_inference_model(folder, list(feed), outputs, hr.Executor())
    hr.io.export_onnx(folder, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def run(feed):
        arrays = {name: x.data for name, x in feed.items()}
        arrays |= {f"{n}.lod{k}": x for n in feed for k, x in enumerate(feed[n].levels)}
        return session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})

    return run


def assert_same(run, outputs, feed):
    program = hr.default_main_program().clone(for_test=True)
    fetched = hr.Executor().run(program, feed, [x.name for x in outputs], return_numpy=False)
    expected = [array for x in fetched for array in (x.data, *x.levels)]
    for found, wanted in zip(run(feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, 2e-5, 2e-6, strict=True)


@pytest.mark.parametrize("case", EXPORTABLE, ids=str)
def test_every_op_gives_the_executors_values_or_is_refused_by_name(case, tmp_path):
    build, _, *inputs = case._arguments
    feed = {f"input{k}": checking._fed(x, "float32") for k, x in enumerate(inputs)}
    built = build(*map(checking._layer, feed, feed.values(), inputs))
    outputs = list(dict.fromkeys(checking._listed(built)))
    hr.Executor().run(hr.default_startup_program())
    if case.op in REFUSED:
        with pytest.raises(hr.ProgramError, match="cannot be exported to ONNX") as refusal:
            converted(tmp_path, outputs, feed)
        assert str(refusal.value).partition("(")[0] in REFUSED
    else:
        assert_same(converted(tmp_path, outputs, feed), outputs, feed)


def click_model():
    words = layers.data("words", [1], dtype="int64", lod_level=1)
    x = layers.data("x", [3])
    rows = layers.embedding(words, [12, 4], is_sparse=True, padding_idx=0)
    pooled = [layers.sequence_pool(rows, kind) for kind in ("average", "max", "last")]
    hidden = layers.dropout(layers.fc(layers.concat([*pooled, x], 1), 5, act="relu"), 0.3)
    p = layers.sigmoid(layers.fc(hidden, 1) - 12.0)
    hr.Executor().run(hr.default_startup_program())
    return p, lambda *bags: hr.DataFeeder([words, x]).feed([(b, [1, len(b), -1]) for b in bags])


@pytest.mark.parametrize("most_inline_bytes", [1 << 30, 0], ids=["inline", "beside"])
def test_a_click_model_scores_any_batch_with_its_small_probabilities_intact(
    tmp_path, monkeypatch, most_inline_bytes
):
    monkeypatch.setattr("headrace.core.onnx.model.MOST_INLINE_BYTES", most_inline_bytes)
    p, feed = click_model()
    run, model = converted(tmp_path, [p], feed()), hr.load(tmp_path)
    assert len(list(tmp_path.glob("model.onnx*"))) == 1 + (not most_inline_bytes)
    for batch in (feed([1, 0, 11], [], [3]), feed([], []), feed([5])):
        np.testing.assert_allclose(run(batch)[0], model.predict(batch), 1e-5)


@pytest.mark.parametrize("bad", [-1, 12])
def test_an_id_outside_the_table_fails_and_does_not_wrap_round(tmp_path, bad):
    p, feed = click_model()
    with pytest.raises(Exception, match="each id must be within its range"):
        converted(tmp_path, [p], feed())(feed([1, bad]))


def test_only_the_branch_that_is_taken_is_computed(tmp_path):
    ids, x = layers.data("ids", [1], dtype="int64", lod_level=1), layers.data("x", [2])
    rows = partial(layers.embedding, size=[4, 2], param_attr="table")
    small = layers.reduce_max(ids) < 4
    chosen = layers.cond(small, lambda: rows(ids), lambda: -rows(ids // 100))
    outputs = [chosen, layers.sequence_pool(chosen, "sum") + x]
    hr.Executor().run(hr.default_startup_program())
    feeds = [hr.DataFeeder([ids, x]).feed([([1, k], [1, 2]), ([], [3, 4])]) for k in (3, 200)]
    run = converted(tmp_path, outputs, feeds[0])
    for feed in feeds:
        assert_same(run, outputs, feed)


def test_a_loop_is_refused_by_name_and_leaves_no_file(tmp_path):
    x = layers.data("x", [6], lod_level=1)
    last = layers.sequence_last_step(layers.dynamic_gru(x, 2))
    hr.Executor().run(hr.default_startup_program())
    with pytest.raises(hr.ProgramError, match=r"recurrent\(.*ONNX, since it is a loop"):
        converted(tmp_path, [last], {"x": None})
    assert not (tmp_path / "model.onnx").exists()


def test_your_own_op_converts_unless_it_runs_python(tmp_path):
    @hr.custom.op
    def squashed(x):
        return hr.custom.ops.tanh(x / 3) * 3

    @hr.custom.op
    def sorted_in_numpy(x):
        return hr.custom.numpy(np.sort, x, dims=x.dims, dtype=x.dtype)

    x, feed = layers.data("x", [2]), {"x": hr.LoDTensor(np.float32([[4, 1]]))}
    outputs = [squashed(x)]
    assert_same(converted(tmp_path, outputs, feed), outputs, feed)
    with pytest.raises(hr.ProgramError, match=r"sorted_in_numpy\(.*runs as Python code"):
        converted(tmp_path, [sorted_in_numpy(x)], feed)
