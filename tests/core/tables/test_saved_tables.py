"""Hash tables in checkpoints, exports and files of weights, in one process."""

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal, assert_equal

import headrace as hr
from headrace import layers
from headrace.core.checkpoint import writing
from headrace.core.checkpoint.store import find_checkpoint
from headrace.core.saving import saved
from headrace.core.tables import stored
from headrace.deploy.inspection import inspect
from headrace.trainer import model

from support.hashed import LIMITS, POOL, contents, samples, start, take_steps

FREE = {"free": {}}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 40_000)
    monkeypatch.setattr(writing, "_SMALLEST_PATCHED", 4000)
    monkeypatch.setattr(saved, "STRETCH_BYTES", 20_000)
    monkeypatch.setattr(stored, "_KEYS_AT_ONCE", 1500)


def run(steps, *args, **options):
    """Large steps fill the tables, and small ones then change a few rows. Each is saved."""
    trainer, feed, _ = start(*args, **options)
    with trainer:
        for step in range(steps):
            take_steps(trainer, feed, [step], 150 if step % 8 < 2 else 3)
            trainer._group._save_now()
    return contents(trainer.parameters)


def test_a_job_that_resumes_from_patches_ends_with_the_bits_of_one_that_never_stopped(tmp_path):
    run(6, job_dir=tmp_path)
    pieces = [x for part in find_checkpoint(tmp_path).manifest.parts for x in part.pieces]
    assert {x.tensor for x in pieces if x.is_patch} == set(LIMITS)
    expected = run(12)
    assert_equal(run(12, job_dir=tmp_path), expected)
    listed = {x["name"]: x["rows"] for x in inspect(tmp_path)[-1]["tensors"] if "rows" in x}
    assert listed == {name: len(expected[name]) for name in LIMITS}


def test_a_checkpoint_writes_little_more_than_the_rows_that_have_changed(tmp_path):
    trainer, feed, _ = start(FREE, job_dir=tmp_path, keep_checkpoints=9)
    with trainer:
        trainer.parameters["free"][POOL] = 1
        for step in range(5):
            take_steps(trainer, feed, [step], 3)
            trainer._group._save_now()
    files = [path.stat() for path in find_checkpoint(tmp_path).path.glob("shard-*")]
    fresh = sum(file.st_size for file in files if file.st_nlink == 1)
    assert fresh < sum(file.st_size for file in files) / 20


def test_an_assignment_between_two_checkpoints_is_saved_and_is_not_repeated(tmp_path):
    def script(steps, **options):
        trainer, feed, _ = start(FREE, **options)
        with trainer:
            table, seen = trainer.parameters["free"], []
            for step in range(steps):
                take_steps(trainer, feed, [step], 3 if step else 150)
                if step == 3:
                    table[POOL[:50]] = table[POOL[:50]] + 1
                seen.append(len(table))
                trainer._group._save_now()
            return seen, contents(trainer.parameters)

    script(5, job_dir=tmp_path)
    assert_equal(script(7, job_dir=tmp_path), script(7))


def test_other_limits_are_another_model_but_may_start_from_this_one(tmp_path):
    before = run(2, FREE, job_dir=tmp_path)
    capped = {"small": {"max_rows": 2048}}
    with pytest.raises(hr.CheckpointError, match="the model has changed"):
        start({"free": capped["small"]}, job_dir=tmp_path)
    options = {"init_from": tmp_path, "rename": {"free": "small"}, "skip": "optimizer/*"}
    trainer, feed, _ = start(capped, hr.optimizer.Adagrad(0.1), **options)
    assert_array_equal(trainer.parameters["small"].ids(), before["free@ids"])
    assert_array_equal(trainer.parameters["small"][before["free@ids"]], before["free"])
    take_steps(trainer, feed, [0])
    assert len(trainer.parameters["small"]) == 2048


def test_a_matrix_may_grow_into_a_hash_table_but_not_the_reverse(tmp_path):
    for name, height in (("table", None), ("matrix", 9)):
        trainer, feed, _ = start(FREE, height=height, job_dir=tmp_path / name)
        with trainer:
            trainer.step(feed([([1, 2], [3, 8], [1.0])]))
    matrix = trainer.parameters["free"]
    table = start(FREE, init_from=tmp_path / "matrix", grow="free")[0].parameters["free"]
    assert_array_equal(table[table.ids()], matrix)
    with pytest.raises(hr.CheckpointError, match=r"is float32\[None, 4\], but .*\[9, 4\]"):
        start(FREE, init_from=tmp_path / "matrix")
    with pytest.raises(hr.CheckpointError, match=r"is float32\[9, 4\], but .*\[None, 4\]"):
        start(FREE, height=9, init_from=tmp_path / "table", grow="free")


