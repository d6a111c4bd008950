"""`Trainer` in one process."""

import re

import numpy as np
import pandas as pd
import pytest

import headrace as hr
from headrace import layers

from support import training_cases as cases
from support.training_cases import samples, start

DATA = samples(21)
WORDS, X, LABELS = map(list, zip(*DATA, strict=True))


def line():
    x, y = layers.data("x", [2]), layers.data("y", [1])
    return layers.mean(layers.square_error_cost(layers.fc(x, 1, param_attr="w", bias_attr="b"), y))


def fitted(data=DATA, seed=0, fits=(2,), **options):
    trainer, _ = start(cases.mean, seed=seed)
    for epochs in fits:
        trainer.fit(data, epochs=epochs, batch_size=8, **options)
    return dict(trainer.parameters)


def test_a_step_returns_the_loss_and_moves_against_its_gradient():
    x, y = np.array([[1.0, 2.0], [3.0, -1.0]]), np.array([[1.0], [0.0]])
    with hr.Trainer(line(), hr.optimizer.SGD(0.1)) as trainer:
        w = trainer.parameters["w"]
        error = x @ w - y
        loss = trainer.step({"x": x, "y": y})
    assert type(loss) is float
    assert loss == pytest.approx((error**2).mean(), 1e-5)
    np.testing.assert_allclose(trainer.parameters["w"], w - 0.1 * x.T @ error, 1e-5)
    assert (trainer.rank, trainer.world_size, trainer.global_step) == (0, 1, 1)


def test_fit_finds_a_line():
    x = np.random.default_rng(0).normal(size=(64, 2))
    trainer = hr.Trainer(line(), hr.optimizer.SGD(0.3))
    trainer.fit({"x": x, "y": x @ [2, -3] + 1}, epochs=20, batch_size=32, progress=False)
    np.testing.assert_allclose(trainer.parameters["w"].ravel(), [2, -3], atol=0.01)


def test_fit_without_shuffling_is_a_step_on_each_batch_including_the_short_one():
    stepped, feed = start(cases.mean)
    losses = [stepped.step(feed(DATA[k : k + 8])) for k in (0, 8, 16) * 2]
    trainer, _ = start(cases.mean)
    history = trainer.fit(DATA, epochs=2, batch_size=8, shuffle=False)
    np.testing.assert_equal(dict(trainer.parameters), dict(stepped.parameters))
    assert [(entry["epoch"], entry["step"]) for entry in history] == [(1, 3), (2, 6)]
    means = np.reshape(losses, (2, 3)) @ [8, 8, 5] / 21
    assert [entry["loss"] for entry in history] == pytest.approx(means)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: [list(sample) for sample in DATA], id="lists"),
        pytest.param(lambda: iter(DATA), id="iterator"),
        pytest.param(lambda: lambda: iter(DATA), id="reader"),
        pytest.param(lambda: {"label": LABELS, "x": X, "words": WORDS}, id="lists by name"),
        pytest.param(
            lambda: {
                "words": hr.create_lod_tensor(WORDS, [list(map(len, WORDS))]),
                "x": np.array(X),
                "label": np.array(LABELS, np.int32),
            },
            id="arrays by name",
        ),
        pytest.param(
            lambda: pd.DataFrame(
                {"note": "unused", "label": LABELS, "x": X, "words": WORDS}, range(21, 0, -1)
            ),
            id="DataFrame",
        ),
    ],
)
def test_every_form_of_samples_trains_as_tuples_do(make):
    np.testing.assert_equal(fitted(make()), fitted())


def test_the_seed_decides_the_result_and_a_second_fit_trains_on():
    np.testing.assert_equal(fitted(fits=(1, 1)), fitted())
    assert not np.array_equal(fitted(seed=1)["table"], fitted()["table"])
    assert not np.array_equal(fitted(shuffle=False)["table"], fitted()["table"])


