"""`Trainer(init_from=...)`."""

import numpy as np
import pytest

import headrace as hr
from headrace import layers, optimizer

from support import training_cases as cases
from support.jobs import run

ADAM = cases.OPTIMIZERS["adam"]


def towers(features=("user", "item"), rows=6, names=None):
    def model(*data):
        ids = [layers.data(name, [1], dtype="int64") for name in features]
        named = [(names or {}).get(x.name) for x in ids]
        vectors = [
            layers.embedding(x, [rows, 2], True, param_attr=n)
            for x, n in zip(ids, named, strict=True)
        ]
        return layers.mean(layers.square(layers.fc(layers.concat(vectors, 1), 1) - 1.0))

    return model


@pytest.fixture
def monday(tmp_path, interpreted):
    trainer, _ = cases.start(towers(), ADAM, job_dir=tmp_path)
    with trainer:
        trainer.fit({"user": [0, 1, 2, 3], "item": [5, 4, 4, 0]}, batch_size=2)
    return dict(trainer.parameters)


def day(number, **options):
    trainer, _ = cases.start(cases.counting, ADAM, **options)
    with trainer:
        history = [trainer.fit(cases.samples(10, k), 2, 6) for k in number]
    return history[-1], dict(trainer.parameters)


def test_three_daily_jobs_equal_three_fits_in_one(tmp_path, interpreted, capsys):
    day([0], job_dir=tmp_path / "0")
    day([1], job_dir=tmp_path / "1", init_from=tmp_path / "0")
    last = day([2], init_from=next(tmp_path.glob("1/checkpoints/model-0/0*")))
    np.testing.assert_equal(last, day([0, 1, 2]))
    assert "starting at step 8 from" in capsys.readouterr().err


@pytest.mark.long
def test_daily_jobs_may_have_any_topology(tmp_path):
    script = """
        import sys
        from support import training_cases as cases
        from support.jobs import report

        first, count, source = int(sys.argv[1]), int(sys.argv[2]), (sys.argv[3:] or [None])[0]
        trainer, _ = cases.start(cases.sliced, cases.OPTIMIZERS["adam"], init_from=source)
        with trainer:
            for day in range(first, first + count):
                trainer.fit(cases.samples(20, day), 1, 6)
        report(dict(trainer.parameters))
    """
    first = run(tmp_path, script, 0, 1, trainers=1, pservers=3)
    second = run(tmp_path, script, 1, 1, first.job_dir, trainers=2, pservers=2)
    [found] = run(tmp_path, script, 2, 1, second.job_dir).results()
    cases.assert_same_parameters(found, run(tmp_path, script, 0, 3).results()[0])


def test_the_learning_rate_is_that_of_the_new_script(tmp_path, monday):
    trainer, _ = cases.start(towers(), optimizer.Adam(0.0), init_from=tmp_path)
    trainer.step({"user": [1], "item": [1]})
    assert trainer.global_step == 3
    np.testing.assert_equal(dict(trainer.parameters), monday)


@pytest.mark.parametrize(
    ("model", "options", "complaint"),
    [
        (towers(("item", "user")), {}, "automatic names seem to have shifted"),
        (towers(rows=9), {}, r"'embedding_0.w_0' is float32\[9, 2\], but .* float32\[6, 2\]"),
        (towers(rows=4), {"grow": "embedding*"}, r"is float32\[4, 2\]"),
        (towers(names={"user": "u"}), {}, "'u' is in the model, but not in the checkpoint"),
        (towers(("user",)), {}, "'embedding_1.w_0' is in the checkpoint, but not in the model"),
        (towers(), {"skip": ["fc_9*"]}, "'fc_9\\*' matches nothing"),
        (towers(), {"rename": {"nothing": "fc_0.w_0"}}, "checkpoint has no 'nothing'"),
    ],
)
def test_a_mismatch_is_an_error(tmp_path, monday, model, options, complaint):
    with pytest.raises(hr.CheckpointError, match=complaint):
        cases.start(model, ADAM, init_from=tmp_path, **options)


def test_two_heads_that_have_changed_places_are_an_error(tmp_path, interpreted):
    def heads(*labels):
        def model(*data):
            x = layers.data("features", [2])
            errors = [layers.fc(x, 1) - layers.data(label, [1]) for label in labels]
            return layers.mean(layers.square(layers.concat(errors, 1)))

        return model

    with cases.start(heads("click", "like"), job_dir=tmp_path)[0] as trainer:
        trainer.step({"features": [[1, 2]], "click": [[0]], "like": [[1]]})
    with pytest.raises(hr.CheckpointError, match=r"'fc_0.w_0' led to \['click'\] and now to"):
        cases.start(heads("like", "click"), init_from=tmp_path)
    renamed, _ = cases.start(heads("click", "liked"), init_from=tmp_path)
    np.testing.assert_equal(dict(renamed.parameters), dict(trainer.parameters))


def test_another_optimizer_needs_its_state_skipped(tmp_path, monday):
    with pytest.raises(hr.CheckpointError, match=r"optimizer/.* is in the checkpoint, but not"):
        cases.start(towers(), optimizer.Adagrad(0.1), init_from=tmp_path)
    trainer, _ = cases.start(
        towers(), optimizer.Adagrad(0.1), init_from=tmp_path, skip="optimizer/*"
    )
    np.testing.assert_equal(dict(trainer.parameters), monday)


def test_a_feature_is_added_in_front_with_rename_skip_and_grow(tmp_path, monday, capsys):
    model = towers(("hour", "user", "item"), rows=8)
    fresh = dict(cases.start(model, ADAM)[0].parameters)
    trainer, _ = cases.start(
        model,
        ADAM,
        init_from=tmp_path,
        rename={"embedding_0.w_0": "embedding_1.w_0", "embedding_1.w_0": "embedding_2.w_0"},
        skip=["embedding_0.w_0", "fc_0.w_0"],
        grow=["embedding_*"],
    )
    expected = {name: value.copy() for name, value in fresh.items()}
    expected["embedding_1.w_0"][:6] = monday["embedding_0.w_0"]
    expected["embedding_2.w_0"][:6] = monday["embedding_1.w_0"]
    expected["fc_0.b_0"] = monday["fc_0.b_0"]
    np.testing.assert_equal(dict(trainer.parameters), expected)
    said = capsys.readouterr().err
    assert "loaded 3 parameters" in said
    assert "embedding_2.w_0 keeps its first 6 rows" in said
    assert "starting afresh: embedding_0.w_0, fc_0.w_0" in said


def test_optimizer_state_follows_a_renamed_parameter(tmp_path, monday):
    rename = {"embedding_0.w_0": "u"}
    moved, _ = cases.start(towers(names={"user": "u"}), ADAM, init_from=tmp_path, rename=rename)
    same, _ = cases.start(towers(), ADAM, init_from=tmp_path)
    for trainer in (moved, same):
        trainer.step({"user": [1], "item": [1]})
    np.testing.assert_equal(list(moved.parameters.values()), list(same.parameters.values()))


def test_a_source_with_no_checkpoint_is_an_error(tmp_path, interpreted):
    for path, complaint in [(tmp_path, "holds no checkpoint"), (tmp_path / "x", "no folder")]:
        with pytest.raises(hr.CheckpointError, match=complaint):
            cases.start(towers(), init_from=path)
