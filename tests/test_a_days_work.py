"""Two days with a model of delivery times, done as the manual says, and the mistakes on the way."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

import headrace as hr
from headrace import data, layers

from support.jobs import PATIENCE_SECONDS, Job, headrace, run, until

pytestmark = pytest.mark.long

MODEL = """
import headrace as hr
from headrace import data, layers

hr.new_program()
train, test = data.read(FILE).split(0.1)
fields = {
    "shop": data.Ids("Shop"),
    "basket": data.IdList("basket"),
    "km": data.Numbers("km", mean=4.5, deviation=2.5),
    "minutes": data.Label("minutes"),
}
shop = layers.data("shop", [1], dtype="int64")
basket = layers.data("basket", [1], dtype="int64", lod_level=1)
features = [
    layers.embedding(shop, [None, 4], param_attr="shops"),
    layers.sequence_pool(layers.embedding(basket, [None, 4], param_attr="dishes"), "sum"),
    layers.data("km", [1]),
]
if "weather" in train.columns:
    fields["weather"] = data.Ids("weather")
    weather = layers.data("weather", [1], dtype="int64")
    features.append(layers.embedding(weather, [None, 4], param_attr="weather.rows"))
eta = layers.fc(layers.fc(features, 8, act="relu"), 1)
minutes = layers.data("minutes", [1])
loss = layers.mse_loss(eta, minutes)
rmse = {"rmse": hr.metrics.RMSE(eta, minutes)}
"""

SCRIPT = f"""
import json, sys
from support.jobs import pause, report

FILE, EPOCHS, OPTIONS = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
{MODEL}
wait_at = OPTIONS.pop("wait_at", None)
with hr.Trainer(loss, hr.optimizer.Adam(0.03), **OPTIONS) as trainer:
    look = lambda at: at.history[-1]["epoch"] == wait_at and pause("midday")
    trainer.fit(data.Dataset(train, fields), EPOCHS, 100, validation=test, callbacks=[look])
    trainer.export("model", {{"eta": eta}})
    report((trainer.global_step, trainer.evaluate(test, rmse)["rmse"], trainer.predict(FILE, eta)))
"""
EPOCH = 18  # Steps.


@pytest.fixture
def days(tmp_path):
    """Rain costs 8 minutes, but only Tuesday's file records it. It comes from a spreadsheet."""
    for seed, day in enumerate(["monday", "tuesday"]):
        rng, count = np.random.default_rng(seed), 2000
        shop, km = rng.integers(20, size=count), rng.uniform(0.3, 9, count).round(1)
        rain, sizes = rng.random(count) < 0.3, rng.integers(5, size=count)
        rows = pd.DataFrame(
            {
                "order": np.arange(count),
                "Shop": [f"Café {k}" for k in shop],
                "basket": [",".join(f"d{k}" for k in rng.integers(30, size=n)) for n in sizes],
                "km": km,
                "minutes": (10 + shop % 5 * 2 + 2 * km + 8 * rain + rng.normal(size=count)).round(),
            }
        )
        if day == "monday":
            rows.to_csv(tmp_path / "monday.csv", index=False)
        else:
            rows["weather"] = np.where(rain, "rain", "dry")
            saved = {"sep": ";", "decimal": ",", "encoding": "utf-8-sig", "lineterminator": "\r\n"}
            rows.to_csv(tmp_path / "tuesday.csv", index=False, **saved)
    return tmp_path / "monday.csv", tmp_path / "tuesday.csv"