def test_progress_shows_loss_speed_and_time_left_on_standard_error(capsys):
    trainer, _ = start(cases.mean)
    capsys.readouterr()
    history = trainer.fit(DATA, epochs=2)
    out, err = capsys.readouterr()
    pattern = r"epoch (\d)/2 \[#+\] 100%  loss ([\d.]+)  [\d,]+ samples/s  \d+:\d\d:\d\d left\n"
    assert re.findall(pattern, err) == [(str(e["epoch"]), f"{e['loss']:.4f}") for e in history]
    assert (out, "\r" in err) == ("", False)
    trainer.fit(DATA, progress=False)
    assert capsys.readouterr() == ("", "")


def test_parameters_are_read_only_copies_in_creation_order_and_are_set_by_name():
    trainer = hr.Trainer(line(), hr.optimizer.SGD(0.0))
    parameters = trainer.parameters
    assert list(parameters) == ["w", "b"]
    before = parameters["b"]
    parameters["w"], parameters["b"] = [[2], [3]], np.array([1.0])
    assert trainer.step({"x": [[1, 1]], "y": [[4]]}) == 4
    assert before == 0
    with pytest.raises(ValueError, match="read-only"):
        parameters["w"][0] = 5
    with pytest.raises(KeyError, match="'v'; there are w, b"):
        parameters["v"] = [1]
    with pytest.raises(ValueError, match=r"set\(w\).*\[2, 1\].*\[1, 2\]"):
        parameters["w"] = [[1, 2]]


def test_a_notebook_cell_that_is_run_again_trains_the_same_model_again():
    def cell():
        trainer = hr.Trainer(cases.lstm(*cases.inputs()), cases.OPTIMIZERS["sgd"])
        trainer.fit(DATA)
        return list(trainer.parameters.values()), trainer.evaluate(DATA)

    np.testing.assert_equal(cell(), cell())


def test_trainers_of_one_loss_leave_its_program_and_each_other_alone():
    loss = line()
    printed = str(hr.default_main_program())
    first, second = (hr.Trainer(loss, hr.optimizer.SGD(0.1)) for _ in range(2))
    first.step({"x": [[1, 1]], "y": [[4]]})
    assert (first.parameters["b"] != 0, second.parameters["b"] == 0) == (True, True)
    assert str(hr.default_main_program()) == printed


@pytest.mark.parametrize(
    ("data", "options", "complaint"),
    [
        ([], {}, "no samples"),
        ([*DATA, DATA[0][:2]], {}, r"sample 21 must have one field each for \(words, x, label\)"),
        ({"words": WORDS, "x": X}, {}, "no column 'label'"),
        ({"words": WORDS, "x": X, "label": LABELS[1:]}, {}, "one length"),
        ({"words": WORDS, "x": X, "label": ["good"] * 21}, {}, "label.*'good'"),
        ({"words": WORDS, "x": X, "label": [0.5] * 21}, {}, "label.*0.5"),
        ([([12], X[0], 0)], {}, r"(?s)table.*12.*training_cases\.py"),
        (DATA, {"batch_size": 0}, "batch_size"),
        (DATA, {"epochs": 1.5}, "epochs"),
    ],
)
def test_a_wrong_fit_names_the_cause_and_changes_nothing(data, options, complaint):
    trainer, _ = start(cases.mean)
    before = dict(trainer.parameters)
    with pytest.raises(ValueError, match=complaint):
        trainer.fit(data, **options)
    np.testing.assert_equal(dict(trainer.parameters), before)
    assert trainer.global_step == 0


def test_a_wrong_trainer_says_what_it_takes():
    loss, sgd = line(), hr.optimizer.SGD(0.1)
    with pytest.raises(TypeError, match="the loss, a Variable, and then an optimizer"):
        hr.Trainer(sgd, loss)
    with pytest.raises(hr.ProgramError, match=r"one number.*layers\.mean"):
        hr.Trainer(layers.fc(layers.data("z", [2]), 1), sgd)
    with pytest.raises(ValueError, match="'abacus'"):
        hr.Trainer(loss, sgd, device="abacus")


def test_a_closed_trainer_refuses_to_train():
    with hr.Trainer(line(), hr.optimizer.SGD(0.1)) as trainer:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        trainer.step({"x": [[1, 1]], "y": [[4]]})
