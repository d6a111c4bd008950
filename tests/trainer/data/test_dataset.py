"""Training on files, and scoring raw rows with what was exported."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace import data, layers

from support.jobs import run
from support.tables import saved

FIELDS = {
    "label": data.Label("clicked"),
    "weight": data.Weight("weight"),
    "item": data.Ids("item", space="items", buckets=64),
    "seen": data.IdList("seen", space="items", buckets=64),
    "price": data.Numbers("price"),
}


def frame(size=101):
    rng = np.random.default_rng(0)
    columns = {"request": np.arange(size), "item": rng.integers(9, size=size)}
    columns["seen"] = [",".join(map(str, rng.integers(9, size=k % 4))) for k in range(size)]
    columns |= {"price": rng.random(size).round(3), "weight": rng.integers(3, size=size)}
    return pd.DataFrame(columns | {"clicked": columns["item"] % 2})


def model():
    item = layers.data("item", [1], dtype="int64")
    seen = layers.data("seen", [1], dtype="int64", lod_level=1)
    item, seen = (layers.embedding(x, [64, 2], param_attr="items") for x in (item, seen))
    score = layers.fc([item, layers.sequence_pool(seen, "sum"), layers.data("price", [1])], 1)
    error = layers.square_error_cost(score, layers.data("label", [1]))
    return score, layers.mean(error * layers.data("weight", [1]))


def halved(feed):
    return feed | {"price": feed["price"] / 2}


SCRIPT = """
    import runpy, sys
    import headrace as hr
    from support.jobs import report

    test = runpy.run_path(sys.argv[1])
    rows = hr.data.Dataset(hr.data.read(sys.argv[2], skip_bad_rows=1), test["FIELDS"])
    score, loss = test["model"]()
    with hr.Trainer(loss, hr.optimizer.SGD(0.1)) as trainer:
        trainer.fit(rows, epochs=2, batch_size=20)
        scores = trainer.evaluate(rows, batch_size=20)
        trainer.predict(rows, score, batch_size=7, to=sys.argv[3], keep=["request"])
        report((scores["loss"], rows.skipped_rows, trainer.parameters["items"].copy()))
