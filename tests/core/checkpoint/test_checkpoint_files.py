"""Checkpoints as files: their layout, their limits, and what damage does to them."""

import json
import random
import resource
import shutil
import tempfile
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import headrace as hr
from headrace.core.backends import CPUPlace, backend_for
from headrace.core.checkpoint import manifest, writing
from headrace.core.checkpoint.reading import Checkpoint, Held
from headrace.core.checkpoint.store import Store, find_checkpoint
from headrace.core.scope import DeviceTensor
from headrace.proto.checkpoint_pb2 import Manifest, Piece

from support import training_cases as cases

FIXTURE = Path(__file__).parent / "format-1"


def holding(values, rows=None):
    rows = range(len(values)) if rows is None else rows
    part = values[rows.start : rows.stop : rows.step]
    tensor = DeviceTensor("t", part.shape, part.dtype, backend_for(CPUPlace()))
    tensor.write(part.ravel())
    return Held(tensor, rows, is_table=True)


class Saver:
    """Shards of one tensor, saved as servers save them."""

    def __init__(self, folder, values, shards):
        self.store, self.values = Store(folder / "checkpoints" / "model-0"), values
        self.held = [holding(values, rows) for rows in shards]
        self.writers = [writing.ShardWriter(k, {"t": held}) for k, held in enumerate(self.held)]

    def save(self, keep=2):
        for held in self.held:
            held.tensor.write(holding(self.values, held.rows).tensor.read())
        serial, parts = self.store.begin(), []
        for k, writer in enumerate(self.writers):
            parts += writer.snapshot(self.store.draft(serial), None if k else b"")()
        tensor = {"name": "t", "dtype": self.values.dtype.name, "shape": self.values.shape}
        self.store.commit(serial, Manifest(model={"tensors": [tensor]}, parts=parts), keep)
        return self.store.path(serial)


def loaded(path, like, rows=None):
    held = holding(np.zeros_like(like), rows)
    Checkpoint(path).load({"t": held})
    return np.asarray(held.tensor)


