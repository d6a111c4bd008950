"""Validation, callbacks, predictions and exports: alone, after a crash, and under a launch."""

import shutil

import numpy as np
import pyarrow.parquet
import pytest

import headrace as hr
from headrace.callbacks import EarlyStopping

from support.jobs import Job, run
from support.shipping import HELD_OUT, TRAIN, Counter, Model, files, whole_script


@pytest.fixture
def model(interpreted):
    return Model()


def test_each_epoch_is_validated_as_evaluate_would(model, capsys):
    history = model.fit(2, progress=True)
    assert [list(entry) for entry in history] == [["epoch", "step", "loss", "val_auc"]] * 2
    assert history[1]["val_auc"] == model.trainer.evaluate(HELD_OUT[:20], model.metrics)["auc"]
    assert f"epoch 2/2  val_auc {history[1]['val_auc']:.4f}" in capsys.readouterr().err


def test_pausing_within_an_epoch_changes_no_weights(model):
    history, other = model.fit(2, pause_every=2), Model()
    other.fit(2)
    assert [(x["epoch"], x["step"]) for x in history] == [(1, 2), (1, 3), (2, 5), (2, 6)]
    np.testing.assert_equal(dict(model.trainer.parameters), dict(other.trainer.parameters))


@pytest.mark.parametrize(
    ("options", "epochs", "best"),
    [({"goal": "min"}, 5, 3), ({"goal": "min", "min_delta": 1.5}, 3, 1), ({"goal": "max"}, 4, 2)],
)
def test_early_stopping_waits_its_patience_and_restores_the_best(model, options, epochs, best):
    weights = []

    def score(pause):
        pause.history[-1]["score"] = np.float32([3, 4, 2, np.nan, 2, 0][len(weights)])
        weights.append(dict(pause.trainer.parameters))

    stop = EarlyStopping("score", patience=2, restore_best=True, **options)
    assert len(model.fit(6, callbacks=[score, stop])) == epochs
    np.testing.assert_equal(dict(model.trainer.parameters), weights[best - 1])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"callbacks": [EarlyStopping("auc")]}, r"'auc', but fit has only \['loss', 'val_auc'\]"),
        ({"callbacks": [EarlyStopping]}, "a callback is a Callback or a function"),
        ({"validation": None}, "was given none"),
        ({"validation": {"x": [[1, 2, 3]]}}, "no column 'words'"),
        ({"pause_every": 0}, "pause_every"),
    ],
)
def test_wrong_options_are_refused_before_any_training(model, options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        model.fit(1, **options)
    assert model.trainer.global_step == 0


def test_a_callback_may_export_but_not_assign(model, tmp_path):
    model.fit(1, callbacks=[lambda pause: pause.trainer.export(tmp_path, model.p)])
    np.testing.assert_equal(dict(hr.load(tmp_path).parameters), dict(model.trainer.parameters))
    with pytest.raises(RuntimeError, match="a callback may evaluate"):
        model.fit(1, callbacks=[lambda pause: pause.trainer.parameters.set("centre", [0, 0, 0])])


def test_predictions_are_in_order_and_need_no_labels(model):
    table, words = model.trainer.parameters["table"], [sample[0] for sample in TRAIN]
    rows = model.trainer.predict({"words": words}, model.rows, batch_size=4)
    assert rows.recursive_sequence_lengths() == [list(map(len, words))]
    np.testing.assert_array_equal(rows.data, table[[word for bag in words for word in bag]])
    [p] = model.trainer.predict([sample[:2] for sample in TRAIN], [model.p], batch_size=4)
    np.testing.assert_allclose(p[::-1], model.trainer.predict(TRAIN[::-1], model.p), 1e-5)
    with pytest.raises(hr.ProgramError, match=r"has 1 for 21 samples.*use evaluate"):
        model.trainer.predict(TRAIN, model.loss)


def test_a_constant_that_only_an_output_needs_is_exported(model, tmp_path):
    with hr.program_guard(model.program, model.program.startup):
        scaled = model.p * hr.layers.create_global_var([1], 3.0, "float32", persistable=True)
    model.trainer.export(tmp_path, scaled)
    expected = model.trainer.predict(TRAIN, model.p) * 3
    np.testing.assert_array_equal(hr.load(tmp_path).predict(TRAIN), expected)


def shop_model(folder, **options):
    """Its raw columns are integers with its layers' names, so they could pass as feeds."""
    (folder / "rows.csv").write_text("shop,clicked\n7,1\n9,0\n7,1\n")
    shop, clicked = hr.layers.data("shop", [1], dtype="int64"), hr.layers.data("clicked", [1])
    p = hr.layers.embedding(shop, [50, 1])
    trainer = hr.Trainer(hr.layers.mean(hr.layers.square(p - clicked)), hr.optimizer.SGD(0.1))
    fields = {"shop": hr.data.Ids("shop", buckets=50), "clicked": hr.data.Label("clicked")}
    return trainer, p, hr.data.Dataset(folder / "rows.csv", fields, **options)


def test_a_model_that_was_fitted_on_a_file_scores_raw_rows(interpreted, tmp_path):
    trainer, p, rows = shop_model(tmp_path)
    trainer.fit(rows)
    trainer.export(tmp_path / "model", p)
    model, expected = hr.load(tmp_path / "model"), trainer.predict(rows, p)
    np.testing.assert_array_equal(model.predict(tmp_path / "rows.csv"), expected)
    np.testing.assert_array_equal(model.predict({"shop": [9, 7]}), expected[1:])
    for feeds in ([(9,)], {"shop": hr.LoDTensor([[9]])}):
        assert model.predict(feeds) == next(iter(model.parameters.values()))[9]
    model.predict(tmp_path / "rows.csv", to=tmp_path / "p.parquet", keep=["shop"])
    written = pyarrow.parquet.read_table(tmp_path / "p.parquet").to_pydict()
    assert written == {"shop": ["7", "9", "7"], p.name: expected.ravel().tolist()}


def test_every_call_reads_raw_rows_as_the_fitted_ones_were_read(interpreted, tmp_path):
    def shifted(batch):
        return batch | {"shop": 49 - batch["shop"]}

    trainer, p, rows = shop_model(tmp_path, transform=shifted)
    raw = {"shop": [7, 9, 7], "clicked": [1, 0, 1]}
    trainer.export(tmp_path / "model", p, dataset=rows)
    untrained = hr.load(tmp_path / "model").predict(raw, transform=shifted)
    np.testing.assert_array_equal(untrained, trainer.predict(rows, p))

    [entry] = trainer.fit(rows, validation=raw)
    assert trainer.evaluate(rows) == trainer.evaluate(raw) == {"loss": entry["val_loss"]}
    np.testing.assert_array_equal(trainer.predict(raw, p), trainer.predict(rows, p))


def test_a_script_that_resumes_from_any_checkpoint_sees_and_writes_the_same(interpreted, tmp_path):
    job = {"job_dir": tmp_path / "job", "checkpoint_seconds": 0, "keep_checkpoints": 1000}
    expected = whole_script(tmp_path, **job)
    exports = {name: files(tmp_path / name) for name in ("early", "final")}
    assert exports["early"] != exports["final"]
    for checkpoint in sorted((tmp_path / "job").rglob("[0-9]" * 6), reverse=True):
        shutil.rmtree(tmp_path / "final")
        kept = set(checkpoint.parent.glob("[0-9]*"))
        np.testing.assert_equal(whole_script(tmp_path, **job), expected)
        assert {name: files(tmp_path / name) for name in exports} == exports
        for later in {*checkpoint.parent.glob("[0-9]*")} - kept | {checkpoint}:
            shutil.rmtree(later)


def test_a_callbacks_state_comes_back_when_its_fit_is_replayed(interpreted, tmp_path):
    for _ in range(2):
        model, counter = Model(job_dir=tmp_path), Counter()
        with model.trainer:
            model.fit(2, callbacks=[counter])
        assert counter.state == [3, 6]


SCRIPT = """
    import sys
    from pathlib import Path

    import headrace as hr
    from support import jobs, shipping

    shipping.interpret()
    jobs.report(shipping.launched_script(Path(sys.argv[1]), jobs.pause))
"""


@pytest.mark.long
@pytest.mark.parametrize("trainers", [2, 3])
def test_a_launch_that_loses_a_trainer_ships_what_one_process_does(interpreted, tmp_path, trainers):
    """Neither number divides the 101 samples that are evaluated, and each must count once."""
    alone, launched = tmp_path / "alone", tmp_path / "launched"
    [expected] = run(tmp_path, SCRIPT.replace("jobs.pause", "str"), alone).results()
    options = ["--checkpoint-seconds", "0"]
    with Job(tmp_path, SCRIPT, launched, trainers=trainers, pservers=2, options=options) as job:
        job.reach("trained on")
        early = files(launched / "early")
        job.admin("checkpoint")
        job.process("trainer", 1).kill()
        job.resume("trained on")
        first, *others = job.wait().results()

    np.testing.assert_equal(others, [first] * (trainers - 1))
    assert files(launched / "early") == early
    assert files(launched / "untrained") == files(alone / "untrained")
    assert first["errors"] == expected["errors"]
    assert len(first["errors"]) == 4
    tables = [pyarrow.parquet.read_table(x / "p.parquet") for x in (alone, launched)]
    assert tables[0].schema == tables[1].schema
    assert tables[1]["words"].to_pylist() == [list(sample[0]) for sample in TRAIN]
    assert first["counted"] == expected["counted"]
    assert first["history"] == [pytest.approx(entry, 1e-4) for entry in expected["history"]]
    assert first["scores"] == pytest.approx(expected["scores"], 1e-4)
    for key in ("early", "final"):
        np.testing.assert_allclose(first[key], expected[key], 1e-4)
        np.testing.assert_allclose(hr.load(launched / key).predict(HELD_OUT), first[key], 1e-5)
