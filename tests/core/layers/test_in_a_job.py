"""Layers with state, randomness or sparse rows, under a launch."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.jobs import run

SCRIPT = """
    import numpy as np
    import headrace as hr
    from headrace import layers as L
    from headrace.core import executor
    from headrace.trainer.client import Client
    from support.jobs import report
    from support.interpreted import backend

    executor.backend_for = lambda place: backend()
    pulled, pull = [], Client.pull
    Client.pull = lambda self, wanted: pulled.extend(wanted) or pull(self, wanted)

    @hr.custom.op
    def cube(x):
        return x * x * x

    def trainer(loss):
        return hr.Trainer(loss, hr.optimizer.SGD(0.1), device="cpu")

    def running_statistics():
        y = L.batch_norm(L.data("x", [2]), momentum=0.5, moving_mean_name="mean")
        rows = 5 + np.random.default_rng(0).normal(size=(7, 2))
        with trainer(L.mean(y * y)) as t:
            t.fit({"x": rows}, epochs=12, batch_size=7)
            mean = t.parameters["mean"].copy()
            score = t.evaluate({"x": rows + 10}, {"y": L.mean(y)})["y"]
            t.export("model", [y])
            exported = hr.load("model").predict({"x": rows + 10})
            return rows.mean(0), mean, t.parameters["mean"].copy(), score, exported

    def auc():
        x, label = L.data("x", [1]), L.data("label", [1], dtype="int64")
        area, _, _ = L.auc(x, label, num_thresholds=9)
        w = L.create_parameter([1], "float32", "w", default_initializer=hr.initializer.Constant())
        rng = np.random.default_rng(0)
        with trainer(L.mean(x) * w * L.cast(area, "float32")) as t:
            t.fit({"x": rng.random(21), "label": rng.integers(2, size=21)}, batch_size=7)
            return t.parameters["w"].copy()

    def masks():
        w = L.create_parameter([200], "float32", "w", default_initializer=hr.initializer.Constant())
        with trainer(L.reduce_sum(L.dropout(L.data("x", [200]) * w, 0.5))) as t:
            t.step({"x": np.full((1, 200), -10.0 * 2**t.rank)})
            return t.parameters["w"].round()

    def sampled_softmax():
        word, label = (L.data(name, [1], dtype="int64") for name in ("word", "label"))
        x = cube(L.embedding(word, [500, 3], is_sparse=True, param_attr="table") * 9)
        with trainer(L.mean(L.sampled_softmax(x, label, 500, 5, param_attr="table"))) as t:
            pulled.clear()
            t.fit({"word": np.arange(9) * 50, "label": np.arange(9) + 490}, batch_size=3)
            sizes = [500 if rows is None else len(rows) for _, rows in pulled]
            return max(sizes, default=0), t.parameters["table"].copy()

    def bad_ids():
        ids, errors = L.data("ids", [1], dtype="int64"), []
        rows = L.embedding(ids, [4, 2], is_sparse=True, padding_idx=-1, param_attr="words")
        with trainer(L.mean(rows)) as t:
            before = t.parameters["words"].copy()
            for bad in (4, -1):
                try:
                    t.step({"ids": np.array([[3], [bad]])})
                except hr.ProgramError as error:
                    errors.append(str(error).splitlines()[0])
            t.step({"ids": np.array([[3], [1]])})
            return errors, (t.parameters["words"] != before).any(1).tolist()

    results = {}
    for scenario in (running_statistics, auc, masks, sampled_softmax, bad_ids):
        with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
            results[scenario.__name__] = scenario()
    report(results)
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), SCRIPT).results()[0]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("job"), SCRIPT, trainers=2, pservers=2)


@pytest.fixture(scope="module")
def launched(job):
    return job.results()[1]


def test_the_job_says_once_which_ops_act_on_each_trainers_share(job):
    lines = [line for line in job.stderr.splitlines() if "its own share" in line]
    assert [re.findall(r"(\w+) \(\w+\.py:\d+\)", x) for x in lines] == [["batch_norm"], ["dropout"]]


def test_the_job_warns_of_trainers_that_step_on_the_same_data(job):
    """Only `bad_ids` does so."""
    assert job.stderr.count("every trainer gives step the same data") == 1


def test_auc_counts_the_samples_of_all_trainers(alone, launched):
    assert alone["auc"] < -0.01
    assert_allclose(launched["auc"], alone["auc"], 1e-6)


def test_running_statistics_follow_all_shares_and_evaluation_and_export_use_them(launched):
    true_mean, mean, mean_afterwards, score, exported = launched["running_statistics"]
    assert_allclose(mean, true_mean, 1e-3)
    assert_array_equal(mean_afterwards, mean)
    assert score > 0.5  # By the batch's own statistics it would be 0.
    assert exported.mean() == pytest.approx(score, 1e-5)


def test_each_trainer_draws_its_own_dropout_mask(launched):
    """Bit k of a weight says whether trainer k kept that element."""
    assert np.bincount(launched["masks"].astype(int), minlength=4).min() > 30


def test_a_sampled_softmax_pulls_few_rows_and_trains_as_one_process_does(alone, launched):
    most_rows, table = launched["sampled_softmax"]
    assert 0 < most_rows <= 5 + 2 + 2
    assert_allclose(table, alone["sampled_softmax"][1], 1e-4, 1e-6)


def test_an_id_outside_a_padded_table_is_the_same_error_everywhere(alone, launched):
    errors = [f"lookup_table(words, ids): id {k} is outside the range 0 to 3" for k in (4, -1)]
    assert alone["bad_ids"] == launched["bad_ids"] == (errors, [False, True, False, False])