def layout(rng, height):
    shards = rng.randint(1, min(5, height))
    if rng.random() < 0.5:
        return [range(k, height, shards) for k in range(shards)]
    cuts = [0, *sorted(rng.sample(range(1, height), shards - 1)), height]
    return list(map(range, cuts, cuts[1:]))


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_loads_from_any_other_through_patches(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writing, "PART_BYTES", 400)
    monkeypatch.setattr(writing, "_SMALLEST_PATCHED", 100)
    rng = random.Random(seed)
    height, dtype = rng.randint(1, 150), rng.choice(["float32", "float64", "int64"])
    values = np.arange(height * 3).reshape(height, 3).astype(dtype)
    saver = Saver(tmp_path, values, layout(rng, height))
    for _ in range(6):
        values[rng.sample(range(height), rng.choice([0, 1, height // 8, height]))] *= -1
        path = saver.save(rng.choice([1, 2, 3]))
        for rows in layout(rng, height):
            np.testing.assert_array_equal(loaded(path, values, rows), values[list(rows)])


def test_a_large_table_is_saved_by_its_changed_rows_in_parts_of_bounded_size(tmp_path):
    values = np.ones((600_000, 8), np.float32)
    saver = Saver(tmp_path, values, [range(len(values))])
    for _ in range(4):
        values[::1000] += 1
        known = {path.stat().st_ino for path in tmp_path.rglob("*.safetensors")}
        saved = saver.save()
    files = [path.stat() for path in saved.glob("*.safetensors")]
    assert max(file.st_size for file in files) < writing.PART_BYTES + 4096
    assert sum(file.st_size for file in files if file.st_ino not in known) < values.nbytes / 100

    older, newer = ({p.stat().st_ino for p in path.iterdir()} for path in saver.store.whole())
    assert not older & newer  # So one damaged file leaves a checkpoint to fall back to.
    shutil.copytree(saved, tmp_path / "copy")
    shutil.rmtree(saver.store.folder)
    np.testing.assert_array_equal(loaded(tmp_path / "copy", values), values)


def train(job_dir, steps, first=0, **options):
    adam = cases.OPTIMIZERS["adam"]
    trainer, feed = cases.start(cases.counting, adam, job_dir=job_dir, **options)
    with trainer:
        for step in range(first, steps):
            trainer.step(feed(cases.samples(4, step)))
    return dict(trainer.parameters)


@cache
def expected(steps):
    return train(None, steps)


@cache
def two_saves(folder):
    train(folder, 1)
    train(folder, 2)
    return folder


@pytest.fixture
def store(tmp_path, interpreted):
    """It has checkpoints of steps 1 and 2."""
    shutil.copytree(two_saves(tmp_path.parent / "two-saves"), tmp_path, dirs_exist_ok=True)
    return Store(tmp_path / "checkpoints" / "model-0")


def test_parts_are_plain_safetensors(tmp_path, store):
    arrays = safetensors.numpy.load_file(store.path(2) / "shard-0-0.safetensors")
    np.testing.assert_array_equal(arrays["table[0:12:1]"], expected(2)["table"])


@pytest.mark.parametrize("keep", [1, 3])
def test_the_user_sets_how_many_stay(tmp_path, store, keep):
    for steps in (3, 4):
        train(tmp_path, steps, keep_checkpoints=keep)
    assert [Checkpoint(path).manifest.step for path in store.whole()] == [2, 3, 4][-keep:]


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["manifest.json", "journal.pb", "shard-0-0.safetensors"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_falls_back_loudly(tmp_path, store, capsys, name, harm):
    harm(store.path(2) / name)
    capsys.readouterr()
    np.testing.assert_equal(train(tmp_path, 3), expected(3))
    said = capsys.readouterr().err
    assert f"{store.path(2)} is damaged: {name}" in said
    assert "falling back to step 1" in said


def test_with_no_sound_checkpoint_a_job_does_not_start_from_nothing(tmp_path, store):
    for path in store.whole():
        flip(path / "shard-0-0.safetensors")
    for _ in range(2):
        with pytest.raises(hr.CheckpointError, match="no sound one"):
            train(tmp_path, 3)


def test_a_save_that_was_cut_short_is_no_checkpoint(tmp_path, store, capsys):
    store.path(2).rename(store.draft(2))
    capsys.readouterr()
    np.testing.assert_equal(train(tmp_path, 3), expected(3))
    assert "resuming at step 1" in capsys.readouterr().err
    assert not list(store.folder.glob("*.partial"))


@contextmanager
def no_file_larger_than(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("seconds", [0, None])
def test_a_save_that_finds_no_room_is_an_error_and_harms_no_other(tmp_path, store, capsys, seconds):
    with no_file_larger_than(500), pytest.raises(hr.CheckpointError, match="cannot write a checkp"):
        train(tmp_path, 6, keep_checkpoints=1, checkpoint_seconds=seconds)
    assert sorted(path.name for path in store.folder.iterdir()) == ["000001", "000002"]
    np.testing.assert_equal(train(tmp_path, 3), expected(3))


def test_training_can_go_on_after_a_failed_save(tmp_path, interpreted):
    trainer, feed = cases.start(
        cases.counting, cases.OPTIMIZERS["adam"], job_dir=tmp_path, checkpoint_seconds=0
    )
    with trainer:
        with no_file_larger_than(500), pytest.raises(hr.CheckpointError):
            list(map(trainer.step, (feed(cases.samples(4, step)) for step in count())))
        steps = trainer.global_step + 1
        trainer.step(feed(cases.samples(4, steps - 1)))
    np.testing.assert_equal(train(tmp_path, steps), train(None, steps))


def test_no_checkpoint_builds_on_the_files_of_one_that_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SMALLEST_PATCHED", 1)
    values = np.zeros((9, 2), np.float32)
    saver = Saver(tmp_path, values, [range(9)])
    serial = saver.store.begin()
    saver.writers[0].snapshot(saver.store.draft(serial), b"")()
    saver.store.discard(serial)
    for row in range(2):
        values[row] = 1
        np.testing.assert_array_equal(loaded(saver.save(), values), values)


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path, store):
    path = store.path(2) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": manifest.FORMAT + 1}))
    with pytest.raises(hr.CheckpointError, match="upgrade"):
        train(tmp_path, 3)
    assert path.exists()


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def test_a_mutated_manifest_gives_a_clean_error_or_the_same_weights(tmp_path, store):
    """Its checksum is made to match, so the mutation gets past that."""
    rng, path, saved = random.Random(0), store.path(2) / "manifest.json", expected(2)
    original, refused = path.read_text(), 0
    strays = [0, -1, "7", str(2**63), "../../token", "", None, [], {}, True, 1.5, ["1"] * 70]
    for _ in range(300):
        content = json.loads(original)["checkpoint"]
        tree, key = rng.choice(list(places(content)))
        if rng.random() < 0.2:
            del tree[key]
        else:
            tree[key] = rng.choice(strays)
        envelope = {"format": 1, "sha256": manifest._checksum(content), "checkpoint": content}
        path.write_text(json.dumps(envelope))
        targets = {name: holding(np.zeros_like(value)) for name, value in saved.items()}
        try:
            Checkpoint(store.path(2)).load(targets)
        except hr.CheckpointError:
            refused += 1
        else:
            np.testing.assert_equal({k: np.asarray(v.tensor) for k, v in targets.items()}, saved)
    assert 100 < refused < 300


def with_a_hash_table(steps, **options):
    def model(*data):
        rows = hr.layers.embedding(
            data[0], [None, 2], param_attr="hashed", admit_after=3, evict_after=2
        )
        return cases.counting(*data) + hr.layers.mean(hr.layers.square(rows - 1.0))

    trainer, feed = cases.start(model, cases.OPTIMIZERS["adam"], **options)
    with trainer:
        for step in range(trainer.global_step, steps):
            trainer.step(feed(cases.samples(4, step)))
    return dict(trainer.parameters) | {"hashed": trainer.parameters["hashed"][range(cases.ROWS)]}


def test_the_stored_checkpoint_of_format_1_opens_whole(interpreted):
    checkpoint = Checkpoint(FIXTURE)
    assert checkpoint.journal().records[0].steps == 5
    kinds = {piece.kind for part in checkpoint.manifest.parts for piece in part.pieces}
    assert kinds == set(Piece.Kind.values())
    cases.assert_same_parameters(with_a_hash_table(8, init_from=FIXTURE), with_a_hash_table(8))


if __name__ == "__main__":  # Writes the fixture. Once a format is released, its fixture stays.
    with tempfile.TemporaryDirectory() as folder:
        with_a_hash_table(5, job_dir=folder)
        shutil.rmtree(FIXTURE)
        shutil.copytree(find_checkpoint(Path(folder)).path, FIXTURE)
