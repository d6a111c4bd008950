"""The files in which a job records its training, as their readers see them."""

import json
import shutil

import numpy as np
import pytest

import headrace as hr

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
SAMPLES = list(zip(X, X[:, :1], strict=True))


def train(job_dir, epochs, batch_size=10):
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        guess = hr.layers.fc(hr.layers.data("x", [3]), 1)
        loss = hr.layers.mean(hr.layers.square_error_cost(guess, hr.layers.data("y", [1])))
        with hr.Trainer(loss, hr.optimizer.SGD(0.03125), job_dir=job_dir) as trainer:
            history = trainer.fit(SAMPLES, epochs, batch_size, validation=SAMPLES, progress=False)
            return history, trainer.evaluate(SAMPLES[:5])


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_log_agrees_with_the_history(tmp_path):
    history, scores = train(tmp_path, 2)
    steps = lines(tmp_path / "metrics.jsonl")
    shown = [(x["step"], x["epoch"], x["samples"], x["learning_rate"]) for x in steps]
    assert shown == [(k + 1, k // 4 + 1, 10, 0.03125) for k in range(8)]
    losses = np.reshape([line["loss"] for line in steps], (2, 4)).mean(axis=1)
    assert losses == pytest.approx([entry["loss"] for entry in history])
    validated = [(entry["step"], {"val_loss": entry["val_loss"]}) for entry in history]
    found = [(line["step"], line["scores"]) for line in lines(tmp_path / "evaluations.jsonl")]
    assert found == [*validated, (8, scores)]


def test_a_long_job_has_fewer_lines_than_steps_and_they_cover_every_step(tmp_path):
    train(tmp_path, 10, batch_size=1)
    steps = lines(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in steps] == np.cumsum([x["steps"] for x in steps]).tolist()
    assert len(steps) < steps[-1]["step"] == 400


@pytest.fixture
def rolled_back(tmp_path):
    """It has lost two epochs, with a line half written, and has made the first again."""
    job = tmp_path / "job"
    train(job, 1)
    shutil.copytree(job / "checkpoints", tmp_path / "kept")
    train(job, 3)
    shutil.rmtree(job / "checkpoints")
    (tmp_path / "kept").rename(job / "checkpoints")
    with (job / "metrics.jsonl").open("a") as log:
        log.write('{"step": 1')
    train(job, 2)
    return job


def test_steps_that_are_repeated_are_logged_once(rolled_back):
    assert [line["step"] for line in lines(rolled_back / "metrics.jsonl")] == list(range(1, 9))
    found = [(x["step"], *x["scores"]) for x in lines(rolled_back / "evaluations.jsonl")]
    assert found == [(4, "val_loss"), (4, "loss"), (8, "val_loss"), (8, "loss")]


def test_tensorboard_reads_the_same_figures(rolled_back):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(rolled_back / "tensorboard" / "model-0")).Reload()
    logged = [(x["step"], np.float32(x["loss"])) for x in lines(rolled_back / "metrics.jsonl")]
    assert [(event.step, event.value) for event in board.Scalars("loss")] == logged
    assert [event.step for event in board.Scalars("evaluation/val_loss")] == [4, 8]


def test_a_log_that_cannot_be_written_does_not_stop_the_job(tmp_path, capfd):
    (tmp_path / "metrics.jsonl").mkdir()
    history, _ = train(tmp_path, 1)
    assert history[-1]["step"] == 4
    assert capfd.readouterr().err.count("the metrics log will have a gap") == 1


def test_a_job_that_trains_alone_has_no_server_to_ask(tmp_path):
    train(tmp_path, 1)
    with pytest.raises(hr.JobError, match="trains alone"):
        hr.Admin(tmp_path).status()