def test_from_files_through_a_crash_and_a_new_feature_to_predictions(tmp_path, days):
    monday, tuesday = days
    [(_, error_without_weather, alone)] = run(tmp_path, SCRIPT, monday, 4, "{}").results()
    assert error_without_weather < 5

    with Job(tmp_path, SCRIPT, monday, 3, '{"wait_at": 2}', trainers=2) as job:
        job.reach("midday")
        until(lambda: job.step() == 2 * EPOCH)
        assert [x["name"] for x in job.admin("params")][:2] == ["shops", "dishes"]
        assert job.admin("checkpoint")["step"] == 2 * EPOCH
        hr.Admin(job.job_dir).pause()
        job.process("pserver", 0).kill()
        until(lambda: "restart 1" in job.stderr)
        hr.Admin(job.job_dir).resume()  # An order waits for the restart.
        job.resume("midday")
        assert [steps for steps, *_ in job.wait().results()] == [3 * EPOCH] * 2
    assert f"resuming at step {2 * EPOCH}" in job.stderr

    wider = run(tmp_path, SCRIPT, monday, 4, "{}", trainers=1, pservers=3, job_dir=job.job_dir)
    assert f"resuming at step {3 * EPOCH}" in wider.stderr
    np.testing.assert_allclose(wider.results()[0][2], alone, rtol=1e-3)
    assert headrace("inspect", job.job_dir).returncode == 0

    options = {"init_from": str(job.job_dir)}
    refused = run(tmp_path, SCRIPT, tuesday, 3, json.dumps(options))
    options["skip"] = re.findall(r"'(\S+)' is in the model, but not in", refused.stderr)
    assert (refused.code, options["skip"]) == (1, ["weather.rows", "fc_0.w_3"])
    warm = run(tmp_path, SCRIPT, tuesday, 3, json.dumps(options), trainers=2, pservers=2)
    steps, error, predicted = warm.results()[0]
    assert steps == 7 * EPOCH
    assert "WARNING" not in warm.stderr
    assert error < error_without_weather / 2

    unlabelled = pd.read_csv(tuesday, sep=";", decimal=",").drop(columns="minutes")
    unlabelled.to_json(warm.folder / "new.jsonl", orient="records", lines=True)
    score = "headrace.load('model').predict('new.jsonl', to='eta.parquet', keep=['order'])"
    subprocess.run([sys.executable, "-c", f"import headrace; {score}"], cwd=warm.folder, check=True)
    scores = pd.read_parquet(warm.folder / "eta.parquet")
    assert list(scores) == ["order", "eta"]
    np.testing.assert_allclose(scores["eta"], predicted[:, 0], rtol=1e-5)


def test_a_notebooks_cells_can_be_run_twice(tmp_path, days):
    model = f"FILE = 'monday.csv'\n{MODEL}"
    train = """
with hr.Trainer(loss, hr.optimizer.Adam(0.03), job_dir="job") as trainer:
    history = trainer.fit(data.Dataset(train, fields), 2, 100)
    trainer.export("model", eta)
print(list(trainer.parameters), history, hr.load("model").predict(test).sum())
"""
    start = "trainer = hr.Trainer(loss, hr.optimizer.Adam(0.03))"
    fit = "print(trainer.fit(data.Dataset(train, fields), 1, 100)[-1]['step'])"
    wider = model.replace("[None, 4]", "[None, 6]")
    cells = [model, train, train, model, train, start, fit, fit, wider, start, start, fit]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")  # A socket's path must be short.
    with contextlib.chdir(tmp_path):
        NotebookClient(notebook, kernel, timeout=PATIENCE_SECONDS).execute(cleanup_kc=True)

    outputs = [[x.text for x in cell.outputs if x.name == "stdout"] for cell in notebook.cells]
    first, again, rebuilt, *steps = ["".join(texts) for texts in outputs if texts]
    assert first == again == rebuilt
    assert "fc_0.w_0" in first
    assert list(map(int, steps)) == [EPOCH, 2 * EPOCH, EPOCH]


