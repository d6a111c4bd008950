"""Files of weights and exported models, whole and damaged."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import headrace as hr
from headrace import io, layers
from headrace.core.saving import folder as folders

pytestmark = pytest.mark.usefixtures("interpreted")
X = np.array([[1, 2], [3, -1]], np.float32)


class Model:
    def __init__(self, width=3, seed=1):
        self.program, self.executor = hr.Program(), hr.Executor()
        with hr.program_guard(self.program, hr.Program()), hr.unique_name.guard():
            x, y = layers.data("x", [2]), layers.data("y", [1])
            self.hidden = layers.fc(x, width, param_attr="z", bias_attr="m")
            self.out = layers.fc(layers.dropout(self.hidden, 0.5), 1, param_attr="a", bias_attr="b")
            hr.optimizer.Adam(0.1).minimize(layers.mean(layers.square_error_cost(self.out, y)))
        self.program.startup.random_seed = seed
        self.executor.run(self.program.startup)
        self.parameters = hr.Parameters(self.program)

    def train(self):
        hr.Executor().run(self.program, {"x": X, "y": [[1], [0]]})
        return dict(self.parameters)

    def export(self, folder):
        io.save_inference_model(folder, ["x"], [self.out], self.executor, self.program)

    def expected(self):
        p = self.parameters
        return (X @ p["z"] + p["m"]) * 0.5 @ p["a"] + p["b"]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("headrace.core.saving.saved.STRETCH_BYTES", 16)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_parameters_keep_their_order_in_a_file_that_the_library_reads(tmp_path):
    model, path = Model(), tmp_path / "new folder" / "w.safetensors"
    saved = model.train()
    model.parameters.save(path)
    assert list(io.read_weights(path)) == ["z", "m", "a", "b"]
    np.testing.assert_equal(safetensors.numpy.load_file(path), saved)
    model.train()
    model.parameters.load(path)
    np.testing.assert_equal(dict(model.parameters), saved)


def test_a_file_from_elsewhere_with_other_names_loads_only_if_partial(tmp_path):
    model, path = Model(), tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"m": np.ones(3, "f4"), "other": np.ones(1, "f2")}, path)
    with pytest.raises(hr.ModelFileError, match=r"'z' is in the model, but not.*'other' is there"):
        model.parameters.load(path)
    assert model.parameters.load(path, partial=True) == ["m"]
    assert model.parameters["m"].tolist() == [1, 1, 1]


def test_persistables_carry_the_optimizer_into_a_new_scope(tmp_path, small_parts):
    model = Model()
    model.train()
    io.save_persistables(model.executor, tmp_path, model.program)
    expected = model.train()
    with hr.scope_guard(hr.Scope()):
        io.load_persistables(model.executor, tmp_path, model.program)
        model.parameters = hr.Parameters(model.program)
        np.testing.assert_equal(model.train(), expected)


def test_variables_that_are_saved_to_one_folder_in_turn_all_stay(tmp_path):
    model = Model()
    for names in (["z", "m"], ["a", "b", "m"]):
        io.save_vars(model.executor, tmp_path, model.program, names)
    saved = dict(model.parameters)
    model.train()
    io.load_params(model.executor, tmp_path, model.program)
    np.testing.assert_equal(dict(model.parameters), saved)


def test_an_inference_model_is_pruned_for_test_and_runs_in_a_new_scope(tmp_path, small_parts):
    model = Model()
    model.train()
    model.export(tmp_path)
    assert list(io.read_weights(tmp_path)) == ["z", "m", "a", "b"]
    assert not any(b"test_files" in content for content in files(tmp_path).values())
    with hr.scope_guard(hr.Scope()):
        program, feeds, fetches = io.load_inference_model(tmp_path, model.executor)
        [found] = model.executor.run(program, {feeds[0]: X}, fetches)
    np.testing.assert_allclose(found, model.expected(), 1e-5)


def test_an_inner_variable_can_be_fed_and_a_missing_feed_is_named(tmp_path):
    model = Model()
    io.save_inference_model(tmp_path, [model.hidden.name], model.out, hr.Executor(), model.program)
    assert list(io.read_weights(tmp_path)) == ["a", "b"]
    assert hr.load(tmp_path).predict([([0, 0, 0],)]) == 0
    with pytest.raises(hr.ProgramError, match=r"need \['x'\], but only \['y'\]"):
        io.save_inference_model(tmp_path, ["y"], model.out, hr.Executor(), model.program)


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path, small_parts):
    model = Model()
    model.export(tmp_path / "old")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    model.train()
    model.export(tmp_path / "old"), model.export(tmp_path / "new")
    assert files(tmp_path / "old") == files(tmp_path / "new") | {"notes.txt": b"mine"}


def test_the_earlier_export_is_whole_at_every_moment_and_after_a_full_disk(
    tmp_path, small_parts, monkeypatch
):
    model = Model()
    model.export(tmp_path)
    before, weights, replace = files(tmp_path), dict(model.parameters), Path.replace
    model.train()

    def checked_replace(draft, target):
        saved = folders.ModelFolder(tmp_path)
        np.testing.assert_equal({name: saved.read(name) for name in weights}, weights)
        if target.name == folders.MANIFEST:
            raise OSError(28, os.strerror(28))
        replace(draft, target)

    monkeypatch.setattr(Path, "replace", checked_replace)
    with pytest.raises(hr.ModelFileError, match=r"cannot write .*headrace\.json: No space"):
        model.export(tmp_path)
    assert files(tmp_path) == before


DAMAGES = {
    "cut short": lambda path, content: path.write_bytes(content[:-3]),
    "emptied": lambda path, content: path.write_bytes(b""),
    "flipped": lambda path, content: path.write_bytes(content[:-1] + bytes([content[-1] ^ 1])),
    "deleted": lambda path, content: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_file_is_named_and_leaves_the_weights_alone(tmp_path, small_parts, damage):
    model, single = Model(), tmp_path / "saved" / "weights.safetensors"
    model.export(tmp_path / "model"), model.parameters.save(single)
    weights = model.train()
    for path in [*(tmp_path / "model").iterdir(), single]:
        content = path.read_bytes()
        DAMAGES[damage](path, content)
        load = partial(io.load_params, model.executor, main_program=model.program)
        if path != single:
            load = partial(io.load_inference_model, executor=model.executor)
        with pytest.raises(hr.ModelFileError, match=path.name):
            load(path.parent)
        if path.suffix == ".safetensors":
            with pytest.raises(hr.ModelFileError, match=path.name):
                model.parameters.load(path.parent)
        np.testing.assert_equal(dict(model.parameters), weights)
        path.write_bytes(content)


def test_another_models_file_names_each_misfit_and_leaves_the_weights_alone(tmp_path):
    Model(width=4).export(tmp_path)
    model = Model(seed=2)
    weights = model.train()
    misfit = r"does not fit the model: 'z' is float32\[2, 4\] there, but float32\[2, 3\].*'m'"
    with pytest.raises(hr.ModelFileError, match=misfit):
        io.load_params(model.executor, tmp_path, model.program)
    with pytest.raises(hr.ModelFileError, match=misfit):
        model.parameters.load(tmp_path)
    np.testing.assert_equal(dict(model.parameters), weights)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda e: e.update(format=2), "has format 2, and this Headrace reads up to 1"),
        (lambda e: e["model"]["parts"][0].update(file="../x"), "not the name of a part"),
        (lambda e: e["model"]["tensors"][0].update(shape=[2**40, 3]), "too small for its tensors"),
        (lambda e: e["model"]["parts"][0]["rows"].pop("m"), "lists 0 of the 3 rows of 'm'"),
        (lambda e: e["model"].update(outputs=["nothing"]), "no variable 'nothing'"),
    ],
)
def test_a_manifest_is_not_taken_on_trust(tmp_path, change, complaint):
    Model().export(tmp_path)
    envelope = json.loads((tmp_path / folders.MANIFEST).read_text())
    change(envelope)
    envelope["sha256"] = folders._checksum(envelope["model"])
    (tmp_path / folders.MANIFEST).write_text(json.dumps(envelope))
    with pytest.raises(hr.ModelFileError, match=complaint):
        hr.load(tmp_path)


def test_a_model_in_format_1_still_scores_even_with_windows_line_ends(tmp_path):
    """It is `Model` above, with these weights."""
    folder = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "model")
    manifest = folder / folders.MANIFEST
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    expected = (X @ [[0, 1, 2], [3, 4, 5]] + [0, 1, 2]) * 0.5 @ [[0], [1], [2]]
    np.testing.assert_array_equal(hr.load(folder).predict({"x": X}), expected)


def test_saving_again_keeps_a_private_file_private_and_replaces_no_pipe(tmp_path):
    parameters = Model().parameters
    (tmp_path / "private").touch(0o600)
    parameters.save(tmp_path / "private")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(hr.ProgramError, match="pipe: it is not a regular file"):
        parameters.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