@pytest.fixture
def exported(tmp_path):
    trainer, feed, score = start()
    take_steps(trainer, feed, range(4))
    trainer.export(tmp_path / "model", score)
    return trainer, feed, score


@pytest.mark.parametrize("in_files", [False, True])
def test_an_export_scores_known_and_unknown_ids_as_the_trainer_does(
    exported, in_files, tmp_path, monkeypatch
):
    trainer, _, score = exported
    if in_files:
        monkeypatch.setattr(model, "MOST_TABLE_BYTES", 0)
    loaded, data = hr.load(tmp_path / "model"), samples(50, seed=99)
    assert max(path.stat().st_size for path in tmp_path.glob("model/weights-*")) < 21_000
    trainer.parameters["free"][POOL[0]] = 1
    trainer.export(tmp_path / "model", score)  # The files that are in use may go.
    trainer.parameters["free"][POOL[0]] = loaded.parameters["free"][POOL[0]]
    assert_array_equal(loaded.predict([x[:2] for x in data]), trainer.predict(data, score))
    assert_equal(contents(loaded.parameters), contents(trainer.parameters))
    if in_files:
        with pytest.raises(hr.ProgramError, match="cannot be changed"):
            loaded.parameters["free"][1] = 0


@pytest.mark.parametrize("in_files", [False, True])
def test_an_empty_table_can_be_saved_and_exported(in_files, tmp_path, monkeypatch):
    if in_files:  # As beside a large one.
        monkeypatch.setattr(model, "MOST_TABLE_BYTES", -1)
    trainer, _, score = start()
    trainer.export(tmp_path / "model", score)
    trainer.parameters.save(tmp_path / "file")
    assert trainer.parameters.load(tmp_path / "file") == list(trainer.parameters)
    assert hr.io.read_weights(tmp_path / "model")["free"].shape == (0, 4)
    loaded = hr.load(tmp_path / "model")
    assert loaded.predict([([1], [2, 3])]).tolist() == [[0]]
    litter = [np.ones(5 * 4, "float32") for _ in range(8)]
    del litter  # NumPy hands this memory out next.
    assert not loaded.parameters["free"][np.arange(5)].any()


@pytest.mark.parametrize("name", ["model", "weights.safetensors"])
def test_loading_weights_replaces_the_rows_of_a_table(exported, name, tmp_path):
    trainer, feed, _ = exported
    trainer.parameters.save(tmp_path / "weights.safetensors")
    before = contents(trainer.parameters)
    take_steps(trainer, feed, [7])
    trainer.parameters.load(tmp_path / name)
    assert_equal(contents(trainer.parameters), before)
    arrays = hr.io.read_weights(tmp_path / name)
    assert_array_equal(arrays["free"], trainer.parameters["free"][arrays["free@ids"]])
    assert len(arrays["free"]) == len(before["free"])


def test_a_file_that_lists_an_id_twice_is_refused_and_changes_nothing(exported, tmp_path):
    trainer, before = exported[0], contents(exported[0].parameters)
    twice = {"free": np.ones((2, 4), "float32"), "free@ids": np.array([7, 7])}
    safetensors.numpy.save_file(twice, tmp_path / "file")
    with pytest.raises(hr.ProgramError, match="'free@ids' is not a distinct int64"):
        trainer.parameters.load(tmp_path / "file", partial=True)
    assert_equal(contents(trainer.parameters), before)


def test_onnx_refuses_a_hash_table_by_its_line(exported, tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(hr.ProgramError, match="looks ids up in a hash table"):
        hr.io.export_onnx(tmp_path / "model", tmp_path / "model.onnx")


def test_an_executors_table_is_saved_with_its_optimizer_state(tmp_path):
    rows = layers.embedding(layers.data("ids", [1], dtype="int64"), [None, 2], param_attr="table")
    hr.optimizer.Adagrad(0.1).minimize(layers.mean(rows))
    executor, feed, ends = hr.Executor(), {"ids": POOL[:9, None]}, []
    executor.run(hr.default_startup_program())
    executor.run(feed=feed)
    hr.io.save_persistables(executor, tmp_path)
    hr.io.save_params(executor, tmp_path)  # The state that is there stays.
    for _ in range(2):
        executor.run(feed={"ids": POOL[5:12, None]})
        ends.append(contents(hr.Parameters()))
        hr.io.load_persistables(executor, tmp_path)
    assert_equal(*ends)
    with hr.scope_guard(hr.Scope()), pytest.raises(hr.ProgramError, match="run the startup"):
        hr.io.load_params(executor, tmp_path)
