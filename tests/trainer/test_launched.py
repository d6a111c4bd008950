"""`Trainer`'s calls under a launch, against the same script run alone."""

import re
from functools import cache

import pytest

from support import scenarios
from support.jobs import run
from support.marks import mostly_long
from support.training_cases import assert_same_parameters

SCRIPT = """
    import sys
    from support import scenarios
    from support.jobs import report

    report({name: getattr(scenarios, name)() for name in sys.argv[1:]})
"""
SAME_WEIGHTS = [
    "unequal_numbers_of_batches",
    "rows_of_one_server_only",
    "repeated_rows",
    "assignments",
]
BAD_BATCHES = ["bad_batches", "bad_batches_with_state", "bad_batches_with_a_joint_loss"]
SCENARIOS = {
    2: [
        "memory_for_a_large_table",
        "fit_and_evaluate",
        "losses_of_other_kinds",
        *SAME_WEIGHTS,
        *BAD_BATCHES,
    ],
    3: ["fit_and_evaluate"],
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Each rank's result of a scenario."""

    @cache
    def launch(trainers):
        folder = tmp_path_factory.mktemp("launched")
        return run(folder, SCRIPT, *SCENARIOS[trainers], trainers=trainers, pservers=2)

    return lambda name, trainers=2: [result[name] for result in launch(trainers).results()]


@pytest.mark.parametrize("trainers", mostly_long(SCENARIOS, quick=[2]))
def test_fit_and_evaluate_count_each_sample_once_on_every_rank(launched, trainers):
    losses, scores, parameters = scenarios.fit_and_evaluate()
    results = launched("fit_and_evaluate", trainers)
    assert [result[:2] for result in results] == [results[0][:2]] * trainers
    assert results[0][0] == pytest.approx(losses, 1e-5)
    assert results[0][1] == pytest.approx(scores, 1e-5)
    assert results[0][1]["accuracy"] == scores["accuracy"]
    assert_same_parameters(results[0][2], parameters)


def test_sums_token_means_and_losses_with_a_counter_are_reported_as_alone(launched):
    alone = scenarios.losses_of_other_kinds()
    assert alone[1::3] == alone[2::3]  # Evaluating leaves the counter as it is.
    assert launched("losses_of_other_kinds") == [pytest.approx(alone, 1e-5)] * 2


@pytest.mark.parametrize("name", SAME_WEIGHTS)
def test_every_rank_ends_with_the_weights_of_one_process(launched, name):
    expected = getattr(scenarios, name)()
    for parameters in launched(name):
        assert_same_parameters(parameters, expected)


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_a_bad_batch_gets_the_same_error_as_alone_and_leaves_no_trace(launched, name):
    errors, expected = getattr(scenarios, name)()
    causes = ["table.* 12 ", "table.* -1 ", "label.* 2 ", r"\(x\).*shape", "lod_level", "wrods"]
    for error, cause in zip(errors, causes, strict=True):
        assert re.search(rf"(?s){cause}.*\.py:\d+", error)
    (_, first), (found, second) = launched(name)
    sizes = re.compile(r"\[\d+, 4\]")  # A share is smaller than the batch.
    assert [sizes.sub("", e) for e in found] == [sizes.sub("", e) for e in errors]
    assert_same_parameters(first, expected)
    assert_same_parameters(second, expected)


def test_a_trainer_never_holds_a_sparse_table(launched):
    assert max(launched("memory_for_a_large_table")) < 64 << 20


def test_ranks_that_make_different_calls_get_an_error_that_names_both(tmp_path):
    script = """
        from support.training_cases import mean, samples, start

        trainer, feed = start(mean)
        with trainer:
            trainer.fit(samples(20 + trainer.rank))
    """
    job = run(tmp_path, script, trainers=2)
    assert job.code == 1
    assert re.search(r"trainer 0 .*fit\(.*samples=20.*trainer 1 .*fit\(.*samples=21", job.stderr)


def test_ranks_that_build_different_models_get_an_error_that_names_both(tmp_path):
    script = """
        import os
        from functools import partial
        from support.training_cases import mean, samples, start

        trainer, feed = start(partial(mean, rows=12 + int(os.environ["HEADRACE_RANK"])))
        with trainer:
            trainer.fit(samples(20))
    """
    job = run(tmp_path, script, trainers=2, pservers=2)
    assert job.code == 1
    assert re.search(r"trainer (\d) has another model.* than trainer (?!\1)\d", job.stderr)