"""


@pytest.mark.long
def test_one_file_trains_and_scores_the_same_alone_and_on_three_trainers(tmp_path):
    lines = frame().to_csv(index=False).splitlines(keepends=True)
    text = "".join([*lines[:50], "bad,row\n", *lines[50:]])
    path, files = saved(tmp_path, gzip.compress(text.encode())), [tmp_path / "a", tmp_path / "b"]
    [alone] = run(tmp_path, SCRIPT, __file__, path, files[0]).results()
    for loss, skipped, table in run(
        tmp_path, SCRIPT, __file__, path, files[1], trainers=3
    ).results():
        assert (loss, skipped) == (pytest.approx(alone[0], 1e-5), 1)
        np.testing.assert_allclose(table, alone[2], atol=1e-6)
    first, second = map(pd.read_parquet, files)
    assert first["request"].tolist() == list(map(str, range(101)))
    pd.testing.assert_frame_equal(first, second, atol=1e-6)


def test_a_job_that_is_cut_short_resumes_with_the_same_bits_but_not_on_other_rows(tmp_path):
    path, (_, loss), calls = saved(tmp_path, frame().to_csv()), model(), []

    def fit(job, fails_at=None):
        def counted(feed):
            calls.append(len(feed["price"]))
            if len(calls) == fails_at:
                raise ConnectionError
            return feed

        calls.clear()
        options = {"job_dir": tmp_path / job, "checkpoint_seconds": 1e-9}
        with hr.Trainer(loss, hr.optimizer.SGD(0.1), **options) as trainer:
            trainer.fit(data.Dataset(path, FIELDS, counted), epochs=2, batch_size=20)
            return trainer.parameters["items"].tolist()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.trainer.data.passes.PIECE_BYTES", 1)
        undisturbed = fit("a")
        with pytest.raises(ConnectionError):
            fit("b", fails_at=10)
        assert fit("b") == undisturbed
        assert len(calls) < 6
    saved(tmp_path, frame().replace({"price": frame()["price"][50]}, 0.5).to_csv())
    with pytest.raises(hr.CheckpointError, match="data"):
        fit("b")


def exported(folder, transform=None):
    (score, loss), path = model(), saved(folder, frame().to_csv(sep=";", decimal=","))
    rows = data.Dataset(path, FIELDS, transform)
    with hr.Trainer(loss, hr.optimizer.SGD(0.1)) as trainer:
        trainer.fit(rows, batch_size=20)
        trainer.export(folder / "model", [score])
        return trainer.predict(rows, score)


def test_a_new_process_scores_raw_rows_as_the_trainer_did(tmp_path):
    expected, unlabelled = exported(tmp_path), frame().drop(columns=["clicked", "weight"])
    unlabelled.to_parquet(tmp_path / "rows", row_group_size=30)
    script = """
        import sys, headrace as hr
        hr.load(sys.argv[1]).predict(sys.argv[2], to=sys.argv[3], keep=["request", "seen"])
    """
    job = run(tmp_path, script, tmp_path / "model", tmp_path / "rows", tmp_path / "scores")
    assert job.code == 0, job.stderr
    written = pq.read_table(tmp_path / "scores")
    assert written.select([0, 1]).to_pydict() == frame()[["request", "seen"]].to_dict("list")
    np.testing.assert_array_equal(written[2], expected[:, 0])

    loaded = hr.load(tmp_path / "model")
    assert json.loads(json.dumps(loaded.mapping))["fields"]["item"]["space"] == "items"
    for rows in (unlabelled, unlabelled.to_dict("list"), unlabelled.to_dict("records")):
        np.testing.assert_array_equal(loaded.predict(rows), expected)


def test_a_per_batch_function_must_be_given_again_to_score(tmp_path):
    expected, loaded = exported(tmp_path, halved), hr.load(tmp_path / "model")
    path = saved(tmp_path, frame().drop(columns="clicked").to_csv(), "new")
    with pytest.raises(data.DataError, match="went through the function halved"):
        loaded.predict(path)
    np.testing.assert_array_equal(loaded.predict(path, transform=halved), expected)
    assert not np.array_equal(loaded.predict(path, transform=dict), expected)
    with pytest.raises(hr.ProgramError, match="made 1 rows of 'price' from 101"):
        loaded.predict(path, transform=lambda feed: feed | {"price": feed["price"][:1]})
    with pytest.raises(hr.ProgramError, match="must return a dict that has"):
        loaded.predict(path, transform=lambda feed: None)


def test_predictions_that_fail_leave_every_file_as_it_was(tmp_path):
    exported(tmp_path)
    loaded, earlier = hr.load(tmp_path / "model"), saved(tmp_path, "earlier", "scores")
    path = saved(tmp_path, frame().to_csv(index=False) + "1,2,3,dear,1,1\n", "new")
    before = {file: file.is_dir() or file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(data.DataError, match="line 103: price is 'dear'"):
        loaded.predict(path, to=earlier)
    with pytest.raises(data.DataError, match="is being read"):
        loaded.predict(path, to=path)
    with pytest.raises(data.DataError, match="no column 'absent'"):
        loaded.predict(path, to=earlier, keep=["absent"])
    assert {file: file.is_dir() or file.read_bytes() for file in tmp_path.iterdir()} == before


def test_sequences_and_wide_outputs_are_written_as_lists(tmp_path):
    rows = data.Dataset({"n": ["a,b", ""]}, {"n": data.IdList("n")})
    feeds = rows.bind([layers.data("n", [1], dtype="int64", lod_level=1)])
    outputs = {
        "steps": hr.LoDTensor([[1], [2]], [[0, 2, 2]]),
        "wide": hr.LoDTensor([[1, 2], [3, 4]]),
    }
    feeds.write_predictions(tmp_path / "out", [], iter([outputs]))
    expected = {"steps": [[1, 2], []], "wide": [[1, 2], [3, 4]]}
    assert pq.read_table(tmp_path / "out").to_pydict() == expected


def test_a_layer_with_no_field_is_named():
    with pytest.raises(hr.ProgramError, match=r"data layer 'x', only \['label'"):
        data.Dataset(frame(), FIELDS).bind([layers.data("x", [1])])