def test_each_mistake_is_told_its_cause(tmp_path, days, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"FILE": "monday.csv"}
    exec(MODEL, names)
    train, fields, eta, loss = (names[name] for name in ("train", "fields", "eta", "loss"))
    trainer = hr.Trainer(loss, hr.optimizer.Adam(0.03), job_dir="job")

    def told(cause, call, *args, **options):
        with pytest.raises(Exception, match=cause):
            call(*args, **options)

    def fit(**changed):
        trainer.fit(data.Dataset(train, fields | changed), batch_size=100)

    told(r"pass headrace\.data\.Dataset\(rows, fields\)", trainer.fit, train)
    told(r"pass headrace\.data\.Dataset\(rows, fields\)", trainer.fit, "monday.csv")
    told("fields are a dict", data.Dataset, train, list(fields.values()))
    told(r"feed\(km\): it is float32, but its field, Ids, gives ids", fit, km=data.Ids("km"))
    told("lod_level=1, but its field, Ids, gives no sequences", fit, basket=data.Ids("basket"))
    told("lod_level=0, but its field, IdList, gives sequences", fit, shop=data.IdList("Shop"))
    told("validation is samples", trainer.fit, data.Dataset(train, fields), validation=0.1)
    told("must be a number, not '1e-3'", hr.optimizer.Adam, "1e-3")
    told("did you mean relu", layers.fc, eta, 1, act="ReLU")
    told(r"call new_program\(\) first", layers.data, "km", [2])
    told("saves one when it is closed", hr.Trainer, loss, hr.optimizer.Adam(), init_from="job")
    assert trainer.global_step == 0

    fit()
    told("metrics are a dict", trainer.evaluate, train, {"rmse": hr.metrics.RMSE})
    told("make a new Trainer", trainer.predict, train, layers.fc(eta, 1))
    told("cannot be named 'km'", trainer.export, "model", {"km": eta})
    told("must be text, not ''", trainer.export, "model", {"": eta})
    told(r"should be \*\.parquet", trainer.predict, train, eta, to="eta.csv")
    row = {"Shop": "Café 1", "basket": "d1,d22", "km": "2.5000"}  # Each has six characters.
    told(r"give one row as \[row\]", trainer.predict, row, eta)
    assert trainer.predict([row], {"eta": eta}) == trainer.predict([row], eta)
    trainer.close()
    told(r"checkpoints are for Trainer\(init_from=\)", hr.load, "job")

    exec(MODEL.replace("[None, 4]", "[100, 4]"), names)
    trainer = hr.Trainer(names["loss"], hr.optimizer.Adam(0.03))
    told("give the field buckets=", fit)
    exec(f"\n{MODEL}", names)  # As if the cell had been edited.
    told("built again needs a new Trainer", trainer.predict, train, names["eta"])


def test_a_warm_start_refuses_fields_that_were_worked_out_again(tmp_path, days):
    loss = layers.mse_loss(layers.fc(layers.data("km", [1]), 1), layers.data("minutes", [1]))

    def fit(day, **options):
        km = data.standardized(data.read(day), data.Numbers("km"))
        rows = data.Dataset(day, {"km": km, "minutes": data.Label("minutes")})
        with hr.Trainer(loss, hr.optimizer.SGD(0.1), **options) as trainer:
            trainer.fit(rows, batch_size=1000)
            return trainer.global_step

    steps = fit(days[0], job_dir=tmp_path / "job")
    with pytest.raises(hr.CheckpointError, match=r"the fields \['km'\] differ"):
        fit(days[1], init_from=tmp_path / "job")
    assert fit(days[1], init_from=tmp_path / "job", redefine="km") > steps


@pytest.mark.parametrize("saves", [False, True])
def test_an_interrupt_in_a_later_cell_lets_the_step_finish(tmp_path, saves):
    @hr.custom.op
    def interrupting(x):
        press = lambda values: signal.raise_signal(signal.SIGINT) or values  # noqa: E731
        return hr.custom.numpy(press, x, dims=x.dims, dtype=x.dtype)

    loss = layers.mean(layers.fc(interrupting(layers.data("x", [1])), 1, bias_attr="b"))
    with hr.Trainer(loss, hr.optimizer.SGD(1.0), job_dir=tmp_path if saves else None) as trainer:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # As a notebook's kernel does.
        with pytest.raises(KeyboardInterrupt):
            trainer.fit([([1.0],)] * 4, batch_size=1)
        assert (trainer.global_step, trainer.parameters["b"].item()) == (1, -1)
        assert bool(list(tmp_path.glob("checkpoints/*/0*"))) == saves
        with pytest.raises(KeyboardInterrupt):
            trainer.step({"x": [[1.0]]})
        assert (trainer.global_step, trainer.parameters["b"].item()) == (2, -2)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_loss_that_is_no_number_is_pointed_out(capsys):
    x, label = layers.data("x", [1]), layers.data("label", [1], dtype="int64")
    loss = layers.mean(layers.cross_entropy(layers.fc(x, 2), label))  # It lacks the softmax.
    hr.Trainer(loss, hr.optimizer.SGD(0.1)).fit([([1.0], 0), ([-1.0], 0)])
    assert "cross_entropy is given logits" in capsys.readouterr().err


def test_launcher_options_after_the_script_are_pointed_out(tmp_path):
    job = run(tmp_path, "import sys; print(sys.argv[1:])", "--pservers=2", trainers=1)
    assert job.stdout == "['--pservers=2']\n"
    assert "--pservers=2 goes to the script" in job.stderr
    assert "starting 1 trainer and 1 server in" in job.stderr
